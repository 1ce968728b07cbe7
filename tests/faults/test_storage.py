"""Real daemons on storage that fails."""

import subprocess
from contextlib import suppress

import pytest
from testbed.faults import kills
from testbed.lab import until


@pytest.fixture
def disk(lab):
    (folder := lab.folder / "node").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "none", folder]).returncode:
        pytest.skip("cannot mount a small disk here")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(path):
    with suppress(OSError), path.open("ab", buffering=0) as file:
        while True:
            file.write(bytes(4096))


def test_a_full_disk_is_reported_and_costs_no_checkpoint(lab, disk):
    def complains(status):
        fill(disk / "filler")  # again, in case a checkpoint that was under way has freed an old one
        return any("No space left" in warning for warning in status.warnings)

    lab.make_job("gossip.min_nodes=1")
    node = lab.start("node", "--checkpoint-every", "0.1")
    until(lambda: node.saved_steps() > 200)
    warned = node.wait(complains)
    node.wait(lambda status: complains(status) and status.steps > warned.steps + 50)
    assert node.stop() == 1
    assert "No checkpoint was saved" in node.log.splitlines()[-1]
    assert lab.accuracy(node.export()) > 0.85

    fill(disk / "filler")
    node.launch()
    node.wait(complains)
    assert "resumed at step" in node.log
    (disk / "filler").unlink()
    until(lambda: not node.status().warnings)
    assert node.stop() == 0


@pytest.mark.slow
@pytest.mark.main_fault
@pytest.mark.timeout(900)
def test_kills_at_any_moment(lab):
    figures = kills(lab, times=20)
    assert 0 < figures["steps_counted"] <= figures["steps_begun"]
    assert not figures["stray_files"]
    assert figures["accuracy"] > 0.85  # Any two of the nodes have data for about 0.7.
