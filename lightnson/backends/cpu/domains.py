"""Terms and draws of outputs with a domain or with limits. Plain twin: `reference_domains.py`.

Numba compiles only the first branch of a function whose `domains` are None, so tables of real
numbers pay nothing for this file.
"""

import math
from typing import Any, NamedTuple

from lightnson.backends.domains import (
    CIRCLE,
    CLASSES,
    COUNT,
    FIRST_NUMBER,
    INSET,
    KIND,
    OTHER_CLASS,
    PLAIN,
    Domains,
)
from lightnson.backends.families import GAUSSIAN
from lightnson.backends.layout import FARTHEST

from .access import gather, item, load
from .functions import clamp, cosine_and_sine, log_density, score
from .jit import inline, subroutine
from .lanes import Lanes, every, splat, where
from .tails import confine, larger, mass, smaller

_TURN = 2 * math.pi


class Observed(NamedTuple):
    """What is known of an own output at 32 points. Distances are from its value, or from 0."""

    kind: int
    n_classes: int
    value: Lanes
    below: Lanes  # the ends of its cell or its limits; equal for a point with a density
    above: Lanes
    to_low_wall: Lanes
    to_high_wall: Lanes
    walled: bool


@inline
def is_confined(domains: Domains | None, output: int) -> bool:
    """Return whether an output has a domain or limits."""
    if domains is None:
        return False
    return domains.table[output, KIND] != PLAIN or len(domains.limits) > 0


@inline
def count_classes(domains: Domains | None, output: int) -> int:
    """Return an output's number of classes, or 0."""
    if domains is None:
        return 0
    return domains.table[output, COUNT] if domains.table[output, KIND] == CLASSES else 0


@inline
def view(domains: Domains | None, output: int, index: int, z: Lanes) -> Lanes:
    """Return what children see of an output."""
    if domains is None:
        return z
    kind = domains.table[output, KIND]
    if kind == CIRCLE:
        cosine, sine = cosine_and_sine(z / _TURN)
        return sine if index else cosine
    if kind != CLASSES:
        return z
    count = domains.table[output, COUNT]
    first = domains.table[output, FIRST_NUMBER] + 2 + index * count
    return gather(domains.numbers, first, smaller(larger(z, 0.0), count - 1))


