"""Long runs: a hundred kills, and twenty minutes of churn."""

import os
import signal
import time
from itertools import count
from pathlib import Path
from random import Random
from statistics import median

from benchmarks.faults.lab import Daemon, Lab, until
from moniqua.api.client import Client
from moniqua.gossip.membership.roster import read_records
from moniqua.job.job import Job
from moniqua.store.checkpoints import Checkpoints

_CHURN_SECONDS, _SAMPLE_SECONDS = 30, 5


def kills(lab: Lab, times: int = 100) -> dict[str, object]:
    """Three nodes that checkpoint without pause. Each round kills two, or all, at a random moment."""
    job, rng = Job.load(lab.make_job(model="mlp:512,512")).identity, Random(0)
    tally = lab.folder / "tally"
    fleet = lab.fleet(3, "--checkpoint-every", "0.01", env={"FAULT_TALLY": str(tally)}, step_seconds=0.02)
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


def _sample(daemon: Daemon) -> dict[str, float]:
    process, began = Path(f"/proc/{daemon.process.pid}"), time.monotonic()
    with Client.of_state(daemon.state) as client:
        client.status()
    return {
        "status_ms": round(1000 * (time.monotonic() - began), 1),  # with a new connection each time
        "mib": round(int((process / "statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 2**20, 1),
        "threads": len(list((process / "task").iterdir())),
        "descriptors": len(list((process / "fd").iterdir())),
    }


def soak(lab: Lab, minutes: float = 20) -> dict[str, object]:
    """Four nodes stay and are watched. The other four are in turn killed, stopped, frozen and replaced."""
    lab.make_job(model="mlp:32")
    steady = lab.fleet(4, step_seconds=1)
    names = (f"guest{number}" for number in count())

    def guest() -> Daemon:
        return lab.start(next(names), peers=steady[:2], job=False, step_seconds=1)

    guests, rng = [guest() for _ in range(4)], Random(0)
    for daemon in guests:
        daemon.reach("training")
    samples: list[list[dict[str, float]]] = []
    events = int(minutes * 60 / _CHURN_SECONDS)
    for event in range(events):
        place, fault = rng.randrange(4), event % 4
        victim = guests[place]
        victim.process.send_signal((signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP, signal.SIGKILL)[fault])
        for tick in range(_CHURN_SECONDS // _SAMPLE_SECONDS):
            time.sleep(_SAMPLE_SECONDS)
            samples.append([_sample(daemon) for daemon in steady])
            if fault == 2 and tick == 2:
                victim.process.send_signal(signal.SIGCONT)
            elif fault == 3 and tick == 0:
                guests[place] = guest()
            elif fault < 2 and tick == 0:
                victim.process.wait()
                victim.launch()
    fifth = len(samples) // 5
    latencies = sorted(sample["status_ms"] for row in samples for sample in row)
    return {
        "events": events,
        "status_ms": {
            "median": round(median(latencies), 1),
            "99%": latencies[len(latencies) * 99 // 100],
            "most": latencies[-1],
        },
        **{
            f"{key}_by_node_and_fifth": [
                [
                    round(median(row[node][key] for row in samples[i * fifth : (i + 1) * fifth]), 1)
                    for i in range(5)
                ]
                for node in range(len(steady))
            ]
            for key in ("mib", "threads", "descriptors")
        },
        "states": [daemon.status().state for daemon in (*steady, *guests)],
        "fleet_steps": steady[0].status().fleet_steps,
        "accuracy": lab.accuracy(steady[0].export()),
    }
