"""Tell whether the rows are windows of series, how far they overlap, and which series drift.

In such a table each value comes back in the next row, in the column of an earlier step.
"""

from typing import NamedTuple

import numpy as np

from lightnson._base.checks import warn
from lightnson._columns.cells import holds_numbers
from lightnson._columns.drifts import Drift, level_of
from lightnson.backends.arrays import Array

from .examples import Examples

_PAIRS = 256  # of neighbouring rows that are compared
_LEAST_CHANGES = 6  # values that stay the same from row to row show nothing
_LEAST_AGREEMENT = 0.8  # rows may have been dropped, and one series may follow another
_LEAST_AGREEMENT_IF_DISTINCT = 0.3  # such values hardly agree by chance
_MOST_ROWS = 4_000  # on which levels are measured
# A series drifts if so many stretches of the rows differ in level by enough to explain
_STRETCHES = 8
_SHARE_OF_LEVEL = 0.5  # this share of the level's variance,
_SHARE_OF_FORECAST = 0.5  # and this share of the outputs' variance round it.
# A column moves with a level if it typically lies so near: in the level's deviations, and as a
# multiple of the distance of the series' own columns.
_NEAR = 0.5
_AS_OWN = 2.0
_WILD = 3.0  # in interquartile ranges


class Windows(NamedTuple):
    """What the order of the rows shows."""

    overlap: int  # the following rows with which a row shares outputs
    drifts: list[Drift]


def _values(examples: Examples, inputs: list[int], rows: Array) -> Array:
    """Return some rows (n, inputs + D) of these inputs, and of all the outputs."""
    columns = [*(examples.x.columns[j] for j in inputs), *examples.y.columns]
    return np.array([column[rows] for column in columns], np.float64).T


def _next_column(column: int, rows: Array, following: Array) -> int | None:
    """Return the column in which this one's values stand in the following rows, if any."""
    known = ~np.isnan(rows[:, column])
    values = rows[known, column]
    changed = values != following[known, column]
    if changed.sum() < _LEAST_CHANGES:
        return None
    same = following[known] == values[:, None]
    agreement = np.minimum(same.mean(axis=0), same[changed].mean(axis=0))
    distinct = len(np.unique(values)) > len(values) / 2
    least = _LEAST_AGREEMENT_IF_DISTINCT if distinct else _LEAST_AGREEMENT
    return int(agreement.argmax()) if agreement.max() >= least else None


def _chains(rows: Array, following: Array, n_inputs: int) -> list[list[int]]:
    """Return the columns that each output's values go through, from the latest steps back."""
    outputs = range(n_inputs, rows.shape[1])
    steps = {column: _next_column(column, rows, following) for column in outputs}
    chains = []
    for first in sorted({*outputs} - {*steps.values()}):
        chain = [first]
        while (column := steps[chain[-1]]) is not None and column not in chain:
            chain.append(column)
            if column not in steps:
                steps[column] = _next_column(column, rows, following)
        chains.append(chain)
    return chains


def _tamed(values: Array) -> Array:
    """Return the known values without those that a spike has thrown far out."""
    known = values[~np.isnan(values)]
    low, high = np.quantile(known, [0.25, 0.75])
    return known[np.abs(known - (low + high) / 2) <= _WILD * (high - low)]


def _drifts(level: Array, future: Array) -> bool:
    """Return whether a level wanders slowly and far, beside its outputs (n, outputs)."""
    stretches = np.array_split(level, min(_STRETCHES, len(level)))
    wandering = np.var([_tamed(stretch).mean() for stretch in stretches])
    forecast = _tamed(future - level[:, None]).var()
    return bool(
        wandering > max(_SHARE_OF_LEVEL * _tamed(level).var(), _SHARE_OF_FORECAST * forecast)
    )


def _drifting_columns(values: Array, chains: list[list[int]], n_inputs: int) -> list[set[int]]:
    """Return the columns of each series that drifts.

    Windows that begin every few steps give a series several chains, and a moving average is in
    none. So a series also takes the columns that stay near its level, with their chains.
    """
    found: list[set[int]] = []
    for chain in chains:
        taken = set[int]().union(*found)
        history = [column for column in chain if column < n_inputs]
        if not history or taken.intersection(chain):
            continue
        level = level_of(values[:, history])
        future = values[:, [column for column in chain if column >= n_inputs]]
        known = ~np.isnan(level + level_of(future))
        if known.sum() < _STRETCHES or not _drifts(level[known], future[known]):
            continue
        offsets = np.abs(values[known].T - level[known])
        distances = np.array(
            [np.nanmedian(row) if np.isfinite(row).any() else np.inf for row in offsets]
        )
        reach = min(_NEAR * _tamed(level).std(), _AS_OWN * distances[chain].max())
        near = {*chain, *np.flatnonzero(distances < reach).tolist()}
        near = near.union(*(other for other in chains if near.intersection(other)))
        found.append(near - taken)
    return found


def find_windows(examples: Examples, categorical: list[int], fixed: list[int]) -> Windows:
    """Look at the rows in their order. Series with `fixed` outputs must not be shifted."""
    x = examples.x
    labels = {*categorical, *x.categorical}
    inputs = [j for j, column in enumerate(x.columns) if j not in labels and holds_numbers(column)]
    n_inputs = len(inputs)
    if x.n_rows <= _LEAST_CHANGES:
        return Windows(0, [])
    rng = np.random.default_rng(0)
    firsts = np.sort(rng.choice(x.n_rows - 1, min(_PAIRS, x.n_rows - 1), replace=False))
    # Values are compared in float32, since only one of X and y may have been rounded to it.
    with np.errstate(over="ignore"):
        rows = _values(examples, inputs, firsts).astype(np.float32)
        following = _values(examples, inputs, firsts + 1).astype(np.float32)
    chains = _chains(rows, following, n_inputs)
    overlap = max((sum(column >= n_inputs for column in chain) for chain in chains), default=1) - 1
    if all(min(chain) >= n_inputs for chain in chains):
        return Windows(overlap, [])

    values = _values(examples, inputs, np.arange(0, x.n_rows, -(-x.n_rows // _MOST_ROWS)))
    drifts = []
    for columns in _drifting_columns(values, chains, n_inputs):
        history = sorted(column for column in columns if column < n_inputs)
        outputs = sorted(column - n_inputs for column in columns if column >= n_inputs)
        level = level_of(values[:, history])
        if unshiftable := {*outputs} & {*fixed}:
            warn(
                f"{examples.y.column_label(min(unshiftable))} belongs to a series whose level "
                "drifts, but its bounds, ranges or kind keep it from being read relative to that "
                "level. Forecasts at new levels may be biased and wide. To keep a series "
                "positive, forecast its logarithm instead"
            )
            continue
        moments = float(np.nanmean(level)), float(np.nanstd(level))
        drifts.append(Drift([inputs[column] for column in history], outputs, *moments))
    return Windows(overlap, drifts)
