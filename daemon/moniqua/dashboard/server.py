"""Serves the page's files and its feed, to this machine's browser alone."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from pathlib import Path

from moniqua.api.client import Client
from moniqua.dashboard.feed import Feed
from moniqua.transport.web import Reply, serving

_PAGE = Path(__file__).with_name("page")
_KINDS = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
# Refusing other host names stops DNS rebinding. Any port is allowed, so that `ssh -L` works.
_OWN_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
}


@contextmanager
def serve_dashboard(connect: Callable[[], Client], port: int = 0) -> Iterator[str]:
    """Yields the page's address. `connect` is called again whenever the daemon has been lost."""
    files = {
        f"/{file.name}": Reply(file.read_bytes(), kind=f"{kind}; charset=utf-8", headers=_HEADERS)
        for file in _PAGE.iterdir()
        if (kind := _KINDS.get(file.suffix))
    }
    files["/"], feed = files["/index.html"], Feed(connect)

    def answer(path: str, host: str) -> Reply:
        if not _OWN_HOST.fullmatch(host):
            return Reply(b"Open the dashboard at 127.0.0.1 or localhost.\n", HTTPStatus.FORBIDDEN)
        if path == "/fleet.json":
            return Reply(feed.document(), kind="application/json", headers=_HEADERS)
        if asked := re.fullmatch(r"/history/([0-9a-f]{16})\.json", path):
            return Reply(feed.history(asked[1]), kind="application/json", headers=_HEADERS)
        return files.get(path, Reply(b"There is only one page, at /.\n", HTTPStatus.NOT_FOUND))

    with closing(feed), serving("127.0.0.1", port, answer, "--port") as bound:
        yield f"http://127.0.0.1:{bound}/"
