"""Plan an elimination: the variables' order, its memory, and the factors in each bucket."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from lightnson.backends.arrays import Array

from .compiled import starts
from .kernels.buckets import Buckets
from .kernels.fill import Neighbours, Rule, eliminate
from .kernels.flat import Flat

BYTES_PER_CELL = 16  # of a message or a factor, with its marginal
NEAR_MISS = 1e3  # up to so many times the budget, a better order is looked for
_FIRST_PART = 4_000  # variables in the first part of a large graph that is tried
_PART_GROWTH = 4  # how many times larger each further part is
_POOL_PER_VARIABLE = 4_000  # enough for cliques of hundreds; only what is used takes memory
_MOST_POOL = 1 << 26
_MOST_TRIES = 1_000
_MOST_ORDERED_BYTES = 1e70  # a wider graph takes too long to order by its fill
_NOISE = 0.25  # on the logarithm of the fills, in the orders that are tried after the first
_CELLS_PER_TRY = 2e4  # for each variable: about as many take the time that one more order does
_MOST_TRIED_VARIABLES = 4e5  # in all the orders together

_MOST_SHARED_CELLS = 1 << 10  # of the table through which a variable's buckets trade energy

# Some tables, with the ranks of all their variables. A message's number is ~ its bucket's.
_Group: TypeAlias = tuple[list[int], set[int]]


class Plan(NamedTuple):
    """An order and its cost. If the search gave up, it has no order and only the cost so far."""

    order: Array | None
    memory: float  # bytes
    cells: float  # in all the cliques


def adjacency(flat: Flat, free: Array) -> sparse.csr_array:
    """Return which of the `free` variables share a factor."""
    shape = len(flat.kind), len(flat.first_state) - 1
    ones = np.ones(len(flat.variable), bool)
    incidence = sparse.csr_array((ones, flat.variable, flat.first_slot), shape, copy=True)[:, free]
    pairs = sparse.csr_array(incidence.T @ incidence)
    return sparse.csr_array(pairs > sparse.eye_array(len(free), dtype=bool))


def _follow(graph: sparse.csr_array, sizes: Array, rule: Rule, most: float) -> Plan:
    """Eliminate by a rule, and give up beyond `most` bytes."""
    n = len(sizes)
    pool = np.empty(8 * graph.nnz + 16 * n + min(_POOL_PER_VARIABLE * n, _MOST_POOL), np.int32)
    pool[: graph.nnz] = graph.indices
    first = graph.indptr.astype(np.int64)
    length, room, degree = np.tile(np.diff(first), (3, 1))
    gone = np.zeros(n, bool)
    marks = np.zeros(n, np.int8)
    lists = Neighbours(pool, first[:-1], length, room, degree, gone, marks)
    order = np.zeros(n, np.int64)
    cells = np.zeros(n)
    done = eliminate(lists, np.log(sizes), rule, most / BYTES_PER_CELL, order, cells)
    memory = BYTES_PER_CELL * float((cells / sizes[order]).sum())
    return Plan(order if done == n else None, memory, float(cells.sum()))


def _best_order(graph: sparse.csr_array, sizes: Array, most: float, search_limit: float) -> Plan:
    """Return the cheapest of the given order, that of least fill, and random variants of that.

    Variants are tried only while the best so far takes less than `search_limit` bytes.
    """
    n = len(sizes)
    ones = np.ones(n)
    places = np.arange(n) / n
    best = _follow(graph, sizes, Rule(ones, 0 * ones, places), most)
    rng = np.random.default_rng(0)
    for turn in range(min(1 + int(_MOST_TRIED_VARIABLES / n), _MOST_TRIES)):
        rule = Rule(ones, ones, places / 2)
        if turn:
            weights = (ones, np.log(sizes) + 0.1, sizes)[turn % 3]
            rule = Rule(weights, np.exp(rng.normal(0, _NOISE * rng.random(), n)), rng.random(n) / 2)
        found = _follow(
            graph, sizes, rule, min(most, best.memory) if best.order is not None else most
        )
        best = min(best, found, key=lambda plan: (plan.order is None, plan.memory))
        if (
            best.order is None
            or best.memory >= search_limit
            or best.cells < (turn + 1) * _CELLS_PER_TRY * n
        ):
            break
    return best


def factor_cells(flat: Flat, free: Array) -> float:
    """Return the cells of the factors' tables over the `free` variables."""
    log_sizes = np.zeros(len(flat.first_state) - 1)
    log_sizes[free] = np.log(np.diff(flat.first_state)[free])
    return float(np.exp(np.add.reduceat(log_sizes[flat.variable], flat.first_slot[:-1])).sum())


def plan(flat: Flat, free: Array, budget: float, most: float, search: bool = True) -> Plan:
    """Order the `free` variables. The costlier the graph, the more orders are tried.

    A large graph is tried in growing parts, so that one beyond the budget is noticed at once.
    The count of bytes goes on up to `most`.
    """
    if not len(free):
        return Plan(free, 0, 0)
    whole = adjacency(flat, free)
    banded = csgraph.reverse_cuthill_mckee(whole, symmetric_mode=True)
    count = _FIRST_PART
    search_limit = NEAR_MISS * budget if search and len(free) <= _FIRST_PART else 0
    while True:
        part = banded[-count:]
        sizes = np.diff(flat.first_state)[free[part]].astype(float)
        best = _best_order(whole[part][:, part], sizes, most, search_limit)
        if best.order is not None and count >= len(free):
            memory = best.memory + BYTES_PER_CELL * factor_cells(flat, free)
            return Plan(free[part[best.order]], memory, best.cells)
        if best.order is None or best.memory > budget:
            return best._replace(order=None)
        count *= _PART_GROWTH


def any_order(flat: Flat, free: Array) -> Array:
    """Return a good order however wide the graph is."""
    whole = adjacency(flat, free)
    banded = csgraph.reverse_cuthill_mckee(whole, symmetric_mode=True)
    sizes = np.diff(flat.first_state)[free[banded]].astype(float)
    order = _best_order(whole[banded][:, banded], sizes, _MOST_ORDERED_BYTES, 0).order
    return free[banded if order is None else banded[order]]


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
