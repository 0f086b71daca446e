"""Find the values that a discrete output can take, and how wide their cells should be."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array

from .kinds.discrete import FEW_VALUES, PILE, WIDEST_CELL, DiscreteOutput
from .labels import MOST_CLASSES, Labels
from .lattice import TOLERANCE, Lattice, decimals_of, lattice_of
from .output_map import OutputMap
from .rounding import find_step
from .scaling import location_and_scale

_COUNTING = Lattice(0.0, 1.0, 0, [])
# Unevenly spaced values are a rating if they are so few, and each was seen so often.
_MOST_LEVELS = 64
_LEAST_LEVEL_ROWS = 5
_LEAST_ROWS_BESIDE_HOLE = 10
# An end is closed if the next value would have been expected in so many rows.
_LEAST_EXPECTED_ROWS = 5
_MOST_KNOTTED = 4_096  # values that get a cell width of their own
_WINDOW = 0.15  # in deviations, on each side: a value is compared with its neighbours so near
_PSEUDO_COUNTS = 4.0 ** np.arange(-4, 6)
_LEAST_GAIN = 5.0  # nats over all the rows, from which the data are taken to favour some values
_MOST_STEPS = 2.0**50  # beyond this, floats cannot count them
# Values are short if they lie within so many steps of zero: steps of their last decimal, or of 1.
_MOST_DECIMAL_STEPS = 1e6
_MOST_WHOLE_STEPS = 1e12


class Tally(NamedTuple):
    """A column's distinct values in order, and their rows."""

    values: Array
    counts: Array

    @property
    def rows(self) -> Array:
        """Each value as often as it occurs."""
        return self.values.repeat(self.counts)


def find_lattice(tally: Tally, step: float | None) -> Lattice | None:
    """Return the lattice of a given step, or of the one that ties show, if it holds all values."""
    origin = float(tally.values[tally.counts.argmax()])
    found = find_step(tally.rows) if step is None else step
    lattice = lattice_of(tally.values, origin, found) if found else None
    return _decimal_lattice(tally) if lattice is None and found and step is None else lattice


def _decimal_lattice(tally: Tally) -> Lattice | None:
    """Return the lattice of the last decimal, if the values are short enough to show one."""
    decimals = decimals_of(tally.values)
    most_steps = _MOST_DECIMAL_STEPS if decimals else _MOST_WHOLE_STEPS
    if decimals is None or np.abs(tally.values).max() * 10**decimals > most_steps:
        return None
    return lattice_of(tally.values, 0.0, 10.0**-decimals)


def _is_rating(tally: Tally, lattice: Lattice | None) -> bool:
    """Return whether these few values are all that there are, with holes between them."""
    values, counts = tally
    if len(values) > _MOST_LEVELS or counts.min() < _LEAST_LEVEL_ROWS:
        return False
    if lattice is None or (len(values) == 2 and lattice.step != 1):
        return True
    holes = np.round(np.diff(lattice.position(values))) > 1
    return bool((holes & (np.minimum(counts[:-1], counts[1:]) >= _LEAST_ROWS_BESIDE_HOLE)).any())


def _is_closed(indices: Array, counts: Array) -> bool:
    """Return whether the first of these values holds so many rows that none can lie beyond it."""
    if len(indices) < 2:
        return True
    inner = counts[1] if abs(indices[1] - indices[0]) == 1 else 0
    # Counts that fall off like Poisson's: each ratio of neighbours is about half the last.
    expected_beyond = counts[0] * min(counts[0] / (inner + 1), 2) / 2
    return bool(expected_beyond >= _LEAST_EXPECTED_ROWS + (inner == 0))


def _found_ends(tally: Tally, lattice: Lattice, declared: bool) -> tuple[int | None, int | None]:
    """Return the least and the greatest index, as far as the values show them."""
    values, counts = tally
    indices = np.round(lattice.position(values)).astype(int)
    if values.tolist() == [0, 1] and not declared:  # a flag, far more often than a rare count
        return int(indices[0]), int(indices[1])
    few = len(values) <= FEW_VALUES
    scale_of_ratings = few and values[0] == 1 and lattice.step == 1
    first = last = None
    if _is_closed(indices, counts) or scale_of_ratings:
        first = int(indices[0])
    elif values[0] >= 0:
        first = math.ceil(lattice.position(np.zeros(1))[0] - TOLERANCE)
    if _is_closed(indices[::-1], counts[::-1]) or (
        scale_of_ratings and counts[-1] >= _LEAST_LEVEL_ROWS
    ):
        last = int(indices[-1])
    return first, last


