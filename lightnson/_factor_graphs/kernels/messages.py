"""The one message from a factor to a variable, on which all passes are built.

    out(y) = min over the other variables' states of: the factor's energy + their `inputs`

Soft minima over a pair are sums of exponentials that were taken beforehand. An entry whose sum
underflows is done again among the energies, so that nothing is lost or forbidden by rounding.
"""

import math
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.access import item, load, load_narrow, narrow_zeros, store
from lightnson.backends.cpu.functions import log
from lightnson.backends.cpu.jit import inline, kernel, subroutine
from lightnson.backends.cpu.lanes import WIDTH, every, leading, splat

from .distance import Lines, distances, spread
from .flat import DISTANCE, POTTS, TABLE, Flat, n_states, pair_energy, weighted
from .vectors import STEP, UNDERFLOW, added, exponentiate, lowest, minimum

# Round a loop, finite messages can grow without end, and swallow the digits of all that is added to
# them. So the approximate methods cut them off here.
LARGEST_MESSAGE = 1e8


class Work(NamedTuple):
    """Scratch. Callers fill `inputs` and `given` for a factor's positions, and read `out`."""

    inputs: Array  # (positions, states)
    given: Array  # (positions,) a state that takes the place of the inputs, or -1
    out: Array  # (states,) the message
    terms: Array  # (states,) what is summed or minimised over, for the other variable of a pair
    sums: Array  # (states,) sums of exponentials, before their logarithm is taken
    digits: Array  # (positions,) the states of the cell that `_enumerate` has reached
    lines: Array  # a row for each field of `Lines`
    # exp(floor - energy) for the pairwise tables, placed as in `Flat.values`. Row 0 has them
    # transposed, for messages to the first variable.
    potentials: Array
    floor: Array  # (F,) the least energy in each of those tables
    soft: bool


@inline
def _has_potentials(flat: Flat, f: int) -> bool:
    pair = flat.first_slot[f + 1] - flat.first_slot[f] == 2
    return pair and flat.kind[f] == TABLE and flat.weight[f] == 1


@kernel
def make_work(flat: Flat, soft: bool) -> Work:
    """Allocate the scratch that `send` needs. If `soft`, also compute the tables' potentials."""
    states = 0
    positions = 2
    last_table = -1  # where the table begins whose potentials were computed last
    for v in range(len(flat.first_state) - 1):
        states = max(states, n_states(flat, v) + WIDTH)
    potentials = np.zeros((2, (len(flat.values) if soft else 0) + WIDTH))
    floors = np.zeros(len(flat.kind) if soft else 0)
    floor = 0.0
    for f in range(len(flat.kind)):
        first = flat.first_slot[f]
        at = flat.start[f]
        positions = max(positions, flat.first_slot[f + 1] - first)
        if not (soft and _has_potentials(flat, f)):
            continue
        if at != last_table:
            m = n_states(flat, flat.variable[first])
            n = n_states(flat, flat.variable[first + 1])
            last_table = at
            floor = lowest(flat.values[at:], m * n)
            for a in range(m):
                for b in range(n):
                    value = math.exp(floor - flat.values[at + a * n + b])
                    potentials[0, at + b * m + a] = potentials[1, at + a * n + b] = value
        floors[f] = floor
    given = np.empty(positions, np.int64)
    digits = np.empty(positions, np.int64)
    for position in range(positions):
        given[position] = -1
    inputs = np.zeros((positions, states))
    lines = np.zeros((5, 3 * states))
    out = np.zeros(states)
    terms = np.zeros(states)
    sums = np.zeros(states)
    return Work(inputs, given, out, terms, sums, digits, lines, potentials, floors, soft)


@subroutine
def _enumerate(flat: Flat, work: Work, f: int, position: int, soft: bool) -> None:
    """Walk a table of any order: once for the minima, and again for the sums below them."""
    scope = flat.variable[flat.first_slot[f] : flat.first_slot[f + 1]]
    out = work.out
    sums = work.sums
    digits = work.digits
    given = work.given
    for y in range(n_states(flat, scope[position])):
        out[y] = math.inf
        sums[y] = 0.0
    for summing in range(2 if soft else 1):
        for p in range(len(scope)):
            digits[p] = max(given[p], 0)
        turning = 0
        while turning >= 0:
            cell = 0
            energy = 0.0
            y = digits[position]
            for p in range(len(scope)):
                cell = cell * n_states(flat, scope[p]) + digits[p]
                energy += work.inputs[p, digits[p]] if p != position and given[p] < 0 else 0.0
            energy += weighted(flat, f, flat.values[flat.start[f] + cell])
            if not summing:
                out[y] = min(out[y], energy)
            elif energy < math.inf:
                sums[y] += math.exp(out[y] - energy)
            turning = len(scope) - 1
            while turning >= 0:  # the next cell, as on an odometer
                if given[turning] < 0:
                    digits[turning] += 1
                    if digits[turning] < n_states(flat, scope[turning]):
                        break
                    digits[turning] = 0
                turning -= 1
    if soft:
        for y in range(n_states(flat, scope[position])):
            out[y] -= math.log(sums[y]) if sums[y] else 0.0


