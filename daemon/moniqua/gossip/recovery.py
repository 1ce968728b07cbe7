"""Decides when a node goes back to its last checkpoint, and when it gives up. It does no I/O."""

import numpy as np

from moniqua._util.arrays import Floats
from moniqua.codec.sketch import norm
from moniqua.errors import Code, Problem
from moniqua.gossip.steps import Step

MAX_ROLLBACKS = 3
_FORGIVING_STEPS = 1000  # After this many good steps, earlier rollbacks no longer count.
_LEAP = 1000  # Weights have exploded if their size grows by this factor between two measurements.


def has_exploded(values: Floats, trained: int, last_norm: float) -> bool:
    """A model that is sure and right shows no loss even when it explodes, so the weights are checked too."""
    return not (np.isfinite(norm(values)) and norm(values[:trained]) <= _LEAP * (last_norm + 1))


class Recovery:
    """Counts a node's rollbacks. A node that needs MAX_ROLLBACKS in a short time has failed."""

    def __init__(self) -> None:
        self.warning: Problem | None = None
        self._rollbacks = self._good_steps = 0
        self._travelled = 0.0

    @property
    def exhausted(self) -> bool:
        return self._rollbacks >= MAX_ROLLBACKS

    def stepped(self, step: Step) -> None:
        self._good_steps += step.taken
        if self._good_steps > _FORGIVING_STEPS:
            self._rollbacks = 0

    def accept(self, travelled: float) -> None:
        """Take weights that came from a checkpoint or a neighbour as sound, however far they have moved."""
        self._travelled = travelled

    def must_roll_back(self, step: Step, travelled: float, stranded: bool) -> bool:
        """`step` is the latest on these weights, and `travelled` is their distance from the first ones.

        Neighbours drop a node whose weights explode. It is then `stranded`: it may not step, so it would
        never see enough bad losses to be sure, and one has to do.
        """
        before, self._travelled = self._travelled, travelled
        leapt = not travelled <= _LEAP * (before + 1)
        if not (step.diverged or leapt or (step.bad_losses and stranded and self._good_steps)):
            return False
        self._rollbacks, self._good_steps = self._rollbacks + 1, 0
        self.warning = Problem(
            Code.ROLLED_BACK,
            f"The loss exploded or became NaN, so this node rolled back ({self._rollbacks} of at most "
            f"{MAX_ROLLBACKS} times). Check its data, or lower training.learning_rate in a new job.",
        )
        return True
