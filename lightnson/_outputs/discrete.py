"""An output whose values are the points of a lattice, or the levels of a rating."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NoReturn, Self

import numpy as np

from lightnson._base.checks import listed
from lightnson._tables.between import open_ends
from lightnson._tables.labels import MOST_CLASSES, Labels
from lightnson._tables.scaling import MANY_ROWS, blended_median, location_and_scale
from lightnson.backends.arrays import Array
from lightnson.backends.curves import Spline
from lightnson.backends.domains import LINE, WHOLE, Domain, Pieces

from .base import Declared, Output
from .lattice import (
    MOST_STEPS,
    TOLERANCE,
    Lattice,
    Tally,
    decimal_lattice,
    find_lattice,
)
from .maps import OutputMap

FEW_VALUES = 12  # so few take no skew, and count as a rating even if an end is open
_PILE = 0.1  # the share of the rows from which one value says nothing of the others' shape
_WIDEST_CELL = 1.5  # in z
_SAME = 1e-6  # a few roundings of float32, as a share of a value
_FINEST_CELL = 1e-4  # times 1 + |z|; float32 could not tell finer ones, so they count by density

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
_PSEUDO_COUNTS = 4.0 ** np.arange(-16, 6)  # on a fine lattice, most values have hardly any rows
_LEAST_GAIN = 5.0  # nats over all the rows, from which the data are taken to favour some values


def _extended(x: Array, known_x: Array, known_y: Array) -> Array:
    """Interpolate linearly, and go on along the outer pieces."""
    first, last = (np.diff(known_y) / np.diff(known_x))[[0, -1]]
    beyond = first * np.minimum(x - known_x[0], 0) + last * np.maximum(x - known_x[-1], 0)
    return np.interp(x, known_x, known_y) + beyond


@dataclass(frozen=True)
class DiscreteOutput(Output):
    """Each value has a whole index, and a cell in z. The cells at closed ends reach to infinity.

    A value that the data favour has a wider cell, so the kernels need not learn that people round
    to tens.
    """

    map: OutputMap  # which only standardises the lattice's values
    lattice: Lattice
    levels: list[float]  # a rating's sorted values, which the lattice then counts; or none
    first: int | None  # the least index, or None for an open end
    last: int | None
    knots: list[float]  # edges between indices; the cells between two of them are equally wide
    heights: list[float]  # z at the knots
    piles: list[int]  # the indices that hold a large share of the rows
    labels: Labels | None = None
    allowed: tuple[float | None, ...] = ()
    follow_up: float | None = None
    kind: str = "discrete"

    @property
    def step(self) -> float:  # type: ignore[override]
        return 0.0 if self.levels else self.lattice.step

    @property
    def support(self) -> tuple[float, float]:
        ends = open_ends(self.first, self.last)
        low, high = (end if math.isinf(end) else float(self._value(np.array(end))) for end in ends)
        return low, high

    @property
    def least_gap(self) -> float:
        """The distance between the two closest values."""
        return float(np.diff(self.levels).min()) if len(self.levels) > 1 else self.lattice.step

    @cached_property
    def _heights(self) -> Array:
        return np.array(self.heights)

    def _with_widths(self, smooth: Array, factors: Array) -> Self:
        """Return the output with z at `smooth` on the knots, but each stretch times a factor."""
        widths = np.minimum(np.diff(smooth) * factors, _WIDEST_CELL * np.diff(self.knots))
        heights = np.cumsum([0, *widths])
        return replace(self, heights=(heights - np.interp(0, smooth, heights)).tolist())

    @property
    def _standardised_knots(self) -> Array:
        return self.map.forward(self.lattice.origin + self.lattice.step * np.array(self.knots))[0]

    @property
    def _widths(self) -> Array:
        """For each stretch between knots, the width of its cells in z."""
        return np.diff(self._heights) / np.diff(self.knots)

    @cached_property
    def _log_slopes(self) -> Array:
        """For each stretch between knots: the log width of cells that count by density, else 0."""
        heights = self._heights
        widths = self._widths
        fine = widths < _FINEST_CELL * (1 + np.minimum(abs(heights[:-1]), abs(heights[1:])))
        fine[[0, -1]] &= [self.first is None, self.last is None]
        return np.where(fine, np.log(widths), 0)

    @cached_property
    def domain(self) -> Domain:
        heights = self._heights
        widths = self._widths
        steps = np.where(self._log_slopes, 0, widths)
        for end, index in (0, self.first), (-1, self.last):
            if index is not None:
                steps[end] = WHOLE
        starts = np.concatenate([[-math.inf], heights[1:-1], [math.inf]])
        return Domain(LINE, pieces=Pieces(starts, heights[:-1] + widths / 2, steps))

    @property
    def is_sound(self) -> bool:
        knots = np.array(self.knots)
        if not (len(knots) == len(self.heights) > 1 and self.lattice.step > 0):
            return False
        rising = min(*np.diff(knots), *np.diff(self.heights), *np.diff(self.levels)) > 0
        ends = self.first in (None, knots[0] + 0.5) and self.last in (None, knots[-1] - 0.5)
        counted = not self.levels or (self.first, self.last) == (0, len(self.levels) - 1)
        named = not self.labels or (
            self.labels.is_sound and len(self.labels.names) == len(self.levels)
        )
        return bool(rising and ends and counted and named and self.map.is_increasing)

    @property
    def classes(self) -> Array | None:
        # An open end has one spare cell beyond the values that were seen.
        first = self.knots[0] + 0.5 + (self.first is None)
        last = self.knots[-1] - 0.5 - (self.last is None)
        most = FEW_VALUES if None in (self.first, self.last) else MOST_CLASSES
        return self._value(np.arange(first, last + 1)) if last - first < most else None

    def _position(self, y: Array) -> Array:
        """Return the index of a value, and a fraction for what lies between two."""
        if not self.levels:
            return self.lattice.position(y)
        levels = np.array(self.levels)
        if len(levels) == 1:
            return y - levels[0]
        return _extended(y, levels, np.arange(len(levels)))

    def _value(self, index: Array) -> Array:
        if not self.levels:
            return self.lattice.value(index)
        value = np.take(self.levels, np.nan_to_num(index).astype(int), mode="clip")
        return np.where(np.isnan(index), np.nan, value)

    def _index(self, position: Array) -> Array:
        return np.clip(np.round(position), *open_ends(self.first, self.last))

    def _height(self, position: Array) -> Array:
        return _extended(position, np.array(self.knots), self._heights)

    def forward(self, y: Array) -> tuple[Array, Array]:
        position = self._position(y)
        index = self._index(position)
        log_slope = self._log_slopes[np.searchsorted(self.knots[1:-1], index)]
        log_slope = np.where(np.abs(position - index) > TOLERANCE, -np.inf, log_slope)
        return self._height(index), np.where(np.isnan(y), 0, log_slope)

    def inverse(self, z: Array) -> Array:
        return self._value(self._index(_extended(z, self._heights, np.array(self.knots))))

    def ends(self, low: Array, high: Array) -> tuple[Array, Array]:
        first, last = open_ends(self.first, self.last)
        lowest = self._index(self._position(low)) + (self.nearest(low) < self.spelt(low))
        highest = self._index(self._position(high)) - (self.nearest(high) > self.spelt(high))
        below = np.where(lowest <= first, -math.inf, self._height(lowest - 0.5))
        above = np.where(highest >= last, math.inf, self._height(highest + 0.5))
        return np.where(lowest > last, math.inf, below), np.where(highest < first, -math.inf, above)

    @property
    def objection(self) -> str:
        if self.levels:
            return f"which is none of its values, {listed(self.levels)}"
        low, high = self.support
        return f"which is off its step of {self.step:g} or beyond its ends ({low:g}, {high:g})"

    def possible(self, y: Array) -> Array:
        return ~np.isneginf(self.forward(y)[1])

    def nearest(self, y: Array) -> Array:
        return self._value(self._index(self._position(y)))

    def spelt(self, y: Array) -> Array:
        # `possible` allows more, but as a limit 999 is not 1,000, whatever the step.
        nearest = self.nearest(y)
        with np.errstate(invalid="ignore"):
            same = np.abs(y - nearest) <= _SAME * np.maximum(np.abs(nearest), self.least_gap)
            return np.where(same & self.possible(y), nearest, y)

    def unskewed(self, y: Array, rng: "np.random.Generator") -> Array | None:
        if self.levels or len(self.knots) - 1 <= FEW_VALUES:
            return None
        w, _ = self.map.forward(y + self.step * (rng.random(len(y)) - 0.5))
        return np.where(np.isin(np.round(self._position(y)), self.piles), np.nan, w)

    def skewed(self, spline: Spline) -> Self:
        w = self._standardised_knots
        bent = self._with_widths(spline.forward(w)[0], np.diff(self.heights) / np.diff(w))
        return replace(bent, map=replace(self.map, skew="power"))

    def moved(self, move: Spline, extend: bool = False) -> Self:
        knots = np.array(self.knots)
        if extend and self.classes is None:
            further = np.floor(_extended(np.array(move.w), self._heights, knots)) + 0.5
            knots = np.union1d(knots, further[further > knots[0]])
        heights, _ = move.forward(self._height(knots))
        return replace(self, knots=knots.tolist(), heights=heights.tolist())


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


def _closed_ends(tally: Tally, lattice: Lattice, declared: bool) -> tuple[int | None, int | None]:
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
    pseudo_counts = np.where(is_common & piled[place], np.minimum(rows / sizes, 1), pseudo_count)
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
    piled = cells.common & (counts > _PILE * counts.sum())
    shaping = cells.take(~piled).rows if len(indices) > FEW_VALUES else cells.rows
    scale = max(location_and_scale(shaping)[1], 1 / _WIDEST_CELL)
    knots = _knots(cells, first, last)
    factors = _factors(cells, piled, knots, int(_WINDOW * scale))
    centre = lattice.origin + lattice.step * blended_median(shaping)
    piles = indices[piled].astype(int).tolist() if len(indices) > FEW_VALUES else []
    smooth = OutputMap(centre, lattice.step * scale)
    even = DiscreteOutput(smooth, lattice, levels, first, last, knots.tolist(), [], piles)
    return even._with_widths(even._standardised_knots, factors)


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
    uneven = ~np.isclose(np.diff(output.heights), np.diff(output._standardised_knots), atol=0)
    favoured = uneven.sum() > len(output.piles)
    return bool(coarse or (favoured and tally.common.sum() > FEW_VALUES))


def _measure(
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
    if lattice is None or np.abs(tally.values).max() > MOST_STEPS * lattice.step:
        return None
    first, last = _closed_ends(tally, lattice, declared)
    if bounds:
        low, high = lattice.position(np.array(bounds))
        first = math.ceil(low - TOLERANCE) if low > -MOST_STEPS else None
        last = math.floor(high + TOLERANCE) if high < MOST_STEPS else None
    return _with_cells(tally, lattice, first, last, [])


def measure_discrete(
    extremes: Array, exact: Tally, declared: Declared, ceiling: float | None = None
) -> DiscreteOutput | None:
    """Measure a discrete output, whose values reach the `extremes` and end at any `ceiling`."""
    found = _measure(exact, declared.bounds, declared.step, declared.kind == "discrete")
    if found is None or declared.bounds:
        return found
    low, high = found.support
    least, most = found.spelt(extremes)
    if least < low:
        low = 0.0 if least >= 0 else -math.inf
    if most > high or math.isinf(high):
        high = math.inf if ceiling is None else ceiling
    bounds = low, high
    if bounds == found.support:
        return found
    return _measure(exact, bounds, found.step or None, declared=True)


def refuse_as_discrete(label: str, exact: Tally, step: float | None) -> NoReturn:
    if not step or not len(exact.values):
        raise ValueError(
            f"{label} is of the kind 'discrete', but its values have no common step and hardly "
            "repeat; round them, or give it the kind 'real'"
        )
    multiples = (exact.values - exact.values[exact.counts.argmax()]) / step
    off = exact.values[np.abs(multiples - np.round(multiples)).argmax()]
    raise ValueError(
        f"{label} is of the kind 'discrete' with a resolution of {step:g}, but has the value "
        f"{float(off)!r}, which is off that step; round it, or correct the resolution"
    )
