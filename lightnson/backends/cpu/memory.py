"""Scratch memory for kernels."""

import numpy as np

from lightnson.backends.arrays import Array

from .jit import allocating

LINE = 64  # bytes; a vector that straddles two cache lines costs twice as much


@allocating
def aligned_zeros(like: Array, size: int) -> Array:
    """Return zeros of an array's float type that begin on a cache line."""
    values = np.zeros(size + LINE // like.itemsize, like.dtype)
    start = -np.int64(values.ctypes.data) % LINE // like.itemsize
    return values[start : start + size]
