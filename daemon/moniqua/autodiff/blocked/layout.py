"""Moving images in and out of blocks, and sums over them.

A blocked image is declared as (N, C, H, W), with C padded to whole blocks, and lies in memory as
(N, C / block, H, W, block). A lane is a place in a block. The padding channels hold finite values that
nothing depends on: every filter is zero there, and so is every gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

from moniqua.autodiff.builder import Builder, Operand
from moniqua.autodiff.node import Node
from moniqua.autodiff.table import Gradients, rule

NCHWC = "com.microsoft.nchwc"
_REORDER_LANES = 4  # ReorderInput takes channels in fours


def padded(b: Builder, channels: int) -> int:
    return channels + -channels % b.forms.nchwc_block


def pad_axis(b: Builder, x: str, axis: int, size: int, wanted: int) -> str:
    return b.op("Pad", x, [0, wanted - size], "", [axis]) if wanted > size else x


def image(b: Builder, name: str, like: str, sizes: Sequence[int]) -> str:
    """Declare `name` to be an image with the batch of `like`."""
    return b.declare(name, [(like, 0), *sizes])


def kernel(b: Builder, op: str, /, *operands: Operand, **attributes: Any) -> str:
    return b.op(f"{NCHWC}.{op}", *operands, **attributes)


def blocked_form(b: Builder, x: str) -> str | None:
    """The blocked image that `x` is a plain copy of, if there is one."""
    source = b.producers.get(x)
    return source.inputs[0] if source and source.op == f"{NCHWC}.ReorderOutput" else None


def to_blocks(b: Builder, x: str) -> str:
    if found := blocked_form(b, x):
        return found
    channels, *sizes = b.sizes(x, 1)
    whole = pad_axis(b, x, 1, channels, channels + -channels % _REORDER_LANES)
    return image(b, kernel(b, "ReorderInput", whole), x, [padded(b, channels), *sizes])


def from_blocks(b: Builder, x: str, channels: int) -> str:
    return image(b, kernel(b, "ReorderOutput", x, channels=channels), x, [channels, *b.sizes(x, 2)])


def channels_last(b: Builder, x: str, channels: int) -> str:
    if channels == b.forms.nchwc_block:  # one block is laid out that way already
        return b.reshape(x, [-1, *b.sizes(x, 2), channels])
    return image(
        b, kernel(b, "ReorderOutput", x, channels=channels, channels_last=1), x, [*b.sizes(x, 2), channels]
    )


@rule(f"{NCHWC}.ReorderInput")
def reorder_input(b: Builder, node: Node, grad: str) -> Gradients:
    return [from_blocks(b, grad, b.sizes(node.inputs[0], 1)[0])]


@rule(f"{NCHWC}.ReorderOutput")
def reorder_output(b: Builder, node: Node, grad: str) -> Gradients:
    return [to_blocks(b, grad)]


def channel_sums(b: Builder, x: str) -> str:
    channels, height, width = b.sizes(x, 1)
    means = b.reshape(kernel(b, "GlobalAveragePool", x), [-1, channels])
    return b.mul(b.sum(means, [0]), float(height * width))


def by_batch_size(b: Builder, x: str, usual: Callable[[int], str], other: Callable[[], str]) -> str:
    """Run `usual` on batches of the usual size and `other` on the rest, as a Conv's `group` is fixed."""
    size = b.forms.batch_size
    if not size:
        return other()
    then_branch, else_branch = b.subgraph(lambda: [usual(size)]), b.subgraph(lambda: [other()])
    is_usual = b.op("Equal", b.op("Shape", x, end=1), [size])
    return b.op("If", is_usual, then_branch=then_branch, else_branch=else_branch)


def correlate_channels(b: Builder, x: str, y: str, batch: int, **window: Any) -> str:
    """Slide each channel of `y` over that of `x` and sum over the batch, giving (C / block, places, block).

    With the batch folded into the channels, a blocked image is laid out as a depthwise filter is.
    """
    channels = b.sizes(x, 1)[0]
    images = b.reshape(x, [1, batch * channels, *b.sizes(x, 2)])
    filters = b.reshape(y, [batch * channels, 1, *b.sizes(y, 2)])
    sums = kernel(b, "Conv", images, filters, group=batch * channels, **window)
    return b.sum(b.reshape(sums, [batch, -1]), [0])
