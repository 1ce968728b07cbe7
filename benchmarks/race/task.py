"""The one task of the race: Fashion-MNIST, a job made by `moniqua init`, and the test of a model."""

import functools
import gzip
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from numpy.typing import NDArray
from testbed.lab import FASHION_MNIST as DATA
from testbed.lab import TRAINING_IMAGES

from benchmarks.race.runs import RaceError, Run
from benchmarks.rivals.orders import BATCH_SIZE

PROGRAM = Path(sys.executable).with_name("moniqua")


@functools.cache
def samples(part: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The images and labels of `train` or `t10k`."""
    images = gzip.decompress((DATA / f"{part}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((DATA / f"{part}-labels-idx1-ubyte.gz").read_bytes())
    return np.frombuffer(images, np.uint8, offset=16).reshape(-1, 28, 28), np.frombuffer(labels[8:], np.uint8)


def moniqua(*arguments: object) -> str:
    done = subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, text=True)
    if done.returncode:
        raise RaceError(f"moniqua {arguments[0]} failed: {done.stderr.strip()}")
    return done.stdout


def require_data() -> None:
    if not TRAINING_IMAGES.exists():
        raise RaceError(f"{DATA} has no data; install dataset-fashion-mnist, or set FASHION_MNIST to a copy")


def make_job(folder: Path, run: Run, settings: Mapping[str, object], *flags: str) -> Path:
    require_data()
    fixed = {"seed": run.seed, "gossip.min_nodes": run.course.nodes, "training.batch_size": BATCH_SIZE}
    fixed["data.holdout"] = 0  # so that all data trains, and no node scores while its clock runs
    options = [f"--set={key}={value}" for key, value in {**fixed, **settings}.items()]
    moniqua("init", folder / "job", "--model", run.course.model, "--data", TRAINING_IMAGES, *flags, *options)
    return folder / "job"


def evaluate(model: onnx.ModelProto, images: NDArray[np.uint8]) -> NDArray[np.float32]:
    """The model's last output, from plain ONNX Runtime."""
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    batches = (images[at : at + 1000].astype(np.float32) for at in range(0, len(images), 1000))
    return np.concatenate([session.run(None, {name: batch})[-1] for batch in batches])


def hits(model: onnx.ModelProto) -> NDArray[np.bool_]:
    """Which of the test images the model gets right."""
    images, labels = samples("t10k")
    return evaluate(model, images).argmax(axis=1) == labels


def accuracy(model: onnx.ModelProto) -> float:
    return round(100 * float(hits(model).mean()), 2)
