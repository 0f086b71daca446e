"""The queries that evaluate the density: log_prob, credible levels and modes."""

from collections.abc import Sequence

import numpy as np

from lightnson._nson.inference import modes
from lightnson._nson.inference.components import BATCH, ancestry, at_row
from lightnson.backends import threads
from lightnson.backends.arrays import Array

from .query import Chunk, Query

_CELLS = 1 << 20
_NESTED_POINTS = 256  # where each point's density is itself an integral


def _absent(query: Query, columns: Sequence[int]) -> Array:
    """Return (D, n): the outputs that are neither asked about nor given."""
    absent = ~query.given_mask
    absent[list(columns)] = False
    return absent


def log_prob(query: Query, columns: Sequence[int], y: Array) -> Array:
    """Return log p(y | given) as (n, M), for y (columns, n, M) in the user's units."""
    _, n, m = y.shape
    n_outputs = len(query.model.outputs)
    result = np.empty((n, m))
    widest = max(len(member.layout.predicted_rows) for member in query.model.members)
    size = int(np.clip(_CELLS // max(n_outputs * m, widest) // BATCH, 1, 16)) * BATCH
    with query.watching_weights() as report:

        def run(chunk: Chunk) -> None:
            rows, components, given = chunk
            known = ~np.isnan(given[..., None])
            evidence = 0.0
            if conditioned := known.any():
                evidence = query.engine.log_density(components, given[..., None], report, True)
            step = max(_CELLS // (n_outputs * len(rows)), 1)
            for start in range(0, m, step):
                threads.checkpoint()
                part = y[:, rows, start : start + step]
                values = np.full((n_outputs, *part.shape[1:]), np.nan)
                values[list(columns)] = part
                z, log_slope = query.to_model(np.where(known, np.nan, values))
                z = np.ascontiguousarray(np.where(known, given[..., None], z))
                joint = query.engine.log_density(components, z, report, conditioned)
                result[rows, start : start + step] = joint - evidence + log_slope.sum(axis=0)

        query.each_chunk(run, size=size)
    return result


def credible_level(query: Query, columns: Sequence[int], y: Array) -> Array:
    """Return the mass that is denser than y (columns, n), over the outputs that y has."""
    outputs = query.model.outputs
    result = np.empty(y.shape[1])
    with query.watching_weights() as report:

        def run(chunk: Chunk) -> None:
            for i, row in enumerate(chunk.rows):
                threads.checkpoint()
                components = at_row(chunk.components, i)
                given = chunk.given[:, i]
                target = np.full(len(given), np.nan)
                target[list(columns)] = y[:, row]
                z, log_slope = query.to_model(target)
                scored = ~np.isnan(target) & np.isnan(given)
                kept = scored | ~np.isnan(given)
                cloud = query.engine.cloud(components, given)
                if any((ancestry(c.layout, kept) != kept).any() for c in components):
                    few = cloud.thinned(_NESTED_POINTS, scored.argmax())
                    cloud = cloud._replace(values=few, weights=None)
                slopes = np.column_stack([log_slope, modes.log_slope(outputs, cloud.values)])
                points = np.column_stack([np.where(scored, z, given), cloud.values])
                points[~kept] = np.nan
                points = np.ascontiguousarray(points[:, None])
                density = query.engine.log_density(components, points, lambda size: None)[0]
                density += slopes[scored].sum(axis=0)
                result[row] = cloud.average(density[1:] > density[0]) if scored.any() else 0.0
                report(cloud.effective_size)

        query.each_chunk(run)
    return np.clip(result, 0, 1)


def mode(query: Query, columns: Sequence[int]) -> Array:
    """Return the densest point (n, columns)."""
    outputs = query.model.outputs
    absent = _absent(query, columns)
    result = np.empty((len(query.x), len(columns)))

    def run(chunk: Chunk) -> None:
        starts = []
        units = []
        for i, row in enumerate(chunk.rows):
            threads.checkpoint()
            components = at_row(chunk.components, i)
            given = chunk.given[:, i]
            cloud = query.engine.cloud(components, given)
            report(cloud.effective_size)
            starts.append(modes.starts(query.backend, components, outputs, given, cloud))
            spread = np.sqrt(cloud.average(cloud.centred() ** 2)) + 1e-9
            units.append(np.where(np.isnan(given) & ~absent[:, row], spread, 0))
        rows = np.repeat(np.arange(len(starts)), [part.shape[1] for part in starts])
        z = np.hstack(starts)
        lengths = np.transpose(units)
        objective = modes.joint_objective(query.backend, chunk.components)
        most = 300
        if absent[:, chunk.rows].any():
            # Each value is now an integral, so only the best few starts are followed.
            objective = modes.marginal_objective(
                query.engine, chunk.components, absent[:, chunk.rows]
            )
            z, values = modes.climb(objective, outputs, z, rows, lengths[:, rows], most=3)
            order = np.lexsort((-values, rows))
            best = order[np.arange(len(rows)) - np.searchsorted(rows, rows) < 3]
            z = z[:, best]
            rows = rows[best]
            most = 30
        z, values = modes.climb(objective, outputs, z, rows, lengths[:, rows], most)
        lanes = [np.nanargmax(np.where(rows == i, values, np.nan)) for i in range(len(starts))]
        result[chunk.rows] = query.to_user(z[:, lanes, None], columns, chunk.rows)[..., 0]

    with query.watching_weights() as report:
        query.each_chunk(run)
    return result
