"""Counting the rows of a table that cannot be read. A few are skipped, and many refuse the table."""

from pathlib import Path
from typing import NamedTuple

from moniqua.data.names import quoted
from moniqua.errors import MoniquaError, Problem

_NAMED = 10  # A warning names this many of the rows.


class ContentError(MoniquaError):
    """Its text quotes a device's data. Its `problem` does not, because warnings travel to other devices."""

    def __init__(self, text: str, discreet: str) -> None:
        super().__init__(text)
        self._discreet = discreet

    @property
    def problem(self) -> Problem:
        return Problem(self.code, self._discreet)


class Fault(NamedTuple):
    path: Path
    row: int
    problem: str
    fix: str
    column: str = ""
    cell: str = ""

    @property
    def place(self) -> str:
        return f"row {self.row}, column {quoted(self.column)}" if self.column else f"row {self.row}"

    def text(self, quote: bool) -> str:
        subject = f"{quoted(self.cell) if quote else 'the cell'} " if self.column else ""
        return f"{self.path}, {self.place}: {subject}{self.problem}"

    def error(self, more: str = "") -> ContentError:
        return ContentError(*(f"{self.text(quote)}. {self.fix}.{more}" for quote in (True, False)))


def tolerated(rows: int) -> int:
    """How many of so many rows may be bad: one in fifty, or up to ten if that is at most a tenth."""
    return max(rows // 50, min(10, rows // 10))


class Faults:
    """The rows that were skipped in one reading of a table, or of a folder of them."""

    def __init__(self) -> None:
        self.count = 0
        self._named: list[Fault] = []
        self._notes: dict[str, tuple[int, str]] = {}

    def add(self, fault: Fault) -> None:
        self.count += 1
        if len(self._named) < _NAMED:
            self._named.append(fault)

    def add_unnamed(self, count: int) -> None:
        self.count += count

    def note(self, kind: str, path: Path, row: int, count: int = 1) -> None:
        """Rows that are passed over though nothing is wrong with the table. `kind` says which."""
        before, first = self._notes.get(kind, (0, f"{path}, row {row}"))
        self._notes[kind] = before + count, first

    def half_written(self, path: Path, row: int) -> None:
        self.note("half-written last line(s)", path, row)

    def refuse_many(self, good: int) -> None:
        if self.count > tolerated(rows := good + self.count):
            more = f" {self.count:,} of {rows:,} rows are bad, too many to skip."
            raise self._in_order()[0].error(more if self.count > 1 else "")

    def warnings(self) -> list[str]:
        found = [
            f"Skipped {count:,} {kind}, such as {first}." for kind, (count, first) in self._notes.items()
        ]
        if self.count:
            first, *others = self._in_order()
            places = [one.place if one.path == first.path else f"{one.path}, {one.place}" for one in others]
            also = f" Also {'; '.join(places)}{' and more' if self.count > _NAMED else ''}." if places else ""
            found.append(f"Skipped {self.count:,} bad row(s). {first.text(quote=False)}.{also}")
        return found

    def _in_order(self) -> list[Fault]:
        return sorted(self._named, key=lambda fault: (fault.path, fault.row))
