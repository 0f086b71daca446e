"""The derivative of an energy, or of its mean, with respect to `Flat.values`.

For a table that is its marginal, added up over the factors that share it. For a spring it is the
derivative by its offsets and stiffnesses. All factors must have a weight of 1. Each counts by the
`importance` (V,) of its first variable.
"""

import math

import numpy as np
from scipy.special import logsumexp

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.access import item, load_narrow, store
from lightnson.backends.cpu.jit import YES, inline, kernel, subroutine
from lightnson.backends.cpu.lanes import leading, total

from .beliefs import State, inputs, read_inputs
from .flat import (
    AXIS_LENGTH,
    CYCLIC,
    HEADER_LENGTH,
    N_AXES,
    OFFSET,
    SIZE,
    STEP,
    STIFFNESS,
    TABLE,
    UNDERFLOW,
    Flat,
    cell_at,
    cell_energy,
    exponentiate,
    n_cells,
    n_states,
    wrapped,
)
from .messages import Work, times_potentials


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


def _soft_product(a: Array, b: Array) -> Array:
    """Return -log Σ exp(-a[i, k] - b[k, j]) over k."""
    least_a = a.min(axis=1, keepdims=True)
    least_b = b.min(axis=0, keepdims=True)
    floor = least_a + least_b
    with np.errstate(all="ignore"):
        sums = np.exp(least_a - a) @ np.exp(least_b - b)
        result = np.where(floor < np.inf, floor - np.log(sums), np.inf)
        rows, columns = np.nonzero(sums < UNDERFLOW)
        if len(rows):
            result[rows, columns] = -logsumexp(-a[rows] - b.T[columns], axis=1)
    return result


def _gaps(size: int, offset: float, cyclic: bool) -> Array:
    """Return b - a - offset for all coordinates a and b."""
    gaps = np.arange(size) - np.arange(size)[:, None] - offset
    return gaps - size * np.rint(gaps / size) if cyclic else gaps


def add_spring_derivative(state: State, f: int, importance: Array, out: Array) -> None:
    """Add spring f's derivative to `out`, which is like `Flat.values`, after propagation.

    It needs no table of all the pairs. The energy is a sum over the axes, so for each axis it is
    enough to know the joint marginal of the two variables' coordinates along it.
    """
    flat = state.flat
    header = flat.start[f]
    first = header + HEADER_LENGTH
    records = slice(first, first + AXIS_LENGTH * int(flat.values[header + N_AXES]))
    axes = flat.values[records].reshape(-1, AXIS_LENGTH)
    gaps = [_gaps(int(size), offset, cyclic) for size, offset, _, cyclic in axes]
    costs = [stiffness * gap**2 for stiffness, gap in zip(axes[:, STIFFNESS], gaps, strict=True)]
    shape = [len(gap) for gap in gaps]
    source, target = (energies.reshape(shape) for energies in inputs(state, f))
    derivatives = out[records].reshape(axes.shape)
    for axis, size in enumerate(shape):
        spread = source
        for other in {*range(len(shape))} - {axis}:
            lines = spread.swapaxes(other, -1)
            sent = _soft_product(lines.reshape(-1, shape[other]), costs[other])
            spread = sent.reshape(lines.shape).swapaxes(other, -1)
        a, b = (part.swapaxes(axis, 0).reshape(size, -1) for part in (spread, target))
        energies = _soft_product(a, b.T) + costs[axis]
        joint = np.exp(energies.min() - energies)
        joint *= importance[flat.variable[flat.first_slot[f]]] / joint.sum()
        derivatives[axis, OFFSET] -= 2 * axes[axis, STIFFNESS] * np.vdot(joint, gaps[axis])
        derivatives[axis, STIFFNESS] += np.vdot(joint, gaps[axis] ** 2)
