"""Summaries of each row's distribution, from the exact engine or from clouds of particles."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from lightnson._base.checks import warn
from lightnson._nson.inference import exact
from lightnson._nson.inference.cloud import Cloud
from lightnson._nson.inference.components import at_row
from lightnson.backends import threads
from lightnson.backends.arrays import Array

from .kinds import Kinds
from .query import Chunk, Query

_DEFAULT_EXACT_TOL = 1e-3
# A quantile, or a face of a box, is placed by the points beyond it. A cloud grows to have so many.
_POINTS_BEYOND_QUANTILE = 4
_POINTS_BEYOND_FACE = 10
_MOST_POINTS_FOR_TAILS = 1 << 17

# It is given one row and its cloud; or many rows, and a cloud that may lie on a device.
OfCloud: TypeAlias = Callable[[int | Array, Cloud], Array]
# It is given one output's marginal, its rows, and its place among the columns.
OfMarginal: TypeAlias = Callable[[exact.Marginal, Array, int], Array]


def points_for_tail(tail: float) -> float:
    """Return the points that a cloud needs for the quantile that cuts off this much mass."""
    return min(_POINTS_BEYOND_QUANTILE / tail, _MOST_POINTS_FOR_TAILS)


def points_for_box(level: float, n_outputs: int) -> float:
    """Return the points that a cloud needs for a box that holds this much mass."""
    n_faces = 2 * n_outputs
    return min(_POINTS_BEYOND_FACE * n_faces / (1 - level), _MOST_POINTS_FOR_TAILS)


def each_cloud(
    query: Query,
    work: Callable[[int, Cloud], object],
    columns: Sequence[int],
    rows: Array | None = None,
    least: float = 0,
    serial: bool = False,
) -> None:
    """Call `work` with each row's cloud of at least `least` points, on the host."""
    engine = query.engine_with(least)
    n_threads = 1 if serial else query.backend.n_threads

    def visit(chunk: Chunk, place: int) -> None:
        threads.checkpoint()
        row = int(chunk.rows[place])
        cloud = engine.cloud(at_row(chunk.components, place), chunk.given[:, place])
        report(cloud.effective_size)
        (y,) = query.to_user(cloud.values[:, None], columns, [row])
        work(row, cloud._replace(values=y))

    def run(chunk: Chunk) -> None:
        threads.run(partial(visit, chunk), range(len(chunk.rows)), n_threads)

    with query.watching_weights() as report:
        query.each_chunk(run, rows, serial=serial)


def from_clouds(
    query: Query,
    out: Array,
    columns: Sequence[int],
    summary: OfCloud,
    rows: Array,
    least: float = 0,
    ordered: bool = False,
    far: bool = False,
) -> Array:
    """Fill these rows of `out` from clouds of at least `least` points, in the user's units.

    Rows without evidence are drawn and reduced many at a time, and only their summaries leave
    the device. With `ordered`, their clouds come sorted, which is cheaper before the maps.
    With `far`, they reach into the far tails, and have weights that serve only for averages.
    """
    backend = query.backend
    engine = query.engine_with(least)
    step = math.ceil(backend.summary_cells / (query.points.n_outputs * engine.size))

    def run(chunk: Chunk) -> None:
        noises, weights = engine.prior_noise(chunk.components, far)
        on_device = query.model.outputs.all_real  # the other kinds' maps and summaries are not
        if not on_device and weights is not None:
            (weights,) = backend.to_host([weights])
        results = (backend if on_device else np).empty((len(chunk.rows), *out.shape[1:]), out.dtype)

        def reduce(start: int) -> None:
            threads.checkpoint()
            places = slice(start, start + step)
            z = engine.prior([component.take(places) for component in chunk.components], noises)
            if not on_device:
                (z,) = backend.to_host([z])
            if ordered:
                z.sort(axis=2)
            y = query.to_user(z, columns, chunk.rows[places])
            results[places] = summary(chunk.rows[places], Cloud(y, weights, engine.size, ordered))

        backend.map(reduce, range(0, len(chunk.rows), step))
        (out[chunk.rows],) = backend.to_host([results]) if on_device else [results]

    def store(row: int, cloud: Cloud) -> None:
        out[row] = summary(row, cloud)

    has_evidence = query.informed[:, rows].any(axis=0)
    query.each_chunk(run, rows[~has_evidence], on_device=True)
    each_cloud(query, store, columns, rows[has_evidence], least)
    return out


def summarise(
    query: Query,
    out: Array,
    columns: Sequence[int],
    of_marginal: OfMarginal,
    of_cloud: OfCloud,
    least: float = 0,
    ordered: bool = False,
    far: bool = False,
) -> Array:
    """Fill out (n, ..., columns) from the exact engine where it applies, and else from clouds."""
    unconverged = []

    def from_marginals(chunk: Chunk) -> None:
        outputs = query.model.outputs.columns
        tol = query.tol or _DEFAULT_EXACT_TOL
        found, converged = exact.marginals(query.backend, chunk.components, outputs, tol)
        unconverged.append(not converged)
        for i, j in enumerate(columns):
            out[chunk.rows, ..., i] = of_marginal(found[j], chunk.rows, i)

    query.each_chunk(from_marginals, np.flatnonzero(query.exact_rows))
    others = np.flatnonzero(~query.exact_rows)
    from_clouds(query, out, columns, of_cloud, others, least, ordered, far)
    if any(unconverged):
        warn("the quadrature did not reach its tolerance in every row")
    return out


def quantiles(query: Query, out: Array, columns: Sequence[int], levels: Array) -> Array:
    """Fill out (n, levels, columns) with each output's quantiles."""
    kinds = Kinds.of(query, columns)
    smallest_tail = np.minimum(levels, 1 - levels).min(initial=0.5)
    return summarise(
        query,
        out,
        columns,
        lambda marginal, *_: marginal.quantile(levels).T,
        lambda _, cloud: kinds.quantile(cloud, levels),
        least=points_for_tail(smallest_tail),
        ordered=True,
    )
