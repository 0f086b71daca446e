"""The least energy m of one graph, or -log Z, again and again as its energies change.

On a forest that is exact, and so it is where loops are few. Otherwise a few sweeps of belief
propagation give the marginals and the Bethe approximation; and a graph cut, or else TRW-S, gives
the least energy.
"""

from typing import NamedTuple

import numpy as np

from lightnson._factor_graphs import ordering
from lightnson._factor_graphs.compiled import Linked
from lightnson._factor_graphs.elimination import JunctionTree
from lightnson._factor_graphs.kernels import beliefs, counts, cut, labelings, trws
from lightnson._factor_graphs.kernels.counts import add_spring_derivative
from lightnson._factor_graphs.kernels.flat import DISTANCE, Flat
from lightnson._factor_graphs.ordering import arrange
from lightnson.backends.arrays import Array

SWEEPS = 10  # of loopy belief propagation
_SMALL_EXAMPLE = 64  # variables
_SMALL_EXAMPLE_CELLS = 1 << 16  # that exact inference may take for each such example
_CELLS_PER_FACTOR_CELL = 2 * SWEEPS  # or else it may take about the time that the sweeps would
_MOST_BYTES = 1e9


class Minimum(NamedTuple):
    """m and its derivatives, in which each example counts by its importance."""

    terms: Array  # (V,) their sum over one example is that example's m
    states: Array  # ∂m / ∂unary: the variables' marginals
    values: Array  # ∂m / ∂values, as `counts.py` describes it


class Solver:
    """Chooses the inference for a graph once, from its structure.

    Args:
        flat: The graph. Its energies are not read.
        sizes: The numbers of variables of the examples that it is made of.
        least_cells: A junction tree whose cliques have up to so many cells is always allowed.

    Attributes:
        exact: Whether the answers are exact.
    """

    def __init__(self, flat: Flat, sizes: Array, least_cells: float = 0) -> None:
        self._graph = Linked(flat)
        self._forest = self._graph.forest
        self._unfixed = np.full(len(flat.first_state) - 1, -1)
        self._springs = np.flatnonzero(flat.kind == DISTANCE).tolist()
        self._chained = beliefs.find_chained(flat)
        self._plan = None
        if self._forest is None:
            everyone = np.arange(len(self._unfixed))
            most_cells = max(
                _SMALL_EXAMPLE_CELLS * float(np.sum(sizes <= _SMALL_EXAMPLE)),
                _CELLS_PER_FACTOR_CELL * ordering.factor_cells(flat, everyone),
                least_cells,
            )
            budget = min(ordering.BYTES_PER_CELL * most_cells, _MOST_BYTES)
            order, memory, cells = ordering.plan(flat, everyone, budget, budget, search=False)
            if order is not None and cells <= most_cells and memory <= _MOST_BYTES:
                self._plan = arrange(flat, order)
        self.exact = self._forest is not None or self._plan is not None

    def best_labels(self, flat: Flat) -> Array:
        """Return the labels of least energy. They are approximate if it comes to TRW-S."""
        if self._forest:
            state = beliefs.start(flat, soft=False)
            beliefs.collect(state, self._forest)
            return labelings.descend(state, self._forest, uniform=np.empty((0, 0)))[0]
        if self._plan:
            return JunctionTree(flat, self._plan, self._unfixed, soft=False).labels(1, None)[0]
        if (labels := cut.solve(flat)) is not None:
            return labels
        dual = trws.start(flat)
        for _ in range(SWEEPS // 2):  # each ascent is a sweep forwards and one backwards
            trws.ascend(flat, self._graph.links, dual)
        return trws.decode(flat, self._graph.links, dual)

    def _along_chains(self, flat: Flat, importance: Array) -> tuple[Array, Array, Array] | None:
        return (
            None if self._chained is None else beliefs.along_chains(flat, self._chained, importance)
        )

    def _propagate(self, flat: Flat) -> tuple[beliefs.State, Array]:
        state = beliefs.start(flat, soft=True)
        if self._forest:
            terms = beliefs.collect(state, self._forest)
            beliefs.distribute(state, self._forest)
            return state, terms
        factors = np.arange(len(flat.kind))
        news = beliefs.no_news(flat)
        for sweep in range(SWEEPS):
            beliefs.renew(state, factors, sweep % 2 == 1, 0.0, news)
        return state, beliefs.bethe_terms(state)

    def terms(self, flat: Flat) -> Array:
        """Return the terms (V,) of -log Z. Most methods then need no pass back to the leaves."""
        if found := self._along_chains(flat, np.ones(len(self._unfixed))):
            return found[0]
        if self._forest:
            return beliefs.collect(beliefs.start(flat, soft=True), self._forest)
        if self._plan:
            return JunctionTree(flat, self._plan, self._unfixed, soft=True).terms
        return self._propagate(flat)[1]

    def marginals(self, flat: Flat) -> tuple[Array, Array]:
        """Return the terms (V,) of -log Z, and the variables' marginals."""
        if found := self._along_chains(flat, np.ones(len(self._unfixed))):
            return found[:2]
        if self._plan:
            tree = JunctionTree(flat, self._plan, self._unfixed, soft=True)
            return tree.terms, tree.probabilities()
        state, terms = self._propagate(flat)
        return terms, beliefs.probabilities(state)

    def minimum(self, flat: Flat, soft: bool, importance: Array) -> Minimum:
        """Return the least energy, or if `soft`, -log Z."""
        if not soft:
            return at_labels(flat, self.best_labels(flat), importance)
        values = np.zeros(len(flat.values))
        if found := self._along_chains(flat, importance):
            terms, states, values = found
        elif self._plan:
            tree = JunctionTree(flat, self._plan, self._unfixed, soft)
            terms = tree.terms
            states = tree.probabilities()
            counts.of_marginals(flat, self._plan.start, tree.marginals, importance, values)
        else:
            state, terms = self._propagate(flat)
            states = beliefs.probabilities(state)
            counts.of_beliefs(state, importance, values)
            for f in self._springs:
                add_spring_derivative(state, f, importance, values)
        if (importance != 1).any():
            states *= np.repeat(importance, np.diff(flat.first_state))
        return Minimum(terms, states, values)


def at_labels(flat: Flat, labels: Array, importance: Array) -> Minimum:
    """Return one labeling's energy, whose derivatives count its states and cells."""
    chosen = flat.first_state[:-1] + labels
    found = Minimum(flat.unary[chosen], np.zeros(len(flat.unary)), np.zeros(len(flat.values)))
    found.states[chosen] = importance
    counts.at_labels(flat, labels, importance, found.terms, found.values)
    return found
