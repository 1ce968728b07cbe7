"""D-PSGD and D2 in memory: rounds, exact repeats, and what a fault costs."""

from random import Random

import numpy as np
import pytest

from gossip.network import Network
from moniqua.gossip.link import SILENCE
from moniqua.gossip.mixing.lockstep import edge_weight
from moniqua.gossip.phases import Phase
from moniqua.v1.peer_pb2 import Frame, Ready

ALGORITHMS = pytest.mark.parametrize("algorithm", ["d-psgd", "d2"])
GRAPH = {"a": "", "b": "a", "c": "ab", "d": "c", "e": "cda"}  # degrees from 2 to 4


def ring(size=5, algorithm="d2", total=1000, **options):
    net = Network(total=total, algorithm=algorithm, **{"min_nodes": size, **options})
    net.ring(size)
    return net, net.start()


def imbalance(net):
    """The sum of the fleet's corrections, beside one node's."""
    corrections = np.array([node.strategy.correction for node in net.living], np.float64)
    return np.linalg.norm(corrections.sum(axis=0)) / np.linalg.norm(corrections[0])


def test_weights_are_doubly_stochastic_and_meet_d2s_condition_on_any_graph():
    rng = np.random.default_rng(0)
    for _ in range(200):
        size = int(rng.integers(2, 14))
        linked = np.triu(rng.random((size, size)) < rng.random(), 1) | np.eye(size, k=1, dtype=bool)
        linked |= linked.T
        weights = np.zeros((size, size))
        for i, j in np.argwhere(linked):
            weights[i, j] = edge_weight(linked[i].sum(), linked[j].sum())
        weights += np.diag(1 - weights.sum(axis=1))
        assert (weights >= 0).all() and np.allclose(weights.sum(axis=0), 1)
        eigenvalues = np.linalg.eigvalsh(weights)
        assert eigenvalues[0] > -1 / 3 and eigenvalues[-2] < 1 - 1e-3


