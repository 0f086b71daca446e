"""Messages through distances on a grid of states, one axis at a time.

Minima take linear time, by the transforms of Felzenszwalb and Huttenlocher (2012).
"""

import math
from typing import NamedTuple

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.access import item, load, load_narrow, store
from lightnson.backends.cpu.functions import exp_negative, log
from lightnson.backends.cpu.jit import inline, subroutine
from lightnson.backends.cpu.lanes import WIDTH, splat, where

from .flat import (
    AXIS_LENGTH,
    CAP,
    CYCLIC,
    HEADER_LENGTH,
    N_AXES,
    OFFSET,
    POWER,
    SIZE,
    STIFFNESS,
    axis_cost,
)
from .vectors import STEP, UNDERFLOW, exponentiate, lowest, minimum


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
def spread(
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
def distances(form: Array, weight: float, sign: int, given: int, out: Array) -> None:
    """Write what `spread` would for a variable with one possible state, but far sooner."""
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
