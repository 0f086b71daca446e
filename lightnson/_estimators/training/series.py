"""Measure the series that `windows` has cut into rows: their overlap, and whether they drift.

Nothing here depends on the order of the rows.
"""

from collections.abc import Collection

import numpy as np

from lightnson._base.checks import warn
from lightnson._tables.drifts import Drift, level_of
from lightnson._tables.table import holds_numbers
from lightnson._tables.windows import Lag, steps_in
from lightnson.backends.arrays import Array

from .examples import Examples

_WILD = 3.0  # in interquartile ranges
# A series drifts if its level varies by this share of the outputs' variance round it, unless it
# plainly returns. By chance, a random walk passes this limit about once in 700 times.
_SHARE_OF_FORECAST = 0.5
_DICKEY_FULLER_LIMIT = -4.0
_MOST_LAGS = 200
_ROWS_PER_LAG = 5


def _by_series(steps: dict[int, Lag]) -> dict[str, list[int]]:
    """Return each series' columns, the earliest first."""
    columns: dict[str, list[int]] = {}
    for j in sorted(steps, key=lambda j: steps[j].offset):
        columns.setdefault(steps[j].series, []).append(j)
    return columns


def overlap_of(examples: Examples, rows: Array) -> int:
    """Return with how many later windows a window can share outputs, judged by these rows.

    That is none where the user has kept only windows that lie a whole horizon apart.
    """
    y = examples.y
    _, steps = steps_in(examples.x, y)
    overlaps = [0]
    for first, *later in _by_series(steps).values():
        values = (y.columns[j][rows] for j in later)
        if any(np.isin(own, y.columns[first]).sum() > np.isfinite(own).sum() / 2 for own in values):
            overlaps.append(steps[later[-1]].offset - steps[first].offset)
    return max(overlaps)


def _is_tame(values: Array) -> Array:
    """Return which values no spike has thrown far out."""
    low, high = np.nanquantile(values, [0.25, 0.75])
    return np.abs(values - (low + high) / 2) <= _WILD * (high - low or np.inf)


def _dickey_fuller(history: Array, level: Array, change: Array) -> float:
    """Return the t statistic of the level, in a regression of the next change on it and the lags.

    A series that returns to a mean makes it very negative.
    """
    n_lags = min(history.shape[1], _MOST_LAGS, len(level) // _ROWS_PER_LAG + 1)
    lags = np.nan_to_num(history[:, -n_lags:] - level[:, None])
    design = np.column_stack([lags / (lags.std() or 1), np.ones(len(level))])
    both = np.column_stack([level, change])
    level, change = (both - design @ np.linalg.lstsq(design, both)[0]).T
    correlation = level @ change / (np.linalg.norm(level) * np.linalg.norm(change) or np.inf)
    degrees = max(len(level) - n_lags - 2, 0)
    return float(correlation * np.sqrt(degrees / max(1 - correlation**2, np.finfo(float).eps)))


def _drifts(history: Array, future: Array, lead: int) -> bool:
    """Judge a series' windows (n, steps), whose first output lies `lead` steps after t."""
    level = level_of(history)
    changes = future - level[:, None]
    kept = ~np.isnan(changes[:, 0])
    if kept.sum() < _ROWS_PER_LAG:
        return False
    kept &= _is_tame(level) & _is_tame(changes[:, 0])
    if level[kept].var() <= _SHARE_OF_FORECAST * changes[_is_tame(changes)].var():
        return False
    statistic = _dickey_fuller(history[kept], level[kept], changes[kept, 0])
    return bool(statistic / np.sqrt(lead) > _DICKEY_FULLER_LIMIT)  # errors overlap by the lead


def find_drifts(
    examples: Examples, rows: Array, categorical: Collection[int], fixed: Collection[int]
) -> list[Drift]:
    """Return the series that drift in these rows. Those with `fixed` outputs cannot be shifted."""
    x, y = examples.x, examples.y
    x_steps, y_steps = steps_in(x, y)
    labelled = {*categorical, *x.categorical}
    numeric = {j for j in x_steps if j not in labelled and holds_numbers(x.columns[j])}
    histories = _by_series({j: s for j, s in x_steps.items() if j in numeric and s.offset <= 0})
    drifts = []
    for series, outputs in _by_series(y_steps).items():
        inputs = histories.get(series)
        if not inputs:
            continue
        history = np.array([x.columns[j][rows] for j in inputs], np.float64).T
        future = np.array([y.columns[j][rows] for j in outputs], np.float64).T
        if not _drifts(history, future, max(y_steps[outputs[0]].offset, 1)):
            continue
        if unshiftable := {*outputs} & {*fixed}:
            warn(
                f"{y.column_label(min(unshiftable))} belongs to a series whose level drifts, but "
                "its bounds, ranges or kind keep it from being read relative to that level. "
                "Forecasts at new levels may be biased and wide. To keep a series positive, "
                "forecast its logarithm instead"
            )
            continue
        level = level_of(history)
        drifts.append(Drift(inputs, outputs, float(np.nanmean(level)), float(np.nanstd(level))))
    return drifts
