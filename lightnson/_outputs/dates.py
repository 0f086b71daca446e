"""The step and the ends of an output that is a date or a time of day, in seconds."""

import math

import numpy as np

from lightnson._tables.date_types import DAY, DateType
from lightnson.backends.arrays import Array

from .base import Declared
from .discrete import measure_discrete
from .lattice import Tally
from .point_mass import find_masses

_MANY_VALUES = 10  # fewer may lie a multiple of some days apart by chance
_FINEST_STEP = 1e-3  # floats cannot count finer ones since 1970


def _common_step(exact: Tally) -> float | None:
    """Return the longest step between all the values. Unlike a number's, it needs no ties."""
    microseconds = np.round(exact.values * 1e6).astype(np.int64)
    step = int(np.gcd.reduce(np.diff(microseconds)))
    if not step or (len(microseconds) < _MANY_VALUES and not exact.common.all()):
        step = math.gcd(step, DAY * 10**6)
    return step / 1e6 if step / 1e6 >= _FINEST_STEP else None


def _ends_of_day(exact: Tally, step: float | None, reach: Array) -> tuple[float, float]:
    """Return the first and the last time of day on the steps, if those hold all that was seen."""
    if step and len(exact.values):
        first = float(exact.values[0] % step)
        last = first + (DAY - 1 - first) // step * step
        seen = np.append(exact.values, reach[np.isfinite(reach)])
        if first < last and first <= seen.min() and seen.max() <= last:
            return first, last
    return 0.0, DAY - 1.0


def _piled_ends(declared: Declared, exact: Tally, reach: Array) -> tuple[float, float]:
    """Return the first and the last date where they are masses, as at a deadline."""
    if len(exact.values) < 2:
        return -math.inf, math.inf
    masses = exact.values[find_masses(exact, declared, rounded=True)]
    first, last = reach.tolist()
    return first if first in masses else -math.inf, last if last in masses else math.inf


def with_calendar(declared: Declared, dates: DateType, exact: Tally, reach: Array) -> Declared:
    """Add what a calendar implies to what is declared: a step, and ends that are not 1970."""
    if declared.kind == "real":
        return declared
    if declared.kind in ("auto", "discrete") and len(exact.values) > 1:
        found = measure_discrete(reach, exact, declared)
        if found and found.levels:  # a few values, which are all that there are
            return declared
    step = declared.step
    if step is None and len(exact.values):
        step = _common_step(exact)
    # Once there are bounds, even infinite ones, no end is looked for at 0.
    low, high = declared.bounds or _piled_ends(declared, exact, reach)
    if dates.form == "time" and declared.kind != "angle":
        first, last = _ends_of_day(exact, step, reach)
        low = max(low, first)
        high = min(high, last)
    return declared._replace(bounds=(low, high), step=step)
