"""Settling, done, and what reopens them."""

import numpy as np
import pytest

from gossip.network import Network
from moniqua.gossip.mixing.policy import TOLERANCE
from moniqua.gossip.phases import Phase
from moniqua.v1.peer_pb2 import Frame

LARGE = (300, 256)  # A smaller model is not rounded to a lattice.


def finished(size=3, **settings):
    net = Network(total=90, **settings)
    nodes = net.fleet(size)
    net.finish()
    net.run(1)
    return net, nodes


def disturb(node, size=1):
    """Restart it with weights that have drifted, from a checkpoint just before the end."""
    node.weights[:] += size * node.noise.standard_normal(node.weights.size, np.float32)
    node.parts.lifecycle.finished = False
    node.restart()


def test_settling_in_pairs_keeps_the_average_and_takes_no_steps():
    net = Network(total=90, group=2)
    nodes = net.fleet(4)
    net.reach(90)
    net.wait(lambda: not any(node.exchanging for node in nodes))
    mean, taken = np.mean([node.weights for node in nodes], axis=0), [node.taken for node in nodes]
    net.wait(lambda: all(node.phase is Phase.AGREED for node in nodes))
    np.testing.assert_allclose(np.mean([node.weights for node in nodes], axis=0), mean, atol=1e-5)
    net.finish()
    assert [node.taken for node in nodes] == taken
    assert np.linalg.norm(nodes[0].weights - mean) < TOLERANCE * np.linalg.norm(mean - net.first)


@pytest.mark.parametrize("topology", ["random", "ring", "line", "hub"])
@pytest.mark.parametrize("way", [{}, {"group": 2}, {"rank": 0}, {"algorithm": "d2"}], ids=str)
def test_whoever_is_done_holds_the_same_bytes(way, topology):
    net = Network(
        total=90, min_nodes=6, topology={"line": "static", "hub": "random"}.get(topology, topology), **way
    )
    if topology == "hub":
        net.add("n0", samples=0)
    for i in range(1, 7):
        net.add(f"n{i}", f"n{max(i - 1, 1) if topology != 'hub' else 0}", dial_only=topology == "hub")
    nodes, results = net.start(), set()

    def all_done():
        results.update(node.weights.tobytes() for node in nodes if node.phase is Phase.DONE)
        return all(node.phase is Phase.DONE for node in nodes)

    net.wait(all_done, within=120)
    assert len(results) == 1


def test_a_group_ends_without_sending_its_weights():
    net, nodes = finished(4, shape=LARGE)
    assert net.one_model() and not any(node.sent["turn"] for node in nodes)


@pytest.mark.parametrize(("drift", "bits"), [(0.002, 6), (0.02, 9), (1, 33)])
def test_a_node_that_differs_gets_the_result_in_few_bits_and_does_not_change_it(drift, bits):
    net, (first, second, last) = finished(shape=LARGE)
    result = first.weights.copy()
    disturb(last, drift)
    net.finish()
    assert all((node.weights == result).all() for node in net.living)
    assert 0 < 8 * sum(node.sent["turn"] for node in (first, second, last)) < bits * result.size


def test_a_newcomer_gets_the_result_from_a_fleet_that_has_restarted():
    net, nodes = finished(shape=LARGE)
    result = nodes[0].weights.copy()
    for node in nodes:
        node.restart()
    late = net.add("late", "n0")
    late.id = 1
    late.start()
    net.finish()
    assert all((node.weights == result).all() for node in net.living)
    assert 8 * sum(node.sent["turn"] for node in net.living) < 16 * result.size


@pytest.mark.parametrize("way", [{}, {"group": 2}], ids=str)
def test_the_job_ends_although_its_leader_freezes_at_the_last_moment(way):
    net = Network(total=90, **way)
    nodes = net.fleet(4)
    net.reach(90)
    min(nodes, key=lambda node: node.id).freeze()
    net.finish()
    assert net.one_model()


def test_settling_ends_although_an_exchange_was_abandoned_half_way():
    net, dropped = Network(total=90, rank=0), []

    def tap(end, data):
        if end.host.phase is Phase.SETTLING and Frame.FromString(data).turn.differences and not dropped:
            dropped.append(data)
            return b""
        return data

    net.tap = tap
    net.fleet(2)
    net.finish()
    assert dropped and net.one_model()


def test_a_finished_node_that_restarts_alone_is_still_done():
    net, (first, last) = finished(2)
    first.kill()
    last.save()
    last.kill()
    last.start()
    net.finish(within=1)
    assert not last.parts.lifecycle.finished_alone


@pytest.mark.parametrize("asleep", [False, True])
def test_extend_reaches_everyone(asleep):
    net, nodes = finished()
    steps, taken = nodes[0].census.fleet_steps, [node.taken for node in nodes]
    nodes[2].frozen = asleep
    net.run(15 * asleep)
    nodes[0].parts.record.reach(steps + 200, steps)
    net.run(1)
    nodes[2].thaw()
    net.reach(steps + 200)
    net.finish()
    assert all((node.census.start, node.census.total) == (steps, steps + 200) for node in nodes)
    assert all(node.taken > before for node, before in zip(nodes, taken, strict=True))


def test_a_paused_node_mixes_and_ends_with_the_rest():
    net = Network(total=200)
    paused, *_ = net.fleet(3)
    net.reach(30)
    paused.pause()
    net.wait(lambda: paused.phase is Phase.PAUSED)
    taken, exchanges = paused.taken, paused.exchanges
    net.reach(180)
    assert paused.exchanges > exchanges
    net.finish()
    assert paused.taken == taken and net.one_model()
