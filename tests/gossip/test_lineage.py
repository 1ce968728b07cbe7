"""Who takes whose weights, and whose steps then count."""

import numpy as np
import pytest

from gossip.network import Network
from moniqua.gossip.membership.lineage import Verdict, judge
from moniqua.gossip.membership.roster import RECORD
from moniqua.gossip.mixing.policy import TOLERANCE
from moniqua.gossip.phases import Phase
from moniqua.v1.peer_pb2 import Frame, Hello, News

LARGE = (128, 256)  # several windows to a copy


def distance(one, other):
    return np.linalg.norm(one - other)


def pause(net, nodes):
    for node in nodes:
        node.pause()
    net.run(5)


@pytest.mark.parametrize("kind", ["fresh", "old checkpoint", "asleep"])
def test_a_joiner_adopts_and_the_fleet_does_not_move(kind):
    net = Network(total=2000)
    *fleet, joiner = net.fleet(4)
    net.reach(0 if kind == "fresh" else 40)
    joiner.save()
    joiner.frozen = True
    if kind != "asleep":
        joiner.kill()
    net.run(15)
    pause(net, fleet)
    before = [node.weights.copy() for node in fleet]
    joiner.thaw() if kind == "asleep" else joiner.start()
    net.wait(lambda: joiner.adoptions, within=10)
    assert all((node.weights == weights).all() for node, weights in zip(fleet, before, strict=True))
    assert min(distance(joiner.weights, weights) for weights in before) < 0.03 * distance(
        before[0], net.first
    )
    assert joiner.census.fleet_steps == fleet[0].census.fleet_steps
    net.wait(lambda: len(joiner.neighbours) == 3, within=15)
    assert [node.adoptions for node in (*fleet, joiner)] == [0, 0, 0, 1]


@pytest.mark.parametrize("half_way", [False, True])
def test_a_joiner_whose_donor_dies_finds_another(half_way):
    net = Network(total=60, shape=LARGE)
    fleet = net.fleet(3)
    net.finish()
    joiner = net.add("late", "n0", "n1").start()
    net.wait(lambda: joiner.donor and (joiner.weights[0] != net.first[0]) == half_way)
    donor = net.nodes[joiner.donor.peer.name]
    net.cut(joiner, joiner.donor)
    donor.kill()
    net.run(0)
    assert joiner.rollbacks == half_way  # untouched weights need no rollback
    assert (joiner.weights == net.first).all()
    net.finish(within=15)
    assert joiner.census.fleet_steps == fleet[2].census.fleet_steps and net.one_model()


def test_a_failed_node_gives_its_weights_and_holds_nobody_up():
    net = Network(total=200)
    failed, *_ = net.fleet(3)
    net.reach(100)
    failed.fail()
    net.run(1)
    kept = failed.weights.copy()
    joiner = net.add("late", "n0").start()
    net.wait(lambda: all(node.phase is Phase.DONE for node in net.living if node is not failed))
    assert joiner.adoptions and (failed.weights == kept).all()


def test_a_donor_that_only_beats_is_given_up():
    net = Network(total=60)
    net.fleet(2)
    net.finish()
    joiner = net.add("late", "n0").start()

    def tap(end, data):
        return b"" if end.host.name == "n0" and Frame.FromString(data).HasField("turn") else data

    net.tap = tap
    net.wait(lambda: joiner.adoptions, within=120)


@pytest.mark.parametrize("seed", range(4))
def test_restarts_never_count_a_step_twice(seed):
    net = Network(seed, total=500)
    nodes = net.fleet(4)
    ids = [node.id for node in nodes]
    for turn in range(12):
        net.run(net.rng.uniform(0.2, 1.5))
        if not (saver := net.rng.choice(nodes)).donor:
            saver.save()
        for node in nodes if turn == 6 else [net.rng.choice(nodes)]:
            assert node.census.steps <= node.taken
            assert node.census.fleet_steps <= sum(other.taken for other in nodes)
            node.kill()
            node.start()
    net.finish()
    assert net.total <= nodes[0].census.fleet_steps <= sum(node.taken for node in nodes)
    assert [node.census.id for node in nodes] == ids


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("peer", ["n0", "n1"], ids=["met through others", "met directly"])
def test_a_cloned_id_is_replaced(peer):
    net = Network(total=600)
    nodes = net.fleet(3)
    net.reach(60)
    nodes[1].save()
    clone = net.add("clone", peer)
    clone.id, clone.checkpoint, clone.record = nodes[1].id, nodes[1].checkpoint, nodes[1].record
    clone.start()
    net.wait(lambda: len({node.census.id for node in net.living}) == 4, within=5)
    net.finish()
    assert clone.census.fleet_steps <= sum(node.taken for node in net.living)
    net.wait(net.connected, within=5)  # a new id closes a node's links
    assert net.one_model()


