"""The command and its figures, with no daemon."""

import json
from dataclasses import replace
from itertools import accumulate
from math import isfinite, prod
from unittest.mock import ANY

import numpy as np
import pytest
from click.testing import CliRunner
from onnx import numpy_helper, parser

from moniqua._util.arrays import Tensor
from moniqua.gossip.mixing import policy
from moniqua.job.create import create_job
from moniqua.planning import fleet, plan
from moniqua.training.weights import read_weights
from moniqua_cli.main import main

RATE = 1e6 / 8


def run(folder, *arguments):
    return CliRunner().invoke(main, ["plan", str(folder / "job"), "--nodes=4", "--link=1mbit", *arguments])


def test_the_default_job_has_an_even_and_a_skewed_case(make_job, tmp_path):
    make_job("training.steps=6000")
    assert all(word in run(tmp_path).stdout for word in ("SKEWED DATA", "To join", "spectral gap", "H.7"))
    document = json.loads(run(tmp_path, "--json", "--step-seconds=0.01").stdout)
    even, skewed = document["cases"]
    assert (even["data"], skewed["steps_between"], skewed["sweep"]["bytes"]) == ("even", 1, 0)
    assert even["steps_between"] > 2 * skewed["steps_between"] and even["job_bytes"] < skewed["job_bytes"]
    assert document["join"]["job_bytes"] == pytest.approx(
        (tmp_path / "job/model.onnx").stat().st_size, rel=0.01
    )


@pytest.mark.parametrize(("data", "steps", "rate"), [(0, 3000, RATE), (0, 900, RATE / 8), (1, 900, RATE)])
def test_a_group_is_planned_as_a_simulated_one_runs(make_job, data, steps, rate):
    job = make_job(f"training.steps={steps}", "gossip.min_nodes=3", model="mlp:128,128")
    case = plan(job, 3, rate, step_seconds=0.01).cases[data]
    layout, first = read_weights(job.model, job.settings.training.freeze)
    ran = fleet.Fleet(job.settings, layout, first, np.full_like(first, 1e-3), rate)
    for _ in range(3):
        ran.add(0.01, skewed=case.data == "skewed")
    ran.finish()
    sent = sum(count.bytes for count in (*ran.training.values(), *ran.ending.values()))
    assert case.job_bytes == pytest.approx(sent, rel=0.1)


def test_a_groups_rank_rises_with_the_job_and_its_bytes_with_the_links(make_job):
    job = make_job()

    def skewed(nodes, *changes):
        return plan(job.with_changes(changes), nodes, RATE, step_seconds=0.01).cases[1]

    short, long = (skewed(4, f"training.steps={steps}") for steps in (100, 10**9))
    assert short.exchange.rank < long.exchange.rank
    for nodes in (2, 1000):
        case = skewed(nodes, "gossip.rank=8", f"training.steps={100 * nodes}")
        assert case.exchanges == 100 * (nodes - 1)


def test_lockstep_ends_with_a_copy_to_each_other_node(make_job):
    job = make_job("gossip.algorithm=d-psgd", "training.steps=3", "gossip.bits=8", model="mlp:64")
    (case,) = plan(job, 3, RATE, step_seconds=0.01).cases
    assert case.exchanges % 3 == 2  # Every round crosses all three links.


@pytest.mark.parametrize(
    "changes",
    [
        "gossip.rank=0 gossip.every=7",
        "gossip.group=2",
        "gossip.codec=float32 gossip.topology=static",
        "gossip.codec=naive training.optimizer=adamw",
        "gossip.algorithm=d2 gossip.theta=0.1 gossip.rotate=false",
        "training.steps=1 training.clip_norm=0",
        "training.learning_rate=1e30 gossip.theta=1e-12",
    ],
)
def test_every_kind_of_job_gets_finite_figures(make_job, digits, changes):
    data = digits if "training." in changes else None
    result = plan(make_job(*changes.split(), model="mlp:64"), 3, RATE, data=data)
    figures = [bound.theta for bound in result.bounds]
    for case in result.cases:
        figures += [case.exchange.bytes, case.exchange.seconds, case.job_bytes, case.day_bytes]
    assert all(figure > 0 and isfinite(figure) for figure in figures)


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("--nodes=1", "2 to 10,000"),
        ("--nodes=10001", "2 to 10,000"),
        ("--link=fast", "not a rate"),
        ("--link=" + "9" * 400 + "bit", "link"),
        ("--step-seconds=0", "--step-seconds"),
        ("--step-seconds=nan", "--step-seconds"),
        ("--round-trip=50", "in seconds"),
        ("--data=nowhere.npz", "nowhere.npz"),
        ("--set=gossip.bits=9", "gossip.bits"),
    ],
    ids=lambda text: text[:20],
)
def test_mistakes_get_a_short_error(make_job, tmp_path, argument, cause):
    make_job(model="mlp:64")
    result = run(tmp_path, argument)
    assert result.exit_code == 1 and cause in result.stderr and not result.stdout


def test_g_inf_is_measured_on_data_and_assumed_without(make_job, digits):
    job = make_job("training.momentum=0", "training.clip_norm=0.5")
    assumed, measured = plan(job, 4, RATE), plan(job, 4, RATE, data=digits)
    assert 0.001 < measured.g_inf < assumed.g_inf == 0.5
    assert any("G_inf is assumed" in note for note in assumed.notes)


