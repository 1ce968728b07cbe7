"""Gradients on several threads, at sizes where the runtime really divides an operator's work."""

import numpy as np
import pytest

from autodiff.checker import BY_RUNTIME, check_gradient, floats, gradients, run
from autodiff.test_rules import INT, case
from moniqua.autodiff import Forms
from moniqua.training.selection import nchwc_block

THREADS = 3
IMAGE = (8, 16, 32, 32)


def repeated(limit, *shape):
    """Indices of which a few are very common, as tokens are."""
    return np.random.default_rng(0).zipf(1.3, shape) % limit


SMOOTH = [
    case("Gather", (2000, 128), repeated(2000, 64, 128)),
    case("Gather", (16, 50, 32), repeated(50, 600), axis=1),
    case("GatherElements", (50, 256), repeated(50, 1000, 256)),
    case("GatherElements", (256, 50), repeated(50, 256, 1000), axis=1),
    case("GatherND", (5, 4, 128), repeated(4, 4000, 2)),
    case("ScatterND", (20, 128), repeated(20, 4000, 1), (4000, 128), reduction="add"),
    case("ScatterElements", (20, 128), repeated(20, 2000, 128), (2000, 128), reduction="add"),
    *(case("Pad", IMAGE, INT([0, 0, 20, 9, 0, 0, 7, 20]), mode=mode) for mode in ("edge", "reflect", "wrap")),
    case("Slice", (512, 512), INT([-1]), INT([0]), INT([0]), INT([-2])),
    case("Resize", IMAGE, None, np.float32([1, 1, 2, 2]), mode="linear"),
    case("AveragePool", IMAGE, kernel_shape=[3, 3], strides=[2, 2]),
    case("Conv", IMAGE, (32, 16, 3, 3), (32,), pads=[1, 1, 1, 1], strides=[2, 2]),
    case("Conv", IMAGE, (16, 1, 3, 3), group=16),
    case("ConvTranspose", IMAGE, (16, 8, 3, 3), strides=[2, 2]),
    case("LayerNormalization", (512, 256), (256,), (256,)),
    case("MatMul", (8, 128, 64), (64, 128)),
    case("Mul", IMAGE, (16, 1, 1)),
    case("Softmax", (512, 256)),
]
# Central differences do not suit these at this size: some tie is always within a step.
KINKED = [
    case("MaxPool", IMAGE, kernel_shape=[3, 3], strides=[1, 1]),
    case("MaxPool", IMAGE, kernel_shape=[2, 2], strides=[2, 2]),
    case("TopK", (512, 256), INT([64]), outputs=2),
]


@pytest.mark.parametrize(("model", "feeds", "wanted"), SMOOTH)
def test_against_central_differences(model, feeds, wanted):
    check_gradient(model, feeds, wanted, open_axes=(0,), threads=THREADS, **BY_RUNTIME)


@pytest.mark.parametrize("blocked", [False, True], ids=["portable", "blocked"])
@pytest.mark.parametrize(("model", "feeds", "wanted"), SMOOTH + KINKED)
def test_threads_change_only_the_rounding(model, feeds, wanted, blocked):
    if len(model.graph.output) > 1:
        model.graph.output.pop()
    weights, forms = {"y0": floats(*run(model, feeds)[0].shape)}, Forms(nchwc_block() * blocked, IMAGE[0])
    alone, together = (gradients(model, feeds, wanted, weights, forms, (0,), n) for n in (1, THREADS))
    for found, expected in zip(together[0] + together[1], alone[0] + alone[1], strict=True):
        assert np.linalg.norm(found - expected) <= 1e-5 * np.linalg.norm(expected)
