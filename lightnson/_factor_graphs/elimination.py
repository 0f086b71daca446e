"""Exact inference by eliminating the variables, where need be after conditioning on a few."""

import itertools
import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from scipy.special import logsumexp, softmax

from lightnson.backends import threads
from lightnson.backends.arrays import Array

from .kernels import buckets, counts
from .kernels.buckets import Buckets, clique_cells
from .kernels.constraints import feasible
from .kernels.flat import Flat, scope
from .ordering import BYTES_PER_CELL, arrange
from .results import Solution, Source

_CELLS_PER_CALL = 1 << 24  # between two chances for Ctrl-C
_FORWARDS = np.empty(0)

R = TypeVar("R")

_AT_ONCE = 2  # labelings, which share the memory
_MOST_LABELINGS = 512


class Elimination:
    """A plan's tables, with the energies in place and the messages yet to be sent.

    Attributes:
        memory: All the tables.
        own: Where the buckets' own tables lie. A variable's first has its energies.
        own_states: For each cell there, its state's place in `Flat.unary`.
        known: The places of the fixed states in `Flat.unary`.
        constant: The energy that depends on those alone.
    """

    def __init__(self, flat: Flat, plan: Buckets, fixed: Array) -> None:
        self.plan = plan
        n_factors = len(flat.kind)
        own_starts = plan.start[n_factors : n_factors + len(plan.own) + 1]
        cells = np.diff(own_starts)
        bucket = np.repeat(np.arange(len(plan.own)), cells)
        self.own = slice(own_starts[0], own_starts[-1])
        within = np.arange(own_starts[0], own_starts[-1]) - own_starts[bucket]
        states = within // (cells // plan.sizes[plan.own])[bucket]
        self.own_states = flat.first_state[plan.own[bucket]] + states
        is_first = np.diff(plan.own, prepend=-1) != 0

        self.memory = np.empty(plan.start[-1])
        buckets.write_factors(flat, fixed, plan.start, self.memory)
        self.memory[self.own] = np.where(is_first[bucket], flat.unary[self.own_states], 0)
        self.known = (flat.first_state[:-1] + fixed)[fixed >= 0]
        constants = plan.start[np.flatnonzero(np.diff(plan.first_axis[: n_factors + 1]) == 0)]
        self.constant = float(flat.unary[self.known].sum() + self.memory[constants].sum())
        self._walk = buckets.make_walk(plan)
        self._message_cells = buckets.message_cells(plan)

    def visit(self, chosen: Array, weights: Array, marginals: Array = _FORWARDS) -> Array:
        """Visit some buckets as `buckets.visit` does, and return their messages' least entries."""
        call = np.cumsum(self._message_cells[chosen]) // _CELLS_PER_CALL
        ends = np.flatnonzero(np.diff(call)) + 1
        floors = []
        for part in np.split(chosen, ends):
            threads.checkpoint()
            floors.append(
                buckets.visit(self.plan, part, weights, self.memory, marginals, self._walk)
            )
        return np.concatenate(floors)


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

    name = "junction_tree"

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
        return Solution(self.probabilities(), -self.minimum, True, self.name, [(1.0, self)])

    def factor(self, f: int) -> Array:
        """Return a factor's marginal."""
        variables = scope(self._flat, f)
        result = np.zeros(self.plan.sizes[variables])
        states = (slice(None) if state < 0 else state for state in self._fixed[variables])
        free = result[(*states, ...)]
        free[...] = self.marginals[self.plan.start[f] : self.plan.start[f + 1]].reshape(free.shape)
        return result

    def derivative(self, importance: Array) -> Array:
        """Return that of -log Z by `Flat.values`, as `kernels/counts.py` describes it."""
        out = np.zeros(len(self._flat.values))
        counts.of_marginals(self._flat, self.plan.start, self.marginals, importance, out)
        return out

    def labels(self, n: int, rng: "np.random.Generator | None") -> Array:
        """Return n draws (n, V), or without a generator the best labels. Ask before `marginals`."""
        labels = np.tile(self._fixed, (n, 1))
        uniform = np.empty((0, 0)) if rng is None else rng.random(labels.shape)
        scratch = np.zeros(self.plan.sizes.max(initial=0))
        buckets.descend(self.plan, self._tables.memory, uniform, labels, scratch)
        return labels


