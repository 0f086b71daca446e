"""Evenly spaced values, and how their step is found. No step is assumed to be a power of ten."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lightnson._tables.scaling import MANY_ROWS, blended_median
from lightnson._tables.table import float_epsilon
from lightnson.backends.arrays import Array

_LEAST_TIED = 0.05  # with fewer tied rows no kernel can collapse, and the step does not matter
_MOSTLY = 2 / 3  # the share of rows that a lattice must hold, if it does not hold every value
_LEAST_POINTS = 8  # and the number of its points that they must then lie on
# How far a value may lie from the lattice, in steps: at least, and with the floats' error at most.
_TOLERANCE = 1e-3
_MOST_TOLERANCE = 0.02
_REACH_GROWTH = 16.0  # little enough that a step's error cannot miscount the next reach's steps
_FREQUENT_VALUES = 256
_MOST_CANDIDATES = 32

TOLERANCE = 0.02  # in steps: a value so near to a point of the lattice is that point
_MOST_DECIMALS = 15
_MOST_SPELLINGS = 10_000
MOST_STEPS = 2.0**50  # beyond this, floats cannot count them
# Values show their last decimal if it is so many times their floats' own precision.
_LEAST_ULPS = {np.dtype("float32"): 8, np.dtype("float64"): 4_000}


def _on_lattice(offsets: Array, step: float, float_error: float) -> Array:
    """Return which offsets are multiples of the step."""
    multiples = offsets / step
    tolerance = min(_TOLERANCE + float_error / step, _MOST_TOLERANCE)
    return np.abs(multiples - np.round(multiples)) <= tolerance


def _refined(offsets: Array, step: float, float_error: float) -> float:
    """Measure a step over ever longer distances, which divides its error."""
    reach = _REACH_GROWTH  # in steps
    while reach < _REACH_GROWTH * np.abs(offsets).max() / step:
        near = offsets[np.abs(offsets) <= reach * step]
        near = near[_on_lattice(near, step, float_error * reach)]
        multiples = np.round(near / step)
        nonzero = multiples != 0
        if nonzero.any():
            step = float(np.median(near[nonzero] / multiples[nonzero]))
        reach *= _REACH_GROWTH
    return step


def _float_error(values: Array, distinct: Array) -> float:
    """Return the error that floating point leaves in the difference of two values."""
    largest = np.quantile(np.abs(values), 0.99)
    return 2 * float(largest * float_epsilon(distinct))


def _candidate_steps(distinct: Array, counts: Array) -> list[float]:
    """Return the commonest gaps between neighbouring values and the smallest, largest first."""
    frequent = np.sort(distinct[np.argsort(-counts, kind="stable")[:_FREQUENT_VALUES]])
    repeated = distinct[counts > 1]
    gaps = np.concatenate([np.diff(frequent), np.diff(repeated), np.diff(distinct)])
    # Gaps that agree to three digits are one candidate.
    classes = np.round(1000 * np.log(gaps / np.median(gaps)))
    _, first, class_sizes = np.unique(classes, return_index=True, return_counts=True)
    commonest = first[np.argsort(-class_sizes, kind="stable")[:_MOST_CANDIDATES]]
    return sorted({*gaps[commonest].tolist(), float(gaps.min())}, reverse=True)


def find_step(values: Array) -> float:
    """Return the largest step whose multiples hold most of the values, or 0 if there is none.

    The most frequent value is left out of the count, so that a point mass makes no lattice.
    """
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) == 2 and counts.min() > 1:
        return float(distinct[1] - distinct[0])
    mode = int(np.argmax(counts))
    offsets = np.delete(distinct - distinct[mode], mode)
    weights = np.delete(counts, mode)
    if len(distinct) < 3 or weights[weights > 1].sum() <= _LEAST_TIED * weights.sum():
        return 0.0

    float_error = _float_error(values, distinct)
    enough_rows = _MOSTLY * weights.sum()
    for candidate in _candidate_steps(distinct, counts):
        step = _refined(offsets, candidate, float_error)
        held = _on_lattice(offsets, step, float_error)
        if held.all() or (weights[held].sum() >= enough_rows and held.sum() >= _LEAST_POINTS):
            return step
    # Values may repeat on no lattice, as the logarithms of counts do. A typical gap serves then.
    if weights[weights > 2].sum() >= enough_rows:
        return float(np.median(np.diff(distinct)))
    return 0.0


@dataclass(frozen=True)
class Lattice:
    """The values origin + index · step."""

    origin: float
    step: float
    decimals: int | None  # to which they are rounded
    spellings: list[float]  # sorted: the data's own values where they differ from those

    def position(self, y: Array) -> Array:
        """Return how many steps y lies from the origin."""
        return (y - self.origin) / self.step

    def holds(self, y: Array) -> Array:
        """Return which values lie on the lattice."""
        position = self.position(y)
        return np.abs(position - np.round(position)) <= TOLERANCE

    def value(self, index: Array) -> Array:
        """Return the values of whole indices."""
        y = self.origin + self.step * index
        if self.decimals is not None:
            y = np.round(y, self.decimals) + 0.0  # the sum turns -0.0 into 0.0
        if not self.spellings:
            return y
        spellings = np.array(self.spellings)
        indices: Array = np.round(self.position(spellings))
        place = np.minimum(np.searchsorted(indices, index), len(indices) - 1)
        return np.where(indices[place] == index, spellings[place], y)

    def nearest(self, y: Array) -> Array:
        """Return the nearest values on the lattice."""
        return self.value(np.round(self.position(y)))


def decimals_of(values: Array) -> int | None:
    """Return the fewest decimals that give all these values, up to float32's rounding."""
    tolerance = 2 * float_epsilon(values) * np.abs(values)
    for decimals in range(_MOST_DECIMALS):
        if (np.abs(np.round(values, decimals) - values) <= tolerance).all():
            return decimals
    return None


