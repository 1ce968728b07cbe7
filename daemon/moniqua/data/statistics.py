"""Counts and spreads of a data set, for `init` and `check`."""

from collections.abc import Iterable, Sequence

import numpy as np

from moniqua._util.arrays import Array, Batch
from moniqua.data.dataset import Dataset, joined
from moniqua.data.spec import Spec

_BATCH_VALUES = 1 << 18
_SCALING_VALUES = 2_000_000  # enough to find a mean and spread
_MIN_SCALING_SAMPLES = 16
_MAX_CHANNELS = 4
_OTHER_UNIT = 20  # data this many times larger or smaller than the job's is probably in another unit


def class_counts(targets: Iterable[Array], spec: Spec) -> Array:
    """Samples or positions of each class; with several yes-or-no labels, the yeses of each."""
    counts = np.zeros(0, np.int64)
    for batch in targets:
        if spec.loss == "squared-error":
            continue
        if spec.loss == "cross-entropy":
            more = np.bincount(batch[batch >= 0], minlength=spec.class_count(batch.shape[1:]) or 0)
        elif spec.multi_label:
            more = (batch > 0.5).reshape(len(batch), -1).sum(axis=0)
        else:
            more = np.bincount((batch > 0.5).ravel(), minlength=2)
        more = np.pad(more, (0, max(0, len(counts) - len(more))))
        more[: len(counts)] += counts
        counts = more
    return counts


def batch_size_for(dataset: Dataset) -> int:
    """How many samples make a batch of about a megabyte."""
    first = next(dataset.each(1))
    return max(1, _BATCH_VALUES // (first.targets.size + sum(x.size for x in first.inputs.values())))


def draw(sets: Sequence[Dataset], seed: int, values: int = _SCALING_VALUES) -> Batch:
    """Samples from all over the sets, with about `values` numbers in their first input."""
    first = next(sets[0].each(1))
    size = next(iter(first.inputs.values())).size
    share = min(1, max(_MIN_SCALING_SAMPLES, values // size) / sum(map(len, sets)))
    draws = (next(one.batches(max(1, round(share * len(one))), np.random.default_rng(seed))) for one in sets)
    return joined([piece for piece in draws if _shapes(piece) == _shapes(first)])


def draw_inputs(sets: Sequence[Dataset], seed: int, values: int = _SCALING_VALUES) -> Array:
    return next(iter(draw(sets, seed, values).inputs.values()))


def _shapes(batch: Batch) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in (*batch.inputs.values(), batch.targets)]


def magnitude(x: Array) -> float:
    """The root mean square of a float input, to two digits. It is 0 for an integer input."""
    return float(f"{np.sqrt(np.square(x, dtype=np.float64).mean()):.2g}") if x.dtype.kind == "f" else 0.0


def unit_warnings(x: Array, spec: Spec, origin: object) -> list[str]:
    usual, size = spec.data.magnitude, magnitude(x)
    if not usual or usual / _OTHER_UNIT < size < usual * _OTHER_UNIT:
        return []
    return [
        f"The values in {origin} are about {size:g} in size, and those that the job was made "
        f"from about {usual:g}. Check that both have the same unit and scaling."
    ]


def input_scaling(x: Array, channels_last: bool = False) -> tuple[Array, Array]:
    """The mean and std of each feature of a row, or of each channel of a signal or an image."""
    channel = x.ndim - 1 if channels_last else _channel_axis(x)
    axes = tuple(axis for axis in range(x.ndim) if axis != channel)
    mean = x.mean(axes, np.float64, keepdims=True)[0]
    std = x.std(axes, np.float64, keepdims=True)[0]
    std = np.where(std > 1e-7 * np.abs(mean), std, 1)  # below this, the spread is rounding
    return (mean, std) if channel else (mean.reshape(()), std.reshape(()))


def _channel_axis(x: Array) -> int | None:
    """The axis of features or channels, each of which needs its own scale. None if one scale fits all."""
    shape = x.shape[1:]
    shortest = 1 + shape.index(min(shape))
    if len(shape) > 1 and 1 < min(shape) <= _MAX_CHANNELS:
        return shortest
    # Pixels share one range. Scaling each on its own would amplify the noise in a dark corner.
    ceilings = x.max(axis=0)
    if ceilings.size >= 64 and np.median(x.min(axis=0)) == x.min() and np.median(ceilings) >= x.max() / 2:
        return None
    return shortest if len(shape) == 1 or (len(shape) == 2 and shape[0] != shape[1]) else None