def _expected_counts(indices: Array, counts: Array, at: Array, reach: int) -> tuple[Array, Array]:
    """Return the mean count of the points near each index, and their number.

    The window takes in at least the next value that was seen on each side.
    """
    before = indices.take(np.searchsorted(indices, at) - 1, mode="clip")
    after = indices.take(np.searchsorted(indices, at, "right"), mode="clip")
    low = np.maximum(np.minimum(at - reach, before), indices[0])
    high = np.minimum(np.maximum(at + reach, after), indices[-1])
    cumulative = np.cumsum([0, *counts])
    within = (
        cumulative[np.searchsorted(indices, high, "right")]
        - cumulative[np.searchsorted(indices, low)]
    )
    sizes = np.maximum(high - low + 1, 1)
    return within / sizes, sizes


def _factors(indices: Array, counts: Array, knots: Array, reach: int) -> Array:
    """Return how much more often the values between two knots occur than their neighbours.

    The ratio is shrunk by a pseudo-count, which leaving out each row in turn chooses.
    """
    piled = counts > PILE * counts.sum()
    if not reach or piled.all():
        return np.ones(len(knots) - 1)
    ordinary = np.interp(indices, indices[~piled], counts[~piled])
    ends = indices[[0, -1]]
    around, sizes = _expected_counts(indices, ordinary, indices[~piled], reach)
    own = counts[~piled, None]
    others_around = (around - 1 / sizes)[:, None]
    ratios = (own - 1 + _PSEUDO_COUNTS) / (others_around + _PSEUDO_COUNTS)
    gains = (own * np.log(ratios)).sum(axis=0)
    pseudo_count = _PSEUDO_COUNTS[gains.argmax()] if gains.max() > _LEAST_GAIN else math.inf

    held = np.diff(np.cumsum([0, *counts])[np.searchsorted(indices, knots)]) / np.diff(knots)
    middles = np.round((knots[:-1] + knots[1:]) / 2)
    expected, _ = _expected_counts(indices, ordinary, middles, reach)
    pseudo_counts = np.where(held > PILE * counts.sum(), 1, pseudo_count)
    factors = 1 + (held - expected) / (expected + pseudo_counts)
    return np.where((middles < ends[0]) | (middles > ends[1]), 1, factors)


def _with_cells(
    tally: Tally, lattice: Lattice, first: int | None, last: int | None, levels: list[float]
) -> DiscreteOutput:
    """Measure the map and the cells, for values on a lattice."""
    indices, which = np.unique(np.round(lattice.position(tally.values)), return_inverse=True)
    counts = np.bincount(which, tally.counts).astype(int)
    piled = (counts > PILE * counts.sum()) & (len(indices) > FEW_VALUES)
    centre, scale = location_and_scale(indices[~piled].repeat(counts[~piled]))
    scale = max(scale, 1 / WIDEST_CELL)
    outer = indices[0] - 1 if first is None else first, indices[-1] + 1 if last is None else last
    knotted = np.append(indices[np.argsort(-counts, kind="stable")[:_MOST_KNOTTED]], outer)
    knots = np.unique([knotted - 0.5, knotted + 0.5])
    factors = _factors(indices, counts, knots, int(_WINDOW * scale))
    output_map = OutputMap(lattice.origin + lattice.step * centre, lattice.step * scale)
    piles = indices[piled].astype(int).tolist()
    return DiscreteOutput(
        output_map, lattice, levels, first, last, knots.tolist(), factors.tolist(), piles
    )


def rating(tally: Tally, labels: Labels | None = None) -> DiscreteOutput:
    """Return an output that takes just these values, or the codes of these labels."""
    levels = np.arange(float(len(labels.names))) if labels else tally.values
    ranks = Tally(np.searchsorted(levels, tally.values).astype(float), tally.counts)
    return replace(
        _with_cells(ranks, _COUNTING, 0, len(levels) - 1, levels.tolist()), labels=labels
    )


def measure_discrete(
    tally: Tally, bounds: tuple[float, float] | None, step: float | None, declared: bool
) -> DiscreteOutput | None:
    """Return a discrete output, if the values suit one. Unless it is `declared`, ties must show it.

    Args:
        tally: The values.
        bounds: The user's, or None to find the ends.
        step: The user's, or None to find one.
        declared: Whether the user has named the kind.
    """
    lattice = find_lattice(tally, step)
    leaves_room = bounds is not None and bounds != (tally.values[0], tally.values[-1])
    if not step and not (leaves_room and lattice) and _is_rating(tally, lattice):
        return rating(tally)
    if lattice is None and declared and not step:
        lattice = _decimal_lattice(tally)
        if lattice is None and len(tally.values) <= min(MOST_CLASSES, tally.counts.sum() / 2):
            return rating(tally)
    if lattice is None or np.ptp(tally.values) > _MOST_STEPS * lattice.step:
        return None
    first, last = _found_ends(tally, lattice, declared)
    if bounds:
        low, high = lattice.position(np.array(bounds))
        first = math.ceil(low - TOLERANCE) if low > -_MOST_STEPS else None
        last = math.floor(high + TOLERANCE) if high < _MOST_STEPS else None
    return _with_cells(tally, lattice, first, last, [])
