"""The monotone map from one output's units to the model's, with its Jacobian.

It is three steps: standardise, push the bounds to infinity, and bend by a spline.

* Only models of 0.1.0 have bounds here; later ones truncate their kernels. Towards a bound the
  distance δ falls as |z|^-4, as Student-t's tail mass does, so the density there is finite.
* The spline evens out a skew before training, and is moved afterwards until the answers have the
  data's distribution. It is straight beyond the data, so means and variances exist, as they would
  not under a logarithm.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.curves import Curve, Spline

_POWER = 4  # `inverse` raises to this power by squaring twice
_TOUCHING = 1e-9  # as a share of a bound's reach: a value this near a bound is taken to be on it
_MOST_KNOTS = 128  # that a spline keeps of its own when it is moved


class Bound(NamedTuple):
    """A limit to an output's values, in the user's units."""

    value: float
    reach: float  # the distance within which the map bends; negative for an upper bound
    margin: float  # a value on the bound is read as lying this far inside


@dataclass(frozen=True)
class OutputMap:
    """An increasing map of the interval between the bounds onto the real line."""

    centre: float
    scale: float
    bounds: tuple[Bound, ...] = ()
    spline: Spline | None = None
    skew: str | None = None  # what the spline began as, if not a line: "power", or once "asinh"

    @property
    def affine(self) -> bool:
        """Whether the map only shifts and scales."""
        return not self.bounds and self.spline is None

    @property
    def support(self) -> tuple[float, float]:
        """The lowest and highest value that the output can take."""
        low = max((bound.value for bound in self.bounds if bound.reach > 0), default=-math.inf)
        high = min((bound.value for bound in self.bounds if bound.reach < 0), default=math.inf)
        return low, high

    @property
    def curve(self) -> Curve:
        """The inverse, but for the bounds."""
        return Curve(self.centre, self.scale, spline=self.spline)

    @property
    def is_increasing(self) -> bool:
        """Whether the fields make a valid map. Those of a damaged file may not."""
        low, high = self.support
        positive = [self.scale, high - low]
        for bound in self.bounds:
            positive += [abs(bound.reach), bound.margin]
        return min(positive) > 0 and (self.spline is None or self.spline.is_increasing)

    @property
    def knots(self) -> Array:
        """The values of z that show how it bends, and two on the straight parts beyond."""
        if self.spline is None:
            return np.zeros(0)
        z = np.array(self.spline.z)
        return np.concatenate([z[:1] - 1, z[: -1 : -(-len(z) // _MOST_KNOTS)], z[-1:], z[-1:] + 1])

    def through(self, old: Array, new: Array) -> "OutputMap":
        """Return the smooth map that gives the `new` values of z where this one gives the `old`."""
        _, distinct = np.unique(old.round(4), return_index=True)
        return replace(self, spline=Spline.through(self.curve.unbent(old[distinct]), new[distinct]))

    def forward(self, y: Array) -> tuple[Array, Array]:
        """Return z and log dz/dy for float64 y. Outside the bounds that is -inf; NaN gives 0.

        With δ = (y - bound) / reach, a y with δ < 1 is first moved to
        bound + reach · (1 - 4 (δ^(-1/4) - 1)). That joins the identity smoothly at δ = 1.
        """
        z = (y - self.centre) / self.scale
        log_slope = np.full(y.shape, -math.log(self.scale))
        for bound, reach, margin in self.bounds:
            distance = (y - bound) / reach
            near = np.where(distance <= _TOUCHING, margin / abs(reach), np.minimum(distance, 1))
            stretch = near ** (-1 / _POWER)
            bent = (bound - self.centre + reach * (1 - _POWER * (stretch - 1))) / self.scale
            z = np.where(distance < 1, bent, z)
            log_slope = np.where(distance < 0, -np.inf, log_slope + (_POWER + 1) * np.log(stretch))
        if self.spline:
            z, log_bend = self.spline.forward(z)
            log_slope = log_slope + log_bend
        return z, np.where(np.isnan(y), 0.0, log_slope)

    def inverse(self, z: Array) -> Array:
        """Undo `forward`: return y in the user's units, in float64."""
        offset = self.curve.unbent(z) * self.scale
        y = self.centre + offset
        for bound, reach, _ in self.bounds:
            depth = 1 - (offset - (bound - self.centre)) / reach  # into the bend, in reaches
            root = 1 / (1 + np.maximum(depth, 0) / _POWER)  # δ^(1/4)
            y = np.where(depth > 0, bound + reach * np.square(np.square(root)), y)
        return y
