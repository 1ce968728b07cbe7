"""Arithmetic and activations. Masks are multiplied in, because Where is many times slower."""

from collections.abc import Callable
from functools import reduce
from math import pi, sqrt

from onnx import TensorProto

from moniqua.autodiff.builder import Builder, Operand, Unsupported
from moniqua.autodiff.node import Node
from moniqua.autodiff.table import Gradients, lowering, rule


def _where(b: Builder, comparison: str, left: Operand, right: Operand) -> str:
    return b.to_float(b.op(comparison, left, right))


def positive(b: Builder, x: str) -> str:
    return _where(b, "Greater", x, 0.0)


def is_positive(b: Builder, x: str) -> str:
    """Like `positive` but in one pass. It is exact only for values that are 0 or above 1e-30."""
    return b.op("HardSigmoid", x, alpha=1e30, beta=0.0)


def _inverse_root(b: Builder, x: str) -> str:
    return b.op("Reciprocal", b.op("Sqrt", x))


def _between(b: Builder, x: str, low: float, high: float) -> str:
    return b.to_float(b.op("And", b.op("Greater", x, low), b.op("Less", x, high)))


# The derivative of y = f(x), from x and y.
_SLOPES: dict[str, Callable[[Builder, str, str], Operand]] = {
    "Abs": lambda b, x, y: b.op("Sign", x),
    "Acos": lambda b, x, y: b.op("Neg", _inverse_root(b, b.sub(1.0, b.mul(x, x)))),
    "Acosh": lambda b, x, y: _inverse_root(b, b.sub(b.mul(x, x), 1.0)),
    "Asin": lambda b, x, y: _inverse_root(b, b.sub(1.0, b.mul(x, x))),
    "Asinh": lambda b, x, y: _inverse_root(b, b.add(b.mul(x, x), 1.0)),
    "Atan": lambda b, x, y: b.op("Reciprocal", b.add(b.mul(x, x), 1.0)),
    "Atanh": lambda b, x, y: b.op("Reciprocal", b.sub(1.0, b.mul(x, x))),
    "Cos": lambda b, x, y: b.op("Neg", b.op("Sin", x)),
    "Cosh": lambda b, x, y: b.op("Sinh", x),
    "Erf": lambda b, x, y: b.mul(b.op("Exp", b.op("Neg", b.mul(x, x))), 2 / sqrt(pi)),
    "Exp": lambda b, x, y: y,
    "HardSwish": lambda b, x, y: b.add(
        b.op("HardSigmoid", x, alpha=1 / 6), b.mul(b.mul(x, 1 / 6), _between(b, x, -3.0, 3.0))
    ),
    "Log": lambda b, x, y: b.op("Reciprocal", x),
    "Neg": lambda b, x, y: -1.0,
    "Reciprocal": lambda b, x, y: b.op("Neg", b.mul(y, y)),
    "Relu": lambda b, x, y: is_positive(b, y),
    "Sigmoid": lambda b, x, y: b.mul(y, b.sub(1.0, y)),
    "Sin": lambda b, x, y: b.op("Cos", x),
    "Sinh": lambda b, x, y: b.op("Cosh", x),
    "Softplus": lambda b, x, y: b.op("Sigmoid", x),
    "Softsign": lambda b, x, y: b.op("Pow", b.sub(1.0, b.op("Abs", y)), 2.0),
    "Sqrt": lambda b, x, y: b.div(0.5, y),
    "Tan": lambda b, x, y: b.add(b.mul(y, y), 1.0),
    "Tanh": lambda b, x, y: b.sub(1.0, b.mul(y, y)),
}


@rule(*_SLOPES)
def unary(b: Builder, node: Node, grad: str) -> Gradients:
    return [b.mul(grad, _SLOPES[node.op](b, node.inputs[0], node.output))]


def _two_slopes(b: Builder, x: str, above: Operand, below: Operand) -> str:
    mask = positive(b, x)
    return b.add(b.mul(mask, above), b.mul(b.sub(1.0, mask), below))


@rule("LeakyRelu")
def leaky_relu(b: Builder, node: Node, grad: str) -> Gradients:
    alpha = node.get("alpha", 0.01)
    return [b.mul(grad, b.add(b.mul(positive(b, node.inputs[0]), 1 - alpha), alpha))]


@rule("PRelu", broadcasts=True)
def prelu(b: Builder, node: Node, grad: str) -> Gradients:
    x, slope = node.inputs
    return [b.mul(grad, _two_slopes(b, x, 1.0, slope)), b.mul(grad, b.op("Min", x, 0.0))]


