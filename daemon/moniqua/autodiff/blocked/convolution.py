"""Dense and depthwise 2-D convolution in blocks, with both gradients."""

from functools import cached_property
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from moniqua.autodiff.blocked.layout import (
    by_batch_size,
    channel_sums,
    channels_last,
    correlate_channels,
    from_blocks,
    image,
    kernel,
    pad_axis,
    padded,
    to_blocks,
)
from moniqua.autodiff.builder import Builder
from moniqua.autodiff.node import Node
from moniqua.autodiff.rules.window import Window
from moniqua.autodiff.table import Gradients

_FEWEST_PIXELS = 64  # On smaller images, one Gemm gives the weights' gradient sooner than a Conv does.


class Phase(NamedTuple):
    """Every stride-th input along one axis. Those inputs get their gradient from one small convolution."""

    taps: list[int]  # the places in the kernel that meet those inputs, last first
    before: int
    after: int


def _phases(window: Window, axis: int, size: int, output: int) -> list[Phase]:
    stride, dilation, pad = window.strides[axis], window.dilations[axis], window.before[axis]
    phases = []
    for start in range(stride):
        taps = [
            tap
            for tap in reversed(range(window.kernel[axis]))
            if (start + pad - tap * dilation) % stride == 0
        ]
        shifts = [(start + pad - tap * dilation) // stride for tap in taps]
        phases.append(
            Phase(taps, -shifts[0], -(-size // stride) + shifts[-1] - output) if taps else Phase([], 0, 0)
        )
    return phases


def conv(b: Builder, node: Node) -> list[str] | None:
    x, weights = node.inputs[:2]
    if b.rank(x) != 4 or None in b.shape(x)[1:] or None in b.shape(weights):
        return None
    layer = _Layer(b, node)
    if node.get("group", 1) > 1 and not layer.depthwise:
        return None
    if max(layer.window.strides) > 1 and max(layer.window.dilations) > 1:
        return None
    if any(min(phase.before, phase.after) < 0 for phases in layer.phases for phase in phases):
        return None
    return [layer.build()]


class _Layer:
    """One convolution. It computes the output and both gradients with the forward Conv kernel."""

    def __init__(self, b: Builder, node: Node) -> None:
        self.b, self.plain, self.weights, self.bias = b, node.inputs[0], node.inputs[1], node.input(2)
        self.block, self.window = b.forms.nchwc_block, Window.of(b, node, b.sizes(self.weights, 2))
        (self.inputs, *self.sizes), self.outputs = b.sizes(self.plain, 1), b.sizes(self.weights)[0]
        self.depthwise = node.get("group", 1) == self.inputs == self.outputs > 1
        self.narrow = self.inputs < self.block and not self.depthwise  # the kernel reads these unblocked
        self.wide_in, self.wide_out = padded(b, self.inputs), padded(b, self.outputs)
        self.group, self.taps = self.wide_out if self.depthwise else 1, prod(self.window.kernel)
        w = self.window
        self.slack = [self.sizes[i] + w.before[i] + w.after[i] - w.spans[i] for i in (0, 1)]
        self.output_sizes = [self.slack[i] // w.strides[i] + 1 for i in (0, 1)]
        self.phases = [_phases(w, i, self.sizes[i], self.output_sizes[i]) for i in (0, 1)]

    @cached_property
    def x(self) -> str:
        return self.plain if self.narrow else to_blocks(self.b, self.plain)

    def build(self) -> str:
        b = self.b
        depth = 1 if self.depthwise else self.inputs if self.narrow else self.wide_in
        filters = self._by_output_block(depth)
        if depth >= self.block and self.taps > 1:  # to (outputs, inputs, taps, input lane, output lane)
            filters = b.transpose(b.reshape(filters, [-1, self.block, self.taps, self.block]), 0, 2, 1, 3)
        filters = b.reshape(filters, [self.wide_out, depth, *self.window.kernel])
        bias = self.bias and pad_axis(b, self.bias, 0, self.outputs, self.wide_out)
        y = kernel(b, "Conv", self.x, filters, bias, group=self.group, **self.window.attributes)
        y = image(b, y, self.x, [self.wide_out, *self.output_sizes])
        return from_blocks(
            b, b.with_gradient(y, [self.x, self.weights, self.bias], self._pullback), self.outputs
        )

    def _by_output_block(self, depth: int) -> str:
        """The weights laid out as (output block, input, tap, output lane)."""
        weights = pad_axis(self.b, self.weights, 1, 1 if self.depthwise else self.inputs, depth)
        return to_blocks(self.b, self.b.reshape(weights, [1, self.outputs, depth, self.taps]))

    def _pullback(self, grad: str) -> Gradients:
        b = self.b
        return [
            self._input_gradient(grad) if self.x in b.varying else None,
            self._weight_gradient(grad) if self.weights in b.varying else None,
            self.bias and b.slice(channel_sums(b, grad), 0, 0, self.outputs),
        ]

    def _reversed_filters(self) -> str:
        """The weights with inputs and outputs swapped, in blocks, as (blocks, taps, lanes)."""
        b, block = self.b, self.block
        if self.depthwise:
            return b.reshape(self._by_output_block(1), [-1, self.taps, block])
        weights = pad_axis(b, self.weights, 0, self.outputs, self.wide_out)
        weights = pad_axis(b, weights, 1, self.inputs, self.wide_in)
        if self.taps > 1:
            weights = b.transpose(b.reshape(weights, [-1, block, self.taps]), 0, 2, 1)
        split = b.reshape(weights, [self.wide_out // block, block, self.wide_in // block, self.taps, block])
        return b.reshape(b.transpose(split, 2, 0, 3, 1, 4), [-1, self.taps, block * block])

    def _input_gradient(self, grad: str) -> str:
        b, window = self.b, self.window
        counts = [-(-size // stride) for size, stride in zip(self.sizes, window.strides, strict=True)]
        filters, depth = self._reversed_filters(), 1 if self.depthwise else self.wide_out

        def part(rows: Phase, columns: Phase) -> str:
            taps = [row * window.kernel[1] + column for row, column in product(rows.taps, columns.taps)]
            if not taps:
                return b.op("ConstantOfShape", b.vector([b.dim(grad, 0), self.wide_in, *counts]))
            chosen = b.op("Gather", filters, taps, axis=1) if self.taps > 1 else filters
            chosen = b.reshape(chosen, [self.wide_in, depth, len(rows.taps), len(columns.taps)])
            pads = [rows.before, columns.before, rows.after, columns.after]
            return kernel(b, "Conv", grad, chosen, group=self.group, pads=pads, dilations=window.dilations)

        def interleave(parts: list[str], run: int) -> str:
            return b.concat([b.reshape(p, [-1, run]) for p in parts], 1) if parts[1:] else parts[0]

        height, width = (count * stride for count, stride in zip(counts, window.strides, strict=True))
        lines = [
            interleave([part(rows, columns) for columns in self.phases[1]], self.block)
            for rows in self.phases[0]
        ]
        whole = interleave(lines, width * self.block)
        if [height, width] != self.sizes:
            whole = b.reshape(whole, [-1, height, width * self.block])
            whole = b.op("Slice", whole, [0, 0], [self.sizes[0], self.sizes[1] * self.block], [1, 2])
        if max(window.strides) > 1:
            whole = b.reshape(whole, [-1, self.wide_in, *self.sizes])
        whole = image(b, whole, grad, [self.wide_in, *self.sizes])
        return from_blocks(b, whole, self.inputs) if self.narrow else whole

    def _weight_gradient(self, grad: str) -> str:
        if self.depthwise:
            return self._by_channel(grad)
        if prod(self.output_sizes) < _FEWEST_PIXELS:
            return self._by_gemm(grad)
        return self._by_samples(grad)

    def _swapped_window(self) -> tuple[dict[str, Any], list[int]]:
        """The window that slides the gradient over the input, and its output size, which may be too large."""
        w = self.window
        spare = [self.slack[i] % w.strides[i] for i in (0, 1)]
        after = [max(w.after[i] - spare[i], 0) for i in (0, 1)]
        places = [w.kernel[i] + max(spare[i] - w.after[i], 0) for i in (0, 1)]
        return {"strides": w.dilations, "dilations": w.strides, "pads": w.before + after}, places

    def _to_weights(self, sums: str, places: list[int], depth: int) -> str:
        """Reorder sums from (output block, row, column, input, output lane) to the layout of the weights."""
        b = self.b
        sums = b.declare(
            b.reshape(sums, [1, self.wide_out, prod(places), depth]), [1, self.wide_out, prod(places), depth]
        )
        plain = b.reshape(from_blocks(b, sums, self.outputs), [self.outputs, *places, depth])
        if places != self.window.kernel:
            plain = b.op("Slice", plain, [0, 0], self.window.kernel, [1, 2])
        return b.transpose(plain, 0, 3, 1, 2)

    def _by_channel(self, grad: str) -> str:
        b, x, (window, places) = self.b, self.x, self._swapped_window()

        def one_sample(sample: str, sample_grad: str) -> list[str]:
            return [
                correlate_channels(b, b.same_shape(sample, x), b.same_shape(sample_grad, grad), 1, **window)
            ]

        def each_sample() -> str:
            return b.sum(b.op("Scan", x, grad, body=b.subgraph(one_sample, [3, 3]), num_scan_inputs=2), [0])

        sums = by_batch_size(b, x, lambda batch: correlate_channels(b, x, grad, batch, **window), each_sample)
        return self._to_weights(sums, places, 1)

    def _pixels(self, x: str) -> str:
        return self.b.transpose(x, 0, 2, 3, 1) if self.narrow else channels_last(self.b, x, self.inputs)

    def _by_samples(self, grad: str) -> str:
        """Convolve the input by the gradient, a few samples at a time so that they stay in the cache.

        Each sample becomes one input channel, whose rows hold every pixel's channels side by side. The
        blocked gradient then already has the layout of that convolution's filters, so it needs no reordering.
        """
        b, depth, blocks = self.b, self.inputs, self.wide_out // self.block
        window, places = self._swapped_window()
        top, left, bottom, right = window["pads"]
        (row_step, column_step), (row_gap, column_gap) = window["dilations"], window["strides"]
        settings = {
            "strides": [row_gap, 1],
            "dilations": [row_step, column_step * depth],
            "pads": [top, 0, bottom, 0],
        }
        width = self.sizes[1] + left + right - (self.output_sizes[1] - 1) * column_step
        divides = b.op("Equal", b.op("Mod", b.op("Shape", grad, end=1), self.block // 2), 0)
        few = b.op("Where", divides, [self.block // 2], [1])

        def add_samples(total: str, samples: str, grads: str) -> list[str]:
            samples = b.same_shape(samples, self.x)
            rows = b.reshape(self._pixels(samples), [1, -1, self.sizes[0], self.sizes[1] * depth])
            if left or right:  # The kernel's own padding is slow, as it is done output by output.
                rows = b.op("Pad", rows, [left * depth, right * depth], "", [3])
            filters = b.transpose(grads, 1, 0, 2) if blocks > 1 else grads
            filters = b.reshape(filters, [self.wide_out, -1, *self.output_sizes])
            return [kernel(b, "Conv", rows, filters, "", total, **settings)]

        sums = b.op(
            "Scan",
            b.op("ConstantOfShape", [1, self.wide_out, places[0], width * depth]),
            b.reshape(self.x, [-1, few, *b.sizes(self.x, 1)]),
            b.reshape(grad, [-1, few, blocks, prod(self.output_sizes) * self.block]),
            body=b.subgraph(add_samples, [4, 4, 3]),
            num_scan_inputs=2,
        )
        if column_gap > 1:
            sums = b.reshape(sums, [self.wide_out // self.block * places[0], -1, depth * self.block])
            sums = b.op("Slice", sums, [0], [places[1] * column_gap], [1], [column_gap])
        return self._to_weights(sums, places, depth)

    def _by_gemm(self, grad: str) -> str:
        b, w, (height, width) = self.b, self.window, self.sizes
        patches = b.reshape(self._pixels(self.x), [-1, height * width, self.inputs])
        rows, columns = (
            np.add.outer(
                np.arange(self.output_sizes[i]) * w.strides[i], np.arange(w.kernel[i]) * w.dilations[i]
            )
            - w.before[i]
            for i in (0, 1)
        )
        rows, columns = rows[:, None, :, None], columns[None, :, None, :]
        inside = (rows >= 0) & (rows < height) & (columns >= 0) & (columns < width)
        places = np.where(inside, rows * width + columns, height * width).ravel()
        if not inside.all():  # one pixel of zeros stands for all the padding
            patches = b.op("Pad", patches, [0, 1], "", [1])
        if not np.array_equal(places, np.arange(height * width)):
            patches = b.op("Gather", patches, places, axis=1)
        grad_rows = b.reshape(channels_last(b, grad, self.outputs), [-1, self.outputs])
        sums = b.op("Gemm", grad_rows, b.reshape(patches, [-1, self.taps * self.inputs]), transA=1)
        if self.taps > 1:
            sums = b.transpose(b.reshape(sums, [self.outputs, self.taps, self.inputs]), 0, 2, 1)
        return b.reshape_like(sums, self.weights)
