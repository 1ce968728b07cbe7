"""Notices a neighbour that has frozen or been unplugged while the group waits for it."""

from dataclasses import dataclass
from math import inf

from moniqua.gossip.link import SILENCE, Link
from moniqua.gossip.membership.beats import Beats

_PING_AFTER = 0.15  # An awaited neighbour is pinged after this many seconds of silence, or a usual pass.
_ANSWER_SECONDS = 0.4  # It has at least this long to answer, and longer on a slow link.
_ROUND_TRIPS, _PASSES = 4, 2  # A ping may queue behind this much of the link's usual traffic.
_FORGIVENESS = 0.99  # Each pass shrinks the extra patience that false alarms have earned by this factor.


@dataclass
class _Wait:
    since: float
    pinged_at: float = inf


class Watchdog:
    """Owns the list of suspects, whom a group leaves out until they are heard from again.

    A neighbour that answers pings is never a suspect. If it is waiting for another, it deals with that.
    """

    def __init__(self, beats: Beats) -> None:
        self._beats = beats
        self._waits: dict[Link, _Wait] = {}
        self._suspected_at: dict[Link, float] = {}
        self._patience, self._checked_at = 1.0, -inf

    @property
    def suspects(self) -> list[int]:
        return [link.id for link in self._suspected_at]

    def trusted(self, links: list[Link]) -> list[Link]:
        for link, at in list(self._suspected_at.items()):
            if link.closed or link.heard_at > at:
                del self._suspected_at[link]
                if not link.closed and link in self._waits:
                    self._patience = min(2 * self._patience, SILENCE / _ANSWER_SECONDS)
                self._waits.pop(link, None)
        return [link for link in links if link not in self._suspected_at]

    def suspect(self, link: Link, now: float) -> None:
        """Take another node's word for it. A ping gives the neighbour the chance to prove it wrong."""
        if link not in self._suspected_at:
            self._suspected_at[link] = now
            self._beats.send(link, now)

    def passed(self) -> None:
        self._patience = max(self._patience * _FORGIVENESS, 1)

    def check(self, awaited: list[Link], pass_seconds: float, now: float) -> None:
        """Call at each tick, with the neighbours that this node is waiting for."""
        overslept, self._checked_at = now - self._checked_at > _ANSWER_SECONDS, now
        self._waits = {k: wait for k, wait in self._waits.items() if k in awaited or k in self._suspected_at}
        for link in awaited:
            wait = self._waits.get(link)
            if not wait or overslept or link.heard_at > wait.since:
                wait = self._waits[link] = _Wait(now if overslept or not wait else link.heard_at)
            usual = max(_ANSWER_SECONDS, _ROUND_TRIPS * (link.round_trip or 0), _PASSES * pass_seconds)
            if now - wait.pinged_at > self._patience * usual:
                self._suspected_at.setdefault(link, now)
            elif wait.pinged_at == inf and now - wait.since > max(_PING_AFTER, pass_seconds):
                wait.pinged_at = now
                self._beats.send(link, now)
