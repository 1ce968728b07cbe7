"""Pooling in standard operators. None of it needs MaxPool's indices, which WebGPU lacks."""

from collections.abc import Callable
from functools import partial
from math import inf, prod

import numpy as np

from moniqua._util.arrays import Array
from moniqua.autodiff.builder import Builder
from moniqua.autodiff.node import Node
from moniqua.autodiff.rules.window import Window
from moniqua.autodiff.table import Gradients, lowering, rule


def _planes(b: Builder, x: str) -> str:
    """Reshape so that each channel of each sample is a sample of its own."""
    return b.reshape(x, [-1, 1, *b.dims(x)[2:]])


def tiles(b: Builder, window: Window, x: str) -> bool:
    """Whether the windows cover an image exactly once."""
    plain = window.kernel == window.strides == window.spans and not any(window.before + window.after)
    sizes = b.shape(x)[2:]
    return (
        plain and len(sizes) == 2 and all(n and n % k == 0 for n, k in zip(sizes, window.kernel, strict=True))
    )


def _enlarge(b: Builder, window: Window, x: str) -> str:
    scales = np.array([1, 1, *window.kernel], np.float32)
    return b.op("Resize", x, "", scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor")


@lowering("GlobalAveragePool", "GlobalMaxPool")
def global_pool(b: Builder, node: Node) -> list[str]:
    x = node.inputs[0]
    return [b.op("ReduceMax" if node.op == "GlobalMaxPool" else "ReduceMean", x, list(range(2, b.rank(x))))]


@rule("AveragePool")
def average_pool(b: Builder, node: Node, grad: str) -> Gradients:
    x, window = node.inputs[0], Window.of(b, node, node.get("kernel_shape"))
    if tiles(b, window, x):
        return [_enlarge(b, window, b.mul(grad, 1 / prod(window.kernel)))]
    # Each window's divisor depends on the padding: compare its mean and its sum over an image of ones.
    kernel = np.ones([1, 1, *window.kernel], np.float32)
    ones = b.op("Expand", 1.0, b.vector([1, 1, *b.dims(x)[2:]]))
    inside = b.op("Sum", *window.taps(b, window.pad(b, ones, extra=max(window.strides)), grad))
    share = b.div(b.op("AveragePool", ones, **node.attributes), b.op("Max", inside, 1.0))
    return [b.reshape_like(window.spread(b, _planes(b, b.mul(grad, share)), kernel, x), x)]


def route_to_first(
    b: Builder,
    x: str,
    best: str,
    grad: str,
    pattern: Array,
    pool: Callable[[str], str],
    enlarge: Callable[[str], str],
) -> str:
    """MaxPool's gradient if the windows tile `x`. `pattern` gives a window's places falling priorities."""
    first = pool(b.mul(b.to_float(b.op("Equal", x, enlarge(best))), pattern))
    return b.mul(b.to_float(b.op("Equal", enlarge(first), pattern)), enlarge(grad))


@rule("MaxPool")
def max_pool(b: Builder, node: Node, grad: str) -> Gradients:
    """Where values tie, as they do over a blank background, the first one takes the gradient."""
    x, window = node.inputs[0], Window.of(b, node, node.get("kernel_shape"))
    count = prod(window.kernel)
    priority = np.arange(count, 0, -1, dtype=np.float32)
    if tiles(b, window, x):
        pattern = np.tile(priority.reshape(window.kernel), np.array(b.sizes(x, 2)) // window.kernel)
        pool = partial(b.op, "MaxPool", kernel_shape=window.kernel, strides=window.strides)
        return [route_to_first(b, x, node.output, grad, pattern, pool, partial(_enlarge, b, window))]
    taps = window.taps(b, window.pad(b, _planes(b, x), -inf, extra=max(window.strides)), grad)
    pattern = priority.reshape(-1, *[1] * len(window.axes))
    winners = b.op("Equal", b.op("Concat", *taps, axis=1), _planes(b, node.output))
    first = b.op("ReduceMax", b.mul(b.to_float(winners), pattern), [1])
    routed = b.mul(b.to_float(b.op("Equal", first, pattern)), _planes(b, grad))
    places = np.eye(count, dtype=np.float32).reshape(count, 1, *window.kernel)
    return [b.reshape_like(window.spread(b, routed, places, x), x)]
