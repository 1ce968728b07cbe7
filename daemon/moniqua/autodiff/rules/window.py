"""The geometry of a sliding window, which convolution and pooling share."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from moniqua.autodiff.builder import Builder, Operand
from moniqua.autodiff.node import Node


@dataclass(frozen=True)
class Window:
    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]  # padding, for each axis
    after: list[int]

    @classmethod
    def of(cls, b: Builder, node: Node, kernel: Sequence[int]) -> "Window":
        rank = len(kernel)
        strides, dilations = node.get("strides", [1] * rank), node.get("dilations", [1] * rank)
        pads, auto = node.get("pads", [0] * 2 * rank), node.get("auto_pad", "NOTSET")
        window = cls(list(kernel), strides, dilations, pads[:rank], pads[rank:])
        transposed = node.op == "ConvTranspose"
        if not auto.startswith("SAME") and not node.get("output_shape"):
            return window
        sizes = [1] * rank if set(strides) == {1} and not transposed else b.sizes(node.inputs[0], 2)
        if transposed:
            wanted = node.get("output_shape", [n * s for n, s in zip(sizes, strides, strict=True)])[-rank:]
            extra = node.get("output_padding", [0] * rank)
            totals = [
                (sizes[i] - 1) * strides[i] + window.spans[i] + extra[i] - wanted[i] for i in range(rank)
            ]
        else:
            totals = [window.spans[i] - 1 - (sizes[i] - 1) % strides[i] for i in range(rank)]
        small, large = [max(t, 0) // 2 for t in totals], [(max(t, 0) + 1) // 2 for t in totals]
        return cls(
            window.kernel, strides, dilations, *((small, large) if auto == "SAME_UPPER" else (large, small))
        )

    @property
    def axes(self) -> list[int]:
        return list(range(2, 2 + len(self.kernel)))

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * step + 1 for size, step in zip(self.kernel, self.dilations, strict=True)]

    @property
    def attributes(self) -> dict[str, Any]:
        return {"strides": self.strides, "dilations": self.dilations, "pads": self.before + self.after}

    def pad(self, b: Builder, x: str, fill: float = 0.0, extra: int = 0) -> str:
        pads = [0, 0, *self.before, 0, 0, *(width + extra for width in self.after)]
        return b.op("Pad", x, pads, fill) if any(pads) else x

    def taps(self, b: Builder, padded: str, output: str) -> list[str]:
        """For each tap (place in the kernel), the input values that it meets, shaped like `output`."""
        sizes = b.dims(output)[2:]
        views = []
        for place in product(*map(range, self.kernel)):
            starts = [index * step for index, step in zip(place, self.dilations, strict=True)]
            ends: Operand
            if all(isinstance(size, int) for size in sizes):
                ends = [a + int(n) * s for a, n, s in zip(starts, sizes, self.strides, strict=True)]
            else:
                ends = b.add(b.mul(b.vector(sizes), self.strides), starts)
            views.append(b.op("Slice", padded, starts, ends, self.axes, self.strides))
        return views

    def spread(self, b: Builder, grad: str, weights: Operand, x: str, group: int = 1) -> str:
        """Send each output's gradient back through `weights` to the places of `x` that it came from."""
        # The last rows of x may lie past the last window, so make the result long enough and cut it.
        settings: dict[str, Any] = {"strides": self.strides, "dilations": self.dilations, "group": group}
        full = b.op("ConvTranspose", grad, weights, output_padding=[s - 1 for s in self.strides], **settings)
        return b.op("Slice", full, self.before, b.add(b.vector(b.dims(x)[2:]), self.before), self.axes)
