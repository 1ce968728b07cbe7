"""Carries a Member's links over gRPC streams: dials, reads, writes and keeps its time."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from moniqua._util.addresses import split_address
from moniqua._util.threads import in_thread
from moniqua.errors import MoniquaError
from moniqua.gossip.core import Member
from moniqua.gossip.link import Link
from moniqua.gossip.membership.roster import Phase
from moniqua.transport import channels
from moniqua.transport.pacer import FRAMING, Pacer
from moniqua.v1.peer_pb2 import Frame

log = logging.getLogger(__name__)

LINK_METHOD = "/moniqua.v1.Peer/Link"
MAX_FRAMES = 20_000  # a second, on one link
MAX_QUEUED = 16 << 20  # bytes that a peer has not read
MAX_STREAMS = 128
_TICK, _SLOW_TICK = 0.05, 0.25  # seconds
_FAREWELL = 0.5  # seconds that a closed link gets to send its last frames
_RESOLVE_SECONDS = 3.0
_OVERHEAD = 64  # bytes of memory around a queued message

Read = Callable[[], Awaitable[Any]]
Write = Callable[[bytes], Awaitable[None]]


@dataclass
class _Wire:
    queue: deque[bytes] = field(default_factory=deque)
    queued: int = 0  # bytes
    mail: asyncio.Event = field(default_factory=asyncio.Event)
    closed: asyncio.Event = field(default_factory=asyncio.Event)


class Switchboard:
    def __init__(
        self, member: Member, credentials: grpc.ChannelCredentials, pacer: Pacer, changed: Callable[[], None]
    ) -> None:
        self._member, self._credentials, self._pacer, self._changed = member, credentials, pacer, changed
        self._wires: dict[Link, _Wire] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._open = True
        self.names: dict[str, list[str]] = {}  # the addresses of each peer that the user listed
        self.unresolved: dict[str, str] = {}
        self.first_answers: dict[str, str] = {}  # how the first try at each listed address ended
        self.bytes_sent = self.bytes_received = 0

    def add(self, name: str) -> None:
        if name not in self.names:
            self.names[name] = []
            self._member.overlay.resolve(name, [])  # a lockstep job waits for it
            self._spawn(self._follow(name))

    def reaches(self, name: str) -> bool:
        """Whether a living node of this fleet is at any of a listed name's addresses."""
        targets, alive = self._member.overlay.targets, self._member.standing.alive_ids
        return any(address in targets and targets[address].id in alive for address in self.names[name])

    def advance(self) -> None:
        """Let the member act on something that changed outside it."""
        if self._open:
            self._member.advance(time.monotonic())
            self.flush()

    def flush(self) -> None:
        for link, wire in self._wires.items():
            if link.outbox:
                for frame in link.outbox:
                    frame.steps = self._member.progress.steps
                    wire.queue.append(frame.SerializeToString())
                    wire.queued += len(wire.queue[-1]) + _OVERHEAD
                link.outbox.clear()
                wire.mail.set()
            if wire.queued > MAX_QUEUED:
                self._member.close(link, "the peer does not read its messages", time.monotonic(), down=True)
            if link.closed:
                wire.closed.set()
        self._changed()

    async def run(self) -> None:
        while True:
            for address in self._member.tick(time.monotonic()):
                self._spawn(self._dial(address))
            self.flush()
            await asyncio.sleep(self.tick_seconds)

    @property
    def tick_seconds(self) -> float:
        """Longer while little happens: each wake-up costs an idle device power."""
        progress, phase = self._member.progress, self._member.standing.phase
        slow = progress.running and progress.step_seconds > _SLOW_TICK
        return _SLOW_TICK if slow or phase in (Phase.PAUSED, Phase.DONE, Phase.FAILED) else _TICK

    async def hang_up(self, reason: str) -> None:
        self._open = False
        for link in list(self._member.links):
            self._member.close(link, reason, time.monotonic(), leaving=True)
        self.flush()
        deadline = time.monotonic() + 2 * _FAREWELL
        while self._wires and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def carry(self, link: Link, read: Read, write: Write) -> None:
        """Serve one stream until either end closes it."""
        if not self._open or len(self._wires) >= MAX_STREAMS:
            if link.dialled:
                self._member.overlay.failed(link.dialled, "too many connections", time.monotonic())
            return
        wire = self._wires[link] = _Wire()
        self._member.connected(link, time.monotonic())
        tasks = [self._spawn(self._read(link, read)), self._spawn(self._write(link, write, wire))]
        try:
            self.flush()
            await wire.closed.wait()
            wire.mail.set()
            # Hanging up discards what is still on its way, so the dialler lets the other end do it.
            await asyncio.wait(tasks if link.dialled else tasks[1:], timeout=_FAREWELL)
        finally:
            for task in tasks:
                task.cancel()
            del self._wires[link]
            self._member.close(link, "connection lost", time.monotonic(), down=True)
            link.outbox.clear()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _read(self, link: Link, read: Read) -> None:
        reason, second, frames = "connection lost", 0, 0
        try:
            while isinstance(data := await read(), bytes):
                now = time.monotonic()
                second, frames = int(now), frames + 1 if int(now) == second else 1
                if frames > MAX_FRAMES:
                    reason = f"the peer sent over {MAX_FRAMES:,} messages in a second"
                    break
                link.bytes_received += len(data) + FRAMING
                self.bytes_received += len(data) + FRAMING
                self._member.receive(link, Frame.FromString(data), now)
                self.flush()
        except grpc.RpcError as error:
            if error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED:
                reason = "a message or the number of calls was over the limit"
            elif not link.id:
                reason = str(channels.explain(error, link.dialled or link.host))
        except DecodeError:
            reason = "the peer sent a malformed message"
        except grpc.aio.BaseError:
            pass
        except Exception:
            log.exception("a message from %s could not be handled", link.name or link.host)
            reason = "a fault in Moniqua; please report the log"
        self._member.close(link, reason, time.monotonic(), down=True)
        self.flush()

    async def _write(self, link: Link, write: Write, wire: _Wire) -> None:
        # The reader sees the same failure, and reports it.
        with suppress(grpc.RpcError, grpc.aio.BaseError, asyncio.InvalidStateError):
            while wire.queue or not wire.closed.is_set():
                if not wire.queue:
                    wire.mail.clear()
                    await wire.mail.wait()
                    continue
                data = wire.queue.popleft()
                wire.queued -= len(data) + _OVERHEAD
                await self._pacer.wait(len(data))
                link.bytes_sent += len(data) + FRAMING
                self.bytes_sent += len(data) + FRAMING
                await write(data)

    async def _dial(self, address: str) -> None:
        overlay = self._member.overlay
        target = overlay.targets.get(address)
        try:
            answer = await self._connect(address, target.failures if target else 0)
        except MoniquaError as error:
            overlay.failed(address, answer := str(error), time.monotonic())
        if target and target.listed:
            self.first_answers.setdefault(address, answer)

    async def _connect(self, address: str, attempt: int) -> str:
        """Returns why the link ended. There is no link until the peer has answered."""
        found = await in_thread(lambda: channels.resolve(address))
        resolved, options = found[attempt % len(found)], channels.CLIENT_OPTIONS
        link = Link(split_address(resolved)[0], dialled=address)
        async with grpc.aio.secure_channel(channels.target(resolved), self._credentials, options) as channel:
            call: grpc.aio.StreamStreamCall[bytes, bytes] = channel.stream_stream(LINK_METHOD)()
            try:
                await asyncio.wait_for(call.wait_for_connection(), channels.CONNECT_SECONDS)
            except TimeoutError:
                raise channels.unreachable(address, "no answer") from None
            except grpc.RpcError as error:
                raise channels.explain(error, address) from None
            await self.carry(link, call.read, call.write)
        return link.closed or ""

    async def _follow(self, name: str) -> None:
        """Keep a listed name resolved: devices move, and a service's name gains addresses."""
        overlay = self._member.overlay
        while True:
            try:
                addresses = await in_thread(lambda: channels.resolve(name))
                self.unresolved.pop(name, None)
                self.names[name] = addresses
                overlay.resolve(name, addresses)
                if addresses == [name]:
                    return
            except MoniquaError as error:
                self.unresolved[name] = str(error)
            for _ in range(10):  # a name that works is looked up a tenth as often
                await asyncio.sleep(_RESOLVE_SECONDS)
                if name in self.unresolved or not self.reaches(name):
                    break
