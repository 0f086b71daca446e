"""Quantiles and CDFs.

Given its parents, an output's CDF is known. The mean of those CDFs over a few hundred points is as
precise as counting among thousands (Rao and Blackwell), unless the parents all but fix the output.
So it is taken at two of the points' own quantiles, one on each side of a level, and the answer is
read off between them. Where that is not precise enough, it is done again with more points,
and at last a full cloud answers.
"""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from lightnson._base.cloud import Cloud
from lightnson._inference.components import Component
from lightnson._inference.exact import Marginal, log_odds
from lightnson._inference.particles import ParticleEngine
from lightnson._inference.prior import Prior
from lightnson.backends.arrays import Array

from .queries import FEW_POINTS, Query
from .summaries import exactly, from_clouds, points_for_tail, summarise, without_evidence

_MOST_LEVELS = 12  # each costs two CDFs at every point, so for more a full cloud is cheaper
_REACH = 1.0  # from a level to its two probes, in standard errors of counting
# In deviations: the standard error that independent points may leave, as a root mean square over
# the outputs, which a lattice about halves; and how far a line between the probes may reach.
_MOST_ERROR = 0.08
_MOST_WIDTH = 1.0
# A deviation is judged by the points at these normal scores.
_SCORES = np.linspace(-3, 3, 13)
_SHARES = np.exp(-(_SCORES**2) / 2) / np.exp(-(_SCORES**2) / 2).sum()
_SCORE_LEVELS = np.array([NormalDist().cdf(score) for score in _SCORES])


def _probe(query: Query, engine: ParticleEngine, probed: Array) -> list[Array]:
    """Return arrays (n, D, ...) of what the points of a query's rows say about some levels.

    Those are their own quantiles at the `probed` levels and then at the scores'; and at the
    former, the means of their conditional CDFs and of those CDFs' squares.
    """
    ranks = (np.append(probed, _SCORE_LEVELS) * engine.size).astype(int)
    placed = query.backend.to_device(ranks)

    def measure(prior: Prior, components: Sequence[Component], rows: Array) -> Array:
        points, cdfs = prior.probed(components, placed, len(probed))
        means = cdfs.mean(axis=3)
        cdfs *= cdfs
        return np.swapaxes(np.concatenate([points, means, cdfs.mean(axis=3)], axis=2), 0, 1)

    found = np.empty((len(query.x), len(query.model.outputs), len(ranks) + 2 * len(probed)))
    without_evidence(query, found, np.arange(len(found)), engine.prior, measure, on_device=True)
    return np.split(found, [len(ranks), len(ranks) + len(probed)], axis=2)


def _by_conditionals(query: Query, engine: ParticleEngine, levels: Array) -> Array:
    """Return all the outputs' quantiles (n, levels, D), with NaN where they are not precise."""
    count = len(levels)
    reach = _REACH * np.sqrt(levels * (1 - levels) / engine.size)
    z, cdfs, squares = _probe(query, engine, np.append(levels - reach, levels + reach))
    lower, upper, scored = (
        np.s_[..., :count],
        np.s_[..., count : 2 * count],
        np.s_[..., 2 * count :],
    )
    columns = range(z.shape[1])

    def to_user(z: Array) -> Array:
        by_output = np.swapaxes(z, 0, 1).astype(query.model.dtype)
        return query.to_user(by_output, columns, np.arange(len(z)))

    y = to_user(z)
    deviations = np.sqrt(np.square(y[scored] - y[scored] @ _SHARES[:, None]) @ _SHARES[:, None])
    with np.errstate(all="ignore"):
        odds = log_odds(cdfs)
        share = (log_odds(levels) - odds[lower]) / (odds[upper] - odds[lower])
        has_width = y[upper] > y[lower]  # a value with a probability may hold both probes
        widths = np.where(has_width, (y[upper] - y[lower]) / deviations, 0)
        variances = (squares - cdfs**2).clip(0) / engine.size
        slopes = widths / (cdfs[upper] - cdfs[lower])
        errors = np.where(has_width, (variances[lower] + variances[upper]) / 2 * slopes**2, 0)
        spans = np.abs(2 * share - 1).clip(1) * widths
    on_lines = [domain.ordered for domain in query.model.outputs.domains]
    is_precise = errors[:, on_lines].mean(axis=1, keepdims=True) < _MOST_ERROR**2
    is_precise = is_precise & (spans < _MOST_WIDTH)
    found = to_user(z[lower] + np.where(is_precise, share, 0) * (z[upper] - z[lower]))
    settled = query.kinds(columns).settled(np.swapaxes(found, 1, 2))
    return np.where(np.swapaxes(is_precise, 1, 2), settled, np.nan)


def quantiles(query: Query, out: Array, columns: Sequence[int], levels: Array) -> Array:
    """Fill out (n, levels, columns) with each output's quantiles."""
    kinds = query.kinds(columns)
    least = points_for_tail(np.minimum(levels, 1 - levels).min(initial=0.5))
    out[:] = np.nan
    exactly(query, out, columns, lambda marginal, *_: marginal.quantile(levels).T)
    numbers = [i for i in range(len(columns)) if i not in kinds.categories]
    domains = [kinds.outputs[i].domain for i in numbers]
    has_ends = any(np.isfinite([d.low, d.high]).any() for d in domains)  # walls, or a circle's
    # Between two probes a discrete CDF is a step, so nearly every row would need a cloud anyway.
    has_steps = any(kinds.outputs[i].kind == "discrete" for i in numbers)
    are_few = 0 < len(levels) <= _MOST_LEVELS and least <= FEW_POINTS

    def left(among: Array) -> Array:
        return np.flatnonzero(among & np.isnan(out).any(axis=1)[:, numbers].any(axis=1))

    def keep(rows: Array, found: Array) -> None:
        out[rows] = np.where(np.isnan(out[rows]), found, out[rows])

    if are_few and query.tol is None and not (has_ends or has_steps):
        for engine in query.marginal_engines:
            if len(rows := left(~query.exact_rows & ~query.informed.any(axis=0))):
                keep(rows, _by_conditionals(query.take(rows), engine, levels)[..., list(columns)])

    def of_cloud(rows: Array, cloud: Cloud) -> Array:
        return kinds.quantile(cloud, levels)

    if len(rows := left(~query.exact_rows)):
        counted = np.empty((len(rows), *out.shape[1:]))
        every = np.arange(len(rows))
        keep(
            rows,
            from_clouds(query.take(rows), counted, columns, of_cloud, every, least, "marginals"),
        )
    on_lines = [i for i in numbers if i not in kinds.angles]
    in_order = np.ix_(np.arange(len(out)), np.argsort(levels), np.array(on_lines, int))
    out[in_order] = np.sort(out[in_order], axis=1)  # so that close levels never cross
    return out


def cumulative(query: Query, columns: Sequence[int], y: Array) -> Array:
    """Return each output's probability of being at most y (n, M, columns)."""

    def share_below(rows: Array, cloud: Cloud) -> Array:
        limits = np.asarray(y[rows][..., None], like=cloud.values)
        shares = np.empty(limits.shape[:-1], np.float64, like=limits)
        for m in range(y.shape[1]):
            shares[:, m] = cloud.average(cloud.values <= limits[:, m])
        return shares

    def of_marginal(marginal: Marginal, rows: Array, i: int) -> Array:
        return marginal.cdf(y[rows, :, i])

    return summarise(query, np.empty(y.shape), columns, of_marginal, share_below)
