"""Where the job stands, as one node sees it: who is alive, how far along they are, and its own phase."""

from collections import deque
from collections.abc import Callable
from math import inf

import numpy as np

from moniqua._util.arrays import Array
from moniqua.gossip.membership.roster import CLONED, Phase, Roster, hop_seconds, read_records
from moniqua.gossip.progress import Progress
from moniqua.v1.peer_pb2 import News

_UNHEARD = 30.0  # seconds without news of a node, after which a small fleet stops waiting for it
_LONELY = 20.0  # seconds after which a node that can reach nobody stops waiting to agree
_WIRING = 20.0  # seconds for which the first step waits for a link that the topology calls for
_STIRRED = 2.0  # seconds for which a change keeps news flowing at the busy rate


class Standing:
    def __init__(self, node: int, life: int, min_nodes: int, progress: Progress) -> None:
        self.roster, self.min_nodes, self.progress = Roster(node, life), min_nodes, progress
        self.lives = deque([life], maxlen=16)  # the latest of this process
        self.phase = Phase.JOINING
        self.paused = self.failed = False
        self.finished = False  # has been done, with this many steps
        self.finished_alone = False
        self.adoptions = 0
        self.thin = False  # a path may have as many hops as the fleet has nodes
        self.alive_ids = {node}
        self.failed_ids: set[int] = set()
        self.trainers = 0  # living nodes with data, this one included
        self._others_stepping = 0
        self.least_phase = Phase.JOINING  # of the other living nodes that have not failed
        self._gathered = inf  # when `min_nodes` had met
        self._linked: float | None = None
        self._stirred = self._now = -inf
        self._marks: deque[tuple[float, int]] = deque(maxlen=30)  # fleet steps, a second or more apart

    @property
    def stepping(self) -> int:
        """Living nodes with data that are not paused, this one included."""
        return self._others_stepping + (self.progress.samples > 0 and not self.paused)

    def news(self, now: float) -> News:
        self.roster.beat(self.progress.steps, self.progress.samples, self.phase)
        return News(roster=self.roster.to_bytes(now), total=self.progress.total, start=self.progress.start)

    def news_seconds(self, links: int) -> float:
        """How often each neighbour gets the roster."""
        busy = hop_seconds(len(self.roster), links)
        if self._now - self._stirred < _STIRRED + 4 * busy:
            return max(busy, 0.05)
        if self.phase not in (Phase.TRAINING, Phase.SETTLING):
            return max(2 * busy, 3)
        # Slow steps make little news, and on a metered link it would outweigh the weights.
        return max(busy, 0.5, min(10 * self.progress.step_seconds, 3))

    def merge(self, records: Array, total: int, start: int, now: float) -> None:
        self.roster.merge(records, now)
        self._count()
        self.extend_to(total, start)
        if now > -inf:
            self.survey(now)

    def extend_to(self, total: int, start: int) -> None:
        progress = self.progress
        if (total, start) > (progress.total, progress.start):
            self.finished &= total == progress.total
            progress.total, progress.start = total, start
            self._stirred = self._now

    def count(self, node: int, steps: int) -> None:
        self.roster.count(node, steps)
        self.progress.others = self.roster.others_steps

    def reset(self, roster: bytes, total: int, start: int, now: float = -inf) -> None:
        """Count only the steps that went into the weights which this node now holds."""
        self.roster = self.roster.emptied()
        self.progress.earlier, self.progress.others = -self.progress.taken, 0
        if roster:
            self.merge(read_records(roster), total, start, now)

    def adopt(self, news: News, life: int, now: float) -> None:
        self.reset(news.roster, news.total, news.start, now)
        self.renew(life)
        self.adoptions += 1

    def renew(self, life: int, node: int | None = None) -> None:
        if node is not None:
            earlier = self.news(self._now).roster
            self.roster = Roster(node, life)
            self.reset(earlier, self.progress.total, self.progress.start)
        self.roster.renew(life)
        self.lives.append(life)
        self.progress.mixed_at = self.progress.taken

    def survey(self, now: float) -> bool:
        """Take stock of the living. Returns whether another node is using this one's id."""
        self._now = now
        if not self._marks or now - self._marks[-1][0] >= max(1, self.progress.step_seconds):
            self._marks.append((now, self.progress.fleet_steps))
        # News takes some hops to cross the fleet, and may be at its slowest on each.
        size = len(self.roster)
        unheard = _UNHEARD + 16 * hop_seconds(size)
        if self.thin:  # each hop also rounds an age up to a second
            unheard = max(unheard, size * (max(2 * hop_seconds(size, 2), 3) + 1))
        alive = self.roster.alive(since=now - unheard)
        ids = set(alive["id"].tolist())
        if ids != self.alive_ids:
            self.alive_ids, self._stirred = ids, now
        self.failed_ids = set(alive["id"][alive["phase"] == Phase.FAILED].tolist())
        others = alive[(alive["id"] != np.uint64(self.roster.id)) & (alive["phase"] != Phase.FAILED)]
        own = self.progress.samples
        self.trainers = int(np.count_nonzero(others["samples"])) + bool(own)
        samples = others["samples"][others["phase"] != Phase.PAUSED]
        self._others_stepping = int(np.count_nonzero(samples))
        self.progress.data_share = own / (own + int(samples.sum())) if own else 1
        self.least_phase = Phase(others["phase"].min(initial=Phase.DONE))
        self._gathered = min(self._gathered, now) if self.trainers >= self.min_nodes else inf
        return self.roster.suspicions >= CLONED

    def update(
        self, now: float, copying: bool, linked: bool, wired: Callable[[], bool], agreed: Callable[[], bool]
    ) -> None:
        """`wired` says whether the node has all the links that it wants before the first step."""
        progress = self.progress
        if linked or self._linked is None:
            self._linked = now
        if self.failed:
            phase = Phase.FAILED
        elif copying:
            phase = Phase.JOINING
        elif progress.position >= progress.total:
            waiting = not (linked or self.finished or self.min_nodes == 1 or now - self._linked > _LONELY)
            if waiting or not agreed():
                phase = Phase.SETTLING
            else:
                phase = Phase.DONE if self.least_phase >= Phase.AGREED else Phase.AGREED
        elif self.paused:
            phase = Phase.PAUSED
        elif progress.fleet_steps or (self._gathered <= now and (now - self._gathered > _WIRING or wired())):
            phase = Phase.TRAINING
        else:
            phase = Phase.JOINING
        if phase is not self.phase:
            self.phase, self._stirred = phase, now
            if not (self.finished and phase is Phase.DONE):  # else it has only restarted
                self.finished_alone = phase is Phase.DONE and not (linked or self.min_nodes == 1)
            self.finished = phase is Phase.DONE
            self._marks.clear()
        self.finished_alone &= not linked
        progress.agreed = phase in (Phase.AGREED, Phase.DONE)
        progress.running = phase is Phase.TRAINING and progress.samples > 0

    def patience(self, usual: float, linked: bool) -> float:
        """Unmixed steps to allow. A node with nobody to learn from must not spend the fleet's steps."""
        if linked and self.trainers > 1:
            return usual
        if self.min_nodes > 1:
            return 0
        self.progress.mixed_at = self.progress.taken if not linked else self.progress.mixed_at
        return usual if linked else inf

    def seconds_left(self) -> float | None:
        if self.phase is not Phase.TRAINING or not self._marks:
            return None
        (then, before), (now, steps) = self._marks[0], self._marks[-1]
        left = max(self.progress.total - self.progress.fleet_steps, 0)
        return left * (now - then) / (steps - before) if steps > before else None

    def _count(self) -> None:
        progress = self.progress
        progress.earlier = max(progress.earlier, self.roster.own_steps - progress.taken)
        progress.others = self.roster.others_steps
