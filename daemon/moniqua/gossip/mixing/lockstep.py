"""D-PSGD and D2: every node takes its steps, then sweeps with all its neighbours at once, round after round.

A node says `Ready` when its steps are taken, and an edge runs once both ends have said the same mark. Moves
are summed apart and applied at the round's end, so that every edge reads the same weights.

D2 adds a correction, h, at each step, and h gains each round's move. The fleet's corrections must sum to
zero. They do within an *epoch*, since an edge moves its ends by opposite amounts, and only if both are in the
same one. Whoever sees anything change (an edge, the members, the job's length, a cut exchange) founds a
higher epoch. That spreads from neighbour to neighbour, and each zeroes its h.

Nothing in the first epoch depends on time or chance, so an undisturbed run repeats exactly.
"""

import logging
from typing import NamedTuple

import numpy as np

from moniqua.codec.generator import derive
from moniqua.errors import PeerError
from moniqua.gossip.exchange.broker import Mixer
from moniqua.gossip.exchange.exchange import Exchange
from moniqua.gossip.link import Link
from moniqua.gossip.membership.beats import Beats
from moniqua.gossip.membership.census import Standing
from moniqua.gossip.membership.roster import MAX_NODES, MAX_STEPS, Phase
from moniqua.gossip.mixing.policy import Policy
from moniqua.gossip.progress import MAX_SCALE
from moniqua.gossip.settings import GossipSettings
from moniqua.gossip.weights import Model
from moniqua.v1.peer_pb2 import Frame, Ready

log = logging.getLogger(__name__)

_STALLED = 30.0  # seconds without news of a step, after which the missing ones are not waited for


class Mark(NamedTuple):
    """Names a round. The first three fields name its epoch, and a higher epoch replaces a lower."""

    epoch: int
    founder: int  # 0 in the job's first epoch
    members: int  # nodes that take steps
    round: int
    clock: int  # the fleet's steps before this round

    @classmethod
    def of(cls, ready: Ready) -> "Mark":
        return cls(ready.epoch, ready.founder, ready.members, ready.round, ready.clock)


def edge_weight(degree: int, other_degree: int) -> float:
    """Lazy Metropolis weights: symmetric, doubly stochastic and with no negative eigenvalue, as D2 needs."""
    return 1 / (2 * max(degree, other_degree))


def check_ready(ready: Ready) -> Ready:
    if max(ready.epoch, ready.round, ready.clock) > MAX_STEPS or max(ready.members, ready.calm) > MAX_NODES:
        raise PeerError("named a round outside the protocol's limits")
    return ready


