"""Summaries of each row's distribution, from the exact engine or from clouds of particles."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from lightnson._base.checks import warn
from lightnson._base.cloud import Cloud
from lightnson._inference import exact
from lightnson._inference.particles import ParticleEngine
from lightnson.backends import threads
from lightnson.backends.arrays import Array

from .queries import Chunk, Query

_DEFAULT_EXACT_TOL = 1e-3
# A quantile, or a face of a box, is placed by the points beyond it. A cloud grows to have so many.
_POINTS_BEYOND_QUANTILE = 4
_POINTS_BEYOND_FACE = 10
_MOST_POINTS_FOR_TAILS = 1 << 17

# It is given some rows, and their cloud, which may lie on a device.
OfCloud: TypeAlias = Callable[[Array, Cloud], Array]
# It is given the places of some rows in their chunk, their points (D, n, M) and any weights.
_Visit: TypeAlias = Callable[[slice, Array, Array | None], None]
# It is given one output's marginal, its rows, and its place among the columns.
OfMarginal: TypeAlias = Callable[[exact.Marginal, Array, int], Array]


def points_for_tail(tail: float) -> float:
    """Return the points that a cloud needs for the quantile that cuts off this much mass."""
    return min(_POINTS_BEYOND_QUANTILE / tail, _MOST_POINTS_FOR_TAILS)


def points_for_box(level: float, n_outputs: int) -> float:
    """Return the points that a cloud needs for a box that holds this much mass."""
    n_faces = 2 * n_outputs
    return min(_POINTS_BEYOND_FACE * n_faces / (1 - level), _MOST_POINTS_FOR_TAILS)


def _prior_clouds(
    query: Query, engine: ParticleEngine, chunk: Chunk, work: _Visit, ordered: bool, far: bool
) -> None:
    """Visit the points of rows without evidence, a few rows at a time."""
    backend = query.backend
    noises, weights = engine.prior_noise(chunk.components, far)
    step = math.ceil(backend.summary_cells / (query.points.n_outputs * engine.size))

    def draw(start: int) -> None:
        threads.checkpoint()
        places = np.s_[start : start + step]
        whole = len(chunk.rows) <= step
        z = engine.prior([c if whole else c.take(places) for c in chunk.components], noises)
        if ordered:
            z.sort(axis=2)
        work(places, z, weights)

    backend.map(draw, range(0, len(chunk.rows), step))


def each_cloud(
    query: Query,
    work: Callable[[int, Cloud], object],
    columns: Sequence[int],
    rows: Array | None = None,
    serial: bool = False,
) -> None:
    """Call `work` with each row's cloud, on the host."""

    def visit(row: int, cloud: Cloud) -> None:
        threads.checkpoint()
        report(cloud.effective_size)
        (y,) = query.to_user(cloud.values[:, None], columns, [row])
        work(int(row), cloud._replace(values=y))

    def run(chunk: Chunk) -> None:
        for place, cloud in query.engine.clouds(chunk.components, chunk.given):
            visit(chunk.rows[place], cloud)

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

    Many rows are drawn and reduced at a time, and only their summaries leave the device.
    For rows without evidence, `ordered` clouds come sorted, which is cheaper before the maps;
    and `far` ones reach into the far tails, with weights that serve only for averages.
    """
    backend = query.backend
    engine = query.engine_with(least)
    on_device = not query.model.outputs.irregular  # those are mapped and summarised on the host

    def without_evidence(chunk: Chunk) -> None:
        results = (backend if on_device else np).empty((len(chunk.rows), *out.shape[1:]), out.dtype)

        def reduce(places: slice, z: Array, weights: Array | None) -> None:
            if not on_device:
                (z,) = backend.to_host([z])
                (weights,) = [None] if weights is None else backend.to_host([weights])
            y = query.to_user(z, columns, chunk.rows[places])
            results[places] = summary(chunk.rows[places], Cloud(y, weights, engine.size, ordered))

        _prior_clouds(query, engine, chunk, reduce, ordered, far)
        (out[chunk.rows],) = backend.to_host([results])

    def with_evidence(chunk: Chunk) -> None:
        for weighted in engine.weighted(chunk.components, chunk.given, move=True):
            sizes = weighted.effective_size
            report(sizes)
            for places, z, weights in weighted.clouds(backend.summary_cells):
                own = chunk.rows[weighted.rows[places]]
                cloud = Cloud(query.to_user(z, columns, own), weights, sizes[places])
                (out[own],) = backend.to_host([summary(own, cloud)])

    has_evidence = query.informed[:, rows].any(axis=0)
    query.each_chunk(without_evidence, rows[~has_evidence], device_rows=backend.summary_rows)
    plain = on_device and query.model.layouts[0].plain  # walls need dequantising
    with query.watching_weights() as report:
        device_rows = backend.evidence_rows if plain else 0
        query.each_chunk(with_evidence, rows[has_evidence], device_rows=device_rows)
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
    kinds = query.kinds(columns)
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


def cumulative(query: Query, columns: Sequence[int], y: Array) -> Array:
    """Return each output's probability of being at most y (n, M, columns)."""

    def share_below(rows: Array, cloud: Cloud) -> Array:
        limits = np.asarray(y[rows][..., None], like=cloud.values)
        shares = np.empty(limits.shape[:-1], np.float64, like=limits)
        for m in range(y.shape[1]):
            shares[:, m] = cloud.average(cloud.values <= limits[:, m])
        return shares

    def of_marginal(marginal: exact.Marginal, rows: Array, i: int) -> Array:
        return marginal.cdf(y[rows, :, i])

    return summarise(query, np.empty(y.shape), columns, of_marginal, share_below)
