"""The codec for a group's sums. They are changes and not weights, so every receiver's reference is zero.

A message is a byte for the scale of each piece, the packed codes, and then the values that go as float32.
Either of the two kinds is left out if all its values are zero.
"""

import numpy as np

from moniqua._util.arrays import Array, Floats
from moniqua._util.jit import kernel
from moniqua.codec import points
from moniqua.codec.cut import MIN_BLOCK, Piece, cut
from moniqua.codec.rounds import read_floats, write_floats
from moniqua.errors import PeerError

# For each number of bits, this is the step with the least squared error on a Gaussian of unit scale.
STEP = (0, 1.53, 1.0, 0.584, 0.341, 0.191, 0.103, 0.058, 0.031)
# A scale byte picks one of these. They are about a quarter of an octave apart, and exact in float32.
_SCALES = np.outer(2.0 ** np.arange(-40, 24), [1, 1.1875, 1.4375, 1.6875]).ravel().astype(np.float32)
_UNIT = 160  # This byte stands for a scale of 1.


@kernel
def _normalize(values: Floats, sizes: Array, scales: Array, out: Floats) -> None:
    start = 0
    for piece in range(len(sizes)):
        part, target, squares = values[start : start + sizes[piece]], out[start:], 1e-300
        for i in range(part.size):
            squares += np.float64(part[i]) ** 2
        scales[piece] = min(max(round(2 * np.log2(squares / part.size)) + _UNIT, 0), 255)
        for i in range(part.size):
            target[i] = part[i] / _SCALES[scales[piece]]
        start += part.size


class SumCodec:
    """Codes vectors that consist of pieces of the given sizes, and then `exact` values that go as float32.

    Each piece is scaled to unit size, so that short pieces of unlike scales can share a block.
    """

    def __init__(self, sizes: Array, exact: int, bits: int) -> None:
        self._sizes, self._exact, self._coded = sizes, exact, int(sizes.sum())
        self._padded = -(-self._coded // MIN_BLOCK) * MIN_BLOCK
        self._blocks = cut((Piece(self._padded, True),)).blocks
        self._steps, self._bits = (
            np.full(len(self._blocks), STEP[bits], np.float32),
            np.full(len(self._blocks), bits),
        )
        self._length = len(sizes) + self._padded * bits // 8

    def encode(self, values: Floats, seed: int) -> tuple[bytes, bytes]:
        """The codes and the floats."""
        coded, exact = values[: self._coded], values[self._coded :]
        floats = write_floats(exact) if exact.any() else b""
        if not coded.any():
            return b"", floats
        unit, scales = np.zeros(self._padded, np.float32), np.empty(len(self._sizes), np.uint8)
        _normalize(coded, self._sizes, scales, unit)
        codes = points.encode(unit, self._blocks, seed, self._steps, self._bits, True)
        return scales.tobytes() + codes.tobytes(), floats

    def decode(self, codes: bytes, floats: bytes, seed: int) -> Floats:
        values = np.zeros(self._padded + self._exact, np.float32)
        if codes:
            if len(codes) != self._length:
                raise PeerError("sent the wrong number of codes")
            data, pieces = np.frombuffer(codes, np.uint8), len(self._sizes)
            points.decode(data[pieces:], self._blocks, seed, self._steps, self._bits, values)
            values[: self._coded] *= _SCALES[data[:pieces]].repeat(self._sizes)
        values = values[: self._coded + self._exact]
        values[self._coded :] = read_floats(floats, self._exact) if floats else 0
        return values
