"""Measure what training sees of each input: its range, its doubts and its stand-ins."""

from dataclasses import replace

import numpy as np

from lightnson.backends.arrays import Array

from .inputs import Input, Inputs
from .numbers import N_FILLS, Number, Span, fit_span

# A gap hides many values, so a network needs many rows to learn how wide its answer must be.
_ROWS_TO_LEARN_A_GAP = 100
_NEARLY_A_ROW = 0.95
_MOST_SHARED_VALUES = 1 << 20
_FILL_QUANTILES = (np.arange(N_FILLS) + 0.5) / N_FILLS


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
