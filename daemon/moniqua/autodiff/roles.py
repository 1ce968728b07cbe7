"""Tells weights from constants. ONNX stores both as initializers, so the evidence is their use and name."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto

import numpy as np

from moniqua._util.arrays import Array
from moniqua.autodiff.node import Node
from moniqua.autodiff.provenance import Provenance, is_invented, module_of
from moniqua.autodiff.table import downstream, sources

_NORMS = ("Batch", "Group", "Instance", "Layer", "RMS")
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_WEIGHT_INPUTS: dict[str, Sequence[int]] = {
    **{f"{kind}Normalization": (1, 2) for kind in _NORMS},
    **dict.fromkeys(("Conv", "ConvTranspose"), (1, 2)),
    **dict.fromkeys(("Gemm", "MatMul", "Einsum"), (0, 1, 2)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2, 3)),
    "Gather": (0,),
    "PRelu": (1,),
}
_WEIGHT_NAME = re.compile(r"(weight|bias|gamma|beta|kernel)(_[a-z]|:0)?$")
_LEARNED_NAME = re.compile(r"emb|token|(^|[._/])pos", re.IGNORECASE)
_FIXED_NAME = re.compile(r"(^|[._/])(mean|std|var|freqs?|masks?|anchors?|grid|window|eps)($|[._/])")
_MASKING = 1e4  # an added value this large is there to hide something from a softmax


class Role(Enum):
    WEIGHT = auto()
    LIKELY_WEIGHT = auto()
    LIKELY_CONSTANT = auto()
    CONSTANT = auto()
    STATISTIC = auto()


Use = tuple[Node, int]


def uses_in(nodes: Sequence[Node]) -> dict[str, list[Use]]:
    uses: dict[str, list[Use]] = defaultdict(list)
    for node in nodes:
        for index, name in enumerate(node.reads if node.captured else node.inputs):
            uses[name].append((node, index))
    return uses


def from_data(nodes: Sequence[Node], inputs: set[str]) -> set[str]:
    """The values that depend on the samples, and not just on their shape."""
    reached = set(inputs)
    for node in nodes:
        if node.op not in ("Shape", "Size") and not reached.isdisjoint(node.reads):
            reached.update(node.outputs)
    return reached


def is_layer(node: Node, index: int) -> bool:
    return index in _WEIGHT_INPUTS.get(node.op, ())


def is_statistic(node: Node, index: int) -> bool:
    return node.op == "BatchNormalization" and index > 2


class Roles:
    """Judges each initializer by the operators in which it first meets the samples."""

    def __init__(
        self, nodes: Sequence[Node], arrays: Mapping[str, Array], inputs: set[str], origin: Provenance
    ) -> None:
        self._arrays, self._origin, self._uses = arrays, origin, uses_in(nodes)
        self._producers = {name: node for node in nodes for name in node.outputs}
        self._from_data = from_data(nodes, inputs)
        self._in_layers = {name for name in arrays if any(is_layer(*use) for use in self.meetings(name))}
        self._learned = downstream(nodes, self._in_layers)

    def meetings(self, name: str) -> Iterator[Use]:
        """Where a tensor meets the data, after any transposing, slicing or scaling of its own."""
        pending, seen = [name], {name}
        while pending:
            value = pending.pop()
            for node, index in self._uses[value]:
                if value not in sources(node):
                    continue
                if not self._from_data.isdisjoint(node.reads):
                    yield node, index
                elif node.op not in ("Pow", "Clip", "Pad") or index == 0:
                    pending += [output for output in node.outputs if output not in seen]
                    seen.update(node.outputs)

    def of(self, name: str) -> Role:
        meetings, array = list(self.meetings(name)), self._arrays[name]
        if any(is_statistic(*use) for use in meetings):
            return Role.STATISTIC
        if name in self._origin.weights or name in self._origin.fixed:
            return Role.WEIGHT if name in self._origin.weights else Role.CONSTANT
        if not meetings or name in self._origin.buffers or self._only_from_buffers(meetings, name):
            return Role.CONSTANT
        if name in self._origin.parameters or self._is_layers_own(name):
            return Role.WEIGHT
        if _WEIGHT_NAME.search(name) and not _is_mask(array):
            return Role.WEIGHT
        if any(self._is_bias(node) for node, _ in meetings) and array.ndim and not _is_mask(array):
            return Role.WEIGHT
        operands = [node for node, _ in meetings if node.op in ("Add", "Mul", "Concat", "Attention")]
        if _is_mask(array) or _is_sinusoid(array) or _FIXED_NAME.search(name):
            return Role.CONSTANT
        inside = any(not self._learned.isdisjoint(node.inputs) for node in operands)  # not input scaling
        if array.size > 1 and operands and (inside or _LEARNED_NAME.search(name)):
            unlisted = self._origin.parameters and not self._origin.parameters - set(self._arrays)
            return Role.CONSTANT if unlisted else Role.LIKELY_WEIGHT
        doubtful = not is_invented(name) and any(not self._learned.isdisjoint(n.inputs) for n, _ in meetings)
        return Role.LIKELY_CONSTANT if doubtful else Role.CONSTANT

    def _is_layers_own(self, name: str) -> bool:
        """Whether it is a layer's weight, and not a scalar that scales one or a table of sines."""
        array = self._arrays[name]
        direct = any(is_layer(*use) for use in self._uses[name])
        return (
            name in self._in_layers
            and (array.size > 1 or array.ndim > 1 or direct)
            and not _is_sinusoid(array)
        )

    def _is_bias(self, node: Node) -> bool:
        products = [self._producers.get(name) for name in node.inputs] if node.op == "Add" else []
        return any(p and p.op in _PRODUCTS and not self._from_data.issuperset(p.inputs) for p in products)

    def _only_from_buffers(self, meetings: Sequence[Use], name: str) -> bool:
        """Whether the exporter computed the tensor in modules that have no parameter to make it from."""
        if not self._origin.parameters or name in self._origin.parameters:
            return False
        if any(self._origin.parameters.intersection(self._origin.tensors(node)) for node, _ in meetings):
            return False
        modules = {module_of(node) for node, _ in meetings if self._origin.is_traced(node)}
        lost = {parameter.rpartition(".")[0] for parameter in self._origin.parameters - set(self._arrays)}
        return bool(modules) and modules.isdisjoint(lost)


def _is_mask(array: Array) -> bool:
    hides = not (np.abs(array) < _MASKING).all()
    return hides or (array.ndim > 1 and 0 < array.mean() < 1 and bool(((array == 0) | (array == 1)).all()))


def _is_sinusoid(array: Array) -> bool:
    """Whether it is a position table of sines and cosines, whose rows have a mean square of 1/2."""
    if array.ndim < 2 or array.shape[-1] < 4 or array.size == array.shape[-1]:
        return False
    rows = array.reshape(-1, array.shape[-1])[:64]
    return bool(np.allclose((rows**2).mean(1), 0.5, atol=1e-4) and np.ptp(rows) > 0)
