"""Built-in models for sensor data: an autoencoder, and a forecaster that follows a drifting level."""

from collections.abc import Sequence
from math import prod

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto

from moniqua._util.arrays import Array
from moniqua.training import builtin

AUTOENCODER = "autoencoder"
_WIDTH = 128
_MOST_CODE = 64
_EXPLAINED = 0.9  # The code has as many numbers as it takes principal components to explain this much.
_MOST_DECOMPOSED = 1 << 18  # values


def code_size(x: Array) -> int:
    """The narrowest layer's width, for standardized samples. A wider one would copy anomalies too."""
    flat = x.reshape(len(x), -1)
    flat = flat[: max(4 * _MOST_CODE, _MOST_DECOMPOSED // flat.shape[1])]
    energy = np.cumsum(np.linalg.svd(flat - flat.mean(axis=0), compute_uv=False) ** 2)
    needed = int(np.searchsorted(energy, _EXPLAINED * energy[-1])) + 1
    return max(1, min(needed, 2 * flat.shape[1] // 3, _MOST_CODE))


def autoencoder(
    name: str, shape: Sequence[int], code: int, seed: int, mean: ArrayLike, std: ArrayLike
) -> tuple[ModelProto, list[int]]:
    """A model from samples as they stand in the files to the same, and the widths of its hidden layers.

    They use tanh, which cannot follow a value far outside the training range, so such a value scores high.
    """
    features = prod(shape)
    widths = list(builtin.widths(name, features)) if name.startswith("mlp:") else [_WIDTH]
    if not name.startswith("mlp:") or min(widths) >= features:
        widths = [*widths, code, *widths[::-1]]
    net = builtin.Net(seed)
    x = net.op("Flatten", net.scale("x", mean, std))
    for index, (before, width) in enumerate(zip([features, *widths], widths, strict=False), 1):
        x = net.dense(f"dense{index}", x, before, width)
        x = x if len(widths) > 1 and width == min(widths) < max(widths) else net.op("Tanh", x)
    x = net.op("Reshape", net.dense("head", x, widths[-1], features), net.constant([0, *shape], np.int64))
    net.op("Add", net.op("Mul", x, net.constant(std)), net.constant(mean))
    return net.model(AUTOENCODER, shape, "reconstruction", shape), widths


def follow_level(model: ModelProto, centred: Array, sources: Array, added: Array) -> None:
    """Make a built-in model of windows predict a change, and not a level.

    Each `centred` column is taken relative to the window's last row. Each output that is `added` has the last
    value of its column among `sources` added to it.
    """
    graph, net = model.graph, builtin.Net(0, prefix="level_")
    last = net.op("Gather", "x", net.constant([-1], np.int64), axis=1)
    relative = net.op("Sub", "x", net.op("Mul", last, net.constant(centred)))
    level = net.op("Gather", net.op("Flatten", last), net.constant(sources, np.int64), axis=1)
    level = net.op("Mul", level, net.constant(added))
    before, output = len(net.nodes), graph.output[0].name
    net.op("Add", "change", level)
    net.nodes[-1].output[0] = output
    for node in graph.node:
        node.input[:] = [relative if name == "x" else name for name in node.input]
        node.output[:] = ["change" if name == output else name for name in node.output]
    for node in reversed(net.nodes[:before]):
        graph.node.insert(0, node)
    graph.node.extend(net.nodes[before:])
