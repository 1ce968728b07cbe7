"""Calls that every living node answers.

They travel over links, so they reach nodes that cannot be dialled.
"""

from dataclasses import dataclass, field

from moniqua.errors import PeerError
from moniqua.gossip.link import Link, Links
from moniqua.gossip.membership.roster import MAX_NODES
from moniqua.v1.control_pb2 import Action
from moniqua.v1.peer_pb2 import Answer, Call, Frame

_REMEMBERED_SECONDS, _EVALUATION_SECONDS = 30.0, 86_400.0  # A file may be long on its way.
MAX_CALLS = 1000  # Peers' calls past this many in that time are ignored.


@dataclass
class _Seen:
    until: float
    parent: Link | None  # It is None on the node that was asked.
    answered: set[int] = field(default_factory=set)


class Calls:
    """Floods each call once over every link, and sends the answers back the way that the call came."""

    def __init__(self, links: Links) -> None:
        self._links = links
        self._seen: dict[int, _Seen] = {}

    def spread(self, call: Call, parent: Link | None, now: float) -> bool:
        """Returns whether the call is new here, so that this node should act on it."""
        if call.action not in Action.values():
            raise PeerError("sent an unknown command")
        self._seen = {number: seen for number, seen in self._seen.items() if seen.until >= now}
        if call.id in self._seen or (parent and len(self._seen) >= MAX_CALLS):
            return False
        lasts = _EVALUATION_SECONDS if call.action == Action.EVALUATE else _REMEMBERED_SECONDS
        self._seen[call.id] = _Seen(now + lasts, parent)
        for link in self._links.greeted:
            if link is not parent:
                link.send(Frame(call=call))
        return True

    def knows(self, call: Call) -> bool:
        return call.id in self._seen

    def route(self, answer: Answer) -> bool:
        """Returns whether the answer is a new one to a call that began here."""
        seen = self._seen.get(answer.id)
        if seen is None or answer.status.id in seen.answered or len(seen.answered) >= MAX_NODES:
            return False
        seen.answered.add(answer.status.id)
        if seen.parent:
            seen.parent.send(Frame(answer=answer))
        return seen.parent is None
