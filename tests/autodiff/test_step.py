"""Whole step graphs: training mode, opsets, batch sizes, and what is refused."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node, make_opsetid, make_tensor_value_info

from autodiff.checker import floats, make_model, run, step_on
from moniqua.autodiff import final_activation, parameters, write_back
from moniqua.errors import MoniquaError

X = floats(6, 4)


def linear(*after, weights=None, batch="n", **options):
    """x @ w, called `h`, and then `after`."""
    nodes = [make_node("MatMul", ["x", "w"], ["h" if after else "y"], "first"), *after]
    return make_model(nodes, {"x": [batch, 4]}, {"w": floats(4, 4, seed=1)} | (weights or {}), **options)


def normalized(**attributes):
    tensors = {"bn.weight": floats(4), "bn.bias": floats(4, seed=2), "bn.mean": floats(4, seed=3)}
    tensors["bn.var"] = np.float32([1, 2, 3, 4])
    outputs = ["y", "mean", "var"][: 3 if attributes.get("training_mode") else 1]
    return linear(make_node("BatchNormalization", ["h", *tensors], outputs, **attributes), weights=tensors)


@pytest.mark.parametrize("opset", [11, 12, 13, 17, 18, 23, onnx.defs.onnx_opset_version()])
def test_every_opset(opset):
    step = step_on(linear(make_node("Relu", ["h"], ["y"]), opset=opset), {"x": X})
    y = np.maximum(X @ floats(4, 4, seed=1), 0)
    np.testing.assert_allclose(step.gradients["w"], X.T @ y, rtol=1e-5)


def test_a_model_at_the_defaults_of_onnx_is_exported_so_that_it_loads():
    gemm = make_node("Gemm", ["h", "w"], ["y"])
    model = linear(gemm, opset=onnx.defs.onnx_opset_version())
    model.ir_version = onnx.IR_VERSION
    assert step_on(model, {"x": X}).loss == step_on(linear(gemm), {"x": X}).loss
    np.testing.assert_array_equal(run(write_back(model, {}), {"x": X})[0], run(linear(gemm), {"x": X})[0])


def test_outputs_are_distinct_even_where_gradients_are_equal():
    biases = {"a.bias": floats(4), "b.bias": floats(4, seed=2)}
    graph = step_on(linear(make_node("Sum", ["h", *biases], ["y"]), weights=biases), {"x": X}).graph
    outputs = [value.name for value in graph.model.graph.output]
    assert len(set(outputs)) == 4 and set(outputs).isdisjoint(value.name for value in graph.model.graph.input)


def test_batch_norm_uses_the_batch_and_moves_its_statistics():
    model, h = normalized(momentum=0.75), X @ floats(4, 4, seed=1)
    step, old = step_on(model, {"x": X}), parameters(model).statistics
    y = (h - h.mean(0)) / np.sqrt(h.var(0) + 1e-5) * floats(4) + floats(4, seed=2)
    assert step.loss == pytest.approx((y**2).sum() / 2, rel=1e-5)
    np.testing.assert_allclose(
        step.statistics["bn.mean"], 0.75 * old["bn.mean"] + 0.25 * h.mean(0), rtol=1e-5
    )
    np.testing.assert_allclose(
        step.statistics["bn.var"], 0.75 * old["bn.var"] + 0.25 * h.var(0, ddof=1), rtol=1e-5
    )


def test_batch_norm_survives_a_batch_of_one():
    step = step_on(normalized(), {"x": X[:1]})
    assert all(np.isfinite(array).all() for array in (step.gradients | step.statistics).values())


@pytest.mark.parametrize("pattern", ["bn", "bn.*", "*.weight"])
def test_a_frozen_batch_norm_keeps_its_statistics(pattern):
    model = normalized()
    step = step_on(model, {"x": X}, freeze=[pattern])
    assert not step.statistics and "bn.weight" not in step.gradients
    assert step.loss == pytest.approx((run(model, {"x": X})[0] ** 2).sum() / 2, rel=1e-5)


def test_a_model_exported_in_training_mode_is_written_back_for_inference():
    written = write_back(normalized(training_mode=1), {"bn.var": np.float32([1, 2, 3, 4])})
    np.testing.assert_array_equal(run(written, {"x": X})[0], run(normalized(), {"x": X})[0])


def test_a_variance_that_gossip_pushed_below_zero_is_written_back_positive():
    written = write_back(normalized(), {"bn.var": np.float32([-1, 2, 3, 4])})
    np.testing.assert_array_equal(run(written, {"x": X})[0], run(normalized(), {"x": X})[0])


def dropouts(opset):
    """y = dropout(a) + 10 * dropout(a), for a vector of weights a. The gradient shows both masks."""
    tensors = {
        "a.weight": np.ones(4001, np.float32),
        "ten": np.float32(10),
        "ratio": np.float32(0.25),
        "on": True,
    }
    inputs, attributes = (["h"], {"ratio": 0.25}) if opset == 11 else (["h", "ratio", "on"], {})
    nodes = [
        make_node("Mul", ["x", "a.weight"], ["h"]),
        *(make_node("Dropout", inputs, [name], **attributes) for name in ("first", "second")),
        make_node("Mul", ["second", "ten"], ["scaled"]),
        make_node("Add", ["first", "scaled"], ["y"]),
    ]
    return make_model(nodes, {"x": ["n", 4001]}, tensors, opset=opset)


@pytest.mark.parametrize("opset", [11, 21])
def test_dropout_draws_independent_masks_from_the_seed(opset):
    ones = {"x": np.ones((1, 4001), np.float32)}
    first, again, other = (
        step_on(dropouts(opset), ones, seed=seed).gradients["a.weight"] for seed in (1, 1, 2)
    )
    np.testing.assert_array_equal(first, again)
    values, counts = np.unique(np.sqrt(first) * 0.75, return_counts=True)
    np.testing.assert_allclose(values, [0, 1, 10, 11], rtol=1e-5)
    np.testing.assert_allclose(counts / 4001, np.array([1, 3, 3, 9]) / 16, atol=0.03)
    assert abs(np.corrcoef(first, other)[0, 1]) < 0.08
    assert (run(write_back(dropouts(opset), {}), ones)[0] == 11).all()


@pytest.mark.parametrize(
    ("ops", "stripped"),
    [(["Softmax"], "Softmax"), (["Softmax", "Log"], "LogSoftmax"), (["Softmax", "Flatten"], "Softmax")],
)
def test_a_final_softmax_is_left_to_the_loss(ops, stripped):
    names = ["h", "p", "y"] if ops[1:] else ["h", "y"]
    model = linear(*(make_node(op, [names[i]], [names[i + 1]]) for i, op in enumerate(ops)))
    step = step_on(model, {"x": X}, strip=["Softmax", "LogSoftmax"])
    assert (final_activation(model), step.loss) == (stripped, step_on(linear(), {"x": X}).loss)
    assert step_on(model, {"x": X}, strip=["Sigmoid"]).loss != step.loss


def with_head(node, **options):
    nodes = node, make_node("MatMul", ["g", "head"], ["m"]), make_node("Add", ["m", "head.bias"], ["y"])
    model = linear(*nodes, weights={"head": floats(4, 2), "head.bias": floats(2)}, **options)
    model.opset_import.append(make_opsetid("com.microsoft", 1))
    return model


@pytest.mark.parametrize("opset", [13, 21])
def test_an_operator_without_a_gradient_blocks_until_it_is_in_a_frozen_part(opset):
    model = with_head(make_node("QuickGelu", ["h"], ["g"], "odd", domain="com.microsoft"), opset=opset)
    assert parameters(model).blockers == [("com.microsoft.QuickGelu", "odd")]
    with pytest.raises(MoniquaError, match=r"QuickGelu `odd`.*training\.freeze"):
        step_on(model, {"x": X})
    step = step_on(model, {"x": X}, freeze=["w"])
    np.testing.assert_allclose(step.gradients["head.bias"], run(model, {"x": X})[0].sum(0), rtol=1e-5)


def test_a_frozen_branch_may_read_outer_values():
    def branch(op):
        return onnx.helper.make_graph(
            [make_node(op, ["same"], [op])], op, [], [make_tensor_value_info(op, 1, None)]
        )

    model = with_head(
        make_node("If", ["positive"], ["g"], then_branch=branch("Abs"), else_branch=branch("Neg"))
    )
    model.graph.node.insert(1, make_node("Identity", ["h"], ["same"]))
    model.graph.node.insert(2, make_node("ReduceMax", ["x"], ["top"], keepdims=0))
    model.graph.node.insert(3, make_node("Cast", ["top"], ["positive"], to=onnx.TensorProto.BOOL))
    step = step_on(model, {"x": X}, freeze=["w"])
    np.testing.assert_allclose(step.gradients["head.bias"], run(model, {"x": X})[0].sum(0), rtol=1e-5)


def test_local_functions_are_differentiated():
    model = linear(make_node("Double", ["h"], ["y"], domain="local"))
    body = [make_node("Add", ["a", "a"], ["b"])]
    model.functions.append(
        onnx.helper.make_function("local", "Double", ["a"], ["b"], body, model.opset_import)
    )
    model.opset_import.append(make_opsetid("local", 1))
    expected = 4 * step_on(linear(), {"x": X}).gradients["w"]
    np.testing.assert_allclose(step_on(model, {"x": X}).gradients["w"], expected, rtol=1e-5)


def reshapes(batch, *targets):
    names = ["h", *(f"r{i}" for i in range(1, len(targets))), "y"]
    nodes = [make_node("Reshape", [names[i], f"shape{i}"], [names[i + 1]]) for i in range(len(targets))]
    return linear(*nodes, weights={f"shape{i}": np.array(t) for i, t in enumerate(targets)}, batch=batch)


@pytest.mark.parametrize(
    "model",
    [
        reshapes(1, [1, -1]),
        reshapes(2, [2, 2, 2], [2, 4]),
        reshapes(1, [2, 2], [1, 4]),
        reshapes(4, [8, 2], [4, 4]),
    ],
)
@pytest.mark.parametrize("size", [1, 5])
def test_a_recorded_batch_size_is_lifted(model, size):
    expected = step_on(linear(), {"x": X[:size]}).gradients["w"]
    np.testing.assert_allclose(step_on(model, {"x": X[:size]}).gradients["w"], expected, rtol=1e-5)
    assert any("batch size" in note for note in parameters(model).notes)


@pytest.mark.parametrize(
    "model",
    [
        reshapes("n", [2, 4]),
        linear(make_node("Gather", ["h", "zero"], ["y"]), weights={"zero": np.array([0])}, batch=1),
        linear(make_node("Add", ["h", "mask"], ["y"]), weights={"mask": floats(2, 4)}, batch=2),
    ],
    ids=["declared open", "first sample only", "a constant for each sample"],
)
def test_a_batch_size_that_cannot_be_lifted_says_how_to_export(model):
    with pytest.raises(MoniquaError, match="dynamic_shapes"):
        step_on(model, {"x": X})


@pytest.mark.parametrize("opset", [11, 21])
def test_a_random_mask_becomes_dropout(opset):
    model = linear(
        make_node("RandomUniformLike", ["h"], ["noise"]),
        make_node("Less", ["noise", "keep"], ["kept"]),
        make_node("Cast", ["kept"], ["mask"], to=onnx.TensorProto.FLOAT),
        make_node("Div", ["mask", "keep"], ["scaled"]),
        make_node("Mul", ["h", "scaled"], ["y"]),
        weights={"keep": np.float32(0.5)},
        opset=opset,
    )
    np.testing.assert_allclose(run(write_back(model, {}), {"x": X})[0], run(linear(), {"x": X})[0])
    first, again, other = (step_on(model, {"x": X}, seed=seed).loss for seed in (1, 1, 2))
    assert first == again != other


def test_a_model_with_nothing_to_train_is_refused():
    with pytest.raises(MoniquaError, match="Freeze less"):
        step_on(linear(), {"x": X}, freeze=["*"])
    with pytest.raises(MoniquaError, match="float32"):
        step_on(linear(weights={"w": np.float16(floats(4, 4))}), {"x": X})


@pytest.mark.parametrize("layer", ["Conv", "MatMul"])
def test_a_deep_head_needs_no_shapes_from_the_frozen_part(layer):
    def model(op, domain):
        nodes = [
            make_node(op, ["x"], ["a"], domain=domain),
            make_node(layer, ["a", "w"], ["b"]),
            make_node("LayerNormalization", ["b", "scale"], ["c"]),
            make_node("ReduceMean", ["c", "axes"], ["y"], keepdims=0),
        ]
        weights = floats(3, 2, 1) if layer == "Conv" else floats(4, 4)
        built = make_model(
            nodes, {"x": ["n", 2, 4]}, {"w": weights, "scale": floats(4), "axes": np.array([1])}
        )
        built.opset_import.append(make_opsetid("com.microsoft", 1))
        return built

    known, unknown = (
        step_on(model("Gelu", domain), {"x": floats(5, 2, 4)}) for domain in ("", "com.microsoft")
    )
    for name, expected in known.gradients.items():
        np.testing.assert_allclose(unknown.gradients[name], expected, atol=1e-4)
