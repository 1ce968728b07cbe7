"""The taking of one neighbour's weights, by a node that is fresh or stale."""

from math import isfinite

from moniqua.errors import PeerError
from moniqua.gossip.exchange.broker import Mixer
from moniqua.gossip.exchange.exchange import Exchange
from moniqua.gossip.link import SILENCE, Link
from moniqua.gossip.membership.beats import Beats
from moniqua.gossip.weights import Model
from moniqua.v1.peer_pb2 import News

# A copy leaves about 1% of the gap, which is too much after a gap this many times the training's own move.
_FAR = 4.0
_DONOR_SECONDS = 3 * SILENCE  # that a donor may keep this node waiting for a copy


class Adoption:
    def __init__(self, donor: Link, news: News, model: Model, mixer: Mixer, beats: Beats, now: float) -> None:
        self.donor = donor
        self.news = news  # the donor's latest, which replaces this node's count of steps
        self.moved = False
        self._model, self._mixer, self._beats = model, mixer, beats
        self._served = now  # when the donor last moved the weights, or was first asked
        beats.measure(now)
        self._before = model.sketch

    def keep_copying(self, now: float) -> bool:
        """Returns whether the donor is still worth waiting for."""
        if self.donor.exchanges:
            return True
        if now - self._served > _DONOR_SECONDS:
            return False
        if self.donor.free_at <= now:
            self._mixer.copy(self.donor, self._model.weights, 1, now)
        return True

    def completed_by(self, copy: Exchange, now: float) -> bool:
        """Take note of a copy that has ended, well or badly. Returns whether no other is needed."""
        if copy.trade.moves:
            self.moved, self._served = True, now
        if not copy.finished or self.donor.closed:
            return False
        self._beats.measure(now)
        if not isfinite(self._model.travelled):
            raise PeerError("holds weights that have exploded")
        before, self._before = self._before, self._model.sketch
        return self._model.gap_to(before) <= _FAR
