"""The frames and series of any library, through Narwhals, which is imported on first use."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from lightnson._base.checks import warn

from .date_types import DateType, zone_of
from .table import Column, Dtype, exceeds_floats, read_cells


def _may_be_frame(data: Any) -> bool:
    """Spare plain data the import of Narwhals."""
    plain = np.ndarray, np.generic, list, tuple, dict, float, int, type(None)
    return not isinstance(data, plain) and not hasattr(type(data), "tocsr")


def _from_arrow(data: Any) -> Any:
    """Return what offers Arrow's interface, such as a record batch, as a table or a column."""
    import pyarrow as pa

    is_stream = hasattr(data, "__arrow_c_stream__")
    chunks = pa.chunked_array(data if is_stream else [pa.array(data)])
    return pa.Table.from_struct_array(chunks) if pa.types.is_struct(chunks.type) else chunks


def wrap(data: Any, argument: str, names: Sequence[str] | None = None) -> Any:
    """Return a frame or a series as Narwhals' own, and anything else as it is.

    Where `names` are given, other columns may share a name.
    """
    if not _may_be_frame(data):
        return data
    import narwhals.stable.v2 as nw

    data = nw.to_native(data, pass_through=True)
    if nw.dependencies.is_dask_dataframe(data):
        data = cast(Any, data).compute()  # unlike other lazy frames, it keeps its order
    if names and nw.dependencies.is_pandas_like_dataframe(data) and not data.columns.is_unique:
        data = data.loc[:, ~data.columns.duplicated() | data.columns.isin(names)]
    try:
        found = nw.from_native(data, pass_through=True, allow_series=True)
    except nw.exceptions.DuplicateError as error:
        problem = " ".join(str(error).split())
        raise ValueError(
            f"{argument} has several columns named alike; rename them. {problem}"
        ) from None
    if isinstance(found, nw.LazyFrame):
        # A query need not give its rows in the same order for X as for y.
        raise TypeError(
            f"{argument} is a lazy frame; run its query first, as with {argument}.collect()"
        )
    offers_arrow = hasattr(data, "__arrow_c_stream__") or hasattr(data, "__arrow_c_array__")
    if offers_arrow and not is_frame(found) and not is_series(found):
        return wrap(_from_arrow(data), argument)
    return found


def is_frame(data: Any) -> bool:
    """Return whether `wrap` has found a frame."""
    if not _may_be_frame(data):
        return False
    import narwhals.stable.v2 as nw

    return isinstance(data, nw.DataFrame)


def is_series(data: Any) -> bool:
    """Return whether `wrap` has found a series."""
    if not _may_be_frame(data):
        return False
    import narwhals.stable.v2 as nw

    return isinstance(data, nw.Series)


def row_index(data: Any) -> Any:
    """Return the labels that pandas keeps for the rows of a frame or a series; else None."""
    if not _may_be_frame(data):
        return None
    import narwhals.stable.v2 as nw

    native = nw.to_native(data, pass_through=True)
    found = nw.dependencies
    indexed = found.is_pandas_like_dataframe(native) or found.is_pandas_like_series(native)
    return native.index if indexed else None


def warn_of_other_order(argument: str, index: Any, other: str, other_index: Any) -> None:
    """Warn if two results of `row_index` have the same labels in different orders."""
    if index is None or other_index is None or index.equals(other_index):
        return
    comparable = len(index) == len(other_index) and index.nlevels == other_index.nlevels
    if comparable and index.isin(other_index).all() and other_index.isin(index).all():
        warn(
            f"{argument} has the index of {other} in another order, but rows are paired by "
            "position. To pair them by index, reorder with .loc; if the order is right, use "
            ".reset_index(drop=True) on both"
        )


def _date_type(series: Any, found: DateType, name: str) -> DateType:
    """Add what the dtype of a series says to what its values have shown."""
    dtype = series.dtype
    zone = found.zone
    if getattr(dtype, "time_zone", None):
        zone = zone_of(series.drop_nulls().head(1).to_list()) or "UTC"
    if library_of(series) == "pyarrow":  # it has several types for one of Narwhals'
        name = str(series.to_native().type)
    return DateType(found.form, getattr(dtype, "time_unit", found.unit), zone, name)


