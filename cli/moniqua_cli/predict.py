"""`moniqua predict`."""

import sys
from collections import deque
from pathlib import Path

import click

from moniqua_cli.options import PATH
from moniqua_cli.output import say, warn


@click.command("predict")
@click.argument("model", metavar="MODEL.onnx", type=PATH)
@click.option("--data", required=True, type=PATH, help="Samples, which need no labels.")
@click.option("-o", "--output", type=PATH, help="The CSV file to write, in place of standard output.")
@click.option("--threshold", type=float, help="The score above which a sample is an anomaly.")
def command(model: Path, data: Path, output: Path | None, threshold: float | None) -> None:
    """Write an export's answer for each sample, as CSV."""
    from moniqua.job.model_files import read_model
    from moniqua.job.predicting import Predictions

    predictions = Predictions(read_model(model), data, threshold)
    deque(predictions.save(output) if output else predictions.write(sys.stdout), maxlen=0)
    for warning in predictions.warnings:
        warn(warning)
    if output:
        say(f"Wrote {predictions.count:,} predictions to {output}.")
