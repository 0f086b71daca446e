"""Choose the order in which the junction tree eliminates variables, and count its memory."""

import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from lightnson.backends.arrays import Array
from lightnson.backends.discrete.flat import Flat

_FIRST_PART = 1_500  # variables


class Plan(NamedTuple):
    """An order, and the bytes that it takes. Without an order, they are only a part."""

    order: list[int] | None
    memory: float  # for two tables on each separator, and three on the largest clique
    cells: float  # in all the cliques


def _adjacency(flat: Flat, free: Array) -> sparse.csr_array:
    shape = len(flat.kind), len(flat.first_state) - 1
    ones = np.ones(len(flat.variable), bool)
    incidence = sparse.csr_array((ones, flat.variable, flat.first_slot), shape, copy=True)[:, free]
    return sparse.csr_array(incidence.T @ incidence)


def _least_fill_first(neighbours: list[set[int]], sizes: Sequence[int]) -> Iterator[int]:
    """Yield the variable whose elimination joins the fewest pairs, as the graph changes."""

    def cost(v: int) -> tuple[int, int, int]:
        around = neighbours[v]
        if len(around) > 64:  # too large to eliminate yet, and too slow to count
            return 1 << 30, len(around), v
        pairs = sum(len(around) - 1 - len(around & neighbours[w]) for w in around)
        return pairs, math.prod(sizes[w] for w in around), v

    latest = {v: cost(v) for v in range(len(neighbours))}
    heap = sorted(latest.values())
    while heap:
        if latest.get(v := heap[0][-1]) != (entry := heapq.heappop(heap)):
            continue
        del latest[v]
        touched = set(neighbours[v])
        for w in neighbours[v] if entry[0] else ():
            touched |= neighbours[w] if len(neighbours[w]) <= 64 else set()
        yield v
        for w in touched - {v}:
            if (entry := cost(w)) != latest[w]:
                latest[w] = entry
                heapq.heappush(heap, entry)


def _eliminate(adjacency: sparse.csr_array, sizes: list[int], most: float, greedy: bool) -> Plan:
    """Eliminate greedily, or in the given order, and give up beyond `most` bytes."""
    columns = adjacency.indices.tolist()
    ends = adjacency.indptr.tolist()
    neighbours = [set(columns[ends[v] : ends[v + 1]]) - {v} for v in range(len(sizes))]
    order = []
    separators = 0.0
    total = 0.0
    largest = 0.0
    memory = 0.0
    for v in _least_fill_first(neighbours, sizes) if greedy else range(len(sizes)):
        cells = min(math.prod(float(sizes[w]) for w in neighbours[v]) * sizes[v], 1e300)
        separators += cells / sizes[v]
        total = total + cells
        largest = max(largest, cells)
        if (memory := 8 * (2 * separators + 3 * largest)) > most:
            return Plan(None, memory, total)
        for w in neighbours[v]:
            neighbours[w] |= neighbours[v]
            neighbours[w] -= {v, w}
        order.append(v)
    return Plan(order, memory, total)


def plan(flat: Flat, free: Array, budget: float, most: float) -> Plan:
    """Order the `free` variables, by least fill or as a moving front, whichever takes less.

    A large graph is tried in growing parts, so that one beyond the budget is noticed at once.
    The count of bytes goes on up to `most`.
    """
    if not len(free):
        return Plan([], 0, 0)
    adjacency = _adjacency(flat, free)
    front = csgraph.reverse_cuthill_mckee(adjacency, symmetric_mode=True)
    count = _FIRST_PART
    while True:
        part = front[-count:]
        graph = adjacency[part][:, part]
        sizes = np.diff(flat.first_state)[free[part]].tolist()
        best = _eliminate(graph, sizes, most, greedy=False)
        greedy = _eliminate(graph, sizes, min(most, best.memory), greedy=True)
        best = min(greedy, best, key=lambda found: (found.order is None, found.memory))
        if best.order is not None and count >= len(free):
            return best._replace(order=free[part[best.order]].tolist())
        if best.memory > budget:
            return best._replace(order=None)
        count *= 4
