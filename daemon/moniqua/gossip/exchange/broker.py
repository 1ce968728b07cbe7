"""Opens, serves and ends a node's exchanges.

A mixing exchange may move any value by half the gap, so at most two run at once: the weights in flight
then sum to 1 at most. Past that the answer is "busy", and nobody waits. Two nodes that invite each other
at the same moment keep the invitation with the lower seed.
"""

from collections.abc import Callable
from math import inf
from random import Random

from moniqua._util.arrays import Array, Floats
from moniqua.gossip.exchange.exchange import Exchange, check_terms
from moniqua.gossip.exchange.transfers import Trade
from moniqua.gossip.link import SILENCE, Link
from moniqua.gossip.membership.roster import Phase
from moniqua.gossip.mixing.policy import Policy
from moniqua.gossip.progress import Progress
from moniqua.gossip.weights import Model
from moniqua.v1.peer_pb2 import Frame, Refusal, Terms, Turn

_MAX_MIXING = 2
_WORTH_SWEEPING = 0.7  # of the widest gap
_MAX_COPIES = 4  # served at once; each holds a window's buffers


class Mixer:
    def __init__(
        self,
        model: Model,
        policy: Policy,
        progress: Progress,
        links: list[Link],
        rng: Random,
        on_end: Callable[[Link, Exchange, float], None],
    ) -> None:
        self._model, self._policy, self._progress = model, policy, progress
        self._links, self._rng, self._on_end = links, rng, on_end
        self.completed = self.values = self.mismatches = 0

    def running(self, *kinds: int, links: list[Link] | None = None) -> list[Exchange]:
        return [e for link in links or self._links for e in link.exchanges.values() if e.kind in kinds]

    def advance(self, now: float) -> None:
        """Open whatever exchange is due."""
        progress, policy = self._progress, self._policy
        mixing = self.running(Terms.PASS, Terms.SWEEP)
        if len(mixing) >= _MAX_MIXING:
            return
        free = [link for link in self._links if link.mixes and link.free_at <= now]
        # An exchange under way is about to mix this node, and so counts for one pace.
        due = progress.running and progress.unmixed >= progress.pace * (1 + len(mixing))
        if due and policy.passes:
            idle = [link for link in free if not self.running(Terms.PASS, links=[link])]
            if idle:
                # Longest unmet first: meeting the same neighbour twice running removes little.
                link = min(idle, key=lambda link: (link.exchanged or 0, self._rng.random()))
                self._open(link, policy.pass_terms(link), now)
                return
        if any(exchange.kind == Terms.SWEEP for exchange in mixing):
            return
        if progress.running and not policy.passes:
            if due and free:
                link = self._rng.choice(free)
                self._open(link, policy.sweep_terms(link), now)
            return
        # A near neighbour is not worth a sweep while a far one is only busy: that one will move this node.
        apart = [k for k in self._links if k.mixes and k.free_at < inf and policy.sweep_is_due(k, now)]
        worth = _WORTH_SWEEPING * max((link.gap or 0 for link in apart), default=0)
        apart = [link for link in apart if link.free_at <= now and (link.gap or 0) >= worth]
        if apart and (progress.running or not mixing):
            link = max(apart, key=lambda link: link.gap or 0)
            quick = not progress.running and policy.pass_is_better(link)
            self._open(link, policy.pass_terms(link) if quick else policy.sweep_terms(link), now)

    def copy(self, link: Link, target: Floats, share: float, now: float) -> Exchange:
        """Move `target` by `share` of the way to a neighbour's weights, which stay as they are."""
        return self._open(link, self._policy.copy_terms(link), now, target, share)

    def join(self, link: Link, terms: Terms, seed: int, share: float, sink: Array, now: float) -> Exchange:
        """Take this end's part in an exchange that both ends know of. Its moves go to `sink`."""
        trade = Trade(self._model, terms, seed, share, self._model.weights, {}, self._policy.scheme, sink)
        return self._start(link, trade, now)

    def agreed(self) -> bool:
        links = [link for link in self._links if link.mixes]
        near = all(link.gap is not None and link.gap <= self._policy.tolerance(link) for link in links)
        # One that still trains may know of an extension, whose news is behind its steps.
        still = all(link.phase is not Phase.TRAINING for link in links)
        return near and still and not self.running(Terms.PASS, Terms.SWEEP)

    def receive(self, link: Link, turn: Turn, willing: bool, now: float) -> None:
        if turn.HasField("terms") and turn.seed not in link.exchanges:
            self._serve(link, turn, willing, now)
        exchange = link.exchanges.get(turn.seed)
        if exchange is None:
            return  # refused or abandoned while this turn was on its way
        moves, answer = exchange.trade.moves, exchange.receive(turn, now)
        if answer is not None:
            link.outbox.append(Frame(turn=answer))
        if exchange.trade.moves > moves:
            self._count_mixing(exchange)
        if exchange.finished:
            self._end(link, exchange, now)

    def refused(self, link: Link, refusal: Refusal, now: float) -> None:
        if refusal.reason == Refusal.UNKNOWN_BASIS:
            link.basis = 0
        if exchange := link.exchanges.get(refusal.seed):
            # Ask again after a random part of the time that such an exchange takes.
            wait = link.pass_seconds if exchange.kind == Terms.PASS else 0.05
            link.free_at = now + self._rng.uniform(0.5, 1.5) * max(wait, link.round_trip or 0, 0.002)
            self._end(link, exchange, now)

    def expire(self, now: float) -> None:
        """Free the claims of a neighbour that has stalled, well before it is declared down."""
        for link in self._links:
            for exchange in list(link.exchanges.values()):
                usual = max(link.pass_seconds, link.round_trip or 0) if link.completed else SILENCE
                limit = min(max(8 * usual, 1), SILENCE) if exchange.kind == Terms.PASS else SILENCE
                if now - link.heard > limit or now - exchange.heard > 3 * SILENCE:
                    link.outbox.append(Frame(refusal=Refusal(seed=exchange.trade.seed)))
                    link.pass_seconds *= 2  # in case the link has only become slower
                    link.free_at = inf  # until it is heard from
                    self._end(link, exchange, now)

    def abandon(self, link: Link, now: float) -> None:
        for exchange in list(link.exchanges.values()):
            self._end(link, exchange, now)

    def _count_mixing(self, exchange: Exchange) -> None:
        progress = self._progress
        # A sweep's window moves few values, so it must not put off the next pass.
        if exchange.kind != (Terms.PASS if self._policy.passes else Terms.SWEEP):
            return
        if not self._policy.fixed_pace:
            progress.mixed_at = progress.taken
        elif exchange.finished:  # each pays for `every` steps, however long its codec takes
            progress.mixed_at = int(min(progress.mixed_at, progress.taken + progress.pace) + progress.pace)

    def _open(
        self, link: Link, terms: Terms, now: float, target: Floats | None = None, share: float = 0.5
    ) -> Exchange:
        exchange = self._begin(link, terms, self._rng.randrange(1, 1 << 63), share, target, now)
        if exchange.finished:  # a model with nothing that a pass can carry
            self._progress.mixed_at = self._progress.taken
            self._end(link, exchange, now)
        return exchange

    def _begin(
        self, link: Link, terms: Terms, seed: int, share: float, target: Floats | None, now: float
    ) -> Exchange:
        target = self._model.weights if target is None else target
        bases = dict(link.bases) if terms.basis else {}
        trade = Trade(self._model, terms, seed, share, target, bases, self._policy.scheme)
        if lookahead := self._policy.lookahead():
            trade.momentum, trade.lead = self._progress.momentum, -lookahead * self._progress.rate
        return self._start(link, trade, now)

    def _start(self, link: Link, trade: Trade, now: float) -> Exchange:
        exchange = link.exchanges[trade.seed] = Exchange(trade, opened=trade.share > 0, now=now)
        if exchange.opened:
            link.outbox += [Frame(turn=turn) for turn in exchange.open()]
        return exchange

    def _serve(self, link: Link, turn: Turn, willing: bool, now: float) -> None:
        terms = turn.terms
        check_terms(turn.seed, terms)
        if terms.kind == Terms.COPY:
            room = len(self.running(Terms.COPY)) < _MAX_COPIES
        else:
            for crossed in self.running(terms.kind, links=[link]):
                if crossed.opened and not crossed.trade.moves and turn.seed < crossed.trade.seed:
                    self._end(link, crossed, now)
            rivals = self.running(terms.kind, links=[link] if terms.kind == Terms.PASS else None)
            room = link.mixes and not rivals and len(self.running(Terms.PASS, Terms.SWEEP)) < _MAX_MIXING
        if not (willing and room):
            link.outbox.append(Frame(refusal=Refusal(seed=turn.seed, reason=Refusal.BUSY)))
        elif terms.basis not in (0, link.basis):
            link.outbox.append(Frame(refusal=Refusal(seed=turn.seed, reason=Refusal.UNKNOWN_BASIS)))
        else:
            self._begin(link, terms, turn.seed, 0 if terms.kind == Terms.COPY else -0.5, None, now)

    def _end(self, link: Link, exchange: Exchange, now: float) -> None:
        trade = exchange.trade
        del link.exchanges[trade.seed]
        self.mismatches += trade.mismatches
        if exchange.finished:
            self._policy.learn(link, exchange, now)
            self.values += trade.values
            if exchange.kind != Terms.COPY:
                self.completed += 1
                link.completed += 1
                link.exchanged = now
            if exchange.kind == Terms.PASS:
                link.bases, link.basis = trade.bases, trade.seed
        self._on_end(link, exchange, now)
