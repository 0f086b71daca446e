"""Tell copies of a row from rows that agree by chance.

Held-out rows can judge a model only if it has not trained on them. So the copies of a row become
one row, with all their weight. But where values are few, as with counts, equal rows are separate
observations, and holding out all of a value's rows would leave a hole in the distribution.
"""

from collections.abc import Sequence

import numpy as np

from lightnson._columns.table import Table
from lightnson.backends.arrays import Array

from .examples import Examples

_MIXER = np.uint64(0x9E3779B97F4A7C15)  # odd, with its bits well spread: 2⁶⁴ over the golden ratio
_MOST_EXPECTED_TWINS = 0.01  # a row that chance would repeat less often than this was copied
# A row with a larger share of the table is a point mass, unless several of its inputs are unique.
_MOST_COPIED_SHARE = 0.05
_LEAST_UNIQUE_INPUTS = 3
_POINT_MASS_SHARE = 0.25  # and from this share on it is one in any case
_LEAST_TALLIED_TWINS = 0.2  # a table with no twins, where chance would give so many, is a tally
_LEAST_SHARED_INPUTS = 2  # of many values each, on which partial copies agree
_LEAST_PARTIAL_SHARE = 0.1  # of the rows; chance makes fewer look like partial copies
_ROUNDING_SHARE = 0.01  # of the gap between two values; a value so near to one was rounded from it
_STEP_TOLERANCE = 0.05  # a histogram's values may have been rounded for print
_LEAST_STEPS = 3  # any values have one smallest gap, and few have two alike
_MOST_TALLIED_ROWS = 10_000  # more repeats would not change what the frequencies say


def hashes(columns: Sequence[Array], n_rows: int) -> Array:
    """Return a number for each row, which is the same where all of these columns are."""
    result = np.zeros(n_rows, np.uint64)
    for column in columns:
        if column.dtype.kind == "O":
            bits = np.array([hash(str(value)) for value in column.tolist()], np.int64)
        elif column.dtype.kind == "f":  # zero has two spellings, and NaN many
            bits = np.where(np.isnan(column), np.inf, column + 0.0).astype(np.float64)
        else:
            bits = column.astype(np.int64)
        result = (result ^ bits.view(np.uint64)) * _MIXER
        result ^= result >> np.uint64(32)
        result *= _MIXER
    return result


def _others_alike(columns: Sequence[Array]) -> Array:
    """Return for each row how many others agree with it in these columns."""
    _, kinds, counts = np.unique(
        hashes(columns, len(columns[0])), return_inverse=True, return_counts=True
    )
    return counts[kinds] - 1


def _expected_twins(x: Sequence[Array], y: Sequence[Array]) -> Array:
    """Return how often each of some distinct rows would recur, were x and each output shuffled.

    That is 0 where no other row has its x, or one of its outputs, as with continuous values.
    """
    n_rows = len(y[0])
    parts = [x] * bool(x) + [[column] for column in y]
    expected = np.full(n_rows, float(n_rows))
    for part in parts:
        expected *= _others_alike(part) / n_rows
    return expected


def originals(x: Sequence[Array], y: Sequence[Array]) -> Array:
    """Return for each row of these columns the first row that it is a copy of, or itself."""
    n_rows = len(y[0])
    own = np.arange(n_rows)
    if len(x) + len(y) == 1:  # a lone column says nothing of why its values repeat
        return own
    _, first, kinds, counts = np.unique(
        hashes([*x, *y], n_rows), return_index=True, return_inverse=True, return_counts=True
    )
    if len(first) == n_rows:
        return own
    x = [column[first] for column in x]
    y = [column[first] for column in y]
    n_unique_inputs = sum((_others_alike([column]) == 0 for column in x), np.zeros(len(first)))
    most = np.where(n_unique_inputs >= _LEAST_UNIQUE_INPUTS, _POINT_MASS_SHARE, _MOST_COPIED_SHARE)
    copied = (_expected_twins(x, y) < _MOST_EXPECTED_TWINS) & (counts <= most * n_rows)
    return np.where(copied[kinds], first[kinds], own)


def _telling_columns(table: Table, rows: Array) -> list[Array]:
    """Return some rows' columns, without text that differs in every row, which is never used."""
    columns = (column[rows] for column in table.columns)
    return [c for c in columns if c.dtype.kind != "O" or _others_alike([c]).any()]


def _outputs(examples: Examples, rows: Array) -> list[Array]:
    """Return some rows' outputs, such that a range differs from its typical value."""
    y = examples.y
    return [
        hashes([column[rows], *y.ranges[j][:, rows]], len(rows)) if j in y.ranges else column[rows]
        for j, column in enumerate(y.columns)
    ]


def _originals_among(examples: Examples, rows: Array) -> Array:
    y = _outputs(examples, rows)
    return rows[originals(_telling_columns(examples.x, rows), y)]


