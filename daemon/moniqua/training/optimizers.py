"""SGD with Nesterov momentum and AdamW, as PyTorch defines them, each in one pass over flat buffers.

An update only ever adds to the weights, so whatever gossip added since the gradient was taken stays.
"""

from collections.abc import Mapping
from math import sqrt

import numpy as np

from moniqua._util.arrays import Array, Floats, aligned_zeros
from moniqua._util.jit import fast_kernel, kernel
from moniqua.errors import MoniquaError
from moniqua.training.denormals import FlushedDenormals
from moniqua.training.settings import TrainingSettings

_BETA2 = 0.999
_EPSILON = 1e-8
_NO_VARIANCE = np.zeros(0, np.float32)
_NORM_CHUNK = 4096  # values summed in float32 before the sum joins a float64 total


class Optimizer:
    def __init__(self, settings: TrainingSettings, size: int) -> None:
        self._settings = settings
        moments = ("momentum", "variance") if settings.optimizer == "adamw" else ("momentum",)
        self._state: dict[str, Array] = {name: aligned_zeros(size) for name in moments}
        self._state["updates"] = np.zeros(1, np.int64)
        # Load the kernels now, and not while the fleet trains without this node or waits for its lock.
        self.update(aligned_zeros(0), aligned_zeros(0), length(aligned_zeros(0)), 0.0)
        self._state["updates"].fill(0)

    def state(self) -> dict[str, Array]:
        """The live buffers, not copies."""
        return dict(self._state)

    @property
    def adaptive(self) -> bool:
        return "variance" in self._state

    @property
    def velocity(self) -> Floats | None:
        """SGD's live momentum. The next step moves the weights by about minus the rate times this."""
        sgd = self._settings.optimizer == "sgd" and self._settings.momentum
        return self._state["momentum"] if sgd else None

    def restore(self, state: Mapping[str, Array]) -> None:
        shapes = {name: buffer.shape for name, buffer in self._state.items()}
        if {name: buffer.shape for name, buffer in state.items()} != shapes:
            raise MoniquaError("The saved optimizer state is another job's. Start with a new --state folder.")
        for name, buffer in self._state.items():
            buffer[...] = state[name]

    def reset(self) -> None:
        for buffer in self._state.values():
            buffer.fill(0)

    def update(self, weights: Floats, gradient: Floats, norm: float, rate: float) -> None:
        """Take one step. `norm` is the gradient's length, for clipping."""
        with FlushedDenormals():
            _fused_descend(weights, gradient, 0, *self.next_step(norm, rate))

    def next_step(self, norm: float, rate: float) -> tuple[Floats, Floats, Floats]:
        """Count a step, and return the last three arguments of `descend` for it."""
        settings, state = self._settings, self._state
        clip = settings.clip_norm / norm if 0 < settings.clip_norm < norm else 1.0
        if settings.optimizer == "sgd":
            factors = clip, settings.momentum, settings.weight_decay, rate, 0.0
            return state["momentum"], _NO_VARIANCE, np.array(factors, np.float32)
        state["updates"] += 1
        updates = int(state["updates"][0])
        unbias = sqrt(1 - _BETA2**updates)
        step = rate * unbias / (1 - settings.momentum**updates)
        factors = clip, 1 - settings.momentum, rate * settings.weight_decay, step, _EPSILON * unbias
        return state["momentum"], state["variance"], np.array(factors, np.float32)


@fast_kernel
def length(values: Floats) -> float:
    total = 0.0
    for start in range(0, values.size, _NORM_CHUNK):
        chunk = values[start : start + _NORM_CHUNK]
        squares = np.float32(0)
        for i in range(chunk.size):
            squares += chunk[i] * chunk[i]
        total += float(squares)
    return sqrt(total)


def _descend(
    weights: Floats, gradient: Floats, start: int, momentum: Floats, variance: Floats, factors: Floats
) -> None:
    """Update the weights from `start` on, as far as `gradient` reaches."""
    clip, beta, decay, step, epsilon = factors[0], factors[1], factors[2], factors[3], factors[4]
    weights, momentum = weights[start:], momentum[start:]
    if not variance.size:
        for i in range(gradient.size):
            slope = clip * gradient[i] + decay * weights[i]
            velocity = beta * momentum[i] + slope
            momentum[i] = velocity
            weights[i] -= step * (slope + beta * velocity)
        return
    variance = variance[start:]
    for i in range(gradient.size):
        slope = clip * gradient[i]
        mean = momentum[i] + beta * (slope - momentum[i])
        square = variance[i] + np.float32(1 - _BETA2) * (slope * slope - variance[i])
        momentum[i], variance[i] = mean, square
        weights[i] -= decay * weights[i] + step * mean / (np.sqrt(square) + epsilon)


# A group's nodes must keep the same weights on any CPU, so they use strict arithmetic.
descend, _fused_descend = kernel(_descend), fast_kernel(_descend)
