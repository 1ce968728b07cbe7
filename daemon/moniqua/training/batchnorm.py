"""Keeps BatchNorm right when the nodes' data differ.

In training mode a node normalizes by its own batches, but an export normalizes by the fleet's running
statistics. On skewed data those are different functions, so even exact averaging trains the wrong one. A node
that finds its data skewed therefore helps to pool the statistics first, and then trains with them frozen.

Arrays of moments here have two rows, means and variances, and a column for each channel of each layer.
"""

from collections.abc import Sequence

import numpy as np

from moniqua._util.arrays import Array, Floats, Layout
from moniqua.autodiff import Norm

_FREEZE_AT = 0.25  # After this share of the job, the pooled statistics have settled enough to keep.
_PRETRAINED_UNTIL = 0.1  # After this share, the weights may no longer fit a pretrained model's statistics.
_RATE = 0.1  # the weight of the newest value in the moving averages here
_MIX_RATE = 0.2  # the same for the average offset, which is measured only when gossip has mixed
_FEWEST_STEPS = 4  # Fewer steps do not show how much a node's batches vary.
_BATCH = 32  # An offset beyond the sampling noise of a batch of this size does harm, even in smaller batches.
_STALE = 0.05  # Statistics this far from a batch's, in squared standard deviations, were frozen before.
_SMALLEST_FLAT = 4  # With fewer values for each channel, normalizing by the batch erases the samples.
_GATHERED = 100
_TINY = 1e-5


class RunningStatistics:
    """Decides at each step whether a node's BatchNorms are frozen, and how their statistics change.

    It needs nothing from gossip but the averaged statistics, and it stores nothing. Once frozen, it stays
    frozen. Unless the data is skewed, it leaves each step's changes as PyTorch would make them.
    """

    def __init__(self, norms: Sequence[Norm], layout: Layout, initial: Floats) -> None:
        """`initial` holds the model file's statistics, laid out as the tail of the weights is."""
        start = next(tensor.offset for tensor in layout if not tensor.trained)
        places = {t.name: np.arange(t.size) + t.offset - start for t in layout if not t.trained}
        self._places = np.hstack([[places[norm.mean], places[norm.variance]] for norm in norms])
        self._layers = np.repeat(np.arange(len(norms)), [places[norm.mean].size for norm in norms])
        self._rates = np.array([max(1 - norm.momentum, _TINY) for norm in norms])[self._layers]
        self._initial = initial[self._places]
        self._pretrained = bool((self._initial != [[0], [1]]).any())
        self._smallest = _SMALLEST_FLAT if any(norm.flat for norm in norms) else 2
        self._gathered = 0  # batches that were too small to normalize by
        self._skew: _Skew | None = None
        self._restoring = self._frozen = False

    def frozen(self, progress: float, size: int) -> bool:
        """Whether the next step runs in inference mode. A node that starts late tries that mode first."""
        late = progress >= (_PRETRAINED_UNTIL if self._pretrained else _FREEZE_AT)
        return self._frozen or size < self._smallest or (self._skew is None and late)

    def correct(self, read: Floats, changes: Floats, size: int, progress: float) -> bool:
        """Correct a step's `changes` in place, given the statistics that it `read` and its batch's size.

        Returns False if the step ran in inference mode by mistake, and must be run again.
        """
        running, change = read[self._places], changes[self._places]
        moments, rates = running + change / self._rates, self._rates
        if size < self._smallest:
            changes[self._places] = self._gather(running, moments, progress)
            return True
        if self._skew is None:
            trying, self._skew = self.frozen(progress, size), _Skew(running, self._layers)
            if trying:  # Sampling noise alone explains a squared distance of about 1.5 / size.
                self._frozen = bool(
                    _by_layer(_offset(moments, running), self._layers).max() > _STALE + 2 / size
                )
                if not self._frozen:
                    return False
        if self._frozen:
            # Going back to a pretrained model's statistics undoes the few steps that it took to see the skew.
            restoring = self._restoring and progress < _FREEZE_AT
            change = (self._initial - running) * np.float32(0.5 * restoring)
        else:
            if self._skew.measure(running, moments, size):
                rates = np.maximum(rates, _RATE)  # Slower statistics would not settle before they freeze.
                change = (rates * (moments - running)).astype(np.float32)
                change[1] += rates * (moments[0] - self._skew.pooled[0]) ** 2  # the variance between nodes
                self._restoring = self._pretrained and progress < _PRETRAINED_UNTIL
                self._frozen = self._restoring or progress >= _FREEZE_AT
            self._skew.record(change, rates)
        changes[self._places] = change
        return True

    def _gather(self, running: Array, moments: Array, progress: float) -> Array:
        """The change for a batch that is too small to normalize by, which runs in inference mode.

        No gradient passes through the statistics then, so the weights could chase them for ever. A fresh
        model's therefore follow the data for the first batches only.
        """
        self._gathered += 1
        if self._pretrained or self._gathered > _GATHERED or progress >= _FREEZE_AT:
            return np.zeros_like(running)
        spread = moments[1] + (moments[0] - running[0]) ** 2
        change: Array = (np.stack([moments[0], spread]) - running) / (self._gathered + 1)
        return change


class _Skew:
    """Compares the fleet's running statistics with those that this node would have kept alone.

    Both trail the changing weights by the same lag, so their offset is only sampling noise on even data.
    """

    def __init__(self, running: Array, layers: Array) -> None:
        self.pooled = running  # the running statistics, as gossip last left them
        self._layers, self._steps = layers, 0
        self._own = self._before = self._expected = self._moments = running
        self._rates = self._filled = np.zeros(layers.size)  # `_own` is this share of the way from its start.
        self._offset = np.zeros(running.shape)
        self._noise = np.zeros(layers[-1] + 1)  # for each layer, the squared offset of a batch of one sample
        self._size = 1

    def measure(self, running: Array, moments: Array, size: int) -> bool:
        """Take in a step's running statistics and batch moments, and return whether the data is skewed."""
        if self._steps:
            spread = _by_layer(_offset(moments, self._moments), self._layers) / (1 / size + 1 / self._size)
            self._noise += max(1 / self._steps, _RATE) * (spread - self._noise)
        if not np.array_equal(running, self._before):  # Otherwise the last step was not applied.
            self._own = self._own + self._rates * (self._moments - self._own)
            self._filled = self._filled + self._rates * (1 - self._filled)
            # Between two mixes the running statistics become the node's own, so only a mix shows the offset.
            if self._steps and not np.array_equal(running, self._expected):
                self.pooled = running
                self._offset += _MIX_RATE * (_offset(self._own, running) / self._filled - self._offset)
        self._steps += 1
        self._before, self._moments, self._size = running, moments, size
        limit = self._noise / max(size, _BATCH)
        return self._steps > _FEWEST_STEPS and bool((_by_layer(self._offset, self._layers) > limit).any())

    def record(self, change: Array, rates: Array) -> None:
        """Note the change that this node makes, to tell it from what gossip does."""
        self._expected, self._rates = self._before + change, rates


def _offset(moments: Array, reference: Array) -> Array:
    """How far apart the means and the standard deviations are, in units of the larger deviation."""
    first, second = (np.sqrt(np.abs(variances) + _TINY) for _, variances in (moments, reference))
    offset: Array = np.stack([moments[0] - reference[0], first - second]) / np.maximum(first, second)
    return offset


def _by_layer(offset: Array, layers: Array) -> Array:
    """The mean squared offset of each layer's channels."""
    return np.bincount(layers, (offset**2).sum(0)) / np.bincount(layers)
