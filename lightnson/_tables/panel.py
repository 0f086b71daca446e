"""A long table of many series, laid out step by step, one series after another."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lightnson._base import checks, limits
from lightnson.backends.arrays import Array

from . import dates, frames, text
from .categories import distinct_keys
from .date_types import DateType, zone_of
from .reading import read
from .table import Dtype, Table, are_whole, holds_numbers
from .times import TIME, Clock, Times, as_ticks, of_index, warn_of_holes

GAPS: dict[str, Any] = {"f": np.nan, "M": np.datetime64("NaT"), "O": None}
_DURATIONS = "holds durations; add a starting date to them, or divide them by their step"
_DATED_UNITS = "month", "day", "tick", "weekday"


def _as_text(label: Any) -> str | None:
    """Return a label as text, or None for a gap. Integers have been read as floats."""
    if label is None or label != label:
        return None
    return str(label).removesuffix(".0") if isinstance(label, float) else str(label)


def typed(table: Table, j: int) -> Array:
    """Return a column as floats, times or labels, each of which can hold a gap."""
    values = table.columns[j]
    label = table.column_label(j)
    if j in table.categorical:  # labels become text, which every library can hold as categories
        return np.array([_as_text(cell) for cell in values.tolist()], object)
    if not holds_numbers(values):
        is_dated = values.dtype.kind == "O" and text.holds_dates(values, label)
        return dates.parse_column(values, label)[0] if is_dated else values
    return values.astype(np.float64)


def are_same(covariate: Array, series: Array) -> bool:
    """Return whether two columns vary, and agree up to float32's rounding where both are known."""
    if covariate.dtype.kind != "f":
        return False
    both = ~np.isnan(covariate + series)
    varies = both.any() and np.ptp(series[both]) > 0
    return bool(varies) and np.allclose(covariate[both], series[both], rtol=2e-7, atol=0)


def _names(argument: str, names: Any) -> list[str]:
    """Read None, one column's name, or several."""
    if names is None:
        return []
    is_single = isinstance(names, str) or not isinstance(names, Iterable)
    several = [names] if is_single else list(names)
    if frames.is_tabular(names) or not all(isinstance(n, str | int) for n in several):
        raise TypeError(
            f"{argument} must name columns of the table, but is a {type(names).__name__}"
        )
    return [str(name) for name in several]


class Columns(NamedTuple):
    """The names of a long table's columns, by their roles."""

    targets: list[str]  # none for all that have no other role
    time: list[str]  # one, or none for the index or else the rows' order
    ids: list[str]
    covariates: list[str]

    @classmethod
    def of(cls, target: Any, time: Any, ids: Any, covariates: Any) -> "Columns":
        """Check the user's arguments."""
        arguments = {"target": target, "time": time, "id": ids, "covariates": covariates}
        found = cls(*(_names(*pair) for pair in arguments.items()))
        if max(len(found.targets), len(found.time)) > 1:
            raise ValueError("target and time must each name one column")
        if twice := [name for name in found.every if found.every.count(name) > 1]:
            raise ValueError(f"the column {twice[0]!r} is named twice; it can have only one role")
        return found

    @property
    def every(self) -> list[str]:
        """All the names."""
        return [name for names in self for name in names]


class Calendar(NamedTuple):
    """How a panel's times are counted."""

    clock: Clock
    is_dated: bool  # or else they are whole numbers
    is_local: bool  # whether times with a zone are on its clock, and not in UTC


