"""A table, or a folder of them, as rows with the columns, order and scaling that the job recorded.

The files are read a block at a time into spools, so memory does not grow with their length.
"""

from pathlib import Path

import numpy as np

from moniqua._util.arrays import Array
from moniqua.data import cells, codes
from moniqua.data.clock import Clock, pace
from moniqua.data.faults import Faults
from moniqua.data.grid import distinct, text
from moniqua.data.labels import LabelReader, SheetLabels, has_label, unlabelled_error
from moniqua.data.names import class_key, quoted
from moniqua.data.samples import Log, Samples, Stored, no_labels
from moniqua.data.settings import Column, DataSettings
from moniqua.data.sheets import Block, Sheet, open_sheets
from moniqua.data.spec import Spec
from moniqua.data.spool import Spool, View
from moniqua.errors import MoniquaError

_FAR = 10  # standard deviations from the job's mean, past which a value suggests another unit
_OTHER_RATE = 1.5  # A log whose steps are this many times shorter than the job's has another rate.
_HOPELESS = 10_000  # With this many bad rows, and more bad than good, the rest is not read.
_NAMED_FAULTS = 10
_TIME_BYTES = 40


def read_table(path: Path, spec: Spec) -> Samples:
    data = spec.data
    if not data.used_columns or not (data.label or data.reconstruct):
        raise MoniquaError(
            f"{path} is a table, but the job lists no columns. "
            "Make the job with `moniqua init --data TABLE --label COLUMN`."
        )
    table = _Table(path, spec)
    expected = [*data.label, *data.time, *(column.name for column in data.used_columns)]
    for sheet in open_sheets(
        path, expected, narrow=len(data.used_columns) == 1 and (not spec.needs_labels or bool(data.ahead))
    ):
        table.read(sheet)
    return table.samples()


