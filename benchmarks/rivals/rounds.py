"""Local SGD: nodes train apart and average their weights in rounds."""

from typing import Protocol

import torch
from torch import Tensor

from benchmarks.rivals.learner import Learner
from benchmarks.rivals.orders import Recipe


class Averager(Protocol):
    def prepare(self) -> None:
        """Do what a round can do before the weights are known."""

    def mean(self, weights: Tensor) -> Tensor:
        """Make a round, and return the mean of all nodes' weights."""


class OuterStep:
    """Momentum on the rounds' mean moves, as in FedAvgM and SlowMo. It helps where the nodes' data differ."""

    def __init__(self, recipe: Recipe, weights: Tensor) -> None:
        self._recipe = recipe
        self._weights, self._velocity = weights.clone(), torch.zeros_like(weights)

    def __call__(self, mean: Tensor) -> Tensor:
        if (self._recipe.outer_rate, self._recipe.outer_momentum) == (1, 0):
            return mean
        self._velocity.mul_(self._recipe.outer_momentum).add_(mean - self._weights)
        return self._weights.add_(self._velocity, alpha=self._recipe.outer_rate)


def train_in_rounds(learner: Learner, averager: Averager) -> None:
    recipe = learner.orders.recipe
    outer_step = OuterStep(recipe, learner.weights)
    for boundary in (*range(recipe.period, recipe.steps, recipe.period), recipe.steps):
        averager.prepare()
        learner.train(boundary - learner.steps)
        learner.weights.copy_(outer_step(averager.mean(learner.weights)))
        learner.record(learner.weights, boundary)
