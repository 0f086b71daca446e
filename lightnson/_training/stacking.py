"""Weigh members by how well their mixture explains validation rows."""

import numpy as np

from ..backends.families import Array

_RESAMPLES, _ROUNDS = 32, 60


def stacking_weights(log_densities: Array, row_weights: Array, rng: "np.random.Generator") -> Array:
    """Return mixture weights for members with these log densities (members, n).

    Each is fitted by EM, and averaged over bootstrap weights on the rows: with few rows a single
    fit would stake everything on one member's luck.
    """
    log_densities = np.nan_to_num(log_densities, nan=-1e30, neginf=-1e30)
    densities = np.exp(log_densities - log_densities.max(axis=0))
    trust = row_weights * rng.standard_exponential((_RESAMPLES, len(row_weights)))
    trust /= trust.sum(axis=1, keepdims=True)
    weights = np.full((_RESAMPLES, len(densities)), 1 / len(densities))
    for _ in range(_ROUNDS):
        weights *= (trust / np.maximum(weights @ densities, 1e-300)) @ densities.T
    return weights.mean(axis=0) / weights.mean(axis=0).sum()


def allot(weights: Array, count: int) -> list[int]:
    """Share `count` seats out in proportion to the weights (Sainte-Laguë), the strongest first."""
    seats, order = np.zeros(len(weights)), []
    for _ in range(count):
        order.append(int(np.argmax(weights / (2 * seats + 1))))
        seats[order[-1]] += 1
    return order
