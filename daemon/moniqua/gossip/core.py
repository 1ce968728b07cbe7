"""One node's part in the fleet, as a state machine."""

from collections.abc import Sequence
from random import Random

from google.protobuf.message import DecodeError

from moniqua._util.arrays import Floats
from moniqua.errors import Code, MoniquaError, PeerError, Problem
from moniqua.gossip.brief import Brief
from moniqua.gossip.checkpoint import Checkpoint, Metadata
from moniqua.gossip.exchange.averaging import NeighbourAverage
from moniqua.gossip.exchange.broker import MIXING, Broker
from moniqua.gossip.exchange.exchange import ONE_WAY, Exchange
from moniqua.gossip.lifecycle import Lifecycle
from moniqua.gossip.link import Link, Links
from moniqua.gossip.membership.beats import Beats
from moniqua.gossip.membership.calls import Calls
from moniqua.gossip.membership.census import Census
from moniqua.gossip.membership.greetings import Identity
from moniqua.gossip.membership.neighbours import Neighbours
from moniqua.gossip.membership.overlay import Overlay
from moniqua.gossip.mixing.strategies import strategy_for
from moniqua.gossip.observer import Observer
from moniqua.gossip.outputs import Answered, Averaged, Called, Dial, Event, HangUp, Restore, Send, Traffic
from moniqua.gossip.parts import Parts
from moniqua.gossip.phases import Conditions, Phase
from moniqua.gossip.record.attendance import Attendance
from moniqua.gossip.record.members import Members
from moniqua.gossip.record.record import Record
from moniqua.gossip.record.replication import Replication
from moniqua.gossip.recovery import Recovery, has_exploded
from moniqua.gossip.scoring.files import Files
from moniqua.gossip.scoring.scoring import Scoring
from moniqua.gossip.sealing import Sealing
from moniqua.gossip.snapshot import Snapshot
from moniqua.gossip.steps import Permit, Step
from moniqua.gossip.steward import Steward
from moniqua.gossip.weights import Weights
from moniqua.v1.control_pb2 import Action
from moniqua.v1.peer_pb2 import Answer, Call, Frame, Terms
from moniqua.v1.record_pb2 import Device, Entry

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
        brief: Brief,
        device: Device,
        rng: Random,
        stored: Sequence[Entry] = (),
    ) -> None:
        """`stored` is the record as an earlier process left it."""
        settings, record, links = brief.settings, Record(stored), Links()
        length, self._fresh_record = brief.length(device.samples, 1), not stored
        # A user who raises the steps in job.toml extends the job.
        self._edited = bool(stored) and record.uncut < length and not brief.automatic
        if self._edited or not stored:
            record.reach(length)
        lifecycle = Lifecycle(solo=settings.min_nodes == 1)
        census = Census(node, rng.getrandbits(32), settings, record, device.samples)
        members = Members(record, census, device, brief.classes)
        self.parts = Parts(
            settings=settings,
            seed=brief.seed,
            schedule=brief.schedule,
            rng=rng,
            weights=weights,
            links=links,
            census=census,
            lifecycle=lifecycle,
            overlay=Overlay(settings.graph, not device.samples, links, rng),
            beats=Beats(weights, census, lifecycle, links),
            broker=Broker(settings, weights, rng, self._exchange_ended),
            record=record,
            replication=Replication(record, links),
            members=members,
            attendance=Attendance(record, census, members, brief.length),
        )
        self.scoring, self._sealing = Scoring(self.parts, brief.batch_size), Sealing(self.parts)
        self.neighbours, self.strategy = (
            Neighbours(identity, self.parts),
            strategy_for(self.parts, self.scoring),
        )
        self.steward = Steward(self.parts, self.strategy, brief)
        self.observer = Observer(self.parts, self.neighbours, self.strategy, self.scoring)
        self._job, self._calls, self._files, self._recovery = identity.job, Calls(links), Files(), Recovery()
        self.permit, self._outputs = Permit(), list[Traffic | Event]()
        self._step = Step()  # This is the latest report from training.
        self._life = census.roster.life
        self._restoring = self._leaving = False
        self._frames_pending = False  # Frames have come since the node last acted.
        self._average: NeighbourAverage | None = None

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
            self.steward.tick(now)
            self._files.tick(now)
            self.parts.replication.flush(ticking=True)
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
        self.steward.stepped()
        if step.taken:
            self.parts.census.count_own_step(step.seconds, kept=current)
        if current:
            self._step = step
            self._recovery.stepped(step)
            self.strategy.stepped(step, now)
        if step.taken and not self.parts.lifecycle.training:  # It ended just after the last sketch.
            self.parts.beats.announce(now)

    def data_changed(self, summary: Device) -> None:
        self.parts.members.describe_data(summary)
        self.scoring.data_changed()

    def fail(self, why: Problem) -> None:
        self.parts.lifecycle.fail(why)

    # These are the commands.

    def act(self, action: Action.ValueType) -> None:
        if action in (Action.PAUSE, Action.RESUME):
            self.parts.lifecycle.pause(action == Action.PAUSE)

    def call(self, call: Call, now: float, parent: Link | None = None, file: bytes = b"") -> None:
        """Have every living node answer. A pause or a resume goes ahead of the call, in the record."""
        if not parent and call.action in (Action.PAUSE, Action.RESUME):
            self.parts.record.pause(call.action == Action.PAUSE)
        elif not parent and file:
            self._files.keep(call, file, now)
        elif parent and call.action == Action.EVALUATE and not (file or self._calls.knows(call)):
            self._files.offered(call, parent, now)
            return
        self.parts.replication.flush()
        if self._calls.spread(call, parent, now):
            self._outputs.append(Called(call, file))

    def answer(self, answer: Answer) -> None:
        if self._calls.route(answer):
            self._outputs.append(Answered(answer))

    def forget(self, name: str, now: float) -> None:
        absent = {member.id for member in self.observer.members(now) if member.state != "present"}
        self.parts.members.forget(name, absent)

    def own_weights(self) -> Floats | None:
        """A copy, or None while the weights are being replaced."""
        return None if self.neighbours.copying else self.parts.weights.copy()

    def average(self, own: bool) -> None:
        """Ask for the fleet's best model, or for this node's `own`. It comes as an `Averaged` event.

        While there is no best model, the fleet's present one stands in for it.
        """
        if (best := self.scoring.keeper.best) and not own:
            self._outputs.append(Averaged(best.model.values, best.entry.model))
            return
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
            obeyed=lifecycle.obeyed,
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
        self.parts.census.reset(checkpoint.roster)
        self.neighbours.begin_afresh(now)
        self._recovery.accept(self.parts.weights.travelled)
        self._restoring = False

    def resume(self, checkpoint: Checkpoint, now: float) -> None:
        """Carry on from where an earlier process stopped."""
        census, saved = self.parts.census, checkpoint.metadata
        self.restore(checkpoint, now)
        edited = self._edited or (self._fresh_record and saved.total < census.total)
        if self._fresh_record:  # Release 0.1.0 kept the job's length in its checkpoints.
            self.parts.record.reach(saved.total, saved.start)
        if edited:
            self.parts.record.reach(census.total, min(census.fleet_steps, census.total))
        self.parts.lifecycle.resume_from(saved, census.total)
        for address, node in saved.known.items():
            self.parts.overlay.learn(node, address)

    # These give the results.

    def advance(self, now: float) -> list[Traffic | Event]:
        """Act on the inputs so far, and renew `permit`. Returns what the host must now do."""
        self._act_on_inputs(now)
        self._renew_permit(now)
        if self._average and self._average.advance(self.parts.broker, now):
            self._outputs.append(Averaged(self._average.result, self.scoring.verdict))
            self._average = None
        self.parts.replication.flush()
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
        problems = [
            self.parts.lifecycle.failure,
            None if self._recovery.exhausted else self._recovery.warning,
        ]
        problems.append(Problem(Code.SKIPPED_STEPS, _SKIPPED) if self._step.skipped else None)
        return self.observer.snapshot(self._latest_step.loss, [*filter(None, problems)], now)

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
            case "entries":
                parts.replication.hear(link, frame.entries)
            case "piece":
                if whole := self._files.hear(link, frame.piece, now):
                    self.call(whole[0], now, link, whole[1])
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
            self.steward.obey()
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
        while True:
            if self._usable:
                self.steward.attend()
            self._check_seal()
            parts.replication.flush()  # A change of length goes ahead of any frame that follows from it.
            if self._usable:
                self._mix_or_seal(now)
            if not self.neighbours.copying:
                self._score(now)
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

    def _score(self, now: float) -> None:
        scoring, census, position = self.scoring, self.parts.census, self.strategy.position
        leads = self.parts.lifecycle.training and not self.strategy.scores_together
        if (
            leads
            and census.id == min(self.steward.present, default=0)
            and scoring.is_due(position, now, copied=True)
        ):
            scoring.begin(position, census.id, together=False, now=now)
        sealed, loss = self._sealing.result, self._latest_step.loss
        work = scoring.advance(sealed, loss, now)
        if scoring.judge(self.steward.present, now):
            work = work or scoring.advance(sealed, loss, now)
        self._outputs += filter(None, [work])

    def _conditions(self, now: float) -> Conditions:
        census, lifecycle, strategy = self.parts.census, self.parts.lifecycle, self.strategy
        spent, waited = strategy.position >= census.total, now - census.gathered_at
        gathered = waited > _WIRING_SECONDS or (waited >= 0 and strategy.wired)
        return Conditions(
            failed=bool(lifecycle.failure),
            copying=self.neighbours.copying,
            steps_spent=spent,
            neighbours_agree=self._sealing.active or (spent and strategy.settled),
            sealed=bool(self._sealing.result) and self.scoring.is_over(now),
            paused=lifecycle.paused,
            started=bool(census.fleet_steps) or strategy.under_way or gathered,
        )

    def _renew_permit(self, now: float) -> None:
        census = self.parts.census
        stepping = self.parts.lifecycle.training and census.samples > 0 and not self._leaving
        if stepping:
            self.steward.attend()  # The passes since the last look may have moved the fleet on.
        self.permit = self.steward.limit(self.strategy.permit() if stepping else Permit(), now)
        held = stepping and census.taken >= self.permit.until
        self.observer.note_hold(held or bool(self.parts.attendance.hold), now)
