"""Conditioning and ancestral sampling. Plain twins: `ReferenceBackend.condition` and `.sample`."""

import math
from typing import Any

from lightnson.backends.arrays import Array
from lightnson.backends.layout import FIRST_DIM, FIRST_OWN, OUTPUT, Tables, Theta
from lightnson.backends.protocol import Conditional, Noise

from .access import load, store
from .functions import exp_clamped
from .jit import inline, kernel
from .lanes import WIDTH, every, splat, where
from .node import (
    Place,
    absorb,
    begin,
    diagonal,
    framed,
    kernel_at,
    log_scale,
    make_scratch,
    normalize,
    place,
)


@inline
def _units(tables: Tables, theta: Theta, y: Array, at: Place, j: int) -> Any:
    """Return the origin and the unit, in y, of own dimension j."""
    inverse = 1 / diagonal(tables, at, j)
    unit = inverse * exp_clamped(log_scale(tables, theta, at, j))
    return -inverse * framed(tables, theta, y, at, j, j), unit


@kernel
def condition(
    tables: Tables, theta: Theta, y: Array, shared: bool, node: int, j: int, out: Conditional
) -> None:
    """Write the mixture of a node's dimension j, given those before it, to `out`."""
    work = make_scratch(tables, j)
    n_parents = tables.nodes[node, FIRST_OWN] - tables.nodes[node, FIRST_DIM]
    for group in range(y.shape[1]):
        for lane in range(0, y.shape[2], WIDTH):
            at = place(tables, node, group, lane, shared, 0)
            begin(tables, theta, at, work)
            for i in range(j):
                absorb(tables, theta, y, at, work, i, n_parents)
            normalize(work, tables.n_kernels)
            origin, unit = _units(tables, theta, y, at, j)
            for k in range(tables.n_kernels):
                centre, followed, log_bandwidth = kernel_at(tables, theta, at, work, j, k)
                store(out.log_weights, (k, group, lane), work.log_weights[k])
                store(out.centres, (k, group, lane), origin + unit * (centre + followed))
                store(out.bandwidths, (k, group, lane), unit * exp_clamped(log_bandwidth))


@kernel
def sample(
    tables: Tables,
    theta: Theta,
    y: Array,
    shared: bool,
    span: tuple[int, int],
    noise: Noise,
    log_prob: Array,
) -> None:
    """Fill the NaNs of nodes span[0] up to span[1], and score the rest if `log_prob` has rows."""
    first, last = span
    picks, draws = noise
    n = tables.n_kernels
    work = make_scratch(tables, tables.most_dims)
    zero = splat(tables.gain.dtype.type(0))
    for group in range(y.shape[1]):
        noise_group = group if picks.shape[1] > 1 else 0
        for node in range(first, last):
            n_parents = tables.nodes[node, FIRST_OWN] - tables.nodes[node, FIRST_DIM]
            m = tables.nodes[node + 1, FIRST_DIM] - tables.nodes[node, FIRST_DIM]
            for lane in range(0, y.shape[2], WIDTH):
                at = place(tables, node, group, lane, shared, 0)
                begin(tables, theta, at, work)
                for j in range(m):
                    output = tables.dims[at.first_dim + j, OUTPUT]
                    given = zero
                    if j >= n_parents:
                        if j == n_parents:
                            normalize(work, n)
                        value = load(y, (output, group, lane))
                        given = where(value == value, 1.0, zero)
                    if j >= n_parents and not every(given > 0.0):
                        pick = load(picks, (output, noise_group, lane))
                        below = middle = spread = zero
                        for k in range(n):
                            centre, followed, width = kernel_at(tables, theta, at, work, j, k)
                            # The last kernel with weight whose stretch begins at or before pick.
                            passed = where(work.weights[k] > 0.0, below, 2.0) > pick
                            middle = where(passed, middle, centre + followed)
                            spread = where(passed, spread, width)
                            below += work.weights[k]
                        origin, unit = _units(tables, theta, y, at, j)
                        draw = load(draws, (output, noise_group, lane))
                        drawn = origin + unit * (middle + exp_clamped(spread) * draw)
                        store(y, (output, group, lane), where(given > 0.0, value, drawn))
                    if j == m - 1 and (every(given == 0.0) or not len(log_prob)):
                        if len(log_prob):
                            store(log_prob, (output, group, lane), zero)
                        break  # nothing more depends on this node's weights
                    absorb(tables, theta, y, at, work, j, n_parents)
                    if j >= n_parents:
                        term = normalize(work, n) - work.log_scale[j]
                        term += math.log(diagonal(tables, at, j))
                        if len(log_prob):
                            store(log_prob, (output, group, lane), where(given > 0.0, term, 0.0))
