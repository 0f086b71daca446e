"""Weigh members by how well their mixture explains validation rows."""

import numpy as np

from lightnson.backends.arrays import Array

_RESAMPLES = 32
_ROUNDS = 60  # of EM


def stacking_weights(log_densities: Array, row_weights: Array, rng: "np.random.Generator") -> Array:
    """Return mixture weights for members with these log densities (members, n).

    Each is fitted by EM, and averaged over bootstrap weights on the rows: with few rows a single
    fit would stake everything on one member's luck.
    """
    log_densities = np.nan_to_num(log_densities, nan=-1e30, neginf=-1e30)
    densities = np.exp(log_densities - log_densities.max(axis=0))
    resampled = row_weights * rng.standard_exponential((_RESAMPLES, len(row_weights)))
    resampled /= resampled.sum(axis=1, keepdims=True)
    weights = np.full((_RESAMPLES, len(densities)), 1 / len(densities))
    for _ in range(_ROUNDS):
        weights *= (resampled / np.maximum(weights @ densities, 1e-300)) @ densities.T
    return weights.mean(axis=0) / weights.mean(axis=0).sum()
