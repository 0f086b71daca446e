"""Sort a graph's factors into buckets, for an order of elimination."""

import itertools

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.discrete.buckets import Buckets
from lightnson.backends.discrete.flat import Flat

from .compiled import starts


def arrange(flat: Flat, order: Array) -> Buckets:
    """Return a bucket for each variable in `order`. The others' states must be fixed."""
    sizes = np.diff(flat.first_state)
    rank = np.full(len(sizes), -1)
    rank[order] = np.arange(len(order))
    free = rank[flat.variable] >= 0
    first_axis = starts(free)[flat.first_slot]
    factor_axes = flat.variable[free]
    n_factors = len(flat.kind)

    ranks = rank[factor_axes].tolist()
    scopes: list[set[int]] = [set() for _ in order]
    inputs = [[n_factors + bucket] for bucket in range(len(order))]
    for f, (start, stop) in enumerate(itertools.pairwise(first_axis.tolist())):
        if scope := ranks[start:stop]:
            scopes[min(scope)].update(scope)
            inputs[min(scope)].append(f)
    messages = []
    for bucket, joined in enumerate(scopes):
        messages.append(scope := sorted(joined - {bucket}))
        if scope:
            scopes[scope[0]].update(scope)
            inputs[scope[0]].append(n_factors + len(order) + bucket)

    message_axes = order[np.fromiter(itertools.chain(*messages), np.int64)]
    axes = np.concatenate([factor_axes, order, message_axes])
    lengths = np.diff(first_axis), np.ones(len(order)), list(map(len, messages))
    first_axis = starts(np.concatenate(lengths))
    cells = np.multiply.reduceat(np.append(sizes[axes], 1), first_axis[:-1])
    cells[np.diff(first_axis) == 0] = 1
    joined_inputs = np.fromiter(itertools.chain(*inputs), np.int64)
    first_input = starts(list(map(len, inputs)))
    return Buckets(sizes, first_axis, axes, starts(cells), first_input, joined_inputs, order)
