"""The queries that evaluate the density: log_prob, credible levels and classes' probabilities.

Counting particles would give a rare class none. So each particle gives every class its exact
probability given the particle's other outputs, and those are averaged (Rao and Blackwell).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from lightnson._base.cloud import Cloud
from lightnson._inference import modes
from lightnson._inference.components import (
    BATCH,
    Component,
    ancestry,
    at_row,
    depends_on_hidden,
    fill,
)
from lightnson._inference.particles import Weighted
from lightnson._tables.between import outside, overlap
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.domains import CLASSES
from lightnson.backends.layout import Layout
from lightnson.backends.protocol import Backend

from .arguments import warn_of_unforeseen
from .queries import Chunk, Query

_CELLS = 1 << 20  # numbers that are evaluated in one call
_MOST_BATCHES = 16  # in one chunk of rows
_NESTED_POINTS = 256  # where each point's density is itself an integral

# By default a credible level gets the points of this tol, and all the usual ones if it is high.
_LEVEL_TOL = 0.045
_HIGH_LEVEL = 0.99

_MOST_TERMS = 1 << 22  # kernels × classes × particles, for one row and one member
_LEAST_POINTS = 32
_BEYOND = 32  # values past an open end of a rating, which count for its outermost class


def _rows_at_once(query: Query, cells: int) -> int:
    """Return the rows in a chunk, if each has so many cells beside its parameters."""
    widest = max(len(layout.predicted_rows) for layout in query.model.layouts)
    return int(np.clip(_CELLS // max(cells, widest, 1) // BATCH, 1, _MOST_BATCHES)) * BATCH


def log_prob(query: Query, columns: Sequence[int], y: Array, ranges: Array | None = None) -> Array:
    """Return log p(y | given) as (n, M), for y (columns, n, M) in the user's units.

    Where y is NaN, it may lie in `ranges` (2, columns, n).
    """
    outputs = query.model.outputs
    both = query.ranges
    impossible = np.zeros(y.shape[1:], bool)
    if query.ranges is not None:
        impossible |= outside(query.ranges[:, list(columns), :, None], y).any(axis=0)
    if ranges is not None:
        asked = np.full((2, len(outputs), len(query.x)), np.nan)
        asked[:, list(columns)] = ranges
        stranded = outputs.stranded(asked)
        warn_of_unforeseen(stranded.T, outputs.columns, query.model.output_names)
        y = np.fmax(y, stranded[list(columns), :, None])
        asked = outputs.without_stranded(asked)
        both = np.where(query.given_mask, np.nan, overlap(asked, query.ranges))
        empty = outputs.are_empty(both)
        impossible |= empty.any(axis=0)[:, None]
        both[:, empty] = np.nan
    _, n, n_points = y.shape
    n_outputs = len(query.model.outputs)
    result = np.empty((n, n_points))
    size = _rows_at_once(query, n_outputs * n_points)
    with query.watching_weights() as report:

        def run(chunk: Chunk) -> None:
            rows, components, given = chunk
            known = ~np.isnan(given[..., None])
            log_evidence = 0.0
            conditioned = query.informed[:, rows].any()
            if conditioned:
                log_evidence = query.engine.log_density(components, given[..., None], report, True)
            if both is not None:
                limits = outputs.limits(both[..., rows], query.model.dtype)
                components = [component._replace(limits=limits) for component in components]
            step = max(_CELLS // (n_outputs * len(rows)), 1)
            for start in range(0, n_points, step):
                threads.checkpoint()
                part = y[:, rows, start : start + step]
                values = np.full((n_outputs, *part.shape[1:]), np.nan)
                values[list(columns)] = part
                z, log_slope = query.to_model(np.where(known, np.nan, values))
                z = np.ascontiguousarray(np.where(known, given[..., None], z))
                joint = query.engine.log_density(components, z, report, conditioned)
                result[rows, start : start + step] = joint - log_evidence + log_slope.sum(axis=0)

        # Only the particles that integrate an output out need the parameters on the host.
        complete = query.known is None and len(columns) == n_outputs and not np.isnan(y).any()
        device_rows = query.backend.summary_rows if complete and both is None else 0
        query.each_chunk(run, size=size, device_rows=device_rows)
    return np.where(impossible, -np.inf, result)


def among_draws(
    query: Query, columns: Sequence[int], y: Array, compare: Callable[[float, Cloud], float]
) -> Array:
    """Compare the log density of each row of y (columns, n) with a cloud of its draws' (1, M).

    The densities are over the outputs that y has. A row that has none gives 0.
    """
    outputs = query.model.outputs
    result = np.empty(y.shape[1])
    with query.watching_weights() as report:

        def run(chunk: Chunk) -> None:
            for i, cloud in query.engine.clouds(chunk.components, chunk.given):
                threads.checkpoint()
                row = chunk.rows[i]
                components = at_row(chunk.components, i)
                given = chunk.given[:, i]
                target = np.full(len(given), np.nan)
                target[list(columns)] = y[:, row]
                z, log_slope = query.to_model(target)
                scored = ~np.isnan(target) & np.isnan(given)
                kept = scored | ~np.isnan(given)
                informed = kept | query.informed[:, row]
                if any(depends_on_hidden(c.layout, kept, informed) for c in components):
                    few = cloud.thinned(_NESTED_POINTS, cloud.values[scored.argmax()])
                    cloud = cloud._replace(values=few, weights=None)
                slopes = np.column_stack(
                    [log_slope, modes.log_slope(outputs, cloud.values, range(len(outputs)))]
                )
                # The first point is y itself, and the cloud's follow.
                points = np.column_stack([np.where(scored, z, given), cloud.values])
                points[~kept] = np.nan
                points = points[:, None]
                # Only the integral at y must be precise. The errors of the others average out.
                (at_y,) = query.engine.log_density(components, points[..., :1].copy(), report)
                rest = points[..., 1:].copy()
                (others,) = query.engine.log_density(components, rest, lambda size: None)
                density = np.append(at_y, others)
                density += slopes[scored].sum(axis=0)
                if query.ranges is not None and outside(query.ranges[..., row], target).any():
                    density[0] = -np.inf
                of_draws = cloud._replace(values=density[None, 1:])
                result[row] = compare(density[0], of_draws) if scored.any() else 0.0
                report(cloud.effective_size)

        query.each_chunk(run)
    return result


def credible_level(query: Query, columns: Sequence[int], y: Array) -> Array:
    """Return the mass that is denser than y (columns, n), over the outputs that y has."""

    def share(own: float, draws: Cloud) -> float:
        return draws.average(draws.values[0] > own)

    if query.tol is not None:
        return np.clip(among_draws(query, columns, y, share), 0, 1)
    denser = among_draws(replace(query, tol=_LEVEL_TOL), columns, y, share)
    rows = np.flatnonzero(denser > _HIGH_LEVEL)
    denser[rows] = among_draws(query.take(rows), columns, y[:, rows], share)
    return np.clip(denser, 0, 1)


def _given_the_rest(
    backend: Backend, component: Component, z: Array, output: int, values: Array, informed: Array
) -> Array:
    """Return the probabilities (n, M, K) of an output's values, at points z (D, n, M)."""
    layout = component.layout
    needed = ancestry(layout, informed | (np.arange(len(z)) == output))
    own = layout.node_of[output]
    nodes = [
        i
        for i, node in enumerate(layout.nodes)
        if output in node.parents + node.outputs and needed[node.outputs[0]]
    ]
    terms = np.zeros((*z.shape[1:], len(values)))
    if layout.domains[output].kind == CLASSES:  # each class has kernels of its own
        nodes.remove(own)
        log_weights = backend.condition(layout, component.theta, z, output).log_weights
        by_class = np.moveaxis(log_weights, 0, -1).reshape(*terms.shape, -1)
        terms += np.logaddexp.reduce(by_class, axis=-1)
    if nodes:
        points = np.repeat(z, len(values), axis=2)
        points[output] = np.tile(values, z.shape[2])
        found = backend.log_prob(layout, component.theta, points, nodes)
        terms += found.sum(axis=0, dtype=float).reshape(terms.shape)
    if component.limits is not None:
        terms = np.where(outside(component.limits[output, ..., None, None], values), -np.inf, terms)
    shares = np.exp(terms - terms.max(axis=2, keepdims=True))
    return shares / shares.sum(axis=2, keepdims=True)


