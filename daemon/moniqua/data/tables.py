"""A table as samples, with the columns, order and scaling that the job recorded."""

from collections import Counter
from pathlib import Path

import numpy as np

from moniqua._util.arrays import Array
from moniqua.data import cells
from moniqua.data.names import class_key, quoted
from moniqua.data.samples import Loaded, Samples
from moniqua.data.settings import Column
from moniqua.data.sheets import Block, Sheet
from moniqua.data.spec import Spec
from moniqua.errors import MoniquaError

_FAR = 10  # standard deviations from the job's mean, past which a value suggests another unit


def read_table(path: Path, spec: Spec) -> Samples:
    settings = spec.data
    used = [column for column in settings.columns if column.width]
    if not used or not settings.label:
        raise MoniquaError(
            f"{path} is a table, but the job lists no columns. "
            "Make the job with `moniqua init --data TABLE --label COLUMN`."
        )
    sheet = Sheet(path, [*settings.label, *(column.name for column in used)])
    label_places = [sheet.place(name) for name in settings.label]
    readers = [_ColumnReader(sheet, column, settings.normalize == "standard") for column in used]
    codes: dict[str, int] = {}
    inputs, labels, numbers = [], [], []
    unlabelled: list[int] = []
    for whole in sheet.blocks():
        block = labelled(whole, label_places)
        if len(block.rows) < len(whole.rows):
            unlabelled += sorted(set(whole.rows) - set(block.rows))
        if block.rows:
            inputs.append(np.column_stack([reader.read(block) for reader in readers]).astype(np.float32))
            labels.append(np.column_stack([_coded(sheet, block, place, codes) for place in label_places]))
            numbers.append(np.array(block.rows))
    if not inputs:
        raise no_labels(path, settings.label[0])
    rows = np.concatenate(numbers)
    notes = sheet.notes + [note for reader in readers for note in reader.notes(len(rows))]
    if unlabelled:
        notes.append(
            f"Skipped {len(unlabelled):,} row(s) with no label, such as {path}, row {unlabelled[0]}."
        )
    targets = np.concatenate(labels)
    return Samples(
        path,
        {"x": Loaded(np.concatenate(inputs))},
        Loaded(targets[:, 0] if len(label_places) == 1 else targets),
        list(codes),
        lambda row: f"row {rows[row]}",
        notes,
        table=True,
    )


def no_labels(path: Path, label: str) -> MoniquaError:
    return MoniquaError(f"{path} has no row with a label. Fill in the column {quoted(label)}.")


def labelled(block: Block, label_places: list[int]) -> Block:
    """The block without its rows that lack a label."""
    if all(all(map(str.strip, block.columns[place])) for place in label_places):
        return block
    kept = [at for at in range(len(block.rows)) if all(block.columns[p][at].strip() for p in label_places)]
    return Block([block.rows[at] for at in kept], [tuple(cut[at] for at in kept) for cut in block.columns])


def _coded(sheet: Sheet, block: Block, place: int, codes: dict[str, int]) -> Array:
    """Each label's position in `codes`, which grows. Numbers are respelt as Python reads them."""
    mark, found = sheet.marks[place], {}
    for cell in dict.fromkeys(block.columns[place]):
        name = cell.strip()
        if (mark != "." or not name.replace(".", "", 1).isdigit()) and cells.is_number(name):
            try:
                name = name if name.isdigit() else repr(cells.number(name, mark)).removesuffix(".0")
            except ValueError:
                raise sheet.bad_cell(block.rows[block.columns[place].index(cell)], place, cell) from None
        found[cell] = codes.setdefault(name, len(codes))
    return np.fromiter(map(found.__getitem__, block.columns[place]), np.int32, len(block.rows))


class _ColumnReader:
    def __init__(self, sheet: Sheet, column: Column, standard: bool) -> None:
        self._sheet, self._column, self._standard = sheet, column, standard
        self._place = sheet.place(column.name)
        self._positions = {class_key(value): at for at, value in enumerate(column.values)}
        self._blanks = self._far = 0
        self._unseen: Counter[str] = Counter()

    def read(self, block: Block) -> Array:
        texts = block.columns[self._place]
        if self._column.use == "category":
            return self._one_hot(texts)
        values = cells.numbers(texts, self._sheet.marks[self._place])
        if (bad := np.isinf(values)).any():
            raise self._sheet.bad_cell(block.rows[bad.argmax()], self._place, texts[bad.argmax()])
        blank = np.isnan(values)
        self._blanks += int(blank.sum())
        values[blank] = self._column.mean
        self._far += int((np.abs(values - self._column.mean) > _FAR * self._column.std).sum())
        return (values - self._column.mean) / self._column.std if self._standard else values

    def notes(self, rows: int) -> list[str]:
        where = f"{self._sheet.path}, column {quoted(self._column.name)}"
        if self._unseen:
            return [
                f"{where}: {self._unseen.total():,} cell(s) hold a value that the job does not list, such as "
                f"{quoted(next(iter(self._unseen)))}. They count as blank."
            ]
        if 2 * self._blanks > rows:
            return [f"{where}: {self._blanks:,} of {rows:,} cells are blank, and count as the job's mean."]
        if 2 * self._far > rows:
            return [
                f"{where}: most values are far from the job's mean, {self._column.mean:g}. Check the unit."
            ]
        return []

    def _one_hot(self, texts: tuple[str, ...]) -> Array:
        found = {}
        for cell, count in Counter(texts).items():
            found[cell] = self._positions.get(class_key(cell), -1)
            if found[cell] < 0 and not cells.is_blank(cell):
                self._unseen[cell] += count
        positions = np.fromiter(map(found.__getitem__, texts), np.int64, len(texts))
        hot: Array = positions[:, None] == np.arange(self._column.width)
        return hot
