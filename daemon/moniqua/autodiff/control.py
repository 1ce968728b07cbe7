"""Gradients through Loop, Scan and If.

The forward pass keeps only what each iteration starts from. The backward pass builds the body a second time,
runs it again from there, and differentiates that copy by the usual rules.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from onnx import GraphProto, TensorProto, helper, numpy_helper

from moniqua.autodiff.backward import backpropagate
from moniqua.autodiff.builder import Builder, Unsupported
from moniqua.autodiff.node import Node, needed, rename
from moniqua.autodiff.roles import uses_in
from moniqua.autodiff.rules.movement import gather
from moniqua.autodiff.table import Gradients

_MOST_COUNTED = 1 << 20  # A larger limit on a loop's iterations stands for none.


@dataclass(frozen=True)
class Scope:
    """What a subgraph can see of the graph around it."""

    b: Builder
    names: Mapping[str, str]  # what the Builder calls each value that the subgraph reads from outside
    varying: Sequence[str]  # those of them that a gradient is wanted for, by the Builder's names
    # Adds nodes to the Builder, given the values that vary, and returns what some outputs are called there.
    inline: Callable[[Sequence[Node], Collection[str], Sequence[str]], list[str]]

    def build(
        self, body: GraphProto, inputs: Sequence[str], varying: Collection[str] = (), more: Sequence[str] = ()
    ) -> list[str]:
        """Add a copy of `body`. Returns its outputs, and then its values named in `more`."""
        b, graph = self.b, GraphProto()
        graph.CopyFrom(body)
        prefix = b.fresh("body")
        names = {name: f"{prefix}/{name}" for node in graph.node for name in node.output if name}
        names |= {tensor.name: b.constant(numpy_helper.to_array(tensor)) for tensor in graph.initializer}
        names |= {value.name: name for value, name in zip(graph.input, inputs, strict=True)}
        names = {**self.names, **names}
        rename(graph, names)
        for node in graph.node:
            if node.op_type == "Dropout" and len(node.output) == 1:  # Two copies would draw different masks.
                node.CopyFrom(helper.make_node("Identity", node.input[:1], node.output))
        outputs = [*_outputs(graph), *(names[name] for name in more)]
        nodes = needed([Node(node) for node in graph.node], outputs)
        return self.inline(nodes, [names.get(name, name) for name in varying], outputs)

    def pull_back(self, results: Sequence[str], grads: Gradients, wanted: Sequence[str]) -> list[str]:
        """Call this after `build`, in the same subgraph."""
        b, seeds = self.b, dict[str, str]()
        for result, grad in zip(results, grads, strict=True):
            if grad:
                seeds[result] = b.add(seeds[result], grad) if result in seeds else grad
        with b.inside_subgraph():
            found = backpropagate(b, seeds, wanted)
        return [b.same_shape(grad, name) for grad, name in zip(found, wanted, strict=True)]


def _outputs(graph: GraphProto) -> list[str]:
    return [value.name for value in graph.output]


def branches(scope: Scope, node: Node) -> list[str]:
    b, wanted = scope.b, scope.varying

    def either(build: Callable[[GraphProto], Sequence[str]]) -> list[str]:
        graphs = {key: b.typed_subgraph(partial(build, node.get(key))) for key in node.attributes}
        first, second = map(_outputs, graphs.values())
        outputs = b.ops(len(first), "If", node.inputs[0], **graphs)
        for probe in b.probes:
            for name, one, other in zip(outputs, first, second, strict=True):
                left, right = probe.shape(one), probe.shape(other)
                if left is not None and right is not None and len(left) == len(right):
                    dims = [x if x == y else None for x, y in zip(left, right, strict=True)]
                    probe.types[name] = helper.make_tensor_type_proto(b.element_type(one), dims)
        return outputs

    def pullback(*grads: str | None) -> Gradients:
        return either(lambda branch: scope.pull_back(scope.build(branch, [], wanted), grads, wanted))

    return b.with_gradients(either(lambda branch: scope.build(branch, [])), wanted, pullback)


class _Loop:
    """The body takes an iteration's number, a condition and the states. It gives all but the number again,
    and then one item of each series."""

    def __init__(self, scope: Scope, node: Node) -> None:
        self._scope, self._b, self._node = scope, scope.b, node
        self._body: GraphProto = node.get("body")
        self._starts, self._going = node.inputs[2:], scope.b.constant(np.bool_(True))
        self._floats = [i for i, x in enumerate(self._starts) if scope.b.element_type(x) == TensorProto.FLOAT]
        self._counted = False  # whether the loop always runs up to its limit
        self._kept: list[str] = []  # the iterations' numbers, and the states that each began with

    def forward(self) -> list[str]:
        b, starts, count = self._b, self._starts, len(self._starts)
        body = b.typed_subgraph(self._forward_step, [b.constant(0), self._going, *starts])
        results = b.ops(len(body.output) - 1, "Loop", *self._node.inputs, body=body)
        ends = [b.same_shape(name, start) for name, start in zip(results, starts, strict=False)]
        series = list(map(self._series, results[count:], _outputs(body)[1 + count :]))
        self._kept = series[-1 - count :]
        inputs = [*(starts[at] for at in self._floats), *self._scope.varying]
        return b.with_gradients([*ends, *series[: -1 - count]], inputs, self._pullback)

    def _forward_step(self, number: str, going: str, *states: str) -> list[str]:
        b = self._b
        results = self._scope.build(self._body, [number, going, *states])
        for probe in b.probes:
            for old, new in zip(map(probe.shape, states), map(probe.shape, results[1:]), strict=False):
                if old is not None and new is not None and None not in old + new and old != new:
                    raise Unsupported("changes the shape of a state, as it does if the batch size is fixed")
        # A condition on counters alone, as Keras writes, only repeats the limit.
        deciding = {name for node in needed(b.nodes, results[:1]) for name in node.reads}
        self._counted = bool(self._node.input(0)) and all(b.has_shape(x) and not b.rank(x) for x in deciding)
        return [*results, number, *states]

    def _series(self, name: str, item: str) -> str:
        """Record the shape of a value that holds one `item` for each iteration."""
        for probe in self._b.probes:
            limit, shape = probe.value(self._node.inputs[0]) if self._counted else None, probe.shape(item)
            length = int(limit.item()) if limit is not None and limit.item() < _MOST_COUNTED else None
            dims = None if shape is None else [length, *shape]
            probe.types[name] = helper.make_tensor_type_proto(self._b.element_type(item), dims)
        return name

    def _row_reads(self) -> dict[str, Node]:
        """The outer values that the body reads only by one Gather, which is how it walks through time.

        Their gradients are collected row by row. Adding up whole copies would take quadratic time.
        """
        uses, names = uses_in([Node(node) for node in self._body.node]), self._scope.names
        return {
            outer: node
            for name, outer in names.items()
            if outer in self._scope.varying and len(uses[name]) == 1 == list(names.values()).count(outer)
            for node, index in uses[name]
            if node.op == "Gather" and not index and not node.get("axis") and node.inputs[1] not in names
        }

    def _pullback(self, *grads: str | None) -> Gradients:
        b, scope, count, floats = self._b, self._scope, len(self._starts), self._floats
        rows = self._row_reads()
        summed = [name for name in scope.varying if name not in rows]
        taps = [node.output for node in rows.values()]
        given = {at: grad for at, grad in enumerate(grads) if at >= count and grad}
        totals = [
            grads[at] or b.same_shape(b.zeros_like(self._starts[at]), self._starts[at]) for at in floats
        ]
        totals += [b.same_shape(b.zeros_like(name), name) for name in summed]

        def step(*names: str) -> list[str]:
            carried, sums = names[: len(floats)], names[len(floats) : len(totals)]
            (number, *states), to_items = names[len(totals) :][: 1 + count], names[len(totals) + 1 + count :]
            wanted, more = [*(states[at] for at in floats), *summed], [n.inputs[1] for n in rows.values()]
            _, *built = scope.build(self._body, [number, self._going, *states], wanted + taps, taps + more)
            taken, places = built[len(grads) :][: len(rows)], built[len(grads) + len(rows) :]
            results = [built[at] for at in (*floats, *given)]
            found = scope.pull_back(results, [*carried, *to_items], wanted + taken)
            added = map(b.add, sums, found[len(floats) :])
            return [*found[: len(floats)], *added, *found[len(totals) :], *places]

        series = [*self._kept, *given.values()]
        body = b.typed_subgraph(step, totals, series)
        backwards = {"num_scan_inputs": len(series), "scan_input_directions": [1] * len(series)}
        found = b.ops(len(body.output), "Scan", *totals, *series, body=body, **backwards)
        to_outer: dict[str, str | None] = dict(zip(summed, found[len(floats) :], strict=False))
        stacks = list(map(self._series, found[len(totals) :], _outputs(body)[len(totals) :]))
        for name, grad, places in zip(rows, stacks, stacks[len(rows) :], strict=False):
            reading = Node(helper.make_node("Gather", [name, places], [grad]))
            to_outer[name] = next(iter(gather(b, reading, grad)), None)
        return [*found[: len(floats)], *(to_outer[name] for name in scope.varying)]


def loop(scope: Scope, node: Node) -> list[str]:
    return _Loop(scope, node).forward()


def scan(scope: Scope, node: Node) -> list[str]:
    """A Scan is a Loop that takes a row of each series itself."""
    b, body, count = scope.b, GraphProto(), len(node.inputs) - node.get("num_scan_inputs")
    if any(any(value) for name, value in node.attributes.items() if name.startswith("scan_")):
        raise Unsupported("runs backwards, or along another axis than the first")
    body.CopyFrom(node.get("body"))
    number, going, series = b.fresh("number"), b.fresh("going"), node.inputs[count:]
    for value, name in zip(body.input[count:], series, strict=True):
        body.node.insert(0, helper.make_node("Gather", [name, number], [value.name]))
    del body.input[count:]
    for values, name in ((body.input, going), (body.input, number), (body.output, going)):
        values.insert(0, helper.make_empty_tensor_value_info(name))
    length = b.op("Squeeze", b.op("Shape", series[0], end=1))
    as_loop = Node(helper.make_node("Loop", [length, "", *node.inputs[:count]], node.outputs, body=body))
    varying = dict.fromkeys([*scope.varying, *(x for x in series if b.element_type(x) == TensorProto.FLOAT)])
    return loop(
        replace(scope, names={**scope.names, **{x: x for x in series}}, varying=list(varying)), as_loop
    )


CONTROL_FLOW = {"If": branches, "Loop": loop, "Scan": scan}
