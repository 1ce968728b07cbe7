"""Rows that are read from a file by position, and rows that go to a temporary file once they are many.

Nothing is memory-mapped: touching a mapped page of a file that has been cut short kills the process.
"""

import tempfile
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import numpy as np

from moniqua._util.arrays import Array
from moniqua.data.samples import CHUNK_BYTES, Rows, Shaped, row_bytes
from moniqua.errors import MoniquaError

SPOOL_BYTES = 16 << 20  # More rows than this go to disk.
_SKIPPED_BYTES = 8192  # Reading through a hole of this size is quicker than another call.


class FileRows:
    """Owns an open file that holds rows one after another, from `offset`."""

    def __init__(self, file: IO[bytes], offset: int, like: Shaped) -> None:
        self.file, self._offset, self._like = file, offset, like
        self._lock = threading.Lock()  # Training and scoring share the file's position.
        weakref.finalize(self, file.close)

    def __getitem__(self, rows: Array) -> Array:
        """Raises EOFError if the file ends too soon."""
        values, size = np.empty((len(rows), *self._like.shape[1:]), self._like.dtype), row_bytes(self._like)
        if not len(rows):
            return values
        order = np.argsort(rows, kind="stable")
        ordered = rows[order]
        reach, piece = 1 + _SKIPPED_BYTES // size, max(1, CHUNK_BYTES // size)
        cuts = np.flatnonzero((np.diff(ordered) > reach) | (np.diff(ordered // piece) > 0)) + 1
        for start, end in zip([0, *cuts.tolist()], [*cuts.tolist(), len(rows)], strict=True):
            first = int(ordered[start])
            stretch = self.stretch(first, int(ordered[end - 1]) + 1)
            values[order[start:end]] = stretch.take(ordered[start:end] - first, axis=0)
        return values

    def stretch(self, first: int, end: int) -> Array:
        values = np.empty((end - first, *self._like.shape[1:]), self._like.dtype)
        file: Any = self.file
        with self._lock:
            file.seek(self._offset + first * row_bytes(self._like))
            if file.readinto(values.reshape(-1).view(np.uint8)) < values.nbytes:
                raise EOFError("it is cut short")
        return values


class Spool:
    """Rows that are appended a block at a time, and then read in any order."""

    def __init__(self, dtype: Any, *row: int) -> None:
        self.dtype, self.shape = np.dtype(dtype), (0, *row)
        self._blocks = [np.empty(self.shape, self.dtype)]
        self._disk: FileRows | None = None

    def append(self, block: Array) -> None:
        self._blocks.append(np.ascontiguousarray(block, self.dtype))
        self.shape = (self.shape[0] + len(block), *self.shape[1:])
        if self.shape[0] * row_bytes(self) > SPOOL_BYTES:
            try:
                like = np.empty((0, *self.shape[1:]), self.dtype)
                self._disk = self._disk or FileRows(tempfile.TemporaryFile(), 0, like)  # noqa: SIM115
                while self._blocks:
                    self._disk.file.write(self._blocks.pop(0).data)
                self._disk.file.flush()
            except OSError as error:
                raise MoniquaError(
                    f"Cannot keep the data's rows in {tempfile.gettempdir()}: {error.strerror}. "
                    "Set TMPDIR to a larger disk."
                ) from None

    def __getitem__(self, rows: Array) -> Array:
        if self._disk:
            first, count = int(rows[0]) if len(rows) else 0, len(rows)
            if count and rows[-1] == first + count - 1 and (np.diff(rows) == 1).all():
                return self._disk.stretch(first, first + count)
            return self._disk[rows]
        if len(self._blocks) > 1:
            self._blocks = [np.concatenate(self._blocks)]
        return self._blocks[0].take(rows, axis=0)

    def keep(self, rows: Array) -> Rows:
        return selected(self, rows)


@dataclass(frozen=True)
class View:
    """Rows that are made from others when they are asked for."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    fetch: Callable[[Array], Array]

    def __getitem__(self, rows: Array) -> Array:
        return self.fetch(rows)

    def keep(self, rows: Array) -> Rows:
        return selected(self, rows)


def selected(array: Rows, rows: Array) -> Rows:
    if len(rows) == array.shape[0]:
        return array
    return View((len(rows), *array.shape[1:]), array.dtype, lambda chosen: array[rows[chosen]])
