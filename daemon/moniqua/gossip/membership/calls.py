"""Commands for the whole fleet. They travel over the links, so they reach nodes that cannot be dialled."""

from collections.abc import Callable
from dataclasses import dataclass, field

from moniqua.errors import PeerError
from moniqua.gossip.link import Link
from moniqua.gossip.membership.roster import MAX_NODES
from moniqua.v1.control_pb2 import Action, NodeStatus
from moniqua.v1.peer_pb2 import Answer, Call, Frame

_REMEMBERED = 30.0  # seconds
MAX_CALLS = 1000  # in that time; more are ignored


@dataclass
class _Seen:
    at: float
    parent: Link | None  # None on the node that was asked
    answered: set[int] = field(default_factory=set)


class Calls:
    def __init__(self, links: list[Link], act: Callable[[Action.ValueType], NodeStatus]) -> None:
        self._links, self._act = links, act
        self._seen: dict[int, _Seen] = {}
        self.answers: dict[int, list[NodeStatus]] = {}  # of calls made here, until the caller takes them

    def receive(self, call: Call, parent: Link | None, now: float) -> None:
        if call.action not in Action.values():
            raise PeerError("sent an unknown command")
        while self._seen and next(iter(self._seen.values())).at < now - _REMEMBERED:
            del self._seen[next(iter(self._seen))]
        if call.id in self._seen or (parent and len(self._seen) >= MAX_CALLS):
            return
        self._seen[call.id] = _Seen(now, parent)
        for link in self._links:
            if link.id and link is not parent:
                link.outbox.append(Frame(call=call))
        if parent is None:
            self.answers[call.id] = []
        self.answer(Answer(id=call.id, status=self._act(call.action)))

    def answer(self, answer: Answer) -> None:
        seen = self._seen.get(answer.id)
        if seen is None or answer.status.id in seen.answered or len(seen.answered) >= MAX_NODES:
            return
        seen.answered.add(answer.status.id)
        if seen.parent is None:
            self.answers.get(answer.id, []).append(answer.status)
        elif not seen.parent.closed:
            seen.parent.outbox.append(Frame(answer=answer))
