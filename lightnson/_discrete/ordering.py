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

_FIRST_PART = 1_500  # variables in the first part of a large graph that is tried
_PART_GROWTH = 4  # how many times larger each further part is
# With more neighbours, a variable is too costly to eliminate yet, and its fill too slow to count.
_MOST_NEIGHBOURS = 64
_UNCOUNTED_FILL = 1 << 30  # more than any that is counted, so such variables come last
_MOST_CELLS = 1e300  # keeps the counts finite
_BYTES_PER_CELL = 8


class Plan(NamedTuple):
    """An order and its cost. If the search gave up, it has no order and only the cost so far."""

    order: list[int] | None
    memory: float  # bytes for two tables on each separator, and three on the largest clique
    cells: float  # in all the cliques


def _adjacency(flat: Flat, free: Array) -> sparse.csr_array:
    """Return which of the `free` variables share a factor."""
    shape = len(flat.kind), len(flat.first_state) - 1
    ones = np.ones(len(flat.variable), bool)
    incidence = sparse.csr_array((ones, flat.variable, flat.first_slot), shape, copy=True)[:, free]
    return sparse.csr_array(incidence.T @ incidence)


def _least_fill_first(neighbours: list[set[int]], sizes: Sequence[int]) -> Iterator[int]:
    """Yield the variable of least fill: whose elimination joins the fewest pairs of neighbours.

    The caller eliminates each one from `neighbours` before it asks for the next.
    """

    def cost(v: int) -> tuple[int, int, int]:
        """Return twice the fill, then the separator's size to break ties, then v itself."""
        around = neighbours[v]
        if len(around) > _MOST_NEIGHBOURS:
            return _UNCOUNTED_FILL, len(around), v
        fill = sum(len(around) - 1 - len(around & neighbours[w]) for w in around)
        return fill, math.prod(sizes[w] for w in around), v

    latest = {v: cost(v) for v in range(len(neighbours))}
    heap = sorted(latest.values())
    while heap:
        entry = heapq.heappop(heap)
        fill, _, v = entry
        if latest.get(v) != entry:  # v is gone, or has a newer entry
            continue
        del latest[v]
        touched = set(neighbours[v])
        if fill:  # new edges also change the fill of the neighbours' neighbours
            for w in neighbours[v]:
                if len(neighbours[w]) <= _MOST_NEIGHBOURS:
                    touched |= neighbours[w]
        yield v
        for w in touched - {v}:
            entry = cost(w)
            if entry != latest[w]:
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
        cells = min(math.prod(float(sizes[w]) for w in neighbours[v]) * sizes[v], _MOST_CELLS)
        separators += cells / sizes[v]
        total += cells
        largest = max(largest, cells)
        memory = _BYTES_PER_CELL * (2 * separators + 3 * largest)
        if memory > most:
            return Plan(None, memory, total)
        for w in neighbours[v]:
            neighbours[w] |= neighbours[v]
            neighbours[w] -= {v, w}
        order.append(v)
    return Plan(order, memory, total)


def plan(flat: Flat, free: Array, budget: float, most: float) -> Plan:
    """Order the `free` variables, by least fill or reverse Cuthill-McKee, whichever takes less.

    A large graph is tried in growing parts, so that one beyond the budget is noticed at once.
    The count of bytes goes on up to `most`.
    """
    if not len(free):
        return Plan([], 0, 0)
    adjacency = _adjacency(flat, free)
    banded = csgraph.reverse_cuthill_mckee(adjacency, symmetric_mode=True)
    count = _FIRST_PART
    while True:
        part = banded[-count:]
        graph = adjacency[part][:, part]
        sizes = np.diff(flat.first_state)[free[part]].tolist()
        in_order = _eliminate(graph, sizes, most, greedy=False)
        greedy = _eliminate(graph, sizes, min(most, in_order.memory), greedy=True)
        best = min(greedy, in_order, key=lambda found: (found.order is None, found.memory))
        if best.order is not None and count >= len(free):
            return best._replace(order=free[part[best.order]].tolist())
        if best.memory > budget:
            return best._replace(order=None)
        count *= _PART_GROWTH
