"""Medians over seeds. A run that missed its goal gives a bound: the cost is more than it spent."""

import statistics
from dataclasses import dataclass
from typing import Literal, NamedTuple

from benchmarks.race.cases import CASES
from benchmarks.race.plan import SEEDS, Entry
from benchmarks.race.results import Results
from benchmarks.race.runs import MONIQUA, Point, Result
from benchmarks.race.settings import POWER_SGD

Measure = Literal["seconds", "megabytes"]
UNITS = {"seconds": "s", "megabytes": "MB"}
NAMES = {
    MONIQUA: "Moniqua",
    **{name: f"PowerSGD, {wire}" for wire, name in POWER_SGD.items()},
    "ddp": "PyTorch DDP",
    "local-sgd": "PyTorch local SGD",
    "hivemind": "hivemind",
    "hivemind-once": "hivemind, one round",
    "flower": "Flower",
}


class Cost(NamedTuple):
    """What reaching the goal took. Misses sort after all hits."""

    missed: bool
    value: float

    def show(self, measure: Measure) -> str:
        return f"{'more than ' if self.missed else ''}{self.value:.1f} {UNITS[measure]}"


@dataclass(frozen=True)
class Standing:
    """One contender's runs of one case."""

    case: str
    contender: str
    runs: list[Result]

    @classmethod
    def of(cls, results: Results, case: str, contender: str) -> "Standing | None":
        runs = [run for seed in SEEDS if (run := results.find(Entry(case, contender, seed)))]
        return cls(case, contender, runs) if runs else None

    @property
    def name(self) -> str:
        return NAMES[self.contender]

    @property
    def peak_mib(self) -> int:
        return max(run.peak_mib for run in self.runs)

    @property
    def hits(self) -> int:
        return sum(self._arrival(run) is not None for run in self.runs)

    @property
    def accuracy(self) -> float | None:
        """None unless every run left a model."""
        scores = [run.accuracy for run in self.runs if run.accuracy is not None]
        return statistics.median(scores) if len(scores) == len(self.runs) else None

    def cost(self, measure: Measure) -> Cost:
        arrivals = [(self._arrival(run), run) for run in self.runs]
        return statistics.median_high(Cost(at is None, getattr(at or run, measure)) for at, run in arrivals)

    def _arrival(self, run: Result) -> Point | None:
        return next((at for at in run.curve if at.accuracy >= CASES[self.case].goal), None)


def percent(accuracy: float | None) -> str:
    return "no model" if accuracy is None else f"{accuracy:.1f}%"
