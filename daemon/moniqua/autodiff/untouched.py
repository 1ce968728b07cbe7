"""Finds the layers that training leaves as they are, so that the user can be told of each."""

from collections.abc import Collection, Iterator

from onnx import GraphProto, TensorProto

from moniqua.autodiff.node import Node, every_graph
from moniqua.autodiff.roles import is_layer
from moniqua.autodiff.table import FLOATS

_CARRIERS = ("Identity", "Transpose", "Reshape", "Cast", "DequantizeLinear", "Sign", "Round", "Mul", "Div")
_QUANTIZED = ("ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul")
_FITTED = ("ai.onnx.ml.TreeEnsemble", "ai.onnx.ml.SVM", "ai.onnx.ml.Linear")  # Their weights are attributes.


def untouched_layers(graph: GraphProto, known: Collection[str]) -> Iterator[str]:
    """Each layer, at any depth, that has a stored matrix or kernel which is not among the `known` weights."""
    graphs = list(every_graph(graph))
    nodes = [Node(proto) for inner in graphs for proto in inner.node]
    stored: dict[str, TensorProto] = {t.name: t for inner in graphs for t in inner.initializer}
    stored |= {
        node.output: node.get("value") for node in nodes if node.op == "Constant" and node.get("value")
    }
    left = {
        name: tensor.data_type for name, tensor in stored.items() if tensor.dims[1:] and name not in known
    }
    for node in nodes:
        if node.op in _CARRIERS and node.inputs[0] in left:
            left[node.output] = TensorProto.FLOAT if node.op == "DequantizeLinear" else left[node.inputs[0]]
        opaque = node.op in _QUANTIZED or node.op in ("Loop", "Scan") or "." in node.op
        if node.op.startswith(_FITTED) or any(
            name in left
            and (opaque or (is_layer(node, index) and (node.op != "Gather" or left[name] in FLOATS)))
            for index, name in enumerate(node.inputs)
        ):
            yield f"{node.proto.op_type} `{node.label}`"
