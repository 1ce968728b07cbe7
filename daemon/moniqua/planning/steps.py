"""What a job's steps are like: how long one takes here, and how far it moves the weights."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, repeat
from math import isfinite, sqrt
from statistics import median

import numpy as np

from moniqua._util.arrays import Batch, Floats
from moniqua.data import Dataset
from moniqua.errors import MoniquaError
from moniqua.job.checking import made_up
from moniqua.job.job import Job
from moniqua.training.settings import TrainingSettings
from moniqua.training.trainer import Trainer

_STEPS, _FEWEST_STEPS, _SECONDS = 30, 3, 1.5
_MOST_VALUES = 10_000_000  # past this, a model is run only if data is given
_SHORTEST = 1e-4  # seconds; the daemon's own work around a step
_FLOPS = 50e9  # a second, assumed where no step is run


@dataclass(frozen=True)
class Steps:
    seconds: float
    timed: bool
    g_inf: float  # the most that a step moves one weight, over the learning rate
    move: Floats | None  # of the last step, where there was data


def try_steps(job: Job, values: int, data: Dataset | None, timing: bool) -> Steps:
    """Without data, steps are run only for `timing`."""
    settings = job.settings.training
    if data:
        return _run(job, data.batches(settings.batch_size, np.random.default_rng(0)))
    if timing and values <= _MOST_VALUES and (batch := made_up(job.spec, settings.batch_size)):
        with suppress(MoniquaError):  # the model may need inputs that make sense
            return Steps(_run(job, repeat(batch)).seconds, True, _most(settings), None)
    return Steps(max(6 * values * settings.batch_size / _FLOPS, _SHORTEST), False, _most(settings), None)


def usual_move(job: Job, values: int, steps: Steps) -> Floats:
    """How far a step moves each weight. This changes the bytes only where theta is fixed."""
    settings = job.settings.training
    if steps.move is not None and job.settings.gossip.scheme.theta is not None:
        return np.nan_to_num(steps.move)
    # The guess is a gradient of length 1, or a fifth of AdamW's rate.
    size = settings.peak_rate * (0.2 if settings.optimizer == "adamw" else 1 / sqrt(values))
    return np.full(1024, min(size, 1), np.float32)


def _most(settings: TrainingSettings) -> float:
    """What clipping guarantees of SGD. AdamW's steps are about its rate."""
    return 1 if settings.optimizer == "adamw" else (settings.clip_norm or 1) / (1 - settings.momentum)


def _run(job: Job, batches: Iterator[Batch]) -> Steps:
    settings = job.settings.training
    trainer = Trainer(
        job.model,
        settings,
        seed=0,
        provider="cpu",
        threads=1,
        class_weights=job.class_weights(),
        label_std=job.settings.data.label_std,
    )
    trained, times, largest = trainer.gradients.size, list[float](), 0.0
    move = np.zeros_like(trainer.weights)
    for batch in islice(batches, _STEPS):
        trainer.prepare(batch)
        before = trainer.weights.copy()
        began = time.thread_time()  # which other work on this machine does not inflate
        if not isfinite(trainer.gradient(batch)):
            break
        trainer.update(settings.peak_rate)
        times.append(time.thread_time() - began)
        np.subtract(trainer.weights, before, out=move)
        largest = max(largest, float(np.abs(move[:trained]).max()))
        if len(times) >= _FEWEST_STEPS and sum(times) > _SECONDS:
            break
    if not times:
        raise MoniquaError("The first step's loss is not finite. Try the data with `moniqua check`.")
    return Steps(max(median(times), _SHORTEST), True, largest / settings.peak_rate, move)