def split_fleet(seed, total, **settings):
    net = Network(seed, total=total, **settings)
    nodes = net.fleet(5)
    net.reach(100)
    net.split(nodes[3:])
    return net, nodes[:3], nodes[3:]


@pytest.mark.parametrize("group", ["auto", 2])
def test_halves_of_a_short_split_merge_and_keep_all_their_steps(group):
    net, larger, smaller = split_fleet(0, total=4000, group=group)
    net.run(14)
    assert not net.connected()
    net.heal()
    net.wait(net.connected, within=15)
    net.run(2)
    pause(net, net.living)
    assert not any(node.adoptions for node in net.living)
    assert smaller[0].census.fleet_steps == sum(node.taken for node in larger + smaller)
    assert net.spread() < TOLERANCE


@pytest.mark.parametrize("topology", ["random", "ring"])
def test_after_a_long_split_the_half_with_fewer_steps_adopts(topology):
    net, larger, smaller = split_fleet(1, total=1500, topology=topology)
    net.run(25)
    net.heal()
    net.wait(net.connected, within=30)
    net.finish()
    assert not any(node.adoptions for node in larger)
    assert all(node.adoptions for node in smaller)
    assert net.one_model()


@pytest.mark.parametrize("seed", range(3))
def test_halves_that_both_finished_end_with_the_model_of_one(seed):
    net, *halves = split_fleet(seed, total=400)
    net.finish()
    models = [np.mean([node.weights for node in half], axis=0) for half in halves]
    net.heal()
    net.wait(net.connected)
    net.finish()
    mean = np.mean([node.weights for node in net.living], axis=0)
    assert min(distance(mean, model) for model in models) < 0.3 * distance(*models)
    assert net.one_model()
    assert all(node.census.fleet_steps < 1.1 * net.total for node in net.living)


def hello(node, steps, age=100):
    records = np.array(
        [(i + 1, count, 7, 1, 9, age, Phase.TRAINING, 0) for i, count in enumerate(steps)], RECORD
    )
    return Hello(id=node, life=7, news=News(roster=records.tobytes()), total=10_000)


@pytest.mark.parametrize(
    ("mine", "theirs", "age", "verdict"),
    [
        ([0, 0], [0, 0], 100, Verdict.MIX),
        ([32, 0], [0, 0], 100, Verdict.MIX),
        ([33, 0], [0, 0], 100, Verdict.DONATE),
        ([900, 0], [0, 0], 2, Verdict.MIX),
        ([900, 0], [0, 0], 12, Verdict.DONATE),
        ([900, 0], [0, 500], 100, Verdict.MIX),
        ([900, 0], [0, 100], 100, Verdict.DONATE),
        ([3000, 0], [0, 3001], 100, Verdict.ADOPT),
    ],
)
def test_both_ends_reach_one_verdict(mine, theirs, age, verdict):
    one, other = hello(1, mine, age), hello(2, theirs, age)
    opposite = {Verdict.MIX: Verdict.MIX, Verdict.DONATE: Verdict.ADOPT, Verdict.ADOPT: Verdict.DONATE}
    assert (judge(one, other), judge(other, one)) == (verdict, opposite[verdict])


def test_halves_with_equal_steps_do_not_swap_models():
    outer, inner = [5000, 0, 0, 5000], [0, 5000, 5000, 0]
    verdicts = {judge(hello(one, outer), hello(other, inner)) for one in (1, 4) for other in (2, 3)}
    assert verdicts == {Verdict.DONATE}
