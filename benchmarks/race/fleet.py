"""Runs one process on each test host, and measures them from outside."""

import contextlib
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from testbed.network import Network

from benchmarks.race.runs import ROOT, RaceError, Run

POLL_SECONDS = 0.1
POLLS_PER_CENSUS = 2  # a process's peak memory goes with it, so it must be read while the process winds up
START_UP_SECONDS = 240


@dataclass
class Usage:
    started: float = 0  # the Unix time of the first step
    capped: bool = False
    sent: list[tuple[float, int]] = field(default_factory=list)  # Unix time, and bytes since launch
    peak_kib: int = 0
    cpu_ticks: dict[int, int] = field(default_factory=dict)  # by process id

    def megabytes(self, at: float = np.inf) -> float:
        return round(float(np.interp(at, *zip(*self.sent, strict=True))) / 1e6, 2)

    @property
    def seconds(self) -> float:
        return round(self.sent[-1][0] - self.started, 2)

    @property
    def cpu_seconds(self) -> float:
        return round(sum(self.cpu_ticks.values()) / os.sysconf("SC_CLK_TCK"), 1)

    def count(self, pid: int, is_node: bool) -> None:
        """Take the kernel's figures for a process and its descendants, any of which may just have gone."""
        process = Path(f"/proc/{pid}")
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            user, system = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
            self.cpu_ticks[pid] = int(user) + int(system)
            peak = (process / "status").read_text().partition("VmHWM:")[2].split()
            if is_node and peak:
                self.peak_kib = max(self.peak_kib, int(peak[0]))
            for child in (process / f"task/{pid}/children").read_text().split():
                self.count(int(child), is_node)


def supervise(
    run: Run,
    network: Network,
    commands: Sequence[Sequence[str | Path]],
    folder: Path,
    first_step: Callable[[], float | None],
    finished: Callable[[], bool] = lambda: False,
) -> Usage:
    """Run command i on host i until all exit, `finished` says so, or the run's cap has passed."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    usage, launched, processes = Usage(), time.time(), []
    with network:
        for host, command in enumerate(commands):
            with (folder / f"host-{host}.log").open("w") as log:
                argv = network.command(host, command)
                processes.append(subprocess.Popen(argv, cwd=ROOT, env=environment, stdout=log, stderr=log))
        while True:
            exits = [process.poll() for process in processes]
            over = finished() or all(code == 0 for code in exits)
            usage.sent.append((time.time(), network.bytes_sent()))
            usage.started = usage.started or first_step() or 0
            if over or len(usage.sent) % POLLS_PER_CENSUS == 0:
                for host, process in enumerate(processes):
                    usage.count(process.pid, is_node=host < run.course.nodes)
            usage.capped = not over and bool(usage.started) and usage.seconds > run.cap_seconds
            late = not usage.started and time.time() > launched + START_UP_SECONDS
            if over or usage.capped or late or any(exits):
                break
            time.sleep(POLL_SECONDS)
    for process in processes:
        process.wait()  # leaving the network killed it
    if not usage.started or not (over or usage.capped):
        host = next((host for host, code in enumerate(exits) if code), 0)
        problem = f"exited with status {exits[host]}" if exits[host] else "took no step"
        log_end = (folder / f"host-{host}.log").read_text()[-3000:]
        raise RaceError(f"{run.contender} {problem} on host {host}. Its log ends:\n{log_end}")
    return usage
