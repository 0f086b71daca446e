"""The canonical node's forward steps, on lanes. Plain twin: `reference._Mixture`.

A node is walked for 32 points at a time, so its scratch memory stays in the nearest cache.
Parameters are read where they lie: a constant one costs a broadcast, and no array.
"""

import math
from typing import Any, NamedTuple

from lightnson.backends.arrays import Array
from lightnson.backends.domains import Domains
from lightnson.backends.layout import (
    FARTHEST,
    FIRST_DIM,
    FIRST_LINK,
    FIRST_OWN,
    FIRST_ROW,
    FRAME,
    LOG_LIMIT,
    N_KERNELS,
    OUTPUT,
    ROW,
    VIEW,
    Tables,
    Theta,
)

from .access import item, load, stack
from .domains import is_confined, observe, own_term, view
from .functions import clamp, exp_clamped, exp_negative, log, log_density
from .jit import allocating, inline
from .lanes import WIDTH, Lanes, splat, where
from .memory import aligned_zeros


class Place(NamedTuple):
    """The node, and the 32 points of y (D, groups, lanes), that are being worked on."""

    first_dim: int
    first_row: int
    n_parents: int
    n_kernels: int
    group: int
    lane: int
    shared: bool  # True: they all belong to row `group` of θ. False: to rows `lane` onwards.
    first_predicted: int  # the row at which a tile of `Theta.predicted` begins


class Scratch(NamedTuple):
    """What the forward steps leave behind, as lanes, for dimension j and kernel k."""

    log_weights: Any  # [k]
    weights: Any  # [k], as of the last `normalize`
    values: Any  # [j] what the frame reads
    v: Any  # [j]
    log_scale: Any  # [j]
    d: Any  # [j * N + k], as are the rest
    u: Any
    log_bandwidth: Any
    inverse_bandwidth: Any
    by_u: Any  # the derivatives of a confined output's terms
    by_log_c: Any


@allocating
def allocate(tables: Tables, size: int) -> Any:
    """Return zeroed scratch lanes of the layout's float type."""
    return stack(aligned_zeros(tables.gain, size * WIDTH).reshape(size, WIDTH))


@allocating
def make_scratch(tables: Tables, m: int) -> Scratch:
    """Allocate for nodes of up to m dimensions."""
    n = tables.most_kernels
    return Scratch(
        allocate(tables, n),
        allocate(tables, n),
        allocate(tables, m + 1),
        allocate(tables, m),
        allocate(tables, m),
        allocate(tables, m * n),
        allocate(tables, m * n),
        allocate(tables, m * n),
        allocate(tables, m * n),
        allocate(tables, m * n),
        allocate(tables, m * n),
    )


@inline
def place(tables: Tables, node: int, group: int, lane: int, shared: bool, tile: int) -> Place:
    """Return the place of these points in this node."""
    first_dim = tables.nodes[node, FIRST_DIM]
    first_row = tables.nodes[node, FIRST_ROW]
    n_parents = tables.nodes[node, FIRST_OWN] - first_dim
    n_kernels = tables.nodes[node, N_KERNELS]
    return Place(first_dim, first_row, n_parents, n_kernels, group, lane, shared, tile)


@inline
def _of_rows(array: Array, index: int, at: Place) -> Lanes:
    return splat(item(array, (index, at.group))) if at.shared else load(array, (index, at.lane))


@inline
def parameter(tables: Tables, theta: Theta, at: Place, row: int) -> Lanes:
    """Return one row of θ."""
    value = splat(item(theta.bias, row))
    source = item(tables.source, row)
    if source >= 0:
        value += item(tables.gain, row) * _of_rows(theta.predicted, source - at.first_predicted, at)
    return value


@inline
def diagonal(tables: Tables, at: Place, j: int) -> float:
    """Return frame[j, j]."""
    return tables.frame[tables.dims[at.first_dim + j, FRAME] + j]


@inline
def framed(tables: Tables, theta: Theta, at: Place, work: Scratch, j: int, stop: int) -> Lanes:
    """Return dimension j before its scaling, counting the node's first `stop` values."""
    dim = at.first_dim + j
    value = -_of_rows(theta.offset, dim, at) - parameter(tables, theta, at, tables.dims[dim, ROW])
    for i in range(stop):
        entry = tables.frame[tables.dims[dim, FRAME] + i]
        if entry != 0:
            value += entry * work.values[i]
    return value


@inline
def log_scale(tables: Tables, theta: Theta, at: Place, j: int) -> Lanes:
    """Return dimension j's log scale."""
    return clamp(parameter(tables, theta, at, tables.dims[at.first_dim + j, ROW] + 1), LOG_LIMIT)


