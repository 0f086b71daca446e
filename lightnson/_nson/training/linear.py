"""Robust linear fits, from which training starts."""

from typing import NamedTuple

import numpy as np

from lightnson._columns.measuring_outputs import FLOOR
from lightnson._networks.features import Features
from lightnson.backends.arrays import Array

_DEGREES = 3.0  # of the Student-t likelihood behind the reweighting
_RIDGE_ROUNDS = 6
_WHITENING_ROUNDS = 3
_IMPUTING_ROUNDS = 40
_MOST_FEATURES = 600  # the cost is cubic in them; the network still sees those that are left out
_LEAST_SCALE = FLOOR / 100
# The median and the last decile of |u|, for a standard Gaussian.
_GAUSSIAN_MEDIAN = 0.6745
_GAUSSIAN_LAST_DECILE = 1.645
# Standardised outputs are clipped to these sizes, where the fit is not robust by itself.
_SCREENING_CLIP = 5
_IMPUTING_CLIP = 10


class LinearFit(NamedTuple):
    """target ≈ design @ slopes + intercept."""

    slopes: Array
    intercept: float
    residuals: Array
    scale: float  # of the residuals that new rows would have


def deviation(residuals: Array) -> Array:
    """Return each column's deviation, which a second mode moves but rare jumps do not."""
    last_decile = np.quantile(np.abs(residuals), 0.9, axis=0)
    return np.maximum(last_decile / _GAUSSIAN_LAST_DECILE, _LEAST_SCALE)


def feature_groups(features: Features) -> Array:
    """Label the features by kind, from 1. Each kind gets a ridge penalty of its own."""
    n_numbers = features.n_graded + len(features.plain)
    sizes = n_numbers, len(features.flagged), len(features.ramped), len(features.matched)
    return np.repeat([1, 2, 3, 4], sizes)


def _screen(design: Array, target: Array, groups: Array) -> Array:
    """Return the columns of group 0, and the features that correlate more than chance would."""
    centred = np.clip(target - np.median(target), -_SCREENING_CLIP, _SCREENING_CLIP)
    centred -= centred.mean()
    by_chance = np.maximum(design.std(axis=0) * np.linalg.norm(centred), 1e-12)
    strength = np.abs(centred @ design) / by_chance
    largest_by_chance = np.sqrt(2 * np.log(len(groups)))  # among this many standard Gaussians
    least = max(largest_by_chance, np.sort(strength)[-_MOST_FEATURES // 2])
    return (groups == 0) | (strength > least)


def robust_ridge(design: Array, target: Array, groups: Array, weights: Array) -> LinearFit:
    """Fit by reweighted least squares, with each group's penalty set by the evidence (MacKay).

    Args:
        design: Features (n, F).
        target: (n,).
        groups: A label for each feature (F,). Those of group 0 are never screened out.
        weights: What each row is worth (n,), where an independent one is worth 1.
    """
    n = float(weights.sum())
    if np.count_nonzero(groups) > _MOST_FEATURES:
        kept = _screen(design, target, groups)
        fit = robust_ridge(design[:, kept], target, groups[kept], weights)
        slopes = np.zeros(len(groups))
        slopes[kept] = fit.slopes
        return fit._replace(slopes=slopes)
    masks = [groups == group for group in np.unique(groups)]
    many_rows = n > 2 * len(groups)
    least_penalty = 1e-9 * n if many_rows else 0.1
    penalty = np.full(len(groups), 1.0 if many_rows else 10.0)
    residuals = target - np.median(target)
    for _ in range(_RIDGE_ROUNDS):
        # Under a Student-t likelihood, a row counts for less the larger its residual is.
        scale = max(float(np.median(np.abs(residuals))) / _GAUSSIAN_MEDIAN, _LEAST_SCALE)
        row_weights = weights * (_DEGREES + 1) / (_DEGREES + (residuals / scale) ** 2)

        design_mean = row_weights @ design / row_weights.sum()
        target_mean = row_weights @ target / row_weights.sum()
        weighted = (design - design_mean) * np.sqrt(row_weights)[:, None]
        inverse = np.linalg.inv(weighted.T @ weighted + np.diag(penalty))
        slopes = inverse @ (weighted.T @ (np.sqrt(row_weights) * (target - target_mean)))
        intercept = float(target_mean - design_mean @ slopes)
        residuals = target - design @ slopes - intercept

        # MacKay's update is λ = γ σ² / |slopes|², where γ counts the slopes that the data fix.
        determined = 1 - penalty * np.diag(inverse)
        degrees_left = max(n - 1 - determined.sum(), 0.5)
        noise_variance = row_weights @ residuals**2 / degrees_left
        for mask in masks:
            best = determined[mask].sum() * noise_variance / (slopes[mask] @ slopes[mask] + 1e-12)
            penalty[mask] = np.clip(best, least_penalty, 1e3 * n)
    return LinearFit(slopes, intercept, residuals, float(deviation(residuals)) * n / degrees_left)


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
