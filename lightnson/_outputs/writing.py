"""Give results back as the user's kind of data, or put them into its gaps."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, TypeAlias

import numpy as np

from lightnson._tables import frames, text
from lightnson._tables.between import is_scalar
from lightnson._tables.date_types import DATE_OBJECTS, DateType, to_timedelta64
from lightnson._tables.reading import by_name
from lightnson._tables.table import Dtype, Table, are_whole, is_missing
from lightnson.backends.arrays import Array

from .base import Output
from .outputs import Outputs

_LIBRARIES = "pandas", "polars", "pyarrow"
_DECIMALS = {"s": 0, "ms": 3, "us": 6, "ns": 6}  # of the seconds in a duration, by its unit
_OBJECTS = str, *DATE_OBJECTS  # cells that a column of numbers cannot hold

Cells: TypeAlias = Mapping[int, Any]  # by row


def is_integer(dtype: str) -> bool:
    """Return whether a dtype of this name holds integers."""
    return dtype.lower().startswith(("int", "uint")) and not dtype.startswith("interval")


def is_categorical(dtype: str) -> bool:
    """Return whether a dtype of this name holds categories."""
    return dtype.lower().startswith(("categor", "enum", "dictionary"))


def is_duration(dtype: str) -> bool:
    """Return whether a dtype of this name holds durations."""
    return dtype.lower().startswith(("timedelta", "duration"))


def _unit_of(duration: str) -> Any:
    """Return the unit in the name of a dtype of durations."""
    return next((unit for unit in _DECIMALS if f"[{unit}]" in duration), "us")


def dtype_of_gaps(outputs: Outputs, y: Table, j: int) -> str:
    """Return the name of the dtype in which to fill a column of y, which has no codes yet."""
    name = y.dtypes.get(j, Dtype()).name
    fitted = outputs.date_type(j)
    if fitted is None:
        return name
    given = y.date_type(j)
    if given and given.form == fitted.form:  # the seconds count on the clock that fit saw
        return given._replace(zone=given.zone and fitted.zone).name
    is_array_of_numbers = name and not y.library and not y.names
    is_empty = np.isnan(y.columns[j].astype(np.float64)).all()
    return fitted.name if is_empty and not is_array_of_numbers else name


def cells_of(output: Output, values: Array, dtype: str, as_labels: bool = True) -> list[Any]:
    """Return values as labels, dates, durations, integers or floats, as a dtype asks.

    A gap is None. Values that are no labels or integers, such as means, stay floats.
    """
    name = dtype.lower()
    if output.labels and as_labels and output.possible(values).all():
        labels = output.labels.values
        return [None if value != value else labels[round(value)] for value in values.tolist()]
    if dates := DateType.named(dtype):
        return dates.to_objects(output.rounded(values))  # the median of whole days is one too
    if is_duration(name):
        return to_timedelta64(np.round(values, _DECIMALS[_unit_of(name)])).tolist()
    convert = int if is_integer(name) and are_whole(values) else float
    return [None if value != value else convert(value) for value in values.tolist()]


def to_array(outputs: Outputs, j: int, draws: Array) -> Array:
    """Return an output's draws as a new array of its labels, dates, durations or numbers."""
    labels = outputs.columns[j].labels
    dtype = outputs.dtypes[j] if outputs.dtypes else ""
    if labels:
        classes = np.array(labels.values, object if labels.type == "text" else None)
        return classes[draws.astype(int)]
    if dates := outputs.date_type(j):
        return dates.to_numpy(draws)
    return to_timedelta64(draws) if is_duration(dtype) else draws.copy()


def fits(cells: Sequence[Any], dtype: str) -> bool:
    """Return whether a dtype can hold these cells."""
    name = dtype.lower()
    kinds = {type(cell) for cell in cells} - {type(None)}
    if is_integer(name):
        limits = np.iinfo(name.partition("[")[0].replace("128", "64"))
        inside = kinds <= {int} and all(limits.min <= c <= limits.max for c in cells if c)
        return inside and not (dtype.isalnum() and dtype.islower() and None in cells)
    if name.startswith("bool"):
        return kinds <= {bool} and not (dtype == "bool" and None in cells)
    if name.startswith(("float", "double")):
        return kinds <= {int, float}
    return is_duration(name) or (name.startswith(("str", "object")) and kinds <= {str})


def date_series(library: str, name: Any, cells: list[Any], dates: DateType) -> Any:
    """Return Python's dates or times as a series of Narwhals, of this type."""
    import narwhals.stable.v2 as nw

    unit: Any = dates.unit if dates.unit in ("ms", "us", "ns") else "s"
    if library == "pandas":
        import pandas as pd

        wanted: Any = dates.dtype if dates.dtype[:1].islower() else None  # Narwhals' are capitals
        if dates.dtype.startswith("datetime64"):
            wanted = pd.DatetimeTZDtype(unit, dates.tzinfo) if dates.zone else f"datetime64[{unit}]"
        return nw.from_native(pd.Series(cells, dtype=wanted, name=name), series_only=True)
    if library == "pyarrow":
        import pyarrow as pa

        wanted = pa.timestamp(unit, dates.zone) if dates.zone else pa.type_for_alias(dates.dtype)
        return nw.from_native(pa.chunked_array([cells], wanted), series_only=True)
    series = nw.new_series(name, cells, backend=library)  # type: ignore[arg-type]
    if dates.form == "time":
        return series.cast(nw.Time)
    return series.cast(nw.Date if dates.unit == "D" else nw.Datetime(unit, dates.zone or None))


