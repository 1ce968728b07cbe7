"""Builds the parts of a node for one job, and resumes them from the state folder."""

import logging
import time
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from random import Random, SystemRandom

import numpy as np

from moniqua._util import memory
from moniqua._util.arrays import Layout, trained_size
from moniqua._util.threads import lower_priority
from moniqua.data import Shard
from moniqua.gossip.core import Gossip
from moniqua.gossip.membership.greetings import Identity
from moniqua.gossip.rehearsal import rehearse
from moniqua.gossip.weights import Weights
from moniqua.job.job import Job
from moniqua.node.autosave import Autosave
from moniqua.node.gossiping import GossipThread
from moniqua.node.local_data import LocalData
from moniqua.node.options import NodeOptions
from moniqua.node.scoring import Scorer
from moniqua.node.training import TrainingThread
from moniqua.store.folder import StateFolder
from moniqua.training.optimizers import Optimizer
from moniqua.training.schedule import learning_rate
from moniqua.training.trainer import Trainer
from moniqua.training.weights import read_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Assembly:
    """A node without data has no `data` and no `training`."""

    job: Job
    layout: Layout
    gossip: GossipThread
    data: LocalData | None
    training: TrainingThread | None
    autosave: Autosave
    scorer: Scorer
    listed: list[str]  # The user named these peers in earlier runs.


def assemble(job: Job, options: NodeOptions, state: StateFolder, identity: Identity) -> Assembly:
    """This reads the data and builds the training graph, so call it on a thread of its own."""
    lower_priority()  # ONNX Runtime's threads take their priority from the one that opens the session.
    settings, shard = job.settings, Shard.parse(options.shard) if options.shard else None
    node = state.node_id(_repeatable_id(options.name, shard) if settings.gossip.repeatable else None)
    autosave = Autosave(job, state, node, options.checkpoint_every)
    # A shard's batches repeat from the job's seed. Devices with files of their own need only differ.
    rng = np.random.default_rng([settings.seed, shard.index if shard else node, autosave.next_number])
    data = None if options.data is None else LocalData(job, options.data, shard)
    trainer = data and _trainer(job, options, data, rng)
    if trainer:
        weights = Weights(trainer.layout, trainer.weights, trainer.optimizer)
    else:
        layout, values = read_weights(job.model, settings.training.freeze)
        weights = Weights(layout, values, Optimizer(settings.training, trained_size(layout)))
    rehearse(settings.gossip.scheme)
    core = Gossip(
        identity,
        node,
        weights,
        settings=settings.gossip,
        total=settings.training.length(len(data.train) if data else 0, 1),
        samples=len(data.train) if data else 0,
        schedule=partial(learning_rate, settings.training),
        seed=settings.seed,
        rng=Random(SystemRandom().getrandbits(128)),
    )
    listed: list[str] = []
    if autosave.next_number > 1 and (checkpoint := autosave.load()).roster:
        core.resume(checkpoint, time.monotonic())
        listed = checkpoint.metadata.listed
        log.info("resumed at step %d of %d", core.parts.census.fleet_steps, core.parts.census.total)
        del checkpoint
    gossip, training = GossipThread(core), None
    if data and trainer:
        training = TrainingThread(trainer, weights, data, settings.training.batch_size, rng, gossip.post)
    scorer = Scorer(job, weights.layout, data, options.eval_data)
    memory.trim()
    return Assembly(job, weights.layout, gossip, data, training, autosave, scorer, listed)


def _repeatable_id(name: str, shard: Shard | None) -> int:
    """Ids order a ring and seed its batches, so a run repeats only if they do."""
    return shard.index + 1 if shard else int.from_bytes(sha256(name.encode()).digest()[:8])


def _trainer(job: Job, options: NodeOptions, data: LocalData, rng: np.random.Generator) -> Trainer:
    trainer = Trainer(
        job.model,
        job.settings.training,
        seed=int(rng.integers(1 << 31)),
        provider=options.provider,
        threads=options.threads,
        class_weights=job.class_weights(),
        repeatable=job.settings.gossip.repeatable,
    )
    trainer.prepare(next(data.train.batches(job.settings.training.batch_size, rng)))
    return trainer
