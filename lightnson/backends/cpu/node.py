"""The canonical node's forward steps, on lanes. Plain twin: `reference._Mixture`.

`prepare` works out a node's parameters for 32 rows of θ. The steps after it take 32 points at a
time: one for each of those rows, or all of one row. So their memory stays in the nearest cache.
"""

import math
from typing import Any, NamedTuple

from lightnson.backends.arrays import Array
from lightnson.backends.domains import Domains
from lightnson.backends.families import GAUSSIAN, LAPLACE, LOGISTIC, STUDENT_T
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

from .access import item, lane_of, load, stack
from .domains import is_confined, observe, own_term, view
from .functions import (
    clamp,
    exp_clamped,
    exp_negative,
    factored_density,
    join_factors,
    log_density,
)
from .jit import ZERO, allocating, inline
from .lanes import WIDTH, Lanes, every, filled, splat, where
from .memory import aligned_zeros

_MOST_FACTOR = 1e37  # whose logarithm float32 can still take


class Place(NamedTuple):
    """The node, and the 32 points of y (D, groups, lanes), that are being worked on."""

    first_dim: int
    first_row: int
    n_parents: int
    n_dims: int
    n_kernels: int
    group: int
    lane: int
    shared: bool  # True: they all belong to row `group` of θ. False: to rows `lane` onwards.


class Dimension(NamedTuple):
    """One of a node's dimensions."""

    number: int
    output: int
    row: int  # of its shift, among the node's
    link: int  # the first dimension that it follows


class Scratch(NamedTuple):
    """What the forward steps leave behind, as lanes, for dimension j and kernel k.

    `ready` has the node's rows of θ as the points need them: a logit less its parents' log
    bandwidths, a shift with its offset, a centre as it is where the linked dimensions are 0, and
    exp(-x) for a logarithm x. `raw` has those rows that it changes.
    """

    ready: Any  # [row]
    raw: Any  # [row]; for the logits, the sums of the log bandwidths
    log_weights: Any  # [k]
    weights: Any  # [k], as of the last `exponentiate`
    values: Any  # [j] what the frame reads
    v: Any  # [j]
    by_u: Any  # [j * N + k] the derivatives of a confined output's terms
    by_log_c: Any


@allocating
def allocate(tables: Tables, size: int) -> Any:
    """Return zeroed scratch lanes of the layout's float type."""
    return stack(aligned_zeros(tables.gain, size * WIDTH).reshape(size, WIDTH))


@allocating
def make_scratch(tables: Tables) -> Scratch:
    """Allocate for any of the nodes."""
    n = tables.most_kernels
    m = tables.most_dims
    return Scratch(
        allocate(tables, tables.most_rows),
        allocate(tables, tables.most_rows),
        allocate(tables, n),
        allocate(tables, n),
        allocate(tables, m),
        allocate(tables, m),
        allocate(tables, m * n),
        allocate(tables, m * n),
    )


@inline
def place(tables: Tables, node: int, group: int, lane: int, shared: bool) -> Place:
    """Return the place of these points in this node."""
    first_dim = item(tables.nodes, (node, FIRST_DIM))
    first_row = item(tables.nodes, (node, FIRST_ROW))
    n_parents = item(tables.nodes, (node, FIRST_OWN)) - first_dim
    n_dims = item(tables.nodes, (node + 1, FIRST_DIM)) - first_dim
    n_kernels = item(tables.nodes, (node, N_KERNELS))
    return Place(first_dim, first_row, n_parents, n_dims, n_kernels, group, lane, shared)


@inline
def dimension(dims: Array, at: Place, j: int) -> Dimension:
    """Return the node's dimension j."""
    dim = at.first_dim + j
    row = item(dims, (dim, ROW)) - at.first_row
    return Dimension(
        j, item(dims, (dim, OUTPUT)), row, item(dims, (dim, FIRST_LINK)) - at.first_dim
    )


@inline
def _parameter(tables: Tables, theta: Theta, tile: int, at: Place, row: int) -> Lanes:
    value = splat(item(theta.bias, at.first_row + row))
    source = item(tables.source, at.first_row + row)
    if source >= 0:
        predicted = load(theta.predicted, (source - tile, at.lane))
        value += item(tables.gain, at.first_row + row) * predicted
    return value


