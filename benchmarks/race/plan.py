"""Which runs make up the race, most important first."""

from typing import NamedTuple

from benchmarks.race.cases import CASES
from benchmarks.race.runs import MONIQUA, Run
from benchmarks.race.settings import FRONT_RUNNERS, contenders, settings_for

SEEDS = (101, 102, 103)  # these judge, so nobody may tune on them


class Entry(NamedTuple):
    case: str
    contender: str
    seed: int

    @property
    def run(self) -> Run:
        case, settings = CASES[self.case], settings_for(self.case, self.contender)
        return Run(self.contender, case.course, self.seed, settings, case.cap_seconds)


def short_plan() -> list[Entry]:
    """The runs that judge the targets. Contenders take turns, so a change in the machine's speed hits all."""
    return [
        Entry(case, name, seed)
        for case in CASES
        for seed in SEEDS
        for name in (MONIQUA, *FRONT_RUNNERS.get(case, ()))
    ]


def full_plan() -> list[Entry]:
    everything = [Entry(case, name, seed) for case in CASES for seed in SEEDS for name in contenders(case)]
    return list(dict.fromkeys([*short_plan(), *everything]))
