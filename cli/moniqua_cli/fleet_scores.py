"""`moniqua eval --fleet`."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from moniqua._util.text import plain
from moniqua_cli.control import Daemon
from moniqua_cli.output import capped, show

if TYPE_CHECKING:
    from moniqua.status import Evaluation, FleetScore


def evaluate_on_fleet(daemon: Daemon, model: Path, as_json: bool) -> None:
    with daemon.connect() as client:
        evaluation = client.evaluate(model)
    devices = [asdict(device) for device in evaluation.devices]
    show(_lines(evaluation), asdict(evaluation.score) | {"devices": devices}, as_json)


def _lines(evaluation: "Evaluation") -> Iterator[str]:
    from moniqua_cli.display import table

    score, devices = evaluation.score, evaluation.devices
    scored = sum(bool(one.score) for one in devices)
    yield f"samples   {score.samples:,}, on {scored} of {len(devices)} devices"
    yield f"loss      {score.loss:.6g}"
    if score.accuracy is not None:
        yield f"accuracy  {score.accuracy:.2%}"
    yield ""
    yield from table(["device", "samples", "loss", "accuracy"], [[d.name, *_cells(d.score)] for d in devices])
    if score.recall:
        rows = [[name[:24], _share(share)] for name, share in zip(score.classes, score.recall, strict=True)]
        yield ""
        yield from capped(table(["class", "recall"], rows))
    yield from (plain(f"Warning from {one.name}: {one.problem}") for one in devices if one.problem)


def _cells(score: "FleetScore | None") -> list[str]:
    return [f"{score.samples:,}", f"{score.loss:.4g}", _share(score.accuracy)] if score else ["-"] * 3


def _share(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"