@inline
def kernel_at(tables: Tables, theta: Theta, at: Place, work: Scratch, j: int, k: int) -> Any:
    """Return kernel k's centre in dimension j, how far its links move that, and log bandwidth."""
    n = at.n_kernels
    dim = at.first_dim + j
    row = tables.dims[dim, ROW] + 2 + k
    centre = parameter(tables, theta, at, row)
    log_bandwidth = clamp(parameter(tables, theta, at, row + n), LOG_LIMIT)
    followed = splat(tables.gain.dtype.type(0))
    row += 2 * n
    for i in range(tables.dims[dim, FIRST_LINK] - at.first_dim, j):
        followed += parameter(tables, theta, at, row) * work.d[i * n + k]
        row += n
    return centre, followed, log_bandwidth


@inline
def begin(tables: Tables, theta: Theta, y: Array, at: Place, work: Scratch) -> None:
    """Start from the joint mixture's weights, and read the parents."""
    for k in range(at.n_kernels):
        work.log_weights[k] = parameter(tables, theta, at, at.first_row + k)
    for j in range(at.n_parents):
        output = tables.dims[at.first_dim + j, OUTPUT]
        value = load(y, (output, at.group, at.lane))
        work.values[j] = view(tables.domains, output, tables.dims[at.first_dim + j, VIEW], value)


@inline
def confined(tables: Tables, at: Place, j: int) -> bool:
    """Return whether dimension j is an own output with a domain or with limits."""
    return is_confined(tables.domains, tables.dims[at.first_dim + j, OUTPUT]) and j >= at.n_parents


@inline
def _add_confined_terms(
    domains: Domains | None, tables: Tables, at: Place, work: Scratch, j: int, value: Lanes
) -> None:
    if domains is None:
        return
    seen = observe(domains, tables.dims[at.first_dim + j, OUTPUT], at, value)
    log_jacobian = math.log(diagonal(tables, at, j)) - work.log_scale[j]
    jacobian = diagonal(tables, at, j) * exp_clamped(-work.log_scale[j])
    for k in range(at.n_kernels):
        jk = j * at.n_kernels + k
        c = jacobian * work.inverse_bandwidth[jk]
        log_c = log_jacobian - work.log_bandwidth[jk]
        found = own_term(tables.family, seen, k, at.n_kernels, work.u[jk], c, log_c)
        term, work.by_u[jk], work.by_log_c[jk] = found
        work.log_weights[k] += term - log_jacobian  # which the callers add for every kind


@inline
def absorb(tables: Tables, theta: Theta, y: Array, at: Place, work: Scratch, j: int) -> None:
    """Multiply each weight by its kernel's density in dimension j: Eq. 21."""
    special = confined(tables, at, j)
    value = load(y, (tables.dims[at.first_dim + j, OUTPUT], at.group, at.lane))
    stop = at.n_parents
    if j >= at.n_parents:
        work.values[j] = where(value == value, value, 0.0) if special else value
        stop = j + 1
    work.log_scale[j] = scale = log_scale(tables, theta, at, j)
    work.v[j] = v = framed(tables, theta, at, work, j, stop) * exp_clamped(-scale)
    for k in range(at.n_kernels):
        centre, followed, log_bandwidth = kernel_at(tables, theta, at, work, j, k)
        jk = j * at.n_kernels + k
        work.log_bandwidth[jk] = log_bandwidth
        work.inverse_bandwidth[jk] = inverse = exp_clamped(-log_bandwidth)
        work.d[jk] = d = v - centre
        work.u[jk] = u = clamp((d - followed) * inverse, FARTHEST)
        if not special:
            work.log_weights[k] += log_density(tables.family, u) - log_bandwidth
    if special:
        _add_confined_terms(tables.domains, tables, at, work, j, value)


@inline
def normalize(work: Scratch, n: int) -> Lanes:
    """Make the weights sum to one, and return the log of their old sum."""
    peak = work.log_weights[0]
    for k in range(1, n):
        peak = where(work.log_weights[k] > peak, work.log_weights[k], peak)
    mass = peak - peak  # zero, or NaN where no weight is finite
    for k in range(n):
        work.weights[k] = weight = exp_negative(work.log_weights[k] - peak)
        mass += weight
    log_mass = log(mass)
    inverse = 1.0 / mass
    for k in range(n):
        work.weights[k] *= inverse
        work.log_weights[k] = (work.log_weights[k] - peak) - log_mass
    return peak + log_mass
