"""The interface of a way of mixing. To add one, subclass `Strategy` and name it in strategies.py."""

from abc import ABC, abstractmethod
from typing import Any

from moniqua.gossip.exchange.exchange import Exchange
from moniqua.gossip.link import Link
from moniqua.gossip.parts import Parts
from moniqua.gossip.steps import Permit, Step
from moniqua.v1.peer_pb2 import Frame

MAX_SCALE = 4.0  # No step counts for more than this many, however slow its node or large its data.


class Strategy(ABC):
    """Decides when a node steps, and with whom it averages.

    The core handles links, membership, phases and recovery for every strategy alike. It calls `advance` after
    each input, unless the weights are being replaced or the node has failed.
    """

    hold_advice: str  # Status shows this when the strategy has held training back for long.

    def __init__(self, parts: Parts) -> None:
        self._parts, self._weights, self._census = parts, parts.weights, parts.census

    @property
    def contributors(self) -> frozenset[int] | None:
        """The nodes that are taking steps, if the strategy knows that better than the roster does."""
        return None

    @property
    def even(self) -> bool | None:
        """Whether this node's data is like the rest of the fleet's, if the strategy has measured that."""
        return None

    @property
    def scores_together(self) -> bool:
        """Whether the strategy begins rounds of scoring itself, as all its nodes hold the same weights."""
        return False

    @property
    def position(self) -> int:
        """How far the job has come, in fleet steps. The learning rate and the job's end follow it."""
        return self._census.fleet_steps

    @property
    def wired(self) -> bool:
        """Whether the node has the links that it wants before the job's first step."""
        return True

    @property
    def under_way(self) -> bool:
        """Whether the strategy has seen that the job has begun, before any news of a step says so."""
        return False

    @property
    def fleet_settled(self) -> bool:
        """Whether the strategy knows that every node has settled, before their news says so."""
        return False

    @property
    def has_fleet_model(self) -> bool:
        """Whether this node's weights are the fleet's, so that an export needs no neighbour."""
        return False

    @property
    def awaited(self) -> list[Link]:
        """The neighbours whose frames the strategy needs before it can stop."""
        return []

    @property
    def leader(self) -> int | None:
        """The node whose weights should become the job's result, if it matters which."""
        return None

    @property
    @abstractmethod
    def stranded(self) -> bool:
        """Whether the node may not step because it has nobody to learn from."""

    @property
    @abstractmethod
    def serves_pairs(self) -> bool:
        """Whether a neighbour may open a pass or a sweep with this node now."""

    @property
    @abstractmethod
    def settled(self) -> bool:
        """Whether, after the last step, this node has nothing left to average with its neighbours."""

    @abstractmethod
    def permit(self) -> Permit:
        """What training may do now. It is asked only of a node with data, in the training phase."""

    @abstractmethod
    def advance(self, now: float) -> None:
        """Do whatever has become possible."""

    @abstractmethod
    def restarted(self) -> None:
        """The node has begun a new life, usually with other weights."""

    @abstractmethod
    def exchange_ended(self, link: Link, exchange: Exchange, now: float) -> None:
        """An exchange has finished, or was cut short."""

    # A strategy overrides these if it needs them.

    def receive(self, link: Link, frame: Frame, now: float) -> None:  # noqa: B027
        """A frame has come that the core does not know."""

    def tick(self, now: float, cpu_seconds: float) -> None:  # noqa: B027
        """The core's timer has run. `cpu_seconds` is all that this node's gossip has used."""

    def stepped(self, step: Step, now: float) -> None:  # noqa: B027
        """Training has reported a gradient on the present weights."""

    def finish(self) -> None:  # noqa: B027
        """The job is being sealed.

        Until it is extended, the strategy gets no more frames and does nothing.
        """

    def moved_by(self, exchange: Exchange) -> None:  # noqa: B027
        """A round of an exchange has moved some values."""

    @property
    def _learning_rate(self) -> float:
        return self._parts.learning_rate(self.position)

    def _permit(self, until: float, **more: Any) -> Permit:
        """It fills in the fields that every strategy sets alike."""
        census = self._census
        progress = 1 if census.start else min(self.position / census.total, 1)
        return Permit(
            until, generation=self._weights.generation, progress=progress, start=census.start, **more
        )
