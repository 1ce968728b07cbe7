"""A node that has its job: it runs the threads and tasks, and acts on what gossip puts out."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from random import SystemRandom

from moniqua._util.arrays import Floats
from moniqua._util.text import plain
from moniqua._util.threads import first_of, in_thread
from moniqua.errors import Code, MoniquaError, Problem
from moniqua.gossip.outputs import Answered, Averaged, Called, Restore
from moniqua.gossip.snapshot import Snapshot
from moniqua.node import reporting
from moniqua.node.assembly import Assembly
from moniqua.node.gossiping import Output
from moniqua.training.weights import with_weights
from moniqua.transport.switchboard import Switchboard
from moniqua.v1 import control_pb2 as pb
from moniqua.v1.peer_pb2 import Answer, Call

log = logging.getLogger(__name__)

# A command waits for the slowest node for this long a node, within these bounds in seconds.
_ANSWER_SECONDS, _SHORTEST_WAIT, _LONGEST_WAIT = 0.1, 3.0, 8.0
_REPEAT_SECONDS = 60.0  # A warning is logged again only if it has been gone for this long.


class Session:
    """Lives on the event loop, and only passes messages: disk and model-sized work go to other threads."""

    def __init__(
        self,
        parts: Assembly,
        board: Switchboard,
        on_snapshot: Callable[[Snapshot], None],
        on_call: Callable[[pb.Action.ValueType], pb.NodeStatus],
    ) -> None:
        self.parts, self.gossip, self._on_snapshot, self._on_call = parts, parts.gossip, on_snapshot, on_call
        self.board = board
        self.snapshot = parts.gossip.snapshot  # This is the latest one that the loop has seen.
        parts.autosave.observe(self.snapshot)
        self._logged: dict[Problem, float] = {}
        self._answers: dict[int, asyncio.Queue[pb.NodeStatus]] = {}
        self._averages, self._exporting = asyncio.Queue[Floats | None](), asyncio.Lock()
        self._restore_wanted = asyncio.Event()

    async def run(self) -> None:
        """Runs until it is cancelled or fails. Then it says goodbye to its neighbours, and saves."""
        parts, gossip, training = self.parts, self.gossip, self.parts.training
        ended = asyncio.wrap_future(
            gossip.start(self._deliver, training.grant if training else lambda _: None)
        )
        if training:
            training.start()
        try:
            await first_of(
                asyncio.wait([ended]), parts.autosave.run(gossip), parts.scorer.run(gossip), self._restore()
            )
        finally:
            if training:
                training.stop()
            try:
                if not ended.done():
                    await gossip.ask(lambda core, now: core.leave(now))
                    await asyncio.gather(self.board.close(), parts.autosave.finish(gossip))
            finally:
                gossip.stop()
                await ended
                log.info("stopped at step %d of %d", self.snapshot.fleet_steps, self.snapshot.total)

    def status(self) -> pb.NodeStatus:
        return reporting.describe(self.parts, self.board, self.snapshot)

    async def call_everyone(self, action: pb.Action.ValueType) -> list[pb.NodeStatus]:
        """The statuses of all nodes that answer in time, with this one's first."""
        call, expected = Call(id=SystemRandom().getrandbits(64), action=action), self.snapshot.alive_ids
        queue = self._answers[call.id] = asyncio.Queue()
        try:
            self.gossip.post(lambda core, now: core.call(call, now))
            answers = [await queue.get()]
            missing = set(expected) - {answers[0].id}
            with suppress(TimeoutError):
                async with asyncio.timeout(
                    min(max(_ANSWER_SECONDS * len(expected), _SHORTEST_WAIT), _LONGEST_WAIT)
                ):
                    while missing:
                        answers.append(await queue.get())
                        missing.discard(answers[-1].id)
        finally:
            del self._answers[call.id]
        if missing:
            text = f"{len(missing)} more nodes did not answer in time. Try again."
            reporting.warn(answers[0], [Problem(Code.UNANSWERED, text)])
        return [answers[0], *sorted(answers[1:], key=lambda status: (status.name, status.address))]

    async def export(self, own: bool) -> bytes:
        async with self._exporting:  # Each export takes a few copies of the model.
            weights = await asyncio.shield(self._average(own))
            if weights is None:
                raise MoniquaError("This node has failed and reaches no other. Ask another, or give --own.")
            model, layout = self.parts.job.model, self.parts.layout
            return await in_thread(lambda: with_weights(model, layout, weights).SerializeToString())

    async def _average(self, own: bool) -> Floats | None:
        await self.gossip.ask(lambda core, _: core.average(own))
        return await self._averages.get()

    async def _restore(self) -> None:
        while True:
            await self._restore_wanted.wait()
            self._restore_wanted.clear()
            await self.parts.autosave.restore(self.gossip)

    def _deliver(self, outputs: list[Output]) -> None:
        for output in outputs:
            match output:
                case Snapshot():
                    self._observe(output)
                case Restore():
                    self._restore_wanted.set()
                case Called(call):
                    self._answer(Answer(id=call.id, status=self._on_call(call.action)))
                case Answered(answer):
                    if answer.id in self._answers:
                        self._answers[answer.id].put_nowait(answer.status)
                case Averaged(weights):
                    self._averages.put_nowait(weights)
                case _:
                    self.board.carry_out(output)

    def _answer(self, answer: Answer) -> None:
        self.gossip.post(lambda core, _: core.answer(answer))

    def _observe(self, snapshot: Snapshot) -> None:
        before, self.snapshot, now = self.snapshot, snapshot, time.monotonic()
        if snapshot.phase.label != before.phase.label:
            log.info("%s, at step %d of %d", snapshot.phase.label, snapshot.fleet_steps, snapshot.total)
        self._logged = {warning: at for warning, at in self._logged.items() if now - at < _REPEAT_SECONDS}
        for warning in reporting.warnings(self.parts, snapshot):
            if warning not in self._logged:
                log.warning("%s", plain(warning.text))
            self._logged[warning] = now
        self.parts.autosave.observe(snapshot)
        self.parts.scorer.observe(snapshot)
        self._on_snapshot(snapshot)
