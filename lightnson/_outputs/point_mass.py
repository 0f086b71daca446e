"""An output with a density, and a probability on each of a few exact values."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.curves import Spline
from lightnson.backends.domains import LINE, WHOLE, Domain, Pieces

from .base import FLOOR, Declared
from .lattice import Tally, find_rounding
from .real import RealOutput, measure_real

_Z_RANGE = 3.0  # about the stretch of z that the values fill; a mass gets its share of it
_LEAST_SLOPE = 0.05
_CLEARANCE = 1e-5  # times 1 + |z|: other values stay so far from a mass's cell, even in float32
_SAME = 1e-7  # float32's rounding, as a share of a value
_MOST_SAME = 1e-5  # as a share of the scale
# A common value is modelled as a mass if it has this share of the rows. Among rounded values, it
# must also stand out from so many neighbours on each side by this ratio.
_LEAST_MASS_SHARE = 0.003
_MASS_NEIGHBOURS = 5
_MASS_RATIO = 5
_MOST_MASSES = 128


@dataclass(frozen=True)
class PointMassOutput(RealOutput):
    """z = slope · map(y), with a cell put in at each mass. One on a bound reaches to infinity."""

    masses: list[float] = field(default_factory=list)  # sorted
    gaps: list[float] = field(default_factory=list)  # the widths of their cells
    # Not 0 for a real output with many values on a bound, which count as a peak of this width.
    peak_width: float = 0.0
    kind: str = "point_mass"

    @property
    def shown_kind(self) -> str:
        return "real" if self.peak_width else self.kind

    @cached_property
    def _slope(self) -> float:
        """The factor that makes room for the cells between the bounds."""
        pairs = zip(self.masses, self.gaps, strict=True)
        inner = sum(gap for mass, gap in pairs if mass not in self.support)
        return max(1 - inner / _Z_RANGE, _LEAST_SLOPE)

    @cached_property
    def _offsets(self) -> Array:
        """What is added to the values with 0, 1, ... masses below them."""
        offsets = np.cumsum([0, *self.gaps])
        return offsets - offsets[np.searchsorted(self.masses, self.map.centre)]

    @cached_property
    def _edges(self) -> Array:
        """Each cell's lower and upper edge (masses, 2), before any is opened."""
        smooth = self._slope * self.map.forward(np.array(self.masses))[0]
        return smooth[:, None] + np.column_stack([self._offsets[:-1], self._offsets[1:]])

    @cached_property
    def domain(self) -> Domain:
        starts = np.concatenate([[-math.inf], self._edges.ravel(), [math.inf]])
        origins = np.append(
            np.column_stack([np.zeros(len(self.masses)), self._edges.mean(axis=1)]), 0
        )
        steps = WHOLE * (np.arange(len(origins)) % 2)
        walls = [y if math.isinf(y) else float(self._smooth(np.array(y))[0]) for y in self.walls]
        if self.masses[0] == self.low:
            starts = np.delete(starts, 1)
            origins = origins[1:]
            steps = steps[1:]
            walls[0] = -math.inf
        if self.masses[-1] == self.high:
            starts = np.delete(starts, -2)
            origins = origins[:-1]
            steps = steps[:-1]
            walls[1] = math.inf
        return Domain(LINE, walls[0], walls[1], Pieces(starts, origins, steps))

    @property
    def is_sound(self) -> bool:
        low, high = self.support
        counted = len(self.masses) == len(self.gaps) > 0 and min(self.gaps) > 0
        ordered = counted and (np.diff(self.masses) > 0).all()
        inside = ordered and low <= self.masses[0] and self.masses[-1] <= high
        return bool(inside) and self.peak_width >= 0 and super().is_sound

    def _mass_at(self, y: Array) -> tuple[Array, Array]:
        """Return the index of the nearest mass, and whether y is that mass."""
        masses = np.array(self.masses)
        index = np.searchsorted((masses[:-1] + masses[1:]) / 2, y)
        tolerance = np.minimum(_SAME * np.abs(masses[index]), _MOST_SAME * self.map.scale)
        return index, np.abs(y - masses[index]) <= tolerance

    def _smooth(self, y: Array) -> tuple[Array, Array]:
        """Return z and log dz/dy for values that are no masses."""
        w, log_slope = self.map.forward(y)
        z = self._slope * w + self._offsets[np.searchsorted(self.masses, y)]
        return z, log_slope + math.log(self._slope)

    def forward(self, y: Array) -> tuple[Array, Array]:
        low, high = self.walls
        index, on_mass = self._mass_at(y)
        inside = np.clip(y, low, high)
        z, log_slope = self._smooth(inside)
        edges = self._edges[index]
        clearance = _CLEARANCE * (1 + np.abs(z))
        above = np.maximum(z, edges[..., 1] + clearance)
        below = np.minimum(z, edges[..., 0] - clearance)
        z = np.where(y > np.take(self.masses, index), above, below)
        log_slope = np.where((y < low) | (y > high), -np.inf, log_slope)
        at_mass = -math.log(self.peak_width or 1)
        log_slope = np.where(on_mass, at_mass, np.where(np.isnan(y), 0, log_slope))
        return np.where(on_mass, edges.mean(axis=-1), z), log_slope

    def inverse(self, z: Array) -> Array:
        n_edges_below = np.searchsorted(self._edges.ravel(), z, side="right")
        n_masses_below = n_edges_below // 2
        y = np.asarray(np.take(self.masses, n_masses_below, mode="clip"))
        smooth = n_edges_below % 2 == 0
        offsets = self._offsets[np.asarray(n_masses_below)[smooth]]
        y[smooth] = self.map.inverse((np.asarray(z)[smooth] - offsets) / self._slope)
        return np.clip(y, *self.support)

    def ends(self, low: Array, high: Array) -> tuple[Array, Array]:
        low = self.spelt(low)
        high = self.spelt(high)
        found = []
        for side, end in enumerate([low, high]):
            index, on_mass = self._mass_at(end)
            with np.errstate(invalid="ignore"):
                found.append(np.where(on_mass, self._edges[index, side], self._smooth(end)[0]))
        below, above = self._out_to_walls(low, high, *found)
        return np.maximum(below, self.domain.low), np.minimum(above, self.domain.high)

    def possible(self, y: Array) -> Array:
        return super().possible(y) | self._mass_at(y)[1]

    def spelt(self, y: Array) -> Array:
        index, on_mass = self._mass_at(y)
        return np.where(on_mass, np.take(self.masses, index), y)

    def rounded(self, y: Array) -> Array:
        if self.lattice is None:
            return y
        index, on_mass = self._mass_at(y)
        mass = np.take(self.masses, index)
        nearest = self.lattice.nearest(y)
        beside = self.lattice.nearest(mass + np.sign(y - mass) * self.lattice.step)
        nearest = np.where(self._mass_at(nearest)[1], beside, nearest)
        return np.where(on_mass | ~self.possible(nearest), y, nearest)

    def spread(self, y: Array, rng: "np.random.Generator") -> Array:
        return np.where(self._mass_at(y)[1], y, super().spread(y, rng))

    def unskewed(self, y: Array, rng: "np.random.Generator") -> Array | None:
        if self.floored:
            return None
        return np.where(self._mass_at(y)[1], np.nan, self.map.forward(y)[0])

    def moved(self, move: Spline, extend: bool = False) -> Self:
        masses = np.array(self.masses)
        low, high = move.forward(self._edges)[0].T
        # A cell on a bound is open, so its middle can stay where the children have learned it.
        middles = self._edges.mean(axis=1)
        kept = [2 * (high - middles), 2 * (middles - low)]
        gaps = np.select([masses == end for end in self.support], kept, high - low)
        resized = replace(self, gaps=np.maximum(gaps, (high - low) / 10).tolist())
        beyond = masses[[0, -1]] + [-self.map.scale, self.map.scale]
        knots = self.inverse(np.array(move.w)), self.map.inverse(self.map.knots)
        y = np.concatenate([masses, beyond, *knots])
        w, _ = self.map.forward(y)
        # The map goes on past a bound as it does on the inner side of that cell.
        inner = int(masses[0] == self.low), len(masses) - int(masses[-1] == self.high)
        n_below = np.searchsorted(masses, y).clip(*inner)
        z, _ = move.forward(self._slope * w + self._offsets[n_below])
        smooth = (z - resized._offsets[n_below]) / resized._slope
        return replace(resized, map=self.map.through(w, smooth))


