"""Real daemons as child processes, on loopback or on test hosts, training on the demo's digits.

A short job can end at any moment. To act in its middle, start the daemons with `hold_at`, act, and `release`.
"""

import atexit
import os
import pickle
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Self, TypeVar

import numpy as np
import onnx

from moniqua._util.addresses import DEFAULT_PORT
from moniqua._util.files import write_atomically
from moniqua.api.client import Client
from moniqua.data.digits import write_digits
from moniqua.errors import NotRunningError, UnreachableError
from moniqua.gossip.membership.roster import read_records
from moniqua.gossip.rehearsal import rehearse
from moniqua.job.create import create_job
from moniqua.status import NodeStatus
from moniqua.store.checkpoints import Checkpoints
from moniqua.store.folder import StateFolder
from moniqua.store.jobs import export_stored
from moniqua.training.inference import Predictor
from moniqua.training.weights import read_weights
from testbed.network import Network

T = TypeVar("T")
Argument = str | int | Path
ROOT = Path(__file__).parents[1]
FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
TRAINING_IMAGES = FASHION_MNIST / "train-images-idx3-ubyte.gz"
ENDLESS = 10_000_000  # steps
MONIQUA = (sys.executable, "-m", "moniqua_cli")
_AFFLICTED = (sys.executable, "-m", "testbed.afflicted")


def until(condition: Callable[[], T], seconds: float = 90, pause: float = 0.05) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"still false after {seconds} s")
        time.sleep(pause)
    return result


def free_address() -> str:
    """It stays bound, so the system gives its port to nobody else. A daemon may still listen there."""
    claim = socket.socket()
    atexit.register(claim.close)
    claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    claim.bind(("", 0))
    return f"127.0.0.1:{claim.getsockname()[1]}"


def weights_of(model: bytes) -> np.ndarray:
    return read_weights(onnx.load_from_string(model))[1]


class Daemon:
    def __init__(self, lab: "Lab", name: str, host: int | None, command: list[str], env: dict[str, str]):
        self.name, self.host, self.state = name, host, lab.folder / name
        self.command, self.env, self._lab = command, env, lab
        self._log = lab.folder / f"{name}.log"
        self.launch()

    def launch(self) -> None:
        with self._log.open("ab") as log:
            self._log_start = log.tell()
            self.process = self._lab.spawn(self.command, self.host, self.env, stdout=log, stderr=log)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def stop(self) -> int:
        self.process.terminate()
        return self.process.wait(60)

    def hold_at(self, steps: int) -> None:
        """Let it take no more than so many steps of its own. It goes on mixing."""
        write_atomically(Path(self.env["FAULT_HOLD"]), b"%d" % steps)

    def saved_steps(self) -> int:
        """The fleet's steps in its newest checkpoint."""
        store = Checkpoints(self.state)
        checkpoint = next((store.load(job) for job in store.jobs()), None)
        return int(read_records(checkpoint.roster)["steps"].sum()) if checkpoint else 0

    @property
    def peak_mib(self) -> int:
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) // 1024

    @property
    def log(self) -> str:
        """Of the latest launch."""
        return self._log.read_bytes()[self._log_start :].decode()

    @property
    def address(self) -> str:
        if self.host is not None:
            return f"{self._lab.network.address(self.host)}:{DEFAULT_PORT}"
        self.status()
        return StateFolder(self.state).address()

    def client(self) -> Client:
        self.status()
        return Client.of_state(self.state)

    def status(self) -> NodeStatus:
        return until(self._try_status)

    def wait(self, condition: Callable[[NodeStatus], object], seconds: float = 90) -> NodeStatus:
        return until(lambda: condition(status := self.status()) and status, seconds, pause=0.1)

    def reach(self, state: str, seconds: float = 90) -> NodeStatus:
        return self.wait(lambda status: status.state == state, seconds)

    def advance(self, steps: int = 20, seconds: float = 90) -> NodeStatus:
        """Wait until it has taken more steps of its own and completed an exchange."""
        before = self.reach("training", seconds)
        return self.wait(
            lambda now: now.steps >= before.steps + steps and now.exchanges > before.exchanges, seconds
        )

    def neighbours(self) -> set[str]:
        return {peer.name for peer in self.status().peers if peer.alive}

    def run(self, *arguments: Argument) -> str:
        """The output of a command, given on this daemon's device."""
        command = [*MONIQUA, *arguments, "--state", self.state]
        process = self._lab.spawn(command, self.host, stdout=subprocess.PIPE, text=True)
        output = process.communicate(timeout=120)[0]
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, process.args)
        return output

    def export(self, own: bool = False) -> bytes:
        if self.process.poll() is not None:
            return export_stored(self.state)[0]
        if self.host is None:
            with self.client() as client:
                return client.export(own=own)
        self.run("export", "-o", path := self.state.with_suffix(".onnx"), *["--own"] * own)
        return path.read_bytes()

    def _try_status(self) -> NodeStatus | None:
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.name} exited with {self.process.returncode}:\n{self.log}")
        if self.host is not None:
            return self._lab.probe(self.host, self.state)
        try:
            with Client.of_state(self.state) as client:
                return client.status()
        except (NotRunningError, UnreachableError):
            return None


