"""Conditioning, densities and ancestral sampling. Plain twins: `ReferenceBackend`."""

import math
from typing import Any, NamedTuple

from lightnson.backends.arrays import Array
from lightnson.backends.domains import Domains
from lightnson.backends.layout import Tables, Theta
from lightnson.backends.protocol import Conditional, Noise

from .access import load, store
from .domains import count_classes, draw_within, is_confined, observe, own_term
from .functions import log
from .jit import NO, ZERO, inline, kernel
from .lanes import WIDTH, Lanes, every, filled, where
from .node import (
    Dimension,
    Place,
    Scratch,
    absorb,
    count_constant,
    dimension,
    exponentiate,
    gate,
    kernel_at,
    make_scratch,
    place,
    prepare,
    spread_row,
    units,
)
from .parts import Part, Span, span


class Visit(NamedTuple):
    """What one call of `visit` is to do. An array with no rows is not wanted."""

    nodes: Array
    shared: int  # as in `Place`
    noise: Noise  # for the NaNs; without it they are scored by their limits
    innovations: Array  # shaped like y
    by_output: Array  # the terms, likewise
    by_node: Array  # their sums


@inline
def _points_of(first: int, y: Array, shared: bool) -> tuple[Span, Span]:
    """Return the groups and the lanes of y that belong to 32 rows of θ from `first` on."""
    if shared:
        return (first, min(first + WIDTH, y.shape[1])), (ZERO, y.shape[2])
    return (ZERO, ZERO + 1), (first, first + 1)


@kernel
def condition(
    tables: Tables, theta: Theta, y: Array, shared: bool, node: int, j: int, out: Conditional
) -> None:
    """Write the mixture of a node's dimension j, given those before it, to `out`."""
    rows = make_scratch(tables)
    work = make_scratch(tables) if shared else rows
    for first in range(0, theta.offset.shape[1], WIDTH):
        at = place(tables, node, ZERO, first, NO)
        dim = dimension(tables.dims, at, j)
        prepare(tables, theta, ZERO, at, rows, ZERO)
        groups, lanes = _points_of(first, y, shared)
        for group in range(groups[0], groups[1]):
            if shared:
                spread_row(tables, place(tables, node, group, ZERO, shared), rows, work)
            for lane in range(lanes[0], lanes[1], WIDTH):
                at = place(tables, node, group, lane, shared)
                gate(tables, y, at, work)
                for i in range(at.n_parents, j):
                    absorb(tables, y, at, work, i)
                log_mass = log(exponentiate(work, at.n_kernels)[1])
                origin, unit = units(tables, at, work, dim)
                for k in range(at.n_kernels):
                    centre, inverse = kernel_at(work, dim, k, at.n_kernels)
                    store(out.log_weights, (k, group, lane), work.log_weights[k] - log_mass)
                    store(out.centres, (k, group, lane), origin + unit * centre)
                    store(out.bandwidths, (k, group, lane), unit / inverse)


@inline
def _weigh_by_limits(
    domains: Domains | None, tables: Tables, at: Place, work: Scratch, dim: Dimension, mass: Lanes
) -> tuple[Lanes, Lanes]:
    """Give `work.weights` the kernels' shares within the limits.

    Return their new sum, and the log probability of the limits.
    """
    zero = filled(mass, 0.0)
    if domains is None:
        return mass, zero
    if not len(domains.limits):
        return mass, zero
    seen = observe(domains, dim.output, at, zero + math.nan)
    origin, unit = units(tables, at, work, dim)
    n = at.n_kernels
    for k in range(n):
        centre, inverse = kernel_at(work, dim, k, at.n_kernels)
        c = inverse / unit
        u = -c * (origin + unit * centre)
        work.by_u[k] = work.log_weights[k]  # kept here, for the value that will be drawn
        work.log_weights[k] += own_term(tables.family, seen, k, n, u, c, log(c))[0]
    peak, within = exponentiate(work, n)
    for k in range(n):
        work.log_weights[k] = work.by_u[k]
    return within, peak + log(within / mass)


