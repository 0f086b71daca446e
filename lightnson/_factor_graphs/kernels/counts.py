"""The derivative of an energy, or of its mean, with respect to `Flat.values`.

For a table that is its marginal, added up over the factors that share it. For a spring it is the
derivative by its offsets and stiffnesses. All factors must have a weight of 1. Each counts by the
`importance` (V,) of its first variable.
"""

import math

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.access import item, load_narrow, store
from lightnson.backends.cpu.jit import YES, inline, kernel, subroutine
from lightnson.backends.cpu.lanes import leading, total

from .beliefs import State, read_inputs
from .flat import (
    AXIS_LENGTH,
    CYCLIC,
    HEADER_LENGTH,
    N_AXES,
    OFFSET,
    SIZE,
    STIFFNESS,
    TABLE,
    Flat,
    cell_at,
    cell_energy,
    n_cells,
    n_states,
    wrapped,
)
from .messages import Work, times_potentials
from .vectors import STEP, UNDERFLOW, exponentiate


@inline
def _count(flat: Flat, f: int, cell: int, amount: float, out: Array) -> None:
    """Add the derivative of one cell's energy, times an amount."""
    at = flat.start[f]
    if flat.kind[f] == TABLE:
        out[at + cell] += amount
        return
    values = flat.values
    a, b = divmod(cell, n_states(flat, flat.variable[flat.first_slot[f]]))
    for axis in range(int(values[at + N_AXES]) - 1, -1, -1):
        record = at + HEADER_LENGTH + AXIS_LENGTH * axis
        size = int(values[record + SIZE])
        gap = wrapped(b % size - a % size - values[record + OFFSET], size, values[record + CYCLIC])
        out[record + OFFSET] -= amount * 2 * values[record + STIFFNESS] * gap
        out[record + STIFFNESS] += amount * gap * gap
        a //= size
        b //= size


@kernel
def at_labels(flat: Flat, labels: Array, importance: Array, terms: Array, out: Array) -> None:
    """Add one labeling's derivative to `out`, and each factor's energy to its first variable."""
    for f in range(len(flat.kind)):
        v = flat.variable[flat.first_slot[f]]
        cell = cell_at(flat, f, labels)
        terms[v] += cell_energy(flat, f, cell)
        _count(flat, f, cell, importance[v], out)


@kernel
def of_marginals(flat: Flat, start: Array, marginals: Array, importance: Array, out: Array) -> None:
    """Add the mean derivative under each factor's marginal, which begins at `start`."""
    for f in range(len(flat.kind)):
        weight = importance[flat.variable[flat.first_slot[f]]]
        for cell in range(start[f + 1] - start[f]):
            _count(flat, f, cell, weight * marginals[start[f] + cell], out)


@inline
def _belief(flat: Flat, work: Work, f: int, cell: int) -> float:
    """Return a cell's energy, with what the factor's variables tell it."""
    energy = cell_energy(flat, f, cell)
    for slot in range(flat.first_slot[f + 1] - 1, flat.first_slot[f] - 1, -1):
        cell, x = divmod(cell, n_states(flat, flat.variable[slot]))
        energy += work.inputs[slot - flat.first_slot[f], x]
    return energy


@subroutine
def _by_enumeration(flat: Flat, work: Work, f: int, weight: float, out: Array) -> None:
    least = math.inf
    mass = 0.0
    for turn in range(3):
        for cell in range(n_cells(flat, f)):
            energy = _belief(flat, work, f, cell)
            if turn == 0:
                least = min(least, energy)
            elif turn == 1:
                mass += math.exp(least - energy)
            else:
                out[flat.start[f] + cell] += weight * math.exp(least - energy) / mass


@kernel
def of_beliefs(state: State, importance: Array, out: Array) -> None:
    """Add the mean derivative under the beliefs of propagation. Springs are left out."""
    flat, beliefs, work = state
    # A pair's potentials are the same for all who share its table, so they are multiplied in last.
    counts = np.zeros(len(flat.values) + STEP)
    rows = work.terms
    columns = work.out
    position = int(YES)  # 1, but not a literal, for which Numba would compile the helper anew
    for f in range(len(flat.kind)):
        if flat.kind[f] != TABLE:
            continue
        first = flat.first_slot[f]
        weight = importance[flat.variable[first]]
        at = flat.start[f]
        mass = 0.0
        m = n_states(flat, flat.variable[first])
        n = n_states(flat, flat.variable[first + 1])
        read_inputs(flat, beliefs, work, f)
        if flat.first_slot[f + 1] - first == 2:
            exponentiate(work.inputs[0], m, rows)
            exponentiate(work.inputs[1], n, columns)
            times_potentials(work, position, at, m, n)
            for b in range(0, n, STEP):
                terms = load_narrow(work.sums, b) * load_narrow(columns, b)
                mass += total(leading(n - b, terms, 0.0))
        if not mass > UNDERFLOW:  # it is no pair, or the product of the exponentials is lost
            _by_enumeration(flat, work, f, weight, out)
            continue
        for b in range(0, n, STEP):  # past a row's end, zeros are added to the next
            scaled = load_narrow(columns, b) * (weight / mass)
            for a in range(m):
                cell = at + a * n + b
                store(counts, cell, load_narrow(counts, cell) + item(rows, a) * scaled)
    for cell in range(len(out)):
        out[cell] += counts[cell] * work.potentials[1, cell]
