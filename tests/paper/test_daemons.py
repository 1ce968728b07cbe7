"""Lockstep on real daemons."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from testbed.lab import MONIQUA, finish, release, stand_at

from moniqua.data.digits import write_digits
from moniqua.errors import MoniquaError
from moniqua.job.settings import Settings

PAGE = Path(__file__).parents[2] / "docs/paper.md"


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_recipe_for_comparisons_runs_and_repeats_exactly(tmp_path):
    (recipe,) = re.findall(r"```sh\n(.*?)```", PAGE.read_text(), re.DOTALL)
    write_digits(tmp_path)[0].rename(tmp_path / "all.npz")
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-ec", recipe], cwd=tmp_path, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    accuracies = [float(found) for found in re.findall(r"Accuracy ([\d.]+)%", done.stdout)]
    assert len(accuracies) == 4 and min(accuracies) > 95 and max(accuracies) - min(accuracies) < 1
    assert len({(tmp_path / run / "model.onnx").read_bytes() for run in ("plain", "ours", "theirs")}) == 3


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_d2_trains_sorted_data_and_too_small_a_theta_shows_in_status(lab):
    def run(out, *changes):
        command = [
            *MONIQUA,
            "local",
            lab.job,
            "--nodes",
            3,
            "--split",
            "sorted",
            "--data",
            lab.train,
            "--json",
        ]
        command += ["--out", lab.folder / out, *(f"--set=gossip.{change}" for change in changes)]
        return json.loads(lab.spawn(command, stdout=subprocess.PIPE).communicate()[0])

    lab.make_job("gossip.algorithm=d2", steps=300)
    good, bad = run("good"), run("bad", "theta=1e-6", "rotate=false")
    assert [(node["steps"], node["warnings"]) for node in good["nodes"]] == [(100, [])] * 3
    assert good["accuracy"] > 0.93 > bad["accuracy"]
    assert all("gossip.theta" in node["warnings"][0] for node in bad["nodes"])


@pytest.mark.slow
def test_a_frozen_neighbour_costs_a_timeout_and_not_the_job(lab):
    lab.make_job("gossip.algorithm=d2", "gossip.min_nodes=3", steps=900)
    frozen, *rest = daemons = lab.fleet(3, hold_at=50, step_seconds=0)
    stand_at(daemons, 50)
    frozen.process.send_signal(signal.SIGSTOP)
    release(daemons)
    finish(rest)
    frozen.kill()
    assert all(daemon.status().fleet_steps >= 900 and "regroup" in daemon.log for daemon in rest)
    assert lab.accuracy(rest[0].export()) > 0.9


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ("algorithm=d2 bits=1", "diverges at 1 bit"),
        ("algorithm=d2 codec=naive", "drifts"),
        ("bits=1 gamma=1", "more noise"),
        ("algorithm=d2 bits=2 gamma=1", "more noise"),
        ("rotate=false", "Give gossip.theta a number"),
        ("algorithm=d-psgd rank=4", "passes need"),
        ("theta=2 rank=4", "passes need"),
        ("theta=0", "greater than"),
        ("gamma=1.5", "less than or equal to 1"),
    ],
)
def test_settings_that_cannot_work_are_refused_with_the_reason(changes, reason):
    with pytest.raises(MoniquaError, match=reason):
        Settings().with_changes(f"gossip.{change}" for change in changes.split())
