"""One exchange with one neighbour, which runs a transfer's rounds through the codec.

The two ends take turns on each lane. The opener sends probes, and the server answers with codes. The opener
moves, and sends the differences with its next probes. The server moves, and answers again. So a cut link
leaves the opener ahead by at most one round a lane, and nothing else is half done.
"""

from math import isfinite

from moniqua._util.arrays import Floats
from moniqua.codec.generator import derive
from moniqua.codec.rounds import OpeningSide, Round, ServingSide
from moniqua.codec.sides import opener, server
from moniqua.errors import PeerError
from moniqua.gossip.exchange.transfers import FLOAT32_BITS, LANES, MAX_WINDOW, MIN_WINDOW, Transfer
from moniqua.gossip.settings import MAX_RANK
from moniqua.v1.peer_pb2 import Terms, Turn

ONE_WAY = Terms.COPY, Terms.EXACT  # In these exchanges only the opener moves.


def check_terms(seed: int, terms: Terms) -> None:
    if not (
        0 < seed < 1 << 63
        and terms.kind in (Terms.SWEEP, Terms.PASS, *ONE_WAY)
        and ((terms.kind != Terms.EXACT) <= terms.bits <= 8 or terms.bits == FLOAT32_BITS)
        and (terms.kind != Terms.PASS or 1 <= terms.rank <= MAX_RANK)
        and MIN_WINDOW <= terms.window <= MAX_WINDOW
        and isfinite(terms.negligible)
    ):
        raise PeerError("opened an exchange on terms outside the protocol's limits")


class _Lane:
    def __init__(self, transfer: Transfer, index: int) -> None:
        self._rounds, self._seed = transfer.rounds(index), derive(transfer.seed, index)
        self.mismatches = 0
        self.round: Round | None = next(self._rounds, None)
        self.opening: OpeningSide | None = None
        self.serving: ServingSide | None = None

    def fresh_seed(self) -> int:
        # Signs and dither must never repeat: that is what turns a rare wrap into noise.
        self._seed = derive(self._seed, 0)
        return self._seed

    def advance(self, gap: Floats, mismatches: int) -> None:
        self.mismatches += mismatches
        self.opening = self.serving = None
        try:
            self.round = self._rounds.send(gap)
        except StopIteration:
            self.round = None


class Exchange:
    """One end of an exchange. It turns each `Turn` that arrives into the answer, and owns both lanes."""

    def __init__(self, transfer: Transfer, opened: bool, now: float) -> None:
        self.transfer, self.opened = transfer, opened
        self.started = self.heard_at = now
        self.bytes = 0
        self._lanes = [_Lane(transfer, index) for index in range(LANES)]

    @property
    def kind(self) -> int:
        return self.transfer.terms.kind

    @property
    def mismatches(self) -> int:
        """The blocks that were farther apart than a fixed theta."""
        return sum(lane.mismatches for lane in self._lanes)

    @property
    def finished(self) -> bool:
        return all(lane.round is None for lane in self._lanes)

    def open(self) -> list[Turn]:
        turns = [self._probe(index, b"") for index, lane in enumerate(self._lanes) if lane.round]
        if turns and self.kind != Terms.ROUND:
            turns[0].terms.CopyFrom(self.transfer.terms)
        return turns

    def receive(self, turn: Turn, now: float) -> Turn | None:
        """Apply what the turn completes, and return the answer to it."""
        lane = self._lanes[turn.lane] if turn.lane < LANES else None
        if lane is None or lane.round is None:
            raise PeerError("sent a turn out of order")
        self.heard_at = now
        self.bytes += len(turn.differences) + len(turn.probes) + len(turn.codes)
        if lane.opening:
            gap, differences = lane.opening.decode(turn.codes)
            lane.advance(gap, lane.opening.mismatches)
            return self._probe(turn.lane, differences)
        if lane.serving:
            lane.advance(lane.serving.finish(turn.differences), lane.serving.mismatches)
        if lane.round is None:
            return None
        lane.serving = server(lane.round, lane.fresh_seed(), turn.probes)
        self.bytes += len(lane.serving.codes)
        return Turn(seed=self.transfer.seed, lane=turn.lane, codes=lane.serving.codes)

    def _probe(self, index: int, differences: bytes) -> Turn:
        lane, probes = self._lanes[index], b""
        if lane.round:
            lane.opening = opener(lane.round, lane.fresh_seed())
            probes = lane.opening.probes
        self.bytes += len(differences) + len(probes)
        return Turn(seed=self.transfer.seed, lane=index, differences=differences, probes=probes)