class Lab:
    """Leaving the context kills whatever it started."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.job = folder, folder / "job"
        self.network: Network | None = None
        self.train, self.test = write_digits(folder)
        self._cleanup = ExitStack()
        self._probes: dict[int, subprocess.Popen[str]] = {}
        rehearse()  # compile once, and not in every daemon

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def build_network(self, hosts: int, rate: str | None = None, delay_ms: float = 0) -> Network:
        self.network = self._cleanup.enter_context(Network(hosts, rate, delay_ms))
        return self.network

    def make_job(self, *changes: str, steps: int = ENDLESS, model: str = "mlp:64", name: str = "job") -> Path:
        if steps == ENDLESS:  # the warm-up is a share of the job
            changes = ("training.warmup=0.00001", *changes)
        create_job(self.folder / name, model, [self.train], steps=steps, changes=changes)
        return self.folder / name

    def spawn(
        self, command: Sequence[Argument], host: int | None = None, env: Mapping[str, str] = {}, **streams
    ) -> subprocess.Popen:
        argv = [*map(str, command)]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MONIQUA_")}
        environment.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        process = subprocess.Popen(
            argv if host is None else self.network.command(host, argv),
            env=environment | dict(env),
            cwd=ROOT,
            **{"stdin": subprocess.DEVNULL, **streams},
        )
        self._cleanup.enter_context(process)
        self._cleanup.callback(process.kill)
        return process

    def start(
        self,
        name: str,
        *extra: Argument,
        peers: Iterable[Daemon | str] = (),
        host: int | None = None,
        job: bool = True,
        data: bool = True,
        step_seconds: float = 0.01,
        hold_at: int | None = None,
        env: Mapping[str, str] = {},
        wrapper: Sequence[Argument] = (),
    ) -> Daemon:
        """`extra` comes last, so it overrides any option. Slow steps leave the cores to other daemons."""
        faults = {"FAULT_STEP_SECONDS": str(step_seconds), **env}
        if hold_at is not None:
            (limit := self.folder / f"{name}.hold").write_text(str(hold_at))
            faults["FAULT_HOLD"] = str(limit)
        program = _AFFLICTED if step_seconds or hold_at is not None else MONIQUA
        command = [*wrapper, *program, "start", "--name", name, "--state", self.folder / name, "--threads", 1]
        command += ["--job", self.job] if job else ["--token-file", self.job / "token"]
        command += ["--data", self.train] if data else ["--no-data"]
        command += ["--listen", "127.0.0.1:0"] if host is None else []
        command += [f"--peers={peer if isinstance(peer, str) else peer.address}" for peer in peers]
        return Daemon(self, name, host, [*command, *extra], faults)

    def fleet(self, nodes: int, *extra: Argument, split: str = "iid", **options) -> list[Daemon]:
        """Started at once, all with the same list of peers. With a network, node i is on host i."""
        hosted = self.network is not None
        addresses = [self.network.address(i) if hosted else free_address() for i in range(nodes)]
        return [
            self.start(
                f"n{i}",
                *(() if hosted else ("--listen", addresses[i])),
                *("--shard", f"{i}/{nodes}:{split}", *extra),
                peers=addresses,
                host=i if hosted else None,
                **options,
            )
            for i in range(nodes)
        ]

    def accuracy(self, model: bytes) -> float:
        parsed = onnx.load_from_string(model)
        with np.load(self.test) as digits:
            scores = Predictor(parsed, 1).run({parsed.graph.input[0].name: digits["x"].astype(np.float32)})
            return float((scores.argmax(1) == digits["y"]).mean())

    def probe(self, host: int, state: Path) -> NodeStatus | None:
        if host not in self._probes:
            command = [sys.executable, "-m", "testbed.probe"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            self._probes[host] = self.spawn(command, host, **pipes)
        probe = self._probes[host]
        print(state, file=probe.stdin, flush=True)
        return pickle.loads(bytes.fromhex(probe.stdout.readline()))


def release(daemons: Iterable[Daemon]) -> None:
    for daemon in daemons:
        Path(daemon.env["FAULT_HOLD"]).unlink()


def stand_at(daemons: Sequence[Daemon], steps: int) -> None:
    """Wait until all are linked to each other, and each has taken so many steps of its own."""
    until(
        lambda: _all_linked(nodes := _statuses(daemons)) and min(n.steps for n in nodes) >= steps, pause=0.2
    )


def finish(daemons: Sequence[Daemon], seconds: float = 120) -> None:
    until(lambda: all(daemon.status().state == "done" for daemon in daemons), seconds, pause=0.2)


def one_model(daemons: Sequence[Daemon]) -> bool:
    """Whether all are done, linked to each other, and count the same steps."""
    nodes = _statuses(daemons)
    ends = {(node.state, node.fleet_steps) for node in nodes}
    return _all_linked(nodes) and ends == {("done", nodes[0].fleet_steps)}


def result(daemons: Sequence[Daemon], seconds: float = 180) -> bytes:
    """Wait until all are done with one export that lacks no data, and return it."""

    def exported() -> bytes | None:
        if not one_model(daemons) or any(node.lacks for node in _statuses(daemons)):
            return None
        models = {daemon.export() for daemon in daemons}
        return models.pop() if len(models) == 1 else None

    return until(exported, seconds, pause=0.3)


def hold_for(present: Sequence[Daemon], absent: Sequence[Daemon]) -> None:
    """Wait until those present hold, and say for whom."""

    def names_them(status: NodeStatus) -> bool:
        assert status.state != "done" or status.fleet_steps < status.total_steps
        said = " ".join(text for text in status.warnings if text.startswith("Holding for"))
        return status.holding and all(f"{daemon.name} (" in said for daemon in absent)

    for daemon in present:
        assert set(daemon.wait(names_them).missing) == {daemon.name for daemon in absent}


def _statuses(daemons: Sequence[Daemon]) -> list[NodeStatus]:
    return [daemon.status() for daemon in daemons]


def _all_linked(nodes: Sequence[NodeStatus]) -> bool:
    return all(sum(peer.alive for peer in node.peers) == len(nodes) - 1 for node in nodes)
