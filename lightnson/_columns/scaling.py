"""Location, scale and range, measured so that outliers and ties cannot spoil them."""

import numpy as np

from lightnson.backends.arrays import Array


def location_and_scale(values: Array) -> tuple[float, float]:
    """Return the median and a robust deviation. That is 0 only for a constant, up to rounding."""
    low, centre, high = np.quantile(values, [0.1, 0.5, 0.9])
    distances = np.abs(values - centre)
    distances = distances[distances > 4 * np.spacing(abs(centre))]
    if not len(distances):
        return float(centre), 0.0
    # The typical distance of the values that differ: it stands in where ties empty the
    # range between the deciles, and caps it where a few rows are enough to stretch it.
    typical = float(np.median(distances))
    deviation = float(high - low) / 2.563  # the standard deviation, for a Gaussian
    return float(centre), min(max(deviation, 0.5 * typical), 8 * typical)


def bulk_reach(z: Array, gap: float, share: float) -> float:
    """Return the largest |z| that is no outlier, for standardised values.

    Outliers are at most this `share` of the values, or three, and lie `gap` times farther out
    than all the others.
    """
    far = np.maximum(np.sort(np.abs(z)), 2.0)
    most = min(max(3, int(share * len(z))), len(z) // 5)
    tail = far[len(z) - most - 1 :]
    jumps = np.flatnonzero(tail[1:] / gap > tail[:-1])
    return float(tail[jumps[0]] if len(jumps) else far[-1])
