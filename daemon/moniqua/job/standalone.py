"""Turning an export into a model that takes raw columns or pixels and gives finished answers.

The graph does what data/ does before the model and what answers.py does after it, and tests hold them equal.
"""

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper, version_converter

from moniqua.autodiff.node import every_graph
from moniqua.data.cells import TRUTHS, Missing
from moniqua.data.inputs import Feed, column_of, picture_shape
from moniqua.data.names import listing
from moniqua.data.samples import Loaded, Samples, no_labels
from moniqua.data.settings import Column
from moniqua.data.spec import STANDALONE_KEY, Input, Spec
from moniqua.errors import MoniquaError
from moniqua.job.answers import Answers, Kind
from moniqua.job.model_files import parse_model
from moniqua.training.inference import Predictor

_VERSION = "1"
_INNER = "model/"  # The export's own names get this, since a column may be called x too.
_LEAST_OPSET, _RESIZING_OPSET = 13, 18  # Before the second, Resize cannot filter as Pillow does.
_ML = "ai.onnx.ml"


def standalone(plain: ModelProto) -> tuple[ModelProto, list[str]]:
    """The standalone form of a plain export, and any warnings about it."""
    answers = Answers(plain)
    spec, picture = answers.spec, _picture(answers.spec)
    model = _prefixed(_upgraded(plain, _RESIZING_OPSET if picture else _LEAST_OPSET))
    graph, first = _Graph(_opset(model), spec.batch_size or "batch"), spec.inputs[0]
    if graph.opset < _LEAST_OPSET:
        raise MoniquaError(
            f"The model has opset {graph.opset}, and cannot be converted to {_LEAST_OPSET}. Make the job "
            "from a model with a later opset, or export without --standalone."
        )
    if picture:
        _fed(graph, _pixels(graph, picture, spec.data.pixel_range), picture, first, spec, photos=True)
    else:
        for wanted in spec.inputs:
            (_from_columns if spec.data.used_columns else _passed)(graph, wanted, spec)
    nodes = [*graph.nodes, *model.graph.node]
    _answer(graph, answers, model.graph.output[0].name)
    nodes += graph.nodes[len(nodes) - len(model.graph.node) :]
    for name, values in (("node", nodes), ("input", graph.inputs), ("output", graph.outputs)):
        model.graph.ClearField(name)
        getattr(model.graph, name).extend(values)
    _declare(model, spec)
    Predictor(model, threads=1)  # If the runtime cannot load it, that must show now.
    return model, answers.warnings


def standalone_file(export: bytes) -> tuple[bytes, str, list[str]]:
    """The same for a file's bytes, with a note on what it takes and gives."""
    model, warnings = standalone(parse_model(export, "The export"))
    takes, gives = ([value.name for value in side] for side in (model.graph.input, model.graph.output))
    return model.SerializeToString(), f"It takes {listing(takes)}, and gives {listing(gives)}.", warnings


