"""Users' data as a list of columns, whatever it came in."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from lightnson._base.checks import Label, listed
from lightnson.backends.arrays import Array

from .cells import Dtype

_CELLS_PER_BLOCK = 1 << 22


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
    window_shape: tuple[int, int] | None = None  # the mark of an array that `windows` made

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
                    f"but NSON is expecting {count} {what} as input"
                )
            return self
        found = dict(zip(self.names, self.columns, strict=True))
        unknown = [name for name in found if name not in names]
        absent = [name for name in names if name not in found]
        if optional and unknown:
            raise ValueError(f"{self.argument} has the unknown columns {listed(unknown)}")
        if absent and not optional:
            raise ValueError(f"{self.argument} lacks the columns {listed(absent)}")
        columns = [found[name] if name in found else np.full(self.n_rows, np.nan) for name in names]
        new_place = {name: j for j, name in enumerate(names)}
        places = {j: new_place[name] for j, name in enumerate(self.names) if name in new_place}
        return replace(
            self,
            columns=columns,
            names=list(names),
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
