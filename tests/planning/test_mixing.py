"""Spectra against dense linear algebra, and bounds against the steps of their proofs."""

from itertools import combinations, count
from math import log2, sqrt

import numpy as np
import pytest

from moniqua.gossip.mixing.lockstep import edge_weight
from moniqua.planning.bounds import paper_bounds
from moniqua.planning.graphs import Graph, fleet_graph, random_edges


def edges_of(name, nodes):
    if name == "ring":
        return {tuple(sorted((node, (node + 1) % nodes))) for node in range(nodes)}
    return list(combinations(range(nodes), 2)) if name == "complete" else random_edges(nodes).tolist()


@pytest.mark.parametrize("nodes", [2, 3, 4, 9, 10, 25, 40])
@pytest.mark.parametrize("topology", ["ring", "random"])
def test_a_graph_matches_its_dense_matrix(topology, nodes):
    graph = fleet_graph(topology, nodes)
    edges, matrix = edges_of(graph.name, nodes), np.zeros((nodes, nodes))
    degrees = np.bincount(np.ravel(list(edges)))
    for a, b in edges:
        matrix[a, b] = matrix[b, a] = edge_weight(degrees[a], degrees[b])
    matrix += np.diag(1 - matrix.sum(axis=1))
    eigenvalues = np.linalg.eigvalsh(matrix)
    assert graph.edges == len(edges) == np.count_nonzero(np.triu(matrix, 1))
    assert graph.spectral_gap == pytest.approx(1 - eigenvalues[-2], rel=0.01)
    assert graph.least_eigenvalue == pytest.approx(eigenvalues[0], abs=0.01)
    power = np.eye(nodes)
    rounds = next(
        t for t in count(1) if np.abs((power := power @ matrix) - 1 / nodes).sum(0).max() < 0.500001
    )
    assert graph.mixing_rounds == rounds


def test_the_largest_fleet():
    ring, drawn = fleet_graph("ring", 10_000), fleet_graph("random", 10_000)
    assert ring.spectral_gap == pytest.approx(np.sin(np.pi / 10_000) ** 2, rel=1e-6)
    assert drawn.edges == 40_000 and 0.05 < drawn.spectral_gap < 0.17  # the most for 8 links a node
    for graph in (ring, drawn):
        assert 0.5 < graph.mixing_rounds * graph.spectral_gap < np.log(40_000)


@pytest.mark.parametrize("nodes", [2, 8, 1000])
def test_theta_and_delta_close_the_inductions_of_lemmas_f3_and_h7(nodes):
    graph, move = fleet_graph("ring", nodes), 0.01
    lockstep, _, pairs = paper_bounds(graph, nodes, move)
    reaches = log2(16 * nodes) / graph.spectral_gap, 8 * graph.mixing_rounds * nodes / 2
    for bound, reach in zip((lockstep, pairs), reaches, strict=True):
        noise = 4 * bound.delta / (1 - 2 * bound.delta) * bound.theta  # Lemma F.1
        assert reach * (move + noise) == pytest.approx(bound.theta)
        assert 2**-bound.bits <= bound.delta < 2 ** (1 - bound.bits)


@pytest.mark.parametrize(
    ("second", "least", "d1", "d2"), [(0.75, 0, sqrt(3) + 6, 4), (0.25, 0.25, 1.5, 4), (0, -0.125, 1, 4)]
)
def test_lemma_g1_on_worked_examples(second, least, d1, d2):
    bound = paper_bounds(Graph("", 0, 1 - second, least, 1), 10, 0.01)[1]
    assert (bound.theta, bound.delta) == pytest.approx((0.6 * d1 + 0.08, 1 / (120 * d2 + 2)))
