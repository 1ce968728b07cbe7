"""Runs short jobs on a simulated fleet, and scales what they count to the real job, fleet and model."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from itertools import accumulate
from math import ceil, prod

import numpy as np

from moniqua._util.arrays import Array, Floats, Layout, Tensor
from moniqua.codec.sketch import norm
from moniqua.gossip.exchange.transfers import values_a_rank
from moniqua.gossip.membership.roster import RECORD, hop_seconds
from moniqua.gossip.snapshot import UsualExchange
from moniqua.job.settings import Settings
from moniqua.planning.fleet import Fleet, Tally, with_headers

MOST_NODES, MOST_VALUES = 4, 320_000  # A larger fleet or model is simulated at this size.
_NARROWEST = 64  # A smaller model keeps matrices with sides of this length, so that passes still project.
_STEPS, _FEW_STEPS = 200, 24  # A node takes the first where its pace adapts, and otherwise the second.
_MOST_EVERY = 4  # Past this many steps between exchanges, one simulated step stands for several.
_SLOWEST_STEP, _SLOWEST_COPY = 0.3, 4  # If these would take more seconds, the virtual clock runs faster.
_DAY = 86_400


@dataclass(frozen=True)
class Cost:
    """The cost of one exchange, in both directions together."""

    kind: str
    bits: int
    rank: int
    values: int
    bytes: int  # They are counted as `status` counts them.
    wire_bytes: int  # These include the headers that --max-rate allows for.
    seconds: float


@dataclass(frozen=True)
class Case:
    data: str  # It is "even" or "skewed", or "any" where nothing adapts to the data.
    exchange: Cost  # This is the usual one in training.
    sweep: Cost  # This one brings the models together at the end.
    steps_between: float  # A node takes this many steps for each exchange, or for each round in lockstep.
    exchanges: int  # The whole fleet makes this many in the job, sweeps included.
    job_bytes: int  # All nodes together send these.
    job_seconds: float
    day_bytes: int  # One node sends these in a day of training.
    day_wire_bytes: int  # It sends and receives these, with headers.


@dataclass(frozen=True)
class Deployment:
    """The real fleet. Each node has `degree` links, and can send `rate` bytes a second."""

    nodes: int
    degree: float
    rate: float
    round_trip: float
    step_seconds: float


def shrink(layout: Layout) -> Layout:
    """Cuts a layout to about MOST_VALUES, with shorter sides and, if need be, fewer tensors."""

    def capped(side: int) -> list[Tensor]:
        sides = [([length for length in tensor.shape if length > 1] or [1]) for tensor in layout]
        shapes = [(min(rows, side), min(prod(rest), side)) for rows, *rest in sides]
        return [replace(tensor, shape=shape) for tensor, shape in zip(layout, shapes, strict=True)]

    def size(side: int) -> int:
        return sum(tensor.size for tensor in capped(side))

    if sum(tensor.size for tensor in layout) <= MOST_VALUES:
        return layout
    side = max(bisect_left(range(MOST_VALUES), MOST_VALUES, key=size) - 1, _NARROWEST)
    kept = sorted(capped(side), key=lambda tensor: (not tensor.trained, -tensor.size))
    kept = kept[:: ceil(size(side) / MOST_VALUES)]
    offsets = accumulate((tensor.size for tensor in kept), initial=0)
    return tuple(replace(tensor, offset=offset) for tensor, offset in zip(kept, offsets, strict=False))


class Forecast:
    """Sets up fleets and multiplies their counts. It knows nothing of how nodes choose their exchanges."""

    def __init__(
        self, settings: Settings, layout: Layout, weights: Floats, move: Floats, real: Deployment
    ) -> None:
        """`move` is how far a step moves each weight. It may be shorter than `weights`, and then repeats."""
        self._settings, self._real, self._layout = settings, real, shrink(layout)
        self._values, self._nodes = weights.size, min(real.nodes, MOST_NODES)
        self._first = weights[: sum(tensor.size for tensor in self._layout)]
        self._move = np.abs(np.resize(move, self._first.size))
        # With longer steps, neighbours would take each other to have exploded.
        self._move *= np.float32(min((norm(self._first) + 1) / 100 / (norm(self._move) or 1), 1))
        # A sweep grows with the matrices' areas, and a pass with their sides.
        self._by_area = weights.size / self._first.size
        self._by_side = max(values_a_rank(layout), 1) / max(values_a_rank(self._layout), 1)
        self._upkeep = self._measure_upkeep()
        self.upkeep_share = float(self._upkeep[1]) / real.rate
        self.mismatches = 0
        self._spare_sweep, self.copy = self._measure_pair()

    def cases(self) -> list[Case]:
        return list(map(self._case, ("even", "skewed") if self._settings.gossip.passes else ("any",)))

    def _scale(self, kind: str) -> float:
        passing = kind == "pass" or (kind == "mixing" and self._settings.gossip.passes)
        return self._by_side if passing else self._by_area

    def _short(self, nodes: int, steps: int, **changes: object) -> Settings:
        gossip = self._settings.gossip.model_copy(update={"min_nodes": nodes, **changes})
        training = self._settings.training.model_copy(update={"steps": nodes * steps})
        return self._settings.model_copy(update={"gossip": gossip, "training": training})

    def _fleet(
        self, nodes: int, steps: int, seconds: float, kind: str, skewed: bool = False, **gossip: object
    ) -> tuple[Fleet, float]:
        """Each node will take `steps`, of `seconds` each. Also returns the real seconds in a virtual one.

        The links are slowed so that an exchange of this kind takes as many steps as with the real model.
        """
        real, scale = self._real, self._scale(kind)
        slowest = max(seconds, real.round_trip) / _SLOWEST_STEP
        stretch = max(scale, slowest, 4 * self._values / real.rate / _SLOWEST_COPY)
        rate = real.rate * max(1 - self.upkeep_share, 0.1) * stretch / scale
        short = self._short(nodes, steps, **gossip)
        fleet = Fleet(short, self._layout, self._first, self._move, rate, real.round_trip / stretch)
        for _ in range(nodes):
            fleet.add(seconds / stretch, skewed)
        return fleet, stretch

    def _counts(self, kind: str, tally: Tally) -> Array:
        """The bytes, the bytes with headers and the exchanges, for the real model."""
        return np.array(
            [tally.bytes * self._scale(kind), tally.wire_bytes * self._scale(kind), tally.exchanges]
        )

    def _cost(self, usual: UsualExchange, tally: Tally, stretch: float, values: float = 0) -> Cost:
        """An exchange carries the whole model unless `values` says otherwise."""
        size, wire_size, _ = self._counts(usual.kind, tally) / (count := tally.exchanges or 1)
        values = (values or self._first.size) * self._scale(usual.kind)
        return Cost(*usual, round(values), round(size), round(wire_size), tally.seconds * stretch / count)

    def _whole(self, kind: str, tally: Tally, stretch: float) -> Cost:
        return self._cost(UsualExchange(kind, tally.bits, 0), tally, stretch)

    def _measure_upkeep(self) -> Array:
        """One node's beats and news in a second, without and with headers, from a pair that only steps."""
        real, ones, seconds = self._real, np.ones(64, np.float32), 12
        settings = self._short(2, 1 << 32, rank=0, every=1 << 32)
        fleet = Fleet(settings, (Tensor("bias", (64,), 0),), ones, ones * 1e-6, 1e9, 0)
        for _ in range(2):
            fleet.add(min(max(real.step_seconds, 0.05), _SLOWEST_STEP))
        fleet.run(5)
        fleet.tallies.clear()
        fleet.run(seconds)
        beats, news = fleet.tallies[False, "beat"], fleet.tallies[False, "news"]
        size = news.bytes / news.frames + (real.nodes - 2) * RECORD.itemsize
        often = min(news.frames / 2 / seconds, 1 / hop_seconds(real.nodes, ceil(real.degree)))
        link = np.array([beats.bytes, beats.wire_bytes]) / 2 / seconds
        return np.asarray(real.degree * (link + often * np.array([size, with_headers(size)])))

    def _measure_pair(self) -> tuple[Cost, Cost]:
        """A sweep, for jobs that end without one, and a newcomer's copy of the weights."""
        fleet, stretch = self._fleet(
            2, 4, self._real.step_seconds, "sweep", algorithm="ad-psgd", rank=0, every=1
        )
        fleet.finish()
        fleet.add(1, samples=0)
        fleet.finish()
        sweep, copy = fleet.tallies[False, "sweep"], fleet.tallies[False, "copy"]
        return self._whole("sweep", sweep, stretch), self._whole("copy", copy, stretch)

    def _case(self, data: str) -> Case:
        real, gossip, total = self._real, self._settings.gossip, self._settings.training.steps
        nodes, skewed, crowd = self._nodes, data == "skewed", real.nodes / self._nodes
        every = 1 if gossip.every == "auto" else gossip.every
        stride = max(every / _MOST_EVERY, 1)  # One simulated step stands for this many.
        pace = {} if gossip.every == "auto" else {"every": min(every, _MOST_EVERY)}
        steps = _FEW_STEPS if gossip.lockstep or (pace and not gossip.passes) else _STEPS

        fleet, stretch = self._fleet(nodes, steps, real.step_seconds * stride, "mixing", skewed, **pace)
        ran = fleet.run_job()
        repeats = total / (ran.steps * stride)  # The real job is this many times as long.
        exchange = self._cost(ran.usual, ran.tally, stretch, ran.values)
        mixing = repeats * self._counts(exchange.kind, ran.tally)
        seconds, exchanges = repeats * ran.training_seconds * stretch / crowd, repeats * ran.tally.exchanges
        day = _DAY * (mixing[:2] / seconds / real.nodes + self._upkeep)
        self.mismatches += sum(device.gossip.parts.broker.mismatches for device in fleet.devices)

        if not gossip.lockstep:
            # How closely nodes settle depends on the job's duration, so these few steps last as long.
            slow = real.step_seconds * total / real.nodes / _FEW_STEPS
            fleet, stretch = self._fleet(nodes, _FEW_STEPS, slow, "sweep", skewed, **pace)
            ran = fleet.run_job()
            if exchange.kind != "sweep":
                mixing += crowd * self._counts("sweep", fleet.tallies[False, "sweep"])
        closing = {kind: fleet.tallies[True, kind] for kind in ("sweep", "pass", "mixing")}
        last, longer = closing["sweep"], 1.0
        if gossip.lockstep:  # The news that all agree takes one round for each node.
            last = replace(closing["mixing"], bits=exchange.bits)
            longer += (real.nodes - nodes) * nodes / max(last.exchanges, 1)

        job = mixing + crowd * longer * sum(self._counts(*each) for each in closing.items())
        job_seconds = seconds + ran.settling_seconds * stretch * longer
        return Case(
            data=data,
            exchange=exchange,
            sweep=self._whole("sweep", last, stretch) if last.exchanges else self._spare_sweep,
            steps_between=every if gossip.lockstep else total / (2 * exchanges),
            exchanges=round(job[2]),
            job_bytes=round(job[0] + self._upkeep[0] * real.nodes * job_seconds),
            job_seconds=job_seconds,
            day_bytes=round(day[0]),
            day_wire_bytes=round(2 * day[1]),
        )
