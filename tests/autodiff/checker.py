"""Checks a gradient graph against central differences of the original model.

The two sides share nothing: the gradient runs in ONNX Runtime, and the differences come from the `onnx`
package's NumPy evaluator, in float64, which never sees a lowering or a rule.
"""

from functools import partial
from types import SimpleNamespace

import numpy as np
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from moniqua.autodiff import FROZEN, PORTABLE, Builder, differentiate, parameters
from moniqua.autodiff.backward import backpropagate
from moniqua.autodiff.forward import Forward
from moniqua.autodiff.node import Node
from moniqua.autodiff.standard import convert_opset, flattened, opset_of
from moniqua.training.runtime import open_session, session_options

_FLOAT32 = {"step": 3e-3, "tolerance": 3e-3}
# The evaluator rounds these to float32 inside, so they need a longer step.
COARSE = dict.fromkeys(
    ("Cast", "CastLike", "Erf", "Gelu", "GroupNormalization", "LayerNormalization", "RMSNormalization"),
    _FLOAT32,
)
# For forms that the evaluator lacks, take the differences from the runtime's own forward kernel.
BY_RUNTIME = _FLOAT32 | {"by_runtime": True}


def floats(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def evaluator(model, threads=1):
    session = open_session(model.SerializeToString(), session_options(threads))

    def evaluate(feeds):
        return session.run(
            None, {k: np.asarray(x, "f" if x.dtype == "d" else None) for k, x in feeds.items()}
        )

    return evaluate


def run(model, feeds, threads=1):
    return evaluator(model, threads)(feeds)


def make_model(nodes, inputs, weights=None, outputs=("y",), opset=21):
    """`inputs` maps a name to an array, or to the shape of a float input."""
    values = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(kind.dtype), kind.shape)
        if isinstance(kind, np.ndarray)
        else helper.make_tensor_value_info(name, 1, kind)
        for name, kind in inputs.items()
    ]
    tensors = [numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()]
    results = [helper.make_tensor_value_info(name, 1, None) for name in outputs]
    graph = helper.make_graph(nodes, "test", values, results, tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def node_model(op, *inputs, outputs=1, opset=21, **attributes):
    """A model of one node, its feeds, and the inputs to differentiate: those given as a shape."""
    names = ["" if x is None else f"x{i}" for i, x in enumerate(inputs)]
    feeds = {names[i]: floats(*x, seed=i) for i, x in enumerate(inputs) if isinstance(x, tuple)}
    constants = {name: x for name, x in zip(names, inputs, strict=True) if name and name not in feeds}
    results = [f"y{i}" for i in range(outputs)]
    node = helper.make_node(op, names, results, **attributes)
    return make_model([node], feeds, constants, results, opset), feeds, list(feeds)


def step_on(model, feeds, freeze=(), seed=0, frozen=False, **options):
    """Run one step whose loss is half the sum of the squared outputs."""

    def loss(b, y):
        return b.mul(b.op("ReduceSum", b.mul(y, y), keepdims=0), 0.5), y

    graph, found = differentiate(model, loss, freeze, **options), parameters(model, freeze)
    feeds = feeds | found.trained | found.statistics | ({graph.seed: np.array(seed)} if graph.seed else {})
    feeds |= {FROZEN: np.array(frozen, np.float32)} if graph.norms else {}
    results = dict(
        zip((value.name for value in graph.model.graph.output), run(graph.model, feeds), strict=True)
    )
    return SimpleNamespace(
        graph=graph,
        loss=results[graph.loss],
        gradients={name: results[output] for name, output in graph.gradients.items()},
        statistics={name: results[output] for name, output in graph.statistics.items()},
    )


def gradients(model, feeds, wanted, weights, forms=PORTABLE, open_axes=(), threads=1):
    """The outputs named in `weights`, and the gradients of their sum when weighted by those arrays."""
    model = flattened(model)
    convert_opset(model)
    b = Builder(opset_of(model), forms)
    for tensor in model.graph.initializer:
        b.constant(numpy_helper.to_array(tensor), name=tensor.name)
    for name, array in feeds.items():
        if name in wanted:
            opened = open_axes if name == wanted[0] else ()
            b.input(name, array.dtype, [None if i in opened else n for i, n in enumerate(array.shape)])
        else:
            b.constant(array, name=name)
    forward = Forward(b, wanted)
    forward.run(map(Node, model.graph.node))
    seeds = {forward.name(name): b.op("Identity", np.float32(array)) for name, array in weights.items()}
    outputs = b.distinct([*seeds, *backpropagate(b, seeds, wanted)])
    graph = b.model(outputs)
    racing = [
        node for node in map(Node, graph.graph.node) if node.op == "ScatterND" and node.get("reduction")
    ]
    assert not racing, "on several threads, ScatterND loses some of the updates that it should add"
    results = run(graph, {name: feeds[name] for name in wanted}, threads)
    return results[: len(seeds)], results[len(seeds) :]


def check_gradient(model, feeds, wanted, by_runtime=False, step=1e-6, tolerance=2e-4, **options):
    """Compare slopes along random directions, for each input in `wanted`."""
    rng = np.random.default_rng(0)
    names = [value.name for value in model.graph.output]
    evaluate = evaluator(model) if by_runtime else partial(ReferenceEvaluator(model).run, None)
    wide = {name: x.astype(np.float64) if name in wanted else x for name, x in feeds.items()}
    expected = {name: y for name, y in zip(names, evaluate(wide), strict=False) if y.dtype.kind == "f"}
    weights = {name: rng.standard_normal(y.shape) for name, y in expected.items()}
    outputs, grads = gradients(model, feeds, wanted, weights, **options)
    for output, y in zip(outputs, expected.values(), strict=True):
        np.testing.assert_allclose(output, y, rtol=1e-3, atol=1e-4)

    def loss(name, move):
        results = dict(zip(names, evaluate(wide | {name: wide[name] + move}), strict=False))
        return sum((results[output] * weight).sum() for output, weight in weights.items())

    for name, grad in zip(wanted, grads, strict=True):
        assert grad.shape == feeds[name].shape, name
        for direction in rng.standard_normal((2, *grad.shape)):
            measured = (loss(name, step * direction) - loss(name, -step * direction)) / (2 * step)
            slope = (grad * direction).sum()
            assert abs(slope - measured) <= tolerance * (np.linalg.norm(grad) + 0.05), (name, slope, measured)
