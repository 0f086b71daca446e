"""Fill the gaps in a user's table from the posterior given its other cells."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lightnson._base.checks import warn
from lightnson._columns import filling, writing
from lightnson._columns.between import ends_of, has_ranges
from lightnson._columns.cells import Dtype
from lightnson._columns.labels import Coder
from lightnson._columns.outputs import Outputs
from lightnson._columns.table import Table
from lightnson._nson.inference.cloud import Cloud
from lightnson.backends.arrays import Array

from .kinds import Kinds
from .query import Query
from .sampling import sample
from .summaries import from_clouds


def _likeliest(query: Query) -> Array:
    """Return each output's median or likeliest class, (n, D), from one cloud for each row."""
    columns = range(len(query.model.outputs))
    kinds = Kinds.of(query, columns)

    def summary(rows: Array, cloud: Cloud) -> Array:
        medians = kinds.quantile(cloud, np.array([0.5]))[..., 0, :]
        if kinds.categories:
            medians[..., kinds.categories] = np.round(kinds.mean(cloud)[..., kinds.categories])
        return medians

    out = np.empty((len(query.x), len(columns)))
    return from_clouds(query, out, columns, summary, np.arange(len(out)))


def evidence_in(table: Table, outputs: Outputs) -> Array:
    """Return a coded table's exact values (D, n), with the nearest in place of refused ones.

    A new label has no nearest, and is taken for unknown.
    """
    known = table.exact_numbers().T.copy()
    for j, (output, values) in enumerate(zip(outputs.columns, known, strict=True)):
        impossible = output.refuses(values)
        if impossible.any():
            row = impossible.argmax()
            warn(
                f"{table.column_label(j)} has values that the model cannot take, as in row {row}. "
                "They are kept, and count as " + ("unknown" if output.labels else "the nearest one")
            )
            values[impossible] = np.nan if output.labels else output.nearest(values[impossible])
    return known


def impute(
    query: Query,
    gaps: Array,
    y: Any,
    table: Table,
    coder: Coder,
    draw: bool,
    rng: "np.random.Generator",
) -> Any:
    """Return y with its `gaps` (n, D) filled. `table` is y as it was read, without codes."""
    outputs = query.model.outputs
    rows = np.flatnonzero(gaps.any(axis=1))
    query = query.take(rows)
    values = sample(query, range(len(outputs)), 1, rng)[0] if draw else _likeliest(query)
    fills = {}
    for j in np.flatnonzero(gaps.any(axis=0)).tolist():
        own = gaps[rows, j]
        dtype = table.dtypes.get(j, Dtype()).name
        found = np.round(values[own, j]) if writing.is_integer(dtype) else values[own, j]
        is_empty = gaps[:, j].all() and bool(table.library or table.names)
        as_labels = is_empty or coder.holds_labels(table, j)
        cells = writing.cells_of(outputs.columns[j], found, dtype, as_labels)
        fills[j] = dict(zip(rows[own].tolist(), cells, strict=True))
    if has_ranges(y):
        low, high = ends_of(y)
        y = low if np.iterable(low) else high
        if isinstance(y, Mapping):
            y = {name: end if np.iterable(end) else high[name] for name, end in low.items()}
    return filling.filled(y, table.names, fills, table.n_rows)
