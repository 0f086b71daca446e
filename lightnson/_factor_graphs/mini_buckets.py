"""Graphs too wide for exact inference: weighted mini-buckets, and particles that they guide.

Particles take the variables from the last eliminated to the first, and are weighed by how much the
bound fell. Each run's estimate of Z is unbiased, so independent runs also give its error.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from lightnson._base.cloud import resample
from lightnson.backends import threads
from lightnson.backends.arrays import Array

from . import ordering
from .elimination import Elimination
from .kernels import buckets
from .kernels.buckets import Buckets, clique_cells
from .kernels.constraints import feasible
from .kernels.flat import Flat, energy, scope
from .ordering import BYTES_PER_CELL, arrange
from .results import Solution, Source

_LEAST_MARGINAL = 1e-200
_COLD = 0.05  # the temperature at which buckets are matched for a minimum

_N_RUNS = 32
_RISK = 1e-9  # that the lower bound is wrong
_STAKE = 0.8
_MISSED = 0.02  # the probability from which a labeling must be among the particles
_KEPT_CELLS = 1 << 24  # of the labelings that are kept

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


def _largest_plan(flat: Flat, order: Array, memory: float, most_cells: float) -> Buckets:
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


class Run(NamedTuple):
    """One population."""

    log_z: float
    probabilities: Array  # like `Flat.unary`
    labels: Array  # (V, n) of equal weight


def _run(guide: MiniBuckets, n: int, n_kept: int, seed: int) -> Run | None:
    """Return None if every particle has met a dead end."""
    rng = np.random.default_rng(seed)
    labels = guide.blank_labels(n)
    log_z = -guide.minimum
    log_weights = np.zeros(n)
    for v, start, stop in guide.steps():
        threads.checkpoint()
        rises = guide.rises(start, stop, labels)
        least = rises.min(axis=0)
        potentials = np.exp(np.where(least < math.inf, least, 0) - rises)
        for x in range(1, len(potentials)):
            potentials[x] += potentials[x - 1]
        if stop - start > 1:  # with a single bucket, the bound was exact
            with np.errstate(divide="ignore"):
                log_weights += np.log(potentials[-1]) - least
            peak = log_weights.max()
            if peak == -math.inf:
                return None
            weights = np.exp(log_weights - peak)
            if weights.sum() ** 2 < n / 2 * (weights @ weights) or not weights.all():
                log_z += peak + math.log(weights.mean())
                chosen = resample(weights, n, rng.random())
                labels, potentials = labels.take(chosen, axis=1), potentials.take(chosen, axis=1)
                log_weights = np.zeros(n)
        labels[v] = (potentials[:-1] <= rng.random(n) * potentials[-1]).sum(axis=0)
    total = logsumexp(log_weights)
    weights = softmax(log_weights)
    sizes = guide.plan.sizes.tolist()
    counts = [np.bincount(row, weights, size) for row, size in zip(labels, sizes, strict=True)]
    kept = labels[:, resample(weights, n_kept, rng.random())]
    return Run(log_z + total - math.log(n), np.concatenate(counts), kept)


def _lower_bound(log_zs: Array) -> float:
    """Return a value that log Z exceeds, but for `_RISK`, given independent unbiased estimates.

    Betting on each estimate against the true Z is a fair game. So by Markov's inequality, a value
    against which the bets would multiply the stake by 1 / risk is too low.
    """
    low, high = log_zs.max() - 1000, log_zs.max()
    for _ in range(40):
        middle = (low + high) / 2
        gain = np.logaddexp(math.log1p(-_STAKE), math.log(_STAKE) + log_zs - middle).sum()
        low, high = (middle, high) if gain > -math.log(_RISK) else (low, middle)
    return float(low)


class Labelings(NamedTuple):
    """Weighted particles, in which the factors' marginals are counted."""

    flat: Flat
    labels: Array  # (V, n)
    weights: Array  # (n,)

    def plain(self) -> tuple[Any, ...]:
        """Return its name, the labels and the weights."""
        return "particles", self.labels, self.weights

    @classmethod
    def restored(cls, flat: Flat, labels: Array, weights: Array) -> "Labelings":
        """Undo `plain`."""
        return cls(flat, labels, weights)

    def factor(self, f: int) -> Array:
        """Return the weight in each cell of a factor."""
        variables = scope(self.flat, f)
        counts = np.zeros(np.diff(self.flat.first_state)[variables])
        np.add.at(counts, tuple(self.labels[variables]), self.weights)
        return counts


