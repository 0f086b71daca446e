"""Location, scale and range, measured so that outliers and ties cannot spoil them."""

import numpy as np

from lightnson.backends.arrays import Array

MANY_ROWS = 5  # a value in so many rows is the data's; in fewer, it is only those rows' own
_GAUSSIAN_DECILE_RANGE = 2.563  # from the first decile to the last, in standard deviations
_ROUNDING_ULPS = 4  # a value this few floats from the median counts as equal to it
_NEVER_OUTLYING = 2.0  # in deviations; a gap nearer to the centre than this marks no outlier


def quantile(values: Array, level: Array | float) -> Array:
    """Return `np.quantile` along the last axis, which has no NaN, in a tenth of its Python time."""
    ordered = np.sort(values, axis=-1)
    place = level * (ordered.shape[-1] - 1)
    below = ordered[..., np.floor(place).astype(int)]
    above = ordered[..., np.ceil(place).astype(int)]
    return below + (above - below) * (place % 1)


def location_and_scale(values: Array) -> tuple[float, float]:
    """Return the median and a robust deviation. That is 0 only for a constant, up to rounding."""
    low, centre, high = quantile(values, np.array([0.1, 0.5, 0.9]))
    distances = np.abs(values - centre)
    distances = distances[distances > _ROUNDING_ULPS * np.spacing(abs(centre))]
    if not len(distances):
        return float(centre), 0.0
    # The typical distance of the values that differ: it stands in where ties empty the
    # range between the deciles, and caps it where a few rows are enough to stretch it.
    typical = float(quantile(distances, 0.5))
    deviation = float(high - low) / _GAUSSIAN_DECILE_RANGE
    return float(centre), min(max(deviation, 0.5 * typical), 8 * typical)


def blended_median(values: Array) -> float:
    """Return the mean of the few middle values, which gives no single row away."""
    n_outer = max((len(values) - MANY_ROWS) // 2, len(values) // 4)
    middle = np.sort(values)[n_outer : len(values) - n_outer]
    return float(middle[0] + np.mean(middle - middle[0]))


def blurred(z: float) -> float:
    """Round a standardised value outwards by up to 4%, so that it gives no single row away."""
    return float(np.sign(z) * 2 ** (np.ceil(16 * np.log2(abs(z) or 1)) / 16))


def bulk_reach(z: Array, gap: float, share: float) -> float:
    """Return the largest |z| that is no outlier, for standardised values.

    Outliers are at most this `share` of the values, or three, and lie `gap` times farther out
    than all the others.
    """
    distances = np.maximum(np.sort(np.abs(z)), _NEVER_OUTLYING)
    most_outliers = min(max(3, int(share * len(z))), len(z) // 5)
    tail = distances[len(z) - most_outliers - 1 :]
    gaps = np.flatnonzero(tail[1:] / gap > tail[:-1])
    return float(tail[gaps[0]] if len(gaps) else distances[-1])
