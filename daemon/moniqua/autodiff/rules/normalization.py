"""Batch, layer, group, instance and RMS normalization."""

import numpy as np

from moniqua.autodiff.backward import unbroadcast
from moniqua.autodiff.builder import Builder, Operand
from moniqua.autodiff.node import Node
from moniqua.autodiff.table import Gradients, lowering, rule


def inverse_deviation(b: Builder, node: Node, variance: str) -> str:
    return b.op("Reciprocal", b.op("Sqrt", b.add(variance, node.get("epsilon", 1e-5))))


class Channels:
    """Per-channel arithmetic on values that are laid out like `x`, which is (batch, channels, ...)."""

    def __init__(self, b: Builder, x: str) -> None:
        self.b, self.x, self._rank = b, x, b.rank(x)
        self.count = b.count(x, [0, *range(2, self._rank)])

    def plain(self, y: str) -> str:
        """`y` in ONNX's own layout."""
        return y

    def sum(self, x: str) -> str:
        return self.b.sum(self.b.sum(x, range(2, self._rank)), [0])

    def dot(self, x: str, y: str) -> str:
        return self.sum(self.b.mul(x, y))

    def affine(self, x: str, scale: str = "", shift: str = "", plus: str = "") -> str:
        """x * scale + shift + plus, where `scale` and `shift` hold one number a channel."""
        b, column = self.b, [-1] + [1] * (self._rank - 2)
        y = b.mul(x, b.reshape(scale, column)) if scale else x
        y = b.add(y, b.reshape(shift, column)) if shift else y
        return b.same_shape(b.add(y, plus) if plus else y, x)


def normalize_batch(
    channels: Channels, node: Node, old_mean: str, old_variance: str, frozen: Operand = 0.0
) -> tuple[str, str, str]:
    """BatchNorm in training: its output, and the next running mean and variance.

    If the scalar `frozen` is 1 and not 0, the output and its gradients are those of inference mode.
    """
    b, x, (scale, bias) = channels.b, channels.x, node.inputs[1:3]
    live = b.sub(1.0, frozen)

    def choose(of_batch: str, running: str) -> str:
        return b.add(b.mul(of_batch, live), b.mul(running, frozen))

    mean = b.div(channels.sum(x), channels.count)
    centred = channels.affine(x, shift=b.op("Neg", mean))  # E[x^2] - mean^2 would cancel in float32.
    squares = channels.dot(centred, centred)
    # Quantized averaging can push a small running variance below zero.
    inverse = inverse_deviation(b, node, choose(b.div(squares, channels.count), b.op("Abs", node.inputs[4])))
    gain, offset = b.mul(scale, inverse), b.mul(b.sub(mean, node.inputs[3]), frozen)

    def pullback(grad: str) -> Gradients:
        to_bias = channels.sum(grad)
        to_scale = b.mul(b.add(channels.dot(grad, centred), b.mul(to_bias, offset)), inverse)
        share = b.div(b.mul(gain, b.op("Neg", live)), channels.count)
        by_statistics = channels.affine(
            centred, b.mul(b.mul(to_scale, inverse), share), b.mul(to_bias, share)
        )
        return [channels.affine(grad, gain, plus=by_statistics), to_scale, to_bias]

    def blend(old: str, new: str) -> str:
        return b.add(old, b.mul(b.sub(new, old), 1.0 - node.get("momentum", 0.9)))

    output = channels.affine(centred, gain, b.add(bias, b.mul(offset, gain)))
    output = b.with_gradient(output, [x, scale, bias], pullback)
    unbiased = b.div(squares, b.op("Max", b.sub(channels.count, 1.0), 1.0))  # as PyTorch keeps it
    return channels.plain(output), blend(old_mean, mean), blend(old_variance, unbiased)


def normalize_by_statistics(channels: Channels, node: Node) -> str:
    """BatchNorm in inference mode, which is how a frozen layer runs in training too."""
    b, x, (scale, bias, mean, variance) = channels.b, channels.x, node.inputs[1:]
    gain = b.mul(scale, inverse_deviation(b, node, variance))
    shift = b.sub(bias, b.mul(mean, gain))

    def pullback(grad: str) -> Gradients:
        return [channels.affine(grad, gain), channels.dot(grad, x), channels.sum(grad)]

    return channels.plain(b.with_gradient(channels.affine(x, gain, shift), [x, gain, shift], pullback))


def _last_axes(b: Builder, node: Node) -> list[int]:
    axis = node.get("axis", -1)
    return list(range(axis if axis < 0 else axis - b.rank(node.inputs[0]), 0))


@rule("LayerNormalization")
def layer_norm(b: Builder, node: Node, grad: str) -> Gradients:
    x, scale, bias = node.inputs[0], node.inputs[1], node.input(2)
    axes = _last_axes(b, node)
    axis = axes[0]
    ones = b.op("Expand", 1.0, b.vector(b.dims(x)[axis:]) if b.has_shape(x) else b.op("Shape", x, start=axis))
    normal, _, inverse = b.ops(3, "LayerNormalization", x, ones, axis=axis, epsilon=node.get("epsilon"))
    scaled = b.mul(grad, scale)
    along = b.mul(normal, b.op("ReduceMean", b.mul(scaled, normal), axes))
    return [
        b.mul(b.sub(b.sub(scaled, b.op("ReduceMean", scaled, axes)), along), inverse),
        unbroadcast(b, b.mul(grad, normal), x, scale),
        bias and unbroadcast(b, grad, x, bias),
    ]


@lowering("InstanceNormalization", "GroupNormalization")
def group_norm(b: Builder, node: Node) -> list[str]:
    x, scale, bias = node.inputs
    groups = node.get("num_groups") or b.sizes(scale)[0]
    grouped = b.op("Reshape", x, [0, groups, -1])
    ones = b.op("Expand", np.ones(1, np.float32), b.vector([b.dim(grouped, 2)]))
    normal = b.op("LayerNormalization", grouped, ones, epsilon=node.get("epsilon"))
    like = grouped if b.sizes(scale) == [groups] else x  # before opset 21 a group has one scale
    return [b.reshape_like(Channels(b, like).affine(b.reshape_like(normal, like), scale, bias), x)]


@lowering("RMSNormalization")
def rms_norm(b: Builder, node: Node) -> list[str]:
    x, scale = node.inputs
    axes = _last_axes(b, node)
    return [b.mul(b.mul(x, inverse_deviation(b, node, b.op("ReduceMean", b.mul(x, x), axes))), scale)]
