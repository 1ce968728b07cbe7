"""Data that a program hands over in place of a file: arrays, or its own source of batches."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from moniqua._util.arrays import Array
from moniqua._util.files import Location, as_path
from moniqua.data.names import listing, quoted
from moniqua.data.samples import LABEL_NAMES, MEMORY_BYTES, Loaded, Samples, Stored, no_labels
from moniqua.data.spec import show_shape
from moniqua.errors import MoniquaError

Pair: TypeAlias = tuple[ArrayLike | Mapping[str, ArrayLike], ArrayLike] | Mapping[str, ArrayLike]
Named = dict[str, Array]  # the inputs by name, and the labels as y

_MAX_SAMPLES = 1 << 40
_FORMS = "(x, y), or a dict of y and one array for each of the model's inputs"
_END = object()


class Batches:
    """Your own source of batches: an iterable, or a function that makes one for each pass.

    Each item is `(x, y)` or a dict, as for arrays, with any number of samples. `samples` is how many this
    device has, which sets its weight in the fleet. A source without end is scored on that many.
    """

    def __init__(self, source: Iterable[Pair] | Callable[[], Iterable[Pair]], *, samples: int) -> None:
        if not (isinstance(samples, int | np.integer) and 0 < samples <= _MAX_SAMPLES):
            raise MoniquaError(f"samples cannot be {samples!r}. Give this device's number of samples.")
        if isinstance(source, str | bytes | os.PathLike | Mapping | np.ndarray) or not (
            callable(source) or isinstance(source, Iterable) or hasattr(source, "__getitem__")
        ):
            raise MoniquaError(
                f"Batches cannot read {_kind(source)}. Give an iterable of (x, y), or a function that "
                "makes one. Paths and arrays need no Batches."
            )
        self._source, self.samples = source, int(samples)
        self.failure: BaseException | None = None  # what the source itself last raised

    @property
    def repeats(self) -> bool:
        return not isinstance(self._source, Iterator)

    def read(self, needs_labels: bool = True) -> Iterator[Samples]:
        """One pass. A batch holds the source's own arrays, which it may write over for the next."""
        source = self._source
        items = self._guarded(
            lambda: iter(source() if callable(source) and not isinstance(source, Iterable) else source)
        )
        first: Named = {}
        for number in count():
            if (item := self._guarded(lambda: next(items, _END))) is _END:
                return
            name = f"Batch {number} of the source"
            arrays = _named(item, name)
            require_labels(samples := _samples(arrays, name), needs_labels)
            first = first or {key: array[:0].copy() for key, array in arrays.items()}
            _require_alike(arrays, first, name)
            if len(samples):  # the source may have filtered out a whole batch
                yield samples

    def gathered(self, needs_labels: bool = True) -> Samples:
        """One pass as arrays, or as much of it as memory should hold."""
        pieces: list[Named] = []
        rows = size = 0
        for batch in self.read(needs_labels):
            wanted = np.arange(min(len(batch), self.samples - rows))
            stored = batch.inputs | ({"y": batch.labels} if batch.labelled else {})
            pieces.append({name: array.keep(wanted)[wanted] for name, array in stored.items()})
            rows, size = rows + len(wanted), size + sum(array.nbytes for array in pieces[-1].values())
            if rows == self.samples or size > MEMORY_BYTES:
                break
        if not pieces:
            raise self.empty()
        samples = _samples({key: np.concatenate([p[key] for p in pieces]) for key in pieces[0]}, "The source")
        if size > MEMORY_BYTES and rows < self.samples:
            samples.warnings.append(f"Only the first {rows:,} samples of the source were read.")
        return samples

    def empty(self) -> MoniquaError:
        return MoniquaError(
            "The batch source gave no samples. An iterator, such as a generator, can be read only once: "
            "give Batches the function that makes it."
        )

    def _guarded(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except (Exception, SystemExit) as error:  # SystemExit would end the training thread silently
            self.failure = error
            raise MoniquaError(f"The batch source raised {type(error).__name__}: {error}") from error


Source: TypeAlias = Path | Samples | Batches
Data: TypeAlias = Location | Pair | Array | Batches  # Inputs alone serve to predict and to reconstruct.


def as_source(data: Data, argument: str = "data") -> Source:
    if isinstance(data, str | os.PathLike):
        return as_path(data).absolute()  # it is read again later, perhaps from another folder
    if isinstance(data, Batches):
        return data
    name = f"`{argument}`"
    if not isinstance(data, Mapping | np.ndarray) and not (isinstance(data, tuple) and len(data) == 2):
        raise MoniquaError(f"{name} is {_kind(data)}. Give a path, moniqua.Batches, {_FORMS}.")
    arrays = _named(data, name)
    if not _count(arrays):
        raise MoniquaError(f"{name} holds no samples. Give one or more.")
    return _samples(arrays, name)  # the caller's own arrays, not copies


def require_labels(samples: Samples, needed: bool) -> None:
    if needed and not samples.labelled:
        raise MoniquaError(f"{samples.origin} holds {listing(samples.inputs)}, and no labels. Give {_FORMS}.")


def _count(arrays: Named) -> int:
    return len(arrays["y"] if "y" in arrays else next(iter(arrays.values())))


def _samples(arrays: Named, name: str) -> Samples:
    stored: dict[str, Stored] = {key: Loaded(array) for key, array in arrays.items()}
    labels = stored.pop("y", None)
    return Samples(name, stored, labels or no_labels(_count(arrays)), labelled=labels is not None)


def _named(item: object, name: str) -> Named:
    if isinstance(item, tuple | list) and len(item) == 2:  # PyTorch's loader gives lists
        inputs, labels = item
        given = {**(inputs if isinstance(inputs, Mapping) else {"x": inputs}), "y": labels}
    elif isinstance(item, Mapping):
        given = {str(key): value for key, value in item.items()}
        label = next((key for key in LABEL_NAMES if key in given), None)
        if len(given) < (2 if label else 1):
            raise MoniquaError(f"{name} holds {listing(given) or 'no arrays'}. Give {_FORMS}.")
        given |= {"y": given.pop(label)} if label else {}
    elif isinstance(item, np.ndarray):
        given = {"x": item}
    else:
        raise MoniquaError(f"{name} is {_kind(item)}. Give {_FORMS}.")
    arrays = {str(key): _array(value, f"{name}: {quoted(str(key))}") for key, value in given.items()}
    for key, array in arrays.items():
        if len(array) != _count(arrays):
            raise MoniquaError(
                f"{name}: {quoted(key)} has {len(array):,} samples, but there are {_count(arrays):,} "
                f"{'labels' if 'y' in arrays else 'in the first'}. "
                "The first axis of each array must count the samples."
            )
    return arrays


def _array(value: Any, name: str) -> Array:
    try:
        if np.ma.is_masked(value):
            raise ValueError("it has masked values, which need filling")
        array = np.asarray(value)
        if array.dtype.kind in "OT":  # as pandas gives for text and for columns of mixed types
            items = array.ravel().tolist()
            text = all(isinstance(item, str) for item in items)
            array = np.array(items, str if text else np.float64).reshape(array.shape)
    except (TypeError, ValueError, RuntimeError) as error:
        raise MoniquaError(f"{name} is no array of numbers or of class names: {error}") from None
    if array.dtype.kind not in "biufSU":
        raise MoniquaError(f"{name} holds {array.dtype}. Give real numbers, or names for classes.")
    if not array.ndim or 0 in array.shape[1:]:
        raise MoniquaError(
            f"{name} has shape {show_shape(array.shape)}. Give several samples along the first axis, "
            "or one with an axis of length 1."
        )
    return array


def _require_alike(arrays: Named, first: Named, name: str) -> None:
    """All batches must match: the training graph has one shape, and uint8 is what marks pixels."""

    def described(named: Named) -> str:
        return ", ".join(
            f"{key} {show_shape(array.shape[1:])}{'' if key == 'y' else f' {array.dtype.name}'}"
            for key, array in sorted(named.items())
        )

    def layout(named: Named) -> dict[str, object]:
        return {key: (array.shape[1:], key == "y" or array.dtype) for key, array in named.items()}

    if layout(arrays) != layout(first):
        raise MoniquaError(
            f"{name} has samples of {described(arrays)}, but the first had {described(first)}. "
            "Give every sample the same shape and type: pad sequences to one length."
        )


def _kind(value: object) -> str:
    size = f" of {len(value)} items" if isinstance(value, tuple | list) else ""
    name = type(value).__name__
    return f"{'an' if name[0].lower() in 'aeio' or name == 'ndarray' else 'a'} {name}{size}"
