"""What the codecs share. In a round, an opener and a server both estimate the gap: server minus opener."""

from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from moniqua._util.arrays import Array, Floats
from moniqua.codec import lattice
from moniqua.codec.cut import Cut
from moniqua.codec.scheme import Scheme
from moniqua.errors import PeerError

WIRE_FLOAT = np.dtype("<f4")


class Lattice(NamedTuple):
    """Names the lattice of an exact copy."""

    seed: int
    step: float  # Each block's step is near this, within bounds that follow from the block's size.


@dataclass(frozen=True)
class Round:
    """One side's values, and the settings of the round, which are the same on both sides."""

    values: Floats
    cut: Cut
    bits: int
    negligible: float = 0.0  # A block is skipped if the root mean square of its gap is below this.
    one_way: bool = False  # only the opener learns the gap
    scheme: Scheme = field(default_factory=Scheme)
    lattice: Lattice | None = None  # It makes the round an exact copy.


class OpeningSide(Protocol):
    probes: bytes
    mismatches: int  # blocks whose checksum failed; their gap is zero

    def decode(self, codes: bytes) -> tuple[Floats, bytes]:
        """The gap, and the reply from which the server gets it."""


class ServingSide(Protocol):
    codes: bytes
    mismatches: int

    def finish(self, reply: bytes) -> Floats:
        """The gap, or zeros in a one-way round."""


def read_floats(data: bytes, count: int) -> Floats:
    if len(data) != count * WIRE_FLOAT.itemsize:
        raise PeerError("sent the wrong number of values")
    values = np.frombuffer(data, WIRE_FLOAT).astype(np.float32)
    if not np.isfinite(values).all():
        raise PeerError("sent values that are not finite")
    return values


def write_floats(*arrays: Floats) -> bytes:
    return b"".join(array.astype(WIRE_FLOAT, copy=False).tobytes() for array in arrays)


class Side:
    """The base of both roles. A side serves one round, and its seed is never used for another."""

    def __init__(self, round: Round, seed: int) -> None:
        self._round, self._seed, self._blocks = round, seed, round.cut.blocks
        self._exact = round.values[round.cut.exact]
        self.mismatches = 0

    def _coded_size(self, steps: Floats) -> int:
        return int(self._blocks[steps != 0, 1].sum())

    def _no_gap(self) -> Floats:
        return np.zeros(self._round.values.size, np.float32)

    def _gap(
        self, differences: Array, steps: Floats, opener_exact: Floats, server_exact: Floats, gap: Floats
    ) -> Floats:
        """Fill and return `gap`, whatever it held."""
        if not steps.all():
            gap.fill(0)
        scheme = self._round.scheme
        gain = scheme.gain(self._round.bits)
        lattice.estimate(differences, self._blocks, self._seed, steps, gain, scheme.rotate, gap)
        with np.errstate(over="ignore"):  # whoever applies a gap checks its size first
            gap[self._round.cut.exact] = (server_exact - opener_exact) * np.float32(scheme.gamma or 1)
        return gap
