"""The curves by which real outputs go from the model's units, z, back to the user's."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .arrays import Array

# Columns of `Curves.table`. From KNOTS on, it has each knot's z, w and slope.
CENTRE, SCALE, LOWEST, HIGHEST, N_KNOTS, KNOTS = range(6)
_ROUNDING = 1e-11
_INDEX_STEPS = 2_048


class Spline(NamedTuple):
    """An increasing curve through some knots, with a continuous slope, and straight beyond them.

    Between two knots w is a ratio of quadratics in z (Gregory and Delbourgo, 1982), so both
    directions have a closed form.
    """

    z: list[float]
    w: list[float]
    slopes: list[float]  # dw/dz

    @classmethod
    def through(cls, w: Array, z: Array) -> "Spline":
        """Return the spline whose log slopes at the knots lie in line with its secants'.

        A knot that does not rise above those before it, beyond rounding, is left out.
        """
        both = np.array([w, z])
        highest = np.maximum.accumulate(both, axis=1)[:, :-1]
        rises = both[:, 1:] > highest + _ROUNDING * (1 + np.abs(highest))
        w, z = both[:, np.append(True, rises.all(axis=0))]
        log_secants = np.log(np.diff(w) / np.diff(z))
        slopes = np.exp(np.interp(z, (z[:-1] + z[1:]) / 2, log_secants))
        return cls(z.tolist(), w.tolist(), slopes.tolist())

    @property
    def is_increasing(self) -> bool:
        """Whether the fields make a valid spline."""
        counted = len(self.z) == len(self.w) == len(self.slopes) > 1
        return counted and min(*np.diff(self.z), *np.diff(self.w), *self.slopes) > 0

    def _pieces(self, knots: list[float], at: Array) -> Array:
        """Return z and w where each point's piece starts, its two sizes, and its two slopes.

        Those slopes are in units of the piece's secant.
        """
        z, w, slopes = np.array(self)
        secants = np.diff(w) / np.diff(z)
        each = [z[:-1], w[:-1], np.diff(z), np.diff(w), slopes[:-1] / secants, slopes[1:] / secants]
        return np.take(each, np.searchsorted(knots[1:-1], at), axis=1)

    def forward(self, w: Array) -> tuple[Array, Array]:
        """Return z and log dz/dw."""
        z0, w0, width, height, left, right = self._pieces(self.w, w)
        inside = np.clip(w, self.w[0], self.w[-1])
        risen = (inside - w0) / height
        bend = left + right - 2
        b = left - risen * bend
        t = 2 * risen / (b + np.sqrt(b * b + 4 * (1 - b) * risen))
        both = t * (1 - t)
        slope = (right * t * t + 2 * both + left * (1 - t) ** 2) / (1 + bend * both) ** 2
        slope = slope * height / width
        return z0 + width * t + (w - inside) / slope, -np.log(slope)

    def inverse(self, z: Array) -> Array:
        """Return w."""
        z0, w0, width, height, left, right = self._pieces(self.z, z)
        inside = np.clip(z, self.z[0], self.z[-1])
        t = (inside - z0) / width
        both = t * (1 - t)
        risen = (t * t + left * both) / (1 + (left + right - 2) * both)
        return w0 + height * (risen + np.where(z < inside, left, right) * (z - inside) / width)


class Curve(NamedTuple):
    """Undoes a spline, scales, shifts and clips."""

    centre: float = 0.0
    scale: float = 1.0
    support: tuple[float, float] = -math.inf, math.inf
    spline: Spline | None = None

    def unbent(self, z: Array) -> Array:
        """Return (y - centre) / scale in float64, before it is clipped."""
        z = z.astype(np.float64, copy=False)
        return self.spline.inverse(z) if self.spline else z


class Curves:
    """A curve for each output, and all of them as compiled code reads them."""

    def __init__(self, each: Sequence[Curve]) -> None:
        self.each = each
        knots = [np.transpose(curve.spline or []).ravel() for curve in each]
        self.table = np.zeros((len(each), KNOTS + max(map(len, knots))))
        for row, (centre, scale, support, _), own in zip(self.table, each, knots, strict=True):
            row[: KNOTS + len(own)] = [centre, scale, *support, len(own) // 3, *own]

    @cached_property
    def index(self) -> Array:
        """For even steps from each spline's first knot to its last, the knot before the step."""
        index = np.zeros((len(self.each), _INDEX_STEPS + 1), np.int32)
        for row, curve in zip(index, self.each, strict=True):
            if curve.spline:
                z = curve.spline.z
                row[:] = np.searchsorted(z[1:-1], np.linspace(z[0], z[-1], len(row)))
        return index
