"""Ties one node to the fleet's record: it writes the user's commands there, and obeys what it finds."""

from dataclasses import replace

from moniqua.errors import MoniquaError
from moniqua.gossip.brief import Brief
from moniqua.gossip.membership.roster import MAX_STEPS
from moniqua.gossip.mixing.strategy import Strategy
from moniqua.gossip.parts import Parts
from moniqua.gossip.phases import Phase
from moniqua.gossip.steps import Permit
from moniqua.v1.record_pb2 import Entry

_STALLED_SECONDS = 5.0  # A node that leaves a permit unused for this long does not claim that it can train.


class Steward:
    """Owns this node's view of who is taking steps, and knows whether its own training has stalled."""

    def __init__(self, parts: Parts, strategy: Strategy, brief: Brief) -> None:
        self._parts, self._strategy, self._brief = parts, strategy, brief
        self._record, self._census, self._members = parts.record, parts.census, parts.members
        self._stepping: tuple[object, frozenset[int]] = None, frozenset()
        self._fitted = -1  # The job's length suits this revision of the members.
        self._permitted_at: float | None = None
        self._stalled = False

    @property
    def present(self) -> frozenset[int]:
        """The members that are taking steps, or would if the fleet did not hold."""
        if (known := self._strategy.contributors) is not None:
            return known
        census = self._census
        own = census.id if census.samples and not self._parts.lifecycle.paused else None
        if self._stepping[0] != (basis := (census.stepping_ids, own)):
            self._stepping = basis, census.stepping_ids | {own} if own else census.stepping_ids
        return self._stepping[1]

    def extend(self, steps: int) -> None:
        census = self._census
        if not steps or max(census.total, census.fleet_steps) + steps > MAX_STEPS:
            raise MoniquaError(f"Cannot add {steps} steps. A job has from 1 to {MAX_STEPS:,}.")
        self._record.add(steps, census.fleet_steps, self._parts.rng.randrange(1, 1 << 64))

    def finish(self) -> None:
        parts, position = self._parts, self._census.fleet_steps
        if not position or parts.lifecycle.phase is Phase.JOINING:
            raise MoniquaError(
                "This node has no steps yet, so it has no model to finish. Ask another, or stop it."
            )
        if not parts.lifecycle.finished:
            others = bool(self.present - {self._census.id})
            can_step = not (self._strategy.stranded or self._record.paused) and (others or self._able)
            parts.attendance.finish(position, can_step)

    def stepped(self) -> None:
        self._permitted_at, self._stalled = None, False

    def obey(self) -> None:
        record, members, census = self._record, self._members, self._census
        self._parts.lifecycle.obey(record.version(Entry.PAUSE), record.paused)
        members.register(self._able)
        census.count_samples(0 if members.excluded else members.device.samples)
        if self._brief.automatic and self._fitted != (revision := record.revision(Entry.MEMBER)):
            self._fitted = revision
            self._parts.attendance.fit_length(census.fleet_steps)

    def attend(self) -> None:
        """Call only while the weights are usable, since the counts of steps belong to them."""
        parts, census = self._parts, self._census
        if self._able and (parts.links.mixing or parts.lifecycle.solo):
            position = census.fleet_steps
            late = parts.attendance.is_near_end(position)
            if (late or parts.members.displaced) and parts.replication.in_step:
                if late:
                    parts.attendance.claim_training(position)
                parts.members.claimed()
        parts.attendance.decide(self._strategy.position, self.present, parts.lifecycle.finished)

    def tick(self, now: float) -> None:
        members = self._members
        if self._parts.links.greeted:
            members.replace_earlier_ids(now)
        if not members.device.classes and (even := self._strategy.even) not in (None, members.device.even):
            members.describe_data(members.device, even)

    def limit(self, permit: Permit, now: float) -> Permit:
        """The permit, cut down to the steps that attendance allows."""
        attendance, taken = self._parts.attendance, self._census.taken
        until = 0 if attendance.hold else taken + attendance.limit - self._strategy.position
        permit = replace(permit, until=until) if until < permit.until else permit
        if permit.until <= taken:
            self._permitted_at = None
        elif self._permitted_at is None:
            self._permitted_at = now
        elif now - self._permitted_at > _STALLED_SECONDS:
            self._stalled = True
        return permit

    @property
    def _able(self) -> bool:
        lifecycle = self._parts.lifecycle
        return self._census.samples > 0 and not (lifecycle.paused or lifecycle.failure or self._stalled)
