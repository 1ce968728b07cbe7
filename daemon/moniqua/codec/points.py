"""Modulo codes that name a lattice point, so that every receiver gets the very same bits.

In a pair's round only the difference of two indices matters. Here each receiver decodes against a reference
of its own, and arrives at the sender's point. Rotation, dither and packing are those of lattice.py.
"""

import numpy as np

from moniqua._util.arrays import Array, Floats
from moniqua._util.jit import kernel
from moniqua.codec.generator import derive, dither, draw
from moniqua.codec.lattice import BLOCK
from moniqua.codec.packing import pack_bits, unpack_bits
from moniqua.codec.rotation import rotate, unrotate

HALF = np.float32(0.5)


@kernel
def _lowest(place: np.float32, bits: int) -> np.int32:
    """The lowest of the 2^bits indices whose cells are nearest to `place`."""
    return np.int32(np.int32(np.floor(place + HALF)) - np.int32(1 << (bits - 1)))


@kernel
def encode(values: Floats, blocks: Array, seed: int, steps: Floats, bits: Array, near_zero: bool) -> Array:
    """The packed codes, with the given step and bits for each block. A block with no bits has no codes.

    With `near_zero`, the receivers' reference is known to be zero, so outliers are clipped and do not wrap.
    """
    words, scratch = np.empty(BLOCK, np.uint32), np.empty(2 * BLOCK, np.float32)
    codes, packed, used = np.empty(BLOCK, np.uint8), np.empty((blocks[:, 1] * bits).sum() // 8, np.uint8), 0
    for b in range(len(blocks)):
        start, size, width = blocks[b, 0], blocks[b, 1], bits[b]
        if not width:
            continue
        draw(derive(seed, b), words[:size])
        block, inverse = rotate(values[start : start + size], words[:size], scratch), np.float32(1) / steps[b]
        for i in range(size):
            index = np.int32(np.floor(block[i] * inverse + dither(words[i])))
            if near_zero:
                lowest = _lowest(dither(words[i]), width)
                index = min(max(index, lowest), np.int32(lowest + np.int32((1 << width) - 1)))
            codes[i] = np.uint8(index)
        pack_bits(codes[:size], width, packed[used : used + size * width // 8])
        used += size * width // 8
    return packed


@kernel
def decode(packed: Array, blocks: Array, seed: int, steps: Floats, bits: Array, values: Floats) -> None:
    """Replace `values`, which hold the reference, with the nearest point that has these codes.

    A block with no bits goes to the point nearest to itself, and one with no step stays as it is.
    """
    words, scratch = np.empty(BLOCK, np.uint32), np.empty(2 * BLOCK, np.float32)
    codes, used = np.zeros(BLOCK, np.uint8), 0
    for b in range(len(blocks)):
        start, size, width = blocks[b, 0], blocks[b, 1], bits[b]
        if not steps[b]:
            continue
        out, inverse = values[start : start + size], np.float32(1) / steps[b]
        draw(derive(seed, b), words[:size])
        unpack_bits(packed[used : used + size * width // 8], width, codes[:size])
        used += size * width // 8
        block, mask = rotate(out, words[:size], scratch), np.int32((1 << width) - 1)
        for i in range(size):
            place = block[i] * inverse + dither(words[i])
            lowest = _lowest(place, width) if width else np.int32(np.floor(place))
            index = np.int32(lowest + np.int32(np.int32(codes[i] - lowest) & mask))
            block[i] = np.float32(index) + (HALF - dither(words[i]))
        scratch[:size] = block
        unrotate(scratch, words[:size], np.float64(steps[b]), out)
