"""Expands a shared seed. docs/protocol.md specifies it, so that any implementation draws the same bits."""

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
        z = U32(key + U32(U32(i) * U32(0x9E3779B9)))
        z = U32(U32(z ^ U32(z >> U32(16))) * U32(0x7FEB352D))
        z = U32(U32(z ^ U32(z >> U32(15))) * U32(0x846CA68B))
        words[i] = U32(z ^ U32(z >> U32(16)))


@kernel
def dither(word: int) -> np.float32:
    """The word's top 24 bits, as a number in [0, 1)."""
    return np.float32(np.int32(U32(word) >> U32(8))) * np.float32(2.0**-24)


@kernel
def flip(values: Floats, words: Array, scale: np.float32, out: Floats) -> None:
    """Scale each value, and negate it where its word is odd."""
    for i in range(values.size):
        out[i] = values[i] * (-scale if words[i] & U32(1) else scale)
