"""Whether a model can train and how one device's data fits a job, for `moniqua check`."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from onnx import ModelProto

from moniqua._util.arrays import Array, Batch
from moniqua.autodiff import imported
from moniqua.data import Dataset, Shard, Source, Spec
from moniqua.data.names import listing
from moniqua.data.statistics import batch_size_for, class_counts
from moniqua.data.windows import Windows
from moniqua.errors import MoniquaError
from moniqua.job.evaluation import evaluate, mark_output, predictions
from moniqua.job.job import Job
from moniqua.job.settings import Settings
from moniqua.training.inference import Predictor
from moniqua.training.report import ModelReport, Shapes, describe, has_open_sizes
from moniqua.training.settings import TrainingSettings

_ANY_SIDE = 64  # This stands for a size that the model leaves open.


@dataclass(frozen=True)
class DataReport:
    samples: int  # readable ones only
    held_out: int
    inputs: dict[str, list[int]]  # the shape of one sample
    classes: dict[str, int]  # how many of each this device has
    warnings: list[str]


def check_data(job: Job, source: Source, shard: Shard | None = None) -> DataReport:
    """Reads every sample. Data that cannot train raises MoniquaError."""
    dataset = job.open_data(source, shard)
    inputs = {name: list(array.shape[1:]) for name, array in next(dataset.each(1)).inputs.items()}
    try_model(job, dataset)
    parts = dataset.split_holdout(job.settings.data.holdout)
    sizes = [0, 0]  # trained on, and held out

    def targets() -> Iterator[Array]:
        for at, part in enumerate(parts):
            for batch in part.each(batch_size_for(dataset)) if part else ():
                sizes[at] += len(batch.targets)
                yield batch.targets

    if isinstance(dataset, Windows):  # Its rows have all been read, and some windows are in neither part.
        sizes, samples = [len(part or ()) for part in parts], len(dataset)
        counts = class_counts(dataset.targets(), job.spec)
    else:
        counts, samples = class_counts(targets(), job.spec), sum(sizes)
    names = job.settings.data.classes or [str(at) for at in range(len(counts))]
    classes = dict(zip(names, counts.tolist(), strict=False))
    warnings = list(dataset.warnings)
    if absent := [name for name, count in classes.items() if not count]:
        warnings.append(f"This device has no sample of {listing(absent)}. It learns them from its peers.")
    if sizes[0] < job.settings.training.batch_size:
        warnings.append(f"{sizes[0]} samples are fewer than one batch, so each batch repeats some.")
    return DataReport(samples, sizes[1], inputs, classes, warnings)


def check_model(
    model: ModelProto, settings: TrainingSettings, sample_shapes: Shapes | None = None
) -> ModelReport:
    try:
        return describe(model, settings, sample_shapes)
    except (LookupError, TypeError, ValueError):
        Predictor(model, threads=1)  # if the graph is malformed, the runtime raises with the reason
        raise


def check_new_model(model: ModelProto, settings: Settings) -> ModelReport:
    """What `init` would say of a user's model, as far as that shows without data."""
    model, _, notes = imported(model)
    spec = Spec.of(model, settings.training.loss, settings.data)
    mark_without_data(model, spec)
    report = check_model(model, settings.training)
    try:
        if report.trainable:
            predict = Predictor(model, threads=1).run
            # Made-up integers, such as lengths, could fail where real ones would not.
            if all(each.dtype.kind == "f" for each in spec.inputs) and (batch := made_up(spec, 2)):
                list(predictions(predict, Dataset.from_arrays(*batch), spec))
    except MoniquaError as error:
        report = replace(report, problems=[str(error)])
    return replace(report, notes=[*notes, *report.notes])


def mark_without_data(model: ModelProto, spec: Spec) -> None:
    """Like `mark_output`, on made-up samples. If the model cannot run on them, it stays unmarked."""
    inputs = tuple(
        replace(one, shape=one.shape and tuple(side or _ANY_SIDE for side in one.shape))
        for one in spec.inputs
    )
    if batch := made_up(replace(spec, inputs=inputs, output=()), 2):
        with suppress(MoniquaError):
            mark_output(model, Dataset.from_arrays(*batch), spec)


def made_up(spec: Spec, size: int) -> Batch | None:
    """A batch that has only the right shapes. None if the model leaves a length open."""
    shapes = [spec.output, *(each.shape for each in spec.inputs)]
    known = [(size, *filter(None, shape)) for shape in shapes if shape is not None and None not in shape]
    if len(known) < len(shapes):
        return None
    rng = np.random.default_rng(0)
    inputs = {
        each.name: rng.random(shape).astype(each.dtype)
        for each, shape in zip(spec.inputs, known[1:], strict=True)
    }
    return Batch(inputs, np.zeros(known[0], np.float32))


def try_model(job: Job, dataset: Dataset) -> None:
    """Score two samples, so that a model which cannot run on this data fails here and not in the fleet."""
    inputs, targets = next(dataset.batches(2, np.random.default_rng(0)))
    evaluate(job.model, Dataset.from_arrays(inputs, targets), threads=1)
    if has_open_sizes(job.model):
        shapes = {name: array.shape[1:] for name, array in inputs.items()}
        if problems := check_model(job.model, job.settings.training, shapes).problems:
            raise MoniquaError(" ".join(problems))
