"""The daemon's one port: the peer and control services, health and reflection, all behind mutual TLS."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, Protocol
from urllib.parse import unquote

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message_factory import GetMessageClass
from grpc import unary_stream_rpc_method_handler, unary_unary_rpc_method_handler
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from moniqua._util.addresses import join_address, split_address
from moniqua._util.threads import in_thread
from moniqua.errors import MoniquaError, UnreachableError
from moniqua.gossip.link import Link
from moniqua.gossip.scoring.files import MAX_FILE_BYTES
from moniqua.transport import channels
from moniqua.transport.pacer import Pacer
from moniqua.transport.switchboard import MAX_STREAMS, Switchboard
from moniqua.transport.tls import Certificates
from moniqua.v1 import control_pb2 as pb
from moniqua.v1 import peer_pb2

Context = grpc.aio.ServicerContext[Any, Any]
Work = Callable[[Any, Context], Awaitable[Any]]
_SERVICES = {one.full_name: one for f in (pb, peer_pb2) for one in f.DESCRIPTOR.services_by_name.values()}
_JOB_CHUNK_BYTES = 1 << 12  # small, so that beats pass between chunks under --max-rate


class Daemon(Protocol):
    """What the server needs of a node. A MoniquaError from any of these reaches the caller as it is."""

    async def switchboard(self) -> Switchboard: ...
    def job_bytes(self) -> AbstractAsyncContextManager[Iterator[bytes]]: ...
    async def call(self, action: pb.Action.ValueType, everyone: bool) -> list[pb.NodeStatus]: ...
    async def export(self, own: bool) -> Iterator[bytes]: ...
    async def history(self, request: pb.HistoryRequest) -> pb.HistoryReply: ...
    async def exit(self) -> pb.Exit: ...
    def join(self, peers: list[str]) -> None: ...
    async def extend(self, steps: int) -> None: ...
    async def forget(self, name: str) -> None: ...
    async def finish(self) -> None: ...
    async def evaluate(self, file: bytes) -> pb.Evaluation: ...


def _handler(method: MethodDescriptor, work: Work) -> Any:
    """Serve one RPC, with the message types and the kind of streaming that its .proto file gives it."""
    if (
        method.client_streaming and method.server_streaming
    ):  # Link carries raw bytes, which the switchboard counts and parses
        return grpc.stream_stream_rpc_method_handler(work)

    async def handle(message: Any, context: Context) -> Any:
        try:
            return await work(message, context)
        except MoniquaError as error:
            await context.abort(channels.REFUSED, str(error))

    kind: Any = unary_stream_rpc_method_handler if method.server_streaming else unary_unary_rpc_method_handler
    kind = grpc.stream_unary_rpc_method_handler if method.client_streaming else kind
    request, reply = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
    return kind(handle, request.FromString, reply.SerializeToString)


async def _stream(pieces: Iterator[bytes], context: Context, size: int, pacer: Pacer) -> None:
    while data := await in_thread(lambda: next(pieces, b"")):  # A piece may come from the disk.
        for start in range(0, len(data), size):
            await pacer.wait(min(size, len(data) - start))
            await context.write(pb.Chunk(data=data[start : start + size]))


def _methods(daemon: Daemon, pacer: Pacer) -> dict[str, Work]:
    """What each RPC does, by its name in the .proto files. The server does not start if one is missing."""

    async def act(action: pb.Action.ValueType, scope: pb.Scope, _: Context) -> pb.StatusReply:
        return pb.StatusReply(nodes=await daemon.call(action, scope.all))

    async def join(request: pb.JoinRequest, _: Context) -> pb.StatusReply:
        daemon.join(list(request.peers))
        return pb.StatusReply(nodes=await daemon.call(pb.REPORT, False))

    async def extend(request: pb.ExtendRequest, _: Context) -> pb.StatusReply:
        await daemon.extend(request.steps)
        return pb.StatusReply(nodes=await daemon.call(pb.REPORT, False))

    async def forget(request: pb.ForgetRequest, _: Context) -> pb.StatusReply:
        await daemon.forget(request.name)
        return pb.StatusReply(nodes=await daemon.call(pb.REPORT, False))

    async def finish(_: pb.FinishRequest, __: Context) -> pb.StatusReply:
        await daemon.finish()
        return pb.StatusReply(nodes=await daemon.call(pb.REPORT, False))

    async def evaluate(chunks: AsyncIterator[pb.Chunk], _: Context) -> pb.Evaluation:
        file = bytearray()
        async for chunk in chunks:
            file += chunk.data
            if len(file) > MAX_FILE_BYTES:
                raise MoniquaError("The file is over 2 GB, the most that one ONNX file holds.")
        return await daemon.evaluate(bytes(file))

    async def export(request: pb.ExportRequest, context: Context) -> None:
        await _stream(await daemon.export(request.own), context, channels.CHUNK_BYTES, Pacer(None))

    async def fetch_job(_: peer_pb2.FetchJobRequest, context: Context) -> None:
        size = _JOB_CHUNK_BYTES if pacer.limited else channels.CHUNK_BYTES
        async with daemon.job_bytes() as data:
            await _stream(data, context, size, pacer)

    async def link(_: AsyncIterator[bytes], context: Context) -> None:
        host = split_address(unquote(context.peer()).partition(":")[2])[0].removeprefix("::ffff:")
        await (await daemon.switchboard()).carry(Link(host), context.read, context.write)

    return {
        "Status": partial(act, pb.REPORT),
        "Pause": partial(act, pb.PAUSE),
        "Resume": partial(act, pb.RESUME),
        "Stop": partial(act, pb.STOP),
        "Join": join,
        "Extend": extend,
        "Forget": forget,
        "Finish": finish,
        "Evaluate": evaluate,
        "History": lambda request, _: daemon.history(request),
        "AwaitExit": lambda *_: daemon.exit(),
        "Export": export,
        "Link": link,
        "FetchJob": fetch_job,
    }


async def serve(
    daemon: Daemon, listen: str, certificates: Certificates, pacer: Pacer
) -> tuple[grpc.aio.Server, str, int]:
    """Start serving. Returns the server, its IP address and its port, which the system picks if given 0."""
    server = grpc.aio.server(options=channels.SERVER_OPTIONS, maximum_concurrent_rpcs=2 * MAX_STREAMS)
    checks, work = health.aio.HealthServicer(), _methods(daemon, pacer)
    for name, service in _SERVICES.items():
        handlers = {method.name: _handler(method, work[method.name]) for method in service.methods}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])
        await checks.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checks, server)
    reflection.enable_server_reflection((*_SERVICES, health.SERVICE_NAME, reflection.SERVICE_NAME), server)
    address = join_address(*split_address(listen))
    try:
        # Given a name, gRPC would succeed on any free address of it, and hide a port clash.
        address = channels.resolve(address)[0]
        port = server.add_secure_port(address, channels.server_credentials(certificates))
    except (RuntimeError, UnreachableError):
        raise channels.cannot_listen(address, "--listen") from None
    await server.start()
    return server, split_address(address)[0], port
