"""Calibrate a model, and give its conformal sets. What the guarantee does not cover is refused."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lightnson._base import checks
from lightnson._nson.model.calibration import Calibration
from lightnson._nson.model.ensemble import Ensemble
from lightnson._nson.posterior.kinds import Kinds
from lightnson._nson.posterior.query import Query
from lightnson.backends.arrays import Array

from . import ranks
from .scores import class_scores, density_scores, output_scores, output_values


def calibrated(query: Query, y: Array) -> Ensemble:
    """Return the query's model with the scores of its rows, whose outputs are y (n, D)."""
    model = query.model
    columns = range(y.shape[1])
    for row, j in np.argwhere(Kinds.of(query, columns).refused(y))[:1]:
        raise ValueError(
            f"y has {model.output_names[j]!r} = {y[row, j]:g}, "
            f"{model.outputs.columns[j].objection}, so no set could cover it. "
            "Correct the value, or fit again with room for it"
        )
    complete = ~np.isnan(y).any(axis=1)
    density = np.full(len(y), np.nan)
    density[complete] = density_scores(query.take(complete), columns, y[complete])
    return replace(model, calibration=Calibration(output_scores(query, y), density))


def _calibration(query: Query) -> Calibration:
    """Return the scores that stand for this query's rows."""
    if query.model.calibration is None:
        raise ValueError(
            "conformal=True needs model.conformalize(X, y), on rows that fit never saw. Call it "
            "after each fit, and before model.posterior"
        )
    if query.informed.any():
        raise ValueError(
            "conformal=True has no guarantee after condition, since the rows of conformalize were "
            "scored without evidence. Fit a model that has the known outputs among its inputs"
        )
    return query.model.calibration


def _complete_scores(query: Query, columns: Sequence[int], level: float) -> Array:
    """Return the scores (rows, columns) of the calibration rows that have all these outputs."""
    every = _calibration(query).outputs[:, list(columns)]
    scores = every[~np.isnan(every).any(axis=1)]
    needed = ranks.rows_needed(level)
    if len(scores) < needed:
        names = checks.listed([query.model.output_names[j] for j in columns])
        raise ValueError(
            f"too few rows for conformal=True at level {level}: conformalize needs at least "
            f"{needed} rows with values for {names}, and had {len(scores)}"
        )
    return scores


def interval(query: Query, out: Array, columns: Sequence[int], level: float, joint: bool) -> Array:
    """Fill out (n, 2, columns) with the ends of marginal intervals, or the corners of a box."""
    _calibration(query)
    # In order, so that a box does not depend on that of its outputs. Categories have no ends.
    ordered = sorted(j for j in columns if query.model.outputs.columns[j].kind != "category")
    if not ordered:
        out[:] = np.nan
        return out
    groups = [ordered] if joint else [[j] for j in ordered]
    boxes = [ranks.box(_complete_scores(query, group, level), level) for group in groups]
    corners = np.hstack(boxes).take(np.searchsorted(ordered, columns), axis=1, mode="clip")
    output_values(query, columns, corners, out)
    return np.clip(out, *Kinds.of(query, columns).bounds, out=out)


def credible_level(query: Query, columns: Sequence[int], y: Array) -> Array:
    """Return the least level (n,) whose conformal region holds each row of y (n, columns)."""
    every = _calibration(query).density
    kinds = Kinds.of(query, columns)
    complete = not np.isnan(y).any()
    if complete and len(columns) == 1 and kinds.categories:
        scores = _complete_scores(query, columns, 0.5)[:, 0]
        return ranks.levels(scores, class_scores(query, columns[0], y[:, 0]))
    if len(columns) < len(query.model.outputs) or not complete:
        raise ValueError(
            "credible_level with conformal=True needs all of the model's outputs, with no NaN and "
            "no marginal, since conformalize scored their joint density. For some of them, use "
            "marginal(...).interval(joint=True, conformal=True), or the marginal of one category"
        )
    scores = every[~np.isnan(every)]
    if not len(scores):
        raise ValueError(
            "too few rows for credible_level with conformal=True: conformalize had none with all "
            f"the outputs, and a region of level 0.9 needs at least {ranks.rows_needed(0.9)}"
        )
    levels = ranks.levels(scores, density_scores(query, columns, y))
    return np.where(kinds.refused(y).any(axis=1), 1.0, levels)
