"""`moniqua check`."""

from collections.abc import Iterator
from dataclasses import asdict
from math import prod
from pathlib import Path
from typing import Any

import click

from moniqua.errors import MoniquaError
from moniqua_cli.options import PATH, changes_option, json_option
from moniqua_cli.output import capped, show


@click.command("check", short_help="Check a model, or this device's data against a job.")
@click.argument("target", metavar="MODEL.onnx|JOB", type=PATH)
@click.option("--data", type=PATH, help="This device's data, to check against JOB.")
@click.option("--shard", metavar="I/N[:SPLIT]", help="Check only this share of the data.")
@changes_option
@json_option
def command(
    target: Path, data: Path | None, shard: str | None, changes: tuple[str, ...], as_json: bool
) -> None:
    """Say what a model will train, or how this device's data fits a job."""
    from moniqua.data import Shard
    from moniqua.job.checking import check_data, check_model, check_new_model
    from moniqua.job.evaluation import stored_settings
    from moniqua.job.job import SETTINGS_FILE, Job
    from moniqua.job.model_files import read_model

    if target.name == SETTINGS_FILE:
        target = target.parent
    if data:
        if target.is_file():
            raise MoniquaError("--data is checked against a job. Give the folder that `moniqua init` made.")
        job = Job.load(target, lean=True).with_changes(changes)
        document = asdict(check_data(job, data, Shard.parse(shard) if shard else None))
        show(_data_lines(data, document), document, as_json)
        return
    if target.is_dir():
        job = Job.load(target, lean=True)
        report = check_model(job.model, job.settings.with_changes(changes).training)
    else:
        model = read_model(target)
        report = check_new_model(model, stored_settings(model).with_changes(changes))
    document = {"trainable": report.trainable, **asdict(report)}
    show(_model_lines(document), document, as_json)
    if report.problems:
        raise MoniquaError(" ".join(report.problems))


def _model_lines(report: dict[str, Any]) -> Iterator[str]:
    for key, title in (("trained", "Trains"), ("statistics", "Running statistics"), ("frozen", "Frozen")):
        if tensors := report[key]:
            yield f"{title}: {sum(map(prod, tensors.values())):,} values in {len(tensors):,} tensor(s)"
            yield from capped([f"  {name} {list(shape)}" for name, shape in tensors.items()])
    if report["constants"]:
        yield "Constants, which do not train:"
        yield from capped([f"  {name}" for name in report["constants"]])
    if report["blockers"]:
        yield "Operators in the way:"
        yield from (f"  {blocker}" for blocker in report["blockers"])
    yield from (f"Note: {note}" for note in report["notes"])
    yield "The model can train." if report["trainable"] else "The model cannot train as it is."


def _data_lines(path: Path, report: dict[str, Any]) -> Iterator[str]:
    yield f"{path} fits the job: {report['samples']:,} samples, {report['held_out']:,} of them held out."
    yield from (f"Input {name}: {shape}" for name, shape in report["inputs"].items())
    if report["classes"]:
        yield "Classes:"
        yield from capped([f"  {name}: {count:,}" for name, count in report["classes"].items()])
    yield from (f"Warning: {warning}" for warning in report["warnings"])
