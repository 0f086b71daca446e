"""Fill the gaps of a user's table with medians, or with draws for multiple imputation.

Rubin's rules need draws that carry the model's own uncertainty. A row's predictive distribution
holds that already, but the rows share it: a slope that is too steep is so for all of them. So in
each imputation the rows lean together, as far as a regression on so many observed values could be
off. Each row then takes one of its own draws, chosen so that its distribution stays the same.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightnson._base.checks import warn
from lightnson._base.cloud import Cloud
from lightnson._outputs import writing
from lightnson._outputs.base import Output
from lightnson._outputs.outputs import Outputs
from lightnson._tables.between import ends_of, has_ranges
from lightnson._tables.labels import Coder
from lightnson._tables.numbers import compress
from lightnson._tables.table import Table
from lightnson.backends.arrays import Array
from lightnson.backends.families import FAMILIES
from lightnson.nn._features import plan_features

from .queries import Query
from .sampling import sample
from .summaries import from_clouds

_LEAST_CANDIDATES = 64  # draws for each row, among which its imputations are chosen
_CANDIDATES_PER_DRAW = 4
_CELLS_AT_ONCE = 1 << 22
_MOST_REGRESSORS = 64  # random blends of the features
_MOST_MEASURED_ROWS = 5_000
_PRIOR_ROWS = 5  # by which the observed rows' spread is drawn towards that of all rows
_N_SCORES = 3  # the most ways in which one output leans
_MOST_SHARED = 0.5  # of a score's variance


def likeliest(query: Query) -> Array:
    """Return each output's median or likeliest class, (n, D), from one cloud for each row."""
    columns = range(len(query.model.outputs))
    kinds = query.kinds(columns)

    def summary(rows: Array, cloud: Cloud) -> Array:
        medians = kinds.quantile(cloud, np.array([0.5]))[..., 0, :]
        if kinds.categories:
            medians[..., kinds.categories] = np.round(kinds.mean(cloud)[..., kinds.categories])
        return medians

    out = np.empty((len(query.x), len(columns)))
    from_clouds(query, out, columns, summary, np.arange(len(out)))
    for output, medians in zip(kinds.outputs, out.T, strict=True):
        medians[:] = output.rounded(medians)
    return out


def evidence_in(table: Table, outputs: Outputs, rows: Array) -> Array:
    """Return some rows of a coded table (D, n), with the nearest in place of refused ones.

    A new label has no nearest, and is taken for unknown.
    """
    known = table.exact_numbers(rows).T.copy()
    for j, (output, values) in enumerate(zip(outputs.columns, known, strict=True)):
        impossible = output.refuses(values)
        if impossible.any():
            row = rows[impossible.argmax()]
            warn(
                f"{table.column_label(j)} has values that the model cannot take, as in row {row}. "
                "They are kept, and count as " + ("unknown" if output.labels else "the nearest one")
            )
            values[impossible] = np.nan if output.labels else output.nearest(values[impossible])
    return known


def _scores(output: Output, candidates: Array, class_scores: Array) -> Array:
    """Return uncorrelated, standardised ways (n, M, K) in which each row's draws (n, M) differ."""
    from scipy.stats import rankdata

    count = candidates.shape[1]
    if output.kind == "category":
        raw = class_scores[candidates.astype(int)]
    elif output.kind == "angle":
        radians, _ = output.forward(candidates)
        raw = np.stack([np.cos(radians), np.sin(radians)], axis=-1)
    else:
        normal = FAMILIES["gaussian"].quantile((rankdata(candidates, axis=1) - 0.5) / count)
        raw = np.stack([normal, normal**2], axis=-1)
    basis, triangle = np.linalg.qr(raw - raw.mean(axis=1, keepdims=True))
    signs = np.sign(np.einsum("nkk->nk", triangle).round(6))
    return basis * signs[:, None] * np.sqrt(count)


def _leverages(features: Array, observed: Array, n_observed: float) -> Array:
    """Return a matrix that takes features (n, F) to the errors of a regression on them.

    Those are in units of its noise, for each of some independent standard normal causes.
    """
    moments = features.T @ features * _PRIOR_ROWS / len(features)
    moments += features[observed].T @ features[observed]
    variances, directions = np.linalg.eigh(moments / (observed.sum() + _PRIOR_ROWS))
    kept = variances > 1e-9 * variances.max()
    return directions[:, kept] / np.sqrt(variances[kept] * n_observed)


