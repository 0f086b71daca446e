"""The times of a series' rows, and the steps that they count."""

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lightnson._base.checks import warn
from lightnson.backends.arrays import Array

from . import dates, frames, text
from .date_types import DAY
from .table import Table, holds_numbers, read_cells

_MOST_STEPS_PER_ROW = 10  # with more, the times are not those of a regular series with gaps

TIME = "datetime64[us]"
TICKS_PER_DAY = DAY * 10**6
# The mean length of each uneven unit, and how far a time may lie from a whole number of them.
# Months differ, and may be stamped on a working day. In UTC, a local midnight moves by an hour.
_UNITS = {
    "month": (30.436875 * TICKS_PER_DAY, 6 * TICKS_PER_DAY),
    "day": (TICKS_PER_DAY, TICKS_PER_DAY // 24),
}
_EVERY_DAY = "1111111"
_WORKING_DAYS = "1111100"
_LEAST_MONTHS = 12  # among so many, a fixed day of the month would fall on a weekend
_MONDAY = 4  # in days since 1970


def as_ticks(times: Array) -> Array:
    """Return dates as microseconds since 1970, and whole numbers as they are."""
    return (times.astype(TIME) if times.dtype.kind == "M" else times).astype(np.int64)


def _days(ticks: Array, starts: Array | int) -> Array:
    """Return each time's date, counted in whole days from its series' start."""
    return starts // TICKS_PER_DAY + np.round((ticks - starts) / TICKS_PER_DAY).astype(np.int64)


class Clock(NamedTuple):
    """Counts steps from each series' start. Times are `as_ticks`."""

    unit: str  # "month", "day" or "tick"
    step: int  # in those units
    weekdays: str = _EVERY_DAY  # those that count, or on which months are stamped; from Monday on

    @classmethod
    def of(cls, ticks: Array, starts: Array | int, units: Sequence[str]) -> "Clock":
        """Return the clock that fits these sorted times with the fewest gaps, or else the nearest.

        Among the `units`, "weekday" stands for those days of the week that occur.
        """
        is_later = (ticks > starts)[1:]
        options = []
        for unit in units:
            clock = cls(unit, 1)
            if unit == "weekday":
                seen = np.bincount((_days(ticks, starts) - _MONDAY) % 7, minlength=7)
                clock = cls("day", 1, "".join(str(int(count > 0)) for count in seen))
            if unit == "month" and "weekday" in units:
                dates = np.unique(ticks // TICKS_PER_DAY).astype("datetime64[D]")
                if len(dates) >= _LEAST_MONTHS and np.is_busday(dates).all():
                    clock = cls(unit, 1, _WORKING_DAYS)
            lengths = np.diff(clock.steps(ticks, starts)[0])[is_later]
            for measure in np.min, np.median:  # a stray time leaves the second as it was
                own = clock._replace(step=max(int(measure(lengths)), 1) if len(lengths) else 1)
                steps, uneven = own.steps(ticks, starts)
                length = np.diff(steps)[is_later].sum()
                is_sparse = length > _MOST_STEPS_PER_ROW * len(ticks)
                options.append(((is_sparse, uneven.sum(), length), own))
        return min(options, key=lambda option: option[0])[1]

    def steps(self, ticks: Array, starts: Array | int) -> tuple[Array, Array]:
        """Return the number of each time's step, and whether it lies off the steps."""
        units = ticks - starts
        uneven = np.zeros(len(ticks), bool)
        if self.unit != "tick":
            length, slack = _UNITS[self.unit]
            whole = np.round(units / length)
            units, uneven = whole.astype(np.int64), np.abs(units - whole * length) > slack
        if self.unit == "day" and self.weekdays != _EVERY_DAY:
            first, own = (np.array(_days(t, starts), "datetime64[D]") for t in (starts, ticks))
            units = np.busday_count(first, own, self.weekdays)
            uneven |= ~np.is_busday(own, self.weekdays)
        steps, rest = np.divmod(units, self.step)
        repeated = np.append(False, np.diff(steps) == 0) & (ticks > starts)
        return steps, uneven | repeated | (rest != 0)

    def checked_steps(self, ticks: Array, starts: Array | int, name: Callable[[int], str]) -> Array:
        """Return the `steps` of regular times. `name` describes a row for the error."""
        steps, uneven = self.steps(ticks, starts)
        lengths = np.diff(steps, prepend=steps[:1]).clip(0)
        if uneven.any() or lengths.sum() > _MOST_STEPS_PER_ROW * len(steps):
            row = int(uneven.argmax() if uneven.any() else lengths.argmax())
            days = "" if self.weekdays == _EVERY_DAY else ", or on the weekdays of the others"
            raise ValueError(
                f"the times do not lie on even steps{days}, as {name(row)}; "
                "resample to one step, or number the rows to take them as they are"
            )
        return steps

    def after(self, ticks: Array, steps: Array) -> Array:
        """Return the times that lie so many steps after others. A month's end stays one."""
        units = steps * self.step
        if self.unit == "tick":
            return ticks + units
        days, time_of_day = np.divmod(ticks, TICKS_PER_DAY)
        dates = days.astype("datetime64[D]")
        if self.unit == "day":
            return time_of_day + as_ticks(np.busday_offset(dates, units, "forward", self.weekdays))
        month = dates.astype("datetime64[M]")
        first, last = self._ends_of(month)
        new_first, new_last = self._ends_of(month + units)
        same_day = np.minimum((month + units).astype(dates.dtype) + (dates - month), new_last)
        found = np.where(dates == last, new_last, np.where(dates == first, new_first, same_day))
        return time_of_day + as_ticks(found)

    def _ends_of(self, months: Array) -> tuple[Array, Array]:
        """Return the first and the last day that counts in each."""
        first, following = (own.astype("datetime64[D]") for own in (months, months + 1))
        roll = partial(np.busday_offset, offsets=0, weekmask=self.weekdays)
        return roll(first, roll="forward"), roll(following - 1, roll="backward")

    @property
    def length(self) -> float:
        """The mean number of ticks in a step."""
        days_per_weekday = 7 / self.weekdays.count("1") if self.unit == "day" else 1
        return self.step * _UNITS.get(self.unit, (1,))[0] * days_per_weekday

    @property
    def is_sound(self) -> bool:
        """Whether the fields make a clock. Those of a damaged file may not."""
        has_days = bool(re.fullmatch("[01]{7}", self.weekdays)) and "1" in self.weekdays
        return self.unit in (*_UNITS, "tick") and 0 < self.step < 2**62 and has_days


def steps_of(series: Array, covariates: Array | None) -> tuple[Array, Array | None]:
    """Return the steps of one series' times, and on the same clock those of its covariates."""
    _refuse_disorder(series, "series")
    start = int(as_ticks(series)[0])
    clock = Clock.of(as_ticks(series), start, ["month", "day", "tick"])

    def count(times: Array, argument: str) -> Array:
        _refuse_disorder(times, argument)
        return clock.checked_steps(as_ticks(times), start, lambda i: f"{times[i]} in {argument}")

    if covariates is None or not len(covariates):
        return count(series, "series"), None
    return count(series, "series"), count(covariates, "covariates")


def _refuse_disorder(times: Array, argument: str) -> None:
    wrong = np.isnat(times) | np.append(False, times[1:] <= times[:-1])
    if wrong.any():
        raise ValueError(
            f"the times of {argument} must rise from row to row, but row {wrong.argmax()} has "
            f"{times[wrong.argmax()]}. Sort them, or name a long table's columns with id= and time="
        )


class Times(NamedTuple):
    """The times of some rows."""

    local: Array  # as the clocks showed them
    utc: Array | None = None  # None where they had no zone


def of_index(index: Any, argument: str) -> Times | None:
    """Return the times in pandas' index, if it has any."""
    if index is None:
        return None
    if index.nlevels > 1:
        raise ValueError(
            f"{argument} has an index of several levels, so one series would run into the next; "
            "call reset_index(), and name its columns with id= and time="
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
    times = of_index(table.index, table.argument)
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
