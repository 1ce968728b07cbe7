"""Labelled samples that are dealt out to devices, by class or evenly, and a score of the result."""

import gzip
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from testbed.lab import FASHION_MNIST

# Each of these gives the classes of every device.
TWO = {"a": (0, 1, 2, 3, 4), "b": (5, 6, 7, 8, 9)}
THREE = {"a": (0, 1, 2, 3), "b": (4, 5, 6), "c": (7, 8, 9)}
FOUR = {"a": (0, 1, 2), "b": (3, 4), "c": (5, 6, 7), "d": (8, 9)}


class Samples(NamedTuple):
    x: np.ndarray
    y: np.ndarray

    @classmethod
    def load(cls, path: Path) -> "Samples":
        with np.load(path) as arrays:
            return cls(arrays["x"], arrays["y"])

    def save(self, path: Path) -> Path:
        np.savez(path, x=self.x, y=self.y)
        return path

    def rows(self, chosen: np.ndarray | slice) -> "Samples":
        return Samples(self.x[chosen], self.y[chosen])

    def by_class(self, layout: Mapping[str, Sequence[int]]) -> dict[str, "Samples"]:
        return {name: self.rows(np.isin(self.y, classes)) for name, classes in layout.items()}

    def evenly(self, names: Sequence[str]) -> dict[str, "Samples"]:
        return {name: self.rows(slice(at, None, len(names))) for at, name in enumerate(names)}

    def mislabelled(self) -> "Samples":
        """As if this device counted its classes from 1."""
        return Samples(self.x, (self.y + 1) % 10)


@cache
def fashion() -> tuple[Samples, Samples]:
    """The first 20,000 training images of Fashion-MNIST, and its test images."""

    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((FASHION_MNIST / name).read_bytes()), np.uint8, offset=header)

    def part(name: str, count: int) -> Samples:
        images = read(f"{name}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        return Samples(images[:count].copy(), read(f"{name}-labels-idx1-ubyte.gz", 8)[:count])

    return part("train", 20_000), part("t10k", 10_000)
