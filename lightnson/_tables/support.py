"""The support of the inputs: what training saw of each, and what to do with a cell beyond it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lightnson._base.checks import listed, warn
from lightnson.backends.arrays import Array

from .categories import NEW, RARE, distinct_keys
from .drifts import with_bridged_gaps
from .inputs import Input, Inputs
from .numbers import N_FILLS, Number, Span, compress, decompress, fit_span
from .table import Table

# A gap hides many values, so a network needs many rows to learn how wide its answer must be.
_ROWS_TO_LEARN_A_GAP = 100
_NEARLY_A_ROW = 0.95
_MOST_SHARED_VALUES = 1 << 20
_FILL_QUANTILES = (np.arange(N_FILLS) + 0.5) / N_FILLS

# A stand-in takes a cell's place if the cell's doubt exceeds its threshold. Neighbours get
# thresholds far apart, so that each member of an ensemble has its share.
_THRESHOLDS = (np.arange(N_FILLS) * 13 % N_FILLS + 0.5) / N_FILLS
# For a series' unknown level, in its deviations. They reach well beyond what training saw.
_DRIFT_FILLS = (8 * _THRESHOLDS - 4).tolist()
_MOST_DISTANCE = 1e6  # deviations; it keeps a squared distance within float32
_ROUNDING = 1e-6  # of a compact value in float32


def _gap_doubt(count: float) -> float:
    """Return the doubt of a gap, or of the rare levels together, seen in so many rows."""
    return max(1 - count / _ROWS_TO_LEARN_A_GAP, 0) ** 2


def _level_doubt(count: float) -> float:
    """Return the doubt of a level. A network may take a few rows for outliers."""
    return 1 / max(count, 1) ** 2


def _quantiles(values: Array, weights: Array) -> Array:
    """Return N_FILLS evenly spaced quantiles of sorted values."""
    ends = np.cumsum(weights)
    return values[np.searchsorted(ends, _FILL_QUANTILES * ends[-1])]


def _as_drawn(values: Array, counts: Array) -> Array:
    """Return sorted values in float64, with light rows once for each row that they add up to."""
    totals = np.cumsum(counts) / min(counts.sum(), 1)
    drawn = np.diff(np.floor(totals + 0.5), prepend=0) > 0
    # Each end lies where the rows from there on make up about a whole one.
    ends = values[np.searchsorted(totals, [_NEARLY_A_ROW, totals[-1] - _NEARLY_A_ROW])]
    return np.clip(values[drawn], *ends).astype(np.float64)


class _Sample:
    """The weights of some training rows, and the few of them whose ranks order the stand-ins."""

    def __init__(self, weights: Array) -> None:
        self._rng = np.random.default_rng(0)
        self.weights = weights / weights.mean()
        # A light row is drawn only now and then, and a heavy one is still one observation.
        self.counts = np.minimum(self.weights, 1)
        shuffled = self._rng.permutation(len(weights))
        self._patterns = self._rng.permutation(_quantiles(shuffled, self.weights[shuffled]))

    def arrange(self, fills: Array, values: Array) -> list[float]:
        """Return a column's sorted stand-ins in the order of its values in the pattern rows.

        So each column keeps its even quantiles, and together they depend on each other as the
        rows do: they have the rows' empirical copula.
        """
        picked = values[self._patterns]
        picked = np.where(np.isnan(picked), self._rng.permutation(fills), picked)
        order = np.lexsort([self._rng.random(N_FILLS), picked])
        return fills[np.argsort(order)].astype(float).tolist()


def _measure_number(number: Number, values: Array, sample: _Sample, cyclic: bool) -> Number:
    if not number.scale:
        return number
    order = np.argsort(values)[: np.count_nonzero(~np.isnan(values))]  # NaN is sorted last
    if not len(order):  # only the centre is known
        span, markers = fit_span(np.zeros(1))
        fills = [0.0] * N_FILLS
    else:
        span, markers = fit_span(_as_drawn(values[order], sample.counts[order]))
        fills = sample.arrange(_quantiles(values[order], sample.weights[order]), values)
    if cyclic:
        return replace(number, fills=fills)
    return replace(number, fills=fills, span=span, markers=markers)


def _measure_numbers(column: Input, x: Array, sample: _Sample) -> Input:
    numbers = [
        _measure_number(number, values, sample, cyclic=i > 0)
        for i, (number, values) in enumerate(zip(column.numbers, x.T, strict=True))
    ]
    n_missing = float(sample.counts[np.isnan(x[:, 0])].sum())
    return replace(column, numbers=numbers, doubts=[_gap_doubt(n_missing)])


def _measure_levels(column: Input, codes: Array, sample: _Sample) -> Input:
    n_levels = len(column.levels)
    places = np.where(codes < 0, n_levels, codes).astype(int)
    counts = np.bincount(places, sample.counts, n_levels + 1).tolist()
    doubts = [
        _gap_doubt(count) if level is None else _level_doubt(count)
        for level, count in zip([*column.levels, None], counts, strict=True)
    ]
    # A gap may hide any row's level, and a new level is like any level. The root lies between.
    shares = np.sqrt(np.bincount(places, sample.weights, n_levels)[:n_levels])
    fills = _quantiles(np.arange(n_levels), shares)
    known = np.where(codes < 0, np.nan, codes)
    return replace(column, fills=sample.arrange(fills, known), doubts=doubts)


def _with_shared_span(columns: list[Input], x: Array) -> list[Input]:
    """Let each cell of a channel, x (n, cells), lie as far from its median as any other does.

    So ink at the rim of an image is as familiar as in its middle.
    """
    numbers = [column.numbers[0] for column in columns]
    if not numbers[0].scale or np.isnan(x).all():
        return columns
    medians = np.array([np.median(number.fills) for number in numbers])
    distances = (x[: _MOST_SHARED_VALUES // len(columns) + 1] - medians).ravel()
    shared, _ = fit_span(np.nan_to_num(distances))
    widened = []
    for column, number, median in zip(columns, numbers, medians, strict=True):
        ends = np.array([number.span, median + shared])
        span = Span(*ends[:, :2].min(axis=0).tolist(), *ends[:, 2:].max(axis=0).tolist())
        widened.append(replace(column, numbers=[replace(number, span=span)]))
    return widened


def measure_inputs(inputs: Inputs, x: Array, weights: Array) -> Inputs:
    """Return the inputs with the spans, doubts and stand-ins of these unclipped rows (n, C)."""
    sample = _Sample(weights)
    columns = list(inputs.columns)
    for j, first in inputs.first_places.items():
        column = columns[j]
        if column.levels:
            columns[j] = _measure_levels(column, x[:, first], sample)
        else:
            columns[j] = _measure_numbers(column, x[:, first : first + len(column.numbers)], sample)
    for channel in inputs.grid.by_channel if inputs.grid else ():
        indices = channel.ravel().tolist()
        values = x[:, np.searchsorted(inputs.owners, indices)]
        shared = _with_shared_span([columns[j] for j in indices], values)
        for j, column in zip(indices, shared, strict=True):
            columns[j] = column
    return replace(inputs, columns=columns)


def without_spans(inputs: Inputs) -> Inputs:
    """Return the inputs with no ranges, so that they clip no row."""
    columns = [
        replace(column, numbers=[replace(n, span=None, markers=[]) for n in column.numbers])
        for column in inputs.columns
    ]
    return replace(inputs, columns=columns)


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
