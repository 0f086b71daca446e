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

_POWER = 4  # `inverse` raises to this power by squaring twice
TOUCHING = 1e-9  # as a share of a bound's reach: a value this near a bound is taken to be on it


class Bound(NamedTuple):
    """A limit to an output's values, in the user's units."""

    value: float
    reach: float  # the distance within which the map bends; negative for an upper bound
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


class Taper(NamedTuple):
    """The identity up to `start`. Its slope then grows evenly until `end`, and falls back likewise.

    So far beyond the data it only shifts, and an answer that extrapolates keeps its width.
    The tail is the lower one if `end` lies below `start`.
    """

    start: float
    end: float
    growth: float  # what the slope has gained at the end; above 0, the tail gets lighter

    def forward(self, z: Array) -> tuple[Array, Array]:
        """Return the new values and the log of the derivative."""
        length = self.end - self.start
        way = (z - self.start) / length
        risen = np.clip(way, 0, 1)
        to_fall = np.clip(2 - way, 0, 1)
        gained = self.growth * (risen**2 + 1 - to_fall**2) / 2
        return z + length * gained, np.log1p(self.growth * (risen + to_fall - 1))

    def inverse(self, u: Array) -> Array:
        """Undo `forward`."""
        length = self.end - self.start
        stretched = (u - self.start) / length
        half = 1 + self.growth / 2  # what the way from the start to the end is stretched to

        def unstretched(part: Array) -> Array:
            part = np.clip(part, 0, half)
            return 2 * part / (1 + np.sqrt(1 + 2 * self.growth * part))

        risen = unstretched(stretched)
        to_fall = unstretched(2 * half - stretched)
        return u - length * self.growth * (risen * risen + 1 - to_fall * to_fall) / 2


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
            near = np.where(distance <= TOUCHING, margin / abs(reach), np.minimum(distance, 1))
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
        """Undo `forward`: return y in the user's units, in float64. z may be on a device."""
        w = z.astype(np.float64, copy=False)
        for step in self.taper, self.skew:
            if step:
                w = step.inverse(w)
        offset = w * self.scale
        y = self.centre + offset
        for bound, reach, _ in self.bounds:
            depth = 1 - (offset - (bound - self.centre)) / reach  # into the bend, in reaches
            root = 1 / (1 + np.maximum(depth, 0) / _POWER)  # δ^(1/4)
            y = np.where(depth > 0, bound + reach * np.square(np.square(root)), y)
        return y
