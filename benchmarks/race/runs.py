"""What a run is given, and what it measures."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).resolve().parents[2]
# The rivals' environments and downloaded models, which all checkouts share.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "moniqua/benchmarks"
MONIQUA = "moniqua"  # as a contender


class RaceError(RuntimeError):
    """A run could not be made or did not end properly."""


@dataclass(frozen=True)
class Course:
    """The conditions that all contenders of a case share."""

    split: str = "sorted"
    rate: str | None = "10mbit"
    nodes: int = 4
    model: str = "mlp:1024,1024"
    delay_ms: float = 0
    slow: float = 1  # how many times slower the last node computes


@dataclass(frozen=True)
class Run:
    contender: str
    course: Course
    seed: int
    settings: dict[str, Any]  # Moniqua's job.toml keys, or the fields of a rival's Recipe
    cap_seconds: float  # after the first step; then the run is stopped


class Point(NamedTuple):
    """The fleet's model at one moment."""

    seconds: float  # since the first step
    megabytes: float  # sent by all hosts since launch
    accuracy: float  # percent of the test set


@dataclass(frozen=True)
class Result:
    accuracy: float | None  # of the last model; None if the cap came before any
    seconds: float
    megabytes: float
    capped: bool
    peak_mib: int  # of the largest process of any node
    cpu_seconds: float  # of all hosts, start-up included
    step_rates: list[float]  # steps a second while training, by node
    settling_seconds: float | None = None
    same_exports: bool | None = None  # whether all of Moniqua's nodes exported the same bytes
    curve: list[Point] = field(default_factory=list)
