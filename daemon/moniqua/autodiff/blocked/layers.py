"""The layers between convolutions, on blocked images: normalization, activations, sums and pooling."""

from math import prod

import numpy as np

from moniqua.autodiff.blocked.layout import (
    NCHWC,
    blocked_form,
    by_batch_size,
    channel_sums,
    correlate_channels,
    from_blocks,
    image,
    kernel,
    pad_axis,
)
from moniqua.autodiff.builder import Builder
from moniqua.autodiff.node import Node
from moniqua.autodiff.rules.elementwise import is_positive
from moniqua.autodiff.rules.normalization import Channels
from moniqua.autodiff.rules.pooling import route_to_first, tiles
from moniqua.autodiff.rules.window import Window
from moniqua.autodiff.table import Gradients


class BlockedChannels(Channels):
    """Each operation is one pass over the image: a scale and shift is a 1x1 depthwise convolution."""

    def __init__(self, b: Builder, x: str, blocked: str) -> None:
        super().__init__(b, blocked)
        self._channels, self._padded = b.sizes(x, 1)[0], b.sizes(blocked, 1)[0]

    def plain(self, y: str) -> str:
        return from_blocks(self.b, y, self._channels)

    def sum(self, x: str) -> str:
        return self._cut(channel_sums(self.b, x))

    def dot(self, x: str, y: str) -> str:
        b = self.b
        sums = by_batch_size(
            b, x, lambda batch: correlate_channels(b, x, y, batch), lambda: channel_sums(b, b.mul(x, y))
        )
        return self._cut(sums)

    def affine(self, x: str, scale: str = "", shift: str = "", plus: str = "") -> str:
        b = self.b
        scale = self._pad(scale) if scale else b.constant(np.ones(self._padded, np.float32))
        filters = b.reshape(scale, [self._padded, 1, 1, 1])
        return b.same_shape(
            kernel(b, "Conv", x, filters, shift and self._pad(shift), plus, group=self._padded), x
        )

    def _pad(self, vector: str) -> str:
        return pad_axis(self.b, vector, 0, self._channels, self._padded)

    def _cut(self, vector: str) -> str:
        vector = self.b.declare(vector, [self._padded])
        return self.b.slice(vector, 0, 0, self._channels) if self._padded > self._channels else vector


def channels_of(b: Builder, x: str) -> Channels:
    blocked = blocked_form(b, x)
    return BlockedChannels(b, x, blocked) if blocked else Channels(b, x)


def _plain_like(b: Builder, y: str, x: str) -> list[str]:
    return [from_blocks(b, y, b.sizes(x, 1)[0])]


def _open_conv(b: Builder, x: str) -> Node | None:
    """The convolution that gives `x`, if an addition or an activation can still be fused into it."""
    node = b.producers[x]
    while node.op == "Identity":
        node = b.producers[node.inputs[0]]
    return node if node.op == f"{NCHWC}.Conv" and not node.get("activation") else None


def activate(b: Builder, node: Node) -> list[str] | None:
    x = blocked_form(b, node.inputs[0])
    if x is None or any(bound and b.value(bound) is None for bound in node.inputs[1:]):
        return None
    return _plain_like(b, b.op(node.op, x, *node.inputs[1:], **node.attributes), node.inputs[0])


def relu(b: Builder, node: Node) -> list[str] | None:
    x = blocked_form(b, node.inputs[0])
    if x is None or (conv := _open_conv(b, x)) is None:
        return activate(b, node)
    y = b.same_shape(b.op(conv.op, *conv.inputs, activation="Relu", **conv.attributes), x)
    return _plain_like(
        b, b.with_gradient(y, [x], lambda grad: [b.mul(grad, is_positive(b, y))]), node.inputs[0]
    )


def combine(b: Builder, node: Node) -> list[str] | None:
    left, right = (blocked_form(b, x) for x in node.inputs)
    if left is None or right is None or b.shape(node.inputs[0]) != b.shape(node.inputs[1]):
        return None
    for first, second in ((left, right), (right, left)) if node.op == "Add" else ():
        if (conv := _open_conv(b, first)) and not conv.input(3):
            y = b.same_shape(b.op(conv.op, *conv.inputs[:2], conv.input(2), second, **conv.attributes), first)
            return _plain_like(
                b, b.with_gradient(y, [left, right], lambda grad: [grad, grad]), node.inputs[0]
            )
    return _plain_like(b, b.op(node.op, left, right), node.inputs[0])


def max_pool(b: Builder, node: Node) -> list[str] | None:
    plain, window = node.inputs[0], Window.of(b, node, node.get("kernel_shape"))
    x = blocked_form(b, plain)
    if len(node.outputs) > 1:
        return None
    if x is None or not tiles(b, window, x):
        return _max_pool_by_indices(b, node)
    channels, *sizes = b.sizes(x, 1)
    counts = [size // side for size, side in zip(sizes, window.kernel, strict=True)]
    priority = np.arange(prod(window.kernel), 0, -1, dtype=np.float32).reshape(*window.kernel, 1)
    pattern = np.tile(priority, (*counts, b.forms.nchwc_block)).reshape(-1)
    pattern = np.tile(pattern, channels // b.forms.nchwc_block).reshape(channels, *sizes)

    def pool(y: str) -> str:
        return image(
            b,
            kernel(b, "MaxPool", y, kernel_shape=window.kernel, strides=window.strides),
            x,
            [channels, *counts],
        )

    def enlarge(y: str) -> str:
        return b.same_shape(kernel(b, "Upsample", y, scales=[1, 1, *window.kernel]), x)

    # A ReLU commutes with the maximum, and has a fraction of the work when it comes second.
    source = b.pullbacks[x][1][0] if _is_rectified(b, x) else x
    best = pool(source)
    y = b.with_gradient(
        best, [source], lambda grad: [route_to_first(b, source, best, grad, pattern, pool, enlarge)]
    )
    return _plain_like(b, y if source == x else b.op("Relu", y), plain)


def _is_rectified(b: Builder, x: str) -> bool:
    return x in b.pullbacks and b.producers[b.producers[x].inputs[0]].get("activation") == "Relu"


def _max_pool_by_indices(b: Builder, node: Node) -> list[str]:
    """MaxPool with the indices of its maxima, which the CPU provider can return."""
    x = node.inputs[0]
    y, places = b.ops(2, "MaxPool", x, **node.attributes | {"storage_order": 0})

    def pullback(grad: str) -> Gradients:
        flat = (b.reshape(part, [-1]) for part in (b.zeros_like(x), places, grad))
        return [b.reshape_like(b.op("ScatterElements", *flat, reduction="add"), x)]

    return [b.with_gradient(y, [x], pullback)]
