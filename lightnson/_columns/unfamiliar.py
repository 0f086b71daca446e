"""Inputs that training hardly saw: gaps, new and rare levels, and values beyond the range."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lightnson._base.checks import listed, warn
from lightnson.backends.arrays import Array

from .categories import NEW, RARE, distinct_keys
from .drifts import with_bridged_gaps
from .inputs import Input, Inputs
from .numbers import N_FILLS, compress, decompress
from .table import Table

# A stand-in takes a cell's place if the cell's doubt exceeds its threshold. Neighbours get
# thresholds far apart, so that each member of an ensemble has its share.
_THRESHOLDS = (np.arange(N_FILLS) * 13 % N_FILLS + 0.5) / N_FILLS
# For a series' unknown level, in its deviations. They reach well beyond what training saw.
_DRIFT_FILLS = (8 * _THRESHOLDS - 4).tolist()
_MOST_DISTANCE = 1e6  # deviations; it keeps a squared distance within float32
_ROUNDING = 1e-6  # of a compact value in float32


def _by_column(inputs: Inputs, x: Array) -> Iterator[tuple[int, Input, Array]]:
    """Yield each column that is used, with its place, and the first of its compact columns."""
    for j, first in inputs.first_places.items():
        yield j, inputs.columns[j], x[:, first]


def _doubts(inputs: Inputs, x: Array) -> Array:
    """Return the doubt of each cell of compact inputs (n, C)."""
    gap_doubts = [inputs.columns[j].doubts[-1] for j in inputs.owners] + [1] * len(inputs.drifts)
    doubts = np.isnan(x) * np.array(gap_doubts, np.float32)
    for place in np.flatnonzero(inputs.n_levels):
        codes = np.maximum(x[:, place], RARE).astype(int)
        doubts[:, place] = np.take(inputs.columns[inputs.owners[place]].doubts, codes)
    return doubts


def stand_ins(inputs: Inputs) -> Array:
    """Return rows of stand-ins (N_FILLS, C), with NaN in a column that has none."""
    fills = []
    for column in inputs.columns:
        for values in [column.fills] if column.levels else [n.fills for n in column.numbers]:
            fills.append(values or [np.nan] * N_FILLS)
    fills += [_DRIFT_FILLS] * len(inputs.drifts)
    return np.reshape(fills, (-1, N_FILLS)).T


def needs_stand_ins(inputs: Inputs, x: Array) -> Array:
    """Return which rows of compact inputs have a cell in doubt."""
    return (_doubts(inputs, x) > _THRESHOLDS.min()).any(axis=1)


def with_stand_ins(inputs: Inputs, x: Array) -> Array:
    """Return N_FILLS versions of compact inputs. Each cell is replaced in its doubt's share."""
    replaced = _doubts(inputs, x) > _THRESHOLDS[:, None, None]
    patterns = stand_ins(inputs)[:, None].astype(x.dtype)
    versions = np.where(replaced, patterns, x)
    for place, drift in enumerate(inputs.drifts, len(inputs.owners)):
        columns = np.flatnonzero(np.isin(inputs.owners, drift.inputs))
        if len(columns):
            numbers = [inputs.columns[inputs.owners[i]].numbers[0] for i in columns]
            parts = (part[..., columns] for part in (x, patterns, replaced))
            versions[..., columns], rise = with_bridged_gaps(numbers, *parts)
            versions[..., place] += rise / drift.scale
    return versions


def rare_gaps(inputs: Inputs, x: Array) -> Iterator[tuple[int, int, Array]]:
    """Yield each doubted gap that some rows have: its column, its place in `doubts`, its rows."""
    for j, column, values in _by_column(inputs, x):
        gaps = {-1: values < 0 if column.levels else np.isnan(values)}
        if None in column.levels:
            gaps[column.levels.index(None)] = values == column.levels.index(None)
        for place, rows in gaps.items():
            if column.doubts[place] and rows.any():
                yield j, place, rows


def _by_side(distances: Array) -> Array:
    return np.hstack([np.fmin(distances, 0), np.fmax(distances, 0)])  # a gap has no distance


def beyond_edges(inputs: Inputs, x: Array) -> tuple[Array, Array]:
    """Return how far each cell lies beyond its column's edges: in compact units, and deviations.

    Both are (n, 2C): the distances below the ranges, which are negative, and then those above.
    """
    seen = inputs.clip(x)
    distances = decompress(x.astype(np.float64)) - decompress(seen.astype(np.float64))
    distances = np.clip(distances, -_MOST_DISTANCE, _MOST_DISTANCE).astype(x.dtype)
    return _by_side(x - seen), _by_side(distances)


def _is_far(column: Input, values: Array) -> Array:
    """Return which of a column's compact values are new levels, or far outside its range."""
    if column.levels:
        return values == NEW
    number = column.numbers[0]
    if number.span:
        far = (values < number.span.far_low) | (values > number.span.far_high)
        return far & ~np.isin(values, np.array(number.markers, values.dtype))
    return np.abs(values) > compress(number.limit or np.inf) * (1 - _ROUNDING)


def _lacks_history(inputs: Inputs, x: Array) -> Array:
    """Return which rows have no value at all of some series that drifts."""
    return np.isnan(x[:, len(inputs.owners) :]).any(axis=1)


def extrapolated(inputs: Inputs, x: Array) -> Array:
    """Return which rows of compact inputs have a new level, or a value far outside the range."""
    found = _lacks_history(inputs, x)
    for _, column, values in _by_column(inputs, x):
        found |= _is_far(column, values)
    return found


def warn_of_unfamiliar(inputs: Inputs, table: Table, x: Array) -> None:
    """Warn of what training never saw in a table, whose compact inputs are x."""
    missing = []
    outside = []
    for j, column, values in _by_column(inputs, x):
        far = _is_far(column, values)
        if column.levels and far.any():
            _warn_of_new_levels(column, table.column_label(j), table.columns[j][far])
        elif far.any():
            outside.append(table.labels[j])
        if column.complete and column.doubts[-1] == 1 and np.isnan(values).any():
            missing.append(table.labels[j])
    if (lacking := _lacks_history(inputs, x)).any():
        warn(
            f"{lacking.sum()} rows of X have no value at all of a series that drifts, so its level "
            "is not known and their answers are wide guesses. Posterior.extrapolated marks them"
        )
    if missing:
        warn(
            f"X has missing values in the columns {listed(missing)}, which had none in "
            "fit; those rows are averaged over each column's training values"
        )
    if outside:
        widens = np.isfinite(inputs.edges).any()
        outcome = "widen with the distance" if widens else "may be far too narrow; fit again"
        warn(
            f"X has values far outside what fit saw in the columns {listed(outside)}. Nothing is "
            f"known out there, so the answers are guesses that {outcome}. "
            "Posterior.extrapolated marks those rows"
        )


def _warn_of_new_levels(column: Input, label: str, values: Array) -> None:
    if column.fills and not column.doubts[-1]:  # rare levels abound, and fit learned from them
        return
    outcome = "are averaged over the known levels"
    if not column.fills:
        outcome = "may get far too narrow an answer; fit again"
    names: list[Any] = distinct_keys(values)[0]
    warn(
        f"{label} has levels that fit never saw: {listed(names)}. Those rows {outcome}. "
        "Posterior.extrapolated marks them"
    )
