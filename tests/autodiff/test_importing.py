"""Files shaped as tf2onnx and skl2onnx write them. oracle/frameworks checks the real converters."""

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.helper import make_node

from autodiff.checker import floats, make_model, run, step_on
from autodiff.test_control import CELL, GO_ON, ROW, body
from moniqua.autodiff import final_activation, imported, parameters
from moniqua.errors import MoniquaError

ONES = np.ones(4, np.float32)


def keras(nodes, shape, tensors):
    model = make_model(nodes, {"x": ["n", *shape]}, tensors, opset=15)
    model.producer_name = "tf2onnx"
    return model


def trained(model, x):
    """The shapes of what trains. An import must keep the function, and a second one must change nothing."""
    new = imported(model).model
    np.testing.assert_allclose(run(new, {"x": x})[0], run(model, {"x": x})[0], atol=1e-5)
    assert imported(new).model == new
    gradients = step_on(new, {"x": x}).gradients
    assert all(gradient.any() for gradient in gradients.values())
    return {name: gradient.shape for name, gradient in gradients.items()}


def constant(name, value):
    return make_node("Constant", [], [name], value=numpy_helper.from_array(value))


def test_a_fresh_keras_layer_gets_its_bias_back_and_a_trained_one_keeps_its_own():
    nodes = [
        make_node("Conv", ["x", "k"], ["c"], "conv/convolution"),
        make_node("Flatten", ["c"], ["f"]),
        make_node("MatMul", ["f", "v"], ["p"], "base/MatMul"),
        make_node("Add", ["p", "b"], ["h"]),
        make_node("MatMul", ["h", "w"], ["y"], "head/MatMul"),
    ]
    tensors = {"k": floats(2, 1, 3), "v": floats(4, 5), "b": floats(5), "w": floats(5, 3)}
    found = trained(keras(nodes, [1, 4], tensors), floats(6, 1, 4))
    assert found == {name: x.shape for name, x in tensors.items()} | {"conv/bias": (2,), "head/bias": (3,)}


def test_a_keras_normalization_of_the_input_trains_its_scale_and_shift():
    nodes = [
        make_node("ReduceL2", ["x"], ["size"], axes=[1]),
        make_node("Reciprocal", ["size"], ["inverse"]),
        make_node("Mul", ["inverse", "ones"], ["gain"], "norm/mul"),
        make_node("Mul", ["x", "gain"], ["y"], "norm/mul_1"),
    ]
    assert trained(keras(nodes, [4], {"ones": ONES}), floats(6, 4)) == {"ones": (4,), "norm/beta": (4,)}


def test_a_keras_group_normalization_gets_back_its_scale_and_shift():
    nodes = [
        make_node("Reshape", ["x", "sides"], ["groups"], "norm/Reshape"),
        make_node("ReduceMean", ["groups"], ["mean"], "norm/moments/mean", axes=[1, 3]),
        make_node("Sub", ["groups", "mean"], ["centred"]),
        make_node("ReduceL2", ["centred"], ["size"], axes=[1, 3]),
        make_node("Reciprocal", ["size"], ["inverse"]),
        make_node("Mul", ["centred", "inverse"], ["scaled"], "norm/mul_1"),
        make_node("Exp", ["scaled"], ["y"]),
    ]
    found = trained(keras(nodes, [5, 4], {"sides": [-1, 5, 4, 1]}), floats(6, 5, 4))
    assert found == dict.fromkeys(["norm/gamma", "norm/beta"], (1, 1, 4, 1))


@pytest.mark.parametrize("shape", [[4], [3, 4]])
def test_a_fresh_keras_batchnorm_is_put_back(shape):
    nodes = [
        make_node("Mul", ["x", "gain"], ["bn/batchnorm/mul_1"]),
        make_node("Exp", ["bn/batchnorm/mul_1"], ["y"]),
    ]
    model = keras(nodes, shape, {"gain": ONES / np.float32(1.001**0.5)})
    assert trained(model, floats(6, *shape)) == {"bn/gamma": (4,), "bn/beta": (4,)}
    assert list(parameters(imported(model).model).statistics) == ["bn/moving_mean", "bn/moving_variance"]


def recurrent():
    """The weights are passed in as a state, and the rows of the batch serve as the first state."""
    graph = body([ROW, *CELL, GO_ON], ["i", "go", "h", "w"], ["again", "next", "w"])
    graph.node[0].input[0] = "series"
    nodes = [
        make_node("Transpose", ["x"], ["series"], perm=[1, 0, 2]),
        make_node("ReduceMean", ["x"], ["h0"], axes=[1], keepdims=0),
        make_node("Loop", ["steps", "", "h0", "resource:0"], ["last", "unused"], "gru/while", body=graph),
        make_node("Gemm", ["last", "head", "bias"], ["y"]),
    ]
    tensors = {"steps": np.array(3), "resource:0": floats(4, 4), "head": floats(4, 2), "bias": floats(2)}
    return keras(nodes, [3, 4], tensors)


def test_the_weights_of_a_loop_train():
    assert trained(recurrent(), floats(6, 3, 4)) == {"resource:0": (4, 4), "head": (4, 2), "bias": (2,)}


