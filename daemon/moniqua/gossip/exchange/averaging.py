"""Averages a copy of a node's weights with each neighbour's, for an export. No live weight moves."""

from moniqua._util.arrays import Floats
from moniqua.gossip.exchange.broker import Broker
from moniqua.gossip.exchange.exchange import Exchange
from moniqua.gossip.link import Link

_TRIES, _RETRY_SECONDS = 20, 0.25  # A neighbour may be busy serving other copies.


class NeighbourAverage:
    """Keeps a running mean, and copies from one neighbour at a time."""

    def __init__(self, own: Floats, own_counts: bool, links: list[Link]) -> None:
        self._mean, self._count, self._links = own, int(own_counts), links
        self._copy: Exchange | None = None
        self._tries, self._retry_at = 0, 0.0

    @property
    def result(self) -> Floats | None:
        return self._mean if self._count else None

    def advance(self, broker: Broker, now: float) -> bool:
        """Returns whether every neighbour has had its turn."""
        if copy := self._copy:
            if broker.is_running(copy):
                return False
            counts = copy.finished or bool(copy.transfer.moves and self._count)
            self._copy, self._count = None, self._count + counts
            self._tries, self._retry_at = (_TRIES, now) if counts else (self._tries + 1, now + _RETRY_SECONDS)
        while self._links and (self._tries >= _TRIES or self._links[0].closed or not self._links[0].mixes):
            self._links, self._tries = self._links[1:], 0
        if self._links and now >= self._retry_at:
            self._copy = broker.copy(self._links[0], now, 1 / (self._count + 1), self._mean)
        return not self._links
