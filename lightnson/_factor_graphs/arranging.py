"""Sort a graph's factors into buckets, for an order of elimination."""

import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from lightnson.backends.arrays import Array

from .compiled import starts
from .kernels.buckets import Buckets
from .kernels.flat import Flat

_MOST_SHARED_CELLS = 1 << 10  # of the table through which a variable's buckets trade energy

# Some tables, with the ranks of all their variables. A message's number is ~ its bucket's.
_Group: TypeAlias = tuple[list[int], set[int]]


def _grouped(tables: list[_Group], sizes: Sequence[int], most_cells: float) -> list[_Group]:
    """Put each table, the largest first, into the group that it enlarges least and still fits."""
    everything = set().union(*(scope for _, scope in tables))
    if most_cells == math.inf or math.prod(sizes[r] for r in everything) <= most_cells:
        return [([numbers[0] for numbers, _ in tables], everything)]
    groups: list[_Group] = []
    for numbers, scope in sorted(tables, key=lambda table: -len(table[1])):
        fitting = [
            (len(scope - joined), i)
            for i, (_, joined) in enumerate(groups)
            if scope <= joined or math.prod(sizes[r] for r in joined | scope) <= most_cells
        ]
        if fitting:
            members, joined = groups[min(fitting)[1]]
            members += numbers
            joined |= scope
        else:
            groups.append((numbers, scope))
    return groups


def _shared(groups: list[_Group], sizes: Sequence[int], rank: int) -> list[int]:
    """Return the axes of the own tables of a variable's buckets: itself, and what all share."""
    axes = [rank]
    common = set.intersection(*(scope for _, scope in groups)) if len(groups) > 1 else set()
    for other in sorted(common - {rank}):
        if math.prod(sizes[r] for r in axes) * sizes[other] <= _MOST_SHARED_CELLS:
            axes.append(other)
    return axes


def arrange(flat: Flat, order: Array, most_cells: float = math.inf) -> Buckets:
    """Return buckets for the variables in `order`. The others' states must be fixed.

    A variable gets several where one would have more than `most_cells`.
    """
    sizes = np.diff(flat.first_state)
    ranked_sizes = sizes[order].tolist()
    rank_of = np.full(len(sizes), -1)
    rank_of[order] = np.arange(len(order))
    free = rank_of[flat.variable] >= 0
    first_axis = starts(free)[flat.first_slot]
    ranks = rank_of[flat.variable[free]].tolist()

    waiting: list[list[_Group]] = [[] for _ in order]
    for f, (start, stop) in enumerate(itertools.pairwise(first_axis.tolist())):
        if scope := set(ranks[start:stop]):
            waiting[min(scope)].append(([f], scope))
    own_axes: list[list[int]] = []
    message_axes: list[list[int]] = []
    inputs: list[list[int]] = []
    for rank, tables in enumerate(waiting):
        groups = _grouped(tables, ranked_sizes, most_cells) or [([], set())]
        own_axes += [_shared(groups, ranked_sizes, rank)] * len(groups)
        for numbers, scope in groups:
            if rest := scope - {rank}:
                waiting[min(rest)].append(([~len(inputs)], rest))
            message_axes.append(sorted(rest))
            inputs.append([len(flat.kind) + len(inputs), *numbers])

    added = [*own_axes, *message_axes]
    axes = order[np.fromiter(itertools.chain(ranks, *added), np.int64)]
    first_axis = starts(np.concatenate([np.diff(first_axis), list(map(len, added))]))
    cells = np.multiply.reduceat(np.append(sizes[axes], 1), first_axis[:-1])
    cells[np.diff(first_axis) == 0] = 1
    joined = np.fromiter(itertools.chain(*inputs), np.int64)
    joined = np.where(joined < 0, len(flat.kind) + len(inputs) + ~joined, joined)
    own = order[np.array([own[0] for own in own_axes], np.int64)]
    return Buckets(
        sizes, first_axis, axes, starts(cells), starts(list(map(len, inputs))), joined, own
    )
