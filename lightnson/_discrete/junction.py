"""Exact inference by eliminating the variables one after another."""

from functools import cached_property
from typing import Any

import numpy as np

from lightnson._files.old_pickles import OldTuple
from lightnson.backends.arrays import Array
from lightnson.backends.discrete import buckets
from lightnson.backends.discrete.buckets import Buckets
from lightnson.backends.discrete.flat import Flat, scope

from .arranging import arrange

_Table = OldTuple  # the pickles of 0.1.0 hold some
_CELLS_PER_CALL = 1 << 24  # between two chances for Ctrl-C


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
        n_factors = len(flat.kind)
        own_starts = plan.start[n_factors : n_factors + len(plan.own) + 1]
        self._own = slice(own_starts[0], own_starts[-1])
        shifts = np.repeat(flat.first_state[plan.own] - own_starts[:-1], plan.sizes[plan.own])
        self._own_states = np.arange(own_starts[0], own_starts[-1]) + shifts
        self._memory = np.empty(plan.start[-1])
        buckets.write_factors(flat, fixed, plan.start, self._memory)
        self._memory[self._own] = flat.unary[self._own_states]
        self.terms = np.zeros(len(fixed))
        self.terms[plan.own] = self._visit(np.arange(len(plan.own)), np.empty(0))
        self._known = (flat.first_state[:-1] + fixed)[fixed >= 0]
        self._constants = plan.start[np.flatnonzero(np.diff(plan.first_axis[: n_factors + 1]) == 0)]
        parts = self.terms, flat.unary[self._known], self._memory[self._constants]
        self.minimum = float(sum(part.sum() for part in parts))

    def __getstate__(self) -> dict[str, Any]:
        return {"_flat": self._flat, "_order": self.plan.own, "_fixed": self._fixed}

    def __setstate__(self, state: dict[str, Any]) -> None:
        plan = arrange(state["_flat"], np.array(state["_order"], np.int64))
        JunctionTree.__init__(self, state["_flat"], plan, state["_fixed"], soft=True)

    def _visit(self, chosen: Array, marginals: Array) -> Array:
        plan = self.plan
        cells = np.diff(plan.start[len(plan.start) - len(plan.own) - 1 :])[chosen]
        ends = np.flatnonzero(np.diff(np.cumsum(cells) // _CELLS_PER_CALL)) + 1
        arguments = self._weights, self._memory, marginals, buckets.make_walk(plan)
        parts = [buckets.visit(plan, part, *arguments) for part in np.split(chosen, ends)]
        return np.concatenate(parts)

    @cached_property
    def marginals(self) -> Array:
        """Those of the factors and the variables, placed as the plan's tables are."""
        plan = self.plan
        marginals = np.zeros(len(self._memory))
        marginals[plan.start[np.flatnonzero(np.diff(plan.first_axis) == 0)]] = 1
        self._visit(np.arange(len(plan.own) - 1, -1, -1), marginals)
        del self._memory
        return marginals[: self._own.stop].copy()

    def probabilities(self) -> Array:
        """Return the variables' marginals, placed like `Flat.unary`."""
        result = np.zeros(len(self._flat.unary))
        result[self._known] = 1
        result[self._own_states] = self.marginals[self._own]
        return result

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
        buckets.descend(self.plan, self._memory, uniform, labels)
        return labels
