"""How fast a fleet's graph mixes, under the weights that lockstep gives its edges.

Random pairs on a graph of even degree average to the same matrix, with a round of one exchange a node.
"""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

import numpy as np

from moniqua._util.arrays import Array
from moniqua.gossip.membership.overlay import OUTBOUND
from moniqua.gossip.mixing.lockstep import edge_weight

_MIXED = 0.5  # the paper's: the 1-norm between one node's influence and an even spread
_ITERATIONS = 600  # of the power method; the gap is then right to about 1%
_STARTS = 8  # nodes of lowest degree, among which the slowest to mix is sought


@dataclass(frozen=True)
class Graph:
    name: str
    edges: int
    spectral_gap: float  # 1 less the second eigenvalue
    least_eigenvalue: float
    mixing_rounds: int


def fleet_graph(topology: str, nodes: int) -> Graph:
    """A static graph is not known before it runs, and is taken for a ring."""
    if topology != "random":
        return _circulant("ring", nodes, sorted({1, nodes - 1}))
    if nodes <= 2 * OUTBOUND + 1:
        return _circulant("complete", nodes, list(range(1, nodes)))
    return _drawn(nodes, random_edges(nodes))


def random_edges(nodes: int) -> Array:
    """One draw of the overlay: each node dials a few that it has no link to yet."""
    rng, edges = np.random.default_rng(0), set[tuple[int, int]]()
    for node in range(nodes):
        others = (node + 1 + rng.choice(nodes - 1, min(4 * OUTBOUND, nodes - 1), replace=False)) % nodes
        edges.update([(node, other) for other in others.tolist() if (other, node) not in edges][:OUTBOUND])
    return np.array(sorted(edges))


def _circulant(name: str, nodes: int, offsets: list[int]) -> Graph:
    """Every node sees the same graph, so the Fourier transform diagonalizes it."""
    row = np.zeros(nodes)
    row[offsets] = edge_weight(len(offsets), len(offsets))
    row[0] = 1 - row.sum()
    eigenvalues = np.maximum(np.fft.rfft(row).real, 0)

    def mixed(rounds: int) -> bool:
        return _is_mixed(np.fft.irfft(eigenvalues**rounds, nodes))

    rounds = bisect_left(range(10 * nodes**2), True, key=mixed)
    gap = 1 - float(eigenvalues[1:].max())
    return Graph(name, nodes * len(offsets) // 2, gap, float(eigenvalues.min()), rounds)


def _drawn(nodes: int, edges: Array) -> Graph:
    near, far = edges.T.copy()
    degrees = np.bincount(edges.ravel())
    weights = np.array([edge_weight(*ends) for ends in degrees[edges].tolist()])

    def mix(values: Array) -> Array:
        flows = weights * (values[far] - values[near])
        mixed: Array = values + np.bincount(near, flows, nodes) - np.bincount(far, flows, nodes)
        return mixed

    def rounds_from(start: int) -> int:
        influence = np.eye(1, nodes, start)[0]
        return next(rounds for rounds in count(1) if _is_mixed(influence := mix(influence)))

    second, least = _largest(mix, nodes), 1 - _largest(lambda values: values - mix(values), nodes)
    rounds = max(map(rounds_from, np.argsort(degrees, kind="stable")[:_STARTS].tolist()))
    return Graph("random", len(edges), 1 - second, least, rounds)


def _largest(matrix: Callable[[Array], Array], nodes: int) -> float:
    """The largest eigenvalue, among vectors that sum to zero."""
    vector = np.random.default_rng(0).standard_normal(nodes)
    for _ in range(_ITERATIONS):
        vector -= vector.mean()
        vector = matrix(vector / np.linalg.norm(vector))
    return float(np.linalg.norm(vector))


def _is_mixed(influence: Array) -> bool:
    return bool(np.abs(influence - 1 / influence.size).sum() <= _MIXED + 1e-9)
