"""Density and gradient in one pass. Plain twin: `ReferenceBackend.log_prob_grad`."""

import math
from typing import Any, NamedTuple

from lightnson.backends.arrays import Array
from lightnson.backends.layout import (
    FIRST_DIM,
    FIRST_LINK,
    FIRST_ROW,
    LOG_LIMIT,
    ROW,
    Tables,
    Theta,
)

from .access import item, load, store
from .functions import exp_clamped, score
from .jit import allocating, inline, kernel, subroutine
from .lanes import WIDTH, Lanes, splat, total, where
from .node import (
    Place,
    Scratch,
    absorb,
    allocate,
    begin,
    confined,
    diagonal,
    make_scratch,
    normalize,
    parameter,
    place,
)


class DensityTask(NamedTuple):
    """What one call is to do."""

    nodes: Array
    shared: bool  # as in `Place`
    first_predicted: int
    row_weights: Array  # empty where no gradient is wanted


class Backward(NamedTuple):
    """Scratch lanes of the backward pass."""

    q: Any  # [k] the weights given the parents
    d: Any  # [j * N + k] what later dimensions' links send back
    bias: Any  # [row] the node's gradient so far, summed across lanes once at the end


@inline
def _record(tables: Tables, out: Theta, at: Place, back: Backward, row: int, value: Lanes) -> None:
    back.bias[row - at.first_row] += value
    source = item(tables.source, row)
    if source >= 0:
        store(out.predicted, (source - at.first_predicted, at.lane), item(tables.gain, row) * value)


@inline
def _dimension_gradient(
    tables: Tables,
    theta: Theta,
    out: Theta,
    at: Place,
    work: Scratch,
    back: Backward,
    j: int,
    own: bool,
    weight: Lanes,
) -> None:
    n = at.n_kernels
    special = confined(tables, at, j)
    dim = at.first_dim + j
    first_row = tables.dims[dim, ROW]
    v_gradient = c_total = zero = splat(tables.gain.dtype.type(0))
    for k in range(n):
        jk = j * n + k
        row = first_row + 2 + k
        share = weight * (work.weights[k] if own else work.weights[k] - back.q[k])
        u_gradient = share * (work.by_u[jk] if special else score(tables.family, work.u[jk]))
        c_gradient = share * work.by_log_c[jk] if special else share
        c_total += c_gradient
        residual_gradient = u_gradient * work.inverse_bandwidth[jk]
        d_gradient = residual_gradient + back.d[jk]
        back.d[jk] = zero
        v_gradient += d_gradient
        _record(tables, out, at, back, row, -d_gradient)  # Eq. 26
        free = abs(work.log_bandwidth[jk]) < LOG_LIMIT
        gradient = where(free, -c_gradient - u_gradient * work.u[jk], 0.0)  # Eq. 30
        _record(tables, out, at, back, row + n, gradient)
        row += 2 * n
        for i in range(tables.dims[dim, FIRST_LINK] - at.first_dim, j):
            back.d[i * n + k] -= residual_gradient * parameter(tables, theta, at, row)
            _record(tables, out, at, back, row, -residual_gradient * work.d[i * n + k])
            row += n
    shift_gradient = -v_gradient * exp_clamped(-work.log_scale[j])
    store(out.offset, (dim, at.lane), shift_gradient)
    _record(tables, out, at, back, first_row, shift_gradient)
    if not special:
        c_total = weight if own else zero  # which is what the shares sum to
    scale_gradient = -v_gradient * work.v[j] - c_total
    free = abs(work.log_scale[j]) < LOG_LIMIT
    scale_gradient = where(free, scale_gradient, 0.0)
    source = tables.source[first_row + 1]
    if own or source < 0:
        _record(tables, out, at, back, first_row + 1, scale_gradient)
    else:  # tied to an own output's scale, whose gradient is in place by now
        back.bias[first_row + 1 - at.first_row] += scale_gradient
        index = (source - at.first_predicted, at.lane)
        gain = tables.gain[first_row + 1]
        store(out.predicted, index, load(out.predicted, index) + gain * scale_gradient)


@allocating
def make_passes(tables: Tables, differentiate: bool) -> tuple[Scratch, Backward]:
    """Allocate for `walk`."""
    back = Backward(
        allocate(tables, tables.most_kernels),
        allocate(tables, tables.most_dims * tables.most_kernels * differentiate),
        allocate(tables, tables.most_rows * differentiate),
    )
    return make_scratch(tables, tables.most_dims), back


@subroutine
def walk(
    tables: Tables,
    theta: Theta,
    y: Array,
    job: DensityTask,
    passes: tuple[Scratch, Backward],
    result: Array,
    out: Theta,
) -> None:
    """Write the log densities to `result` (nodes, groups, lanes), and any gradient to `out`.

    A predicted row is last read before its gradient is written, so the two may share memory.
    """
    nodes, shared, tile, row_weights = job
    work, back = passes
    differentiate = len(row_weights) > 0
    zero = splat(tables.gain.dtype.type(0))
    for index in range(len(nodes)):
        node = nodes[index]
        at = place(tables, node, 0, 0, shared, tile)
        n = at.n_kernels
        n_parents = at.n_parents
        m = tables.nodes[node + 1, FIRST_DIM] - at.first_dim
        jacobian = 0.0
        for j in range(n_parents, m):
            jacobian += math.log(diagonal(tables, at, j))
        for group in range(y.shape[1]):
            for lane in range(0, y.shape[2], WIDTH):
                at = place(tables, node, group, lane, shared, tile)
                begin(tables, theta, y, at, work)
                value = zero + jacobian
                for j in range(m):
                    if j == n_parents:
                        normalize(work, n)
                        for k in range(n):
                            back.q[k] = work.weights[k]
                    absorb(tables, theta, y, at, work, j)
                    if j >= n_parents:
                        value -= work.log_scale[j]
                store(result, (index, group, lane), value + normalize(work, n))
                if not differentiate:
                    continue
                weight = load(row_weights, lane)
                for k in range(n):
                    gradient = weight * (work.weights[k] - back.q[k])  # Eq. 31
                    _record(tables, out, at, back, at.first_row + k, gradient)
                for j in range(m - 1, -1, -1):
                    own = j >= n_parents
                    _dimension_gradient(tables, theta, out, at, work, back, j, own, weight)
        if differentiate:
            for row in range(tables.nodes[node + 1, FIRST_ROW] - at.first_row):
                out.bias[at.first_row + row] = total(back.bias[row])
                back.bias[row] = zero


@kernel
def density(
    tables: Tables, theta: Theta, y: Array, job: DensityTask, result: Array, out: Theta
) -> None:
    """Call `walk`."""
    walk(tables, theta, y, job, make_passes(tables, len(job.row_weights) > 0), result, out)
