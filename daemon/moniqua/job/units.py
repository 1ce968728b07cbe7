"""Suits a regression to the units of its labels."""

from collections.abc import Sequence
from math import prod

import numpy as np
from onnx import ModelProto

from moniqua._util.arrays import Array
from moniqua.data import Dataset, Spec
from moniqua.data.statistics import batch_size_for, input_scaling
from moniqua.job.evaluation import predictions
from moniqua.job.settings import Settings
from moniqua.training.inference import Predictor
from moniqua.training.outputs import scale_output

_BATCHES = 64  # of about a megabyte each, from which the labels' spread is measured
_TRIED = 256  # samples that the model is run on
_MOST_LISTED = 1 << 14
_ALIKE = 2  # Outputs whose spreads are within this factor need no balancing.
_USUAL_STD = (0.2, 4)  # A model can learn labels with such a spread as they are.
_FITTED = 0.8  # A model whose error is below this share of the mean's has learned the labels' units.


def suit_units(
    net: ModelProto, settings: Settings, sets: Sequence[Dataset], built_in: bool
) -> tuple[Settings, list[str]]:
    """Record the labels' spread for the loss, and scale the model's output in place if it needs that."""
    mean, std = _moments(sets, settings)
    unlike = std.max() > _ALIKE * std.min()
    unusual = std.min() < _USUAL_STD[0] or std.max() > _USUAL_STD[1]
    notes = []
    if not settings.data.label_std and (unlike or unusual):
        each = std
        if settings.data.reconstruct:  # An anomaly score takes one for every output.
            each = np.broadcast_to(std, next(sets[0].each(1)).targets.shape[1:])
        unlike &= each.size <= _MOST_LISTED
        spreads = each.ravel() if unlike else [np.sqrt(np.mean(std**2))]
        settings = settings.updated("data", label_std=[float(f"{one:.4g}") for one in spreads])
        if unlike:
            notes.append("The labels differ in spread, so the loss divides each error by its label's std.")
    if built_in:
        scale_output(net, mean, std)
    elif unusual or (np.abs(mean) > _ALIKE * std).any():
        spec = Spec.of(net, "squared-error", settings.data)
        inputs, targets = next(
            sets[0].batches(min(_TRIED, batch_size_for(sets[0])), np.random.default_rng(0))
        )
        pairs = predictions(Predictor(net).run, Dataset.from_arrays(inputs, targets), spec)
        outputs = np.concatenate([output for output, _ in pairs])
        if outputs.size == targets.size and not _knows_units(
            outputs.reshape(targets.shape), targets, mean, std
        ):
            shape = [side if side == std.size else 1 for side in outputs.shape[1:]]
            shape = shape if prod(shape) == std.size else list(std.shape)
            if scale_output(net, mean.reshape(shape), std.reshape(shape)):
                notes.append(
                    "A fixed scaling is added to the model's output, so that it answers in the labels' units."
                )
    return settings, notes


def _moments(sets: Sequence[Dataset], settings: Settings) -> tuple[Array, Array]:
    """The mean and std of each output, or of each channel of a signal or an image. Blanks do not count."""
    size, total = batch_size_for(sets[0]), sum(map(len, sets))
    share = min(1, _BATCHES * size / total)
    pieces: list[Array] = []
    for one in sets:
        wanted = max(1, round(share * len(one)))
        batches = one.batches(min(size, wanted), np.random.default_rng(settings.seed))
        pieces += [next(batches).targets for _ in range(-(-wanted // size))]
    if len({piece.shape[1:] for piece in pieces}) > 1:  # Samples of several lengths share one scale.
        pieces = [piece.ravel() for piece in pieces]
    targets = np.concatenate(pieces)
    targets = targets if targets.ndim > 1 else targets[:, None]
    shape = input_scaling(np.nan_to_num(targets), bool(settings.data.window) and targets.ndim == 3)[0].shape
    axes = tuple(axis for axis in range(targets.ndim) if not axis or not shape or shape[axis - 1] == 1)
    known = np.ma.masked_invalid(targets.astype(np.float64))
    mean, std = (np.ma.filled(each, 0).reshape(shape) for each in (known.mean(axes), known.std(axes)))
    varies = std > 1e-7 * np.abs(mean)  # Below this, the spread is rounding.
    return mean, np.where(varies, std, np.median(std[varies]) if varies.any() else 1)


def _knows_units(outputs: Array, targets: Array, mean: Array, std: Array) -> bool:
    """Whether most outputs beat the mean, or at least lie where their labels do and vary as much."""
    answers, labels = (
        (values - mean) / std for values in (outputs, np.where(np.isnan(targets), mean, targets))
    )
    fitted = np.mean((answers - labels) ** 2, axis=0) < _FITTED * labels.var(0)
    near = (np.abs(answers.mean(0)) < _ALIKE) & (np.abs(np.log2(answers.std(0) + 1e-30)) < 1.5)
    return bool(np.mean(fitted | near) > 0.5)
