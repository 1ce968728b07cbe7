"""Two nodes in memory, on a virtual link. They run the daemon's own exchanges, and every frame is counted."""

import time
from collections import deque
from copy import copy
from dataclasses import dataclass

import numpy as np

from moniqua._util.arrays import Floats, Layout
from moniqua.codec.cut import Piece
from moniqua.codec.scheme import Scheme
from moniqua.gossip.exchange.exchange import Exchange
from moniqua.gossip.exchange.transfers import Trade
from moniqua.gossip.link import Link
from moniqua.gossip.membership.beats import Beats
from moniqua.gossip.membership.census import Standing
from moniqua.gossip.membership.roster import RECORD, Phase
from moniqua.gossip.progress import Progress
from moniqua.gossip.weights import Model
from moniqua.transport.pacer import FRAMING, Pacer
from moniqua.v1.peer_pb2 import Frame, Terms

_SAMPLED = 4_000_000  # values; a longer sweep is judged by evenly spaced windows that hold about this many
_WATCHED, _TICK = 12.0, 0.25  # seconds of beats
_SEED = (1 << 62) + 1
_KINDS = {Terms.PASS: "pass", Terms.SWEEP: "sweep", Terms.ROUND: "sweep", Terms.COPY: "copy"}


@dataclass(frozen=True)
class Cost:
    """Of one exchange, both directions together."""

    kind: str
    bits: int
    rank: int
    values: int
    bytes: int  # as `status` counts them
    wire_bytes: int  # with the headers that --max-rate allows for
    seconds: float


@dataclass(frozen=True)
class Traffic:
    bytes: float = 0
    wire_bytes: float = 0

    @classmethod
    def of(cls, *frames: Frame) -> "Traffic":
        sizes, counter = [frame.ByteSize() for frame in frames], Pacer(1)  # whose seconds are bytes
        wire_bytes = max((counter.delay(size, 0) for size in sizes), default=0)
        return cls(sum(sizes) + FRAMING * len(sizes), wire_bytes)

    def __add__(self, other: "Traffic | Cost") -> "Traffic":
        return Traffic(self.bytes + other.bytes, self.wire_bytes + other.wire_bytes)

    def __mul__(self, times: float) -> "Traffic":
        return Traffic(self.bytes * times, self.wire_bytes * times)


class _SampledModel(Model):
    def windows(self, size: int) -> list[tuple[int, int, tuple[Piece, ...]]]:
        return super().windows(size)[:: max(self.weights.size // _SAMPLED, 1)]


class Pair:
    def __init__(self, layout: Layout, near: Floats, far: Floats, rate: float, round_trip: float) -> None:
        self.model, self._far = _SampledModel(layout, near), _SampledModel(layout, far)
        self.rate, self.round_trip = rate, round_trip
        self._known: dict[bytes, tuple[Cost, Exchange]] = {}

    def exchange(self, terms: Terms, scheme: Scheme, steps: int) -> tuple[Cost, Exchange]:
        """Its cost, and the opener's side of it. No weight moves."""
        key = terms.SerializeToString()
        if key not in self._known:
            self._known[key] = self._run(terms, scheme, steps)
        return self._known[key]

    def _run(self, terms: Terms, scheme: Scheme, steps: int) -> tuple[Cost, Exchange]:
        sides = [
            Exchange(Trade(model, terms, _SEED, 0, model.weights, scheme=scheme), model is self.model, 0)
            for model in (self.model, self._far)
        ]
        pacers, busy, total = [Pacer(self.rate), Pacer(self.rate)], [0.0, 0.0], Traffic()
        began = time.thread_time()
        queue = deque((0, time.thread_time() - began, turn) for turn in sides[0].open())
        while queue:
            sender, sent, turn = queue.popleft()
            frame, receiver = Frame(steps=steps, turn=turn), 1 - sender
            total += Traffic.of(frame)
            arrived = sent + pacers[sender].delay(frame.ByteSize(), sent) + self.round_trip / 2
            began = time.thread_time()
            answer = sides[receiver].receive(turn, 0)
            busy[receiver] = max(busy[receiver], arrived) + time.thread_time() - began
            if answer is not None:
                queue.append((receiver, busy[receiver], answer))
        done = sides[0].trade.values
        values = done if terms.kind == Terms.PASS else self.model.weights.size
        scale = values / max(done, 1)
        total *= scale
        sizes = round(total.bytes), round(total.wire_bytes)
        return Cost(_KINDS[terms.kind], terms.bits, terms.rank, values, *sizes, max(busy) * scale), sides[0]

    def upkeep(self, progress: Progress, nodes: int, degree: int) -> tuple[Traffic, Traffic]:
        """On one link, both directions together: a second's beats and news, and one announced sketch."""
        standing, records = Standing(1, 1, nodes, progress), np.zeros(nodes, RECORD)
        records["id"] = np.arange(nodes) + 1
        standing.roster.merge(records, 0)
        standing.phase = Phase.TRAINING
        news = Frame(steps=progress.steps, news=standing.news(0))
        links = [Link("", id=1), Link("", id=2)]
        ends = [Beats(copy(self.model), standing, [link]) for link in links]

        def deliver(now: float) -> Traffic:
            frames = []
            while senders := [index for index, link in enumerate(links) if link.outbox]:
                frames.append(links[senders[0]].outbox.pop(0))
                frames[-1].steps = progress.steps
                ends[1 - senders[0]].hear(links[1 - senders[0]], frames[-1].beat, now)
            return Traffic.of(*frames)

        ends[0].announce(0)
        announcement, beats = deliver(0), Traffic()
        for tick in range(1, round(_WATCHED / _TICK) + 1):
            ends[tick % 2].tick(tick * _TICK)
            beats += deliver(tick * _TICK)
        each_second = beats * (1 / _WATCHED) + Traffic.of(news, news) * (1 / standing.news_seconds(degree))
        return each_second, announcement