class Lockstep:
    def __init__(
        self,
        settings: GossipSettings,
        seed: int,
        model: Model,
        standing: Standing,
        policy: Policy,
        mixer: Mixer,
        beats: Beats,
    ) -> None:
        self._seed, self._model, self._standing, self._policy = seed, model, standing, policy
        self._mixer, self._beats, self._progress = mixer, beats, standing.progress
        self._every = 1 if settings.every == "auto" else settings.every
        # In float64 a sum of a few float32 moves is exact, so the order in which edges end leaves no trace.
        self._moves = np.zeros(model.weights.size, np.float64)
        if settings.algorithm == "d2":
            self._progress.correction = np.zeros(model.trained, np.float32)
        self._progress.pace = self._progress.patience = self._every
        self._progress.mixed_at = -self._every  # no step before the first round
        self.mark: Mark | None = None
        self._founding = False  # it has waited for the job to start, and so belongs to the first epoch
        self._edges: list[Link] = []
        self._view: tuple[int, ...] = ()
        self._life = standing.roster.life
        self._steps, self._rate = 0, 1.0  # of this round
        self._said: Ready | None = None
        self._heard: dict[Link, Ready] = {}
        self._exchanges: dict[Link, Exchange] = {}
        self._counted = (0, 0.0)  # the fleet's steps, and when they last changed
        self._calm = 0  # after the last step: how many hops around this node are known to agree

    @property
    def over(self) -> bool:
        """Whether this node and its neighbours have run their last round."""
        said = [self._said, *(link.ready for link in self._edges)]
        return self._progress.fleet_steps >= self._progress.total and all(r and r.last for r in said)

    def advance(self, edges: list[Link], now: float) -> None:
        standing, progress = self._standing, self._progress
        if standing.phase is Phase.JOINING:
            self._founding = not progress.fleet_steps
            return
        if not (self.mark or progress.fleet_steps or standing.least_phase > Phase.JOINING):
            return  # others are still making their links
        view = standing.stepping, progress.total, progress.start, standing.roster.life
        changed, self._view, self._edges = (view, edges) != (self._view, self._edges), view, edges
        # A node with nobody to learn from must not spend the fleet's steps.
        company = standing.trainers > 1 or standing.min_nodes == 1
        free = company and standing.stepping and (edges or (standing.min_nodes == 1 and self._takes_steps))
        left_behind = not free and progress.position < progress.total <= progress.fleet_steps
        if progress.fleet_steps != self._counted[0]:
            self._counted = progress.fleet_steps, now
        if self.mark is None and self._founding and not standing.adoptions:
            self._enter(Mark(0, 0, standing.stepping, 0, 0))
        elif self._fell_short(now):
            self._found_epoch(progress.fleet_steps)
        elif changed or left_behind:
            self._found_epoch()
        progress.patience = self._every if free else 0
        while self._run_round(now):
            pass

    @property
    def _takes_steps(self) -> bool:
        return self._progress.samples > 0 and not self._standing.paused

    def _fell_short(self, now: float) -> bool:
        """Whether the rounds have ended without some of the steps that they counted on."""
        progress = self._progress
        # A member that has no edges left never ends its round.
        stalled = bool(self.mark and self.mark.founder) and now - self._counted[1] > _STALLED
        ended = stalled or self._standing.least_phase >= Phase.SETTLING
        return ended and progress.fleet_steps < progress.total <= progress.position

    def _found_epoch(self, clock: int | None = None) -> None:
        progress, standing = self._progress, self._standing
        if clock is None:  # news of steps lags behind the rounds, and far behind on a long ring
            clock = max(progress.position, progress.fleet_steps)
        epoch = self.mark.epoch + 1 if self.mark else 0  # so a newcomer's clock loses to the fleet's
        self._enter(Mark(epoch, standing.roster.id, standing.stepping, 0, clock))

    def _enter(self, mark: Mark) -> None:
        """Leave this epoch at once, wherever its round stands."""
        if self.mark and not self.mark.founder and self.mark.clock < self._progress.total:
            log.info("the fleet has changed, so its rounds regroup; this run will not repeat exactly")
        for link, exchange in self._exchanges.items():  # our next Ready tells the other end
            link.exchanges.pop(exchange.trade.seed, None)
        if self._life != self._standing.roster.life:  # the weights that these moves were for are gone
            self._life = self._standing.roster.life
            self._moves.fill(0)
        self._apply_moves()
        if self._progress.correction is not None:
            self._progress.correction.fill(0)
        self._calm = 0
        self._begin(mark)

    def _apply_moves(self) -> None:
        with self._model.lock:
            self._model.weights += self._moves
        self._moves.fill(0)

    def _begin(self, mark: Mark) -> None:
        progress, self.mark = self._progress, mark
        self._said, self._heard, self._exchanges = None, {}, {}
        # A new epoch's first round has no steps, so that it crosses the fleet at the links' speed.
        left = max(progress.total - mark.clock, 0) if mark.members and (mark.round or not mark.founder) else 0
        self._steps = min(self._every, -(-left // max(mark.members, 1)))
        with self._model.lock:
            progress.clock = mark.clock
            progress.fixed_scale = min(progress.data_share * mark.members, MAX_SCALE)
            if self._steps and progress.correction is not None:
                progress.correction *= np.float32(progress.learning_rate / self._rate)
                self._rate = progress.learning_rate
            progress.mixed_at = progress.taken + self._steps - self._every

    def _run_round(self, now: float) -> bool:
        """Do what can be done now. Returns whether another round has begun."""
        mark, progress = self.mark, self._progress
        assert mark
        ahead = [Mark.of(link.ready) for link in self._edges if link.ready]
        if (highest := max(ahead, default=mark))[:3] > mark[:3]:
            self._enter(highest)
            return True
        if not self._said:
            if self._steps and not (progress.patience and (progress.held or not self._takes_steps)):
                return False
            self._say_ready(mark, now)
        if self._said and self._said.last:
            return False
        for link in self._edges:
            if link not in self._heard and link.ready and Mark.of(link.ready) == mark:
                self._start_edge(link, link.ready, mark, now)
        running = {link: exchange for link, exchange in self._exchanges.items() if not exchange.finished}
        if any(exchange.trade.seed not in link.exchanges for link, exchange in running.items()):
            self._found_epoch()
            return True
        idle = not (mark.members or mark.clock >= progress.total)  # every node with data is paused
        if idle or running or len(self._heard) < len(self._edges):
            return False
        self._end_round(mark)
        return True

    def _say_ready(self, mark: Mark, now: float) -> None:
        progress, model = self._progress, self._model
        if progress.correction is not None and (skipped := self._every - progress.unmixed) > 0:
            with model.lock:  # to D2, a node that takes no steps is one whose gradient is zero
                model.weights[: model.trained] += np.float32(skipped) * progress.correction
        # After a disturbance there is no exact repeat to keep, and ordinary settling is quicker.
        last = mark.clock >= progress.total and (mark.founder > 0 or self._calm >= mark.members)
        if last:
            self._beats.announce(now)  # first, or a neighbour would act on an old sketch
        self._said = Ready(**mark._asdict(), degree=len(self._edges), calm=self._calm, last=last)
        for link in self._edges:
            link.outbox.append(Frame(ready=self._said))

    def _start_edge(self, link: Link, ready: Ready, mark: Mark, now: float) -> None:
        self._heard[link] = ready
        if ready.last:
            return
        own, seed = self._standing.roster.id, self._seed
        for part in (mark.epoch, mark.round, *sorted((own, link.id))):
            seed = derive(seed, part >> 1) ^ part & 1  # ids have 64 bits, and `derive` takes 63
        share = edge_weight(len(self._edges), ready.degree) * (1 if own < link.id else -1)
        terms = self._policy.round_terms(
            mark.clock >= self._progress.total, max(len(self._edges), ready.degree)
        )
        self._exchanges[link] = self._mixer.join(link, terms, seed, share, self._moves, now)

    def _end_round(self, mark: Mark) -> None:
        progress, model = self._progress, self._model
        if self._steps and progress.correction is not None:
            progress.correction += self._moves[: model.trained] / self._steps
        self._apply_moves()
        if mark.clock >= progress.total:
            model.measure()
            near = all(self._policy.agrees(exchange.trade) for exchange in self._exchanges.values())
            calm = min([self._calm, *(ready.calm for ready in self._heard.values())]) + 1 if near else 0
            # No path has as many hops as the fleet has members, so by then every edge has agreed.
            self._calm = mark.members if any(ready.last for ready in self._heard.values()) else calm
        self._begin(mark._replace(round=mark.round + 1, clock=mark.clock + self._steps * mark.members))
