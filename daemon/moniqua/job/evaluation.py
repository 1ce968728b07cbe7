"""Scoring a model on a data set, as plain ONNX Runtime runs it."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from math import prod

import numpy as np
from onnx import ModelProto

from moniqua._util.arrays import Array
from moniqua.autodiff import final_activation, imported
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
from moniqua.job.tallies import TALLIES
from moniqua.job.tallies import Score as Score
from moniqua.training.inference import Predictor
from moniqua.training.losses import loss_logits, sample_losses
from moniqua.training.outputs import mark_probabilities
from moniqua.v1.record_pb2 import Sums

Predict = Callable[[Mapping[str, Array]], Array]

_BATCH_VALUES = 1 << 16
_OUTPUT_VALUES = 1 << 21  # A language model gives a score for every word at every position.
_TOKEN_VALUES = 32  # in sizing a batch, a token counts as this many values, for its embedding


class NotFiniteError(MoniquaError):
    """The model gives NaN or infinity."""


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
    if not read_metadata(model):
        model = imported(model).model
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
    dataset = fit(survey.sets[0], spec)
    if not read_metadata(model):
        mark_output(model, dataset, spec)
    score = _score(model, dataset, spec, None)
    return replace(score, warnings=[*notes, *score.warnings])


def mark_output(model: ModelProto, dataset: Dataset, spec: Spec) -> None:
    """Mark the model, in place, if its output holds probabilities and the loss could take them for logits."""
    if spec.loss != "squared-error":
        mark_probabilities(
            model, next(dataset.batches(spec.batch_size or 8, np.random.default_rng(0))).inputs
        )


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
    tally = TALLIES[spec.loss](spec)
    total, error, samples, bins = 0.0, 0.0, 0, np.zeros(1, np.int64)
    for outputs, targets in predictions(predict, dataset, spec):
        with np.errstate(all="ignore"):
            losses = sample_losses(spec.loss, outputs, targets, activation, spec.data.label_std)
        total += float(losses.sum())
        if not np.isfinite(total) or np.isposinf(outputs).any():
            raise NotFiniteError(
                "The model's output is not finite on this data. If it diverged, lower training.learning_rate."
            )
        samples += len(targets)
        bins = bins + loss_bins(losses) if spec.loss == "squared-error" else bins
        error += float(_errors(losses, targets, spec, class_weights).sum())
        binary = spec.loss == "binary-cross-entropy"
        tally.add(loss_logits(spec.loss, outputs, activation) if binary else outputs, targets, losses)
    score, sums = Score(total / samples, None, samples, warnings=list(dataset.warnings)), tally.sums()
    sums.MergeFrom(Sums(samples=samples, loss=total, error=error, loss_bins=bins if bins.any() else ()))
    sums.weighted = class_weights is not None
    return tally.finish(score), sums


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


def _batch_size(dataset: Dataset, spec: Spec) -> int:
    inputs, targets = next(dataset.each(1))
    values = sum(array.size * (1 if array.dtype.kind == "f" else _TOKEN_VALUES) for array in inputs.values())
    output = spec.output or ()
    answers = prod(side or 1 for side in output) * (targets.size if None in output else 1)
    return min(max(_BATCH_VALUES // values, 4), 1024, max(_OUTPUT_VALUES // answers, 1))


def predictions(predict: Predict, dataset: Dataset, spec: Spec) -> Iterator[tuple[Array, Array]]:
    """The model's outputs and the targets, batch by batch."""
    for inputs, targets in dataset.each(spec.batch_size or _batch_size(dataset, spec)):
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
