"""A score, and the counts and sums that it is worked out from batch by batch."""

from dataclasses import dataclass, field, replace
from math import exp

import numpy as np

from moniqua._util.arrays import Array
from moniqua.data import Spec
from moniqua.training.axes import class_axis
from moniqua.training.losses import label_scales
from moniqua.training.settings import LossName
from moniqua.v1.record_pb2 import Sums

MAX_CONFUSION_CLASSES = 256
_MOST_SUMMED = 1024  # Sums have figures for each class, or each output, up to this many.
_LARGEST_EXPONENT = 700  # e to a higher power is not a finite float.


@dataclass(frozen=True)
class OutputScore:
    """One output of a regression. Both figures are mean squared errors, in the label's own unit."""

    name: str
    loss: float
    baseline_loss: float  # of always answering with the mean


@dataclass(frozen=True)
class Score:
    loss: float
    accuracy: float | None  # None for squared error
    samples: int
    baseline: float | None = None  # the accuracy of always answering with the commonest class
    classes: list[str] = field(default_factory=list)
    recall: list[float | None] = field(default_factory=list)  # None for a class that the data lacks
    confusion: list[list[int]] | None = None  # [true class][predicted class]
    baseline_loss: float | None = None  # for squared error: the loss of always answering with the mean
    warnings: list[str] = field(default_factory=list)
    outputs: list[OutputScore] = field(default_factory=list)  # for squared error with several outputs
    perplexity: float | None = None  # for a model of tokens: e to the power of a token's mean loss


class _RegressionTally:
    """Its sums are in the units of the loss, and each output's score in the output's own."""

    def __init__(self, spec: Spec) -> None:
        self._data, self._samples = spec.data, 0
        self._origin = self._known = self._sums = self._squares = self._errors = np.zeros(())

    def add(self, outputs: Array, targets: Array, losses: Array) -> None:
        values = targets.astype(np.float64).reshape(outputs.shape)
        self._origin = self._origin if self._samples else np.nan_to_num(values[0])  # keeps the squares small
        self._samples += len(values)
        self._known = self._known + (~np.isnan(values)).sum(axis=0)
        self._sums = self._sums + np.nansum(values - self._origin, axis=0)
        self._squares = self._squares + np.nansum(np.square(values - self._origin), axis=0)
        self._errors = self._errors + np.nansum(np.square(values - outputs), axis=0)

    def sums(self) -> Sums:
        means = np.ravel((self._origin + self._mean(self._sums)) / self._scales)[:_MOST_SUMMED]
        return Sums(spread=self._baseline * self._samples, means=means.tolist())

    def finish(self, score: Score) -> Score:
        errors, variances = np.squeeze(self._mean(self._errors)), np.squeeze(self._variances)
        if errors.ndim > 1 and self._scales.ndim:  # A signal or an image is scored by channel.
            size = self._scales.size
            others = tuple(
                np.delete(np.arange(errors.ndim), errors.shape.index(size) if size in errors.shape else -1)
            )
            errors, variances = errors.mean(others), variances.mean(others)
        outputs = []
        if errors.ndim == 1 and errors.size <= _MOST_SUMMED:
            names = (
                [one.name for one in self._data.used_columns] if self._data.reconstruct else self._data.label
            )
            names = names if len(names) == errors.size else [str(at) for at in range(errors.size)]
            outputs = list(map(OutputScore, names, errors.tolist(), variances.tolist()))
        return replace(score, baseline_loss=self._baseline, outputs=outputs)

    def _mean(self, sums: Array) -> Array:
        means: Array = sums / np.maximum(self._known, 1)
        return means

    @property
    def _scales(self) -> Array:
        return label_scales(self._data.label_std, self._origin.shape)

    @property
    def _variances(self) -> Array:
        return np.asarray(np.maximum(self._mean(self._squares) - np.square(self._mean(self._sums)), 0))

    @property
    def _baseline(self) -> float:
        return float((self._variances / self._scales**2).mean())