def float_series(library: Any, name: str, values: Array) -> Any:
    """Return floats as a series of Narwhals."""
    import narwhals.stable.v2 as nw

    return nw.from_numpy(values.reshape(-1, 1), [name], backend=library)[name]


def new_series(library: str, name: Any, cells: list[Any], dtype: Dtype) -> Any:
    """Return a series of Narwhals, of this dtype if that can hold the cells."""
    import narwhals.stable.v2 as nw

    levels = list(dict.fromkeys([*dtype.levels, *(cell for cell in cells if cell is not None)]))
    categorical = is_categorical(dtype.name) and len(levels) == len(dtype.levels)
    if library == "pandas":
        import pandas as pd

        wanted: Any = dtype.name if fits(cells, dtype.name) else None
        wanted = pd.CategoricalDtype(levels, dtype.ordered) if categorical else wanted
        return nw.from_native(pd.Series(cells, dtype=wanted, name=name), series_only=True)
    series = nw.new_series(name, cells, backend=library)  # type: ignore[arg-type]
    if categorical and all(isinstance(level, str) for level in levels):
        return series.cast(nw.String).cast(
            nw.Enum(levels) if dtype.name == "Enum" else nw.Categorical
        )
    if is_duration(dtype.name):
        unit = _unit_of(dtype.name)
        return series.cast(nw.Duration("ms" if unit == "s" and library == "polars" else unit))
    castable = fits(cells, dtype.name) and dtype.name in vars(nw) and dtype.name != "Object"
    return series.cast(getattr(nw, dtype.name)()) if castable else series


def library_for(outputs: Outputs, of_inputs: str = "") -> Any:
    """Return the name of the library in which frames are written: y's in `fit`, or else X's."""
    return next(name for name in (outputs.library, of_inputs, "pandas") if name in _LIBRARIES)


def series_of(outputs: Outputs, j: int, library: str, name: str, values: Array) -> Any:
    """Return an output's values as a series of Narwhals, of its dtype in `fit` if that fits."""
    output = outputs.columns[j]
    if dates := outputs.date_type(j):
        return date_series(library, name, dates.to_objects(values), dates)
    known = outputs.dtypes and outputs.library in ("", *_LIBRARIES)
    dtype = Dtype(outputs.dtypes[j] if known else "")
    if output.labels:
        dtype = dtype._replace(levels=tuple(output.labels.values), ordered=output.labels.ordered)
    return new_series(library, name, cells_of(output, values, dtype.name), dtype)


def frame_of(parts: Mapping[str, Any], index: Any) -> Any:
    """Return series of Narwhals as their library's frame. Only pandas takes the index."""
    import narwhals.stable.v2 as nw

    frame = nw.from_dict(parts).to_native()
    return frame if index is None or frames.row_index(frame) is None else frame.set_axis(index)


def _as_spelt_in(cells: Cells, present: Sequence[Any]) -> Cells:
    """Return labels and numbers as the objects that a column has for them, such as intervals."""
    known = [cell for cell in present if not is_missing(cell)]
    if known and isinstance(known[0], Decimal):
        unit = min(known, key=lambda c: c.as_tuple().exponent if isinstance(c, Decimal) else 0)
        return {row: Decimal(cell).quantize(unit) for row, cell in cells.items()}
    own = {text.key(cell): cell for cell in known}
    return {
        row: own.get(cell, cell) if isinstance(cell, str) else cell for row, cell in cells.items()
    }


def _rebuilt(series: Any, cells: list[Any]) -> Any:
    """Return a series of pandas or PyArrow with all new cells, in its own exact type."""
    native = series.to_native()
    if frames.row_index(series) is not None:
        return type(native)(cells, native.index, native.dtype, native.name)
    import pyarrow as pa

    if not pa.types.is_dictionary(native.type):
        return pa.chunked_array([cells], native.type)
    own = [level for chunk in native.chunks for level in chunk.dictionary.to_pylist()]
    levels = [level for level in dict.fromkeys([*own, *cells]) if level is not None]
    codes = {level: code for code, level in enumerate(levels)}
    indices = pa.array([codes.get(cell) for cell in cells], native.type.index_type)
    dictionary = pa.array(levels, native.type.value_type)
    coded = pa.DictionaryArray.from_arrays(indices, dictionary, ordered=native.type.ordered)
    return pa.chunked_array([coded])


def _scattered_in_arrow(series: Any, rows: list[int], values: Any) -> Any:
    """Set some cells of a series of PyArrow. Narwhals would lose the exact type of times."""
    import narwhals.stable.v2 as nw
    import pyarrow as pa

    old = series.to_native()
    new = pa.chunked_array([values]).cast(old.type)
    order = np.arange(len(old))
    order[rows] = len(old) + np.arange(len(rows))
    both = pa.chunked_array([*old.chunks, *new.chunks])
    return nw.from_native(both.take(order), series_only=True).alias(series.name)


