"""Reading a table's cells as numbers, however a spreadsheet has formatted them."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence
from itertools import filterfalse

import numpy as np

from moniqua._util.arrays import Array

_BLANKS = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "none", "-", "--", "\u2013", "\u2014", "?"])
TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_LARGEST = float(np.finfo(np.float32).max)
_MAX_NUMBER_LENGTH = 64
_SYMBOLS = {ord("\u2212"): "-", **dict.fromkeys(map(ord, "$€£¥"))}
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 may mean 1234 or 1.234
# Numbers in which the point cannot group thousands.
_PLAIN_FRACTION = re.compile(r"-?(0\.\d{1,30}|\d{1,30}\.(\d\d?|\d{4,30}))")
_WHOLE = re.compile(r"[-+]?\d+")
_FORMS = {
    mark: re.compile(
        rf"[-+]?(([1-9]\d{{0,2}}([{other} '\u2019]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)"
        r"([eE][-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


class AmbiguousNumber(ValueError):
    pass


def is_blank(cell: str) -> bool:
    return cell.strip().lower() in _BLANKS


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
    return bool(_marks(_unformatted(cell.strip())[0]))


def numbers(cells: Sequence[str], mark: str | None) -> Array:
    """A column's cells as float64: NaN for a blank, and infinity for a cell that `number` refuses."""
    if (values := _plain_numbers(cells, mark)) is not None:
        return values
    known = {cell: _number_or_infinity(cell, mark) for cell in set(cells)}
    return np.fromiter(map(known.__getitem__, cells), np.float64, len(cells))


def decimal_marks(columns: Sequence[Sequence[str]], delimiter: str) -> list[str | None]:
    """Each column's decimal mark, voted by its unambiguous cells, or by the whole table's if it has none."""
    votes = [_vote(cells) for cells in columns]
    overall = sum(votes)
    return [
        ("." if (vote or overall) > 0 else ",") if vote or overall else _guessed_mark(cells, delimiter)
        for cells, vote in zip(columns, votes, strict=True)
    ]


def _plain_numbers(cells: Sequence[str], mark: str | None) -> Array | None:
    """The quick way, for cells that `float` reads as `number` would."""
    text = "\0".join(cells)
    if "_" in text or (mark != "." and "." in text):
        return None
    if mark == ",":
        cells = text.replace(",", ".").split("\0")
    if "" in cells:
        cells = [cell or "nan" for cell in cells]
    try:
        values = np.fromiter(map(float, cells), np.float64, len(cells))
    except ValueError:
        return None
    values[np.abs(values) > _LARGEST] = np.inf
    return values


def _number_or_infinity(cell: str, mark: str | None) -> float:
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
