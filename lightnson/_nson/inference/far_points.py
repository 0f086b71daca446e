"""Further, weighted points in the kernels' far tails, which may carry much of a variance.

Each is an ordinary point with one output's draw moved far out. Both kinds together are weighted
as one sample from their mixture (Veach's balance heuristic), so ordinary draws keep a weight of 1.
"""

import math

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.families import Family
from lightnson.backends.protocol import Noise

# The mass beyond a far draw is log-uniform between these.
_NEAREST = 3e-3
_FARTHEST = 1e-8


def with_far_points(noise: Noise, family: Family, seed: int) -> tuple[Noise, Array]:
    """Return noise (D, 1, M) with as many far points after it, and weights (2 M,) that sum to M."""
    n_outputs, _, count = noise.draws.shape
    if not count:
        return noise, np.empty(0)
    turns = np.random.default_rng(seed).permutation(count)
    log_range = math.log(_NEAREST / _FARTHEST)
    masses = _NEAREST * np.exp(-log_range * (turns + 0.5) / count)
    sides = 1 - 2 * (turns // n_outputs % 2)
    far = noise.draws.copy()
    far[turns % n_outputs, 0, np.arange(count)] = sides * family.quantile(masses)

    picks = np.concatenate([noise.picks, noise.picks], axis=2)
    draws = np.concatenate([noise.draws, far], axis=2)
    beyond = family.cdf(-np.abs(draws[:, 0], dtype=np.float64))
    # How much likelier each draw is as a far one than as an ordinary one.
    ratios = (beyond < _NEAREST) / (2 * log_range * np.maximum(beyond, _FARTHEST))
    weights = 1 / (1 + ratios.mean(axis=0))
    return Noise(picks, draws), weights * count / weights.sum()
