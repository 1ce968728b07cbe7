"""The daemon: opens its port, gets its job, trains and gossips until it is stopped."""

import asyncio
import logging
import socket
import time
from collections.abc import AsyncIterator
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, asynccontextmanager, nullcontext, suppress
from dataclasses import asdict
from functools import partial
from random import SystemRandom

from moniqua._util.addresses import clean_address, join_address, split_address
from moniqua._util.text import parse_rate, plain
from moniqua._util.threads import first_of, in_thread
from moniqua.data import Shard
from moniqua.errors import MoniquaError
from moniqua.gossip.core import OTHER_JOB, Card
from moniqua.gossip.membership.overlay import MAX_TARGETS
from moniqua.gossip.membership.roster import MAX_STEPS, Phase
from moniqua.job.job import MAX_BYTES, TOKEN_FILE, Job
from moniqua.metrics import METRICS_PORT, serve_metrics
from moniqua.node import reporting
from moniqua.node.autosave import Saver
from moniqua.node.options import NodeOptions
from moniqua.node.replica import Replica
from moniqua.status import UNANSWERED, NodeStatus
from moniqua.store.folder import StateFolder
from moniqua.store.history import History
from moniqua.store.jobs import choose_job, keep_job, require_own
from moniqua.tokens import Token
from moniqua.transport import channels, tls
from moniqua.transport.fetching import Fetcher
from moniqua.transport.pacer import Pacer
from moniqua.transport.server import serve
from moniqua.transport.switchboard import Switchboard
from moniqua.v1 import control_pb2 as pb
from moniqua.v1.peer_pb2 import Call

log = logging.getLogger(__name__)

_ANSWER_SECONDS = 3.0, 8.0  # that a command waits for the slowest node of a small fleet, and of a large one
_RELAY_SECONDS = 1.0  # that a node told to stop goes on passing the command along
_GREETING_SECONDS = 3.0  # that a node which was done already waits to hear of an extension
_REPEAT_SECONDS = 60.0  # that a warning must be gone for, to be logged again
_PROBE_SECONDS = 5.0  # that a probe waits for the event loop
_HISTORY_ROWS = 400  # in a reply
_LOOPBACK = {"::": "127.0.0.1", "0.0.0.0": "127.0.0.1"}


