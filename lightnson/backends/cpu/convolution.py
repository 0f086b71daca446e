"""Convolutions, as a small product for each place. Plain twins: `ReferenceBackend`.

Only one place's neighbourhood is copied together at a time, so it stays in the cache.
"""

from lightnson.backends.arrays import Array

from .access import load, store
from .jit import NO, YES, kernel, subroutine
from .lanes import WIDTH, splat
from .products import multiply, padded, transpose


@subroutine
def _gather(maps: Array, places: Array, out: Array) -> None:
    """Write all the channels of each of these places as rows of `out`. A place of -1 has zeros."""
    zero = splat(maps.dtype.type(0))
    for k in range(len(places)):
        for channel in range(len(maps)):
            row = k * len(maps) + channel
            for lane in range(0, maps.shape[2], WIDTH):
                value = zero if places[k] < 0 else load(maps, (channel, places[k], lane))
                store(out, (row, lane), value)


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
def convolve(maps: Array, weights: Array, taps: Array, span: tuple[int, int], out: Array) -> None:
    """Write the places from span[0] up to span[1]. `weights` is (O, K · C)."""
    n = maps.shape[2]
    neighbourhood = padded(maps, weights.shape[1], n)
    sums = padded(maps, len(out), n)
    for place in range(span[0], span[1]):
        _gather(maps, taps[place], neighbourhood)
        multiply(weights, NO, neighbourhood, sums, NO)
        _scatter(sums, place, out, NO)


@kernel
def convolve_backward(
    maps: Array,
    weights: Array,
    readers: Array,
    upstream: Array,
    span: tuple[int, int],
    gradients: tuple[Array, Array],
    add: bool,
) -> None:
    """Write the gradients that pass through the maps' places from span[0] up to span[1].

    `weights` is (K, O, C). `gradients` are the weights', in that shape and zero at first, and the
    maps', which has no channels where it is not wanted.
    """
    by_weight, by_maps = gradients
    n = maps.shape[2]
    above = padded(maps, len(upstream), n)
    sums = padded(maps, len(maps), n)
    by_row = padded(maps, n, len(maps))
    for place in range(span[0], span[1]):
        transpose(maps[:, place], by_row)
        sums[:] = 0
        for k in range(len(weights)):
            if readers[place, k] < 0:  # as for most taps of a layer with a stride
                continue
            _gather(upstream, readers[place, k : k + 1], above)
            multiply(above, NO, by_row, by_weight[k], YES)
            if len(by_maps):
                multiply(weights[k], YES, above, sums, YES)
        if len(by_maps):
            _scatter(sums, place, by_maps, add)


@kernel
def connect(maps: Array, weights: Array, places: Array, out: Array) -> None:
    """Multiply each place's channels by its own matrix. `places` is (P, 1), and counts up."""
    channels = padded(maps, len(maps), maps.shape[2])
    for place in range(len(places)):
        _gather(maps, places[place], channels)
        multiply(weights[place], NO, channels, out[place], NO)


@kernel
def connect_backward(
    maps: Array, weights: Array, places: Array, upstream: Array, by_weight: Array, by_maps: Array
) -> None:
    """Write the gradients of `connect`'s weights and maps."""
    n = maps.shape[2]
    above = padded(maps, upstream.shape[1], n)
    sums = padded(maps, len(maps), n)
    by_row = padded(maps, n, len(maps))
    for place in range(len(places)):
        _gather(upstream[place].reshape(-1, 1, n), places[0], above)
        transpose(maps[:, place], by_row)
        multiply(above, NO, by_row, by_weight[place], NO)
        multiply(weights[place], YES, above, sums, NO)
        _scatter(sums, place, by_maps, NO)
