"""The blocked CPU forms, against central differences and against the portable graph."""

import numpy as np
import pytest
from onnx.helper import make_node

from autodiff.checker import check_gradient, gradients, make_model, node_model, run, step_on
from moniqua.autodiff import Forms, parameters, write_back
from moniqua.training import builtin
from moniqua.training.selection import nchwc_block

pytestmark = pytest.mark.skipif(not nchwc_block(), reason="this CPU has no blocked kernels")


def fast(batch):
    return Forms(nchwc_block(), batch)


@pytest.mark.parametrize("batch", [8, 3], ids=["usual batch", "short batch"])
@pytest.mark.parametrize(
    ("image", "weights", "attributes"),
    [
        ((3, 10, 9), (20, 3, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((1, 19, 20), (5, 1, 7, 7), {"pads": [3, 3, 3, 3], "strides": [2, 2]}),
        ((16, 9, 8), (16, 16, 3, 3), {"pads": [1, 1, 1, 1]}),
        ((18, 17, 20), (33, 18, 3, 2), {"pads": [1, 0, 0, 1], "strides": [2, 2]}),
        ((18, 10, 11), (7, 18, 3, 3), {"pads": [2, 3, 2, 1], "dilations": [2, 3]}),
        ((32, 16, 17), (24, 32, 1, 1), {"strides": [2, 2]}),
        ((24, 4, 3), (40, 24, 1, 1), {}),
        ((20, 5, 6), (16, 20, 3, 3), {"pads": [1, 1, 1, 1], "strides": [2, 1]}),
        ((3, 28, 26), (4, 3, 3, 3), {"strides": [3, 3]}),
        ((20, 6, 7), (20, 1, 3, 3), {"group": 20, "pads": [1, 1, 1, 1], "strides": [2, 2]}),
        ((6, 7, 7), (6, 1, 3, 5), {"group": 6, "pads": [2, 2, 2, 2], "dilations": [2, 1]}),
        ((6, 8, 9), (6, 1, 3, 3), {"group": 6, "strides": [2, 3]}),
    ],
)
def test_convolution(image, weights, attributes, batch):
    model, feeds, wanted = node_model("Conv", (batch, *image), weights, weights[:1], **attributes)
    check_gradient(model, feeds, wanted, forms=fast(8), open_axes=(0,))


@pytest.mark.parametrize("training", [0, 1])
def test_layers_between_convolutions(training):
    rng = np.random.default_rng(0)
    shapes = {"x": (2, 3, 4, 4), "w": (6, 3, 1, 1), "v": (6, 6, 1, 1), "scale": (6,), "bias": (6,)}
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    constants = {"mean": np.float32([1] * 6), "var": np.float32([2] * 6), "top": np.float32(1)}
    norm = ["a", "scale", "bias", "mean", "var"], ["b", "m", "s"][: 1 + 2 * training]
    nodes = [
        make_node("Conv", ["x", "w"], ["a"]),
        make_node("BatchNormalization", *norm, training_mode=training),
        make_node("Sigmoid", ["b"], ["c"]),  # puts 0.5 in the padding channels
        make_node("Conv", ["c", "v"], ["d"]),
        make_node("Add", ["b", "d"], ["e"]),
        make_node("Relu", ["e"], ["f"]),
        make_node("MaxPool", ["f"], ["g"], kernel_shape=[2, 2], strides=[2, 2]),
        make_node("Clip", ["g", "", "top"], ["h"]),
        make_node("Mul", ["h", "g"], ["y"]),
    ]
    model, weights = make_model(nodes, feeds, constants), {"y": rng.standard_normal((2, 6, 2, 2))}
    portable, blocked = (gradients(model, feeds, list(feeds), weights, forms) for forms in (Forms(), fast(2)))
    for found, expected in zip(blocked[0] + blocked[1], portable[0] + portable[1], strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("blocked", [False, True])
def test_batch_norms_that_freeze_in_training_have_the_gradients_of_inference_mode(blocked):
    rng, model = np.random.default_rng(0), builtin.build("resnet20", (3, 8, 8), 4, seed=0)
    statistics = parameters(model).statistics
    model = write_back(model, {name: rng.uniform(0.2, 1, s.shape) for name, s in statistics.items()})
    x, forms = {"x": rng.standard_normal((4, 3, 8, 8), np.float32)}, fast(4) if blocked else Forms()
    switched, fixed = step_on(model, x, frozen=True, forms=forms), step_on(model, x, freeze=["*running*"])
    assert switched.loss == pytest.approx((run(model, x)[0] ** 2).sum() / 2, rel=1e-4)
    assert switched.gradients.keys() == fixed.gradients.keys() and not fixed.statistics
    for tensor, expected in fixed.gradients.items():
        assert np.linalg.norm(switched.gradients[tensor] - expected) <= 1e-3 * np.linalg.norm(expected), (
            tensor
        )


@pytest.mark.parametrize(("name", "sample"), [("cnn", (1, 12, 12)), ("resnet20", (3, 8, 8))])
def test_built_in_models_stay_blocked(name, sample):
    model = builtin.build(name, sample, 4, seed=0)
    x = np.random.default_rng(0).standard_normal((4, *sample), np.float32)
    x[:, :, :4] = 0  # a blank background, where pooling ties
    portable, blocked = (step_on(model, {"x": x}, forms=forms) for forms in (Forms(), fast(4)))
    assert all(node.domain for node in blocked.graph.model.graph.node if node.op_type == "Conv")
    for tensor, expected in (portable.gradients | portable.statistics).items():
        found = (blocked.gradients | blocked.statistics)[tensor]
        assert np.linalg.norm(found - expected) <= 1e-3 * np.linalg.norm(expected) + 1e-6, tensor
