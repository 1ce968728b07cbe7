"""What release 0.1.0 stored still opens, and its fleets finish. 0.1.0/make.py describes the files."""

import csv
import hashlib
import json
import shutil
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file
from testbed.lab import free_address, until

import moniqua
from moniqua.data.digits import write_digits
from moniqua.job.job import Job
from moniqua.tokens import Token

RELEASE = Path(__file__).parent / "0.1.0"
NODES = ("n0", "n1")
CASES = ("sgd", "adamw", "batchnorm", "table", "d2")
PAUSED = ("adamw", "batchnorm")


class StoredFleet:
    """A copy of a frozen fleet, with what the release recorded in it."""

    def __init__(self, folder, case, stage):
        shutil.unpack_archive(RELEASE / f"{case}-{stage}.zip", folder)
        self.folder, self.facts = folder, json.loads((folder / "facts.json").read_text())
        self.train, self.test = (RELEASE / "pumps.csv",) * 2 if case == "table" else write_digits(folder)
        self.history = {name: self.history_of(name) for name in NODES}
        self.ids = {name: json.loads((folder / name / "node.json").read_text())["id"] for name in NODES}

    def history_of(self, name):
        return list(csv.DictReader((self.folder / name / "history.csv").read_text().splitlines()))

    def last(self, name, column):
        return int(self.history[name][-1][column])

    def newest_checkpoint(self, name):
        return max((self.folder / name).glob("checkpoint-*"))

    def exported_by_the_release(self, name):
        return (self.folder / f"{name}.onnx").read_bytes()

    def start(self, stack):
        """Start both nodes with no job, token or peers, so that all three must come from their folders."""
        # The stored ports may be anyone's now, so ports that this test holds take their place.
        addresses = {stored: free_address() for stored in self.facts["addresses"]}
        for path in self.folder.glob("*/checkpoint-*"):
            readdress(path, addresses)
        nodes = []
        for index, (name, address) in enumerate(zip(NODES, addresses.values(), strict=True)):
            options = {"state": self.folder / name, "name": name, "listen": address, "threads": 1}
            nodes.append(stack.enter_context(moniqua.start(data=self.train, shard=f"{index}/2", **options)))
        return nodes


def readdress(path, addresses):
    """Rewrite a checkpoint of format 1 with other peer addresses, and with the checksum to match."""
    arrays = load_file(path)
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()

    def checksum(facts):
        digest = hashlib.sha256(f"1 {facts}".encode())
        for name, array in sorted(arrays.items()):
            digest.update(f"{name} {array.dtype.str} {array.shape}".encode() + array.tobytes())
        return digest.hexdigest()

    assert checksum(metadata["facts"]) == metadata["sha256"]
    facts = json.loads(metadata["facts"])
    facts["listed"] = [addresses[stored] for stored in facts["listed"]]
    facts["known"] = {addresses[stored]: node for stored, node in facts["known"].items()}
    text = json.dumps(facts, separators=(",", ":"))
    save_file(arrays, path, metadata | {"facts": text, "sha256": checksum(text)})


def tensors(model):
    return {tensor.name: tensor.raw_data for tensor in onnx.load_from_string(model).graph.initializer}


def finish(nodes):
    """One node may finish before the other has started, so wait until both count the same steps."""

    def agreed():
        statuses = [node.status() for node in nodes]
        linked = all(any(peer.alive for peer in status.peers) for status in statuses)
        ends = {(status.state, status.fleet_steps) for status in statuses}
        return linked and ends == {("done", statuses[0].fleet_steps)} and statuses

    return until(agreed)


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


def test_the_job_and_its_token_open(tmp_path):
    identity = StoredFleet(tmp_path, "table", "done").facts["identity"]
    job, sent = Job.load(RELEASE / "job"), Job.from_bytes((RELEASE / "job.bytes").read_bytes())
    assert job.identity == sent.identity == identity
    assert job.settings == sent.settings and job.settings.data.classes == ["hot", "sound", "worn"]
    assert Token.read(RELEASE / "job" / "token").secret == b"\x7e\x57" * 16


def test_the_job_trains_from_its_beginning(tmp_path, stack):
    data, nodes = RELEASE / "pumps.csv", []
    for name in NODES:
        options = {"state": tmp_path / name, "listen": "127.0.0.1:0", "peers": [n.address for n in nodes]}
        nodes.append(stack.enter_context(moniqua.start(RELEASE / "job", data=data, threads=1, **options)))
    finish(nodes)
    assert moniqua.evaluate(nodes[0].export(), data).accuracy > 0.9


