"""Proper scores of each row's distribution against its true outputs: CRPS and energy score."""

from collections.abc import Sequence

import numpy as np

from lightnson._nson.inference.cloud import Cloud
from lightnson._nson.inference.exact_crps import exact_crps
from lightnson.backends.arrays import Array

from .kinds import Kinds
from .query import Query
from .summaries import from_clouds, summarise

# Each point is paired with so many others. The pairing's error falls as 1 / √(partners · points),
# and is then about 0.005 standard deviations in the smallest default cloud.
_PARTNERS = 4


def crps(query: Query, columns: Sequence[int], y: Array) -> Array:
    """Return E|Y - y| - E|Y - Y'| / 2 for each cell of y (n, columns)."""
    kinds = Kinds.of(query, columns)
    return summarise(
        query,
        np.empty(y.shape),
        columns,
        lambda marginal, rows, i: exact_crps(marginal, y[rows, i]),
        lambda rows, cloud: kinds.crps(cloud, y[rows]),
        ordered=True,
    )


def energy_score(query: Query, columns: Sequence[int], y: Array, scale: Array) -> Array:
    """Return E‖Y - y‖ - E‖Y - Y'‖ / 2 for each row of y (n, columns), in units of `scale`."""
    if len(columns) == 1:
        return crps(query, columns, y)[:, 0] / scale

    def of_cloud(rows: Array, cloud: Cloud) -> Array:
        return cloud_energy_score(
            Kinds.of(query, columns), cloud, y[rows], scale, query.points.seed
        )

    rows = np.flatnonzero(~np.isnan(y).all(axis=1))
    return from_clouds(query, np.full(len(y), np.nan), columns, of_cloud, rows)


def _mean_length(vectors: Array) -> Array:
    """Return the mean Euclidean length of vectors (..., D, M)."""
    return np.sqrt(np.square(vectors).sum(axis=-2)).mean(axis=-1)


def cloud_energy_score(kinds: Kinds, cloud: Cloud, y: Array, scale: Array, seed: int) -> Array:
    """Return a cloud's energy score over the outputs that y (..., D) has.

    Neighbours in a Sobol sequence avoid each other, so pairs of them would lie too far apart.
    The points are shuffled first, in an order that `seed` fixes.
    """
    points = cloud.values
    size = points.shape[-1]
    factors = np.where(np.isnan(y), 0.0, 1 / scale)
    if cloud.weights is not None:  # a pair's weight would be a product, and far more uneven
        spans = (points.max(axis=-1) - points.min(axis=-1)) * np.asarray(factors, like=points)
        widest = np.argsort(spans, axis=-1)[..., -1:, None]
        points = cloud.thinned(size, np.take_along_axis(points, widest, axis=-2)[..., 0, :])
    order = np.asarray(np.random.default_rng(seed).permutation(size), like=points)
    points = points[..., order]
    errors = kinds.differences(points, np.asarray(np.nan_to_num(y)[..., None], like=points))
    factors = np.asarray(factors[..., None], like=points)
    errors *= factors
    # In units of the largest error, no square overflows or vanishes.
    unit = np.maximum(np.abs(errors).max(axis=(-2, -1)), np.finfo(np.float64).tiny)
    errors /= unit[..., None, None]

    ring = np.concatenate([points, points[..., :_PARTNERS]], axis=-1)
    pairs = (kinds.differences(points, ring[..., s : s + size]) for s in range(1, _PARTNERS + 1))
    apart = sum(_mean_length(pair * factors / unit[..., None, None]) for pair in pairs)
    # Of all pairs, one in `size` is a point with itself.
    spread = apart / _PARTNERS * (1 - 1 / size)
    return unit * (_mean_length(errors) - spread / 2)
