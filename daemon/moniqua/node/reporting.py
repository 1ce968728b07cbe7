"""Puts a running node's status together."""

from dataclasses import asdict

from moniqua.errors import Code, Problem
from moniqua.gossip.snapshot import Snapshot
from moniqua.node.assembly import Assembly
from moniqua.transport.switchboard import Switchboard
from moniqua.v1.control_pb2 import NodeStatus, PeerStatus


def describe(node: Assembly, board: Switchboard, now: Snapshot) -> NodeStatus:
    trainer = node.training.trainer if node.training else None
    status = NodeStatus(
        id=now.id,
        state=now.phase.label,
        provider=trainer.provider if trainer else "none",
        steps=now.steps,
        fleet_steps=now.fleet_steps,
        total_steps=now.total,
        samples=now.samples,
        loss=now.loss,
        accuracy=node.scorer.accuracy,
        exchanges=now.exchanges,
        bytes_sent=board.bytes_sent,
        bytes_received=board.bytes_received,
        float32_bytes=4 * now.values_exchanged,
        peers=[PeerStatus(**asdict(neighbour)) for neighbour in now.neighbours],
        seconds_left=now.seconds_left,
        transfer_share=trainer.transfer_share if trainer else None,
    )
    warn(status, warnings(node, now))
    return status


def warnings(node: Assembly, now: Snapshot) -> list[Problem]:
    found = [*node.autosave.warnings, *node.scorer.warnings, *now.warnings]
    if node.training and node.data:
        found += [
            Problem(Code.PROVIDER, text) for text in node.training.trainer.warnings
        ] + node.data.warnings
    return found


def warn(status: NodeStatus, problems: list[Problem]) -> None:
    status.warnings.extend(problem.text for problem in problems)
    status.warning_codes.extend(problem.code for problem in problems)
