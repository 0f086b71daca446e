"""Belief propagation: exact on a forest or along chains, and loopy on any graph."""

import math
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from lightnson.backends import threads
from lightnson.backends.arrays import Array

from .kernels import beliefs, counts, labelings
from .kernels.constraints import feasible
from .kernels.flat import DISTANCE, Flat, energy, extremes, likeliest, table
from .results import Solution

_N_PARTS = 16  # stretches of the variables, whose own factors are renewed side by side
_LEAST_PARALLEL_FACTORS = 50_000
_CHECK_EVERY = 10  # sweeps of such a graph, most of which cost less than a look at the marginals
_MOST_SHIFTS = 8
_ABOUT_AS_GOOD = 4.0  # nats
_RULED_OUT = 30.0  # nats, under the product of the marginals
_ROUNDING = 1e-9


class Propagation:
    """A graph's messages, and the marginals that they imply."""

    def __init__(self, flat: Flat, soft: bool = True) -> None:
        self.state = beliefs.start(flat, soft)

    @cached_property
    def _settled(self) -> beliefs.State:
        """The state once every variable has heard from all its factors."""
        return self.state

    def plain(self) -> tuple[Any, ...]:
        """Return its name, the variables' beliefs, and the messages to them."""
        return "messages", self._settled.beliefs.energies, self._settled.beliefs.messages

    @staticmethod
    def restored(flat: Flat, energies: Array, messages: Array) -> "Propagation":
        """Undo `plain`."""
        result = Propagation(flat)
        result.state.beliefs.energies[:] = energies
        result.state.beliefs.messages[:] = messages
        return result

    def probabilities(self) -> Array:
        """Return the variables' marginals, placed like `Flat.unary`."""
        return beliefs.probabilities(self._settled)

    def factor(self, f: int) -> Array:
        """Return p ∝ exp(-factor f's energies - what its variables tell it)."""
        along_axes = np.ix_(*beliefs.inputs(self._settled, f))
        parts = [table(self.state.flat, f), *along_axes]
        energies: Array = sum(part - part.min() for part in parts)
        weights = np.exp(energies.min() - energies)
        return weights / weights.sum()

    def derivative(self, importance: Array) -> Array:
        """Return that of -log Z by `Flat.values`, as `kernels/counts.py` describes it."""
        flat = self.state.flat
        out = np.zeros(len(flat.values))
        counts.of_beliefs(self._settled, importance, out)
        for f in np.flatnonzero(flat.kind == DISTANCE).tolist():
            counts.add_spring_derivative(self._settled, f, importance, out)
        return out


class ForestPasses(Propagation):
    """Exact inference on a forest. The pass back to the leaves waits until it is needed.

    Its attributes and its methods are those of a `JunctionTree`.
    """

    name = "tree"

    def __init__(self, flat: Flat, forest: beliefs.Forest, soft: bool) -> None:
        super().__init__(flat, soft)
        self._forest = forest
        self.terms = beliefs.collect(self.state, forest)
        self.minimum = float(self.terms.sum())

    @cached_property
    def _settled(self) -> beliefs.State:
        beliefs.distribute(self.state, self._forest)
        return self.state

    def solution(self) -> Solution:
        """Return the marginals and log Z."""
        return Solution(self.probabilities(), -self.minimum, True, self.name, [(1.0, self)])

    def labels(self, n: int, rng: "np.random.Generator | None") -> Array:
        """Return n draws (n, V), or without a generator the best labels. Ask before marginals."""
        uniform = np.empty((0, 0)) if rng is None else rng.random((n, len(self.terms)))
        return labelings.descend(self.state, self._forest, uniform)


class ChainPasses(NamedTuple):
    """What `beliefs.along_chains` returns, with the methods that learning asks for."""

    terms: Array
    marginals: Array
    table_counts: Array

    def probabilities(self) -> Array:
        """Return the variables' marginals."""
        return self.marginals

    def derivative(self, importance: Array) -> Array:
        """Return that of -log Z by the table. The passes have taken the same `importance`."""
        return self.table_counts


