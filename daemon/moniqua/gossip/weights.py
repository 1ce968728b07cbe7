"""The live weights as gossip sees them. Training adds to the same buffer, under the same lock."""

import threading
from bisect import bisect_left

import numpy as np

from moniqua._util.arrays import Floats, Layout
from moniqua.codec.cut import Piece, split
from moniqua.codec.sketch import norm, sketch
from moniqua.errors import PeerError

_FARTHEST = 4.0  # times the model's own norm; no healthy neighbour is this far away


class Model:
    def __init__(self, layout: Layout, weights: Floats) -> None:
        """`weights` must still be the job's first ones: distances are measured from them."""
        self.layout, self.weights = layout, weights
        self.lock = threading.Lock()
        self.trained = sum(tensor.size for tensor in layout if tensor.trained)
        self._parts = [part for tensor in layout for part in split(Piece(tensor.size, tensor.trained))]
        self._offsets: list[int] = np.cumsum([0] + [part.size for part in self._parts]).tolist()
        self._origin = self.sketch = sketch(weights[: self.trained])
        self.measure()

    def measure(self) -> None:
        """Take a fresh sketch."""
        with self.lock:
            self.sketch = sketch(self.weights[: self.trained])
        self.norm = norm(self.sketch)
        # The floor keeps float32 rounding from counting as disagreement in a model that has barely moved.
        self.travelled = max(norm(self.sketch - self._origin), 1e-3 * self.norm, 1e-12)

    def gap_to(self, other: Floats) -> float:
        """How far another model is, as a share of the distance that training has moved this one.

        The weights' own size would be the wrong yardstick: fine-tuning barely changes it.
        """
        return float(np.linalg.norm(other.astype(np.float64) - self.sketch)) / self.travelled

    def windows(self, size: int) -> list[tuple[int, int, tuple[Piece, ...]]]:
        """The whole buffer as (start, end, pieces), in runs of about `size` values."""
        windows, first = [], 0
        while first < len(self._parts):
            last = min(bisect_left(self._offsets, self._offsets[first] + size), len(self._parts))
            windows.append((self._offsets[first], self._offsets[last], tuple(self._parts[first:last])))
            first = last
        return windows

    def check(self, gap: Floats, statistics: int) -> float:
        """The squared size of a gap that is safe to close. Its last `statistics` values have no set scale."""
        size = norm(gap[: gap.size - statistics])
        if size > _FARTHEST * self.norm + 1:
            self.measure()  # weights that began near zero soon outgrow their last measurement
        if not (size <= _FARTHEST * self.norm + 1 and np.isfinite(gap[gap.size - statistics :]).all()):
            raise PeerError("holds weights far from this node's: one of the two has exploded")
        return size**2
