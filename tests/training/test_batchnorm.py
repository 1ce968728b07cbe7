"""Fleets of Trainers in one process, on three classes. Skewed data gives each node one class."""

import numpy as np
import pytest

from moniqua._util.arrays import Batch
from moniqua.training.inference import Predictor
from moniqua.training.schedule import learning_rate
from moniqua.training.settings import TrainingSettings
from moniqua.training.trainer import Trainer
from moniqua.training.weights import with_weights

STEPS, WIDTH = 200, 16
SETTINGS = TrainingSettings()


@pytest.fixture
def make_net(make_model, random):
    def make(variance=1.0, momentum=0.9, bias=False):
        norm = ("BatchNormalization", "h n.scale n.bias n.mean n.var", "n", {"momentum": momentum})
        first = ("Gemm", "x w w.bias" if bias else "x w", "h")
        rows = [first, norm, ("Relu", "n", "r"), ("Gemm", "r v bias", "y")]
        starts = {"n.scale": 1, "n.bias": 0, "n.mean": 0, "n.var": variance} | ({"w.bias": 0} if bias else {})
        tensors = {name: np.full(WIDTH, start, "f") for name, start in starts.items()}
        tensors |= {
            "w": (4, WIDTH),
            "v": random.normal(0, 0.1, (WIDTH, 3)).astype("f"),
            "bias": np.zeros(3, "f"),
        }
        return make_model(rows, {"x": [4]}, [3], tensors)

    return make


def samples(random, count, mean, std):
    x = random.standard_normal((count, 4), np.float32)
    return x * np.float32(std) + np.float32(mean), x[:, :3].argmax(1)


class Fleet:
    """With `every`, nodes average their weights that often. Without, they average each step's gradients."""

    def __init__(self, model, seed=0, nodes=3, skewed=True, every=0, sizes=(32,), inputs=(2, 1)):
        self.model, self.random, self.every, self.sizes = model, np.random.default_rng(seed), every, sizes
        self.inputs = inputs  # their mean and standard deviation
        self.x, self.y = samples(self.random, 1500, *inputs)
        owners = self.y if skewed else np.arange(self.y.size) % nodes
        self.parts = [np.flatnonzero(owners == node) for node in range(nodes)]
        self.trainers, self.step = [self.start() for _ in range(nodes)], 0

    def start(self):
        return Trainer(self.model, SETTINGS, seed=0, provider="cpu", threads=1)

    def restart(self):
        for node, old in enumerate(self.trainers):
            self.trainers[node] = self.start()
            self.trainers[node].weights[:] = old.weights
            self.trainers[node].restore(old.state())

    def train(self, until):
        while self.step < until:
            self.step += 1
            for trainer, part in zip(self.trainers, self.parts, strict=True):
                rows = self.random.choice(part, self.random.choice(self.sizes))
                trainer.gradient(Batch({"x": self.x[rows]}, self.y[rows]), self.step / STEPS)
            if not self.every:
                average([trainer.outputs for trainer in self.trainers])
            for trainer in self.trainers:
                trainer.update(learning_rate(SETTINGS, self.step, 0, STEPS))
            if self.step % (self.every or 1) == 0:  # This also evens out the nodes' clipping.
                average([trainer.weights for trainer in self.trainers])
        return self

    def tensor(self, name):
        trainer = self.trainers[0]
        return next(tensor for tensor in trainer.layout if tensor.name == name).view(trainer.weights).copy()

    def statistics(self):
        return np.stack([self.tensor("n.mean"), self.tensor("n.var")])

    def worst_recall(self):
        trainer, (x, y) = self.trainers[0], samples(self.random, 3000, *self.inputs)
        scores = Predictor(with_weights(self.model, trainer.layout, trainer.weights), 1).run({"x": x})
        return min(np.mean(scores[y == label].argmax(1) == label) for label in range(3))


def average(arrays):
    mean = np.mean(arrays, axis=0, dtype=np.float64)
    for array in arrays:
        array[:] = mean


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("options", [{}, {"every": 4}, {"sizes": (8, 64)}], ids=str)
@pytest.mark.parametrize("momentum", [0.9, 0.99])
def test_the_export_knows_every_class_though_each_node_holds_one(make_net, momentum, options, seed):
    assert Fleet(make_net(momentum=momentum), seed, **options).train(STEPS).worst_recall() > 0.9


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("inputs", [(0, 0.01), (0.05, 0.02), (30, 1)], ids=str)
def test_freezing_does_not_blow_up_on_inputs_that_vary_little(make_net, inputs, seed):
    assert Fleet(make_net(bias=True), seed, inputs=inputs).train(STEPS).worst_recall() > 0.85


def test_skewed_statistics_are_pooled_with_the_variance_between_nodes_and_then_freeze(make_net):
    fleet = Fleet(make_net()).train(STEPS // 4)
    hidden, frozen, scale = fleet.x @ fleet.tensor("w"), fleet.statistics(), fleet.tensor("n.scale")
    within = np.mean([hidden[part].var(0) for part in fleet.parts], axis=0)
    assert np.mean(within / hidden.var(0)) < 0.85
    assert np.mean(frozen[1] / hidden.var(0)) == pytest.approx(1, abs=0.07)
    np.testing.assert_array_equal(fleet.train(STEPS // 2).statistics(), frozen)
    assert (fleet.tensor("n.scale") != scale).all()
    fleet.restart()
    np.testing.assert_array_equal(fleet.train(STEPS).statistics(), frozen)
    assert fleet.worst_recall() > 0.9


@pytest.mark.parametrize("variance", [1, 3], ids=["fresh", "pretrained"])
@pytest.mark.parametrize("options", [{"nodes": 1}, {}, {"every": 8}, {"sizes": (8, 64)}], ids=str)
def test_nothing_freezes_on_even_data_nor_after_a_restart(make_net, options, variance):
    fleet = Fleet(make_net(variance), skewed=False, **options).train(STEPS // 2)
    assert all(trainer.outputs[-2 * WIDTH :].all() for trainer in fleet.trainers)
    fleet.restart()
    fleet.train(STEPS)
    for trainer in fleet.trainers:
        trainer.gradient(Batch({"x": fleet.x[:32]}, fleet.y[:32]), 1.0)
        assert trainer.outputs[-2 * WIDTH :].all()


@pytest.mark.parametrize("every", [0, 2])
def test_a_pretrained_model_keeps_its_statistics_on_skewed_data(make_net, every):
    fleet = Fleet(make_net(variance=3), every=every)
    pretrained = fleet.statistics()
    np.testing.assert_allclose(fleet.train(STEPS // 5).statistics(), pretrained, atol=1e-4)
    assert fleet.train(STEPS).worst_recall() > 0.9
