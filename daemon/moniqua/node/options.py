"""How one daemon is started."""

import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from moniqua._util.addresses import DEFAULT_PORT
from moniqua.errors import MoniquaError
from moniqua.store.folder import DEFAULT_STATE

if TYPE_CHECKING:
    from moniqua.data import Source

MAX_NAME = 200
MAX_THREADS = 1024


@dataclass(frozen=True, kw_only=True)
class NodeOptions:
    """The options of `moniqua start`. Without `job`, the state folder or a peer supplies it."""

    data: "Source | None"  # None for a node that only mixes
    job: Path | None = None
    token_file: Path | None = None
    shard: str | None = None
    eval_data: "Source | None" = None
    listen: str = f"[::]:{DEFAULT_PORT}"
    advertise: str | None = None
    peers: Sequence[str] = ()
    state: Path = DEFAULT_STATE
    name: str = field(default_factory=socket.gethostname)
    provider: str = "auto"
    threads: int | None = None
    max_rate: str | None = None
    metrics: str | None = None  # HOST:PORT, for Prometheus and probes
    checkpoint_every: float | None = None  # seconds
    exit_when_done: bool = False

    def __post_init__(self) -> None:
        """Mistakes that would otherwise show only once a peer has sent the job."""
        for flag, path in (("--data", self.data), ("--eval-data", self.eval_data)):
            if isinstance(path, Path) and not os.path.lexists(path):
                raise MoniquaError(f"Cannot find {path}. Check the path given to {flag}.")
        if not (self.name.isprintable() and 0 < len(self.name) <= MAX_NAME):
            raise MoniquaError(f"Give --name 1 to {MAX_NAME} printable characters.")
        if self.threads is not None and not 0 < self.threads <= MAX_THREADS:
            raise MoniquaError(f"Give --threads a number from 1 to {MAX_THREADS}.")
        if self.checkpoint_every is not None and not self.checkpoint_every > 0:
            raise MoniquaError("Give --checkpoint-every a number of seconds above 0.")
