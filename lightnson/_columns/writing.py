"""Give results back as the user's kind of data: with its labels, dtypes and library."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightnson.backends.arrays import Array

from .cells import Dtype, are_whole
from .kinds.base import Output
from .outputs import Outputs

_LIBRARIES = "pandas", "polars", "pyarrow"
_DURATIONS = "timedelta", "duration"


def is_integer(dtype: str) -> bool:
    """Return whether a dtype of this name holds integers."""
    return dtype.lower().startswith(("int", "uint"))


def is_categorical(dtype: str) -> bool:
    """Return whether a dtype of this name holds categories."""
    return dtype.lower().startswith(("categor", "enum", "dictionary"))


def cells_of(output: Output, values: Array, dtype: str, as_labels: bool = True) -> list[Any]:
    """Return values as labels, durations, integers or floats, as far as a dtype asks for those.

    A gap is None. Values that are no labels or integers, such as means, stay floats.
    """
    name = dtype.lower()
    if output.labels and as_labels and output.possible(values).all():
        labels = output.labels.values
        return [None if value != value else labels[round(value)] for value in values.tolist()]
    if name.startswith(_DURATIONS):
        return np.round(values * 1e6).astype("timedelta64[us]").tolist()
    convert = int if is_integer(name) and are_whole(values) else float
    return [None if value != value else convert(value) for value in values.tolist()]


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
    return name.startswith(_DURATIONS) or (name.startswith(("str", "object")) and kinds <= {str})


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
    castable = fits(cells, dtype.name) and dtype.name in vars(nw) and dtype.name != "Object"
    return series.cast(getattr(nw, dtype.name)()) if castable else series


def to_frame(
    outputs: Outputs, columns: Sequence[int], names: Sequence[str], y: Array, index: Any
) -> Any:
    """Return rows y (n, columns) as a frame of the library that `fit` was given, or else pandas.

    Only pandas takes the index.
    """
    import narwhals.stable.v2 as nw

    library = outputs.library if outputs.library in _LIBRARIES else "pandas"
    known = outputs.dtypes and outputs.library in ("", *_LIBRARIES)
    parts = {}
    for j, name, values in zip(columns, names, y.T, strict=True):
        output = outputs.columns[j]
        dtype = Dtype(outputs.dtypes[j] if known else "")
        if output.labels:
            dtype = dtype._replace(
                levels=tuple(output.labels.values), ordered=output.labels.ordered
            )
        parts[name] = new_series(library, name, cells_of(output, values, dtype.name), dtype)
    frame = nw.from_dict(parts).to_native()
    return frame.set_axis(index) if library == "pandas" and index is not None else frame
