"""One node of local SGD on hivemind's averager, which is quicker here than its `Optimizer` wrapper."""

import signal
import time
from pathlib import Path

import hivemind
from torch import Tensor

from benchmarks.rivals.learner import Learner, enlist
from benchmarks.rivals.orders import Orders
from benchmarks.rivals.rounds import train_in_rounds

COMPRESSIONS = {
    "uint8": hivemind.compression.Uniform8BitQuantization,
    "float16": hivemind.compression.Float16Compression,
    "float32": hivemind.compression.NoCompression,
}
MATCHMAKING_SECONDS = 3.0  # the longest wait for a group; a full one starts at once
PART_BYTES = 2**17  # small parts let means flow back while weights still flow out


class GroupAverager:
    def __init__(self, learner: Learner, dht: hivemind.DHT) -> None:
        self._sizes = [parameter.numel() for parameter in learner.model.parameters()]
        self._mean = learner.weights.clone()
        self._averager = hivemind.DecentralizedAverager(
            [part.clone() for part in self._mean.split(self._sizes)],
            dht,
            start=True,
            prefix="race",
            target_group_size=learner.orders.nodes,
            min_group_size=learner.orders.nodes,
            min_matchmaking_time=MATCHMAKING_SECONDS,
            request_timeout=MATCHMAKING_SECONDS / 2,
            part_size_bytes=PART_BYTES,
            compression=COMPRESSIONS[learner.orders.recipe.wire](),
            allow_state_sharing=False,
        )

    def prepare(self) -> None:
        """The group forms while the nodes train."""
        self._round = self._averager.step(wait=False, require_trigger=True)

    def mean(self, weights: Tensor) -> Tensor:
        with self._averager.get_tensors() as tensors:
            for tensor, part in zip(tensors, weights.split(self._sizes), strict=True):
                tensor.copy_(part)
        self._round.allow_allreduce()
        self._round.result()
        with self._averager.get_tensors() as tensors:
            for tensor, part in zip(tensors, self._mean.split(self._sizes), strict=True):
                part.copy_(tensor)
        return self._mean


def read_when_written(path: Path) -> str:
    while not (path.exists() and (text := path.read_text())):
        time.sleep(0.02)
    return text


def join(orders: Orders, node: int) -> hivemind.DHT:
    """A DHT of the test hosts alone: no public peers, relays or probes for a router."""
    hivemind.p2p.P2P._UNIX_SOCKET_PREFIX = f"/unix{orders.folder}/"
    first = orders.folder / "first-peer"
    dht = hivemind.DHT(
        initial_peers=[read_when_written(first)] if node else None,
        host_maddrs=[f"/ip4/{orders.addresses[node]}/tcp/4001"],
        start=True,
        use_ipfs=False,
        use_relay=False,
        use_auto_relay=False,
        auto_nat=False,
        nat_port_map=False,
    )
    if node == 0:
        first.write_text(str(dht.get_visible_maddrs()[0]))
    return dht


def main() -> None:
    orders, node = enlist()
    learner = Learner(orders, node)
    averager = GroupAverager(learner, join(orders, node))
    (orders.folder / f"ready-{node}").write_text("ready")
    for other in range(orders.nodes):
        read_when_written(orders.folder / f"ready-{other}")
    train_in_rounds(learner, averager)
    signal.pause()  # the others may still need this node's part; the race ends the run


if __name__ == "__main__":
    main()
