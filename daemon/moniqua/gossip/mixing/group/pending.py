"""A node's steps that the group has not taken yet, and how a pass's mean is applied.

Every node applies the same mean in the same way, so the fleet's model stays the same bits on all of them.
"""

from abc import ABC, abstractmethod

import numpy as np

from moniqua._util.arrays import Array, Floats, aligned_zeros
from moniqua._util.jit import kernel
from moniqua.codec import lowrank
from moniqua.codec.lowrank import STRIP, expand_strip, new_scratch
from moniqua.gossip.mixing.group.shape import Shape
from moniqua.gossip.weights import Weights
from moniqua.training.denormals import FlushedDenormals
from moniqua.training.optimizers import descend

NOTHING = np.zeros(0, np.float32)
# What a pass does not carry fades, by this share over the rank but at least _LEAST_FADING. Old gradients are
# of little use, and the fading bounds what a node takes with it when it leaves.
_FADING, _LEAST_FADING = 0.4, 0.03


class Projection:
    """A shape with its bases.

    All members hold the same one, because each follows from the last pass's mean.
    """

    def __init__(
        self, shape: Shape, seed: int, earlier: "Projection | None" = None, mean: Floats = NOTHING
    ) -> None:
        self.shape, self.bases = shape, aligned_zeros(shape.size)
        table, bases = (earlier.shape.table, earlier.bases) if earlier else (shape.table, self.bases)
        lowrank.next_bases(table, bases, mean if earlier else bases, seed, shape.table, self.bases)

    def expand_into(self, target: Floats, vector: Floats) -> None:
        lowrank.add_expansion(self.shape.table, self.bases, vector, target)

    def of(
        self,
        buffer: Floats,
        sent: "tuple[Projection, Floats] | None" = None,
        keep: float = 1,
        addition: Floats = NOTHING,
        weight: float = 0,
    ) -> Floats:
        """Set `buffer` to keep * (buffer - sent) + weight * addition, and return its projection."""
        vector, (old, given) = aligned_zeros(self.shape.size), sent or (self, NOTHING)
        with FlushedDenormals():
            lowrank.accumulate(
                buffer, old.shape.table, old.bases, given, float(keep), addition, float(weight),
                self.shape.table, self.bases, vector,
            )  # fmt: skip
        return vector


class Pending(ABC):
    local: bool  # Training applies its own steps, so it need not wait for a pass.

    def __init__(self, weights: Weights) -> None:
        self._weights = weights

    def add(self, projection: Projection, gradient: Floats, weight: float) -> None:  # noqa: B027
        """Take a gradient that training has held back."""

    @abstractmethod
    def project(self, projection: Projection, share: float) -> Floats:
        """This node's contribution to a pass. It holds `share` of the group's samples."""

    @abstractmethod
    def commit(self, projection: Projection, mean: Floats, sent: Floats, rate: float) -> None:
        """Apply a finished pass. Nothing changes before this, so a pass that is cut short loses no step."""


class HeldBack(Pending):
    """For skewed data. Gradients are taken at the fleet's model, and the optimizer runs on their mean.

    The devices' opposite pulls cancel in the mean, so no node fits its own data, and a low rank is enough.
    """

    local = False

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self._gradients = NOTHING  # A node that never takes a step needs no buffer.
        # The last pass's part is taken out when the next gradient is added, to save a pass over memory.
        self._sent: tuple[Projection, Floats] | None = None
        self._projected: tuple[Projection | None, Floats] = None, NOTHING

    def add(self, projection: Projection, gradient: Floats, weight: float) -> None:
        if not self._gradients.size:
            self._gradients = aligned_zeros(self._weights.values.size)
        sent, self._sent = self._sent, None
        keep = 1 - max(_FADING / sent[0].shape.rank, _LEAST_FADING) if sent else 1
        self._projected = projection, projection.of(self._gradients, sent, keep, gradient, weight)

    def project(self, projection: Projection, share: float) -> Floats:
        if not self._gradients.size:
            return np.zeros(projection.shape.size, np.float32)
        if self._projected[0] is not projection:
            self.add(projection, NOTHING, 0)
        return self._projected[1]

    def commit(self, projection: Projection, mean: Floats, sent: Floats, rate: float) -> None:
        shape = projection.shape
        with self._weights.editing() as values, FlushedDenormals():
            step = self._weights.optimizer.next_step(_length(mean[: shape.trained]), rate)
            _descend_along(shape.trained_table, projection.bases, mean, values, *step)
            values[self._weights.trained :] += mean[shape.trained :]
        self._sent = (projection, sent) if self._gradients.size else None


class LocalSteps(Pending):
    """For evenly mixed data. Each node trains a copy of its own, and passes average how far the copies moved.

    A pass then pays for many steps. What is pending is the node's copy less the fleet's model.
    """

    local = True

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self._own = NOTHING
        weights.fork()

    def project(self, projection: Projection, share: float) -> Floats:
        with self._weights.editing() as values:
            self._own = projection.of(values) - projection.of(self._weights.common)
        return np.float32(share) * self._own

    def commit(self, projection: Projection, mean: Floats, sent: Floats, rate: float) -> None:
        with self._weights.editing() as values:
            projection.expand_into(self._weights.common, mean)
            projection.expand_into(values, mean - self._own)


@kernel
def _length(values: Floats) -> float:
    """It sums in a fixed order, so that every node clips by the same factor."""
    total = 0.0
    for i in range(values.size):
        total += np.float64(values[i]) ** 2
    return float(np.sqrt(total))


@kernel
def _descend_along(
    table: Array,
    bases: Floats,
    mean: Floats,
    weights: Floats,
    momentum: Floats,
    variance: Floats,
    factors: Floats,
) -> None:
    """The gradient is built a strip at a time and used while in the cache, so it never goes to memory."""
    scratch = new_scratch(table)
    for entry in table:
        for first in range(0, entry[1], STRIP):
            gradient = expand_strip(entry, bases, mean, first, scratch)
            descend(weights, gradient, entry[0] + first * entry[2], momentum, variance, factors)
