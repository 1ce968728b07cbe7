"""The built-in models. They are ordinary ONNX graphs and train as any user's model does."""

import re
from collections.abc import Sequence
from math import prod, sqrt
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from moniqua.errors import MoniquaError

_OPSET = 17
_IR_VERSION = 8  # the newest `onnx` would write one that the runtime refuses
_DEFAULT_WIDTHS = (256, 128)
_MAX_MLP_WEIGHTS = 400_000_000  # an ONNX file ends at 2 GB
_MAX_CHANNELS = 4  # a longer last axis is a width, not colours
_CNN_SIDE = 8  # `cnn` pools until no side is longer, which bounds its dense layer


def is_builtin(name: str) -> bool:
    return name in ("mlp", "cnn", "resnet20") or name.startswith("mlp:")


def build(
    name: str,
    sample_shape: Sequence[int],
    outputs: int,
    seed: int,
    mean: ArrayLike = 0,
    std: ArrayLike = 1,
    signal: bool = False,
) -> ModelProto:
    """A model from `x`, float32 samples as they stand in the files, to `outputs` scores a sample.

    A `signal` is known to be (rows, columns), however many there are of each.
    """
    if not is_builtin(name):
        raise MoniquaError(f"There is no built-in model {name!r}. Use mlp, mlp:1024,1024, cnn or resnet20.")
    shape = tuple(int(side) for side in sample_shape)
    net = Net(seed)
    x = net.scale("x", mean, std)
    if name.startswith("mlp"):
        x, features = _mlp(net, x, prod(shape), widths(name, prod(shape)))
    else:
        if signal:
            x, channels, sides = net.op("Transpose", x, perm=[0, 2, 1]), shape[1], shape[:1]
        else:
            x, channels, sides = _channels_first(net, x, shape, name)
        x, features = (_cnn if name == "cnn" else _resnet20)(net, x, channels, sides)
    net.dense("head", x, features, outputs, gain=1 / 3)
    return net.model(name, shape, "scores", [outputs])


