"""One node's copy of the job: its data, weights, training thread and place in the fleet."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from hashlib import sha256
from random import Random, SystemRandom

import numpy as np

from moniqua._util import memory
from moniqua._util.arrays import Floats
from moniqua._util.threads import in_thread
from moniqua.codec.sketch import norm
from moniqua.data import Dataset, Shard
from moniqua.errors import MoniquaError
from moniqua.gossip.core import Card, Member
from moniqua.gossip.exchange.rehearsal import rehearse
from moniqua.gossip.membership.census import Standing
from moniqua.gossip.membership.roster import Phase
from moniqua.gossip.progress import Progress
from moniqua.gossip.weights import Model
from moniqua.job.evaluation import evaluate
from moniqua.job.job import Job
from moniqua.node.options import NodeOptions
from moniqua.node.training import Worker
from moniqua.store.checkpoints import Checkpoint, Checkpoints, Facts
from moniqua.store.folder import StateFolder
from moniqua.training.schedule import learning_rate
from moniqua.training.trainer import Trainer
from moniqua.training.weights import read_weights, with_weights
from moniqua.v1.control_pb2 import Action, NodeStatus

log = logging.getLogger(__name__)

MAX_ROLLBACKS = 3
_FORGIVING_STEPS = 1000  # good ones, after which earlier rollbacks no longer count
_LEAP = 1000  # times as far from the first weights as at the last measurement
_SCORING_SHARE = 0.03  # of the time, at most
_SCORING_SECONDS = 5.0


def _repeatable_id(options: NodeOptions) -> int:
    """Ids order a ring and seed its batches, so a run repeats only if they do."""
    if options.shard:
        return Shard.parse(options.shard).index + 1
    return int.from_bytes(sha256(options.name.encode()).digest()[:8])


class Replica:
    def __init__(
        self,
        job: Job,
        options: NodeOptions,
        card: Card,
        act: Callable[[Action.ValueType], NodeStatus],
        poke: Callable[[], None],
    ) -> None:
        """Reads the data and builds the training graph, so it takes a while."""
        self.job, self._options = job, options
        self._state = StateFolder(options.state)
        self.checkpoints = Checkpoints(self._state.path)
        self.notes: dict[str, str] = {}  # standing warnings, by subject
        self.listed: list[str] = []  # peers that the user has named, in this run or before
        self.accuracy: float | None = None
        self.worker: Worker | None = None
        self._held_out: Dataset | None = None
        self._rollbacks = self._rolled_back_at = self._adoptions = 0
        self._travelled = 0.0
        self.free_at = time.monotonic()  # when training was last not held back
        settings, rng = job.settings, Random(SystemRandom().getrandbits(128))
        self._id = self._state.node_id(_repeatable_id(options) if settings.gossip.lockstep else None)
        self.progress = Progress(settings.training.steps, partial(learning_rate, settings.training))
        if options.data is None:
            self._read_eval_data()
            model = Model(*read_weights(job.model, settings.training.freeze))
        else:
            model = self._prepare_training(poke)
        rehearse(settings.gossip.scheme)
        standing = Standing(self._id, rng.getrandbits(32), settings.gossip.min_nodes, self.progress)
        self.member = Member(card, settings.gossip, model, standing, rng, act, settings.seed)
        if self.checkpoints.next_number > 1 and (checkpoint := self._restore()):
            standing.paused, self.listed = checkpoint.facts.paused, checkpoint.facts.listed
            standing.finished = checkpoint.facts.finished and checkpoint.facts.total == self.progress.total
            standing.finished_alone = standing.finished and checkpoint.facts.finished_alone
            if checkpoint.facts.total < self.progress.total:  # job.toml was edited, which extends the job
                standing.extend_to(self.progress.total, min(self.progress.fleet_steps, self.progress.total))
            for address, node in checkpoint.facts.known.items():
                self.member.overlay.learn(node, address)
            log.info("resumed at step %d of %d", self.progress.fleet_steps, self.progress.total)
        memory.trim()

    def _prepare_training(self, poke: Callable[[], None]) -> Model:
        job, options, data = self.job, self._options, self._read_data()
        # Shards repeat from the job's seed; devices with their own files need only differ.
        key = Shard.parse(options.shard).index if options.shard else self._id
        rng = np.random.default_rng([job.settings.seed, key, self.checkpoints.next_number])
        trainer = Trainer(
            job.model,
            job.settings.training,
            seed=int(rng.integers(1 << 31)),
            provider=options.provider,
            threads=options.threads,
            class_weights=job.class_weights(),
            repeatable=job.settings.gossip.lockstep,
        )
        trainer.prepare(next(data.batches(job.settings.training.batch_size, rng)))
        model = Model(trainer.layout, trainer.weights)
        self.progress.samples = len(data)
        self.worker = Worker(
            trainer, job.settings.training, data, self._read_data, self.progress, model.lock, rng, poke
        )
        return model

    def _read_data(self) -> Dataset:
        options = self._options
        assert options.data is not None
        data = self.job.open_data(options.data, Shard.parse(options.shard) if options.shard else None)
        data, self._held_out = data.split_holdout(self.job.settings.data.holdout)
        self._read_eval_data()
        return data

    def _read_eval_data(self) -> None:
        if self._options.eval_data is not None:
            self._held_out = self.job.open_data(self._options.eval_data)

    def _restore(self) -> Checkpoint | None:
        """Go back to the last good checkpoint, or to the job's beginning."""
        model, standing = self.member.model, self.member.standing
        checkpoint = self.checkpoints.load(self.job.identity)
        if self.checkpoints.damaged:
            fallback = "the one before" if checkpoint else "the job's first weights, or a peer's"
            self.notes["damage"] = (
                f"The checkpoint {self.checkpoints.damaged[0]} is corrupt; fell back to {fallback}. "
                "Check this device's storage."
            )
        first = checkpoint.weights if checkpoint else read_weights(self.job.model, self._freeze)[1]
        with model.lock:
            self.progress.running = False
            model.weights[:] = first
            if self.worker:
                self.worker.trainer.reset()
                if checkpoint and checkpoint.optimizer:
                    self.worker.trainer.restore(checkpoint.optimizer)
            if checkpoint:
                standing.reset(checkpoint.roster, checkpoint.facts.total, checkpoint.facts.start)
            else:
                standing.reset(b"", 0, 0)
        model.measure()
        self._travelled = model.travelled
        return checkpoint

    @property
    def _freeze(self) -> list[str]:
        return self.job.settings.training.freeze

    def look_after(self) -> None:
        """Act on whatever has gone wrong, before any neighbour mixes with the result."""
        member, worker = self.member, self.worker
        diverged = not member.standing.failed and self._diverged()
        if not (self.progress.running and self.progress.held):
            self.free_at = time.monotonic()
        if self._rollbacks and self.progress.taken - self._rolled_back_at > _FORGIVING_STEPS:
            self._rollbacks = 0
        if diverged:
            self._rollbacks, self._rolled_back_at = self._rollbacks + 1, self.progress.taken
            self.notes["divergence"] = (
                f"The loss exploded or became NaN, so this node rolled back ({self._rollbacks} of at most "
                f"{MAX_ROLLBACKS} times). Check its data, or lower training.learning_rate in a new job."
            )
        if diverged or member.torn:
            self._restore()
            member.restart(time.monotonic())
        if worker:
            if self._rollbacks >= MAX_ROLLBACKS and not worker.error:
                worker.error = "Training failed: " + self.notes.pop("divergence")
            elif diverged:
                worker.vitals.recover()
            member.standing.failed = worker.error is not None
            if self._adoptions != member.standing.adoptions:
                self._adoptions = member.standing.adoptions
                with member.model.lock:
                    worker.trainer.reset()
            worker.nudge()

    def _diverged(self) -> bool:
        if not self.worker:
            return False
        member, vitals = self.member, self.worker.vitals
        # Neighbours drop a node whose weights explode. It then holds, and so would never take the further
        # bad steps that make it sure.
        stranded = member.donor or (self.progress.running and not self.progress.patience)
        # Until a step has been taken, a bad loss may be from before the last rollback.
        suspect = vitals.suspect and self.progress.taken > self._rolled_back_at
        return vitals.diverged or bool(suspect and stranded) or self._leapt()

    def _leapt(self) -> bool:
        """Whether the weights themselves have exploded: a sure and correct model shows no loss even then."""
        before, self._travelled = self._travelled, self.member.model.travelled
        # A leap that is found on greeting a donor is still this node's own.
        adopting = self.member.part_copied or self._adoptions != self.member.standing.adoptions
        return not (adopting or self._travelled <= _LEAP * (before + 1))

    def snapshot(self) -> Checkpoint | None:
        """None while the weights are half one node's and half another's."""
        member, standing = self.member, self.member.standing
        if member.copying:
            return None
        facts = Facts(
            job=self.job.identity,
            total=self.progress.total,
            start=self.progress.start,
            paused=standing.paused,
            finished=standing.finished,
            finished_alone=standing.finished_alone,
            listed=self.listed,
            known={address: target.id for address, target in member.overlay.targets.items() if target.id},
        )
        with member.model.lock:
            state = self.worker.trainer.state() if self.worker else {}
            optimizer = {name: array.copy() for name, array in state.items()}
            return Checkpoint(
                member.model.weights.copy(), optimizer, standing.news(time.monotonic()).roster, facts
            )

    def save(self, checkpoint: Checkpoint) -> None:
        # They may have leapt since the last measurement, with no loss to show it.
        model, weights = self.member.model, checkpoint.weights
        if not (np.isfinite(norm(weights)) and norm(weights[: model.trained]) <= _LEAP * (model.norm + 1)):
            raise MoniquaError("The weights have exploded, so the last good checkpoint was kept.")
        if self._id != self.member.standing.roster.id:
            self._state.set_node_id(self.member.standing.roster.id)
            self._id = self.member.standing.roster.id
        self.checkpoints.save(checkpoint)

    def own_weights(self) -> Floats:
        if self.member.copying:
            raise MoniquaError(
                "This node is still taking the fleet's weights. Try again soon, or ask another."
            )
        with self.member.model.lock:
            return self.member.model.weights.copy()

    async def averaged_weights(self, flush: Callable[[], None]) -> Floats:
        """This node's weights, averaged with each neighbour's in turn. No live weight moves."""
        # A node that has failed holds old weights, which must not count.
        weights, count = self.own_weights(), int(not self.member.standing.failed)
        for link in list(self.member.links):
            for _ in range(20):  # it may be busy serving other copies
                if link.closed or not link.mixes:
                    break
                exchange = self.member.mixer.copy(link, weights, 1 / (count + 1), time.monotonic())
                flush()
                while exchange.trade.seed in link.exchanges:
                    await asyncio.sleep(0.01)
                if exchange.finished or (exchange.trade.moves and count):
                    count += 1
                    break
                await asyncio.sleep(0.25)
        if not count:
            raise MoniquaError("This node has failed and reaches no other. Ask another, or give --own.")
        return weights

    def to_onnx(self, weights: Floats) -> bytes:
        data: bytes = with_weights(self.job.model, self.member.model.layout, weights).SerializeToString()
        return data

    async def keep_scoring(self) -> None:
        """Score the held-out data now and then, and at once when the job is done."""
        scored, due = None, time.monotonic() + _SCORING_SECONDS
        while True:
            await asyncio.sleep(0.05 if self._held_out else 5)
            phase = self.member.standing.phase
            version = (self.progress.taken, self.member.mixer.completed, self._adoptions)
            if version != scored and (
                phase is Phase.DONE or (phase is not Phase.JOINING and time.monotonic() > due)
            ):
                scored, began = version, time.monotonic()
                await self.score()
                due = time.monotonic() + max(_SCORING_SECONDS, (time.monotonic() - began) / _SCORING_SHARE)

    async def score(self) -> None:
        if not (held_out := self._held_out) or self.member.copying:
            return
        weights, layout = self.own_weights(), self.member.model.layout
        try:
            score = await in_thread(
                lambda: evaluate(with_weights(self.job.model, layout, weights), held_out, 1)
            )
            self.accuracy = score.accuracy
            self.notes.pop("scoring", None)
        except MoniquaError as error:
            self.accuracy, self.notes["scoring"] = None, f"Cannot score the held-out data. {error}"
