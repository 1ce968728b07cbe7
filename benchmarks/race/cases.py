"""The cases: their conditions, the accuracy to reach, and the targets against the rivals."""

from dataclasses import dataclass

from benchmarks.race.runs import Course

HEADLINE, SLOW_NODE = "headline", "slow-node"


@dataclass(frozen=True)
class Case:
    title: str
    course: Course
    time_share: float | None  # the largest share of the best rival's time that meets the target
    bytes_share: float | None = None  # likewise, of the leanest rival's bytes
    goal: float = 85  # percent of the test set
    cap_seconds: float = 120  # a run is stopped this long after its first step


# The most important come first.
CASES = {
    HEADLINE: Case("Sorted by label, 10 Mbit/s", Course(), 0.4, 0.4),
    "16-nodes": Case("16 nodes", Course(nodes=16), 0.6, 0.25, cap_seconds=240),
    "even": Case("Evenly mixed, to 87%", Course("iid"), 0.4, 0.5, goal=87),
    "100mbit": Case("100 Mbit/s", Course(rate="100mbit"), 0.7),
    "unshaped": Case("Unshaped, against DDP", Course(rate=None), 1.2),
    SLOW_NODE: Case("One node 4 times slower", Course(slow=4), None),
    "1mbit": Case("1 Mbit/s", Course(rate="1mbit"), 0.33, cap_seconds=300),
    "50ms": Case("50 ms round trip", Course(delay_ms=50), 0.15, cap_seconds=300),
}