class Cutset:
    """A plan for the other variables, and every labeling of those that were cut."""

    name = "conditioning"

    def __init__(self, flat: Flat, plan: Buckets, labelings: list[Array]) -> None:
        self._flat = flat
        self._plan = plan
        self._labelings = labelings

    @classmethod
    def find(
        cls, flat: Flat, order: Array, fixed: Array, memory: float, most_cells: float
    ) -> "Cutset | None":
        """Cut the variables that are in the most cells, until the rest fits; or return None."""
        first = flat.first_state
        options: dict[int, list[int]] = {}
        while True:
            plan = arrange(flat, order)
            cells = clique_cells(plan)
            count = math.prod(map(len, options.values()))
            if count * cells.sum() > most_cells or count > _MOST_LABELINGS or not len(order):
                return None
            if _AT_ONCE * BYTES_PER_CELL * plan.start[-1] <= memory:
                break
            message_axes = plan.first_axis[len(plan.first_axis) - len(order) - 1 :]
            weights = np.repeat(cells, np.diff(message_axes))
            involved = np.bincount(plan.axes[message_axes[0] :], weights, len(fixed))
            v = int(order[involved[order].argmax()])
            options[v] = np.flatnonzero(flat.unary[first[v] : first[v + 1]] < math.inf).tolist()
            order = order[order != v]
        labelings = np.tile(fixed, (count, 1))
        labelings[:, list(options)] = list(itertools.product(*options.values()))
        return cls(flat, plan, list(labelings))

    def _each(
        self, work: Callable[[int, JunctionTree], R], soft: bool, chosen: list[int] | None = None
    ) -> list[R]:
        def run(i: int) -> R:
            return work(i, JunctionTree(self._flat, self._plan, self._labelings[i], soft))

        chosen = list(range(len(self._labelings))) if chosen is None else chosen
        return threads.run(run, chosen, min(_AT_ONCE, threads.available_cores()))

    def solution(self) -> Solution:
        """Return the marginals and log Z."""

        def solve(_: int, tree: JunctionTree) -> tuple[JunctionTree, Array] | None:
            return (tree, tree.probabilities()) if tree.minimum < math.inf else None

        found = [pair for pair in self._each(solve, soft=True) if pair]
        trees = [tree for tree, _ in found]
        log_zs = np.array([-tree.minimum for tree in trees])
        log_z = -feasible(-float(logsumexp(np.append(log_zs, -math.inf))))
        shares = softmax(log_zs)
        probabilities = shares @ [own for _, own in found]
        sources: list[tuple[float, Source]] = list(zip(shares.tolist(), trees, strict=True))
        return Solution(probabilities, log_z, True, self.name, sources)

    def labels(self, n: int, rng: "np.random.Generator | None") -> Array:
        """Return n draws (n, V), or without a generator the best labels."""
        if rng is None:
            found = self._each(lambda _, tree: (tree.minimum, tree.labels(1, None)), soft=False)
            return min(found, key=lambda pair: pair[0])[1]
        minima = np.array(self._each(lambda _, tree: tree.minimum, soft=True))
        weights = np.exp(feasible(minima.min()) - minima)
        owners = rng.choice(len(weights), n, p=weights / weights.sum())
        generators = rng.spawn(len(weights))
        labels = np.empty((n, len(self._plan.sizes)), np.int64)

        def draw(i: int, tree: JunctionTree) -> None:
            labels[owners == i] = tree.labels(int(np.sum(owners == i)), generators[i])

        self._each(draw, soft=True, chosen=np.unique(owners).tolist())
        return labels