def without_copies(examples: Examples, sample: Array) -> Examples:
    """Move the weight of each copy to its original. A sample of rows shows if there are any."""
    if np.array_equal(_originals_among(examples, sample), sample):
        return examples
    rows = np.flatnonzero(examples.weights)
    shares = examples.weights[rows] / examples.weights.max()  # so that their sum cannot overflow
    weights = np.bincount(_originals_among(examples, rows), shares, len(examples.weights))
    return examples._replace(weights=weights)


def _partial_originals(examples: Examples, rows: Array) -> Array:
    """Return for each row the first that has its outputs and several of its rare numbers.

    All rows with those outputs must agree so, which they do not where outputs recur by chance.
    """
    y = _outputs(examples, rows)
    _, first, kinds, counts = np.unique(
        hashes(y, len(rows)), return_index=True, return_inverse=True, return_counts=True
    )
    n_shared = np.zeros(len(first), int)
    for column in examples.x.columns:
        if column.dtype.kind == "O" or len(first) == len(rows):
            continue
        values = hashes([column[rows]], len(rows))
        shared = (np.bincount(kinds, values != values[first][kinds]) == 0) & (counts > 1)
        if shared.any():
            n_shared += shared & (_others_alike([values])[first] < _MOST_COPIED_SHARE * len(rows))
    return np.where(n_shared[kinds] >= _LEAST_SHARED_INPUTS, rows[first[kinds]], rows)


def with_partial_copies_grouped(examples: Examples, sample: Array) -> Examples:
    """Make a group of the copies that differ in some inputs, such as a tag or a row number."""
    if examples.groups is not None:
        return examples
    sample = sample[examples.weights[sample] > 0]
    if np.mean(_partial_originals(examples, sample) != sample) < _LEAST_PARTIAL_SHARE:
        return examples
    groups = np.arange(len(examples.weights))
    rows = np.flatnonzero(examples.weights)
    groups[rows] = _partial_originals(examples, rows)
    return examples._replace(groups=groups)


def unrounded(values: Array, known: Array) -> Array:
    """Return values as the known ones from which they differ by rounding alone, as to float32."""
    known = np.unique(known[~np.isnan(known)])
    if len(known) < 2:
        return values
    above = np.clip(np.searchsorted(known, values), 1, len(known) - 1)
    low = known[above - 1]
    high = known[above]
    nearest = np.where(values - low < high - values, low, high)
    # Three gaps are seldom all as small as a rounding error, though one may be.
    gap = (known.take(above + 1, mode="clip") - known.take(above - 2, mode="clip")) / 3
    return np.where(np.abs(values - nearest) < _ROUNDING_SHARE * gap, nearest, values)


def _are_whole(weights: Array) -> bool:
    return np.array_equal(weights, np.round(weights))


def _fill_a_lattice(values: Array, weights: Array) -> bool:
    """Return whether most neighbouring values, or the heavy ones, lie one same step apart."""
    order = np.argsort(values)
    gaps = np.diff(values[order].astype(np.float64))
    is_step = gaps <= gaps.min() * (1 + _STEP_TOLERANCE)
    gap_weights = np.minimum(weights[order[:-1]], weights[order[1:]])
    heavy_steps = gap_weights[is_step].sum() > gap_weights.sum() / 2
    return bool(is_step.mean() > 0.5 or (heavy_steps and is_step.sum() >= _LEAST_STEPS))


def is_tally(examples: Examples, rows: Array) -> bool:
    """Return whether the weights count how often each of a few possible rows was seen."""
    weights = examples.weights[rows] / examples.weights.max()
    uniform = weights.min() == weights.max()
    if uniform or examples.groups is not None or len(rows) > _MOST_TALLIED_ROWS:
        return False
    x = [column[rows] for column in examples.x.columns]
    y = _outputs(examples, rows)
    if _others_alike([*x, *y]).any():
        return False
    if len(x) + len(y) == 1 and not examples.y.ranges:
        return _fill_a_lattice(y[0], weights)
    return bool(np.average(_expected_twins(x, y) > _LEAST_TALLIED_TWINS, weights=weights) > 0.5)


def untallied(examples: Examples, rows: Array) -> Examples:
    """Write a table of frequencies out as repeated rows. `rows` are all of its usable ones."""
    weights = examples.weights[rows]
    unit = 1.0 if _are_whole(weights) else weights.min()
    unit = max(unit, (weights / _MOST_TALLIED_ROWS).sum())
    repeats = np.maximum(np.round(weights / unit), 1).astype(int)
    places = np.random.default_rng(0).permutation(np.arange(len(rows)).repeat(repeats))
    chosen = rows[places]
    return Examples(examples.x.take(chosen), examples.y.take(chosen), (weights / repeats)[places])
