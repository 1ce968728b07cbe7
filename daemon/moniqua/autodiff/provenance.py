"""What PyTorch's exporters leave in a file about the module that it came from.

The TorchScript exporter names a node after its module: `/encoder/layers.0/linear1/MatMul`. The dynamo
exporter lists every parameter and buffer in the graph's metadata, and gives each node its line of the
traced program. Both invent names, such as `onnx::MatMul_12` or `val_3`, for tensors that they compute.
"""

import re
from ast import literal_eval

from onnx import GraphProto

from moniqua.autodiff.marks import Mark, marked
from moniqua.autodiff.node import Node

HOW_TO_EXPORT = (
    "export it again in training mode, with `torch.onnx.export(model.train(), ..., dynamo=True, "
    "optimize=False, dynamic_shapes=[{0: 'batch'}])`"
)


def is_invented(name: str) -> bool:
    return bool(re.match(r"onnx::|val_\d|/|\d+$", name))


class Provenance:
    """The PyTorch parameters and buffers that a dynamo export lists, and the tensors that `init` marked."""

    def __init__(self, graph: GraphProto) -> None:
        text = next((entry.value for entry in graph.metadata_props if entry.key.endswith("signature")), "")
        entries = re.findall(
            r"^(\w+): (PARAMETER|BUFFER|CONSTANT_TENSOR) target='([^']*)'", text, re.MULTILINE
        )
        self._targets = {placeholder: target for placeholder, _, target in entries}
        self.parameters = {target for _, kind, target in entries if kind == "PARAMETER"}
        self.buffers = set(self._targets.values()) - self.parameters
        self.weights, self.fixed = (set(marked(graph, mark)) for mark in (Mark.WEIGHTS, Mark.FIXED))

    def tensors(self, node: Node) -> list[str]:
        """The parameters and buffers that the node's line of the program read, in order."""
        arguments = re.findall(r"%(\w+)", _metadata(node, "fx_node").partition("args")[2])
        return [self._targets[name] for name in arguments if name in self._targets]

    def tensor(self, node: Node, index: int) -> str | None:
        """The parameter or buffer that was the node's input `index`, if that can be told."""
        names = self.tensors(node)
        if len(names) > 1 and len(names) == len(node.inputs) - 1 and index:
            return names[index - 1]
        if len(names) == 2 and node.op in ("Add", "Gemm", "MatMul", "Transpose"):  # a Linear layer's pair
            return names[node.op == "Add"]
        return names[0] if len(names) == 1 else None

    def is_traced(self, node: Node) -> bool:
        return bool(_metadata(node, "fx_node"))


def traced_in_training(node: Node) -> bool:
    """Whether the node proves that the module was in training mode, in which Dropout is kept."""
    return "batch_norm_legit_functional" in _metadata(node, "fx_node")


def module_of(node: Node) -> str:
    """The dotted path of the node's module, or "" if the file does not say."""
    if scopes := _metadata(node, "name_scopes"):
        try:
            return str(literal_eval(scopes)[-2])
        except (ValueError, SyntaxError, TypeError, LookupError):
            return ""
    parts = node.proto.name.split("/")[1:-1]  # a Sequential's children repeat its name: /a/a.0/Conv
    return ".".join(a for a, b in zip(parts, [*parts[1:], ""], strict=False) if not b.startswith(f"{a}."))


def _metadata(node: Node, key: str) -> str:
    return next((entry.value for entry in node.proto.metadata_props if entry.key.endswith(key)), "")
