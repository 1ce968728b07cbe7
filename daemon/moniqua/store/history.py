"""A node's history.csv: a row at each change of state, and ever fewer in between, to spare the flash.

Seconds and bytes count on from the last row of the run before. The header is the format's version: a file
with another one is moved aside. No failure here stops training; the checkpoints report a bad disk.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, fields, replace
from functools import partial
from math import isfinite
from pathlib import Path

from moniqua._util.files import write_atomically
from moniqua.errors import MoniquaError
from moniqua.status import BUSY_STATES, STATES, HistoryRow, NodeStatus

COLUMNS = tuple(field.name for field in fields(HistoryRow))
MAX_ROWS = 10_000  # A file with more is thinned. Only changes of state can make so many.
_HEADER = ",".join(COLUMNS) + "\n"
_SPACING = 1 / 200  # Rows are this share of the time trained apart, so a year takes 2,600.


class History:
    """Owns the rows, and keeps the file in step with them."""

    def __init__(
        self,
        path: Path,
        status: Callable[[], NodeStatus],
        clock: Callable[[], float] = time.monotonic,
        submit: Callable[[Callable[[], None]], None] = lambda write: write(),
    ) -> None:
        """The caller must hold the state folder. `submit` runs each write, in order, now or later."""
        self._path, self._status, self._clock, self._submit = path, status, clock, submit
        self._rows: list[HistoryRow] = []
        self._in_step = self._load()  # The file holds the rows written so far, and nothing else.
        last = self._rows[-1] if self._rows else None
        self.earlier_bytes = (last.bytes_sent, last.bytes_received) if last else (0, 0)
        self._seconds = last.seconds if last else 0.0
        self._state, self._noted = "", clock()

    def note(self, state: str, accuracy: float | None = None) -> None:
        """Call often, and at each change of state."""
        now, before = self._clock(), self._state
        if before in BUSY_STATES:
            self._seconds += now - self._noted
        self._state, self._noted = state, now
        if state != before:
            self._add(self._present())
        elif state in BUSY_STATES:
            if self._seconds - self._rows[-1].seconds >= max(1, self._seconds * _SPACING):
                self._add(self._present())
        elif state == "done" and accuracy is not None and accuracy != self._rows[-1].accuracy:
            # Scoring takes a while. What it scored is the model as it was when the job ended.
            self._add(replace(self._rows[-1], accuracy=accuracy))

    def close(self) -> None:
        """Keep what was counted since the last row."""
        if self._state in (*BUSY_STATES, "paused"):
            self._add(self._present())

    def rows(self, limit: int, since: float = 0) -> list[HistoryRow]:
        """At most `limit`, of which the last is the present."""
        return _thinned([*(row for row in self._rows if row.seconds >= since), self._present()], limit)

    def _present(self) -> HistoryRow:
        status, (sent, received) = self._status(), self.earlier_bytes
        return HistoryRow(
            time=time.time(),
            seconds=self._seconds,
            state=status.state,
            steps=status.steps,
            fleet_steps=status.fleet_steps,
            loss=status.loss,
            accuracy=status.accuracy,
            gap=status.gap,
            bytes_sent=sent + status.bytes_sent,
            bytes_received=received + status.bytes_received,
        )

    def _load(self) -> bool:
        try:
            text = self._path.read_text("ascii", errors="replace")
            if not text.startswith(_HEADER) and text.count("\n") > 1:
                self._path.replace(self._path.with_suffix(".old.csv"))
                return False
        except OSError:
            return False
        # A power cut can leave half a line, or a stretch of zeros.
        *lines, torn = text.removeprefix(_HEADER).split("\n")
        self._rows = [row for line in lines if (row := _parse(line))]
        return text.startswith(_HEADER) and len(self._rows) == len(lines) and not torn

    def _add(self, row: HistoryRow) -> None:
        self._rows.append(row)
        if thin := len(self._rows) > MAX_ROWS:
            self._rows = _thinned(self._rows, MAX_ROWS // 2)
        self._submit(partial(self._write, self._rows, len(self._rows), thin))

    def _write(self, rows: list[HistoryRow], count: int, afresh: bool) -> None:
        """Make the file hold the first `count` rows."""
        append, self._in_step = self._in_step and not afresh, False
        with suppress(OSError, MoniquaError):
            if append and self._path.exists():
                with self._path.open("ab") as file:
                    file.write(_line(rows[count - 1]).encode())
            else:
                write_atomically(self._path, "".join([_HEADER, *map(_line, rows[:count])]).encode())
            self._in_step = True


def _line(row: HistoryRow) -> str:
    unix, seconds, *rest = astuple(row)
    cells = ("" if cell is None else f"{cell:.5g}" if isinstance(cell, float) else str(cell) for cell in rest)
    return f"{unix:.3f},{seconds:.3f},{','.join(cells)}\n"


def _parse(line: str) -> HistoryRow | None:
    try:
        unix, seconds, state, steps, fleet_steps, loss, accuracy, gap, sent, received = line.split(",")
        row = HistoryRow(
            float(unix),
            float(seconds),
            state,
            int(steps),
            int(fleet_steps),
            float(loss) if loss else None,
            float(accuracy) if accuracy else None,
            float(gap) if gap else None,
            int(sent),
            int(received),
        )
    except ValueError:
        return None
    counts = (row.seconds, row.steps, row.fleet_steps, row.bytes_sent, row.bytes_received)
    sound = state in STATES and isfinite(row.time) and all(0 <= count < 1 << 63 for count in counts)
    return row if sound else None


def _thinned(rows: list[HistoryRow], limit: int) -> list[HistoryRow]:
    """The first row, the last, and the rest as evenly over the time trained as they allow."""
    if len(rows) <= limit:
        return rows
    first, span = rows[0].seconds, rows[-1].seconds - rows[0].seconds or 1
    slots = {min(max(int((row.seconds - first) / span * (limit - 2)), 0), limit - 2): row for row in rows[1:]}
    return [rows[0], *slots.values()]
