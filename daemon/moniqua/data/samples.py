"""What every file reader returns: samples as stored, before any reshaping, scaling or sharding."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any, Protocol

import numpy as np

from moniqua._util.arrays import Array

MEMORY_BYTES = 128 << 20  # a shard of an array that is larger than this stays on disk
CHUNK_BYTES = 1 << 20
LABEL_NAMES = ("y", "Y")


class Shaped(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...


class Rows(Shaped, Protocol):
    """Samples along the first axis, fetched by an array of row numbers. A NumPy array is one."""

    def __getitem__(self, rows: Array, /) -> Array: ...


class Stored(Shaped, Protocol):
    """Samples whose shape is known, but which may not have been read yet."""

    def keep(self, rows: Array) -> Rows:
        """Select these rows, given in ascending order. The result numbers them from 0."""


class Loaded:
    def __init__(self, array: Array) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def keep(self, rows: Array) -> Rows:
        return self.array if len(rows) == len(self.array) else self.array[rows]


@dataclass(frozen=True, eq=False)
class Samples:
    """One source's inputs and labels, which all have the same number of rows."""

    origin: object  # errors name the source by its str()
    inputs: dict[str, Stored]
    labels: Stored
    names: list[str] | None = None  # if given, `labels` holds positions in this list
    place: Callable[[int], str] = lambda row: f"row {row} (counted from 0)"
    warnings: list[str] = field(default_factory=list)
    photos: bool = False
    table: bool = False

    def __len__(self) -> int:
        return self.labels.shape[0]

    def where(self, row: int) -> str:
        return f"{self.origin}, {self.place(int(row))}"


def row_bytes(array: Shaped) -> int:
    return prod(array.shape[1:]) * array.dtype.itemsize


def chunks(array: Rows) -> Iterator[tuple[Array, Array]]:
    """All rows, as (row numbers, values), a bounded piece at a time."""
    step = max(1, CHUNK_BYTES // row_bytes(array))
    for start in range(0, array.shape[0], step):
        rows = np.arange(start, min(start + step, array.shape[0]))
        yield rows, array[rows]