class _ClassTally:
    def __init__(self, spec: Spec) -> None:
        self._names, self._inputs = spec.data.classes, spec.inputs
        self._surprise = 0.0  # the loss of all positions together
        self._totals = self._hits = self._guesses = np.zeros((), np.int64)
        self._pairs: Array = np.zeros((), np.int64)

    def add(self, outputs: Array, targets: Array, losses: Array) -> None:
        axis = class_axis(outputs.shape[1:], targets.shape[1:])
        if axis is None:  # the targets are probabilities
            axis, targets = outputs.ndim - 2, targets.argmax(-1)
        self._surprise += float(losses @ (targets.reshape(len(targets), -1) >= 0).sum(1))
        self.count(
            targets.ravel().astype(np.int64), outputs.argmax(axis + 1).ravel(), outputs.shape[axis + 1]
        )

    def count(self, truth: Array, guess: Array, classes: int) -> None:
        truth, guess = truth[truth >= 0], guess[truth >= 0]
        self._totals = self._totals + np.bincount(truth, minlength=classes)
        self._hits = self._hits + np.bincount(truth[truth == guess], minlength=classes)
        self._guesses = self._guesses + np.bincount(guess, minlength=classes)
        if classes <= MAX_CONFUSION_CLASSES:
            pairs = np.bincount(truth * classes + guess, minlength=classes**2)
            self._pairs = self._pairs + pairs.reshape(classes, classes)

    def sums(self) -> Sums:
        sums = Sums(answers=int(self._totals.sum()), right=int(self._hits.sum()), classes=self._totals.size)
        if self._totals.size <= _MOST_SUMMED:
            sums.MergeFrom(Sums(totals=self._totals, hits=self._hits, guesses=self._guesses))
        if self._pairs.ndim:
            wrong = self._pairs - np.diag(self._hits)
            sums.MergeFrom(Sums(rivals=wrong.argmax(1).tolist(), rival_counts=wrong.max(1).tolist()))
        return sums

    def finish(self, score: Score) -> Score:
        total = max(1, int(self._totals.sum()))
        # A model of tokens answers at several positions, or chooses from the words that it reads.
        tokens = [each for each in self._inputs if each.dtype.kind in "iu"]
        speaks = any(total > score.samples or each.table_rows == self._totals.size for each in tokens)
        return replace(
            _with_recall(score, self._names, self._hits, self._totals),
            accuracy=int(self._hits.sum()) / total,
            baseline=int(self._totals.max()) / total,
            confusion=self._pairs.tolist() if self._pairs.ndim else None,
            perplexity=exp(min(self._surprise / total, _LARGEST_EXPONENT)) if speaks else None,
        )


class _BinaryTally(_ClassTally):
    """Every yes or no counts as one answer. With several labels a sample, each has its own recall."""

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._yes = self._found = np.zeros((), np.int64)

    def add(self, outputs: Array, targets: Array, losses: Array) -> None:
        truth, guess = targets > 0.5, outputs.reshape(targets.shape) > 0
        self.count(truth.ravel().astype(np.int64), guess.ravel(), 2)
        if targets.ndim == 2 and targets.shape[1] > 1:
            self._yes, self._found = self._yes + truth.sum(0), self._found + (truth & guess).sum(0)

    def sums(self) -> Sums:
        sums = super().sums()
        if not self._yes.ndim:
            return sums
        each = slice(0 if self._yes.size > _MOST_SUMMED else None)
        return Sums(
            answers=sums.answers, right=sums.right, classes=2, totals=self._yes[each], hits=self._found[each]
        )

    def finish(self, score: Score) -> Score:
        score = replace(super().finish(score), perplexity=None)
        if not self._yes.ndim:
            return score
        baseline = float(np.maximum(self._yes, score.samples - self._yes).mean() / score.samples)
        return replace(
            _with_recall(score, self._names, self._found, self._yes), baseline=baseline, confusion=None
        )


def _with_recall(score: Score, names: list[str], hits: Array, totals: Array) -> Score:
    recall = [
        hit / total if total else None for hit, total in zip(hits.tolist(), totals.tolist(), strict=True)
    ]
    classes = names if len(names) == len(recall) else [str(at) for at in range(len(recall))]
    return replace(score, classes=classes, recall=recall)


TALLIES: dict[LossName, type[_RegressionTally | _ClassTally]] = {
    "cross-entropy": _ClassTally,
    "binary-cross-entropy": _BinaryTally,
    "squared-error": _RegressionTally,
}
