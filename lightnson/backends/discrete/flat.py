"""A factor graph as flat index arrays, and the energies that they define."""

import math
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.jit import inline, kernel

# What a factor's stretch of `Flat.values` holds.
TABLE = 0  # its energies, in C order
POTTS = 1  # the energy of unequal states
DISTANCE = 2  # a power, a cap, a count of axes, and each one's size, offset, stiffness and cycling


class Flat(NamedTuple):
    """V variables and F factors of two or more. A slot is one variable's place in one factor."""

    first_state: Array  # (V + 1,) where a variable begins in `unary`, and in arrays like it
    unary: Array
    first_slot: Array  # (F + 1,)
    variable: Array  # (slots,)
    kind: Array  # (F,)
    start: Array  # (F,) in `values`; neighbouring factors may share theirs
    weight: Array  # (F,) multiplies the energies; 0 switches even infinite ones off
    values: Array


class Links(NamedTuple):
    """The graph as the variables see it."""

    first: Array  # (V + 1,) where a variable begins in `slot`
    slot: Array  # (slots,) sorted by variable
    factor: Array  # (slots,) of each slot


@kernel
def link(flat: Flat) -> Links:
    """List each variable's slots."""
    first = np.zeros(len(flat.first_state) + 1, np.int64)
    for v in flat.variable:
        first[v + 2] += 1
    for v in range(2, len(first)):
        first[v] += first[v - 1]
    slots = np.empty_like(flat.variable)
    factor = np.empty_like(flat.variable)
    for f in range(len(flat.kind)):
        for slot in range(flat.first_slot[f], flat.first_slot[f + 1]):
            slots[first[flat.variable[slot] + 1]] = slot
            factor[slot] = f
            first[flat.variable[slot] + 1] += 1
    return Links(first[:-1], slots, factor)


@inline
def n_states(flat: Flat, v: int) -> int:
    """Return a variable's number of states."""
    return flat.first_state[v + 1] - flat.first_state[v]


@inline
def weighted(flat: Flat, f: int, energy: float) -> float:
    """Apply a factor's weight."""
    return flat.weight[f] * energy if flat.weight[f] else 0.0


@inline
def stretch(difference: float, size: int, power: float, cyclic: float) -> float:
    """Return what a difference along one axis costs, at a stiffness of 1."""
    if cyclic:
        difference -= size * np.rint(difference / size)
    return abs(difference) if power == 1 else difference * difference


@inline
def pair_energy(flat: Flat, f: int, a: int, b: int) -> float:
    """Return a pairwise factor's energy for states a and b of its first and second variable."""
    at = flat.start[f]
    values = flat.values
    if flat.kind[f] == TABLE:
        energy = values[at + a * n_states(flat, flat.variable[flat.first_slot[f] + 1]) + b]
    elif flat.kind[f] == POTTS:
        energy = values[at] if a != b else 0.0
    else:
        energy = 0.0
        for axis in range(at + 4 * int(values[at + 2]) - 1, at + 2, -4):
            size = int(values[axis])
            difference = b - a
            if axis > at + 3:
                difference = b % size - a % size
                a = a // size
                b = b // size
            length = stretch(difference - values[axis + 1], size, values[at], values[axis + 3])
            energy += values[axis + 2] * length
        energy = min(energy, values[at + 1])
    return weighted(flat, f, energy)


@kernel
def energy(flat: Flat, labels: Array) -> float:
    """Return a labeling's energy."""
    total = 0.0
    for v in range(len(labels)):
        total += flat.unary[flat.first_state[v] + labels[v]]
    for f in range(len(flat.kind)):
        first = flat.first_slot[f]
        cell = 0
        if flat.kind[f] == TABLE:
            for slot in range(first, flat.first_slot[f + 1]):
                cell = cell * n_states(flat, flat.variable[slot]) + labels[flat.variable[slot]]
            total += weighted(flat, f, flat.values[flat.start[f] + cell])
        else:
            a = labels[flat.variable[first]]
            b = labels[flat.variable[first + 1]]
            total += pair_energy(flat, f, a, b)
    return total


@kernel
def _write_pairs(flat: Flat, f: int, rows: Array, columns: Array, out: Array) -> None:
    for i in range(len(rows)):
        for j in range(len(columns)):
            out[i, j] = pair_energy(flat, f, rows[i], columns[j])


def scope(flat: Flat, f: int) -> Array:
    """Return a factor's variables."""
    return flat.variable[flat.first_slot[f] : flat.first_slot[f + 1]]


def table(flat: Flat, f: int, fixed: Array | None = None) -> Array:
    """Return a factor's energies, with an axis for each variable whose `fixed` state is -1."""
    variables = scope(flat, f)
    shape = (flat.first_state[variables + 1] - flat.first_state[variables]).tolist()
    states = [-1] * len(shape) if fixed is None else fixed[variables].tolist()
    if flat.kind[f] == TABLE:
        values = flat.values[flat.start[f] :][: math.prod(shape)].reshape(shape)
        values = values[(*(slice(None) if state < 0 else state for state in states), ...)]
        return np.asarray(flat.weight[f] * values if flat.weight[f] else np.zeros(values.shape))
    rows, columns = (np.arange(shape[0]) if state < 0 else np.array([state]) for state in states)
    _write_pairs(flat, f, rows, columns, out := np.empty((len(rows), len(columns))))
    return out.reshape(shape[: states.count(-1)])
