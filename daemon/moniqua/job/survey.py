"""Filling in, from sample data, the settings that the user left open."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path

import numpy as np
from onnx import ModelProto

from moniqua.data.columns import described, left_out, survey_columns
from moniqua.data.given import Source
from moniqua.data.inputs import column_of, is_named_after, pair_inputs, picture_shape
from moniqua.data.names import listing, quoted
from moniqua.data.samples import Samples
from moniqua.data.settings import Column
from moniqua.data.sheets import open_sheets
from moniqua.data.sources import kind_of, read_samples, reading
from moniqua.data.spec import Input, Shape, Spec, read_metadata, show_shape
from moniqua.data.task import AMOUNTS_NOTE, Task, survey_labels
from moniqua.errors import MoniquaError
from moniqua.job.settings import Settings
from moniqua.training.axes import squeezed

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
    if not tables and not settings.data.columns and (settings.data.window or settings.data.missing):
        raise MoniquaError(
            "--window and --missing are for tables. Give a CSV or TSV table, or a folder of them."
        )
    with reading(sources[0]):
        if tables and (ignore or keep or not settings.data.columns):
            settings = _with_columns(settings, spec.inputs, tables, ignore, keep, notes)
        if folders:
            settings, spec = _with_photos(settings, spec, folders, model, notes)
    spec = replace(spec, loss=settings.training.loss, data=settings.data)
    sets = [read_samples(source, spec) for source in sources]
    if model is None and not folders:
        wanted, array = pair_inputs(sets[0], spec)[0]
        rows = [settings.data.window] if settings.data.window and sets[0].table else []
        spec = replace(spec, inputs=(replace(wanted, shape=(*rows, *array.shape[1:]) or (1,)),))
    return Survey(settings, spec, sets, notes)


def with_task(survey: Survey, new_head: bool = False) -> tuple[Settings, Task]:
    """Decide the loss and the classes."""
    settings = survey.settings
    if settings.data.reconstruct:
        return settings, Task("squared-error", None)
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
    inputs: Sequence[Input],
    tables: list[Path],
    ignore: Collection[str],
    keep: Collection[str],
    notes: list[str],
) -> Settings:
    stated, rows = settings.data, max(settings.data.window, 1)
    width = _row_width(inputs[0].shape, stated.window) if len(inputs) == 1 else None
    if len(inputs) > 1:  # Each takes the column of its name.
        header = next(open_sheets(tables[0], [wanted.name for wanted in inputs])).header
        keep = [name for name in header if any(is_named_after(wanted, name) for wanted in inputs)]
    plan = survey_columns(tables, stated, ignore, keep, width)
    columns = [
        Column(name=one.name, use="ignore", reason="the model has no such input", missing=one.missing)
        if len(inputs) > 1 and one.width and one.name not in keep
        else one
        for one in plan.columns
    ]
    if len(inputs) > 1:
        for wanted in inputs:
            column_of(wanted, stated.model_copy(update={"columns": columns}))
    later = f", {stated.ahead:,} row(s) after a window's end" if stated.ahead else ""
    notes += [f"Column {quoted(name)}: the label{later}." for name in plan.label]
    notes += [described(column) for column in columns if column.width or column.name not in plan.label]
    notes += plan.notes
    given = sum(column.width for column in columns)
    if width not in (None, given):
        used = [column.name for column in columns if column.width]
        raise MoniquaError(
            f"The model takes {width} inputs{' a row' if rows > 1 else ''}, but {tables[0]} gives {given}, "
            f"from {listing(used)}. "
            f"Ignored: {left_out(columns) or 'none'}. Choose the columns with --ignore and --keep."
            + (
                " If the model takes several rows at once, add --window N."
                if rows == 1 and not (width or 0) % given
                else ""
            )
        )
    max_gap = stated.max_gap if "max_gap" in stated.model_fields_set else plan.max_gap
    if stated.window:
        gaps = f"a step of over {max_gap:g} in {listing(plan.time)} (data.max_gap)" if max_gap else ""
        notes.append(
            f"A sample is {rows:,} rows, and one starts every {stated.stride:,} row(s). "
            + (f"None spans {gaps}." if gaps else "No column of times shows the gaps; --time names one.")
        )
    if plan.amounts and not stated.classes and "loss" not in settings.training.model_fields_set:
        settings = settings.updated("training", loss="squared-error")
        notes.append(AMOUNTS_NOTE)
    unscaled = [column.name for column in columns if max(abs(column.mean), column.std) > _WIDE_SCALE]
    if unscaled and settings.data.normalize == "unstated":
        notes.append(
            f"{listing(unscaled)} reach the model unscaled. Unless it expects that, "
            "add --set data.normalize=standard."
        )
    found = {"label": plan.label, "time": plan.time, "period": plan.period, "max_gap": max_gap}
    return settings.updated("data", columns=[column.model_dump() for column in columns], **found)


def _row_width(shape: Shape | None, window: int) -> int | None:
    """How many inputs a model takes from each row of a table, if it says."""
    if shape is None:
        return None
    size = prod(side for side in shape if side)
    if None in shape:  # The open axis may be that of the rows.
        return size if window and shape.count(None) == 1 and len(shape) > 1 and size != window else None
    if size % max(window, 1) or (window and len(squeezed(shape)) > 1 and window not in shape):
        raise MoniquaError(
            f"The model takes samples of shape {show_shape(shape)}, which is no window of {window:,} rows. "
            "Give --window the model's own length."
        )
    return size // max(window, 1)


def _with_photos(
    settings: Settings, spec: Spec, folders: list[Path], model: ModelProto | None, notes: list[str]
) -> tuple[Settings, Spec]:
    """An export keeps the size and the levels that it was trained with."""
    from moniqua.data.images import usual_levels, usual_shape  # Pillow is loaded only for photos

    if model is None:
        shape = usual_shape(folders)
        shape = (*(settings.data.image_size or shape[:2]), *shape[2:])
        spec = replace(spec, inputs=(replace(spec.inputs[0], shape=shape),))
        notes.append(f"Photos are resized to {show_shape(shape)}. data.image_size sets another size.")
    elif read_metadata(model):
        return settings, spec
    settings = settings.updated("data", image_size=picture_shape(spec)[:2])
    if not settings.data.pixel_range and (levels := usual_levels(folders)):
        settings = settings.updated("data", pixel_range=levels)
        notes.append(
            f"The images have over 8 bits. {levels[0]:g} counts as black and {levels[1]:g} as white, and no "
            "level is lost or clipped. data.pixel_range sets others."
        )
    return settings, spec