@pytest.mark.parametrize("stage", ["midrun", "done"])
@pytest.mark.parametrize("case", CASES)
def test_a_stopped_node_exports_its_stored_weights_and_old_exports_score_the_same(tmp_path, case, stage):
    fleet = StoredFleet(tmp_path, case, stage)
    for name in NODES:
        assert Job.load(tmp_path / name / "job").identity == fleet.facts["identity"]
        old, new = fleet.exported_by_the_release(name), moniqua.export(state=tmp_path / name)
        assert tensors(new) == tensors(old)
        weights = load_file(fleet.newest_checkpoint(name))["weights"]
        exported = np.frombuffer(b"".join(tensors(new).values()), np.float32)
        assert np.array_equal(np.sort(exported), np.sort(weights))
        for model in (old, new):
            assert moniqua.evaluate(model, fleet.test).accuracy == fleet.facts["accuracy"][name]


@pytest.mark.parametrize("case", CASES)
def test_a_fleet_stopped_in_mid_run_carries_on_and_finishes(tmp_path, stack, case):
    fleet = StoredFleet(tmp_path, case, "midrun")
    nodes = fleet.start(stack)
    if case in PAUSED:
        until(lambda: all(node.status().state == "paused" for node in nodes))
        until(lambda: any(peer.alive for peer in nodes[0].status().peers))
        nodes[0].resume(everyone=True)
    for name, node, status in zip(NODES, nodes, finish(nodes), strict=True):
        assert status.id == fleet.ids[name]
        assert status.fleet_steps >= status.total_steps == (400 if case == "d2" else 1600)
        assert moniqua.evaluate(node.export(), fleet.test).accuracy > 0.9
        until(lambda name=name: fleet.history_of(name)[-1]["state"] == "done")
        stored, rows = fleet.history[name], fleet.history_of(name)
        for old, new in zip(stored, rows, strict=False):
            assert old.items() <= new.items()
        later = rows[len(stored) :]
        for column in ("steps", "fleet_steps", "bytes_sent"):  # none of them began again from zero
            assert min(int(row[column]) for row in later) >= fleet.last(name, column) > 0


@pytest.mark.parametrize("case", PAUSED)
def test_a_paused_fleet_keeps_its_steps_and_its_optimizers_state(tmp_path, stack, case):
    fleet = StoredFleet(tmp_path, case, "midrun")
    stored = {name: load_file(fleet.newest_checkpoint(name)) for name in NODES}
    names = {name: fleet.newest_checkpoint(name) for name in NODES}
    nodes = fleet.start(stack)
    nodes[0].extend(100)  # which both nodes must save
    until(lambda: all(node.status().total_steps == 1700 for node in nodes))
    for name, node in zip(NODES, nodes, strict=True):
        status = node.stop()[0]
        assert status.steps == fleet.last(name, "steps")
        assert fleet.newest_checkpoint(name) > names[name]
        saved = load_file(fleet.newest_checkpoint(name))
        assert stored[name]["optimizer.momentum"].any()
        for key, array in stored[name].items():
            assert not key.startswith("optimizer.") or np.array_equal(saved[key], array), key


@pytest.mark.parametrize("case", CASES)
def test_a_finished_fleet_stays_done_until_it_is_extended(tmp_path, stack, case):
    fleet = StoredFleet(tmp_path, case, "done")
    nodes = fleet.start(stack)
    before = finish(nodes)
    # That release ended with a model on each node, and one of them becomes the result.
    until(lambda: len({node.export() for node in nodes}) == 1)
    assert tensors(nodes[0].export()) in [tensors(fleet.exported_by_the_release(name)) for name in NODES]
    for name, status in zip(NODES, before, strict=True):
        assert (status.steps, status.fleet_steps) == (
            fleet.last(name, "steps"),
            fleet.last(name, "fleet_steps"),
        )
    nodes[0].extend(200)
    until(lambda: all(node.status().fleet_steps >= before[0].fleet_steps + 200 for node in nodes))
    finish(nodes)
    assert moniqua.evaluate(nodes[1].export(), fleet.test).accuracy > 0.9
