"""An unlucky operator's days, with daemons on Fashion-MNIST. Each ends with the model of a lucky one's."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from testbed.lab import finish, free_address, hold_for, release, result, stand_at, until
from testbed.skewed import FOUR, THREE, TWO

from moniqua.job.create import create_job

pytestmark = pytest.mark.slow


class Site:
    """Daemons that all list each other, and have the classes that a layout gives them."""

    def __init__(self, lab, standard):
        self.lab, self.standard, self.steps = lab, standard, standard.steps

    def init(self, parts, *changes, sample=None):
        lab, self.parts = self.lab, parts
        sample = (sample or self.standard.train).save(lab.folder / "sample.npz")
        create_job(lab.job, "mlp:64", [sample], steps=self.steps, classes=[*"0123456789"], changes=changes)
        self.addresses = {
            name: lab.network.address(host) if lab.network else free_address()
            for host, name in enumerate(parts)
        }

    def start(self, name, *extra, **options):
        lab, data = self.lab, self.parts[name].save(self.lab.folder / f"{name}.npz")
        place = () if lab.network else ("--listen", self.addresses[name])
        host = [*self.parts].index(name) if lab.network else None
        options = {"peers": self.addresses.values(), "host": host, "step_seconds": 0, **options}
        return lab.start(name, "--data", data, *place, *extra, **options)

    def fleet(self, layout, *extra, share=None):
        """With a `share`, the daemons stand still once they have done that much of the job."""
        parts = layout if isinstance(layout, list) else None
        train = self.standard.train
        self.init(train.evenly(parts) if parts else train.by_class(layout), f"gossip.min_nodes={len(layout)}")
        each = share and round(share * self.steps / len(layout))
        fleet = [self.start(name, *extra, hold_at=each) for name in layout]
        if each:
            stand_at(fleet, each)
        return fleet

    def check(self, fleet, points=2):
        self.standard.check(result(fleet), points)


@pytest.fixture
def site(lab, standard):
    return Site(lab, standard)


@pytest.mark.main_fault
def test_an_extension_waits_for_devices_that_are_off(site):
    fleet = site.fleet(FOUR)
    finish(fleet)
    before = fleet[0].export()
    assert [daemon.stop() for daemon in fleet[2:]] == [0, 0]
    fleet[0].run("extend", "--steps", site.steps)
    fleet[1].wait(lambda status: status.total_steps > site.steps)
    hold_for(fleet[:2], fleet[2:])
    assert {daemon.export() for daemon in fleet} == {before}
    for daemon in fleet[2:]:
        daemon.launch()
    site.check(fleet)
    assert fleet[3].status().fleet_steps >= 2 * site.steps


def test_short_extensions_do_no_harm_and_two_at_once_both_count(site):
    a, b = fleet = site.fleet(TWO)
    finish(fleet)
    for steps in (20, 100):
        before = a.status()
        a.run("extend", "--steps", steps)
        site.check(fleet)
        site.standard.check(a.export(own=True))
        assert a.status().score.accuracy >= before.score.accuracy
    before = a.status().fleet_steps
    with a.client() as one, b.client() as other, ThreadPoolExecutor() as pool:
        list(pool.map(lambda client: client.extend(300), (one, other)))
    site.check(fleet)
    assert b.status().total_steps >= before + 600


def test_a_frozen_device_is_waited_for(site):
    *others, frozen = fleet = site.fleet(THREE, share=0.4)
    frozen.process.send_signal(signal.SIGSTOP)
    release(fleet)
    hold_for(others, [frozen])
    until(lambda: all(frozen.name not in daemon.neighbours() for daemon in others))
    frozen.process.send_signal(signal.SIGCONT)
    site.check(fleet)


@pytest.mark.skipif(os.geteuid() or not shutil.which("nft"), reason="needs root and nftables")
@pytest.mark.parametrize("overruled", [False, True], ids=["both halves hold", "both halves are finished"])
def test_a_long_partition_heals_into_a_model_of_both_halves(site, overruled):
    network = site.lab.build_network(4)
    fleet = site.fleet(FOUR, share=0.2)
    network.partition({0, 1})
    release(fleet)
    hold_for(fleet[:2], fleet[2:])
    hold_for(fleet[2:], fleet[:2])
    if overruled:
        for daemon in fleet[::2]:
            daemon.run("finish")
        finish(fleet)
        assert [daemon.status().lacks for daemon in fleet[::2]] == [["c", "d"], ["a", "b"]]
    network.heal()
    until(lambda: not any(daemon.status().lacks for daemon in fleet))
    site.check(fleet)


def test_devices_that_boot_first_after_a_power_cut_wait_for_the_rest(site):
    fleet = site.fleet(FOUR, "--checkpoint-every", 0.2, share=0.4)
    until(lambda: min(daemon.saved_steps() for daemon in fleet) > 0.35 * site.steps)
    for daemon in fleet:
        daemon.kill()
    release(fleet)
    for daemon in fleet[:2]:
        daemon.launch()
    hold_for(fleet[:2], fleet[2:])
    for daemon in fleet[2:]:
        daemon.launch()
    site.check(fleet)


def test_a_late_device_is_waited_for_if_init_saw_its_classes(site):
    site.init(site.standard.train.by_class(THREE))
    early = [site.start("a"), site.start("b")]
    early[0].wait(lambda status: any("the class 7, 8" in text for text in status.warnings))
    site.check([*early, site.start("c")])


@pytest.mark.parametrize("share", [0.97, 1], ids=["near the end", "after done"])
def test_a_device_that_nobody_expected_reopens_training(site, share):
    train = site.standard.train
    site.init(train.by_class(THREE), sample=train.rows(train.y < 7))
    each = round(share * site.steps / 2) if share < 1 else site.steps
    early = [site.start(name, hold_at=each) for name in "ab"]
    stand_at(early, each) if share < 1 else finish(early)
    late = site.start("c")
    early[0].wait(lambda status: status.total_steps > site.steps)
    release(early)
    site.check([*early, late])


def test_devices_that_take_turns_awake_finish(site):
    """Two of the three are awake at a time, and each shift lasts until the fleet holds."""
    fleet = site.fleet(THREE, share=0.1)
    for shift in range(200):
        asleep = fleet[shift % 3]
        asleep.client().pause()
        if shift:
            fleet[(shift - 1) % 3].client().resume()
        else:
            release(fleet)
        awake = [daemon for daemon in fleet if daemon is not asleep]

        def is_over(status, name=asleep.name):
            return status.fleet_steps >= status.total_steps or (status.holding and status.missing == [name])

        until(lambda awake=awake, is_over=is_over: all(is_over(daemon.status()) for daemon in awake))
        if awake[0].status().state == "done":
            break
    else:
        pytest.fail(f"The shifts make no progress: {awake[0].status()}")
    print(shift, "shifts")
    site.standard.check(awake[0].export(), points=4)


def test_a_device_that_misses_a_pause_obeys_it_when_it_returns(site):
    a, _, c = fleet = site.fleet(THREE, share=0.3)
    c.stop()
    a.run("pause", "--all")
    release(fleet)
    c.launch()
    assert c.reach("paused").fleet_steps < 0.35 * site.steps
    c.run("resume", "--all")
    site.check(fleet)


def test_a_device_that_is_resumed_alone_does_not_spend_the_job(site):
    a, b, c = fleet = site.fleet(THREE, share=0.4)
    a.run("pause", "--all")
    release(fleet)
    a.run("resume")
    assert a.wait(lambda status: status.holding and status.warnings).fleet_steps < 0.6 * site.steps
    b.run("resume")
    a.wait(lambda status: any("Holding for c (paused)" in text for text in status.warnings))
    c.run("resume")
    site.check(fleet)


@pytest.mark.main_fault
def test_a_cloned_state_folder_becomes_a_device_of_its_own(site):
    site.init(site.standard.train.by_class(THREE))
    a, b = (site.start(name, hold_at=100) for name in "ab")
    stand_at([a, b], 100)
    b.stop()
    shutil.copytree(b.state, site.lab.folder / "c")
    b.launch()
    fleet = [a, b, site.start("c", hold_at=100)]
    until(lambda: len({daemon.status().id for daemon in fleet}) == 3, 30)
    release(fleet)
    site.check(fleet)
    assert sorted(member.name for member in a.status().members) == [*"abc"]
    a.run("stop", "--all")
    assert [daemon.process.wait(30) for daemon in fleet] == [0, 0, 0]


def test_a_state_folder_of_an_earlier_job_never_joins_the_new_one(site):
    a, b = fleet = site.fleet(TWO)
    finish(fleet)
    assert [daemon.stop() for daemon in fleet] == [0, 0]
    for folder in (site.lab.job, a.state):
        shutil.rmtree(folder)
    addresses = site.addresses
    site.init(site.parts, "gossip.min_nodes=2")
    site.addresses = addresses
    a.launch()
    # A newcomer exits if its first answer is a refusal, so it must be waiting already.
    a.wait(lambda status: any("unreachable" in text for text in status.warnings))
    b = site.start("b", job=False)
    assert b.process.wait(60) == 1 and "another job" in b.log
    assert (a.status().state, a.status().fleet_steps) == ("joining", 0)
    shutil.rmtree(b.state)
    b.launch()
    site.check([a, b])


def test_a_third_of_the_fleet_may_die_on_mixed_data_and_then_does_not_wait_for_ever(site):
    *others, victim = fleet = site.fleet([*"abc"], "--exit-when-done", "--checkpoint-every", 0.2, share=0.3)
    until(victim.saved_steps)
    victim.kill()
    others[0].wait(
        lambda status: "Going on without c (down), whose data the others cover." in status.warnings
    )
    release(fleet)
    assert [daemon.process.wait(90) for daemon in others] == [0, 0]
    assert not any("Holding for c" in daemon.log for daemon in others)
    site.standard.check(others[0].export())
    victim.launch()
    assert victim.process.wait(90) == 1 and "have probably finished the job" in victim.log


def test_devices_that_exit_when_done_wait_for_data_that_they_need(site):
    *others, straggler = fleet = site.fleet(THREE, "--exit-when-done", share=0.4)
    straggler.stop()
    release(fleet)
    hold_for(others, [straggler])
    straggler.launch()
    assert [daemon.process.wait(120) for daemon in fleet] == [0, 0, 0]
    (model,) = {daemon.export() for daemon in fleet}
    site.standard.check(model)
