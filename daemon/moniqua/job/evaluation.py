"""Scoring a model on a data set, as plain ONNX Runtime runs it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np
from onnx import ModelProto

from moniqua._util.arrays import Array
from moniqua.autodiff import final_activation
from moniqua.data import Dataset, Source, Spec, open_data
from moniqua.data.given import Batches
from moniqua.data.inputs import is_pixels, pair_inputs
from moniqua.data.names import listing
from moniqua.data.opening import fit
from moniqua.data.spec import read_metadata
from moniqua.errors import MoniquaError
from moniqua.gossip.scoring.sums import loss_bins
from moniqua.job.settings import Settings
from moniqua.job.survey import Survey, read_survey, with_task
from moniqua.training.axes import class_axis
from moniqua.training.inference import Predictor
from moniqua.training.losses import sample_losses, to_logits
from moniqua.training.settings import LossName
from moniqua.v1.record_pb2 import Sums

Predict = Callable[[Mapping[str, Array]], Array]

MAX_CONFUSION_CLASSES = 256
_MOST_SUMMED = 1024  # Sums have figures for each class, or each output, up to this many.
_BATCH_VALUES = 1 << 16
_TOKEN_VALUES = 32  # in sizing a batch, a token counts as this many values, for its embedding


class NotFiniteError(MoniquaError):
    """The model gives NaN or infinity."""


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


def evaluate(model: ModelProto, dataset: Dataset, threads: int | None = None) -> Score:
    """Score a job's model or an export, by the loss and the classes in its metadata."""
    settings = stored_settings(model)
    return _score(model, dataset, Spec.of(model, settings.training.loss, settings.data), threads)


def evaluate_source(
    model: ModelProto,
    source: Source,
    label: str | None = None,
    ignore: Collection[str] = (),
    keep: Collection[str] = (),
    changes: Iterable[str] = (),
) -> Score:
    """The options are those of `create_job`. They describe the data to a model without our metadata."""
    settings = stored_settings(model).with_changes(changes)
    if read_metadata(model) and (ignore or keep):
        raise MoniquaError("The model lists its own columns. Leave out --ignore and --keep.")
    if read_metadata(model) and isinstance(source, Batches):  # the settings are known, so it can stream
        spec = Spec.of(model, settings.training.loss, settings.data)
        return _score(model, open_data(source, spec), spec, None)
    survey = read_survey(settings, model, [source], label, ignore, keep)
    settings = survey.settings
    notes: list[str] = []
    if not read_metadata(model):
        settings = _assumed(survey, notes)
    spec = Spec.of(model, settings.training.loss, settings.data)
    spec.check()
    score = _score(model, fit(survey.sets[0], spec), spec, None)
    return replace(score, warnings=[*notes, *score.warnings])


def stored_settings(model: ModelProto) -> Settings:
    return Settings.from_values(read_metadata(model), "The model's metadata")


def _assumed(survey: Survey, notes: list[str]) -> Settings:
    """Settings for a model without metadata: arrays go in unscaled, and label i is output i if it can be."""
    samples, output = survey.sets[0], survey.spec.output or ()
    settings, task = with_task(survey)
    notes += [*survey.notes, *task.notes]
    if task.classes and not survey.settings.data.classes:
        count = max(2, prod(side or len(task.classes) for side in output))
        if set(task.classes) <= set(map(str, range(count))):
            settings = settings.updated("data", classes=[] if task.loss == "cross-entropy" else ["0", "1"])
        else:
            notes.append(f"The model names no classes. Its outputs are taken as {listing(task.classes)}.")
    if settings.data.normalize == "unstated" and not samples.photos:
        if any(is_pixels(array, wanted) for wanted, array in pair_inputs(samples, survey.spec)):
            notes.append("Pixels go in unscaled. If the model expects 0 to 1, add --set data.normalize=unit.")
        settings = settings.updated("data", normalize="none")
    return settings


def _score(model: ModelProto, dataset: Dataset, spec: Spec, threads: int | None) -> Score:
    return measure(Predictor(model, threads).run, final_activation(model), dataset, spec)[0]


def measure(
    predict: Predict, activation: str | None, dataset: Dataset, spec: Spec, class_weights: Array | None = None
) -> tuple[Score, Sums]:
    """A score for people, and the same as sums that a fleet can add up. `activation` is the model's last."""
    tally = _TALLIES[spec.loss]()
    total, error, samples, bins = 0.0, 0.0, 0, np.zeros(1, np.int64)
    for outputs, targets in _predictions(predict, dataset, spec):
        with np.errstate(all="ignore"):
            losses = sample_losses(spec.loss, outputs, targets, activation)
        total += float(losses.sum())
        if not np.isfinite(total) or np.isposinf(outputs).any():
            raise NotFiniteError(
                "The model's output is not finite on this data. If it diverged, lower training.learning_rate."
            )
        samples += len(targets)
        bins = bins + loss_bins(losses) if spec.loss == "squared-error" else bins
        error += float(_errors(losses, targets, spec, class_weights).sum())
        binary = spec.loss == "binary-cross-entropy"
        tally.add(to_logits(outputs, activation) if binary else outputs, targets)
    score, sums = Score(total / samples, None, samples, warnings=list(dataset.warnings)), tally.sums()
    sums.MergeFrom(Sums(samples=samples, loss=total, error=error, loss_bins=bins if bins.any() else ()))
    return tally.finish(score, spec.data.classes), sums


