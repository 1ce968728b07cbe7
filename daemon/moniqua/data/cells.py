"""Reading a table's cells as numbers, however a spreadsheet has formatted them."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import filterfalse

import numpy as np

from moniqua._util.arrays import Array

_NEVER_NAMES = frozenset(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "?"])
_BLANKS = _NEVER_NAMES | {"none", "-", "--", "\u2013", "\u2014"}
TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_LARGEST = float(np.finfo(np.float32).max)
_MAX_NUMBER_LENGTH = 64
_SYMBOLS = {ord("\u2212"): "-", **dict.fromkeys(map(ord, "$€£¥"))}
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 may mean 1234 or 1.234
# Numbers in which the point cannot group thousands.
_PLAIN_FRACTION = re.compile(r"-?(0\.\d{1,30}|\d{1,30}\.(\d\d?|\d{4,30}))")
_PLAIN = re.compile(r"-?[0-9]{1,30}(\.[0-9]*)?")
_WHOLE = re.compile(r"[-+]?\d+")
_FORMS = {
    mark: re.compile(
        rf"[-+]?(([1-9]\d{{0,2}}([{other} '\u2019]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)"
        r"([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_TIME = re.compile(
    rf"\d{{1,4}}[-/.]\d\d?[-/.]\d{{1,4}}|\d\d?:\d\d|\d\d?[- ]{_MONTH}[- ,]+\d\d|{_MONTH}\.? \d\d?,? \d{{4}}"
    rf"|[a-z]{{3,9}},? (\d\d? {_MONTH}|{_MONTH} +\d)|\d{{8}}t\d{{4}}|\d{{4}}-(0[1-9]|1[0-2])$"
)


class AmbiguousNumber(ValueError):
    pass


def is_blank(cell: str) -> bool:
    return cell.strip().lower() in _BLANKS


def is_no_name(cell: str) -> bool:
    """Whether a cell is blank even among the names of classes, where "none" and "-" are names too."""
    return cell.strip().lower() in _NEVER_NAMES


def is_time(cell: str) -> bool:
    return bool(_TIME.match(cell.strip().lower()))


def number(cell: str, mark: str | None = ".") -> float:
    """NaN for a blank, ValueError for text. The column's decimal `mark` settles a cell like 1,234."""
    text = cell.strip().lower()
    if text in _BLANKS:
        return math.nan
    if text in TRUTHS:
        return TRUTHS[text]
    text, factor = _unformatted(text)
    marks = _marks(text)
    if not marks:
        raise ValueError(cell)
    if len(marks) == 2 and _AMBIGUOUS.fullmatch(text) and mark is None:
        raise AmbiguousNumber(cell)
    mark = mark if mark in marks else marks[0]
    value = float(re.sub(rf"[^-+\de{mark}]", "", text).replace(",", ".")) * factor
    if abs(value) > _LARGEST:
        raise ValueError(cell)
    return value


def is_number(cell: str) -> bool:
    return bool(_PLAIN.fullmatch(cell) or _marks(_unformatted(cell.strip())[0]))


def numbers(cells: Sequence[str], mark: str | None) -> Array:
    """A column's cells as float64: NaN for a blank, and infinity for a cell that `number` refuses."""
    known = {cell: _number_or_infinity(cell, mark) for cell in set(cells)}
    return np.fromiter(map(known.__getitem__, cells), np.float64, len(cells))


def plain_numbers(cells: Array, mark: str | None) -> Array | None:
    """The quick way, for an array of bytes in which `float` reads every cell as `number` would."""
    if cells.dtype.kind != "S":
        return None
    data = cells.tobytes()
    if b"_" in data or (mark != "." and b"." in data):
        return None
    cells = np.frombuffer(data.replace(b",", b"."), cells.dtype) if mark == "," else cells
    try:
        return bounded(
            np.fromiter(map(float, np.where(cells == b"", b"nan", cells).tolist()), np.float64, len(cells))
        )
    except ValueError:
        return None


def bounded(values: Array) -> Array:
    """Marks in place, with infinity, the values that float32 cannot hold."""
    values[np.abs(values) > _LARGEST] = np.inf
    return values


