"""One run of Moniqua, through its command line."""

import csv
import sys
from dataclasses import replace
from pathlib import Path

import onnx
from testbed.network import Network

import moniqua
from benchmarks.race import task
from benchmarks.race.fleet import supervise
from benchmarks.race.runs import Point, RaceError, Result, Run

PORT = 7450

History = list[dict[str, str]]


def _history(state: Path) -> History:
    path = state / "history.csv"
    text = path.read_text() if path.exists() else ""
    return list(csv.DictReader(text.splitlines()[: text.count("\n")]))  # a row may be half written


def _first_time(histories: list[History], state: str) -> float | None:
    return min(
        (float(row["time"]) for rows in histories for row in rows if row["state"] == state), default=None
    )


def _done_time(rows: History) -> float:
    """When a node became done for good: a peer that disagrees can reopen settling."""
    last_busy = max(at for at, row in enumerate(rows) if row["state"] in ("joining", "training", "settling"))
    if last_busy + 1 == len(rows) or rows[last_busy + 1]["state"] != "done":
        raise RaceError(f"a node exited in the state {rows[-1]['state']!r}")
    return float(rows[last_busy + 1]["time"])


def _step_rate(rows: History) -> float:
    training = [at for at, row in enumerate(rows) if row["state"] == "training"]
    if not training:
        return 0
    first, last = rows[training[0]], rows[min(training[-1] + 1, len(rows) - 1)]
    seconds = float(last["time"]) - float(first["time"])
    return round((int(last["steps"]) - int(first["steps"])) / seconds, 1) if seconds else 0


def _command(run: Run, network: Network, job: Path, state: Path, node: int) -> list[str | Path]:
    course = run.course
    addresses = [f"{network.address(host)}:{PORT}" for host in range(course.nodes)]
    program: list[str | Path] = [task.PROGRAM]
    if course.slow > 1 and node == course.nodes - 1:
        program = [sys.executable, "-m", "benchmarks.race.slow", str(course.slow)]
    return [
        *program,
        *("start", "--job", job, "--state", state, "--threads", "1", "--exit-when-done"),
        *("--data", task.TRAINING_IMAGES, "--shard", f"{node}/{course.nodes}:{course.split}"),
        *("--listen", addresses[node], "--peers", ",".join(addresses[:node] + addresses[node + 1 :])),
    ]


def race(run: Run, folder: Path) -> Result:
    result, model = train(run, task.make_job(folder, run, run.settings), folder)
    if model is None:
        return result
    accuracy = task.accuracy(model)
    return replace(result, accuracy=accuracy, curve=[Point(result.seconds, result.megabytes, accuracy)])


def train(run: Run, job: Path, folder: Path) -> tuple[Result, onnx.ModelProto | None]:
    """What the job cost, and the first node's export, which is not scored. A capped run has no export."""
    course = run.course
    network = Network(course.nodes, course.rate, course.delay_ms)
    states = [folder / f"state-{node}" for node in range(course.nodes)]
    commands = [_command(run, network, job, state, node) for node, state in enumerate(states)]
    usage = supervise(
        run, network, commands, folder, lambda: _first_time([*map(_history, states)], "training")
    )
    histories = [_history(state) for state in states]
    seconds, settling, same, model = usage.seconds, None, None, None
    if not usage.capped:
        done = max(map(_done_time, histories))
        seconds = round(done - usage.started, 2)
        settling = round(done - (_first_time(histories, "settling") or done), 2)
        exported = moniqua.export(state=states[0])
        same = all(moniqua.export(state=state) == exported for state in states[1:])
        model = onnx.load_from_string(exported)
    result = Result(
        accuracy=None,
        seconds=seconds,
        megabytes=usage.megabytes(),
        capped=usage.capped,
        peak_mib=usage.peak_kib // 1024,
        cpu_seconds=usage.cpu_seconds,
        step_rates=[_step_rate(rows) for rows in histories],
        settling_seconds=settling,
        same_exports=same,
    )
    return result, model
