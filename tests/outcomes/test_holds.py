"""Holds, and the commands that overrule them, for each way of mixing and for labels that are amounts."""

import json
from math import inf

import numpy as np
import onnx
import pytest
from testbed.skewed import THREE, Samples

import moniqua

slow = pytest.mark.slow


def lose_c(home, parts, *changes, sample=None, steps=450, share=0.4):
    """Start the devices a, b and c, and stop the last in mid-run."""
    home.init(sample or parts["a"], "gossip.min_nodes=3", *changes, steps=steps)
    home.hold_at = each = round(share * steps / 3)
    home.start_all(parts)
    home.wait(lambda status: status.steps >= each and len(status.members) == 3)
    return home["c"]


def holding(home):
    for status in home.wait(lambda status: status.holding and status.missing == ["c"]):
        assert status.state == "training"
        assert [member.name for member in status.members if member.needed] == ["c"]


def lacks(model):
    facts = {prop.key: prop.value for prop in onnx.load_from_string(model).metadata_props}
    return json.loads(facts.get("moniqua.lacks", "[]"))


def recall(model, digits):
    return moniqua.evaluate(model, tuple(digits[1])).recall


@pytest.mark.parametrize(
    ("change", "steps"),
    [
        ("gossip.group=auto", 450),
        pytest.param("gossip.group=2", 1500, marks=slow),
        pytest.param("gossip.rank=0", 1500, marks=slow),
        pytest.param("gossip.algorithm=d-psgd", 900, marks=slow),
        pytest.param("gossip.algorithm=d2", 900, marks=slow),
    ],
)
def test_the_fleet_holds_for_missing_classes_and_carries_on_by_itself(home, digits, change, steps):
    lose_c(home, digits[0].by_class(THREE), change, sample=digits[0], steps=steps).stop()
    home.hold_at = inf
    holding(home)
    assert home["a"].status().fleet_steps < 0.6 * steps
    home.start("c")
    assert {(status.state, *status.lacks) for status in home.end()} == {("done",)}
    (model,) = {node.export() for node in home.nodes.values()}
    assert np.mean(recall(model, digits)) > 0.92 and min(recall(model, digits)) > 0.7


@pytest.mark.parametrize(
    "command", [("forget", "c"), pytest.param(("finish",), marks=slow)], ids=lambda command: command[0]
)
def test_an_overruled_job_says_what_it_lacks_and_reopens_for_it(home, digits, cli, command):
    state, out = home.folder / "a", home.folder / "out.onnx"
    c = lose_c(home, digits[0].by_class(THREE), sample=digits[0])
    assert "is taking part" in cli("forget", "c", "--state", state, code=1).stderr
    c.stop()
    home.hold_at = inf
    holding(home)
    assert "missing: c." in cli("forget", "nobody", "--state", state, code=1).stderr
    cli(*command, "--state", state)
    ends = home.end()
    assert {(status.state, *status.lacks) for status in ends} == {("done", "c")}
    assert (ends[0].fleet_steps < 450) == (command == ("finish",))
    for _ in ("running", "stopped"):
        assert "lacks the data of c" in cli("export", "-o", out, "--state", state).stderr
        assert lacks(out.read_bytes()) == ["c"]
        home["a"].stop()
    home.start("a")
    home.start("c")
    home.wait(lambda status: status.state == "done" and not status.lacks)
    (model,) = {node.export() for node in home.nodes.values()}
    assert not lacks(model) and min(recall(model, digits)) > 0.7


def curve(sort):
    """Amounts that no device could guess from the others' inputs, if the samples are sorted."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-3, 3, size=(3000, 2)).astype("f")
    x = x[np.argsort(x[:, 0])] if sort else x
    return Samples(x, np.abs(x[:, 0] - 1) + 0.5 * x[:, 1])


@slow
@pytest.mark.parametrize("sort", [True, False], ids=["sorted", "mixed"])
def test_a_job_without_classes_holds_only_for_a_device_that_is_skewed(home, sort):
    whole = curve(sort)
    parts = {name: whole.rows(slice(1000 * at, 1000 * at + 1000)) for at, name in enumerate("abc")}
    lose_c(home, parts, "training.learning_rate=0.02", sample=whole, steps=600 if sort else 1500).stop()
    home.hold_at = inf
    if sort:
        holding(home)
        home.start("c")
    assert {(status.state, *status.lacks) for status in home.end()} == {("done",)}
    score = moniqua.evaluate(home["a"].export(), tuple(parts["c"]))
    assert score.loss < 0.05 * score.baseline_loss
