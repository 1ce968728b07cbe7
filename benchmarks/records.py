"""A file of finished runs. Each JSON line holds what a run was given, what it measured, and the machine."""

import json
import os
import platform
import re
from pathlib import Path
from typing import Any


def _machine() -> str:
    cpu = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {cpu[1] if cpu else platform.machine()}"


class Records:
    """A line is found only by all that its run was given, so a run whose settings changed is made again."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lines = [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []

    @property
    def machines(self) -> list[str]:
        return sorted({line["machine"] for line in self._lines})

    def find(self, given: dict[str, Any]) -> dict[str, Any] | None:
        """The newest result."""
        return next((line["result"] for line in reversed(self._lines) if line["given"] == given), None)

    def add(self, given: dict[str, Any], result: dict[str, Any]) -> None:
        self._lines.append({"given": given, "result": result, "machine": _machine()})
        with self._path.open("a") as file:
            file.write(json.dumps(self._lines[-1]) + "\n")
