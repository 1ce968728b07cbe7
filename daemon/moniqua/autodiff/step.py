"""From a forward model and a loss to the graph of one training step."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, TensorProto, helper

from moniqua.autodiff.analysis import Parameters, analyse
from moniqua.autodiff.backward import backpropagate
from moniqua.autodiff.builder import PORTABLE, Builder, Forms, Unsupported
from moniqua.autodiff.forward import Forward, Norm
from moniqua.autodiff.marks import Mark, marked
from moniqua.autodiff.node import Node, needed
from moniqua.autodiff.provenance import HOW_TO_EXPORT
from moniqua.autodiff.rebatch import unbake
from moniqua.autodiff.repair import repaired
from moniqua.autodiff.rules.dropout import SEED
from moniqua.autodiff.shapes import ShapeClash
from moniqua.autodiff.standard import add_data_inputs, convert_opset, opset_of
from moniqua.errors import MoniquaError

# Takes the name of the model's output; returns those of the scalar loss and of its gradient there.
Loss = Callable[[Builder, str], tuple[str, str]]

# Sizes to try for open dimensions other than the batch. A short table of positions rules out large ones.
_TRIAL_SIZES = ((96, 256), (32, 64), (8, 16), (2, 4))
_KEEP_VALUES = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
_TINY, _EPSILON = 1e-20, 3e-8  # They stand in for a probability that was rounded to 0, and for its gap to 1.


class SizeError(MoniquaError):
    """The model does not run at the sizes that were tried."""


@dataclass(frozen=True)
class StepGraph:
    """`model` takes the user's inputs, the loss's own, and each trained tensor and statistic by name."""

    model: ModelProto
    loss: str
    gradients: dict[str, str]  # for each trained tensor, the output that holds its gradient
    statistics: dict[str, str]  # for each running statistic, the output that holds its next value
    # If there are any, the model takes the float scalar `FROZEN`, which is 1 for inference mode or else 0.
    norms: list[Norm]
    # With `Forms.sparse_tables`, the caller completes an embedding table's gradient. Each entry names the
    # table, an output that holds row numbers, and an output that holds what to add to those rows.
    lookups: list[tuple[str, str, str]]
    seed: str | None  # an int64 scalar input that picks the dropout masks, if the model has dropout


def differentiate(
    model: ModelProto,
    loss: Loss,
    freeze: Sequence[str] = (),
    forms: Forms = PORTABLE,
    strip: Collection[str] = (),
    sample_shapes: Mapping[str, Sequence[int]] | None = None,
    train: Sequence[str] = (),
) -> StepGraph:
    """The step graph for `loss` on the model's first output.

    A loss on logits names in `strip` the final activations that it applies itself (Softmax, LogSoftmax,
    Sigmoid), and they are left out or undone. `sample_shapes` fixes an input's dimensions after the batch,
    which allows faster forms.
    """
    model = repaired(model)
    found = analyse(model, freeze, train)
    found.require_trainable()
    convert_opset(model)
    shapes = sample_shapes or {}
    try:
        model = unbake(model, found.trained, shapes)
        for sizes in _TRIAL_SIZES[:-1]:
            with suppress(ShapeClash):
                return _build(_start(model, found, forms, shapes, sizes), model, found, loss, strip)
        return _build(_start(model, found, forms, shapes, _TRIAL_SIZES[-1]), model, found, loss, strip)
    except ShapeClash as clash:
        raise SizeError(
            f"The model does not run on batches of any size: {clash}. Check that the data has the shape "
            f"that the model takes. If it comes from PyTorch, {HOW_TO_EXPORT}."
        ) from None
    except Unsupported as reason:
        raise MoniquaError(f"The loss {reason}. Export the model with the shape of its output.") from None


def _start(
    model: ModelProto,
    found: Parameters,
    forms: Forms,
    shapes: Mapping[str, Sequence[int]],
    sizes: tuple[int, int],
) -> Builder:
    """A Builder that holds the model's inputs and tensors."""
    declared = {value.name: value.type for value in (*model.graph.value_info, *model.graph.output)}
    b = Builder(opset_of(model), forms, declared, other_sizes=sizes)
    add_data_inputs(b, model, shapes)
    for name, array in (found.trained | found.statistics).items():
        b.input(name, np.float32, array.shape)
    for tensor in model.graph.initializer:
        if tensor.name not in b.inputs:
            b.store(tensor)
    return b


def _build(b: Builder, model: ModelProto, found: Parameters, loss: Loss, strip: Collection[str]) -> StepGraph:
    output = model.graph.output[0].name
    nodes = needed([Node(proto) for proto in model.graph.node], [output])
    activation, chain = _final_activation(model, nodes)
    stripped = activation in strip and bool(chain)
    if stripped:
        nodes[nodes.index(chain[-1])] = Node(helper.make_node("Identity", chain[0].inputs, chain[-1].outputs))
    forward = Forward(b, found.trained, found.statistics)
    forward.run(nodes)
    logits = forward.name(output)
    if strip and activation and not stripped:
        chances = b.op("Exp", logits) if activation == "LogSoftmax" else logits
        logits = _logits(b, chances, exclusive=activation == "Softmax" and activation in strip)
    value, gradient = loss(b, logits)
    gradients = backpropagate(b, {logits: gradient}, list(found.trained))
    lookups = [name for _, *pair in b.lookups for name in pair]
    outputs = b.distinct([value, *gradients, *forward.statistics.values(), *lookups])
    names = iter(outputs)
    return StepGraph(
        b.model(outputs, model.opset_import),
        next(names),
        {name: next(names) for name in found.trained},
        {name: next(names) for name in forward.statistics},
        list(forward.norms.values()),
        [(table, next(names), next(names)) for table, _, _ in b.lookups],
        SEED if SEED in b.inputs else None,
    )


def _logits(b: Builder, chances: str, exclusive: bool) -> str:
    """The logits of classes that exclude each other, or else those of independent yeses."""
    logs = b.op("Log", b.add(chances, _TINY))
    rest = b.add(b.op("Abs", b.sub(1.0, chances)), _EPSILON)
    return logs if exclusive else b.sub(logs, b.op("Log", rest))


def final_activation(model: ModelProto) -> str | None:
    """Softmax, LogSoftmax or Sigmoid, if the model's first output comes from one or amounts to one."""
    return _final_activation(model, [Node(proto) for proto in model.graph.node])[0]


def _final_activation(model: ModelProto, nodes: Sequence[Node]) -> tuple[str | None, list[Node]]:
    """The activation's name, and the nodes that compute it if only changes of shape follow them."""
    producers = {name: node for node in nodes for name in node.outputs}
    last = producers.get(model.graph.output[0].name)
    while last and (last.op in _KEEP_VALUES or (last.op == "Cast" and last.get("to") == TensorProto.FLOAT)):
        last = producers.get(last.inputs[0])
    if last and last.op == "Log" and (inner := producers.get(last.inputs[0])) and inner.op == "Softmax":
        return "LogSoftmax", [inner, last]
    if last and last.op in ("Softmax", "LogSoftmax", "Sigmoid"):
        return last.op, [last]
    return next(iter(marked(model.graph, Mark.ACTIVATION)), None), []
