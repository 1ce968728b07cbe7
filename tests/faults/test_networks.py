"""Real daemons on test hosts whose links fail."""

import json
import re
import shutil
import signal
import time

import numpy as np
import pytest
from testbed.faults import FAULTS
from testbed.lab import finish, hold_for, one_model, release, result, stand_at, until, weights_of

from moniqua.gossip.link import SILENCE
from moniqua.job.job import Job
from moniqua.training.weights import read_weights

pytestmark = pytest.mark.skipif(not shutil.which("nft"), reason="needs iproute2 and nftables")


def in_ci(*values):
    return pytest.param(*values, marks=pytest.mark.main_fault)


def sorted_shard(index, parts):
    return "--shard", f"{index}/{parts}:sorted"


def lost_peers(*daemons):
    """Links that ended for another reason than tidying up."""
    drops = [line for daemon in daemons for line in daemon.log.splitlines() if " dropped " in line]
    return [line for line in drops if not re.search("a second link|enough other|busy taking", line)]


def spread(lab, fleet):
    """The widest gap to the first node's model, over the distance that training moved it."""
    first, *rest = (weights_of(daemon.export()) for daemon in fleet)
    origin = read_weights(Job.load(lab.job).model)[1]
    return max(np.linalg.norm(other - first) for other in rest) / np.linalg.norm(first - origin)


def test_nodes_behind_nat_meet_through_one_without_data(lab):
    network = lab.build_network(3)
    lab.make_job(steps=600)
    hub = lab.start("hub", host=0, data=False)
    for host in (1, 2):
        network.dial_out_only(host)
    options = {"job": False, "peers": [hub], "hold_at": 330}  # neither can finish the job alone
    hidden = [lab.start(f"n{i}", *sorted_shard(i - 1, 2), host=i, **options) for i in (1, 2)]
    finish([hub, *hidden])
    nodes = json.loads(hidden[0].run("status", "--all", "--json"))["nodes"]
    assert {node["name"]: node["steps"] > 0 for node in nodes} == {"n1": True, "n2": True, "hub": False}
    assert hidden[0].neighbours() == {"hub"}
    assert lab.accuracy(hub.export()) > 0.8  # each half of the data alone allows about 0.5
    assert len({daemon.export() for daemon in (hub, *hidden)}) == 1
    hidden[0].run("stop", "--all")
    assert [daemon.process.wait(30) for daemon in (hub, *hidden)] == [0, 0, 0]


def test_a_name_is_resolved_again_and_may_give_several_peers(lab):
    network = lab.build_network(4)
    lab.make_job('gossip.topology="static"')
    (hosts := lab.folder / "hosts").write_text(f"{network.address(3)} fleet.test\n")
    own_hosts = ["sh", "-c", f'mount --bind {hosts} /etc/hosts && exec "$@"', "sh"]
    seeker = lab.start("seeker", host=0, peers=["fleet.test"], wrapper=own_hosts)
    others = [lab.start(f"n{host}", host=host) for host in (1, 2)]
    seeker.wait(lambda status: any(network.address(3) in warning for warning in status.warnings))
    hosts.write_text("".join(f"{network.address(host)} fleet.test\n" for host in (0, 1, 2, 3)))
    until(lambda: seeker.neighbours() == {"n1", "n2"})
    assert not seeker.advance().warnings
    assert others[0].neighbours() == {"seeker"}


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_daemon_connects_to_nothing_but_its_peers(lab):
    lab.build_network(2)
    lab.make_job(steps=300)
    first, calls = lab.start("first", "--exit-when-done", host=0), lab.folder / "calls"
    strace = ["strace", "-f", "--seccomp-bpf", "-o", calls, "-e", "trace=connect,sendto,sendmsg,sendmmsg"]
    proxy = {"http_proxy": "http://127.0.0.1:9", "https_proxy": "http://127.0.0.1:9"}
    arguments = ("second", "--exit-when-done", "--eval-data", lab.test)
    second = lab.start(*arguments, host=1, job=False, peers=[first], wrapper=strace, env=proxy)
    assert second.process.wait(120) == 0
    reached = set(re.findall(r'_port=htons\((\d+)\).*?"(?:::ffff:)?([0-9a-f.:]+)"', calls.read_text()))
    assert reached == {("7450", lab.network.address(0))}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "split"),
    [
        ("killed", "sorted"),
        ("frozen", "sorted"),
        in_ci("unplugged", "sorted"),
        in_ci("killed", "iid"),
        ("frozen", "iid"),
        ("unplugged", "iid"),
    ],
)
def test_a_lost_peer_is_waited_for_only_if_the_others_lack_its_classes(lab, fault, split):
    lab.build_network(3, rate="10mbit")
    lab.make_job("gossip.min_nodes=3", steps=1500, model="mlp:256,256")
    *others, victim = fleet = lab.fleet(3, split=split, hold_at=100)
    stand_at(fleet, 100)
    for daemon in fleet:  # so that the fault strikes a fleet in motion, which still cannot finish
        daemon.hold_at(300)
    victim.wait(lambda status: status.steps > 100)
    FAULTS[fault](lab, victim)
    release(fleet)
    until(lambda: not any(victim.name in daemon.neighbours() for daemon in others))
    if split == "sorted":
        hold_for(others, [victim])
    else:
        finish(others)
        assert min(lab.accuracy(daemon.export()) for daemon in others) > 0.93
    if fault == "killed":
        victim.launch()
    victim.process.send_signal(signal.SIGCONT)
    lab.network.replug(victim.host)
    assert lab.accuracy(result(fleet)) > 0.93