@inline
def _draw(
    tables: Tables, at: Place, work: Scratch, dim: Dimension, pick: Lanes, draw: Lanes
) -> tuple[Lanes, Lanes]:
    """Return a draw and its innovation, from the kernel that `pick` chooses by `work.weights`."""
    below = moment = middle = sharpness = chosen = filled(pick, 0.0)
    n_classes = count_classes(tables.domains, dim.output)
    for k in range(at.n_kernels):
        centre, inverse = kernel_at(work, dim, k, at.n_kernels)
        if n_classes:
            centre = filled(centre, k * n_classes // at.n_kernels)
        # The last kernel with weight whose stretch begins at or before pick.
        passed = where(work.weights[k] > 0.0, below, math.inf) > pick
        middle = where(passed, middle, centre)
        sharpness = where(passed, sharpness, inverse)
        chosen = where(passed, chosen, filled(pick, k))
        below += work.weights[k]
        moment += work.weights[k] * centre
    origin, unit = units(tables, at, work, dim)
    free = middle + draw / sharpness
    innovation = middle - moment / below if n_classes else unit * (free - moment / below)
    if not is_confined(tables.domains, dim.output):
        return origin + unit * free, innovation
    picked: Any = chosen, origin + unit * middle, unit / sharpness
    return draw_within(tables.domains, tables.family, dim.output, at, picked, draw), innovation


@inline
def _visit_points(tables: Tables, y: Array, job: Visit, at: Place, work: Scratch) -> Lanes:
    """Draw and score a node's outputs at 32 points, and return the sum of their terms."""
    picks, draws = job.noise
    mass = gate(tables, y, at, work)
    node_term = zero = filled(mass, 0.0)
    for j in range(at.n_parents, at.n_dims):
        dim = dimension(tables.dims, at, j)
        here = dim.output, at.group, at.lane
        value = load(y, here)
        given = where(value == value, 1.0, zero) if len(picks) else zero + 1.0
        term = zero
        if not every(given > 0.0):
            within, term = _weigh_by_limits(tables.domains, tables, at, work, dim, mass)
            noise = dim.output, at.group if picks.shape[1] > 1 else ZERO, at.lane
            pick = load(picks, noise) * within
            drawn, innovation = _draw(tables, at, work, dim, pick, load(draws, noise))
            if len(job.innovations):
                store(job.innovations, here, innovation)
            store(y, here, where(given > 0.0, value, drawn))
        scored = len(job.by_output) + len(job.by_node) > 0 and not every(given == 0.0)
        if scored or j + 1 < at.n_dims:
            log_jacobian = absorb(tables, y, at, work, j)
            peak, after = exponentiate(work, at.n_kernels)
            term = where(given > 0.0, log_jacobian + peak + log(after / mass), term)
            mass = after
        if len(job.by_output):
            store(job.by_output, here, term)
        node_term += term
    return node_term


@kernel
def visit(part: Part, tables: Tables, theta: Theta, y: Array, job: Visit) -> None:
    """Visit a part of the nodes in turn. Only scores can be split, since draws need the parents."""
    shared = job.shared > 0
    rows = make_scratch(tables)
    work = make_scratch(tables) if shared else rows
    start, stop = span(part, len(job.nodes), 1)
    for index in range(start, stop):
        node = job.nodes[index]
        n_constant = count_constant(tables, place(tables, node, ZERO, ZERO, NO))
        for first in range(0, theta.offset.shape[1], WIDTH):
            at = place(tables, node, ZERO, first, NO)
            prepare(tables, theta, ZERO, at, rows, n_constant if first else ZERO)
            groups, lanes = _points_of(first, y, shared)
            for group in range(groups[0], groups[1]):
                if shared:
                    spread_row(tables, place(tables, node, group, ZERO, shared), rows, work)
                for lane in range(lanes[0], lanes[1], WIDTH):
                    at = place(tables, node, group, lane, shared)
                    term = _visit_points(tables, y, job, at, work)
                    if len(job.by_node):
                        store(job.by_node, (index, group, lane), term)
