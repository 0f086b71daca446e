"""Learn a graph from data: the maximum spanning tree of mutual information, then more parents."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from lightnson._base import checks
from lightnson._base.limits import refuse_large
from lightnson._outputs.category import MOST_INDICATORS, class_scores
from lightnson._tables.labels import MOST_CLASSES, Coder, date_types, find_labels
from lightnson._tables.reading import read_outputs
from lightnson.backends.arrays import Array
from lightnson.backends.families import FAMILIES
from lightnson.backends.threads import serial_blas

from .graph import Graph, GraphNode, Structure, describe

_MOST_ROWS = 10_000
_MOST_CELLS = 6_000  # outputs × bins; the table of counts has this number squared
# Bins for each output, over the cube root of the rows. Finer ones see more, but are noisier.
_BINS_FACTOR = 0.8
_LEAST_BINS = 3  # two could not see a U shape
_CELLS_PER_BLOCK = 512  # rows of the table of counts that are held at once


class Dependence:
    """How the columns of y (n, D) depend on one another. Only their ranks matter.

    Graphs place the columns that are listed in `last` after all the others. Children cannot tell
    many classes apart, so a column of many `n_classes` comes after all those with fewer: a country
    is its cities' parent.

    Attributes:
        levels: Each value's rank in its column, as a share in (0, 1), (n, D).
        correlation: That of the columns' normal scores and then their squares, (2 D, 2 D).
        information: Each pair's mutual information in nats, (D, D).
    """

    def __init__(self, y: Array, last: Sequence[int] = (), n_classes: Sequence[int] = (0,)) -> None:
        self._n_classes = np.broadcast_to(n_classes, y.shape[1])
        self._last = np.isin(np.arange(y.shape[1]), last)
        self.n_rows = len(y)
        self.levels = np.column_stack([_levels(column) for column in y.T])
        scores = FAMILIES["gaussian"].quantile(self.levels)
        # Squares stand beside the normal scores, so that a U-shaped parent is seen too.
        features = np.hstack([scores, scores**2])
        features -= features.mean(axis=0)
        features /= np.maximum(np.linalg.norm(features, axis=0), 1e-6)
        self.correlation = features.T @ features
        self.information = self._information()

    def _information(self) -> Array:
        """Return each pair's mutual information, as the larger of two lower bounds.

        The Gaussian copula's, -log(1 - ρ²) / 2, is sharp for tight monotone dependence, where
        bins saturate. That of a table of counts, H(a) + H(b) - H(a, b), sees any shape.
        """
        n_outputs = self.levels.shape[1]
        squared = np.minimum(self.correlation[:n_outputs, :n_outputs] ** 2, 1 - 1e-12)
        copula = -0.5 * np.log1p(-squared)
        joint = _joint_entropies(self.levels)
        marginal = np.diag(joint)
        return np.maximum(copula, marginal[:, None] + marginal - joint)

    def _allowed(self, placed: Array) -> Array:
        """Return the outputs that may come next."""
        allowed = ~placed & ~self._last if (~placed & ~self._last).any() else ~placed
        waiting = self._n_classes[allowed]
        fewest = waiting[waiting > 0].min(initial=MOST_CLASSES)
        return allowed & (self._n_classes <= max(fewest, MOST_INDICATORS + 1))

    def _next(self, scores: Array, placed: Array) -> int:
        """Return the output with the highest score, among those that may come next."""
        return int(np.argmax(np.where(self._allowed(placed), scores, -np.inf)))

    def _root(self, wanted: int | None) -> int:
        """Return the wanted output if it may come first, or else the one that tells most."""
        if wanted is not None and self._allowed(np.zeros_like(self._last))[wanted]:
            return wanted
        told = self.information.sum(axis=1) - np.diag(self.information)
        return self._next(told, np.zeros_like(self._last))

    def structure(self, max_parents: int, root: int | None = None, prune: bool = True) -> Structure:
        """Grow the spanning tree from `root` (Prim), with more parents among the earlier nodes.

        With `prune`, a further parent must explain more than chance would.
        """
        d = len(self.information)
        root = self._root(root)
        structure = [GraphNode((), (root,))]
        placed = np.arange(d) == root
        nearest = np.full(d, root)  # for each output, the placed one that tells most about it
        for _ in range(d - 1):
            strength = self.information[nearest, np.arange(d)]
            child = self._next(strength, placed)
            parents = self._parents(child, int(nearest[child]), placed, max_parents, prune)
            structure.append(GraphNode(parents, (child,)))
            placed[child] = True
            nearest[self.information[child] > strength] = child
        return structure

    def coarse_to_fine(self, max_parents: int, root: int | None = None) -> Structure:
        """Take next the output that those before it explain least (pivoted Cholesky).

        The graph is shallow, so the errors of a draw do not pile up along it.
        """
        d = len(self.information)
        root = self._root(root)
        left = self.correlation[:d, :d].copy()  # the covariance that the placed outputs leave
        structure = [GraphNode((), (root,))]
        placed = np.arange(d) == root
        child = root
        for _ in range(d - 1):
            left -= np.outer(left[child], left[child]) / max(left[child, child], 1e-9)
            child = self._next(np.diag(left), placed)
            nearest = int(np.argmax(np.where(placed, self.information[child], -np.inf)))
            parents = self._parents(child, nearest, placed, max_parents, prune=False)
            structure.append(GraphNode(parents, (child,)))
            placed[child] = True
        return structure

    def _parents(
        self, child: int, first: int, allowed: Array, most: int, prune: bool
    ) -> tuple[int, ...]:
        """Add parents one by one, each the one that explains most of the variance that is left."""
        d = len(allowed)
        free = allowed.copy()
        parents = [first]
        # The best of many unrelated candidates explains about this share of the variance.
        chance = 2 * np.log(self.n_rows + d) / self.n_rows if prune else -1.0
        # Rows of a growing Cholesky factor: what each chosen feature adds to those before it.
        factor = np.empty((0, 2 * d))
        # What the chosen features leave of each one's variance, and covariance with the child.
        variance = np.ones(2 * d)
        covariance = self.correlation[child].copy()
        while len(parents) < min(most, allowed.sum()):
            free[parents[-1]] = False
            for feature in parents[-1], parents[-1] + d:
                row = self.correlation[feature] - factor[:, feature] @ factor
                row /= np.sqrt(max(row[feature], 1e-9))
                factor = np.vstack([factor, row])
                variance -= row**2
                covariance -= row[child] * row
            explained = covariance**2 / np.maximum(variance * variance[child], 1e-12)
            gain = np.where(free, explained.reshape(2, d).max(axis=0), -np.inf)
            if gain.max() < chance:
                break
            parents.append(int(np.argmax(gain)))
        return tuple(parents)


def _joint_entropies(levels: Array) -> Array:
    """Return H(a, b) for each pair of columns (D, D), in bins that hold equally many rows."""
    n, d = levels.shape
    bins = max(_LEAST_BINS, min(round(_BINS_FACTOR * n ** (1 / 3)), _MOST_CELLS // d))
    cells = (levels * bins).astype(int) + bins * np.arange(d)
    one_hot = np.zeros((n, d * bins), np.float32)
    one_hot[np.arange(n)[:, None], cells] = 1
    entropies = np.empty((d, d))
    step = max(1, _CELLS_PER_BLOCK // bins)
    for j in range(0, d, step):
        counts = (one_hot[:, j * bins : (j + step) * bins].T @ one_hot).astype(np.float64)
        terms = -counts / n * np.log(np.maximum(counts, 1) / n)
        terms += (counts > 0) / (2 * n)  # Miller and Madow's correction for the bias of few counts
        entropies[j : j + step] = terms.reshape(-1, bins, d, bins).sum(axis=(1, 3))
    return entropies


def _levels(column: Array) -> Array:
    """Return mid-ranks in (0, 1). Ties share one, and a missing value takes the middle."""
    known = np.sort(column[~np.isnan(column)])
    ranks = np.searchsorted(known, column, "left") + np.searchsorted(known, column, "right")
    return np.where(np.isnan(column), 0.5, ranks / (2 * max(len(known), 1)))


def tree_of_labels(allowed: Array, weights: Array) -> Array:
    """Return the spanning tree of most mutual information among labels, as edges (E, 2).

    `allowed` (n, V, K) has the classes that agree with each label. A pair is measured where both
    are known. Edges point away from variable 0, and come breadth first: a CRF numbers them so.
    """
    from scipy import sparse, special
    from scipy.sparse import csgraph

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


def learn_graph(y: Any, *, max_parents: int = 1) -> Graph:
    """Learn which outputs depend on which.

    The graph is the maximum spanning tree of pairwise mutual information (section A.3 of the
    paper's supplement), estimated so that it sees non-linear dependence. Further parents are
    added greedily, while they explain more of an output's variance than chance would.

    Args:
        y: Outputs (n, D), numbers or labels, as an array or a data frame. At most 10,000 evenly
            spaced rows are read.
        max_parents: The most parents that an output may have.

    >>> import numpy as np
    >>> import lightnson as ln
    >>> rng = np.random.default_rng(0)
    >>> a, noise, other = rng.normal(size=(3, 1000))
    >>> graph = ln.learn_graph(np.column_stack([a, a**2 + 0.3 * noise, a + other]))
    >>> sorted(graph.edges)
    [(0, 1), (0, 2)]
    """
    max_parents = checks.integer("max_parents", max_parents, 1)
    table = read_outputs(y)
    if table.n_rows < 2:
        raise ValueError(f"learn_graph needs at least 2 rows of y, got {table.n_rows}")
    stride = math.ceil(table.n_rows / _MOST_ROWS)
    labels = [find_labels(table, j, declared=False) for j in range(len(table.columns))]
    coder = Coder(labels, dates=date_types(table, labels))
    values = coder(table).exact_numbers(slice(None, None, stride))
    categories = {j: found for j, found in enumerate(labels) if found}
    codes = values.copy() if categories else values
    for j, found in categories.items():  # in the order in which they tell most about the others
        scores = class_scores(codes, j, len(found.names), categories)[0]
        values[:, j] = np.interp(codes[:, j], range(len(scores)), scores.argsort().argsort())
    with serial_blas():
        return describe(Dependence(values).structure(max_parents), table.labels, {})
