"""From single exchanges to a whole job. The daemon's policy picks the terms; how many is worked out here."""

from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, log
from typing import NamedTuple

import numpy as np

from moniqua.codec.scheme import GAIN
from moniqua.codec.sketch import SKETCH_SIZE
from moniqua.gossip.link import Link
from moniqua.gossip.mixing.policy import SWEEP_SHARE, Policy
from moniqua.gossip.progress import Progress
from moniqua.job.settings import Settings
from moniqua.planning.graphs import Graph
from moniqua.planning.wire import Cost, Pair, Traffic
from moniqua.v1.peer_pb2 import Frame, Ready, Terms

_DAY = 86_400
_LESSONS = 50  # exchanges after which the policy's running means have settled
# Lockstep settles until its slowest disagreement has shrunk by this many factors of e. On a long ring
# neighbours agree well before the whole does.
_FOLDS, _MOST_ROUNDS = 1.7, 30
_SKETCH_SECONDS = 1.5  # at the least, before a fresh sketch shows that another sweep is due
_LAST_GAP = 0.35  # that passes leave after the last step, as a share of the distance travelled


@dataclass(frozen=True)
class Case:
    data: str  # "even" or "skewed", or "any" where nothing adapts to it
    exchange: Cost  # the usual one in training
    sweep: Cost  # one that brings the models together at the end
    steps_between: float  # a node's steps for each exchange, or for each round in lockstep
    exchanges: int  # of the whole fleet and job, sweeps included
    job_bytes: int  # sent by all nodes
    job_seconds: float
    day_bytes: int  # sent by one node in a day of training
    day_wire_bytes: int  # sent and received by it, with headers


class _Stage(NamedTuple):
    """Training or settling, for the whole fleet."""

    exchange: Cost
    exchanges: float
    traffic: Traffic
    seconds: float


