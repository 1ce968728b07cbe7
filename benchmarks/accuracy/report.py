"""Fills in the accuracy table of docs/benchmarks.md."""

from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.accuracy.learners import FLEET, LARGE_BATCH, SMALL_BATCH
from benchmarks.accuracy.rows import ROWS, Row
from benchmarks.pages import fill, outcome, table
from benchmarks.race.plan import SEEDS
from benchmarks.records import Records

HEADER = [
    *("model", "data", "nodes", "optimizer", "steps", "seeds"),
    *("fleet", "one machine, large batch", "one machine, batch 64", "same exports", "target", "outcome"),
]


def given(row: Row, learner: str, seed: int) -> dict[str, Any]:
    conditions = {key: value for key, value in asdict(row).items() if key != "allowance"}
    return {**conditions, "learner": learner, "seed": seed}


def _median(runs: list[dict[str, Any]], key: str = "accuracy") -> float:
    return median(run[key] for run in runs)


def _cell(runs: list[dict[str, Any]]) -> str:
    return f"{_median(runs):.1f}% ({_median(runs, 'worst_recall'):.0f}%)" if runs else ""


def _line(records: Records, row: Row) -> list[object]:
    """Only the seeds that the fleet ran count, and only a baseline that has all of them."""
    seeds = [seed for seed in SEEDS if records.find(given(row, FLEET, seed))]
    found = [
        [records.find(given(row, form, seed)) for seed in seeds] for form in (FLEET, LARGE_BATCH, SMALL_BATCH)
    ]
    fleet, *baselines = (runs if all(runs) else [] for runs in found)
    verdict = "not run"
    if any(baselines):
        lead = round(_median(fleet) - max(_median(runs) for runs in baselines if runs), 2)
        verdict = f"{outcome(lead >= -row.allowance)}: {lead:+.2f}"
    return [
        *(f"`{row.model}`", row.split + (f", {row.rate}" if row.rate else ""), row.nodes, row.optimizer),
        *(f"{row.steps:,}", len(seeds), *map(_cell, (fleet, *baselines))),
        f"{sum(run['same_exports'] for run in fleet)} of {len(fleet)}" if fleet else "",
        *(f"{-row.allowance:+g}", verdict),
    ]


def write_report(records: Records, page: Path) -> None:
    rows = sorted(ROWS.values(), key=lambda row: row.model)
    blocks = [
        "Test accuracy, with the worst class's recall in brackets. Medians over seeds.",
        table(HEADER, (_line(records, row) for row in rows)),
    ]
    fill(page, blocks if records.machines else ["No runs have been recorded."], "accuracy")
