"""What a graph's infinite energies rule out, and a labeling that avoids them all."""

import math

import numpy as np

from lightnson.backends.arrays import Array

from .kernels import constraints
from .kernels.flat import Flat, Links, extremes
from .states import restricted

_MOST_CELLS = 1e9  # that a search may read
_FIRST_FAILURES = 30  # before it starts again, with what it has learned of the hard variables
_GROWTH = 1.3


class Infeasible(Exception):
    """No labeling has a finite energy."""


def feasible(least: float) -> float:
    """Return an energy as it is, or raise if it is inf or NaN."""
    if not least < math.inf:
        raise Infeasible
    return least


def has_hard_factors(flat: Flat) -> bool:
    """Return whether a factor of several variables forbids anything."""
    return bool(np.isinf(flat.values).any() and np.isinf(extremes(flat)[1]).any())


def _domains(flat: Flat) -> constraints.Remaining:
    domains = constraints.start(flat, np.isinf(extremes(flat)[1]))
    if not domains.counts.all():
        raise Infeasible
    return domains


def narrowed(flat: Flat, links: Links) -> Flat:
    """Forbid the states that some factor rules out, until none does (arc consistency)."""
    domains = _domains(flat)
    if constraints.search(flat, links, domains, flat.unary, -1) == constraints.NONE_EXISTS:
        raise Infeasible
    return restricted(flat, domains.allowed)


def certain_states(flat: Flat) -> Array:
    """Return the state of each variable that has only one of finite energy, and else -1."""
    first = flat.first_state[:-1]
    allowed = flat.unary < math.inf
    counts = np.add.reduceat(allowed, first, dtype=np.int64)
    if not counts.all():
        raise Infeasible
    fixed = np.full(len(first), -1)
    certain = counts == 1
    if certain.any():
        places = np.flatnonzero(allowed & np.repeat(certain, np.diff(flat.first_state)))
        fixed[certain] = places - first[certain]
    return fixed


def find_labels(flat: Flat, links: Links, costs: Array) -> Array | None:
    """Return a feasible labeling that prefers states of low `costs`, or None on giving up."""
    domains = _domains(flat)
    failures = float(_FIRST_FAILURES)
    while constraints.cells_read(domains) < _MOST_CELLS:
        outcome = constraints.search(flat, links, domains, costs, int(failures))
        if outcome == constraints.NONE_EXISTS:
            raise Infeasible
        if outcome == constraints.FOUND:
            return np.flatnonzero(domains.allowed) - flat.first_state[:-1]
        failures *= _GROWTH
    return None
