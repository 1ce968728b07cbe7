"""Finds the weights in Constant nodes and inside Loop, Scan and If, and stores them in the main graph."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

from moniqua.autodiff.importing.editor import Editor
from moniqua.autodiff.marks import Mark
from moniqua.autodiff.node import Node, every_graph, rename, subgraphs
from moniqua.autodiff.provenance import Provenance
from moniqua.autodiff.roles import Role, Roles
from moniqua.autodiff.standard import constant_in, data_inputs


def uncover(editor: Editor) -> None:
    for node in editor.nodes():
        if node.op == "Loop":
            _read_invariants_from_outside(editor, node)
    inner = list(every_graph(editor.graph))[1:]
    for graph in inner:
        _hoist(editor, graph)
    # PyTorch never writes a parameter as a Constant node.
    loose = {} if editor.model.producer_name == "pytorch" else _constants(editor.graph)
    if not inner and not loose:
        return
    arrays = {name: value for name in editor.tensors if (value := editor.floats(name)) is not None}
    arrays |= {name: numpy_helper.to_array(tensor) for name, tensor in loose.items()}
    fed = {value.name for value in data_inputs(editor.graph)} | {v.name for g in inner for v in g.input}
    roles = Roles(list(_inlined(editor.nodes())), arrays, fed, Provenance(editor.graph))
    for node in editor.nodes():
        if node.output in loose and roles.of(node.output) in (Role.WEIGHT, Role.STATISTIC):
            editor.keep(loose[node.output], node.output)
            editor.graph.node.remove(node.proto)
    read = {name for node in editor.nodes() if any(subgraphs(node.proto)) for name in node.reads}
    weights = (Role.WEIGHT, Role.LIKELY_WEIGHT)
    editor.mark(Mark.WEIGHTS, (name for name in read & arrays.keys() if roles.of(name) in weights))


def _constants(graph: GraphProto) -> dict[str, TensorProto]:
    """The float arrays that a graph's Constant nodes hold."""
    values = {node.output[0]: constant_in(Node(node)) for node in graph.node if node.op_type == "Constant"}
    return {
        name: numpy_helper.from_array(value)
        for name, value in values.items()
        if value is not None and value.dtype == np.float32 and value.ndim
    }


def _hoist(editor: Editor, graph: GraphProto) -> None:
    floats = [tensor for tensor in graph.initializer if tensor.data_type == TensorProto.FLOAT and tensor.dims]
    tensors = _constants(graph) | {tensor.name: tensor for tensor in floats}
    if not tensors:
        return
    others = [other for other in every_graph(editor.graph) if other is not graph]
    clashing = {name for other in others for node in other.node for name in node.output}
    clashing |= {tensor.name for other in others for tensor in other.initializer}
    names = {
        old: editor.keep(new, editor.fresh(old) if old in clashing else old) for old, new in tensors.items()
    }
    for node in [node for node in graph.node if node.output[0] in names]:
        graph.node.remove(node)
    for tensor in floats:
        graph.initializer.remove(tensor)
    _read_from_outside(editor, graph, names)


def _read_invariants_from_outside(editor: Editor, loop: Node) -> None:
    """TensorFlow passes a loop its weights as states that never change."""
    body: GraphProto = loop.get("body")
    read = {name for node in editor.nodes() for name in node.reads} | {v.name for v in editor.graph.output}
    aliases = {node.output[0]: node.input[0] for node in body.node if node.op_type == "Identity"}
    names = {}
    for state in reversed(range(len(loop.inputs) - 2)):
        outer, inner, result = loop.inputs[2 + state], body.input[2 + state].name, body.output[1 + state].name
        unchanged = inner in (result, aliases.get(result))
        if unchanged and outer in editor.tensors and loop.outputs[state] not in read:
            names[inner] = outer
            del loop.proto.input[2 + state], loop.proto.output[state]
            del body.input[2 + state], body.output[1 + state]
    _read_from_outside(editor, body, names)


def _read_from_outside(editor: Editor, graph: GraphProto, names: Mapping[str, str]) -> None:
    for value in [value for value in graph.value_info if value.name in names]:
        graph.value_info.remove(value)
    for value in graph.output:
        if value.name in names:  # A subgraph's output must be one of its own values.
            graph.node.append(editor.op("Identity", value.name))
            value.name = graph.node[-1].output[0]
    rename(graph, names)


def _inlined(nodes: Sequence[Node]) -> Iterator[Node]:
    """Every node at any depth, with a subgraph's results passed on to its holder's outputs."""
    for node in nodes:
        graphs = list(subgraphs(node.proto))
        if not graphs:
            yield node
        for graph in graphs:
            yield from _inlined([Node(proto) for proto in graph.node])
            for result, output in zip(graph.output[::-1], node.outputs[::-1], strict=False):
                yield Node(helper.make_node("Identity", [result.name], [output]))
