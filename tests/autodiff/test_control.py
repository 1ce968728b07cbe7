"""Gradients through Loop, Scan and If, against central differences."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.helper import make_node

from autodiff.checker import BY_RUNTIME, check_gradient, floats, make_model
from moniqua.errors import MoniquaError

KINDS = {"i": TensorProto.INT64, "go": TensorProto.BOOL, "again": TensorProto.BOOL}
FEEDS = {"x": floats(5, 3, 4), "h0": floats(3, 4, seed=1), "w": floats(4, 4, seed=2) / 2}
CONSTANTS = {"steps": np.array(5), "yes": np.array(True), "limit": np.float32(1e9), "zero": np.float32(0)}
CELL = [
    make_node("MatMul", ["h", "w"], ["recalled"]),
    make_node("Add", ["recalled", "row"], ["sum"]),
    make_node("Tanh", ["sum"], ["next"]),
    make_node("Mul", ["next", "sum"], ["shown"]),
]
ROW, GO_ON = make_node("Gather", ["x", "i"], ["row"]), make_node("Identity", ["go"], ["again"])


def body(nodes, inputs, outputs):
    def typed(names):
        return [helper.make_tensor_value_info(x, KINDS.get(x, 1), [] if x in KINDS else None) for x in names]

    return helper.make_graph(nodes, "body", typed(inputs), typed(outputs))


def loop(*nodes):
    graph = body(nodes, ["i", "go", "h"], ["again", "next", "shown"])
    return make_node("Loop", ["steps", "yes", "h0"], ["last", "all"], body=graph)


def check(nodes, outputs, feeds=FEEDS, **constants):
    model = make_model(nodes, feeds, CONSTANTS | constants, outputs)
    check_gradient(model, feeds, list(feeds), **BY_RUNTIME)


@pytest.mark.parametrize("outputs", [["last"], ["all"], ["last", "all"]])
def test_a_loop_over_time(outputs):
    check([loop(ROW, *CELL, GO_ON)], outputs)


def test_a_loop_that_reads_its_whole_input_each_time():
    check(
        [loop(make_node("ReduceMean", ["x", "axes"], ["row"], keepdims=0), *CELL, GO_ON)], ["all"], axes=[0]
    )


def test_a_loop_that_the_data_ends_early():
    peak = make_node("ReduceMax", ["row"], ["peak"], keepdims=0)
    nodes = [loop(ROW, *CELL, peak, make_node("Less", ["peak", "limit"], ["again"]))]
    x = FEEDS["x"].copy()
    x[2, 0, 0] = 9
    check([*nodes, make_node("Add", ["all", "h0"], ["y"])], ["y"], FEEDS | {"x": x}, limit=np.float32(8))


def test_a_scan():
    graph = body(CELL, ["h", "row"], ["next", "shown"])
    check([make_node("Scan", ["h0", "x"], ["last", "all"], body=graph, num_scan_inputs=1)], ["last", "all"])


def choice(source, output):
    """Each branch reads `source`, and only one reads the weights."""
    product = body([make_node("MatMul", [source, "w"], ["a"])], [], ["a"])
    bend = body([make_node("Sin", [source], ["b"])], [], ["b"])
    return [
        make_node("ReduceSum", [source], ["total"], keepdims=0),
        make_node("Greater", ["total", "zero"], ["positive"]),
        make_node("If", ["positive"], [output], then_branch=product, else_branch=bend),
    ]


@pytest.mark.parametrize("sign", [1, -1])
def test_an_if_on_the_data(sign):
    check(choice("x", "y"), ["y"], {"x": sign * FEEDS["x"], "w": FEEDS["w"]})


def test_an_if_inside_a_loop():
    check([loop(make_node("Gather", ["x", "i"], ["raw"]), *choice("raw", "row"), *CELL, GO_ON)], ["all"])


def test_an_operator_without_a_gradient_is_named():
    nodes = [
        loop(
            make_node("Gather", ["x", "i"], ["raw"]),
            make_node("Mod", ["raw", "limit"], ["row"], "odd", fmod=1),
            *CELL,
            GO_ON,
        )
    ]
    with pytest.raises(MoniquaError, match="Cannot train through Mod `odd`"):
        check(nodes, ["all"])
