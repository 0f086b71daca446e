"""Where the rows of a series lie in time, so that steps which it skips become gaps."""

from typing import Any, NamedTuple

import numpy as np

from lightnson._base.checks import warn
from lightnson.backends.arrays import Array

_MOST_STEPS_PER_ROW = 10  # with more, the times are not those of a regular series with gaps
_TIME = "datetime64[us]"
_DAY = np.timedelta64(1, "D")


def index_times(index: Any) -> Array | None:
    """Return the times in an index of pandas, if it holds times."""
    if hasattr(index, "to_timestamp"):  # periods
        index = index.to_timestamp()
    if index is None or index.dtype.kind != "M":
        return None
    # Where the clocks change, days stay regular in local time, and hours in UTC.
    local = index.tz_localize(None)
    daily = len(np.unique(local.time)) == 1
    return (local if daily or index.tz is None else index.tz_convert(None)).to_numpy(_TIME)


def warn_of_holes(index: Any) -> None:
    """Warn if an index of row numbers shows that rows were dropped."""
    if index is not None and index.dtype.kind in "iu" and len(np.unique(np.diff(index))) > 1:
        warn(
            "the index of series does not rise evenly, as after dropna() or sorting, but its rows "
            "are taken for consecutive steps. Keep each gap as a row of NaN; if no step is "
            "missing, use .reset_index(drop=True)"
        )


def _ticks(times: Array, monthly: bool) -> Array:
    return times.astype("datetime64[M]" if monthly else _TIME).astype(np.int64)


def _is_monthly(times: Array) -> bool:
    """Return whether all lie equally far from their month's start, or all from its end."""
    months = times.astype("datetime64[M]")
    return any(np.ptp(times - edge.astype(_TIME)) < _DAY for edge in (months, months + 1))


class Clock(NamedTuple):
    """Counts a series' steps from its first time, in months or in microseconds."""

    monthly: bool
    start: int
    step: int

    @classmethod
    def of(cls, times: Array) -> "Clock":
        """Return the clock whose step is the shortest between these times."""
        _refuse_disorder(times, "series")
        monthly = _is_monthly(times) and bool(np.diff(_ticks(times, True)).all())
        ticks = _ticks(times, monthly)
        return cls(monthly, int(ticks[0]), int(np.diff(ticks).min()) if len(ticks) > 1 else 1)

    def steps(self, times: Array, argument: str) -> Array:
        """Return the number of each time's step."""
        _refuse_disorder(times, argument)
        steps, rest = np.divmod(_ticks(times, self.monthly) - self.start, self.step)
        if rest.any() or np.ptp(steps) > _MOST_STEPS_PER_ROW * len(steps):
            row = rest.argmax() if rest.any() else np.diff(steps).argmin() + 1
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
