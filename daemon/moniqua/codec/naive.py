"""The baseline that the paper's Theorem 1 rules out: each side sends its own values, rounded at random.

The sides round independently and each moves toward what it was sent. So they hold different estimates,
their sum drifts, and the noise stays as large however close they come.
"""

import struct

import numpy as np

from moniqua._util.arrays import Array, Floats
from moniqua._util.jit import kernel
from moniqua.codec.generator import derive, dither, draw
from moniqua.codec.packing import pack_bits, unpack_bits
from moniqua.codec.rounds import WIRE_FLOAT, Round, Side, read_floats, write_floats
from moniqua.errors import PeerError

_HEADER = struct.Struct("<iB")  # a block's lowest index, and the bits of each index above that
_AS_FLOATS = 32  # in place of the bits, where indices are too large to pack
_LARGEST = 2.0**30


@kernel
def _round_at_random(values: Floats, seed: int, step: float) -> Array:
    words, indices = np.empty(values.size, np.uint32), np.empty(values.size)
    draw(seed, words)
    for i in range(values.size):
        indices[i] = np.floor(np.float64(values[i]) / step + np.float64(dither(words[i])))
    return indices


def _write_block(values: Floats, seed: int, step: float) -> bytes:
    indices = _round_at_random(values, seed, step)
    if not np.abs(indices).max() < _LARGEST:
        return _HEADER.pack(0, _AS_FLOATS) + write_floats(values)
    lowest = int(indices.min())
    above = (indices - lowest).astype(np.uint32)
    width, strip = int(above.max()).bit_length(), values.size // 8
    packed = np.empty(width * strip, np.uint8)
    for plane in range(0, width, 8):
        bits = min(width - plane, 8)
        pack_bits((above >> plane).astype(np.uint8), bits, packed[plane * strip : (plane + bits) * strip])
    return _HEADER.pack(lowest, width) + packed.tobytes()


def _read_block(data: memoryview, size: int, step: float) -> tuple[Array, memoryview]:
    """The block's rounded values, and the data after it."""
    if len(data) < _HEADER.size:
        raise PeerError("sent too few blocks")
    lowest, width = _HEADER.unpack_from(data)
    strip = size // 8
    body, rest = data[_HEADER.size :][: width * strip], data[_HEADER.size + width * strip :]
    if width > _AS_FLOATS or len(body) != width * strip:
        raise PeerError("sent a malformed block")
    if width == _AS_FLOATS:
        return read_floats(bytes(body), size), rest
    packed, digits = np.frombuffer(body, np.uint8), np.empty(size, np.uint8)
    indices = np.full(size, lowest, np.int64)
    for plane in range(0, width, 8):
        bits = min(width - plane, 8)
        unpack_bits(packed[plane * strip : (plane + bits) * strip], bits, digits)
        indices += digits.astype(np.int64) << plane
    return indices * step, rest


class _NaiveSide(Side):
    def __init__(self, round: Round, seed: int, step: float) -> None:
        super().__init__(round, seed)
        self._step, self._own = float(step), round.values.copy()

    def _write(self, role: int) -> bytes:
        seed = derive(self._seed, role)
        return write_floats(self._exact) + b"".join(
            _write_block(self._own[start : start + size], derive(seed, index), self._step)
            for index, (start, size) in enumerate(self._blocks.tolist())
        )

    def _toward(self, data: bytes) -> Floats:
        """The other side's rounded values minus our own."""
        theirs, split = np.empty_like(self._own), self._exact.size * WIRE_FLOAT.itemsize
        theirs[self._round.cut.exact] = read_floats(data[:split], self._exact.size)
        rest = memoryview(data)[split:]
        with np.errstate(over="ignore"):  # whoever applies a gap checks its size first
            for start, size in self._blocks.tolist():
                theirs[start : start + size], rest = _read_block(rest, size, self._step)
            if rest:
                raise PeerError("sent too many blocks")
            return (theirs - self._own) * np.float32(self._round.scheme.gain(self._round.bits))


class NaiveOpener(_NaiveSide):
    def __init__(self, round: Round, seed: int, step: float) -> None:
        super().__init__(round, seed, step)
        self.probes = b"" if round.one_way else self._write(role=0)

    def decode(self, codes: bytes) -> tuple[Floats, bytes]:
        return self._toward(codes), b""


class NaiveServer(_NaiveSide):
    def __init__(self, round: Round, seed: int, step: float, probes: bytes) -> None:
        super().__init__(round, seed, step)
        self._estimate = self._no_gap() if round.one_way else -self._toward(probes)
        self.codes = self._write(role=1)

    def finish(self, reply: bytes) -> Floats:
        return self._estimate
