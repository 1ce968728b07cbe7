"""Modulo quantization of a run of blocks, as fused kernels that keep each block in cache.

With step s and shared dither u, a value x has the lattice index k = floor(x/s + u). Only k mod 2^bits is
sent: the receiver's own value says which multiple is meant. `blocks` holds a (start, size) row a block.
A step of 0 marks a block that already agrees, and takes no room in codes or differences.
"""

import numpy as np

from moniqua._util.arrays import Array, Floats
from moniqua._util.jit import kernel
from moniqua.codec.generator import derive, dither, draw
from moniqua.codec.packing import pack_bits, reach, unpack_bits
from moniqua.codec.rotation import rotate, unrotate

BLOCK = 4096
PROBES = 32  # The opener sends this many values of each block. They give the gap's scale to about 12%.

# For each number of bits, the lattice's period as a multiple of the gap's measured scale. A period that is
# too wide adds a little noise, and one that is too narrow makes values wrap, which is far worse.
RANGE = np.array([0, 9.2, 7.5, 8.3, 9.2, 9.7, 10.1, 10.5, 10.9])
RESOLUTION = 2.0**-19  # A step below this share of the values' size would drown in float32 rounding.


@kernel
def _probe_position(words: Array, index: int) -> int:
    # Each of PROBES equal strips gives one probe. Bits that neither sign nor dither uses choose which.
    strip = words.size // PROBES
    return int(index * strip + (np.int64(words[index]) >> 1) % strip)


@kernel
def snapshot(values: Floats, blocks: Array, seed: int, rotated: Floats, probes: Floats) -> None:
    """Rotate each block into `rotated`, and sample it into its row of `probes`."""
    all_words, scratch = np.empty(BLOCK, np.uint32), np.empty(2 * BLOCK, np.float32)
    for b in range(len(blocks)):
        start, size = blocks[b, 0], blocks[b, 1]
        words, kept = all_words[:size], rotated[start : start + size]
        draw(derive(seed, b), words)
        block = rotate(values[start : start + size], words, scratch)
        for i in range(size):
            kept[i] = block[i]
        for i in range(PROBES):
            probes[b, i] = block[_probe_position(words, i)]


@kernel
def _choose_step(block: Floats, words: Array, probes: Floats, bits: int, negligible: float) -> float:
    gap = own = 0.0
    for i in range(PROBES):
        value = np.float64(block[_probe_position(words, i)])
        gap += (value - probes[i]) ** 2
        own += value**2
    scale, finest = np.sqrt(gap / PROBES), max(RESOLUTION * np.sqrt(own / PROBES), 1e-30)
    if scale <= max(finest, negligible):
        return 0.0
    return float(max(scale * RANGE[bits] / (1 << bits), finest))


@kernel
def encode(
    values: Floats, blocks: Array, seed: int, probes: Floats, bits: int, negligible: float, steps: Floats
) -> Array:
    """Rotate, measure against the peer's probes, quantize and pack. Fills `steps`; returns the codes."""
    all_words, scratch = np.empty(BLOCK, np.uint32), np.empty(2 * BLOCK, np.float32)
    codes, packed = np.empty(BLOCK, np.uint8), np.empty(values.size * bits // 8, np.uint8)
    used = 0
    for b in range(len(blocks)):
        start, size = blocks[b, 0], blocks[b, 1]
        words = all_words[:size]
        draw(derive(seed, b), words)
        block = rotate(values[start : start + size], words, scratch)
        steps[b] = _choose_step(block, words, probes[b], bits, negligible)
        if steps[b] == 0:
            continue
        inverse = np.float32(1) / steps[b]
        for i in range(size):
            codes[i] = np.uint8(np.int32(np.floor(block[i] * inverse + dither(words[i]))))
        pack_bits(codes[:size], bits, packed[used : used + size * bits // 8])
        used += size * bits // 8
    return packed[:used]


@kernel
def nearest(code: int, index: np.int32, low: bool, bits: int) -> np.int32:
    """The offset from our cell to the nearest with this code. `low` is set in our cell's lower half."""
    # Half a period away, the two candidates tie unless we ask where in our own cell we stand.
    behind = np.add(np.int32((1 << (bits - 1)) - 1), np.int32(low))  # the farthest offset below ours
    ahead = np.bitwise_and(
        np.add(np.subtract(np.int32(code), np.int32(index)), behind), np.int32((1 << bits) - 1)
    )
    return max(min(np.int32(np.subtract(ahead, behind)), np.int32(reach(bits))), np.int32(-reach(bits)))


@kernel
def decode(rotated: Floats, blocks: Array, seed: int, steps: Floats, packed: Array, bits: int) -> Array:
    """The peer's indices minus our own, taking for each code the cell nearest to our own value."""
    words, codes = np.empty(BLOCK, np.uint32), np.empty(BLOCK, np.uint8)
    differences = np.empty(packed.size * 8 // bits, np.int8)
    used = 0
    for b in range(len(blocks)):
        start, size = blocks[b, 0], blocks[b, 1]
        if steps[b] == 0:
            continue
        draw(derive(seed, b), words[:size])
        unpack_bits(packed[used * bits // 8 : (used + size) * bits // 8], bits, codes[:size])
        block, out = rotated[start : start + size], differences[used : used + size]
        inverse = np.float32(1) / steps[b]
        for i in range(size):
            place = block[i] * inverse + dither(words[i])
            index = np.floor(place)
            out[i] = nearest(codes[i], np.int32(index), place - index < np.float32(0.5), bits)
        used += size
    return differences


@kernel
def estimate(
    differences: Array, blocks: Array, seed: int, steps: Floats, gain: float, rotated: bool, gap: Floats
) -> None:
    """Turn the differences back into `gap`. Both ends get the same bits from the same integers."""
    words, scratch = np.empty(BLOCK, np.uint32), np.empty(2 * BLOCK, np.float32)
    narrow, used = np.empty(2 * BLOCK, np.int16), 0
    for b in range(len(blocks)):
        start, size = blocks[b, 0], blocks[b, 1]
        if steps[b] == 0:
            continue
        source, out = differences[used : used + size], gap[start : start + size]
        if rotated:
            draw(derive(seed, b), words[:size])
            total = np.int32(0)
            for i in range(size):
                narrow[i], total = source[i], np.add(total, np.abs(np.int32(source[i])))
            if total < 1 << 15:  # No sum can overflow, and 16-bit integers give the same result sooner.
                unrotate(narrow, words, gain * steps[b], out)
            else:
                for i in range(size):
                    scratch[i] = source[i]
                unrotate(scratch, words, gain * steps[b], out)
        else:
            for i in range(size):
                out[i] = source[i] * (gain * steps[b])
        used += size
