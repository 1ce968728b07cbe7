"""How a node that is new or far behind takes a neighbour's weights."""

from math import isfinite

from moniqua.errors import PeerError
from moniqua.gossip.exchange.broker import Broker
from moniqua.gossip.exchange.exchange import Exchange
from moniqua.gossip.link import SILENCE, Link
from moniqua.gossip.weights import Weights
from moniqua.v1.peer_pb2 import News

# A copy leaves about 1% of the gap. If the gap was over this many times the distance that training has
# moved the model, that is too much, and the node copies again.
_FAR = 4.0
_DONOR_SECONDS = 3 * SILENCE  # A donor may keep this node waiting for so long.


class Adoption:
    """Copies from one donor until the weights are the donor's. Until then they are nobody's to use."""

    def __init__(self, donor: Link, news: News, weights: Weights, broker: Broker, now: float) -> None:
        self.donor, self._weights, self._broker = donor, weights, broker
        self.news = news  # The donor's latest news will replace this node's counts of steps.
        self.moved = False
        self._served_at = now
        weights.rejoin()
        weights.measure()
        self._before = weights.sketch

    def hear(self, news: News) -> None:
        self.news = news

    def keep_copying(self, now: float) -> bool:
        """Returns whether the donor is still worth waiting for."""
        partner = self._broker.partner(self.donor)
        if partner.running:
            return True
        if now - self._served_at > _DONOR_SECONDS:
            return False
        if partner.free_at <= now:
            self._broker.copy(self.donor, now)
        return True

    def completed_by(self, copy: Exchange, now: float) -> bool:
        """Take note of a copy that has ended, well or badly. Returns whether no other is needed."""
        if copy.transfer.moves:
            self.moved, self._served_at = True, now
        if not copy.finished or self.donor.closed:
            return False
        self._weights.measure()
        if not isfinite(self._weights.travelled):
            raise PeerError("holds weights that have exploded")
        before, self._before = self._before, self._weights.sketch
        return self._weights.gap_to(before) <= _FAR
