"""Exact inference by eliminating the variables one after another."""

from functools import cached_property
from typing import Any

import numpy as np

from lightnson.backends.arrays import Array

from .arranging import arrange
from .elimination import Elimination
from .kernels import buckets
from .kernels.buckets import Buckets
from .kernels.flat import Flat, scope
from .results import Solution


class JunctionTree:
    """Variable elimination, which keeps its messages to answer further questions.

    Args:
        flat: The graph.
        plan: Its buckets.
        fixed: The state of every variable that has no bucket, and -1 for the others.
        soft: Whether to sum over each variable's states, or to minimise.

    Attributes:
        terms: (V,) Without fixed variables, their sum over a part of the graph is its minimum.
        minimum: The least energy, or if `soft`, -log Z.
    """

    def __init__(self, flat: Flat, plan: Buckets, fixed: Array, soft: bool) -> None:
        self.plan = plan
        self._flat = flat
        self._fixed = fixed
        self._weights = np.full(len(plan.own), float(soft))
        self._tables = Elimination(flat, plan, fixed)
        self.terms = np.zeros(len(fixed))
        self.terms[plan.own] = self._tables.visit(np.arange(len(plan.own)), self._weights)
        self.minimum = self._tables.constant + float(self.terms.sum())

    def plain(self) -> tuple[Any, ...]:
        """Return its name, the variables' energies, their order, and the fixed states."""
        return "junction_tree", self._flat.unary, self.plan.own, self._fixed

    @classmethod
    def restored(cls, flat: Flat, unary: Array, order: Array, fixed: Array) -> "JunctionTree":
        """Undo `plain`, by eliminating again."""
        return cls(flat._replace(unary=unary), arrange(flat, order), fixed, soft=True)

    @cached_property
    def marginals(self) -> Array:
        """The marginals of the factors and the variables, placed as the plan's tables are."""
        plan = self.plan
        tables = self._tables
        marginals = np.zeros(len(tables.memory))
        marginals[plan.start[np.flatnonzero(np.diff(plan.first_axis) == 0)]] = 1
        tables.visit(np.arange(len(plan.own) - 1, -1, -1), self._weights, marginals)
        del tables.memory
        return marginals[: tables.own.stop].copy()

    def probabilities(self) -> Array:
        """Return the variables' marginals, placed like `Flat.unary`."""
        result = np.zeros(len(self._flat.unary))
        result[self._tables.known] = 1
        result[self._tables.own_states] = self.marginals[self._tables.own]
        return result

    def solution(self) -> Solution:
        """Return the marginals and log Z."""
        return Solution(self.probabilities(), -self.minimum, True, "junction_tree", [(1.0, self)])

    def factor(self, f: int) -> Array:
        """Return a factor's marginal."""
        variables = scope(self._flat, f)
        result = np.zeros(self.plan.sizes[variables])
        states = (slice(None) if state < 0 else state for state in self._fixed[variables])
        free = result[(*states, ...)]
        free[...] = self.marginals[self.plan.start[f] : self.plan.start[f + 1]].reshape(free.shape)
        return result

    def labels(self, n: int, rng: "np.random.Generator | None") -> Array:
        """Return n draws (n, V), or without a generator the best labels. Ask before `marginals`."""
        labels = np.tile(self._fixed, (n, 1))
        uniform = np.empty((0, 0)) if rng is None else rng.random(labels.shape)
        scratch = np.zeros(self.plan.sizes.max(initial=0))
        buckets.descend(self.plan, self._tables.memory, uniform, labels, scratch)
        return labels
