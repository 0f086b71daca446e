"""The output layer with the density behind it. Plain twin: `ReferenceBackend.head`.

A few nodes' rows are multiplied out, differentiated in place and multiplied back while they are
in the cache, so the whole (parameters × batch) array never exists.
"""

from typing import NamedTuple

from lightnson.backends.arrays import Array
from lightnson.backends.layout import Tables, Theta
from lightnson.backends.protocol import OutputLayer

from .access import load
from .density import make_passes, walk
from .jit import NO, YES, ZERO, kernel
from .lanes import WIDTH, splat, total
from .memory import padded
from .parts import Part
from .products import copy_columns, multiply


class Shards(NamedTuple):
    """The parts of the work. Each has its share of the value and of the activations' gradient."""

    tiles: Array  # (tiles + 1, 2) the node and the predicted row with which each begins
    first_tiles: Array  # (parts + 1,)
    most_nodes: int  # of any tile
    most_rows: int
    hidden: Array  # the activations, from `both_operands`
    hidden_transposed: Array
    values: Array  # (parts,)
    by_hidden: Array  # (parts, H, n)


@kernel
def head(
    part: Part,
    tables: Tables,
    shards: Shards,
    inputs: OutputLayer,
    points: tuple[Array, Array],
    out: OutputLayer,
) -> None:
    """Write a part's share of the weighted log density, and its gradient.

    Where nothing is added to the product, `local` has no rows.
    """
    local: Array = inputs.local
    by_local: Array = out.local
    row_weights = points[1]
    tiles = shards.tiles
    batch = ZERO, len(row_weights)
    units = ZERO, inputs.weights.shape[1]
    room = padded(row_weights, shards.most_rows, len(row_weights))
    log_prob = padded(row_weights, shards.most_nodes, len(row_weights))
    passes = make_passes(tables)
    value = splat(row_weights.dtype.type(0))
    first_tile = shards.first_tiles[part[0]]
    for i in range(first_tile, shards.first_tiles[part[0] + 1]):
        nodes = tiles[i, 0], tiles[i + 1, 0]
        first = tiles[i, 1]
        last = tiles[i + 1, 1]
        weights = inputs.weights[first:last]
        tile = room[: last - first]
        copy_columns(local[first:last], batch, tile)
        multiply(weights, NO, shards.hidden, tile, batch, len(local) > 0)
        theta = Theta(inputs.bias, tile, inputs.offset)
        walk(
            tables, theta, first, nodes, points, passes, log_prob, Theta(out.bias, tile, out.offset)
        )
        if len(local):
            copy_columns(tile, batch, by_local[first:last])
        multiply(tile, NO, shards.hidden_transposed, out.weights[first:last], units, NO)
        multiply(weights, YES, tile, shards.by_hidden[part[0]], batch, i > first_tile)
        for j in range(nodes[1] - nodes[0]):
            for lane in range(0, len(row_weights), WIDTH):
                value += load(log_prob, (j, lane)) * load(row_weights, lane)
    shards.values[part[0]] = total(value)
