"""The array types that the parts hand to each other."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.float32]

_CACHE_LINE = 16  # in values


def aligned_zeros(size: int) -> Floats:
    """NumPy aligns to 16 bytes only, which makes every 512-bit load straddle two cache lines."""
    buffer = np.zeros(size + _CACHE_LINE, np.float32)
    start = -(buffer.ctypes.data // buffer.itemsize) % _CACHE_LINE
    return buffer[start : start + size]


class Batch(NamedTuple):
    """Samples in the shapes and types that the model takes, keyed by its input names."""

    inputs: dict[str, Array]
    targets: Array


@dataclass(frozen=True)
class Tensor:
    """One tensor's place in the flat float32 buffer that holds everything that training changes."""

    name: str
    shape: tuple[int, ...]
    offset: int
    trained: bool = True  # False for running statistics, which the optimizer leaves alone

    @property
    def size(self) -> int:
        return prod(self.shape)

    def view(self, buffer: Floats) -> Floats:
        return buffer[self.offset : self.offset + self.size].reshape(self.shape)


# In buffer order, with no gaps: trained tensors first, then running statistics.
Layout = tuple[Tensor, ...]


def trained_size(layout: Layout) -> int:
    return sum(tensor.size for tensor in layout if tensor.trained)
