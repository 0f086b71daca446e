"""The monotone map from one output's units to the model's, with its Jacobian.

It is three steps: standardise, push the bounds to infinity, and even out a skew.

* Towards a bound the distance δ falls as |z|^-4. That is the rate at which Student-t's tail
  mass falls, so no kernel has an infinite density at the bound, as it would under a logit.
* The skew is an asinh inside the range of the data and a line outside it. So the inverse
  grows linearly, and means and variances exist, as they would not under a logarithm.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..backends.families import Array

_POWER = 4
TOUCHING = 1e-9  # in knees: a value this near a bound is taken to be on it


class Wall(NamedTuple):
    """A bound."""

    bound: float  # in the user's units, as are the next two
    knee: float  # the distance within which the map bends; negative for an upper bound
    margin: float  # a value on the bound is read as lying this far inside


class Skew(NamedTuple):
    """asinh((w - centre) / width) for low <= w <= high, standardised again."""

    centre: float
    width: float
    low: float
    high: float
    shift: float = 0.0
    scale: float = 1.0

    def forward(self, w: Array) -> tuple[Array, Array]:
        """Return the new values and the log of the derivative."""
        inside = np.clip(w, self.low, self.high)
        slope = 1 / np.hypot(inside - self.centre, self.width)
        bent = np.arcsinh((inside - self.centre) / self.width) + slope * (w - inside)
        return (bent - self.shift) / self.scale, np.log(slope / self.scale)

    def inverse(self, z: Array) -> Array:
        """Undo `forward`."""
        bent = z * self.scale + self.shift
        low, high = (math.asinh((end - self.centre) / self.width) for end in (self.low, self.high))
        inside = np.clip(bent, low, high)
        return self.centre + self.width * (np.sinh(inside) + np.cosh(inside) * (bent - inside))


@dataclass(frozen=True)
class OutputMap:
    """An increasing map of the interval between the walls onto the real line."""

    centre: float
    scale: float
    walls: tuple[Wall, ...] = ()
    skew: Skew | None = None

    @property
    def affine(self) -> bool:
        """Whether the map only shifts and scales."""
        return not self.walls and self.skew is None

    @property
    def bounds(self) -> tuple[float, float]:
        """The lowest and highest value that the output can take."""
        low = max((wall.bound for wall in self.walls if wall.knee > 0), default=-math.inf)
        return low, min((wall.bound for wall in self.walls if wall.knee < 0), default=math.inf)

    def forward(self, y: Array) -> tuple[Array, Array]:
        """Return z and log dz/dy for float64 y. Outside the bounds that is -inf; NaN gives 0."""
        z = (y - self.centre) / self.scale
        log_slope = np.full(y.shape, -math.log(self.scale))
        for bound, knee, margin in self.walls:
            distance = (y - bound) / knee
            near = np.where(distance <= TOUCHING, margin / abs(knee), np.minimum(distance, 1))
            stretch = near ** (-1 / _POWER)
            bent = (bound - self.centre + knee * (1 - _POWER * (stretch - 1))) / self.scale
            z = np.where(distance < 1, bent, z)
            log_slope = np.where(distance < 0, -np.inf, log_slope + (_POWER + 1) * np.log(stretch))
        if self.skew:
            z, log_skew = self.skew.forward(z)
            log_slope = log_slope + log_skew
        return z, np.where(np.isnan(y), 0.0, log_slope)

    def inverse(self, z: Array) -> Array:
        """Return y, in float64."""
        w = np.asarray(z, np.float64)
        offset = (self.skew.inverse(w) if self.skew else w) * self.scale
        y = self.centre + offset
        for bound, knee, _ in self.walls:
            beyond = 1 - (offset - (bound - self.centre)) / knee
            shrink = 1 / (1 + np.maximum(beyond, 0) / _POWER)
            y = np.where(beyond > 0, bound + knee * np.square(np.square(shrink)), y)
        return y
