"""An output that goes round a circle."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lightnson._base.cloud import Cloud
from lightnson.backends.arrays import Array
from lightnson.backends.domains import CIRCLE, Domain

from .base import FLOOR, Declared, UnorderedOutput, is_tied
from .lattice import Lattice, Tally, find_lattice, find_step
from .maps import OutputMap

_SLACK = 1e-6  # of the circle, since float32's π lies beyond π
_PARTNERS = 4  # the others with which each point is paired, for the CRPS


@dataclass(frozen=True)
class AngleOutput(UnorderedOutput):
    """z is in radians, from -π at the lower bound to π at the upper."""

    low: float
    high: float
    step: float = 0.0
    spread_width: float = 0.0
    lattice: Lattice | None = None  # on which all the values lie
    kind: str = "angle"

    domain = Domain(CIRCLE, -math.pi, math.pi)

    @property
    def period(self) -> float:
        """The length of the circle."""
        return self.high - self.low

    @cached_property
    def map(self) -> OutputMap:  # type: ignore[override]
        return OutputMap(self.low + self.period / 2, self.period / (2 * math.pi))

    @property
    def support(self) -> tuple[float, float]:
        return self.low, self.high

    @property
    def is_sound(self) -> bool:
        return 0 < self.period < math.inf and (not self.lattice or self.lattice.step > 0)

    def forward(self, y: Array) -> tuple[Array, Array]:
        z, log_slope = self.map.forward(self.nearest(y))
        return z, np.where(self.possible(y), log_slope, -np.inf)

    def possible(self, y: Array) -> Array:
        return ~(np.abs(y - self.map.centre) > self.period * (0.5 + _SLACK))

    def inverse(self, z: Array) -> Array:
        return self.nearest(self.map.inverse(z))

    def nearest(self, y: Array) -> Array:
        inside = (y >= self.low) & (y <= self.high)
        return np.where(inside, y, self.low + (y - self.low) % self.period)

    def offset(self, y: Array, origin: Array) -> Array:
        """Return the signed length of the shorter arc from an origin to y."""
        return (y - origin + self.period / 2) % self.period - self.period / 2

    def mean(self, cloud: Cloud, values: Array) -> Array:
        radians = (values - values[..., :1]) / self.map.scale  # so a given angle comes back exactly
        turn = np.arctan2(cloud.average(np.sin(radians)), cloud.average(np.cos(radians)))
        return self.nearest(values[..., 0] + turn * self.map.scale)

    def unrolled(self, cloud: Cloud, values: Array) -> Array:
        mean = self.mean(cloud, values)[..., None]  # the circle is cut opposite it
        return mean + self.offset(values, mean)

    def crps(self, cloud: Cloud, i: int, y: Array) -> Array:
        values = cloud.values[..., i, :]
        to_truth = cloud.average(np.abs(self.offset(values, y[..., None])))
        if cloud.weights is not None:
            values = cloud.thinned(values.shape[-1], along=values)[..., i, :]
        ring = values[..., np.random.default_rng(0).permutation(values.shape[-1])]
        partners = (np.roll(ring, shift, axis=-1) for shift in range(1, _PARTNERS + 1))
        apart = [np.abs(self.offset(ring, partner)).mean(axis=-1) for partner in partners]
        return to_truth - np.mean(apart, axis=0) / 2

    def width(self, lower: Array, upper: Array) -> Array:
        return upper - lower + self.period * (upper < lower)

    def outside(self, lower: Array, upper: Array, y: Array) -> Array:
        return (y - lower) % self.period > self.width(lower, upper)

    def rounded(self, y: Array) -> Array:
        if self.lattice is None:
            return y
        nearest = self.lattice.nearest(y)
        return self.nearest(np.where(nearest == self.high, self.low, nearest))

    def spread(self, y: Array, rng: "np.random.Generator") -> Array:
        return self.nearest(y + self.spread_width * (rng.random(len(y)) - 0.5))


def measure_angle(exact: Tally, declared: Declared) -> AngleOutput:
    low, high = declared.interval
    step = find_step(exact.rows) if declared.step is None else declared.step
    floor = FLOOR * (high - low) / (2 * math.pi) * is_tied(exact)
    return AngleOutput(low, high, step, step or floor, find_lattice(exact, step))
