"""Kills, damaged files and sick training."""

import re

import pytest
from testbed.lab import finish, free_address, release, until


def checkpoints(daemon):
    return sorted(daemon.state.glob("checkpoint-*"))


def test_a_fleet_killed_at_once_resumes_without_its_peer_list(lab):
    lab.make_job(steps=1000)
    first = lab.start("first", "--checkpoint-every", "0.05", "--listen", free_address(), hold_at=300)
    second = lab.start("second", "--checkpoint-every", "0.05", job=False, peers=[first], hold_at=300)
    second.command = [part for part in second.command if not str(part).startswith("--peers")]
    until(lambda: min(first.saved_steps(), second.saved_steps()) >= 200)
    for daemon in (first, second):
        daemon.kill()
    release([first, second])
    for daemon in (first, second):
        daemon.launch()
    finish([first, second])
    assert all(int(re.search(r"resumed at step (\d+)", daemon.log)[1]) >= 200 for daemon in (first, second))
    assert 1000 <= first.status().steps + second.status().steps == first.status().fleet_steps < 1100
    assert lab.accuracy(second.export()) > 0.93


def test_a_corrupt_checkpoint_falls_back_and_the_folder_takes_no_other_job(lab, cli):
    lab.make_job("gossip.min_nodes=1")
    node = lab.start("node", "--checkpoint-every", "0.1")
    until(lambda: node.saved_steps() > 150)
    saved = node.saved_steps()
    until(lambda: node.saved_steps() > saved)
    assert node.stop() == 0
    older, newest = checkpoints(node)
    newest.write_bytes(newest.read_bytes()[:-9] + b"corrupted")
    export = "export", "-o", lab.folder / "out.onnx", "--state", node.state
    assert "corrupt" in cli(*export, "--own").stderr and "corrupt" not in cli(*export).stderr
    (node.state / "best.safetensors").write_bytes(b"lost")
    assert "best.safetensors is corrupt" in cli(*export).stderr

    token, kept = (node.state / "token").read_text(), older.read_bytes()
    other = lab.start("node", "--job", lab.make_job("seed=1", name="other"))
    assert other.process.wait(60) == 1
    assert "another job" in other.log
    assert ((node.state / "token").read_text(), older.read_bytes()) == (token, kept)

    (node.state / "job" / "model.onnx").write_bytes(b"lost")
    node = lab.start("node", step_seconds=120)
    status = node.reach("training")
    assert status.steps > 0
    assert any(newest.name in warning and "corrupt" in warning for warning in status.warnings)
    assert node.stop() == 0  # in the middle of a step of minutes
    assert lab.accuracy(node.export()) > 0.8  # which needs the stored job to have been mended


@pytest.mark.parametrize(
    ("poison", "symptom", "outcome"),
    [("150:nan:1", "rolled back", "done"), ("60:1e6:99", "Training failed", "failed")],
    ids=["NaN once", "exploding again and again"],
)
def test_sick_training_rolls_back_or_fails_and_harms_nobody(lab, poison, symptom, outcome):
    # In pairs every node keeps weights of its own. A group would drop the sick node's steps, and so heal it.
    lab.make_job("gossip.min_nodes=3", *["gossip.group=2"] * (outcome == "failed"), steps=1500)
    # The healthy two leave 900 steps unspent until the sick one has shown its symptom.
    first = lab.start("first", step_seconds=0.005, hold_at=300)
    sick = lab.start("sick", peers=[first], env={"FAULT_POISON": poison}, step_seconds=0.005)
    second = lab.start("second", peers=[first], step_seconds=0.005, hold_at=300)
    sick.wait(lambda status: any(symptom in warning for warning in status.warnings))
    release([first, second])
    finish([first, second])
    # While it takes a peer's weights it has that one link, and cannot export.
    end = sick.wait(lambda status: status.state == outcome and sum(peer.alive for peer in status.peers) == 2)
    assert any("rolled back" in warning for warning in end.warnings)
    assert min(lab.accuracy(daemon.export()) for daemon in (first, second, sick)) > 0.93
    assert "rolled back" not in first.log + second.log