def find_masses(tally: Tally, declared: Declared, rounded: bool) -> Array:
    """Return which values are masses."""
    values, counts, common = tally
    found = common & (counts >= _LEAST_MASS_SHARE * counts.sum())
    if rounded:
        padded = np.pad(counts, _MASS_NEIGHBOURS, constant_values=1)
        near = np.lib.stride_tricks.sliding_window_view(padded, 2 * _MASS_NEIGHBOURS + 1)
        doubted = declared.kind == "auto"  # then chance must not explain it either
        usual = np.median(near, axis=1) + 1 if doubted else np.quantile(near, 0.25, axis=1)
        found &= counts >= _MASS_RATIO * usual
    if declared.kind == "point_mass":
        found |= np.isin(values, declared.interval)
        found[counts.argmax()] |= not found.any() and counts.max() > 1
    found[np.argsort(-counts * found, kind="stable")[_MOST_MASSES:]] = False
    return found


def measure_point_mass(
    values: Array, reach: Array, exact: Tally, found: Array, declared: Declared
) -> PointMassOutput | None:
    """Measure an output with masses at the values `found`, if any. An outermost one is a bound."""
    if not found.any():
        return None
    masses = exact.values[found]
    low, high = declared.interval
    if reach[0] < reach[1] and not declared.bounds:
        low = float(masses[0]) if masses[0] == reach[0] else low
        high = float(masses[-1]) if masses[-1] == reach[1] else high
    rest = exact.take(~found)
    others = values[~np.isin(values, masses)]
    real = measure_real(
        others if len(others) > 1 else values, rest, declared._replace(bounds=(low, high))
    )
    sides = zip((low, high), real.overhangs, strict=True)
    gaps = np.where(np.isin(masses, [low, high]), 1, _Z_RANGE * exact.counts[found] / len(values))
    fields: dict[str, Any] = vars(real) | {
        "kind": "point_mass",
        "overhangs": tuple(0.0 if end in masses else length for end, length in sides),
        "lattice": find_rounding(rest, declared.step),
    }
    return PointMassOutput(**fields, masses=masses.tolist(), gaps=gaps.tolist())


def measure_peaked(values: Array, reach: Array, exact: Tally, declared: Declared) -> RealOutput:
    """Measure an output that is to be real. A kernel would hardly settle on a peak at its wall."""
    real = measure_real(values, exact, declared)
    piled = np.isin(exact.values, declared.interval) & (exact.counts > 1) & (len(exact.values) > 1)
    peaked = measure_point_mass(values, reach, exact, piled, declared._replace(step=0.0))
    return replace(peaked, peak_width=FLOOR * real.map.scale) if peaked and not real.step else real
