"""`windows`, and how it says what it made, so that `fit` need not guess.

A frame says it in its columns' names, such as "load[t-1]". An array has no names, so it carries
the shape of its windows.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lightnson._base import checks, limits
from lightnson.backends.arrays import Array

from . import frames
from .panel import GAPS, Columns, Panel, are_same, read_panel, typed
from .reading import read
from .table import Table
from .times import TIME, Times, find_times, on_one_clock, steps_of, warn_of_holes

_NAME = re.compile(r"(.*)\[t([+-]\d+)?\]", re.DOTALL)
_JOINS = np.concatenate, np.vstack, np.hstack, np.column_stack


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


def _read(data: Any, argument: str, needs_times: bool) -> tuple[Table, Times | None]:
    """Return a table, and its rows' times."""
    table = read(data, argument)
    table.refuse_infinity()
    table = replace(table, columns=[typed(table, j) for j in range(len(table.columns))])
    return table, find_times(data, table, needs_times)


def _by_step(table: Table, prefix: str, steps: Array, length: int) -> dict[str, Array]:
    """Return each column with an entry for each step up to `length`, and gaps between its rows."""
    inside = (steps >= 0) & (steps < length)
    columns = {}
    for name, values in zip(table.names_or(prefix), table.columns, strict=True):
        columns[name] = np.full(length, GAPS[values.dtype.kind], values.dtype)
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
    table: Table, own_steps: Array | None, steps: Array, horizon: int
) -> dict[str, Array]:
    """Return the covariates at the series' steps, and with `horizon=0` at all later ones."""
    length = steps[-1] + 1
    if own_steps is None:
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


def _refuse_copies(known: dict[str, Array], values: dict[str, Array]) -> None:
    """Raise if a covariate is one of the series or has its name."""
    for name, covariate in known.items():
        for own_name, series in values.items():
            if are_same(covariate[: len(series)], series) or name == own_name:
                raise ValueError(
                    f"column {name!r} of covariates is also in series, so X would hold the "
                    "very future that y does; leave it out of covariates"
                )


def _cut(columns: dict[str, Array], offsets: range, origins: Array) -> dict[str, Array]:
    """Return, for each offset from the origins and each column, its values under a new name."""
    cut = {}
    for offset in offsets:
        for name, values in columns.items():
            # The first step's time says all that the later ones would.
            if values.dtype.kind != "M" or offset == offsets[0]:
                cut[Lag(name, offset).name] = values[origins + offset]
    return cut


def _as_array(columns: dict[str, Array], n_rows: int) -> Array:
    numeric = all(values.dtype.kind == "f" for values in columns.values())
    array = np.empty((n_rows, len(columns)), np.float64 if numeric else object)
    for j, values in enumerate(columns.values()):
        array[:, j] = values.astype(TIME) if values.dtype.kind == "M" else values
    return array


def _origin_labels(index: Any, steps: Array, origins: Array) -> Any:
    """Return the label in pandas' index of each origin, or of the last row before it."""
    return index[np.searchsorted(steps, origins, side="right") - 1]


class _Cutter(NamedTuple):
    history: int
    horizon: int
    ahead: int  # the steps of the covariates
    categories: Collection[str]

    def cut(
        self,
        values: dict[str, Array],
        known: dict[str, Array],
        origins: Array,
        like: Any,
        index: Any,
    ) -> tuple[Any, Any]:
        """Return X and y for these origins: frames `like` the user's, or else arrays."""
        n_columns = (self.history + self.horizon) * len(values) + self.ahead * len(known)
        limits.refuse_large("the windows", len(origins) * n_columns)
        x = _cut(values, range(1 - self.history, 1), origins)
        x |= _cut(known, range(1, self.ahead + 1), origins)
        y = _cut(values, range(1, self.horizon + 1), origins)
        if like is None:
            shape = self.history, len(values), len(x)
            x_array, y_array = (marked(_as_array(own, len(origins)), shape) for own in (x, y))
            return x_array, y_array
        labelled = [name for name in x if name.rpartition("[")[0] in self.categories]
        return frames.new_frame(x, like, index, labelled), frames.new_frame(y, like, index, [])


def _of_panel(data: Any, panel: Panel, history: int, horizon: int) -> tuple[Any, Any]:
    """Cut each series of a long table. One that is too short gives no row."""
    stops = panel.starts[1:]
    ahead = horizon
    if not horizon and panel.covariates:
        panel.require_future(1)
        ahead = int((stops - panel.ends).min())
    first, last = panel.begins + history - 1, panel.ends - horizon
    origins = np.concatenate([np.arange(*pair) for pair in zip(first, last, strict=True)])
    if not len(origins):
        raise ValueError(
            f"the longest series has {panel.lengths.max()} steps, but one window needs "
            f"{history + horizon} (history + horizon)"
        )
    index = frames.row_index(data)
    if index is not None:
        index = index[panel.rows[np.maximum.accumulate(panel.own_places)[origins]]]
    like = data if frames.is_tabular(data) else None
    cutter = _Cutter(history, horizon, ahead, panel.categories)
    return cutter.cut(panel.targets, panel.covariates, origins, like, index)


def windows(
    series: Any,
    history: int,
    horizon: int,
    *,
    covariates: Any = None,
    id: str | Sequence[str] | None = None,
    time: str | None = None,
) -> tuple[Any, Any]:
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
            for as many further rows as the model forecasts. With `id` or `time`, they are the
            names of columns of `series`.
        id: The column, or columns, that tell the series of a long table apart. Their windows
            follow each other, and a series that is too short has none.
        time: The column of dates or whole numbers by which the rows are put in order.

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
    if id is not None or time is not None:
        columns = Columns.of(None, time, id, covariates)
        return _of_panel(series, read_panel(series, columns, "series"), history, horizon)
    table, own_times = _read(series, "series", needs_times=False)
    given = other_times = given_steps = None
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
        steps, given_steps = steps_of(*on_one_clock(own_times, other_times))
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
        known = _covariates_by_step(given, given_steps, steps, horizon)
        categories = [given.names_or("x")[j] for j in given.categorical]
    _refuse_copies(known, values)
    origins = np.arange(history - 1, length - horizon)
    ahead = horizon or max(map(len, known.values()), default=length) - length
    like = next((data for data in (series, covariates) if frames.is_tabular(data)), None)
    index = None if table.index is None else _origin_labels(table.index, steps, origins)
    return _Cutter(history, horizon, ahead, categories).cut(values, known, origins, like, index)
