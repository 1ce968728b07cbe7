"""`moniqua`, with its training made slow or sick, or watched, from outside.

FAULT_STEP_SECONDS  lengthens each step.
FAULT_HOLD          a file. While it exists, the node takes no more steps than the number in it.
FAULT_POISON        STEP:FACTOR:TIMES multiplies the weights by FACTOR (or nan) at every STEP-th step.
FAULT_TALLY         a file that gains a byte at each step.
FAULT_SCORES        a folder. Its file PID.scores gains a line with the seconds of each scoring.
FAULT_TRACE         a file that holds the peak of the memory allocated since gossip began.
"""

import asyncio
import os
import time
import tracemalloc
from itertools import count
from pathlib import Path
from typing import Any

from moniqua._util.arrays import Batch
from moniqua._util.files import write_atomically
from moniqua.gossip.core import Gossip
from moniqua.gossip.steps import Permit, Stepper
from moniqua.node.autosave import Autosave
from moniqua.node.scoring import Scorer
from moniqua.training.trainer import Trainer
from moniqua_cli.main import main


def afflict() -> None:
    seconds, healthy = float(os.environ.get("FAULT_STEP_SECONDS", 0)), Trainer.gradient
    every, factor, times = map(float, os.environ.get("FAULT_POISON", "1:1:0").split(":"))
    tally = os.open(os.environ.get("FAULT_TALLY", os.devnull), os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    steps = count(1)

    def gradient(trainer: Trainer, batch: Batch, progress: float = 0) -> float:
        time.sleep(seconds)
        os.write(tally, b".")
        if (step := next(steps)) % every == 0 and step <= every * times:
            trainer.weights *= factor
        return healthy(trainer, batch, progress)

    Trainer.gradient = gradient


def hold(limit: Path) -> None:
    """Unlike a pause, this leaves the node in its training state, as if its next step were very slow."""
    resume, free = Gossip.resume, Stepper.may_step
    earlier = 0

    def resumed(gossip: Gossip, *arguments: Any) -> None:
        nonlocal earlier
        resume(gossip, *arguments)
        earlier = gossip.parts.census.steps

    def may_step(stepper: Stepper, permit: Permit) -> bool:
        try:
            return free(stepper, permit) and earlier + stepper.taken < int(limit.read_bytes())
        except FileNotFoundError:
            return True

    Gossip.resume, Stepper.may_step = resumed, may_step


def time_scoring(folder: Path) -> None:
    log, untimed = (folder / f"{os.getpid()}.scores").open("w", buffering=1), Scorer._measure

    def measure(*arguments: Any) -> Any:
        began = time.monotonic()
        try:
            return untimed(*arguments)
        finally:
            print(time.monotonic() - began, file=log)

    Scorer._measure = measure


async def trace(*_: object) -> None:
    """Runs in place of the checkpoint timer, whose copy of the model would hide everything else."""
    tracemalloc.start()
    while True:
        write_atomically(Path(os.environ["FAULT_TRACE"]), b"%d" % tracemalloc.get_traced_memory()[1])
        await asyncio.sleep(1)


if __name__ == "__main__":
    afflict()
    if "FAULT_HOLD" in os.environ:
        hold(Path(os.environ["FAULT_HOLD"]))
    if "FAULT_SCORES" in os.environ:
        time_scoring(Path(os.environ["FAULT_SCORES"]))
    if "FAULT_TRACE" in os.environ:
        Autosave.run = trace
    main()
