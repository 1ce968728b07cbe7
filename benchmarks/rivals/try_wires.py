"""One node of a trial that times a few steps of PowerSGD with each wire type."""

import json
import statistics
import time
from dataclasses import replace

import torch.distributed as dist

from benchmarks.rivals.learner import Learner, enlist
from benchmarks.rivals.orders import WIRES, Orders
from benchmarks.rivals.run_torch import distribute, process_group

STEPS = 7  # after a first one, which sets the hook up


def step_seconds(orders: Orders, node: int) -> float | None:
    """The median, or None if the weights overflow."""
    learner = Learner(orders, node)
    distribute(learner)
    learner.train(1)
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        learner.train(1)
        seconds.append(time.perf_counter() - start)
    return round(statistics.median(seconds), 4) if learner.weights.isfinite().all() else None


def main() -> None:
    orders, node = enlist()
    with process_group(orders, node):
        tried = {
            wire: step_seconds(replace(orders, recipe=replace(orders.recipe, wire=wire)), node)
            for wire in WIRES
        }
        if dist.get_rank() == 0:
            orders.trial.write_text(json.dumps({wire: seconds for wire, seconds in tried.items() if seconds}))


if __name__ == "__main__":
    main()
