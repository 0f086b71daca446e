"""An output that is a real number, perhaps bounded or rounded."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from lightnson._tables.between import open_ends
from lightnson._tables.scaling import MANY_ROWS, blended_median, location_and_scale
from lightnson.backends.arrays import Array
from lightnson.backends.curves import Spline
from lightnson.backends.domains import LINE, REAL_LINE, Domain

from .base import FLOOR, Declared, Output, is_tied
from .lattice import Lattice, Tally, find_step
from .maps import OutputMap

# Shares and percentages end here, if the values come as near as their highest ones are spread.
_CEILINGS = 1.0, 100.0
_HIGHEST_SHARE = 0.05


@dataclass(frozen=True)
class RealOutput(Output):
    """Its kernels are truncated at walls, which are its bounds as a rule.

    A rounded value on a bound is spread both ways, like any other. The wall then stands farther
    out, and what is drawn beyond the bound is moved onto it. An inferred end that the kernels
    hardly reach has no wall at all, since truncating them takes time.
    """

    map: OutputMap
    step: float = 0.0
    spread_width: float = 0.0
    low: float | None = None
    high: float | None = None
    overhangs: tuple[float | None, ...] = (0.0, 0.0)  # how far each wall lies beyond its bound
    lattice: Lattice | None = None  # to which its draws are rounded
    allowed: tuple[float | None, ...] = ()
    follow_up: float | None = None
    kind: str = "real"

    @property
    def support(self) -> tuple[float, float]:
        return self.map.support if self.map.bounds else open_ends(self.low, self.high)

    @property
    def walls(self) -> tuple[float, float]:
        """The lowest and the highest value that training sees."""
        low, high = self.support
        below, above = (math.inf if length is None else length for length in self.overhangs)
        return low - below, high + above

    @property
    def has_walls(self) -> bool:
        """Whether its kernels are truncated."""
        return not self.map.bounds and self.walls != (-math.inf, math.inf)

    @cached_property
    def domain(self) -> Domain:
        if not self.has_walls:
            return REAL_LINE
        low, high = (
            float(self.map.forward(np.array(y))[0]) if math.isfinite(y) else y for y in self.walls
        )
        return Domain(LINE, low, high)

    @property
    def is_sound(self) -> bool:
        low, high = self.support
        lengths = [*filter(None, self.overhangs), self.step, self.spread_width]
        sound = len(self.overhangs) == 2 and min(lengths) >= 0
        sound &= not self.lattice or self.lattice.step > 0
        return (
            sound and low < high and self.map.is_increasing and self.domain.low < self.domain.high
        )

    def forward(self, y: Array) -> tuple[Array, Array]:
        if not self.has_walls:
            return self.map.forward(y)
        low, high = self.walls
        z, log_slope = self.map.forward(np.clip(y, low, high))
        return z, np.where((y < low) | (y > high), -np.inf, log_slope)

    def inverse(self, z: Array) -> Array:
        y = self.map.inverse(z)
        return y if self.low is None and self.high is None else np.clip(y, *self.support)

    def ends(self, low: Array, high: Array) -> tuple[Array, Array]:
        with np.errstate(invalid="ignore"):
            below, above = (self.map.forward(np.clip(end, *self.support))[0] for end in (low, high))
        return self._out_to_walls(low, high, below, above)

    def _out_to_walls(
        self, low: Array, high: Array, below: Array, above: Array
    ) -> tuple[Array, Array]:
        """Return the ends in z, `below` and `above`, of the ranges from `low` to `high` in y.

        An end that reaches its bound moves to the wall, and a range beyond the bounds is empty.
        """
        least, most = self.support
        below = np.where(low > most, math.inf, np.where(low <= least, self.domain.low, below))
        above = np.where(high < least, -math.inf, np.where(high >= most, self.domain.high, above))
        return below, above

    def within_reach(self, y: Array) -> Array:
        return np.clip(y, *self.walls) if self.allowed else self.nearest(y)

    def rounded(self, y: Array) -> Array:
        if self.lattice is None:
            return y
        nearest = self.lattice.nearest(y)
        return np.where(self.possible(nearest), nearest, y)

    def spread(self, y: Array, rng: "np.random.Generator") -> Array:
        if not self.spread_width:
            return y
        low, high = self.walls
        below = np.maximum(y - self.spread_width / 2, low)
        above = np.minimum(y + self.spread_width / 2, high)
        return below + (above - below) * rng.random(len(y))

    def skewed(self, spline: Spline) -> Self:
        return replace(self, map=replace(self.map, spline=spline, skew="power"))

    def moved(self, move: Spline, extend: bool = False) -> Self:
        knots = np.append(move.w, self.map.knots)
        return replace(self, map=self.map.through(knots, move.forward(knots)[0]))


def measure_real(values: Array, exact: Tally, declared: Declared) -> RealOutput:
    """Measure a real output. Where a kernel could collapse, its values get a width to spread over.

    `values` include a typical one for each range.
    """
    low, high = declared.interval
    centre = blended_median(values)
    _, scale = location_and_scale(values)
    step = declared.step
    if step is None:
        step = find_step(exact.rows) if scale and len(exact.values) else 0.0
    constant = not scale
    if constant:
        scale = step or min(abs(centre) or 1.0, high - low)
    room = np.array([exact.values.min(initial=high) - low, high - exact.values.max(initial=low)])
    spread_width = step or FLOOR * scale * (constant or is_tied(exact))
    overhangs = np.fmax(spread_width / 2 - room, 0).tolist()
    ends = [end if math.isfinite(end) else None for end in (low, high)]
    return RealOutput(
        OutputMap(centre, scale), step, float(spread_width), ends[0], ends[1], tuple(overhangs)
    )


def found_ends(values: Array, reach: Array) -> tuple[float | None, float | None]:
    """Return the ends that the values suggest. `reach` is how far they and their ranges go."""
    if reach[0] < 0:
        return None, (0.0 if reach[1] <= 0 else None)
    highest = np.sort(values)[-max(MANY_ROWS, int(_HIGHEST_SHARE * len(values))) :]
    return 0.0, next((end for end in _CEILINGS if 0 <= end - reach[1] <= np.ptp(highest)), None)


def with_ends(output: RealOutput, ends: tuple[float | None, float | None]) -> RealOutput:
    """Return the output with these ends where it has none. They get no wall yet."""
    own = output.low, output.high
    low, high = (end if known is None else known for known, end in zip(own, ends, strict=True))
    sides = zip(own, output.overhangs, strict=True)
    overhangs = tuple(None if known is None else length for known, length in sides)
    return replace(output, low=low, high=high, overhangs=overhangs)
