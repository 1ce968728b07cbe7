"""The main job at full size: four daemons, started one by one, on Debian's dataset-fashion-mnist."""

import gzip
import os

import numpy as np
import pytest
from testbed.lab import TRAINING_IMAGES, finish, release

from moniqua.job.create import create_job
from moniqua.training.runtime import ort

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(not TRAINING_IMAGES.exists(), reason="needs the data set"),
]


def held_out(name, header):
    return np.frombuffer(
        gzip.decompress(TRAINING_IMAGES.with_name(name).read_bytes()), np.uint8, offset=header
    )


def train(bench, steps, changes=()):
    create_job(bench.job, "mlp:1024,1024", [TRAINING_IMAGES], steps=steps, changes=changes)
    daemons = []
    for i in range(4):
        options = {
            "peers": daemons[-1:],
            "host": i if bench.network else None,
            "job": not i,
            "step_seconds": 0,
            "hold_at": steps // 4,  # so that the job cannot end before the last has joined
        }
        daemons.append(bench.start(f"n{i}", "--data", TRAINING_IMAGES, "--shard", f"{i}/4", **options))
        daemons[-1].status()
    for daemon in daemons:
        daemon.wait(lambda status: status.steps, 300)
    release(daemons)
    finish(daemons, 600)
    return daemons


def test_default_settings_reach_the_accuracy_on_every_node(lab):
    daemons = train(lab, steps=6000)
    x = held_out("t10k-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28).astype(np.float32)
    y = held_out("t10k-labels-idx1-ubyte.gz", 8)
    sessions = [ort.InferenceSession(daemon.export()) for daemon in daemons]
    scores = [100 * np.mean(session.run(None, {"x": x})[0].argmax(1) == y) for session in sessions]
    print("accuracy of each export:", *(f"{score:.2f}" for score in scores))
    assert all(daemon.status().steps for daemon in daemons)
    assert min(scores) >= 87.5 and len({daemon.export() for daemon in daemons}) == 1


@pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root")
def test_two_bit_sweeps_send_under_a_thirteenth_of_float32(lab):
    network = lab.build_network(4)
    daemons = train(lab, 2000, ["gossip.min_nodes=4", "gossip.rank=0", "gossip.bits=2"])
    # Counted on the interfaces: headers, TLS and the three downloads of the job are all in it.
    sent = network.bytes_sent()
    as_float32 = sum(daemon.status().float32_bytes for daemon in daemons)
    jobs = 3 * (lab.job / "model.onnx").stat().st_size
    print(f"float32 would be {as_float32 / (sent - jobs):.1f} times the bytes, the job's downloads aside")
    assert sent - jobs < as_float32 / 13
