"""Find the values that a discrete output can take, and how wide their cells should be."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lightnson._tables.labels import MOST_CLASSES, Labels
from lightnson._tables.scaling import MANY_ROWS, blended_median, location_and_scale
from lightnson._tables.table import float_epsilon
from lightnson.backends.arrays import Array

from .discrete import FEW_VALUES, PILE, WIDEST_CELL, DiscreteOutput
from .lattice import TOLERANCE, Lattice, decimals_of, find_step, lattice_of
from .maps import OutputMap

_COUNTING = Lattice(0.0, 1.0, 0, [])
_MOST_LEVELS = 64  # unevenly spaced values are a rating if they are so few, and all are common
_LEAST_ROWS_BESIDE_HOLE = 10
# An end is closed if the next value would have been expected in so many rows.
_LEAST_EXPECTED_ROWS = 5
# With more steps than this in a deviation, a density and rounded draws say the same as cells do.
_MOST_STEPS_PER_DEVIATION = 100
_MOST_KNOTTED = 4_096  # values that get a cell width of their own
_N_BLENDS = 256  # further knots, by which the cells can follow a skew
_WINDOW = 0.15  # in deviations, on each side: a value is compared with its neighbours so near
_PSEUDO_COUNTS = 4.0 ** np.arange(-4, 6)
_LEAST_GAIN = 5.0  # nats over all the rows, from which the data are taken to favour some values
_MOST_STEPS = 2.0**50  # beyond this, floats cannot count them
# Values show their last decimal if it is so many times their floats' own precision.
_LEAST_ULPS = {np.dtype("float32"): 8, np.dtype("float64"): 4_000}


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
        if groups is not None:
            pairs = np.unique(groups[known] * len(distinct) + which)
            needed = min(MANY_ROWS, len(np.unique(groups)) / 2)
            common &= np.bincount(pairs % max(len(distinct), 1), minlength=len(distinct)) >= needed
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
    found = find_step(tally.rows) if step is None else step
    if not found:
        return None
    origin = float(values[counts.argmax()])
    if not common[counts.argmax()]:  # the lattice must not name a rare value
        origin += found * round((blended_median(tally.rows) - origin) / found)
    lattice = lattice_of(values, common, origin, found)
    return decimal_lattice(tally) if lattice is None and step is None else lattice


def decimal_lattice(tally: Tally) -> Lattice | None:
    """Return the lattice of the last decimal, if the values are short enough to show one."""
    decimals = decimals_of(tally.values) if np.abs(tally.values).max() < _MOST_STEPS else None
    if decimals is None:
        return None
    epsilon = float_epsilon(tally.values) if decimals else np.finfo(np.float64).eps
    if np.abs(tally.values).max() * epsilon * _LEAST_ULPS[epsilon.dtype] > 10.0**-decimals:
        return None
    return lattice_of(tally.values, tally.common, 0.0, 10.0**-decimals)


def _is_rating(tally: Tally, lattice: Lattice | None) -> bool:
    """Return whether these few values are all that there are, with holes between them."""
    values, counts, common = tally
    if len(values) > _MOST_LEVELS or not common.all():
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
    values, counts, common = tally
    indices = np.round(lattice.position(values)).astype(int)
    if values.tolist() == [0, 1] and not declared:  # a flag, far more often than a rare count
        return int(indices[0]), int(indices[1])
    few = len(values) <= FEW_VALUES
    scale_of_ratings = few and values[0] == 1 and lattice.step == 1
    first = last = None
    if (common[0] and _is_closed(indices, counts)) or scale_of_ratings:
        first = int(indices[0])
    elif values[0] >= 0:
        first = math.ceil(lattice.position(np.zeros(1))[0] - TOLERANCE)
    if common[-1] and (_is_closed(indices[::-1], counts[::-1]) or scale_of_ratings):
        last = int(indices[-1])
    return first, last


def _window_sums(indices: Array, columns: Array, at: Array, reach: int) -> tuple[Array, Array]:
    """Return the sums of columns (k, values) over the points near each index, and their number.

    The window takes in at least the next value that was seen on each side.
    """
    before = indices.take(np.searchsorted(indices, at) - 1, mode="clip")
    after = indices.take(np.searchsorted(indices, at, "right"), mode="clip")
    low = np.maximum(np.minimum(at - reach, before), indices[0])
    high = np.minimum(np.maximum(at + reach, after), indices[-1])
    cumulative = np.pad(np.cumsum(columns, axis=1), [(0, 0), (1, 0)])
    up_to_high = cumulative[:, np.searchsorted(indices, high, "right")]
    return up_to_high - cumulative[:, np.searchsorted(indices, low)], np.maximum(high - low + 1, 1)


def _factors(cells: Tally, piled: Array, knots: Array, reach: int) -> Array:
    """Return how much more often the values between two knots occur than their neighbours.

    Only a common value has its own count. The others share theirs evenly with their neighbours,
    seen or not. The ratio is shrunk by a pseudo-count, which leaving out each row in turn chooses.
    """
    indices, counts, common = cells
    if not reach or piled.all():
        return np.ones(len(knots) - 1)
    ordinary = np.interp(indices, indices[~piled], counts[~piled])
    columns = np.array([ordinary, counts * ~common, common])
    (rows, rare_rows, n_common), sizes = _window_sums(indices, columns, indices, reach)
    rare_rate = (rare_rows - ~common) / np.maximum(sizes - n_common, 1)
    own = np.where(common & (counts > MANY_ROWS), counts - 1, rare_rate)
    ratios = (own + _PSEUDO_COUNTS[:, None]) / ((rows - 1) / sizes + _PSEUDO_COUNTS[:, None])
    gains = np.log(ratios) @ (counts * ~piled)
    pseudo_count = _PSEUDO_COUNTS[gains.argmax()] if gains.max() > _LEAST_GAIN else math.inf

    middles = np.round((knots[:-1] + knots[1:]) / 2)
    (rows, rare_rows, n_common), sizes = _window_sums(indices, columns, middles, reach)
    place = np.minimum(np.searchsorted(indices, middles), len(indices) - 1)
    is_common = common[place] & (indices[place] == middles) & (np.diff(knots) == 1)
    held = np.where(is_common, counts[place], rare_rows / np.maximum(sizes - n_common, 1))
    pseudo_counts = np.where(is_common & piled[place], 1, pseudo_count)
    factors = 1 + (held - rows / sizes) / (rows / sizes + pseudo_counts)
    return np.where((middles < indices[0]) | (middles > indices[-1]), 1, factors)


def _knots(cells: Tally, first: int | None, last: int | None) -> Array:
    """Return the edges of the common values, and others from which no rare value can be read."""
    indices, counts, common = cells
    coarse = 2 ** int(np.log2(max(np.ptp(indices) / FEW_VALUES, 1)))
    low = np.floor(indices[0] / coarse) * coarse - 1 if first is None else first
    high = np.ceil(indices[-1] / coarse) * coarse + 1 if last is None else last
    commonest = indices[common][np.argsort(-counts[common], kind="stable")[:_MOST_KNOTTED]]
    own = np.append(commonest, [low, high])
    rows = cells.rows
    blends = rows[: len(rows) // MANY_ROWS * MANY_ROWS].reshape(-1, MANY_ROWS).mean(axis=1)
    levels = (1 - np.cos(np.linspace(0, np.pi, _N_BLENDS))) / 2  # they crowd towards the ends
    blends = np.quantile(blends, levels, method="nearest") if len(blends) else blends
    return np.unique(np.concatenate([own - 0.5, own + 0.5, np.floor(blends) + 0.5]))


def _with_cells(
    tally: Tally, lattice: Lattice, first: int | None, last: int | None, levels: list[float]
) -> DiscreteOutput:
    """Measure the map and the cells, for values on a lattice."""
    indices, which = np.unique(np.round(lattice.position(tally.values)), return_inverse=True)
    counts = np.bincount(which, tally.counts).astype(int)
    cells = Tally(indices, counts, np.bincount(which, tally.common) > 0)
    piled = cells.common & (counts > PILE * counts.sum())
    shaping = cells.take(~piled).rows if len(indices) > FEW_VALUES else cells.rows
    scale = max(location_and_scale(shaping)[1], 1 / WIDEST_CELL)
    knots = _knots(cells, first, last)
    factors = _factors(cells, piled, knots, int(_WINDOW * scale))
    centre = lattice.origin + lattice.step * blended_median(shaping)
    piles = indices[piled].astype(int).tolist() if len(indices) > FEW_VALUES else []
    return DiscreteOutput(
        OutputMap(centre, lattice.step * scale),
        lattice,
        levels,
        first,
        last,
        knots.tolist(),
        factors.tolist(),
        piles,
    )


def rating(tally: Tally, labels: Labels | None = None) -> DiscreteOutput:
    """Return an output that takes just these values, or the codes of these labels."""
    levels = np.arange(float(len(labels.names))) if labels else tally.values
    ranks = tally._replace(values=np.searchsorted(levels, tally.values).astype(float))
    return replace(
        _with_cells(ranks, _COUNTING, 0, len(levels) - 1, levels.tolist()), labels=labels
    )


def needs_cells(output: DiscreteOutput, tally: Tally) -> bool:
    """Return whether its steps are coarse, or rows that were left out favour many values."""
    coarse = output.map.scale <= _MOST_STEPS_PER_DEVIATION * output.lattice.step
    favoured = np.count_nonzero(np.not_equal(output.factors, 1)) > len(output.piles)
    return bool(coarse or (favoured and tally.common.sum() > FEW_VALUES))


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
        lattice = decimal_lattice(tally)
        if lattice is None and len(tally.values) <= min(MOST_CLASSES, tally.counts.sum() / 2):
            return rating(tally)
    if lattice is None or np.abs(tally.values).max() > _MOST_STEPS * lattice.step:
        return None
    first, last = _found_ends(tally, lattice, declared)
    if bounds:
        low, high = lattice.position(np.array(bounds))
        first = math.ceil(low - TOLERANCE) if low > -_MOST_STEPS else None
        last = math.floor(high + TOLERANCE) if high < _MOST_STEPS else None
    return _with_cells(tally, lattice, first, last, [])
