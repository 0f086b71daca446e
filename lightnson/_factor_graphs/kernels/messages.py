"""The one message from a factor to a variable, on which all passes are built.

    out(y) = min over the other variables' states of: the factor's energy + their `inputs`

Soft minima over a pair are sums of exponentials that were taken beforehand. An entry whose sum
underflows is done again among the energies, so that nothing is lost or forbidden by rounding.

Distances on a grid of states are passed one axis at a time. Their minima take linear time, by the
transforms of Felzenszwalb and Huttenlocher (2012).
"""

import math
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.access import item, load, load_narrow, narrow_zeros, store
from lightnson.backends.cpu.functions import exp_negative, log
from lightnson.backends.cpu.jit import inline, kernel, subroutine
from lightnson.backends.cpu.lanes import WIDTH, every, leading, splat, where

from .flat import (
    AXIS_LENGTH,
    CAP,
    CYCLIC,
    DISTANCE,
    HEADER_LENGTH,
    N_AXES,
    OFFSET,
    POTTS,
    POWER,
    SIZE,
    STEP,
    STIFFNESS,
    TABLE,
    UNDERFLOW,
    Flat,
    added,
    axis_cost,
    exponentiate,
    lowest,
    minimum,
    n_states,
    pair_energy,
    weighted,
)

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


class Lines(NamedTuple):
    """Scratch for one line of states along an axis.

    The last three describe a lower envelope of parabolas. They have room for three copies of the
    line, which a cyclic axis needs.
    """

    source: Array  # the energies to transform
    result: Array
    places: Array  # where each parabola has its vertex
    heights: Array  # its energy there
    borders: Array  # where it begins to be the lowest


class Axis(NamedTuple):
    """State x of a line costs state y of the result stiffness · |y - x - offset| ^ power."""

    size: int
    offset: float
    stiffness: float
    cyclic: float
    power: float
    cap: float


@inline
def _cones(lines: Lines, axis: Axis) -> None:
    """Write result(y) = min over x of source(x) + stiffness · |y - x|, by a pass each way."""
    running = math.inf
    for x in range(axis.size):
        running = min(lines.source[x], running + axis.stiffness)
        lines.result[x] = running
    for x in range(axis.size - 1, -1, -1):
        running = min(lines.result[x], running + axis.stiffness)
        lines.result[x] = running


@inline
def _parabolas(lines: Lines, axis: Axis, ceiling: float) -> None:
    """Write result(y) = min over x of source(x) + stiffness · (y - x - offset)².

    That is the lower envelope of a parabola for each x. Those that never come under the ceiling
    are left out. On a cyclic axis, each one is repeated a turn earlier and a turn later.
    """
    _, result, places, heights, borders = lines
    offset = axis.offset
    count = 0
    turns = 1 if axis.cyclic else 0
    if axis.cyclic:
        offset -= axis.size * round(offset / axis.size)
    for turn in range(-turns, turns + 1):
        for x in range(axis.size):
            place = float(x + turn * axis.size)
            height = lines.source[x]
            border = -math.inf
            if not height < ceiling:
                continue
            while count:  # drop the parabolas that this one hides
                rise = (height - heights[count - 1]) / axis.stiffness
                border = 0.5 * (rise / (place - places[count - 1]) + place + places[count - 1])
                if border > borders[count - 1]:
                    break
                count -= 1
                border = -math.inf
            places[count] = place
            heights[count] = height
            borders[count] = border
            count += 1
    k = 0
    for y in range(axis.size):
        while k + 1 < count and borders[k + 1] < y - offset:
            k += 1
        gap = y - offset - places[k]
        result[y] = heights[k] + axis.stiffness * gap * gap if count else math.inf


@inline
def _write_costs(lines: Lines, axis: Axis) -> None:
    """Write the cost of x and y to `heights` at y - x + n - 1, and exp(-cost) to `borders`."""
    n = axis.size
    for i in range(2 * n - 1):
        length = axis_cost(i - (n - 1) - axis.offset, n, axis.power, axis.cyclic)
        lines.heights[i] = min(axis.stiffness * length, axis.cap)
    for i in range(0, 2 * n - 1, STEP):
        store(lines.borders, i, exp_negative(-load_narrow(lines.heights, i)))


