"""python -m benchmarks.faults NAME: runs one experiment and prints its figures as JSON."""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path

from testbed.faults import FAULTS, kills
from testbed.lab import Lab

from benchmarks.faults import endurance, scale, splits, timings

EXPERIMENTS = {
    "launch": timings.launch,
    "join-and-exit": timings.join_and_exit,
    **{f"peer-{fault}": partial(timings.lose_peer, fault=fault) for fault in FAULTS},
    "unbroken": splits.unbroken,
    "short-split": splits.short_split,
    "long-split": splits.long_split,
    "kills": kills,
    "soak": endurance.soak,
    "large": scale.large,
    "crowd": scale.crowd,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name", choices=EXPERIMENTS)
parser.add_argument("--keep", type=Path, help="a new folder to keep the logs and states in")
arguments = parser.parse_args()
with tempfile.TemporaryDirectory() as scratch:
    if arguments.keep:
        arguments.keep.mkdir()
    with Lab((arguments.keep or Path(scratch)).resolve()) as lab:
        print(json.dumps(EXPERIMENTS[arguments.name](lab), indent=2))