@inline
def count_constant(tables: Tables, at: Place) -> int:
    """Return how many dimensions have the same kernels in every row: all, the parents, or none."""
    for j in range(at.n_dims):
        dim = dimension(tables.dims, at, j)
        for row in range(dim.row + 2, dim.row + 2 + (2 + j - dim.link) * at.n_kernels):
            if item(tables.source, at.first_row + row) >= 0:
                return at.n_parents if j >= at.n_parents else ZERO
    return at.n_dims


@inline
def prepare(tables: Tables, theta: Theta, tile: int, at: Place, work: Scratch, kept: int) -> None:
    """Fill `work.ready` and `work.raw` for the rows from `at.lane` on.

    `theta.predicted` begins at the predicted row `tile`. The kernels of the first `kept`
    dimensions are in place already.
    """
    n = at.n_kernels
    for k in range(n if kept == 0 else 0):
        work.raw[k] = filled(work.raw[k], 0.0)
    for j in range(at.n_dims):
        _, _, row, link = dimension(tables.dims, at, j)
        offset = load(theta.offset, (at.first_dim + j, at.lane))
        work.ready[row] = _parameter(tables, theta, tile, at, row) + offset
        logarithm = clamp(_parameter(tables, theta, tile, at, row + 1), LOG_LIMIT)
        work.raw[row + 1] = logarithm
        work.ready[row + 1] = exp_clamped(-logarithm)
        for k in range(n if j >= kept else 0):
            own = row + 2 + k
            logarithm = clamp(_parameter(tables, theta, tile, at, own + n), LOG_LIMIT)
            work.raw[own + n] = logarithm
            work.ready[own + n] = exp_clamped(-logarithm)
            if j < at.n_parents:
                work.raw[k] += logarithm
            work.raw[own] = centre = _parameter(tables, theta, tile, at, own)
            for i in range(link, j):
                slope_row = own + (2 + i - link) * n
                work.ready[slope_row] = slope = _parameter(tables, theta, tile, at, slope_row)
                centre -= slope * work.raw[dimension(tables.dims, at, i).row + 2 + k]
            work.ready[own] = centre
    for k in range(n):
        work.ready[k] = _parameter(tables, theta, tile, at, k) - work.raw[k]


@inline
def spread_row(tables: Tables, at: Place, rows: Scratch, work: Scratch) -> None:
    """Put row `at.group` of the prepared `rows` into every lane of `work`."""
    lane = at.group % WIDTH
    last = dimension(tables.dims, at, at.n_dims - 1)
    for row in range(last.row + 2 + (1 + at.n_dims - last.link) * at.n_kernels):
        work.ready[row] = splat(lane_of(rows.ready, row, lane))
    for j in range(at.n_parents, at.n_dims):
        first = dimension(tables.dims, at, j).row
        for row in range(first + 1, first + 2 + 2 * at.n_kernels):
            work.raw[row] = splat(lane_of(rows.raw, row, lane))


@inline
def diagonal(tables: Tables, at: Place, j: int) -> float:
    """Return frame[j, j]."""
    return item(tables.frame, item(tables.dims, (at.first_dim + j, FRAME)) + j)


@inline
def framed(tables: Tables, at: Place, work: Scratch, dim: Dimension, stop: int) -> Lanes:
    """Return a dimension before its scaling, counting the node's first `stop` values."""
    value = -work.ready[dim.row]
    first = item(tables.dims, (at.first_dim + dim.number, FRAME))
    for i in range(stop):
        entry = item(tables.frame, first + i)
        if entry != 0:
            value += entry * work.values[i]
    return value


@inline
def units(tables: Tables, at: Place, work: Scratch, dim: Dimension) -> tuple[Lanes, Lanes]:
    """Return the origin and the unit, in y, of an own dimension."""
    inverse = 1 / diagonal(tables, at, dim.number)
    return -inverse * framed(tables, at, work, dim, dim.number), inverse / work.ready[dim.row + 1]


@inline
def kernel_at(work: Scratch, dim: Dimension, k: int, n: int) -> tuple[Lanes, Lanes]:
    """Return the centre of kernel k of n, as its links move it, and its inverse bandwidth."""
    row = dim.row + 2 + k
    centre = work.ready[row]
    row += n
    inverse = work.ready[row]
    for i in range(dim.link, dim.number):
        row += n
        centre += work.ready[row] * work.v[i]
    return centre, inverse


@inline
def standardised(work: Scratch, dim: Dimension, k: int, n: int) -> Lanes:
    """Return u of kernel k of n."""
    centre, inverse = kernel_at(work, dim, k, n)
    return clamp((work.v[dim.number] - centre) * inverse, FARTHEST)


