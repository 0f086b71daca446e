"""An output whose values are the points of a lattice, or the levels of a rating."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightnson._base.checks import listed
from lightnson._tables.between import open_ends
from lightnson._tables.labels import MOST_CLASSES, Labels
from lightnson.backends.arrays import Array
from lightnson.backends.domains import LINE, WHOLE, Domain, Pieces

from .base import Output
from .lattice import TOLERANCE, Lattice
from .maps import OutputMap

FEW_VALUES = 12  # so few take no skew, and count as a rating even if an end is open
PILE = 0.1  # the share of the rows from which one value says nothing of the others' shape
WIDEST_CELL = 1.5  # in z
_SAME = 1e-6  # a few roundings of float32, as a share of a value
_FINEST_CELL = 1e-4  # times 1 + |z|; float32 could not tell finer ones, so they count by density


def _extended(x: Array, known_x: Array, known_y: Array) -> Array:
    """Interpolate linearly, and go on along the outer pieces."""
    first, last = (np.diff(known_y) / np.diff(known_x))[[0, -1]]
    beyond = first * np.minimum(x - known_x[0], 0) + last * np.maximum(x - known_x[-1], 0)
    return np.interp(x, known_x, known_y) + beyond


@dataclass(frozen=True)
class DiscreteOutput(Output):
    """Each value has a whole index, and a cell in z. The cells at closed ends reach to infinity.

    A cell is as wide as the map makes it, times a factor for how much the data favour that value.
    So the kernels need not learn that people round to tens.
    """

    map: OutputMap  # of the lattice's values
    lattice: Lattice
    levels: list[float]  # a rating's sorted values, which the lattice then counts; or none
    first: int | None  # the least index, or None for an open end
    last: int | None
    knots: list[float]  # edges between indices; the cells between two of them are equally wide
    factors: list[float]  # for those widths
    piles: list[int]  # the indices that hold a large share of the rows
    labels: Labels | None = None
    allowed: tuple[float | None, ...] = ()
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
        """z at the knots."""
        counts = np.diff(self.knots)
        smooth, _ = self.map.forward(self.lattice.origin + self.lattice.step * np.array(self.knots))
        widths = np.minimum(np.diff(smooth) * self.factors, WIDEST_CELL * counts)
        heights = np.cumsum([0, *widths])
        return heights - np.interp(0, smooth, heights)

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
        if not (len(knots) == len(self.factors) + 1 > 1 and self.lattice.step > 0):
            return False
        rising = min(*np.diff(knots), *self.factors, *np.diff(self.levels)) > 0
        ends = self.first in (None, knots[0] + 0.5) and self.last in (None, knots[-1] - 0.5)
        counted = not self.levels or (self.first, self.last) == (0, len(self.levels) - 1)
        named = not self.labels or (
            self.labels.is_sound and len(self.labels.names) == len(self.levels)
        )
        sound = rising and ends and counted and named and self.map.is_increasing
        return bool(sound and (np.diff(self._heights) > 0).all())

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
        if self.levels or len(self.factors) <= FEW_VALUES:
            return None
        w, _ = self.map.forward(y + self.step * (rng.random(len(y)) - 0.5))
        return np.where(np.isin(np.round(self._position(y)), self.piles), np.nan, w)