class _Table:
    """The rows read so far."""

    def __init__(self, path: Path, spec: Spec) -> None:
        self._path, self._spec, self._data = path, spec, spec.data
        self._columns = [_ColumnReader(column, spec.data) for column in spec.data.used_columns]
        self._amounts = spec.loss == "squared-error"
        self._reader = LabelReader(spec.data.label, spec.data, lambda _: self._amounts)
        self._faults = Faults()
        self._values = Spool(np.float32, len(self._columns))  # A category is one number until it is fetched.
        several = [len(spec.data.label)] if len(spec.data.label) > 1 else []
        self._labels = Spool(np.float32 if self._amounts else np.int32, *several)
        self._lines, self._fresh = Spool(np.uint32), Spool(bool)
        self._times = Spool(f"S{_TIME_BYTES}") if spec.predicting and spec.data.time else None
        self._files: list[str] = []
        self._firsts: list[int] = []
        self._notes: list[str] = []
        self._unlabelled = 0
        # To predict, labels are not needed. Where a log has classes, they part its windows as in training.
        self._parts = spec.predicting and bool(spec.data.window) and not (self._amounts or spec.data.ahead)

    def read(self, sheet: Sheet) -> None:
        data = self._data
        labelled = self._spec.needs_labels or (self._parts and all(map(sheet.has, data.label)))
        labels = self._reader.of(sheet) if labelled else None
        clock = Clock(sheet, data.time) if data.time else None
        places = [sheet.place(reader.column.name) for reader in self._columns]
        numbers = {at for at, one in zip(places, self._columns, strict=True) if one.column.use == "number"}
        texts = set(places) - numbers
        (numbers if self._amounts else texts).update(labels.places if labels else ())
        (numbers if clock and clock.numeric else texts).update(clock.places if clock else ())
        texts.update(clock.places if clock and self._times else ())
        self._files.append("" if sheet.path == self._path else sheet.path.relative_to(self._path).as_posix())
        self._firsts.append(self._values.shape[0])
        broken = True
        for block in sheet.blocks(numbers, texts, self._faults, self._reader.missing):
            good, fresh = self._readable(sheet, block, numbers), block.after_fault.copy()
            fresh[0] |= broken
            if clock:
                fresh |= self._gaps(sheet, clock, block, good)
            targets = self._targets(labels, block, good)
            fresh[1:] |= ~good[:-1]
            broken = not good[-1]
            if good.any():
                block = block.only(good)
                self._values.append(
                    np.column_stack(
                        [one.read(sheet, block, at) for one, at in zip(self._columns, places, strict=True)]
                    )
                )
                self._lines.append(block.rows)
                self._fresh.append(fresh[good])
                if targets is not None:
                    self._labels.append(targets[good])
                if clock and self._times:
                    self._times.append(clock.written(block))
            if self._faults.count > max(_HOPELESS, self._values.shape[0]):
                break

    def samples(self) -> Samples:
        count = self._values.shape[0]
        self._faults.refuse_many(count + self._unlabelled)
        if not count:
            raise unlabelled_error(self._path, self._data.label if self._spec.needs_labels else ())
        notes = [note for reader in self._columns for note in reader.notes(self._path, count)]
        labelled = self._labels.shape[0] == count
        return Samples(
            self._path,
            {"x": self._inputs()},
            self._labels if labelled else no_labels(count),
            list(self._reader.names) if labelled and not self._amounts else None,
            warnings=[*notes, *self._notes[:1], *self._faults.warnings()],
            table=Log(self._files, np.array(self._firsts), self._lines, self._fresh, self._times),
            labelled=labelled,
        )

    def _readable(self, sheet: Sheet, block: Block, numbers: set[int]) -> Array:
        good = np.ones(len(block.rows), bool)
        for place in sorted(numbers.intersection(block.texts)):
            if sheet.header[place] not in self._data.time:
                for at in self._skip(sheet, block, good, np.isinf(block.numbers[place])):
                    self._faults.add(sheet.bad_cell(block.rows[at], place, text(block.texts[place][at])))
        return good

    def _skip(self, sheet: Sheet, block: Block, good: Array, bad: Array) -> list[int]:
        """Clears the `bad` rows in `good`. Returns the first few, which the caller adds to the faults."""
        found = np.flatnonzero(bad & good)
        good[found] = False
        if len(found) and block.rows[found[-1]] == block.unfinished:
            self._faults.half_written(sheet.path, block.unfinished)
            found = found[:-1]
        self._faults.add_unnamed(len(found[_NAMED_FAULTS:]))
        named: list[int] = found[:_NAMED_FAULTS].tolist()
        return named

    def _gaps(self, sheet: Sheet, clock: Clock, block: Block, good: Array) -> Array:
        steps, timed = clock.steps(block)
        for at in self._skip(sheet, block, good, ~timed):
            self._faults.add(clock.bad_time(block, at))
        where = f"{sheet.path}, column {quoted(self._data.time[0])}"
        if np.count_nonzero(steps < 0) > max(1, 2 * int(np.count_nonzero(steps > 0))):
            raise MoniquaError(f"{where}: the times run backwards. Sort the rows, with the oldest first.")
        usual, period = pace(steps[:1000])[0], self._data.period
        if (
            usual
            and period
            and not period / _OTHER_RATE < usual <= max(self._data.max_gap, _OTHER_RATE * period)
        ):
            self._notes.append(
                f"{where}: rows come {max(usual / period, period / usual):.3g} times "
                f"{'less' if usual > period else 'more'} often than in the job's sample. "
                "Check the rate and the unit."
            )
        gaps: Array = ~((steps >= 0) & (steps <= (self._data.max_gap or np.inf)))
        return gaps

    def _targets(self, labels: SheetLabels | None, block: Block, good: Array) -> Array | None:
        """Rows without a label are cleared in `good`, unless they can still serve as inputs."""
        if not labels:
            return None
        with np.errstate(over="ignore"):
            targets = np.column_stack(list(labels.read(block))).astype(self._labels.dtype)
        if self._spec.needs_labels and block.rows[-1] == block.unfinished and self._is_stray(targets[-1]):
            self._skip(labels.sheet, block, good, block.rows == block.unfinished)
        lacking = good & ~has_label(targets).all(axis=1)
        if self._spec.needs_labels and lacking.any():
            kind = "label(s) that are blank" if self._data.ahead else "row(s) with no label"
            self._faults.note(kind, labels.sheet.path, int(block.rows[lacking.argmax()]), int(lacking.sum()))
            if not self._data.ahead:
                self._unlabelled += int(lacking.sum())
                good &= ~lacking
        return targets if len(self._labels.shape) > 1 else targets[:, 0]

    def _is_stray(self, target: Array) -> bool:
        """Whether a label is only the start of the name of a class."""
        if self._amounts or not self._reader.classes:
            return False
        name = class_key(list(self._reader.names)[target[-1]])
        return name not in self._reader.classes and any(one.startswith(name) for one in self._reader.classes)

    def _inputs(self) -> Stored:
        columns, values = [reader.column for reader in self._columns], self._values
        if all(column.use == "number" for column in columns):
            return values
        source = np.repeat(np.arange(len(columns)), [column.width for column in columns])
        value = np.concatenate([np.arange(one.width) if one.use == "category" else [-1] for one in columns])
        hot = np.flatnonzero(value >= 0)

        def fetch(rows: Array) -> Array:
            wide = values[rows].take(source, axis=1)
            wide[:, hot] = wide[:, hot] == value[hot]
            return wide

        return View((values.shape[0], len(source)), values.dtype, fetch)


