"""How fast a node has lately been taking steps."""

from collections import deque

_MARKS, _SPACING = 10, 1.0  # It looks back over so many marks, which are at least these seconds apart.


class Speedometer:
    """Goes by the wall clock, so waiting for peers lowers the speed. A slow device has a longer window."""

    def __init__(self) -> None:
        self._marks = deque[tuple[float, int]](maxlen=_MARKS)

    def note(self, steps: int, stepping: bool, now: float) -> None:
        marks = self._marks
        if not stepping or (marks and steps < marks[-1][1]):  # A rollback lowers the count.
            marks.clear()
        if stepping and (not marks or (steps > marks[-1][1] and now - marks[-1][0] >= _SPACING)):
            marks.append((now, steps))

    def steps_per_second(self, steps: int, now: float) -> float | None:
        if len(self._marks) < 2:
            return None
        then, before = self._marks[0]
        return (steps - before) / (now - then)
