"""One exchange with one neighbour: runs its plans through the codec, turn by turn.

Each lane is a rally. The opener sends probes; the server answers with codes; the opener moves, and sends
the differences with its next probes; the server moves and answers again. So a cut leaves the opener ahead
by at most one round a lane, and nothing else is half done.
"""

from math import isfinite

from moniqua._util.arrays import Floats
from moniqua.codec.generator import derive
from moniqua.codec.rounds import OpeningSide, Round, ServingSide
from moniqua.codec.sides import opener, server
from moniqua.errors import PeerError
from moniqua.gossip.exchange.transfers import FLOAT32_BITS, LANES, MAX_WINDOW, MIN_WINDOW, Trade
from moniqua.gossip.settings import MAX_RANK
from moniqua.v1.peer_pb2 import Terms, Turn


def check_terms(seed: int, terms: Terms) -> None:
    if not (
        0 < seed < 1 << 63
        and terms.kind in (Terms.SWEEP, Terms.PASS, Terms.COPY)
        and (1 <= terms.bits <= 8 or terms.bits == FLOAT32_BITS)
        and (terms.kind != Terms.PASS or 1 <= terms.rank <= MAX_RANK)
        and MIN_WINDOW <= terms.window <= MAX_WINDOW
        and isfinite(terms.negligible)
    ):
        raise PeerError("opened an exchange on terms outside the protocol's limits")


class _Lane:
    def __init__(self, trade: Trade, index: int) -> None:
        self._trade, self._plan, self._seed = trade, trade.plan(index), derive(trade.seed, index)
        self.round: Round | None = next(self._plan, None)
        self.opening: OpeningSide | None = None
        self.serving: ServingSide | None = None

    def fresh_seed(self) -> int:
        # Signs and dither must never repeat: that is what turns a rare wrap into noise.
        self._seed = derive(self._seed, 0)
        return self._seed

    def advance(self, gap: Floats, mismatches: int) -> None:
        self._trade.mismatches += mismatches
        self.opening = self.serving = None
        try:
            self.round = self._plan.send(gap)
        except StopIteration:
            self.round = None


class Exchange:
    def __init__(self, trade: Trade, opened: bool, now: float) -> None:
        self.trade, self.opened = trade, opened
        self.started = self.heard = now
        self.bytes = 0
        self._lanes = [_Lane(trade, index) for index in range(LANES)]

    @property
    def kind(self) -> int:
        return self.trade.terms.kind

    @property
    def finished(self) -> bool:
        return all(lane.round is None for lane in self._lanes)

    def open(self) -> list[Turn]:
        turns = [self._probe(index, b"") for index, lane in enumerate(self._lanes) if lane.round]
        if turns and self.kind != Terms.ROUND:
            turns[0].terms.CopyFrom(self.trade.terms)
        return turns

    def receive(self, turn: Turn, now: float) -> Turn | None:
        """Apply what the turn completes, and return the answer to it."""
        lane = self._lanes[turn.lane] if turn.lane < LANES else None
        if lane is None or lane.round is None:
            raise PeerError("sent a turn out of order")
        self.heard = now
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
        return Turn(seed=self.trade.seed, lane=turn.lane, codes=lane.serving.codes)

    def _probe(self, index: int, differences: bytes) -> Turn:
        lane, probes = self._lanes[index], b""
        if lane.round:
            lane.opening = opener(lane.round, lane.fresh_seed())
            probes = lane.opening.probes
        self.bytes += len(differences) + len(probes)
        return Turn(seed=self.trade.seed, lane=index, differences=differences, probes=probes)
