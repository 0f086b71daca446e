"""A fitted model's answers: best labels, ranked labelings, marginals and log probabilities.

To rank, a search keeps sets of labelings, each with a bound on the probability of its best. It
takes the set with the highest bound, scores one of its labelings, and splits the others by the
first variable in which they differ from that (Lawler 1972). It ends when no bound beats those
that it has found.

Where a label stands for several states, those are summed out. A bound then comes from the
marginals, and a flat distribution can take more steps than are allowed.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightnson._base import checks
from lightnson._factor_graphs.arguments import Options
from lightnson._factor_graphs.compiled import Linked
from lightnson._factor_graphs.dispatch import Dispatcher, Solver
from lightnson._factor_graphs.kernels.flat import Flat, energy, likeliest, restricted
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .objective import B, Joined, at_labels

_MOST_CELLS = 1e7  # in the cliques of a junction tree, which is used many times
# With sums, the sets that may be scored for each labeling that is wanted; fewer on a large graph.
_MOST_SETS = 2_000
_MOST_STATES = 1e7  # in all those sets together

NOT_PROVED = "their labels could not be proved to be the most probable"
TOO_WIDE = "their graphs are too wide for exact inference"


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


def wide_ones_alone(batches: Iterable[B], alone: Callable[[int], B]) -> Iterator[B]:
    """Yield the batches. One that is not solved exactly gives way to a batch for each example."""
    for batch in batches:
        if batch.solver.exact or len(batch.indices) == 1:
            yield batch
        else:
            yield from map(alone, batch.indices)


def _dispatcher(flat: Flat) -> Dispatcher:
    """Return a wide graph with the memory that `FactorGraph` would give it, but less time."""
    return Dispatcher(Linked(flat), None, Options("auto", thorough=False))


def best_labels(batch: Joined, flat: Flat) -> tuple[Array, bool]:
    """Return the states (V,) of least energy, and whether that is proved."""
    if batch.solver.exact:
        return batch.solver.best_labels(flat), True
    found = _dispatcher(flat).map()
    return found.labels, found.exact


def marginals(batch: Joined, flat: Flat) -> tuple[Array, bool]:
    """Return the variables' marginals, and whether they are exact."""
    if batch.solver.exact:
        return batch.solver.summed(flat).probabilities(), True
    found = _dispatcher(flat).marginals()
    return found.probabilities, found.exact


def _log_z(batch: Joined, flat: Flat) -> tuple[Array, bool]:
    """Return each example's log Z, and whether it is exact."""
    if batch.solver.exact:
        return -batch.by_example(batch.solver.summed(flat).terms), True
    found = _dispatcher(flat).marginals()
    return np.array([found.log_z]), found.exact


def impossible(batch: Joined, flat: Flat) -> Array:
    """Return which examples are found to have no labeling of finite energy."""
    return ~(batch.by_example(batch.solver.summed(flat).terms) < np.inf)


def log_prob(batch: Joined, flat: Flat, allowed: Array) -> tuple[Array, bool]:
    """Return each example's log probability of the `allowed` states, and whether it is exact."""
    log_z, exact = _log_z(batch, flat)
    truth = batch.truth(allowed, np.ones(max(batch.indices) + 1), None)
    if truth.labels is not None:
        energies = batch.by_example(at_labels(flat, truth.labels, truth.importance).terms)
        return np.minimum(-energies - log_z, 0), exact
    flat = restricted(flat, allowed)
    if not batch.solver.exact and impossible(batch, flat).all():
        return np.array([-np.inf]), True
    given, exact_given = _log_z(batch, flat)
    return np.fmax(np.minimum(given - log_z, 0), -np.inf), exact and exact_given


def ranked(
    batch: Joined, flat: Flat, labels: Array, n: int
) -> tuple[list[tuple[Array, float]], bool]:
    """Return what `rank` finds for a batch of one example, with log probabilities as the scores."""
    found, proved = rank(flat, batch.solver, labels, n)
    (log_z,), exact = _log_z(batch, flat)
    return [(y, min(float(score - log_z), 0.0)) for y, score in found], proved and exact


def ask_all(
    backend: Backend,
    batches: Iterable[B],
    answers: list[Any],
    ask: Callable[[B], tuple[Sequence[Any], bool]],
    approximation: str,
) -> list[Any]:
    """Fill in the answer for each example of the batches, and warn once if some are approximate.

    `ask` returns a batch's answers, and whether they are exact. `approximation` is the reason that
    the warning gives.
    """
    inexact: list[int] = []

    def run(batch: B) -> None:
        with np.errstate(all="ignore"):  # overflow is noticed by its result
            found, exact = ask(batch)
        if not exact:
            inexact.extend(batch.indices)
        for i, answer in zip(batch.indices, found, strict=True):
            answers[i] = answer

    with threads.serial_blas():
        backend.map(run, batches)
    if inexact:
        checks.warn(f"{len(inexact)} of {len(answers)} answers are approximate: {approximation}")
    return answers