@inline
def exponentiate(work: Scratch, n: int) -> tuple[Lanes, Lanes]:
    """Take the peak off the log weights and set `work.weights`. Return the peak, and their sum."""
    peak = work.log_weights[0]
    for k in range(1, n):
        peak = where(work.log_weights[k] > peak, work.log_weights[k], peak)
    mass = peak - peak  # zero, or NaN where no weight is finite
    for k in range(n):
        work.log_weights[k] -= peak
        work.weights[k] = weight = exp_negative(work.log_weights[k])
        mass += weight
    return peak, mass


@inline
def _parent(j: int, n_kernels: int) -> Dimension:
    """Return parent j, but for its output. It has no links, so no table is needed to place it."""
    return Dimension(j, j, n_kernels + j * (2 + 2 * n_kernels), j)


@inline
def _weigh_by_parents(family: int, at: Place, work: Scratch) -> None:
    n = at.n_kernels
    for k in range(n):
        terms = work.ready[k]
        factors = filled(terms, 1.0)
        for j in range(at.n_parents):
            u = standardised(work, _parent(j, n), k, n)
            term, factor = factored_density(family, u)
            terms += term
            factors *= factor
        log_weight = join_factors(family, terms, factors)
        if not every(factors < _MOST_FACTOR):
            terms = work.ready[k]
            for j in range(at.n_parents):
                terms += log_density(family, standardised(work, _parent(j, n), k, n))
            log_weight = where(factors < _MOST_FACTOR, log_weight, terms)
        work.log_weights[k] = log_weight


@inline
def gate(tables: Tables, y: Array, at: Place, work: Scratch) -> Lanes:
    """Weigh the kernels by their density at the parents (Eq. 21), and return the weights' sum."""
    for j in range(at.n_parents):
        output = dimension(tables.dims, at, j).output
        value = load(y, (output, at.group, at.lane))
        index = item(tables.dims, (at.first_dim + j, VIEW))
        work.values[j] = view(tables.domains, output, index, value)
    for j in range(at.n_parents):
        dim = dimension(tables.dims, at, j)
        work.v[j] = framed(tables, at, work, dim, at.n_parents) * work.ready[dim.row + 1]
    # Each family gets a loop of its own, with no branch in it.
    if tables.family == GAUSSIAN:
        _weigh_by_parents(ZERO + GAUSSIAN, at, work)
    elif tables.family == STUDENT_T:
        _weigh_by_parents(ZERO + STUDENT_T, at, work)
    elif tables.family == LAPLACE:
        _weigh_by_parents(ZERO + LAPLACE, at, work)
    else:
        _weigh_by_parents(ZERO + LOGISTIC, at, work)
    return exponentiate(work, at.n_kernels)[1]


@inline
def _add_confined_terms(
    domains: Domains | None, family: int, at: Place, work: Scratch, dim: Dimension, scaling: Any
) -> None:
    if domains is None:
        return
    value, jacobian, log_jacobian = scaling
    seen = observe(domains, dim.output, at, value)
    n = at.n_kernels
    for k in range(n):
        width_row = dim.row + 2 + n + k
        c = jacobian * work.ready[width_row]
        log_c = log_jacobian - work.raw[width_row]
        found = own_term(family, seen, k, n, standardised(work, dim, k, n), c, log_c)
        term, work.by_u[dim.number * n + k], work.by_log_c[dim.number * n + k] = found
        work.log_weights[k] += term - log_jacobian  # which the callers add for every kind


@inline
def absorb(tables: Tables, y: Array, at: Place, work: Scratch, j: int) -> Lanes:
    """Add each kernel's log density in own dimension j to its weight. Return log dv/dy."""
    dim = dimension(tables.dims, at, j)
    special = is_confined(tables.domains, dim.output)
    value = load(y, (dim.output, at.group, at.lane))
    work.values[j] = where(value == value, value, 0.0) if special else value
    work.v[j] = framed(tables, at, work, dim, j + 1) * work.ready[dim.row + 1]
    jacobian = diagonal(tables, at, j) * work.ready[dim.row + 1]
    log_jacobian = math.log(diagonal(tables, at, j)) - work.raw[dim.row + 1]
    if special:
        scaling = value, jacobian, log_jacobian
        _add_confined_terms(tables.domains, tables.family, at, work, dim, scaling)
        return log_jacobian
    n = at.n_kernels
    for k in range(n):
        term = log_density(tables.family, standardised(work, dim, k, n))
        work.log_weights[k] += term - work.raw[dim.row + 2 + n + k]
    return log_jacobian
