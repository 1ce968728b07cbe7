"""Tells systemd how the daemon is doing, by the protocol of sd_notify(3). Without systemd it does nothing."""

import os
import socket
import sys
from contextlib import suppress
from math import inf

_STATUS_SECONDS = 5.0  # between messages while nothing changes but the figures
_GRACE_USEC = 120_000_000  # each message extends the time allowed for starting by this


class Notifier:
    def __init__(self) -> None:
        path = os.environ.get("NOTIFY_SOCKET", "")
        self._path = "\0" + path[1:] if path.startswith("@") else path
        watchdog = os.environ.get("WATCHDOG_USEC", "")
        self._every = min(_STATUS_SECONDS, int(watchdog) / 4e6 if watchdog.isdecimal() else inf)
        self._stage, self._told, self._ready = ("", ""), -inf, False

    def tell(self, now: float, state: str, text: str, ready: bool, stopping: bool) -> None:
        """Call this often, from the event loop, since it feeds the watchdog. `text` is one line."""
        if sys.platform == "win32":
            return
        self._ready |= ready  # systemd has no way to withdraw readiness
        # Reading the data and compiling can take minutes on a small device.
        stage = "READY=1" if self._ready else f"EXTEND_TIMEOUT_USEC={_GRACE_USEC}"
        stage = "STOPPING=1" if stopping else stage
        if not self._path or ((stage, state) == self._stage and now - self._told < self._every):
            return
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as line:
            line.setblocking(False)
            line.sendto(f"{stage}\nWATCHDOG=1\nSTATUS={text[:500]}\n".encode(), self._path)
            self._stage, self._told = (stage, state), now
