"""What a model's first output holds, and scaling it to the labels' units."""

from collections.abc import Mapping

import numpy as np
from onnx import ModelProto, ValueInfoProto, helper, numpy_helper

from moniqua._util.arrays import Array
from moniqua.autodiff import final_activation, parameters, with_weights_as_inputs
from moniqua.autodiff.importing.editor import Editor
from moniqua.autodiff.marks import Mark, set_mark
from moniqua.autodiff.node import Node, rename
from moniqua.autodiff.roles import from_data
from moniqua.autodiff.standard import data_inputs
from moniqua.training.axes import likely_axes
from moniqua.training.inference import Predictor

_PASSING = {
    "Identity",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Flatten",
    "Transpose",
    "Cast",
    "Dropout",
    "Concat",
}
_PASSING |= {"Add", "Slice", "Gather", "ReduceMean", "GlobalAveragePool", "AveragePool", "Resize"}
_LAYERS = {"Gemm", "MatMul", "Conv", "ConvTranspose"}
_BOUNDED = {"Sigmoid", "HardSigmoid", "Softmax", "Tanh", "Clip", "Softsign"}
_POSITIVE = {"Relu", "Softplus", "Exp", "Abs"}
_SHAKES = (0, 1, -1, 10, -10)  # how hard the weights are disturbed, in units of their own size
_ROUNDING = 1e-3


def _last_operators(model: ModelProto) -> set[str]:
    """Those that give the output its range. A name ends in "*" if the operator has a stored operand."""
    nodes = [Node(proto) for proto in model.graph.node]
    varying = from_data(nodes, {value.name for value in data_inputs(model.graph)})
    pending, found = {model.graph.output[0].name}, set()
    for node in reversed(nodes):
        if pending.isdisjoint(node.outputs):
            continue
        if node.op in _PASSING:
            pending.update(varying.intersection(node.inputs))
        else:
            found.add(node.op if varying.issuperset(node.reads) else node.op + "*")
    return found


def mark_probabilities(model: ModelProto, inputs: Mapping[str, Array]) -> None:
    """Mark an output that holds probabilities whatever the weights, so that no loss squashes it again.

    There are too many ways to write a softmax or a sigmoid to know them by their nodes, so the model is run.
    """
    set_mark(model.graph, Mark.ACTIVATION, [])
    if final_activation(model) or _last_operators(model) <= {op + "*" for op in _LAYERS}:
        return
    if not _in_range(Predictor(model, 1).run(inputs)):
        return
    weights, random = parameters(model).trained, np.random.default_rng(0)
    predictor = Predictor(with_weights_as_inputs(model, weights)[0], 1)
    noise = {name: max(w.std(), 0.3) * random.standard_normal(w.shape) for name, w in weights.items()}
    shaken = (
        {name: np.asarray(w + s * noise[name], np.float32) for name, w in weights.items()} for s in _SHAKES
    )
    outputs = np.concatenate([np.atleast_1d(predictor.run(inputs, each)) for each in shaken])
    outputs = outputs[np.isfinite(outputs.reshape(len(outputs), -1)).all(1)]  # A plain Exp can overflow.
    if not outputs.size or not np.ptp(outputs) or not _in_range(outputs):
        return
    sums = [np.median(np.abs(outputs.sum(axis + 1) - 1)) for axis in likely_axes(outputs.shape[1:])]
    exclusive = outputs[0].size > 1 and min(sums) < _ROUNDING
    set_mark(model.graph, Mark.ACTIVATION, ["Softmax" if exclusive else "Sigmoid"])


def _in_range(outputs: Array) -> bool:
    return not ((outputs < -_ROUNDING) | (outputs > 1 + _ROUNDING)).any()


def scale_output(model: ModelProto, mean: Array, std: Array) -> bool:
    """Append a fixed scaling, so that the layers learn standard scores and the output has the labels' units.

    Returns False, and changes nothing, if the model's last operator scales or bounds the output itself.
    """
    last = _last_operators(model)
    kinds = {op.rstrip("*") for op in last}
    if kinds & _BOUNDED or last & {"Mul*", "Div*"}:
        return False
    if kinds & _POSITIVE:  # A shift would move the bound at zero.
        mean, std = np.zeros_like(mean), np.hypot(mean, std)
    graph, fresh = model.graph, Editor(model).fresh
    output = graph.output[0].name
    standard, centred, gain, shift = map(
        fresh, ("standard_scores", "centred_scores", "label_std", "label_mean")
    )
    rename(graph, {output: standard})
    graph.output[0].MergeFrom(ValueInfoProto(name=output))
    for name, value in ((gain, std), (shift, mean)):
        tensor = numpy_helper.from_array(np.asarray(value, np.float32))
        graph.node.append(helper.make_node("Constant", [], [name], value=tensor))
    graph.node.append(helper.make_node("Mul", [standard, gain], [centred]))
    graph.node.append(helper.make_node("Add", [centred, shift], [output]))
    return True
