"""Memory for kernels, which begins on a cache line."""

from typing import Any

import numpy as np

from lightnson.backends.arrays import Array

from .jit import allocating, inline
from .lanes import WIDTH

LINE = 64  # bytes; a vector that straddles two cache lines costs twice as much


@allocating
def aligned_zeros(like: Array, size: int) -> Array:
    """Return zeros of an array's float type that begin on a cache line."""
    values = np.zeros(size + LINE // like.itemsize, like.dtype)
    start = -np.int64(values.ctypes.data) % LINE // like.itemsize
    return values[start : start + size]


@inline
def padded_length(columns: int, itemsize: int) -> int:
    """Return a length for rows that is whole lanes, and an odd number of cache lines.

    With a power of two, the rows would compete for the same few places in the cache.
    """
    per_line = LINE // itemsize
    return (-(-columns // WIDTH) * WIDTH // per_line | 1) * per_line


@allocating
def padded(like: Array, rows: int, columns: int) -> Array:
    """Return zeros with at least this shape, and rows of a `padded_length`."""
    length = padded_length(columns, like.itemsize)
    return aligned_zeros(like, rows * length).reshape(rows, length)


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """Return zeros that begin on a cache line, to Python."""
    zeros: Any = aligned_zeros
    return zeros.py_func(np.empty(0, dtype), int(np.prod(shape))).reshape(shape)
