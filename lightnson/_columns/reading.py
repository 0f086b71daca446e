"""Read arrays, lists and pandas or Polars frames as tables. Neither library is imported."""

import datetime
import numbers
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np

from lightnson._base import limits
from lightnson._base.checks import listed, on_host
from lightnson.backends.arrays import Array

from .table import Table


def _library(data: Any) -> str | None:
    roots = (kind.__module__.partition(".")[0] for kind in type(data).__mro__)
    return next((root for root in roots if root in ("pandas", "polars")), None)


def is_frame(data: Any) -> bool:
    """Return whether this is a pandas or Polars DataFrame."""
    return _library(data) is not None and hasattr(data, "columns")


def is_series(data: Any) -> bool:
    """Return whether this is a pandas or Polars Series."""
    return _library(data) is not None and not is_frame(data) and hasattr(data, "to_frame")


def _is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return True
    return isinstance(value, float | np.floating | Decimal | np.datetime64) and value != value


def to_datetime64(value: Any) -> np.datetime64:
    """Convert a date or a time. One with a time zone is converted to UTC."""
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        value = value.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(value, "us")


def _from_objects(values: Array, label: str) -> Array:
    """Give a column of Python objects the type that they have in common."""
    items = [None if _is_missing(value) else value for value in values.tolist()]
    items = [getattr(item, "start_time", item) for item in items]  # of a pandas Period
    kinds = {type(item) for item in items} - {type(None)}
    if all(issubclass(kind, numbers.Real | Decimal | np.bool_) for kind in kinds):
        return np.array([np.nan if item is None else item for item in items], np.float64)
    if all(issubclass(kind, datetime.date | np.datetime64) for kind in kinds):
        dates = [None if item is None else to_datetime64(item) for item in items]
        return np.array(dates, "datetime64[us]")
    if all(issubclass(kind, datetime.time) for kind in kinds):
        return np.array([t and t.hour + t.minute / 60 + t.second / 3600 for t in items], np.float64)
    for kind in kinds:
        if not issubclass(kind, Hashable) or issubclass(kind, complex):
            raise TypeError(
                f"{label} holds a {kind.__name__}; each argument must be a string or a number"
            )
    return np.array(items, object)


def _typed(values: Array, label: str) -> Array:
    """Return a column as numbers, dates or objects. Durations become seconds."""
    kind = values.dtype.kind
    if kind == "c":
        raise ValueError(f"Complex data not supported: split {label} into two real columns")
    if values.ndim != 1 or kind == "V":
        raise ValueError(f"{label} holds several values in each row; give each its own column")
    if kind == "m":
        return values / np.timedelta64(1, "s")
    return values if kind in "biufM" else _from_objects(values, label)


def _from_series(series: Any) -> tuple[Array, bool]:
    """Return a pandas or Polars column's values, and whether its dtype is categorical."""
    categorical = str(series.dtype).lower().startswith(("categor", "enum"))
    if _library(series) == "polars" or isinstance(series.dtype, np.dtype):
        return series.to_numpy(), categorical
    if series.dtype.kind in "biuf":
        return series.to_numpy(dtype=np.float64, na_value=np.nan), categorical
    return series.to_numpy(dtype=object), categorical


def as_array(data: Any, argument: str) -> Array:
    """Return anything array-like as an array, with masked entries as missing."""
    if hasattr(data, "toarray"):
        raise TypeError(f"{argument} is sparse, which is not supported; pass {argument}.toarray()")
    if isinstance(data, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(data), np.nan, data.data)
    try:
        array = np.asarray(on_host(data))
    except ValueError as error:
        raise ValueError(f"the rows of {argument} differ in length: {error}") from None
    # NumPy turns the numbers in a list into text if it has any.
    return np.array(data, object) if array.dtype.kind in "US" else array


def _from_array(data: Any, argument: str) -> Table:
    array = as_array(data, argument)
    if array.ndim not in (1, 2):
        raise ValueError(f"{argument} must have rows and columns, but its shape is {array.shape}")
    flat = array.ndim == 1
    return Table(argument, [array] if flat else list(array.T), len(array), flat=flat)


def _column_names(labels: list[Any], argument: str) -> list[str] | None:
    """Return a frame's labels as text, or None where pandas has only numbered its columns."""
    if labels in ([None], list(range(len(labels)))):
        return None
    names = [str(label) for label in labels]
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise ValueError(f"{argument} has several columns named {listed(repeated)}; rename them")
    return names


def _from_frame_or_series(data: Any, argument: str) -> Table:
    flat = is_series(data)
    if flat:
        parts = [data]
        labels = [data.name or None]
    else:
        if not hasattr(data, "shape"):
            raise TypeError(f"{argument} is a lazy frame; pass {argument}.collect()")
        polars = _library(data) == "polars"
        parts = data.get_columns() if polars else [column for _, column in data.items()]
        labels = list(data.columns)
    converted = [_from_series(part) for part in parts]
    columns = [values for values, _ in converted]
    categorical = frozenset(j for j, (_, is_categorical) in enumerate(converted) if is_categorical)
    return Table(argument, columns, len(data), _column_names(labels, argument), categorical, flat)


def read(data: Any, argument: str) -> Table:
    """Read a frame, a series, or an array of one or two axes."""
    if is_frame(data) or is_series(data):
        table = _from_frame_or_series(data, argument)
    else:
        table = _from_array(data, argument)
    columns = [_typed(values, table.column_label(j)) for j, values in enumerate(table.columns)]
    return replace(table, columns=columns)


def _narrowed(data: Any, names: Sequence[str] | None) -> Any:
    """Drop a frame's other columns, so that nothing in them can cause an error."""
    if names and is_frame(data) and set(names) <= set(data.columns):
        return data[list(names)]
    return data


def read_inputs(data: Any, n_rows: int, names: Sequence[str] | None = None) -> Table:
    """Read X. None stands for `n_rows` rows of no columns. Of a frame, only `names` are read."""
    if data is None:
        return Table("X", [], n_rows)
    table = read(_narrowed(data, names), "X")
    if table.flat:
        raise ValueError(
            f"X must have rows and columns, but its shape is ({table.n_rows},). Reshape your data:"
            " X.reshape(-1, 1) for a single input, or X.reshape(1, -1) for a single row"
        )
    table.refuse_infinity()
    return table


def read_outputs(data: Any, argument: str = "y", names: Sequence[str] | None = None) -> Table:
    """Read outputs, which must be numbers. Of a frame, only `names` are read."""
    table = read(_narrowed(data, names), argument)
    if not table.columns:
        raise ValueError(f"{argument} has no columns")
    limits.refuse_count(f"outputs in {argument}", len(table.columns), limits.OUTPUTS)
    for j, column in enumerate(table.columns):
        if column.dtype.kind not in "biuf":
            texts = (i for i, value in enumerate(column) if isinstance(value, str | bytes))
            row = next(texts, 0)
            raise ValueError(
                f"{table.column_label(j)} holds text or dates, such as {column[row]!r} in row {row}"
                "; outputs must be numbers"
            )
    table.refuse_infinity()
    return table
