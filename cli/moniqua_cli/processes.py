"""Real daemons on this machine, as child processes on loopback."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from moniqua.api.client import Client
from moniqua.errors import MoniquaError, NotRunningError, UnreachableError
from moniqua.status import NodeStatus

LOG_FILE = "log.txt"


class Child:
    """One daemon process. It stops when its input closes, so it never outlives this one."""

    def __init__(self, state: Path, arguments: Sequence[str]) -> None:
        self.state = state
        self._client: Client | None = None
        state.mkdir(mode=0o700, parents=True)
        command = [sys.executable, "-P", "-m", "moniqua_cli", "start", "--listen", "127.0.0.1:0"]
        command += ["--state", str(state), "--name", state.name, "--stop-with-input", *arguments]
        # These would set options meant for the user's own daemon, such as its peers.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("MONIQUA_")}
        with (state / LOG_FILE).open("wb") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=environment
            )

    @property
    def client(self) -> Client:
        while self._client is None:
            self._require_alive()
            with suppress(NotRunningError):
                self._client = Client.of_state(self.state)
            time.sleep(0.02)
        return self._client

    def status(self) -> NodeStatus:
        while True:
            self._require_alive()
            with suppress(UnreachableError):  # starved of CPU, or about to exit with its reason
                return self.client.status()
            time.sleep(0.1)

    def terminate(self) -> None:
        if self._client:
            self._client.close()
        assert self._process.stdin
        self._process.stdin.close()  # on Windows a signal would give it no time to save

    def wait(self) -> int:
        return self._process.wait()

    def _require_alive(self) -> None:
        if self._process.poll() is not None:
            lines = (self.state / LOG_FILE).read_text(errors="replace").splitlines() or ["it was killed"]
            raise MoniquaError(f"{self.state.name} stopped: {lines[-1].removeprefix('Error: ')}")


@contextmanager
def fleet(folder: Path, arguments: Sequence[Sequence[str]]) -> Iterator[list[Child]]:
    """One daemon for each list of arguments, each told of the others. All have stopped when this ends."""
    children: list[Child] = []
    with ExitStack() as stack:
        stack.callback(lambda: [child.wait() for child in children])
        for index, own in enumerate(arguments):
            children.append(Child(folder / f"node{index}", own))
            stack.callback(children[-1].terminate)
        addresses = [child.status().address for child in children]
        # Join the daemons in a ring, from which other topologies grow. The last daemon gets both of its
        # neighbours at once, so that training cannot start before the ring is closed.
        for index, child in enumerate(children[1:], 1):
            child.client.join([addresses[index - 1], *addresses[: child is children[-1]]])
        yield children
