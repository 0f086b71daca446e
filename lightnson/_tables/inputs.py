"""Inputs as compact arrays: a standardised number or a category's code in each cell."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from lightnson._base.checks import Label, warn
from lightnson.backends.arrays import Array

from . import categories, dates, text
from .drifts import Drift, without_levels
from .grid import Cells
from .numbers import Number, Span, as_drawn, compress, fit_span, standardised
from .table import Table, holds_numbers

_PERIODS = 365.2425, 7, 1  # a year, a week and a day, in days
_MOST_SHARED_VALUES = 1 << 20
_CELLS_AT_ONCE = 1 << 17
_ROUNDING = 1e-6  # of a compact value in float32


def _calendar(times: Array) -> list[Array]:
    """Return the time in days, and where it falls in the year, the week and the day."""
    days = (times.astype("datetime64[us]") - np.datetime64(0, "us")) / np.timedelta64(1, "D")
    angles = [2 * np.pi * (days % period) / period for period in _PERIODS]
    return [days, *(wave(angle) for angle in angles for wave in (np.sin, np.cos))]


@dataclass(frozen=True)
class Input:
    """How one of the user's columns is read."""

    kind: str  # "numeric", "date", "categorical", or the unused "constant" and "identifier"
    numbers: list[Number]
    levels: list[str | None]
    zoned: bool | None = None  # whether its times had a zone; None without times, or if not known
    timed: bool | None = None  # whether it held durations; None for text, or if not known
    complete: bool = False  # whether it holds numbers or dates, and had no gap in fit
    # Categories that are not told apart, or the value of a constant.
    rare: list[str | None] = field(default_factory=list)

    @classmethod
    def fit(cls, values: Array, label: str, categorical: bool, zoned: bool, timed: bool) -> "Input":
        """Decide what a column is, and find its scales or its levels."""
        given = values
        is_text = values.dtype.kind == "O" and not holds_numbers(values)
        if is_text and not categorical and text.holds_dates(values, label):
            values, zoned = dates.parse_column(values, label)
            is_text = False
        is_date = values.dtype.kind == "M"
        if categorical or is_text or (not is_date and categories.are_long_codes(values)):
            column = cls._fit_categories(values, label)
        else:
            column = cls._fit_numbers(values)
        if column.kind == "constant":
            column = replace(column, rare=categories.distinct_keys(given)[0])
        return replace(column, zoned=zoned if is_date else None, timed=None if is_text else timed)

    @classmethod
    def _fit_numbers(cls, values: Array) -> "Input":
        is_date = values.dtype.kind == "M"
        parts = _calendar(values) if is_date else [values.astype(np.float64)]
        numbers = [Number.fit(part, cyclic=i > 0) for i, part in enumerate(parts)]
        n_missing = int(np.isnan(parts[0]).sum())
        if not numbers[0].scale and n_missing in (0, len(values)):
            return cls("constant", [], [])
        return cls("date" if is_date else "numeric", numbers, [], complete=not n_missing)

    @classmethod
    def _fit_categories(cls, values: Array, label: str) -> "Input":
        kind, levels, rare = categories.find_categories(values, label)
        return cls(kind, [], levels, rare=rare)

    def _warn_of_zone(self, times: Array, label: str, zoned: bool) -> None:
        if self.zoned is None or self.zoned == zoned or np.isnat(times).all():
            return
        if zoned:
            change = "had no time zone in fit, but has one now; its times are moved to UTC"
        else:
            change = "had a time zone in fit, but has none now; its times are read as UTC"
        warn(f"{label} {change}, which may shift them by hours. Pass them as in fit")

    def _warn_of_unit(self, values: Array, label: str, timed: bool) -> None:
        if self.timed in (None, timed) or self.kind == "date" or not holds_numbers(values):
            return
        if np.isnan(values.astype(np.float64)).all():  # an empty column has no type of its own
            return
        before, now = ("plain numbers", "durations") if timed else ("durations", "plain numbers")
        warn(
            f"{label} held {before} in fit, but holds {now} now. The numbers are taken for "
            "seconds, which may be the wrong unit. Pass them as in fit"
        )

    def read(self, values: Array, label: str, zoned: bool, timed: bool) -> list[Array]:
        """Return its codes, or each of its numbers before they are standardised."""
        if not self.levels and not self.numbers:
            return []
        if self.kind == "date" and values.dtype.kind == "O":
            values, zoned = dates.parse_column(values, label)
        kind = values.dtype.kind
        if kind == "M":
            self._warn_of_zone(values, label, zoned)
        self._warn_of_unit(values, label, timed)
        if self.levels:
            return [categories.encode(values, self.levels, self.rare)]
        if self.kind == "numeric" and holds_numbers(values):
            return [values.astype(np.float64) if kind == "O" else values]
        if self.kind == "date" and kind == "M":
            return _calendar(values)
        if kind == "f" and np.isnan(values).all():  # an empty column has no type of its own
            return [values] * len(self.numbers)
        example = next((value for value in values if isinstance(value, str)), values[:1])
        raise ValueError(f"{label} was {self.kind} in fit, but now holds {example!r}")


