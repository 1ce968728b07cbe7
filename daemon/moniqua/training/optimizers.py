"""SGD with Nesterov momentum and AdamW, as PyTorch defines them, each in one pass over flat buffers.

An update only ever adds to the weights, so whatever gossip added since the gradient was taken stays.
"""

from collections.abc import Mapping
from math import sqrt

import numpy as np

from moniqua._util.arrays import Array, Floats, aligned_zeros
from moniqua._util.jit import fast_kernel
from moniqua.errors import MoniquaError
from moniqua.training.denormals import FlushedDenormals
from moniqua.training.settings import TrainingSettings

_BETA2 = 0.999
_EPSILON = 1e-8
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
        settings, state = self._settings, self._state
        clip = settings.clip_norm / norm if 0 < settings.clip_norm < norm else 1.0
        common = (weights, gradient, state["momentum"], clip, settings.momentum, settings.weight_decay, rate)
        with FlushedDenormals():
            if settings.optimizer == "sgd":
                _sgd(*common)
            else:
                state["updates"] += 1
                _adamw(*common, state["variance"], int(state["updates"][0]))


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


@fast_kernel
def _sgd(
    weights: Floats, gradient: Floats, momentum: Floats, clip: float, beta: float, decay: float, rate: float
) -> None:
    shrink, keep, pull, step = np.float32(clip), np.float32(beta), np.float32(decay), np.float32(rate)
    for i in range(weights.size):
        slope = shrink * gradient[i] + pull * weights[i]
        velocity = keep * momentum[i] + slope
        momentum[i] = velocity
        weights[i] -= step * (slope + keep * velocity)


@fast_kernel
def _adamw(
    weights: Floats,
    gradient: Floats,
    momentum: Floats,
    clip: float,
    beta: float,
    decay: float,
    rate: float,
    variance: Floats,
    updates: int,
) -> None:
    shrink, pull = np.float32(clip), np.float32(rate * decay)
    gain1, gain2 = np.float32(1 - beta), np.float32(1 - _BETA2)
    unbias = sqrt(1 - _BETA2**updates)
    step, epsilon = np.float32(rate * unbias / (1 - beta**updates)), np.float32(_EPSILON * unbias)
    for i in range(weights.size):
        slope = shrink * gradient[i]
        mean = momentum[i] + gain1 * (slope - momentum[i])
        square = variance[i] + gain2 * (slope * slope - variance[i])
        momentum[i], variance[i] = mean, square
        weights[i] -= pull * weights[i] + step * mean / (np.sqrt(square) + epsilon)
