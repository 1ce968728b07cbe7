"""One node of PyTorch over Gloo: local SGD if the recipe has a period, else DDP, with PowerSGD or without."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.futures import Future

from benchmarks.rivals.learner import Learner, enlist
from benchmarks.rivals.orders import Orders, Recipe
from benchmarks.rivals.rounds import train_in_rounds

# DDP lays its buckets out anew after the first step, so PowerSGD refuses to compress before the third.
WHOLE_STEPS = 2
WRAPPERS = {
    "float32": lambda hook: hook,
    "float16": default_hooks.fp16_compress_wrapper,
    "bfloat16": default_hooks.bf16_compress_wrapper,
}


class AllReduce:
    def __init__(self, wire: str) -> None:
        self._wire = getattr(torch, wire)

    def prepare(self) -> None:
        pass

    def mean(self, weights: Tensor) -> Tensor:
        total = weights.to(self._wire, copy=True)
        dist.all_reduce(total)
        return total.float().div_(dist.get_world_size())


def add_power_sgd(model: torch.nn.parallel.DistributedDataParallel, recipe: Recipe) -> None:
    compressed = WRAPPERS[recipe.wire](powerSGD_hook.powerSGD_hook)

    def hook(state: powerSGD_hook.PowerSGDState, bucket: dist.GradBucket) -> Future[Tensor]:
        if state.iter >= WHOLE_STEPS:
            return compressed(state, bucket)
        state.maybe_increase_iter(bucket)
        unsent: Future[Tensor] = Future()
        unsent.set_result(bucket.buffer())
        return unsent

    # With no least rate of compression, biases travel exactly, as matrices of rank 1. That leaves nothing
    # for the hook's all-reduce of uncompressed tensors, so a step waits for two all-reduces and not three.
    state = powerSGD_hook.PowerSGDState(
        None, recipe.rank, WHOLE_STEPS, min_compression_rate=0, orthogonalization_epsilon=1e-7
    )
    model.register_comm_hook(state, hook)


def distribute(learner: Learner) -> None:
    """Put the model under DDP, in one bucket, and prime it with gradients that are thrown away."""
    # All nodes hold the same first weights, so DDP need not broadcast them.
    learner.model = torch.nn.parallel.DistributedDataParallel(
        learner.model, init_sync=False, bucket_cap_mb=100, gradient_as_bucket_view=True
    )
    if learner.orders.recipe.rank:
        add_power_sgd(learner.model, learner.orders.recipe)
    for _ in range(WHOLE_STEPS):
        learner.backward()
    dist.barrier()


@contextmanager
def process_group(orders: Orders, node: int) -> Iterator[None]:
    # Gloo's network thread spins on a lock. On shared cores it must not preempt the thread that holds it.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    dist.init_process_group("gloo", f"tcp://{orders.addresses[0]}:29500", world_size=orders.nodes, rank=node)
    yield
    dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    orders, node = enlist()
    learner = Learner(orders, node)
    with process_group(orders, node):
        if orders.recipe.period > 1:
            dist.barrier()
            train_in_rounds(learner, AllReduce(orders.recipe.wire))
        else:
            distribute(learner)
            while not learner.done:
                learner.train(1)
                learner.record(learner.weights, learner.steps)


if __name__ == "__main__":
    main()
