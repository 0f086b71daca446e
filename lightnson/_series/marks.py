"""How `windows` says what it made, so that `fit` need not guess.

A frame says it in its columns' names, such as "load[t-1]". An array has no names, so it carries
the shape of its windows.
"""

import re
from typing import Any, NamedTuple

import numpy as np

from lightnson._columns.table import Table
from lightnson.backends.arrays import Array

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

    window_shape: tuple[int, int] | None  # the steps of history, and the number of series

    def __array_finalize__(self, source: Any) -> None:
        self.window_shape = getattr(source, "window_shape", None)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return marked(array, self.window_shape) if array.ndim else array[()]

    def __array_function__(self, function: Any, *arguments: Any) -> Any:
        result = super().__array_function__(function, *arguments)
        return marked(result, self.window_shape) if function in _JOINS else result

    def __reduce__(self) -> tuple[Any, ...]:
        return marked, (np.asarray(self), self.window_shape)


def marked(array: Array, window_shape: tuple[int, int] | None) -> WindowArray:
    """Return a view of an array that carries the shape of its windows."""
    view = array.view(WindowArray)
    view.window_shape = window_shape
    return view


def _named_steps(table: Table) -> dict[int, Lag]:
    matches = enumerate(map(_NAME.fullmatch, table.names or []))
    return {j: Lag(match[1], int(match[2] or 0)) for j, match in matches if match}


def steps_in(x: Table, y: Table) -> tuple[dict[int, Lag], dict[int, Lag]]:
    """Return the steps that the columns of X and of y hold, by their indices."""
    window_shape = x.window_shape or y.window_shape
    if window_shape is None:
        return _named_steps(x), _named_steps(y)
    history, n_series = window_shape

    def from_offset(first: int, n_columns: int) -> dict[int, Lag]:
        return {j: Lag(str(j % n_series), first + j // n_series) for j in range(n_columns)}

    n_past = min(history * n_series, len(x.columns))
    return from_offset(1 - history, n_past), from_offset(1, len(y.columns))
