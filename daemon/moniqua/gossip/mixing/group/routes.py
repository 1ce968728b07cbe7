"""Lays spanning trees over the overlay's links. A pass sums up a tree, and sends the result back down it."""

from collections import Counter

Graph = dict[int, set[int]]  # It maps each node to its neighbours.
Tree = dict[int, int]  # It maps each node to its parent, and the root to itself.

MAX_TREES = 5
FAN_OUT = 4  # A node has at most this many children, unless some have no other way in.


def spanning_trees(graph: Graph, start: int, turn: int) -> list[Tree]:
    """Shallow trees with different roots, over all that `start` can reach. `turn` rotates the roots."""
    nodes = sorted(_grow(graph, start, Counter())[0])
    turned = nodes[turn % len(nodes) :] + nodes[: turn % len(nodes)]
    # The best connected nodes come first, so that a hub is among the candidates.
    roots = sorted(turned, key=lambda node: -min(len(graph[node]), 2 * FAN_OUT))[:MAX_TREES]
    load, trees = Counter[int](), []
    for root in roots:
        tree, depth = _grow(graph, root, load)
        load.update(parent for node, parent in tree.items() if node != parent)
        trees.append((tree, depth))
    least = min(depth for _, depth in trees)
    return [tree for tree, depth in trees if depth <= least + least // 2]


def _grow(graph: Graph, root: int, load: Counter[int]) -> tuple[Tree, int]:
    """Breadth first. Nodes with few children in earlier trees go first, which spreads the sending."""
    tree, depths, frontier, fan_out = {root: root}, {root: 0}, [root], FAN_OUT
    while frontier:
        reached = []
        for parent in sorted(frontier, key=lambda node: (depths[node], load[node], node)):
            for child in sorted(graph[parent].difference(tree), key=lambda node: (load[node], node))[
                :fan_out
            ]:
                tree[child], depths[child] = parent, depths[parent] + 1
                reached.append(child)
        frontier, fan_out = reached, FAN_OUT
        if not reached:
            frontier, fan_out = [node for node in tree if graph[node].difference(tree)], len(graph)
    return tree, max(depths.values())
