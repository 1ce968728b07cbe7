"""Small edits to a model's main graph, which the steps of an import share."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper, shape_inference

from moniqua._util.arrays import Array
from moniqua.autodiff.builder import OPSET
from moniqua.autodiff.lean import array_of
from moniqua.autodiff.marks import Mark, marked, set_mark
from moniqua.autodiff.node import Node, every_graph
from moniqua.autodiff.repair import store_copy
from moniqua.autodiff.shapes import Shape, shape_in
from moniqua.autodiff.standard import without_weights


class Editor:
    """Changes `model` in place, and collects what the user should be told."""

    def __init__(self, model: ModelProto) -> None:
        self.model, self.graph = model, model.graph
        self.notes: list[str] = []
        self.tensors = {tensor.name: tensor for tensor in self.graph.initializer}
        self._taken = {
            name
            for graph in every_graph(self.graph)
            for name in (
                *(value.name for value in graph.input),
                *(tensor.name for tensor in graph.initializer),
                *(output for node in graph.node for output in node.output),
            )
        }

    def nodes(self) -> list[Node]:
        return [Node(proto) for proto in self.graph.node]

    def floats(self, name: str) -> Array | None:
        """The value of a float32 initializer."""
        tensor = self.tensors.get(name)
        return array_of(tensor) if tensor and tensor.data_type == TensorProto.FLOAT else None

    def shapes(self) -> dict[str, Shape | None]:
        """As far as ONNX can infer them."""
        graph = shape_inference.infer_shapes(without_weights(self.model)).graph
        return {
            value.name: shape_in(value.type) for value in (*graph.input, *graph.value_info, *graph.output)
        }

    def fresh(self, name: str) -> str:
        while name in self._taken:
            name += "_"
        self._taken.add(name)
        return name

    def store(self, name: str, value: Any, dtype: type = np.float32) -> str:
        return self.keep(numpy_helper.from_array(np.asarray(value, dtype)), self.fresh(name))

    def keep(self, tensor: TensorProto, name: str) -> str:
        store_copy(self.graph, name, tensor)
        self.tensors[name] = self.graph.initializer[-1]
        return name

    def mark(self, mark: Mark, names: Iterable[str]) -> None:
        set_mark(self.graph, mark, [*marked(self.graph, mark), *names])

    def op(self, kind: str, *inputs: str, **attributes: Any) -> NodeProto:
        """A node that is not in the graph yet."""
        if not any(entry.domain in ("", "ai.onnx") for entry in self.model.opset_import):
            self.model.opset_import.append(helper.make_opsetid("", OPSET))
        name = self.fresh(f"{inputs[0]}/{kind}")
        return helper.make_node(kind, inputs, [name], name, **attributes)

    def replace(self, node: Node, new: Sequence[NodeProto]) -> None:
        """Put `new` in a node's place. Its last node takes over the old node's last output."""
        new[-1].output[0] = node.outputs[-1]
        at = self._place(node)
        del self.graph.node[at]
        self._insert(at, new)

    def follow(self, node: Node, new: Sequence[NodeProto]) -> None:
        """Pass a node's output through `new`, whose first node reads it, before anything else sees it."""
        at, name = self._place(node), node.proto.output[0]
        self.graph.node[at].output[0] = new[0].input[0] = self.fresh(f"{name}/plain")
        new[-1].output[0] = name
        self._insert(at + 1, new)

    def drop_unused(self) -> None:
        read = {name for node in self.nodes() for name in node.reads}
        read.update(value.name for value in (*self.graph.input, *self.graph.output))
        for name in self.tensors.keys() - read:
            self.graph.initializer.remove(self.tensors.pop(name))

    def _place(self, node: Node) -> int:
        return next(at for at, proto in enumerate(self.graph.node) if proto.output == node.proto.output)

    def _insert(self, at: int, new: Sequence[NodeProto]) -> None:
        for proto in reversed(new):
            self.graph.node.insert(at, proto)
