"""The losses: as graph nodes for training, and in NumPy for scoring.

Targets reach the graph as two float arrays shaped as the model's output, so one graph serves class numbers,
soft labels, class weights and ignored positions, and a provider needs no integer operator. A negative class
number or a NaN is ignored. A batch's loss is the mean over the rest.

Class weights are not renormalized in each batch, as PyTorch's are. That would cancel them on a device that
holds a single class.
"""

from collections.abc import Sequence
from math import prod

import numpy as np
from onnx import ModelProto

from moniqua._util.arrays import Array
from moniqua.autodiff import Builder
from moniqua.errors import MoniquaError
from moniqua.training.axes import class_axis, likely_axes, squeezed
from moniqua.training.settings import LossName

TARGET, WEIGHT = "moniqua/target", "moniqua/weight"

_TINY = 1e-30  # stands in for a probability that underflowed


class Objective:
    """One loss between outputs and targets of given shapes. Both shapes leave out the batch."""

    # The loss takes the logits from before these final activations, which is numerically stable.
    absorbs: tuple[str, ...] = ()

    def __init__(self, output: Sequence[int], target: Sequence[int], class_weights: Array | None) -> None:
        self.output = tuple(output)
        if squeezed(output) != squeezed(target):
            raise self._misfit(target, "Give one target for each output")

    def build(self, b: Builder, logits: str) -> tuple[str, str]:
        """The names of the loss and of its gradient at `logits`."""
        raise NotImplementedError

    def feed(self, targets: Array) -> dict[str, Array]:
        """The graph's own inputs for a batch."""
        raise NotImplementedError

    def terms(self, logits: Array, targets: Array) -> Array:
        """The unweighted loss at each position, and NaN at those that are ignored."""
        raise NotImplementedError

    def _input(self, b: Builder, name: str, logits: str) -> str:
        rank = b.rank(logits) if b.has_shape(logits) else 1 + len(self.output)
        if rank != 1 + len(self.output):
            raise MoniquaError("The model's output does not have the shape it declares. Export it again.")
        return b.input(name, np.float32, ["rows", *self.output])

    def _misfit(self, target: Sequence[int], fix: str) -> MoniquaError:
        return MoniquaError(
            f"A sample's targets have shape {tuple(target)}, and the model's output has {self.output}. "
            f"{fix}, or choose another training.loss."
        )


class SquaredError(Objective):
    def __init__(self, output: Sequence[int], target: Sequence[int], class_weights: Array | None) -> None:
        super().__init__(output, target, class_weights)
        if class_weights is not None:
            raise MoniquaError('Squared error has no classes. Set training.class_weights = "none".')

    def build(self, b: Builder, logits: str) -> tuple[str, str]:
        error = b.sub(logits, self._input(b, TARGET, logits))
        weighted = b.mul(error, self._input(b, WEIGHT, logits))
        return _total(b, b.mul(weighted, error)), b.add(weighted, weighted)

    def feed(self, targets: Array) -> dict[str, Array]:
        values = targets.reshape(-1, *self.output)
        known = ~np.isnan(values)
        return {TARGET: np.where(known, values, 0), WEIGHT: _shares(known)}

    def terms(self, logits: Array, targets: Array) -> Array:
        errors: Array = logits - targets.reshape(logits.shape)
        return errors**2


class BinaryCrossEntropy(Objective):
    """Class weights are (no, yes) for a single output, and otherwise each output's weight of a yes."""

    absorbs = ("Sigmoid",)

    def __init__(self, output: Sequence[int], target: Sequence[int], class_weights: Array | None) -> None:
        super().__init__(output, target, class_weights)
        self._no: Array | float = 1.0
        self._yes: Array | float = 1.0
        if class_weights is not None:
            axis = likely_axes(output)[0] if output else 0
            labels = output[axis] if output else 1
            if len(class_weights) == 2 and (labels == 1 or (len(output) > 1 and labels != 2)):
                self._no, self._yes = class_weights
            else:
                self._yes = _along(class_weights, axis, output or (1,))

    def build(self, b: Builder, logits: str) -> tuple[str, str]:
        target, weight = self._input(b, TARGET, logits), self._input(b, WEIGHT, logits)
        terms = b.sub(b.mul(b.op("Softplus", logits), weight), b.mul(logits, target))
        return _total(b, terms), b.sub(b.mul(b.op("Sigmoid", logits), weight), target)

    def feed(self, targets: Array) -> dict[str, Array]:
        values, known = self._read(targets)
        shares = _shares(known)
        yes = shares * values * self._yes
        return {TARGET: yes, WEIGHT: yes + shares * (1 - values) * self._no}

    def terms(self, logits: Array, targets: Array) -> Array:
        values, known = self._read(targets)
        return np.where(known, np.logaddexp(0, logits) - logits * values, np.nan)

    def _read(self, targets: Array) -> tuple[Array, Array]:
        values = targets.reshape(-1, *self.output).astype(np.float32)
        if (values > 1).any():
            raise MoniquaError(
                f"Binary cross-entropy takes targets from 0 to 1, and one is {np.nanmax(values):g}. "
                "Scale the targets, or choose another training.loss."
            )
        known = values >= 0
        return np.where(known, values, 0), known


