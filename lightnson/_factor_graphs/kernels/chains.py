"""Marginals along chains that share one table, by sums of potentials that are rescaled as they go.

This is what `beliefs.py` and `counts.py` give for any forest, several times sooner, since it takes
no logarithms of vectors. It gives up where a lost term could matter.
"""

import math

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.access import item, load_narrow, narrow_zeros, store
from lightnson.backends.cpu.functions import exp_negative
from lightnson.backends.cpu.jit import inline, kernel
from lightnson.backends.cpu.lanes import every, leading, total

from .flat import TABLE, Flat
from .vectors import STEP, lowest

# What underflows is below 1e-260, so it stays negligible if nothing magnifies it by more than this.
_MOST_GAIN = 1e100


def find_chained(flat: Flat) -> Array | None:
    """Return which variables are joined to the one before, if the graph is only such chains."""
    sizes = np.diff(flat.first_state)
    if len(flat.variable) != 2 * len(flat.kind) or not len(flat.kind) or np.ptp(sizes):
        return None
    first, second = flat.variable.reshape(-1, 2).T
    in_line = (second == first + 1).all() and (np.diff(first) > 0).all()
    if not in_line or (flat.kind != TABLE).any() or flat.start.any() or (flat.weight != 1).any():
        return None
    return np.bincount(second, minlength=len(sizes)) > 0


@inline
def _times(rows: Array, row: int, matrix: Array, column: int) -> Array:
    """Return some lanes of rows[row] @ matrix."""
    sums = narrow_zeros(matrix)
    for a in range(len(matrix)):
        sums += item(rows, (row, a)) * load_narrow(matrix, (a, column))
    return sums


@kernel
def _passes(
    unary: Array, chained: Array, tables: Array, importance: Array, terms: Array, out: Array
) -> bool:
    """Write the marginals to out[0], and add the pairs' to tables[2], but for their potentials.

    tables[0] has the potentials and tables[1] their transpose. Rows are padded to whole lanes.
    """
    n = len(chained)
    _, k, width = tables.shape
    forward, own = out[0], out[1]
    scales = np.empty(n)
    for v in range(n):
        least = lowest(unary[v * k :], k)
        mass = 0.0
        for b in range(0, width, STEP):
            value = leading(k - b, exp_negative(least - load_narrow(unary, v * k + b)), 0.0)
            store(own, (v, b), value)
            if chained[v]:
                value *= _times(forward, v - 1, tables[0], b) * item(scales, v - 1)
            store(forward, (v, b), value)
            mass += total(value)
        if not mass > 1 / _MOST_GAIN:
            return False
        scales[v] = 1 / mass
        terms[v] = least - math.log(mass)
    counts = tables[2]
    for v in range(n - 1, -1, -1):
        joined = v + 1 < n and chained[v + 1]
        for b in range(0, width, STEP):
            backward = narrow_zeros(unary) + scales[v]
            if joined:
                backward *= _times(own, v + 1, tables[1], b)
                weighted = load_narrow(own, (v + 1, b)) * (importance[v] * scales[v])
                for a in range(k):
                    count = load_narrow(counts, (a, b)) + item(forward, (v, a)) * weighted
                    store(counts, (a, b), count)
            if not every(backward < _MOST_GAIN):
                return False
            store(out, (2, 0, b), backward)
        for b in range(0, width, STEP):
            backward = load_narrow(out, (2, 0, b))
            store(own, (v, b), load_narrow(own, (v, b)) * backward)
            store(forward, (v, b), load_narrow(forward, (v, b)) * backward)
    return True


def solve(flat: Flat, chained: Array, importance: Array) -> tuple[Array, Array, Array] | None:
    """Return the terms (V,) of -log Z, the marginals, and the table's count by `importance`."""
    n = len(chained)
    k = len(flat.unary) // n
    width = -(-k // STEP) * STEP
    floor = flat.values.min()
    if floor == math.inf:
        return None
    potentials = np.exp(floor - flat.values).reshape(k, k)
    tables = np.zeros((3, k, width))
    tables[:2, :, :k] = potentials, potentials.T
    terms = np.empty(n)
    out = np.empty((3, n, width))
    if not _passes(flat.unary, chained, tables, importance, terms, out):
        return None
    return terms + floor * chained, out[0, :, :k].ravel(), (tables[2, :, :k] * potentials).ravel()
