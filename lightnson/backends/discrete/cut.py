"""The best labeling of a binary attractive model, as a minimum cut.

This is the method of Boykov and Kolmogorov (2004): a search tree grows from each terminal, and
both are repaired after each augmentation. State 0 is the source's side.
"""

import math
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.jit import NO, YES, inline, kernel

from .flat import Flat, pair_energy

_FREE = -1
_TERMINAL = -2
_ORPHAN = -3  # in place of the arc to a parent
_END = -1
_FAR = 1 << 30


class FlowNetwork(NamedTuple):
    """Arcs 2f and 2f + 1 are the two directions of factor f."""

    excess: Array  # (V,) capacity left from the source, or if negative to the sink
    first_arc: Array  # (V,)
    next_arc: Array
    head: Array
    capacity: Array


class _Search(NamedTuple):
    parent: Array  # (V,) the arc from a node to its parent
    sinkward: Array  # which tree a node is in: 1 for the sink's
    stamp: Array  # when `depth` was last known to be right
    depth: Array
    active: Array  # a queue as a linked list, whose last node names itself; then its two ends
    orphans: Array  # likewise


@kernel
def _build(flat: Flat) -> tuple[FlowNetwork, bool]:
    """Return the network of binary pairwise factors, and whether they are all attractive."""
    n = len(flat.first_state) - 1
    arcs = len(flat.variable)
    excess = np.empty(n)
    first_arc = np.empty(n, np.int32)
    next_arc = np.empty(arcs, np.int32)
    head = np.empty(arcs, np.int32)
    net = FlowNetwork(excess, first_arc, next_arc, head, np.empty(arcs))
    for v in range(n):
        excess[v] = flat.unary[2 * v + 1] - flat.unary[2 * v]
        first_arc[v] = _END
    off = int(NO)
    on = int(YES)
    for f in range(arcs // 2):
        i = flat.variable[2 * f]
        j = flat.variable[2 * f + 1]
        zeros = pair_energy(flat, f, off, off)
        ones = pair_energy(flat, f, on, on)
        up = pair_energy(flat, f, off, on) - zeros
        down = pair_energy(flat, f, on, off) - ones
        if not (up + down >= 0 and zeros + ones < math.inf):
            return net, False
        moved = min(up, 0.0) - min(down, 0.0)  # between the two arcs, so that neither is negative
        excess[i] += ones - zeros - moved
        excess[j] += moved
        net.capacity[2 * f] = up - moved
        net.capacity[2 * f + 1] = down + moved
        net.head[2 * f] = j
        net.head[2 * f + 1] = i
        net.next_arc[2 * f] = first_arc[i]
        net.next_arc[2 * f + 1] = first_arc[j]
        first_arc[i] = 2 * f
        first_arc[j] = 2 * f + 1
    return net, True


@inline
def _push(queue: Array, v: int) -> None:
    if queue[v] == _END:
        queue[len(queue) - 2 if queue[-1] == _END else queue[-1]] = v
        queue[v] = queue[-1] = v


@inline
def _pop(queue: Array) -> int:
    v = queue[-2]
    queue[-2] = _END if queue[v] == v else queue[v]
    queue[-1] = _END if queue[v] == v else queue[-1]
    queue[v] = _END
    return v


@inline
def _orphan(search: _Search, v: int) -> None:
    search.parent[v] = _ORPHAN
    _push(search.orphans, v)


@inline
def _grow(net: FlowNetwork, search: _Search, v: int) -> int:
    """Take v's free neighbours into its tree. Return an arc from the source's to the sink's."""
    arc = net.first_arc[v]
    side = search.sinkward[v]
    while arc != _END:
        if net.capacity[arc ^ side] > 0:
            w = net.head[arc]
            free = search.parent[w] == _FREE
            if not free and search.sinkward[w] != side:
                return arc ^ side
            if free or (search.stamp[w] <= search.stamp[v] and search.depth[w] > search.depth[v]):
                search.parent[w] = arc ^ 1
                search.sinkward[w] = side
                search.stamp[w] = search.stamp[v]
                search.depth[w] = search.depth[v] + 1
                if free:
                    _push(search.active, w)
        arc = net.next_arc[arc]
    return _END


@inline
def _augment(net: FlowNetwork, search: _Search, middle: int) -> float:
    """Send all that fits along the path through this arc, and orphan what is cut off."""
    flow = net.capacity[middle]
    for side in range(2):
        v = net.head[middle ^ 1 ^ side]
        while search.parent[v] != _TERMINAL:
            arc = search.parent[v]
            flow = min(flow, net.capacity[arc ^ 1 ^ side])
            v = net.head[arc]
        flow = min(flow, abs(net.excess[v]))
    net.capacity[middle] -= flow
    net.capacity[middle ^ 1] += flow
    for side in range(2):
        v = net.head[middle ^ 1 ^ side]
        while search.parent[v] != _TERMINAL:
            arc = search.parent[v]
            net.capacity[arc ^ side] += flow
            net.capacity[arc ^ 1 ^ side] -= flow
            if net.capacity[arc ^ 1 ^ side] == 0:
                _orphan(search, v)
            v = net.head[arc]
        net.excess[v] += flow if side else -flow
        if net.excess[v] == 0:
            _orphan(search, v)
    return flow


@inline
def _depth(net: FlowNetwork, search: _Search, start: int, now: int) -> int:
    """Return how far a node is from its terminal, if it is still joined, and mark the way."""
    v = start
    steps = 0
    while search.stamp[v] != now:
        if search.parent[v] == _ORPHAN:
            return _FAR
        if search.parent[v] == _TERMINAL:
            search.stamp[v] = now
            search.depth[v] = 1
        else:
            v = net.head[search.parent[v]]
            steps = steps + 1
    depth = steps + search.depth[v]
    v = start
    for step in range(steps):
        search.stamp[v] = now
        search.depth[v] = depth - step
        v = net.head[search.parent[v]]
    return depth


@inline
def _adopt(net: FlowNetwork, search: _Search, v: int, now: int) -> None:
    """Give an orphan the parent that is nearest to the terminal, or else set it free."""
    arc = net.first_arc[v]
    side = search.sinkward[v]
    best = _FREE
    least = _FAR
    while arc != _END:
        w = net.head[arc]
        related = search.parent[w] != _FREE and search.sinkward[w] == side
        if related and net.capacity[arc ^ 1 ^ side] > 0:
            depth = _depth(net, search, w, now)
            best = arc if depth < least else best
            least = min(depth, least)
        arc = net.next_arc[arc]
    search.parent[v] = best
    search.stamp[v] = now
    search.depth[v] = least + 1
    arc = net.first_arc[v] if best == _FREE else _END
    while arc != _END:
        w = net.head[arc]
        if search.parent[w] != _FREE and search.sinkward[w] == side:
            if net.capacity[arc ^ 1 ^ side] > 0:
                _push(search.active, w)
            if search.parent[w] >= 0 and net.head[search.parent[w]] == v:
                _orphan(search, w)
        arc = net.next_arc[arc]


@kernel
def _flow(net: FlowNetwork, search: _Search) -> None:
    for v in range(len(net.excess)):
        if search.parent[v] == _TERMINAL:
            _push(search.active, v)
    now = 0
    while search.active[-1] != _END:
        v = _pop(search.active)
        while search.parent[v] != _FREE:
            middle = _grow(net, search, v)
            now = now + 1
            if middle == _END:
                break
            if _augment(net, search, middle) == math.inf:
                return
            while search.orphans[-1] != _END:
                _adopt(net, search, _pop(search.orphans), now)


def solve(flat: Flat) -> Array | None:
    """Return the best labels, which are arbitrary if none are feasible; or None if it cannot."""
    pairwise = len(flat.variable) == 2 * len(flat.kind) < 2**31
    if not (pairwise and (np.diff(flat.first_state) == 2).all()):
        return None
    net, attractive = _build(flat)
    if not attractive:
        return None
    n = len(net.excess)
    sinkward = net.excess < 0
    parent = np.where(sinkward | (net.excess > 0), np.int32(_TERMINAL), np.int32(_FREE))
    queues = (np.full(n + 2, _END, np.int32) for _ in range(2))
    times = np.zeros(n, np.int64), np.ones(n, np.int32)
    _flow(net, search := _Search(parent, sinkward.view(np.int8), *times, *queues))
    return ((parent != _FREE) & (search.sinkward > 0)).astype(np.int64)
