"""A few numbers that stand for a whole model when nodes ask how far apart they are."""

import numpy as np

from moniqua._util.arrays import Floats
from moniqua._util.jit import fast_kernel, kernel
from moniqua.codec.generator import derive, draw, flip

SKETCH_SIZE = 64  # gives a distance to about 9%
_STRIDE = 1021  # a prime, so that no matrix's column falls into one sum


@kernel
def sketch(values: Floats) -> Floats:
    """Sums with fixed random signs. The distance between two sketches estimates that between the values."""
    words, signed = np.empty(_STRIDE, np.uint32), np.empty(_STRIDE, np.float32)
    sums = np.zeros(_STRIDE)
    for start in range(0, values.size, _STRIDE):
        part = values[start : start + _STRIDE]
        draw(derive(0, start), words)
        flip(part, words, np.float32(1), signed)
        for i in range(part.size):
            sums[i] += signed[i]
    folded = np.zeros(SKETCH_SIZE)
    for i in range(_STRIDE):
        folded[i % SKETCH_SIZE] += sums[i]
    return folded.astype(np.float32)


@fast_kernel
def norm(values: Floats) -> float:
    """Summed in float64, so that it is finite exactly when every value is."""
    total = 0.0
    for i in range(values.size):
        total += np.float64(values[i]) ** 2
    return float(np.sqrt(total))
