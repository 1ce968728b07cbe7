"""One round of the codec: the opener sends probes, the server sends codes, and the opener sends differences.

Each side reads its values once. Both end with the very same estimate of server minus opener, so equal and
opposite moves leave their sum unchanged even where a value wrapped. Only the naive baseline breaks this.
"""

import numpy as np

from moniqua._util.arrays import Floats
from moniqua.codec import huffman, lattice
from moniqua.codec.exact import ExactOpener, ExactServer
from moniqua.codec.fixed import FixedOpener, FixedServer
from moniqua.codec.naive import NaiveOpener, NaiveServer
from moniqua.codec.rounds import WIRE_FLOAT, OpeningSide, Round, ServingSide, Side, read_floats, write_floats
from moniqua.errors import PeerError


def opener(round: Round, seed: int) -> OpeningSide:
    scheme = round.scheme
    if round.lattice:
        return ExactOpener(round, seed, round.lattice)
    if scheme.naive_step is not None:
        return NaiveOpener(round, seed, scheme.naive_step)
    return Opener(round, seed) if scheme.theta is None else FixedOpener(round, seed, scheme.theta)


def server(round: Round, seed: int, probes: bytes) -> ServingSide:
    scheme = round.scheme
    if round.lattice:
        return ExactServer(round, seed, round.lattice, probes)
    if scheme.naive_step is not None:
        return NaiveServer(round, seed, scheme.naive_step, probes)
    if scheme.theta is not None:
        return FixedServer(round, seed, scheme.theta, probes)
    return Server(round, seed, probes)


class Opener(Side):
    """The default codec's opener. Its probes let the server measure each block's gap."""

    def __init__(self, round: Round, seed: int) -> None:
        super().__init__(round, seed)
        self._rotated = np.empty(round.values.size, np.float32)
        probes = np.empty((len(self._blocks), lattice.PROBES), np.float32)
        lattice.snapshot(round.values, self._blocks, seed, self._rotated, probes)
        self.probes = write_floats(probes, self._exact)

    def decode(self, codes: bytes) -> tuple[Floats, bytes]:
        count, bits = len(self._blocks), self._round.bits
        split = (count + self._exact.size) * WIRE_FLOAT.itemsize
        floats = read_floats(codes[:split], count + self._exact.size)
        steps, packed = floats[:count], np.frombuffer(codes, np.uint8)[split:]
        if (steps < 0).any() or packed.size * 8 != self._coded_size(steps) * bits:
            raise PeerError("sent codes that do not match their steps")
        differences = lattice.decode(self._rotated, self._blocks, self._seed, steps, packed, bits)
        reply = b"" if self._round.one_way else huffman.encode(differences, bits)
        return self._gap(differences, steps, self._exact, floats[count:], self._rotated), reply


class Server(Side):
    """The default codec's server. It chooses each block's step from the probes, and sends modulo codes."""

    def __init__(self, round: Round, seed: int, probes: bytes) -> None:
        super().__init__(round, seed)
        count = len(self._blocks) * lattice.PROBES
        floats = read_floats(probes, count + self._exact.size)
        self._their_exact = floats[count:]
        self._steps = np.empty(len(self._blocks), np.float32)
        rows = floats[:count].reshape(-1, lattice.PROBES)
        packed = lattice.encode(
            round.values, self._blocks, seed, rows, round.bits, round.negligible, self._steps
        )
        self.codes = write_floats(self._steps, self._exact) + packed.tobytes()

    def finish(self, reply: bytes) -> Floats:
        if self._round.one_way:
            return self._no_gap()
        differences = huffman.decode(reply, self._round.bits, self._coded_size(self._steps))
        return self._gap(
            differences,
            self._steps,
            self._their_exact,
            self._exact,
            np.empty(self._round.values.size, np.float32),
        )