@dataclass(frozen=True)
class Panel:
    """Flat arrays with a *place* for each step of each series, from its first row to its last."""

    targets: dict[str, Array]
    covariates: dict[str, Array]
    categories: list[str]  # the covariates whose dtype says that they are labels
    ticks: Array  # the times
    rows: Array  # of the table, or -1 for a skipped step
    starts: Array  # (series + 1,) where each begins, and the last one stops
    ends: Array  # (series,) the place after each one's last target
    ids: dict[str, list[Any]]  # each series' cell in the columns that tell them apart
    calendar: Calendar
    dtypes: dict[str, Dtype]  # of the table's columns; the times' is under "" if they had no column
    library: str

    @property
    def lengths(self) -> Array:
        """Each series' steps from its first target to its last."""
        return self.ends - self.begins

    @cached_property
    def begins(self) -> Array:
        """The place of each series' first target."""
        known = np.append(np.flatnonzero(_known(self.targets.values())), len(self.rows))
        return np.minimum(known[np.searchsorted(known, self.starts[:-1])], self.ends)

    @property
    def own_places(self) -> Array:
        """Each place's number if it has a row, and else 0."""
        return np.where(self.rows >= 0, np.arange(len(self.rows)), 0)

    @cached_property
    def values(self) -> Array:
        """The only target."""
        (values,) = self.targets.values()
        return values

    def series_of(self, places: Array) -> Array:
        """Return the series to which some places belong."""
        return np.searchsorted(self.starts, places, side="right") - 1

    def around(self, column: Array, origins: Array, offsets: Array) -> Array:
        """Return a column's cells (origins, offsets), with gaps beyond each origin's series."""
        places = origins[:, None] + offsets
        series = self.series_of(origins)[:, None]
        inside = (places >= self.starts[series]) & (places < self.starts[series + 1])
        return np.where(inside, column.take(places, mode="clip"), GAPS[column.dtype.kind])

    def cut_at(self, ends: Array) -> "Panel":
        """Return the panel without any target from these places on."""
        places = np.arange(len(self.rows))
        is_later = places >= ends.repeat(np.diff(self.starts))
        targets = {name: np.where(is_later, np.nan, own) for name, own in self.targets.items()}
        return replace(self, targets=targets, ends=_ends(targets.values(), self.starts))

    def name(self, series: int) -> str:
        """Name a series for a message."""
        return _name(self.ids, series)

    def require_future(self, n_steps: int) -> None:
        """Raise unless every series has rows for so many steps after its last target."""
        have = self.starts[1:] - self.ends
        if (have < n_steps).any():
            raise ValueError(
                f"the covariates must be known for {n_steps} steps after the last target, but "
                f"{self.name(int(have.argmin()))} has {have.min()}. Add those rows, with the "
                "target left empty"
            )


def _name(ids: dict[str, list[Any]], series: int) -> str:
    cells = ", ".join(repr(cells[series]) for cells in ids.values())
    return f"the series {cells}" if ids else "the series"


def _known(targets: Iterable[Array]) -> Array:
    return np.any([~np.isnan(values) for values in targets], axis=0)


def _ends(targets: Iterable[Array], starts: Array) -> Array:
    known = _known(targets)
    after = np.where(known, np.arange(len(known)) + 1, 0)
    return np.maximum(np.maximum.reduceat(after, starts[:-1]), starts[:-1])


def _read_table(data: Any, columns: Columns, argument: str) -> tuple[Table, Columns]:
    """Return the table with names, and the columns with their targets."""
    table = read(data, argument, columns.every if columns.targets else None)
    if table.flat and len(columns.every) == 1 == len(columns.targets):
        table = replace(table, names=columns.targets)  # a lone series needs no name
    if columns.every and table.names is None:
        table = replace(table, names=[str(j) for j in range(len(table.columns))])
    names = table.names_or("y")
    if absent := [name for name in columns.every if name not in names]:
        raise ValueError(
            f"{argument} lacks the columns {checks.listed(absent)}; it has {checks.listed(names)}"
        )
    if not table.n_rows:
        raise ValueError(f"{argument} has no rows")
    table.refuse_infinity()
    targets = columns.targets or [name for name in names if name not in columns.every]
    return replace(table, names=names), columns._replace(targets=targets)


