"""Which tensors train, in files shaped as exporters write them. oracle/ checks the real exporters."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_node

from autodiff.checker import floats, make_model, run
from moniqua.autodiff import parameters, write_back
from moniqua.errors import MoniquaError

ONES, ZEROS = np.ones(4, np.float32), np.zeros(4, np.float32)
ANGLES = np.arange(3)[:, None] / [1, 100]
SINES = np.float32(np.hstack([np.sin(ANGLES), np.cos(ANGLES)]))


def chain(tensors, *steps, aliases=()):
    """Each step is (operator, other inputs, node name), applied to the result of the last."""
    names = ["x", *(f"h{i}" for i in range(1, len(steps))), "y"]
    nodes = [make_node("Identity", [a], [b], f"Identity_{i}") for i, (a, b) in enumerate(aliases)]
    nodes += [
        make_node(op, [names[i], *more], [names[i + 1]], *name) for i, (op, more, *name) in enumerate(steps)
    ]
    return make_model(nodes, {"x": ["n", 3, 4]}, tensors)


def assert_round_trip(model):
    """Repairs keep the function, the interface and, after training, the names."""
    x, found = {"x": floats(2, 3, 4)}, parameters(model)
    values = found.trained | found.statistics
    same = write_back(model, values)
    onnx.checker.check_graph(onnx.shape_inference.infer_shapes(same).graph)
    np.testing.assert_allclose(run(same, x)[0], run(model, x)[0], atol=1e-6)
    assert (same.graph.input, same.graph.output) == (model.graph.input, model.graph.output)
    moved = {
        name: array + floats(*array.shape, seed=i) ** 2 for i, (name, array) in enumerate(values.items())
    }
    after = parameters(write_back(model, moved))
    np.testing.assert_equal(after.trained | after.statistics, moved)


def test_constants_do_not_train():
    weights = {"w": floats(4, 4), "b": floats(4)}
    constants = {"shift": floats(4), "gain": floats(4), "low": np.float32(0), "val_1": np.float32([0.5])}
    constants |= {"pe": SINES, "hide": np.float32([0, 0, 0, -np.inf]), "unused": floats(4)}
    model = chain(
        weights | constants,
        *(("Sub", ["shift"]), ("Mul", ["gain"]), ("MatMul", ["w"]), ("Add", ["b"]), ("Clip", ["low"])),
        *(("Mul", ["val_1"]), ("Add", ["pe"]), ("Add", ["hide"])),
    )
    found = parameters(model)
    assert (list(found.trained), found.constants) == (list(weights), list(constants))


def test_guesses_are_reported():
    tensors = {"w": floats(4, 4), "places": floats(3, 4), "temperature": np.float32(2)}
    found = parameters(
        chain(tensors, ("MatMul", ["w"]), ("Relu", []), ("Add", ["places"]), ("Div", ["temperature"]))
    )
    assert list(found.trained) == ["w", "places"]
    assert any("`places`. They will train" in note for note in found.notes)
    assert any("`temperature`. They stay fixed" in note for note in found.notes)


def test_the_exporters_list_of_parameters_settles_it():
    model = chain({"w": floats(4, 4), "t": np.float32(2)}, ("MatMul", ["w"]), ("Div", ["t"]))
    signature = "b_w: BUFFER target='w' persistent=True\np_t: PARAMETER target='t'\n"
    model.graph.metadata_props.add(key="pkg.torch.export.ExportedProgram.graph_signature", value=signature)
    assert list(parameters(model).trained) == ["t"]


def test_aliased_parameters_are_split():
    steps = ("LayerNormalization", ["a.weight"]), ("LayerNormalization", ["b.weight"])
    model = chain({"a.weight": ONES}, *steps, aliases=[("a.weight", "b.weight")])
    assert list(parameters(model).trained) == ["a.weight", "b.weight"]
    assert_round_trip(model)


def test_merged_parameters_and_statistics_are_split():
    tensors = {"ones": ONES[:3], "zeros": ZEROS[:3]}
    model = chain(tensors, *[("BatchNormalization", ["ones", "zeros", "zeros", "ones"])] * 2)
    found = parameters(model)
    assert (len(found.trained), len(found.statistics)) == (4, 4)
    assert_round_trip(model)


def test_a_layer_called_twice_stays_shared():
    model = chain(
        {"onnx::MatMul_1": floats(4, 4), "fc.bias": ZEROS},
        *(("MatMul", ["onnx::MatMul_1"], "/fc/MatMul"), ("Add", ["fc.bias"], "/fc/Add")),
        *(("MatMul", ["onnx::MatMul_2"], "/fc_1/MatMul"), ("Add", ["fc.bias"], "/fc_1/Add")),
        aliases=[("onnx::MatMul_1", "onnx::MatMul_2")],
    )
    assert list(parameters(model).trained) == ["onnx::MatMul_1", "fc.bias"]
    assert_round_trip(model)


def test_an_unrolled_loop_keeps_one_bias():
    model = chain({"w": floats(4, 4), "b": ZEROS}, *[("MatMul", ["w"]), ("Add", ["b"])] * 2)
    assert list(parameters(model).trained) == ["w", "b"]


def test_a_transposed_copy_is_tied_again():
    model = chain({"w": floats(4, 5), "val_7": floats(4, 5).T}, ("MatMul", ["w"]), ("MatMul", ["val_7"]))
    assert list(parameters(model).trained) == ["w"]
    assert_round_trip(model)


def test_weights_in_constant_nodes_train():
    model = chain({}, ("MatMul", ["w"]))
    model.graph.node.insert(
        0, make_node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(floats(4, 4)))
    )
    assert list(parameters(model).trained) == ["w"]
    assert_round_trip(model)


@pytest.mark.parametrize("pattern", ["body", "body.0.*", "body.0.fc.weight", "onnx::*"])
def test_freeze_knows_a_renamed_weight_by_its_module(pattern):
    tensors = {"onnx::MatMul_9": floats(4, 4), "bodyguard.weight": floats(4, 2)}
    model = chain(
        tensors, ("MatMul", ["onnx::MatMul_9"], "/body/body.0/fc/MatMul"), ("MatMul", ["bodyguard.weight"])
    )
    assert parameters(model, [pattern]).frozen == ["onnx::MatMul_9"]


def test_a_pattern_that_matches_nothing_is_refused():
    with pytest.raises(MoniquaError, match=r"`encodr`.*`encoder\.weight`"):
        parameters(chain({"encoder.weight": floats(4, 4)}, ("MatMul", ["encoder.weight"])), ["encodr"])


def test_missing_external_weights_are_named(tmp_path):
    model = chain({"w": floats(4, 4)}, ("MatMul", ["w"]))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    assert list(parameters(onnx.load(tmp_path / "m.onnx")).trained) == ["w"]
    with pytest.raises(MoniquaError, match=r"\.onnx\.data"):
        parameters(onnx.load(tmp_path / "m.onnx", load_external_data=False))


def test_train_names_the_only_weights_that_train():
    tensors = {f"{layer}.weight": floats(4, 4, seed=len(layer)) for layer in ("base", "a.lora", "bb.lora")}
    steps = [("MatMul", [name]) for name in tensors]
    model = chain(tensors | {"temperature": np.float32(2)}, *steps, ("Div", ["temperature"]))
    assert list(parameters(model, train=["*lora*"]).trained) == ["a.lora.weight", "bb.lora.weight"]
    assert list(parameters(model, ["a"], ["*lora*"]).trained) == ["bb.lora.weight"]
    assert list(parameters(model, train=["*", "temperature"]).trained) == [*tensors, "temperature"]
    with pytest.raises(MoniquaError, match=r"`lroa` in `training\.train`"):
        parameters(model, train=["lroa"])
