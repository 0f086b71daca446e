"""Where the rows of a series lie in time, so that steps which it skips become gaps."""

from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array

from .times import TIME

_MOST_STEPS_PER_ROW = 10  # with more, the times are not those of a regular series with gaps
_LONG_WEEKEND = np.timedelta64(4, "D")  # by which a month's first or last business day may be off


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
