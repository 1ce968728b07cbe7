"""Large sets of whole numbers, held as ranges, so that a log's windows cost no memory each."""

from collections.abc import Iterable

import numpy as np

from moniqua._util.arrays import Array


class Ranges:
    """Numbers in rising order. Range i holds `counts[i]` of them, `step` apart from `firsts[i]`."""

    def __init__(self, firsts: Array, counts: Array, step: int = 1) -> None:
        self._firsts, self._counts = (np.asarray(one, np.int64)[counts > 0] for one in (firsts, counts))
        self._step, self._before = step, np.concatenate([[0], np.cumsum(self._counts)])

    @classmethod
    def between(cls, firsts: Array, ends: Array) -> "Ranges":
        return cls(firsts, ends - firsts)

    @classmethod
    def of(cls, pieces: Iterable[Array], step: int = 1) -> "Ranges":
        """From the numbers themselves, in rising order, a piece at a time."""
        firsts, counts = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for piece in pieces:
            if len(piece):
                starts = np.concatenate([[0], np.flatnonzero(np.diff(piece) != step) + 1])
                firsts.append(piece[starts])
                counts.append(np.diff(starts, append=len(piece)))
        return cls(np.concatenate(firsts), np.concatenate(counts), step)

    def __len__(self) -> int:
        return int(self._before[-1])

    def __getitem__(self, positions: Array) -> Array:
        at = np.searchsorted(self._before, positions, "right") - 1
        numbers: Array = self._firsts[at] + (positions - self._before[at]) * self._step
        return numbers

    def below(self, limits: Array) -> Array:
        """How many of the numbers are less than each limit."""
        if not len(self):
            return np.zeros(len(limits), np.int64)
        at = np.maximum(np.searchsorted(self._firsts, limits, "right") - 1, 0)
        inside = -((self._firsts[at] - limits) // self._step)
        counts: Array = self._before[at] + np.clip(inside, 0, self._counts[at])
        return counts

    def __and__(self, other: "Ranges") -> "Ranges":
        """The numbers in both. Their steps must be 1."""
        edges = np.unique(np.concatenate([*self._edges(), *other._edges()]))
        shared = np.minimum(np.diff(self.below(edges)), np.diff(other.below(edges)))
        return Ranges(edges[:-1], shared)

    def _edges(self) -> tuple[Array, Array]:
        return self._firsts, self._firsts + self._counts
