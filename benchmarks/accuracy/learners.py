"""Trains one row's job, on a fleet or on one machine, and scores the model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from benchmarks.accuracy import models
from benchmarks.accuracy.rows import Row
from benchmarks.race import ours, task
from benchmarks.race.runs import MONIQUA, RaceError, Run
from moniqua.job.job import Job
from moniqua.training.schedule import learning_rate
from moniqua.training.trainer import Trainer
from moniqua.training.weights import with_weights

FLEET = "fleet"
# One machine sees as many samples as the fleet, in batches as large as all nodes' together, or as one node's.
LARGE_BATCH, SMALL_BATCH = "large-batch", "small-batch"
CAP_SECONDS = 1800  # only a guard against a fleet that never ends


def train(row: Row, learner: str, seed: int, folder: Path) -> dict[str, Any]:
    model, flags = models.init_arguments(row.model, seed, folder)
    settings = {"training.optimizer": row.optimizer, "training.steps": row.steps}
    run = Run(MONIQUA, replace(row.course, model=model), seed, settings, CAP_SECONDS)
    job = task.make_job(folder, run, settings, *flags)
    if learner != FLEET:
        return _score(_alone(Job.load(job), row.nodes if learner == LARGE_BATCH else 1))
    result, exported = ours.train(run, job, folder)
    if exported is None:
        raise RaceError(f"the fleet was not done after {CAP_SECONDS} s")
    return {**_score(exported), "same_exports": result.same_exports, "megabytes": result.megabytes}


def _alone(job: Job, joined: int) -> onnx.ModelProto:
    """Train on all the data, with `joined` of the job's batches in each step."""
    settings, seed = job.settings.training, job.settings.seed
    settings = settings.model_copy(update={"batch_size": joined * settings.batch_size})
    steps = -(-settings.steps // joined)
    trainer = Trainer(job.model, settings, seed=seed, provider="cpu")
    batches = job.open_data(task.TRAINING_IMAGES).batches(settings.batch_size, np.random.default_rng(seed))
    for step in range(steps):
        trainer.gradient(next(batches), step / steps)
        trainer.update(learning_rate(settings, step, 0, steps))
    return with_weights(job.model, trainer.layout, trainer.weights)


def _score(model: onnx.ModelProto) -> dict[str, Any]:
    hits, (_, labels) = task.hits(model), task.samples("t10k")
    recalls = np.bincount(labels, hits) / np.bincount(labels)
    return {
        "accuracy": round(100 * float(hits.mean()), 2),
        "worst_recall": round(100 * float(recalls.min()), 1),
    }
