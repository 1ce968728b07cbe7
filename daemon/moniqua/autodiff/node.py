"""One operator of a graph, and the walks over lists of them that several passes need."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from onnx import GraphProto, NodeProto, helper


class Node:
    """A NodeProto with its fields read once. `op` carries the domain, unless that is the standard one."""

    def __init__(self, proto: NodeProto) -> None:
        self.proto = proto
        self.op = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
        self.inputs = list(proto.input)
        self.outputs = list(proto.output)
        self.captured = [name for graph in subgraphs(proto) for name in _captured(graph)]
        self.reads = [name for name in self.inputs + self.captured if name]

    @property
    def output(self) -> str:
        return self.outputs[0]

    @property
    def label(self) -> str:
        return self.proto.name or self.output

    @property
    def attributes(self) -> dict[str, Any]:
        return {attribute.name: self.get(attribute.name) for attribute in self.proto.attribute}

    def input(self, index: int) -> str:
        """The name of an optional input, or "" if it is absent."""
        return self.inputs[index] if index < len(self.inputs) else ""

    def get(self, name: str, default: Any = None) -> Any:
        for attribute in self.proto.attribute:
            if attribute.name == name:
                value = helper.get_attribute_value(attribute)
                return value.decode() if isinstance(value, bytes) else value
        return default

    def reading(self, inputs: Iterable[str]) -> "Node":
        """The same operator on other inputs."""
        proto = NodeProto()
        proto.CopyFrom(self.proto)
        proto.input[:] = inputs
        return Node(proto)


def subgraphs(proto: NodeProto) -> Iterator[GraphProto]:
    return (attribute.g for attribute in proto.attribute if attribute.type == attribute.GRAPH)


def every_graph(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph, and then its subgraphs at any depth."""
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from every_graph(inner)


def rename(graph: GraphProto, names: Mapping[str, str]) -> None:
    """Rename values wherever nodes at any depth read or make them, and among the graph's outputs."""
    for inner in every_graph(graph):
        for node in inner.node:
            node.input[:] = [names.get(name, name) for name in node.input]
            node.output[:] = [names.get(name, name) for name in node.output]
        for value in inner.output:
            value.name = names.get(value.name, value.name)


def _captured(graph: GraphProto) -> list[str]:
    """The names that a subgraph reads from the graphs around it."""
    nodes = [Node(proto) for proto in graph.node]
    local = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
    local.update(name for node in nodes for name in node.outputs)
    return list(dict.fromkeys(name for node in nodes for name in node.reads if name not in local))


def needed(nodes: Sequence[Node], outputs: Collection[str]) -> list[Node]:
    """The nodes that `outputs` are computed from, in their order."""
    live, kept = set(outputs), []
    for node in reversed(nodes):
        if not live.isdisjoint(node.outputs):
            kept.append(node)
            live.update(node.reads)
    return kept[::-1]
