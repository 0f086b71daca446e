"""Graphs over labels: learn a tree, and tell a forest from a graph with loops."""

import numpy as np
from scipy import sparse, special
from scipy.sparse import csgraph

from lightnson._base.limits import refuse_large
from lightnson.backends.arrays import Array


def learn_tree(allowed: Array, weights: Array) -> Array:
    """Return the spanning tree of most mutual information (Chow and Liu).

    `allowed` (n, V, K) has the classes that agree with each label. A pair is measured where both
    are known. Edges point away from variable 0.
    """
    n_examples, n_variables, n_classes = allowed.shape
    n_states = n_variables * n_classes
    refuse_large(f"learning a tree over {n_variables} variables", 4 * n_states**2)
    known = allowed & (allowed.sum(axis=2, keepdims=True) == 1)
    one_hot = sparse.csr_array(known.reshape(n_examples, n_states), dtype=np.float64)
    # joint[u, a, v, b] is how often variable u has class a while variable v has class b.
    joint = (
        (one_hot.T @ (one_hot * (weights / weights.max())[:, None]))
        .toarray()
        .reshape(n_variables, n_classes, n_variables, n_classes)
    )
    joint /= np.maximum(joint.sum(axis=(1, 3), keepdims=True), 1e-300)
    independent = joint.sum(axis=1, keepdims=True) * joint.sum(axis=3, keepdims=True)
    information = special.rel_entr(joint, independent).sum(axis=(1, 3))
    costs = 1 + information.max() - information  # positive, since SciPy reads 0 as no edge
    tree = csgraph.minimum_spanning_tree(np.triu(costs, 1))
    order, parents = csgraph.breadth_first_order(tree, 0, directed=False)
    return np.column_stack([parents[order[1:]], order[1:]]).astype(np.int64)
