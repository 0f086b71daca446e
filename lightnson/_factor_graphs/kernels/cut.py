"""The best labeling of a binary attractive model as a minimum cut, and expansions by such cuts.

This is the method of Boykov and Kolmogorov (2004): a search tree grows from each terminal, and
both are repaired after each augmentation. State 0 is the source's side.
"""

import math
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.cpu.jit import inline, kernel

from .flat import DISTANCE, POTTS, POWER, TABLE, Flat, pair_energy

_ROUNDING = 1e-12
_MOST_CHECKED = 3e8  # triples of states, to see whether tables are a metric

# These stand in `_Search.parent` for a node that has no arc to a parent.
_FREE = -1  # it is in neither tree
_TERMINAL = -2  # its parent is the source or the sink
_ORPHAN = -3  # it has lost its parent, and waits for another

_END = -1  # no arc, or no node
_FAR = 1 << 30  # the depth of a node that is cut off from its terminal

# A queue is a linked list in an array. Entry v is the node after v, v itself for the last node, or
# _END if v is not queued. Two further entries at the end name the first and the last node.
_FRONT = -2
_BACK = -1


class FlowNetwork(NamedTuple):
    """The residual network. Arcs 2f and 2f + 1 belong to factor f, so `arc ^ 1` is the reverse."""

    excess: Array  # (V,) capacity left from the source, or if negative to the sink
    first_arc: Array  # (V,) the start of the linked list of arcs that leave a node
    next_arc: Array  # (2F,) the next arc in that list
    head: Array  # (2F,) the node that an arc points to
    capacity: Array  # (2F,) how much more may flow along it


class _Search(NamedTuple):
    """The two search trees.

    Flow runs away from the source's root but towards the sink's. So for an arc from a parent to
    its child, `arc ^ side` is the direction that carries the flow in either tree.
    """

    parent: Array  # (V,) the arc from a node to its parent
    side: Array  # (V,) 0 in the source's tree, and 1 in the sink's
    stamp: Array  # (V,) when `depth` was last known to be right
    depth: Array  # (V,) the distance from the terminal
    active: Array  # the queue of nodes from which a tree may still grow
    orphans: Array  # the queue of nodes that need a new parent


