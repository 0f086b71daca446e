"""A factor graph as flat index arrays, and the energies that they define."""

import math
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.jit import inline, kernel

# What a factor's stretch of `Flat.values` holds.
TABLE = 0  # its energies, in C order
POTTS = 1  # the energy of unequal states
DISTANCE = 2  # min(Σ stiffness · |b - a - offset| ^ power, cap), summed over the axes of a grid

# A DISTANCE's values are a header, followed by a record for each axis. These are their offsets.
POWER = 0
CAP = 1
N_AXES = 2
HEADER_LENGTH = 3

SIZE = 0
OFFSET = 1
STIFFNESS = 2
CYCLIC = 3
AXIS_LENGTH = 4


class Flat(NamedTuple):
    """V variables and F factors of two or more. A slot is one variable's place in one factor."""

    first_state: Array  # (V + 1,) where a variable begins in `unary`, and in arrays like it
    unary: Array  # the energy of each state of each variable
    first_slot: Array  # (F + 1,) where a factor's slots begin
    variable: Array  # (slots,) the variable in each slot
    kind: Array  # (F,) TABLE, POTTS or DISTANCE
    start: Array  # (F,) in `values`; neighbouring factors may share theirs
    weight: Array  # (F,) multiplies the energies; 0 switches even infinite ones off
    values: Array  # the tables and the parameters of all the factors


class Links(NamedTuple):
    """The graph as the variables see it."""

    first: Array  # (V + 1,) where a variable begins in `slot`
    slot: Array  # (slots,) sorted by variable
    factor: Array  # (slots,) the factor that each slot belongs to


@kernel
def link(flat: Flat) -> Links:
    """List each variable's slots, by a counting sort."""
    # first[v + 1] is where v's next slot goes, so it ends up where those of v + 1 begin.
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
def axis_cost(difference: float, size: int, power: float, cyclic: float) -> float:
    """Return |difference| ^ power, for a power of 1 or 2. A cyclic axis takes the shorter way."""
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
        first_axis = at + HEADER_LENGTH
        last_axis = first_axis + AXIS_LENGTH * (int(values[at + N_AXES]) - 1)
        for axis in range(last_axis, first_axis - 1, -AXIS_LENGTH):
            size = int(values[axis + SIZE])
            difference = b - a
            if axis > first_axis:  # split this axis's coordinates off the two states
                difference = b % size - a % size
                a //= size
                b //= size
            displacement = difference - values[axis + OFFSET]
            cost = axis_cost(displacement, size, values[at + POWER], values[axis + CYCLIC])
            energy += values[axis + STIFFNESS] * cost
        energy = min(energy, values[at + CAP])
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
        index = [slice(None) if state < 0 else state for state in states]
        values = values[(*index, ...)]
        return np.asarray(flat.weight[f] * values if flat.weight[f] else np.zeros(values.shape))
    # The other kinds join two variables that have equally many states.
    rows, columns = (np.arange(shape[0]) if state < 0 else np.array([state]) for state in states)
    out = np.empty((len(rows), len(columns)))
    _write_pairs(flat, f, rows, columns, out)
    n_free = states.count(-1)
    return out.reshape(shape[:n_free])
