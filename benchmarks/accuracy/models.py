"""The models that are not built in. Like those, they take Fashion-MNIST's pixels as they stand."""

import importlib
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import load_file

from benchmarks.race.runs import CACHE, ROOT, RaceError

SIDE, CLASSES = 28, 10
GRU_WIDTH = 128
_PIXELS = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", SIDE, SIDE])


def init_arguments(model: str, seed: int, folder: Path) -> tuple[str, list[str]]:
    """What `moniqua init` takes as --model, and the flags that go with it."""
    if model == "gru":
        onnx.save(gru(seed), folder / "gru.onnx")
        return str(folder / "gru.onnx"), ["--set=data.normalize=none"]
    if model == "resnet18":
        return str(resnet18()), ["--set=data.normalize=none", "--new-head"]
    return model, []


def _constant(name: str, value: object, dtype: type = np.float32) -> onnx.NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.asarray(value, dtype)))


def _scaling(x: str, output: str, mean: object, std: object) -> list[onnx.NodeProto]:
    """`mean` and `std` are those of pixels from 0 to 1."""
    return [
        _constant("pixel_mean", 255 * np.asarray(mean)),
        _constant("pixel_std", 255 * np.asarray(std)),
        helper.make_node("Sub", [x, "pixel_mean"], ["centred"]),
        helper.make_node("Div", ["centred", "pixel_std"], [output]),
    ]


def gru(seed: int) -> onnx.ModelProto:
    """Reads an image's rows from top to bottom, and classifies its last state."""
    random, gates = np.random.default_rng(seed), 3 * GRU_WIDTH
    shapes = {
        "gru.input": (1, gates, SIDE),
        "gru.hidden": (1, gates, GRU_WIDTH),
        "gru.bias": (1, 2 * gates),
        "head.weight": (CLASSES, GRU_WIDTH),
        "head.bias": (CLASSES,),
    }
    weights = [
        numpy_helper.from_array((random.uniform(-1, 1, shape) / GRU_WIDTH**0.5).astype(np.float32), name)
        for name, shape in shapes.items()
    ]
    nodes = [
        *_scaling("x", "scaled", 0.286, 0.353),
        helper.make_node("Transpose", ["scaled"], ["rows"], perm=[1, 0, 2]),
        helper.make_node(
            "GRU",
            ["rows", "gru.input", "gru.hidden", "gru.bias"],
            ["", "last"],
            hidden_size=GRU_WIDTH,
            linear_before_reset=1,
        ),
        _constant("first_axis", [0], np.int64),
        helper.make_node("Squeeze", ["last", "first_axis"], ["state"]),
        helper.make_node("Gemm", ["state", "head.weight", "head.bias"], ["scores"], transB=1),
    ]
    scores = helper.make_tensor_value_info("scores", TensorProto.FLOAT, ["batch", CLASSES])
    graph = helper.make_graph(nodes, "gru", [_PIXELS], [scores], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def resnet18() -> Path:
    """The example's ImageNet classifier, with grey for all three colours. It is downloaded once."""
    path = CACHE / "resnet18.onnx"
    if path.exists():
        return path
    sys.path.append(str(ROOT / "examples"))  # They are scripts, which import each other by bare names.
    example = importlib.import_module("resnet18")
    try:
        weights = example.download(example.MODEL, "model.safetensors", example.REVISION)
    except ModuleNotFoundError:
        raise RaceError("downloading ResNet-18 needs `pip install -r examples/requirements.txt`") from None
    model = example.to_onnx(load_file(weights))
    mean, std = np.reshape([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], (2, 3, 1, 1))
    nodes = [
        _constant("colour_axis", [1], np.int64),
        helper.make_node("Unsqueeze", ["x", "colour_axis"], ["grey"]),
        *_scaling("grey", model.graph.input[0].name, mean, std),
    ]
    for node in reversed(nodes):
        model.graph.node.insert(0, node)
    model.graph.input[0].CopyFrom(_PIXELS)
    CACHE.mkdir(parents=True, exist_ok=True)
    onnx.save(model, path.with_suffix(".part"))
    return path.with_suffix(".part").rename(path)