@subroutine
def _cell(domains: Domains, output: int, z: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """Return the value that stands for z, and the distances from z to its cell's edges."""
    numbers = domains.numbers
    count = domains.table[output, COUNT]
    starts = domains.table[output, FIRST_NUMBER] + 2
    piece = zero = splat(numbers.dtype.type(0))
    if count == 1 and numbers[starts + 3] == 0:
        return z, zero, zero
    left = count
    while left > 1:  # a binary search
        half = left // 2
        piece = where(gather(numbers, starts + half, piece) > z, piece, piece + half)
        left -= half
    origin = gather(numbers, starts + count + 1, piece)
    step = gather(numbers, starts + 2 * count + 1, piece)
    value = where(step > 0.0, origin + step * round((z - origin) / step), z)
    below = larger(gather(numbers, starts, piece) - z, value - z - 0.5 * step)
    above = smaller(gather(numbers, starts + 1, piece) - z, value - z + 0.5 * step)
    return value, below, above


@inline
def _walls(domains: Domains, output: int) -> tuple[Lanes, Lanes]:
    first = domains.table[output, FIRST_NUMBER]
    return splat(domains.numbers[first]), splat(domains.numbers[first + 1])


@inline
def _limit(domains: Domains, output: int, side: int, at: Any) -> Lanes:
    if at.shared:
        return splat(item(domains.limits, (output, side, at.group)))
    return load(domains.limits, (output, side, at.lane))


@inline
def _within(domains: Domains, output: int, at: Any) -> tuple[Lanes, Lanes]:
    """Return the ends of what the walls and the limits allow."""
    low, high = _walls(domains, output)
    if len(domains.limits):
        low = larger(low, _limit(domains, output, 0, at))
        high = smaller(high, _limit(domains, output, 1, at))
    return low, high


@subroutine
def observe(domains: Domains, output: int, at: Any, y: Lanes) -> Observed:
    """Describe an own output's values, which may be NaN."""
    kind = domains.table[output, KIND]
    origin = where(y == y, y, 0.0)
    below = above = origin - origin
    if kind != CLASSES:
        _, below, above = _cell(domains, output, origin)
    low, high = _within(domains, output, at)
    below = where(y == y, below, low)
    above = where(y == y, above, high)
    low, high = _walls(domains, output)
    walled = not every(smaller(-low, high) == math.inf)
    count = domains.table[output, COUNT]
    return Observed(kind, count, y, below, above, low - origin, high - origin, walled)


@inline
def _from_wall(u: Lanes, to_low: Lanes, to_high: Lanes) -> tuple[Lanes, Lanes]:
    """Return u and its tilt, as `tails` takes them, where the centre lies beyond a wall."""
    to_wall = clamp(where(u + to_low > 0.0, to_low, to_high), FARTHEST)
    beyond = larger(u + to_low, -u - to_high) > 0.0
    return where(beyond, -to_wall, u), where(beyond, u + to_wall, 0.0)


@subroutine
def own_term(
    family: int, seen: Observed, k: int, n_kernels: int, u: Lanes, c: Lanes, log_c: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """Return the `reference_domains.Term` of kernel k."""
    zero = c - c
    if seen.kind == CLASSES:
        other = abs(seen.value - k * seen.n_classes // n_kernels) > 0.5
        return where(other, OTHER_CLASS, zero), zero, zero
    if seen.kind == CIRCLE:
        wrapped = u - _TURN * c * round(u / (_TURN * c))
        wrapped = smaller(larger(wrapped, -math.pi * c), math.pi * c)  # against rounding, far out
        by_u = score(family, wrapped)
        inside, _, inside_by_log_c = mass(family, zero, c, zero - math.pi, zero + math.pi, zero)
        value = log_density(family, wrapped) + log_c - inside
        by_log_c = 1.0 + by_u * (wrapped - u) - inside_by_log_c
        given = seen.value == seen.value
        return where(given, value, zero), where(given, by_u, zero), where(given, by_log_c, zero)
    tilt = zero
    if seen.walled and family == GAUSSIAN:
        u, tilt = _from_wall(u, c * seen.to_low_wall, c * seen.to_high_wall)
    value = log_density(family, u) - tilt * u + log_c
    by_u = score(family, u) - tilt
    by_log_c = zero + 1.0
    if not every(seen.below == seen.above):
        in_cell = seen.below < seen.above
        cell = mass(family, u, c, seen.below, seen.above, tilt)
        value = where(in_cell, cell[0], value)
        by_u = where(in_cell, cell[1], by_u)
        by_log_c = where(in_cell, cell[2], by_log_c)
    if seen.walled:
        inside, inside_by_u, inside_by_log_c = mass(
            family, u, c, seen.to_low_wall, seen.to_high_wall, tilt
        )
        return value - inside, by_u - inside_by_u, by_log_c - inside_by_log_c
    return value, by_u, by_log_c


@subroutine
def draw_within(
    domains: Domains | None,
    family: int,
    output: int,
    at: Any,
    picked: tuple[Lanes, Lanes, Lanes],
    draw: Lanes,
) -> Lanes:
    """Return the value that a kernel draws, given its index, its centre and its bandwidth."""
    if domains is None:
        return draw
    k, centre, bandwidth = picked
    kind = domains.table[output, KIND]
    if kind == CLASSES:
        return round((k + 0.5) * (domains.table[output, COUNT] / at.n_kernels) - 0.5)
    if kind == CIRCLE:
        y = centre + bandwidth * confine(family, draw, -math.pi / bandwidth, math.pi / bandwidth)
        return y - _TURN * round(y / _TURN)
    low, high = _within(domains, output, at)
    if not every(smaller(-low, high) == math.inf):
        draw = confine(family, draw, (low - centre) / bandwidth, (high - centre) / bandwidth)
    y = smaller(larger(centre + bandwidth * draw, low), high)
    inset = smaller(INSET * (1.0 + abs(y)), 0.25 * (high - low))
    return _cell(domains, output, smaller(larger(y, low + inset), high - inset))[0]