class _Graph:
    """The nodes, inputs and outputs that go around the export."""

    def __init__(self, opset: int, batch: int | str) -> None:
        self.opset, self._batch = opset, batch
        self.nodes: list[NodeProto] = []
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[ValueInfoProto] = []

    def op(self, kind: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or f"standalone/{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def constant(self, value: ArrayLike, dtype: Any = np.float32) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))

    def reshaped(self, x: str, *sample: int) -> str:
        return self.op("Reshape", x, self.constant([-1, *sample], np.int64))

    def cast(self, x: str, dtype: Any = np.float32, output: str = "") -> str:
        return self.op("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), output=output)

    def mean(self, x: str) -> str:
        """Over the second axis."""
        if self.opset < 18:
            return self.op("ReduceMean", x, axes=[1], keepdims=0)
        return self.op("ReduceMean", x, self.constant([1], np.int64), keepdims=0)

    def input(self, name: str, dtype: Any, sample: Any, about: str) -> str:
        self.inputs.append(self._value(name, dtype, sample, about))
        return name

    def output(self, name: str, x: str, dtype: Any, sample: Any, about: str) -> None:
        while any(value.name == name for value in self.inputs):
            name += "_"
        self.outputs.append(self._value(self.op("Identity", x, output=name), dtype, sample, about))

    def _value(self, name: str, dtype: Any, sample: Any, about: str) -> ValueInfoProto:
        shape = None if sample is None else [self._batch, *sample]
        return helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape, about
        )


def _picture(spec: Spec) -> tuple[int, ...] | None:
    """The (height, width, channels) of the model's photos, if it takes photos."""
    if len(spec.inputs) == 1 and (spec.data.image_size or spec.data.pixel_scale):
        with suppress(MoniquaError):
            return picture_shape(spec)
    return None


def _pixels(graph: _Graph, picture: tuple[int, ...], levels: list[float]) -> str:
    (height, width, channels), resizes = picture, graph.opset >= _RESIZING_OPSET
    sides = ["height", "width"] if resizes else [height, width]
    about = f"Upright {'RGB' if channels == 3 else 'grey'} pixels, as they stand in the file."
    x = graph.cast(
        graph.input("image", np.float32 if levels else np.uint8, [*sides, *[3] * (channels == 3)], about)
    )
    x = x if channels == 3 else graph.op("Unsqueeze", x, graph.constant([3], np.int64))
    if levels:
        x = graph.op("Where", graph.op("IsNaN", x), graph.constant(levels[0]), x)
        x = graph.op("Sub", x, graph.constant(levels[0]))
        x = graph.op("Mul", x, graph.constant(255 / (levels[1] - levels[0])))
    if resizes:
        x = graph.op("Transpose", x, perm=[0, 3, 1, 2])
        for axis, side in (
            (3, width),
            (2, height),
        ):  # Pillow takes them in this order, and rounds after each.
            shape = graph.op("Shape", x)
            size = graph.op(
                "Where", graph.constant(np.arange(4) == axis, bool), graph.constant(side, np.int64), shape
            )
            x = graph.op("Resize", x, "", "", size, mode="linear", antialias=1, exclude_outside=1)
            x = x if levels else graph.op("Floor", graph.op("Add", x, graph.constant(0.5)))
        x = graph.op("Transpose", x, perm=[0, 2, 3, 1])
    return x


def _from_columns(graph: _Graph, wanted: Input, spec: Spec) -> None:
    data, rows = spec.data, [spec.data.window] if spec.data.window else []
    if len(spec.inputs) > 1:
        data = data.model_copy(update={"columns": [column_of(wanted, data)]})
    parts = [_column(graph, column, rows, Missing(data.missing)) for column in data.used_columns]
    shape = (*rows, sum(column.width for column in data.used_columns))
    _fed(graph, graph.op("Concat", *parts, axis=-1), shape, wanted, replace(spec, data=data), photos=False)


def _column(graph: _Graph, column: Column, rows: list[int], missing: Missing) -> str:
    """One column's inputs of the model, unscaled, along the last axis."""
    if column.use == "category":
        about = f"One of {listing(column.values)}. Any other text counts as blank."
        places = _looked_up(
            graph,
            graph.input(column.name, object, rows, about),
            {name: at for at, name in enumerate(column.values)},
            -1,
        )
        return graph.cast(
            graph.op("Equal", graph.reshaped(places, *rows, 1), graph.constant(range(column.width)))
        )
    if column.values:
        about = f"One of {listing(column.values)}. Any other text counts as blank."
        x = _looked_up(
            graph, graph.input(column.name, object, rows, about), TRUTHS | {"0": 0, "1": 1}, column.mean
        )
        return graph.reshaped(x, *rows, 1)
    x = graph.input(column.name, np.float32, rows, "In its own unit. NaN is a blank.")
    blank = graph.op("IsNaN", x)
    for code in (*column.missing, *missing.values):
        blank = graph.op("Or", blank, graph.op("Equal", x, graph.constant(code)))
    return graph.reshaped(graph.op("Where", blank, graph.constant(column.mean), x), *rows, 1)


def _looked_up(graph: _Graph, x: str, meanings: dict[str, float], default: float) -> str:
    """ONNX cannot fold the case of a text on every system, so each usual spelling is listed."""
    table: dict[str, float] = {}
    for text, value in meanings.items():
        cases = [text.lower(), text.upper(), text.title(), text.capitalize()] if len(text) > 1 else []
        cases += [f"{text}.0", str(int(text))] if text.isascii() and text.isdigit() else []
        table |= dict.fromkeys(
            [form for case in (text, *cases) for form in (case, f" {case}", f"{case} ")], value
        )
    table |= meanings
    values = [float(value) for value in table.values()]
    return graph.op(
        "LabelEncoder",
        x,
        domain=_ML,
        keys_strings=list(table),
        values_floats=values,
        default_float=float(default),
    )


def _passed(graph: _Graph, wanted: Input, spec: Spec) -> None:
    """An input that is given in the model's own shape. Pixels are still scaled."""
    shape = tuple(side for side in wanted.shape or () if side)
    if (
        spec.data.pixel_scale
        and wanted.dtype.kind == "f"
        and shape == wanted.shape
        and (len(spec.inputs) == 1 or len(shape) > 1)
    ):
        x = graph.cast(graph.input(wanted.name, np.uint8, shape, "Pixels from 0 to 255."))
        _fed(graph, x, shape, wanted, spec, photos=True)
    else:
        x = graph.input(wanted.name, wanted.dtype, wanted.shape, "As in the training data.")
        graph.op("Identity", x, output=_INNER + wanted.name)


def _fed(graph: _Graph, x: str, shape: tuple[int, ...], wanted: Input, spec: Spec, photos: bool) -> None:
    """Arrange and scale samples of this shape as the reader of data would."""
    example = Loaded(np.zeros((1, *shape), np.uint8 if photos else np.float32))
    feed = Feed(
        wanted, example, Samples("The input", {"x": example}, no_labels(1), photos=[""] * photos), spec.data
    )
    x = graph.reshaped(graph.op("Transpose", x, perm=feed.order) if feed.order else x, *feed.shape)
    if feed.scale:
        x = graph.op("Add", graph.op("Mul", x, graph.constant(feed.scale[0])), graph.constant(feed.scale[1]))
    graph.cast(x, wanted.dtype, output=_INNER + wanted.name)


def _answer(graph: _Graph, answers: Answers, output: str) -> None:
    spec, x = answers.spec, graph.cast(output)
    single = spec.output is not None and all(side == 1 for side in spec.output)
    x, sample = (graph.reshaped(x), ()) if single else (x, spec.output)
    if answers.kind is Kind.AMOUNTS:
        graph.output("prediction", x, np.float32, sample, "In the labels' own unit.")
    elif answers.kind is Kind.ANOMALY:
        flat = graph.op("Reshape", x, graph.constant([0, -1], np.int64))
        given = graph.op("Flatten", graph.cast(_INNER + spec.inputs[0].name))
        error = graph.op("Div", graph.op("Sub", flat, given), graph.constant(answers.spreads()))
        score = graph.mean(graph.op("Mul", error, error))
        graph.output("score", score, np.float32, (), "The mean squared error of the reconstruction.")
        if answers.threshold is not None:
            usual = graph.op("LessOrEqual", score, graph.constant(answers.threshold))
            graph.output(
                "anomaly", graph.op("Not", usual), bool, (), f"Whether it is over {answers.threshold:g}."
            )
    elif answers.kind is Kind.CLASS:
        _classes(graph, answers, x)
    else:
        chances = x if answers.activation == "Sigmoid" else graph.op("Sigmoid", x)
        yes, names = graph.op("Greater", chances, graph.constant(0.5)), spec.data.classes
        if answers.kind is Kind.YES_OR_NO:
            chosen = graph.op("Gather", graph.constant(names, object), graph.cast(yes, np.int64))
        elif names and sample == (len(names),):
            chosen = graph.op("Where", yes, graph.constant(names, object), graph.constant("", object))
        else:
            graph.output("prediction", chances, np.float32, sample, "The chance of a yes.")
            return
        graph.output("prediction", chosen, object, sample, "The class, or the labels that apply.")
        graph.output("probabilities", chances, np.float32, sample, "The chance of a yes.")


def _classes(graph: _Graph, answers: Answers, x: str) -> None:
    output, names = answers.spec.output or (None,), answers.spec.data.classes
    axis = answers.class_axis(output)
    positions = [side for at, side in enumerate(output) if at != axis]
    if positions and all(side == 1 for side in positions):
        x, output, axis, positions = graph.op("Flatten", x), (output[axis],), 0, []
    best = graph.op("ArgMax", x, axis=axis + 1, keepdims=0)
    chosen = graph.op("Gather", graph.constant(names, object), best) if names else best
    graph.output("prediction", chosen, object if names else np.int64, positions, "The likeliest class.")
    if answers.activation == "Sigmoid":
        x = graph.op("Clip", x, graph.constant(1e-30), graph.constant(1 - np.finfo(np.float32).epsneg))
        x = graph.op("Log", graph.op("Div", x, graph.op("Sub", graph.constant(1), x)))
    chances = x if answers.activation == "Softmax" else graph.op("Softmax", x, axis=axis + 1)
    graph.output(
        "probabilities", chances, np.float32, output, "In the order of the metadata's moniqua.classes."
    )


def _prefixed(plain: ModelProto) -> ModelProto:
    """A copy with longer names. onnx.compose would miss those that a Loop or an If reads from outside."""
    model = ModelProto()
    model.CopyFrom(plain)
    for graph in every_graph(model.graph):
        tensors = (*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer))
        named: list[Any] = [*graph.input, *graph.output, *graph.value_info, *graph.node, *tensors]
        for value in named:
            value.name = value.name and _INNER + value.name
        for names in (side for node in graph.node for side in (node.input, node.output)):
            names[:] = [name and _INNER + name for name in names]
    return model


def _opset(model: ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)


def _upgraded(model: ModelProto, opset: int) -> ModelProto:
    """The model at that opset or a later one, or else as near to it as the converter gets."""
    for target in (opset, _LEAST_OPSET):
        if _opset(model) < target and not model.functions:  # The converter drops functions.
            with suppress(Exception):  # Its errors share no base class.
                converted = version_converter.convert_version(model, target)
                Predictor(converted, threads=1)
                return converted
    return model


def _declare(model: ModelProto, spec: Spec) -> None:
    versions = {entry.domain: entry.version for entry in model.opset_import}
    if any(node.domain == _ML for node in model.graph.node):
        versions[_ML] = max(versions.get(_ML, 0), 2)
    model.ClearField("opset_import")
    model.opset_import.extend(helper.make_opsetid(*entry) for entry in versions.items())
    model.ir_version = max(model.ir_version, 7)  # Earlier ones list every weight among the inputs.
    kept = {entry.key: entry.value for entry in model.metadata_props if not entry.key.startswith("moniqua.")}
    helper.set_model_props(
        model, kept | {STANDALONE_KEY: _VERSION, "moniqua.classes": json.dumps(spec.data.classes)}
    )
