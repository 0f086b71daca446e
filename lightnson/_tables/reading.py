"""Read users' data as tables: arrays, lists, dicts, and the frames of any library."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightnson._base import limits
from lightnson._base.checks import listed, on_host
from lightnson.backends.arrays import Array

from . import frames
from .between import date_ends, ends_of, has_ranges, is_scalar, resolve, typical
from .frames import row_index, warn_of_other_order
from .table import Column, Dtype, Table, exceeds_floats, holds_numbers, read_cells


def _refuse_sparse(data: Any, argument: str) -> None:
    if hasattr(data, "toarray"):
        raise TypeError(f"{argument} is sparse, which is not supported; pass {argument}.toarray()")


def as_array(data: Any, argument: str) -> Array:
    """Return anything array-like as an array, with masked entries as missing."""
    _refuse_sparse(data, argument)
    if isinstance(data, np.ma.MaskedArray):
        if data.dtype.kind in "mM":
            return data.filled(data.dtype.type("NaT", np.datetime_data(data.dtype)))
        has_long_integers = data.dtype.kind in "iu" and exceeds_floats(data.data)
        gap: Any = None if has_long_integers or data.dtype.kind in "USb" else np.nan
        return np.where(np.ma.getmaskarray(data), gap, data.data)
    data = frames.wrap(data, argument)
    if frames.is_series(data):
        return frames.read_series(data, argument).values
    try:
        array = np.asarray(on_host(data))
    except ValueError as error:
        raise ValueError(f"the rows of {argument} differ in length: {error}") from None
    # NumPy turns the numbers in a list into text if it has any, and its integers into floats.
    rounded = isinstance(data, list | tuple) and array.dtype.kind == "f" and exceeds_floats(array)
    return np.array(data, object) if rounded or array.dtype.kind in "US" else array


def _is_row(data: Any, names: Sequence[str] | None) -> bool:
    """Return whether this is a pandas Series that has columns' names as its index."""
    index = frames.row_index(data)
    if index is None or len(data.shape) != 1 or data.name in (names or ()):
        return False
    if names is None:
        return len(index) > 0 and all(isinstance(label, str) for label in index)
    return index.dtype.kind == "O" and any(str(label) in names for label in index)


def _cells_of_row(row: Any) -> Mapping[Any, Any]:
    if isinstance(row, Mapping):
        return row
    return dict(zip(frames.row_index(row), row.to_list(), strict=True))


def by_name(data: Any, argument: str, names: Sequence[str] | None = None) -> Any:
    """Return data whose columns have labels as a dict of them, or as a frame of Narwhals.

    That covers dicts, rows that are dicts or series, and NumPy's structured arrays. A series is
    a row if its index has some of the `names`.
    """
    _refuse_sparse(data, argument)  # one of SciPy's formats is a dict
    data = frames.wrap(data, argument, names)
    if names and _is_row(data, names):
        return _cells_of_row(data)
    if isinstance(data, np.ndarray | np.void) and data.dtype.names:
        return {name: data[name] for name in data.dtype.names}
    is_list = isinstance(data, list | tuple) and len(data) > 0
    if is_list and all(isinstance(row, Mapping) or _is_row(row, None) for row in data):
        rows = [_cells_of_row(row) for row in data]
        labels = dict.fromkeys(label for row in rows for label in row)
        return {label: [row.get(label) for row in rows] for label in labels}
    return data


def column_labels(data: Any) -> list[Any] | None:
    """Return the labels of the columns of a result of `by_name`, if it has any."""
    if frames.is_frame(data):
        return list(data.columns)
    return list(data) if isinstance(data, Mapping) else None


def _column_names(labels: list[Any], argument: str) -> list[str] | None:
    """Return a frame's labels as text, or None where pandas has only numbered its columns."""
    if labels in ([None], list(range(len(labels)))):
        return None
    names = [str(label) for label in labels]
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(f"{argument} has several columns named {listed(repeated)}; rename them")
    return names


def _read_column(data: Any, label: str) -> Column:
    """Read a series, an array, a list or a single value."""
    data = frames.wrap(data, label)
    if frames.is_series(data):
        return frames.read_series(data, label)
    if isinstance(data, list | tuple):
        return read_cells(list(data), label)
    return read_cells(np.atleast_1d(as_array(data, label)), label)


