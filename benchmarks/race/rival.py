"""One run of a rival, from the weights, input scaling and shards that Moniqua's run has."""

import copy
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from testbed.network import Network

from benchmarks.race import task
from benchmarks.race.fleet import Usage, supervise
from benchmarks.race.runs import CACHE, ROOT, Course, Point, RaceError, Result, Run
from benchmarks.race.settings import POWER_SGD
from benchmarks.rivals.orders import Orders, Recipe
from moniqua.data import split_indices

# A library has an environment, a requirements file and a program, all under its name.
LIBRARIES = {
    **dict.fromkeys(POWER_SGD.values(), "torch"),
    "ddp": "torch",
    "local-sgd": "torch",
    "hivemind": "hivemind",
    "hivemind-once": "hivemind",
    "flower": "flower",
}


def install(library: str) -> Path:
    """The Python of the library's own environment, which is built if it is missing or out of date."""
    environment = CACHE / library
    python, installed = environment / "bin/python", environment / "installed.txt"
    wanted = ROOT / f"benchmarks/rivals/requirements-{library}.txt"
    if not installed.exists() or installed.read_text() != wanted.read_text():
        print(f"Installing {library} into {environment}", file=sys.stderr)
        for command in (
            [sys.executable, "-m", "venv", environment],
            [python, "-m", "pip", "install", "-r", wanted],
        ):
            if subprocess.run(command, stdout=sys.stderr).returncode:
                raise RaceError(f"{library} did not install; the cause is above")
        installed.write_text(wanted.read_text())
    return python


def _weights(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """Each layer's matrix and bias, from first to last."""
    by_name = {tensor.name: tensor for tensor in model.graph.initializer}
    return [by_name[name] for node in model.graph.node if node.op_type == "Gemm" for name in node.input[1:]]


def _hand_over(model: onnx.ModelProto, orders: Orders, split: str) -> None:
    # What the first layer sees of a black and of a white image gives the scaling, however it is written.
    probe = copy.deepcopy(model)
    scaled = next(node.input[0] for node in model.graph.node if node.op_type == "Gemm")
    probe.graph.output.append(onnx.helper.make_tensor_value_info(scaled, onnx.TensorProto.FLOAT, None))
    images, labels = task.samples("train")
    black, white = task.evaluate(probe, np.stack([np.full_like(images[0], shade) for shade in (0, 255)]))
    weights = [numpy_helper.to_array(tensor) for tensor in _weights(model)]
    np.savez(orders.model, *weights, offset=black, factor=(white - black) / 255)
    for node, rows in enumerate(split_indices(labels, orders.nodes, split, orders.seed)):
        np.savez(orders.shard(node), x=images[rows], y=labels[rows])
    orders.save()


def _accuracy(model: onnx.ModelProto, snapshot: Path) -> float:
    with snapshot.open("rb") as values:
        for tensor in _weights(model):
            tensor.raw_data = values.read(len(tensor.raw_data))
    return task.accuracy(model)


def _launch(run: Run, folder: Path, library: str, program: str) -> tuple[Orders, onnx.ModelProto, Usage]:
    course = run.course
    if not course.model.startswith("mlp") or course.slow != Course.slow:
        raise RaceError("the rivals run only mlp models, on nodes of one speed")
    python = install(library)
    network = Network(course.nodes + (library == "flower"), course.rate, course.delay_ms)
    addresses = [network.address(host) for host in range(network.hosts)]
    orders = Orders(folder, addresses, course.nodes, run.seed, Recipe(**run.settings))
    model = onnx.load(task.make_job(folder, run, {}) / "model.onnx")
    _hand_over(model, orders, course.split)

    def first_step() -> float | None:
        marks = [orders.started(node) for node in range(course.nodes)]
        return min(
            (float(text) for mark in marks if mark.exists() and (text := mark.read_text())), default=None
        )

    def finished() -> bool:
        return any(at.steps == orders.recipe.steps for at in orders.snapshots())

    module = f"benchmarks.rivals.{program}"
    commands = [[python, "-m", module, folder, str(host)] for host in range(network.hosts)]
    return orders, model, supervise(run, network, commands, folder, first_step, finished)


def try_wires(run: Run, folder: Path) -> dict[str, float]:
    """Seconds that a step of PowerSGD takes under the run's conditions, with each wire type that works."""
    orders, _, usage = _launch(run, folder, "torch", "try_wires")
    if usage.capped:
        raise RaceError(f"the trial of wire types took more than {run.cap_seconds:g} s")
    return json.loads(orders.trial.read_text())


def race(run: Run, folder: Path) -> Result:
    library = LIBRARIES[run.contender]
    orders, model, usage = _launch(run, folder, library, f"run_{library}")
    snapshots = orders.snapshots()
    curve = [
        Point(
            round(at.time - at.saving_seconds - usage.started, 2),
            usage.megabytes(at.time),
            _accuracy(model, at.path),
        )
        for at in snapshots
    ]
    if not usage.capped:
        curve[-1] = curve[-1]._replace(megabytes=usage.megabytes())  # exact, where the rest are interpolated
    return Result(
        accuracy=curve[-1].accuracy if curve else None,
        seconds=usage.seconds if usage.capped else curve[-1].seconds,
        megabytes=usage.megabytes(),
        capped=usage.capped,
        peak_mib=usage.peak_kib // 1024,
        cpu_seconds=usage.cpu_seconds,
        step_rates=[round(snapshots[-1].steps / curve[-1].seconds, 1)] * run.course.nodes if curve else [],
        curve=curve,
    )
