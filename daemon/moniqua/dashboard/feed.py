"""The document that the page draws. The fleet is asked only while someone looks, and once for all tabs."""

import json
import threading
import time
from collections.abc import Callable
from dataclasses import asdict
from math import inf
from typing import Any

from moniqua._util.text import plain
from moniqua.api import overview
from moniqua.api.client import Client
from moniqua.errors import MoniquaError
from moniqua.status import FORMAT

_SHORTEST = 2.0  # seconds between calls


def _ask(client: Client) -> dict[str, Any]:
    nodes = client.fleet()
    return {
        "taken": time.monotonic(),
        "nodes": [asdict(node) for node in (nodes[0], *sorted(nodes[1:], key=overview.by_name))],
        "absent": [asdict(peer) for peer in overview.absent(nodes)],
        "warnings": [{"who": who, "text": text} for who, text in overview.grouped_warnings(nodes)],
        "history": [asdict(row) for row in client.history()],
    }


def _plainly(value: Any) -> Any:
    """Escape control characters, since a browser obeys those that reverse the direction of text."""
    if isinstance(value, dict):
        return {key: _plainly(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plainly(item) for item in value]
    return plain(value) if isinstance(value, str) else value


class Feed:
    def __init__(self, connect: Callable[[], Client], clock: Callable[[], float] = time.monotonic) -> None:
        self._answers, self._clock = overview.follow(connect, _ask), clock
        self._lock = threading.Lock()
        self._fleet: dict[str, Any] | None = None  # the last answer, which is still shown after an error
        self._document, self._due = b"", -inf

    def document(self) -> bytes:
        with self._lock:
            if self._clock() >= self._due:
                answer, error, wait = next(self._answers), None, _SHORTEST
                if isinstance(answer, MoniquaError):
                    error = str(answer)
                else:
                    self._fleet, wait = answer, max(wait, overview.poll_seconds(len(answer["nodes"])))
                values = {"format": FORMAT, "error": error, "every": wait, "fleet": self._fleet}
                self._document, self._due = json.dumps(_plainly(values)).encode(), self._clock() + wait
            return self._document

    def close(self) -> None:
        with self._lock:
            self._due = inf
            self._answers.close()
