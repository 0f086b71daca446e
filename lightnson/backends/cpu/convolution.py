"""Convolutions, as a small product for each place. Plain twins: `ReferenceBackend`.

Only one place's neighbourhood is copied together at a time, so it stays in the cache.
"""

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Connection

from .access import load, store
from .jit import NO, YES, ZERO, kernel, subroutine
from .lanes import WIDTH, splat
from .memory import padded
from .parts import Part, span
from .products import copy_columns, multiply, transpose


@subroutine
def _gather(maps: Array, place: int, out: Array) -> None:
    """Write the channels of one place as the first rows of `out`. A place of -1 has zeros."""
    zero = splat(maps.dtype.type(0))
    for channel in range(len(maps)):
        for lane in range(0, maps.shape[2], WIDTH):
            store(out, (channel, lane), zero if place < 0 else load(maps, (channel, place, lane)))


@subroutine
def _scatter(rows: Array, place: int, maps: Array, add: bool) -> None:
    """Write rows as the channels of one place, or add them."""
    for channel in range(len(maps)):
        for lane in range(0, maps.shape[2], WIDTH):
            value = load(rows, (channel, lane))
            if add:
                value += load(maps, (channel, place, lane))
            store(maps, (channel, place, lane), value)


@kernel
def convolve(part: Part, maps: Array, weights: Array, taps: Array, out: Array) -> None:
    """Write a part of the places. `weights` is (O, K · C)."""
    n = maps.shape[2]
    neighbourhood = padded(maps, weights.shape[1], n)
    sums = padded(maps, len(out), n)
    start, stop = span(part, len(taps), 1)
    for place in range(start, stop):
        for k in range(taps.shape[1]):
            _gather(maps, taps[place, k], neighbourhood[k * len(maps) :])
        multiply(weights, NO, neighbourhood, sums, (ZERO, n), NO)
        _scatter(sums, place, out, NO)


@kernel
def convolve_backward(
    part: Part,
    maps: Array,
    weights: Array,
    readers: Array,
    upstream: Array,
    gradients: tuple[Array, Array],
    add: int,
) -> None:
    """Write the gradients that pass through a part of the maps' places.

    `weights` is (O, K, C). `gradients` are each part's share of the weights', and the maps',
    which has no channels where it is not wanted.
    """
    shares, by_maps = gradients
    n_channels, n_places, n = maps.shape
    n_taps = weights.shape[1]
    above = padded(maps, len(upstream), n)
    below = padded(maps, n_channels, n)
    by_row = padded(maps, n, n_channels)
    by_tap = np.zeros((n_taps, len(weights), n_channels), maps.dtype)
    share = np.zeros((n_taps, len(weights), n_channels), maps.dtype)
    for k in range(n_taps):
        _gather(weights, k, by_tap[k])
    start, stop = span(part, n_places, 1)
    for place in range(start, stop):
        _gather(maps, place, below)
        transpose(below, n, by_row)
        _gather(maps, ZERO - 1, below)
        for k in range(n_taps):
            if readers[place, k] < 0:  # as for most taps of a layer with a stride
                continue
            _gather(upstream, readers[place, k], above)
            multiply(above, NO, by_row, share[k], (ZERO, n_channels), YES)
            if len(by_maps):
                multiply(by_tap[k], YES, above, below, (ZERO, n), YES)
        if len(by_maps):
            _scatter(below, place, by_maps, add > 0)
    for k in range(n_taps):
        _scatter(share[k], k, shares[part[0]], NO)


@subroutine
def _matrix_at(weights: Connection, place: int, out: Array) -> None:
    for row in range(len(out)):
        for lane in range(0, out.shape[1], WIDTH):
            own = load(weights.own, (place, row, lane))
            store(out, (row, lane), load(weights.shared, (row, lane)) + own)


@kernel
def connect(part: Part, maps: Array, weights: Connection, out: Array) -> None:
    """Multiply each place's channels by its own matrix."""
    n = maps.shape[2]
    channels = padded(maps, len(maps), n)
    matrix = np.zeros(weights.shared.shape, maps.dtype)
    start, stop = span(part, len(out), 1)
    for place in range(start, stop):
        _gather(maps, place, channels)
        _matrix_at(weights, place, matrix)
        multiply(matrix, NO, channels, out[place], (ZERO, n), NO)


@kernel
def connect_backward(
    part: Part, maps: Array, weights: Connection, upstream: Array, by_own: Array, by_maps: Array
) -> None:
    """Write the gradients of `connect`'s own weights and of its maps."""
    n = maps.shape[2]
    above = padded(maps, upstream.shape[1], n)
    below = padded(maps, len(maps), n)
    by_row = padded(maps, n, len(maps))
    matrix = np.zeros(weights.shared.shape, maps.dtype)
    start, stop = span(part, len(upstream), 1)
    for place in range(start, stop):
        copy_columns(upstream[place], (ZERO, n), above)
        _gather(maps, place, below)
        transpose(below, n, by_row)
        multiply(above, NO, by_row, by_own[place], (ZERO, len(maps)), NO)
        _matrix_at(weights, place, matrix)
        multiply(matrix, YES, above, below, (ZERO, n), NO)
        _scatter(below, place, by_maps, NO)
