"""Several examples as one graph, and their loss as a function of its energies.

With m the least energy, or for the likelihood -log Z, the loss is

    m(labelings that agree with the known labels) - m(all labelings)

and the derivative of m is the marginals. For a maximum margin, each wrong label lowers the energy
in the second term by 1. On a forest all this is exact. With loops, a few sweeps of belief
propagation give the marginals and the Bethe approximation; and a graph cut, or else TRW-S, gives
the least energy.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from lightnson._base.limits import refuse_large
from lightnson._discrete.compiled import clamped
from lightnson.backends.arrays import Array
from lightnson.backends.discrete import beliefs, cut, labelings, trws
from lightnson.backends.discrete.flat import TABLE, Flat, link

from .examples import Example
from .structure import has_loop

SWEEPS = 10
_MOST_CELLS = 1 << 22  # of a batch's features and tables, unless one example has more


class Minimum(NamedTuple):
    """m, and its derivatives."""

    terms: Array  # (N,) they add up to it, and on a forest to each example's
    states: Array  # (N, K)
    pairs: Array  # like the tables, but flat


class GraphBatch:
    """N variables in all, with K states each.

    Args:
        indices: The examples' places in the user's list.
        examples: These, none of them empty.
        n_classes: K.
        shared: If not, variable v of every example has the weights of group v, and so for edges.
    """

    def __init__(
        self,
        indices: Sequence[int],
        examples: Sequence[Example],
        n_classes: int,
        shared: bool,
    ) -> None:
        self.indices = indices
        self.examples = examples
        self.n_classes = n_classes
        self.first = np.cumsum([0, *(example.features.shape[0] for example in examples)])
        parts = [example.features for example in examples]
        if any(map(sparse.issparse, parts)):
            self.features = sparse.vstack([sparse.csr_array(p) for p in parts], "csr", np.float64)
        else:
            self.features = np.concatenate(parts, dtype=np.float64)
        placed = zip(examples, self.first[:-1], strict=True)
        self.edges = np.concatenate([example.edges + first for example, first in placed])
        extra = [example.edge_features for example in examples]
        self.edge_features = np.insert(np.concatenate(extra, dtype=np.float64), 0, 1, axis=1)
        self.n_groups = 1 if shared else max(len(examples[0].edges), 1)  # of the edges
        # The table of each edge. With features, each has its own.
        self.table = np.arange(len(self.edges))
        if self.edge_features.shape[1] == 1:
            self.table %= self.n_groups
        edges = np.argsort(self.table, kind="stable")  # so that tables are reused
        self._flat = Flat(
            first_state=n_classes * np.arange(self.first[-1] + 1),
            unary=np.empty(0),
            first_slot=2 * np.arange(len(edges) + 1),
            variable=self.edges[edges].ravel(),
            kind=np.full(len(edges), TABLE, np.int8),
            start=n_classes**2 * self.table[edges],
            weight=np.ones(len(edges)),
            values=np.empty(0),
        )
        self._links = link(self._flat)
        self._forest = beliefs.find_forest(self._flat, self._links)
        self.loopy = len(self._forest.factors) < len(edges)

    def join(self, codes: Sequence[Array]) -> Array:
        """Return its variables' labels (N,), from those of all the user's examples."""
        return np.concatenate([codes[i] for i in self.indices])

    def split(self, values: Array) -> list[Array]:
        """Return each example's rows of (N, ...), in its shape."""
        parts = zip(np.split(values, self.first[1:-1]), self.examples, strict=True)
        return [part.reshape(*example.shape, *values.shape[1:]) for part, example in parts]

    def _count(self, flat: Flat, labels: Array) -> Minimum:
        a, b = flat.variable.reshape(-1, 2).T
        k = self.n_classes
        n = len(labels)
        cells = flat.start + labels[a] * k + labels[b]
        states = np.zeros((n, k))
        states[np.arange(n), labels] = 1
        terms = flat.unary[flat.first_state[:-1] + labels] + np.bincount(a, flat.values[cells], n)
        return Minimum(terms, states, np.bincount(cells, minlength=len(flat.values)))

    def _best(self, flat: Flat) -> Array:
        if not self.loopy:
            beliefs.collect(state := beliefs.start(flat, soft=False), self._forest)
            return labelings.descend(state, self._forest, np.empty((0, 0)))[0]
        if (labels := cut.solve(flat)) is not None:
            return labels
        dual = trws.start(flat)
        for _ in range(SWEEPS // 2):
            trws.ascend(flat, self._links, dual)
        return trws.decode(flat, self._links, dual)

    def _minimum(self, flat: Flat, soft: bool) -> Minimum:
        if not soft:
            return self._count(flat, self._best(flat))
        state = beliefs.start(flat, soft)
        if self.loopy:
            for sweep in range(SWEEPS):
                beliefs.sweep(state, sweep % 2 == 1, 0.0)
            terms = np.full(self.first[-1], beliefs.bethe_energy(state) / self.first[-1])
        else:
            terms = beliefs.collect(state, self._forest)
            beliefs.distribute(state, self._forest)
        states = beliefs.probabilities(state).reshape(-1, self.n_classes)
        return Minimum(terms, states, beliefs.count_pairs(state))

    def loss(self, labels: Array, unary: Array, tables: Array, soft: bool) -> Minimum:
        """Return the loss, for labels (N,) with -1 where they are unknown."""
        flat = self._flat._replace(unary=unary.ravel(), values=tables.ravel())
        known = labels >= 0
        if known.all():
            truth = self._count(flat, labels)
        else:
            truth = self._minimum(clamped(flat, labels), soft)
        if not soft:
            wrong = (labels[:, None] != np.arange(self.n_classes)) & known[:, None]
            flat = flat._replace(unary=(unary - wrong).ravel())
        return Minimum(*(a - b for a, b in zip(truth, self._minimum(flat, soft), strict=True)))


def make_batches(
    examples: Sequence[Example],
    order: Iterable[int],
    size: int,
    n_classes: int,
    shared: bool,
    hidden: Sequence[int] = (),
) -> Iterator[GraphBatch]:
    """Group the examples that are not empty, in this order, into about `size` variables.

    Those with loops are kept apart from the others.
    """
    loopy = {i: has_loop(examples[i].edges) for i in order if examples[i].features.shape[0]}

    def share(example: Example) -> float:
        tables = example.edge_features.size and len(example.edges) * n_classes**2
        width = example.features.shape[1] + sum(hidden) if hidden else 0  # an MLP reads dense rows
        tables += math.prod(example.shape) * (n_classes + width)
        refuse_large(
            f"the energies and activations of an example of {example.shape} variables", 4 * tables
        )
        return max(math.prod(example.shape) / size, (example.features.size + tables) / _MOST_CELLS)

    for _, alike in itertools.groupby(sorted(loopy, key=loopy.__getitem__), key=loopy.get):
        indices = np.array(list(alike))
        filled = np.cumsum([share(examples[i]) for i in indices]).astype(int)
        for part in np.split(indices, np.flatnonzero(np.diff(filled[:-1], prepend=0)) + 1):
            yield GraphBatch(part.tolist(), [examples[i] for i in part], n_classes, shared)
