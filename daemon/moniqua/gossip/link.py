"""What a node knows about one connection to a neighbour."""

from dataclasses import dataclass, field
from math import inf

from moniqua._util.arrays import Floats
from moniqua.gossip.exchange.exchange import Exchange
from moniqua.gossip.exchange.transfers import Bases
from moniqua.gossip.membership.roster import Phase
from moniqua.v1.peer_pb2 import Frame, Hello, Ready

SILENCE = 10.0  # seconds without a frame, after which the neighbour is down
FIRST_RATE = 125_000.0  # bytes a second, assumed until measured


@dataclass(eq=False)
class Link:
    """The transport makes it, sends whatever appears in `outbox`, and hangs up once `closed` is set."""

    host: str  # the other end's IP address
    dialled: str | None = None  # the address, if this end dialled
    outbox: list[Frame] = field(default_factory=list)
    closed: str | None = None  # the reason
    bytes_sent: int = 0
    bytes_received: int = 0

    # From the greetings.
    hello: Hello = field(default_factory=Hello)  # our own
    id: int = 0
    life: int = 0
    nonce: int = 0
    name: str = ""
    address: str = ""
    greeted: float = 0
    donating: bool = False  # its steps do not count until it has taken our weights

    # From beats.
    phase: Phase = Phase.JOINING
    degree: int = 0
    heard: float = 0
    pinged: float | None = None
    beaten: float = -inf
    told: float = -inf
    sketch: Floats | None = None
    sent_sketch: Floats | None = None
    gap: float | None = None
    contacts: set[int] = field(default_factory=set)  # already passed on

    # From exchanges.
    exchanges: dict[int, Exchange] = field(default_factory=dict)  # by seed
    ready: Ready | None = None  # the neighbour's latest, in lockstep
    completed: int = 0
    exchanged: float | None = None
    free_at: float = 0  # not asked again before this
    bases: Bases = field(default_factory=dict)
    basis: int = 0
    direction: Floats | None = None
    pass_bytes: int = 0
    pass_seconds: float = 0
    pass_removed: float = inf
    sweep_seconds: float = 0
    round_trip: float | None = None
    _size: float = 0
    _seconds: float = 0

    @property
    def mixes(self) -> bool:
        return bool(self.id) and not self.donating and self.phase is not Phase.FAILED

    def time_round_trip(self, seconds: float) -> None:
        # Queues only ever add, so trust a lower figure at once and a higher one slowly.
        known = seconds if self.round_trip is None else self.round_trip
        self.round_trip = min(seconds, 1.05 * known)

    def time_transfer(self, size: int, seconds: float) -> None:
        # Sums, and not a mean of rates: one lucky message must not make the link look fast.
        self._size = 0.9 * self._size + size
        self._seconds = 0.9 * self._seconds + max(seconds, 1e-4)

    @property
    def rate(self) -> float:
        """Bytes a second."""
        return self._size / self._seconds if self._size else FIRST_RATE
