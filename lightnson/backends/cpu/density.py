"""Density and gradient in one pass. Plain twin: `ReferenceBackend.log_prob_grad`."""

from typing import Any, NamedTuple

from lightnson.backends.arrays import Array
from lightnson.backends.layout import FIRST_ROW, LOG_LIMIT, Tables, Theta

from .access import item, load, store
from .domains import is_confined
from .functions import log, score
from .jit import NO, ZERO, allocating, inline, kernel
from .lanes import WIDTH, Lanes, filled, total, where
from .node import (
    Place,
    Scratch,
    absorb,
    allocate,
    count_constant,
    dimension,
    exponentiate,
    gate,
    make_scratch,
    place,
    prepare,
    standardised,
)
from .parts import Part, Span, span


class Backward(NamedTuple):
    """Scratch lanes of the backward pass. The weights include the rows' own."""

    r: Any  # [k] the weights given the parents and the outputs
    gained: Any  # [k] those, less the weights given the parents alone
    d: Any  # [j * N + k] what later dimensions' links send back
    bias: Any  # [row] the node's gradient so far, summed across lanes once at the end


@allocating
def make_passes(tables: Tables) -> tuple[Scratch, Backward]:
    """Allocate for `walk`."""
    back = Backward(
        allocate(tables, tables.most_kernels),
        allocate(tables, tables.most_kernels),
        allocate(tables, tables.most_dims * tables.most_kernels),
        allocate(tables, tables.most_rows),
    )
    return make_scratch(tables), back


@inline
def _record(
    tables: Tables, out: tuple[Theta, int], at: Place, back: Backward, row: int, value: Lanes
) -> None:
    """Note the gradient of one of the node's rows. `out` comes with its first predicted row."""
    back.bias[row] += value
    source = item(tables.source, at.first_row + row)
    if source >= 0:
        gain = item(tables.gain, at.first_row + row)
        store(out[0].predicted, (source - out[1], at.lane), gain * value)


@inline
def _dimension_gradient(
    tables: Tables,
    out: tuple[Theta, int],
    at: Place,
    work: Scratch,
    back: Backward,
    j: int,
    weight: Lanes,
) -> None:
    n = at.n_kernels
    own = j >= at.n_parents
    dim = dimension(tables.dims, at, j)
    special = is_confined(tables.domains, dim.output) and own
    v_gradient = c_total = zero = filled(weight, 0.0)
    for k in range(n):
        jk = j * n + k
        row = dim.row + 2 + k
        u = standardised(work, dim, k, n)
        share = back.r[k] if own else back.gained[k]
        u_gradient = share * (work.by_u[jk] if special else score(tables.family, u))
        c_gradient = share * work.by_log_c[jk] if special else share
        c_total += c_gradient
        residual_gradient = u_gradient * work.ready[row + n]
        d_gradient = residual_gradient + back.d[jk]
        back.d[jk] = zero
        v_gradient += d_gradient
        _record(tables, out, at, back, row, -d_gradient)  # Eq. 26
        free = abs(work.raw[row + n]) < LOG_LIMIT
        gradient = where(free, -c_gradient - u_gradient * u, 0.0)  # Eq. 30
        _record(tables, out, at, back, row + n, gradient)
        row += n
        for i in range(dim.link, j):
            row += n
            deviation = work.v[i] - work.raw[dimension(tables.dims, at, i).row + 2 + k]
            back.d[i * n + k] -= residual_gradient * work.ready[row]
            _record(tables, out, at, back, row, -residual_gradient * deviation)
    shift_gradient = -v_gradient * work.ready[dim.row + 1]
    store(out[0].offset, (at.first_dim + j, at.lane), shift_gradient)
    _record(tables, out, at, back, dim.row, shift_gradient)
    if not special:
        c_total = weight if own else zero  # which is what the shares sum to
    free = abs(work.raw[dim.row + 1]) < LOG_LIMIT
    scale_gradient = where(free, -v_gradient * work.v[j] - c_total, 0.0)
    source = tables.source[at.first_row + dim.row + 1]
    if own or source < 0:
        _record(tables, out, at, back, dim.row + 1, scale_gradient)
    else:  # tied to an own output's scale, whose gradient is in place by now
        back.bias[dim.row + 1] += scale_gradient
        index = source - out[1], at.lane
        gain = tables.gain[at.first_row + dim.row + 1]
        store(out[0].predicted, index, load(out[0].predicted, index) + gain * scale_gradient)


@inline
def walk(
    tables: Tables,
    theta: Theta,
    tile: int,
    nodes: Span,
    points: tuple[Array, Array],
    passes: tuple[Scratch, Backward],
    result: Array,
    out: Theta,
) -> None:
    """Write some nodes' log densities to the first rows of `result`, and the gradient to `out`.

    `points` are y (D, 1, n) and the rows' weights. The predicted rows begin at `tile`. Each is
    read before its gradient is written, so the two may share memory.
    """
    y, row_weights = points
    work, back = passes
    for node in range(nodes[0], nodes[1]):
        first_row = tables.nodes[node, FIRST_ROW]
        n_constant = count_constant(tables, place(tables, node, ZERO, ZERO, NO))
        for lane in range(0, y.shape[2], WIDTH):
            at = place(tables, node, ZERO, lane, NO)
            weight = load(row_weights, lane)
            prepare(tables, theta, tile, at, work, n_constant if lane else ZERO)
            before = gate(tables, y, at, work)
            for k in range(at.n_kernels):
                back.gained[k] = work.weights[k] * (-weight / before)
            value = filled(weight, 0.0)
            for j in range(at.n_parents, at.n_dims):
                value += absorb(tables, y, at, work, j)
            peak, after = exponentiate(work, at.n_kernels)
            store(result, (node - nodes[0], lane), value + peak + log(after / before))
            for k in range(at.n_kernels):
                back.r[k] = work.weights[k] * (weight / after)
                back.gained[k] += back.r[k]
                _record(tables, (out, tile), at, back, k, back.gained[k])  # Eq. 31
            for j in range(at.n_dims - 1, -1, -1):
                _dimension_gradient(tables, (out, tile), at, work, back, j, weight)
        for row in range(tables.nodes[node + 1, FIRST_ROW] - first_row):
            out.bias[first_row + row] = total(back.bias[row])
            back.bias[row] = filled(back.bias[row], 0.0)


@kernel
def log_prob_grad(
    part: Part, tables: Tables, theta: Theta, points: tuple[Array, Array], result: Array, out: Theta
) -> None:
    """Call `walk` on a part of the nodes."""
    nodes = span(part, len(result), 1)
    walk(tables, theta, ZERO, nodes, points, make_passes(tables), result[nodes[0] :], out)
