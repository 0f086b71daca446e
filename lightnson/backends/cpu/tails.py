"""The kernels' masses between two ends, and draws between them. Plain twin: `families.Family`.

A Gaussian that lies far beyond a wall has a density and a mass whose logarithms are both near
-u² / 2, and their difference would lose its digits. So u may count from that wall. The `tilt` is
then the wall's own u, and every logarithm is without -tilt² / 2. Other families have a tilt of 0.
"""

import math
from functools import partial
from typing import Any

import numpy as np

from lightnson.backends.families import GAUSSIAN, LAPLACE, NARROW_DOUBLE, NARROW_SINGLE, STUDENT_T
from lightnson.backends.layout import FARTHEST

from .functions import (
    by_precision,
    clamp,
    exp_clamped,
    exp_negative,
    log,
    log_density,
    polynomial,
    score,
)
from .jit import inline, subroutine
from .lanes import Lanes, sqrt, where

_PIVOT = 4.0  # t = (u - this) / (u + this) takes the half line to [-1, 1]


def _gaussian_tail_series(degree: int) -> tuple[float, ...]:
    """Return the coefficients in t, highest first, of (u + pivot) · exp(u² / 2) · mass above u."""
    from scipy.special import erfcx

    def smooth(t: Any) -> Any:
        u = _PIVOT * (1 + t) / (1 - t)
        return (u + _PIVOT) * erfcx(u / math.sqrt(2)) / 2

    chebyshev = np.polynomial.chebyshev
    return tuple(chebyshev.cheb2poly(chebyshev.chebinterpolate(smooth, degree))[::-1].tolist())


_gaussian_series = by_precision(*(partial(_gaussian_tail_series, degree) for degree in (10, 22)))
_narrow = by_precision(NARROW_SINGLE, NARROW_DOUBLE)
_newton_steps = by_precision(3, 5)


@inline
def larger(a: Lanes, b: Lanes) -> Lanes:
    """Return the larger of two. One may be a scalar."""
    return where(a > b, a, b)


@inline
def smaller(a: Lanes, b: Lanes) -> Lanes:
    """Return the smaller of two. One may be a scalar."""
    return where(a < b, a, b)


@subroutine
def _log_tail(family: int, u: Lanes, tilt: Lanes) -> Lanes:
    """Return the log of the mass above u >= 0."""
    if family == GAUSSIAN:
        inverse = 1.0 / (u + tilt + _PIVOT)
        smooth = polynomial(_gaussian_series(u), (u + tilt - _PIVOT) * inverse) * inverse
        return log(smooth) - u * (tilt + 0.5 * u)
    if family == STUDENT_T:
        root = sqrt(4.0 + u * u)
        gap = 4.0 / (root * (root + u))
        return 2.0 * log(0.5 * gap * sqrt(3.0 - gap))
    if family == LAPLACE:
        return -u - math.log(2)
    return -u - log(1.0 + exp_negative(-u))


@inline
def mass_below(family: int, u: Lanes) -> Lanes:
    """Return κ's CDF, with no logarithm, and so without the digits of a far tail."""
    size = smaller(abs(u), FARTHEST)
    if family == GAUSSIAN:
        inverse = 1.0 / (size + _PIVOT)
        smooth = polynomial(_gaussian_series(u), (size - _PIVOT) * inverse) * inverse
        tail = smooth * exp_negative(-0.5 * size * size)
    elif family == STUDENT_T:
        sine = size / sqrt(4.0 + size * size)
        tail = 0.5 - 0.25 * sine * (3.0 - sine * sine)
    else:
        tail = exp_negative(-size)
        tail = 0.5 * tail if family == LAPLACE else tail / (1.0 + tail)
    return where(u < 0.0, tail, 1.0 - tail)


@inline
def _other_side(log_tail: Lanes) -> Lanes:
    return log(1.0 - exp_negative(log_tail))


@subroutine
def _both_sides(family: int, u: Lanes) -> tuple[Lanes, Lanes]:
    """Return the logs of the masses below and above u."""
    tail = _log_tail(family, abs(u), u - u)
    rest = _other_side(tail)
    return where(u < 0.0, tail, rest), where(u < 0.0, rest, tail)