class _ColumnReader:
    """Reads one column, and counts what is worth a warning. No warning quotes a cell."""

    def __init__(self, column: Column, data: DataSettings) -> None:
        self.column, self._standard = column, data.normalize == "standard"
        self._missing = cells.Missing(data.missing)
        self._positions = {class_key(value): at for at, value in enumerate(column.values)}
        self._blanks = self._far = self._unseen = self._coded = 0
        self._first = ""  # where the first unseen value or likely code stands

    def read(self, sheet: Sheet, block: Block, place: int) -> Array:
        column = self.column
        if column.use == "category":
            return self._category(sheet, block, place)
        values = cells.blanked(block.numbers[place].copy(), column.missing)
        blank = np.isnan(values)
        self._blanks += int(np.count_nonzero(blank))
        values[blank] = column.mean
        far = np.abs(values - column.mean) > _FAR * column.std
        if far.any():
            self._far += int(np.count_nonzero(far))
            if found := codes.peeled(values[far])[1]:
                self._coded += sum(found.values())
                self._mark(sheet, block, np.isin(values, list(found)))
        return ((values - column.mean) / column.std if self._standard else values).astype(np.float32)

    def notes(self, path: Path, rows: int) -> list[str]:
        where = f"{path}, column {quoted(self.column.name)}"
        if self._unseen:
            return [
                f"{where}: {self._unseen:,} cell(s) hold a value that the job does not list, such as the one "
                f"in {self._first}. They count as blank."
            ]
        if 2 * self._blanks > rows:
            return [f"{where}: {self._blanks:,} of {rows:,} cells are blank, and count as the job's mean."]
        if self._coded:
            return [
                f'{where}: {self._coded:,} cell(s) look like a code for "no reading", such as the one in '
                f"{self._first}. They count as amounts. Blank them, or make the job with --missing."
            ]
        if 2 * self._far > rows:
            return [
                f"{where}: most values are far from the job's mean, {self.column.mean:g}. Check the unit."
            ]
        return []

    def _category(self, sheet: Sheet, block: Block, place: int) -> Array:
        at, found = distinct(block.texts[place])
        positions = np.array([self._positions.get(class_key(cell), -1) for cell in found], np.float32)
        blank = np.array([cells.is_blank(cell) or cell in self._missing for cell in found])
        if (unseen := (positions < 0) & ~blank).any():
            self._unseen += int(np.count_nonzero(unseen[at]))
            self._mark(sheet, block, unseen[at])
        chosen: Array = positions[at]
        return chosen

    def _mark(self, sheet: Sheet, block: Block, chosen: Array) -> None:
        self._first = self._first or f"row {block.rows[chosen.argmax()]} of {sheet.path.name}"
