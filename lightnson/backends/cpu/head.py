"""The output layer with the density behind it. Plain twin: `ReferenceBackend.head`.

A few nodes' rows are multiplied out, differentiated in place and multiplied back while they are
in the cache, so the whole (parameters × batch) array never exists.
"""

from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.layout import Tables, Theta
from lightnson.backends.protocol import Head

from .access import load, store
from .density import DensityTask, make_passes, walk
from .jit import NO, YES, kernel, subroutine
from .lanes import WIDTH
from .products import multiply, padded


class Shard(NamedTuple):
    """One thread's piece of work."""

    tiles: Array  # (tiles + 1, 2) the node and the predicted row with which each begins
    hidden: Array  # the activations as an `operand`
    hidden_transposed: Array


@subroutine
def _copy(source: Array, target: Array, n: int) -> None:
    for row in range(len(source)):
        for lane in range(0, n, WIDTH):
            store(target, (row, lane), load(source, (row, lane)))


@kernel
def head(
    tables: Tables, shard: Shard, inputs: Head, y: Array, row_weights: Array, out: Head
) -> float:
    """Return these tiles' share of the weighted log density, and write its gradient to `out`.

    Where nothing is added to the product, `local` has no rows.
    """
    local: Array = inputs.local
    by_local: Array = out.local
    tiles = shard.tiles
    n = len(row_weights)
    value = 0.0
    most_nodes = most_rows = 0
    for i in range(len(tiles) - 1):
        most_nodes = max(most_nodes, tiles[i + 1, 0] - tiles[i, 0])
        most_rows = max(most_rows, tiles[i + 1, 1] - tiles[i, 1])
    room = padded(y, most_rows, n)
    passes = make_passes(tables, YES)
    nodes = np.empty(most_nodes, np.intp)
    log_prob = np.empty((most_nodes, 1, n), y.dtype)
    for i in range(len(tiles) - 1):
        count = tiles[i + 1, 0] - tiles[i, 0]
        first = tiles[i, 1]
        last = tiles[i + 1, 1]
        for j in range(count):
            nodes[j] = tiles[i, 0] + j
        weights = inputs.weights[first:last]
        tile = room[: last - first]
        _copy(local[first:last], tile, n)
        multiply(weights, NO, shard.hidden, tile, len(local) > 0)
        theta = Theta(inputs.bias, tile, inputs.offset)
        gradient = Theta(out.bias, tile, out.offset)
        job = DensityTask(nodes[:count], NO, first, row_weights)
        walk(tables, theta, y, job, passes, log_prob, gradient)
        if len(local):
            _copy(tile, by_local[first:last], n)
        multiply(tile, NO, shard.hidden_transposed, out.weights[first:last], NO)
        multiply(weights, YES, tile, out.hidden, i > 0)
        for j in range(count):
            for row in range(n):
                value += log_prob[j, 0, row] * row_weights[row]
    return value
