"""Expands a shared seed. docs/protocol.md specifies it, so that any implementation draws the same bits.

numba widens integers to 64 bits under `+` and `*`, which wastes vector lanes. NumPy's functions keep their
operands' type, so the codec's inner loops call `np.add` and the like.
"""

import numpy as np

from moniqua._util.arrays import Array, Floats
from moniqua._util.jit import kernel

U32, U64 = np.uint32, np.uint64


@kernel
def derive(seed: int, index: int) -> int:
    """An independent 63-bit seed for the index-th part of something (SplitMix64's output, halved)."""
    z = U64(seed) + U64(index + 1) * U64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> U64(30))) * U64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> U64(27))) * U64(0x94D049BB133111EB)
    return int(np.int64((z ^ (z >> U64(31))) >> U64(1)))


@kernel
def draw(seed: int, words: Array) -> None:
    """Fill `words` with 32 random bits each. No word depends on another, so the loop vectorizes."""
    key = U32(seed & 0xFFFFFFFF)
    for i in range(words.size):
        z = np.add(key, np.multiply(U32(i), U32(0x9E3779B9)))
        z = np.multiply(_fold(z, 16), U32(0x7FEB352D))
        words[i] = _fold(np.multiply(_fold(z, 15), U32(0x846CA68B)), 16)


@kernel
def _fold(word: np.uint32, shift: int) -> np.uint32:
    return U32(np.bitwise_xor(word, np.right_shift(word, U32(shift))))


@kernel
def dither(word: int) -> np.float32:
    """The word's top 24 bits, as a number in [0, 1)."""
    return np.float32(np.int32(U32(word) >> U32(8))) * np.float32(2.0**-24)


@kernel
def flip(values: Array, words: Array, scale: np.float32, out: Floats) -> None:
    """Scale each value, and negate it where its word is odd."""
    for i in range(values.size):
        out[i] = np.float32(values[i]) * (-scale if words[i] & U32(1) else scale)