def _errors(losses: Array, targets: Array, spec: Spec, class_weights: Array | None) -> Array:
    """What models are ranked by. With one answer a sample, it is the squared chance given to wrong ones.

    Late in training a few confident mistakes raise the loss while accuracy still improves. This is bounded,
    so it follows accuracy, and yet it tells a sure model from a lucky one.
    """
    if spec.loss == "squared-error" or targets.size > len(targets):
        return losses
    errors: Array = np.expm1(-losses) ** 2
    if class_weights is None or len(class_weights) < 2:
        return errors
    return errors * class_weights[targets.ravel().round().astype(np.int64)]


def _predictions(predict: Predict, dataset: Dataset, spec: Spec) -> Iterator[tuple[Array, Array]]:
    first = next(dataset.each(1)).inputs.values()
    values = sum(array.size * (1 if array.dtype.kind == "f" else _TOKEN_VALUES) for array in first)
    for inputs, targets in dataset.each(spec.batch_size or min(max(_BATCH_VALUES // values, 4), 1024)):
        if spec.batch_size:  # the export fixed it, so a short batch is filled up with repeats
            inputs = {name: np.resize(x, (spec.batch_size, *x.shape[1:])) for name, x in inputs.items()}
        outputs, rows = predict(inputs), spec.batch_size or len(targets)
        if rows == 1 and outputs.shape[:1] != (1,):  # squeeze() took the batch axis too
            outputs = outputs[None]
        if outputs.shape[:1] != (rows,):
            raise MoniquaError(
                f"For {rows} samples, the model's first output has shape {outputs.shape}. "
                "Export it with the predictions first, and the batch as their first axis."
            )
        yield outputs[: len(targets)], targets


class _RegressionTally:
    def __init__(self) -> None:
        self._count = 0
        self._origin = self._sums = self._squares = np.zeros(())

    def add(self, outputs: Array, targets: Array) -> None:
        values = targets.astype(np.float64)
        self._origin = self._origin if self._count else values[0]  # keeps the squares small
        self._count += len(values)
        self._sums = self._sums + (values - self._origin).sum(axis=0)
        self._squares = self._squares + np.square(values - self._origin).sum(axis=0)

    def sums(self) -> Sums:
        means = np.ravel(self._origin + self._sums / self._count)[:_MOST_SUMMED]
        return Sums(spread=max(self._variance, 0) * self._count, means=means.tolist())

    def finish(self, score: Score, names: list[str]) -> Score:
        return replace(score, baseline_loss=self._variance)

    @property
    def _variance(self) -> float:
        return float((self._squares / self._count - np.square(self._sums / self._count)).mean())


class _ClassTally:
    def __init__(self) -> None:
        self._totals = self._hits = self._guesses = np.zeros((), np.int64)
        self._pairs: Array = np.zeros((), np.int64)

    def add(self, outputs: Array, targets: Array) -> None:
        axis = class_axis(outputs.shape[1:], targets.shape[1:])
        if axis is None:  # the targets are probabilities
            axis, targets = outputs.ndim - 2, targets.argmax(-1)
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

    def finish(self, score: Score, names: list[str]) -> Score:
        total = max(1, int(self._totals.sum()))
        return replace(
            _with_recall(score, names, self._hits, self._totals),
            accuracy=int(self._hits.sum()) / total,
            baseline=int(self._totals.max()) / total,
            confusion=self._pairs.tolist() if self._pairs.ndim else None,
        )


class _BinaryTally(_ClassTally):
    """Every yes or no counts as one answer. With several labels a sample, each has its own recall."""

    def __init__(self) -> None:
        super().__init__()
        self._yes = self._found = np.zeros((), np.int64)

    def add(self, outputs: Array, targets: Array) -> None:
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

    def finish(self, score: Score, names: list[str]) -> Score:
        score = super().finish(score, names)
        if not self._yes.ndim:
            return score
        baseline = float(np.maximum(self._yes, score.samples - self._yes).mean() / score.samples)
        return replace(_with_recall(score, names, self._found, self._yes), baseline=baseline, confusion=None)


def _with_recall(score: Score, names: list[str], hits: Array, totals: Array) -> Score:
    recall = [
        hit / total if total else None for hit, total in zip(hits.tolist(), totals.tolist(), strict=True)
    ]
    classes = names if len(names) == len(recall) else [str(at) for at in range(len(recall))]
    return replace(score, classes=classes, recall=recall)


_TALLIES: dict[LossName, type[_RegressionTally | _ClassTally]] = {
    "cross-entropy": _ClassTally,
    "binary-cross-entropy": _BinaryTally,
    "squared-error": _RegressionTally,
}
