"""Outputs in the model's units: an object for each column, whose class is its kind."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from lightnson._base.checks import Label
from lightnson._tables.between import typical
from lightnson._tables.grid import Cells
from lightnson._tables.labels import Coder
from lightnson.backends.arrays import Array
from lightnson.backends.curves import Curve, Curves
from lightnson.backends.domains import Domain

from .angle import AngleOutput
from .category import CategoryOutput
from .discrete import DiscreteOutput
from .maps import Skew, Taper
from .point_mass import PointMassOutput
from .real import RealOutput

AnyOutput: TypeAlias = RealOutput | DiscreteOutput | PointMassOutput | CategoryOutput | AngleOutput
KINDS = "real", "discrete", "point_mass", "category", "angle"
FARTHEST_Z = 1e20  # in the model's units; it keeps float32 from overflowing


@dataclass(frozen=True)
class Outputs:
    """How the user's y is read."""

    columns: list[AnyOutput]
    names: list[str] | None
    flat: bool  # whether y had one axis
    grid: Cells | None = None
    library: str = ""  # of the frame that y came as
    dtypes: list[str] = field(default_factory=list)  # its columns', where they are known

    def __len__(self) -> int:
        return len(self.columns)

    @property
    def labels(self) -> Sequence[Label]:
        """The names, or else the indices."""
        return self.names or range(len(self))

    @property
    def any_spread(self) -> bool:
        """Whether `spread` changes any value."""
        return any(column.spread_width for column in self.columns)

    @property
    def domains(self) -> list[Domain]:
        """Each output's values in the model's units."""
        return [column.domain for column in self.columns]

    @cached_property
    def irregular(self) -> list[int]:
        """The outputs whose `inverse` is no `Curve`."""
        return [j for j, c in enumerate(self.columns) if type(c) is not RealOutput or c.map.bounds]

    @cached_property
    def curves(self) -> Curves:
        """The other outputs' `inverse`, for a backend. The irregular ones stay as they are."""
        each = [column.map.curve._replace(support=column.support) for column in self.columns]
        for j in self.irregular:
            each[j] = Curve()
        return Curves(each)

    def coder(self, strict: bool = True) -> Coder:
        """Return what turns tables of these outputs into numbers."""
        return Coder([column.labels for column in self.columns], strict)

    def with_maps(self, **fields: Sequence[Skew | Taper | None]) -> "Outputs":
        """Return the outputs with other steps in their maps: by field, a value for each output."""
        columns = []
        for j, column in enumerate(self.columns):
            changes: dict[str, Any] = {name: values[j] for name, values in fields.items()}
            is_fixed = isinstance(column, CategoryOutput | AngleOutput)
            changed: dict[str, Any] = {} if is_fixed else {"map": replace(column.map, **changes)}
            columns.append(replace(column, **changed))
        return replace(self, columns=columns)

    def forward(self, y: Array) -> tuple[Array, Array]:
        """Return z and log dz/dy for y (D, ...)."""
        z = np.empty(y.shape)
        log_slope = np.empty(y.shape)
        for j, column in enumerate(self.columns):
            z[j], log_slope[j] = column.forward(y[j])
        return z, log_slope

    def within_reach(self, y: Array) -> Array:
        """Return the nearest values to y (D, n) that the kernels reach."""
        return np.array([c.within_reach(own) for c, own in zip(self.columns, y, strict=True)])

    def limits(self, ranges: Array, dtype: str) -> Array:
        """Return the backends' limits (D, 2, n) for ranges (2, D, n) that are NaN where absent."""
        limits = np.empty((len(self), 2, ranges.shape[2]))
        limits[:] = [[-math.inf], [math.inf]]
        for j, column in enumerate(self.columns):
            rows = ~np.isnan(ranges[0, j])
            if rows.any():
                with np.errstate(over="ignore", invalid="ignore"):
                    limits[j][:, rows] = column.ends(ranges[0, j, rows], ranges[1, j, rows])
        limits = np.where(np.isinf(limits), limits, np.clip(limits, -FARTHEST_Z, FARTHEST_Z))
        # A range that is narrower than the float type can tell keeps a width.
        low, high = np.moveaxis(limits.astype(dtype), 1, 0)
        collapsed = (low == high) & (limits[:, 0] < limits[:, 1])
        return np.stack([low, np.where(collapsed, np.nextafter(high, np.inf), high)], axis=1)

    def are_empty(self, ranges: Array) -> Array:
        """Return which ranges (2, D, n) hold none of their output's values."""
        low, high = np.moveaxis(self.limits(ranges, "float64"), 1, 0)
        return low >= high

    def stranded(self, ranges: Array) -> Array:
        """Return a typical value (D, n) for each range that holds only unforeseen ones, or NaN."""
        values = np.where(self.are_empty(ranges), typical(ranges), np.nan)
        found = [column.unforeseen(own) for column, own in zip(self.columns, values, strict=True)]
        return np.where(found, values, np.nan)

    def without_stranded(self, ranges: Array) -> Array:
        """Return ranges (2, D, n) without those for which a `stranded` value stands."""
        return np.where(np.isnan(self.stranded(ranges)), ranges, np.nan)

    def spread(self, y: Array, rng: "np.random.Generator") -> Array:
        """Return a copy of y (D, n) in which the rounded outputs are spread over their steps."""
        pairs = zip(self.columns, y, strict=True)
        return np.array([column.spread(values, rng) for column, values in pairs])
