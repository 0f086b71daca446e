"""The curves by which real outputs go from the model's units back to the user's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .arrays import Array

# Columns of `Curves.table`. A skew's centre and width are part of CENTRE and SCALE.
CENTRE, SCALE, LOWEST, HIGHEST = range(4)
SKEW_SCALE, SKEW_SHIFT, SKEW_LOW, SKEW_HIGH = range(4, 8)  # the first is 0 without a skew
TAPER_START, TAPER_LENGTH, TAPER_GROWTH = range(8, 11)  # the second is 0 without a taper
CURVE_SIZE = 11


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

    @property
    def bent_ends(self) -> tuple[float, float]:
        """The asinh at `low` and at `high`."""
        low, high = (math.asinh((end - self.centre) / self.width) for end in (self.low, self.high))
        return low, high

    def inverse(self, z: Array) -> Array:
        """Undo `forward`."""
        bent = z * self.scale + self.shift
        inside = np.clip(bent, *self.bent_ends)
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


class Curve(NamedTuple):
    """Undoes a taper and a skew, scales, shifts and clips."""

    centre: float = 0.0
    scale: float = 1.0
    support: tuple[float, float] = -math.inf, math.inf
    skew: Skew | None = None
    taper: Taper | None = None

    def unbent(self, z: Array) -> Array:
        """Return (y - centre) / scale in float64, before it is clipped."""
        w = z.astype(np.float64, copy=False)
        for step in self.taper, self.skew:
            if step:
                w = step.inverse(w)
        return w

    def row(self) -> list[float]:
        """Return its row of `Curves.table`."""
        centre, scale, support, skew, taper = self
        bend = [0.0] * 4
        if skew:
            centre += scale * skew.centre
            scale *= skew.width
            bend = [skew.scale, skew.shift, *skew.bent_ends]
        tail = [taper.start, taper.end - taper.start, taper.growth] if taper else [0.0] * 3
        return [centre, scale, *support, *bend, *tail]


class Curves:
    """A curve for each output, and all of them as compiled code reads them."""

    def __init__(self, each: Sequence[Curve]) -> None:
        self.each = each
        self.table = np.array([curve.row() for curve in each], np.float64)