class Node:
    def __init__(self, options: NodeOptions) -> None:
        self._options, self._state = options, StateFolder(options.state)
        self._host, self._port = split_address(options.listen)
        # These are used only later, and a mistake in them should show at once.
        if options.advertise:
            split_address(options.advertise)
        if options.shard:
            Shard.parse(options.shard)
        self._pacer = Pacer(parse_rate(options.max_rate) if options.max_rate else None)
        self._peers: list[str] = []
        self._fetcher: Fetcher | None = None
        self._packed: asyncio.Task[bytes] | None = None
        self._downloads = 0
        self._exporting = asyncio.Lock()
        self._job: Job | None = None
        self._running: tuple[Replica, Switchboard] | None = None
        self._metrics = split_address(options.metrics, METRICS_PORT) if options.metrics else None
        self.listening = asyncio.Event()
        self._prepared, self._stopping = asyncio.Event(), asyncio.Event()
        self._asked_for_job = False
        self._phase, self._poked = Phase.JOINING, False
        self.join(list(options.peers))

    async def run(self) -> None:
        """Returns once the node has stopped and saved."""
        options, self._loop = self._options, asyncio.get_running_loop()
        token = self._read_token()
        self._job = choose_job(self._state, options.job, fetchable=bool(self._peers))
        if not self._job and not self._peers:
            raise MoniquaError("This device has no job yet. Give --job, or --peers to fetch it from.")
        certificates = tls.issue(token)
        self._credentials = channels.client_credentials(certificates)
        with self._state.claim(), self._serving_metrics() as metrics_port:
            self._history = History(self._state.history, self.status)
            server, host, self._port = await serve(self, options.listen, certificates, self._pacer)
            try:
                self._state.publish(join_address(_LOOPBACK.get(host, host), self._port), token)
                log.info("%s listens on %s", options.name, join_address(self._host, self._port))
                if self._metrics:
                    log.info("metrics are at http://%s/metrics", join_address(self._metrics[0], metrics_port))
                self.listening.set()
                if await first_of(self._stopping.wait(), self._prepare()):
                    await self._live()
            finally:
                await server.stop(0.2)

    @property
    def ready(self) -> bool:
        """Whether it has done its own part. Waiting for peers, or for one to send the job, is healthy."""
        started = self._prepared.is_set() or self._asked_for_job
        return started and not self.stopping and self._phase is not Phase.FAILED

    @property
    def stopping(self) -> bool:
        return self._stopping.is_set()

    @property
    def replica(self) -> Replica | None:
        return self._running[0] if self._running else None

    @property
    def training_error(self) -> str | None:
        return self.replica.worker.error if self.replica and self.replica.worker else None

    @property
    def may_leave(self) -> bool:
        """Whether it is done, and no neighbour still needs it."""
        links = self.replica.member.links if self.replica else ()
        return self._phase is Phase.DONE and not any(link.id and link.phase < Phase.DONE for link in links)

    def stop(self) -> None:
        self._stopping.set()

    def status(self) -> NodeStatus:
        return NodeStatus.of(self._report())

    async def history(self) -> pb.HistoryReply:
        rows = self._history.rows(_HISTORY_ROWS)
        return pb.HistoryReply(rows=[pb.HistoryRow(**asdict(row)) for row in rows])

    def join(self, peers: list[str]) -> None:
        wanted = list(dict.fromkeys([*self._peers, *map(clean_address, peers)]))
        if len(wanted) > MAX_TARGETS:
            raise MoniquaError(f"Over {MAX_TARGETS:,} peers are listed. A few are enough to find the rest.")
        self._peers = wanted
        if self._running:
            replica, board = self._running
            replica.listed = wanted
            for peer in wanted:
                board.add(peer)
        elif self._fetcher:
            for peer in wanted:
                self._fetcher.add(peer)

    async def extend(self, steps: int) -> None:
        replica, board = self._require_running()
        progress = replica.progress
        total = max(progress.total, progress.fleet_steps) + steps
        if not steps or total > MAX_STEPS:
            raise MoniquaError(f"Cannot add {steps} steps. A job has from 1 to {MAX_STEPS:,}.")
        replica.member.standing.extend_to(total, progress.fleet_steps)
        board.advance()

    async def call(self, action: pb.Action.ValueType, everyone: bool) -> list[pb.NodeStatus]:
        if action in (pb.PAUSE, pb.RESUME):
            self._require_running()
        if not (everyone and self._running):
            return [self._act(action, relay=False)]
        (replica, board), call = self._running, Call(id=SystemRandom().getrandbits(64), action=action)
        member, (shortest, longest) = replica.member, _ANSWER_SECONDS
        missing = member.standing.alive_ids | {link.id for link in member.links if link.id}
        deadline = time.monotonic() + min(max(shortest, len(missing) / 10), longest)
        member.calls.receive(call, None, time.monotonic())
        board.flush()
        answers = member.calls.answers[call.id]
        try:
            while (missing := missing - {a.id for a in answers}) and time.monotonic() < deadline:
                if self._stopping.is_set():
                    break
                await asyncio.sleep(0.002)
        finally:
            del member.calls.answers[call.id]
        if missing:
            answers[0].warnings.append(f"{len(missing)} more nodes {UNANSWERED} in time. Try again.")
        return [answers[0], *sorted(answers[1:], key=lambda status: (status.name, status.address))]

    async def export(self, own: bool) -> bytes:
        replica, board = self._require_running()
        async with self._exporting:  # each takes a few copies of the model
            alone = own or replica.member.standing.phase is Phase.DONE
            weights = replica.own_weights() if alone else await replica.averaged_weights(board.flush)
            return await in_thread(lambda: replica.to_onnx(weights))

    async def switchboard(self) -> Switchboard:
        await self._prepared.wait()
        return self._require_running()[1]

    @asynccontextmanager
    async def job_bytes(self) -> AsyncIterator[bytes]:
        """One copy serves all the downloads under way."""
        if not self._job:
            raise MoniquaError(f"{self._options.name} has no job yet either.")
        self._packed = self._packed or asyncio.create_task(in_thread(self._job.to_bytes))
        self._downloads += 1
        try:
            yield await asyncio.shield(self._packed)
        finally:
            self._downloads -= 1
            if not self._downloads:
                self._packed = None

    def _serving_metrics(self) -> AbstractContextManager[int]:
        async def status() -> NodeStatus:
            return self.status()

        def ask() -> NodeStatus:
            try:
                return asyncio.run_coroutine_threadsafe(status(), self._loop).result(_PROBE_SECONDS)
            except (RuntimeError, CancelledError):  # the loop is closing
                raise TimeoutError from None

        return serve_metrics(*self._metrics, ask, lambda: self.ready) if self._metrics else nullcontext(0)

    def _require_running(self) -> tuple[Replica, Switchboard]:
        if not self._running:
            raise MoniquaError("The daemon is still getting its job ready. Try again soon.")
        return self._running

    def _read_token(self) -> Token:
        options = self._options
        if path := options.token_file or (options.job and options.job / TOKEN_FILE):
            if not options.token_file and options.job and not path.exists():
                Job.load(options.job)  # a missing job is the likelier mistake, so it is named first
            return Token.read(path)
        if not self._state.token.exists():
            raise MoniquaError("Give --job on the first device, or --token-file and --peers on the others.")
        return Token.read(self._state.token)

    async def _prepare(self) -> None:
        options = self._options
        job = self._job = self._job or await self._fetch_job()
        card = Card(job.identity, options.name, self._port, self._public_address())
        replica = await in_thread(lambda: Replica(job, options, card, self._act, self._poke))
        await in_thread(lambda: keep_job(self._state, job))
        self._running = replica, Switchboard(replica.member, self._credentials, self._pacer, self._changed)
        # --peers replaces the list of earlier runs, or an address could never be taken back.
        self.join([] if options.peers else replica.listed)

    async def _live(self) -> None:
        replica, board = self._require_running()
        saver = Saver(replica, self._options.checkpoint_every)
        self._prepared.set()
        if replica.worker:
            replica.worker.start()
        try:
            duties = board.run(), saver.run(), replica.keep_scoring()
            await first_of(self._stopping.wait(), self._watch(replica, board), *duties)
        finally:
            self._stopping.set()
            if replica.worker:
                replica.worker.stop()
            self._history.close()
            farewell = board.hang_up("the job is done" if self._phase is Phase.DONE else "stopping")
            await asyncio.gather(farewell, saver.finish())
            log.info("stopped at step %d of %d", replica.progress.fleet_steps, replica.progress.total)

    def _public_address(self) -> str:
        """Empty where the node listens on every interface: each peer then uses the address that it sees."""
        if given := self._options.advertise:
            return join_address(*split_address(given, self._port))
        return "" if self._host in _LOOPBACK else join_address(self._host, self._port)

    async def _fetch_job(self) -> Job:
        fetcher = self._fetcher = Fetcher(self._credentials, MAX_BYTES)
        self._asked_for_job = True
        self.join([])
        try:
            while True:
                peer, data = await fetcher.next()
                try:
                    job = await in_thread(partial(Job.from_bytes, data))
                except MoniquaError as error:
                    fetcher.reject(peer, error)
                    continue
                log.info("fetched the job from %s", peer)
                await in_thread(partial(require_own, self._state, job))
                return job
        finally:
            self._fetcher = None
            fetcher.close()

    async def _watch(self, replica: Replica, board: Switchboard) -> None:
        """Logs new warnings, and returns or raises when it is time to exit."""
        member, said = replica.member, dict[str, float]()
        cpu, exchanges = time.thread_time(), 0
        listens_until = time.monotonic() + _GREETING_SECONDS * member.standing.finished
        while True:
            await asyncio.sleep(2 * board.tick_seconds)
            now = time.monotonic()
            if (count := member.mixer.completed - exchanges) >= 4:
                member.policy.learn_cost((time.thread_time() - cpu) / count)
                cpu, exchanges = time.thread_time(), member.mixer.completed
            said = {warning: when for warning, when in said.items() if now - when < _REPEAT_SECONDS}
            for warning in reporting.warnings(replica, board, now):
                if warning not in said:
                    log.warning("%s", plain(warning))
                said[warning] = now
            self._history.note(self._phase.label, replica.accuracy)
            _refuse_strange_fleet(replica, board, self._options)
            if self._options.exit_when_done:
                if error := self.training_error:
                    raise MoniquaError(error)
                if self.may_leave and now >= listens_until:
                    await replica.score()
                    self._history.note(self._phase.label, replica.accuracy)
                    return

    def _poke(self) -> None:
        """From the training thread."""

        def advance() -> None:
            self._poked = False
            replica, board = self._require_running()
            replica.look_after()
            board.advance()

        if not self._poked:
            self._poked = True
            with suppress(RuntimeError):  # the loop has closed
                self._loop.call_soon_threadsafe(advance)

    def _changed(self) -> None:
        if self._stopping.is_set():
            return
        replica, _ = self._require_running()
        replica.look_after()
        if (phase := replica.member.standing.phase) is not self._phase:
            if phase.label != self._phase.label:
                log.info(
                    "%s, at step %d of %d", phase.label, replica.progress.fleet_steps, replica.progress.total
                )
            self._phase = phase
            self._history.note(phase.label)

    def _act(self, action: pb.Action.ValueType, relay: bool = True) -> pb.NodeStatus:
        if action == pb.STOP:
            self._loop.call_later(_RELAY_SECONDS if relay else 0, self.stop)
        elif action != pb.REPORT:
            replica, board = self._require_running()
            replica.member.standing.paused = action == pb.PAUSE
            board.advance()
        return self._report()

    def _report(self) -> pb.NodeStatus:
        address = self._public_address() or join_address(socket.gethostname(), self._port)
        status = pb.NodeStatus(name=self._options.name, address=address, state=Phase.JOINING.label)
        if self._running:
            reporting.describe(status, *self._running, time.monotonic())
        elif self._fetcher:
            status.warnings.extend(list(self._fetcher.problems.values())[: reporting.MAX_PROBLEMS])
        return status


def _refuse_strange_fleet(replica: Replica, board: Switchboard, options: NodeOptions) -> None:
    """A newcomer whose --peers all turn it away has been given the wrong token or job.

    So has a device that was to take its peers' job, and found an earlier one in its state folder. Only first
    answers count, so a node that was waiting already outlives a stranger on its list.
    """
    member, refusals = replica.member, []
    newcomer = not member.progress.fleet_steps and len(member.standing.roster) == 1
    if member.lost or any(link.id for link in member.links) or (options.job and not newcomer):
        return
    for name in map(clean_address, options.peers):
        answers = [board.first_answers.get(address, "") for address in board.names[name]]
        if newcomer and (wrong := [text for text in answers if channels.WRONG_TOKEN in text]):
            refusals.append(wrong[0])
        elif any(OTHER_JOB in text for text in answers):
            refusals.append(f"The peer {name} {OTHER_JOB}.")
        elif not board.reaches(name):  # else it is this node itself
            return
    if refusals:
        raise MoniquaError(refusals[0])