def read_series(series: Any, label: str) -> Column:
    """Read a series of Narwhals by its dtype."""
    import narwhals.stable.v2 as nw

    dtype = series.dtype
    if dtype.is_nested():
        raise ValueError(f"{label} holds several values in each row; give each its own column")
    categorical = dtype in (nw.Categorical, nw.Enum)
    # NumPy has no such integers, Arrow fills a dictionary's gaps on the way there, and pandas
    # cannot convert all of Arrow's text.
    by_cell = categorical or dtype in (nw.Int128, nw.UInt128, nw.String, nw.Unknown)
    if not by_cell:
        values = series.to_numpy()
        # Integers with gaps arrive as floats.
        by_cell = dtype.is_integer() and values.dtype.kind == "f" and exceeds_floats(values)
    column = read_cells(series.to_list() if by_cell else values, label)
    zoned = column.zoned or getattr(dtype, "time_zone", None) is not None
    in_pandas = row_index(series) is not None
    name = str(series.to_native().dtype) if in_pandas else type(dtype).__name__
    if column.timed and name in ("Duration", "object"):
        name = f"timedelta64[{getattr(dtype, 'time_unit', 'us')}]"
    # The other categorical dtypes list their levels as they happened to come.
    levels = dtype.categories if name == "Enum" else []
    if name == "category":
        levels = series.cat.get_categories().to_list()
    ordered = name in ("category", "Enum") and nw.is_ordered_categorical(series)
    dates = column.dtype.dates and _date_type(series, column.dtype.dates, name)
    described = Dtype(name, column.dtype.boolean, tuple(levels), ordered, dates)
    return column._replace(categorical=categorical, zoned=zoned, dtype=described)


def library_of(data: Any) -> str:
    """Return the name of the library that a frame or a series of Narwhals is from."""
    return str(data.implementation.value)


def is_tabular(data: Any) -> bool:
    """Return whether this is a frame or a series of some library."""
    found = wrap(data, "data")
    return is_frame(found) or is_series(found)


def new_frame(columns: Mapping[str, Any], like: Any, index: Any, categorical: Sequence[str]) -> Any:
    """Return a frame of the library that `like` is from. Only pandas takes an index."""
    import narwhals.stable.v2 as nw

    library = nw.get_native_namespace(wrap(like, "data"))
    plain = {name: v.tolist() if v.dtype.kind == "O" else v.copy() for name, v in columns.items()}
    found = nw.from_dict(plain, backend=library)
    if categorical:
        found = found.with_columns(nw.col(categorical).cast(nw.String).cast(nw.Categorical))
    frame = found.to_native()
    if index is None:
        return frame
    return frame.set_axis(index) if columns else frame.reindex(index)


def with_columns_named(data: Any, names: Sequence[str] | None) -> Any:
    """Return these columns of a frame that has them all, in this order; or else the data itself."""
    frame = wrap(data, "X")
    labels = {str(label): j for j, label in enumerate(frame.columns)} if is_frame(frame) else {}
    if not names or [*labels] == [*names] or not {*names} <= {*labels}:
        return data
    return frame[:, [labels[name] for name in names]].to_native()


def converted(data: Any, names: Sequence[str], library: Any) -> Any:
    """Return a frame of Narwhals, a dict of columns or an array as a frame of pandas or Polars."""
    import narwhals.stable.v2 as nw

    if isinstance(data, np.ndarray):
        columns = [column.tolist() if column.dtype.kind == "O" else column for column in data.T]
        data = dict(zip(names, columns, strict=True))
    if not is_frame(data):
        return nw.from_dict(data, backend=library).to_native()
    if not all(isinstance(label, str) for label in data.columns):  # pandas has numbered them
        data = data.rename({label: name for label, name in zip(data.columns, names, strict=False)})
    return data.to_pandas() if library == "pandas" else data.to_polars()
