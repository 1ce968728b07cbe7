"""Whom a node dials, and which links it lets go.

On "random" each node keeps a few links that it dialled, which connects a fleet of any size. Its first links
go to its peers' peers, so it draws some again some log n times over, each time from farther off:
that keeps paths short. It also keeps trying addresses whose nodes it does not hear of, and that is what
heals a partition.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from math import inf, log2
from random import Random

from moniqua._util.addresses import is_loopback, split_address
from moniqua.gossip.link import Link
from moniqua.v1.peer_pb2 import Contact

OUTBOUND = 4
MAX_LINKS = 12
MAX_HUB_LINKS = 64  # for a node without data, and for "static", where the user chose the links
MAX_TARGETS = 1024
MAX_CONTACTS = 8  # in one message
_LISTED_RETRY, _LEARNED_RETRY = 4.0, 30.0  # seconds, at most
_REDRAWS = 3  # for each doubling of the fleet
_NEWEST = 16  # addresses to draw from: those learned last are the farthest away
_PASSING = 5.0  # seconds within which a ring lets go of a link that it does not need
_SEARCH_SECONDS = 3.0  # between tries at lost nodes, once there are links enough


@dataclass
class Target:
    loopback: bool = False
    listed: bool = False  # by the user, and not learned from a peer
    id: int = 0  # of the node last found there
    dialling: bool = False
    failures: int = 0
    retry_at: float = -inf
    problem: str = ""


class Overlay:
    def __init__(self, topology: str, hub: bool, links: list[Link], rng: Random) -> None:
        self._topology, self._links, self._rng = topology, links, rng
        self._limit = MAX_HUB_LINKS if hub or topology == "static" else MAX_LINKS
        self._search_at = -inf
        self._redraws = 0
        self._names: dict[str, set[str]] = {}
        self.targets: dict[str, Target] = {}
        self.passed_over: set[int] = set()  # living nodes that do not mix, around which a ring closes

    def _ring(self, own: int, alive: set[int]) -> set[int]:
        return _ring_neighbours(own, alive - self.passed_over)

    def resolve(self, name: str, addresses: Iterable[str]) -> None:
        """Say what a name in the user's list stands for now."""
        before, self._names[name] = self._names.get(name, set()), set(addresses)
        for address in before.difference(*self._names.values()):
            self.targets.pop(address, None)
        for address in sorted(self._names[name]):
            self.targets.setdefault(address, _target(address)).listed = True

    def learn(self, node: int, address: str) -> None:
        if address not in self.targets:
            if self._topology == "static":
                return
            if len(self.targets) >= MAX_TARGETS:
                worst = max(
                    self.targets, key=lambda a: (not self.targets[a].listed, self.targets[a].failures)
                )
                if self.targets[worst].listed or not self.targets[worst].failures:
                    return
                del self.targets[worst]
            self.targets[address] = _target(address)
        self.targets[address].id = node

    def contacts_for(self, link: Link, alive: set[int]) -> list[Contact]:
        """A few living nodes that this neighbour has not been told of, its own ring neighbours among them."""
        known = {t.id: a for a, t in self.targets.items() if t.id in alive and t.id not in link.contacts}
        known.pop(link.id, None)
        drawn = self._rng.sample(sorted(known), min(len(known), MAX_CONTACTS - 2))
        chosen = sorted({*_ring_neighbours(link.id, known), *drawn})
        link.contacts.update(chosen)
        if chosen and not is_loopback(link.host):  # to which a loopback address means another machine
            chosen = [node for node in chosen if not self.targets[known[node]].loopback]
        return [Contact(id=node, address=known[node]) for node in chosen]

    def to_dial(self, own: int, alive: set[int], now: float) -> list[str]:
        greeted = [link for link in self._links if link.id]
        pending = [target for target in self.targets.values() if target.dialling]
        count = self._shortfall(greeted, len(alive)) - len(pending)
        if count <= 0 and now < self._search_at:
            return []
        taken = {own, *(link.id for link in greeted), *(target.id for target in pending)} - {0}
        ready = [
            address
            for address, target in self.targets.items()
            if not (target.dialling or target.retry_at > now or target.id in taken)
        ]
        suitable = ready
        if self._topology == "ring" and greeted:
            wanted = self._ring(own, alive)
            suitable = [address for address in ready if self.targets[address].id in wanted]
        elif self._topology == "random" and greeted:
            suitable = ready[-_NEWEST:]
        chosen = self._draw(suitable, count)
        if now >= self._search_at:
            self._search_at = now + _SEARCH_SECONDS
            chosen += self._draw([a for a in ready if self.targets[a].id not in alive and a not in chosen], 1)
        for address in chosen:
            self.targets[address].dialling = True
        return chosen

    def _shortfall(self, greeted: list[Link], living: int) -> int:
        """How many dials may be under way."""
        room = self._limit - len(greeted)
        if self._topology != "random":
            return room
        if not greeted:  # dials to dead devices hang, and must not keep a lone node from the living
            return OUTBOUND + min(sum(target.dialling for target in self.targets.values()), 2 * OUTBOUND)
        missing = OUTBOUND - sum(bool(link.dialled) for link in greeted)
        if self._redraws < _REDRAWS * log2(living / MAX_LINKS):
            self._redraws += 1
            missing += OUTBOUND // 2  # `surplus` then lets the oldest go
        return min(missing, room)

    def _draw(self, addresses: list[str], count: int) -> list[str]:
        """At random, and first those that have not failed."""
        if count <= 0:
            return []
        return sorted(addresses, key=lambda a: (self.targets[a].failures > 0, self._rng.random()))[:count]

    def edges(self, own: int, alive: set[int], now: float) -> list[Link]:
        """The links of the graph that lockstep runs on. One that is only passing must not disturb it."""
        return [
            link
            for link in self._links
            if link.mixes
            and (
                self._topology != "ring" or now - link.greeted > _PASSING or link.id in self._ring(own, alive)
            )
        ]

    def wired(self, own: int, alive: set[int]) -> bool:
        """Whether a ring or a static graph has exactly its links here, and their far ends know it."""
        if any(target.dialling for target in self.targets.values()) or not all(k.degree for k in self._links):
            return False
        linked = {link.id for link in self._links}
        if self._topology == "ring":
            return linked == self._ring(own, alive)
        found = [{self.targets[address].id for address in addresses} for addresses in self._names.values()]
        return all(ids & {own, *linked} for ids in found)

    def reached(self, address: str, node: int) -> None:
        if target := self.targets.get(address):
            target.id, target.dialling, target.failures, target.problem = node, False, 0, ""

    def failed(self, address: str, problem: str, now: float) -> None:
        if target := self.targets.get(address):
            target.dialling, target.problem = False, problem
            target.failures += 1
            linked = any(link.id for link in self._links)
            longest = _LEARNED_RETRY if linked and not target.listed else _LISTED_RETRY
            wait = min(0.1 * 2 ** min(target.failures, 10), longest)
            target.retry_at = now + wait * self._rng.uniform(0.5, 1)

    def rest(self, node: int, until: float) -> None:
        for target in self.targets.values():
            if target.id == node:
                target.retry_at = max(target.retry_at, until)

    def hurry(self, until: float) -> None:
        for target in self.targets.values():
            target.retry_at = min(target.retry_at, until)

    def surplus(self, own: int, alive: set[int]) -> Link | None:
        """A link to let go, if there are too many. Its far end keeps others wherever that can be helped."""
        greeted = [link for link in self._links if link.id and not link.donating]
        dialled = [link for link in greeted if link.dialled and link.degree > 1]
        if len(greeted) > self._limit:
            spare = max(greeted, key=lambda link: (link.degree, self._rng.random()))
            if spare.degree > 1 or len(greeted) > MAX_HUB_LINKS:
                return spare
        if self._topology == "random" and len(dialled) > OUTBOUND:
            return dialled[0]
        if self._topology == "ring" and (wanted := self._ring(own, alive)) <= {k.id for k in greeted}:
            return next((link for link in dialled if link.id not in wanted), None)
        return None


def _target(address: str) -> Target:
    return Target(is_loopback(split_address(address)[0]))


def _ring_neighbours(node: int, others: Iterable[int]) -> set[int]:
    ahead = [(other - node) % (1 << 64) for other in others if other != node]
    return {(node + pick(ahead)) % (1 << 64) for pick in (min, max)} if ahead else set()
