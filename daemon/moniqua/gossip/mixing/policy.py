"""Chooses what to exchange, how finely and how often, from what the node has measured.

docs/method.md gives the reasons for these figures.
"""

from math import sqrt

import numpy as np

from moniqua.codec.scheme import GAIN
from moniqua.gossip.exchange.exchange import Exchange
from moniqua.gossip.exchange.transfers import FLOAT32_BITS, MAX_WINDOW, MIN_WINDOW, Trade, values_a_rank
from moniqua.gossip.link import Link
from moniqua.gossip.progress import Progress
from moniqua.gossip.settings import GossipSettings
from moniqua.gossip.weights import Model
from moniqua.v1.peer_pb2 import Terms

TOLERANCE = 0.15  # neighbours agree within this share of the distance that training moved them
_TIGHT = 0.03  # the same, where sweeps cost little beside the job
_CLOSER = 1 / 4  # of that, which settling aims at where they cost next to nothing
_CHEAP_SWEEP = 0.01  # of a node's time in steps
_EVEN, _SKEWED = 0.08, 0.35  # skews between which the pace and the lookahead change
_EVEN_PACE, _SKEWED_PACE = 10, 3  # steps between passes
_EVEN_PATIENCE, _SKEWED_PATIENCE = 3, 2  # paces
_LOOKAHEAD = 1.5  # steps
_LOW_RANK, _HIGH_RANK = 4, 16
_RANK_SECONDS = 5e-10  # of CPU, for each weight and rank of a pass
SWEEP_SHARE = 0.05  # of the time, in mid-run
_LAST_EVEN_STEPS, _LAST_SKEWED_STEPS = 0.1, 0.35  # the share of a job in which its closing sweeps may begin
_WINDOW_SECONDS = 0.02  # of the link's time; a pass or a beat never queues behind much more
_ROUND_BITS, _ROUND_WINDOW = 4, 1 << 16  # in lockstep, where nothing may follow from a measured time
_FAST_LINK = 8e6  # bytes a second, past which the codec's CPU time costs more than the bytes


