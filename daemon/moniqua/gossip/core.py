"""One node's part in the fleet, as a state machine."""

from collections.abc import Iterator
from random import Random

from google.protobuf.message import DecodeError

from moniqua._util.arrays import Floats
from moniqua.errors import Code, MoniquaError, PeerError, Problem
from moniqua.gossip.checkpoint import Checkpoint, Metadata
from moniqua.gossip.exchange.averaging import NeighbourAverage
from moniqua.gossip.exchange.broker import MIXING, Broker
from moniqua.gossip.exchange.exchange import ONE_WAY, Exchange
from moniqua.gossip.lifecycle import Lifecycle
from moniqua.gossip.link import Link, Links
from moniqua.gossip.membership.beats import Beats
from moniqua.gossip.membership.calls import Calls
from moniqua.gossip.membership.census import Census, Schedule
from moniqua.gossip.membership.greetings import Identity
from moniqua.gossip.membership.neighbours import Neighbours
from moniqua.gossip.membership.overlay import Overlay
from moniqua.gossip.membership.roster import MAX_STEPS
from moniqua.gossip.mixing.strategies import strategy_for
from moniqua.gossip.outputs import Answered, Averaged, Called, Dial, Event, HangUp, Restore, Send, Traffic
from moniqua.gossip.parts import Parts
from moniqua.gossip.phases import Conditions, Phase
from moniqua.gossip.recovery import Recovery, has_exploded
from moniqua.gossip.sealing import Sealing
from moniqua.gossip.settings import GossipSettings
from moniqua.gossip.snapshot import Neighbour, Snapshot
from moniqua.gossip.steps import Permit, Step
from moniqua.gossip.warnings import warnings
from moniqua.gossip.weights import Weights
from moniqua.v1.control_pb2 import Action
from moniqua.v1.peer_pb2 import Answer, Call, Frame, Terms

_WIRING_SECONDS = 20.0  # The first step waits this long for a link that the topology calls for.
# These are the seconds between ticks while a node waits for others, while it trains, and at rest.
_WAITING_TICK, _TRAINING_TICK, _SLOW_TICK = 0.05, 0.1, 0.25
_SKIPPED = "Skipped steps whose loss or gradient was not finite. Check this device's data."


