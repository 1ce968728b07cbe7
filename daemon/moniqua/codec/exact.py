"""A round that gives the opener the server's values bit for bit, in a few bits each.

That is possible only if the server's values lie on a lattice that both ends can name. `snap` puts a model on
one. Values that are not on it, or that are too far from the opener's, travel as float32.
"""

import numpy as np

from moniqua._util.arrays import Array, Floats
from moniqua._util.jit import kernel
from moniqua.codec import lattice, points
from moniqua.codec.cut import Cut
from moniqua.codec.rounds import WIRE_FLOAT, Lattice, Round, Side, read_floats, write_floats
from moniqua.errors import PeerError

_FLOAT32 = 32  # This width marks a block that goes as float32.
_PERIOD = 12  # The period is at least this many times the measured gap, so that a wrap is very rare.
_COARSEST, _FINEST = 2.0**-8, 2.0**-14  # A step is between these shares of its block's size.
_HEADER = np.dtype([("exponent", "i1"), ("bits", "u1")])


@kernel
def _exponents(values: Floats, blocks: Array, wanted: float) -> Array:
    """Each block's step is a power of two, so that snapping to it hardly ever changes it."""
    exponents = np.empty(len(blocks), np.int8)
    for b in range(len(blocks)):
        block, squares = values[blocks[b, 0] : blocks[b, 0] + blocks[b, 1]], 0.0
        for i in range(block.size):
            squares += np.float64(block[i]) ** 2
        size = np.sqrt(squares / block.size)
        exponents[b] = round(np.log2(min(max(wanted, _FINEST * size), _COARSEST * size) + 2.0**-100))
    return exponents


def _steps(exponents: Array) -> Floats:
    steps: Floats = np.ldexp(np.float32(1), exponents.astype(np.int32))
    return steps


def snap(values: Floats, cut: Cut, grid: Lattice) -> None:
    """Move each block to its nearest lattice point. Doing so again changes nothing."""
    before, no_bits = np.zeros(0, np.int8), np.zeros(len(cut.blocks), np.int64)
    for _ in range(4):  # Snapping can carry a block's size over to the next power of two.
        if np.array_equal(exponents := _exponents(values, cut.blocks, grid.step), before):
            return
        points.decode(
            np.frombuffer(b"", np.uint8), cut.blocks, grid.seed, _steps(before := exponents), no_bits, values
        )


def _positions(blocks: Array) -> Array:
    return np.concatenate(
        [np.zeros(0, np.int64), *(np.arange(start, start + size) for start, size in blocks)]
    )


class ExactOpener(Side):
    """`decode` gives the server's values, and not a gap."""

    def __init__(self, round: Round, seed: int, grid: Lattice) -> None:
        super().__init__(round, seed)
        self._lattice_seed, self.probes = grid.seed, write_floats(_probe(round, seed))

    def decode(self, codes: bytes) -> tuple[Floats, bytes]:
        blocks, values = self._blocks, self._round.values.copy()
        start = _HEADER.itemsize * len(blocks)
        header = np.frombuffer(codes[:start].ljust(start, b"\xff"), _HEADER)
        bits, whole = header["bits"].astype(np.int64), header["bits"] == _FLOAT32
        bits[whole] = 0
        if bits.max(initial=0) > 8:
            raise PeerError("sent codes of an unknown width")
        end = start + int(blocks[:, 1] @ bits) // 8
        floats = np.concatenate([self._round.cut.exact, _positions(blocks[whole])])
        if len(codes) != end + WIRE_FLOAT.itemsize * floats.size:
            raise PeerError("sent codes that do not match their widths")
        steps = _steps(header["exponent"]) * (bits > 0)
        points.decode(
            np.frombuffer(codes, np.uint8)[start:end], blocks, self._lattice_seed, steps, bits, values
        )
        values[floats] = read_floats(codes[end:], floats.size)
        return values, b""


class ExactServer(Side):
    def __init__(self, round: Round, seed: int, grid: Lattice, probes: bytes) -> None:
        super().__init__(round, seed)
        blocks, values, own = self._blocks, round.values, _probe(round, seed)
        gaps = own.astype(np.float64) - read_floats(probes, own.size).reshape(own.shape)
        header = np.zeros(len(blocks), _HEADER)
        header["exponent"] = _exponents(values, blocks, grid.step)
        steps, scales = _steps(header["exponent"]), np.sqrt((gaps**2).mean(axis=1))
        # Two points of one lattice may differ by a whole step in a few places, however small their gap.
        bits = np.ceil(np.log2(_PERIOD * scales / steps + 3)).astype(np.int64) * (scales > 0)
        # A block that snapping would change is not on the lattice.
        snapped = values.copy()
        points.decode(np.frombuffer(b"", np.uint8), blocks, grid.seed, steps, 0 * bits, snapped)
        changed = np.concatenate([[0], np.cumsum(snapped != values)])
        off = changed[blocks.sum(axis=1)] > changed[blocks[:, 0]]
        whole = (bits > round.bits) | (off & (bits > 0)) | (round.bits == 0)
        header["bits"], bits[whole] = np.where(whole, _FLOAT32, bits), 0
        packed = points.encode(values, blocks, grid.seed, steps, bits, False)
        floats = write_floats(self._exact, values[_positions(blocks[whole])])
        self.codes = header.tobytes() + packed.tobytes() + floats

    def finish(self, reply: bytes) -> Floats:
        return self._no_gap()


def _probe(round: Round, seed: int) -> Floats:
    probes = np.empty((len(round.cut.blocks), lattice.PROBES), np.float32)
    lattice.snapshot(round.values, round.cut.blocks, seed, np.empty(round.values.size, np.float32), probes)
    return probes
