"""Fitting samples as they stand in a file to the shapes and types of the model's inputs."""

import re
from math import isqrt, prod

import numpy as np

from moniqua._util.arrays import Array
from moniqua.data.faults import ContentError
from moniqua.data.names import fold, listing, quoted
from moniqua.data.samples import Rows, Samples, Stored, chunks, whole
from moniqua.data.settings import Column, DataSettings
from moniqua.data.spec import Input, Shape, Spec, padded, show_shape
from moniqua.data.spool import View
from moniqua.errors import MoniquaError
from moniqua.training.axes import fits, squeezed

_CHANNELS = (1, 3)
_MIN_IMAGE_SIDE = 5  # a narrower uint8 array is taken for measurements, not pixels


def pair_inputs(samples: Samples, spec: Spec) -> list[tuple[Input, Stored]]:
    arrays = samples.inputs
    if samples.table and len(spec.inputs) > 1:
        return [(wanted, _own_column(wanted, arrays["x"], spec.data)) for wanted in spec.inputs]
    if len(spec.inputs) == 1 and spec.inputs[0].name not in arrays:
        for name in ("x", "X", *(arrays if len(arrays) == 1 else ())):
            if name in arrays:
                return [(spec.inputs[0], arrays[name])]
    if missing := [wanted.name for wanted in spec.inputs if wanted.name not in arrays]:
        raise MoniquaError(
            f"{samples.origin} has no array for the model's input {listing(missing)}. It holds "
            f"{listing(arrays)}. Give one array named after each input, and y."
        )
    return [(wanted, arrays[wanted.name]) for wanted in spec.inputs]


def column_of(wanted: Input, data: DataSettings) -> Column:
    """A model with several inputs takes each from the table's column of that name."""
    found = [column for column in data.used_columns if is_named_after(wanted, column.name)]
    if len(found) != 1 or found[0].use != "number":
        raise MoniquaError(
            f"The model has several inputs, so each needs one column of numbers with its name, but "
            f"{quoted(wanted.name)} has none. Rename the column, or give a model with a single input."
        )
    return found[0]


def is_named_after(wanted: Input, column: str) -> bool:
    """Converters write an underscore for any sign in a column's name."""
    return fold(re.sub(r"\W", "_", wanted.name)) == fold(re.sub(r"\W", "_", column))


def _own_column(wanted: Input, table: Stored, data: DataSettings) -> Stored:
    before = data.used_columns[: data.used_columns.index(column_of(wanted, data))]
    values, at = whole(table), sum(column.width for column in before)
    return View((table.shape[0], 1), table.dtype, lambda rows: values[rows][:, at : at + 1])


def picture_shape(spec: Spec) -> tuple[int, ...]:
    """The (height, width, channels) to which photos are brought."""
    shape, size = spec.inputs[0].shape or (3, None, None), spec.data.image_size
    sides: Shape = (None, None)
    channels = 1
    if len(shape) == 2:
        sides = shape
    elif len(shape) == 3 and shape[0] in _CHANNELS:
        sides, channels = shape[1:], shape[0] or 1
    elif len(shape) == 3 and shape[2] in _CHANNELS:
        sides, channels = shape[:2], shape[2] or 1
    elif len(shape) != 1:
        raise MoniquaError(
            f"The model takes samples of shape {show_shape(shape)}, which is not a grey or RGB image. "
            "Give the data as .npz or .npy files."
        )
    if sides[0] and sides[1]:
        return sides[0], sides[1], channels
    if not size:
        raise MoniquaError(
            f"The model takes samples of shape {show_shape(shape)}, which leaves the size of a photo open. "
            "State it, like --set data.image_size=224,224."
        )
    return size[0], size[1], 3 if shape == (3 * prod(size),) else channels


def is_pixels(array: Stored, wanted: Input) -> bool:
    """Whether a uint8 array holds pictures, judged by its shape in the file or in the model."""
    sides = (
        sum((side or 0) >= _MIN_IMAGE_SIDE for side in one) for one in (array.shape[1:], wanted.shape or ())
    )
    return array.dtype == np.uint8 and max(sides) >= 2


