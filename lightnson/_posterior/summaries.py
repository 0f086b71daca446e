"""Summaries of each row's distribution, from the exact engine or from clouds of particles."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Literal, TypeAlias

import numpy as np

from lightnson._base.checks import warn
from lightnson._base.cloud import Cloud
from lightnson._inference import exact
from lightnson._inference.components import Component
from lightnson._inference.particles import ParticleEngine
from lightnson._inference.prior import Prior
from lightnson.backends import threads
from lightnson.backends.arrays import Array

from .queries import Chunk, Query

_ENOUGH_FOR_A_MEAN = 1_000  # effective particles under evidence; with fewer, a full cloud answers
_POINTS_FOR_WEAK_ROWS = 512  # where a loose `tol` has left too few effective ones
_EXACT_KERNELS_AT_ONCE = 1 << 13
# A quantile, or a face of a box, is placed by the points beyond it. A cloud grows to have so many.
_POINTS_BEYOND_QUANTILE = 4
_POINTS_BEYOND_FACE = 10
_MOST_POINTS_FOR_TAILS = 1 << 17

# It is given some rows, and their cloud, which may lie on a device.
OfCloud: TypeAlias = Callable[[Array, Cloud], Array]
# What the clouds of rows without evidence must be good for: anything; each output alone, and so
# they come sorted; averages that the far tails carry; or means.
Aim: TypeAlias = Literal["joint", "marginals", "tails", "means"]
# It is given one output's marginal, its rows, and its place among the columns.
OfMarginal: TypeAlias = Callable[[exact.Marginal, Array, int], Array]


def points_for_tail(tail: float) -> float:
    """Return the points that a cloud needs for the quantile that cuts off this much mass."""
    return min(_POINTS_BEYOND_QUANTILE / tail, _MOST_POINTS_FOR_TAILS)


def points_for_box(level: float, n_outputs: int) -> float:
    """Return the points that a cloud needs for a box that holds this much mass."""
    n_faces = 2 * n_outputs
    return min(_POINTS_BEYOND_FACE * n_faces / (1 - level), _MOST_POINTS_FOR_TAILS)


def without_evidence(
    query: Query,
    out: Array,
    rows: Array,
    plan: Callable[[Sequence[Component]], Prior],
    summary: Callable[[Prior, Sequence[Component], Array], Array],
    on_device: bool,
) -> None:
    """Fill these rows of `out`. `summary` is given a few at a time, with their components."""
    backend = query.backend

    def run(chunk: Chunk) -> None:
        prior = plan(chunk.components)
        step = math.ceil(backend.summary_cells / (query.points.n_outputs * prior.size))
        results = (backend if on_device else np).empty((len(chunk.rows), *out.shape[1:]), out.dtype)

        def reduce(start: int) -> None:
            threads.checkpoint()
            places = np.s_[start : start + step]
            whole = len(chunk.rows) <= step
            own = [c if whole else c.take(places) for c in chunk.components]
            results[places] = summary(prior, own, chunk.rows[places])

        backend.map(reduce, range(0, len(chunk.rows), step))
        (out[chunk.rows],) = backend.to_host([results])

    query.each_chunk(run, rows, device_rows=backend.summary_rows)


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


def _with_evidence(
    query: Query,
    out: Array,
    columns: Sequence[int],
    summary: OfCloud,
    rows: Array,
    engine: ParticleEngine,
    enough: float = 0,
    quick: bool = False,
) -> Array:
    """Fill these rows of `out`, and return those that are left.

    With `enough`, it is only a first try, which leaves the rows with fewer effective particles.
    A `quick` one neither moves nor anneals them.
    """
    if not len(rows):
        return rows
    backend = query.backend
    is_done = np.zeros(len(out), bool)

    def run(chunk: Chunk) -> None:
        for weighted in engine.weighted(chunk.components, chunk.given, not quick, enough):
            sizes = weighted.effective_size
            report(sizes)
            for places, z, weights in weighted.clouds(backend.summary_cells):
                own = chunk.rows[weighted.rows[places]]
                cloud = Cloud(query.to_user(z, columns, own), weights, sizes[places])
                (out[own],) = backend.to_host([summary(own, cloud)])
                is_done[own] = True

    # Irregular outputs are mapped on the host, and walls need dequantising there.
    on_device = not query.model.outputs.irregular and query.model.layouts[0].plain
    with query.watching_weights() as report:
        query.each_chunk(run, rows, device_rows=backend.evidence_rows if on_device else 0)
    return rows[~is_done[rows]]


def from_clouds(
    query: Query,
    out: Array,
    columns: Sequence[int],
    summary: OfCloud,
    rows: Array,
    least: float = 0,
    aim: Aim = "joint",
) -> Array:
    """Fill these rows of `out` from clouds of at least `least` points, in the user's units.

    Many rows are drawn and reduced at a time, and only their summaries leave the device.
    """
    if not len(rows):
        return out
    backend = query.backend
    engine = query.marginal_engines[0] if aim == "means" else query.engine_with(least)
    on_device = not query.model.outputs.irregular  # those are mapped and summarised on the host

    plan = partial(engine.prior, far=aim == "tails")

    def of_prior(prior: Prior, components: Sequence[Component], rows: Array) -> Array:
        ways = {"marginals": prior.marginal, "means": prior.controlled}
        z, weights = ways.get(aim, prior.joint)(components)
        if not on_device:
            (z,) = backend.to_host([z])
            (weights,) = [None] if weights is None else backend.to_host([weights])
        y = query.to_user(z, columns, rows)
        return summary(rows, Cloud(y, weights, engine.size, ordered=aim == "marginals"))

    has_evidence = query.informed[:, rows].any(axis=0)
    without_evidence(query, out, rows[~has_evidence], plan, of_prior, on_device)
    rows = rows[has_evidence]
    answer = partial(_with_evidence, query, out, columns, summary)
    if aim == "means" and query.tol is None:
        rows = answer(rows, engine, _ENOUGH_FOR_A_MEAN, quick=True)
    elif engine.size < _POINTS_FOR_WEAK_ROWS:
        rows = answer(rows, engine, query.weak_size)
    answer(rows, query.engine_with(max(least, _POINTS_FOR_WEAK_ROWS)))
    return out


def exactly(query: Query, out: Array, columns: Sequence[int], summary: OfMarginal) -> None:
    """Fill the rows of `out` that the exact engine answers."""
    unconverged = []

    def run(chunk: Chunk) -> None:
        outputs = query.model.outputs
        found, converged = exact.marginals(query.backend, chunk.components, outputs, query.tol)
        unconverged.append(not converged)
        for i, j in enumerate(columns):
            out[chunk.rows, ..., i] = summary(found[j], chunk.rows, i)

    if not query.exact_rows.any():
        return
    # A cheap row needs many others in its chunk, to share the cost of the calls.
    size = _EXACT_KERNELS_AT_ONCE // sum(layout.n_kernels for layout in query.model.layouts)
    query.each_chunk(run, np.flatnonzero(query.exact_rows), size)
    if any(unconverged):
        warn("the quadrature did not reach its tolerance in every row")


def summarise(
    query: Query,
    out: Array,
    columns: Sequence[int],
    of_marginal: OfMarginal,
    of_cloud: OfCloud,
    least: float = 0,
    aim: Aim = "joint",
) -> Array:
    """Fill out (n, ..., columns) from the exact engine where it applies, and else from clouds."""
    exactly(query, out, columns, of_marginal)
    return from_clouds(query, out, columns, of_cloud, np.flatnonzero(~query.exact_rows), least, aim)