def _fit_cells(table: Table, rows: Array, grid: Cells) -> dict[int, Input]:
    """Return a grid's columns. Those of a channel share their scale, as they share weights."""
    columns = {}
    for channel in grid.by_channel:
        indices = channel.ravel().tolist()
        values: Array = np.array([table.columns[j][rows] for j in indices], np.float64)
        number = Number.fit(values.ravel())
        for j, n_gaps in zip(indices, np.isnan(values).sum(axis=1), strict=True):
            columns[j] = Input("numeric", [number], [], timed=j in table.timed, complete=not n_gaps)
    return columns


def _shared_spans(spans: list[Span], x: Array) -> list[Span]:
    """Let each cell of a channel, x (n, cells), lie as far from its median as any other does.

    So ink at the rim of an image is as familiar as in its middle.
    """
    x = np.nan_to_num(x[: _MOST_SHARED_VALUES // len(spans) + 1])
    medians = np.median(x, axis=0)
    shared = medians[:, None] + fit_span((x - medians).ravel())[0]
    ends = np.hstack([np.minimum(spans, shared)[:, :2], np.maximum(spans, shared)[:, 2:]])
    return [Span(*each) for each in ends.tolist()]


@dataclass(frozen=True)
class Inputs:
    """How the user's X is read. The last compact columns are the levels of any `drifts`."""

    columns: list[Input]
    names: list[str] | None
    grid: Cells | None = None
    drifts: list[Drift] = field(default_factory=list)

    @classmethod
    def fit(
        cls,
        table: Table,
        rows: Array,
        categorical: Collection[int],
        grid: Cells | None = None,
        drifts: Sequence[Drift] = (),
    ) -> "Inputs":
        """Decide from these rows how each column is encoded. `with_spans` adds the rest."""
        declared = {*categorical, *table.categorical}
        if drifts:
            table, _ = without_levels(table.take(rows), drifts)
            rows = np.arange(len(rows))
        on_grid = _fit_cells(table, rows, grid) if grid else {}
        columns = [
            on_grid.get(j)
            or Input.fit(
                values[rows],
                table.column_label(j),
                j in declared,
                j in table.zoned,
                j in table.timed,
            )
            for j, values in enumerate(table.columns)
        ]
        return cls(columns, table.names, grid, list(drifts))

    @property
    def kinds(self) -> dict[Label, str]:
        """Each column's kind, as `input_kinds_` has it."""
        kinds = ["drifting" if j in self.histories else c.kind for j, c in enumerate(self.columns)]
        return dict(zip(self.names or range(len(kinds)), kinds, strict=True))

    def with_spans(self, x: Array, weights: Array) -> "Inputs":
        """Return the inputs with the ranges of these compact rows. A date's phases have none."""
        weights = weights / weights.mean()
        found = {
            j: fit_span(as_drawn(x[:, first], weights))
            for j, first in self.first_places.items()
            if (number := self.numbers[first]) and number.scale
        }
        for channel in self.grid.by_channel if self.grid else ():
            if cells := [j for j in channel.ravel().tolist() if j in found]:
                places = np.searchsorted(self.owners, cells)
                spans = _shared_spans([found[j][0] for j in cells], x[:, places])
                found |= {j: (span, found[j][1]) for j, span in zip(cells, spans, strict=True)}
        columns = list(self.columns)
        for j, (span, markers) in found.items():
            first, *phases = columns[j].numbers
            numbers = [replace(first, span=span, markers=markers), *phases]
            columns[j] = replace(columns[j], numbers=numbers)
        return replace(self, columns=columns)

    @cached_property
    def n_levels(self) -> list[int]:
        """For each compact column, its number of categories, or 0 for a number."""
        return [len(self.columns[j].levels) for j in self.owners] + [0] * len(self.drifts)

    @cached_property
    def histories(self) -> set[int]:
        """The user's columns that are steps of a series that drifts."""
        return {j for drift in self.drifts for j in drift.inputs}

    @property
    def drifting(self) -> list[int]:
        """The outputs that are steps of a series that drifts."""
        return [j for drift in self.drifts for j in drift.outputs]

    @cached_property
    def owners(self) -> list[int]:
        """For each compact column but those of `drifts`, the user's column that it comes from."""
        widths = [1 if column.levels else len(column.numbers) for column in self.columns]
        return np.arange(len(widths)).repeat(widths).tolist()

    @cached_property
    def first_places(self) -> dict[int, int]:
        """For each of the user's columns that is used, the first of its compact columns."""
        used, firsts = np.unique(self.owners, return_index=True)
        return dict(zip(used.tolist(), firsts.tolist(), strict=True))

    @cached_property
    def numbers(self) -> list[Number | None]:
        """For each compact column, its number, or None for a category or a drift."""
        numbers: list[Number | None] = []
        for column in self.columns:
            numbers += [None] if column.levels else column.numbers
        return numbers + [None] * len(self.drifts)

    @cached_property
    def _units(self) -> tuple[Array, Array]:
        """The compact columns of the numbers, and their centres, scales and limits (3, C, 1)."""
        units = [(n.centre, n.scale or 1.0, n.limit) for n in self.numbers if n]
        return np.flatnonzero([*map(bool, self.numbers)]), np.reshape(units, (-1, 3)).T[..., None]

    @cached_property
    def _spans(self) -> Array:
        """The four ends (4, C) of each compact column's span, or infinity."""
        endless = -np.inf, -np.inf, np.inf, np.inf
        spans = [number.span if number and number.span else endless for number in self.numbers]
        return np.reshape(spans, (-1, 4)).T

    @cached_property
    def _markers(self) -> dict[int, list[float]]:
        return {i: n.markers for i, n in enumerate(self.numbers) if n and n.markers}

    @property
    def edges(self) -> Array:
        """The range (2, C) of each compact column in which the networks are trusted."""
        return self._spans[1:3]

    @cached_property
    def margins(self) -> Array:
        """How far (2, C) the far ends lie below and above those edges."""
        spans = np.where(np.isfinite(self._spans), self._spans, 0)
        return np.maximum(np.diff(spans, axis=0)[::2], _ROUNDING)

    @cached_property
    def _limits(self) -> Array:
        limits = [n.limit if n and n.limit and not n.span else np.inf for n in self.numbers]
        return compress(np.array(limits)) * (1 - _ROUNDING)

    def are_far(self, x: Array) -> Array:
        """Return which cells lie beyond the far ends. Models of 0.1.0 know only their limits."""
        return (np.abs(x) > self._limits) | (np.abs(x - self.clip(x, far=True)) > 0)

    def changed(self, table: Table) -> dict[int, Array]:
        """Return for each column that was constant in which rows it has another value."""
        return {
            j: categories.encode(table.columns[j], column.rare, [None]) == categories.NEW
            for j, column in enumerate(self.columns)
            if column.kind == "constant" and column.rare and j not in self.histories
        }

    def clip(self, x: Array, far: bool = False) -> Array:
        """Return compact inputs (..., C) within the near or the far ends. Markers stay."""
        low, high = (self._spans[::3] if far else self.edges).astype(x.dtype)
        clipped = np.minimum(np.maximum(x, low), high)
        for i, markers in self._markers.items():
            is_marker = np.isin(x[..., i], np.array(markers, x.dtype))
            np.copyto(clipped[..., i], x[..., i], where=is_marker)
        return clipped

    def encode(self, table: Table, dtype: Array, rows: Array | slice = slice(None)) -> Array:
        """Return the compact array (n, C) of some rows."""
        table, levels = without_levels(table.take(rows), self.drifts)
        parts = [
            part
            for j, column in enumerate(self.columns)
            for part in column.read(
                table.columns[j], table.column_label(j), j in table.zoned, j in table.timed
            )
        ]
        places, units = self._units
        compact = np.empty((table.n_rows, len(self.n_levels)), dtype)
        step = max(_CELLS_AT_ONCE // max(len(parts), 1), 1)
        for start in range(0, table.n_rows if parts else 0, step):
            own = np.array([part[start : start + step] for part in parts + levels], np.float64)
            own[places] = compress(standardised(own[places], *units))
            compact[start : start + step] = own.T
        return compact
