"""Real nodes inside the test's own process. They start in a fraction of the time that daemons take."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from math import inf
from pathlib import Path
from unittest.mock import patch

import moniqua
from moniqua.api.running import RunningNode
from moniqua.gossip.steps import Stepper
from moniqua.job.create import create_job
from moniqua.status import NodeStatus
from testbed.lab import free_address, until
from testbed.skewed import Samples


class Household:
    """One job and its nodes, by name. Each node lists all that were started before it."""

    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self.folder, self.job, self._cleanup = folder, folder / "job", cleanup
        self.nodes: dict[str, RunningNode] = {}
        self.hold_at: float = inf  # No node takes more steps than this after its latest start.
        self._addresses: dict[str, str] = {}

    def __getitem__(self, name: str) -> RunningNode:
        return self.nodes[name]

    def init(self, sample: Samples, *changes: str, model: str = "mlp:64", **options) -> None:
        create_job(self.job, model, [sample.save(self.folder / "sample.npz")], changes=changes, **options)

    def data(self, name: str) -> Path:
        return self.folder / f"{name}.npz"

    def start(self, name: str, samples: Samples | None = None, **options) -> RunningNode:
        """Without `samples` it has those of its last start, or none."""
        data = samples.save(self.data(name)) if samples else self.data(name)
        address = self._addresses.setdefault(name, free_address())
        options = {"peers": [*self._addresses.values()], "data": data if data.exists() else None, **options}
        state = self.folder / name
        node = self.nodes[name] = moniqua.start(
            self.job, state=state, name=name, listen=address, threads=1, **options
        )
        self._cleanup.callback(_stop_quietly, node)
        return node

    def start_all(self, parts: Mapping[str, Samples]) -> None:
        for name, samples in parts.items():
            self.start(name, samples)

    def run(self, parts: Mapping[str, Samples], *changes: str, **options) -> list[NodeStatus]:
        """Make a job for these devices, and train it to its end."""
        self.init(next(iter(parts.values())), f"gossip.min_nodes={len(parts)}", *changes, **options)
        self.start_all(parts)
        return self.end()

    def wait(self, condition: Callable[[NodeStatus], object], names: Iterable[str] = ()) -> list[NodeStatus]:
        """Wait until it holds of all these nodes at once. By default they are all that are running."""
        nodes = [self[name] for name in names] or [node for node in self.nodes.values() if node.running]

        def statuses() -> list[NodeStatus]:
            return [node.status() for node in nodes]

        try:
            return until(lambda: all(map(condition, found := statuses())) and found, 120)
        except TimeoutError as error:
            error.add_note("\n".join(map(str, statuses())))
            raise

    def end(self, past: int = 0) -> list[NodeStatus]:
        """Wait until the job has ended, later than the step `past`."""
        return self.wait(lambda node: node.state in ("done", "failed") and node.total_steps > past)


@contextmanager
def household(folder: Path) -> Iterator[Household]:
    folder.mkdir(exist_ok=True)
    with ExitStack() as cleanup:
        home, free = Household(folder, cleanup), Stepper.may_step
        cleanup.enter_context(
            patch.object(
                Stepper, "may_step", lambda one, permit: free(one, permit) and one.taken < home.hold_at
            )
        )
        yield home


def _stop_quietly(node: RunningNode) -> None:
    with suppress(moniqua.MoniquaError):  # A test that makes a node fail checks the failure itself.
        node.stop()
