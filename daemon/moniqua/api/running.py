"""Nodes that run in the background of the user's own process.

gRPC wants one event loop a process, so all of them share one, on a thread of its own. The caller's thread
stays free to run any loop that it has, as a notebook's does.
"""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextlib import ExitStack
from functools import cache
from typing import Any, TypeVar

from moniqua._util.threads import first_of, in_thread
from moniqua.api.client import Client
from moniqua.data.given import Batches
from moniqua.errors import MoniquaError, NotRunningError
from moniqua.node.daemon import Node
from moniqua.node.options import NodeOptions
from moniqua.status import NodeStatus, step_of_total
from moniqua.store.folder import StateFolder
from moniqua.store.jobs import export_stored
from moniqua.transport.calling import Caller

T = TypeVar("T")

_LAST_STEP_SECONDS = 10.0  # A stop waits this long for the training thread, which a batch source may block.
_starting = threading.Lock()
_alive: set["RunningNode"] = set()


class RunningNode(Client):
    """What `moniqua.start` returns: a client of its node, which it can also wait for.

    Leaving its `with` block stops the node and saves it, as does the end of the program.
    """

    def __init__(self, options: NodeOptions) -> None:
        self._options, self._state = options, StateFolder(options.state)
        self._node: Node | None = Node(options)
        self._last = self._node.status()
        self._error_told = False
        _alive.add(self)
        self._life = _submit(self._live(self._node))
        try:
            _submit(self._started(self._node)).result()
            super().__init__(self._state.address(), self._state.token)
        except NotRunningError:  # It has ended already, and `_end` raises if that was a failure.
            self._end()
            super().__init__(self._last.address, self._state.token)
        except BaseException:
            self._end()
            raise

    def __repr__(self) -> str:
        node = self.status()
        state = node.state if self.running else "stopped"
        return f"<RunningNode {node.name!r}: {state}, at {step_of_total(node)}>"

    @property
    def address(self) -> str:
        """What to give other nodes as a peer, with the port that the system chose for port 0."""
        return self.status().address

    @property
    def running(self) -> bool:
        return not self._life.done()

    def status(self) -> NodeStatus:
        """Once the node has stopped, its last status."""
        return _submit(self._status()).result()

    def wait(self, timeout: float | None = None) -> NodeStatus:
        """Block until this node and its neighbours are done, so that it can leave without harm.

        Raises MoniquaError if it fails or is stopped first, and TimeoutError after `timeout` seconds.
        """
        waiting = _submit(self._outcome())
        try:
            return waiting.result(timeout)
        except TimeoutError:
            node = self.status()
            where = f"{node.name} is {node.state}, at {step_of_total(node)}."
            raise TimeoutError(" ".join([where, *node.warnings])) from None
        except Exception:
            self._error_told = True
            raise
        finally:
            waiting.cancel()

    def stop(self, everyone: bool = False) -> list[NodeStatus]:
        """Returns once the node has saved. Raises any failure that `wait` has not raised already."""
        try:
            others = super().stop(everyone)[1:] if everyone and self.running else []
            if others:  # It ends by itself, once it has passed the command on.
                self._life.exception()
        finally:
            super().close()
            self._end()
        return [self._last, *others]

    def close(self) -> None:
        self.stop()

    def _line(self) -> Caller:
        if not self.running:  # Another node may have its port by now.
            raise NotRunningError(f"{self._last.name} has stopped. Start it again with the same state.")
        return super()._line()

    def _model(self, own: bool) -> bytes:
        return super()._model(own) if self.running else export_stored(self._state.path, own)[0]

    def _end(self) -> None:
        if node := self._node:
            _loop().call_soon_threadsafe(node.stop)
        if self._life.exception() and not self._error_told:
            self._error_told = True
            self._life.result()

    async def _live(self, node: Node) -> None:
        try:
            await node.run()
            self._raise_if_failed(node)
        finally:
            self._last = node.status()
            # An exit in mid-step would unload ONNX Runtime under the thread's feet.
            if node.session and (training := node.session.parts.training) and training.is_alive():
                await in_thread(lambda: training.join(_LAST_STEP_SECONDS))
            self._node = None  # This frees the model and the data.
            _alive.discard(self)

    async def _started(self, node: Node) -> None:
        """A job that must come from a peer may be long on its way, so that is not waited for."""
        fetches = self._options.peers and not self._options.job
        if await first_of(node.listening.wait() if fetches else node.switchboard(), self._ended()):
            raise NotRunningError

    async def _ended(self) -> None:
        life = asyncio.wrap_future(self._life)
        life.add_done_callback(lambda _: life.exception())  # `_end` and `_outcome` report it.
        await asyncio.wait([life])

    async def _status(self) -> NodeStatus:
        return self._node.status() if self._node else self._last

    async def _outcome(self) -> NodeStatus:
        if node := self._node:
            try:
                if not await first_of(node.finished(), self._ended()):
                    return node.status()
            finally:
                self._raise_if_failed(node)
        await self._ended()
        self._life.result()
        if self._last.state != "done":
            raise NotRunningError(f"{self._last.name} was stopped before the job was done.")
        return self._last

    def _raise_if_failed(self, node: Node) -> None:
        if failure := node.failure:
            data = self._options.data
            raise MoniquaError(failure.text) from (data.failure if isinstance(data, Batches) else None)


def _submit(work: Coroutine[Any, Any, T]) -> Future[T]:
    with _starting:
        return asyncio.run_coroutine_threadsafe(work, _loop())


@cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="moniqua", daemon=True).start()
    threading.Thread(target=_stop_at_exit, name="moniqua-exit").start()
    return loop


def _stop_at_exit() -> None:
    """Not atexit: saving needs a new thread, which Python no longer starts by then."""
    this = threading.current_thread()
    while others := [t for t in threading.enumerate() if t is not this and not t.daemon and t.is_alive()]:
        others[0].join()
    with ExitStack() as stack:
        for node in list(_alive):
            stack.callback(node._end)
