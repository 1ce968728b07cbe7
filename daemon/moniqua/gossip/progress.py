"""What the training thread and gossip tell each other. Each field has one writer, so none needs a lock."""

from collections.abc import Callable
from dataclasses import dataclass

from moniqua._util.arrays import Floats

MAX_SCALE = 4.0
_MEMORY = 0.99  # a step; the step share is judged over about 100 of this node's steps


@dataclass
class Progress:
    total: int  # written by gossip, as are the fields down to the next comment
    schedule: Callable[[int, int, int], float] = lambda step, start, total: 1.0
    start: int = 0  # fleet steps when the job was last extended
    earlier: int = 0  # this node's steps, less those that this process took
    others: int = 0
    mixed_at: int = 0  # `taken`, when an exchange last moved this node
    pace: float = 1  # steps between exchanges
    patience: float = 0  # unmixed steps after which training holds
    running: bool = False
    agreed: bool = False  # with its neighbours, after the last step
    data_share: float = 1
    clock: int | None = None  # in lockstep, the fleet's steps before this round: the same on every node
    fixed_scale: float | None = None  # in lockstep, of this node's updates
    correction: Floats | None = None  # D2's h, which each step adds to the trained weights
    # Written by training.
    taken: int = 0
    samples: int = 0
    step_seconds: float = 0
    momentum: Floats | None = None  # SGD's live buffer: a step moves the weights by about -rate * momentum
    rate: float = 0

    @property
    def steps(self) -> int:
        return self.earlier + self.taken

    @property
    def fleet_steps(self) -> int:
        return self.steps + self.others

    @property
    def position(self) -> int:
        """How far the job has come, for its schedule and its end."""
        return self.fleet_steps if self.clock is None else self.clock

    @property
    def learning_rate(self) -> float:
        return self.schedule(self.position, self.start, self.total)

    @property
    def unmixed(self) -> int:
        return self.taken - self.mixed_at

    @property
    def held(self) -> bool:
        return self.unmixed >= self.patience

    @property
    def may_step(self) -> bool:
        return self.running and not self.held and self.position < self.total

    def count_step(self, weights: Floats, rate: float) -> None:
        """Call after the optimizer's update, under the same lock."""
        if self.correction is not None:
            weights[: self.correction.size] += self.correction
        self.taken, self.rate = self.taken + 1, rate

    def seconds_for(self, fleet_steps: int) -> float:
        """The time that this node spends in steps while the fleet takes so many."""
        return fleet_steps * self.steps / max(self.fleet_steps, 1) * self.step_seconds

    def rest(self) -> float:
        """Seconds to wait before the next step. Slowing down early spreads steps evenly between exchanges."""
        patience = self.patience  # read once: gossip may zero it at any moment
        if not patience or self.clock is not None:
            return 0
        return self.step_seconds * max(2 * self.unmixed / patience - 1, 0)


class Weighting:
    """Scales a node's updates so that each sample counts alike, whatever its device's speed or data size."""

    def __init__(self) -> None:
        self._others: int | None = None
        self._own = self._rest = 0.0

    def scale(self, progress: Progress) -> float:
        """Call once a step."""
        if progress.fixed_scale is not None:
            return progress.fixed_scale
        others, data_share = progress.others, progress.data_share
        expected = 1 / data_share - 1  # their steps for each of ours, if all were fair
        if self._others is None:
            self._others, self._own, self._rest = others, 20, 20 * expected
        # A jump is a pause or a merge, and not speed.
        new = min(max(others - self._others, 0), 100 * (expected + 1))
        self._others = others
        self._own, self._rest = self._own * _MEMORY + 1, self._rest * _MEMORY + new
        return min(data_share * (self._own + self._rest) / self._own, MAX_SCALE)
