"""When a node writes a checkpoint."""

import asyncio
import time

from moniqua._util.threads import in_thread
from moniqua.errors import MoniquaError
from moniqua.gossip.membership.roster import Phase
from moniqua.node.replica import Replica

_FLASH_RATE = 100_000  # bytes a second: under 9 GB a day, for models up to 360 MB with their optimizer
_SHORTEST, _LONGEST = 30.0, 3600.0  # seconds between checkpoints


class Saver:
    """Saves on a timer while the weights change, and soon after anything that a restart must not forget."""

    def __init__(self, replica: Replica, every: float | None) -> None:
        self._replica = replica
        state = replica.worker.trainer.state().values() if replica.worker else ()
        size = replica.member.model.weights.nbytes + sum(array.nbytes for array in state)
        self._every = every or min(max(size / _FLASH_RATE, _SHORTEST), _LONGEST)
        self._saved = self._version()
        self._writing: asyncio.Task[None] | None = None

    def _version(self) -> tuple[object, object]:
        """What must be saved soon, and what can wait for the timer."""
        member, progress = self._replica.member, self._replica.progress
        standing = member.standing
        urgent = (standing.paused, standing.finished, standing.adoptions, progress.total, standing.roster.id)
        met = len(standing.roster) > 1  # so that a restart without --peers finds the fleet again
        return (*urgent, met), (progress.fleet_steps, member.mixer.completed, tuple(self._replica.listed))

    def _suspect(self) -> bool:
        """Weights that may be exploding must not replace the ones to roll back to."""
        worker = self._replica.worker
        return bool(worker and worker.vitals.suspect and self._replica.progress.running)

    async def run(self) -> None:
        last = time.monotonic()
        while True:
            await asyncio.sleep(min(self._every, 0.25))
            if self._suspect():
                continue
            version, waited = self._version(), time.monotonic() - last
            urgent = version[0] != self._saved[0] and "saving" not in self._replica.notes
            resting = self._replica.member.standing.phase in (Phase.PAUSED, Phase.DONE)
            if urgent or (
                version != self._saved and waited >= min(self._every, _SHORTEST if resting else _LONGEST)
            ):
                self._writing = asyncio.create_task(self._save())
                await asyncio.shield(self._writing)
                last = time.monotonic()

    async def finish(self) -> None:
        if self._writing:
            await self._writing
        if self._version() != self._saved and not self._suspect():
            await self._save()
            if problem := self._replica.notes.get("saving"):
                raise MoniquaError(problem)

    async def _save(self) -> None:
        replica, version = self._replica, self._version()
        if checkpoint := replica.snapshot():
            try:
                await in_thread(lambda: replica.save(checkpoint))
                self._saved = version
                replica.notes.pop("saving", None)
            except MoniquaError as error:
                replica.notes["saving"] = f"No checkpoint was saved; earlier ones are intact. {error}"
