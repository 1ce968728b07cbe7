"""The cells of regular lines, a column at a time, with no Python object for each."""

from collections.abc import Iterable

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from moniqua._util.arrays import Array
from moniqua.data import cells

NEWLINE, QUOTE = b'\n"'
_WIDEST = 256  # bytes. A column with a longer cell is not padded to one width.


def cell_ends(data: bytes, delimiter: str) -> tuple[Array, Array]:
    """Where each cell ends, and the numbers of the lines whose quotes do not simply enclose cells."""
    codes = np.frombuffer(data, np.uint8)
    breaks, odd = codes == NEWLINE, np.zeros(0, np.int64)
    ends = np.flatnonzero(breaks | (codes == ord(delimiter)))
    if QUOTE in data:
        quotes = np.flatnonzero(codes == QUOTE)
        line = np.searchsorted(np.flatnonzero(breaks), quotes)
        unpaired = np.bincount(line) % 2 == 1
        quotes, line = quotes[~unpaired[line]], line[~unpaired[line]]
        outside = np.stack([codes[quotes[::2] - 1], codes[quotes[1::2] + 1]])
        stray = ~np.isin(outside, (ord(delimiter), NEWLINE, QUOTE)).all(axis=0)
        odd = np.concatenate([np.flatnonzero(unpaired), line[::2][stray]])
        ends = ends[np.cumsum(np.bincount(np.searchsorted(ends, quotes), minlength=len(ends))) % 2 == 0]
    return ends, odd


def text(cell: bytes) -> str:
    return cell.decode(errors="replace").replace('""', '"')


def runs(texts: Array) -> Array:
    """The rows that differ from the row before. In a log they are few."""
    if texts.dtype.kind == "S" and texts.itemsize % 8 == 0:  # Words compare far quicker than strings.
        words = texts.view(np.uint64).reshape(len(texts), -1).T
        differs = np.logical_or.reduce([word[1:] != word[:-1] for word in words])
    else:
        differs = texts[1:] != texts[:-1]
    return np.flatnonzero(np.append(len(texts) > 0, differs))


def distinct(texts: Array) -> tuple[Array, list[str]]:
    """Each cell's position among the column's different cells, and those in the order of their first rows."""
    firsts = runs(texts)
    found = texts[firsts].tolist()
    places = {cell: at for at, cell in enumerate(dict.fromkeys(found))}
    positions = np.fromiter(map(places.__getitem__, found), np.intp, len(found))
    return np.repeat(positions, np.diff(firsts, append=len(texts))), _decoded(places)


def _decoded(found: Iterable[bytes]) -> list[str]:
    return text(b"\n".join([*found, b""])).split("\n")[:-1]


class Grid:
    """Lines that each have `width` cells, which end at `ends`."""

    def __init__(self, data: bytes, ends: Array, width: int) -> None:
        self._data, self._ends, self._width = data, ends, width
        self._codes = np.frombuffer(data + bytes(_WIDEST), np.uint8)
        self._quoted = QUOTE in data

    def texts(self, place: int, rows: Array | slice = slice(None)) -> Array:
        """As bytes, which `text` and `distinct` decode."""
        starts, ends = (bound[rows] for bound in self._bounds(place))
        lengths = ends - starts
        if (width := max(8, -(-int(lengths.max()) // 8) * 8)) > _WIDEST:
            return np.array([self._data[start:end] for start, end in zip(starts, ends, strict=True)], object)
        windows = sliding_window_view(self._codes, width).view(f"S{width}")[:, 0]
        masks = np.tri(width + 1, width, -1, np.uint8) * np.uint8(255)
        words: Array = windows[starts].view(np.uint64) & masks.view(f"V{width}")[lengths, 0].view(np.uint64)
        return words.view(f"S{width}")

    def numbers(self, place: int, mark: str | None, missing: cells.Missing, compiled: bool) -> Array:
        """As `cells.numbers` gives them. The `compiled` way is quicker, but takes a while to load."""
        values = np.full(len(self._ends) // self._width, np.inf)
        if compiled:
            from moniqua.data.decimals import read_decimals

            read_decimals(self._codes, *self._bounds(place), ord(mark or "\0"), values)
        if len(others := np.flatnonzero(np.isinf(cells.bounded(values)))):
            texts = self.texts(place, others)
            if (plain := cells.plain_numbers(texts, mark)) is None:
                positions, found = distinct(texts)
                plain = missing.numbers(found, mark)[positions]
            values[others] = plain
        return missing.blanked(values)

    def _bounds(self, place: int) -> tuple[Array, Array]:
        ends, width = self._ends[place :: self._width].copy(), self._width
        starts = 1 + (
            self._ends[place - 1 :: width] if place else np.append(-1, self._ends[width - 1 : -1 : width])
        )
        if self._quoted:
            quoted = self._codes[starts] == QUOTE
            starts, ends = starts + quoted, ends - quoted
        return starts, ends