def test_a_theta_below_the_gaps_is_pointed_out(make_job, digits):
    job = make_job("gossip.algorithm=d-psgd", model="mlp:64")
    for theta, warned in ((1e-5, True), (1, False)):
        notes = plan(job.with_changes([f"gossip.theta={theta}"]), 4, RATE, data=digits).notes
        assert any("pass gossip.theta" in note for note in notes) == warned


def test_a_slow_link_sets_the_time_and_the_day(make_job):
    job = make_job("gossip.algorithm=d-psgd", "gossip.codec=float32", model="mlp:128,128")
    result = plan(job, 5, 10_000, step_seconds=0.001)
    (case,) = result.cases
    assert case.exchange.bytes == pytest.approx(8 * result.values, rel=0.002)
    assert case.exchange.seconds > case.exchange.bytes / 2 / 10_000
    assert case.day_wire_bytes == pytest.approx(2 * 86_400 * 10_000, rel=0.1)


def test_a_smaller_model_stands_for_a_large_one(make_job, monkeypatch):
    job = make_job("gossip.group=2", "gossip.bits=4", "gossip.every=4", "gossip.rank=4", model="mlp:500,500")
    whole = plan(job, 2, RATE, step_seconds=0.1)
    monkeypatch.setattr(fleet, "MOST_VALUES", 120_000)
    scaled = plan(job, 2, RATE, step_seconds=0.1)
    assert scaled.join.weights_bytes == pytest.approx(whole.join.weights_bytes, rel=0.02)
    for near, far in zip(whole.cases, scaled.cases, strict=True):
        assert far.exchange.bytes == pytest.approx(near.exchange.bytes, rel=0.1)
        assert far.sweep.bytes == pytest.approx(near.sweep.bytes, rel=0.1)


@pytest.mark.parametrize("shapes", [[(50_000, 4096), (4096,)], [(512, 512, 3, 3), (512,)] * 2000, [(10**9,)]])
def test_any_model_is_simulated_at_a_bounded_size(shapes):
    offsets = accumulate(map(prod, shapes), initial=0)
    small = fleet.shrink(tuple(Tensor(f"t{i}", shape, next(offsets)) for i, shape in enumerate(shapes)))
    ends = list(accumulate((tensor.size for tensor in small), initial=0))
    assert [tensor.offset for tensor in small] == ends[:-1]
    assert 0.5 < ends[-1] / fleet.MOST_VALUES < 1.1


def test_a_large_fleet_is_scaled_from_a_small_one(make_job):
    job = make_job("gossip.algorithm=d-psgd", "training.steps=1000000000", model="mlp:64")
    small, large = (plan(job, nodes, 100 * RATE, step_seconds=0.1) for nodes in (4, 10_000))
    assert large.cases[0].exchange == replace(small.cases[0].exchange, seconds=ANY)
    # On a ring each step pays for one exchange, and the news that all agree takes a round for each node.
    assert large.cases[0].exchanges == pytest.approx(10**9 + 10_000**2, rel=0.01)
    assert any("4 nodes were simulated" in note for note in large.notes)


def test_a_day_fits_the_link_even_if_the_job_is_mostly_settling(make_job):
    job = make_job("training.steps=10", model="mlp:64")
    for case in plan(job, 100, RATE, step_seconds=0.001).cases:
        assert case.day_wire_bytes < 1.01 * 2 * 86_400 * RATE


def test_the_daemons_own_tolerance_decides_how_long_a_job_settles(make_job, monkeypatch):
    job = make_job("gossip.rank=0", "gossip.every=1000000", "gossip.bits=2", model="mlp:64")
    (usual,) = plan(job, 4, RATE, step_seconds=1).cases
    monkeypatch.setattr(policy, "TIGHT_TOLERANCE", policy.TIGHT_TOLERANCE / 100)
    (tighter,) = plan(job, 4, RATE, step_seconds=1).cases
    assert tighter.exchanges > 1.5 * usual.exchanges


@pytest.mark.parametrize(("rows", "length"), [("batch", "length"), ("batch", 12), (1, 12)])
def test_a_model_of_tokens_with_or_without_fixed_sizes(tmp_path, rows, length):
    rng = np.random.default_rng(0)
    model = parser.parse_model(
        f"""<ir_version: 9, opset_import: ["": 17]>
        bag (int64[{rows}, {length}] x) => (float[{rows}, 3] scores) {{
            vectors = Gather(table, x)
            mean = ReduceMean<axes = [1], keepdims = 0>(vectors)
            scores = MatMul(mean, head)
        }}"""
    )
    for name, shape in (("table", (100, 1024)), ("head", (1024, 3))):
        model.graph.initializer.append(numpy_helper.from_array(rng.random(shape, np.float32), name))
    np.savez(data := tmp_path / "tokens.npz", x=rng.integers(100, size=(90, 12)), y=np.arange(90) % 3)
    job = create_job(tmp_path / "job", model, [data])[0]
    blind, informed = plan(job, 2, RATE), plan(job, 2, RATE, data=data)
    unseen = 64 * 11 * 1024 * 4 if length == "length" else 0
    assert informed.memory_bytes - blind.memory_bytes == unseen
    assert any("length open" in note for note in blind.notes) == bool(unseen)
