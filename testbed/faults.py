"""Ways to lose a daemon, and a run that kills daemons at random moments."""

import signal
import time
from collections.abc import Callable
from random import Random

from moniqua.gossip.membership.roster import read_records
from moniqua.job.job import Job
from moniqua.store.checkpoints import Checkpoints
from testbed.lab import Daemon, Lab, until

FAULTS: dict[str, Callable[[Lab, Daemon], None]] = {
    "killed": lambda _, daemon: daemon.kill(),
    "frozen": lambda _, daemon: daemon.process.send_signal(signal.SIGSTOP),
    "unplugged": lambda lab, daemon: lab.network.unplug(daemon.host),
}


def kills(lab: Lab, times: int = 100) -> dict[str, object]:
    """Three nodes that checkpoint without pause. Each round kills two, or all, at a random moment."""
    job, rng = Job.load(lab.make_job(model="mlp:512,512")).identity, Random(0)
    tally = lab.folder / "tally"
    options = {"split": "sorted", "env": {"FAULT_TALLY": str(tally)}, "step_seconds": 0.02}
    fleet = lab.fleet(3, "--checkpoint-every", "0.01", **options)
    until(lambda: all(Checkpoints(daemon.state).jobs() for daemon in fleet))
    numbers = dict.fromkeys(fleet, 0)
    killed = mid_write = rounds = 0
    while killed < times:
        rounds += 1
        if rng.random() < 0.2:  # while some are still starting
            time.sleep(rng.uniform(0, 2))
        else:
            until(lambda: all("training, at" in daemon.log for daemon in fleet))
            time.sleep(rng.uniform(0, 0.3))
        victims = fleet if rounds % 5 == 0 else rng.sample(fleet, 2)
        for daemon in victims:
            assert daemon.process.poll() is None, daemon.log
            daemon.process.kill()
        for daemon in victims:
            daemon.process.wait()
            mid_write += any(daemon.state.glob(".checkpoint*"))
            store = Checkpoints(daemon.state)
            checkpoint = store.load(job)
            assert checkpoint and not store.damaged and store.next_number >= numbers[daemon]
            assert read_records(checkpoint.roster)["steps"].sum() <= tally.stat().st_size, "counted twice"
            numbers[daemon] = store.next_number
            daemon.launch()
        killed += len(victims)
    fleet[0].wait(lambda status: status.score and status.score.accuracy > 0.9)
    counted = min(daemon.advance().fleet_steps for daemon in fleet)
    accuracy = lab.accuracy(fleet[0].export())
    assert [daemon.stop() for daemon in fleet] == [0, 0, 0]
    return {
        "kills": killed,
        "with_a_draft_on_disk": mid_write,
        "whole_fleet": rounds // 5,
        "steps_counted": counted,
        "steps_begun": tally.stat().st_size,
        "accuracy": accuracy,
        "stray_files": [path.name for daemon in fleet for path in daemon.state.glob(".*")],
    }
