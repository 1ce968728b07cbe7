"""The tables that say how each operator is differentiated. The modules in `rules` fill them.

A *rule* turns the gradient of a node's output into nodes for the gradients of its inputs. A *lowering*
restates a node, on the way forward, in operators that have rules. Those in `DEFINED` are expanded into
the functions that the ONNX standard defines them by.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from onnx import TensorProto

from moniqua.autodiff.builder import Builder
from moniqua.autodiff.node import Node

Gradients = Sequence[str | None]  # one for each input; the list may stop after the last that has one
Lowering = Callable[[Builder, Node], Sequence[str] | None]  # the new outputs, or None to keep the node
R = TypeVar("R", bound=Callable[..., Gradients])


@dataclass(frozen=True)
class Rule:
    apply: Callable[..., Gradients]
    broadcasts: bool  # Its results have the output's shape, and must be summed to each input's shape.
    every_output: bool  # It takes a gradient, or None, for each output and not just for the first.


RULES: dict[str, Rule] = {}
LOWERINGS: dict[str, Lowering] = {}

DEFINED = frozenset(
    {"Attention", "Celu", "CenterCropPad", "MeanVarianceNormalization", "Mish", "ReduceL1", "ReduceLogSum"}
    | {"ReduceSumSquare", "RotaryEmbedding", "Shrink", "SwiGLU", "Swish", "ThresholdedRelu"}
)

# These are piecewise constant, so their gradient is zero. An operator with no rule is an error instead.
NO_GRADIENT = frozenset(
    {"ArgMax", "ArgMin", "Ceil", "ConstantOfShape", "Equal", "EyeLike", "Floor", "Greater", "GreaterOrEqual"}
    | {"Hardmax", "IsInf", "IsNaN", "Less", "LessOrEqual", "NonMaxSuppression", "NonZero"}
    | {"RandomNormalLike", "RandomUniformLike", "Bernoulli", "Round", "Shape", "Sign", "Size"}
)
FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)

# How many of each operator's first inputs are data. The others are settings, such as shapes and axes.
_DATA_INPUTS = dict.fromkeys(
    ("CastLike", "Dropout", "Expand", "Gather", "GatherElements", "GatherND", "Reshape", "Resize", "Slice"), 1
)


_RESTATED = ("BatchNormalization", "CastLike", "Dropout", "If", "Loop", "Scan")  # by the forward pass itself


def is_differentiable(op: str) -> bool:
    return op in RULES or op in LOWERINGS or op in DEFINED or op in _RESTATED


def rule(*ops: str, broadcasts: bool = False, every_output: bool = False) -> Callable[[R], R]:
    def register(function: R) -> R:
        RULES.update(dict.fromkeys(ops, Rule(function, broadcasts, every_output)))
        return function

    return register


def lowering(*ops: str) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(ops, function))
        return function

    return register


def sources(node: Node) -> list[str]:
    """The values that a gradient passes back to."""
    if node.op in NO_GRADIENT or (node.op == "Cast" and node.get("to") not in FLOATS):
        return []
    return node.reads[: _DATA_INPUTS.get(node.op)]


def results(node: Node) -> list[str]:
    """The outputs that can carry a gradient: not indices or masks."""
    return node.outputs[:1] if node.op in ("TopK", "MaxPool", "Dropout") else list(filter(None, node.outputs))


def downstream(nodes: Sequence[Node], names: set[str]) -> set[str]:
    """`names`, and every value that varies smoothly with one of them."""
    reached = set(names)
    for node in nodes:
        if not reached.isdisjoint(sources(node)):
            reached.update(results(node))
    return reached


def upstream(nodes: Sequence[Node], name: str) -> set[str]:
    """`name`, and every value that its gradient reaches."""
    reached = {name}
    for node in reversed(nodes):
        if not reached.isdisjoint(results(node)):
            reached.update(sources(node))
    return reached
