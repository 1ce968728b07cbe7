"""Plans against real daemons. Only beats and news grow with a run's time, and here they are a small share."""

import json
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from moniqua.planning import plan
from moniqua_cli.processes import Child

pytestmark = pytest.mark.slow
RATE = 1e9 / 8


def local(folder, digits, nodes, *more):
    command = [sys.executable, "-m", "moniqua_cli", "local", folder / "job", "--data", digits, "--json"]
    return json.loads(subprocess.check_output([*command, *more, f"--nodes={nodes}", "--out", folder / "out"]))


@pytest.mark.parametrize(
    ("nodes", "changes"),
    [
        (3, "gossip.algorithm=d2 gossip.bits=2 gossip.every=2 training.steps=600"),
        (2, "gossip.algorithm=d-psgd gossip.theta=0.5 gossip.rotate=false gossip.bits=8 training.steps=100"),
    ],
    ids=["measured", "fixed theta"],
)
def test_a_lockstep_job_sends_the_planned_bytes(make_job, digits, tmp_path, nodes, changes):
    (case,) = plan(make_job(*changes.split(), model="mlp:512,512"), nodes, RATE, data=digits).cases
    sent = local(tmp_path, digits, nodes)["bytes_sent"]
    assert case.job_bytes == pytest.approx(sent, rel=0.1)


def test_a_group_on_sorted_data_sends_the_planned_bytes(make_job, digits, tmp_path):
    _, case = plan(make_job("gossip.rank=8", "training.steps=1200"), 3, RATE).cases
    sent = local(tmp_path, digits, 3, "--split=sorted")["bytes_sent"]
    assert case.job_bytes == pytest.approx(sent, rel=0.1)


def test_passes_and_sweeps_each_send_the_planned_bytes(make_job, digits, tmp_path):
    changes = "gossip.group=2 gossip.rank=8 gossip.bits=4 gossip.every=1 training.steps=1000"
    job = make_job(*changes.split(), model="mlp:512,512")
    case, real = plan(job, 2, RATE).cases[0], local(tmp_path, digits, 2)
    # Timing decides how many were sweeps, which the count of values gives away. It counts the exact copy as
    # sweeps too, so there must be enough passes to keep that a small share.
    exchanges = sum(node["exchanges"] for node in real["nodes"]) / 2
    beyond_passes = real["float32_bytes"] / 8 - exchanges * case.exchange.values
    sweeps = beyond_passes / (case.sweep.values - case.exchange.values)
    expected = (exchanges - sweeps) * case.exchange.bytes + sweeps * case.sweep.bytes
    assert expected == pytest.approx(real["bytes_sent"], rel=0.1)


def reach(child, state):
    while (status := child.status()).state != state or not status.fleet_steps:
        assert status.state != "failed"
        time.sleep(0.1)
    return status


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_daemon_takes_the_planned_memory_and_a_newcomer_the_planned_bytes(make_job, digits, tmp_path):
    # Weight decay moves every weight, so that the copy can skip no block.
    changes = "gossip.min_nodes=1", "training.steps=10", "training.weight_decay=0.01"
    planned = plan(make_job(*changes, model="mlp:3000,3000"), 2, RATE, data=digits)
    children = [Child(tmp_path / "first", [f"--job={tmp_path / 'job'}", f"--data={digits}", "--threads=1"])]
    try:
        address = reach(children[0], "done").address
        while not list(children[0].state.glob("checkpoint-*")):
            time.sleep(0.1)
        status = Path(f"/proc/{children[0]._process.pid}/status").read_text()
        peak = 1024 * int(re.search(r"VmHWM:\s+(\d+)", status)[1])
        # The plan is for joining in mid-run. A finished job would add an exact copy.
        children[0].client.pause()
        children[0].client.extend(10)
        joining = [f"--token-file={tmp_path / 'job/token'}", f"--peers={address}", "--no-data"]
        children.append(Child(tmp_path / "second", joining))
        received = reach(children[1], "training").bytes_received
    finally:
        for child in children:
            child.terminate()
            child.wait()
    assert planned.memory_bytes == pytest.approx(peak, rel=0.25)
    assert planned.join.weights_bytes == pytest.approx(received, rel=0.1)
