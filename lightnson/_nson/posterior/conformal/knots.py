"""A quantile function on the scale of normal scores, which goes on beyond the particles.

The score of a value y is s = Φ⁻¹(F(y)), so that it is standard normal where the model is right.
F itself is 0 or 1 for all that lies beyond the particles, and a badly fitted model's rows would
then tie. So y is linear in s between a few knots, and goes on along a line outside them.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array

_OUTERMOST = 3.0  # of 4,096 particles, five lie beyond it
_STEP = 0.25
_SCORES = np.arange(-_OUTERMOST, _OUTERMOST + _STEP, _STEP)
LEVELS = np.array([NormalDist().cdf(score) for score in _SCORES])
_LEAST_SLOPE = 1e-9  # in `unit`s, for a distribution whose particles all round to one value


class Knots(NamedTuple):
    """Many distributions of one number each."""

    quantiles: Array  # (..., len(LEVELS))
    unit: Array | float  # the numbers' order of magnitude; it broadcasts against (...)

    @property
    def median(self) -> Array:
        """The value (...) of the score 0."""
        return self.quantiles[..., len(LEVELS) // 2]

    @property
    def _outer_slope(self) -> Array:
        """dy/ds outside the knots. It is the mean slope, since the last piece's is noisy."""
        spread = self.quantiles[..., -1] - self.quantiles[..., 0]
        return np.maximum(spread / (2 * _OUTERMOST), _LEAST_SLOPE * self.unit)

    def _piece(self, index: Array) -> tuple[Array, Array]:
        """Return where each distribution's piece of this index (...) starts, and its rise."""
        ends = np.take_along_axis(self.quantiles, index[..., None] + np.arange(2), axis=-1)
        return ends[..., 0], ends[..., 1] - ends[..., 0]

    def score(self, y: Array) -> Array:
        """Return the score (...) nearest to 0 whose `value` is y (...). NaN gives NaN."""
        inside = np.clip(y, self.quantiles[..., 0], self.quantiles[..., -1])
        index = (self.quantiles[..., 1:-1] < inside[..., None]).sum(axis=-1)
        start, rise = self._piece(index)
        least = _SCORES[index] + _STEP * (inside - start) / np.where(rise > 0, rise, 1)
        # A value with a probability of its own is that of several knots.
        n_reached = (self.quantiles <= inside[..., None]).sum(axis=-1)
        greatest = np.maximum(least, _SCORES[n_reached - 1])
        score = np.where(
            y < inside, least, np.where(y > inside, greatest, np.clip(0, least, greatest))
        )
        with np.errstate(over="ignore"):
            return score + (y - inside) / self._outer_slope

    def value(self, score: Array) -> Array:
        """Return the values (...) that have these scores, which broadcast against them."""
        score = np.broadcast_to(score, self.quantiles.shape[:-1])
        inside = np.clip(score, -_OUTERMOST, _OUTERMOST)
        index = np.searchsorted(_SCORES[1:-1], inside)
        start, rise = self._piece(index)
        share = (inside - _SCORES[index]) / _STEP
        with np.errstate(over="ignore"):
            return start + rise * share + (score - inside) * self._outer_slope