@kernel
def _build(flat: Flat, off: Array, on: Array, slack: float) -> tuple[FlowNetwork, bool]:
    """Return the network in which each variable is in its state `off` or `on`.

    Also return whether all the factors are attractive, but for a `slack` share of their energies.
    """
    n = len(flat.first_state) - 1
    arcs = len(flat.variable)
    excess = np.empty(n)
    first_arc = np.empty(n, np.int32)
    next_arc = np.empty(arcs, np.int32)
    head = np.empty(arcs, np.int32)
    net = FlowNetwork(excess, first_arc, next_arc, head, np.empty(arcs))
    for v in range(n):
        first = flat.first_state[v]
        excess[v] = flat.unary[first + on[v]] - flat.unary[first + off[v]]
        first_arc[v] = _END
    for f in range(arcs // 2):
        i = flat.variable[2 * f]
        j = flat.variable[2 * f + 1]
        both_off = pair_energy(flat, f, off[i], off[j])
        both_on = pair_energy(flat, f, on[i], on[j])
        forward = pair_energy(flat, f, off[i], on[j]) - both_off
        backward = pair_energy(flat, f, on[i], off[j]) - both_on
        if -slack * (abs(both_off) + abs(both_on)) <= forward + backward < 0:
            backward = -forward
        if not (forward + backward >= 0 and both_off + both_on < math.inf):
            return net, False
        # Capacity moves from one arc to the other, so that neither is negative.
        moved = min(forward, 0.0) - min(backward, 0.0)
        excess[i] += both_on - both_off - moved
        excess[j] += moved
        net.capacity[2 * f] = forward - moved
        net.capacity[2 * f + 1] = backward + moved
        net.head[2 * f] = j
        net.head[2 * f + 1] = i
        net.next_arc[2 * f] = first_arc[i]
        net.next_arc[2 * f + 1] = first_arc[j]
        first_arc[i] = 2 * f
        first_arc[j] = 2 * f + 1
    return net, True


@inline
def _push(queue: Array, v: int) -> None:
    """Put a node at the back, unless it is queued already."""
    if queue[v] != _END:
        return
    if queue[_BACK] == _END:
        queue[_FRONT] = v
    else:
        queue[queue[_BACK]] = v
    queue[v] = v
    queue[_BACK] = v


@inline
def _pop(queue: Array) -> int:
    v = queue[_FRONT]
    if queue[v] == v:
        queue[_FRONT] = _END
        queue[_BACK] = _END
    else:
        queue[_FRONT] = queue[v]
    queue[v] = _END
    return v


@inline
def _orphan(search: _Search, v: int) -> None:
    search.parent[v] = _ORPHAN
    _push(search.orphans, v)


@inline
def _grow(net: FlowNetwork, search: _Search, v: int) -> int:
    """Take v's free neighbours into its tree, and those for which v is a nearer parent.

    Returns an arc from the source's tree to the sink's as soon as they touch, or else _END.
    """
    arc = net.first_arc[v]
    side = search.side[v]
    while arc != _END:
        if net.capacity[arc ^ side] > 0:
            w = net.head[arc]
            free = search.parent[w] == _FREE
            if not free and search.side[w] != side:
                return arc ^ side
            if free or (search.stamp[w] <= search.stamp[v] and search.depth[w] > search.depth[v]):
                search.parent[w] = arc ^ 1
                search.side[w] = side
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
            steps += 1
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
    side = search.side[v]
    best = _FREE
    least = _FAR
    while arc != _END:
        w = net.head[arc]
        related = search.parent[w] != _FREE and search.side[w] == side
        if related and net.capacity[arc ^ 1 ^ side] > 0:
            depth = _depth(net, search, w, now)
            best = arc if depth < least else best
            least = min(depth, least)
        arc = net.next_arc[arc]
    search.parent[v] = best
    search.stamp[v] = now
    search.depth[v] = least + 1
    if best != _FREE:
        return
    # The node leaves its tree. Neighbours there may claim it again, and its children are orphans.
    arc = net.first_arc[v]
    while arc != _END:
        w = net.head[arc]
        if search.parent[w] != _FREE and search.side[w] == side:
            if net.capacity[arc ^ 1 ^ side] > 0:
                _push(search.active, w)
            if search.parent[w] >= 0 and net.head[search.parent[w]] == v:
                _orphan(search, w)
        arc = net.next_arc[arc]


@kernel
def _flow(net: FlowNetwork, search: _Search) -> None:
    """Grow, augment and adopt until the flow is maximal, or infinite."""
    for v in range(len(net.excess)):
        if search.parent[v] == _TERMINAL:
            _push(search.active, v)
    now = 0
    while search.active[_BACK] != _END:
        v = _pop(search.active)
        while search.parent[v] != _FREE:
            middle = _grow(net, search, v)
            now += 1
            if middle == _END:
                break
            if _augment(net, search, middle) == math.inf:
                return
            while search.orphans[_BACK] != _END:
                _adopt(net, search, _pop(search.orphans), now)


def _is_pairwise(flat: Flat) -> bool:
    return len(flat.variable) == 2 * len(flat.kind) <= np.iinfo(np.int32).max


def solve(flat: Flat) -> Array | None:
    """Return the best labels, or None unless the model is binary, pairwise and attractive.

    If no labeling is feasible, the labels are arbitrary.
    """
    if not (_is_pairwise(flat) and (np.diff(flat.first_state) == 2).all()):
        return None
    off = np.zeros(len(flat.first_state) - 1, np.int64)
    net, attractive = _build(flat, off, off + 1, 0.0)
    return _sink_side(net).astype(np.int64) if attractive else None


def is_metric(flat: Flat) -> bool:
    """Return whether every expansion is a graph cut: E(a, b) + E(c, c) <= E(a, c) + E(c, b)."""
    sizes = np.diff(flat.first_state)
    if not _is_pairwise(flat) or not len(sizes) or np.ptp(sizes):
        return False
    distinct = np.flatnonzero(np.diff(flat.start, prepend=-1))
    kinds, starts = flat.kind[distinct], flat.start[distinct]
    if not ((flat.values[starts] >= 0) & (flat.values[starts] < math.inf))[kinds == POTTS].all():
        return False
    if (flat.values[starts[kinds == DISTANCE] + POWER] != 1).any():
        return False
    k = int(sizes[0])
    starts = starts[kinds == TABLE]
    if len(starts) * k**3 > _MOST_CHECKED:
        return False
    tables = flat.values[starts[:, None] + np.arange(k * k if len(starts) else 0)].reshape(-1, k, k)
    if np.isinf(tables).any():
        return False
    for c in range(k if len(starts) else 0):
        direct = tables + tables[:, c, c, None, None]
        if (direct - _ROUNDING * np.abs(direct) > tables[:, :, c, None] + tables[:, None, c]).any():
            return False
    return True


def expand(flat: Flat, labels: Array, state: int) -> Array | None:
    """Return the best labels in which each keeps its own or takes `state`, unless none does."""
    net, attractive = _build(flat, labels, np.full(len(labels), state), 4 * _ROUNDING)
    switched = _sink_side(net) & (labels != state) if attractive else np.zeros(0, bool)
    return np.where(switched, state, labels) if switched.any() else None


def _sink_side(net: FlowNetwork) -> Array:
    """Return which nodes a minimum cut leaves with the sink."""
    n = len(net.excess)
    at_source = net.excess > 0
    at_sink = net.excess < 0
    parent = np.where(at_source | at_sink, np.int32(_TERMINAL), np.int32(_FREE))
    search = _Search(
        parent=parent,
        side=at_sink.view(np.int8),
        stamp=np.zeros(n, np.int64),
        depth=np.ones(n, np.int32),
        active=np.full(n + 2, _END, np.int32),
        orphans=np.full(n + 2, _END, np.int32),
    )
    _flow(net, search)
    return (parent != _FREE) & (search.side > 0)
