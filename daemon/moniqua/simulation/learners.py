"""A stand-in for a model and its data, which is cheap enough for fleets of a thousand."""

import numpy as np

from moniqua._util.arrays import Batch, Floats, Layout, trained_size
from moniqua.training.optimizers import Optimizer, length
from moniqua.training.settings import TrainingSettings

NO_BATCH = Batch({}, np.zeros(0))


class Quadratic:
    """Descends a noisy quadratic with the real optimizer. Its optimum stands for one device's data."""

    def __init__(
        self,
        layout: Layout,
        weights: Floats,
        settings: TrainingSettings,
        optimum: Floats,
        noise: float,
        rng: np.random.Generator,
        curvature: Floats | np.float32 | None = None,
    ) -> None:
        self.layout, self.weights = layout, weights.copy()
        self._trained = trained_size(layout)
        self.optimizer = Optimizer(settings, self._trained)
        self.outputs = np.zeros_like(weights)  # It holds the gradient, and then the statistics' changes.
        self._optimum, self._noise, self._rng = optimum, np.float32(noise), rng
        self._curvature = np.float32(1) if curvature is None else curvature

    def gradient(self, batch: Batch, progress: float = 0) -> float:
        return self.gradient_at(self.weights)

    def gradient_at(self, weights: Floats) -> float:
        offset = weights - self._optimum
        noise = self._noise * self._rng.standard_normal(offset.size, np.float32)
        self.outputs[:] = self._curvature * offset - noise
        self.outputs[self._trained :] = -0.1 * offset[self._trained :]
        return length(offset) ** 2 / offset.size

    def update(self, rate: float) -> None:
        gradient = self.outputs[: self._trained]
        self.optimizer.update(self.weights[: self._trained], gradient, length(gradient), rate)
        self.weights[self._trained :] += self.outputs[self._trained :]
