"""Four nodes on Fashion-MNIST, unbroken and cut in two. Its 10,000 test images can show a point's change."""

import time

import onnx
from testbed.lab import Daemon, Lab, finish, result

from benchmarks.race import task
from moniqua.status import NodeStatus

_STEPS = 8000
_SPLIT_SECONDS = 12  # long enough for each half to drop the other


def _score(daemon: Daemon) -> float:
    return task.accuracy(onnx.load_from_string(daemon.export()))


def _begin(lab: Lab) -> list[Daemon]:
    lab.build_network(4)
    lab.train = task.TRAINING_IMAGES
    lab.make_job("gossip.min_nodes=4", model="mlp:128", steps=_STEPS)
    fleet = lab.fleet(4, split="dirichlet:1", step_seconds=0.025)
    fleet[0].wait(lambda status: status.fleet_steps > _STEPS / 4)
    return fleet


def _end(fleet: list[Daemon]) -> dict[str, object]:
    finish(fleet)
    return {"accuracy": [_score(daemon) for daemon in fleet], "fleet_steps": fleet[0].status().fleet_steps}


def unbroken(lab: Lab) -> dict[str, object]:
    return _end(_begin(lab))


def short_split(lab: Lab) -> dict[str, object]:
    fleet = _begin(lab)
    lab.network.partition({0, 1})
    time.sleep(_SPLIT_SECONDS)
    lab.network.heal()
    return _end(fleet)


def long_split(lab: Lab) -> dict[str, object]:
    """Healed once each half has finished, or holds for the other's data."""

    def has_stopped(status: NodeStatus) -> bool:
        return status.state == "done" or any("no device here covers." in text for text in status.warnings)

    fleet = _begin(lab)
    lab.network.partition({0, 1})
    states = [daemon.wait(has_stopped, 300).state for daemon in fleet[::2]]
    halves = [_score(fleet[0]), _score(fleet[2])]
    lab.network.heal()
    result(fleet, 300)
    return {"halves": halves, "states_of_halves": states, **_end(fleet)}
