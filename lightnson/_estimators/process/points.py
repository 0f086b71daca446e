"""Inducing points, which stand for the training rows, and a regression on them.

Each point is a random blend of several neighbouring rows, so no row can be read off it.
"""

from typing import NamedTuple

import numpy as np

from lightnson._tables.scaling import MANY_ROWS
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.similarity import distances

from .covariance import Covariance, Observations, Scaled

_CONCENTRATION = 4  # of the Dirichlet from which a blend's shares are drawn
_MOST_NEIGHBOURS = 8_000  # rows among which they are sought
_ROWS_AT_ONCE = 256
_NEGLIGIBLE = 0.01  # a point is left out if the others explain all but this share of the noise
_JITTER = 1e-9  # as a share of the largest prior variance
_SHARE_LEFT = 0.2  # of the variance that the points leave unexplained, which counts as noise
_LADDER = 1 / 16, 1 / 8, 1 / 4, 1 / 2, 1  # the shares of the points that are tried
_CHEAP_WORK = 5e9  # rows × points²; beyond it, fewer points are tried first
_GOOD_ENOUGH = 1.003  # times the least error


def cross(covariance: Covariance, rows: Scaled, points: Scaled) -> Array:
    """Return the covariance (rows, points), in pieces that stay in the cache."""
    result = np.empty((len(rows.linear), len(points.linear)))
    for start in range(0, len(result), 32):
        threads.checkpoint()
        part = slice(start, start + 32)
        result[part] = covariance.between(rows.take(part), points)
    return result


def _blends(
    covariance: Covariance, rows: Observations, count: int, rng: "np.random.Generator"
) -> Array:
    rows = rows.take(rng.permutation(len(rows.views))[:_MOST_NEIGHBOURS])
    # The copies within a group count once, or a blend of them would be that row.
    keys = rows.views @ rng.normal(size=rows.views.shape[1]) + rows.groups * np.pi
    views = rows.views[np.sort(np.unique(keys.round(9), return_index=True)[1])]
    smooth, rough, linear = covariance.scaled(views)
    sizes = np.sqrt(covariance.variances)
    places = np.hstack([sizes[0] * smooth, sizes[1] * rough, linear])
    n_blended = min(MANY_ROWS, len(views))
    neighbours = []
    for seeds in np.array_split(places[:count], -(-count // _ROWS_AT_ONCE)):
        neighbours += list(
            distances(seeds, places).argpartition(n_blended - 1)[:, :n_blended].copy()
        )
    chosen = np.resize(neighbours, (count, n_blended))
    shares = rng.dirichlet([_CONCENTRATION] * n_blended, count)
    return sum(views[chosen[:, i]] * shares[:, [i]] for i in range(n_blended))


def choose_points(
    covariance: Covariance, rows: Observations, count: int, rng: "np.random.Generator"
) -> tuple[Array, Array]:
    """Return up to so many points, and the Cholesky factor of their covariance.

    Each is the blend that those before it explain least, so the first few cover all the rows.
    """
    from scipy.linalg import lapack

    blends = _blends(covariance, rows, count, rng).astype(np.float32)
    scaled = covariance.scaled(blends.astype(np.float64))
    matrix = cross(covariance, scaled, scaled)
    least = max(_NEGLIGIBLE * covariance.variances[2], _JITTER * matrix.max())
    factor, order, rank, _ = lapack.dpstrf(matrix.T, min(least, 0.5), True, overwrite_a=True)
    return blends[order[:rank] - 1], np.tril(factor[:rank, :rank])


def _left_out(hat: Array, residuals: Array, groups: Array) -> Array:
    """Return each row's residuals had its group been left out, for a smoother hat @ hat.T."""
    sizes = np.bincount(groups)[groups]
    result = residuals / np.maximum(1 - np.vecdot(hat, hat), 1e-12)[:, None]
    order = np.argsort(groups, kind="stable")
    for size in np.unique(sizes[sizes > 1]).tolist():
        rows = order[sizes[order] == size].reshape(-1, size)
        own, errors = hat[rows], residuals[rows]
        if size <= hat.shape[1]:
            result[rows] = np.linalg.solve((1 + 1e-12) * np.eye(size) - own @ own.mT, errors)
        else:  # the same by Woodbury's identity
            inner = (1 + 1e-12) * np.eye(hat.shape[1]) - own.mT @ own
            result[rows] = errors + own @ np.linalg.solve(inner, own.mT @ errors)
    return result


class Smoother(NamedTuple):
    """A process's mean, which is its covariance with some points times their weights."""

    points: Array  # (M, V)
    weights: Array  # (M, T)
    left_out: Array  # (n, T) its mean in each row that it has learned from, without that group


def regress(
    covariance: Covariance, rows: Observations, noise: Array, count: int, rng: "np.random.Generator"
) -> Smoother:
    """Fit the targets, for rows of this noise, on as few of so many points as do as well as all."""
    if len(noise) * count**2 > _CHEAP_WORK:
        trial = _regress(covariance, rows, noise, count // 3, rng)
        if len(trial.points) <= count // 6:
            return trial
    return _regress(covariance, rows, noise, count, rng)


def _regress(
    covariance: Covariance, rows: Observations, noise: Array, count: int, rng: "np.random.Generator"
) -> Smoother:
    from scipy.linalg import blas, solve_triangular

    def whitened(matrix: Array, factor: Array) -> Array:
        """Return matrix @ inv(factor).T, in the same memory."""
        return blas.dtrsm(1, factor.T, matrix.T, trans_a=True, overwrite_b=True).T

    points, root = choose_points(covariance, rows, count, rng)
    scaled = covariance.scaled(rows.views)
    features = whitened(cross(covariance, scaled, covariance.scaled(points.astype(float))), root)
    unexplained = np.maximum(covariance.prior(scaled) - np.vecdot(features, features), 0)
    deviations = np.sqrt(noise + _SHARE_LEFT * unexplained + _JITTER * root[0, 0] ** 2)[:, None]
    features /= deviations
    factor = np.linalg.cholesky(features.T @ features + np.eye(len(points)))
    # Both factors are triangular, so the first m columns serve the first m points.
    hat = whitened(features, factor)
    targets = rows.targets / deviations
    slopes = hat.T @ targets
    errors = {
        m: deviations * _left_out(hat[:, :m], targets - hat[:, :m] @ slopes[:m], rows.groups)
        for m in np.ceil(np.multiply(_LADDER, len(points))).astype(int).tolist()
    }
    sizes = {m: np.log(np.abs(each).mean(axis=0) + 1e-9).mean() for m, each in errors.items()}
    m = min(m for m, size in sizes.items() if size <= min(sizes.values()) + np.log(_GOOD_ENOUGH))
    weights = slopes[:m]
    for triangle in factor, root:
        weights = solve_triangular(triangle[:m, :m].T, weights)
    return Smoother(points[:m], weights, rows.targets - errors[m])