def _read_ids(table: Table, names: Sequence[str]) -> tuple[Array, dict[str, list[Any]]]:
    """Return each row's series, numbered as they first appear, and each series' cells."""
    codes = np.zeros(table.n_rows, np.int64)
    found = {name: table.columns[table.names_or("").index(name)] for name in names}
    for name, column in found.items():
        keys, own = distinct_keys(column)
        if None in keys:
            row = np.argmax(own == keys.index(None))
            raise ValueError(f"column {name!r} of {table.argument} is empty in row {row}")
        merged = np.unique(np.array(keys), return_inverse=True)[1]  # spellings of one label
        codes = np.unique(codes * len(keys) + merged[own], return_inverse=True)[1]
    firsts = np.unique(codes, return_index=True)[1]
    cells = {name: column[np.sort(firsts)].tolist() for name, column in found.items()}
    return firsts.argsort().argsort()[codes], cells


def _refuse_coded_dates(numbers: Array, label: str) -> None:
    """Raise for 202412, 202501 and the like, whose new years would pass for gaps."""
    for size in 100, 10_000:
        years, months = numbers // size, numbers % size * 100 // size
        is_coded = (years >= 1000) & (years < 3000) & (months >= 1) & (months <= 53)
        if is_coded.all() and np.ptp(numbers // 100):
            raise ValueError(
                f"{label} seems to hold dates as numbers, such as {numbers[0]}, whose steps are "
                "not even; turn them into dates, or into a count of steps"
            )


def _read_times(
    table: Table, names: list[str], series: Array, has_other_columns: bool
) -> tuple[Times, Dtype]:
    """Return the rows' times and their type: from a column, or the index, or the rows' order."""
    if not names:
        if table.index is not None and table.index.dtype.kind == "m":
            raise ValueError(f"the index of {table.argument} {_DURATIONS}")
        if times := of_index(table.index, table.argument):
            zone = zone_of(table.index[:1])
            is_of_days = table.index.inferred_type == "date"
            unit = getattr(table.index, "unit", "D" if is_of_days else "us")
            return times, Dtype(dates=DateType("date", unit, zone, str(table.index.dtype)))
        if has_other_columns:
            checks.warn(
                f"time is not given, so the rows of {table.argument} are taken for consecutive "
                "steps, in their order. Name the column of times with time=, or drop the columns "
                "that have no role"
            )
        if table.index is not None and not series.any():
            warn_of_holes(table.index)
            if table.index.dtype.kind in "iu" and (np.diff(table.index) == 1).all():
                return Times(np.asarray(table.index, np.int64)), Dtype("int64")
        order = np.argsort(series, kind="stable")
        return Times(order.argsort() - np.searchsorted(series[order], series)), Dtype("int64")
    j = table.names_or("").index(names[0])
    label = table.column_label(j)
    if j in table.timed:
        raise ValueError(f"{label} {_DURATIONS}")
    values = typed(replace(table, categorical=frozenset()), j)
    if values.dtype.kind == "O" or (values.dtype.kind == "f" and not are_whole(values)):
        raise ValueError(f"{label} must hold dates or whole numbers, but begins with {values[0]!r}")
    if np.isnan(values).any():
        raise ValueError(f"{label} is empty in row {np.isnan(values).argmax()}")
    if values.dtype.kind == "f":
        _refuse_coded_dates(as_ticks(values), label)
        return Times(as_ticks(values)), Dtype(table.dtypes[j].name.replace("float", "int"))
    found = table.date_type(j) or DateType("date", "us")
    times = Times(values.astype(TIME))
    if found.zone:
        seconds, rest = np.divmod(as_ticks(values), 10**6)
        local = as_ticks(found.from_utc(seconds.astype(np.float64))) * 10**6 + rest
        times = Times(local.astype(TIME), times.local)
    return times, Dtype(dates=found)


def _on_clock(times: Times, is_local: bool) -> Array:
    return times.local if is_local or times.utc is None else times.utc


def _find_calendar(times: Times, order: Array, firsts: Array) -> Calendar:
    """Return the calendar that fits best, in local time or in UTC.

    Where the clocks change, days stay regular in the first, and hours in the second.
    """
    is_dated = times.local.dtype.kind == "M"
    options = []
    for is_local in (True,) if times.utc is None else (True, False):
        ticks = as_ticks(_on_clock(times, is_local))[order]
        clock = Clock.of(ticks, ticks[firsts], _DATED_UNITS if is_dated else ["tick"])
        steps, uneven = clock.steps(ticks, ticks[firsts])
        cost = uneven.sum(), np.diff(steps).clip(0).sum(), (clock.unit == "tick") == is_local
        options.append((cost, Calendar(clock, is_dated, is_local)))
    return min(options, key=lambda option: option[0])[1]


def read_panel(
    data: Any, columns: Columns, argument: str = "table", calendar: Calendar | None = None
) -> Panel:
    """Read a long table whose rows come in any order. Without a `calendar`, it is found."""
    table, columns = _read_table(data, columns, argument)
    names = table.names_or("")
    series, ids = _read_ids(table, columns.ids)
    has_other_columns = len(getattr(data, "columns", ())) > len(names)
    times, time_dtype = _read_times(table, columns.time, series, has_other_columns)
    instants = _on_clock(times, False)
    order = np.lexsort((instants, series))
    series = series[order]
    firsts = np.searchsorted(series, series)

    def describe(i: int) -> str:
        time = str(times.local[order[i]]).removesuffix(".000000").removesuffix("T00:00:00")
        return f"{_name(ids, series[i])} at {time}"

    twice = np.flatnonzero((np.diff(as_ticks(instants)[order]) == 0) & (np.diff(series) == 0))
    if len(twice):
        raise ValueError(
            f"rows {order[twice[0]]} and {order[twice[0] + 1]} of {argument} are both for "
            f"{describe(twice[0])}. Add them up or drop one; or, if they are of different "
            "series, name all the columns that tell those apart with id="
        )
    calendar = calendar or _find_calendar(times, order, firsts)
    if calendar.is_dated != (instants.dtype.kind == "M"):
        had = "dates" if calendar.is_dated else "numbers"
        raise ValueError(f"the times were {had} in fit, but those of {argument} are not")
    ticks = as_ticks(_on_clock(times, calendar.is_local))[order]
    steps = calendar.clock.checked_steps(ticks, ticks[firsts], lambda i: f"in {describe(i)}")
    starts = np.append(0, np.cumsum(np.maximum.reduceat(steps, np.unique(firsts)) + 1))
    limits.refuse_large(f"the steps of {argument}", starts[-1] * (len(names) + 2))
    places = starts[series] + steps

    def laid_out(values: Array, gap: Any) -> Array:
        result = np.full(starts[-1], gap, values.dtype)
        result[places] = values
        return result

    def column(name: str) -> Array:
        values = typed(table, names.index(name))
        return laid_out(values[order], GAPS[values.dtype.kind])

    targets = {name: column(name) for name in columns.targets}
    covariates = {name: column(name) for name in columns.covariates}
    _check_roles(targets, covariates, argument)
    if n_skipped := starts[-1] - table.n_rows:
        checks.warn(
            f"the times of {argument} skip {n_skipped} steps, as before "
            f"{describe(int(np.argmax(np.diff(places) > 1)) + 1)}. Those count as unknown; if "
            "they mean zero, add their rows"
        )
    dtypes = {name: table.dtypes[j] for j, name in enumerate(names)}
    return Panel(
        targets=targets,
        covariates=covariates,
        categories=[name for name in covariates if names.index(name) in table.categorical],
        ticks=laid_out(ticks, 0),
        rows=laid_out(order, -1),
        starts=starts,
        ends=_ends(targets.values(), starts),
        ids=ids,
        calendar=calendar,
        dtypes=dtypes | {"".join(columns.time): time_dtype},
        library=table.library,
    )


def _check_roles(targets: dict[str, Array], covariates: dict[str, Array], argument: str) -> None:
    if not targets:
        raise ValueError(f"{argument} has no column that is left to forecast")
    for name, values in targets.items():
        if values.dtype.kind != "f":
            raise ValueError(
                f"column {name!r} of {argument} must hold numbers to be forecast. Name the "
                "columns of times, of series and of what is known in advance with time=, id= and "
                "covariates="
            )
        for other, covariate in covariates.items():
            if are_same(covariate, values):
                raise ValueError(
                    f"the covariate {other!r} is the same as {name!r}, so it would give the "
                    "future away; leave it out"
                )