@ALGORITHMS
@pytest.mark.parametrize(("total", "every", "steps"), [(200, 1, 40), (203, 1, 41), (205, 4, 41)])
def test_every_node_takes_the_same_steps_and_exchanges(algorithm, total, every, steps):
    net, nodes = ring(5, algorithm, total, every=every)
    nodes[2].setup.step_seconds *= 5
    net.wait(lambda: nodes[0].phase is Phase.SETTLING)
    assert nodes[0].exchanges == 2 * -(-steps // every)
    net.finish()
    assert [node.taken for node in nodes] == [steps] * 5
    assert all(node.census.fleet_steps == 5 * steps for node in nodes)
    assert net.one_model()


@ALGORITHMS
@pytest.mark.parametrize("topology", ["random", "static"])
@pytest.mark.parametrize("codec", [{"bits": 2}, {"codec": "float32"}, {"theta": 0.5, "rotate": False}])
def test_a_run_repeats_bit_for_bit_whatever_the_timing(algorithm, topology, codec):
    def run(timing):
        net = Network(total=100, algorithm=algorithm, topology=topology, min_nodes=5, **codec)
        nodes = [net.add(name, *peers) for name, peers in GRAPH.items()]
        net.rng = rng = Random(timing)
        net.delay, net.rate, net.loss = rng.uniform(0.001, 0.1), rng.uniform(1e5, 1e7), 0.02
        for node in nodes:
            node.setup.step_seconds = rng.uniform(0.01, 0.3)
            net.after(rng.uniform(0, 3), node.start)
        net.run(3)
        net.finish(within=200)
        net.run(20)
        return [node.weights.tobytes() for node in nodes]

    assert run(1) == run(2) == run(3)


def test_a_static_graph_waits_a_while_for_a_listed_peer_that_never_comes():
    net = Network(total=40, algorithm="d-psgd", topology="static")
    first, _ = net.add("a", "nobody").start(), net.add("b", "a").start()
    net.run(15)
    assert first.taken == 0
    net.finish(within=20)


@ALGORITHMS
@pytest.mark.parametrize("fault", ["killed", "frozen", "left"])
@pytest.mark.parametrize("topology", ["ring", "static"])
def test_a_dead_neighbour_costs_a_timeout_and_not_the_job(algorithm, fault, topology):
    net, (victim, *rest) = ring(5, algorithm, topology=topology)
    net.reach(200)
    {"killed": victim.kill, "frozen": lambda: setattr(victim, "frozen", True), "left": victim.leave}[fault]()
    net.reach(260, within=SILENCE + 10)
    net.finish(within=100)
    assert all(1000 <= node.census.fleet_steps < 1030 for node in rest)
    assert net.one_model()


@pytest.mark.parametrize("seed", range(12))
def test_corrections_sum_to_zero_again_after_any_faults(seed):
    net, nodes = ring(5, total=10**6, seed=seed, bits=3)
    rng = Random(seed)
    net.reach(50)
    for _ in range(6):
        net.run(rng.uniform(0, 1))
        node, fault = rng.choice(nodes), rng.choice(["cut", "restart", "pause", "extend"])
        if fault == "cut" and node.links:
            net.cut(node, rng.choice(node.links))
        elif fault == "restart":
            node.save()
            node.kill()
            node.start()
        elif fault == "pause":
            node.pause(node is not nodes[0] and not node.parts.lifecycle.paused)
        elif fault == "extend":
            node.parts.record.reach(node.census.total + 1000, node.census.fleet_steps)
    net.run(20)
    before = nodes[0].taken
    net.run(5)
    assert nodes[0].taken > before + 10
    net.wait(lambda: len({node.strategy.mark for node in nodes}) == 1)
    assert imbalance(net) < 1e-4


def test_corrections_sum_to_zero_while_the_learning_rate_changes():
    net = Network(total=500, algorithm="d2", min_nodes=5, every=3)
    net.schedule = lambda step, start, total: 0.05 * (1 - step / total)
    nodes = net.ring(5)
    net.start()
    net.reach(400)
    net.wait(lambda: len({node.strategy.mark for node in nodes}) == 1)
    assert imbalance(net) < 1e-4


@ALGORITHMS
def test_a_late_node_joins_the_ring_and_a_finished_job_extends(algorithm):
    net, nodes = ring(4, algorithm, 600)
    net.reach(200)
    late = net.add("late", "n0").start()
    net.finish()
    assert late.taken > 50 and all(len(node.neighbours) == 2 for node in net.living)
    nodes[1].parts.record.reach(900, nodes[1].census.fleet_steps)
    net.reach(900)
    net.finish()
    assert late.census.fleet_steps < 930 and net.one_model()


def test_a_paused_fleet_is_silent_and_then_finishes():
    net, nodes = ring(4, total=400)
    net.reach(100)
    for node in nodes:
        node.pause()
    net.run(5)
    before = [(node.taken, node.exchanges) for node in nodes]
    net.run(30)
    assert before == [(node.taken, node.exchanges) for node in nodes]
    for node in nodes:
        node.pause(False)
    net.finish()
    assert 400 <= nodes[0].census.fleet_steps < 420


def test_a_lone_node_holds_unless_the_job_allows_it():
    net, (victim, lone) = ring(2)
    net.reach(100)
    victim.kill()
    net.run(60)
    assert lone.census.fleet_steps < 110
    net, (only,) = ring(1, total=50)
    net.finish()
    assert only.taken == 50


@ALGORITHMS
def test_nodes_that_only_dial_out_meet_through_one_without_data(algorithm):
    net = Network(total=400, algorithm=algorithm, min_nodes=4)
    net.noise = 0
    net.add("hub", samples=0)
    nodes = [net.add(f"n{i}", "hub", dial_only=True) for i in range(4)]
    net.start()
    net.finish(within=120)
    assert all(90 < node.taken < 110 for node in nodes) and net.one_model()


def test_nodes_that_start_with_one_id_sort_it_out():
    net = Network(total=400, algorithm="d2", min_nodes=4)
    for index in range(4):
        net.add(f"n{index}", "n0").id = 7
    nodes = net.start()
    net.finish(within=120)
    assert min(node.taken for node in nodes) > 80


def test_a_step_of_minutes_is_waited_for():
    net, nodes = ring(3, total=12)
    nodes[0].setup.step_seconds = 120
    net.finish(within=700)
    assert [(node.taken, node.strategy.mark.founder) for node in nodes] == [(4, 0)] * 3


@pytest.mark.parametrize("failed", [(0, 2), (0, 3)])
def test_a_ring_closes_around_nodes_that_have_failed(failed):
    net, nodes = ring(6, "d-psgd", 600, every=4)
    net.reach(60)
    healthy = [node for index, node in enumerate(nodes) if index not in failed]
    for index in failed:
        nodes[index].fail()
    net.wait(lambda: all(node.phase is Phase.DONE for node in healthy), within=200)
    assert net.one_model(healthy)


def line(size, **options):
    net = Network(algorithm="d-psgd", topology="static", min_nodes=size, shape=(2, 4), **options)
    for index in range(size):
        net.add(f"n{index}", f"n{max(index - 1, 0)}")
    return net, net.start()


def test_a_node_that_a_failed_one_cuts_off_does_not_hold_up_the_rest():
    net, nodes = line(4, total=400, every=4)
    net.reach(60)
    nodes[1].fail()
    net.wait(lambda: all(node.phase is Phase.DONE for node in nodes[2:]), within=600)


def test_slow_news_along_a_long_line_does_not_disturb_it():
    net, nodes = line(32, total=32 * 60, every=10, step=0.4, tick=0.5, codec="float32")
    net.wait(lambda: all(node.strategy.position >= net.total for node in nodes), within=400)
    assert {(node.taken, node.strategy.mark.founder) for node in nodes} == {(60, 0)}


def test_a_cut_in_a_large_ring_does_not_turn_the_clock_back():
    net, nodes = ring(16, total=1600, every=10, tick=0.5, shape=(2, 4), codec="float32")
    net.wait(lambda: nodes[0].taken >= 70, within=200)
    clock = nodes[0].strategy.position
    assert nodes[0].census.fleet_steps < clock  # as news is slow
    net.cut(nodes[0], nodes[0].links[0])
    net.wait(lambda: all(node.strategy.mark.founder for node in nodes))
    assert min(node.strategy.position for node in nodes) >= clock


@pytest.mark.parametrize(("codec", "rate"), [({"bits": 8}, 8e3), ({"codec": "float32"}, 4e4)])
def test_no_frame_outlasts_a_slow_links_patience(codec, rate):
    net, nodes = ring(3, "d-psgd", 3, shape=(256, 512), rate=rate, **codec)
    net.wait(lambda: all(node.phase is Phase.SETTLING for node in nodes), within=300)
    assert {node.strategy.mark.founder for node in nodes} == {0}


def test_a_round_outside_the_limits_closes_the_link():
    net, (node, _) = ring(2)
    net.reach(10)
    (link,) = node.links
    node.hear(link, Frame(ready=Ready(epoch=2**64 - 1)))
    assert "limits" in link.closed.text
    node.advance()
    net.finish(within=100)


@pytest.mark.parametrize("algorithm", ["ad-psgd", "d-psgd"])
def test_too_small_a_theta_warns_and_the_job_still_ends_in_agreement(algorithm):
    net, nodes = ring(3, algorithm, 90, theta=1e-4, rotate=False)
    net.finish()
    assert all("gossip.theta" in node.warnings[0].text for node in nodes) and net.one_model()
    net, nodes = ring(3, algorithm, 90, theta=1, rotate=False)
    net.finish()
    assert not any(node.warnings for node in nodes)


@pytest.mark.parametrize("codec", [{"bits": 1}, {"bits": 8}, {"codec": "float32"}, {"codec": "naive"}])
def test_a_fixed_pace_gives_every_codec_as_many_exchanges_in_ad_psgd(codec):
    net, nodes = ring(4, "ad-psgd", 800, every=4, rank=0, rate=1e4, **codec)
    net.reach(790, within=600)
    assert sum(node.exchanges for node in nodes) == pytest.approx(790 / 4, rel=0.04)