class Missing:
    """The cells that a user has said mean "no reading". A number matches however it is spelt."""

    def __init__(self, codes: Sequence[str]) -> None:
        self.words = [code for code in codes if not is_number(code)]
        self.values = [value for code in codes if is_number(code) for value in numbers([code], ".").tolist()]
        self._keys = {code.strip().casefold() for code in self.words}

    def __contains__(self, cell: str) -> bool:
        if cell.strip().casefold() in self._keys:
            return True
        return bool(self.values) and is_number(cell) and _number_or_infinity(cell, ".") in self.values

    def numbers(self, cells: Sequence[str], mark: str | None) -> Array:
        if self._keys:
            cells = ["" if cell.strip().casefold() in self._keys else cell for cell in cells]
        return self.blanked(numbers(cells, mark))

    def blanked(self, values: Array) -> Array:
        return blanked(values, self.values)


NO_CODES = Missing(())


def blanked(values: Array, codes: Iterable[float]) -> Array:
    """Turns the codes into NaN, in place. They are compared as float32, as a standalone export must."""
    for code in codes:
        values[values.astype(np.float32) == np.float32(code)] = np.nan
    return values


def marks_are_plain(columns: Sequence[Sequence[str]]) -> bool:
    """Whether these cells settle the decimal marks, so that more rows need not be asked."""
    votes = [_vote(cells) for cells in columns]
    unsettled = (cell for cells, vote in zip(columns, votes, strict=True) if not vote for cell in cells)
    return any(votes) and not any(_AMBIGUOUS.fullmatch(cell.strip()) for cell in unsettled)


def decimal_marks(columns: Sequence[Sequence[str]], delimiter: str) -> list[str | None]:
    """Each column's decimal mark, voted by its unambiguous cells, or by the whole table's if it has none."""
    votes = [_vote(cells) for cells in columns]
    overall = sum(votes)
    return [
        ("." if (vote or overall) > 0 else ",") if vote or overall else _guessed_mark(cells, delimiter)
        for cells, vote in zip(columns, votes, strict=True)
    ]


def _number_or_infinity(cell: str, mark: str | None) -> float:
    if mark == "." and _PLAIN.fullmatch(cell):
        return float(cell)
    try:
        return number(cell, mark)
    except ValueError:
        return math.inf


def _unformatted(text: str) -> tuple[str, float]:
    text = unicodedata.normalize("NFKC", text).translate(_SYMBOLS).strip().removeprefix("'")
    if text.endswith("-"):
        text = "-" + text[:-1]
    if text.startswith("(") and text.endswith(")"):  # accountants write -5 as (5)
        text = "-" + text[1:-1].strip()
    return (text[:-1].strip(), 0.01) if text.endswith("%") else (text, 1.0)


def _marks(text: str) -> list[str]:
    """The decimal marks under which the text is a number."""
    return [mark for mark, form in _FORMS.items() if len(text) <= _MAX_NUMBER_LENGTH and form.fullmatch(text)]


def _vote(cells: Iterable[str]) -> int:
    marked = [cell for cell in set(cells) if "." in cell or "," in cell]
    others = list(filterfalse(_PLAIN_FRACTION.fullmatch, marked))  # these need the slow parse
    readings = [_marks(_unformatted(cell.strip())[0]) for cell in others]
    return len(marked) - len(others) + readings.count(["."]) - readings.count([","])


def _guessed_mark(cells: Sequence[str], delimiter: str) -> str | None:
    """Guess from the delimiter, for a column in which every mark is followed by three digits."""
    doubtful = [cell for cell in cells if _AMBIGUOUS.fullmatch(cell.strip())]
    mark = "," if any("," in cell for cell in doubtful) else "."
    if delimiter != ";":  # commas and tabs go with decimal points
        return "." if mark == "." else None
    # Semicolons go with decimal commas, unless bare whole numbers hint that the marks group thousands.
    mixed = any(_WHOLE.fullmatch(cell.strip()) for cell in cells)
    return mark if doubtful and not mixed else None
