"""What a node remembers of its exchanges with one neighbour."""

from math import inf

from moniqua.gossip.exchange.exchange import ONE_WAY, Exchange
from moniqua.gossip.exchange.transfers import Bases
from moniqua.v1.peer_pb2 import Terms

_FIRST_RATE = 125_000.0  # A link is taken to carry this many bytes a second until it has been measured.
_MEMORY = 0.9  # Each transfer shrinks the weight of the earlier ones by this factor.
_LEAST_LINK_SHARE = 0.6  # A busy CPU inflates round trips, so they may explain only the rest of a pass.


class Partner:
    """Owns the exchanges under way on one link, and the measurements of those that have finished."""

    def __init__(self) -> None:
        self.running: dict[int, Exchange] = {}  # The keys are the exchanges' seeds.
        self.free_at = 0.0  # The neighbour is not asked again before this time.
        self.completed = 0
        self.completed_at: float | None = None
        self.bases: Bases = {}  # The last pass left these, and `basis` is its seed.
        self.basis = 0
        self.pass_bytes, self.pass_seconds, self.pass_removed = 0, 0.0, inf
        self.sweep_seconds = 0.0
        self._bytes = self._seconds = 0.0

    @property
    def rate(self) -> float:
        """Bytes a second. It is a ratio of sums, so that one lucky message cannot make the link look fast."""
        return self._bytes / self._seconds if self._bytes else _FIRST_RATE

    def rest_until(self, time: float) -> None:
        self.free_at = time

    def note_stall(self) -> None:
        """Ask nothing more until the neighbour is heard from, and allow for a link that has become slower."""
        self.free_at, self.pass_seconds = inf, 2 * self.pass_seconds

    def forget_bases(self) -> None:
        self.bases, self.basis = {}, 0

    def count(self, now: float) -> None:
        self.completed, self.completed_at = self.completed + 1, now

    def record(self, exchange: Exchange, round_trip: float, now: float) -> None:
        """Take the measurements of a finished exchange."""
        seconds, transfer = now - exchange.started, exchange.transfer
        if exchange.kind == Terms.PASS:
            self.time_transfer(exchange.bytes, max(seconds - 2 * round_trip, seconds * _LEAST_LINK_SHARE))
            self.pass_bytes, self.pass_seconds, self.pass_removed = exchange.bytes, seconds, transfer.removed
            self.bases, self.basis = transfer.bases, transfer.seed
        else:  # All but a copy use both directions at once.
            self.time_transfer(exchange.bytes // (1 if exchange.kind in ONE_WAY else 2), seconds)
        if exchange.kind == Terms.SWEEP:
            self.sweep_seconds = seconds

    def time_transfer(self, size: int, seconds: float) -> None:
        self._bytes = _MEMORY * self._bytes + size
        self._seconds = _MEMORY * self._seconds + max(seconds, 1e-4)
