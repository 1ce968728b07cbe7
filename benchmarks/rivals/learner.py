"""The part that all rivals share: one node's model, data and optimizer, in PyTorch."""

import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.rivals.orders import BATCH_SIZE, Orders

# Shares of the run after which the model is kept for scoring: close together where a target may fall.
SNAPSHOT_SHARES = (0.15, 0.3, 0.45, 0.55, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9, 0.95, 1.0)


def enlist() -> tuple[Orders, int]:
    """This process's orders and host number, from its command line."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    return Orders.load(Path(sys.argv[1])), int(sys.argv[2])


def first_weights(orders: Orders) -> list[Tensor]:
    arrays = np.load(orders.model)
    return [torch.from_numpy(arrays[name]) for name in arrays if name.startswith("arr_")]


class Recorder:
    """Keeps the fleet's model for the race to score afterwards, so that scoring costs the run nothing."""

    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self._due = [round(share * orders.recipe.steps) for share in SNAPSHOT_SHARES]
        self._saving_seconds = 0.0

    def offer(self, weights: Tensor, steps: int) -> None:
        if self._due and steps >= self._due[0]:
            self._due = [due for due in self._due if due > steps]
            now = time.time()
            path = self._orders.snapshot(now, self._saving_seconds, steps)
            weights.numpy().tofile(path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)
            self._saving_seconds += time.time() - now


class Learner:
    def __init__(self, orders: Orders, node: int) -> None:
        self.orders, self.node, self.steps = orders, node, 0
        scaling, shard = np.load(orders.model), np.load(orders.shard(node))
        self._offset, self._factor = torch.from_numpy(scaling["offset"]), torch.from_numpy(scaling["factor"])
        self._x, self._y = torch.from_numpy(shard["x"]).flatten(1), torch.from_numpy(shard["y"]).long()
        self.samples = len(self._y)
        self._batches = self._shuffle()
        self.weights, self.model = _perceptron(first_weights(orders))
        self._optimizer = torch.optim.SGD(
            self.model.parameters(), momentum=orders.recipe.momentum, nesterov=True, fused=True
        )
        self._recorder = Recorder(orders)

    @property
    def done(self) -> bool:
        return self.steps >= self.orders.recipe.steps

    def record(self, weights: Tensor, steps: int) -> None:
        if self.node == 0:
            self._recorder.offer(weights, steps)

    def backward(self) -> None:
        rows = next(self._batches)
        self.model.zero_grad()
        scores = self.model(torch.addcmul(self._offset, self._x[rows].float(), self._factor))
        nn.functional.cross_entropy(scores, self._y[rows]).backward()

    def train(self, steps: int) -> None:
        recipe = self.orders.recipe
        warmup = max(recipe.warmup * recipe.steps, 1)
        if self.steps == 0:
            self.orders.started(self.node).write_text(str(time.time()))
        for _ in range(min(steps, recipe.steps - self.steps)):
            self.backward()
            share = min((self.steps + 1) / warmup, (recipe.steps - self.steps) / (recipe.steps - warmup), 1)
            self._optimizer.param_groups[0]["lr"] = recipe.learning_rate * share
            # The fused update divides by `grad_scale`, which saves clipping a pass of its own.
            norm = sum(torch.dot(p.grad.view(-1), p.grad.view(-1)) for p in self.model.parameters()) ** 0.5
            self._optimizer.grad_scale = norm / recipe.clip_norm if 0 < recipe.clip_norm < norm else None
            self._optimizer.step()
            self.steps += 1

    def _shuffle(self) -> Iterator[Tensor]:
        random = np.random.default_rng([self.orders.seed, self.node])
        while True:
            order = random.permutation(self.samples)[: self.samples // BATCH_SIZE * BATCH_SIZE]
            yield from torch.from_numpy(order).view(-1, BATCH_SIZE)


def _perceptron(tensors: list[Tensor]) -> tuple[Tensor, nn.Module]:
    """One flat buffer, and a model whose parameters are views of it."""
    flat = nn.utils.parameters_to_vector(tensors)
    layers: list[nn.Module] = []
    for matrix in tensors[::2]:
        layers += [nn.Linear(matrix.shape[1], matrix.shape[0]), nn.ReLU(inplace=True)]
    model = nn.Sequential(*layers[:-1])
    nn.utils.vector_to_parameters(flat, model.parameters())
    return flat, model
