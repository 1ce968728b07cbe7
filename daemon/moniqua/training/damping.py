"""Keeps the layers before a frozen BatchNorm stable.

A live BatchNorm cancels any shift of its input. A frozen one multiplies the shift by its gain, which is large
if the input varies little. A learning rate that suited the live layer can then blow up the layer before it.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto

from moniqua._util.arrays import Floats, Layout, Tensor
from moniqua.autodiff import Norm
from moniqua.training.optimizers import length

# A step in the layer before may shift a BatchNorm's output this many times as far as a step in its own bias.
_LIMIT = 100
_VIEWS = ("Identity", "Transpose", "Reshape", "Unsqueeze")
_TINY = 1e-5


class _Feed(NamedTuple):
    """A BatchNorm's tensors, and those of the layer that feeds it."""

    scale: Tensor | None  # It is None if it does not train.
    mean: Tensor
    variance: Tensor
    weights: Tensor | None
    biases: list[Tensor]


class Damping:
    """Scales down the gradients that a frozen BatchNorm amplifies.

    The factors follow from the weights alone. So all nodes use the same, and no node's data counts for less.
    """

    def __init__(self, model: ModelProto, norms: Sequence[Norm], layout: Layout) -> None:
        self._feeds = list(_feeds(model, {norm.mean for norm in norms}, {t.name: t for t in layout}))

    def apply(self, values: Floats, gradients: Floats) -> None:
        for feed in self._feeds:
            scale = feed.scale.view(values) if feed.scale else 1
            squared_gains = np.square(scale) / (np.abs(feed.variance.view(values)) + _TINY)
            offsets = feed.mean.view(values).astype(np.float64)
            for bias in feed.biases:
                offsets -= bias.view(values).ravel()
                bias.view(gradients).reshape(-1)[:] /= np.maximum(squared_gains, 1)
            if feed.weights:
                # The squared length of the layer's mean input shows in how far it moves the channels' means.
                mean_square = length(feed.weights.view(values).ravel()) ** 2 / feed.weights.size
                reach = np.median(squared_gains) * np.square(offsets).mean() / max(mean_square, 1e-30)
                if reach > _LIMIT:
                    feed.weights.view(gradients)[...] *= np.float32(_LIMIT / reach)


def _feeds(model: ModelProto, means: set[str], tensors: Mapping[str, Tensor]) -> Iterator[_Feed]:
    producers = {name: node for node in model.graph.node for name in node.output}

    def stored(name: str) -> Tensor | None:
        while name in producers and producers[name].op_type in _VIEWS:
            name = producers[name].input[0]
        return tensors.get(name)

    def upstream(node: NodeProto) -> Iterator[Tensor]:
        """The trained tensors on the way back to the previous BatchNorm, or to the model's input."""
        while name := next((name for name in node.input if name in producers and not stored(name)), None):
            if (node := producers[name]).op_type == "BatchNormalization":
                return
            found = [tensor for tensor in map(stored, node.input) if tensor and tensor.trained]
            yield from sorted(found, key=lambda tensor: tensor.size)

    for node in model.graph.node:
        if node.op_type != "BatchNormalization":
            continue
        scale, _, mean, variance = map(stored, node.input[1:])
        if mean and variance and mean.name in means:
            biases, weights = [], None
            for tensor in upstream(node):
                if tensor.size != mean.size or max(tensor.shape, default=1) != mean.size:
                    weights = tensor
                    break
                biases.append(tensor)
            yield _Feed(scale, mean, variance, weights, biases)