@inline
def _sums(lines: Lines, axis: Axis) -> None:
    """Write result(y) = -log Σ exp(-source(x) - cost(x, y)) over x, after `_write_costs`."""
    n = axis.size
    terms = lines.places
    least = exponentiate(lines.source, n, terms)
    for y in range(0, n, WIDTH):
        sums = splat(0.0)
        for x in range(n):
            sums += item(terms, x) * load(lines.borders, y - x + n - 1)
        store(lines.result, y, where(sums > UNDERFLOW, least - log(sums), math.inf))
    for y in range(n if least < math.inf else 0):
        if lines.result[y] == math.inf:  # the sum has underflowed, so it is done among energies
            for x in range(n):
                terms[x] = lines.source[x] + lines.heights[y - x + n - 1]
            lines.result[y] = minimum(terms, n, True)


@inline
def _transform(lines: Lines, axis: Axis, soft: bool) -> None:
    if soft:
        return _sums(lines, axis)
    ceiling = lowest(lines.source, axis.size) + (axis.cap if axis.stiffness else 0.0)
    if axis.power == 1:
        _cones(lines, axis)
    else:
        _parabolas(lines, axis, ceiling)
    for y in range(axis.size):
        lines.result[y] = min(lines.result[y], ceiling)


@subroutine
def _spread(
    form: Array, weight: float, sign: int, energies: Array, lines: Lines, soft: bool
) -> None:
    """Turn one variable's energies into the message to the other, in place.

    `form` is a DISTANCE's values, and `sign` is 1 from the first variable and -1 from the second.
    Only a single axis can have a cap, and only squares an offset or a cycle.
    """
    stride = len(energies)
    cap = weight * form[CAP] if weight else 0.0
    for at in range(HEADER_LENGTH, HEADER_LENGTH + AXIS_LENGTH * int(form[N_AXES]), AXIS_LENGTH):
        size = int(form[at + SIZE])
        offset = sign * form[at + OFFSET]
        stiffness = weight * form[at + STIFFNESS]
        axis = Axis(size, offset, stiffness, form[at + CYCLIC], form[POWER], cap)
        stride //= size
        if soft:
            _write_costs(lines, axis)
        for outer in range(0, len(energies), stride * size):
            for first in range(outer, outer + stride):
                for x in range(size):
                    lines.source[x] = energies[first + x * stride]
                _transform(lines, axis, soft)
                for x in range(size):
                    energies[first + x * stride] = lines.result[x]


@subroutine
def _distances(form: Array, weight: float, sign: int, given: int, out: Array) -> None:
    """Write what `_spread` would for a variable with one possible state, but far sooner."""
    power = form[POWER]
    cap = form[CAP]
    last_axis = HEADER_LENGTH + AXIS_LENGTH * (int(form[N_AXES]) - 1)
    filled = 1  # the entries of `out` that hold the outer sum over the axes so far
    for at in range(last_axis, HEADER_LENGTH - 1, -AXIS_LENGTH):
        size = int(form[at + SIZE])
        stiffness = form[at + STIFFNESS]
        cyclic = form[at + CYCLIC]
        rest = given // filled % size + sign * form[at + OFFSET]  # the place that costs nothing
        for i in range(filled):
            base = out[i] if at < last_axis else 0.0
            for y in range(size):
                out[y * filled + i] = base + stiffness * axis_cost(y - rest, size, power, cyclic)
        filled *= size
    for y in range(len(out)):
        out[y] = weight * min(out[y], cap)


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
        _distances(form, flat.weight[f], sign, given, out[:n])
    elif given >= 0:
        for y in range(n):
            out[y] = _between(flat, f, position, given, y)
    elif flat.kind[f] == DISTANCE:
        for x in range(n):
            out[x] = inputs[x]
        lines = Lines(work.lines[0], work.lines[1], work.lines[2], work.lines[3], work.lines[4])
        _spread(form, flat.weight[f], sign, out[:n], lines, soft)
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