class CrossEntropy(Objective):
    """Targets are class numbers, or probabilities shaped as the output."""

    absorbs = ("Softmax", "LogSoftmax", "Sigmoid")

    def __init__(self, output: Sequence[int], target: Sequence[int], class_weights: Array | None) -> None:
        self.output = tuple(output)
        if prod(output) < 2:
            raise MoniquaError(
                "Cross-entropy needs an output for each class, and the model has one. Set training.loss to "
                '"binary-cross-entropy" or "squared-error".'
            )
        axis = class_axis(output, target)
        self._soft = axis is None and squeezed(output) == squeezed(target)
        if axis is None and not self._soft:
            raise self._misfit(target, "Give one class number for each sample or position")
        axis = likely_axes(output)[0] if axis is None else axis
        self.axis = axis + 1
        self._classes = output[axis]
        self._numbers = _along(np.arange(self._classes), axis, output)
        self._positions = (-1, *output[:axis], 1, *output[axis + 1 :])
        self._weights = None if class_weights is None else _along(class_weights, axis, output).astype("f")

    def build(self, b: Builder, logits: str) -> tuple[str, str]:
        target = self._input(b, TARGET, logits)
        logs = b.op("LogSoftmax", logits, axis=self.axis)
        expected = b.mul(b.op("Exp", logs), b.sum(target, [self.axis], keepdims=True))
        # A masked class has a logit of minus infinity, and zero times that is NaN.
        surprise = b.op("Min", b.op("Neg", logs), 1 / _TINY)
        return _total(b, b.mul(surprise, target)), b.sub(expected, target)

    def feed(self, targets: Array) -> dict[str, Array]:
        dense, count = self._read(targets)
        share = np.float32(1 / max(count, 1))
        return {TARGET: dense * (share if self._weights is None else share * self._weights)}

    def terms(self, logits: Array, targets: Array) -> Array:
        dense, _ = self._read(targets)
        shifted = logits - logits.max(self.axis, keepdims=True)
        surprise = np.log(np.exp(shifted).sum(self.axis, keepdims=True)) - shifted
        terms = (np.minimum(surprise, 1 / _TINY) * dense).sum(self.axis)
        return np.where(dense.any(self.axis), terms, np.nan)

    def _read(self, targets: Array) -> tuple[Array, int]:
        """Each class's probability, and how many positions count."""
        if self._soft:
            dense = np.nan_to_num(targets.reshape(-1, *self.output))
            if dense.min() < 0 or dense.max() > 1:
                raise self._misfit(targets.shape[1:], "Give class numbers, or probabilities from 0 to 1")
            return dense, int(np.count_nonzero(dense.any(self.axis)))
        labels = targets.reshape(self._positions)
        dense = labels == self._numbers
        count = int(np.count_nonzero(dense))
        if (
            count < labels.size
            and (wrong := labels[(labels >= 0) & ~dense.any(self.axis, keepdims=True)]).size
        ):
            raise MoniquaError(
                f"The label {wrong[0]} is not one of the model's {self._classes} classes. Number the classes "
                "from 0, and mark a position to ignore with -1."
            )
        return dense, count


OBJECTIVES: dict[LossName, type[Objective]] = {
    "cross-entropy": CrossEntropy,
    "binary-cross-entropy": BinaryCrossEntropy,
    "squared-error": SquaredError,
}


def declared_output(model: ModelProto) -> tuple[int, ...] | None:
    """The shape of one sample's output, if the file fixes it."""
    dims = [dim.dim_value for dim in model.graph.output[0].type.tensor_type.shape.dim]
    return tuple(dims[1:]) if dims and all(dim > 0 for dim in dims[1:]) else None


def to_logits(outputs: Array, activation: str | None) -> Array:
    """Undo the model's final activation. Log-probabilities are valid logits already."""
    values = np.asarray(outputs, np.float64)
    if activation in (None, "LogSoftmax"):
        return values
    logs: Array = np.log(np.maximum(values, _TINY))
    rest = np.maximum(1 - values, np.finfo(np.float32).epsneg / 2)
    return logs - np.log(rest) if activation == "Sigmoid" else logs


def sample_losses(loss: LossName, outputs: Array, targets: Array, activation: str | None = None) -> Array:
    """Each sample's mean loss over its positions that count, or 0 if none does.

    `outputs` are the model's own, and `activation` is its `final_activation`.
    """
    objective = OBJECTIVES[loss](outputs.shape[1:], targets.shape[1:], None)
    logits = to_logits(outputs, activation if activation in objective.absorbs else None)
    if np.isnan(logits).any():  # a broken model must not pass for ignored positions
        return np.full(len(targets), np.nan)
    terms = objective.terms(logits, targets).reshape(len(targets), -1)
    means: Array = np.nansum(terms, axis=1) / np.maximum((~np.isnan(terms)).sum(axis=1), 1)
    return means


def _along(values: Array, axis: int, output: Sequence[int]) -> Array:
    if len(values) != output[axis]:
        raise MoniquaError(
            f"training.class_weights has {len(values)} numbers, and the model has {output[axis]} outputs. "
            "Give one for each class."
        )
    return np.reshape(values, [-1] + [1] * (len(output) - axis - 1))


def _shares(known: Array) -> Array:
    return known.astype(np.float32) / max(int(np.count_nonzero(known)), 1)


def _total(b: Builder, terms: str) -> str:
    return b.op("ReduceSum", terms, keepdims=0)
