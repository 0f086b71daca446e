"""Weigh members by how well their mixture explains validation rows."""

import numpy as np

from lightnson.backends.arrays import Array

_RESAMPLES = 32
_EM_ROUNDS = 60
_IMPOSSIBLE = -1e30  # a finite log density, so that a row which no member explains gives no NaN


def stacking_weights(log_densities: Array, row_weights: Array, rng: "np.random.Generator") -> Array:
    """Return mixture weights for members with these log densities (members, n).

    The weights w maximise Σ_i r_i log Σ_m w_m p_m(y_i), for row weights r. They are fitted by EM
    on each of several Bayesian bootstraps of the rows, and averaged: with few rows a single fit
    would stake everything on one member's luck.
    """
    log_densities = np.nan_to_num(log_densities, nan=_IMPOSSIBLE, neginf=_IMPOSSIBLE)
    densities = np.exp(log_densities - log_densities.max(axis=0))
    resampled = row_weights * rng.standard_exponential((_RESAMPLES, len(row_weights)))
    resampled /= resampled.sum(axis=1, keepdims=True)
    weights = np.full((_RESAMPLES, len(densities)), 1 / len(densities))
    for _ in range(_EM_ROUNDS):
        # A member's new weight is its mean responsibility for the rows, w_m p_m / Σ w p.
        mixture = np.maximum(weights @ densities, 1e-300)
        weights *= (resampled / mixture) @ densities.T
    average = weights.mean(axis=0)
    return average / average.sum()
