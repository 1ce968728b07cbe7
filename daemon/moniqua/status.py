"""A node's status and past, as plain typed values. The fields are those of control.proto."""

from dataclasses import dataclass, field, fields
from math import isfinite
from typing import Any

from google.protobuf.message import Message

from moniqua.v1 import control_pb2 as pb

FORMAT = 1  # of these values as JSON. Fields may be added; it rises when one goes or changes its meaning
STATES = ("joining", "training", "paused", "settling", "done", "failed")
BUSY_STATES = ("training", "settling")


@dataclass(frozen=True)
class PeerStatus:
    id: str
    name: str
    address: str
    alive: bool
    exchanges: int
    state: str  # a node's, or down
    bytes_sent: int
    bytes_received: int
    gap: float | None  # between the two models, over the distance that training has moved them
    seconds_since_exchange: float | None


@dataclass(frozen=True)
class NodeStatus:
    id: str  # 16 hex digits, all zero until the node has its job. Names need not differ, but ids do
    name: str
    address: str
    state: str  # one of STATES
    provider: str
    steps: int
    fleet_steps: int
    total_steps: int
    samples: int  # in this node's training data
    loss: float | None
    accuracy: float | None  # on held-out data only
    exchanges: int
    bytes_sent: int
    bytes_received: int
    float32_bytes: int
    seconds_left: float | None
    transfer_share: float | None
    peers: list[PeerStatus]
    warnings: list[str]
    warning_codes: list[str] = field(default_factory=list)  # There is one `errors.Code` for each warning.

    @classmethod
    def of(cls, message: pb.NodeStatus) -> "NodeStatus":
        peers = [PeerStatus(**_values(PeerStatus, peer)) for peer in message.peers]
        values = _values(cls, message)
        values.update(peers=peers, warnings=list(message.warnings), warning_codes=list(message.warning_codes))
        return cls(**values)

    @property
    def gap(self) -> float | None:
        """The widest to a neighbour."""
        return max((peer.gap for peer in self.peers if peer.gap is not None), default=None)


@dataclass(frozen=True)
class HistoryRow:
    time: float  # Unix, by the device's clock
    seconds: float  # spent training and settling, over all runs
    state: str
    steps: int
    fleet_steps: int
    loss: float | None
    accuracy: float | None
    gap: float | None
    bytes_sent: int  # over all runs, unlike a status's
    bytes_received: int

    @classmethod
    def of(cls, message: pb.HistoryRow) -> "HistoryRow":
        return cls(**_values(cls, message))


def step_of_total(node: NodeStatus) -> str:
    return f"step {node.fleet_steps:,} of {node.total_steps:,}"


def _values(kind: type[NodeStatus | PeerStatus | HistoryRow], message: Message) -> dict[str, Any]:
    values = {each.name: getattr(message, each.name) for each in fields(kind)}
    for name, value in values.items():
        if name == "id":  # JavaScript's numbers cannot hold 64 bits
            values[name] = f"{value:016x}"
        elif isinstance(value, float):
            absent = message.DESCRIPTOR.fields_by_name[name].has_presence and not message.HasField(name)
            values[name] = None if absent or not isfinite(value) else value
    return values
