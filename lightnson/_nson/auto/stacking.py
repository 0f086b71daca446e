"""Weigh members by how well their mixture explains validation rows: by density, and by CRPS.

The density is mostly decided by how outputs follow their parents, so a member can score well on
it and still use x badly. The CRPS of each output alone sees that.
"""

from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array

_RESAMPLES = 32
_EM_ROUNDS = 60
_IMPOSSIBLE = -1e30  # a finite log density, so that a row which no member explains gives no NaN
_FARTHEST_DRAW = 1e3  # in the model's units; a member that has failed may draw anything
_LEAST_FACTOR = 0.1  # by which a weight is multiplied in one round


class Distances(NamedTuple):
    """The terms of a mixture's CRPS in each of n rows, w·to_truth - w·apart·w / 2.

    They are averaged over the outputs, each in units of its best member's CRPS.
    """

    to_truth: Array  # (members, n) E|Y - y|
    apart: Array  # (members, members, n) E|Y - Y'|

    @classmethod
    def of(cls, draws: Array, z: Array) -> "Distances":
        """Measure draws (members, D, n, M) against the true outputs z (D, n), which may be NaN."""
        known = ~np.isnan(z)
        draws = np.clip(np.nan_to_num(draws, nan=np.inf), -_FARTHEST_DRAW, _FARTHEST_DRAW)
        partners = np.roll(draws, 1, axis=-1)
        to_truth = np.abs(draws - np.nan_to_num(z)[..., None]).mean(axis=-1) * known
        apart = np.array([np.abs(own - partners).mean(axis=-1) for own in draws]) * known
        apart = (apart + apart.swapaxes(0, 1)) / 2
        crps = (to_truth - np.einsum("mm...->m...", apart) / 2).sum(axis=-1)
        scales = 1 / np.maximum(crps.min(axis=0), 1e-12)
        return cls(scales @ to_truth, scales @ apart)


def _crps_gradient(weights: Array, to_truth: Array, apart: Array) -> Array:
    """Return that of log CRPS for each set of weights (R, members), along their simplex."""
    spread = np.einsum("rmk,rk->rm", apart, weights)
    crps = (weights * (to_truth - spread / 2)).sum(axis=1, keepdims=True)
    gradient = (to_truth - spread) / np.maximum(crps, 1e-12)
    return gradient - (weights * gradient).sum(axis=1, keepdims=True)


def stacking_weights(
    log_densities: Array,
    row_weights: Array,
    rng: "np.random.Generator",
    distances: Distances | None = None,
) -> Array:
    """Return mixture weights for members with these log densities (members, n).

    The weights w maximise Σ_i r_i log Σ_m w_m p_m(y_i) - log CRPS(w), for row weights r. Both
    terms are in nats: twice the width costs log 2 in each. `distances` are those of the first rows.

    They are fitted on each of several Bayesian bootstraps of the rows, and averaged: with few rows
    a single fit would stake everything on one member's luck.
    """
    log_densities = np.nan_to_num(log_densities, nan=_IMPOSSIBLE, neginf=_IMPOSSIBLE)
    densities = np.exp(log_densities - log_densities.max(axis=0))
    resampled = row_weights * rng.standard_exponential((_RESAMPLES, len(row_weights)))
    resampled /= resampled.sum(axis=1, keepdims=True)
    terms = [np.inner(resampled[:, : part.shape[-1]], part) for part in distances or ()]
    weights = np.full((_RESAMPLES, len(densities)), 1 / len(densities))
    for _ in range(_EM_ROUNDS):
        # By EM, a member's new weight is its mean responsibility for the rows, w_m p_m / Σ w p.
        mixture = np.maximum(weights @ densities, 1e-300)
        factors = (resampled / mixture) @ densities.T
        if terms:
            factors -= _crps_gradient(weights, *terms)
        weights *= np.maximum(factors, _LEAST_FACTOR)
        weights /= weights.sum(axis=1, keepdims=True)
    return weights.mean(axis=0)
