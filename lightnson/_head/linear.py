"""Robust linear fits, from which training starts."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightnson._outputs.base import FLOOR
from lightnson._tables.scaling import quantile
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.nn._features import Features

_DEGREES = 3.0  # of the Student-t likelihood behind the reweighting
_RIDGE_ROUNDS = 6
_WHITENING_ROUNDS = 3
_IMPUTING_ROUNDS = 40
_MOST_FEATURES = 600  # the cost is cubic in them; the network still sees those that are left out
_STACKED_CELLS = 1 << 20  # of the designs that are fitted at once, which spares calls from Python
_LEAST_SCALE = FLOOR / 100
# The median and the last decile of |u|, for a standard Gaussian.
_GAUSSIAN_MEDIAN = 0.6745
_GAUSSIAN_LAST_DECILE = 1.645
# Standardised outputs are clipped to these sizes, where the fit is not robust by itself.
_SCREENING_CLIP = 5
_IMPUTING_CLIP = 10


class Regression(NamedTuple):
    """A target, and the regressors that it has beside the features which all share."""

    target: Array  # (n,)
    own: Array  # (n, E), which have a penalty of their own and are never screened out

    @classmethod
    def plain(cls, target: Array) -> "Regression":
        """Return that on the shared features alone."""
        return cls(target, np.empty((len(target), 0)))


class LinearFit(NamedTuple):
    """target ≈ [design, own] @ slopes + intercept."""

    slopes: Array
    intercept: float
    residuals: Array
    scale: float  # of the residuals that new rows would have


def deviation(residuals: Array) -> Array:
    """Return each column's deviation, which a second mode moves but rare jumps do not."""
    last_decile = quantile(np.abs(residuals.T), 0.9)
    return np.maximum(last_decile / _GAUSSIAN_LAST_DECILE, _LEAST_SCALE)


def feature_groups(features: Features) -> Array:
    """Label the features by kind, from 1. Each kind gets a ridge penalty of its own."""
    n_numbers = features.n_graded + len(features.plain)
    sizes = n_numbers, len(features.flagged), len(features.ramped), len(features.matched)
    return np.repeat([1, 2, 3, 4], sizes)


