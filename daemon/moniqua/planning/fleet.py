"""A small simulated fleet that runs the daemon's own gossip, with a meter on its links."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from operator import attrgetter
from statistics import mode
from typing import NamedTuple

import numpy as np

from moniqua._util.arrays import Floats, Layout
from moniqua.errors import MoniquaError
from moniqua.gossip.link import FRAMING
from moniqua.gossip.outputs import Send, Traffic
from moniqua.gossip.phases import Phase
from moniqua.gossip.snapshot import Snapshot, UsualExchange
from moniqua.job.settings import Settings
from moniqua.simulation.device import Device, Setup
from moniqua.simulation.learners import Quadratic
from moniqua.simulation.network import Host, Network
from moniqua.training.schedule import learning_rate
from moniqua.training.settings import TrainingSettings
from moniqua.transport.pacer import Pacer
from moniqua.v1.peer_pb2 import Frame, Terms

_UPKEEP = ("hello", "bye", "beat", "news")
_LONGEST = 2000  # A simulated job has stalled after this many virtual seconds.
_RELAXATION = 50  # The optimum lies this many steps away, so the weights keep moving for all of a short job.


@dataclass
class Tally:
    """Frames of one kind, in both directions. `seconds` is how long they kept links busy."""

    frames: int = 0
    exchanges: float = 0
    bytes: int = 0
    wire_bytes: float = 0
    seconds: float = 0
    bits: int = 0


class Outcome(NamedTuple):
    """What a short job counted. `values` and `tally` are those of the usual exchange in training."""

    usual: UsualExchange
    values: float
    tally: Tally
    steps: int
    training_seconds: float
    settling_seconds: float


class Fleet(Network):
    """Tallies every frame by whether its exchange began after the last step, and by its kind.

    The kind is that of an exchange's terms, such as "sweep", or that of a beat or news. All other frames are
    of the kind "mixing", so a new strategy needs no change here. Beats and news take no time on the links.
    """

    def __init__(
        self, settings: Settings, layout: Layout, first: Floats, move: Floats, rate: float, round_trip: float
    ) -> None:
        """`move` is the usual size of one step's noise, for each weight."""
        super().__init__(delay=round_trip / 2, rate=rate)
        self._settings, self._layout, self._first, self._move = settings, layout, first, move
        self._noise = np.random.default_rng(0).standard_normal(2 * first.size, np.float32)
        self.devices: list[Device] = []
        self.tallies = defaultdict[tuple[bool, str], Tally](Tally)
        self._exchanges, self._answered = dict[int, Tally](), set[int]()
        self._busy_until = defaultdict[tuple[str, ...], float](float)

    def add(self, step_seconds: float, skewed: bool = False, samples: int = 100) -> Device:
        """Start a device that lists the one before it. On skewed data each has an optimum of its own."""
        training, nodes, index = self._settings.training, self._settings.gossip.min_nodes, len(self.devices)
        optimum = self._first + _RELAXATION * (self._move * self._noise[: self._first.size] / 2)
        optimum += skewed * _RELAXATION * self.noise()
        # Momentum would carry one gap into the next, so that even data would look skewed.
        plain = TrainingSettings.model_validate({"momentum": 0, "clip_norm": 0})
        peak = {"learning_rate": 1 / _RELAXATION}  # A step is then about as long as `move`.
        setup = Setup(
            self._settings.gossip,
            training.steps,
            partial(learning_rate, training.model_copy(update=peak)),
            partial(_Learner, self, self._layout, self._first, plain, optimum),
            peers=[f"n{(index - 1) % nodes}"],
            samples=samples,
            step_seconds=step_seconds,
            tick_seconds=0.25,
        )
        self.devices.append(Device(self, f"n{index}", setup).start())
        return self.devices[-1]

    def noise(self) -> Floats:
        """A window on one long draw, because fresh draws would take most of the time."""
        return self._move * self._noise[self.rng.randrange(self._move.size) :][: self._move.size]

    @property
    def taken(self) -> int:
        return sum(device.taken for device in self.devices)

    def run_job(self) -> Outcome:
        """Where the nodes adapt to their data, the first quarter of the steps is left uncounted."""
        skipped = self._settings.training.steps // 4 * self._settings.gossip.passes
        self._wait(lambda: self.taken >= skipped and Phase.TRAINING in self._phases)
        self.tallies.clear()
        began = ended = self.now
        before, seen = self.taken, [self._snapshots()]
        while min(self._phases) < Phase.SETTLING:
            goal = self.taken + len(self.devices)
            self._wait(lambda: self.taken >= goal or min(self._phases) >= Phase.SETTLING)  # noqa: B023
            seen.append(self._snapshots())
            # The news that the steps are spent takes a while, which must not be scaled up with them.
            ended = self.now if self.taken >= goal else ended
        self.finish()
        finished = [
            (new.usual_exchange, new.values_exchanged - old.values_exchanged, new.exchanges - old.exchanges)
            for earlier, later in pairwise(seen)
            for old, new in zip(earlier, later, strict=True)
            if new.usual_exchange and new.exchanges > old.exchanges
        ]
        kinds = [(usual, values / count) for usual, values, count in finished]
        usual, values = mode(kinds or [(UsualExchange("sweep", 0, 0), 0.0)])
        tally = max(self.tallies[False, usual.kind], self.tallies[False, "mixing"], key=attrgetter("bytes"))
        # A strategy with frames of its own shows its exchanges only in the snapshots.
        tally.exchanges = tally.exchanges or sum(count for *_, count in finished) / 2
        settling = max(ended, *self._busy_until.values()) - ended
        return Outcome(usual, values, tally, self.taken - before, ended - began, settling)

    def finish(self) -> None:
        self._wait(lambda: self._phases == {Phase.DONE})

    @property
    def _phases(self) -> set[Phase]:
        return {device.gossip.phase for device in self.devices}

    def _snapshots(self) -> list[Snapshot]:
        return [device.gossip.snapshot(self.now) for device in self.devices]

    def _wait(self, until: Callable[[], bool]) -> None:
        if not (until() or self.run(_LONGEST, until)):
            raise MoniquaError("The simulated job did not finish. Try a faster --link, or other settings.")

    def wire_bytes(self, message: bytes) -> float:
        return 0 if Frame.FromString(message).WhichOneof("body") in _UPKEEP else with_headers(len(message))

    def carry_out(self, host: Host, traffic: Traffic) -> None:
        super().carry_out(host, traffic)
        if isinstance(traffic, Send) and (end := self.ends[host].get(traffic.link)) and end.far:
            for message in traffic.messages:
                tally, kind = self._tally(host, frame := Frame.FromString(message)), frame.WhichOneof("body")
                tally.frames += 1
                tally.bytes += len(message) + FRAMING
                tally.wire_bytes += with_headers(len(message))
                if kind not in _UPKEEP:
                    link, arrival = tuple(sorted((host.name, end.far.host.name))), end.far.last_arrival
                    tally.seconds += max(arrival - max(self.now, self._busy_until[link]), 0)
                    self._busy_until[link] = max(self._busy_until[link], arrival)

    def _tally(self, host: Host, frame: Frame) -> Tally:
        turn, kind, settling = frame.turn, frame.WhichOneof("body") or "", host.gossip.phase >= Phase.SETTLING
        if kind != "turn":
            return self.tallies[settling, kind if kind in _UPKEEP else "mixing"]
        name = Terms.Kind.Name(turn.terms.kind).lower() if turn.HasField("terms") else "mixing"
        tally = self._exchanges.get(turn.seed) or self.tallies[settling, name]
        self._exchanges[turn.seed], tally.bits = tally, max(tally.bits, turn.terms.bits)
        if turn.codes and turn.seed not in self._answered:  # An invitation that is refused does not count.
            self._answered.add(turn.seed)
            tally.exchanges += 1
        return tally


def with_headers(size: float) -> float:
    """What --max-rate charges for a message. At one byte a second, the delay is the number of bytes."""
    return Pacer(1).delay(round(size), 0)


class _Learner(Quadratic):
    def __init__(
        self, fleet: Fleet, layout: Layout, first: Floats, settings: TrainingSettings, optimum: Floats
    ) -> None:
        super().__init__(layout, first, settings, optimum, 0, np.random.default_rng(0))
        self._fleet = fleet

    def gradient_at(self, weights: Floats) -> float:
        np.multiply(self._fleet.noise(), np.float32(_RELAXATION), out=self.outputs)
        self.outputs += weights
        self.outputs -= self._optimum
        self.outputs[self._trained :] *= np.float32(-1 / _RELAXATION)
        return 1
