"""A small read-only HTTP server on threads of its own, for metrics, probes and the dashboard."""

import logging
import socket
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any

from moniqua._util.addresses import join_address
from moniqua.transport.channels import cannot_listen

log = logging.getLogger(__name__)

MAX_CONNECTIONS = 64
_IDLE_SECONDS = 10.0  # seconds until a silent client is dropped


@dataclass(frozen=True)
class Reply:
    body: bytes
    status: HTTPStatus = HTTPStatus.OK
    kind: str = "text/plain; charset=utf-8"
    headers: Mapping[str, str] = field(default_factory=dict)


Answer = Callable[[str, str], Reply]  # from a request's path and its Host header


class _Handler(BaseHTTPRequestHandler):
    server: "_Server"
    timeout = _IDLE_SECONDS

    def do_GET(self) -> None:
        reply = self.server.answer(self.path.partition("?")[0], self.headers.get("Host", ""))
        self.send_response(reply.status)
        always = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
        content = {"Content-Type": reply.kind, "Content-Length": str(len(reply.body))}
        for name, value in {**always, **content, **reply.headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(reply.body)

    do_HEAD = do_GET

    def version_string(self) -> str:
        return "moniqua"

    def log_message(self, format: str, *args: Any) -> None:
        """Log nothing, since anyone who can reach the port could flood the log."""


class _Server(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, listener: socket.socket, answer: Answer) -> None:
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket, self.answer = listener, answer
        self._open: dict[Any, None] = {}  # oldest first

    def process_request(self, request: Any, client_address: Any) -> None:
        # Close the oldest connection, so that idle clients cannot block a liveness probe.
        self._open = {other: None for other in self._open if other.fileno() >= 0}
        if len(self._open) >= MAX_CONNECTIONS:
            oldest = next(iter(self._open))
            del self._open[oldest]
            with suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        self._open[request] = None
        super().process_request(request, client_address)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # else the caller has gone
            log.exception("a web request could not be answered")


@contextmanager
def serving(host: str, port: int, answer: Answer, option: str) -> Iterator[int]:
    """Yields the port, which the system picks if given 0. An error tells the user to change `option`."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except (OSError, ValueError, TypeError):
        raise cannot_listen(join_address(host, port), option) from None
    with _Server(listener, answer) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.shutdown()
