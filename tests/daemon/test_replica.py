"""Explosions that no loss shows. The replicas run in this process, so the order of events is fixed."""

import time

import pytest

from moniqua.errors import MoniquaError
from moniqua.gossip.core import Card
from moniqua.gossip.link import Link
from moniqua.job.job import Job
from moniqua.node.options import NodeOptions
from moniqua.node.replica import Replica


def replica_of(lab, name):
    job, options = Job.load(lab.job), NodeOptions(state=lab.folder / name, data=lab.train)
    options.state.mkdir()
    return Replica(job, options, Card(job.identity, name, 1), act=None, poke=None)


def meet(*replicas):
    """Carries frames between two until they fall silent."""
    ends = [(replica, Link("127.0.0.1")) for replica in replicas]
    for replica, link in ends:
        replica.member.connected(link, time.monotonic())
    while any(link.outbox for _, link in ends):
        for (_, source), (replica, link) in (ends, ends[::-1]):
            while source.outbox:
                replica.member.receive(link, source.outbox.pop(0), time.monotonic())
                replica.look_after()


@pytest.mark.parametrize(("own", "donated", "rolls_back"), [(1e6, 1.5, True), (1, 1e4, False)])
def test_a_leap_counts_as_a_rollback_unless_it_came_with_a_peers_weights(lab, own, donated, rolls_back):
    lab.make_job(steps=1000)
    behind, ahead = replica_of(lab, "behind"), replica_of(lab, "ahead")
    ahead.progress.earlier, ahead.worker = 500, None  # with no worker, it does not judge its own weights
    ahead.member.model.weights *= donated
    behind.member.model.weights *= own
    meet(behind, ahead)
    assert ("divergence" in behind.notes) == rolls_back
    assert behind.member.standing.adoptions == (not rolls_back)


def test_exploded_weights_never_replace_a_checkpoint(lab):
    lab.make_job()
    replica = replica_of(lab, "node")
    replica.save(replica.snapshot())
    replica.member.model.weights *= 1e6
    with pytest.raises(MoniquaError, match="last good checkpoint was kept"):
        replica.save(replica.snapshot())
