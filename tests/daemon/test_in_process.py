"""Real nodes in this process: what they learn from sorted data, how they score, and their threads."""

import os
import sys
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest
from testbed.lab import until

import moniqua


def start(stack, lab, name, **options):
    node = moniqua.start(
        lab.job, state=lab.folder / name, name=name, listen="127.0.0.1:0", **{"threads": 1, **options}
    )
    return stack.enter_context(node)


@pytest.mark.parametrize(
    ("change", "steps"),
    [
        ("seed=0", 600),
        ("training.optimizer=adamw", 1200),
        ("gossip.group=2", 1500),
        ("gossip.rank=0", 1500),
        ("gossip.every=1000", 600),
    ],
)
def test_every_class_is_learned_and_all_export_the_same_bytes(lab, change, steps):
    lab.make_job("gossip.min_nodes=3", change, steps=steps)
    with ExitStack() as stack:
        nodes = [start(stack, lab, "n0", data=lab.train, shard="0/3:sorted")]
        nodes += [
            start(stack, lab, f"n{i}", data=lab.train, shard=f"{i}/3:sorted", peers=nodes[0].address)
            for i in (1, 2)
        ]
        for node in nodes:
            node.wait(timeout=200)
        (model,) = {node.export() for node in nodes}
    score = moniqua.evaluate(model, lab.test)
    assert score.accuracy > 0.9 and min(score.recall) > 0.7


def test_an_accuracy_is_not_left_showing_when_its_data_cannot_be_read_again(lab):
    lab.make_job("gossip.min_nodes=1", steps=50)
    (held_out := lab.folder / "held-out.npz").write_bytes(lab.test.read_bytes())
    with ExitStack() as stack:
        node = start(stack, lab, "node", data=lab.train, eval_data=held_out)
        assert node.wait(timeout=100).accuracy > 0.5
        held_out.unlink()
        node.extend(50)
        status = until(lambda: (status := node.status()).warnings and status)
        assert status.accuracy is None and status.warning_codes == ["not_scored"]
        held_out.write_bytes(lab.test.read_bytes())
        node.extend(50)
        assert until(lambda: node.status().accuracy) > 0.5 and not node.status().warnings


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a priority for each thread")
def test_every_thread_that_trains_gives_way_to_gossip(lab):
    def priorities():
        found = {}
        for task in Path("/proc/self/task").iterdir():
            with suppress(ProcessLookupError):  # The thread has just ended.
                found[int(task.name)] = os.getpriority(os.PRIO_PROCESS, int(task.name))
        return found

    lab.make_job("gossip.min_nodes=1", "gossip.algorithm=d-psgd")  # Its steps keep all their threads.
    own, before = os.getpriority(os.PRIO_PROCESS, 0), priorities()
    with ExitStack() as stack:
        node = start(stack, lab, "node", data=lab.train, threads=4)
        until(lambda: node.status().steps)
        new = {task: priority for task, priority in priorities().items() if task not in before}
        (gossip,) = [thread.native_id for thread in threading.enumerate() if thread.name == "gossip"]
    assert new[gossip] == own and sum(priority > own for priority in new.values()) >= 4
