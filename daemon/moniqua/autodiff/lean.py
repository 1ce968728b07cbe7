"""Lean models, whose large tensors stay in the model's file until something computes with them.

Protobuf copies a tensor's bytes whenever it is read, copied or serialized. A lean tensor holds only its place
in the file, so a lean model is cheap to copy, and all sessions share one array for each of its tensors.
Nothing from outside may pass for a lean tensor: `job.model_files` takes every external reference away first.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from math import prod
from mmap import ACCESS_READ, mmap
from pathlib import Path
from weakref import WeakValueDictionary

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper

from moniqua._util import wire
from moniqua._util.arrays import Array, aligned_zeros
from moniqua.errors import MoniquaError

LARGE = 1 << 20  # bytes
_KEY = "moniqua.place"
_GRAPH, _INITIALIZER, _RAW_DATA, _EXTERNAL_DATA = 7, 5, 9, 13  # ONNX's field numbers

_in_use: WeakValueDictionary[tuple[str, int | None, tuple[int, ...]], Array] = WeakValueDictionary()


@dataclass(frozen=True)
class Place:
    """Where a tensor's bytes lie. The checksum shows if the file has changed since."""

    path: str
    offset: int
    size: int
    checksum: int | None = None

    def __len__(self) -> int:
        return self.size

    def chunks(self) -> Iterator[bytes]:
        checksum = 0
        try:
            with Path(self.path).open("rb") as file:
                file.seek(self.offset)
                for start in range(0, self.size, LARGE):
                    yield (chunk := file.read(min(LARGE, self.size - start)))
                    checksum = zlib.crc32(chunk, checksum)
        except OSError as error:
            raise MoniquaError(f"Cannot read {self.path} again: {error.strerror}. Put it back.") from None
        if self.checksum not in (None, checksum):
            raise MoniquaError(f"{self.path} changed while it was in use. Put it back, and start again.")


Piece = Place | memoryview | bytes


def read_lean(path: Path) -> tuple[bytes, dict[int, Place]]:
    """A model's file without its large initializers' bytes, and their places by index. Raises ValueError."""
    places, indices, whole_path = dict[int, Place](), count(), str(path.resolve())
    with path.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:

        def emptied(tensor: wire.Field) -> list[bytes]:
            index = next(indices)

            def keep(raw: wire.Field) -> list[bytes]:
                if raw.end - raw.payload < LARGE:
                    return [data[raw.payload : raw.end]]
                places[index] = Place(whole_path, raw.payload, raw.end - raw.payload)
                return []

            return wire.rewritten(data, tensor, [_RAW_DATA], keep)

        return b"".join(wire.rewritten(data, None, [_GRAPH, _INITIALIZER], emptied)), places


def attach(tensor: TensorProto, place: Place) -> None:
    """Complete a tensor that `read_lean` emptied. Only a whole float32 one stays lean."""
    if tensor.data_type != TensorProto.FLOAT or 4 * prod(tensor.dims) != place.size:
        tensor.raw_data = b"".join(place.chunks())
        return
    checksum = 0
    for chunk in place.chunks():
        checksum = zlib.crc32(chunk, checksum)
    tensor.external_data.add(key=_KEY, value=f"{place.offset} {checksum} {place.path}")


def place_of(tensor: TensorProto) -> Place | None:
    if not tensor.external_data or tensor.external_data[0].key != _KEY:
        return None
    offset, checksum, path = tensor.external_data[0].value.split(" ", 2)
    return Place(path, int(offset), 4 * prod(tensor.dims), int(checksum))


def follow(model: ModelProto, twin: ModelProto) -> None:
    """Let a model read its lean tensors from the file of an equal model."""
    for tensor, other in zip(model.graph.initializer, twin.graph.initializer, strict=True):
        if place_of(tensor) and place_of(other):
            tensor.CopyFrom(other)


def array_of(tensor: TensorProto) -> Array:
    """Any tensor's value. Do not write to it."""
    if (place := place_of(tensor)) is None:
        return numpy_helper.to_array(tensor)
    key = tensor.name, place.checksum, tuple(tensor.dims)
    if (array := _in_use.get(key)) is None:
        flat = aligned_zeros(place.size // 4)
        for index, chunk in enumerate(place.chunks()):
            flat.view(np.uint8)[index * LARGE :][: len(chunk)] = np.frombuffer(chunk, np.uint8)
        array = _in_use[key] = flat.reshape(key[2])
    return array


def fill(tensor: TensorProto, value: Array) -> None:
    tensor.raw_data = np.asarray(value, "<f4").reshape(tensor.dims).tobytes()
    tensor.ClearField("float_data")
    tensor.ClearField("external_data")


def embed(model: ModelProto) -> ModelProto:
    """Make the model whole, in place."""
    for tensor in model.graph.initializer:
        if place_of(tensor):
            fill(tensor, array_of(tensor))
    return model


def for_session(model: ModelProto, feeding: bool = True) -> tuple[bytes, dict[str, Array]]:
    """The bytes to open, and the arrays to feed besides the model's own inputs.

    The runtime would copy a matrix that it holds, and then again to pack it. It reads a fed one in place.
    """
    if not any(map(place_of, model.graph.initializer)):
        return model.SerializeToString(), {}
    copy, fed = ModelProto(), {}
    copy.CopyFrom(model)
    graph, declared = copy.graph, {value.name for value in model.graph.input}
    for tensor in [t for t in graph.initializer if feeding and place_of(t) and len(t.dims) == 2]:
        fed[tensor.name] = array_of(tensor)
        if tensor.name not in declared:
            graph.input.append(helper.make_tensor_value_info(tensor.name, TensorProto.FLOAT, tensor.dims))
        graph.initializer.remove(tensor)
    return b"".join(Serialized(copy)), fed


class Serialized:
    """The bytes of the whole model or graph, in chunks of about `LARGE` bytes. It can be read many times."""

    def __init__(self, message: ModelProto | GraphProto, values: Mapping[str, Array] | None = None) -> None:
        """`values` replace those of lean tensors. They are read in place, and so must not change."""
        self._data, self._values = message.SerializeToString(deterministic=True), values or {}
        graph, path = (message.graph, [_GRAPH]) if isinstance(message, ModelProto) else (message, [])
        self._tensors = iter(graph.initializer)
        self._pieces: Sequence[Piece] = [self._data]
        if any(map(place_of, graph.initializer)):
            self._pieces = wire.rewritten(self._data, None, [*path, _INITIALIZER], self._filled)

    def __iter__(self) -> Iterator[bytes]:
        pending = bytearray()
        for piece in self._pieces:
            for chunk in piece.chunks() if isinstance(piece, Place) else _chunks(piece):
                pending += chunk
                if len(pending) >= LARGE:
                    yield bytes(pending)
                    pending.clear()
        if pending:
            yield bytes(pending)

    def _filled(self, field: wire.Field) -> list[Piece]:
        data, tensor, pieces = memoryview(self._data), next(self._tensors), list[Piece]()
        if (place := place_of(tensor)) is None:
            return [data[field.payload : field.end]]
        given = self._values.get(tensor.name)
        content: Piece = place if given is None else np.ascontiguousarray(given, "<f4").data.cast("B")
        for part in wire.fields(self._data, field.payload, field.end):
            if part.number == _RAW_DATA:
                pieces += wire.sized(_RAW_DATA, [content])
            elif part.number != _EXTERNAL_DATA:
                pieces.append(data[part.start : part.end])
        return pieces


def _chunks(data: bytes | memoryview) -> Iterator[memoryview]:
    return (memoryview(data)[start : start + LARGE] for start in range(0, len(data), LARGE))
