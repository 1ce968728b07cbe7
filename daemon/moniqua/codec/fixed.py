"""The paper's codec: one given theta for every block, with or without rotation.

Nothing measures the gap, so a theta that is too small would wrap values in silence. Each block therefore
carries a checksum of its unwrapped indices, and a block that decodes to other indices stays where it is.
Indices are worked out in float64, since a given step may be far finer than float32 resolves.
"""

import zlib

import numpy as np

from moniqua._util.arrays import Array, Floats
from moniqua._util.jit import kernel
from moniqua.codec.generator import derive, dither, draw
from moniqua.codec.lattice import BLOCK, nearest
from moniqua.codec.packing import pack_bits, pack_differences, unpack_bits, unpack_differences
from moniqua.codec.rotation import rotate
from moniqua.codec.rounds import WIRE_FLOAT, Round, Side, read_floats, write_floats
from moniqua.codec.scheme import half_range
from moniqua.errors import PeerError

_CHECKSUM, _INDEX = np.dtype("<u4"), np.dtype("<i8")
_FARTHEST = 2.0**52  # steps from zero, past which float64 cannot tell cells apart


def step_for(theta: float, bits: int) -> np.float32:
    """The lattice step for a theta. It is rounded up, so that every gap under theta decodes."""
    limits = np.finfo(np.float32)
    wanted = min(max(theta / half_range(bits), float(limits.tiny)), float(limits.max))
    step = np.float32(wanted)
    return step if float(step) >= wanted else np.nextafter(step, limits.max)


@kernel
def _locate(
    values: Floats, blocks: Array, seed: int, step: float, rotated: bool, lost: int
) -> tuple[Array, Array]:
    """The blocks' indices, end to end, and whether each value is in the lower half of its cell.

    A value that is out of range, or not a number, gets the index `lost`.
    """
    all_words, scratch = np.empty(BLOCK, np.uint32), np.empty(2 * BLOCK, np.float32)
    indices, low = np.empty(blocks[:, 1].sum(), np.int64), np.empty(blocks[:, 1].sum(), np.bool_)
    used = 0
    for b in range(len(blocks)):
        start, size = blocks[b, 0], blocks[b, 1]
        words, block = all_words[:size], values[start : start + size]
        draw(derive(seed, b), words)
        if rotated:
            block = rotate(block, words, scratch)
        for i in range(size):
            place = np.float64(block[i]) / step + np.float64(dither(words[i]))
            index = np.floor(place)
            indices[used + i] = np.int64(index) if abs(place) < _FARTHEST else lost
            low[used + i] = place - index < 0.5
        used += size
    return indices, low


@kernel
def _pack(indices: Array, sizes: Array, bits: int) -> Array:
    codes, packed = indices.astype(np.uint8), np.empty(indices.size * bits // 8, np.uint8)
    used = 0
    for size in sizes:
        pack_bits(codes[used : used + size], bits, packed[used * bits // 8 : (used + size) * bits // 8])
        used += size
    return packed


@kernel
def _decode(indices: Array, low: Array, sizes: Array, packed: Array, bits: int) -> Array:
    codes, differences = np.empty(BLOCK, np.uint8), np.empty(indices.size, np.int8)
    used = 0
    for size in sizes:
        unpack_bits(packed[used * bits // 8 : (used + size) * bits // 8], bits, codes[:size])
        for i in range(size):
            differences[used + i] = nearest(codes[i], indices[used + i] & 255, low[used + i], bits)
        used += size
    return differences


class _FixedSide(Side):
    def __init__(self, round: Round, seed: int, theta: float) -> None:
        super().__init__(round, seed)
        self._step, self._sizes = step_for(theta, round.bits), self._blocks[:, 1].copy()

    def _locate(self, lost: int) -> tuple[Array, Array]:
        round = self._round
        return _locate(round.values, self._blocks, self._seed, float(self._step), round.scheme.rotate, lost)

    def _checksums(self, indices: Array) -> Array:
        blocks = np.split(indices.astype(_INDEX, copy=False), np.cumsum(self._sizes))[:-1]
        return np.array([zlib.crc32(block.data) for block in blocks], _CHECKSUM)

    def _steps_without(self, failed: Array) -> Floats:
        self.mismatches = int(failed.sum())
        return np.where(failed, np.float32(0), self._step)


class FixedOpener(_FixedSide):
    def __init__(self, round: Round, seed: int, theta: float) -> None:
        super().__init__(round, seed, theta)
        # The sides mark lost values differently, so that a block with one never passes for agreed.
        self._indices, self._low = self._locate(lost=-(1 << 62))
        self.probes = write_floats(self._exact)

    def decode(self, codes: bytes) -> tuple[Floats, bytes]:
        count, bits = len(self._blocks), self._round.bits
        first = count * _CHECKSUM.itemsize
        second = first + self._exact.size * WIRE_FLOAT.itemsize
        if len(codes) != second + self._indices.size * bits // 8:
            raise PeerError("sent the wrong number of codes")
        their_exact = read_floats(codes[first:second], self._exact.size)
        packed = np.frombuffer(codes, np.uint8)[second:]
        differences = _decode(self._indices, self._low, self._sizes, packed, bits)
        failed = self._checksums(self._indices + differences) != np.frombuffer(codes[:first], _CHECKSUM)
        differences = differences[np.repeat(~failed, self._sizes)]
        reply = np.packbits(failed, bitorder="little").tobytes()
        if not self._round.one_way:
            reply += pack_differences(differences, bits)
        return self._gap(
            differences, self._steps_without(failed), self._exact, their_exact, self._no_gap()
        ), reply


class FixedServer(_FixedSide):
    def __init__(self, round: Round, seed: int, theta: float, probes: bytes) -> None:
        super().__init__(round, seed, theta)
        self._their_exact = read_floats(probes, self._exact.size)
        indices, _ = self._locate(lost=1 << 62)
        packed = _pack(indices, self._sizes, round.bits)
        self.codes = self._checksums(indices).tobytes() + write_floats(self._exact) + packed.tobytes()

    def finish(self, reply: bytes) -> Floats:
        count = len(self._blocks)
        split = -(-count // 8)
        if len(reply) < split:
            raise PeerError("did not say which blocks failed their checksums")
        failed = np.unpackbits(np.frombuffer(reply[:split], np.uint8), count=count, bitorder="little")
        steps = self._steps_without(failed)
        if self._round.one_way:
            return self._no_gap()
        differences = unpack_differences(reply[split:], self._round.bits, self._coded_size(steps))
        return self._gap(differences, steps, self._their_exact, self._exact, self._no_gap())
