"""Fills in the race's part of docs/benchmarks.md."""

from pathlib import Path

from benchmarks.pages import fill, table
from benchmarks.race import plots
from benchmarks.race.cases import CASES, HEADLINE
from benchmarks.race.plan import SEEDS, Entry
from benchmarks.race.results import Results
from benchmarks.race.runs import ROOT
from benchmarks.race.settings import contenders
from benchmarks.race.standings import Standing, percent
from benchmarks.race.targets import verdicts
from benchmarks.rivals.orders import WIRES

PAGE = ROOT / "docs/benchmarks.md"


def _standings(results: Results) -> str:
    rows = [
        [
            CASES[case].title,
            standing.name,
            *(standing.cost(measure).show(measure) for measure in plots.AXES),
            percent(standing.accuracy),
            f"{standing.peak_mib} MiB",
            f"{standing.hits} of {len(standing.runs)}",
        ]
        for case in CASES
        for name in contenders(case)
        if (standing := Standing.of(results, case, name))
    ]
    return table(["case", "contender", "time", "bytes", "last accuracy", "peak memory", "got there"], rows)


def _trials(results: Results) -> list[str]:
    rows = [
        [
            CASES[case].title,
            *(f"{1000 * trial[wire]:.0f} ms" if wire in trial else "failed" for wire in WIRES),
        ]
        for case in CASES
        if (trial := results.find_trial(case))
    ]
    return (
        ["A step of PowerSGD in the trial of its wire types:", table(["case", *WIRES], rows)] if rows else []
    )


def _plot(results: Results, page: Path) -> list[str]:
    runs = {name: results.find(Entry(HEADLINE, name, SEEDS[0])) for name in contenders(HEADLINE)}
    curves = {name: run.curve for name, run in runs.items() if run and run.curve}
    if not curves:
        return []
    case, name = CASES[HEADLINE], f"benchmark-{HEADLINE}.svg"
    page.with_name(name).write_text(plots.draw(f"{case.title}, seed {SEEDS[0]}", curves, case.goal))
    return [f"![Accuracy against time and against bytes]({name})"]


def _blocks(results: Results, page: Path) -> list[str]:
    if not results.machines:
        return ["No runs have been recorded."]
    return [
        f"Medians of {len(SEEDS)} seeds, with all nodes sharing {' or '.join(results.machines)}.",
        table(["case", "target", "Moniqua", "compared with", "outcome"], verdicts(results)),
        *_plot(results, page),
        "What each contender spent to reach the goal:",
        _standings(results),
        *_trials(results),
    ]


def write_report(results: Results, page: Path) -> None:
    fill(page, _blocks(results, page))
