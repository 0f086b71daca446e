"""The times of a series' rows, and the steps that they count."""

from typing import Any, NamedTuple

import numpy as np

from lightnson._base.checks import warn
from lightnson.backends.arrays import Array

from . import dates, frames, text
from .table import Table, holds_numbers, read_cells

_MOST_STEPS_PER_ROW = 10  # with more, the times are not those of a regular series with gaps
_LONG_WEEKEND = np.timedelta64(4, "D")  # by which a month's first or last business day may be off

TIME = "datetime64[us]"


def _ticks(times: Array, monthly: bool) -> Array:
    return times.astype("datetime64[M]" if monthly else TIME).astype(np.int64)


def _is_monthly(times: Array) -> bool:
    """Return whether all lie about equally far from their month's start, or all from its end."""
    months = times.astype("datetime64[M]")
    return any(np.ptp(times - edge.astype(TIME)) < _LONG_WEEKEND for edge in (months, months + 1))


class Clock(NamedTuple):
    """Counts a series' steps from its first time, in months or in microseconds."""

    monthly: bool
    start: int
    step: int

    @classmethod
    def of(cls, times: Array) -> "Clock":
        """Return the clock whose step is the shortest between these times."""
        _refuse_disorder(times, "series")
        apart = np.diff(times) > 2 * _LONG_WEEKEND
        monthly = _is_monthly(times) and bool(apart.all())
        ticks = _ticks(times, monthly)
        return cls(monthly, int(ticks[0]), int(np.diff(ticks).min()) if len(ticks) > 1 else 1)

    def steps(self, times: Array, argument: str) -> Array:
        """Return the number of each time's step."""
        _refuse_disorder(times, argument)
        steps, rest = np.divmod(_ticks(times, self.monthly) - self.start, self.step)
        uneven = (rest != 0) | np.append(False, np.diff(steps) == 0)
        if uneven.any() or np.ptp(steps) > _MOST_STEPS_PER_ROW * len(steps):
            gaps = np.diff(steps)
            odd = (
                np.abs(np.log(np.maximum(gaps, 1) / max(np.median(gaps), 1))) if len(gaps) else [0]
            )
            row = uneven.argmax() if uneven.any() else np.argmax(odd) + 1
            raise ValueError(
                f"the times of {argument} do not lie on even steps, as at {times[row]}; resample "
                "to one step, or pass the values without their times to take them as they are"
            )
        return steps


def _refuse_disorder(times: Array, argument: str) -> None:
    wrong = np.isnat(times) | np.append(False, times[1:] <= times[:-1])
    if wrong.any():
        raise ValueError(
            f"the times of {argument} must rise from row to row, but row {wrong.argmax()} has "
            f"{times[wrong.argmax()]}. Sort them, and give each of several series its own column"
        )


class Times(NamedTuple):
    """The times of some rows."""

    local: Array  # as the clocks showed them
    utc: Array | None = None  # None where they had no zone


def _of_index(index: Any, argument: str) -> Times | None:
    if index is None:
        return None
    if index.nlevels > 1:
        raise ValueError(
            f"{argument} has an index of several levels, so its windows would run from one series "
            "into the next; give each series its own column, as with unstack(), or cut each alone"
        )
    if hasattr(index, "to_timestamp"):  # periods
        index = index.to_timestamp()
    if index.dtype.kind == "m":
        return Times(np.datetime64(0, "us") + index.to_numpy("timedelta64[us]"))
    if hasattr(index, "tz"):
        utc = None if index.tz is None else index.tz_convert(None).to_numpy(TIME)
        return Times(index.tz_localize(None).to_numpy(TIME), utc)
    if index.dtype.kind in "iuf":
        return None
    label = f"the index of {argument}"
    values, _, zoned, *_ = read_cells(index.tolist(), label)
    if values.dtype.kind == "O" and not holds_numbers(values):
        if not text.holds_dates(values, label, "drop that index"):
            return None
        values, zoned = dates.parse_column(values, label)
    return Times(values, values if zoned else None) if values.dtype.kind == "M" else None


def _of_column(data: Any, table: Table, j: int) -> Times:
    values = table.columns[j].astype(TIME)
    if j not in table.zoned:
        return Times(values)
    found = frames.wrap(data, table.argument)
    column = found.get_column(found.columns[j]) if frames.is_frame(found) else found
    if not getattr(getattr(column, "dtype", None), "time_zone", None):
        return Times(values, values)
    return Times(column.dt.replace_time_zone(None).to_numpy().astype(TIME), values)


def find_times(data: Any, table: Table, needed: bool) -> Times | None:
    """Return the times in the data's index, or else in the only column of them in its table.

    If they are `needed`, several such columns are an error.
    """
    times = _of_index(table.index, table.argument)
    dated = [j for j, column in enumerate(table.columns) if column.dtype.kind == "M"]
    if times is None and len(dated) > 1 and needed:
        raise ValueError(
            f"{table.argument} has several columns of times, so its rows cannot be matched with "
            "those of series; make the rows' own times its index, or turn the others into numbers"
        )
    return _of_column(data, table, dated[0]) if times is None and len(dated) == 1 else times


def _n_step_lengths(times: Array) -> int:
    steps = np.diff(times)
    return len(np.unique(steps)) if (steps > np.timedelta64(0)).all() else len(times)


def on_one_clock(own: Times, other: Times | None) -> tuple[Array, Array | None]:
    """Return a series' times and its covariates', both local or both in UTC.

    Where the clocks change, days stay regular in local time, and hours in UTC.
    """
    if other and (own.utc is None) != (other.utc is None):
        raise ValueError(
            "only one of series and covariates has times with a zone, so they cannot be matched; "
            "give both a zone, or neither"
        )
    if own.utc is None:
        return own.local, other and other.local
    daily = np.ptp(own.local - own.local.astype("datetime64[D]")) == np.timedelta64(0)
    if daily or _n_step_lengths(own.local) < _n_step_lengths(own.utc):
        return own.local, other and other.local
    return own.utc, other and other.utc


def warn_of_holes(index: Any) -> None:
    """Warn if an index of row numbers shows that rows were dropped or reordered."""
    if index is None or index.dtype.kind not in "iu":
        return
    steps = np.unique(np.diff(np.asarray(index, np.int64)))
    if len(steps) > 1 or (steps <= 0).any():
        warn(
            "the index of series does not rise evenly, as after dropna() or sorting, but its rows "
            "are taken for consecutive steps. Keep each gap as a row of NaN; if no step is "
            "missing, use .reset_index(drop=True)"
        )
