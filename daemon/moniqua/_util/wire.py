"""Protobuf's wire format, just far enough to swap the large fields of a message without holding it whole."""

from collections.abc import Callable, Iterator, Sequence, Sized
from mmap import mmap
from typing import NamedTuple, TypeVar

Piece = TypeVar("Piece", bound=Sized)

_VARINT, _SIZED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_LONGEST_VARINT = 10


class Field(NamedTuple):
    number: int
    start: int
    payload: int  # where the value begins, after the tag and any length
    end: int


def fields(data: bytes | mmap, start: int, end: int) -> Iterator[Field]:
    """Raises ValueError if the bytes are not a message."""
    while start < end:
        tag, payload = _read_varint(data, start, end)
        if tag & 7 == _SIZED:
            size, payload = _read_varint(data, payload, end)
        elif tag & 7 == _VARINT:
            size = _read_varint(data, payload, end)[1] - payload
        else:
            size = _FIXED_BYTES.get(tag & 7, end)
        if payload + size > end:
            raise ValueError("a field runs past the end of its message")
        yield Field(tag >> 3, start, payload, payload + size)
        start = payload + size


def sized(number: int, pieces: Sequence[Piece | bytes]) -> list[Piece | bytes]:
    """The field whose value is `pieces`."""
    return [_varint(number << 3 | _SIZED) + _varint(sum(map(len, pieces))), *pieces]


def rewritten(
    data: bytes | mmap,
    within: Field | None,
    path: Sequence[int],
    change: Callable[[Field], list[Piece | bytes]],
) -> list[Piece | bytes]:
    """A message in pieces, with a new value for each field that the numbers in `path` lead to."""
    pieces: list[Piece | bytes] = []
    for field in fields(data, *((within.payload, within.end) if within else (0, len(data)))):
        if field.number != path[0]:
            pieces.append(data[field.start : field.end])
        else:
            pieces += sized(
                field.number, rewritten(data, field, path[1:], change) if path[1:] else change(field)
            )
    return pieces


def _read_varint(data: bytes | mmap, at: int, end: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : min(at + _LONGEST_VARINT, end)]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value, at + count + 1
    raise ValueError("a number does not end")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + _varint(value >> 7)
