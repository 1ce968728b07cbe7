"""What the fleet's scoring costs in time and in peak memory. It needs Linux and Fashion-MNIST.

    python -m benchmarks.scoring
    python -m benchmarks.scoring --model mlp:1024,1024 --steps 2000

Daemons with label-sorted shards train one job as `init` makes it, and again with `data.holdout = 0`, which
scores nothing. The two take turns, and each figure is a median of the runs.
"""

import argparse
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

from testbed.lab import TRAINING_IMAGES, Lab, finish, release, stand_at, until


class Run(NamedTuple):
    """Each figure but the first is that of the daemon for which it is highest."""

    seconds: float  # These last from the first step until all are done.
    scorings: int
    scoring_seconds: float
    peak_mib: int


def run(options: argparse.Namespace, *changes: str) -> Run:
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        lab.train = TRAINING_IMAGES
        changes = f"gossip.min_nodes={options.nodes}", *changes, *options.set
        lab.make_job(*changes, model=options.model, steps=options.steps)
        fleet = lab.fleet(
            options.nodes, split="sorted", step_seconds=0, hold_at=0, env={"FAULT_SCORES": folder}
        )
        stand_at(fleet, 0)
        began = time.monotonic()
        release(fleet)
        while any(daemon.process.poll() is None and "done, at" not in daemon.log for daemon in fleet):
            assert not any("failed, at" in daemon.log for daemon in fleet), fleet[0].log
            time.sleep(0.05)  # Asking for status this often would slow the daemons.
        seconds = time.monotonic() - began
        finish(fleet)
        until(lambda: all(daemon.saved_steps() >= options.steps for daemon in fleet))
        logs = [
            [*map(float, (lab.folder / f"{one.process.pid}.scores").read_text().split())] for one in fleet
        ]
        return Run(seconds, max(map(len, logs)), max(map(sum, logs)), max(one.peak_mib for one in fleet))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="mlp")
    parser.add_argument("--nodes", type=int, default=2)
    parser.add_argument("--steps", type=int, default=6000)
    parser.add_argument("--runs", type=int, default=3, help="of each job")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for `init`")
    options = parser.parse_args()
    pairs = [(run(options), run(options, "data.holdout=0")) for _ in range(options.runs)]
    print("| Job | Seconds | Their range | Scorings | Share of the time spent scoring | Peak MiB |")
    print("|---|---|---|---|---|---|")
    for name, runs in zip(("Scored", "Not scored"), zip(*pairs, strict=True), strict=True):
        usual, seconds = Run(*map(median, zip(*runs, strict=True))), [one.seconds for one in runs]
        share = median(one.scoring_seconds / one.seconds for one in runs)
        print(
            f"| {name} | {usual.seconds:.1f} | {min(seconds):.1f} to {max(seconds):.1f} | {usual.scorings:g} "
            f"| {share:.1%} | {usual.peak_mib:g} |"
        )


if __name__ == "__main__":
    main()
