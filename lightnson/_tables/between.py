"""`Between`: outputs of which only a range is known."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightnson.backends.arrays import Array

from . import frames
from .date_types import DATE_OBJECTS, DateType, to_seconds


def is_scalar(data: Any) -> bool:
    """Return whether this is one number, label or date, or None."""
    return np.isscalar(data) or data is None or isinstance(data, DATE_OBJECTS)


def _n_rows(end: Any) -> int:
    if isinstance(end, Mapping):
        return max(map(_n_rows, end.values()))
    return 1 if is_scalar(end) else len(end)


def _take(end: Any, rows: Any) -> Any:
    """Return some rows of an end, by position. A single value holds for all of them."""
    if isinstance(end, Mapping):
        return {name: _take(part, rows) for name, part in end.items()}
    if is_scalar(end):
        return end
    if frames.is_tabular(end):
        return frames.wrap(end, "y")[np.arange(len(end))[rows].reshape(-1)].to_native()
    return np.asanyarray(end)[rows]


class Between:
    """Outputs that are known to lie in ranges, such as censored survival times.

    It stands in place of y in `fit`, `score`, `log_prob` and `condition`, or of one value in a
    dict of outputs. A range includes its ends, and counts by its probability. Equal ends are an
    exact value, and NaN is a missing one. Categories and angles can only be exact or missing.
    Indexing it selects rows.

    Args:
        low: The lower ends, shaped like y, or one value. None or -inf is an open end. Among
            dates, so is a gap at one end alone.
        high: The upper ends, likewise.

    Attributes:
        low: As given.
        high: As given.

    >>> import numpy as np
    >>> import lightnson as ln
    >>> time, event = np.array([2.0, 5.0]), np.array([True, False])
    >>> ln.Between(time, np.where(event, time, np.inf))
    Between(array([2., 5.]), array([ 2., inf]))
    """

    def __init__(self, low: Any, high: Any) -> None:
        self.low = low
        self.high = high

    def __repr__(self) -> str:
        return f"Between({self.low!r}, {self.high!r})"

    __iter__ = None  # or single values would give rows without end

    @property
    def shape(self) -> tuple[int]:
        """The number of rows, as a tuple. With it, scikit-learn can cross-validate."""
        return (max(map(_n_rows, (self.low, self.high))),)

    def __getitem__(self, rows: Any) -> "Between":
        if isinstance(rows, tuple):
            rows, _ = rows  # scikit-learn adds an ellipsis
        return Between(_take(self.low, rows), _take(self.high, rows))


def has_ranges(data: Any) -> bool:
    """Return whether this is a `Between`, or a dict with one among its values."""
    parts = data.values() if isinstance(data, Mapping) else [data]
    return any(isinstance(part, Between) for part in parts)


def ends_of(data: Any) -> tuple[Any, Any]:
    """Return the lower and the upper ends of such data, each as plain data of the same kind."""
    if isinstance(data, Mapping):
        pairs = {name: ends_of(p) if has_ranges(p) else (p, p) for name, p in data.items()}
        low, high = ({name: pair[side] for name, pair in pairs.items()} for side in (0, 1))
        return low, high
    return open_ends(data.low, data.high)


def date_ends(
    ends: Sequence[Array], types: Sequence[DateType | None], label: str
) -> tuple[list[Array], DateType | None]:
    """Return both ends of dates as numbers, and their type. A gap is an open end."""
    low, high = (to_seconds(end) if end.dtype.kind == "M" else end for end in ends)
    sides = zip((low, high), types, strict=True)
    used = [own for end, own in sides if end.dtype.kind == "O" or np.isfinite(end).any()]
    sorts = {own and (own.form, bool(own.zone)) for own in used}
    if len(sorts) > 1 or "O" in (low.dtype.kind, high.dtype.kind):
        raise ValueError(
            f"the ends of Between in {label} must be alike: dates with a zone, dates without "
            "one, or times of day. Use None or NaT for an open end"
        )
    opened = [np.where(np.isnan(low), -np.inf, low), np.where(np.isnan(high), np.inf, high)]
    return opened, used[0] if used else None


def resolve(low: Array, high: Array, label: str) -> tuple[Array, Array]:
    """Check one output's ends. Return its exact values (n,), and its ranges (2, n), or NaN."""
    ends = np.array(np.broadcast_arrays(low, high), np.float64)
    low, high = ends
    missing = ~np.isfinite(ends).any(axis=0)
    problems = {
        "has one end NaN; use inf for an open end, or NaN at both for a missing value": (
            np.isnan(ends).any(axis=0) & ~missing
        ),
        "has its ends reversed; the lower one comes first": low > high,
        "holds no number": missing & (low == high),
    }
    for problem, found in problems.items():
        if found.any():
            row = found.argmax()
            raise ValueError(
                f"the range ({low[row]:g}, {high[row]:g}) in row {row} of {label} {problem}"
            )
    return np.where(low == high, low, np.nan), np.where((low < high) & ~missing, ends, np.nan)


def typical(ranges: Array) -> Array:
    """Return the middle of each range (2, ...), or its one finite end."""
    low, high = np.where(np.isinf(ranges), ranges[::-1], ranges)
    return low / 2 + high / 2


def refuse_unordered_ranges(kinds: Mapping[str, str]) -> None:
    """Raise unless these outputs, given as {label: kind}, can have ranges."""
    for label, kind in kinds.items():
        if kind in ("category", "angle"):
            raise ValueError(
                f"{label} is of the kind {kind!r}, which has no order and so no ranges; "
                "both ends of Between must be the same there"
            )


def outside(ranges: Array, y: Array) -> Array:
    """Return where values lie outside ranges (2, ...). NaN in either is inside."""
    return (y < ranges[0]) | (y > ranges[1])


def overlap(first: Array, second: Array | None) -> Array:
    """Return the common parts of two sets of ranges (2, ...), whose ends may then be reversed."""
    if second is None:
        return first
    return np.array([np.fmax(first[0], second[0]), np.fmin(first[1], second[1])])


def open_ends(low: float | None, high: float | None) -> tuple[float, float]:
    """Return two ends with infinity for None, which stands for it in a file or a `Between`."""
    return -math.inf if low is None else low, math.inf if high is None else high