class Forecast:
    """One node's policy, taught by exchanges over the virtual link."""

    def __init__(self, settings: Settings, pair: Pair, graph: Graph, nodes: int, step_seconds: float) -> None:
        self._gossip, self._total, self._pair = settings.gossip, settings.training.steps, pair
        self._graph, self._nodes, self._step = graph, nodes, step_seconds
        own = self._total // (2 * nodes) + 1  # half way through
        self._progress = Progress(
            self._total, taken=own, others=own * (nodes - 1), running=True, step_seconds=step_seconds
        )
        self._progress.total = max(self._total, self._progress.fleet_steps + 1)
        self._degree = 2 * graph.edges / nodes
        self._upkeep, self._announcement = pair.upkeep(self._progress, nodes, round(self._degree))
        self.upkeep_share = self._upkeep.wire_bytes * self._degree / 2 / pair.rate  # of a node's link
        self.mismatches = 0

    def cases(self) -> list[Case]:
        if self._gossip.lockstep:
            return [self._in_lockstep()]
        return [self._in_pairs(data) for data in (("even", "skewed") if self._gossip.passes else ("any",))]

    def copy(self) -> Cost:
        policy, link = self._fresh()
        return self._cost(policy.copy_terms(link))

    def _fresh(self) -> tuple[Policy, Link]:
        link = Link("", round_trip=self._pair.round_trip)
        link.time_transfer(round(self._pair.rate), 1)
        return Policy(self._gossip, self._pair.model, self._progress), link

    def _cost(self, terms: Terms) -> Cost:
        terms.negligible = 0  # which blocks will agree already is not known
        cost, exchange = self._pair.exchange(terms, self._gossip.scheme, self._progress.steps)
        self.mismatches += exchange.trade.mismatches
        return cost

    def _learn(
        self, policy: Policy, link: Link, choose: Callable[[Link], Terms], skewed: bool
    ) -> tuple[Cost, int]:
        """The exchange that the policy comes to choose, and how many times it moves the weights."""
        directions = np.eye(2, SKETCH_SIZE, dtype=np.float32)
        for _ in range(3):
            cost = self._cost(terms := choose(link))
            exchange = self._pair.exchange(terms, self._gossip.scheme, self._progress.steps)[1]
            exchange.bytes, exchange.trade.share = cost.bytes, 0.5
            for lesson in range(_LESSONS):
                # On skewed data each pass finds the gap where the last did, and on even data never.
                exchange.trade.direction = directions[0 if skewed else lesson % 2]
                policy.learn(link, exchange, cost.seconds)
        return cost, exchange.trade.moves * cost.values // max(exchange.trade.values, 1)

    def _in_pairs(self, data: str) -> Case:
        (policy, link), nodes, step = self._fresh(), self._nodes, self._step
        choose = policy.pass_terms if policy.passes else policy.sweep_terms
        usual, moves = self._learn(policy, link, choose, data == "skewed")
        between = pace = policy.pace()
        if policy.fixed_pace:
            cycle = max(pace * step, usual.seconds)
        else:  # training runs on during an exchange, until it has gone too long unmixed
            overlapping = 2 if policy.passes else 1
            between += min(usual.seconds / step, pace * moves) / overlapping
            cycle = pace * step + usual.seconds / overlapping
        count = self._total / (2 * between)
        seconds = max(count * 2 / nodes * cycle, self._link_seconds((Traffic() + usual) * count))

        ended = Progress(self._total, taken=self._total // nodes, others=self._total, step_seconds=step)
        sweep = self._cost(Policy(self._gossip, self._pair.model, ended).sweep_terms(link))
        midway, closing = 0.0, nodes / 2
        if policy.passes:
            midway = nodes / 2 * seconds / max(sweep.seconds / SWEEP_SHARE, _SKETCH_SECONDS)
            # A sweep between a random pair removes this share of the fleet's squared disagreement.
            share = min(GAIN[min(sweep.bits, 8)] / (nodes - 1), 0.999)
            closing = ceil(2 * log(policy.tolerance(link) / _LAST_GAP) / log(1 - share))

        sketches = self._announcement * (2 * self._degree)  # each end of a sweep tells all its neighbours
        traffic = ((Traffic() if policy.passes else sketches) + usual) * count + (sketches + sweep) * midway
        settling = _Stage(sweep, closing, (sketches + sweep) * closing, closing * 2 / nodes * sweep.seconds)
        return self._case(data, between, _Stage(usual, count + midway, traffic, seconds), settling)

    def _in_lockstep(self) -> Case:
        (policy, _), nodes, edges = self._fresh(), self._nodes, self._graph.edges
        usual, sweep = (self._cost(policy.round_terms(settling)) for settling in (False, True))
        every = 1 if self._gossip.every == "auto" else self._gossip.every
        gain = GAIN[min(sweep.bits, 8)]
        agreeing = min(_FOLDS / -log(1 - min(gain * self._graph.spectral_gap, 0.999)), _MOST_ROUNDS / gain)
        rounds = ceil(self._total / (nodes * every))
        closing = round(agreeing) + nodes  # the news that all agree takes a round a node
        ready = Ready(members=nodes, round=rounds // 2, clock=self._total // 2, degree=round(self._degree))
        marks = Traffic.of(Frame(steps=self._progress.steps, ready=ready)) * 2

        def stage(cost: Cost, rounds: int, steps: int) -> _Stage:
            shared = self._link_seconds((marks + cost) * edges)
            seconds = steps * self._step + max(cost.seconds, shared) + self._pair.round_trip / 2
            return _Stage(cost, edges * rounds, (marks + cost) * (edges * rounds), rounds * seconds)

        return self._case("any", every, stage(usual, rounds, every), stage(sweep, closing, 0))

    def _link_seconds(self, traffic: Traffic) -> float:
        """For the fleet to send this much, in what room beats and news leave on its links."""
        return traffic.wire_bytes / self._nodes / (self._pair.rate * max(1 - self.upkeep_share, 0.1))

    def _case(self, data: str, between: float, training: _Stage, settling: _Stage) -> Case:
        upkeep, seconds = self._upkeep * self._graph.edges, training.seconds + settling.seconds
        day = (training.traffic * (1 / training.seconds) + upkeep) * (_DAY / self._nodes)
        return Case(
            data=data,
            exchange=training.exchange,
            sweep=settling.exchange,
            steps_between=between,
            exchanges=round(training.exchanges + settling.exchanges),
            job_bytes=round((training.traffic + settling.traffic + upkeep * seconds).bytes),
            job_seconds=seconds,
            day_bytes=round(day.bytes),
            day_wire_bytes=round(2 * day.wire_bytes),
        )
