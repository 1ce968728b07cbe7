"""The training thread. It never waits for the network, only for leave to spend the fleet's steps."""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from math import isfinite

import numpy as np

from moniqua._util.arrays import Batch
from moniqua.data import Dataset
from moniqua.errors import DataChangedError, MoniquaError
from moniqua.gossip.progress import Progress, Weighting
from moniqua.training.settings import TrainingSettings
from moniqua.training.trainer import Trainer

log = logging.getLogger(__name__)

_NICENESS = 5  # a late reply stalls a neighbour too, so gossip gets the processor first
_BAD_STEPS = 10  # in a row
_SAVING_SECONDS = 2.0  # for whoever is saving over the data to finish
_EXPLOSION = 100  # times the first losses


class Vitals:
    """Tells from the losses when training has gone wrong. One bad batch is not enough."""

    def __init__(self) -> None:
        self.loss: float | None = None  # a running mean
        self.skipped = 0
        self._first: list[float] = []
        self._bad = 0

    def accepts(self, loss: float) -> bool:
        """Whether the step may be applied."""
        if isfinite(loss) and len(self._first) < _BAD_STEPS:
            self._first.append(loss)
        exploded = not loss <= _EXPLOSION * (max(self._first, default=0) + 1)
        self._bad = self._bad + 1 if exploded else 0
        self.skipped += not isfinite(loss)
        if isfinite(loss):
            self.loss = loss if self.loss is None else self.loss + 0.05 * (loss - self.loss)
        return isfinite(loss) and not self.diverged

    @property
    def suspect(self) -> bool:
        return self._bad > 0

    @property
    def diverged(self) -> bool:
        return self._bad >= _BAD_STEPS

    def recover(self) -> None:
        self.loss, self._bad = None, 0


class Worker(threading.Thread):
    def __init__(
        self,
        trainer: Trainer,
        settings: TrainingSettings,
        data: Dataset,
        reopen: Callable[[], Dataset],
        progress: Progress,
        lock: threading.Lock,
        rng: np.random.Generator,
        poke: Callable[[], None],
    ) -> None:
        super().__init__(name="training", daemon=True)
        self.trainer, self.data, self.vitals = trainer, data, Vitals()
        self.error: str | None = None  # why training has ended for good
        self.stale_data = ""
        self._settings, self._reopen, self._progress = settings, reopen, progress
        self._lock, self._rng, self._poke = lock, rng, poke
        self._wake, self._stopping = threading.Event(), threading.Event()
        self._weighting = Weighting()
        if settings.optimizer == "sgd" and settings.momentum:
            progress.momentum = trainer.state()["momentum"]

    def nudge(self) -> None:
        if self._progress.may_step and not self._wake.is_set():
            self._wake.set()

    def stop(self) -> None:
        self._stopping.set()
        self._wake.set()

    def run(self) -> None:
        if sys.platform == "linux":  # elsewhere priority belongs to the whole process
            with suppress(OSError):
                os.nice(_NICENESS)
        try:
            self._train()
        except MoniquaError as error:
            self.error = str(error)
        except Exception as error:
            log.exception("training stopped")
            self.error = f"Training stopped on {type(error).__name__}: {error}. The log has the details."
        self._poke()

    def _train(self) -> None:
        progress, start = self._progress, self._progress.start
        batches = self.data.batches(self._settings.batch_size, self._rng)
        while not self._stopping.is_set():
            if not progress.may_step or self.vitals.diverged:
                self._wake.clear()
                self._wake.wait(0.05 if progress.running else 1)
            elif start != progress.start:
                start = progress.start
                batches = self._read_new_data()
            else:
                try:
                    self._step(batches)
                except DataChangedError:
                    self._stopping.wait(_SAVING_SECONDS)
                    batches = self._read_new_data()

    def _read_new_data(self) -> Iterator[Batch]:
        try:
            self.data, self.stale_data = self._reopen(), ""
            self._progress.samples = len(self.data)
        except MoniquaError as error:
            self.stale_data = f"Could not read the data again. {error}"
        return self.data.batches(self._settings.batch_size, self._rng)

    def _step(self, batches: Iterator[Batch]) -> None:
        progress = self._progress
        if rest := progress.rest():
            self._stopping.wait(rest)
        began = time.perf_counter()
        if not self.vitals.accepts(self.trainer.gradient(next(batches))):
            self._poke()
            return
        rate, scale = progress.learning_rate, self._weighting.scale(progress)
        with self._lock:
            if not progress.running or self._stopping.is_set():  # it changed while the gradient was taken
                return
            self.trainer.update(rate, scale)
            progress.count_step(self.trainer.weights, rate)
        seconds = time.perf_counter() - began
        progress.step_seconds += max(0.05, 1 / progress.taken) * (seconds - progress.step_seconds)
        if progress.unmixed >= progress.pace or progress.position >= progress.total:
            self._poke()
