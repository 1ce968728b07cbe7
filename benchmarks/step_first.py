"""Time a daemon from its launch to the end of its first step, with compiled kernels already cached."""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from moniqua.job.create import create_job

SHAPES = {"mlp:1024,1024": (28, 28), "cnn": (28, 28), "resnet20": (32, 32, 3)}


def first_step_seconds(job: Path, data: Path, state: Path) -> float:
    """The job has one step, so the daemon stops training as soon as it has taken it."""
    options = [f"--job={job}", f"--data={data}", f"--state={state}", "--listen=127.0.0.1:0"]
    command = [sys.executable, "-m", "moniqua_cli", "start", "--exit-when-done", *options]
    start, log = time.perf_counter(), ""
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
        for line in daemon.stderr:
            log += line
            if "at step 1 of 1" in line:
                seconds = time.perf_counter() - start
                daemon.terminate()
                return seconds
    raise SystemExit(f"The daemon took no step:\n{log}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    runs, random = parser.parse_args().runs, np.random.default_rng(0)
    for model, shape in SHAPES.items():
        with tempfile.TemporaryDirectory() as scratch:
            job, data = Path(scratch, "job"), Path(scratch, "data.npz")
            np.savez(
                data, x=random.integers(256, size=(1000, *shape), dtype=np.uint8), y=np.arange(1000) % 10
            )
            create_job(job, model, [data], steps=1, changes=["gossip.min_nodes=1"])
            # The first run fills the cache.
            times = [first_step_seconds(job, data, Path(scratch, str(run))) for run in range(runs + 1)]
        print(f"{model}: {statistics.median(times[1:]):.2f} s", flush=True)


if __name__ == "__main__":
    main()
