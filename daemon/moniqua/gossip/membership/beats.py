"""Beats show that a link is alive and time it. They also carry sketches, which give each neighbour's gap."""

from math import inf

from moniqua.codec.rounds import read_floats, write_floats
from moniqua.codec.sketch import SKETCH_SIZE
from moniqua.errors import PeerError
from moniqua.gossip.link import Link
from moniqua.gossip.membership.census import Standing
from moniqua.gossip.membership.roster import Phase
from moniqua.gossip.weights import Model
from moniqua.v1.peer_pb2 import Beat, Frame

_IDLE_SECONDS = 3.0
_SKETCH_RATE = 4e6  # values a second that a training node spends on sketches, which is about 1 ms


class Beats:
    def __init__(self, model: Model, standing: Standing, links: list[Link]) -> None:
        self._model, self._standing, self._links = model, standing, links
        self._progress = standing.progress
        self._measured = self._announced = -inf

    @property
    def _period(self) -> float:
        """Seconds between sketches, while training. Slow steps change them slowly."""
        return max(self._model.trained / _SKETCH_RATE, 1.5, min(20 * self._progress.step_seconds, 6))

    def measure(self, now: float) -> None:
        self._model.measure()
        self._measured = now
        if not self._progress.running:  # else the neighbours' sketches are out of date too
            for link in self._links:
                link.gap = None if link.sketch is None else self._model.gap_to(link.sketch)

    def announce(self, now: float) -> None:
        """Give every neighbour this node's phase and a fresh sketch."""
        self.measure(now)
        self._announced = now
        for link in self._links:
            if link.id:
                self.send(link, now)

    def tick(self, now: float) -> None:
        if self._progress.running and now - self._announced >= self._period:
            self.announce(now)
        for link in self._links:
            if link.id and now - link.beaten >= _IDLE_SECONDS:
                self.send(link, now)

    def send(self, link: Link, now: float, pong: bool = False) -> None:
        beat = Beat(pong=pong, phase=self._standing.phase, links=sum(bool(k.id) for k in self._links))
        if not pong and link.pinged is None:
            beat.ping, link.pinged = True, now
        if link.sent_sketch is not self._model.sketch:
            link.sent_sketch = self._model.sketch
            beat.sketch = write_floats(self._model.sketch)
        link.beaten = now
        link.outbox.append(Frame(beat=beat))

    def hear(self, link: Link, beat: Beat, now: float) -> None:
        if beat.phase >= Phase.GONE:
            raise PeerError("is in an unknown phase")
        link.phase, link.degree = Phase(beat.phase), beat.links
        if beat.pong and link.pinged is not None:
            link.time_round_trip(now - link.pinged)
            link.pinged = None
        if beat.sketch:
            link.sketch = read_floats(beat.sketch, SKETCH_SIZE)
            # Sketches compare fairly only when taken together. One taken in answer goes back in the pong
            # and no further, or on slow links each would set off the next.
            if self._progress.running and not beat.pong and now - self._measured > self._period / 8:
                self.measure(now)
            link.gap = self._model.gap_to(link.sketch)
        if beat.ping:
            self.send(link, now, pong=True)
