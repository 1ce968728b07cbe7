"""A read-only view of one node's gossip, which other threads may keep."""

from dataclasses import dataclass
from typing import NamedTuple

from moniqua.errors import Problem
from moniqua.gossip.membership.overlay import ListedPeer
from moniqua.gossip.phases import Phase


class UsualExchange(NamedTuple):
    kind: str  # It is "pass" or "sweep". A round of lockstep is a sweep.
    bits: int
    rank: int


@dataclass(frozen=True)
class Neighbour:
    """The fields are those of `PeerStatus` in control.proto."""

    id: int
    name: str
    address: str
    alive: bool
    state: str
    exchanges: int
    bytes_sent: int
    bytes_received: int
    gap: float | None
    seconds_since_exchange: float | None


@dataclass(frozen=True)
class Snapshot:
    id: int
    phase: Phase
    paused: bool
    finished: bool
    failure: Problem | None
    may_leave: bool  # The node is done, and no neighbour still needs it.
    steps: int
    fleet_steps: int
    start: int
    total: int
    samples: int
    loss: float | None
    seconds_left: float | None
    exchanges: int
    values_exchanged: int
    usual_exchange: UsualExchange | None  # This is the latest one that finished in training.
    generation: int
    checkpoint_bytes: int
    known_nodes: int
    alive_ids: frozenset[int]
    neighbours: tuple[Neighbour, ...]
    listed: dict[str, ListedPeer]
    warnings: tuple[Problem, ...]

    @property
    def weights_version(self) -> tuple[int, ...]:
        """It differs between two snapshots if the weights may have changed in between."""
        return self.generation, self.steps, self.exchanges
