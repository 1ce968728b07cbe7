"""Settling, done, and what reopens them."""

import numpy as np
import pytest

from gossip.network import Network
from moniqua.gossip.mixing.policy import TOLERANCE
from moniqua.gossip.phases import Phase
from moniqua.v1.peer_pb2 import Frame


def finished(size=3, **settings):
    net = Network(total=90, **settings)
    nodes = net.fleet(size)
    net.finish()
    net.run(1)
    return net, nodes


def disturb(node):
    """Restart it with weights that have drifted."""
    node.weights[:] += node.noise.standard_normal(node.weights.size, np.float32)
    node.save()
    node.kill()
    node.start()


def test_settling_keeps_the_average_and_takes_no_steps():
    net = Network(total=90)
    nodes = net.fleet(4)
    net.reach(90)
    net.wait(lambda: not any(node.exchanging for node in nodes))
    mean, taken = np.mean([node.weights for node in nodes], axis=0), [node.taken for node in nodes]
    net.finish()
    np.testing.assert_allclose(np.mean([node.weights for node in nodes], axis=0), mean, atol=1e-5)
    assert [node.taken for node in nodes] == taken and net.spread() < TOLERANCE


def test_nobody_is_done_while_a_distant_node_still_settles():
    net = Network(total=90, topology="static", delay=0.05)
    nodes = [net.add(f"n{i}", f"n{max(i - 1, 0)}").start() for i in range(4)]
    net.wait(lambda: any(node.phase is Phase.DONE for node in nodes))
    assert not any(node.phase in (Phase.JOINING, Phase.TRAINING) for node in nodes)
    assert net.spread() < 2 * TOLERANCE


def test_a_peer_that_disagrees_reopens_settling():
    net, (first, _, last) = finished()
    disturb(last)
    net.wait(lambda: first.phase is Phase.SETTLING, within=5)
    net.finish()
    assert net.spread() < TOLERANCE


def test_settling_ends_although_an_exchange_was_abandoned_half_way():
    net, (_, last) = finished(2, rank=0)
    dropped = []

    def tap(end, data):
        if Frame.FromString(data).turn.differences and not dropped:
            dropped.append(data)
            return b""
        return data

    net.tap = tap
    disturb(last)
    net.wait(lambda: dropped)
    net.finish()
    assert net.spread() < TOLERANCE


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
    nodes[0].census.extend_to(steps + 200, steps)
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
    assert paused.taken == taken and net.spread() < TOLERANCE