class Policy:
    def __init__(self, settings: GossipSettings, model: Model, progress: Progress) -> None:
        self._settings, self._model, self._progress = settings, model, progress
        self.passes, self.scheme, self.fixed_pace = settings.passes, settings.scheme, settings.every != "auto"
        self._skew = _SKEWED  # how alike one pass's gap is to the last: near 0 where the data is alike
        self._compared = 0
        self._pass_cpu = self._pass_seconds = 0.0
        self._swept: float | None = None
        self._values_a_rank = max(values_a_rank(model.layout), 1)

    def learn(self, link: Link, exchange: Exchange, now: float) -> None:
        """Take the measurements of a finished exchange."""
        seconds, trade = now - exchange.started, exchange.trade
        if exchange.kind != Terms.PASS:
            link.time_transfer(exchange.bytes // (1 if exchange.kind == Terms.COPY else 2), seconds)
            if exchange.kind == Terms.SWEEP:
                self._swept, link.sweep_seconds = now, seconds
            return
        # A busy CPU inflates round trips, so they are not allowed to explain a whole pass.
        link.time_transfer(exchange.bytes, max(seconds - 2 * (link.round_trip or 0), seconds * 0.6))
        self._pass_seconds += 0.2 * (seconds - self._pass_seconds)
        link.pass_bytes, link.pass_seconds, link.pass_removed = exchange.bytes, seconds, trade.removed
        if size := np.linalg.norm(trade.direction):
            direction = trade.direction * np.float32(np.sign(trade.share) / size)
            if link.direction is not None and self._progress.running:
                self._compared += 1  # data changes slowly, so after a quick start the memory is long
                weight = max(1 / (self._compared + 2), 0.02)
                self._skew += weight * (float(direction @ link.direction) - self._skew)
            link.direction = direction

    def learn_cost(self, cpu_seconds: float) -> None:
        """Take the CPU time that gossip has lately spent on each exchange."""
        self._pass_cpu += 0.2 * (cpu_seconds - self._pass_cpu)

    @property
    def _skewed(self) -> float:
        """From 0 to 1."""
        return min(max((self._skew - _EVEN) / (_SKEWED - _EVEN), 0), 1)

    @property
    def _mostly_skewed(self) -> bool:
        return self._skewed >= 0.5

    def pace(self) -> float:
        if self._settings.every != "auto":
            return self._settings.every
        wanted = _EVEN_PACE + self._skewed * (_SKEWED_PACE - _EVEN_PACE)
        # Beside a long step a pass costs next to nothing, and more of them always help.
        cost, step = max(self._pass_cpu, self._pass_seconds / 4), self._progress.step_seconds
        return wanted * min(max(5 * cost / step, 1 / 3), 1) if cost and step else wanted

    def patience(self) -> float:
        return max((_EVEN_PATIENCE + self._skewed * (_SKEWED_PATIENCE - _EVEN_PATIENCE)) * self.pace(), 4)

    def lookahead(self) -> float:
        """Steps. On skewed data nodes keep drifting apart, so a pass that aims at now lands behind."""
        if not self._progress.running or not self._mostly_skewed:
            return 0
        return min(_LOOKAHEAD, self._progress.pace / 2)

    def tolerance(self, link: Link) -> float:
        """Even a small gap can change predictions, so it is left only where closing it would be dear."""
        progress = self._progress
        training = progress.seconds_for(progress.total - progress.start)
        dearness = self._sweep_seconds(link) / (_CHEAP_SWEEP * training) if training else np.inf
        # Once agreed, the wider bound holds, so that a changing measurement does not reopen the job.
        # Lockstep has settled already, by a rule that repeats.
        aiming = progress.position >= progress.total and not (progress.agreed or self._settings.lockstep)
        return min(_TIGHT * max(dearness, _CLOSER if aiming else 1), TOLERANCE)

    def sweep_is_due(self, link: Link, now: float) -> bool:
        """Steps keep adding a gap that passes miss, so most sweeping waits for the job's last steps."""
        progress = self._progress
        if (link.gap or 0) <= self.tolerance(link):
            return False
        if not progress.running:
            return True
        self._swept = now if self._swept is None else self._swept
        seconds, left = self._sweep_seconds(link), progress.total - progress.fleet_steps
        share = left / max(progress.total - progress.start, 1)
        if self._mostly_skewed:
            # Merge early, and leave the link to passes at the end: the last steps then tune the merged model.
            closing = share <= _LAST_SKEWED_STEPS and (link.gap or 0) > 2 * TOLERANCE
        else:
            closing = share <= _LAST_EVEN_STEPS and progress.seconds_for(left) <= seconds
        return closing or now - self._swept >= seconds / SWEEP_SHARE

    def pass_is_better(self, link: Link) -> bool:
        """Whether the last pass removed more gap than a sweep would, for its bytes and for its time."""
        sweep_removed = ((link.gap or 0) * self._model.travelled) ** 2
        cost = max(link.pass_bytes / self._model.weights.size, link.pass_seconds / self._sweep_seconds(link))
        return self.passes and bool(link.pass_removed > sweep_removed * cost)

    def pass_terms(self, link: Link) -> Terms:
        terms = self._terms(Terms.PASS, link, self._bits(5 if self._mostly_skewed else 4))
        terms.rank, terms.basis = self._rank(link), link.basis
        return terms

    def sweep_terms(self, link: Link) -> Terms:
        # Enough bits to agree in one go, as far as the scarcer of link and CPU rewards them.
        most = 6 if link.rate > _FAST_LINK else 3 if self._progress.running and not self.passes else 4
        tolerance = self.tolerance(link)
        wanted = 0.7 * tolerance / max(link.gap or 1, tolerance)
        bits = next((bits for bits in range(2, most) if sqrt(1 - GAIN[bits]) <= wanted), most)
        terms = self._terms(Terms.SWEEP, link, self._bits(bits))
        # Blocks that are well within the tolerance cost only their probes.
        terms.negligible = 0.3 * tolerance * self._model.travelled / sqrt(self._model.trained)
        return terms

    def copy_terms(self, link: Link) -> Terms:
        return self._terms(Terms.COPY, link, FLOAT32_BITS if self._settings.codec == "float32" else 8)

    def round_terms(self, settling: bool, degree: int = 2) -> Terms:
        bits = self._bits(_ROUND_BITS)
        # A frame on each edge makes 64 KiB at most: one that outlasts SILENCE would cut every round.
        window = max(_ROUND_WINDOW * _ROUND_BITS * 2 // (max(bits, _ROUND_BITS) * max(degree, 2)), MIN_WINDOW)
        return Terms(kind=Terms.ROUND, bits=bits, window=window, measured=settling)

    def agrees(self, trade: Trade) -> bool:
        """Whether a lockstep round found so small a gap that no sketch will put it past the tolerance."""
        gain = GAIN[min(trade.terms.bits, 8)]
        return bool(trade.removed <= gain * (_TIGHT / 3 * self._model.travelled) ** 2)

    def _sweep_seconds(self, link: Link) -> float:
        # At 4 bits, each direction carries about half a byte a value.
        return link.sweep_seconds or 2 * (link.round_trip or 0) + self._model.weights.size / 2 / link.rate

    def _rank(self, link: Link) -> int:
        """As high as the link and the CPU can each afford in half a step."""
        if self._settings.rank != "auto":
            return self._settings.rank
        seconds = max(self._progress.step_seconds, 0.008) / 2
        rank = seconds * min(link.rate / self._values_a_rank, 1 / (_RANK_SECONDS * self._model.trained))
        return int(min(max(rank * self._skewed // 4 * 4, _LOW_RANK), _HIGH_RANK))  # kernels work in fours

    def _bits(self, best: int) -> int:
        if self._settings.codec == "float32":
            return FLOAT32_BITS
        return best if self._settings.bits == "auto" else self._settings.bits

    def _terms(self, kind: Terms.Kind.ValueType, link: Link, bits: int) -> Terms:
        # Two lanes keep a link busy only if each holds a few round trips' worth.
        seconds = min(max(_WINDOW_SECONDS, 3 * (link.round_trip or 0)), 1)
        window = int(min(max(link.rate * seconds * 8 / bits, MIN_WINDOW), MAX_WINDOW))
        # A fixed theta or step may never bring two models together, so those are for training alone.
        measured = kind == Terms.COPY or self._progress.position >= self._progress.total
        return Terms(kind=kind, bits=bits, window=window, measured=measured)
