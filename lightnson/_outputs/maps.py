"""The monotone map from one output's units to the model's, with its Jacobian.

It is four steps: standardise, push the bounds to infinity, even out a skew, and taper its tail.

* Only models of 0.1.0 have bounds here; later ones truncate their kernels. Towards a bound the
  distance δ falls as |z|^-4, as Student-t's tail mass does, so the density there is finite.
* The skew is an asinh inside the range of the data and a line outside it. So the inverse
  grows linearly, and means and variances exist, as they would not under a logarithm.
* The taper is fitted after training. It makes the long tail as heavy as the data's.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.curves import Curve
from lightnson.backends.curves import Skew as Skew
from lightnson.backends.curves import Taper as Taper

_POWER = 4  # `inverse` raises to this power by squaring twice
_TOUCHING = 1e-9  # as a share of a bound's reach: a value this near a bound is taken to be on it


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
    skew: Skew | None = None
    taper: Taper | None = None

    @property
    def affine(self) -> bool:
        """Whether the map only shifts and scales."""
        return not self.bounds and self.skew is None and self.taper is None

    @property
    def support(self) -> tuple[float, float]:
        """The lowest and highest value that the output can take."""
        low = max((bound.value for bound in self.bounds if bound.reach > 0), default=-math.inf)
        high = min((bound.value for bound in self.bounds if bound.reach < 0), default=math.inf)
        return low, high

    @property
    def curve(self) -> Curve:
        """The inverse, but for the bounds."""
        return Curve(self.centre, self.scale, skew=self.skew, taper=self.taper)

    @property
    def is_increasing(self) -> bool:
        """Whether the fields make a valid map. Those of a damaged file may not."""
        low, high = self.support
        positive = [self.scale, high - low]
        for bound in self.bounds:
            positive += [abs(bound.reach), bound.margin]
        if self.skew:
            positive += [self.skew.width, self.skew.scale, self.skew.high - self.skew.low]
        if self.taper:
            positive += [abs(self.taper.end - self.taper.start), 1 + self.taper.growth]
        return min(positive) > 0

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
        for step in self.skew, self.taper:
            if step:
                z, log_step = step.forward(z)
                log_slope = log_slope + log_step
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
