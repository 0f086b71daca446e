"""A factor graph as flat index arrays, the energies that they define, and minima of those."""

import math
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.access import NARROW_BYTES, load_narrow, narrow_zeros, store
from lightnson.backends.cpu.functions import exp_negative
from lightnson.backends.cpu.jit import inline, kernel
from lightnson.backends.cpu.lanes import leading, smallest, total, where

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

STEP = NARROW_BYTES // 8  # the energies in narrow lanes; scratch arrays are padded by this
UNDERFLOW = 1e-230  # a smaller sum may lack terms that `exp_negative` rounded to 0
_NEGLIGIBLE = 40.0  # this far above the least energy, a term is below float64's last digit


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
def wrapped(difference: float, size: int, cyclic: float) -> float:
    """Return a difference along an axis. A cyclic one takes the shorter way."""
    return difference - size * np.rint(difference / size) if cyclic else difference


@inline
def axis_cost(difference: float, size: int, power: float, cyclic: float) -> float:
    """Return |difference| ^ power, for a power of 1 or 2."""
    difference = wrapped(difference, size, cyclic)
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


@inline
def n_cells(flat: Flat, f: int) -> int:
    """Return the size of a factor's table."""
    count = 1
    for slot in range(flat.first_slot[f], flat.first_slot[f + 1]):
        count *= n_states(flat, flat.variable[slot])
    return count


@kernel
def extremes(flat: Flat) -> Array:
    """Return for each factor a lower bound on its energies, and inf if it forbids any; (2, F)."""
    out = np.zeros((2, len(flat.kind)))
    last = -1  # where the values begin that were read last
    least = most = 0.0
    for f in range(len(flat.kind)):
        at = flat.start[f]
        if at != last:
            last = at
            least = math.inf if flat.kind[f] == TABLE else 0.0
            most = 0.0
            count = n_cells(flat, f) if flat.kind[f] == TABLE else int(flat.kind[f] == POTTS)
            for value in flat.values[at : at + count]:
                least = min(least, value)
                most = max(most, value)
        out[0, f] = weighted(flat, f, least)
        out[1, f] = weighted(flat, f, most)
    return out


@inline
def cell_at(flat: Flat, f: int, labels: Array) -> int:
    """Return the cell of a factor's table that a labeling is in, counted in C order."""
    cell = 0
    for slot in range(flat.first_slot[f], flat.first_slot[f + 1]):
        cell = cell * n_states(flat, flat.variable[slot]) + labels[flat.variable[slot]]
    return cell


@inline
def full_cell(flat: Flat, f: int, fixed: Array, i: int) -> int:
    """Return the cell of a factor that is the i-th over its variables whose `fixed` state is -1."""
    cell = 0
    stride = 1
    for slot in range(flat.first_slot[f + 1] - 1, flat.first_slot[f] - 1, -1):
        size = n_states(flat, flat.variable[slot])
        state = fixed[flat.variable[slot]]
        if state < 0:
            i, state = divmod(i, size)
        cell += state * stride
        stride *= size
    return cell


@inline
def cell_energy(flat: Flat, f: int, cell: int) -> float:
    """Return the energy in a cell of a factor of any kind."""
    if flat.kind[f] == TABLE:
        return weighted(flat, f, flat.values[flat.start[f] + cell])
    a, b = divmod(cell, n_states(flat, flat.variable[flat.first_slot[f]]))
    return pair_energy(flat, f, a, b)


@kernel
def energy(flat: Flat, labels: Array) -> float:
    """Return a labeling's energy."""
    result = 0.0
    for v in range(len(labels)):
        result += flat.unary[flat.first_state[v] + labels[v]]
    for f in range(len(flat.kind)):
        result += cell_energy(flat, f, cell_at(flat, f, labels))
    return result


@kernel
def _write_table(flat: Flat, f: int, out: Array) -> None:
    for cell in range(len(out)):
        out[cell] = cell_energy(flat, f, cell)


def scope(flat: Flat, f: int) -> Array:
    """Return a factor's variables."""
    return flat.variable[flat.first_slot[f] : flat.first_slot[f + 1]]


def table(flat: Flat, f: int) -> Array:
    """Return a factor's energies, with an axis for each variable."""
    variables = scope(flat, f)
    out = np.empty(flat.first_state[variables + 1] - flat.first_state[variables])
    _write_table(flat, f, out.reshape(-1))
    return out


def allowed_states(labels: Array, first_state: Array) -> Array:
    """Return which states agree with labels (V,), in which -1 allows every state."""
    allowed = np.repeat(labels < 0, np.diff(first_state))
    allowed[(first_state[:-1] + labels)[labels >= 0]] = True
    return allowed


def restricted(flat: Flat, allowed: Array) -> Flat:
    """Forbid the states that are not `allowed`."""
    return flat._replace(unary=np.where(allowed, flat.unary, np.inf))


def clamped(flat: Flat, labels: Array) -> Flat:
    """Forbid all other states of the variables whose label is not -1."""
    return restricted(flat, allowed_states(labels, flat.first_state))


def likeliest(probabilities: Array, first_state: Array) -> Array:
    """Return each variable's most probable state (V,), and the first of them if several tie."""
    first = first_state[:-1]
    highest = np.repeat(np.maximum.reduceat(probabilities, first), np.diff(first_state))
    peaks = np.flatnonzero(probabilities == highest)
    return peaks[np.searchsorted(peaks, first)] - first


@inline
def lowest(energies: Array, n: int) -> float:
    """Return the least of the first n energies."""
    least = narrow_zeros(energies) + math.inf
    for x in range(0, n, STEP):
        part = leading(n - x, load_narrow(energies, x), math.inf)
        least = where(part < least, part, least)
    return smallest(least)


@inline
def added(values: Array, n: int) -> float:
    """Return the sum of the first n values."""
    sums = narrow_zeros(values)
    for x in range(0, n, STEP):
        sums += leading(n - x, load_narrow(values, x), 0.0)
    return total(sums)


@inline
def minimum(energies: Array, n: int, soft: bool) -> float:
    """Return the least energy, or if `soft`, -log Σ exp(-E)."""
    least = lowest(energies, n)
    mass = 0.0
    if not soft or least == math.inf:
        return least
    for x in range(n):
        if energies[x] - least < _NEGLIGIBLE:
            mass += math.exp(least - energies[x])
    return least - math.log(mass)


@inline
def exponentiate(energies: Array, n: int, out: Array) -> float:
    """Write exp(least - E) to `out`, followed by some zeros, and return the least."""
    least = lowest(energies, n)
    for x in range(0, n, STEP):
        store(out, x, leading(n - x, exp_negative(least - load_narrow(energies, x)), 0.0))
    return least


@inline
def choose(energies: Array, n: int, soft: bool, uniform: float) -> int:
    """Return the best state, or if `soft`, draw one from p ∝ exp(-E) with a number in [0, 1)."""
    least = minimum(energies, n, soft)
    chosen = 0
    for x in range(n):
        if not soft:
            if energies[x] == least:
                return x
        elif uniform >= 0:
            probability = math.exp(least - energies[x])
            chosen = x if probability > 0 else chosen
            uniform -= probability
    return chosen