@inline
def _between(flat: Flat, f: int, position: int, x: int, y: int) -> float:
    """Return a pair's energy with state y at `position`, and state x at the other one."""
    return pair_energy(flat, f, x if position else y, y if position else x)


@inline
def _entry(flat: Flat, work: Work, f: int, position: int, m: int, y: int, soft: bool) -> float:
    """Return a pair's message for state y, from the energies of the other variable's m states."""
    for x in range(m):
        work.terms[x] = work.inputs[1 - position, x] + _between(flat, f, position, x, y)
    return minimum(work.terms, m, soft)


@inline
def times_potentials(work: Work, position: int, at: int, m: int, n: int) -> None:
    """Write `terms` (m,) times a table (m, n) of the potentials to `sums`."""
    terms = work.terms
    potentials = work.potentials[position]
    y = 0
    while n - y > 2 * STEP:  # wide lanes keep more sums under way at once
        wide = splat(0.0)
        for x in range(m):
            wide += item(terms, x) * load(potentials, at + x * n + y)
        store(work.sums, y, wide)
        y += WIDTH
    while y < n:
        narrow = narrow_zeros(terms)
        for x in range(m):
            narrow += item(terms, x) * load_narrow(potentials, at + x * n + y)
        store(work.sums, y, narrow)
        y += STEP


@inline
def _sum_potentials(flat: Flat, work: Work, f: int, position: int, m: int, n: int) -> bool:
    """Write the soft message, and return whether no sum underflowed."""
    least = exponentiate(work.inputs[1 - position], m, work.terms)
    at = flat.start[f]
    if flat.kind[f] == POTTS:
        unequal = math.exp(-weighted(flat, f, flat.values[at]))
        mass = added(work.terms, m)
        for y in range(0, n, STEP):
            store(work.sums, y, load_narrow(work.terms, y) * (1 - unequal) + unequal * mass)
    else:
        times_potentials(work, position, at, m, n)
    no_underflow = True
    for y in range(0, n, STEP):
        sums = leading(n - y, load_narrow(work.sums, y), 1.0)
        no_underflow &= every(sums > UNDERFLOW)
        store(work.out, y, least + work.floor[f] - log(sums))
    return no_underflow


@inline
def _potts_minima(inputs: Array, n: int, penalty: float, out: Array) -> None:
    """Write out(y) = min(inputs(y), penalty + the least input of any other state)."""
    best = second = math.inf
    for x in range(n):
        second = min(second, max(best, inputs[x]))
        best = min(best, inputs[x])
    for y in range(n):
        out[y] = min(inputs[y], (second if inputs[y] == best else best) + penalty)


@inline
def _pair(flat: Flat, work: Work, f: int, position: int, n: int, soft: bool) -> None:
    """Write a pairwise factor's message of n states, in the fastest way that its kind allows."""
    m = n_states(flat, flat.variable[flat.first_slot[f] + 1 - position])
    sign = 2 * position - 1  # 1 towards the second variable, and -1 towards the first
    inputs = work.inputs[1 - position]
    out = work.out
    form = flat.values[flat.start[f] :]
    given = work.given[1 - position]
    if given >= 0 and flat.kind[f] == DISTANCE:
        distances(form, flat.weight[f], sign, given, out[:n])
    elif given >= 0:
        for y in range(n):
            out[y] = _between(flat, f, position, given, y)
    elif flat.kind[f] == DISTANCE:
        for x in range(n):
            out[x] = inputs[x]
        lines = Lines(work.lines[0], work.lines[1], work.lines[2], work.lines[3], work.lines[4])
        spread(form, flat.weight[f], sign, out[:n], lines, soft)
    elif flat.kind[f] == POTTS and not soft:
        _potts_minima(inputs, n, weighted(flat, f, form[0]), out)
    else:
        fast = soft and (form[0] >= 0 if flat.kind[f] == POTTS else _has_potentials(flat, f))
        if fast and _sum_potentials(flat, work, f, position, m, n):
            return
        for y in range(n):
            if not (fast and work.sums[y] > UNDERFLOW):
                out[y] = _entry(flat, work, f, position, m, y, soft)


@inline
def send(flat: Flat, work: Work, f: int, slot: int) -> float:
    """Write the message for a slot, less its least entry, to `work.out`. Return that entry."""
    position = slot - flat.first_slot[f]
    n = n_states(flat, flat.variable[slot])
    if flat.first_slot[f + 1] - flat.first_slot[f] == 2:
        _pair(flat, work, f, position, n, work.soft)
    else:
        _enumerate(flat, work, f, position, work.soft)
    least = lowest(work.out, n)
    for y in range(0, n if least < math.inf else 0, STEP):
        store(work.out, y, load_narrow(work.out, y) - least)
    return least
