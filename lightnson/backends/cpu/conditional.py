"""Conditioning and ancestral sampling. Plain twins: `ReferenceBackend.condition` and `.sample`."""

import math
from typing import Any

from lightnson.backends.arrays import Array
from lightnson.backends.domains import Domains
from lightnson.backends.layout import FIRST_DIM, OUTPUT, Tables, Theta
from lightnson.backends.protocol import Conditional, Noise

from .access import load, store
from .domains import draw_within, observe, own_term
from .functions import exp_clamped, log
from .jit import inline, kernel
from .lanes import WIDTH, Lanes, every, splat, where
from .node import (
    Place,
    Scratch,
    absorb,
    begin,
    confined,
    diagonal,
    framed,
    kernel_at,
    log_scale,
    make_scratch,
    normalize,
    place,
)


@inline
def _units(tables: Tables, theta: Theta, at: Place, work: Scratch, j: int) -> Any:
    """Return the origin and the unit, in y, of own dimension j."""
    inverse = 1 / diagonal(tables, at, j)
    unit = inverse * exp_clamped(log_scale(tables, theta, at, j))
    return -inverse * framed(tables, theta, at, work, j, j), unit


@kernel
def condition(
    tables: Tables, theta: Theta, y: Array, shared: bool, node: int, j: int, out: Conditional
) -> None:
    """Write the mixture of a node's dimension j, given those before it, to `out`."""
    work = make_scratch(tables, j)
    for group in range(y.shape[1]):
        for lane in range(0, y.shape[2], WIDTH):
            at = place(tables, node, group, lane, shared, 0)
            begin(tables, theta, y, at, work)
            for i in range(j):
                absorb(tables, theta, y, at, work, i)
            normalize(work, at.n_kernels)
            origin, unit = _units(tables, theta, at, work, j)
            for k in range(at.n_kernels):
                centre, followed, log_bandwidth = kernel_at(tables, theta, at, work, j, k)
                store(out.log_weights, (k, group, lane), work.log_weights[k])
                store(out.centres, (k, group, lane), origin + unit * (centre + followed))
                store(out.bandwidths, (k, group, lane), unit * exp_clamped(log_bandwidth))


@inline
def _weigh_by_limits(
    domains: Domains | None, tables: Tables, theta: Theta, at: Place, work: Scratch, j: int
) -> Lanes:
    """Give `work.weights` the kernels' shares within the limits, and return their log mass."""
    zero = splat(tables.gain.dtype.type(0))
    if domains is None:
        return zero
    if not len(domains.limits):
        return zero
    seen = observe(domains, tables.dims[at.first_dim + j, OUTPUT], at, zero + math.nan)
    origin, unit = _units(tables, theta, at, work, j)
    n = at.n_kernels
    for k in range(n):
        centre, followed, log_bandwidth = kernel_at(tables, theta, at, work, j, k)
        c = exp_clamped(-log_bandwidth) / unit
        u = -c * (origin + unit * (centre + followed))
        work.u[j * n + k] = work.log_weights[k]  # kept here, for the value that will be drawn
        work.log_weights[k] += own_term(tables.family, seen, k, n, u, c, log(c))[0]
    log_mass = normalize(work, n)
    for k in range(n):
        work.log_weights[k] = work.u[j * n + k]
    return log_mass


@inline
def _draw(
    tables: Tables, theta: Theta, at: Place, work: Scratch, j: int, pick: Lanes, draw: Lanes
) -> Lanes:
    """Return a draw of own dimension j, from the kernel that `pick` chooses by `work.weights`."""
    below = middle = spread = chosen = zero = splat(tables.gain.dtype.type(0))
    for k in range(at.n_kernels):
        centre, followed, width = kernel_at(tables, theta, at, work, j, k)
        # The last kernel with weight whose stretch begins at or before pick.
        passed = where(work.weights[k] > 0.0, below, 2.0) > pick
        middle = where(passed, middle, centre + followed)
        spread = where(passed, spread, width)
        chosen = where(passed, chosen, zero + k)
        below += work.weights[k]
    origin, unit = _units(tables, theta, at, work, j)
    if not confined(tables, at, j):
        return origin + unit * (middle + exp_clamped(spread) * draw)
    output = tables.dims[at.first_dim + j, OUTPUT]
    picked = chosen, origin + unit * middle, unit * exp_clamped(spread)
    return draw_within(tables.domains, tables.family, output, at, picked, draw)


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
    work = make_scratch(tables, tables.most_dims)
    zero = splat(tables.gain.dtype.type(0))
    for group in range(y.shape[1]):
        noise_group = group if picks.shape[1] > 1 else 0
        for node in range(first, last):
            m = tables.nodes[node + 1, FIRST_DIM] - tables.nodes[node, FIRST_DIM]
            for lane in range(0, y.shape[2], WIDTH):
                at = place(tables, node, group, lane, shared, 0)
                begin(tables, theta, y, at, work)
                for j in range(m):
                    output = tables.dims[at.first_dim + j, OUTPUT]
                    own = j >= at.n_parents
                    given = log_mass = zero
                    if own:
                        if j == at.n_parents:
                            normalize(work, at.n_kernels)
                        value = load(y, (output, group, lane))
                        given = where(value == value, 1.0, zero)
                    if own and not every(given > 0.0):
                        log_mass = _weigh_by_limits(tables.domains, tables, theta, at, work, j)
                        pick = load(picks, (output, noise_group, lane))
                        draw = load(draws, (output, noise_group, lane))
                        drawn = _draw(tables, theta, at, work, j, pick, draw)
                        store(y, (output, group, lane), where(given > 0.0, value, drawn))
                    if j == m - 1 and (every(given == 0.0) or not len(log_prob)):
                        if len(log_prob):
                            store(log_prob, (output, group, lane), log_mass)
                        break  # nothing more depends on this node's weights
                    absorb(tables, theta, y, at, work, j)
                    if own:
                        term = normalize(work, at.n_kernels) - work.log_scale[j]
                        term += math.log(diagonal(tables, at, j))
                        if len(log_prob):
                            store(
                                log_prob, (output, group, lane), where(given > 0.0, term, log_mass)
                            )
