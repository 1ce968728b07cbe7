"""When a member steps, and how long a pass waits for its steps."""

from moniqua.gossip.membership.census import Census
from moniqua.gossip.mixing.group.policy import patience_seconds
from moniqua.gossip.mixing.strategy import MAX_SCALE
from moniqua.v1.peer_pb2 import PassTerms

_LOCAL_LEAD = 2  # Local steps may run this many passes' worth ahead of the last contribution.
_IDLE_SECONDS = 0.5  # After a pass without steps, the next waits this long for one.


class Pacing:
    """Owns the count of steps that the present pass asks of this node, and their deadline."""

    def __init__(self, census: Census) -> None:
        self._census = census
        self._wanted = self._counted = census.taken  # Earlier passes have had `_counted` steps.
        self._offered: int | None = None  # The count was this when the node contributed to the present pass.
        self._deadline: float | None = None
        self._not_before = 0.0
        self._missed = 0  # So many passes have gone by without the step that is owed.

    @property
    def weight(self) -> float:
        """A gradient that took several passes stands for all of them, or its data would count for less."""
        return min(max(self._missed, 1), MAX_SCALE)

    def limit(self, terms: PassTerms) -> int:
        """Training may go on until it has taken this many steps."""
        census = self._census
        if not terms.local:
            return self._wanted
        return min(
            self._counted + _LOCAL_LEAD * terms.steps, census.taken + census.total - census.fleet_steps
        )

    def ask(self, terms: PassTerms, stepping: bool, idle: bool, now: float) -> None:
        """A pass begins.

        A step that is still under way fills its place, and keeps the deadline that it had.
        """
        taken = self._census.taken
        if taken >= self._wanted or terms.local or self._deadline is None:
            self._deadline, self._missed = now + patience_seconds(terms) if stepping else None, 0
        else:
            self._missed += not idle
        owed = self._offered is not None  # The last pass was cut short, and its steps are still pending.
        self._wanted = (self._counted if terms.local or owed else taken) + terms.steps
        self._not_before, self._offered = now + _IDLE_SECONDS * idle, None

    def forgive(self) -> None:
        """A new group gives a step that is under way a new deadline."""
        self._deadline = None

    def is_due(self, stepping: bool, now: float) -> bool:
        """Whether to contribute now, with the steps or without them."""
        waiting = stepping and self._deadline is not None and now <= self._deadline
        return self._census.taken >= self._wanted or (not waiting and now >= self._not_before)

    def offer(self) -> int:
        """The steps that go into this pass."""
        self._offered = self._census.taken
        return self._offered - self._counted

    def commit(self) -> None:
        self._counted, self._offered = self._counted if self._offered is None else self._offered, None
