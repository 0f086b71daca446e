"""Means, with an error that is small beside the mean itself.

Where an output is mostly zero or very skewed, few points of a cloud carry its mean. The mean is
then summed in layers. Each layer's points are drawn beyond nine tenths of the last layer's, and
count by the exact probability of lying there.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from lightnson._base.cloud import Cloud
from lightnson._inference.components import Component, fill
from lightnson._inference.exact import Marginal
from lightnson._outputs.base import Output
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend, Noise

from .queries import Chunk, Query
from .summaries import from_clouds, summarise

# A deviation over the mean's distance from the output's end. Irregular outputs begin with four
# times the points, and so bear twice as much.
_MOST_VARIATION = 1.5
_N_LAYERS = 3
_LAYER_SHARE = 0.9
_LAYER_POINTS = 2_048
_MORE_UNDER_EVIDENCE = 4  # times the particles, since evidence allows no layers


def _end_of(output: Output) -> tuple[float, int]:
    """Return the end from which its values spread, and their direction. NaN is for none."""
    low, high = output.support
    if not output.domain.ordered or (math.isinf(low) and math.isinf(high)):
        return math.nan, 1
    return (low, 1) if math.isfinite(low) else (high, -1)


def _layered_sum(
    backend: Backend, component: Component, noise: Noise, output: Output, j: int
) -> Array:
    """Return output j's mean distance from its end, times the number of points, (n,)."""
    layout = component.layout
    n, count = component.theta.offset.shape[1], noise.picks.shape[2]
    z = np.full((len(layout.domains), n, count), np.nan, layout.dtype)
    node = layout.node_of[j]
    fill(backend, component, z, noise, range(node + 1))
    end, side = _end_of(output)
    limits = np.empty((len(z), 2, n), layout.dtype)
    limits[:] = [[-math.inf], [math.inf]]
    total, floor, chances = np.zeros(n), np.zeros((n, 1)), np.ones((n, count))
    for layer in range(1, _N_LAYERS + 1):
        distances = side * (output.inverse(z[j]) - end)
        if layer == _N_LAYERS:
            break
        cut = side * np.sort(side * z[j])[:, int(_LAYER_SHARE * count)]
        ceiling = np.maximum(side * (output.inverse(cut) - end)[:, None], floor)
        total += np.nansum(chances * (np.clip(distances, floor, ceiling) - floor), axis=1)
        floor = ceiling
        _, below, above = output.domain.cell(cut)
        limits[j, int(side < 0)] = above if side > 0 else below
        z[j] = np.nan
        terms = fill(backend, component._replace(limits=limits), z, noise, range(node, node + 1))
        chances = np.exp(terms[j], dtype=np.float64)
    return total + np.nansum(chances * np.maximum(distances - floor, 0), axis=1)


def _by_layers(query: Query, out: Array, j: int, rows: Array) -> None:
    """Write output j's means into out (n,), for some rows without evidence."""
    backend, output = query.backend, query.model.outputs.columns[j]
    size = query.engine.size if query.tol else _LAYER_POINTS
    end, side = _end_of(output)

    def run(chunk: Chunk) -> None:
        prior = query.engine._replace(size=size).prior(chunk.components)
        pairs = zip(chunk.components, prior.noises, strict=True)
        sums = [
            _layered_sum(backend, c, noise, output, j) for c, noise in pairs if noise.picks.size
        ]
        out[chunk.rows] = end + side * sum(sums) / size

    query.each_chunk(run, rows)


def means(query: Query, out: Array, columns: Sequence[int]) -> Array:
    """Fill out (n, columns) with the means."""
    kinds = query.kinds(columns)
    ends = np.array([_end_of(output)[0] for output in kinds.outputs])
    has_ends = not np.isnan(ends).all()
    starts = np.nan_to_num(ends)[:, None]
    starts_on_device = cache(lambda: query.backend.to_device(starts))
    variation = _MOST_VARIATION * (2 if query.model.outputs.irregular and not query.tol else 1)

    def of_marginal(marginal: Marginal, *_: object) -> Array:
        return marginal.mean()[:, None]

    def of_cloud(rows: Array, cloud: Cloud) -> Array:
        """Return the means, and the mean squares of the distances from the ends."""
        found = kinds.mean(cloud)[:, None]
        if not has_ends:
            return found
        origins = starts if isinstance(found, np.ndarray) else starts_on_device()
        distances = cloud.values - origins
        distances *= distances
        return np.concatenate([found, cloud.average(distances)[:, None]], axis=1)

    moments = np.empty((len(out), 1 + has_ends, len(columns)))
    out[:] = summarise(query, moments, columns, of_marginal, of_cloud, aim="means")[:, 0]
    is_rough = moments[:, -1] >= (1 + variation**2) * (out - ends) ** 2
    is_rough &= ~query.exact_rows[:, None] & ~query.given_mask[list(columns)].T
    if not is_rough.any():
        return out
    informed = query.informed.any(axis=0)
    for i, j in enumerate(columns):
        _by_layers(query, out[:, i], j, np.flatnonzero(is_rough[:, i] & ~informed))
    rows = np.flatnonzero(is_rough.any(axis=1) & informed)
    least = _MORE_UNDER_EVIDENCE * query.engine.size
    return from_clouds(query, out, columns, lambda _, cloud: kinds.mean(cloud), rows, least)
