"""The race's finished runs, and its trials of PowerSGD's wire types."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from benchmarks.race.plan import Entry
from benchmarks.race.runs import ROOT, Point, Result, Run
from benchmarks.race.settings import POWER_SGD, RIVALS
from benchmarks.records import Records

RESULTS = ROOT / "benchmarks/results.jsonl"

Trial = dict[str, float]  # seconds a step, for each wire type that worked


def trial_run(case: str) -> Run:
    return replace(Entry(case, POWER_SGD["float32"], 0).run, contender="trial")


def _given(run: Run) -> dict[str, Any]:
    return {key: value for key, value in asdict(run).items() if key != "cap_seconds"}


class Results:
    def __init__(self, path: Path) -> None:
        self._records = Records(path)

    @property
    def machines(self) -> list[str]:
        return self._records.machines

    def find(self, entry: Entry) -> Result | None:
        found = self._records.find(_given(entry.run))
        return Result(**{**found, "curve": [Point(*at) for at in found["curve"]]}) if found else None

    def add(self, entry: Entry, result: Result) -> None:
        self._records.add(_given(entry.run), asdict(result))

    def find_trial(self, case: str) -> Trial | None:
        races = POWER_SGD["float32"] in RIVALS[case]
        return self._records.find(_given(trial_run(case))) if races else None

    def add_trial(self, case: str, trial: Trial) -> None:
        self._records.add(_given(trial_run(case)), trial)