def _n_points(query: Query, layout: Layout, n_values: int, share: float) -> int:
    """Return how many points a component with this share of the mass gets."""
    affordable = _MOST_TERMS // (n_values * layout.tables.most_kernels)
    return max(min(affordable, round(share * query.engine.size)), _LEAST_POINTS)


def _without_evidence(query: Query, component: Component, output: int, values: Array) -> Array:
    """Return the probabilities (n, K) of an output's values. Only its ancestors are drawn."""
    layout = component.layout
    index = layout.node_of[output]
    node = layout.nodes[index]
    is_root = not node.parents and node.outputs[0] == output
    count = 1 if is_root else _n_points(query, layout, len(values), component.weight)
    noise = query.points.noise(layout, query.engine.size, 0, count)  # the first are evenly spread
    informed = np.zeros(len(layout.domains), bool)
    n = component.theta.offset.shape[1]
    step = max(_CELLS // (count * len(values) * len(informed)), 1)
    result = np.empty((n, len(values)))
    for start in range(0, n, step):
        threads.checkpoint()
        own = component if step >= n else component.take(slice(start, start + step))
        z = np.full((len(informed), min(step, n - start), count), np.nan, layout.dtype)
        if not is_root:
            fill(query.backend, own, z, noise, range(index + 1))
        each = _given_the_rest(query.backend, own, z, output, values, informed)
        result[start : start + step] = each.mean(axis=1)
    return result


def probabilities(query: Query, output: int) -> Array:
    """Return the probabilities (n, K) of an output's classes."""
    column = query.model.outputs.columns[output]
    classes = column.classes
    assert classes is not None
    beyond = column.step * np.arange(1, _BEYOND + 1)
    further = [classes[0] - beyond, classes[-1] + beyond]
    every = np.concatenate(
        [classes, *(y for y, end in zip(further, column.support, strict=True) if np.isinf(end))]
    )
    places = np.minimum(np.searchsorted(classes, every), len(classes) - 1)
    values = column.forward(every)[0].astype(query.model.dtype)
    result = np.zeros((len(query.x), len(classes)))

    def add(rows: Array, chances: Array) -> None:
        result[rows] += chances[:, : len(classes)]
        for i in range(len(classes), len(values)):
            result[rows, places[i]] += chances[:, i]

    def without_evidence(chunk: Chunk) -> None:
        for component in chunk.components:
            add(chunk.rows, component.weight * _without_evidence(query, component, output, values))

    def of_row(row: Array, weighted: Weighted) -> None:
        informed = query.informed[:, row[0]]
        parts = zip(weighted.components, weighted.found, weighted.shares[:, 0], strict=True)
        for component, particles, share in parts:
            z = particles.resampled(_n_points(query, component.layout, len(values), share), 0.5)
            each = _given_the_rest(query.backend, component, z, output, values, informed)
            add(row, share * each.mean(axis=1))

    def with_evidence(chunk: Chunk) -> None:
        for weighted in query.engine.weighted(chunk.components, chunk.given, move=True):
            report(weighted.effective_size)
            for i in np.arange(len(weighted.rows))[:, None]:
                threads.checkpoint()
                of_row(chunk.rows[weighted.rows[i]], weighted.take(i))

    known = query.given_mask[output]
    if query.known is not None:
        given = column.forward(query.known[output, known])[0]
        result[np.flatnonzero(known), places[np.abs(values - given[:, None]).argmin(axis=1)]] = 1
    informed = query.informed.any(axis=0)
    query.each_chunk(without_evidence, np.flatnonzero(~informed), _rows_at_once(query, 0))
    with query.watching_weights() as report:
        query.each_chunk(with_evidence, np.flatnonzero(informed & ~known))
    return result


def own_chance(chances: Array, codes: Array) -> Array:
    """Return the probability (n,) of each row's class. It is 0 for NaN and for a new label."""
    return (chances * (codes[:, None] == np.arange(chances.shape[1]))).sum(axis=1)


def likelier_mass(chances: Array, codes: Array) -> Array:
    """Return the mass (n,) of the classes that are likelier than each row's. NaN gives NaN."""
    own = own_chance(chances, codes)[:, None]
    return np.where(np.isnan(codes), np.nan, (chances * (chances > own)).sum(axis=1))
