"""Hard constraints: strike the states that they rule out, and search for a feasible labeling."""

import math
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.jit import ZERO, inline, kernel, subroutine

from .flat import Flat, Links, cell_energy, extremes, n_cells, n_states, restricted

_FOUND, _NONE_EXISTS, _GAVE_UP = range(3)
_N_STRUCK, _N_QUEUED, _CELLS_READ = range(3)

_MOST_CELLS = 1e9  # that a search may read
_FIRST_FAILURES = 30  # before it starts again, with what it has learned of the hard variables
_GROWTH = 1.3


class Infeasible(Exception):
    """No labeling has a finite energy."""


class Remaining(NamedTuple):
    """The states that are left, and how to put back those that were struck."""

    hard: Array  # (F,) whether a factor forbids anything
    allowed: Array  # like `Flat.unary`
    counts: Array  # (V,) of the allowed states
    struck: Array  # (states, 2) a variable and a state's place, in the order of their striking
    queue: Array  # (F,) the factors that are to be looked at
    queued: Array  # (F,)
    conflicts: Array  # (V,) how often a variable was in a factor that left nothing, plus 1
    supported: Array  # like `Flat.unary`; scratch
    tallies: Array  # at _N_STRUCK, _N_QUEUED and _CELLS_READ


def _domains(flat: Flat) -> Remaining:
    """Return the states of finite energy, with every hard factor yet to be looked at."""
    hard = np.isinf(extremes(flat)[1])
    allowed = flat.unary < math.inf
    queue = np.argsort(~hard, kind="stable")
    counts = np.add.reduceat(allowed, flat.first_state[:-1], dtype=np.int64)
    if not counts.all():
        raise Infeasible
    struck = np.empty((len(allowed), 2), np.int64)
    scratch = np.ones(len(counts)), np.zeros_like(allowed), np.array([0, hard.sum(), 0])
    return Remaining(hard, allowed, counts, struck, queue, hard.copy(), *scratch)


@subroutine
def _strike(links: Links, domains: Remaining, v: int, place: int) -> None:
    tallies = domains.tallies
    domains.allowed[place] = False
    domains.counts[v] -= 1
    domains.struck[tallies[_N_STRUCK], 0] = v
    domains.struck[tallies[_N_STRUCK], 1] = place
    tallies[_N_STRUCK] += 1
    for slot in links.slot[links.first[v] : links.first[v + 1]]:
        f = links.factor[slot]
        if domains.hard[f] and not domains.queued[f]:
            domains.queued[f] = True
            domains.queue[tallies[_N_QUEUED]] = f
            tallies[_N_QUEUED] += 1


@subroutine
def _revise(flat: Flat, links: Links, domains: Remaining, f: int) -> bool:
    """Strike the states that are in no possible cell of a factor. Return whether any is left."""
    scope = flat.variable[flat.first_slot[f] : flat.first_slot[f + 1]]
    any_left = False
    domains.tallies[_CELLS_READ] += n_cells(flat, f)
    for cell in range(n_cells(flat, f)):
        possible = cell_energy(flat, f, cell) < math.inf
        for marking in range(2):
            rest = cell
            position = len(scope) - 1
            while possible and position >= 0:
                rest, x = divmod(rest, n_states(flat, scope[position]))
                place = flat.first_state[scope[position]] + x
                possible = domains.allowed[place]
                domains.supported[place] |= marking > 0
                position -= 1
        any_left |= possible
    for v in scope:
        domains.conflicts[v] += not any_left
        for place in range(flat.first_state[v], flat.first_state[v + 1]):
            if domains.allowed[place] and not domains.supported[place]:
                _strike(links, domains, v, place)
            domains.supported[place] = False
    return any_left


@subroutine
def _propagate(flat: Flat, links: Links, domains: Remaining) -> bool:
    """Empty the queue, and return whether every variable has a state left."""
    consistent = True
    while domains.tallies[_N_QUEUED]:
        domains.tallies[_N_QUEUED] -= 1
        f = domains.queue[domains.tallies[_N_QUEUED]]
        consistent = consistent and _revise(flat, links, domains, f)
        domains.queued[f] = False
    return consistent


@inline
def _put_back(domains: Remaining, n_struck: int) -> None:
    for i in range(n_struck, domains.tallies[_N_STRUCK]):
        domains.counts[domains.struck[i, 0]] += 1
        domains.allowed[domains.struck[i, 1]] = True
    domains.tallies[_N_STRUCK] = n_struck


@inline
def _most_constrained(domains: Remaining) -> int:
    """Return the open variable with the fewest states for its conflicts, or -1."""
    chosen = -1
    least = math.inf
    domains.tallies[_CELLS_READ] += len(domains.counts) // 8
    for v in range(len(domains.counts)):
        if domains.counts[v] > 1 and domains.counts[v] < least * domains.conflicts[v]:
            chosen = v
            least = domains.counts[v] / domains.conflicts[v]
    return chosen


@kernel
def _search(flat: Flat, links: Links, domains: Remaining, costs: Array, most_failures: int) -> int:
    """Narrow the domains to one state each, trying those of low cost first, with backtracking.

    After `most_failures`, or with -1 before any choice, it takes its choices back and gives up.
    """
    choices = np.empty((len(domains.counts), 3), np.int64)  # variable, place, and struck before
    depth = ZERO
    while True:
        if not _propagate(flat, links, domains):
            if not depth:
                return _NONE_EXISTS
            depth -= 1
            most_failures -= 1
            _put_back(domains, choices[depth, 2])
            _strike(links, domains, choices[depth, 0], choices[depth, 1])
            continue
        if most_failures < 0:
            if depth:
                _put_back(domains, choices[0, 2])
            return _GAVE_UP
        v = _most_constrained(domains)
        if v < 0:
            return _FOUND
        best = -1
        for place in range(flat.first_state[v], flat.first_state[v + 1]):
            if domains.allowed[place] and (best < 0 or costs[place] < costs[best]):
                best = place
        choices[depth, 0], choices[depth, 1] = v, best
        choices[depth, 2] = domains.tallies[_N_STRUCK]
        depth += 1
        for place in range(flat.first_state[v], flat.first_state[v + 1]):
            if domains.allowed[place] and place != best:
                _strike(links, domains, v, place)


def feasible(least: float) -> float:
    """Return an energy as it is, or raise if it is inf or NaN."""
    if not least < math.inf:
        raise Infeasible
    return least


def has_hard_factors(flat: Flat) -> bool:
    """Return whether a factor of several variables forbids anything."""
    return bool(np.isinf(flat.values).any() and np.isinf(extremes(flat)[1]).any())


def narrowed(flat: Flat, links: Links) -> Flat:
    """Forbid the states that some factor rules out, until none does (arc consistency)."""
    domains = _domains(flat)
    if _search(flat, links, domains, flat.unary, -1) == _NONE_EXISTS:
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
    while domains.tallies[_CELLS_READ] < _MOST_CELLS:
        outcome = _search(flat, links, domains, costs, int(failures))
        if outcome == _NONE_EXISTS:
            raise Infeasible
        if outcome == _FOUND:
            return np.flatnonzero(domains.allowed) - flat.first_state[:-1]
        failures *= _GROWTH
    return None
