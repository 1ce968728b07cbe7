"""One node's part in the fleet. The caller brings it links, frames and the time, and sends what it queues."""

import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from random import Random

import numpy as np

from moniqua._util.addresses import clean_address, join_address
from moniqua._util.arrays import Array
from moniqua._util.text import plain
from moniqua.errors import MoniquaError, PeerError
from moniqua.gossip.exchange.broker import Mixer
from moniqua.gossip.exchange.exchange import Exchange
from moniqua.gossip.link import SILENCE, Link
from moniqua.gossip.membership.adoption import Adoption
from moniqua.gossip.membership.beats import Beats
from moniqua.gossip.membership.calls import Calls
from moniqua.gossip.membership.census import Standing
from moniqua.gossip.membership.lineage import Verdict, judge
from moniqua.gossip.membership.overlay import MAX_CONTACTS, MAX_HUB_LINKS, Overlay
from moniqua.gossip.membership.roster import CLONED, MAX_NODES, MAX_STEPS, read_records
from moniqua.gossip.mixing.lockstep import Lockstep, check_ready
from moniqua.gossip.mixing.policy import Policy
from moniqua.gossip.progress import Progress
from moniqua.gossip.settings import GossipSettings
from moniqua.gossip.weights import Model
from moniqua.v1.control_pb2 import Action, NodeStatus
from moniqua.v1.peer_pb2 import Bye, Frame, Hello, News, Terms

log = logging.getLogger(__name__)

PROTOCOL = 1
MAX_TEXT = 200  # characters of a peer's name or reason
OTHER_JOB = "has another job. Copy its job folder, or start with only --token-file and a new --state"
_PAST_THETA = (
    "Some weights were farther from a neighbour's than gossip.theta, and did not mix. "
    'Raise it, or set it to "auto", in a new job.'
)
_BUSY = "busy taking the fleet's weights"


@dataclass(frozen=True)
class Card:
    """How a node introduces itself."""

    job: str
    name: str
    port: int
    advertise: str = ""


