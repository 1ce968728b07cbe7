"""The samples that one device trains on and scores on."""

from collections.abc import Iterator
from hashlib import sha256

from moniqua._util.arrays import Array
from moniqua.data import Dataset, Shard, Source
from moniqua.data.statistics import class_counts
from moniqua.errors import Code, MoniquaError, Problem
from moniqua.gossip.record.limits import MAX_CLASSES
from moniqua.job.job import Job
from moniqua.v1.record_pb2 import Device


class LocalData:
    """Owns the training samples, and those held out of them. Only the training thread reads them again."""

    def __init__(self, job: Job, source: Source, shard: Shard | None) -> None:
        self._job, self._source, self._shard = job, source, shard
        self.train, self.held_out, self.summary = self._read()
        self._stale: list[str] = []

    @property
    def warnings(self) -> list[Problem]:
        return [Problem(Code.DATA, text) for text in (*self._stale, *self.train.warnings)]

    def read_again(self) -> None:
        """If that fails, the samples that were read before stay in use."""
        try:
            (self.train, self.held_out, self.summary), self._stale = self._read(), []
        except MoniquaError as error:
            self._stale = [f"Could not read the data again. {error.problem.text}"]

    def _read(self) -> tuple[Dataset, Dataset | None, Device]:
        """The last is what the fleet is told of the data."""
        whole, digest = self._job.open_data(self._source, self._shard), sha256()
        train, held_out = whole.split_holdout(self._job.settings.data.holdout)

        def targets() -> Iterator[Array]:
            for piece in whole.targets():
                digest.update(piece.tobytes())
                yield piece

        counts = class_counts(targets(), self._job.spec)
        digest.update(b"%d" % len(whole))
        summary = Device(
            samples=len(train),
            held_out=len(held_out) if held_out else 0,
            classes=counts if len(counts) <= MAX_CLASSES else (),
            labels=int.from_bytes(digest.digest()[:8]),
        )
        return train, held_out, summary