def _filled(table: Table, parts: Sequence[Any]) -> Table:
    """Return a table with these columns read into it."""
    table = replace(table, columns=list(parts))
    columns = [_read_column(part, table.column_label(j)) for j, part in enumerate(parts)]
    return replace(
        table,
        columns=[column.values for column in columns],
        categorical=frozenset(j for j, column in enumerate(columns) if column.categorical),
        zoned=frozenset(j for j, column in enumerate(columns) if column.zoned),
        timed=frozenset(j for j, column in enumerate(columns) if column.timed),
        dtypes=dict(enumerate(column.dtype for column in columns)),
    )


def _from_array(data: Any, argument: str) -> Table:
    array = as_array(data, argument)
    if array.ndim not in (1, 2):
        raise ValueError(f"{argument} must have rows and columns, but its shape is {array.shape}")
    flat = array.ndim == 1
    window_shape = getattr(data, "window_shape", None)
    table = Table(argument, [], len(array), flat=flat, window_shape=window_shape)
    columns = [array] if flat else list(array.T)
    if array.dtype.kind not in "iuf":
        return _filled(table, columns)
    dtypes = dict.fromkeys(range(len(columns)), Dtype(array.dtype.name))
    return replace(table, columns=columns, dtypes=dtypes)


def _from_labelled(
    table: Table, labels: list[Any], parts: list[Any], wanted: Sequence[str] | None
) -> Table:
    """Read labelled columns. Those not `wanted` are dropped, so that they cause no error."""
    names = _column_names(labels, table.argument)
    if wanted and names and set(wanted) <= set(names):
        found = dict(zip(names, parts, strict=True))
        names = list(wanted)
        parts = [found[name] for name in names]
    return _filled(replace(table, names=names), parts)


def _is_single(value: Any) -> bool:
    return isinstance(value, str | bytes) or not np.iterable(value)


def _from_mapping(data: Mapping[Any, Any], argument: str, names: Sequence[str] | None) -> Table:
    """Read {label: values}. A single value holds for every row."""
    table = _from_labelled(Table(argument, [], 0), list(data), list(data.values()), names)
    parts = {str(label): part for label, part in data.items()}
    pairs = zip(table.names or parts, table.columns, strict=True)
    lengths = {len(column) for name, column in pairs if not _is_single(parts[name])}
    if len(lengths) > 1:
        raise ValueError(f"the values of {argument} differ in length: {sorted(lengths)}")
    n_rows = max(lengths, default=1)
    index = None
    for label, part in data.items():
        own = frames.row_index(part)
        frames.warn_of_other_order(f"{argument}[{label!r}]", own, "an earlier column", index)
        index = own if index is None else index
    columns = [np.broadcast_to(column, n_rows) for column in table.columns]
    return replace(table, columns=columns, n_rows=n_rows, index=index)


def read(data: Any, argument: str, names: Sequence[str] | None = None) -> Table:
    """Read data of one or two axes. Of labelled columns, only `names` are read, if it has all."""
    data = by_name(data, argument, names)
    if isinstance(data, Mapping):
        return _from_mapping(data, argument, names)
    flat = frames.is_series(data)
    if not flat and not frames.is_frame(data):
        return _from_array(data, argument)
    table = Table(argument, [], len(data), flat=flat, index=frames.row_index(data))
    table = replace(table, library=frames.library_of(data))
    if flat:
        return _from_labelled(table, [data.name or None], [data], None)
    return _from_labelled(table, data.columns, list(data.iter_columns()), names)


def read_inputs(
    data: Any, n_rows: int, names: Sequence[str] | None = None, count: int | None = None
) -> Table:
    """Read X. None stands for `n_rows` rows of no columns.

    After a fit, the `names` and the `count` of its columns tell a series' meaning.
    """
    if data is None:
        return Table("X", [], n_rows)
    index = frames.row_index(data)
    if index is not None and names is None and data.shape == (count,) and count != 1:
        data = _cells_of_row(data)
    table = read(data, "X", names)
    is_the_named_input = names is not None and table.names == list(names)
    if table.flat and not is_the_named_input:
        if index is None:
            remedy = "X.reshape(-1, 1) for a single input, or X.reshape(1, -1) for a single row"
        else:
            remedy = "X.to_frame() for a single input, or X.to_frame().T for a single row"
        raise ValueError(
            f"X must have rows and columns, but its shape is ({table.n_rows},). "
            f"Reshape your data: {remedy}"
        )
    table.refuse_infinity()
    return table


