"""The race's command line."""

import contextlib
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
from benchmarks.race.cases import CASES
from benchmarks.race.plan import Entry, full_plan, short_plan
from benchmarks.race.report import PAGE, write_report
from benchmarks.race.results import RESULTS, Results
from benchmarks.race.runs import RaceError, Result, Run
from benchmarks.race.settings import contenders
from moniqua.errors import MoniquaError

FAILURES = (RaceError, NetworkError, MoniquaError)
CASE = click.Choice(list(CASES))
CONTENDER = click.Choice([*ours.MODES, *rival.LIBRARIES])
PATH = click.Path(path_type=Path)
results_option = click.option(
    "--results", "path", type=PATH, default=RESULTS, help="The file of finished runs."
)


def race(run: Run, keep: Path | None = None) -> Result:
    runner = ours.race if run.contender in ours.MODES else rival.race
    if keep:
        keep.mkdir(parents=True)
        return runner(run, keep.resolve())
    with tempfile.TemporaryDirectory(prefix="race") as folder:
        return runner(run, Path(folder))


@click.group()
def cli() -> None:
    """Race Moniqua against its rivals on shaped links. Needs root and an idle machine."""


@cli.command("run")
@click.option("--short", is_flag=True, help="Fewer seeds and rivals.")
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
            not chosen or value in chosen for value, chosen in zip(entry, (cases, names, seeds), strict=False)
        )
        and (again or results.find(entry) is None)
    ]
    for number, entry in enumerate(left, 1):
        if time.monotonic() > deadline:
            click.echo(f"Out of time, with {len(left) - number + 1} runs left.")
            break
        length = f", length x{entry.length}" if entry.length != 1 else ""
        click.echo(f"[{number}/{len(left)}] {entry.case}, {entry.contender}, seed {entry.seed}{length}")
        if only_list:
            continue
        try:
            result = race(entry.run)
        except RaceError as error:
            click.echo(error, err=True)
            failed += 1
            continue
        results.add(entry, result)
        ending = ", stopped at its cap" if result.capped else ""
        click.echo(f"    accuracy {result.accuracy}, {result.seconds} s, {result.megabytes} MB{ending}")
    if failed:
        raise RaceError(f"{failed} of {len(left)} runs failed")


@cli.command()
@click.argument("contender", type=CONTENDER)
@click.option("--case", type=CASE, help="Start from this case. [default: the one of this split and rate]")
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
    case: str | None,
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
    if case is None:
        case = f"{conditions.get('split', 'sorted')}-{conditions.get('rate', '10mbit') or 'unshaped'}"
        case = case if case in CASES else "sorted-10mbit"
    if contender not in (*ours.MODES, *contenders(case)):
        raise RaceError(f"{contender} has no settings for {case}; choose another --case")
    run = Entry(case, contender, seed).run
    run = replace(run, course=replace(run.course, **conditions), cap_seconds=cap or run.cap_seconds)
    if steps:
        is_ours = contender in ours.MODES
        run.settings.update({"training.steps": steps} if is_ours else {"steps": steps // run.course.nodes})
    for key, _, value in (change.partition("=") for change in changes):
        if contender not in ours.MODES and key not in run.settings:
            raise RaceError(f"{contender} has no setting {key}; it has {', '.join(run.settings)}")
        run.settings[key] = value
        with contextlib.suppress(ValueError):
            run.settings[key] = value if contender in ours.MODES else json.loads(value)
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