class Member:
    def __init__(
        self,
        card: Card,
        settings: GossipSettings,
        model: Model,
        standing: Standing,
        rng: Random,
        act: Callable[[Action.ValueType], NodeStatus],
        seed: int = 0,
    ) -> None:
        self.card, self.model, self.standing, self._rng = card, model, standing, rng
        self.progress: Progress = standing.progress
        self.links: list[Link] = []
        self._refused: deque[tuple[str, str]] = deque(maxlen=MAX_HUB_LINKS)
        self.lost: dict[int, Link] = {}  # neighbours that went down, for status
        self.policy = Policy(settings, model, self.progress)
        self.mixer = Mixer(model, self.policy, self.progress, self.links, rng, self._exchange_ended)
        self.overlay = Overlay(settings.graph, not self.progress.samples, self.links, rng)
        self.calls = Calls(self.links, act)
        self.torn = False  # it lost its donor half way: the caller must restore it, and call `restart`
        self.beats = Beats(model, standing, self.links)
        self.lockstep: Lockstep | None = None
        if settings.lockstep:
            standing.thin = True
            self.lockstep = Lockstep(settings, seed, model, standing, self.policy, self.mixer, self.beats)
        self._adoption: Adoption | None = None
        self._ticked = -inf

    @property
    def donor(self) -> Link | None:
        """The neighbour whose weights this node is taking."""
        return self._adoption.donor if self._adoption else None

    @property
    def part_copied(self) -> bool:
        """Whether some of a donor's weights have replaced this node's."""
        return self.torn or bool(self._adoption and self._adoption.moved)

    @property
    def copying(self) -> bool:
        """Whether its weights are being replaced, and so are nobody's to use."""
        return self._adoption is not None or self.torn

    @property
    def _mixes_freely(self) -> bool:
        """Whether it may open and serve mixing exchanges whenever it likes."""
        return not (self.copying or self.standing.failed) and (not self.lockstep or self.lockstep.over)

    def warnings(self) -> list[str]:
        return [_PAST_THETA] if self.mixer.mismatches else []

    def connected(self, link: Link, now: float) -> None:
        link.heard, link.nonce = now, self._rng.getrandbits(64)
        card, roster = self.card, self.standing.roster
        self.links.append(link)
        if self.copying:
            self.close(link, _BUSY, now)
            return
        link.hello = Hello(
            version=PROTOCOL,
            job=card.job,
            id=roster.id,
            life=roster.life,
            nonce=link.nonce,
            name=card.name,
            advertise=card.advertise,
            port=card.port,
            news=self.standing.news(now),
        )
        link.outbox.append(Frame(hello=link.hello))

    def receive(self, link: Link, frame: Frame, now: float) -> None:
        if link.closed:
            return
        link.heard = now
        if link.free_at == inf:
            link.free_at = now
        try:
            self._handle(link, frame, now)
        except PeerError as error:
            self.close(link, f"the peer {error}", now, down=True)
        self.advance(now)

    def advance(self, now: float) -> None:
        """Act on new steps or frames. Cheap enough to call after each."""
        standing, mixing = self.standing, any(link.mixes for link in self.links)
        before = standing.phase
        if self.lockstep and not (self.copying or standing.failed):
            self.lockstep.advance(self.overlay.edges(standing.roster.id, standing.alive_ids, now), now)
        standing.update(now, self.copying, mixing, self._wired, self._agreed)
        if self.progress.running and not self.lockstep:
            self.progress.pace = self.policy.pace()
            self.progress.patience = standing.patience(self.policy.patience(), mixing)
        if standing.phase is not before:
            self.beats.announce(now)
        if self._mixes_freely:
            self.mixer.advance(now)

    def _wired(self) -> bool:
        return not self.lockstep or self.overlay.wired(self.standing.roster.id, self.standing.alive_ids)

    def _agreed(self) -> bool:
        return self._mixes_freely and self.mixer.agreed()

    def tick(self, now: float) -> list[str]:
        """Run the timers, several times a second. Returns addresses to dial."""
        if now - self._ticked > SILENCE / 2:  # this node was asleep or starved, which is not its peers' fault
            for link in self.links:
                link.heard = max(link.heard, now - SILENCE / 2)
        self._ticked = now
        for link in list(self.links):
            if now - link.heard > SILENCE:
                self.close(link, f"silent for {SILENCE:.0f} s", now, down=True)
        self.mixer.expire(now)
        self.beats.tick(now)
        if self._adoption:
            self._keep_copying(self._adoption, now)
        if self.copying:
            return []
        if self.standing.survey(now):
            log.warning("another node has this one's id, as after copying a state folder; taking a new id")
            self.restart(now, self._rng.randrange(1, 1 << 64))
        self.overlay.passed_over = self.standing.failed_ids
        self.advance(now)
        interval = self.standing.news_seconds(len(self.links))
        for link in self.links:
            if link.id and now - link.told >= interval:
                self._tell(link, now)
        self._shed(now)
        return self.overlay.to_dial(self.standing.roster.id, self.standing.alive_ids, now)

    def _shed(self, now: float) -> None:
        while surplus := self.overlay.surplus(self.standing.roster.id, self.standing.alive_ids):
            self.close(surplus, "enough other links", now)

    def close(self, link: Link, reason: str, now: float, down: bool = False, leaving: bool = False) -> None:
        """End a link. `down` says that the neighbour is lost, and `leaving` that this node is going."""
        if link.closed:
            return
        link.closed = reason
        link.outbox.append(Frame(bye=Bye(reason=reason, leaving=leaving)))
        self.links.remove(link)
        self.mixer.abandon(link, now)
        link.bases = {}
        if not link.id:
            if link.dialled:
                self.overlay.failed(link.dialled, reason, now)  # which status reports
            elif down and (link.host, reason) not in self._refused:  # it will keep trying, so say it once
                self._refused.append((link.host, reason))
                log.warning("dropped a caller at %s: %s", link.host, reason)
            return
        log.info("dropped %s (%s): %s", link.name, link.address, reason)
        self.overlay.rest(link.id, now + self._rng.uniform(0.2, 1) * (10 if self.links and not down else 1))
        if self._adoption and link is self.donor:
            self.torn, self._adoption = self._adoption.moved, None
            self.overlay.hurry(now + 1)
        if down:
            self.standing.roster.mark_gone(link.id)
            self.lost[link.id] = link
            if len(self.lost) > MAX_HUB_LINKS:
                del self.lost[next(iter(self.lost))]

    def restart(self, now: float, node: int | None = None) -> None:
        """Begin a new life, after the weights were replaced. Every neighbour is met and judged again."""
        for link in list(self.links):
            self.close(link, "starting afresh", now)
        self.overlay.hurry(now + 1)
        self.torn = False
        self.standing.renew(self._rng.getrandbits(32), node)
        self.beats.measure(now)

    def _handle(self, link: Link, frame: Frame, now: float) -> None:
        kind = frame.WhichOneof("body")
        if kind == "bye":
            self.close(link, f"it said: {plain(frame.bye.reason[:MAX_TEXT])}", now, down=frame.bye.leaving)
        elif (kind == "hello") == bool(link.id):
            raise PeerError("did not greet first, and once only")
        elif kind == "hello":
            self._greet(link, frame.hello, now)
        elif kind == "beat":
            self.beats.hear(link, frame.beat, now)
        elif kind == "news":
            self._hear_news(link, frame.news, now)
        elif kind == "turn":
            if link.mixes and not self.donor:
                self.standing.count(link.id, frame.steps)
            # A failed node still holds its last good weights, and one that needs them must not wait for ever.
            willing = not self.copying if frame.turn.terms.kind == Terms.COPY else self._mixes_freely
            self.mixer.receive(link, frame.turn, willing, now)
        elif kind == "ready":
            link.ready = check_ready(frame.ready)
        elif kind == "refusal":
            self.mixer.refused(link, frame.refusal, now)
        elif kind == "call":
            self.calls.receive(frame.call, link, now)
        elif kind == "answer":
            self.calls.answer(frame.answer)

    def _greet(self, link: Link, hello: Hello, now: float) -> None:
        roster = self.standing.roster
        if hello.version != PROTOCOL:
            raise PeerError(
                f"speaks protocol {hello.version}, not {PROTOCOL}; install one release everywhere"
            )
        if hello.job != self.card.job:
            raise PeerError(OTHER_JOB)
        if hello.id == roster.id:
            self._meet_own_id(link, hello.life, now)
            return
        if not hello.id:
            raise PeerError("has no id")
        _check_news(hello.news)
        verdict = judge(link.hello, hello)
        address = _address(hello.advertise or link.dialled or join_address(link.host, hello.port))
        link.id, link.life, link.address, link.greeted = hello.id, hello.life, address, now
        link.name, link.nonce = plain(hello.name[:MAX_TEXT]), link.nonce if link.dialled else hello.nonce
        if link.dialled:
            self.overlay.reached(link.dialled, link.id)
        self.overlay.learn(link.id, address)
        for twin in [other for other in self.links if other.id == link.id and other is not link]:
            stale = twin.life != link.life or twin.nonce > link.nonce
            self.close(twin if stale else link, "a second link to the same node", now)
        if link.closed:
            return
        self.lost.pop(link.id, None)
        log.info("linked to %s (%s)", link.name, link.address)
        link.donating = verdict is Verdict.DONATE
        if verdict is Verdict.MIX:
            self._hear_news(link, hello.news, now)
        elif verdict is Verdict.ADOPT:
            log.info("%s is ahead; taking its weights", link.name)
            for other in [other for other in self.links if other is not link]:
                self.close(other, _BUSY, now)
            self._adoption = Adoption(link, hello.news, self.model, self.mixer, self.beats, now)
            self.advance(now)  # which stops training
            self._keep_copying(self._adoption, now)
        if self.progress.running:  # else the sketch is up to date
            self.beats.measure(now)
        self.beats.send(link, now)
        if not self._adoption:
            self._tell(link, now)
            self._shed(now)  # at once, or a burst of callers would pass the limit until the next tick

    def _meet_own_id(self, link: Link, life: int, now: float) -> None:
        """Either this node has dialled itself, or another has a copy of its state folder."""
        if life in self.standing.lives:
            if link.dialled:
                self.overlay.reached(link.dialled, self.standing.roster.id)
                link.dialled = None
        elif life < self.standing.roster.life:  # so that only one of the two gives way
            self.standing.roster.suspicions += CLONED
        self.close(link, "the same id at both ends", now)

    def _keep_copying(self, adoption: Adoption, now: float) -> None:
        if not adoption.keep_copying(now):
            self.close(adoption.donor, "the peer does not send its weights", now)

    def _exchange_ended(self, link: Link, exchange: Exchange, now: float) -> None:
        if self._adoption and link is self.donor:
            if self._adoption.completed_by(exchange, now):
                self._finish_adoption(self._adoption, now)
        elif exchange.kind in (Terms.COPY, Terms.ROUND):
            return
        elif not exchange.trade.moves:
            if not exchange.opened:  # the opener may have moved, and then waits for a sketch
                link.sent_sketch = None
        elif exchange.kind == Terms.SWEEP or not self.progress.running:
            link.sketch = link.gap = None
            self.beats.announce(now)

    def _finish_adoption(self, adoption: Adoption, now: float) -> None:
        self.standing.adopt(adoption.news, self._rng.getrandbits(32), now)
        self._adoption = None
        self.overlay.hurry(now)
        self.beats.send(adoption.donor, now)
        self._tell(adoption.donor, now)

    def _tell(self, link: Link, now: float) -> None:
        news = self.standing.news(now)
        news.contacts.extend(self.overlay.contacts_for(link, self.standing.alive_ids))
        link.told = now
        link.outbox.append(Frame(news=news))

    def _hear_news(self, link: Link, news: News, now: float) -> None:
        records = _check_news(news)
        for contact in news.contacts:
            self.overlay.learn(contact.id, _address(contact.address))
            if len(link.contacts) < MAX_NODES:
                link.contacts.add(contact.id)
        if self._adoption:
            self._adoption.news = news
            return
        if link.donating:  # its first news says that it now holds our weights
            link.donating = False
            link.life = int(records["life"][records["id"] == np.uint64(link.id)].max(initial=0))
        self.standing.merge(records, news.total, news.start, now)


def _check_news(news: News) -> Array:
    """Returns its roster."""
    if len(news.contacts) > MAX_CONTACTS or not news.start <= news.total <= MAX_STEPS:
        raise PeerError("sent news outside the protocol's limits")
    return read_records(news.roster)


def _address(text: str) -> str:
    try:
        return clean_address(text)
    except MoniquaError:
        raise PeerError("sent a malformed address") from None
