"""The probability of each value of a category or a rating.

Counting particles would give a rare class none. So each particle gives every class its exact
probability given the particle's other outputs, and those are averaged (Rao and Blackwell).
"""

import numpy as np

from lightnson._columns.between import outside
from lightnson._nson.inference.components import Component, ancestry
from lightnson._nson.inference.particles import Weighted
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .query import Chunk, Query

_MOST_TERMS = 1 << 22  # kernels × classes × particles, for one row and one member
_LEAST_POINTS = 32
_BEYOND = 32  # values past an open end of a rating, which count for its outermost class


def _given_the_rest(
    backend: Backend, component: Component, z: Array, output: int, values: Array, informed: Array
) -> Array:
    """Return the probabilities (n, M, K) of an output's values, at points z (D, n, M)."""
    layout = component.layout
    needed = ancestry(layout, informed | (np.arange(len(z)) == output))
    nodes = [
        i
        for i, node in enumerate(layout.nodes)
        if output in node.parents + node.outputs and needed[node.outputs[0]]
    ]
    points = np.repeat(z, len(values), axis=2)
    points[output] = np.tile(values, z.shape[2])
    terms = backend.log_prob(layout, component.theta, points, nodes).sum(axis=0, dtype=float)
    terms = terms.reshape(*z.shape[1:], -1)
    if component.limits is not None:
        terms = np.where(outside(component.limits[output, ..., None, None], values), -np.inf, terms)
    shares = np.exp(terms - terms.max(axis=2, keepdims=True))
    return shares / shares.sum(axis=2, keepdims=True)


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

    def of_row(row: int, weighted: Weighted) -> Array:
        chances = np.zeros(len(classes))
        informed = query.informed[:, row]
        parts = zip(weighted.components, weighted.found, weighted.shares[:, 0], strict=True)
        for component, particles, share in parts:
            cost = len(values) * component.layout.tables.most_kernels
            count = max(min(_MOST_TERMS // cost, round(share * query.engine.size)), _LEAST_POINTS)
            if np.ptp(particles.weights) or informed.any():
                z = particles.resampled(count, 0.5)
            else:
                z = particles.z[..., :count]  # the first Sobol points are evenly spread too
            each = _given_the_rest(query.backend, component, z, output, values, informed)
            chances += share * np.bincount(places, each[0].mean(axis=0))
        return chances

    def run(chunk: Chunk) -> None:
        for weighted in query.engine.weighted(chunk.components, chunk.given, move=True):
            report(weighted.effective_size)
            for i, row in enumerate(chunk.rows[weighted.rows]):
                threads.checkpoint()
                result[row] = of_row(row, weighted.take(np.array([i])))

    known = np.flatnonzero(query.given_mask[output])
    if query.known is not None:
        given = column.forward(query.known[output, known])[0]
        result[known, places[np.abs(values - given[:, None]).argmin(axis=1)]] = 1
    with query.watching_weights() as report:
        query.each_chunk(run, np.flatnonzero(~query.given_mask[output]))
    return result


def own_chance(chances: Array, codes: Array) -> Array:
    """Return the probability (n,) of each row's class. It is 0 for NaN and for a new label."""
    return (chances * (codes[:, None] == np.arange(chances.shape[1]))).sum(axis=1)


def likelier_mass(chances: Array, codes: Array) -> Array:
    """Return the mass (n,) of the classes that are likelier than each row's. NaN gives NaN."""
    own = own_chance(chances, codes)[:, None]
    return np.where(np.isnan(codes), np.nan, (chances * (chances > own)).sum(axis=1))
