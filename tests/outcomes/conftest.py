"""These tests judge a fleet by its export, on data that is sorted by label, since mixed data hides faults."""

import pytest
from testbed.household import household
from testbed.lab import TRAINING_IMAGES
from testbed.skewed import FOUR, Samples, fashion

import moniqua
from moniqua.data.digits import write_digits


class Standard:
    """What an undisturbed job scores on Fashion-MNIST. Runs differ, so it takes the middle of three."""

    steps = 1200

    def __init__(self, folder):
        self.train, self.test = fashion()
        scores = [self._run(folder / name) for name in "123"]
        self.score = sorted(scores, key=lambda score: score.accuracy)[1]
        assert self.score.accuracy > 0.82

    def _run(self, folder):
        with household(folder) as home:
            home.init(self.train, "gossip.min_nodes=4", steps=self.steps)
            home.start_all(self.train.by_class(FOUR))
            home.end()
            return self.measure(home["a"].export())

    def measure(self, model):
        return moniqua.evaluate(model, tuple(self.test))

    def check(self, model, points=2):
        """A class that was unlearned loses far more recall than this allows."""
        score = self.measure(model)
        print(f"{score.accuracy:.1%}, against {self.score.accuracy:.1%} undisturbed")
        assert score.accuracy > self.score.accuracy - points / 100
        losses = [usual - now for usual, now in zip(self.score.recall, score.recall, strict=True)]
        assert max(losses) < points / 10, losses


@pytest.fixture(scope="session")
def standard(tmp_path_factory):
    if not TRAINING_IMAGES.exists():
        pytest.skip("needs Fashion-MNIST")
    return Standard(tmp_path_factory.mktemp("standard"))


@pytest.fixture
def home(tmp_path):
    with household(tmp_path) as home:
        yield home


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """The samples to train on, and those to test with."""
    return [*map(Samples.load, write_digits(tmp_path_factory.mktemp("digits")))]
