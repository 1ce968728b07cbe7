"""Running things side by side: blocking work off the event loop, and tasks that end together."""

import asyncio
import os
import sys
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager, suppress
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")

_NICENESS = 5


def lower_priority() -> None:
    """Let gossip go before this thread and any that it starts, since a late reply stalls a neighbour too."""
    if sys.platform == "linux":  # Elsewhere the priority belongs to the whole process.
        with suppress(OSError):
            os.nice(_NICENESS)


async def in_thread(work: Callable[[], T]) -> T:
    """Unlike asyncio.to_thread, a lookup that hangs on a dead network does not hold up the exit."""
    result: Future[T] = Future()

    def run() -> None:
        if result.set_running_or_notify_cancel():
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return await asyncio.wrap_future(result)


@contextmanager
def serial_thread() -> Iterator[Callable[[Callable[[], None]], None]]:
    """Gives a function that queues work for one thread. Leaving waits until all of it has run.

    A ThreadPoolExecutor would refuse work once the interpreter is exiting, which is when nodes save.
    """
    queue = SimpleQueue[Callable[[], None] | None]()

    def run() -> None:
        while work := queue.get():
            work()

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield queue.put
    finally:
        queue.put(None)
        thread.join()


@asynccontextmanager
async def entered_in_thread(context: AbstractContextManager[T]) -> AsyncIterator[T]:
    """For a context that blocks when it is entered or left."""
    stack = ExitStack()
    try:
        yield await in_thread(lambda: stack.enter_context(context))
    finally:
        await in_thread(stack.close)


async def first_of(*work: Coroutine[Any, Any, object]) -> int:
    """Run until one ends, then cancel the rest and wait for them. Returns its place, or raises any error."""
    tasks = [asyncio.create_task(one) for one in work]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in (*done, *tasks):
        if not task.cancelled():
            task.result()
    return min(map(tasks.index, done))
