"""Summaries of a fleet's statuses, and polling for them."""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from moniqua._util.text import some_of
from moniqua.api.client import Client
from moniqua.errors import MoniquaError
from moniqua.status import NodeStatus, PeerStatus

T = TypeVar("T")


def by_name(node: NodeStatus | PeerStatus) -> list[str]:
    """A key that sorts pi2 before pi10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), text) for text in (node.name, node.address)]


def absent(nodes: Sequence[NodeStatus]) -> list[PeerStatus]:
    """Nodes that others know of and that gave no answer, each as one of its neighbours sees it."""
    peers = sorted((peer for node in nodes for peer in node.peers), key=lambda peer: peer.alive)
    answered = {node.id for node in nodes}
    # A device that has lost its state folder comes back at its old address with a new id.
    taken = {peer.address for peer in peers if peer.alive and peer.address}
    found = {p.id: p for p in peers if p.id not in answered and (p.alive or p.address not in taken)}
    return sorted(found.values(), key=by_name)


def grouped_warnings(nodes: Sequence[NodeStatus]) -> list[tuple[str, str]]:
    """Pairs of node names and a warning, with each distinct warning listed once."""
    sources: dict[str, list[str]] = {}
    for node in nodes:
        for warning in node.warnings:
            sources.setdefault(warning, []).append(node.name)
    return [(some_of(names), warning) for warning, names in sources.items()]


def poll_seconds(nodes: int) -> float:
    """The time between polls. A node's answer is about 700 bytes, so polling costs about 60 kbit/s."""
    return max(1.0, nodes / 10)


def follow(
    connect: Callable[[], Client], ask: Callable[[Client], T]
) -> Generator[T | MoniquaError, None, None]:
    """Yield a fresh answer or an error each time. It reconnects, even to a daemon on a new port."""
    while True:
        try:
            with connect() as client:
                while True:
                    yield ask(client)
        except MoniquaError as error:
            yield error
