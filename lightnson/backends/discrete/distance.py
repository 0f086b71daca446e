"""Messages through distances on a grid of states, one axis at a time.

Minima take linear time, by the transforms of Felzenszwalb and Huttenlocher (2012).
"""

import math
from typing import NamedTuple

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.jit import inline, subroutine

from .flat import stretch
from .vectors import lowest, minimum


class Lines(NamedTuple):
    """Scratch for one line of states along an axis. The last three hold it thrice."""

    source: Array
    result: Array
    places: Array
    heights: Array
    borders: Array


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
    running = math.inf
    for x in range(axis.size):
        lines.result[x] = running = min(lines.source[x], running + axis.stiffness)
    for x in range(axis.size - 1, -1, -1):
        lines.result[x] = running = min(lines.result[x], running + axis.stiffness)


@inline
def _parabolas(lines: Lines, axis: Axis, ceiling: float) -> None:
    """Take the lower envelope of those whose lowest point is under the ceiling."""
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
            while count:
                rise = (height - heights[count - 1]) / axis.stiffness
                border = 0.5 * (rise / (place - places[count - 1]) + place + places[count - 1])
                if border > borders[count - 1]:
                    break
                count = count - 1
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
def _sums(lines: Lines, axis: Axis) -> None:
    n = axis.size
    costs = lines.heights
    terms = lines.places
    for i in range(2 * n - 1):  # by x - y + n - 1
        length = stretch(n - 1 - i - axis.offset, n, axis.power, axis.cyclic)
        costs[i] = min(axis.stiffness * length, axis.cap)
    for y in range(n):
        for x in range(n):
            terms[x] = lines.source[x] + costs[x - y + n - 1]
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
    cap = weight * form[1] if weight else 0.0
    for at in range(3, 3 + 4 * int(form[2]), 4):
        size = int(form[at])
        axis = Axis(size, sign * form[at + 1], weight * form[at + 2], form[at + 3], form[0], cap)
        stride //= size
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
    filled = 1
    cap = form[1]
    for at in range(4 * int(form[2]) - 1, 2, -4):  # an outer sum, from the last axis
        size = int(form[at])
        power = form[0]
        stiffness = form[at + 2]
        cyclic = form[at + 3]
        rest = given // filled % size + sign * form[at + 1]
        for i in range(filled):
            base = out[i] if at < 4 * int(form[2]) - 1 else 0.0
            for y in range(size):
                out[y * filled + i] = base + stiffness * stretch(y - rest, size, power, cyclic)
        filled *= size
    for y in range(len(out)):
        out[y] = weight * min(out[y], cap)
