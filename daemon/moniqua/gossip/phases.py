"""The phases that a node goes through, and the table that picks one."""

from collections.abc import Callable
from enum import IntEnum
from typing import NamedTuple


class Phase(IntEnum):
    """The values travel on the wire, and the order from JOINING to DONE is the order of progress."""

    JOINING = 0
    TRAINING = 1
    PAUSED = 2
    SETTLING = 3
    AGREED = 4  # The node has nothing left to average, and waits for the job's result.
    DONE = 5
    FAILED = 6
    GONE = 7  # A neighbour that loses a node says this of it. The node's own news overrules that.

    @property
    def label(self) -> str:
        return "settling" if self is Phase.AGREED else self.name.lower()


class Conditions(NamedTuple):
    failed: bool = False
    copying: bool = False  # The weights are being replaced by a neighbour's or a checkpoint's.
    steps_spent: bool = False  # The fleet has taken all of the job's steps.
    neighbours_agree: bool = False
    sealed: bool = False  # The weights are the job's last, and the node holds the best model.
    paused: bool = False
    started: bool = False  # Enough nodes have met, now or earlier.


# The first row that holds gives the phase. No row looks at the phase before, so any change can be undone:
# a newcomer that disagrees takes a node from DONE back to SETTLING, and an extension back to TRAINING.
TABLE: tuple[tuple[Phase, Callable[[Conditions], bool]], ...] = (
    (Phase.FAILED, lambda now: now.failed),
    (Phase.JOINING, lambda now: now.copying),
    (Phase.DONE, lambda now: now.steps_spent and now.neighbours_agree and now.sealed),
    (Phase.AGREED, lambda now: now.steps_spent and now.neighbours_agree),
    (Phase.SETTLING, lambda now: now.steps_spent),
    (Phase.PAUSED, lambda now: now.paused),
    (Phase.TRAINING, lambda now: now.started),
    (Phase.JOINING, lambda now: True),
)


def phase_for(conditions: Conditions) -> Phase:
    return next(phase for phase, holds in TABLE if holds(conditions))
