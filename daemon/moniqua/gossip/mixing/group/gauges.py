"""What one member of a group measures about itself: how skewed its data is, and how fast it steps."""

from collections import deque
from math import exp, log
from statistics import fmean

import numpy as np

from moniqua._util.arrays import Floats
from moniqua.v1.peer_pb2 import Tally

_SKEW_SAMPLES = 10  # The skew is known after this many passes.
_SKEW_GAIN = 0.03  # Later ones have at least this weight in its running mean.
_WINDOW = 16  # A node's step time is the mean of this many, since a busy machine makes single ones erratic.
_SLOW, _FAST = 1.7, 0.7  # A batch is halved, or doubled again, past these ratios to the others' step time.
_SMALLEST_BATCH = 1 / 8


class SkewGauge:
    """Measures whether this node's steps keep leaning away from the group's mean in the same direction."""

    def __init__(self) -> None:
        self._leanings: deque[Floats] = deque(maxlen=2)
        self._cosine, self._count = 0.0, 0

    @property
    def skew(self) -> float | None:
        """It is near 0 on evenly mixed data and near 1 on data sorted by label."""
        return self._cosine if self._count >= _SKEW_SAMPLES else None

    def learn(self, leaning: Floats) -> None:
        """Each is compared with the one two passes back, because momentum links one pass to the next."""
        if not 0 < (size := float(np.linalg.norm(leaning))) < np.inf:
            return
        leaning = leaning / np.float32(size)
        if len(self._leanings) == 2 and self._leanings[0].size == leaning.size:
            self._count += 1
            self._cosine += max(1 / self._count, _SKEW_GAIN) * (
                float(leaning @ self._leanings[0]) - self._cosine
            )
        self._leanings.append(leaning)


class SpeedGauge:
    """Shrinks a slow node's batch until it keeps up. A small fresh gradient is worth more than a late one."""

    def __init__(self) -> None:
        self.batch_share = 1.0
        self._seconds: deque[float] = deque(maxlen=_WINDOW)
        self._warm = False
        self._reported: float | None = None

    def stepped(self, seconds: float) -> None:
        if self._warm:  # The first step also sets up the runtime's buffers.
            self._seconds.append(max(seconds, 1e-6))
        self._warm = True

    def tally(self) -> Tally:
        """It gives the time of a full batch. Otherwise each smaller batch would make the others look slow."""
        self._reported = log(fmean(self._seconds) / self.batch_share) if self._seconds else None
        if self._reported is None:
            return Tally()
        return Tally(timed=1, log_seconds=self._reported, slowest_seconds=self._seconds[-1])

    def compare(self, tally: Tally) -> None:
        """Compare this node's step time with the geometric mean of the others'."""
        if self._reported is None or tally.timed < 2 or len(self._seconds) < _WINDOW:
            return
        others = (tally.log_seconds - self._reported) / (tally.timed - 1)
        ratio = self.batch_share * exp(min(self._reported - others, 10))
        factor = 1 / 4 if ratio > 2 * _SLOW else 1 / 2 if ratio > _SLOW else 2 if ratio < _FAST else 1
        if (share := min(max(factor * self.batch_share, _SMALLEST_BATCH), 1)) != self.batch_share:
            self._seconds = deque([fmean(self._seconds) * share / self.batch_share], maxlen=_WINDOW)
            self.batch_share = share