class Feed:
    """Turns rows of one stored array into one input of the model."""

    def __init__(self, wanted: Input, array: Stored, samples: Samples, data: DataSettings) -> None:
        self._wanted, self._samples = wanted, samples
        self._what = f"{samples.origin}: the samples for the input {quoted(wanted.name)}"
        if array.dtype.kind in "SU":
            raise MoniquaError(f"{self._what} are text. Turn them into numbers first.")
        if array.shape[0] != len(samples):
            raise MoniquaError(
                f"{self._what} number {array.shape[0]:,}, but there are {len(samples):,} labels. "
                "Save one label for each sample, along the first axis."
            )
        self.order, self.shape = self._arrangement(array.shape[1:], bool(data.window))
        self.scale = self._scaling(array, data)  # a factor and a term

    def __call__(self, values: Array) -> Array:
        if self.order:
            values = values.transpose(self.order)
        if self._samples.photos and values.dtype.kind == "f" and self._wanted.dtype.kind != "f":
            values = values.round().clip(0, 255)
        batch = values.astype(self._wanted.dtype, order="C", copy=False).reshape(len(values), *self.shape)
        return batch if self.scale is None else batch * self.scale[0] + self.scale[1]

    def check(self, kept: Rows, rows: Array | range) -> None:
        """Refuse any value that the model's input cannot hold. `rows` are the rows' numbers in the file."""
        dtype, limit = self._wanted.dtype, self._wanted.table_rows
        if kept.dtype.kind != "f" and np.can_cast(kept.dtype, dtype) and limit is None:
            return
        if self._samples.photos or (self._samples.table and dtype in (np.float32, np.float64)):
            return  # Their readers have seen to it.
        for at, values in chunks(kept):
            with np.errstate(all="ignore"):
                cast = values.astype(dtype, copy=False)
            good = np.isfinite(cast) if dtype.kind == "f" else cast == values
            if limit is not None:
                good &= (values >= 0) & (values < limit)
            if not good.all():
                first = tuple(np.argwhere(~good)[0])
                takes = f"finite {dtype} values" if limit is None else f"whole numbers from 0 to {limit - 1}"
                where = self._samples.where(rows[at[first[0]]])
                fault = f"the input {quoted(self._wanted.name)} takes {takes}. Correct or remove the sample."
                raise ContentError(f"{where} holds {values[first]}, but {fault}", f"{where}: {fault}")

    def _arrangement(self, have: tuple[int, ...], window: bool) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The transposition, if any, and the shape that fit a sample to the input. It never guesses."""
        want = self._wanted.shape
        if want is None or fits(have, want):
            return (), have
        if len(have) == 3 and have[2] in _CHANNELS and fits(moved := (have[2], *have[:2]), want):
            return (0, 3, 1, 2), moved
        if len(have) == 3 and have[0] in _CHANNELS and fits(moved := (*have[1:], have[0]), want):
            return (0, 2, 3, 1), moved
        core, size = squeezed(have), prod(have)
        square = (isqrt(size),) * 2 if len(core) == 1 and isqrt(size) ** 2 == size else core
        for sides in (core, square, *([(size,)] if want == (size,) else [])):
            if (shape := padded(sides, want)) is not None:
                return (), shape
        if window and len(have) == 2 and (shape := padded(core[::-1], want)) is not None:
            return (0, 2, 1), shape  # PyTorch's Conv1d takes the columns first.
        raise MoniquaError(
            f"{self._what} have shape {show_shape(have)}, but the model takes {show_shape(want)}. "
            "Give data of that shape, or make the job from this data."
        )

    def _scaling(self, array: Stored, data: DataSettings) -> tuple[Array, Array] | None:
        if self._wanted.dtype.kind != "f":
            return None
        pixels = bool(self._samples.photos) or is_pixels(array, self._wanted)
        if data.normalize == "unstated" and pixels:
            raise MoniquaError(
                f"{self._samples.origin} holds pixels from 0 to 255, and the model does not say how it wants "
                "them. State data.normalize: unit (0 to 1), imagenet, none (0 to 255) or "
                "{mean = [...], std = [...]}, like --set data.normalize=unit."
            )
        if data.normalize == "standard" and not data.columns:
            raise MoniquaError(
                'data.normalize = "standard" is for tables. Use "none", "unit", "imagenet" or a mean and std.'
            )
        if data.normalize == "standard" and not self._samples.table:  # a table's reader has scaled it
            return self._by_column(data)
        scale = data.pixel_scale
        if scale is None or (len(self._samples.inputs) > 1 and not pixels):
            return None
        if data.columns:
            raise MoniquaError('For a table, data.normalize is "none" or "standard".')
        if array.dtype.kind == "f" and not self._samples.photos:
            raise MoniquaError(
                f"{self._what} are {array.dtype}, but data.normalize scales whole pixels from 0 to 255. "
                "Save them as uint8, or scale them yourself and set data.normalize=none."
            )
        mean, std = (self._per_channel(values) for values in (scale.mean, scale.std))
        return (1 / (255 * std)).astype(self._wanted.dtype), (-mean / std).astype(self._wanted.dtype)

    def _by_column(self, data: DataSettings) -> tuple[Array, Array]:
        """For arrays that stand in for the job's table. A category's inputs stay 0 and 1."""
        widths = [column.width for column in data.columns]
        if sum(widths) * (rows := max(data.window, 1)) != prod(self.shape):
            raise MoniquaError(
                f"{self._what} have shape {show_shape(self.shape)}, but the job's columns make "
                f"{sum(widths) * rows} inputs. Give one value for each, in the order of data.columns."
            )
        scales = [(one.mean, one.std) if one.use == "number" else (0, 1) for one in data.columns]
        each = np.repeat(scales, widths, axis=0).T
        columns_first = rows != sum(widths) and squeezed(self.shape)[:-1] == (sum(widths),)
        each = np.repeat(each, rows, axis=1) if columns_first else np.tile(each, rows)
        mean, std = each.reshape(2, *self.shape)
        return (1 / std).astype(self._wanted.dtype), (-mean / std).astype(self._wanted.dtype)

    def _per_channel(self, values: list[float]) -> Array:
        if len(values) == 1 or (len(self.shape) == 3 and self.shape[0] != len(values) == self.shape[2]):
            return np.array(values)
        if len(self.shape) == 3 and self.shape[0] == len(values):
            return np.array(values)[:, None, None]
        raise MoniquaError(
            f"data.normalize is for {len(values)} channels, but the model takes samples of shape "
            f"{show_shape(self.shape)}. Give one mean and std for each channel."
        )
