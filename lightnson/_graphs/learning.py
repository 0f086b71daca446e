"""Learn a graph from data: the maximum spanning tree of mutual information, then more parents."""

from typing import Any

import numpy as np

from lightnson._base import checks
from lightnson._columns.reading import read_outputs
from lightnson.backends.arrays import Array
from lightnson.backends.families import FAMILIES
from lightnson.backends.threads import serial_blas

from .graph import Graph, GraphNode, Structure, describe

_MOST_ROWS = 10_000
_MOST_CELLS = 6_000  # outputs × bins; the table of counts has this number squared


class Dependence:
    """How the columns of y (n, D) depend on one another. Only their ranks matter."""

    def __init__(self, y: Array) -> None:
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

        The Gaussian copula's is sharp for tight monotone dependence, where bins saturate.
        That of a table of counts sees any shape.
        """
        n, d = self.levels.shape
        copula = -0.5 * np.log1p(-np.minimum(self.correlation[:d, :d] ** 2, 1 - 1e-12))
        bins = max(3, min(round(0.8 * n ** (1 / 3)), _MOST_CELLS // d))
        cells = np.zeros((n, d * bins), np.float32)
        cells[np.arange(n)[:, None], (self.levels * bins).astype(int) + bins * np.arange(d)] = 1
        entropy = np.empty((d, d))
        step = max(1, 512 // bins)
        for j in range(0, d, step):
            counts = (cells[:, j * bins : (j + step) * bins].T @ cells).astype(np.float64)
            # The last term is Miller and Madow's correction for the bias of few counts.
            terms = -counts / n * np.log(np.maximum(counts, 1) / n) + (counts > 0) / (2 * n)
            entropy[j : j + step] = terms.reshape(-1, bins, d, bins).sum(axis=(1, 3))
        alone = np.diag(entropy)
        return np.maximum(copula, alone[:, None] + alone - entropy)

    def structure(self, max_parents: int, root: int | None = None, prune: bool = True) -> Structure:
        """Grow the spanning tree from `root`, and give each node more parents among those before.

        With `prune`, a further parent must explain more than chance would.
        """
        d = len(self.information)
        if root is None:
            root = int(np.argmax(self.information.sum(axis=1) - np.diag(self.information)))
        structure = [GraphNode((), (root,))]
        placed = np.arange(d) == root
        nearest = np.full(d, root)
        for _ in range(d - 1):
            strength = self.information[nearest, np.arange(d)]
            child = int(np.argmax(np.where(placed, -np.inf, strength)))
            parents = self._parents(child, int(nearest[child]), placed, max_parents, prune)
            structure.append(GraphNode(parents, (child,)))
            placed[child] = True
            nearest[self.information[child] > strength] = child
        return structure

    def _parents(
        self, child: int, first: int, allowed: Array, most: int, prune: bool
    ) -> tuple[int, ...]:
        """Add parents one by one, each the one that explains most of the variance that is left."""
        d = len(allowed)
        free = allowed.copy()
        parents = [first]
        chance = 2 * np.log(self.n_rows + d) / self.n_rows if prune else -1.0
        # Rows of a growing Cholesky factor: what each chosen feature adds to those before it.
        factor = np.empty((0, 2 * d))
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


def _levels(column: Array) -> Array:
    """Return mid-ranks in (0, 1). Ties share one, and a missing value takes the middle."""
    known = np.sort(column[~np.isnan(column)])
    ranks = np.searchsorted(known, column, "left") + np.searchsorted(known, column, "right")
    return np.where(np.isnan(column), 0.5, ranks / (2 * max(len(known), 1)))


def learn_graph(y: Any, *, max_parents: int = 1) -> Graph:
    """Learn which outputs depend on which.

    The graph is the maximum spanning tree of pairwise mutual information (section A.3 of the
    paper's supplement), estimated so that it sees non-linear dependence. Further parents are
    added greedily, while they explain more of an output's variance than chance would.

    Args:
        y: Outputs (n, D), as an array or a data frame. At most 10,000 evenly spaced rows are read.
        max_parents: The most parents that an output may have.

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
    values = table.numbers(slice(None, None, -(-table.n_rows // _MOST_ROWS)))
    with serial_blas():
        return describe(Dependence(values).structure(max_parents), table.labels, {})
