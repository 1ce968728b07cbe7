"""The thread that runs a node's gossip, so that model-sized work never holds up the event loop."""

import asyncio
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import TypeVar

from moniqua.gossip.core import Gossip
from moniqua.gossip.outputs import Called, Event, Traffic
from moniqua.gossip.phases import Phase
from moniqua.gossip.snapshot import Snapshot
from moniqua.gossip.steps import Permit

T = TypeVar("T")
Output = Traffic | Event | Snapshot

_SNAPSHOT_SECONDS = 0.2


class GossipThread:
    """Owns the gossip core. Other threads hand it work, and read `snapshot`.

    Outputs go to the event loop in order. A fresh snapshot goes with them several times a second, at each
    change of phase, and before each command is answered.
    """

    def __init__(self, gossip: Gossip) -> None:
        self._gossip, self._inbox = gossip, SimpleQueue[Callable[[Gossip, float], object] | None]()
        self._answers: list[Callable[[], None]] = []
        self.snapshot = gossip.snapshot(time.monotonic())

    def post(self, work: Callable[[Gossip, float], object]) -> None:
        self._inbox.put(work)

    async def ask(self, work: Callable[[Gossip, float], T]) -> T:
        """Returns the work's result once its effects are in `snapshot`, or raises its error."""
        future: Future[T] = Future()

        def run(gossip: Gossip, now: float) -> None:
            if future.set_running_or_notify_cancel():
                try:
                    result = work(gossip, now)
                    self._answers.append(lambda: future.set_result(result))
                except Exception as error:
                    future.set_exception(error)

        self.post(run)
        return await asyncio.wrap_future(future)

    def start(self, deliver: Callable[[list[Output]], None], grant: Callable[[Permit], None]) -> Future[None]:
        """`deliver` runs on the event loop, and `grant` on this thread. The result is the thread's end."""
        loop, ended = asyncio.get_running_loop(), Future[None]()

        def send(outputs: list[Output]) -> None:
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(deliver, outputs)

        def run() -> None:
            ended.set_running_or_notify_cancel()
            try:
                self._run(send, grant)
                ended.set_result(None)
            except Exception as error:
                ended.set_exception(error)

        threading.Thread(target=run, name="gossip", daemon=True).start()
        return ended

    def stop(self) -> None:
        self._inbox.put(None)

    def _run(self, send: Callable[[list[Output]], None], grant: Callable[[Permit], None]) -> None:
        gossip, tick_at, shown_at = self._gossip, 0.0, 0.0
        while True:
            with suppress(Empty):
                work = self._inbox.get(timeout=max(tick_at - time.monotonic(), 0))
                for _ in range(self._inbox.qsize()):  # Acting once on all that has come saves time.
                    if work:
                        work(gossip, time.monotonic())
                        work = self._inbox.get_nowait()
                if not work:
                    return
                work(gossip, time.monotonic())
            now = time.monotonic()
            # Frames that are already here go before the timers, which would take their senders for silent.
            if ticking := now >= tick_at + (0 if self._inbox.empty() else gossip.tick_seconds):
                gossip.tick(now, time.thread_time())
                tick_at = now + gossip.tick_seconds
            outputs: list[Output] = [*gossip.advance(now)]
            called = any(isinstance(output, Called) for output in outputs)
            stale = ticking and now - shown_at >= _SNAPSHOT_SECONDS
            ending = gossip.phase is Phase.DONE and not self.snapshot.may_leave
            if stale or called or ending or self._answers or gossip.phase is not self.snapshot.phase:
                self.snapshot, shown_at = gossip.snapshot(time.monotonic()), now
                outputs.insert(0, self.snapshot)
            if outputs:
                send(outputs)
            grant(gossip.permit)
            while self._answers:
                self._answers.pop()()