class _Errors:
    """One output's errors of estimation, in each of some imputations."""

    def __init__(
        self,
        output: Output,
        features: Array,
        is_own: Array,
        observed: Array,
        n_observed: float,
        n_draws: int,
        rng: "np.random.Generator",
    ) -> None:
        self._output = output
        self._class_scores = rng.normal(size=(output.domain.n_classes, _N_SCORES))
        mixing = rng.normal(size=(len(is_own), _MOST_REGRESSORS)) * ~is_own[:, None]
        self._to_errors = mixing @ _leverages(features @ mixing, observed, n_observed)
        self._causes = rng.normal(size=(_N_SCORES, self._to_errors.shape[1], n_draws))

    def log_weights(self, features: Array, candidates: Array) -> Array:
        """Return how much each imputation favours each of the rows' draws, (n, M, imputations).

        A score t is the sum of a shared part d, whose variance is h, and the row's own noise.
        Given d, its density is the usual one times exp((d t - h t² / 2) / (1 - h)).
        """
        scores = _scores(self._output, candidates, self._class_scores)
        errors = features @ self._to_errors
        leverage = np.square(errors).sum(axis=1)[:, None, None]
        share = np.minimum(leverage / (1 + leverage), _MOST_SHARED)
        shared = np.einsum("nc,kcd->nkd", errors, self._causes[: scores.shape[2]])
        shared *= np.sqrt(share / np.maximum(leverage, 1e-300))
        return (scores @ shared - share * np.square(scores).sum(2, keepdims=True) / 2) / (1 - share)


def drawn(
    query: Query,
    gaps: Array,
    n_levels: Sequence[int],
    n_observed: Sequence[float],
    n_draws: int,
    rng: "np.random.Generator",
) -> Array:
    """Return imputations (n_draws, rows, D) for those rows that have any `gaps` (n, D).

    Args:
        query: About all n rows, with what is known of them.
        gaps: Which cells are to be filled.
        n_levels: Those of the compact inputs with which its rows begin.
        n_observed: How many values of each output the model learned from.
        n_draws: The number of imputations.
        rng: The source of randomness.
    """
    outputs = query.model.outputs
    z = np.full(gaps.T.shape, np.nan) if query.known is None else query.to_model(query.known)[0]
    n_classes = [domain.n_classes for domain in outputs.domains]
    compact = np.hstack([query.x[:, : len(n_levels)], np.where(n_classes, z.T, compress(z.T))])
    measured = rng.permutation(len(gaps))[:_MOST_MEASURED_ROWS]
    plan = plan_features(compact[measured], [*n_levels, *n_classes])

    def features(rows: Array) -> Array:
        return np.column_stack([plan.expand(compact[rows], np.float64), np.ones(len(rows))])

    owners = np.append(plan.columns - len(n_levels), -1)
    usual = features(measured)
    errors = {
        j: _Errors(output, usual, owners == j, ~gaps[measured, j], count, n_draws, rng)
        for j, (output, count) in enumerate(zip(outputs.columns, n_observed, strict=False))
        if gaps[:, j].any()
    }
    rows = np.flatnonzero(gaps.any(axis=1))
    n_candidates = max(_LEAST_CANDIDATES, _CANDIDATES_PER_DRAW * n_draws)
    step = max(_CELLS_AT_ONCE // (n_candidates * max(len(outputs), n_draws)), 1)
    result = np.empty((n_draws, len(rows), len(outputs)))
    for start in range(0, len(rows), step):
        part = rows[start : start + step]
        candidates = sample(query.take(part), range(len(outputs)), n_candidates, rng)
        # With Gumbel's noise, the largest is a draw by the weights.
        log_weights = rng.gumbel(size=(len(part), n_candidates, n_draws))
        own_features = features(part)
        for j, own in errors.items():
            has = gaps[part, j]
            log_weights[has] += own.log_weights(own_features[has], candidates[:, has, j].T)
        result[:, start : start + step] = candidates[log_weights.argmax(1).T, np.arange(len(part))]
    return result


def cells(
    outputs: Outputs, values: Array, gaps: Array, table: Table, coder: Coder
) -> dict[int, writing.Cells]:
    """Return what fills each column's `gaps` (n, D), given values for the rows that have any.

    `table` is y as it was read, without codes.
    """
    rows = np.flatnonzero(gaps.any(axis=1))
    fills: dict[int, writing.Cells] = {}
    for j in np.flatnonzero(gaps.any(axis=0)).tolist():
        own = gaps[rows, j]
        dtype = writing.dtype_of_gaps(outputs, table, j)
        found = np.round(values[own, j]) if writing.is_integer(dtype) else values[own, j]
        is_empty = gaps[:, j].all() and bool(table.library or table.names)
        as_labels = is_empty or coder.holds_labels(table, j)
        written = writing.cells_of(outputs.columns[j], found, dtype, as_labels)
        fills[j] = dict(zip(rows[own].tolist(), written, strict=True))
    return fills


def filled(y: Any, table: Table, fills: Mapping[int, writing.Cells]) -> Any:
    """Return a copy of y, which was read as this table, with those cells."""
    if has_ranges(y):
        low, high = ends_of(y)
        y = low if np.iterable(low) else high
        if isinstance(y, Mapping):
            y = {name: end if np.iterable(end) else high[name] for name, end in low.items()}
    return writing.filled(y, table.names, fills, table.n_rows)
