"""`Grid`, and the columns of a table that it stands for."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightnson._base import checks
from lightnson._base.checks import Label
from lightnson.backends.arrays import Array


def _read_shape(shape: Any) -> tuple[int, ...]:
    sizes = list(shape) if isinstance(shape, Iterable) else [shape]
    if isinstance(shape, str) or len(sizes) not in (1, 2):
        raise ValueError(
            f"a Grid's shape has one or two axes, as in (48,) or (10, 10), but got {shape!r}; "
            "give colours or several series as channels"
        )
    return tuple(checks.integer("each size in a Grid's shape", size, 1) for size in sizes)


def _read_columns(columns: Any, count: int) -> tuple[Label, ...]:
    if isinstance(columns, str) or not isinstance(columns, Iterable):
        raise ValueError(f"a Grid's columns must be a list of names or indices, got {columns!r}")
    labels = tuple(label.item() if isinstance(label, np.generic) else label for label in columns)
    for label in labels:
        if not isinstance(label, str):
            checks.integer("each of a Grid's columns, unless it is a name,", label, 0)
    if len(labels) != count:
        raise ValueError(f"the Grid has {count} cells, but lists {len(labels)} columns")
    return labels


class Grid:
    """Says that some columns of a table are the cells of an image, or the steps of a series.

    Args:
        shape: The size of each of one or two axes.
        channels: The values at each place, such as three colours or two series.
        columns: Their names or indices, in C order with the channels last. None means all.

    Attributes:
        shape: As given, as a tuple.
        channels: As given.
        columns: As given, as a tuple.

    >>> import lightnson as ln
    >>> ln.Grid((2,), channels=2, columns=range(4))
    Grid((2,), channels=2, columns=(0, 1, 2, 3))
    """

    def __init__(
        self,
        shape: int | Sequence[int],
        *,
        channels: int = 1,
        columns: Iterable[Label] | None = None,
    ) -> None:
        self.shape = _read_shape(shape)
        self.channels = checks.integer("a Grid's channels", channels, 1)
        count = math.prod(self.shape) * self.channels
        self.columns = None if columns is None else _read_columns(columns, count)

    def __repr__(self) -> str:
        parts = [repr(self.shape)]
        if self.channels != 1:
            parts.append(f"channels={self.channels}")
        if self.columns is not None:
            parts.append(f"columns=({checks.listed(self.columns)})")
        return f"Grid({', '.join(parts)})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Grid) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash((self.shape, self.channels, self.columns))


@dataclass(frozen=True)
class Cells:
    """A grid, with the index of each of its columns. A series has a height of 1."""

    height: int
    width: int
    columns: list[int]  # in C order, with the channels last

    @property
    def by_channel(self) -> Array:
        """The columns as (channels, height, width)."""
        return np.reshape(self.columns, (self.height, self.width, -1)).transpose(2, 0, 1)

    def fits(self, n_columns: int) -> bool:
        """Return whether it suits a table of this width, as a damaged file's may not."""
        if min(self.height, self.width, len(self.columns)) < 1:
            return False
        distinct = len({*self.columns} & {*range(n_columns)}) == len(self.columns)
        return distinct and len(self.columns) % (self.height * self.width) == 0


def _find_cells(grid: Any, names: Sequence[str], what: str) -> Cells | None:
    """Return the cells of the argument `input_grid` or `output_grid`, if it fits these columns."""
    if grid is None:
        return None
    argument = f"{what}_grid"
    if not isinstance(grid, Grid):
        raise ValueError(f"{argument} must be a Grid, such as ln.Grid((10, 10)); got {grid!r}")
    count = math.prod(grid.shape) * grid.channels
    if grid.columns is None and count != len(names):
        raise ValueError(
            f"{argument} is {grid!r}, which has {count} cells, but there are {len(names)} {what}s. "
            "Correct its shape or its channels, or say which columns lie on it with columns="
        )
    columns = list(range(count))
    if grid.columns is not None:
        columns = [checks.position(argument, label, names, what) for label in grid.columns]
        repeated = np.flatnonzero(np.bincount(columns) > 1)
        if len(repeated):
            raise ValueError(f"{argument} has the column {names[repeated[0]]!r} more than once")
    height, width = (1, *grid.shape)[-2:]
    return Cells(height, width, columns)


def find_grids(
    input_grid: Any, output_grid: Any, inputs: Sequence[str], outputs: Sequence[str]
) -> tuple[Cells | None, Cells | None]:
    """Return the cells of both grids, for inputs and outputs of these names."""
    cells = _find_cells(input_grid, inputs, "input"), _find_cells(output_grid, outputs, "output")
    if output_grid is not None and (input_grid is None or input_grid.shape != output_grid.shape):
        raise ValueError(
            "output_grid gives each output a place on input_grid, so both need the same shape, "
            f"but they are {output_grid!r} and {input_grid!r}. For other outputs, such as a "
            "forecast, leave output_grid out"
        )
    return cells
