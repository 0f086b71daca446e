"""Minima, soft minima and choices over the first n entries of an array of energies."""

import math

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.access import NARROW_BYTES, load_narrow, narrow_zeros, store
from lightnson.backends.cpu.functions import exp_negative
from lightnson.backends.cpu.jit import inline
from lightnson.backends.cpu.lanes import leading, smallest, total, where

STEP = NARROW_BYTES // 8  # the energies in narrow lanes; scratch arrays are padded by this
UNDERFLOW = 1e-230  # a smaller sum may lack terms that `exp_negative` rounded to 0
_NEGLIGIBLE = 40.0  # this far above the least energy, a term is below float64's last digit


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
