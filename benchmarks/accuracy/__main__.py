"""The accuracy benchmark's command line."""

import signal
import sys
import tempfile
import time
from dataclasses import replace
from itertools import product
from pathlib import Path

import click
from testbed.network import NetworkError

from benchmarks.accuracy.learners import FLEET, LARGE_BATCH, SMALL_BATCH, train
from benchmarks.accuracy.report import given, write_report
from benchmarks.accuracy.rows import ROWS
from benchmarks.race.plan import SEEDS
from benchmarks.race.report import PAGE
from benchmarks.race.runs import ROOT, RaceError
from benchmarks.records import Records
from moniqua.errors import MoniquaError

PATH = click.Path(path_type=Path)
results_option = click.option(
    "--results",
    "path",
    type=PATH,
    default=ROOT / "benchmarks/accuracy/results.jsonl",
    help="The file of finished runs.",
)


@click.group()
def cli() -> None:
    """Compare a fleet on skewed data with one machine that has all of it. The fleet needs root."""


@cli.command()
@click.option(
    "--row", "names", type=click.Choice(list(ROWS)), multiple=True, help="Only this row; may be repeated."
)
@click.option(
    "--seed", "seeds", type=int, multiple=True, default=SEEDS[:1], show_default=True, help="Likewise."
)
@click.option(
    "--learner",
    "learners",
    type=click.Choice([FLEET, LARGE_BATCH, SMALL_BATCH]),
    multiple=True,
    default=[FLEET, LARGE_BATCH],
    show_default=True,
    help="Likewise.",
)
@click.option(
    "--steps", type=click.IntRange(1), help="In place of each row's own. The report leaves such runs out."
)
@click.option("--minutes", type=float, default=float("inf"), help="Start no row after this long.")
@click.option("--again", is_flag=True, help="Repeat finished runs too, as after a change to the code.")
@results_option
def run(
    names: tuple[str, ...],
    seeds: tuple[int, ...],
    learners: tuple[str, ...],
    steps: int | None,
    minutes: float,
    again: bool,
    path: Path,
) -> None:
    """Make the runs that the results file lacks."""
    records, deadline, failed = Records(path), time.monotonic() + 60 * minutes, 0
    for seed, name in product(seeds, names or ROWS):
        if time.monotonic() > deadline:
            click.echo("Out of time. The same command goes on from here.")
            break
        row = replace(ROWS[name], steps=steps or ROWS[name].steps)
        for learner in learners:
            if records.find(given(row, learner, seed)) and not again:
                continue
            click.echo(f"{name}, {learner}, seed {seed}")
            try:
                with tempfile.TemporaryDirectory(prefix="accuracy") as folder:
                    result = train(row, learner, seed, Path(folder))
            except (RaceError, NetworkError, MoniquaError) as error:
                click.echo(error, err=True)
                failed += 1
                continue
            records.add(given(row, learner, seed), result)
            click.echo("    " + ", ".join(f"{key} {value}" for key, value in result.items()))
    if failed:
        raise click.ClickException(f"{failed} runs failed")


@cli.command()
@results_option
@click.option("--page", type=PATH, default=PAGE, help="The page to fill in.")
def report(path: Path, page: Path) -> None:
    """Write the accuracy table of docs/benchmarks.md from the results file."""
    write_report(Records(path), page)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the test hosts are removed
    cli(prog_name="python -m benchmarks.accuracy")