class Estimate(NamedTuple):
    """What all the runs say together."""

    log_z: float
    bounds: tuple[float, float]
    relative_error: float  # of Z
    probabilities: Array  # like `Flat.unary`
    variance: float  # of those, on average
    labels: Array  # (V, n) of many particles
    weights: Array  # (n,) with a sum of 1

    def checked(self, labels: Array, energy: float, first_state: Array) -> "Estimate":
        """Return it with a known labeling as a lower bound, and added if the runs have missed it.

        They then have no error that can be trusted.
        """
        lower = max(self.bounds[0], min(-energy, self.bounds[1]))
        result = self._replace(bounds=(lower, self.bounds[1]))
        seen = self.weights @ (self.labels == labels[:, None]).all(axis=0)
        if -energy - self.log_z <= math.log(2 * seen + _MISSED):
            return result
        others, share = softmax([self.log_z, -energy])
        probabilities = others * self.probabilities
        probabilities[first_state[:-1] + labels] += share
        return result._replace(
            log_z=min(float(np.logaddexp(self.log_z, -energy)), self.bounds[1]),
            relative_error=math.inf,
            probabilities=probabilities,
            labels=np.column_stack([self.labels, labels.astype(self.labels.dtype)]),
            weights=np.append(others * self.weights, share),
        )


def estimate(guide: MiniBuckets, n: int, rng: "np.random.Generator") -> Estimate | None:
    """Take _N_RUNS runs of n particles. Return None if none has found a feasible labeling."""
    n_kept = min(n, max(_KEPT_CELLS // (_N_RUNS * len(guide.fixed)), 1))
    seeds = rng.integers(2**63, size=_N_RUNS).tolist()
    outcomes = threads.run(lambda s: _run(guide, n, n_kept, s), seeds, threads.available_cores())
    runs = [run for run in outcomes if run]
    if not runs:
        return None
    log_zs = np.array([run.log_z for run in runs] + [-math.inf] * (_N_RUNS - len(runs)))
    shares = softmax(log_zs)
    relative_error = math.sqrt(_N_RUNS) * float(shares.std(ddof=1))
    shares = shares[: len(runs)]
    each = np.array([run.probabilities for run in runs])
    variance = float(each.var(axis=0, ddof=1).mean() * (shares @ shares)) if len(runs) > 1 else 1.0
    upper = -guide.minimum
    log_z = min(float(logsumexp(log_zs)) - math.log(_N_RUNS), upper)
    return Estimate(
        log_z=log_z,
        bounds=(min(_lower_bound(log_zs), log_z), upper),
        relative_error=relative_error,
        probabilities=shares @ each,
        variance=variance,
        labels=np.hstack([run.labels for run in runs]),
        weights=np.repeat(shares / n_kept, n_kept),
    )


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
        return self.memory > BYTES_PER_CELL * ordering.factor_cells(self.flat, self.order)

    def guide(self, most_cells: float, soft: bool) -> MiniBuckets:
        """Return mini-buckets of at most so many cells."""
        plan = _largest_plan(self.flat, self.order, self.memory, most_cells)
        guide = MiniBuckets(self.flat, plan, self.fixed, soft)
        feasible(guide.minimum)
        return guide

    def estimate(
        self, effort: tuple[float, float], good: Array, rng: "np.random.Generator"
    ) -> Estimate | None:
        """Sample with this effort, and check the outcome against a `good` labeling."""
        most_cells, most_states = effort
        n = most_states / _N_RUNS / np.diff(self.flat.first_state)[self.order].sum()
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
