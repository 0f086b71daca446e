"""Several examples as one graph, and their loss as a function of its energies.

With m the least energy, or for the likelihood -log Z, the loss is

    m(labelings that agree with the known labels) - m(all labelings)

and the derivative of m is the marginals. For a maximum margin, each wrong label lowers the energy
in the second term by 1. On a forest all this is exact. With loops, a few sweeps of belief
propagation give the marginals and the Bethe approximation; and a graph cut, or else TRW-S, gives
the least energy.
"""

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

SWEEPS = 10  # of loopy belief propagation, each time that a loss is computed
_MOST_CELLS = 1 << 22  # of a batch's features and tables, unless one example has more
_WORKING_COPIES = 4  # about how many arrays of the energies' size a loss and its gradient need


class Minimum(NamedTuple):
    """The least energy m, or -log Z, with its derivatives. A loss is the difference of two."""

    terms: Array  # (N,) their sum is m; on a forest, the sum over one example is that example's m
    states: Array  # (N, K) ∂m / ∂unary: the variables' marginals
    pairs: Array  # (T · K · K,) ∂m / ∂tables: the marginals of the edges that use each table


class GraphBatch:
    """Several examples side by side, as one graph of E edges and N variables with K states each.

    Args:
        indices: The examples' places in the user's list.
        examples: The examples themselves. None of them is empty.
        n_classes: K.
        shared: If False, variable v of every example has the weights of group v, and so for edges.

    Attributes:
        first: Each example's first variable, followed by N.
        features: The variables' features (N, F), dense or CSR.
        edges: The pairs of variables (E, 2).
        edge_features: A column of ones, followed by the user's edge features: (E, 1 + G).
        n_groups: The number of groups of pairwise weights.
        table: The index of each edge's table of energies, (E,).
        loopy: Whether the graph has a loop.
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
        edge_features = np.concatenate([e.edge_features for e in examples], dtype=np.float64)
        self.edge_features = np.insert(edge_features, 0, 1, axis=1)
        self.n_groups = 1 if shared else max(len(examples[0].edges), 1)
        # Edges with features have a table each. Without any, the edges of a group share one.
        self.table = np.arange(len(self.edges))
        if edge_features.shape[1] == 0:
            self.table %= self.n_groups
        # The kernels prepare a table once for a run of neighbouring factors that share it.
        edges = np.argsort(self.table, kind="stable")
        self._flat = Flat(
            first_state=n_classes * np.arange(self.first[-1] + 1),
            unary=np.empty(0),  # `loss` fills in this and `values`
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
        """Return this batch's labels (N,), from those of all the user's examples."""
        return np.concatenate([codes[i] for i in self.indices])

    def split(self, values: Array) -> list[Array]:
        """Split values (N, ...) by example, and give each part the shape of its labels."""
        parts = zip(np.split(values, self.first[1:-1]), self.examples, strict=True)
        return [part.reshape(*example.shape, *values.shape[1:]) for part, example in parts]

    def _at_labels(self, flat: Flat, labels: Array) -> Minimum:
        """Return one labeling's energy, whose derivatives count its states and pairs."""
        n = len(labels)
        left, right = flat.variable.reshape(-1, 2).T
        cells = flat.start + labels[left] * self.n_classes + labels[right]
        unary = flat.unary[flat.first_state[:-1] + labels]
        pairwise = np.bincount(left, weights=flat.values[cells], minlength=n)
        states = np.zeros((n, self.n_classes))
        states[np.arange(n), labels] = 1
        return Minimum(unary + pairwise, states, np.bincount(cells, minlength=len(flat.values)))

    def _best_labels(self, flat: Flat) -> Array:
        """Return the labels of least energy. They are approximate if it comes to TRW-S."""
        if not self.loopy:
            state = beliefs.start(flat, soft=False)
            beliefs.collect(state, self._forest)
            return labelings.descend(state, self._forest, uniform=np.empty((0, 0)))[0]
        if (labels := cut.solve(flat)) is not None:
            return labels
        dual = trws.start(flat)
        for _ in range(SWEEPS // 2):  # each ascent is a sweep forwards and one backwards
            trws.ascend(flat, self._links, dual)
        return trws.decode(flat, self._links, dual)

    def _minimum(self, flat: Flat, soft: bool) -> Minimum:
        if not soft:
            return self._at_labels(flat, self._best_labels(flat))
        state = beliefs.start(flat, soft)
        if self.loopy:
            for sweep in range(SWEEPS):
                beliefs.sweep(state, backwards=sweep % 2 == 1, damping=0.0)
            terms = np.full(self.first[-1], beliefs.bethe_energy(state) / self.first[-1])
        else:
            terms = beliefs.collect(state, self._forest)
            beliefs.distribute(state, self._forest)
        states = beliefs.probabilities(state).reshape(-1, self.n_classes)
        return Minimum(terms, states, beliefs.count_pairs(state))

    def loss(self, labels: Array, unary: Array, tables: Array, soft: bool) -> Minimum:
        """Return the loss and its derivatives, for labels (N,) with -1 where they are unknown."""
        flat = self._flat._replace(unary=unary.ravel(), values=tables.ravel())
        known = labels >= 0
        if known.all():
            truth = self._at_labels(flat, labels)
        else:
            truth = self._minimum(clamped(flat, labels), soft)
        if not soft:
            wrong = (labels[:, None] != np.arange(self.n_classes)) & known[:, None]
            flat = flat._replace(unary=(unary - wrong).ravel())
        free = self._minimum(flat, soft)
        return Minimum(
            truth.terms - free.terms, truth.states - free.states, truth.pairs - free.pairs
        )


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
        """Return how much of a batch an example fills, by its variables or by its memory."""
        n_variables = math.prod(example.shape)
        # An MLP keeps its layers' activations, and a dense copy of the features.
        activations = example.features.shape[1] + sum(hidden) if hidden else 0
        cells = n_variables * (n_classes + activations)
        if example.edge_features.size:
            cells += len(example.edges) * n_classes**2
        what = f"the energies and activations of an example of {example.shape} variables"
        refuse_large(what, _WORKING_COPIES * cells)
        return max(n_variables / size, (example.features.size + cells) / _MOST_CELLS)

    for with_loops in False, True:
        indices = np.array([i for i in loopy if loopy[i] == with_loops])
        if not len(indices):
            continue
        # A batch ends with the example that takes the sum of the shares past a whole number.
        n_filled = np.cumsum([share(examples[i]) for i in indices]).astype(int)
        ends = np.flatnonzero(np.diff(n_filled[:-1], prepend=0)) + 1
        for part in np.split(indices, ends):
            yield GraphBatch(part.tolist(), [examples[i] for i in part], n_classes, shared)