class Gossip:
    """Takes frames, ticks, steps and commands in, and gives traffic, events, a permit and snapshots out.

    It has no sockets, files or clock, so the daemon and the simulator run the very same code. One thread
    makes all calls. After any input, or a run of frames, it calls `advance` and carries out what it returns.
    """

    def __init__(
        self,
        identity: Identity,
        node: int,
        weights: Weights,
        *,
        settings: GossipSettings,
        total: int,
        samples: int,
        schedule: Schedule,
        seed: int,
        rng: Random,
    ) -> None:
        links, lifecycle = Links(), Lifecycle(solo=settings.min_nodes == 1)
        census = Census(node, rng.getrandbits(32), settings, total, samples)
        overlay = Overlay(settings.graph, not samples, links, rng)
        beats = Beats(weights, census, lifecycle, links)
        broker = Broker(settings, weights, rng, self._exchange_ended)
        self.parts = Parts(
            settings, seed, schedule, rng, weights, links, census, lifecycle, overlay, beats, broker
        )
        self.neighbours, self.strategy = Neighbours(identity, self.parts), strategy_for(self.parts)
        self.permit, self._sealing = Permit(), Sealing(self.parts)
        self._job, self._calls, self._recovery = identity.job, Calls(links), Recovery()
        self._outputs: list[Traffic | Event] = []
        self._step = Step()  # This is the latest report from training.
        self._life = census.roster.life
        self._checkpoint_bytes = sum(a.nbytes for a in (weights.values, *weights.optimizer.state().values()))
        self._restoring = self._leaving = False
        self._frames_pending = False  # Frames have come since the node last acted.
        self._average: NeighbourAverage | None = None
        self._held_since: float | None = None

    # The transport calls these.

    def connected(self, link: Link, now: float) -> None:
        self.neighbours.connected(link, now)

    def receive(self, link: Link, message: bytes, now: float) -> None:
        if link.closed:
            return
        link.hear(now, len(message))
        try:
            self._dispatch(link, Frame.FromString(message), now)
        except DecodeError:
            self.disconnected(link, PeerError("sent a malformed message").problem, now)
        except PeerError as error:
            self.disconnected(link, error.problem, now)

    def disconnected(self, link: Link, why: Problem, now: float) -> None:
        self.neighbours.close(link, why, now, down=True)

    def dial_failed(self, address: str, why: Problem, now: float) -> None:
        self.parts.overlay.failed(address, why, now)

    def resolved(self, name: str, found: list[str] | Problem) -> None:
        """Say what a name in the user's list of peers stands for now, or why that is not known."""
        if isinstance(found, Problem):
            self.parts.overlay.cannot_resolve(name, found)
        else:
            self.parts.overlay.resolve(name, found)

    def tick(self, now: float, cpu_seconds: float = 0) -> None:
        """Call every `tick_seconds`, with the CPU time that this node's gossip has used so far."""
        if not self._leaving:
            self.parts.broker.expire(now)
            self.parts.beats.tick(now)
            self.strategy.tick(now, cpu_seconds)
            self._outputs += map(Dial, self.neighbours.tick(now))

    @property
    def tick_seconds(self) -> float:
        """Ticks are rarer while little happens, because each one costs an idle device power."""
        if self.parts.lifecycle.training:
            return _SLOW_TICK if self.parts.census.step_seconds > _SLOW_TICK else _TRAINING_TICK
        return _SLOW_TICK if self.phase in (Phase.PAUSED, Phase.DONE, Phase.FAILED) else _WAITING_TICK

    # Training calls these.

    def stepped(self, step: Step, now: float) -> None:
        current = step.generation == self.parts.weights.generation
        if step.taken:
            self.parts.census.count_own_step(step.seconds, kept=current)
        if current:
            self._step = step
            self._recovery.stepped(step)
            self.strategy.stepped(step, now)
        if step.taken and not self.parts.lifecycle.training:  # It ended just after the last sketch.
            self.parts.beats.announce(now)

    def data_changed(self, samples: int) -> None:
        self.parts.census.count_samples(samples)

    def fail(self, why: Problem) -> None:
        self.parts.lifecycle.fail(why)

    # These are the commands.

    def act(self, action: Action.ValueType) -> None:
        if action in (Action.PAUSE, Action.RESUME):
            self.parts.lifecycle.pause(action == Action.PAUSE)

    def call(self, call: Call, now: float, parent: Link | None = None) -> None:
        """Have every node of the fleet act on a command, this one included."""
        if self._calls.spread(call, parent, now):
            self.act(call.action)
            self._outputs.append(Called(call))

    def answer(self, answer: Answer) -> None:
        if self._calls.route(answer):
            self._outputs.append(Answered(answer))

    def extend(self, steps: int) -> None:
        census = self.parts.census
        total = max(census.total, census.fleet_steps) + steps
        if not steps or total > MAX_STEPS:
            raise MoniquaError(f"Cannot add {steps} steps. A job has from 1 to {MAX_STEPS:,}.")
        census.extend_to(total, census.fleet_steps)

    def own_weights(self) -> Floats | None:
        """A copy, or None while the weights are being replaced."""
        return None if self.neighbours.copying else self.parts.weights.copy()

    def average(self, own: bool) -> None:
        """Ask for the fleet's model, or for this node's `own`. It comes as an `Averaged` event."""
        if (weights := self.own_weights()) is None:
            raise MoniquaError(
                "This node is still taking the fleet's weights. Try again soon, or ask another."
            )
        parts = self.parts
        alone = own or parts.lifecycle.phase is Phase.DONE or self.strategy.has_fleet_model
        # A node that has failed holds old weights, which must not count.
        counts = alone or not parts.lifecycle.failure
        self._average = NeighbourAverage(weights, counts, [] if alone else parts.links.mixing)

    def leave(self, now: float) -> None:
        done, self._leaving = self.parts.lifecycle.phase is Phase.DONE, True
        self.neighbours.close_all(Problem(Code.LEAVING, "the job is done" if done else "stopping"), now)

    # These save and restore a node.

    def checkpoint(self, now: float) -> Checkpoint | None:
        """None while the weights are being replaced or may be exploding, so that a good one is kept."""
        weights, census, lifecycle = self.parts.weights, self.parts.census, self.parts.lifecycle
        if self.neighbours.copying or (self._latest_step.bad_losses and lifecycle.training):
            return None
        metadata = Metadata(
            job=self._job,
            total=census.total,
            start=census.start,
            paused=lifecycle.paused,
            finished=lifecycle.finished,
            finished_alone=lifecycle.finished_alone,
            listed=list(self.parts.overlay.listed(census.alive_ids)),
            known={address: target.id for address, target in self.parts.overlay.targets.items() if target.id},
        )
        with weights.editing():
            state = weights.optimizer.state() if census.samples else {}
            values, optimizer = weights.copy(), {name: array.copy() for name, array in state.items()}
        if has_exploded(values, weights.trained, weights.norm):
            raise MoniquaError("The weights have exploded, so the last good checkpoint was kept.")
        return Checkpoint(values, optimizer, census.news(lifecycle.phase, now).roster, metadata)

    def restore(self, checkpoint: Checkpoint, now: float) -> None:
        """Go back to these weights and their counts of steps."""
        self.parts.weights.renew(checkpoint.weights, checkpoint.optimizer)
        self.parts.census.reset(checkpoint.roster, checkpoint.metadata.total, checkpoint.metadata.start)
        self.neighbours.begin_afresh(now)
        self._recovery.accept(self.parts.weights.travelled)
        self._restoring = False

    def resume(self, checkpoint: Checkpoint, now: float) -> None:
        """Carry on from where an earlier process stopped."""
        census, saved = self.parts.census, checkpoint.metadata
        self.restore(checkpoint, now)
        self.parts.lifecycle.resume_from(saved, census.total)
        if saved.total < census.total:  # The user has edited job.toml, which extends the job.
            census.extend_to(census.total, min(census.fleet_steps, census.total))
        for address, node in saved.known.items():
            self.parts.overlay.learn(node, address)

    # These give the results.

    def advance(self, now: float) -> list[Traffic | Event]:
        """Act on the inputs so far, and renew `permit`. Returns what the host must now do."""
        self._act_on_inputs(now)
        self._renew_permit(now)
        if self._average and self._average.advance(self.parts.broker, now):
            self._outputs.append(Averaged(self._average.result))
            self._average = None
        closed, steps = self.neighbours.take_closed(), self.parts.census.steps
        sends = [
            Send(link, sent) for link in (*self.parts.links, *closed) if (sent := link.take_messages(steps))
        ]
        outputs, self._outputs = self._outputs, []
        return [*sends, *map(HangUp, closed), *outputs]

    @property
    def phase(self) -> Phase:
        return self.parts.lifecycle.phase

    def snapshot(self, now: float) -> Snapshot:
        parts = self.parts
        census, lifecycle, links = parts.census, parts.lifecycle, parts.links.greeted
        neighbours = (self._describe(link, now) for link in (*links, *self.neighbours.lost.values()))
        return Snapshot(
            id=census.id,
            phase=lifecycle.phase,
            paused=lifecycle.paused,
            finished=lifecycle.finished,
            failure=lifecycle.failure,
            may_leave=lifecycle.phase is Phase.DONE and all(link.phase >= Phase.DONE for link in links),
            steps=census.steps,
            fleet_steps=census.fleet_steps,
            start=census.start,
            total=census.total,
            samples=census.samples,
            loss=self._latest_step.loss,
            seconds_left=census.seconds_left() if lifecycle.training else None,
            exchanges=parts.broker.completed,
            values_exchanged=parts.broker.values,
            usual_exchange=parts.broker.latest,
            generation=parts.weights.generation,
            checkpoint_bytes=self._checkpoint_bytes,
            known_nodes=len(census.roster),
            alive_ids=frozenset(census.alive_ids | {link.id for link in links}),
            neighbours=tuple(sorted(neighbours, key=lambda peer: (peer.name, peer.address))),
            listed=parts.overlay.listed(census.alive_ids),
            warnings=tuple(self._warnings(now)),
        )

    @property
    def _latest_step(self) -> Step:
        return self._step if self._step.generation == self.parts.weights.generation else Step()

    @property
    def _usable(self) -> bool:
        return not (self.neighbours.copying or self.parts.lifecycle.failure or self._leaving)

    def _dispatch(self, link: Link, frame: Frame, now: float) -> None:
        parts, kind = self.parts, frame.WhichOneof("body")
        # A frame may rely on what earlier inputs set off. Shares do not, and they are most of the frames.
        if kind != "share" and self._frames_pending:
            self._act_on_inputs(now)
            if link.closed:
                return
        self._frames_pending = True
        parts.broker.heard_from(link, now)
        if kind != "bye" and (kind == "hello") == bool(link.id):
            raise PeerError("did not greet first, and once only")
        match kind:
            case "hello":
                self.neighbours.greet(link, frame.hello, now)
            case "bye":
                self.neighbours.hear_bye(link, frame.bye, now)
            case "beat":
                parts.beats.hear(link, frame.beat, now)
            case "news":
                self.neighbours.hear_news(link, frame.news, now)
            case "turn":
                if link.mixes and not self.neighbours.copying:
                    parts.census.count_steps(link.id, frame.steps)
                if moved := parts.broker.receive(link, frame.turn, self._serves(frame.turn.terms), now):
                    self.strategy.moved_by(moved)
            case "seal":
                self._sealing.hear(link, frame.seal)
            case "refusal":
                parts.broker.refused(link, frame.refusal, now)
            case "call":
                self.call(frame.call, now, link)
            case "answer":
                self.answer(frame.answer)
            case _ if self._usable and link.mixes:
                self._check_seal()
                if not self._sealing.active:
                    self.strategy.receive(link, frame, now)

    def _serves(self, terms: Terms) -> bool:
        if terms.kind in ONE_WAY:  # Even a failed node serves copies, or a newcomer could wait for ever.
            return not self.neighbours.copying
        return self._usable and self.strategy.serves_pairs and not self._sealing.active

    def _check_seal(self) -> None:
        if self._sealing.is_stale() or not self._usable:
            self._sealing.cancel()

    def _exchange_ended(self, link: Link, exchange: Exchange, now: float) -> None:
        if link is self.neighbours.donor:
            self.neighbours.copy_ended(exchange, now)
            if exchange.transfer.moves:
                self._recovery.accept(self.parts.weights.travelled)
        else:
            self.strategy.exchange_ended(link, exchange, now)

    def _act_on_inputs(self, now: float) -> None:
        self._frames_pending = False
        if not self._leaving:
            self._recover(now)
            self._mix(now)

    def _recover(self, now: float) -> None:
        """Roll back before any neighbour can mix with weights that have gone wrong."""
        parts, neighbours, recovery = self.parts, self.neighbours, self._recovery
        if parts.census.samples and not (parts.lifecycle.failure or neighbours.part_copied):
            stranded = bool(neighbours.donor) or (parts.lifecycle.training and self.strategy.stranded)
            if recovery.must_roll_back(self._latest_step, parts.weights.travelled, stranded):
                neighbours.withdraw(now)
            if recovery.exhausted and recovery.warning:
                self.fail(Problem(Code.TRAINING_FAILED, f"Training failed: {recovery.warning.text}"))
        if neighbours.spoiled and not self._restoring:
            self._restoring = True
            self._outputs.append(Restore())

    def _mix(self, now: float) -> None:
        """Let the strategy act, and again after each change of phase."""
        parts = self.parts
        if self._life != parts.census.roster.life:
            self._life = parts.census.roster.life
            self._sealing.cancel()
            self.strategy.restarted()
        self._check_seal()
        self.neighbours.announce_length(now)
        while True:
            if self._usable:
                self._mix_or_seal(now)
            for link in parts.links:
                if link.breach:
                    self.disconnected(link, link.breach, now)
            if not parts.lifecycle.update(self._conditions(now), bool(parts.links.mixing), now):
                return
            parts.census.restart_timeline()
            parts.beats.announce(now)

    def _mix_or_seal(self, now: float) -> None:
        census, sealing, strategy = self.parts.census, self._sealing, self.strategy
        if not sealing.active:
            strategy.advance(now)
            agreed = self.phase is Phase.AGREED and (
                strategy.fleet_settled or census.least_phase >= Phase.AGREED
            )
            follows = sealing.should_follow(strategy.awaited)
            if strategy.position < census.total or not (agreed or follows or self.parts.lifecycle.finished):
                return
            strategy.finish()
            for link in self.parts.links:
                self.parts.broker.abandon(link, now, MIXING)
            sealing.begin(now)
        sealing.advance(strategy.leader, now)

    def _conditions(self, now: float) -> Conditions:
        census, lifecycle, strategy = self.parts.census, self.parts.lifecycle, self.strategy
        spent, waited = strategy.position >= census.total, now - census.gathered_at
        gathered = waited > _WIRING_SECONDS or (waited >= 0 and strategy.wired)
        return Conditions(
            failed=bool(lifecycle.failure),
            copying=self.neighbours.copying,
            steps_spent=spent,
            neighbours_agree=self._sealing.active or (spent and strategy.settled),
            sealed=self._sealing.sealed,
            paused=lifecycle.paused,
            started=bool(census.fleet_steps) or strategy.under_way or gathered,
        )

    def _renew_permit(self, now: float) -> None:
        census = self.parts.census
        stepping = self.parts.lifecycle.training and census.samples > 0 and not self._leaving
        self.permit = self.strategy.permit() if stepping else Permit()
        if not stepping or census.taken < self.permit.until:
            self._held_since = None
        elif self._held_since is None:
            self._held_since = now

    def _warnings(self, now: float) -> Iterator[Problem]:
        if failure := self.parts.lifecycle.failure:
            yield failure
        if self._recovery.warning and not self._recovery.exhausted:
            yield self._recovery.warning
        if self._step.skipped:
            yield Problem(Code.SKIPPED_STEPS, _SKIPPED)
        if not self.neighbours.copying:
            yield from warnings(self.parts, self.strategy, now - (self._held_since or now))

    def _describe(self, link: Link, now: float) -> Neighbour:
        partner = self.parts.broker.partner(link)
        return Neighbour(
            id=link.id,
            name=link.peer.name,
            address=link.peer.address,
            alive=not link.closed,
            state="down" if link.closed else link.phase.label,
            exchanges=partner.completed,
            bytes_sent=link.bytes_sent,
            bytes_received=link.bytes_received,
            gap=self.parts.beats.gap(link),
            seconds_since_exchange=None if partner.completed_at is None else now - partner.completed_at,
        )
