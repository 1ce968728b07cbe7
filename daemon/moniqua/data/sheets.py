"""A CSV or TSV file as a header and blocks of rows, whichever program saved it."""

import csv
from collections import Counter
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from moniqua.data import cells
from moniqua.data.names import fold, listing, quoted
from moniqua.errors import MoniquaError

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
MAX_BYTES = 1 << 30
MAX_COLUMNS = 10_000
_MAX_LINE = 1 << 20  # characters
_DELIMITERS = "\t;|,"  # a tie goes to the earlier, since commas also turn up inside numbers and names
_SUMMARIES = ("total", "totals", "grand total", "subtotal", "sum")
_TOP_LINES = 50  # the header is among them
_BLOCK_CELLS = 20_000
_MIN_BLOCK_ROWS = 64


class Block(NamedTuple):
    rows: list[int]  # as a spreadsheet numbers them
    columns: list[tuple[str, ...]]


class Sheet:
    """A table file whose delimiter, header and decimal marks have been found. Rows are read on demand."""

    def __init__(self, path: Path, expected: Collection[str]) -> None:
        """Column names that are `expected` help to tell the header from a title."""
        self.path = path
        self.notes: list[str] = []  # warnings from the latest call of `blocks`
        if path.stat().st_size > MAX_BYTES:
            raise MoniquaError(f"{path} is over {MAX_BYTES >> 30} GiB. Save data of this size as .npy files.")
        top = list(islice((line for line in self._lines() if line.strip(_DELIMITERS + " \r\n")), _TOP_LINES))
        self._delimiter = max(_DELIMITERS, key=lambda delimiter: _regularity(top, delimiter))
        self._header_row, header = self._find_header({fold(name) for name in expected})
        self.header = [" ".join(name.split()) or f"column {at}" for at, name in enumerate(header, 1)]
        self._places: dict[str, list[int]] = {}
        for at, name in enumerate(self.header):
            self._places.setdefault(fold(name), []).append(at)
        first = next(self.blocks(), None)
        if first is None:
            raise MoniquaError(f"{path} has a header but no rows. Give a table with one sample a row.")
        self.marks = cells.decimal_marks(first.columns, self._delimiter)

    def has(self, name: str) -> bool:
        return fold(name) in self._places

    def place(self, name: str) -> int:
        """A column's position. Case matters only where two columns differ in nothing else."""
        found = self._places.get(fold(name), [])
        if len(found) > 1:
            found = [at for at in found if self.header[at] == name] or found
        if len(found) == 1:
            return found[0]
        where = f"{self.path}, row {self._header_row}"
        if found:
            raise MoniquaError(f"{where}: {len(found)} columns are named {quoted(name)}. Rename all but one.")
        raise MoniquaError(
            f"{where}: there is no column {quoted(name)}. The header has {listing(self.header)}. "
            "Add the column, or correct its name."
        )

    def blocks(self) -> Iterator[Block]:
        width, header = len(self.header), None
        size = max(_MIN_BLOCK_ROWS, _BLOCK_CELLS // width)
        numbers: list[int] = []
        rows: list[list[str]] = []
        for number, row in self._records():
            if number == self._header_row:
                header = row
            if header is None or row == header:  # concatenated logs repeat their header
                continue
            if len(row) != width:
                if row[0].startswith("#"):
                    continue
                row = self._fitted(number, row, header)
            if len(rows) == size:
                yield Block(numbers, list(zip(*rows, strict=True)))
                numbers, rows = [], []
            numbers.append(number)
            rows.append(row)
        self.notes = []
        while rows and fold(next(filter(str.strip, rows[-1]))).rstrip(":") in _SUMMARIES:
            self.notes.append(f"Skipped {self.path}, row {numbers.pop()}, which sums up the others.")
            rows.pop()
        if rows:
            yield Block(numbers, list(zip(*rows, strict=True)))

    def bad_cell(self, row: int, place: int, cell: str) -> MoniquaError:
        problem = "is not a number that float32 holds. Correct it, or leave the cell blank"
        try:
            cells.number(cell, self.marks[place])
        except cells.AmbiguousNumber:
            problem = "could have a decimal mark or a thousands mark. Save the column without thousands marks"
        except ValueError:
            pass
        return MoniquaError(
            f"{self.path}, row {row}, column {quoted(self.header[place])}: {quoted(cell)} {problem}."
        )

    def _fitted(self, number: int, row: list[str], header: list[str]) -> list[str]:
        """Pad or cut a row to the header. Only empty cells past the last named column may differ."""
        named = max(at for at, name in enumerate(header, 1) if name.strip())
        if len(row) < named or "".join(row[len(header) :]).strip():
            raise MoniquaError(
                f"{self.path}, row {number}: {len(row)} cell(s) under a header of {len(header)}. Complete or "
                f"remove the row, and put quotes around any cell that holds {self._delimiter!r}."
            )
        return (row + [""] * len(header))[: len(header)]

    def _find_header(self, expected: set[str]) -> tuple[int, list[str]]:
        def likeness(record: tuple[int, list[str]]) -> tuple[int, int]:
            filled = [cell for cell in record[1] if cell.strip()]
            known = len(expected.intersection(map(fold, filled))) if len(filled) > 1 else 0
            return known, sum(not cells.is_number(cell) for cell in filled)

        with closing(self._records()) as records:
            top = list(islice(records, _TOP_LINES))
        if not top:
            raise MoniquaError(f"{self.path} is empty. Give a table with a header and one sample a row.")
        if max(len(row) for _, row in top) > MAX_COLUMNS:
            raise MoniquaError(f"{self.path} has over {MAX_COLUMNS:,} columns. Save it as .npz instead.")
        best = max(top, key=likeness)
        known, words = likeness(best)
        if len(best[1]) < 2:
            raise MoniquaError(f"{self.path} has one column. Separate cells by commas, semicolons or tabs.")
        if not known and sum(map(cells.is_number, best[1])) >= words:
            raise MoniquaError(
                f"{self.path} has no header. Add a first row that names the columns, the label among them."
            )
        return best

    def _records(self) -> Generator[tuple[int, list[str]]]:
        reader = csv.reader(self._lines(), delimiter=self._delimiter, skipinitialspace=True, strict=True)
        number = 0
        try:
            for number, row in enumerate(reader, 1):
                if any(row) and (row[0].strip() or "".join(row).strip()):
                    yield number, row
        except csv.Error as error:
            raise MoniquaError(
                f"{self.path}, row {number + 1}: {error}. Close each quote, right before the cell's end."
            ) from None

    def _lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding="utf-8-sig", newline="") as file:
                while line := file.readline(_MAX_LINE):
                    if "\0" in line:
                        raise MoniquaError(f"{self.path} holds NUL bytes. Save it again, as CSV UTF-8.")
                    if len(line) == _MAX_LINE:
                        raise MoniquaError(
                            f"{self.path} has a line of over {_MAX_LINE:,} characters. Put one sample a line."
                        )
                    yield line
        except UnicodeError:
            raise MoniquaError(f"{self.path} is not UTF-8 text. Save it as CSV UTF-8.") from None


def _regularity(lines: Iterable[str], delimiter: str) -> int:
    """How many lines this delimiter splits into the same number of cells."""
    try:
        rows: Sequence[list[str]] = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error:
        return 0
    return max(Counter(len(row) for row in rows if len(row) > 1).values(), default=0)
