"""Give a column the one type that its cells have in common: numbers, dates or objects."""

import datetime
import numbers
from collections.abc import Hashable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from lightnson.backends.arrays import Array

from .dates import to_datetime64

_EXACT_IN_FLOATS = 2**53  # from here on, neighbouring integers may be the same float


class Dtype(NamedTuple):
    """What a column's own type says, beyond its values."""

    name: str = ""  # as pandas spells it for its own columns and NumPy's; else as Narwhals does
    boolean: bool = False
    levels: tuple[Any, ...] = ()  # of a categorical dtype, where their order is its own
    ordered: bool = False


class Column(NamedTuple):
    """A column's values as a `Table` holds them, and what else its type said."""

    values: Array
    categorical: bool = False
    zoned: bool = False  # whether its times had a zone, and so have been moved to UTC
    timed: bool = False  # whether it held durations, which are now in seconds
    dtype: Dtype = Dtype()


def exceeds_floats(values: Array) -> bool:
    """Return whether any of these floats may have been rounded from an integer."""
    return values.dtype.itemsize >= 8 and bool((np.abs(values) >= _EXACT_IN_FLOATS).any())


def holds_numbers(values: Array) -> bool:
    """Return whether a column is numeric. Integers that floats would round may be objects."""
    if values.dtype.kind == "O":
        return all(value is None or type(value) is int for value in values)
    return values.dtype.kind in "biuf"


def are_whole(values: Array) -> bool:
    """Return whether all these floats are whole numbers or NaN."""
    return np.array_equal(values, np.round(values), equal_nan=True)


def float_epsilon(values: Array) -> "np.floating":
    """Return the relative precision of floats: float32's, if they passed through that."""
    with np.errstate(over="ignore"):
        single = np.array_equal(values.astype(np.float32), values)
    return np.finfo(np.float32 if single else np.float64).eps


def _is_missing(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    if value is None or value is np.ma.masked or type(value).__name__ in ("NAType", "NaTType"):
        return True
    has_nan = isinstance(value, float | np.floating | Decimal | np.datetime64 | np.timedelta64)
    return has_nan and value != value


def _seconds(durations: Array) -> Array:
    if np.datetime_data(durations.dtype)[0] in ("Y", "M"):
        durations = durations.astype("timedelta64[s]")  # by their average length
    return durations / np.timedelta64(1, "s")


def _duration(item: Any) -> float:
    return item.total_seconds() if isinstance(item, datetime.timedelta) else _seconds(item)


def _hours(time: datetime.time) -> float:
    return time.hour + time.minute / 60 + time.second / 3600


def _numbers(items: list[Any]) -> Array:
    """Return floats; or Python's integers, where floats would lose their last digits."""
    floats = np.array(items, np.float64)
    if exceeds_floats(floats) and not np.isinf(floats).any():
        integers = [None if item is None else int(item) for item in items]
        if integers == items:
            return np.array(integers, object)
    return floats


def _from_objects(cells: list[Any], label: str) -> Column:
    items = [None if _is_missing(cell) else cell for cell in cells]
    items = [getattr(item, "start_time", item) for item in items]  # of a pandas Period
    kinds = {type(item) for item in items} - {type(None)}

    def all_are(wanted: Any) -> bool:
        return all(issubclass(kind, wanted) for kind in kinds)

    # Durations come first, since NumPy counts its own among the integers.
    if all_are(datetime.timedelta | np.timedelta64):
        seconds = [None if item is None else _duration(item) for item in items]
        return Column(np.array(seconds, np.float64), timed=bool(kinds))
    if all_are(numbers.Real | Decimal | np.bool_):
        boolean = bool(kinds) and all_are(bool | np.bool_)
        return Column(_numbers(items), dtype=Dtype(boolean=boolean))
    if all_are(datetime.date | np.datetime64):
        values, zoned = to_datetime64(items, label)
        return Column(values, zoned=zoned)
    if all_are(datetime.time):
        return Column(np.array([None if t is None else _hours(t) for t in items], np.float64))
    for kind in kinds:
        if not issubclass(kind, Hashable) or issubclass(kind, complex):
            raise TypeError(
                f"{label} holds a {kind.__name__}; each argument must be a string or a number"
            )
    return Column(np.fromiter(items, object, len(items)))


def read_cells(cells: Array | list[Any], label: str) -> Column:
    """Read a column that is an array or a list. Durations become seconds."""
    if isinstance(cells, list):
        return _from_objects(cells, label)
    kind = cells.dtype.kind
    if kind == "c":
        raise ValueError(f"Complex data not supported: split {label} into two real columns")
    if cells.ndim != 1 or kind == "V":
        raise ValueError(f"{label} holds several values in each row; give each its own column")
    if kind == "m":
        return Column(_seconds(cells), timed=True, dtype=Dtype(cells.dtype.name))
    if kind in "biufM":
        return Column(cells, dtype=Dtype(cells.dtype.name, boolean=kind == "b"))
    return _from_objects(cells.tolist(), label)