def _read_ranges(data: Any, argument: str, names: Sequence[str] | None) -> Table:
    """Read a `Between`, or a dict with some."""
    ends = [[end] if is_scalar(end) else end for end in ends_of(data)]
    low, high = (read(end, argument, names) for end in ends)
    main = max(low, high, key=lambda t: (t.n_rows * len(t.columns), bool(t.names)))
    frames.warn_of_other_order(f"the upper ends of {argument}", high.index, "the lower", low.index)
    sides = []
    for end in low, high:
        if end.n_rows not in (1, main.n_rows):
            raise ValueError(f"the ends of {argument} have {low.n_rows} and {high.n_rows} rows")
        if end.n_rows * len(end.columns) == 1:
            sides.append([(end.columns[0], end.date_type(0))] * len(main.columns))
            continue
        if not (end.flat and main.flat):  # two series need not share a name
            end = end.select(main.names, len(main.columns))
        sides.append([(column, end.date_type(j)) for j, column in enumerate(end.columns)])
    columns = []
    ranges = {}
    dtypes = dict(main.dtypes)
    for j, both in enumerate(zip(*sides, strict=True)):
        values, types = zip(*both, strict=True)
        pair: Sequence[Array] = np.broadcast_arrays(*values, main.columns[j])[:2]
        label = main.column_label(j)
        if any(types) and not (types[0] == types[1] and np.array_equal(pair[0], pair[1], True)):
            pair, dates = date_ends(pair, types, label)
            dtypes[j] = Dtype(dates=dates)
        if j in main.categorical or not all(map(holds_numbers, pair)):
            if any(a != b and a == a for a, b in zip(*pair, strict=True)):
                raise ValueError(f"{label} holds labels, so both ends of Between must be the same")
            columns.append(main.columns[j])
            continue
        exact, found = resolve(pair[0], pair[1], label)
        if np.isnan(found).all():
            columns.append(pair[0] if np.array_equal(pair[0], exact, True) else exact)
        else:
            columns.append(np.where(np.isnan(exact), typical(found), exact))
            ranges[j] = found
    return replace(main, columns=columns, ranges=ranges, dtypes=dtypes)


def read_outputs(data: Any, argument: str = "y", names: Sequence[str] | None = None) -> Table:
    """Read outputs, which may be labels or ranges. Of labelled columns, only `names` are read."""
    if has_ranges(data):
        table = _read_ranges(data, argument, names)
    else:
        table = read([data] if is_scalar(data) and data is not None else data, argument, names)
    if not table.columns:
        raise ValueError(f"{argument} has no columns")
    limits.refuse_count(f"outputs in {argument}", len(table.columns), limits.OUTPUTS)
    table.refuse_infinity()
    return table


def read_weights(sample_weight: Any, n_rows: int, argument: str = "sample_weight") -> Array:
    """Return a weight for each row."""
    if sample_weight is None:
        return np.broadcast_to(1.0, n_rows)
    table = read(sample_weight, argument)
    if not table.flat or table.n_rows != n_rows or not holds_numbers(table.columns[0]):
        raise ValueError(f"{argument} must hold one number for each of the {n_rows} rows")
    weights = table.numbers()[:, 0]
    bad = ~(np.isfinite(weights) & (weights >= 0))
    if bad.any():
        raise ValueError(
            f"{argument} must be finite and not negative, but is {weights[bad][0]} "
            f"in row {bad.argmax()}"
        )
    if not weights.any():
        raise ValueError(f"{argument} is zero in every row; at least one must be positive")
    return weights


def mean_one(weights: Array) -> Array:
    """Return weights scaled so that the positive ones have a mean of 1."""
    if weights.min() == weights.max():
        return np.broadcast_to(1.0, len(weights))
    weights = weights / weights.max()  # so that their sum cannot overflow
    return weights / weights[weights > 0].mean()


def warn_of_order(argument: str, values: Any, x_index: Any, y_index: Any) -> None:
    """Warn if the weights or the groups have the rows' index in another order."""
    name, index = ("y", y_index) if x_index is None else ("X", x_index)
    warn_of_other_order(argument, row_index(values), name, index)
