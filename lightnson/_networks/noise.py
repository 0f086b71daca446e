"""Dropout masks and input noise for training."""

from typing import Self

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

_N_STARTS = 1 << 16  # so many different arrays come from one pool


class RandomPool:
    """Random numbers that are drawn once. Taking a stretch of them is cheaper than new draws."""

    def __init__(self, values: Array, rng: "np.random.Generator") -> None:
        self._values = values
        self._rng = rng

    @classmethod
    def dropout(cls, rate: float, size: int, dtype: Array, rng: "np.random.Generator") -> Self:
        """Return a pool for masks of up to `size` entries, which are 0 or 1 / (1 - rate)."""
        kept = rng.random(size + _N_STARTS) >= rate
        return cls((kept / (1 - rate)).astype(dtype), rng)

    @classmethod
    def normal(cls, scale: float, size: int, dtype: Array, rng: "np.random.Generator") -> Self:
        """Return a pool for Gaussian noise of up to `size` entries."""
        return cls(rng.normal(0, scale, size + _N_STARTS).astype(dtype), rng)

    def on(self, backend: Backend) -> "RandomPool":
        """Return the pool on a backend's device."""
        return RandomPool(backend.to_device(self._values), self._rng)

    def take(self, like: Array) -> Array:
        """Return a stretch from a random start, in the shape of an array."""
        start = int(self._rng.random() * _N_STARTS)
        return self._values[start : start + like.size].reshape(like.shape)
