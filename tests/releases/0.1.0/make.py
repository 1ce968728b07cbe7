"""Makes the files in this folder. Run it with the Python of an install of release 0.1.0.

The files are frozen: if a test of them fails, mend the product and do not make them again.

Each CASE-STAGE.zip holds the state folders n0 and n1 of a stopped fleet, what each exported as n0.onnx and
n1.onnx, and facts.json with what the release said about them.
"""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import moniqua
from moniqua.data.digits import write_digits
from moniqua.job import Job

HERE = Path(__file__).parent.absolute()
MONIQUA = Path(sys.executable).with_name("moniqua")
TEST_TOKEN = "moniqua1-" + "7e57" * 16 + "\n"  # it spells "test", and guards nothing
NODES = ("n0", "n1")
PAUSED = ("adamw", "batchnorm")  # these are paused before they are stopped in mid-run
CASES = {
    "sgd": "--model mlp:16 --set training.learning_rate=0.02",
    "adamw": "--model mlp:16 --set training.optimizer=adamw --set training.learning_rate=0.003",
    "batchnorm": "--model batchnorm.onnx --set training.learning_rate=0.02 --set data.normalize=unit",
    "table": "--model mlp:8 --label fault --set training.class_weights=balanced",
    "d2": "--model mlp:16 --set gossip.algorithm=d2 --set gossip.bits=8",
}


def write_table(path):
    rng = np.random.default_rng(0)
    lines = ["serial,heat,speed,site,fault"]
    for row in range(200):
        heat, speed, site = rng.normal(60, 10), rng.normal(1500, 200), rng.choice(["north", "south", "east"])
        worn = (speed - 1500) / 200 + (site == "east") > 0.5
        fault = "hot" if heat > 68 else "worn" if worn else "sound"
        lines.append(f"pump-{row},{heat:.1f},{speed:.0f},{site},{fault}")
    path.write_text("\n".join(lines) + "\n")


def write_batchnorm_model(path):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        batchnorm (float[batch, 8, 8] x) => (float[batch, 10] scores) {
            flat = Flatten(x)
            hidden = MatMul(flat, first)
            normal = BatchNormalization(hidden, scale, shift, running_mean, running_var)
            active = Relu(normal)
            scores = Gemm(active, second, bias)
        }""")
    rng = np.random.default_rng(0)
    tensors = {"first": rng.normal(0, 0.1, (64, 16)), "second": rng.normal(0, 0.1, (16, 10))}
    tensors |= {"scale": np.ones(16), "shift": np.zeros(16), "bias": np.zeros(10)}
    tensors |= {"running_mean": np.zeros(16), "running_var": np.ones(16)}
    for name, values in tensors.items():
        model.graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), name))
    onnx.save(model, path)


def wait_for(state, condition):
    while True:
        with suppress(moniqua.MoniquaError), moniqua.Client.of_state(state) as client:
            while not condition(client.status()):
                time.sleep(0.01)
            return
        time.sleep(0.05)


def claim_address(stack):
    claim = stack.enter_context(socket.socket())
    claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    claim.bind(("127.0.0.1", 0))
    return f"127.0.0.1:{claim.getsockname()[1]}"


def run_fleet(job, fleet, train, addresses, condition):
    with ExitStack() as stack:
        daemons = []
        for index, name in enumerate(NODES):
            options = ["--job", job, "--data", train, "--shard", f"{index}/2:iid", "--state", fleet / name]
            options += ["--name", name, "--listen", addresses[index], "--peers", addresses[1 - index]]
            daemons.append(stack.enter_context(subprocess.Popen([MONIQUA, "start", *options, "--threads=1"])))
            stack.callback(daemons[-1].kill)
        for name in NODES:
            wait_for(fleet / name, condition)
        for daemon in daemons:
            daemon.terminate()
        assert [daemon.wait() for daemon in daemons] == [0, 0]


def freeze(name, job, fleet, test, addresses):
    facts = {"identity": Job.load(job).identity, "addresses": addresses, "accuracy": {}}
    for node in NODES:
        export = fleet / f"{node}.onnx"
        subprocess.run([MONIQUA, "export", "--state", fleet / node, "-o", export], check=True)
        facts["accuracy"][node] = moniqua.evaluate(export, test).accuracy
    (fleet / "facts.json").write_text(json.dumps(facts))
    shutil.make_archive(HERE / name, "zip", fleet)


def make(work, case, stack):
    train, test = (HERE / "pumps.csv",) * 2 if case == "table" else write_digits(work)
    job, addresses = work / case, [claim_address(stack) for _ in NODES]
    options = ["--data", train, "--steps", "400" if case == "d2" else "1600", *CASES[case].split()]
    subprocess.run([MONIQUA, "init", job, *options], check=True, cwd=work)
    (job / "token").write_text(TEST_TOKEN)
    stages = {
        "midrun": lambda node: node.steps > 20 and node.fleet_steps > node.total_steps / 2,
        "done": lambda node: node.state == "done",
    }
    for stage, condition in stages.items():
        fleet = work / f"{case}-{stage}"
        if stage == "midrun" and case in PAUSED:
            condition = pausing(fleet / NODES[0], condition)
        run_fleet(job, fleet, train, addresses, condition)
        freeze(fleet.name, job, fleet, test, addresses)
    if case == "table":  # its job and its export have the most in them
        shutil.copytree(job, HERE / "job", dirs_exist_ok=True)
        (HERE / "job.bytes").write_bytes(Job.load(job).to_bytes())  # as a peer sends it


def pausing(state, condition):
    def reached(node):
        if condition(node):
            with moniqua.Client.of_state(state) as client:
                client.pause(everyone=True)
        return node.state == "paused"

    return reached


if __name__ == "__main__":
    assert moniqua.__version__ == "0.1.0"
    with tempfile.TemporaryDirectory() as work, ExitStack() as stack:
        write_table(HERE / "pumps.csv")
        write_batchnorm_model(Path(work) / "batchnorm.onnx")
        for case in sys.argv[1:] or CASES:
            make(Path(work), case, stack)
