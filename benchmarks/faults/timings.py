"""How long a daemon takes to start, join, exit and notice a lost peer."""

import signal
import time
from collections.abc import Sequence
from itertools import pairwise

from testbed.faults import FAULTS
from testbed.lab import TRAINING_IMAGES, Daemon, Lab, until

_BEFORE, _AFTER = 6, 12  # seconds; the second spans the time that a silent peer goes unnoticed


def since(began: float) -> float:
    return round(time.monotonic() - began, 2)


def launch(lab: Lab) -> dict[str, object]:
    """From launch to the first step, for mlp:1024,1024 on Fashion-MNIST with compiled kernels."""
    lab.train = TRAINING_IMAGES
    lab.make_job("gossip.min_nodes=1", model="mlp:1024,1024")
    seconds = []
    for attempt in range(4):
        began = time.monotonic()
        daemon = lab.start(f"n{attempt}", step_seconds=0)
        until(lambda daemon=daemon: "training, at" in daemon.log, pause=0.01)
        daemon.wait(lambda status: status.steps)
        seconds.append(since(began))
        daemon.kill()
    return {"seconds_to_first_step": seconds[1:]}  # the first launch fills the caches


def join_and_exit(lab: Lab) -> dict[str, object]:
    """Two nodes wait for six peers that drop every packet. The last appears, knowing nobody."""
    network = lab.build_network(8)
    lab.make_job(model="mlp:1024,1024")
    network.partition({0, 1})
    dead = [network.address(host) for host in range(2, 8)]
    waiting = [lab.start(f"n{host}", host=host, peers=dead, job=not host) for host in (0, 1)]
    for daemon in waiting:
        daemon.wait(lambda status: any("unreachable" in warning for warning in status.warnings))
    late = lab.start("late", host=7)
    late.wait(lambda status: status.provider)
    network.partition({0, 1, 7})
    began, joined = time.monotonic(), []
    for daemon in waiting:
        daemon.reach("training")
        joined.append(since(began))
    exits = []
    for daemon, number in zip(waiting, (signal.SIGTERM, signal.SIGINT), strict=True):
        steps = daemon.advance().fleet_steps
        network.unplug(daemon.host)
        time.sleep(0.5)
        began = time.monotonic()
        daemon.process.send_signal(number)
        assert daemon.process.wait(60) == 0
        exits.append(since(began))
        assert int(daemon.log.rpartition("stopped at step ")[2].split()[0]) >= steps
    return {"seconds_to_join_with_job_and_token_only": joined, "seconds_to_exit_on_term_and_int": exits}


def _counts(daemons: Sequence[Daemon]) -> list[tuple[int, float]]:
    return [(daemon.status().steps, time.monotonic()) for daemon in daemons]


def _rates(first: list[tuple[int, float]], last: list[tuple[int, float]]) -> list[float]:
    return [
        (after - before) / (end - start) for (before, start), (after, end) in zip(first, last, strict=True)
    ]


def lose_peer(lab: Lab, fault: str) -> dict[str, object]:
    """Four nodes at 10 Mbit/s. Steps mostly sleep, so the survivors gain nothing from the freed core."""
    lab.build_network(4, rate="10mbit")
    lab.make_job("gossip.min_nodes=4", model="mlp:256,256")
    *others, victim = lab.fleet(4, split="sorted", step_seconds=0.02)
    for daemon in others:
        daemon.wait(lambda status: status.steps > 100)
    start = _counts(others)
    time.sleep(_BEFORE)
    middle, began, down = _counts(others), time.monotonic(), {}
    FAULTS[fault](lab, victim)
    first_seen: dict[int, float] = {}  # This holds when one survivor first showed each count of steps.
    while since(began) < _AFTER or (len(down) < len(others) and since(began) < 60):
        for daemon in others:
            if daemon.name not in down and victim.name not in daemon.neighbours():
                down[daemon.name] = since(began)
        for _ in range(5):
            first_seen.setdefault(others[0].status().steps, since(began))
            time.sleep(0.05)
    stall = max(later - earlier for earlier, later in pairwise([*first_seen.values(), since(began)]))
    before, after = _rates(start, middle), _rates(middle, _counts(others))
    return {
        "steps_a_second_before": [round(rate, 1) for rate in before],
        "share_kept": [round(new / old, 3) for old, new in zip(before, after, strict=True)],
        "longest_stall_seconds": round(stall, 2),
        "seconds_to_mark_down": down,
    }
