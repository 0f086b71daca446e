"""`windows`, and how it says what it made, so that `fit` need not guess.

A frame says it in its columns' names, such as "load[t-1]". An array has no names, so it carries
the shape of its windows.
"""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lightnson._base import checks, limits
from lightnson.backends.arrays import Array

from . import dates, frames, text
from .reading import read
from .table import Table, holds_numbers
from .times import TIME, Clock, Times, find_times, on_one_clock, warn_of_holes

_NAME = re.compile(r"(.*)\[t([+-]\d+)?\]", re.DOTALL)
_JOINS = np.concatenate, np.vstack, np.hstack, np.column_stack

_GAPS = {"f": np.nan, "M": np.datetime64("NaT"), "O": None}


class Lag(NamedTuple):
    """What a column of windows holds."""

    series: str
    offset: int  # from t, the last step of the history

    @property
    def name(self) -> str:
        """The column's name in a frame."""
        return f"{self.series}[t{self.offset:+}]" if self.offset else f"{self.series}[t]"


class WindowArray(np.ndarray):
    """An array from `windows`. Its mark lasts through indexing, stacking and pickling."""

    window_shape: tuple[int, ...] | None  # the steps of history, the series, and the columns of X

    def __array_finalize__(self, source: Any) -> None:
        self.window_shape = getattr(source, "window_shape", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return marked(array, self.window_shape) if array.ndim else array[()]

    def __array_function__(self, function: Any, *arguments: Any) -> Any:
        result = super().__array_function__(function, *arguments)
        return marked(result, self.window_shape) if function in _JOINS else result

    def __reduce__(self) -> tuple[Any, ...]:
        return marked, (np.asarray(self), self.window_shape)


def marked(array: Array, window_shape: tuple[int, ...] | None) -> WindowArray:
    """Return a view of an array that carries the shape of its windows."""
    view = array.view(WindowArray)
    view.window_shape = window_shape
    return view


def _named_steps(table: Table) -> dict[int, Lag]:
    matches = enumerate(map(_NAME.fullmatch, table.names or []))
    return {j: Lag(match[1], int(match[2] or 0)) for j, match in matches if match}


def _numbered_steps(series: list[str], first: int, columns: range) -> dict[int, Lag]:
    """Return the steps of columns that have these series side by side, from the offset `first`."""
    return {
        j: Lag(series[i % len(series)], first + i // len(series)) for i, j in enumerate(columns)
    }


def _first_of_history(x: Table, y: Table, n_past: int, n_series: int) -> int:
    """Return where the history begins, in an array to which the user has added columns."""
    distances = np.full(len(x.columns), np.inf)
    for j, column in enumerate(x.columns):
        if column.dtype.kind == "f" and np.isfinite(gaps := np.abs(column - y.columns[0])).any():
            distances[j] = np.nanmedian(gaps)
    return int(sliding_window_view(distances, n_past)[:, ::n_series].sum(axis=1).argmin())


def steps_in(x: Table, y: Table) -> tuple[dict[int, Lag], dict[int, Lag]]:
    """Return the steps that the columns of X and of y hold, by their indices."""
    x_steps = _named_steps(x)
    window_shape = x.window_shape or y.window_shape
    if window_shape and not x_steps and x.columns:
        history, n_series, width = window_shape
        n_past = min(history * n_series, len(x.columns))
        first = 0 if len(x.columns) == width else _first_of_history(x, y, n_past, n_series)
        numbers = [str(i) for i in range(n_series)]
        x_steps = _numbered_steps(numbers, 1 - history, range(first, first + n_past))
    series = list(dict.fromkeys(step.series for step in x_steps.values() if step.offset <= 0))
    if y.names is None and series:
        return x_steps, _numbered_steps(series, 1, range(len(y.columns)))
    return x_steps, _named_steps(y)


def _as_text(label: Any) -> str | None:
    """Return a label as text, or None for a gap. Integers have been read as floats."""
    if label is None or label != label:
        return None
    return str(label).removesuffix(".0") if isinstance(label, float) else str(label)


def _typed(table: Table, j: int) -> Array:
    """Return a column as floats, times or labels, each of which can hold a gap."""
    values = table.columns[j]
    label = table.column_label(j)
    if j in table.categorical:  # labels become text, which every library can hold as categories
        return np.array([_as_text(cell) for cell in values.tolist()], object)
    if not holds_numbers(values):
        is_dated = values.dtype.kind == "O" and text.holds_dates(values, label)
        return dates.parse_column(values, label)[0] if is_dated else values
    return values.astype(np.float64)


def _read(data: Any, argument: str, needs_times: bool) -> tuple[Table, Times | None]:
    """Return a table, and its rows' times."""
    table = read(data, argument)
    table.refuse_infinity()
    table = replace(table, columns=[_typed(table, j) for j in range(len(table.columns))])
    return table, find_times(data, table, needs_times)


def _by_step(table: Table, prefix: str, steps: Array, length: int) -> dict[str, Array]:
    """Return each column with an entry for each step up to `length`, and gaps between its rows."""
    inside = (steps >= 0) & (steps < length)
    columns = {}
    for name, values in zip(table.names_or(prefix), table.columns, strict=True):
        columns[name] = np.full(length, _GAPS[values.dtype.kind], values.dtype)
        columns[name][steps[inside]] = values[inside]
    return columns


def _series_by_step(table: Table, steps: Array) -> dict[str, Array]:
    """Return the columns to forecast, without the one that holds the times."""
    columns = _by_step(table, "y", steps, steps[-1] + 1)
    numeric = {name: values for name, values in columns.items() if values.dtype.kind == "f"}
    others = [name for name in columns if name not in numeric]
    if not numeric or [columns[name].dtype.kind for name in others] not in ([], ["M"]):
        raise ValueError(
            f"series must hold numbers, and at most one column of times, but has the columns "
            f"{checks.listed(others)}. What is known in advance belongs in covariates"
        )
    if n_skipped := steps[-1] + 1 - len(steps):
        checks.warn(
            f"the times of series skip {n_skipped} steps, which are now gaps. To take its rows "
            "for consecutive steps, as with trading days, pass the values without their times"
        )
    return numeric


def _covariates_by_step(
    table: Table, times: Array | None, steps: Array, clock: Clock | None, horizon: int
) -> dict[str, Array]:
    """Return the covariates at the series' steps, and with `horizon=0` at all later ones."""
    length = steps[-1] + 1
    if clock and times is not None and len(times):
        own_steps = clock.steps(times, "covariates")
    else:
        own_steps = np.append(steps, length + np.arange(table.n_rows))[: table.n_rows]
    reached = own_steps.max(initial=-1) + 1
    if reached < length or own_steps[0] > steps[-1]:
        raise ValueError(
            f"covariates must cover the {len(steps)} rows of series, but its {table.n_rows} rows "
            "end before those do, or begin after them"
        )
    if reached == length and not horizon:
        raise ValueError(
            "with horizon=0, covariates must go on beyond the end of series, by as many steps as "
            "the model forecasts"
        )
    return _by_step(table, "x", own_steps, length if horizon else reached)


def _are_same(covariate: Array, series: Array) -> bool:
    """Return whether two columns vary, and agree up to float32's rounding where both are known."""
    if covariate.dtype.kind != "f":
        return False
    both = ~np.isnan(covariate + series)
    varies = len(np.unique(series[both])) > 1
    return varies and np.allclose(covariate[both], series[both], rtol=2e-7, atol=0)


def _refuse_copies(known: dict[str, Array], values: dict[str, Array]) -> None:
    """Raise if a covariate is one of the series or has its name."""
    for name, covariate in known.items():
        for own_name, series in values.items():
            if _are_same(covariate[: len(series)], series) or name == own_name:
                raise ValueError(
                    f"column {name!r} of covariates is also in series, so X would hold the "
                    "very future that y does; leave it out of covariates"
                )


def _cut(columns: dict[str, Array], offsets: range, origins: range) -> dict[str, Array]:
    """Return, for each offset from the origins and each column, its values under a new name."""
    cut = {}
    for offset in offsets:
        for name, values in columns.items():
            # The first step's time says all that the later ones would.
            if values.dtype.kind != "M" or offset == offsets[0]:
                rows = slice(origins.start + offset, origins.stop + offset)
                cut[Lag(name, offset).name] = values[rows]
    return cut


def _as_array(columns: dict[str, Array], n_rows: int) -> Array:
    numeric = all(values.dtype.kind == "f" for values in columns.values())
    array = np.empty((n_rows, len(columns)), np.float64 if numeric else object)
    for j, values in enumerate(columns.values()):
        array[:, j] = values.astype(TIME) if values.dtype.kind == "M" else values
    return array


def _origin_labels(index: Any, steps: Array, origins: range) -> Any:
    """Return the label in pandas' index of each origin, or of the last row before it."""
    return index[np.searchsorted(steps, origins, side="right") - 1]


def windows(series: Any, history: int, horizon: int, *, covariates: Any = None) -> tuple[Any, Any]:
    """Cut series into rows, whose inputs are the past and whose outputs are the future.

    There is a row for each step t that has enough steps on both sides. X holds the steps up to t,
    and y those after it, the earliest first and several series side by side within each step.
    Then X has the covariates of the steps in y. NaN stays NaN, and no row is dropped.

    Fit the result with ``validation_split="last"``, since neighbouring rows overlap.

    Args:
        series: Numbers in time order, (T,) or (T, channels), as an array, a series or a frame.
            If its index or one column holds times, the steps that they skip become gaps.
        history: The steps in X.
        horizon: The steps in y. With 0, the last row of X is the input for a new forecast.
        covariates: What is known in advance, such as holidays, with a row for each of the series'.
            They are matched by time where both have times. With ``horizon=0`` they must go on
            for as many further rows as the model forecasts.

    Returns:
        X and y. If either argument is a frame or a series, they are frames of its library, with
        columns such as "load[t-1]", "load[t]" and "load[t+1]". pandas' index labels the step t,
        or the last row before it where that was skipped. By these names `fit` knows the rows for
        windows, in any order. Arrays carry a mark in their place, which `np.asarray` removes.

    >>> import lightnson as ln
    >>> X, y = ln.windows([1, 2, 3, 4, 5], history=2, horizon=2)
    >>> X.tolist(), y.tolist()
    ([[1.0, 2.0], [2.0, 3.0]], [[3.0, 4.0], [4.0, 5.0]])
    """
    history = checks.integer("history", history, 1)
    horizon = checks.integer("horizon", horizon, 0)
    table, own_times = _read(series, "series", needs_times=False)
    given = other_times = given_times = clock = None
    if covariates is not None:
        given, other_times = _read(covariates, "covariates", needs_times=own_times is not None)
    steps = np.arange(table.n_rows)
    if own_times is None:
        warn_of_holes(table.index)
        if given and other_times and horizon and given.n_rows != table.n_rows:
            checks.warn(
                f"covariates has times and {given.n_rows} rows, but series has no times and "
                f"{table.n_rows} rows, so they are paired by position from the first row on"
            )
    elif table.n_rows:
        times, given_times = on_one_clock(own_times, other_times)
        clock = Clock.of(times)
        steps = clock.steps(times, "series")
    length = steps.max(initial=-1) + 1
    if length < history + horizon:
        raise ValueError(
            f"series has {length} steps, but one window needs {history + horizon} (history + "
            "horizon). Time must run down the rows"
        )
    values = _series_by_step(table, steps)
    known = {}
    categories = []
    if given:
        known = _covariates_by_step(given, given_times, steps, clock, horizon)
        categories = [given.names_or("x")[j] for j in given.categorical]
    _refuse_copies(known, values)
    origins = range(history - 1, length - horizon)
    ahead = horizon or max(map(len, known.values()), default=length) - length
    n_columns = (history + horizon) * len(values) + ahead * len(known)
    limits.refuse_large("the windows", len(origins) * n_columns)
    x = _cut(values, range(1 - history, 1), origins) | _cut(known, range(1, ahead + 1), origins)
    y = _cut(values, range(1, horizon + 1), origins)

    like = next((data for data in (series, covariates) if frames.is_tabular(data)), None)
    if like is None:
        shape = history, len(values), len(x)
        return marked(_as_array(x, len(origins)), shape), marked(_as_array(y, len(origins)), shape)
    index = None if table.index is None else _origin_labels(table.index, steps, origins)
    labelled = [name for name in x if name.rpartition("[")[0] in categories]
    return frames.new_frame(x, like, index, labelled), frames.new_frame(y, like, index, [])