def lattice_of(distinct: Array, common: Array, origin: float, step: float) -> Lattice | None:
    """Return the lattice with this origin and step, if it holds all these sorted values.

    Only the `common` ones keep their spellings, so that no single row can be read off it.
    """
    plain = Lattice(origin, step, None, [])
    if not plain.holds(distinct).all():
        return None
    decimals = decimals_of(distinct)
    if decimals is not None and round(step, decimals):
        short = Lattice(round(origin, decimals), round(step, decimals), decimals, [])
        plain = short if short.holds(distinct).all() else replace(plain, decimals=decimals)
    spelt = distinct[common]
    _, first = np.unique(np.round(plain.position(spelt)), return_index=True)
    spelt = spelt[first]
    odd = spelt[plain.nearest(spelt) != spelt]
    return replace(plain, spellings=odd[:_MOST_SPELLINGS].tolist())


class Tally(NamedTuple):
    """A column's distinct values in order, and their rows."""

    values: Array
    counts: Array
    common: Array  # whether so many have the value that the model may single it out

    @classmethod
    def of(cls, values: Array, groups: Array | None = None) -> "Tally":
        """Count the values that are not NaN. With groups, a common one must be in several."""
        known = ~np.isnan(values)
        distinct, which, counts = np.unique(values[known], return_inverse=True, return_counts=True)
        common = counts >= MANY_ROWS
        if groups is not None and common.any():
            pairs = np.unique(groups[known] * len(distinct) + which)
            needed = min(MANY_ROWS, len(np.unique(groups)) / 2)
            common &= np.bincount(pairs % len(distinct), minlength=len(distinct)) >= needed
        return cls(distinct, counts, common)

    @property
    def rows(self) -> Array:
        """Each value as often as it occurs."""
        return self.values.repeat(self.counts)

    def take(self, chosen: Array) -> "Tally":
        """Return some of the values."""
        return Tally(*(part[chosen] for part in self))


def find_lattice(tally: Tally, step: float | None) -> Lattice | None:
    """Return the lattice of a given step, or of the one that ties show, if it holds all values."""
    values, counts, common = tally
    decimal = decimal_lattice(tally) if step is None else None
    # The rows as they were typed, without the floats' error.
    rows = tally.rows if decimal is None else np.round(tally.rows, decimal.decimals or 0)
    found = find_step(rows) if step is None else step
    if not found:
        return None
    origin = float(values[counts.argmax()])
    if not common[counts.argmax()]:  # the lattice must not name a rare value
        origin += found * round((blended_median(rows) - origin) / found)
    lattice = lattice_of(values, common, origin, found)
    if lattice or not decimal:
        return lattice
    # Most values lie on that step. The others may still share one that is above the last decimal.
    shared = np.gcd.reduce(np.diff(np.round(decimal.position(values)).astype(np.int64)))
    coarse = (
        lattice_of(values, common, origin, float(shared) * decimal.step) if shared > 1 else None
    )
    return coarse or decimal


def decimal_lattice(tally: Tally) -> Lattice | None:
    """Return the lattice of the last decimal, if the values are short enough to show one."""
    decimals = decimals_of(tally.values) if np.abs(tally.values).max() < MOST_STEPS else None
    if decimals is None:
        return None
    epsilon = float_epsilon(tally.values) if decimals else np.finfo(np.float64).eps
    if np.abs(tally.values).max() * epsilon * _LEAST_ULPS[epsilon.dtype] > 10.0**-decimals:
        return None
    return lattice_of(tally.values, tally.common, 0.0, 10.0**-decimals)


def find_rounding(exact: Tally, step: float | None) -> Lattice | None:
    """Return the lattice on which the values were recorded. A lone one shows no decimals."""
    if step == 0 or not len(exact.values) or (len(exact.values) == 1 and exact.values[0] % 1):
        return None
    return find_lattice(exact, step) or decimal_lattice(exact)
