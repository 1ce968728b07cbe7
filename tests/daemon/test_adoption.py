from dataclasses import replace

import numpy as np
from testbed.lab import finish, weights_of

from moniqua.job.job import Job
from moniqua.store.checkpoints import Checkpoints


def test_a_stale_node_with_wild_weights_gets_a_true_copy(lab):
    job = Job.load(lab.make_job("gossip.min_nodes=1", steps=300))
    stale = lab.start("stale", hold_at=10)
    stale.wait(lambda status: status.steps == 10)
    stale.run("pause")
    assert stale.stop() == 0
    store = Checkpoints(stale.state)
    checkpoint = store.load(job.identity)
    store.save(replace(checkpoint, weights=checkpoint.weights * 1e6))

    fleet = lab.start("fleet", step_seconds=0)
    finish([fleet])
    trained = fleet.export()
    stale = lab.start("stale", peers=[fleet])
    finish([stale, fleet])
    assert "taking its weights" in stale.log
    assert "exploded" not in fleet.log
    # One copy would leave the weights some 10,000 times too large.
    assert np.linalg.norm(weights_of(stale.export())) < 1.1 * np.linalg.norm(weights_of(trained))
    assert min(lab.accuracy(daemon.export()) for daemon in (stale, fleet)) > lab.accuracy(trained) - 0.02
