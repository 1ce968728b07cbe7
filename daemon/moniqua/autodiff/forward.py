"""The forward pass of a training step."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from moniqua.autodiff import blocked
from moniqua.autodiff.backward import blaming
from moniqua.autodiff.blocked.layers import channels_of
from moniqua.autodiff.builder import Builder
from moniqua.autodiff.control import CONTROL_FLOW, Scope
from moniqua.autodiff.node import Node
from moniqua.autodiff.rules.dropout import drop
from moniqua.autodiff.rules.normalization import normalize_batch, normalize_by_statistics
from moniqua.autodiff.standard import constant_in, definition
from moniqua.autodiff.table import DEFINED, LOWERINGS, results, sources

FROZEN = "moniqua/frozen"


class Norm(NamedTuple):
    """A BatchNorm layer that keeps running statistics."""

    mean: str
    variance: str
    momentum: float  # the share of the old statistics that a step keeps
    flat: bool = False  # whether a sample has a single value for each channel


class Forward:
    """Copies a model's nodes into a Builder, in training mode and in operators that have gradient rules."""

    def __init__(self, b: Builder, trained: Iterable[str], statistics: Collection[str] = ()) -> None:
        self.b = b
        self.statistics = {name: name for name in statistics}  # the name of each one's latest value
        self.norms: dict[str, Norm] = {}  # by the name of the running mean
        self._varying = set(trained)
        self._renamed: dict[str, str] = {}
        self._dropouts = 0

    def name(self, original: str) -> str:
        """What a value of the model is called in the Builder."""
        return self._renamed.get(original, original)

    def run(self, nodes: Iterable[Node]) -> None:
        for original in nodes:
            node = original.reading(map(self.name, original.inputs))
            varies = not self._varying.isdisjoint(map(self.name, sources(original)))
            with blaming(node):
                outputs = self._restate(node, varies)
            if outputs is None:
                self._keep(node)
            else:
                self._renamed.update(
                    (old, new) for old, new in zip(node.outputs, outputs, strict=False) if old
                )
            if varies:
                self._varying.update(map(self.name, results(node)))

    def _keep(self, node: Node) -> None:
        for name in node.captured:  # a subgraph reads outer values by their old names
            if name in self._renamed and name not in self.b.producers:
                self.b.append(Node(helper.make_node("Identity", [self.name(name)], [name])))
        self.b.append(node)
        for probe in self.b.probes:
            probe.type(next(filter(None, node.outputs)))  # This reports a clash of sizes at its own node.

    def _restate(self, node: Node, varies: bool) -> Sequence[str] | None:
        b = self.b
        if (value := constant_in(node)) is not None:
            return [b.constant(value, name=node.output)]
        if node.op == "Identity":
            return node.inputs
        if node.op == "CastLike" and (kind := b.element_type(node.inputs[1])):
            cast = Node(helper.make_node("Cast", node.inputs[:1], node.outputs, node.label, to=kind))
            return self._inline([cast], node.outputs)
        if node.op in ("Conv", "ConvTranspose", "Gemm") and varies and not b.has_shape(node.inputs[0]):
            b.declare(node.inputs[0], [None] * b.rank(node.inputs[1]))  # It has the rank of the weights.
        if node.op == "Dropout":
            self._dropouts += 1
            return drop(b, node, self._dropouts)
        if node.op == "BatchNormalization":
            return self._batch_norm(node, varies)
        if node.op == "If" and (condition := b.value(node.inputs[0])) is not None:
            branch = node.get("then_branch" if condition.item() else "else_branch")
            for tensor in branch.initializer:
                b.constant(numpy_helper.to_array(tensor), name=tensor.name)
            return self._inline(list(map(Node, branch.node)), [value.name for value in branch.output])
        if varies and node.op in CONTROL_FLOW:
            return CONTROL_FLOW[node.op](self._scope(node), node)
        if varies and (outputs := blocked.lower(b, node)):
            return outputs
        if varies and node.op in LOWERINGS:
            return LOWERINGS[node.op](b, node)
        if varies and node.op in DEFINED:
            return self._inline(*definition(b, node))
        return None

    def _scope(self, node: Node) -> Scope:
        b, names = self.b, {name: self.name(name) for name in node.captured}
        floats = (name for name in dict.fromkeys(names.values()) if b.element_type(name) == TensorProto.FLOAT)

        def inline(nodes: Sequence[Node], varying: Collection[str], outputs: Sequence[str]) -> list[str]:
            return Forward(b, varying)._inline(nodes, outputs)

        return Scope(b, names, [name for name in floats if name in self._varying], inline)

    def _batch_norm(self, node: Node, varies: bool) -> Sequence[str] | None:
        x, (mean, variance) = node.inputs[0], node.inputs[3:]
        if mean in self.statistics:
            flat = set(self.b.shape(x)[2:]) <= {1}
            self.norms[mean] = Norm(mean, variance, node.get("momentum", 0.9), flat)
            frozen = self.b.input(FROZEN, np.float32, [])
            output, self.statistics[mean], self.statistics[variance] = normalize_batch(
                channels_of(self.b, x), node, self.statistics[mean], self.statistics[variance], frozen
            )
            return [output]
        if node.get("training_mode"):  # This layer keeps no running statistics.
            return normalize_batch(channels_of(self.b, x), node, mean, variance)
        return [normalize_by_statistics(channels_of(self.b, x), node)] if varies else None

    def _inline(self, nodes: Sequence[Node], outputs: Sequence[str]) -> list[str]:
        self.run(nodes)
        return [self.name(name) for name in outputs]
