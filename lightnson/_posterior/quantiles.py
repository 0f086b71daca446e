"""Quantiles and CDFs.

Given its parents, an output's CDF is known. The mean of those CDFs over a few hundred points is as
precise as counting among thousands (Rao and Blackwell), unless the parents all but fix the output.
So it is taken at two of the points' own quantiles, one on each side of a level, and the answer is
read off between them. Where that is not precise enough, a full cloud answers.
"""

from collections.abc import Sequence

import numpy as np

from lightnson._base.cloud import Cloud
from lightnson._inference.components import Component
from lightnson._inference.exact import Marginal
from lightnson._inference.prior import Prior
from lightnson.backends.arrays import Array

from .queries import Query
from .summaries import exactly, from_clouds, points_for_tail, summarise, without_evidence

_MOST_LEVELS = 12  # each costs two CDFs at every point, so for more a full cloud is cheaper
_REACH = 1.0  # from a level to its two probes, in standard errors of counting
# In deviations: the standard error that independent points may leave, which a lattice's about
# halve; and how far apart the probes may lie for a line between them to hold.
_MOST_ERROR = 0.075
_MOST_WIDTH = 0.8


def _log_odds(shares: Array) -> Array:
    return np.log(shares) - np.log1p(-shares)


def _from_conditionals(query: Query, levels: Array, rows: Array) -> Array:
    """Return some rows' quantiles (n, levels, D) in the model's units, or NaN where imprecise."""
    engine = query.marginal_engine
    reach = _REACH * np.sqrt(levels * (1 - levels) / engine.size)
    ranks = (np.concatenate([levels - reach, levels + reach]) * engine.size).astype(int)
    ranks = query.backend.to_device(ranks)

    def measure(prior: Prior, components: Sequence[Component], rows: Array) -> Array:
        """Return the probes, the CDF there, the variance of its terms, and the points' spread."""
        z, probes, terms = prior.probed(components, ranks)
        found = np.empty((4, *probes.shape), z.dtype, like=z)
        found[0] = probes
        found[1] = terms.mean(axis=3)
        terms *= terms
        found[2] = terms.mean(axis=3) - found[1] * found[1]
        z -= z.mean(axis=2)[..., None]
        found[3] = np.sqrt((z * z).mean(axis=2))[..., None]
        return np.swapaxes(found, 0, 2)

    found = np.empty((len(rows), len(query.model.outputs), 4, 2 * len(levels)))
    own = query if len(rows) == len(query.x) else query.take(rows)
    without_evidence(own, found, np.arange(len(rows)), engine.prior, measure, on_device=True)
    (low, high), cdfs, variances, (deviation, _) = np.transpose(
        found.reshape(*found.shape[:3], 2, -1), (2, 3, 0, 4, 1)
    )
    with np.errstate(all="ignore"):
        below, above = _log_odds(cdfs)
        share = (_log_odds(levels)[:, None] - below) / (above - below)
        width = (high - low) / deviation
        error = np.sqrt(variances.mean(axis=0).clip(0) / engine.size) * width / (cdfs[1] - cdfs[0])
        is_precise = (error < _MOST_ERROR) & (np.abs(2 * share - 1).clip(1) * width < _MOST_WIDTH)
        return np.where(is_precise, low + share * (high - low), np.nan)


def _by_conditionals(query: Query, columns: Sequence[int], levels: Array, rows: Array) -> Array:
    """Return those (n, levels, columns) in the user's units. The maps are increasing."""
    z = _from_conditionals(query, levels, rows).astype(query.model.dtype)
    is_precise = ~np.isnan(z)
    y = query.to_user(np.moveaxis(np.where(is_precise, z, 0), 2, 0), columns, rows)
    settled = query.kinds(columns).settled(np.swapaxes(y, 1, 2))
    return np.where(is_precise[..., list(columns)], settled, np.nan)


def quantiles(query: Query, out: Array, columns: Sequence[int], levels: Array) -> Array:
    """Fill out (n, levels, columns) with each output's quantiles."""
    kinds = query.kinds(columns)
    least = points_for_tail(np.minimum(levels, 1 - levels).min(initial=0.5))
    out[:] = np.nan
    exactly(query, out, columns, lambda marginal, *_: marginal.quantile(levels).T)
    numbers = [i for i in range(len(columns)) if i not in kinds.categories]
    domains = [kinds.outputs[i].domain for i in numbers]
    has_ends = any(np.isfinite([d.low, d.high]).any() for d in domains)  # walls, or a circle's
    are_few = 0 < len(levels) <= _MOST_LEVELS and least <= query.marginal_engine.size
    rows = np.flatnonzero(~query.exact_rows & ~query.informed.any(axis=0))
    if len(rows) and are_few and query.tol is None and not has_ends:
        out[rows] = _by_conditionals(query, columns, levels, rows)

    def of_cloud(rows: Array, cloud: Cloud) -> Array:
        return kinds.quantile(cloud, levels)

    rows = np.flatnonzero(np.isnan(out).any(axis=1)[:, numbers].any(axis=1) & ~query.exact_rows)
    counted = np.empty(out.shape)  # only its `rows` are ever touched
    from_clouds(query, counted, columns, of_cloud, rows, least, "marginals")
    out[rows] = np.where(np.isnan(out[rows]), counted[rows], out[rows])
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
