"""The samples that one device trains on and scores on."""

from moniqua.data import Dataset, Shard, Source
from moniqua.errors import Code, MoniquaError, Problem
from moniqua.job.job import Job


class LocalData:
    """Owns the training samples, and those held out of them. Only the training thread reads them again."""

    def __init__(self, job: Job, source: Source, shard: Shard | None) -> None:
        self._job, self._source, self._shard = job, source, shard
        self.train, self.held_out = self._read()
        self._stale: list[str] = []

    @property
    def warnings(self) -> list[Problem]:
        return [Problem(Code.DATA, text) for text in (*self._stale, *self.train.warnings)]

    def read_again(self) -> None:
        """If that fails, the samples that were read before stay in use."""
        try:
            (self.train, self.held_out), self._stale = self._read(), []
        except MoniquaError as error:
            self._stale = [f"Could not read the data again. {error}"]

    def _read(self) -> tuple[Dataset, Dataset | None]:
        return self._job.open_data(self._source, self._shard).split_holdout(self._job.settings.data.holdout)
