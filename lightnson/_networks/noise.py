"""Dropout masks and input noise for training."""

import numpy as np

from lightnson.backends.arrays import Array

N_STARTS = 1 << 16  # so many different arrays come from one pool


def dropout_pool(rate: float, size: int, dtype: Array, rng: "np.random.Generator") -> Array:
    """Return factors of 0 or 1 / (1 - rate), enough for `size` of them from any start.

    Taking a stretch of such a pool is much cheaper than drawing new numbers.
    """
    kept = rng.random(size + N_STARTS) >= rate
    return (kept / (1 - rate)).astype(dtype)


def noise_pool(scale: float, size: int, dtype: Array, rng: "np.random.Generator") -> Array:
    """Return Gaussian noise, enough for `size` entries from any start."""
    return rng.normal(0, scale, size + N_STARTS).astype(dtype)


class Masks:
    """The dropout masks of one step, which the layers take in turn from one flat array."""

    def __init__(self, factors: Array) -> None:
        self._factors = factors

    def take(self, like: Array) -> Array:
        """Return the next mask, in the shape of an array."""
        mask = self._factors[: like.size].reshape(like.shape)
        self._factors = self._factors[like.size :]
        return mask