@pytest.mark.slow
def test_a_lone_node_holds_and_saves_on_a_dead_link(lab):
    lab.build_network(2)
    lab.make_job()
    node, _ = lab.fleet(2, split="sorted")
    node.wait(lambda status: status.score and status.score.accuracy > 0.9)
    lab.network.unplug(1)
    held = node.wait(lambda status: any("no other node" in warning for warning in status.warnings))
    assert node.stop() == 0
    assert lab.accuracy(node.export()) > 0.85
    node.launch()
    assert node.wait(lambda status: status.provider).steps == held.steps


@pytest.mark.slow
@pytest.mark.main_fault
def test_a_partition_heals_into_one_model(lab):
    network = lab.build_network(4)
    lab.make_job("gossip.min_nodes=4", steps=2400)
    fleet = lab.fleet(4, split="sorted", hold_at=50)
    stand_at(fleet, 50)
    network.partition({0, 1})
    for daemon in fleet:
        daemon.hold_at(250)
    for half in (fleet[:2], fleet[2:]):
        stand_at(half, 250)
    network.heal()
    stand_at(fleet, 50)
    release(fleet)
    assert lab.accuracy(result(fleet)) > 0.94


@pytest.mark.slow
def test_halves_that_cover_each_other_both_finish_and_then_keep_one_model(lab):
    network = lab.build_network(4)
    lab.make_job("gossip.min_nodes=4", steps=2000)
    fleet = lab.fleet(4, hold_at=50)
    stand_at(fleet, 50)
    network.partition({0, 1})
    release(fleet)
    finish(fleet)
    assert spread(lab, fleet) > 0.2
    worse = min(lab.accuracy(daemon.export()) for daemon in fleet[::2])
    network.heal()
    assert lab.accuracy(result(fleet)) > max(worse - 0.015, 0.92)


@pytest.mark.slow
@pytest.mark.main_fault
def test_a_joiner_turns_to_another_donor_when_one_dies(lab):
    lab.build_network(3, rate="4mbit")
    lab.make_job(steps=400, model="mlp:1024,1024")
    donors = lab.fleet(2, split="sorted")
    finish(donors)
    dying, other = donors
    dying.stop()
    dying.command += ["--max-rate", "64kbit"]  # at which a copy takes over two minutes
    dying.launch()
    until(lambda: one_model(donors))
    before = other.export()
    late = lab.start("late", host=2, peers=[dying])
    late.wait(lambda status: status.bytes_received > 50_000)
    dying.kill()
    late.reach("done")
    assert re.findall(r"(\w+) is ahead", late.log) == [dying.name, other.name]
    assert late.export() == other.export() == before
    assert lab.accuracy(other.export()) >= lab.accuracy(before) > 0.9


@pytest.mark.slow
@pytest.mark.parametrize(("loss", "delay_ms"), [(0.05, 0), (0, 300)], ids=["5% loss", "300 ms"])
def test_no_live_peer_is_dropped_on_a_bad_link(lab, loss, delay_ms):
    if delay_ms and not shutil.which("wirefilter"):
        pytest.skip("needs vde-switch and vde-wirefilter")
    lab.build_network(3, rate="10mbit", delay_ms=delay_ms).lose(loss)
    lab.make_job("gossip.min_nodes=3", steps=1500, model="mlp:256,256")
    first = lab.start("first", *sorted_shard(0, 3), host=0)
    fleet = [
        first,
        *(lab.start(f"n{i}", *sorted_shard(i, 3), host=i, job=False, peers=[first]) for i in (1, 2)),
    ]
    finish(fleet, 240)
    assert not lost_peers(*fleet)
    assert lab.accuracy(first.export()) > 0.93


@pytest.mark.slow
def test_the_lowest_rate_is_kept_on_the_wire_and_drops_nobody(lab):
    network = lab.build_network(3)
    lab.make_job("gossip.min_nodes=3", model="mlp:1024,1024")
    fleet = lab.fleet(3, "--max-rate", "64kbit")
    fleet[0].reach("training")
    began, before = time.monotonic(), network.bytes_sent(0)
    time.sleep(3 * SILENCE)
    assert network.bytes_sent(0) - before <= 8000 * (time.monotonic() - began) + 20_000  # and one message
    fleet[0].advance(1)
    assert not lost_peers(*fleet)


@pytest.mark.slow
def test_a_step_of_minutes_and_an_idle_fleet_drop_nobody(lab):
    lab.make_job()
    idle = lab.start("idle")
    slow = lab.start("slow", peers=[idle], step_seconds=125)  # past several of gRPC's keepalive pings
    slow.reach("training")
    idle.run("pause")
    slow.wait(lambda status: time.sleep(1) or status.steps, 200)
    idle.run("resume")
    idle.advance(5)
    assert not lost_peers(idle, slow)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("faketime"), reason="needs faketime")
def test_clocks_may_be_decades_apart(lab):
    lab.build_network(2)
    lab.make_job(steps=600)
    env = {"FAKETIME_DONT_FAKE_MONOTONIC": "1", "NO_FAKE_STAT": "1", "FAKETIME_FORCE_MONOTONIC_FIX": "0"}
    options = {"env": env, "step_seconds": 0}  # faketime breaks Python's sleep
    past = lab.start("past", *sorted_shard(0, 2), host=0, wrapper=["faketime", "-m", "1970-01-02"], **options)
    future = lab.start(
        "future",
        *sorted_shard(1, 2),
        host=1,
        job=False,
        peers=[past],
        wrapper=["faketime", "-m", "2060-01-01"],
        **options,
    )
    finish([past, future])
    assert (past.log[:4], future.log[:4]) == ("1970", "2060")
    assert not lost_peers(past, future)
    assert lab.accuracy(future.export()) > 0.93
