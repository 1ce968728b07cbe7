"""Makes each sample count alike, whatever its device's speed or the size of its data."""

from moniqua.gossip.mixing.strategy import MAX_SCALE

_MEMORY = 0.99  # A node judges its share of the fleet's steps over about 100 of its own.
_PRIOR_STEPS = 20  # It begins as if it had seen this many steps at a fair share.
_LONGEST_JUMP = 100  # A jump of more fair rounds than this is a pause or a merge, and not speed.


class Weighting:
    """Scales a node's updates by its share of the samples over its share of the recent steps."""

    def __init__(self) -> None:
        self.scale = 1.0
        self._others: int | None = None
        self._own = self._rest = 0.0

    def count_step(self, others_steps: int, data_share: float) -> None:
        fair = 1 / data_share - 1  # The others would take this many steps for each of this node's.
        if self._others is None:
            self._others, self._own, self._rest = others_steps, _PRIOR_STEPS, _PRIOR_STEPS * fair
        new = min(max(others_steps - self._others, 0), _LONGEST_JUMP * (fair + 1))
        self._others = others_steps
        self._own, self._rest = self._own * _MEMORY + 1, self._rest * _MEMORY + new
        self.scale = min(data_share * (self._own + self._rest) / self._own, MAX_SCALE)
