"""Users' data as a list of columns, each with one type: numbers, dates or objects."""

import datetime
import numbers
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from lightnson._base.checks import Label, listed
from lightnson.backends.arrays import Array

from .date_types import UNITS, DateType, zone_of
from .dates import to_datetime64

_EXACT_IN_FLOATS = 2**53  # from here on, neighbouring integers may be the same float

_CELLS_PER_BLOCK = 1 << 22


class Dtype(NamedTuple):
    """What a column's own type says, beyond its values."""

    name: str = ""  # as pandas spells it for its own columns and NumPy's; else as Narwhals does
    boolean: bool = False
    levels: tuple[Any, ...] = ()  # of a categorical dtype, where their order is its own
    ordered: bool = False
    dates: DateType | None = None  # if it holds dates, or times of day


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


def is_missing(value: Any) -> bool:
    """Return whether a cell is a gap, in any library's spelling."""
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
    items = [None if is_missing(cell) else cell for cell in cells]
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
        days = not any(issubclass(kind, datetime.datetime | np.datetime64) for kind in kinds)
        dates = DateType("date", "D" if days else "us", zone_of(items))
        return Column(values, zoned=zoned, dtype=Dtype(dates=dates))
    if all_are(datetime.time):
        hours = np.array([None if t is None else _hours(t) for t in items], np.float64)
        return Column(hours, dtype=Dtype(dates=DateType("time", "s")))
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
    if kind == "M":
        unit = np.datetime_data(cells.dtype)[0]
        dates = DateType("date", unit if unit in UNITS else "us", dtype=cells.dtype.name)
        return Column(cells, dtype=Dtype(cells.dtype.name, dates=dates))
    if kind in "biuf":
        return Column(cells, dtype=Dtype(cells.dtype.name, boolean=kind == "b"))
    return _from_objects(cells.tolist(), label)


