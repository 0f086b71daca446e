"""Weighted mini-buckets: a bound within a given memory, and a guide for choosing labels."""

import itertools
from collections.abc import Iterator

import numpy as np

from lightnson.backends.arrays import Array

from .arranging import arrange
from .elimination import Elimination
from .kernels import buckets
from .kernels.buckets import Buckets, clique_cells
from .kernels.flat import Flat
from .ordering import BYTES_PER_CELL

_LEAST_MARGINAL = 1e-200
_COLD = 0.05  # the temperature at which buckets are matched for a minimum


def largest_plan(flat: Flat, order: Array, memory: float, most_cells: float) -> Buckets:
    """Return the largest buckets that fit this memory, and so many cells in all; or the least."""
    limit = min(memory / BYTES_PER_CELL, most_cells) / 4
    while True:
        plan = arrange(flat, order, limit)
        excess = max(
            BYTES_PER_CELL * plan.start[-1] / memory, clique_cells(plan).sum() / most_cells
        )
        if excess <= 1 or limit <= 1:
            return plan
        limit = min(limit, clique_cells(plan).max()) / max(excess**0.8, 1.5)


class MiniBuckets(Elimination):
    """Elimination in which a variable may have several buckets.

    Before those send their messages, they trade energy so that they agree on the marginal of the
    variables that they share. That changes no labeling's energy, and tightens the bound.

    Attributes:
        minimum: A lower bound on the least energy, or if `soft`, on -log Z.
    """

    def __init__(self, flat: Flat, plan: Buckets, fixed: Array, soft: bool) -> None:
        super().__init__(flat, plan, fixed)
        self.fixed = fixed
        self._first = np.flatnonzero(np.diff(plan.own, prepend=-1, append=-1))
        counts = np.diff(self._first)
        weights = np.repeat((1 if soft else _COLD) / counts, counts)
        marginals = np.zeros(len(self.memory))
        self._floors = np.empty(len(plan.own))
        for start, stop in itertools.pairwise(self._first):
            chosen = np.arange(start, stop)
            if len(chosen) > 1:
                self._match(chosen, weights, marginals)
            self._floors[chosen] = self.visit(chosen, weights if soft else 0 * weights)
        self.minimum = self.constant + float(self._floors.sum())

    def _table(self, number: int) -> slice:
        return slice(self.plan.start[number], self.plan.start[number + 1])

    def _match(self, chosen: Array, weights: Array, marginals: Array) -> None:
        first_message = len(self.plan.start) - 1 - len(self.plan.own)
        own = [self._table(first_message - len(self.plan.own) + b) for b in chosen]
        if not self.visit(chosen, weights).max() < np.inf:
            return
        weight = weights[chosen[0]]
        for b in chosen:
            message = self._table(first_message + b)
            np.exp(np.multiply(self.memory[message], -1 / weight), out=marginals[message])
        self.visit(chosen, weights, marginals)
        logs = np.log([np.maximum(marginals[t] / marginals[t].sum(), _LEAST_MARGINAL) for t in own])
        for table, shift in zip(own, weight * (logs - logs.mean(axis=0)), strict=True):
            self.memory[table] += shift

    def steps(self) -> Iterator[tuple[int, int, int]]:
        """Yield each variable, last first, with its first bucket and the one after its last."""
        for stop, start in itertools.pairwise(self._first[::-1].tolist()):
            yield int(self.plan.own[start]), start, stop

    def blank_labels(self, n: int) -> Array:
        """Return n labelings (V, n) that have only the fixed states."""
        return np.repeat(np.maximum(self.fixed, 0).astype(np.int16)[:, None], n, axis=1)

    def rises(self, start: int, stop: int, labels: Array) -> Array:
        """Return how each state of a variable raises the bound of each labeling so far, (K, n)."""
        out = np.zeros((self.plan.sizes[self.plan.own[start]], labels.shape[1]))
        buckets.look_ahead(self.plan, start, stop, self.memory, labels, out)
        return out - self._floors[start:stop].sum()
