"""Filling in, from sample data, the settings that the user left open."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np
from onnx import ModelProto

from moniqua.data.columns import left_out, survey_columns
from moniqua.data.given import Source
from moniqua.data.inputs import pair_inputs
from moniqua.data.names import listing, quoted
from moniqua.data.samples import Samples
from moniqua.data.settings import Column
from moniqua.data.sources import kind_of, read_samples, reading
from moniqua.data.spec import Input, Spec, show_shape
from moniqua.data.task import Task, survey_labels
from moniqua.errors import MoniquaError
from moniqua.job.settings import Settings

_WIDE_SCALE = 10  # a column this far from mean 0 and std 1 slows a model that does not scale it


@dataclass(frozen=True)
class Survey:
    """The sample data, with the settings and the spec that were decided from it."""

    settings: Settings
    spec: Spec
    sets: list[Samples]
    notes: list[str]


def read_survey(
    settings: Settings,
    model: ModelProto | None,
    sources: Sequence[Source],
    label: str | None = None,
    ignore: Collection[str] = (),
    keep: Collection[str] = (),
) -> Survey:
    """Decide the columns and the shape of a sample. Without a model, the data alone decides."""
    paths = [source for source in sources if isinstance(source, Path)]
    kinds = {path: kind_of(path) for path in paths}
    tables, folders = ([path for path in paths if kinds[path] == kind] for kind in ("table", "images"))
    spec = Spec((Input("x", None, np.dtype(np.float32)),), None, settings.training.loss, settings.data)
    spec = spec if model is None else Spec.of(model, spec.loss, spec.data)
    notes: list[str] = []
    if not tables and (label or ignore or keep):
        raise MoniquaError("--label, --ignore and --keep name columns. Give a CSV or TSV table as --data.")
    if label:
        settings = settings.updated("data", label=label)
    with reading(sources[0]):
        if tables and (ignore or keep or not settings.data.columns):
            settings = _with_columns(settings, spec.inputs[0], tables, ignore, keep, notes)
        if folders and model is None:
            from moniqua.data.images import usual_shape  # Pillow is loaded only for photos

            shape = usual_shape(folders)
            shape = (*(settings.data.image_size or shape[:2]), *shape[2:])
            spec = replace(spec, inputs=(replace(spec.inputs[0], shape=shape),))
            notes.append(f"Photos are resized to {show_shape(shape)}. data.image_size sets another size.")
    spec = replace(spec, data=settings.data)
    sets = [read_samples(source, spec) for source in sources]
    if model is None and not folders:
        wanted, array = pair_inputs(sets[0], spec)[0]
        spec = replace(spec, inputs=(replace(wanted, shape=array.shape[1:] or (1,)),))
    return Survey(settings, spec, sets, notes)


def with_task(survey: Survey, new_head: bool = False) -> tuple[Settings, Task]:
    """Decide the loss and the classes."""
    settings = survey.settings
    stated = settings.training.loss if "loss" in settings.training.model_fields_set else None
    output = survey.spec.output
    if new_head and (not settings.data.classes or len(survey.sets[0].labels.shape) == 1):
        output = None  # kept only for per-position labels, where it shows the class axis
    task = survey_labels(survey.sets, stated, settings.data.classes, output)
    classes = task.classes
    if len(settings.data.label) > 1 and task.loss != "squared-error":
        classes = classes or settings.data.label
    return settings.updated("training", loss=task.loss).updated("data", classes=classes), task


def _with_columns(
    settings: Settings,
    wanted: Input,
    tables: list[Path],
    ignore: Collection[str],
    keep: Collection[str],
    notes: list[str],
) -> Settings:
    width = prod(side or 0 for side in wanted.shape) or None if wanted.shape is not None else None
    label, columns = survey_columns(tables, settings.data.label, ignore, keep, width)
    notes += [f"Column {quoted(name)}: the label." for name in label]
    notes += [f"Column {quoted(column.name)}: {_use(column)}." for column in columns]
    given = sum(column.width for column in columns)
    if width not in (None, given):
        used = [column.name for column in columns if column.width]
        raise MoniquaError(
            f"The model takes {width} inputs, but {tables[0]} gives {given}, from {listing(used)}. "
            f"Ignored: {left_out(columns) or 'none'}. Choose the columns with --ignore and --keep."
        )
    unscaled = [column.name for column in columns if max(abs(column.mean), column.std) > _WIDE_SCALE]
    if unscaled and settings.data.normalize == "unstated":
        notes.append(
            f"{listing(unscaled)} reach the model unscaled. Unless it expects that, "
            "add --set data.normalize=standard."
        )
    return settings.updated("data", label=label, columns=[column.model_dump() for column in columns])


def _use(column: Column) -> str:
    if column.use == "number":
        return f"a number (mean {column.mean:.4g}, std {column.std:.4g}); a blank counts as the mean"
    if column.use == "category":
        return f"a category, with one input for each of {listing(column.values)}"
    return f"ignored ({column.reason})"
