"""A numeric input: its scale and its range."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array

from .scaling import bulk_reach, location_and_scale

LINEAR_REACH = 4.0  # deviations; beyond them a number grows by its logarithm
_FARTHEST = 1e6  # times the range; so far out, a greater distance changes nothing
_MOST_DEVIATIONS = 1e30  # a logarithmic view divides by as little as 1e-6, and must fit float32
# An outlier lies this many times farther out than all but this share of a column's values.
_OUTLIER_GAP = 4
_OUTLIER_SHARE = 0.005
_LEAST_MARKED_ROWS = 20  # a network takes fewer for noise, and follows the others' trend there
# A tail's length is the distance that its last few values cover. New rows from the same source
# seldom go one such length beyond the range, and hardly ever several.
_TAIL_VALUES = 5
_FAR_TAILS = 6
_FAR_HEAVY_TAILS = 3
_MOST_LOG_FACTOR = 4  # fifty times the largest value is far in any column
_FAR_SHARE = 0.7  # of the range: the least distance that counts as far
_NEARLY_A_ROW = 0.95
_FEW_ROWS = 20  # the range of so few says little, so far is twice as far


def compress(z: Array) -> Array:
    """Return standardised values in compact units, whose tails are logarithmic."""
    inside = np.minimum(np.maximum(z, -LINEAR_REACH), LINEAR_REACH)
    return inside + np.arcsinh(z - inside)


def decompress(x: Array) -> Array:
    """Undo `compress`."""
    inside = np.minimum(np.maximum(x, -LINEAR_REACH), LINEAR_REACH)
    return inside + np.sinh(x - inside)


def standardised(values: Array, centre: Array, scale: Array, limit: Array) -> Array:
    """Return values in deviations, of at most `limit`."""
    with np.errstate(over="ignore"):
        return np.clip((values - centre) / scale, -limit, limit)


def _upper_ends(x: Array) -> tuple[float, float]:
    """Return the near and the far end above compact values."""
    tail = np.sort(x)[-_TAIL_VALUES:]
    top = decompress(tail[-1])
    length = np.ptp(decompress(tail))
    least_margin = _FAR_SHARE * np.ptp(decompress(x)) * (1 + _FEW_ROWS / len(x))
    near = max(compress(top + length), tail[-1])  # whatever the rounding
    far = compress(top + max(_FAR_TAILS * length, least_margin))
    # A heavy tail goes on by factors, which are distances in compact units.
    log_factor = min(_FAR_HEAVY_TAILS * np.ptp(tail), _MOST_LOG_FACTOR)
    return float(near), float(max(far, tail[-1] + log_factor))


class Span(NamedTuple):
    """Where training saw a number, in compact units. Outliers do not count."""

    far_low: float  # a value beyond the far ends is reported as extrapolated
    low: float  # from the near ends on, answers begin to widen
    high: float
    far_high: float


def _is_outlier(z: Array) -> Array:
    return np.abs(z) > bulk_reach(z, _OUTLIER_GAP, _OUTLIER_SHARE)


def _without_markers(values: Array) -> Array:
    """Return a column's known values but for its markers, however many rows those fill."""
    distinct, counts = np.unique(values, return_counts=True)
    centre, scale = location_and_scale(distinct)
    apart = _is_outlier(standardised(distinct, centre, scale or 1, _MOST_DEVIATIONS))
    return values[~np.isin(values, distinct[apart & (counts >= _LEAST_MARKED_ROWS)])]


def fit_span(x: Array) -> tuple[Span, list[float]]:
    """Return the span of compact values, and their markers.

    A marker, such as 9999 for "unknown", lies as far out as an outlier, but fills enough rows to
    be learned. It is familiar itself, but the values between it and the rest are not.
    """
    x = x[~_is_outlier(decompress(x))]
    distinct, counts = np.unique(x, return_counts=True)
    apart = _is_outlier(decompress(distinct))
    markers = distinct[apart & (counts >= _LEAST_MARKED_ROWS)]
    x = x[~np.isin(x, distinct[apart])]
    low, far_low = _upper_ends(-x)
    high, far_high = _upper_ends(x)
    return Span(-far_low, -low, high, far_high), markers.tolist()


def as_drawn(values: Array, weights: Array) -> Array:
    """Return a column's known values, with light rows once for each row that they add up to."""
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]  # NaN is sorted last
    if not len(order):  # only the centre is known
        return np.zeros(1)
    values = values[order].astype(np.float64)
    counts = np.minimum(weights[order], 1)
    totals = np.cumsum(counts) / min(counts.sum(), 1)
    drawn = np.diff(np.floor(totals + 0.5), prepend=0) > 0
    # Each end lies where the rows from there on make up about a whole one.
    ends = values[np.searchsorted(totals, [_NEARLY_A_ROW, totals[-1] - _NEARLY_A_ROW])]
    return np.clip(values[drawn], *ends)


@dataclass(frozen=True)
class Number:
    """A numeric column."""

    centre: float
    scale: float  # 0 for a constant
    limit: float  # in deviations; values beyond it count as lying there
    # The rest is in compact units, and comes from the rows that train.
    span: Span | None = None  # None for the phase of a date, and in models of 0.1.0
    markers: list[float] = field(default_factory=list)  # familiar values beyond the span

    @classmethod
    def fit(cls, values: Array, cyclic: bool = False) -> "Number":
        """Find the scale of a column of float64. A `cyclic` one has no trend to extrapolate."""
        known = values[~np.isnan(values)]
        centre, scale = location_and_scale(_without_markers(known)) if len(known) else (0.0, 0.0)
        if not scale:
            return cls(centre, 0.0, 0.0)
        z = standardised(known, centre, scale, _MOST_DEVIATIONS)
        reach = bulk_reach(z, _OUTLIER_GAP, _OUTLIER_SHARE)
        return cls(centre, scale, min((2 if cyclic else _FARTHEST) * reach, _MOST_DEVIATIONS))
