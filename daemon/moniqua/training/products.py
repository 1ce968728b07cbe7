"""Reorders the products of wide dense layers for the CPU provider.

That provider's matrix product copies the right operand into panels, which inference does once but training
does at every step. With a small batch it is cheaper to make the weights the left operand, which is read in
place unless it is transposed, and to transpose the much smaller result.
"""

from collections.abc import Iterator

from onnx import NodeProto, helper

from moniqua._util.arrays import Layout
from moniqua.autodiff import StepGraph
from moniqua.autodiff.node import Node

# This graph optimizer must be off, because it would fold the transposes back into the products.
UNDOING_OPTIMIZER = "GemmTransposeFusion"

_MIN_SIDE_PER_SAMPLE = 8  # Unless both sides are this many times the batch, the transposes cost too much.
_MIN_SIDE = 256


def reorder_products(graph: StepGraph, layout: Layout, batch_size: int) -> None:
    least = max(_MIN_SIDE, _MIN_SIDE_PER_SAMPLE * batch_size)
    wide = {tensor.name for tensor in layout if len(tensor.shape) == 2 and min(tensor.shape) >= least}
    if wide:
        gradients = {graph.gradients[name] for name in wide}
        nodes = [new for old in graph.model.graph.node for new in _reordered(Node(old), wide, gradients)]
        graph.model.graph.ClearField("node")
        graph.model.graph.node.extend(nodes)


def _reordered(node: Node, wide: set[str], gradients: set[str]) -> Iterator[NodeProto]:
    plain = node.op == "Gemm" and node.get("alpha", 1) == node.get("beta", 1) == 1
    flips = (node.get("transA", 0), node.get("transB", 0)) if plain else None
    flipped, product = f"{node.output}/flipped", f"{node.output}/product"
    if flips == (0, 1) and node.inputs[1] in wide:
        yield helper.make_node("Gemm", [node.inputs[1], node.inputs[0]], [flipped], transB=1)
        yield helper.make_node("Transpose", [flipped], [product if node.input(2) else node.output])
        if node.input(2):
            yield helper.make_node("Add", [product, node.input(2)], node.outputs)
    elif flips == (1, 0) and node.output in gradients:
        yield helper.make_node("Transpose", node.inputs[:1], [flipped])
        yield helper.make_node("Gemm", [flipped, *node.inputs[1:]], node.outputs)
    else:
        yield node.proto