@subroutine
def _from_log_tail(family: int, log_tail: Lanes) -> Lanes:
    """Undo `_log_tail`: in closed form, or by Newton's method from a close start."""
    beyond_half = larger(-log_tail - math.log(2), 0.0)
    if family == LAPLACE:
        return beyond_half
    if family == GAUSSIAN:
        u = sqrt(2.0 * beyond_half + 2 / math.pi) - math.sqrt(2 / math.pi)
    elif family == STUDENT_T:
        root = exp_clamped(clamp(0.25 * beyond_half, 40.0))  # the tail falls as 3 / u⁴
        u = 6**0.25 * (root - 1.0 / root)
    else:
        return _other_side(log_tail) - log_tail
    for _ in range(_newton_steps(u)):
        found = _log_tail(family, u, u - u)
        # The tail over the density. Its bound holds for both families, where rounding might not.
        ratio = smaller(exp_clamped(clamp(found - log_density(family, u), 40.0)), 1.5 + u)
        if family == GAUSSIAN:
            ratio = smaller(ratio, 1.0 / u)
        u = larger(u + (found - log_tail) * ratio, 0.0)
    return u


@inline
def _log_mass(
    family: int, low: Lanes, high: Lanes, width: Lanes, tilt: Lanes
) -> tuple[Lanes, Lanes]:
    """Return the log of the mass between two ends, and how much the log tail changes there."""
    middle = 0.5 * (low + high)
    upper = middle + tilt > 0.0  # the difference is taken in the nearer tail
    first = where(upper, low, -high)
    near = _log_tail(family, abs(first), abs(tilt))
    near = where(first + abs(tilt) < 0.0, _other_side(near), near)
    gap = near - _log_tail(family, where(upper, high, -low), abs(tilt))
    narrow = gap < _narrow(gap)
    factor = where(narrow, larger(width, 1e-30), 1.0 - exp_negative(-gap))
    return where(narrow, log_density(family, middle) - tilt * middle, near) + log(factor), gap


@inline
def _at_end(family: int, end: Lanes, log_mass: Lanes, tilt: Lanes) -> Lanes:
    """Return the density at an end over the mass. Far out, rounding might exceed its bound."""
    log_ratio = log_density(family, end) - tilt * end - log_mass
    ratio = where(log_ratio < -50.0, 0.0, exp_clamped(clamp(log_ratio, 50.0)))
    return smaller(ratio, (2.0 + abs(end + tilt)) / _narrow(end))


@subroutine
def mass(
    family: int, u: Lanes, c: Lanes, below: Lanes, above: Lanes, tilt: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """Return the `reference_domains.Term` of the mass between u + c · below and u + c · above."""
    low = clamp(u + c * below, FARTHEST)
    high = clamp(u + c * above, FARTHEST)
    value, gap = _log_mass(family, low, high, smaller(c * (above - below), 2 * FARTHEST), tilt)
    at_low = _at_end(family, low, value, tilt)
    at_high = _at_end(family, high, value, tilt)
    middle = 0.5 * (low + high)
    slope = score(family, middle) - tilt
    narrow = gap < _narrow(gap)
    by_log_c = where(narrow, 1.0 + slope * (middle - u), at_high * (high - u) - at_low * (low - u))
    return value, where(narrow, slope, at_high - at_low), by_log_c


@inline
def _log_sum(a: Lanes, b: Lanes) -> Lanes:
    return larger(a, b) + log(1.0 + exp_negative(-abs(a - b)))


@subroutine
def confine(family: int, draw: Lanes, low: Lanes, high: Lanes) -> Lanes:
    """Turn draws from κ into draws from κ between two ends, at the same levels."""
    low = clamp(low, FARTHEST)
    high = clamp(high, FARTHEST)
    inside, _ = _log_mass(family, low, high, high - low, low - low)
    share_below, share_above = _both_sides(family, draw)
    below = _log_sum(_both_sides(family, low)[0], share_below + inside)
    above = _log_sum(_both_sides(family, high)[1], share_above + inside)
    size = _from_log_tail(family, smaller(smaller(above, below), -math.log(2)))
    return smaller(larger(where(above < below, size, -size), low), high)
