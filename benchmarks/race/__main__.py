"""The race's command line."""

import contextlib
import functools
import json
import signal
import sys
import tempfile
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click
from testbed.network import NetworkError

from benchmarks.race import ours, rival
from benchmarks.race.cases import CASES, HEADLINE
from benchmarks.race.plan import Entry, full_plan, short_plan
from benchmarks.race.report import PAGE, write_report
from benchmarks.race.results import RESULTS, Results, trial_run
from benchmarks.race.runs import MONIQUA, RaceError, Result, Run
from benchmarks.race.settings import POWER_SGD, contenders, wanted_rivals
from moniqua.errors import MoniquaError

WARM_UP_STEPS = 100
FAILURES = (RaceError, NetworkError, MoniquaError)
CASE = click.Choice(list(CASES))
CONTENDER = click.Choice([MONIQUA, *rival.LIBRARIES])
PATH = click.Path(path_type=Path)
results_option = click.option(
    "--results", "path", type=PATH, default=RESULTS, help="The file of finished runs."
)


def race(run: Run, keep: Path | None = None) -> Result:
    runner = ours.race if run.contender == MONIQUA else rival.race
    if keep:
        keep.mkdir(parents=True)
        return runner(run, keep.resolve())
    with tempfile.TemporaryDirectory(prefix="race") as folder:
        return runner(run, Path(folder))


@functools.cache
def _warm_up() -> None:
    """Compile Moniqua's kernels now. Else the first judged run would pay, in time and in memory."""
    run = Entry(HEADLINE, MONIQUA, 0).run
    race(replace(run, settings={**run.settings, "training.steps": WARM_UP_STEPS}))


def _lost_its_trial(entry: Entry, results: Results) -> bool:
    """Whether the entry is PowerSGD with a wire type that another one beat."""
    if entry.contender not in POWER_SGD.values():
        return False
    return entry.contender not in wanted_rivals(entry.case, results.find_trial(entry.case))


def _make(entry: Entry, results: Results, any_wire: bool) -> None:
    if entry.contender == MONIQUA:
        _warm_up()
    if not any_wire and entry.contender in POWER_SGD.values() and not results.find_trial(entry.case):
        with tempfile.TemporaryDirectory(prefix="race") as folder:
            trial = rival.try_wires(trial_run(entry.case), Path(folder))
        results.add_trial(entry.case, trial)
        click.echo(f"{entry.case}, seconds a step of PowerSGD: {trial}")
    if any_wire or not _lost_its_trial(entry, results):
        click.echo(f"{entry.case}, {entry.contender}, seed {entry.seed}")
        result = race(entry.run)
        results.add(entry, result)
        ending = ", stopped at its cap" if result.capped else ""
        click.echo(f"    accuracy {result.accuracy}, {result.seconds} s, {result.megabytes} MB{ending}")


@click.group()
def cli() -> None:
    """Race Moniqua against its rivals on shaped links. Needs root and an idle machine."""


@cli.command("run")
@click.option("--short", is_flag=True, help="Only the runs that judge the targets.")
@click.option("--case", "cases", type=CASE, multiple=True, help="Only this case; may be repeated.")
@click.option("--contender", "names", type=CONTENDER, multiple=True, help="Only this contender; likewise.")
@click.option("--seed", "seeds", type=int, multiple=True, help="Only this seed; likewise.")
@click.option("--minutes", type=float, default=float("inf"), help="Start no run after this long.")
@click.option("--again", is_flag=True, help="Repeat finished runs too, as after a change to the code.")
@click.option("--list", "only_list", is_flag=True, help="Name the runs that are left, and make none.")
@results_option
def run_plan(
    short: bool,
    cases: tuple[str, ...],
    names: tuple[str, ...],
    seeds: tuple[int, ...],
    minutes: float,
    again: bool,
    only_list: bool,
    path: Path,
) -> None:
    """Make the plan's runs that the results file lacks, most important first."""
    results, deadline, failed = Results(path), time.monotonic() + 60 * minutes, 0
    left = [
        entry
        for entry in (short_plan() if short else full_plan())
        if all(
            not chosen or value in chosen for value, chosen in zip(entry, (cases, names, seeds), strict=True)
        )
        and (again or results.find(entry) is None)
        and (names or not _lost_its_trial(entry, results))
    ]
    for entry in left:
        if time.monotonic() > deadline:
            click.echo("Out of time. The same command goes on from here.")
            break
        if only_list:
            click.echo(f"{entry.case}, {entry.contender}, seed {entry.seed}")
            continue
        try:
            _make(entry, results, any_wire=bool(names))
        except FAILURES as error:
            click.echo(error, err=True)
            failed += 1
    if failed:
        raise RaceError(f"{failed} runs failed")


@cli.command()
def install() -> None:
    """Build the rivals' environments now, and not when each first runs."""
    for library in dict.fromkeys(rival.LIBRARIES.values()):
        click.echo(rival.install(library))


@cli.command()
@click.argument("contender", type=CONTENDER)
@click.option("--case", type=CASE, default=HEADLINE, show_default=True, help="Start from this case.")
@click.option("--split", help="iid, sorted or dirichlet:ALPHA.")
@click.option("--rate", help="Of every link, such as 10mbit, or none.")
@click.option("--nodes", type=click.IntRange(2))
@click.option("--model")
@click.option("--delay", "delay_ms", type=float, help="Round trip in ms.")
@click.option("--slow", type=click.FloatRange(1), help="Make the last node this many times slower.")
@click.option("--steps", type=int, help="Of all nodes together.")
@click.option("--seed", default=0)
@click.option("--cap", type=float, help="Stop this many seconds after the first step.")
@click.option("--set", "changes", multiple=True, help="KEY=VALUE of job.toml, or of a rival's Recipe.")
@click.option("--keep", type=PATH, help="Keep logs, state and models in this new folder.")
def one(
    contender: str,
    case: str,
    steps: int | None,
    seed: int,
    cap: float | None,
    changes: tuple[str, ...],
    keep: Path | None,
    **conditions: Any,
) -> None:
    """Make one run, outside the results file, and print what it measured as a line of JSON."""
    conditions = {key: None if value == "none" else value for key, value in conditions.items() if value}
    if keep and keep.exists():
        raise RaceError(f"{keep} exists; give --keep a new folder")
    if contender not in contenders(case):
        raise RaceError(f"{contender} has no settings for {case}; choose another --case")
    run = Entry(case, contender, seed).run
    run = replace(run, course=replace(run.course, **conditions), cap_seconds=cap or run.cap_seconds)
    is_ours = contender == MONIQUA
    if steps:
        run.settings.update({"training.steps": steps} if is_ours else {"steps": steps // run.course.nodes})
    for key, _, value in (change.partition("=") for change in changes):
        if not is_ours and key not in run.settings:
            raise RaceError(f"{contender} has no setting {key}; it has {', '.join(run.settings)}")
        run.settings[key] = value
        with contextlib.suppress(ValueError):
            run.settings[key] = value if is_ours else json.loads(value)
    click.echo(json.dumps(asdict(race(run, keep))))


@cli.command()
@results_option
@click.option("--page", type=PATH, default=PAGE, help="The page to fill in; the plots go beside it.")
def report(path: Path, page: Path) -> None:
    """Write the tables and plots of docs/benchmarks.md from the results file."""
    write_report(Results(path), page)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the test hosts are removed
    try:
        cli(prog_name="python -m benchmarks.race")
    except FAILURES as failure:
        sys.exit(f"Error: {failure}")