@dataclass(frozen=True)
class Table:
    """Columns of equal length, which are views of the user's data wherever they can be.

    A column is numeric (NaN for missing), datetime64 (NaT), or of objects (None).
    Objects are text, or else integers so long that floats would round them.
    """

    argument: str  # what messages call it
    columns: list[Array]
    n_rows: int
    names: list[str] | None = None
    categorical: frozenset[int] = frozenset()  # columns whose dtype says so
    flat: bool = False  # whether it came with one axis
    zoned: frozenset[int] = frozenset()  # columns whose times had a zone, and are now in UTC
    timed: frozenset[int] = frozenset()  # columns of durations, which are now in seconds
    index: Any = field(default=None, compare=False)  # pandas' labels of the rows
    library: str = ""  # of the frame or the series that it came as
    dtypes: dict[int, Dtype] = field(default_factory=dict)
    # For outputs with ranges: their ends (2, n), or NaN. The column then has a typical value.
    ranges: dict[int, Array] = field(default_factory=dict)
    window_shape: tuple[int, ...] | None = None  # the mark of an array that `windows` made

    @property
    def labels(self) -> Sequence[Label]:
        """The names, or else the indices."""
        return self.names or range(len(self.columns))

    def names_or(self, prefix: str) -> list[str]:
        """Return the names, or else numbered ones."""
        return self.names or [f"{prefix}{j}" for j in range(len(self.columns))]

    def column_label(self, j: int) -> str:
        """Name a column for a message."""
        return f"column {self.labels[j]!r} of {self.argument}"

    def date_type(self, j: int) -> DateType | None:
        """Return a column's type, if it came as dates or as times of day."""
        return self.dtypes.get(j, Dtype()).dates

    def numbers(self, rows: Array | slice = slice(None)) -> Array:
        """Return some rows of a numeric table, as a new float64 array (n, columns)."""
        return np.array([column[rows] for column in self.columns], np.float64).T

    def ends(self, rows: Array | slice = slice(None)) -> Array | None:
        """Return some rows' ranges (2, columns, n), with NaN for other cells; or None."""
        if not self.ranges:
            return None
        some = {j: ends[:, rows] for j, ends in self.ranges.items()}
        none = np.full_like(next(iter(some.values())), np.nan)
        return np.stack([some.get(j, none) for j in range(len(self.columns))], axis=1)

    def exact_numbers(self, rows: Array | slice = slice(None)) -> Array:
        """Return `numbers` with NaN where only a range is known."""
        values = self.numbers(rows)
        for j, ends in self.ranges.items():
            values[~np.isnan(ends[0, rows]), j] = np.nan
        return values

    def take(self, rows: Array | slice) -> "Table":
        """Return some of the rows."""
        columns = [column[rows] for column in self.columns]
        n_rows = len(range(self.n_rows)[rows]) if isinstance(rows, slice) else len(rows)
        ranges = {j: ends[:, rows] for j, ends in self.ranges.items()}
        return replace(self, columns=columns, n_rows=n_rows, index=None, ranges=ranges)

    def blocks(self) -> Iterator[slice]:
        """Cut the rows into blocks that are small enough to copy."""
        step = max(1, _CELLS_PER_BLOCK // max(len(self.columns), 1))
        return (slice(start, start + step) for start in range(0, self.n_rows, step))

    def select(self, names: Sequence[str] | None, count: int, optional: bool = False) -> "Table":
        """Return the columns that a model was fitted on: by name where both sides have names.

        With `optional`, an absent column is all missing, and an unknown one is an error.
        """
        # A frame's labels may be numbers, which match the positions on a side that has no names.
        numbered = [str(j) for j in range(count)]
        complete = len(self.columns) == count
        if names is None and self.names:
            if optional or complete:
                prefix = "x" if self.argument == "X" else "y"
                options = numbered, [f"{prefix}{j}" for j in numbered]
                names = next((option for option in options if {*self.names} <= {*option}), None)
        elif names and self.names is None and {*names} == {*numbered} and complete:
            return replace(self, names=numbered).select(names, count)

        if names is None or self.names is None:
            if len(self.columns) != count:
                what = "features" if self.argument == "X" else "outputs"
                raise ValueError(
                    f"{self.argument} has {len(self.columns)} {what}, "
                    f"but lightnson is expecting {count} {what} as input"
                )
            return self
        found = dict(zip(self.names, self.columns, strict=True))
        unknown = [name for name in found if name not in names]
        absent = [name for name in names if name not in found]
        if optional and unknown:
            raise ValueError(f"{self.argument} has the unknown columns {listed(unknown)}")
        if absent and not optional:
            raise ValueError(f"{self.argument} lacks the columns {listed(absent)}")
        places = {name: j for j, name in enumerate(found | dict.fromkeys(absent))}
        columns = [*self.columns, *(np.full(self.n_rows, np.nan) for _ in absent)]
        return replace(self, columns=columns, names=[*places]).pick([places[n] for n in names])

    def pick(self, columns: Sequence[int]) -> "Table":
        """Return the columns in these places."""
        places = {j: i for i, j in enumerate(columns)}
        return replace(
            self,
            columns=[self.columns[j] for j in columns],
            names=self.names and [self.names[j] for j in columns],
            categorical=frozenset(places[j] for j in self.categorical if j in places),
            zoned=frozenset(places[j] for j in self.zoned if j in places),
            timed=frozenset(places[j] for j in self.timed if j in places),
            dtypes={places[j]: dtype for j, dtype in self.dtypes.items() if j in places},
            ranges={places[j]: ends for j, ends in self.ranges.items() if j in places},
        )

    def refuse_infinity(self) -> None:
        """Raise if any number is infinite."""
        for rows in self.blocks():
            for j, column in enumerate(self.columns):
                if column.dtype.kind != "f":
                    continue
                infinite = np.isinf(column[rows])
                if infinite.any():
                    raise ValueError(
                        f"{self.column_label(j)} is infinite in row "
                        f"{rows.start + infinite.argmax()}; use NaN for a value that is not known"
                    )
