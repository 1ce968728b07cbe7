"""Scores a node's weights on its held-out data, now and then, and at once when the job is done."""

import asyncio
import time

from moniqua._util.arrays import Floats, Layout
from moniqua._util.threads import in_thread, lower_priority
from moniqua.data import Source
from moniqua.errors import Code, MoniquaError, Problem
from moniqua.gossip.phases import Phase
from moniqua.gossip.snapshot import Snapshot
from moniqua.job.evaluation import evaluate
from moniqua.job.job import Job
from moniqua.node.gossiping import GossipThread
from moniqua.node.local_data import LocalData
from moniqua.training.weights import with_weights

_SHARE = 0.03  # Scoring takes at most this share of the time.
_SHORTEST = 5.0  # It waits at least this many seconds between scores.


class Scorer:
    """Owns the latest accuracy. If scoring fails it shows none, so an old figure cannot mislead."""

    def __init__(self, job: Job, layout: Layout, data: LocalData | None, eval_data: Source | None) -> None:
        self._job, self._layout, self._data, self._source = job, layout, data, eval_data
        self._opened = None if eval_data is None else job.open_data(eval_data)
        self._start: int | None = None  # An extension changes it, and the data is then read again.
        self._scored: tuple[int, ...] = ()
        self._due, self._busy, self._next_at = asyncio.Event(), asyncio.Lock(), time.monotonic() + _SHORTEST
        self.accuracy: float | None = None
        self.warnings: list[Problem] = []

    def observe(self, now: Snapshot) -> None:
        if self._start not in (None, now.start):
            self._opened = None
        self._start = now.start
        waited = now.phase is not Phase.JOINING and time.monotonic() > self._next_at
        if self._is_stale(now) and (waited or now.phase is Phase.DONE):
            self._due.set()

    async def run(self, gossip: GossipThread) -> None:
        while True:
            await self._due.wait()
            await self.score(gossip)
            self._due.clear()

    async def score(self, gossip: GossipThread) -> None:
        """Bring `accuracy` up to date."""
        async with self._busy:
            began, now = time.monotonic(), gossip.snapshot
            if (
                not self._is_stale(now)
                or (weights := await gossip.ask(lambda core, _: core.own_weights())) is None
            ):
                return
            self._scored = now.weights_version
            try:
                self.accuracy, self.warnings = await in_thread(lambda: self._evaluate(weights)), []
            except MoniquaError as error:
                self.accuracy = self._opened = None
                self.warnings = [Problem(Code.NOT_SCORED, f"Cannot score the held-out data. {error}")]
            self._next_at = time.monotonic() + max(_SHORTEST, (time.monotonic() - began) / _SHARE)

    def _is_stale(self, now: Snapshot) -> bool:
        has_data = self._source is not None or bool(self._data and self._data.held_out)
        return has_data and now.weights_version != self._scored

    def _evaluate(self, weights: Floats) -> float | None:
        lower_priority()
        samples = self._data and self._data.held_out
        if self._source is not None:
            samples = self._opened = self._opened or self._job.open_data(self._source)
        model = with_weights(self._job.model, self._layout, weights)
        return evaluate(model, samples, 1).accuracy if samples else None
