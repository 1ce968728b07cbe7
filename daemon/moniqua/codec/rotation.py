"""A random rotation of one block: seeded sign flips, then a Hadamard transform.

It spreads an outlier over the whole block, so that one scale describes the gap between two models.
"""

import numpy as np

from moniqua._util.arrays import Array, Floats
from moniqua._util.jit import kernel
from moniqua.codec.generator import flip


@kernel
def _two_stages(source: Array, target: Array) -> None:
    # Every stage reads and writes the same positions, so short strides vectorize as well as long ones.
    quarter = source.size // 4
    first, second = source[:quarter], source[quarter : 2 * quarter]
    third, fourth = source[2 * quarter : 3 * quarter], source[3 * quarter :]
    for i in range(quarter):
        a, b = np.add(first[i], third[i]), np.add(second[i], fourth[i])
        c, d = np.subtract(first[i], third[i]), np.subtract(second[i], fourth[i])
        target[4 * i] = np.add(a, b)
        target[4 * i + 1] = np.subtract(a, b)
        target[4 * i + 2] = np.add(c, d)
        target[4 * i + 3] = np.subtract(c, d)


@kernel
def _one_stage(source: Array, target: Array) -> None:
    half = source.size // 2
    first, second = source[:half], source[half:]
    for i in range(half):
        target[2 * i] = first[i] + second[i]
        target[2 * i + 1] = first[i] - second[i]


@kernel
def _hadamard(block: Array, spare: Array) -> Array:
    """The unscaled transform. Overwrites both arrays, and returns the one that holds the result."""
    left = block.size
    while left > 1:
        if left >= 4:
            _two_stages(block, spare)
        else:
            _one_stage(block, spare)
        block, spare = spare, block
        left //= 4
    return block


@kernel
def rotate(values: Floats, words: Array, scratch: Floats) -> Floats:
    """The rotated block, somewhere in `scratch`, which is twice as long."""
    size = values.size
    flip(values, words, np.float32(1 / np.sqrt(size)), scratch[:size])
    return _hadamard(scratch[:size], scratch[size : 2 * size])


@kernel
def unrotate(scratch: Array, words: Array, scale: float, out: Floats) -> None:
    """Undo `rotate` on the block at the start of `scratch`, which may hold integers, and scale the result."""
    size = out.size
    block = _hadamard(scratch[:size], scratch[size : 2 * size])
    flip(block, words, np.float32(scale / np.sqrt(size)), out)