@rule("Elu", "Selu")
def elu(b: Builder, node: Node, grad: str) -> Gradients:
    alpha, gamma = (1.0, 1.0) if node.op == "Elu" else (1.6732632423543772, 1.0507009873554805)
    alpha, gamma = node.get("alpha", alpha), node.get("gamma", gamma)
    return [b.mul(grad, _two_slopes(b, node.inputs[0], gamma, b.add(node.output, alpha * gamma)))]


@rule("HardSigmoid")
def hard_sigmoid(b: Builder, node: Node, grad: str) -> Gradients:
    return [b.mul(b.mul(grad, node.get("alpha", 0.2)), _between(b, node.output, 0.0, 1.0))]


@rule("Gelu", "com.microsoft.Gelu")
def gelu(b: Builder, node: Node, grad: str) -> Gradients:
    x = node.inputs[0]
    square = b.mul(x, x)
    if node.get("approximate") == "tanh":  # x * sigmoid(scale * (x + cubic * x^3))
        scale, cubic = 2 * sqrt(2 / pi), 0.044715
        share = b.op("Sigmoid", b.mul(x, b.add(b.mul(square, scale * cubic), scale)))
        density = b.mul(b.mul(share, b.sub(1.0, share)), b.add(b.mul(square, 3 * scale * cubic), scale))
    else:
        share = b.add(b.mul(b.op("Erf", b.mul(x, sqrt(0.5))), 0.5), 0.5)
        density = b.mul(b.op("Exp", b.mul(square, -0.5)), 1 / sqrt(2 * pi))
    return [b.mul(grad, b.add(share, b.mul(x, density)))]


@rule("Clip", broadcasts=True)
def clip(b: Builder, node: Node, grad: str) -> Gradients:
    x, low, high = node.inputs[0], node.input(1), node.input(2)
    inside = b.mul(grad, _where(b, "Equal", x, node.output))
    outside = b.sub(grad, inside)
    at_high = b.mul(outside, _where(b, "Equal", node.output, high)) if high else None
    return [inside, low and b.sub(outside, at_high or 0.0), at_high]


@rule("Identity")
def identity(b: Builder, node: Node, grad: str) -> Gradients:
    return [grad]


@lowering("Cast")
def cast(b: Builder, node: Node) -> list[str]:
    target = node.get("to")
    if target in (TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE):
        raise Unsupported("leaves float32, the only type that trains")
    return [node.inputs[0] if target == TensorProto.FLOAT else b.op("Cast", node.inputs[0], to=target)]


@rule("Add", "Sum", broadcasts=True)
def add(b: Builder, node: Node, grad: str) -> Gradients:
    return [grad] * len(node.inputs)


@rule("Mean", broadcasts=True)
def mean(b: Builder, node: Node, grad: str) -> Gradients:
    return [b.mul(grad, 1 / len(node.inputs))] * len(node.inputs)


@rule("Sub", broadcasts=True)
def subtract(b: Builder, node: Node, grad: str) -> Gradients:
    return [grad, b.op("Neg", grad)]


@rule("Mul", broadcasts=True)
def multiply(b: Builder, node: Node, grad: str) -> Gradients:
    return [b.mul(grad, other) for other in reversed(node.inputs)]


@rule("Div", broadcasts=True)
def divide(b: Builder, node: Node, grad: str) -> Gradients:
    scaled = b.div(grad, node.inputs[1])
    return [scaled, b.op("Neg", b.mul(scaled, node.output))]


@rule("Pow", broadcasts=True)
def power(b: Builder, node: Node, grad: str) -> Gradients:
    base, exponent = node.inputs[0], b.to_float(node.inputs[1])
    fixed = b.value(node.inputs[1])
    squares = fixed is not None and bool((fixed == 2).all())
    lowered = base if squares else b.op("Pow", base, b.sub(exponent, 1.0))
    logarithm = b.op("Log", b.add(base, _where(b, "Equal", base, 0.0)))  # 0^y does not change with y.
    return [b.mul(b.mul(grad, exponent), lowered), b.mul(b.mul(grad, node.output), logarithm)]


@rule("Max", "Min", broadcasts=True)
def extreme(b: Builder, node: Node, grad: str) -> Gradients:
    """Inputs that tie share the gradient."""
    winners = [_where(b, "Equal", x, node.output) for x in node.inputs]
    share = b.div(grad, reduce(b.add, winners))
    return [b.mul(share, winner) for winner in winners]


@rule("Where", broadcasts=True)
def where(b: Builder, node: Node, grad: str) -> Gradients:
    # Multiplying by a mask would give NaN where the discarded gradient is infinite.
    return [None, b.op("Where", node.inputs[0], grad, 0.0), b.op("Where", node.inputs[0], 0.0, grad)]
