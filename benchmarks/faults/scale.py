"""A very large model, and many daemons."""

import time

from testbed.lab import Daemon, Lab, finish, until

from benchmarks.faults.timings import since
from moniqua.job.job import Job


def large(lab: Lab) -> dict[str, object]:
    """A node with only the token joins a 100M-parameter job in mid-run, and the two finish it."""
    changes = ("gossip.min_nodes=1", "training.batch_size=8", "training.learning_rate=0.003")
    changes += (
        "data.holdout=0",
    )  # So few steps may learn nothing, and a job that is scored would then fail.
    job = Job.load(lab.make_job(*changes, model="mlp:10000,10000", steps=30))
    parameters = sum(len(tensor.raw_data) for tensor in job.model.graph.initializer) // 4
    del job
    first, trace = lab.start("first", step_seconds=0), lab.folder / "trace"
    first.wait(lambda status: status.steps >= 4, 300)
    first.run("pause")
    began = time.monotonic()
    second = lab.start("second", job=False, peers=[first], env={"FAULT_TRACE": str(trace)})
    until(lambda: "training, at" in second.log.partition("taking its weights")[2], 300)
    joined = since(began)
    first.run("resume")
    finish([first, second], 600)
    status, buffers, peaks = second.status(), int(trace.read_text()), [first.peak_mib, second.peak_mib]
    drops, began = (first.log + second.log).count("dropped"), time.monotonic()
    assert second.stop() == 0
    return {
        "parameters": parameters,
        "seconds_to_join": joined,
        "exchanges": status.exchanges,
        "links_dropped": drops,
        "megabytes_received": round(status.bytes_received / 1e6),
        "peak_mib_allocated_by_gossip": round(buffers / 2**20, 1),
        "peak_mib_of_each_process": peaks,
        "seconds_to_save_and_exit": since(began),
    }


def crowd(lab: Lab, nodes: int = 32) -> dict[str, object]:
    """Each node has only the token and the first one's address."""
    lab.make_job(f"gossip.min_nodes={nodes}", steps=100 * nodes)
    fleet: list[Daemon] = []
    for i in range(nodes):
        fleet.append(
            lab.start(f"n{i}", "--shard", f"{i}/{nodes}", job=not i, peers=fleet[:1], step_seconds=0.1)
        )
    fleet[-1].reach("done", 600)
    finish(fleet, 300)
    with fleet[-1].client() as client:
        answers = client.fleet()
    scores = [lab.accuracy(daemon.export()) for daemon in fleet]
    links = [sum(peer.alive for peer in node.peers) for node in answers]
    return {
        "nodes_in_status_all": len(answers),
        "links": [min(links), max(links)],
        "steps": [min(node.steps for node in answers), max(node.steps for node in answers)],
        "accuracy": [round(min(scores), 4), round(max(scores), 4)],
        "peers_dropped_as_silent": sum(daemon.log.count("silent for") for daemon in fleet),
    }
