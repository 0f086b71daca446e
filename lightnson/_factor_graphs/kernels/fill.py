"""Simulate elimination on a graph's edges alone, to find an order and what it would cost."""

import math
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.jit import ZERO, inline, kernel, subroutine

# With more neighbours a variable is a hub. It comes last, and its fill is too slow to count.
_MOST_NEIGHBOURS = 128
_UNCOUNTED_FILL = 1e12
_MOST_LOG_CELLS = 600.0  # keeps the counts finite


class Neighbours(NamedTuple):
    """A list for each variable, in one pool. Those that are gone stay listed until it is read."""

    pool: Array
    start: Array  # (V,)
    length: Array  # (V,) of the list
    room: Array  # (V,) to which it may grow in place
    degree: Array  # (V,) those in it that are not gone
    gone: Array  # (V,)
    marks: Array  # (V,) scratch


class Rule(NamedTuple):
    """The next variable is that of least score: its weighted fill times `factors`, plus `ties`.

    A new edge between two variables weighs the product of their `weights`.
    """

    weights: Array  # (V,)
    factors: Array  # (V,); all 0 for a fixed order
    ties: Array  # (V,)


@subroutine
def _around(graph: Neighbours, v: int) -> slice:
    """Return where a variable's neighbours lie, after taking those that are gone off its list."""
    listed = graph.pool[graph.start[v] : graph.start[v] + graph.length[v]]
    count = 0
    for w in listed:
        listed[count] = w
        count += not graph.gone[w]
    graph.length[v] = count
    return slice(graph.start[v], graph.start[v] + count)


@inline
def _mark(graph: Neighbours, variables: Array, mark: int) -> None:
    for w in variables:
        graph.marks[w] = mark


@subroutine
def _fill(graph: Neighbours, weights: Array, v: int) -> float:
    """Return the weight of the edges that eliminating v would add. Those to hubs count as there."""
    if graph.degree[v] > _MOST_NEIGHBOURS:
        return _UNCOUNTED_FILL + graph.degree[v]
    around = graph.pool[_around(graph, v)]
    everyone = 0.0
    for w in around:
        if graph.degree[w] <= 4 * _MOST_NEIGHBOURS:
            graph.marks[w] = 1
            everyone += weights[w]
    fill = 0.0
    for w in around:
        if graph.marks[w]:
            apart = everyone - weights[w]
            for other in graph.pool[_around(graph, w)]:
                apart -= graph.marks[other] * weights[other]
            fill += weights[w] * apart
    _mark(graph, around, ZERO)
    return fill / 2


@subroutine
def _set_score(scores: Array, winners: Array, v: int, score: float) -> None:
    """Change a score in the tournament whose first winner has the least."""
    scores[v] = score
    node = (len(scores) + v) // 2
    while node:
        left, right = winners[2 * node], winners[2 * node + 1]
        winners[node] = right if scores[right] < scores[left] else left
        node //= 2


@subroutine
def _append(graph: Neighbours, v: int, w: int, used: int) -> int:
    """Add w to v's list, which moves to the pool's end if it is full. Return the new end."""
    if graph.length[v] == graph.room[v]:
        for i in range(graph.length[v]):
            graph.pool[used + i] = graph.pool[graph.start[v] + i]
        graph.start[v] = used
        graph.room[v] = 2 * graph.room[v] + 4
        used += graph.room[v]
    graph.pool[graph.start[v] + graph.length[v]] = w
    graph.length[v] += 1
    graph.degree[v] += 1
    return used


@kernel
def eliminate(
    graph: Neighbours, log_sizes: Array, rule: Rule, most: float, order: Array, cells: Array
) -> int:
    """Write the order, and the cells of each variable's clique. Return how many were eliminated.

    It stops early if the separators have more than `most` cells, or if the pool is full.
    """
    n = len(order)
    greedy = rule.factors[0] > 0
    fills = np.zeros(n)
    scores = np.zeros(n)
    winners = np.zeros(2 * n, np.int64)
    for v in range(n):
        winners[n + v] = v
    for v in range(n):
        fills[v] = _fill(graph, rule.weights, v) if greedy else 0.0
        _set_score(scores, winners, v, fills[v] * rule.factors[v] + rule.ties[v])
    used = graph.start[n - 1] + graph.room[n - 1]
    separators = 0.0
    for step in range(n):
        v = winners[1]
        order[step] = v
        graph.gone[v] = True
        _set_score(scores, winners, v, math.inf)
        around = graph.pool[_around(graph, v)]
        log_cells = 0.0
        needed = 0
        for i in range(len(around)):
            w = around[i]
            log_cells += log_sizes[w]
            graph.degree[w] -= 1
            needed += 4 * (graph.length[w] + len(around) + 2)
            if graph.degree[w] > graph.degree[around[0]]:  # the first one's list is never read
                around[i], around[0] = around[0], w
        separators += math.exp(min(log_cells, _MOST_LOG_CELLS))
        cells[step] = math.exp(min(log_cells + log_sizes[v], _MOST_LOG_CELLS))
        if separators > most or used + needed > len(graph.pool):
            return step
        for i in range(1, len(around)):
            a = around[i]
            _mark(graph, graph.pool[_around(graph, a)], ZERO + 1)
            for b in around[:i]:
                if graph.marks[b]:
                    continue
                counted = greedy and graph.degree[b] <= _MOST_NEIGHBOURS
                for w in graph.pool[_around(graph, b)] if counted else around[:0]:
                    if graph.marks[w]:  # it has both as neighbours
                        fills[w] -= rule.weights[a] * rule.weights[b]
                        _set_score(scores, winners, w, fills[w] * rule.factors[w] + rule.ties[w])
                used = _append(graph, b, a, _append(graph, a, b, used))
            _mark(graph, graph.pool[_around(graph, a)], ZERO)
        for w in around if greedy else around[:0]:
            fills[w] = _fill(graph, rule.weights, w)
            _set_score(scores, winners, w, fills[w] * rule.factors[w] + rule.ties[w])
    return n
