"""The most probable labelings of one example, in order.

The search keeps sets of labelings, each with a bound on the probability of its best. It takes the
set with the highest bound, scores one of its labelings, and splits the others by the first variable
in which they differ from that (Lawler 1972). It ends when no bound beats the labelings found.

Where a label stands for several states, those are summed out. A bound then comes from the
marginals, and a flat distribution can take more steps than are allowed.
"""

import heapq
import itertools
import math
from typing import NamedTuple

import numpy as np

from lightnson.backends import threads
from lightnson.backends.arrays import Array

from .dispatch import Solver
from .kernels.flat import Flat, energy, likeliest, restricted

_MOST_CELLS = 1e7  # in the cliques of a junction tree, which is used many times
# With sums, the sets that may be scored for each labeling that is wanted; fewer on a large graph.
_MOST_SETS = 2_000
_MOST_STATES = 1e7  # in all those sets together


class Ranking(NamedTuple):
    """Labelings (V,), each with the logarithm of Σ exp(-energy) over its states."""

    labelings: list[tuple[Array, float]]
    exact: bool


class _Set(NamedTuple):
    """Some labelings."""

    bound: float  # on the score of its best
    total: float  # the score of all together
    labels: Array  # a good one


class _Labelings:
    """A graph in which `labels`, which is like `Flat.unary`, gives each state's label."""

    def __init__(self, flat: Flat, solver: Solver, labels: Array) -> None:
        self.flat = flat
        self.solver = solver
        self.labels = labels
        self.variables = np.repeat(np.arange(len(flat.first_state) - 1), np.diff(flat.first_state))
        self.first_label = np.cumsum([0, *(labels[flat.first_state[1:] - 1] + 1)])
        self.sums = self.first_label[-1] < len(labels)

    def states_of(self, labeling: Array) -> Array:
        """Return which states belong to a labeling."""
        return self.labels == labeling[self.variables]

    def _best_states(self, allowed: Array) -> tuple[Array, float]:
        flat = restricted(self.flat, allowed)
        states = self.solver.best_labels(flat)
        return self.labels[flat.first_state[:-1] + states], -energy(flat, states)

    def _summed(self, labeling: Array) -> float:
        """Return a labeling's score, from the sum over its states."""
        flat = restricted(self.flat, self.states_of(labeling))
        score = -float(self.solver.summed(flat).terms.sum())
        return -math.inf if math.isnan(score) else score

    def look_at(self, allowed: Array) -> _Set:
        """Return a bound on the best score among the `allowed` labelings, and a good one."""
        if not self.sums:
            labeling, score = self._best_states(allowed)
            return _Set(score, math.inf, labeling)
        found = self.solver.summed(restricted(self.flat, allowed))
        total = -float(found.terms.sum())
        if not total > -math.inf:
            return _Set(-math.inf, -math.inf, self.labels[:0])
        by_label = np.bincount(
            self.first_label[self.variables] + self.labels, found.probabilities()
        )
        labeling = likeliest(by_label, self.first_label)
        peaks = by_label[self.first_label[:-1] + labeling]
        return _Set(total + math.log(peaks.min()), total, labeling)

    def score(self, allowed: Array, found: _Set) -> tuple[Array, float]:
        """Return a feasible labeling of a set, and its score."""
        if not self.sums:
            return found.labels, found.bound
        score = self._summed(found.labels)
        if score > -math.inf:
            return found.labels, score
        labeling, _ = self._best_states(allowed)
        return labeling, self._summed(labeling)

    def part(self, allowed: Array, labeling: Array, v: int) -> Array:
        """Return the labelings of a set that first differ from this one at variable v."""
        start, stop = self.flat.first_state[v : v + 2]
        own = self.states_of(labeling)
        result = allowed.copy()
        result[:start] &= own[:start]
        result[start:stop] &= ~own[start:stop]
        return result


def rank(flat: Flat, solver: Solver, labels: Array, n: int) -> Ranking:
    """Return the n best labelings, or all that are feasible.

    `labels` is like `Flat.unary`, and gives each state's label. They count up from 0.
    """
    n_variables = len(flat.first_state) - 1
    if not solver.exact:
        solver = Solver(flat, np.array([n_variables]), _MOST_CELLS)
    search = _Labelings(flat, solver, labels)
    sets_left = n * min(_MOST_SETS, _MOST_STATES / len(labels)) if search.sums else math.inf
    turns = itertools.count()
    # An entry is minus the bound, its turn, the set, and the arguments of `part` that make it.
    everything = flat.unary < math.inf
    first = search.look_at(everything)
    waiting = [(-first.bound, next(turns), first, (everything, first.labels, -1))]
    best: list[tuple[Array, float]] = []
    least = -math.inf  # of the scores that are among the best n
    while waiting and -waiting[0][0] > least:
        _, _, found, (allowed, parent, v) = heapq.heappop(waiting)
        allowed = allowed if v < 0 else search.part(allowed, parent, v)
        labeling, score = search.score(allowed, found)
        best = sorted([*best, (labeling, score)], key=lambda pair: -pair[1])[:n]
        least = best[-1][1] if len(best) == n else -math.inf
        left = -math.expm1(min(score - found.total, 0))  # the others' share of the set
        if found.bound <= least or (left and found.total + math.log(left) <= least):
            continue
        if sets_left < n_variables and len(best) == n:
            return Ranking(best, exact=False)
        others = np.add.reduceat(allowed & ~search.states_of(labeling), flat.first_state[:-1])
        for v in np.flatnonzero(others).tolist():
            threads.checkpoint()
            sets_left -= 1
            part = search.look_at(search.part(allowed, labeling, v))
            if part.bound > least:
                heapq.heappush(waiting, (-part.bound, next(turns), part, (allowed, labeling, v)))
    return Ranking(best, solver.exact)
