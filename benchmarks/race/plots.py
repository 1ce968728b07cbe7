"""Accuracy against time and against bytes."""

from collections.abc import Mapping, Sequence

from benchmarks import charts
from benchmarks.charts import Axis, Chart
from benchmarks.race.runs import Point
from benchmarks.race.standings import NAMES, Measure

COLOURS = dict(zip(NAMES, charts.PALETTE, strict=True))
AXES: dict[Measure, str] = {"seconds": "seconds from the first step", "megabytes": "MB sent by all hosts"}
_ACCURACY = Axis("test accuracy", 60, 90, range(60, 91, 5), unit="%")  # a worse model is drawn hollow


def draw(title: str, curves: Mapping[str, Sequence[Point]], goal: float) -> str:
    def chart(measure: Measure) -> Chart:
        lines = {NAMES[name]: [(getattr(p, measure), p.accuracy) for p in curves[name]] for name in curves}
        costs = [cost for line in lines.values() for cost, _ in line]
        return Chart(Axis.logarithmic(AXES[measure], costs), _ACCURACY, lines, goal)

    return charts.draw(title, [*map(chart, AXES)], {NAMES[name]: COLOURS[name] for name in curves})
