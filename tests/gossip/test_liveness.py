"""The dead are noticed, the living are kept, and nobody trains alone."""

import numpy as np
import pytest

from gossip.network import Network
from moniqua.gossip.phases import Phase

YEAR = 365 * 86400.0


def links_of(net):
    return [link for node in net.living for link in node.links]


def test_an_idle_hour_drops_nobody_and_sends_only_beats_and_news():
    net = Network(total=30)
    nodes = net.fleet(2)
    net.finish()
    net.run(1)
    links, sent = links_of(net), [node.sent.copy() for node in nodes]
    for node in nodes:
        node.setup.tick_seconds = 2
    net.run(3600)
    assert links_of(net) == links
    for node, before in zip(nodes, sent, strict=True):
        assert set(node.sent - before) == {"beat", "news"}
        assert (node.sent - before).total() < 50 * 3600
        assert node.phase is Phase.DONE


@pytest.mark.parametrize(
    "conditions",
    [
        {"loss": 0.05},
        {"delay": 0.15},
        {"rate": 8000, "delay": 0.15, "shape": (128, 256), "total": 60},
        {"step": 120, "total": 6, "tick": 2},
    ],
    ids=["loss", "long round trips", "64 kbit", "steps of minutes"],
)
def test_no_live_peer_is_dropped(conditions):
    net = Network(**{"total": 150, **conditions})
    nodes = net.fleet(3)
    net.finish(within=600)
    assert not any(node.lost or node.adoptions for node in nodes)
    assert all(node.taken for node in nodes) and net.one_model()


def test_clocks_may_be_years_apart():
    net = Network(total=150)
    nodes = [net.add(f"n{i}", "n0", clock=years * YEAR).start() for i, years in enumerate([0, 57, 3])]
    net.finish()
    links = links_of(net)
    net.run(40)
    assert links_of(net) == links
    assert all(len(node.census.alive_ids) == 3 and node.taken for node in nodes)


@pytest.mark.parametrize("fault", ["frozen", "unplugged", "killed"])
def test_a_peer_lost_mid_exchange_is_marked_down_and_the_job_finishes(fault):
    net = Network(total=620, group=2)
    *others, victim = net.fleet(4)
    net.reach(80)
    net.wait(lambda: victim.exchanging)
    began, taken = net.now, sum(node.taken for node in others)
    victim.frozen = fault == "frozen"
    if fault == "unplugged":
        net.split([victim])
    elif fault == "killed":
        victim.kill()
    net.run(15)
    assert all(victim.id in node.lost for node in others)
    assert all(victim.id not in node.census.alive_ids for node in others)
    assert sum(node.taken for node in others) - taken >= 0.9 * 3 * (net.now - began) / net.step
    net.wait(lambda: all(node.phase is Phase.DONE for node in others), within=15)
    assert net.one_model(others)


def test_a_node_that_was_asleep_does_not_blame_its_peers():
    net = Network(total=30)
    nodes = net.fleet(2)
    net.finish()
    links = links_of(net)
    for node in nodes:
        node.frozen = True
    net.run(60)
    for node in nodes:
        node.thaw()
    net.run(15)
    assert links_of(net) == links


@pytest.mark.parametrize("group", ["auto", 2])
def test_a_lone_node_holds_until_a_peer_is_back(group):
    net = Network(total=1000, group=group)
    lone, other = net.fleet(2)
    net.reach(50)
    other.save()
    other.frozen = True
    taken, patience = lone.taken, 6 if group == 2 else 1
    net.run(60)
    assert lone.taken - taken <= 2 * patience and lone.held
    other.kill()
    other.start()
    taken = lone.taken
    net.wait(lambda: lone.taken > taken + 2 * patience, within=30)


def test_a_job_for_one_node_needs_no_peer():
    net = Network(total=100, min_nodes=1)
    (node,) = net.fleet(1)
    net.finish(within=12)
    assert node.taken == 100 and not node.parts.lifecycle.finished_alone


def test_beats_keep_their_pace_on_a_long_round_trip():
    sent = []
    for delay in (0.001, 0.15):
        net = Network(total=10**6, delay=delay, tick=0.05, step=10**6)
        node, *_ = net.fleet(3)
        net.run(3)
        before = node.sent["beat"]
        net.run(5)
        sent.append(node.sent["beat"] - before)
    assert sent[1] < 1.5 * sent[0]


@pytest.mark.parametrize("seed", range(8))
def test_a_fleet_outlasts_random_faults(seed):
    topology, group = "ring" if seed % 4 == 3 else "random", 2 if seed % 3 == 1 else "auto"
    net = Network(seed, total=500, loss=0.02, topology=topology, group=group)
    net.skew *= seed % 5 != 2
    names = [f"n{i}" for i in range(5)]
    nodes = [net.add(name, *names, dial_only=name == "n4").start() for name in names]
    for _ in range(25):
        net.run(net.rng.uniform(0, 1.5))
        node, fault = net.rng.choice(nodes), net.rng.randrange(6)
        if not node.up:
            node.start()
        elif node.frozen:
            node.thaw()
        elif fault == 0:
            node.kill()
        elif fault == 1:
            node.frozen = True
        elif fault == 2 and node.ends:
            net.cut(node, net.rng.choice(list(node.ends)))
        elif fault == 3:
            net.heal() if net.rng.random() < 0.5 else net.split([node])
        elif not node.donor:
            node.save()
    for node in nodes:
        node.thaw() if node.up else node.start()
    net.heal()
    net.wait(lambda: all(node.phase is Phase.DONE for node in nodes) and net.connected(), within=120)
    net.wait(net.one_model, within=10)  # Halves that both finished have only just met.
    assert all(np.isfinite(node.weights).all() for node in nodes)
    assert net.total <= nodes[0].census.fleet_steps <= sum(node.taken for node in nodes)
    assert all(node.census.id == node.id for node in nodes)
