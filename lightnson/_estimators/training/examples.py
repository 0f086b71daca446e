"""Read and check the rows that `fit` is given, and the settings that name their columns."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightnson._base import checks
from lightnson._tables.categories import distinct_keys
from lightnson._tables.frames import warn_of_other_order
from lightnson._tables.grid import Cells, find_grids
from lightnson._tables.reading import (
    mean_one,
    read,
    read_inputs,
    read_outputs,
    read_weights,
    warn_of_order,
)
from lightnson._tables.table import Table, are_whole, holds_numbers
from lightnson.backends.arrays import Array

_MOST_REPEATS = 50_000  # rows that `counts` adds; more would not change what the counts say
# So few rows are too few to fit. Weights are too uneven if they leave the rows worth fewer than
# that, and than this share of them.
_FEW_ROWS = 50
_SMALL_EFFECTIVE_SHARE = 0.1


class Examples(NamedTuple):
    """Inputs, outputs, row weights and groups as the user gave them."""

    x: Table
    y: Table
    weights: Array
    groups: Array | None = None  # a code for each row

    @classmethod
    def of(cls, x: Table | None, y: Table) -> "Examples":
        """Check that the tables fit together, and give their rows equal weights."""
        if x is not None and x.n_rows != y.n_rows:
            raise ValueError(f"X has {x.n_rows} rows, but y has {y.n_rows}")
        if not y.n_rows:
            raise ValueError("X and y have no rows")
        if not (y if x is None else x).columns:
            raise ValueError(
                f"X has 0 feature(s) (shape=({y.n_rows}, 0)) while a minimum of 1 is required. "
                "Pass X=None to fit a density with no inputs"
            )
        return cls(x or read_inputs(None, y.n_rows), y, np.broadcast_to(1.0, y.n_rows))

    def usable(self, rows: Array | slice) -> Array:
        """Return which of these rows have a weight and at least one output."""
        return (self.weights[rows] > 0) & ~np.isnan(self.y.numbers(rows)).all(axis=1)


def read_groups(groups: Any, n_rows: int) -> Array:
    """Return a code for each row's group."""
    if isinstance(groups, list | tuple) and any(isinstance(label, tuple) for label in groups):
        groups = np.fromiter(groups, object)  # each tuple is one label, not a row of them
    table = read(groups, "groups")
    if len(table.columns) != 1 or table.n_rows != n_rows:
        raise ValueError(
            f"groups must hold one label for each of the {n_rows} rows, but has {table.n_rows} "
            f"rows and {len(table.columns)} columns"
        )
    (labels,) = table.columns
    missing = labels == None if labels.dtype.kind == "O" else labels != labels  # noqa: E711
    if missing.any():
        raise ValueError(
            f"groups is missing in row {missing.argmax()}; give each row that belongs to no "
            "group a label of its own"
        )
    return distinct_keys(labels)[1]


def read_examples(
    x: Any, y: Any, x_names: Sequence[str] | None = None, y_names: Sequence[str] | None = None
) -> Examples:
    """Read and check X and y. Given names, only those columns of frames are read."""
    if y is None:
        raise ValueError(
            "fit requires y to be passed, but the target y is None. To learn the distribution of "
            "a whole table with no inputs, use NSON().fit(None, table)"
        )
    outputs = read_outputs(y, "y", y_names)
    examples = Examples.of(None if x is None else read_inputs(x, 0, x_names), outputs)
    warn_of_other_order("y", outputs.index, "X", examples.x.index)
    return examples


def _warn_of_weights(weights: Array, counted: bool) -> None:
    """Warn if they look like counts, or if a few rows have nearly all the weight (Kish)."""
    positive = weights[weights > 0]
    shares = positive / positive.max()
    effective = shares.sum() ** 2 / np.square(shares).sum()
    if not counted and len(positive) < _FEW_ROWS and are_whole(positive) and shares.min() < 1:
        checks.warn(
            f"sample_weight has whole numbers for only {len(positive)} rows. Just their ratios "
            "count. If they say how often each row occurred, pass them as counts= instead; if "
            "not, divide them by their sum"
        )
    elif effective < min(_FEW_ROWS, _SMALL_EFFECTIVE_SHARE * len(shares)):
        checks.warn(
            f"sample_weight is so uneven that these {len(shares):,} rows are worth about "
            f"{effective:.0f} of equal weight. The answers may be narrow and wrong; cap the "
            "largest weights, or add rows like the heaviest ones"
        )


def _repeated(examples: Examples, counts: Array) -> Examples:
    """Write each row out as often as it occurred. Beyond a limit, weights make up the rest."""
    if not are_whole(counts):
        row = np.argmax(counts != np.round(counts))
        raise ValueError(
            f"counts must be whole numbers, but is {counts[row]} in row {row}; shares and other "
            "ratios belong in sample_weight"
        )
    x, y, weights, groups = examples
    weights = mean_one(weights) * counts
    if not weights.any():
        raise ValueError("no row has both a count and a sample_weight above zero")
    if np.count_nonzero(counts) > _MOST_REPEATS:  # so a large table is not copied
        return examples._replace(weights=weights)
    repeats = np.ceil(counts / max((counts / _MOST_REPEATS).sum(), 1)).astype(int)
    rows = np.arange(len(counts)).repeat(repeats)
    groups = None if groups is None else groups[rows]
    return Examples(x.take(rows), y.take(rows), weights[rows] / repeats[rows], groups)


def weighted(examples: Examples, sample_weight: Any, counts: Any, groups: Any) -> Examples:
    """Read and check the arguments of `fit` that give a value for each row."""
    n_rows = examples.y.n_rows
    for name, values in ("sample_weight", sample_weight), ("counts", counts), ("groups", groups):
        warn_of_order(name, values, examples.x.index, examples.y.index)
    codes = None if groups is None else read_groups(groups, n_rows)
    examples = examples._replace(weights=read_weights(sample_weight, n_rows), groups=codes)
    if counts is not None:
        examples = _repeated(examples, read_weights(counts, n_rows, "counts"))
    if sample_weight is not None:
        _warn_of_weights(examples.weights, counted=counts is not None)
    return examples


def read_categorical(categorical: Any, x: Table) -> list[int]:
    """Return the indices of the inputs that the user has declared to be categories."""
    if isinstance(categorical, str) or not isinstance(categorical, Iterable):
        checks.choice("categorical, unless it is a list of columns,", categorical, ("auto", None))
        return []
    categorical = list(categorical)
    if categorical and not x.columns:
        raise ValueError(
            f"categorical lists the inputs {checks.listed(categorical)}, but X is None, so there "
            "are no inputs. It does not apply to the columns of y; leave it out"
        )
    names = x.names_or("x")
    return [checks.position("categorical", label, names, "input") for label in categorical]


def read_grids(params: Mapping[str, Any], examples: Examples) -> tuple[Cells | None, Cells | None]:
    """Return the cells of `input_grid` and of `output_grid`."""
    x = examples.x
    names = x.names_or("x"), examples.y.names_or("y")
    cells, output_cells = find_grids(params["input_grid"], params["output_grid"], *names)
    categorical = {*read_categorical(params["categorical"], x), *x.categorical}
    for j in cells.columns if cells else ():
        if j in categorical or not holds_numbers(x.columns[j]):
            raise ValueError(
                f"{x.column_label(j)} lies on input_grid, but holds categories, text or dates. A "
                "grid's cells are numbers; say which columns those are with Grid(columns=)"
            )
    return cells, output_cells