class FixedSweeps(Propagation):
    """So many undamped sweeps, for learning. `terms` (V,) add up to Bethe's -log Z."""

    def __init__(self, flat: Flat, sweeps: int) -> None:
        super().__init__(flat)
        factors = np.arange(len(flat.kind))
        news = beliefs.no_news(flat)
        for sweep in range(sweeps):
            beliefs.renew(self.state, factors, sweep % 2 == 1, 0.0, news)
        self.terms = beliefs.bethe_terms(self.state)


def _parts(flat: Flat) -> tuple[list[Array], Array]:
    """Return the factors within each stretch, and those between, by their lowest variables."""
    lowest = np.minimum.reduceat(flat.variable, flat.first_slot[:-1])
    order = np.argsort(lowest, kind="stable")
    if len(order) < _LEAST_PARALLEL_FACTORS:
        return [], order
    highest = np.maximum.reduceat(flat.variable, flat.first_slot[:-1])
    low, high = (
        ends[order] * _N_PARTS // (len(flat.first_state) - 1) for ends in (lowest, highest)
    )
    inside = low == high
    ends = np.searchsorted(low[inside], np.arange(1, _N_PARTS))
    return np.split(order[inside], ends), order[~inside]


def misses_a_mode(flat: Flat, probabilities: Array) -> bool:
    """Return whether marginals rule out a labeling that is about as good as their likeliest.

    Only the likeliest with its states shifted cyclically is tried. A symmetric model has several
    such modes, and propagation settles on one of them.
    """
    sizes = np.diff(flat.first_state)
    first = flat.first_state[:-1]
    labels = likeliest(probabilities, flat.first_state)
    least = energy(flat, labels)
    logs = np.log(np.maximum(probabilities, 1e-300))
    for shift in range(1, min(sizes.max(initial=0), _MOST_SHIFTS)):
        shifted = (labels + shift) % sizes
        ruled_out = (logs[first + labels] - logs[first + shifted]).sum() > _RULED_OUT
        if ruled_out and energy(flat, shifted) < least + _ABOUT_AS_GOOD:
            return True
    return False


def _rough_bounds(flat: Flat, probabilities: Array) -> tuple[float, float]:
    """Return bounds on log Z: from the likeliest states, and from each factor's least energy."""
    first = flat.first_state[:-1]
    lower = -energy(flat, likeliest(probabilities, flat.first_state))
    upper = float(np.logaddexp.reduceat(-flat.unary, first).sum() - extremes(flat)[0].sum())
    return lower - _ROUNDING * abs(lower), upper + _ROUNDING * (1 + abs(upper))


def propagate(flat: Flat, sweeps: int, work: float, damping: float, tol: float) -> Solution:
    """Sweep until a few sweeps change no marginal by `tol`.

    A factor sends only if its variables' beliefs have changed. It also stops after so many sweeps,
    or after the `work` of so many in which every factor sends.
    """
    messages = Propagation(flat)
    state = messages.state
    news = beliefs.no_news(flat, tol * (1 - damping))
    parts, between = _parts(flat)
    tasks = [(beliefs.with_own_scratch(state), part) for part in parts]
    before = beliefs.probabilities(state)
    change = math.inf
    renewals = work * len(flat.kind)
    for sweep in range(sweeps):
        renew = partial(beliefs.renew, backwards=sweep % 2 == 1, damping=damping, news=news)
        sent = threads.run(lambda task: renew(*task), tasks, threads.available_cores())  # noqa: B023
        renewals -= sum(sent) + renew(state, between)
        if (sweep + 1) % (_CHECK_EVERY if parts else 2) == 0 or sweep == sweeps - 1:
            after = beliefs.probabilities(state)
            # Without the division, heavy damping would pass for convergence.
            change = feasible(np.abs(after - before).max(initial=0)) / (1 - damping)
            before = after
            if change < tol or renewals < 0:
                break
    log_z = -feasible(float(beliefs.bethe_terms(state).sum()))
    lower, upper = _rough_bounds(flat, before)
    sound = lower <= log_z <= upper and not beliefs.saturated(state)
    if not sound:
        log_z = lower if log_z < upper and lower > -math.inf else upper
    converged = bool(change < tol) and sound
    return Solution(before, log_z, converged, "loopy", [(1.0, messages)], (lower, upper))
