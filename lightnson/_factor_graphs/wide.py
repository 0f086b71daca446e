"""Marginals, log Z and samples of a graph that is too wide for exact inference."""

import math

import numpy as np

from lightnson.backends.arrays import Array

from . import ordering
from .feasibility import feasible
from .kernels.flat import Flat, energy
from .minibuckets import MiniBuckets, largest_plan
from .particles import N_RUNS, Estimate, Labelings, estimate
from .results import Solution, Source

_MOST_VARIABLES = 20_000
_MOST_FACTOR_CELLS = 2e7
_MOST_STATES = 2**15 - 1

# A quick try, and then a full one: the cells of all buckets, and the states of all particles.
QUICK = 2e6, 2e7
FULL = 4e8, 3e8
_LEAST_PARTICLES = 32
_MOST_PARTICLES = 16_384
_CLOSE_ERROR = 0.01  # of Z and, a fifth of that, of the marginals: then the quick try is enough
_CONVERGED_ERROR = 0.2  # of Z
_DISAGREEMENT = 0.1
_ROUNDING = 1e-9


def suits(flat: Flat, fixed: Array) -> bool:
    """Return whether the graph is small enough for mini-buckets."""
    free = np.flatnonzero(fixed < 0)
    small = 0 < len(free) <= _MOST_VARIABLES and np.diff(flat.first_state).max() <= _MOST_STATES
    return small and ordering.factor_cells(flat, free) <= _MOST_FACTOR_CELLS


class Wide:
    """A graph that `suits`, with an order for its free variables."""

    def __init__(self, flat: Flat, fixed: Array, memory: float, order: Array | None) -> None:
        self.flat = flat
        self.fixed = fixed
        self.memory = memory
        self.order = ordering.any_order(flat, np.flatnonzero(fixed < 0)) if order is None else order

    @property
    def has_room(self) -> bool:
        """Whether the memory holds more than the factors themselves."""
        return self.memory > ordering.BYTES_PER_CELL * ordering.factor_cells(self.flat, self.order)

    def guide(self, most_cells: float, soft: bool) -> MiniBuckets:
        """Return mini-buckets of at most so many cells."""
        plan = largest_plan(self.flat, self.order, self.memory, most_cells)
        guide = MiniBuckets(self.flat, plan, self.fixed, soft)
        feasible(guide.minimum)
        return guide

    def estimate(
        self, effort: tuple[float, float], good: Array, rng: "np.random.Generator"
    ) -> Estimate | None:
        """Sample with this effort, and check the outcome against a `good` labeling."""
        most_cells, most_states = effort
        n = most_states / N_RUNS / np.diff(self.flat.first_state)[self.order].sum()
        n = np.clip(n, _LEAST_PARTICLES, _MOST_PARTICLES * most_states / FULL[1] * 2)
        found = estimate(self.guide(most_cells, soft=True), int(n), rng)
        return found and found.checked(good, energy(self.flat, good), self.flat.first_state)

    def best_estimate(self, good: Array, rng: "np.random.Generator") -> Estimate | None:
        """Return the quick estimate if it is close, and else a full one."""
        quick = self.estimate(QUICK, good, rng)
        if quick and max(quick.relative_error, 5 * math.sqrt(quick.variance)) < _CLOSE_ERROR:
            return quick
        return self.estimate(FULL, good, rng) or quick


def disagree(found: Solution, other: Estimate) -> bool:
    """Return whether two sets of marginals differ by much, and beyond the particles' noise."""
    difference = np.abs(found.probabilities - other.probabilities)
    return bool(difference.max() > _DISAGREEMENT and np.mean(difference**2) > 4 * other.variance)


def within(found: Solution, other: Estimate) -> Solution:
    """Return a solution with another estimate's bounds, and its log Z if its own is outside."""
    assert found.bounds
    margin = _ROUNDING * (1 + abs(other.log_z))
    low = max(found.bounds[0], other.bounds[0] - margin)
    high = min(found.bounds[1], other.bounds[1] + margin)
    if low <= found.log_z <= high:
        return found._replace(bounds=(low, high))
    return found._replace(
        log_z=min(max(other.log_z, low), high), bounds=(low, high), converged=False
    )


def solution(flat: Flat, found: Estimate, loopy: Solution) -> Solution:
    """Return the particles' answer.

    Where loopy propagation has converged, the marginals lean towards it by as much of their
    difference as the particles' noise explains (James and Stein).
    """
    share = 0.0
    if loopy.converged:
        difference = float(np.mean(np.square(found.probabilities - loopy.probabilities)))
        share = min(found.variance / max(difference, 1e-300), 1)
    probabilities = (1 - share) * found.probabilities + share * loopy.probabilities
    sources: list[tuple[float, Source]] = [
        (1 - share, Labelings(flat, found.labels, found.weights))
    ]
    if share:
        sources += [(share * own, source) for own, source in loopy.sources]
    result = within(loopy._replace(log_z=math.nan), found)
    return result._replace(
        probabilities=probabilities,
        converged=found.relative_error < _CONVERGED_ERROR,
        method="mini_buckets",
        sources=sources,
    )
