"""Twenty minutes of churn."""

import os
import signal
import time
from itertools import count
from pathlib import Path
from random import Random
from statistics import median

from testbed.lab import Daemon, Lab

from moniqua.api.client import Client

_CHURN_SECONDS, _SAMPLE_SECONDS = 30, 5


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
