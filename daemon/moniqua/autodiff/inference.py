"""Turns a graph that was exported in training mode into one for inference. The step graph turns it back."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper, numpy_helper

from moniqua._util.arrays import Array
from moniqua.autodiff.node import Node, needed
from moniqua.autodiff.roles import uses_in
from moniqua.autodiff.standard import constant_in

_CASTS = ("Cast", "CastLike")
_RATIO_AS_INPUT = 12  # From this opset on, Dropout takes its ratio as an input.


def set_inference_mode(graph: GraphProto, opset: int) -> None:
    _name_dropouts(graph, opset)
    stored = {tensor.name for tensor in graph.initializer}
    for node in map(Node, graph.node):
        if node.op == "Dropout":
            del node.proto.input[2:]
        if node.op == "BatchNormalization" and node.inputs[3] in stored:
            del node.proto.output[1:]
            for attribute in node.proto.attribute:
                if attribute.name == "training_mode":
                    attribute.i = 0


def _name_dropouts(graph: GraphProto, opset: int) -> None:
    """Dropout2d and stochastic depth are exported as `random < keep`, which would stay random for ever.

    `keep * Dropout(1)` draws the same masks in training, and is their mean in inference.
    """
    nodes = [Node(proto) for proto in graph.node]
    producers, uses = {name: node for node in nodes for name in node.outputs}, uses_in(nodes)
    stored = {tensor.name: tensor for tensor in graph.initializer}
    replaced: dict[str, list[NodeProto]] = {}
    for node in nodes:
        source = producers.get(node.input(0))
        if node.op != "Less" or source is None or source.op != "RandomUniformLike":
            continue
        keep = _constant(node.inputs[1], producers, stored)
        standard = (source.get("low", 0), source.get("high", 1)) == (0, 1)
        as_floats = all(
            user.op == "CastLike" or user.get("to") == TensorProto.FLOAT for user, _ in uses[node.output]
        )
        if keep is not None and keep.size == 1 and 0 < keep.item() <= 1 and standard and as_floats:
            replaced[node.output] = _mask(source.inputs[0], node.output, keep.item(), opset)
    if replaced:
        nodes = [Node(proto) for node in nodes for proto in replaced.get(node.output, [node.proto])]
        kept = [node.proto for node in needed(nodes, [value.name for value in graph.output])]
        typed = [value for value in graph.value_info if value.name not in replaced]
        del graph.node[:], graph.value_info[:]
        graph.node.extend(kept)
        graph.value_info.extend(typed)


def _constant(name: str, producers: Mapping[str, Node], stored: Mapping[str, TensorProto]) -> Array | None:
    while name in producers and producers[name].op in _CASTS:
        name = producers[name].inputs[0]
    if name in stored:
        return numpy_helper.to_array(stored[name])
    return constant_in(producers[name]) if name in producers else None


def _mask(like: str, name: str, keep: float, opset: int) -> list[NodeProto]:
    def node(op: str, inputs: list[str], output: str, value: object = None, **attributes: Any) -> NodeProto:
        tensor = None if value is None else numpy_helper.from_array(np.array(value, np.float32))
        return helper.make_node(op, inputs, [output], output, None, None, value=tensor, **attributes)

    shape, ones, ratio, share, dropped = (
        f"{name}/{p}" for p in ("shape", "ones", "ratio", "keep", "dropout")
    )
    return [
        node("Shape", [like], shape),
        node("ConstantOfShape", [shape], ones, [1]),
        node("Constant", [], ratio, 1 - keep),
        node("Constant", [], share, keep),
        node("Dropout", [ones, ratio], dropped)
        if opset >= _RATIO_AS_INPUT
        else node("Dropout", [ones], dropped, ratio=1 - keep),
        node("Mul", [dropped, share], name),
    ]
