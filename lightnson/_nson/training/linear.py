"""Robust linear fits, from which training starts."""

from typing import NamedTuple

import numpy as np

from lightnson._columns.measuring_outputs import FLOOR
from lightnson._networks.features import Features
from lightnson.backends.arrays import Array

_DEGREES = 3.0  # of the Student-t likelihood behind the reweighting
_ROUNDS = 6
_MOST_FEATURES = 600  # the cost is cubic in them; the network still sees those that are left out
_LEAST_SCALE = FLOOR / 100


class LinearFit(NamedTuple):
    """target ≈ design @ slopes + intercept."""

    slopes: Array
    intercept: float
    residuals: Array
    scale: float  # of the residuals that new rows would have


def deviation(residuals: Array) -> Array:
    """Return each column's deviation, which a second mode moves but rare jumps do not."""
    return np.maximum(np.quantile(np.abs(residuals), 0.9, axis=0) / 1.645, _LEAST_SCALE)


def feature_groups(features: Features) -> Array:
    """Label the features by kind, from 1. Each kind gets a ridge penalty of its own."""
    sizes = len(features.plain), len(features.flagged), len(features.ramped), len(features.matched)
    return np.repeat([1, 2, 3, 4], sizes)


def _screen(design: Array, target: Array, groups: Array) -> Array:
    """Return the columns of group 0, and the features that correlate more than chance would."""
    centred = np.clip(target - np.median(target), -5, 5)
    centred -= centred.mean()
    by_chance = np.maximum(design.std(axis=0) * np.linalg.norm(centred), 1e-12)
    strength = np.abs(centred @ design) / by_chance
    least = max(np.sqrt(2 * np.log(len(groups))), np.sort(strength)[-_MOST_FEATURES // 2])
    return (groups == 0) | (strength > least)


def robust_ridge(design: Array, target: Array, groups: Array, weights: Array) -> LinearFit:
    """Fit by reweighted least squares, with each group's penalty set by the evidence (MacKay)."""
    n = len(target)
    if np.count_nonzero(groups) > _MOST_FEATURES:
        kept = _screen(design, target, groups)
        fit = robust_ridge(design[:, kept], target, groups[kept], weights)
        slopes = np.zeros(len(groups))
        slopes[kept] = fit.slopes
        return fit._replace(slopes=slopes)
    members = [groups == group for group in np.unique(groups)]
    penalty = np.full(len(groups), 1.0 if n > 2 * len(groups) else 10.0)
    residuals = target - np.median(target)
    for _ in range(_ROUNDS):
        typical = max(float(np.median(np.abs(residuals))) / 0.6745, _LEAST_SCALE)
        trust = weights * (_DEGREES + 1) / (_DEGREES + (residuals / typical) ** 2)
        means = trust @ design / trust.sum()
        mean = trust @ target / trust.sum()
        weighted = (design - means) * np.sqrt(trust)[:, None]
        inverse = np.linalg.inv(weighted.T @ weighted + np.diag(penalty))
        slopes = inverse @ (weighted.T @ (np.sqrt(trust) * (target - mean)))
        intercept = float(mean - means @ slopes)
        residuals = target - design @ slopes - intercept
        determined = 1 - penalty * np.diag(inverse)
        spare = max(n - 1 - determined.sum(), 0.5)
        noise = trust @ residuals**2 / spare
        for member in members:
            ratio = determined[member].sum() * noise / (slopes[member] @ slopes[member] + 1e-12)
            penalty[member] = np.clip(ratio, 1e-9 * n if n > 2 * len(groups) else 0.1, 1e3 * n)
    return LinearFit(slopes, intercept, residuals, float(deviation(residuals)) * n / spare)


def ridge_solver(design: Array) -> Array:
    """Return the matrix that takes targets to their slopes, under a light ridge penalty."""
    n, f = design.shape
    if f <= n:
        return np.linalg.solve(design.T @ design + np.eye(f), design.T)
    # More features than rows would fit anything, so the penalty grows with them.
    return np.linalg.solve(design @ design.T + f * np.eye(n), design).T


def whitening(residuals: Array) -> Array:
    """Return a lower-triangular matrix that makes these columns uncorrelated and of unit size."""
    n, p = residuals.shape
    matrix = np.diag(1 / deviation(residuals))
    for _ in range(3):
        white = residuals @ matrix.T
        trust = (_DEGREES + p) / (_DEGREES + (white**2).sum(axis=1))
        covariance = (white.T * trust) @ white / n + np.eye(p) * max(1e-6, (p + 1 - n / 2) / n)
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
    filled = np.where(missing, rng.normal(size=z.shape), np.clip(z, -10, 10))
    for _ in range(40):
        fitted = design @ (solver @ filled)
        residuals = filled - fitted
        covariance = residuals.T @ residuals / len(z)
        precision = np.linalg.inv(covariance + np.eye(z.shape[1]) * z.shape[1] / len(z) ** 2)
        for j in np.flatnonzero(missing.any(axis=0)):
            rows = missing[:, j]
            noise = rng.normal(size=rows.sum()) / np.sqrt(precision[j, j])
            residuals[rows, j] += noise - residuals[rows] @ precision[j] / precision[j, j]
        filled = fitted + residuals
    return np.where(missing, filled, z)
