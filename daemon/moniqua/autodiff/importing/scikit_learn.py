"""Restates what skl2onnx writes: weights in attributes, and a label in front of the probabilities."""

import re
from collections.abc import Callable
from functools import partial

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from moniqua.autodiff.importing.editor import Editor
from moniqua.autodiff.marks import Mark
from moniqua.autodiff.node import Node, needed
from moniqua.autodiff.table import FLOATS

_ML = "ai.onnx.ml."
_TRANSFORMS = {"NONE": "Identity", "LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}
_FIXED = re.compile(r"transform_matrix|^(half|negate|unity)[_\d]*$")  # PCA's matrix, and plain constants


def convert(editor: Editor) -> list[str]:
    """Returns the names of the classes, if the model has any."""
    classes = _classes(editor)
    for node in editor.nodes():
        if (restate := _RESTATED.get(node.op)) and (new := restate(editor, node)):
            editor.replace(node, new)
    _scores_first(editor)
    if editor.model.producer_name == "skl2onnx":
        editor.mark(Mark.FIXED, (name for name in editor.tensors if _FIXED.search(name)))
        _keep_rows(editor)
    return classes


def _labels(node: Node) -> list[str] | list[int]:
    names = [label.decode(errors="replace") for label in node.get("classlabels_strings", [])]
    return names or list(node.get("classlabels_ints") or node.get("classlabels_int64s") or [])


def _classes(editor: Editor) -> list[str]:
    nodes = editor.nodes()
    chosen = {node.output for node in nodes if node.op == "ArgMax"}
    for node in reversed(nodes):  # An ensemble chooses after its members, which have classes of their own.
        if node.op == _ML + "LinearClassifier":
            return list(map(str, _labels(node)))
        if node.op == _ML + "ArrayFeatureExtractor" and node.inputs[1] in chosen:
            stored = editor.tensors.get(node.inputs[0])
            return list(map(str, numpy_helper.to_array(stored).ravel().tolist())) if stored else []
    return []


def _linear(editor: Editor, node: Node, classifies: bool) -> list[NodeProto] | None:
    transform, labels = _TRANSFORMS.get(node.get("post_transform", "NONE")), _labels(node)
    rows = len(node.get("intercepts", [])) or len(labels) or node.get("targets", 1)
    if transform is None or (classifies and rows != len(labels)):
        return None
    weights = np.reshape(node.get("coefficients"), (rows, -1))
    biases = np.array(node.get("intercepts") or [0] * rows)
    # Two classes share one row of weights, which the file holds twice, with opposite signs.
    mirrored = classifies and rows == 2 and not weights.sum(0).any() and not biases.sum()
    new = [editor.op("Cast", node.inputs[0], to=TensorProto.FLOAT)]
    stored = (
        editor.store("coef", weights[int(mirrored) :]),
        editor.store("intercept", biases[int(mirrored) :]),
    )
    new.append(editor.op("Gemm", new[-1].output[0], *stored, transB=1))
    if mirrored:
        new.append(editor.op("Neg", yes := new[-1].output[0]))
        new.append(editor.op("Concat", new[-1].output[0], yes, axis=1))
        if transform == "Sigmoid":  # These are the same probabilities, in the form that cross-entropy takes.
            new.append(editor.op("Mul", new[-1].output[0], editor.store("half", 0.5)))
            transform = "Softmax"
    if classifies:
        names = editor.store("classes", labels, object if isinstance(labels[0], str) else np.int64)
        best = editor.op("ArgMax", scores := new[-1].output[0], axis=1, keepdims=0)
        label = editor.op("Gather", names, best.output[0])
        label.output[0] = node.outputs[0]
        return [*new, best, label, editor.op(transform, scores)]
    return [*new, editor.op(transform, new[-1].output[0])]


def _scaler(editor: Editor, node: Node) -> list[NodeProto]:
    offset = editor.store("offset", node.get("offset", [0]))
    scale = editor.store("scale", node.get("scale", [1]))
    editor.mark(Mark.FIXED, (offset, scale))
    cast = editor.op("Cast", node.inputs[0], to=TensorProto.FLOAT)
    centred = editor.op("Sub", cast.output[0], offset)
    return [cast, centred, editor.op("Mul", centred.output[0], scale)]


def _normalizer(editor: Editor, node: Node) -> list[NodeProto] | None:
    source = next((other for other in editor.nodes() if node.inputs[0] in other.outputs), None)
    order = {"L1": 1, "L2": 2}.get(node.get("norm"))
    if order == 1 and source and source.op == "Softmax":  # Its values add up to 1 already.
        return [editor.op("Identity", node.inputs[0])]
    return [editor.op("LpNormalization", node.inputs[0], p=order)] if order else None


def _columns(editor: Editor, node: Node) -> list[NodeProto] | None:
    if node.inputs[0] in editor.tensors or node.inputs[1] not in editor.tensors:
        return None
    columns = numpy_helper.to_array(editor.tensors[node.inputs[1]]).ravel()
    return [editor.op("Gather", node.inputs[0], editor.store("columns", columns, np.int64), axis=-1)]


_RESTATED: dict[str, Callable[[Editor, Node], list[NodeProto] | None]] = {
    _ML + "LinearClassifier": partial(_linear, classifies=True),
    _ML + "LinearRegressor": partial(_linear, classifies=False),
    _ML + "Scaler": _scaler,
    _ML + "Normalizer": _normalizer,
    _ML + "ArrayFeatureExtractor": _columns,
}


def _scores_first(editor: Editor) -> None:
    """A label passes no gradient, so the scores that it was chosen from become the first output."""
    outputs, nodes = editor.graph.output, editor.nodes()
    floats = [value for value in outputs if value.type.tensor_type.elem_type in FLOATS]
    if floats[:1] == [outputs[0]]:
        return
    sources = needed(nodes, [value.name for value in outputs])
    behind = [node.inputs[0] for op in (_ML + "ZipMap", "ArgMax") for node in sources[::-1] if node.op == op]
    if floats:
        first = helper.make_value_info(floats[0].name, floats[0].type)
        outputs.remove(floats[0])
    elif behind:
        first = helper.make_tensor_value_info(behind[0], TensorProto.FLOAT, editor.shapes().get(behind[0]))
    else:
        return
    editor.notes.append(f"The export gives `{first.name}` first, and `{outputs[0].name}` after it.")
    outputs.insert(0, first)


def _keep_rows(editor: Editor) -> None:
    """The converter puts all the outputs of an MLPRegressor into one column."""
    last, output = editor.nodes()[-1], editor.graph.output[0]
    if last.op != "Reshape" or last.output != output.name:
        return
    shape = editor.shapes().get(last.inputs[0]) or ()
    if len(shape) == 2 and (shape[1] or 0) > 1:
        editor.replace(last, [editor.op("Identity", last.inputs[0])])
        output.CopyFrom(helper.make_tensor_value_info(output.name, TensorProto.FLOAT, shape))
        editor.drop_unused()
