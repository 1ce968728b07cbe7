"""Which codec a round runs. Settings are checked against this, so it needs no numba."""

from dataclasses import dataclass

# For each number of bits, the share of the estimated gap to close. The rest of the estimate is noise.
GAIN = (0.0, 0.26, 0.61, 0.83, 0.94, 0.98, 0.99, 1.0, 1.0)


@dataclass(frozen=True)
class Scheme:
    rotate: bool = True  # False needs a theta, because an unrotated block has no single scale to measure.
    theta: float | None = None  # The widest gap that decodes. With None, it is measured for each block.
    gamma: float | None = None  # The paper's factor on every gap. With None, GAIN scales the coded ones.
    naive_step: float | None = None  # A number selects the naive baseline, which ignores rotate and theta.

    def gain(self, bits: int) -> float:
        """What the gap of coded values is scaled by."""
        if self.gamma is not None:
            return float(self.gamma)
        return GAIN[bits] if self.naive_step is None else 1.0


def half_range(bits: int) -> float:
    """Theta, in lattice steps. At 8 bits it is half a step less, so that a difference fits a byte."""
    return min(((1 << bits) - 1) / 2, 127)
