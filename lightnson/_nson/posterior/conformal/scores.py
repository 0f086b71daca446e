"""The scores of a row (x, y): where each output, and the density, lie in the model's own law.

The guarantee needs one function of (x, y) for the rows that calibrate and for those that are
asked about. So the tolerance and the seed are fixed here, whatever the posterior's are. Files hold
these scores, and a change to their definition is a change of the format.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from lightnson._nson.inference.cloud import Cloud
from lightnson._nson.inference.points import PointSet
from lightnson._nson.posterior import densities
from lightnson._nson.posterior.classes import own_chance, probabilities
from lightnson._nson.posterior.kinds import Kinds
from lightnson._nson.posterior.query import Query
from lightnson._nson.posterior.summaries import quantiles
from lightnson.backends.arrays import Array

from .knots import LEVELS, Knots

_TOL = 0.0225  # it takes 4,096 particles
_SEED = 0
_NEARLY = 1 - 1e-12  # so that the ends of an arc round the whole circle differ
_KNOTS_AT_ONCE = 1 << 22


def _fixed(query: Query) -> Query:
    return replace(
        query, known=None, ranges=None, tol=_TOL, points=PointSet(query.points.n_outputs, _SEED)
    )


def _each_block(query: Query, columns: Sequence[int]) -> Iterator[tuple[slice, Knots]]:
    """Yield blocks of rows, with the knots (rows, columns) of their marginals."""
    query = _fixed(query)
    units = np.array([query.model.outputs.columns[j].map.scale for j in columns])
    kinds = Kinds.of(query, columns)
    step = max(_KNOTS_AT_ONCE // (len(LEVELS) * len(columns)), 1)
    for start in range(0, len(query.x), step):
        rows = slice(start, start + step)
        block = query.take(rows)
        found = np.empty((len(block.x), len(LEVELS), len(columns)))
        quantiles(block, found, columns, LEVELS)
        found[..., kinds.categories] = 0
        for i, angle in kinds.angles.items():  # they rise from opposite the mean
            rises = np.diff(found[..., i], axis=1, prepend=found[:, :1, i]) % angle.period
            found[..., i] = found[:, :1, i] + np.cumsum(rises, axis=1)
        yield rows, Knots(np.swapaxes(found, 1, 2), units)


def output_scores(query: Query, y: Array) -> Array:
    """Return the signed score of each cell of y (n, D) in its marginal. NaN gives NaN.

    A category has its `class_scores`.
    """
    kinds = Kinds.of(query, range(y.shape[1]))
    scores = np.empty(y.shape)
    for rows, knots in _each_block(query, range(y.shape[1])):
        values = y[rows].copy()
        for i, angle in kinds.angles.items():
            values[:, i] = knots.median[:, i] + angle.offset(values[:, i], knots.median[:, i])
        scores[rows] = knots.score(values)
    for j in kinds.categories:
        scores[:, j] = class_scores(query, j, y[:, j])
    return scores


def class_scores(query: Query, output: int, codes: Array) -> Array:
    """Return a score (n,) that rises as a row's class gets less likely: 1 less its probability."""
    chances = probabilities(_fixed(query), output)
    return np.where(np.isnan(codes), np.nan, 1 - own_chance(chances, codes))


def output_values(query: Query, columns: Sequence[int], scores: Array, out: Array) -> Array:
    """Fill out (n, k, columns) with each row's values for the scores (k, columns)."""
    kinds = Kinds.of(query, columns)
    for rows, knots in _each_block(query, columns):
        values = np.stack([knots.value(score) for score in scores], axis=1)
        for i, angle in kinds.angles.items():
            median = knots.median[:, None, i]
            half = angle.period / 2 * _NEARLY
            values[..., i] = np.clip(values[..., i], median - half, median + half)
        out[rows] = kinds.settled(values)
    return out


def _surprise_score(log_density: float, cloud: Cloud) -> float:
    """Return the score of -log p(y) among the -log p(Y) of the model's own draws Y."""
    (surprises,) = cloud._replace(values=-cloud.values).quantile(LEVELS).T
    score = Knots(surprises, 1.0).score(np.asarray(-log_density))
    # Far enough out, the density's own arithmetic overflows.
    return np.inf if np.isnan(score) else float(score)


def density_scores(query: Query, columns: Sequence[int], y: Array) -> Array:
    """Return a score (n,) that rises with the credible level of complete rows y (n, D)."""
    return densities.among_draws(_fixed(query), columns, y.T, _surprise_score)
