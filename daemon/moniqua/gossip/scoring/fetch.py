"""How a node gets a kept model that it lacks."""

from math import inf
from random import Random

import numpy as np

from moniqua.gossip.exchange.broker import Broker
from moniqua.gossip.exchange.exchange import Exchange
from moniqua.gossip.exchange.transfers import EXACT_BITS_BY_TRY
from moniqua.gossip.link import Link, Links
from moniqua.gossip.scoring.models import Model, digest_of

_FIRST_WAIT, _LONGEST_WAIT = 0.05, 10.0  # These seconds bound the wait after every neighbour has refused.
_PATIENCE = 20.0  # If none has served the model for this many seconds, then nobody in reach holds it.


class Fetch:
    """Copies one model bit for bit, from whichever neighbour holds it."""

    def __init__(self, near: Model, links: Links, broker: Broker, rng: Random, now: float) -> None:
        """`near` has the wanted digest, and values that are close to the wanted ones and are overwritten."""
        self.digest, self._near, self._links, self._broker, self._rng = near.digest, near, links, broker, rng
        self._copy: Exchange | None = None
        self._asked: set[Link] = set()
        self._tries, self._wait, self._retry_at, self._served_at = 0, _FIRST_WAIT, -inf, now

    def is_hopeless(self, now: float) -> bool:
        return now - self._served_at > _PATIENCE

    def advance(self, now: float) -> Model | None:
        broker, values = self._broker, self._near.values
        if copy := self._copy:
            self._served_at = now if copy.transfer.moves and self._tries < 9 else self._served_at
            if broker.is_running(copy):
                return None
            self._copy, self._tries = None, self._tries + copy.finished
            if copy.finished and digest_of(values) == self.digest and np.isfinite(values).all():
                return self._near
        if now < self._retry_at:
            return None
        if not (left := [link for link in self._links.greeted if link not in self._asked]):
            self._asked, self._retry_at = set(), now + self._wait
            self._wait = min(2 * self._wait, _LONGEST_WAIT)
            return None
        self._asked.add(link := self._rng.choice(left))
        bits = EXACT_BITS_BY_TRY[min(self._tries, len(EXACT_BITS_BY_TRY) - 1)]
        self._copy = broker.copy_exactly(link, bits, now, self.digest, values)
        return None

    def cancel(self) -> None:
        if self._copy:
            self._broker.drop(self._copy)
