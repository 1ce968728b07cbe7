"""`moniqua eval`."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from moniqua._util.text import plain
from moniqua_cli.control import Daemon, finds_daemon
from moniqua_cli.fleet_scores import evaluate_on_fleet
from moniqua_cli.options import PATH, changes_option, column_options, json_option
from moniqua_cli.output import capped, show

if TYPE_CHECKING:
    from moniqua.job.evaluation import Score

_MATRIX_CLASSES = 16  # a wider matrix does not fit a terminal


@click.command("eval")
@click.argument("model", metavar="MODEL.onnx", type=PATH)
@click.option("--data", type=PATH, help="Samples with their labels.")
@click.option("--fleet", is_flag=True, help="Score it on every device's held-out data instead.")
@column_options
@changes_option
@json_option
@finds_daemon
def command(
    daemon: Daemon, model: Path, data: Path | None, fleet: bool, as_json: bool, **options: Any
) -> None:
    """Score a model. One that Moniqua exported needs only --data."""
    source = click.get_current_context().get_parameter_source  # MONIQUA_DATA may be set for the daemon.
    if fleet and all(source(name) is not ParameterSource.COMMANDLINE for name in ("data", *options)):
        evaluate_on_fleet(daemon, model, as_json)
        return
    if fleet or not data:
        raise click.UsageError("Give either --data, with any options for it, or --fleet.")
    from moniqua.job.evaluation import evaluate_source
    from moniqua.job.model_files import read_model

    score = evaluate_source(read_model(model, lean=True), data, **options)
    show(_lines(score), asdict(score), as_json)


def _lines(score: "Score") -> Iterator[str]:
    yield f"samples   {score.samples:,}"
    mean = "" if score.baseline_loss is None else f"  (always the mean: {score.baseline_loss:.6g})"
    yield f"loss      {score.loss:.6g}{mean}"
    if score.perplexity is not None:
        yield f"perplexity {score.perplexity:.6g}"
    if score.outputs:
        yield ""
        yield from _outputs(score)
    if score.accuracy is not None:
        yield f"accuracy  {score.accuracy:.2%}  (always the commonest class: {score.baseline:.2%})"
        yield ""
        yield from _table(score)
    yield from (f"Warning: {warning}" for warning in score.warnings)


def _outputs(score: "Score") -> list[str]:
    from moniqua_cli.display import table

    rows = [[plain(one.name)[:24], f"{one.loss:.6g}", f"{one.baseline_loss:.6g}"] for one in score.outputs]
    heading, *lines = table(["output", "squared error", "always the mean"], rows)
    return [heading, *capped(lines)]


def _table(score: "Score") -> list[str]:
    from moniqua_cli.display import table

    names = [plain(name)[:24] for name in score.classes]
    recall = ["-" if share is None else f"{share:.1%}" for share in score.recall]
    header, rows = ["class", "recall"], [[name, share] for name, share in zip(names, recall, strict=True)]
    if score.confusion and len(names) <= _MATRIX_CLASSES:
        header += ["predicted:", *(name[:10] for name in names)]
        rows = [[*row, "", *map(str, counts)] for row, counts in zip(rows, score.confusion, strict=True)]
    heading, *lines = table(header, rows)
    return [heading, *capped(lines)]
