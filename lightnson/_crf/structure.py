"""Graphs over labels: learn a tree, and tell a forest from a graph with loops."""

import numpy as np
from scipy import sparse, special
from scipy.sparse import csgraph

from lightnson._base.limits import refuse_large
from lightnson.backends.arrays import Array


def learn_tree(codes: Array, n_classes: int) -> Array:
    """Return the spanning tree of most mutual information (Chow and Liu) for labels (n, V).

    Each pair is measured where both are known. Edges point away from variable 0.
    """
    n, v = codes.shape
    refuse_large(f"learning a tree over {v} variables", 4 * (v * n_classes) ** 2)
    rows, columns = np.nonzero(codes >= 0)
    places = rows, columns * n_classes + codes[rows, columns]
    indicators = sparse.csr_array((np.ones(len(rows)), places), (n, v * n_classes))
    joint = (indicators.T @ indicators).toarray().reshape(v, n_classes, v, n_classes)
    joint /= np.maximum(joint.sum(axis=(1, 3), keepdims=True), 1)
    independent = joint.sum(axis=1, keepdims=True) * joint.sum(axis=3, keepdims=True)
    information = special.rel_entr(joint, independent).sum(axis=(1, 3))
    tree = csgraph.minimum_spanning_tree(np.triu(1 + information.max() - information, 1))
    order, parents = csgraph.breadth_first_order(tree, 0, directed=False)
    return np.column_stack([parents[order[1:]], order[1:]]).astype(np.int64)


def has_loop(edges: Array) -> bool:
    """Return whether these edges (E, 2) form one."""
    if (np.diff(edges.max(axis=1)) > 0).all():  # each brings a new variable, as in a chain
        return False
    if len(edges) >= (n := edges.max() + 1):
        return True
    graph = sparse.csr_array((np.ones(len(edges)), edges.T), (n, n))
    return bool(len(edges) > n - csgraph.connected_components(graph, directed=False)[0])