class Net:
    """Layers that append their nodes and freshly drawn weights."""

    def __init__(self, seed: int, prefix: str = "") -> None:
        self._prefix = prefix
        self.nodes: list[NodeProto] = []
        self.weights: list[TensorProto] = []
        self._random = np.random.default_rng(seed)

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        output = f"{self._prefix}{kind.lower()}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [output], **attributes))
        return output

    def model(self, name: str, shape: Sequence[int], output: str, output_shape: Sequence[int]) -> ModelProto:
        """From `x` to the last node's value."""
        self.nodes[-1].output[0] = output
        graph = helper.make_graph(
            self.nodes,
            name,
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", *shape])],
            [helper.make_tensor_value_info(output, TensorProto.FLOAT, ["batch", *output_shape])],
            self.weights,
        )
        opsets = [helper.make_opsetid("", _OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="moniqua")

    def constant(self, value: ArrayLike, dtype: type = np.float32) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))

    def weight(self, name: str, value: ArrayLike) -> str:
        self.weights.append(numpy_helper.from_array(np.asarray(value, np.float32), name))
        return name

    def drawn(self, name: str, shape: tuple[int, ...], gain: float) -> str:
        """Uniform, with variance gain / fan-in."""
        bound = sqrt(3 * gain / prod(shape[1:]))
        return self.weight(name, (2 * self._random.random(shape, np.float32) - 1) * bound)

    def scale(self, x: str, mean: ArrayLike, std: ArrayLike) -> str:
        if np.any(mean):
            x = self.op("Sub", x, self.constant(mean))
        spread = np.asarray(std, np.float64)
        factor = 1 / np.where(spread > 0, spread, 1)  # a constant column has no spread
        return self.op("Mul", x, self.constant(factor)) if np.any(factor != 1) else x

    def dense(self, name: str, x: str, inputs: int, outputs: int, gain: float = 1) -> str:
        weight = self.drawn(f"{name}.weight", (outputs, inputs), gain)
        return self.op("Gemm", x, weight, self.weight(f"{name}.bias", np.zeros(outputs)), transB=1)

    def conv(self, name: str, x: str, shape: tuple[int, ...], stride: int = 1, bias: bool = True) -> str:
        kernel = shape[2:]
        inputs = [x, self.drawn(f"{name}.weight", shape, gain=1)]
        if bias:
            inputs.append(self.weight(f"{name}.bias", np.zeros(shape[0])))
        pads = [side // 2 for side in kernel] * 2
        return self.op("Conv", *inputs, kernel_shape=kernel, pads=pads, strides=[stride] * len(kernel))

    def conv_norm(self, name: str, x: str, shape: tuple[int, ...], stride: int = 1) -> str:
        x = self.conv(f"{name}.conv", x, shape, stride, bias=False)
        starts = {"weight": 1, "bias": 0, "running_mean": 0, "running_var": 1}
        tensors = [self.weight(f"{name}.norm.{part}", np.full(shape[0], at)) for part, at in starts.items()]
        return self.op("BatchNormalization", x, *tensors)


def widths(name: str, features: int) -> tuple[int, ...]:
    if name == "mlp":
        return _DEFAULT_WIDTHS
    if not re.fullmatch(r"mlp:[1-9]\d*(,[1-9]\d*)*", name):
        raise MoniquaError(f"Cannot read the model {name!r}. Give the layers' widths, like mlp:1024,1024.")
    given = tuple(int(width) for width in name.removeprefix("mlp:").split(","))
    if sum(a * b for a, b in zip((features, *given), given, strict=False)) > _MAX_MLP_WEIGHTS:
        raise MoniquaError(f"{name} would not fit in an ONNX file. Choose narrower layers.")
    return given


def _mlp(net: Net, x: str, features: int, widths: Sequence[int]) -> tuple[str, int]:
    x = net.op("Flatten", x)
    for index, width in enumerate(widths, 1):
        x, features = net.op("Relu", net.dense(f"dense{index}", x, features, width)), width
    return x, features


def _channels_first(net: Net, x: str, shape: tuple[int, ...], name: str) -> tuple[str, int, tuple[int, ...]]:
    """Returns the samples as (N, channels, *sides). Two axes are a grey image unless one is very short."""
    if not 1 <= len(shape) <= 3:
        raise MoniquaError(f"{name} takes signals and images, not samples of shape {shape}. Use mlp.")
    if len(shape) == 1 or (len(shape) == 2 and min(shape) > _MAX_CHANNELS):
        return net.op("Unsqueeze", x, net.constant([1], np.int64)), 1, shape
    if shape[-1] < shape[0] or (shape[-1] == shape[0] <= _MAX_CHANNELS):
        order = [0, len(shape), *range(1, len(shape))]
        return net.op("Transpose", x, perm=order), shape[-1], shape[:-1]
    return x, shape[0], shape[1:]


def _cnn(net: Net, x: str, channels: int, sides: tuple[int, ...]) -> tuple[str, int]:
    kernel = (3,) if len(sides) == 2 else (7,)
    longest = _CNN_SIDE ** (2 // len(sides))
    layer = 0
    while layer < 2 or max(sides) > longest:
        layer += 1
        width = min(8 << layer, 64)
        x = net.op("Relu", net.conv(f"conv{layer}", x, (width, channels, *kernel * len(sides))))
        window = [min(side, 2) for side in sides]
        x = net.op("MaxPool", x, kernel_shape=window, strides=window)
        channels, sides = width, tuple(max(side // 2, 1) for side in sides)
    return net.op("Relu", net.dense("dense", net.op("Flatten", x), channels * prod(sides), 128)), 128


def _resnet20(net: Net, x: str, channels: int, sides: tuple[int, ...]) -> tuple[str, int]:
    """He et al., "Deep Residual Learning for Image Recognition", 2016, with projection shortcuts."""
    kernel, point = (3,) * len(sides), (1,) * len(sides)
    x, channels = net.op("Relu", net.conv_norm("stem", x, (16, channels, *kernel))), 16
    for stage, width in enumerate((16, 32, 64), 1):
        for block in range(3):
            name, stride = f"stage{stage}.{block}", width // channels
            y = net.op("Relu", net.conv_norm(f"{name}.first", x, (width, channels, *kernel), stride))
            y = net.conv_norm(f"{name}.second", y, (width, width, *kernel))
            if stride > 1:
                x = net.conv_norm(f"{name}.shortcut", x, (width, channels, *point), stride)
            x, channels = net.op("Relu", net.op("Add", x, y)), width
    return net.op("Flatten", net.op("GlobalAveragePool", x)), channels
