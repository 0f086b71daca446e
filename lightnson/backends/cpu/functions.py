"""Elementary functions and the kernel families, on lanes. Plain twin: `families.py`.

Numba's own `exp` and `log` call the C library one value at a time, so these are polynomials.
"""

import math
from collections.abc import Callable
from typing import Any

from numba.extending import overload

from lightnson.backends.families import GAUSSIAN, LAPLACE, STUDENT_T

from .jit import HELPER_OPTIONS, inline
from .lanes import Lanes, exponent, filled, power_of_two, where

# log 2 in two parts. The first has so few bits that its product with an exponent is exact.
_LOG2_HIGH = 0.693359375
_LOG2_LOW = -2.121944400546905827679e-4


def by_precision(single: Any, double: Any) -> Callable[[Lanes], Any]:
    """Return a compiled function that gives one of two constants, by its argument's type.

    A constant that is a function is called when it is first compiled.
    """

    def choose(x: Lanes) -> Any:
        raise NotImplementedError("for compiled code only")

    def implement(x: Any) -> Any:
        constant = single if x.dtype.bitwidth == 32 else double
        constant = constant() if callable(constant) else constant
        return lambda x: constant

    overload(choose, jit_options={"forceinline": True, **HELPER_OPTIONS}, strict=False)(implement)
    return choose


# Taylor coefficients, highest first, to the float type's last digit.
_exp_series = by_precision(
    *(tuple(1 / math.factorial(i) for i in range(degree, -1, -1)) for degree in (6, 12))
)
_atanh_series = by_precision(*(tuple(2 / i for i in range(last, 0, -2)) for last in (7, 21)))


def _alternating(degree: int) -> tuple[float, ...]:
    """Return the coefficients in x² of sin(x) / x, for an odd degree, or else of cos(x)."""
    return tuple((-1) ** (i // 2) / math.factorial(i) for i in range(degree, -1, -2))


_sine_series = by_precision(_alternating(11), _alternating(21))
_cosine_series = by_precision(_alternating(12), _alternating(22))
# Below this `exp` is 0, which keeps slow subnormal numbers out of the gradients.
_exp_limit = by_precision(60.0, 600.0)


@inline
def polynomial(coefficients: Any, x: Lanes) -> Lanes:
    """Evaluate a polynomial whose coefficients begin with that of the highest power."""
    value = coefficients[0] * x + coefficients[1]
    for i in range(2, len(coefficients)):
        value = value * x + coefficients[i]
    return value


@inline
def clamp(x: Lanes, limit: float) -> Lanes:
    """Limit x to ± limit. NaN stays NaN."""
    x = where(x > limit, limit, x)
    return where(x < -limit, -limit, x)


@inline
def exp_clamped(x: Lanes) -> Lanes:
    """Return exp(x) for x that is known to be within ± 60."""
    n = round(x * (1 / math.log(2)))
    rest = x - n * _LOG2_HIGH - n * _LOG2_LOW
    return polynomial(_exp_series(x), rest) * power_of_two(n)


@inline
def exp_negative(x: Lanes) -> Lanes:
    """Return exp(x) for any x <= 0."""
    return where(x < -_exp_limit(x), 0.0, exp_clamped(x))


@inline
def log(x: Lanes) -> Lanes:
    """Return log(x) for positive normal x. Infinity gives NaN."""
    n = exponent(x * math.sqrt(2))
    power = power_of_two(n)
    ratio = (x - power) / (x + power)
    return ratio * polynomial(_atanh_series(x), ratio * ratio) + n * math.log(2)


@inline
def cosine_and_sine(turns: Lanes) -> tuple[Lanes, Lanes]:
    """Return cos and sin of 2π · turns, by way of half the angle, whose series are short."""
    half = math.pi * (turns - round(turns))
    sine = half * polynomial(_sine_series(half), half * half)
    cosine = polynomial(_cosine_series(half), half * half)
    return 1.0 - 2.0 * sine * sine, 2.0 * sine * cosine


@inline
def factored_density(family: int, u: Lanes) -> tuple[Lanes, Lanes]:
    """Return a term and a factor for `join_factors`. Many factors can share one logarithm."""
    one = filled(u, 1.0)
    if family == GAUSSIAN:
        return -0.5 * u * u - 0.5 * math.log(2 * math.pi), one
    if family == STUDENT_T:
        return math.log(3 / 8) * one, 1.0 + 0.25 * u * u
    if family == LAPLACE:
        return -abs(u) - math.log(2), one
    return -abs(u), 1.0 + exp_negative(-abs(u))


@inline
def join_factors(family: int, terms: Lanes, factors: Lanes) -> Lanes:
    """Return Σ log κ(u), from the sum of the terms and the product of the factors."""
    if family == GAUSSIAN or family == LAPLACE:  # noqa: SIM109 (a tuple would compile to a loop)
        return terms
    return terms - (2.5 if family == STUDENT_T else 2.0) * log(factors)


@inline
def log_density(family: int, u: Lanes) -> Lanes:
    """Return log κ(u)."""
    term, factor = factored_density(family, u)
    return join_factors(family, term, factor)


@inline
def score(family: int, u: Lanes) -> Lanes:
    """Return d log κ(u) / du."""
    if family == GAUSSIAN:
        return -u
    if family == STUDENT_T:
        return -5.0 * u / (4.0 + u * u)
    if family == LAPLACE:
        return where(u > 0.0, -1.0, where(u < 0.0, 1.0, u))
    tail = exp_negative(-abs(u))
    size = (1.0 - tail) / (1.0 + tail)
    return where(u > 0.0, -size, size)