def _screen(design: Array, target: Array) -> Array:
    """Return which features correlate with the target more than chance would."""
    centred = np.clip(target - np.median(target), -_SCREENING_CLIP, _SCREENING_CLIP)
    centred -= centred.mean()
    by_chance = np.maximum(design.std(axis=0) * np.linalg.norm(centred), 1e-12)
    strength = np.abs(centred @ design) / by_chance
    largest_by_chance = np.sqrt(2 * np.log(len(strength)))  # among this many standard Gaussians
    return strength > max(largest_by_chance, np.sort(strength)[-_MOST_FEATURES // 2])


def _fit_stack(
    design: Array, groups: Array, weights: Array, regressions: Sequence[Regression]
) -> list[LinearFit]:
    """Fit some regressions that have equally many regressors."""
    n = float(weights.sum())
    groups = np.append(groups, np.zeros(regressions[0].own.shape[1], int))
    size = len(groups)
    # Each has its regressors, its target and ones, so that one product gives all the moments.
    stack = np.ones((len(regressions), size + 2, len(design)))
    stack[:, : design.shape[1]] = design.T
    stack[:, design.shape[1] : size] = [each.own.T for each in regressions]
    stack[:, size] = targets = np.array([each.target for each in regressions])
    weighted = np.empty_like(stack)

    membership = (groups[:, None] == np.unique(groups)).astype(float)
    many_rows = n > 2 * size
    least_penalty = 1e-9 * n if many_rows else 0.1
    penalty = np.full((len(stack), size), 1.0 if many_rows else 10.0)
    residuals = targets - quantile(targets, 0.5)[:, None]
    for _ in range(_RIDGE_ROUNDS):
        threads.checkpoint()
        # Under a Student-t likelihood, a row counts for less the larger its residual is.
        scale = np.maximum(quantile(np.abs(residuals), 0.5) / _GAUSSIAN_MEDIAN, _LEAST_SCALE)
        row_weights = weights * (_DEGREES + 1) / (_DEGREES + (residuals / scale[:, None]) ** 2)

        np.multiply(stack, np.sqrt(row_weights)[:, None], out=weighted)
        moments = weighted @ weighted.mT
        means = moments[:, -1] / moments[:, -1, -1:]
        moments -= means[..., None] * moments[:, -1:]  # now they are central
        np.einsum("bii->bi", moments)[:, :size] += penalty
        inverse = np.linalg.inv(moments[:, :size, :size])
        slopes = (inverse @ moments[:, :size, size, None])[..., 0]
        intercepts = means[:, size] - np.vecdot(means[:, :size], slopes)
        residuals = targets - (slopes[:, None] @ stack[:, :size])[:, 0] - intercepts[:, None]

        # MacKay's update is λ = γ σ² / |slopes|², where γ counts the slopes that the data fix.
        determined = 1 - penalty * np.einsum("bii->bi", inverse)
        degrees_left = np.maximum(n - 1 - determined.sum(axis=1), 0.5)
        noise_variance = np.vecdot(row_weights, residuals**2) / degrees_left
        best = determined @ membership * noise_variance[:, None] / (slopes**2 @ membership + 1e-12)
        penalty = np.clip(best, least_penalty, 1e3 * n) @ membership.T
    scales = deviation(residuals.T) * n / degrees_left
    return list(map(LinearFit, slopes, intercepts.tolist(), residuals, scales.tolist()))


def _fit_screened(design: Array, groups: Array, weights: Array, one: Regression) -> LinearFit:
    kept = _screen(design, one.target)
    (fit,) = _fit_stack(design[:, kept], groups[kept], weights, [one])
    slopes = np.zeros(len(groups) + one.own.shape[1])
    slopes[np.append(kept, np.ones(one.own.shape[1], bool))] = fit.slopes
    return fit._replace(slopes=slopes)


def robust_ridge(
    design: Array,
    groups: Array,
    weights: Array,
    regressions: Sequence[Regression],
    n_threads: int = 1,
) -> list[LinearFit]:
    """Fit by reweighted least squares, with each group's penalty set by the evidence (MacKay).

    Args:
        design: The shared features (n, F).
        groups: A label for each of them (F,), from 1.
        weights: What each row is worth (n,), where an independent one is worth 1.
        regressions: What is to be fitted.
        n_threads: How many threads may share the work.
    """
    if len(groups) > _MOST_FEATURES:
        return threads.run(
            lambda one: _fit_screened(design, groups, weights, one), regressions, n_threads
        )
    widths = np.array([each.own.shape[1] for each in regressions])
    stacks = []
    for width in np.unique(widths):
        alike = np.flatnonzero(widths == width).tolist()
        step = max(_STACKED_CELLS // (len(design) * (len(groups) + width + 2)), 1)
        stacks += [alike[start : start + step] for start in range(0, len(alike), step)]
    fits: dict[int, LinearFit] = {}

    def fit(places: list[int]) -> None:
        found = _fit_stack(design, groups, weights, [regressions[i] for i in places])
        fits.update(zip(places, found, strict=True))

    threads.run(fit, stacks, n_threads)
    return [fits[i] for i in range(len(regressions))]


def ridge_solver(design: Array) -> Array:
    """Return the matrix that takes targets to their slopes, under a light ridge penalty."""
    n_rows, n_features = design.shape
    if n_features <= n_rows:
        return np.linalg.solve(design.T @ design + np.eye(n_features), design.T)
    # More features than rows would fit anything, so the penalty grows with them.
    return np.linalg.solve(design @ design.T + n_features * np.eye(n_rows), design).T


def whitening(residuals: Array) -> Array:
    """Return a lower-triangular matrix that makes these columns uncorrelated and of unit size."""
    n_rows, n_dims = residuals.shape
    # With fewer than about two rows for each column, the covariance is drawn to the identity.
    shrinkage = max(1e-6, (n_dims + 1 - n_rows / 2) / n_rows)
    matrix = np.diag(1 / deviation(residuals))
    for _ in range(_WHITENING_ROUNDS):  # of EM, for the scatter matrix of a Student-t
        white = residuals @ matrix.T
        row_weights = (_DEGREES + n_dims) / (_DEGREES + (white**2).sum(axis=1))
        covariance = (white.T * row_weights) @ white / n_rows + np.eye(n_dims) * shrinkage
        matrix = np.linalg.solve(np.linalg.cholesky(covariance), matrix)
    return np.tril(matrix / deviation(residuals @ matrix.T)[:, None])


def impute(design: Array, z: Array, rng: "np.random.Generator") -> Array:
    """Return z (n, D) with its NaNs drawn from a linear Gaussian model, by stochastic EM.

    This serves only to choose a graph and a start; training integrates missing values out.
    """
    missing = np.isnan(z)
    if not missing.any():
        return z
    design = np.column_stack([design, np.ones(len(z))])
    solver = ridge_solver(design)
    filled = np.where(
        missing, rng.normal(size=z.shape), np.clip(z, -_IMPUTING_CLIP, _IMPUTING_CLIP)
    )
    for _ in range(_IMPUTING_ROUNDS):
        fitted = design @ (solver @ filled)
        residuals = filled - fitted
        covariance = residuals.T @ residuals / len(z)
        precision = np.linalg.inv(covariance + np.eye(z.shape[1]) * z.shape[1] / len(z) ** 2)
        # A Gibbs sweep draws each missing residual given the others in its row.
        for j in np.flatnonzero(missing.any(axis=0)):
            rows = missing[:, j]
            noise = rng.normal(size=rows.sum()) / np.sqrt(precision[j, j])
            residuals[rows, j] += noise - residuals[rows] @ precision[j] / precision[j, j]
        filled = fitted + residuals
    return np.where(missing, filled, z)