def test_a_job_from_before_imports_keeps_its_layout_and_is_told_of_the_loop():
    found = parameters(recurrent())
    assert list(found.trained) == ["head", "bias"]
    assert any("Loop `gru/while` stay fixed" in note for note in found.notes)


def test_weights_inside_an_if_train_under_names_of_their_own():
    def branch(seed):
        return body(
            [constant("w", floats(4, 2, seed=seed)), make_node("MatMul", ["x", "w"], ["z"])], [], ["z"]
        )

    nodes = [
        make_node("ReduceSum", ["x"], ["total"], keepdims=0),
        make_node("Greater", ["total", "zero"], ["positive"]),
        make_node("If", ["positive"], ["y"], then_branch=branch(0), else_branch=branch(1)),
    ]
    model = make_model(nodes, {"x": ["n", 4]}, {"zero": np.float32(0)})
    new, moved = imported(model).model, []
    for x in (ONES[None], -ONES[None]):
        np.testing.assert_allclose(run(new, {"x": x})[0], run(model, {"x": x})[0], atol=1e-6)
        moved += [name for name, gradient in step_on(new, {"x": x}).gradients.items() if gradient.any()]
    assert sorted(moved) == ["w", "w_"]


def test_weights_in_constant_nodes_train_beside_stored_ones():
    nodes = [
        constant("v", floats(4, 4)),
        constant("scale", floats(4)),
        make_node("Mul", ["x", "scale"], ["s"]),
    ]
    nodes += [make_node("MatMul", ["s", "v"], ["h"]), make_node("MatMul", ["h", "w"], ["y"])]
    assert set(trained(make_model(nodes, {"x": ["n", 4]}, {"w": floats(4, 2)}), floats(6, 4))) == {"v", "w"}


@pytest.mark.parametrize("cause", ["Sign", "Cast", "DequantizeLinear"])
def test_a_layer_that_cannot_train_is_named(cause):
    first = {
        "Sign": (make_node("Sign", ["v"], ["u"]), floats(4, 4)),
        "Cast": (make_node("Cast", ["v"], ["u"], to=1), floats(4, 4).astype(np.float16)),
        "DequantizeLinear": (make_node("DequantizeLinear", ["v", "step"], ["u"]), np.ones((4, 4), np.int8)),
    }[cause]
    nodes = [
        first[0],
        make_node("MatMul", ["x", "u"], ["h"], "first"),
        make_node("MatMul", ["h", "w"], ["y"]),
    ]
    model = make_model(nodes, {"x": ["n", 4]}, {"v": first[1], "step": np.float32(1), "w": floats(4, 2)})
    assert any("MatMul `first` stay fixed" in note for note in parameters(model).notes)


def scikit_learn(*nodes):
    """The label comes first, and then a map of the probabilities."""
    zipmap = make_node("ZipMap", ["p"], ["map"], domain="ai.onnx.ml", classlabels_strings=["no", "yes"])
    model = make_model([*nodes, zipmap], {"x": ["n", 4]}, outputs=())
    chances = helper.make_map_type_proto(TensorProto.STRING, helper.make_tensor_type_proto(1, None))
    model.graph.output.append(helper.make_tensor_value_info("label", TensorProto.STRING, ["n"]))
    model.graph.output.append(helper.make_value_info("map", helper.make_sequence_type_proto(chances)))
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 1))
    return model


def test_a_scaled_logistic_regression_trains_and_keeps_its_outputs():
    w, x = floats(4), {"x": floats(6, 4)}
    linear = {"coefficients": np.r_[-w, w], "intercepts": [-0.5, 0.5], "classlabels_strings": ["no", "yes"]}
    model = scikit_learn(
        make_node("Scaler", ["x"], ["s"], domain="ai.onnx.ml", offset=floats(4), scale=floats(4, seed=1)),
        make_node(
            "LinearClassifier",
            ["s"],
            ["label", "p"],
            domain="ai.onnx.ml",
            post_transform="LOGISTIC",
            **linear,
        ),
    )
    new, classes, _ = imported(model)
    (labels, maps), (chances, new_labels, _) = run(model, x), run(new, x)
    np.testing.assert_allclose(chances, [[one["no"], one["yes"]] for one in maps], atol=1e-6)
    assert (classes, list(new_labels), final_activation(new)) == (["no", "yes"], list(labels), "Softmax")
    assert {name: one.shape for name, one in step_on(new, x).gradients.items()} == {
        "coef": (1, 4),
        "intercept": (1,),
    }


def test_a_forest_is_refused_by_name():
    model = scikit_learn(
        make_node("TreeEnsembleClassifier", ["x"], ["label", "p"], "forest", domain="ai.onnx.ml")
    )
    with pytest.raises(MoniquaError, match="TreeEnsembleClassifier `forest`"):
        parameters(imported(model).model).require_trainable()


def test_a_float64_model_trains_in_float32():
    x, w = floats(6, 4), floats(4, 2)
    model = make_model([make_node("MatMul", ["x", "w"], ["y"])], {"x": np.float64(x)}, {"w": np.float64(w)})
    model.graph.output[0].type.tensor_type.elem_type = TensorProto.DOUBLE
    np.testing.assert_allclose(step_on(imported(model).model, {"x": x}).gradients["w"], x.T @ x @ w, 1e-4)
