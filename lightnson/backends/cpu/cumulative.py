"""Each output's CDF given what comes before it. Plain twin: `ReferenceBackend.cdf`."""

from lightnson.backends.arrays import Array
from lightnson.backends.layout import Tables, Theta

from .access import item, store
from .jit import NO, YES, ZERO, inline, kernel
from .lanes import WIDTH, filled
from .node import (
    Place,
    Scratch,
    absorb,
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
from .tails import mass_below


@inline
def _at_points(
    tables: Tables, y: Array, probes: Array, at: Place, work: Scratch, out: Array
) -> None:
    mass = gate(tables, y, at, work)
    for j in range(at.n_parents, at.n_dims):
        dim = dimension(tables.dims, at, j)
        origin, unit = units(tables, at, work, dim)
        centres, inverses = work.by_u, work.by_log_c  # which only a gradient would read
        for k in range(at.n_kernels):
            centres[k], inverses[k] = kernel_at(work, dim, k, at.n_kernels)
        for p in range(probes.shape[2]):
            v = (item(probes, (dim.output, at.group, p)) - origin) / unit
            below = filled(mass, 0.0)
            for k in range(at.n_kernels):
                u = (v - centres[k]) * inverses[k]
                below += work.weights[k] * mass_below(tables.family, u)
            store(out, (dim.output, at.group, p, at.lane), below / mass)
        if j + 1 < at.n_dims:
            absorb(tables, y, at, work, j)
            mass = exponentiate(work, at.n_kernels)[1]


@kernel
def cdf(tables: Tables, theta: Theta, y: Array, probes: Array, out: Array) -> None:
    """Write the masses (D, n, P, M) below the probes (D, n, P)."""
    rows = make_scratch(tables)
    work = make_scratch(tables)
    for node in range(len(tables.nodes) - 1):
        for group in range(y.shape[1]):
            if group % WIDTH == 0:
                prepare(tables, theta, ZERO, place(tables, node, ZERO, group, NO), rows, ZERO)
            spread_row(tables, place(tables, node, group, ZERO, YES), rows, work)
            for lane in range(0, y.shape[2], WIDTH):
                _at_points(tables, y, probes, place(tables, node, group, lane, YES), work, out)
