"""How a run of values divides into coded blocks and values that travel as float32."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from moniqua._util.arrays import Array
from moniqua.codec.lattice import BLOCK

MIN_BLOCK = 64


class Piece(NamedTuple):
    """A run of values of similar size, such as a tensor or part of one. No block spans two pieces."""

    size: int
    coded: bool


@dataclass(frozen=True)
class Cut:
    """Where the coded blocks lie in a run of values. Every value is in one block or in `exact`."""

    blocks: Array  # Each row is (start, size). Sizes are powers of two, so the rotation needs no padding.
    exact: Array  # the positions of the values that travel as float32


def split(piece: Piece) -> Iterable[Piece]:
    """Split a piece into whole blocks, then ever smaller ones, then a tail that is too short to code."""
    left = piece.size
    while left:
        size = left if left < MIN_BLOCK else min(BLOCK, 1 << (left.bit_length() - 1))
        yield Piece(size, piece.coded and size >= MIN_BLOCK)
        left -= size


@lru_cache(maxsize=16)
def cut(pieces: tuple[Piece, ...]) -> Cut:
    parts = np.array([part for piece in pieces for part in split(piece)], np.int64).reshape(-1, 2)
    sizes, coded = parts[:, 0], parts[:, 1] == 1
    blocks = np.stack([np.cumsum(sizes) - sizes, sizes], axis=1)[coded]
    return Cut(blocks, np.flatnonzero(np.repeat(~coded, sizes)).astype(np.int32))