def _filled_series(series: Any, cells: Cells) -> Any:
    """Fill a series of Narwhals."""
    import narwhals.stable.v2 as nw

    dtype = frames.read_series(series, "y").dtype
    library = frames.library_of(series)
    index = frames.row_index(series)
    present = series.to_list()
    cells = _as_spelt_in(cells, [*present, *dtype.levels])
    new = list(cells.values())
    merged = [cells.get(row, cell) for row, cell in enumerate(present)]
    has_levels = bool(dtype.levels) or dtype.name == "category"
    keeps_dtype = len(cells) < len(series) or dtype.dates or fits(new, dtype.name)
    if has_levels or not keeps_dtype or (library == "polars" and is_categorical(dtype.name)):
        levels = tuple(dict.fromkeys([*dtype.levels, *merged]))
        result = new_series(library, series.name, merged, dtype._replace(levels=levels))
        if index is None:
            return result
        return nw.from_native(result.to_native().set_axis(index), series_only=True)
    # These types cannot have cells set, and their known ones pass through Python unchanged.
    if library != "polars" and series.dtype in (nw.String, nw.Categorical, nw.Unknown):
        merged = [None if is_missing(cell) else cell for cell in merged]
        return nw.from_native(_rebuilt(series, merged), series_only=True).alias(series.name)
    if library == "pyarrow":
        dated = date_series(library, "", new, dtype.dates) if dtype.dates else None
        return _scattered_in_arrow(series, list(cells), new if dated is None else dated.to_native())
    if index is None:
        values = nw.new_series("", new, backend=series.implementation).cast(series.dtype)
        return series.scatter(list(cells), values)
    native = series.to_native().copy()
    native.iloc[list(cells)] = type(native)(new, dtype=native.dtype).array
    return nw.from_native(native, series_only=True)


def _filled_array(array: Array, cells: Cells) -> Array:
    """Fill a copy of a column that is an array."""
    new = list(_as_spelt_in(cells, array.tolist()).values())
    objects = (str,) if array.dtype.kind == "M" else _OBJECTS
    if any(isinstance(cell, objects) for cell in new) or (
        array.dtype.kind == "b" and not fits(new, "bool")
    ):
        array = array.astype(object)
    result = np.array(np.ma.getdata(array))
    result[list(cells)] = np.array(new, "timedelta64[us]") if array.dtype.kind == "m" else new
    return result


def _filled_column(data: Any, cells: Cells, n_rows: int) -> Any:
    """Fill a series, an array, a list, or a single value that holds for all rows."""
    found = frames.wrap(data, "y")
    if frames.is_series(found):
        return _filled_series(found, cells).to_native()
    if isinstance(data, np.ndarray) and data.ndim:
        return _filled_array(data, cells)
    single = is_scalar(data) or isinstance(data, np.ndarray)
    result = _filled_array(
        np.full(n_rows, data, object) if single else np.fromiter(data, object), cells
    )
    return result[0] if single and n_rows == 1 else result.tolist()


def _filled_rows(data: Any, fills: Mapping[int, Cells], n_rows: int) -> Any:
    """Fill an array or a list of rows, whose columns have no names."""
    is_array = isinstance(data, np.ndarray)
    array = data if is_array else np.array(data, object)
    if array.ndim < 2:
        return _filled_column(data, fills.get(0, {}), n_rows)
    columns = [_filled_array(column, fills.get(j, {})) for j, column in enumerate(array.T)]
    return np.column_stack(columns) if is_array else np.column_stack(columns).tolist()


def filled(data: Any, names: Sequence[str] | None, fills: Mapping[int, Cells], n_rows: int) -> Any:
    """Return a copy of data with some new cells, by column and by row.

    The columns count among `names` if those are given, and else among the data's own.
    """
    found = by_name(data, "y", names)
    if frames.is_series(found):
        return _filled_column(data, fills.get(0, {}), n_rows)
    is_frame = frames.is_frame(found)
    if not is_frame and not isinstance(found, Mapping):
        return _filled_rows(data, fills, n_rows)
    own = {str(label): label for label in (found.columns if is_frame else found)}
    labels = [own[name] for name in names or own]
    if is_frame:
        columns = [_filled_series(found.get_column(labels[j]), cells) for j, cells in fills.items()]
        return (found.with_columns(*columns) if columns else found.clone()).to_native()
    new = {labels[j]: _filled_column(found[labels[j]], cells, n_rows) for j, cells in fills.items()}
    if isinstance(data, Mapping):
        return {**data, **new}
    if isinstance(data, list | tuple):  # of rows
        return [dict(row) | {label: new[label][i] for label in new} for i, row in enumerate(data)]
    result = data.copy()  # one row as a series, or a structured array
    has_objects = any(isinstance(cell, _OBJECTS) for cell in new.values())
    if has_objects and frames.row_index(data) is not None:
        result = result.astype(object)
    for label, cells in new.items():
        result[label] = cells
    return result
