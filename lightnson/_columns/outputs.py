"""Outputs in the model's units: an object for each column, whose class is its kind."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lightnson._base.checks import Label
from lightnson.backends.arrays import Array

from .grid import Cells
from .output_map import OutputMap, Skew, Taper


@dataclass(frozen=True)
class RealOutput:
    """An output that is a real number, perhaps bounded or rounded."""

    map: OutputMap
    step: float = 0.0  # the rounding; 0 for none
    spread_width: float = 0.0  # over which training spreads a value: its step, or else a floor
    kind: str = "real"  # the class's name in a file

    @property
    def floored(self) -> bool:
        """Whether it has a peak that only the floor keeps finite."""
        return self.spread_width > self.step

    def spread(self, y: Array, rng: "np.random.Generator") -> Array:
        """Return y (n,) with each value moved at random within its step and the bounds."""
        if not self.spread_width:
            return y
        low, high = self.map.support
        below = np.maximum(y - self.spread_width / 2, low)
        above = np.minimum(y + self.spread_width / 2, high)
        return below + (above - below) * rng.random(len(y))


@dataclass(frozen=True)
class Outputs:
    """How the user's y is read."""

    columns: list[RealOutput]
    names: list[str] | None
    flat: bool  # whether y had one axis
    grid: Cells | None = None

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

    def with_maps(self, **fields: Sequence[Skew | Taper | None]) -> "Outputs":
        """Return the outputs with other steps in their maps: by field, a value for each output."""
        columns = []
        for j, column in enumerate(self.columns):
            changes: dict[str, Any] = {name: values[j] for name, values in fields.items()}
            columns.append(replace(column, map=replace(column.map, **changes)))
        return replace(self, columns=columns)

    def forward(self, y: Array) -> tuple[Array, Array]:
        """Return z and log dz/dy for y (D, ...)."""
        z = np.empty(y.shape)
        log_slope = np.empty(y.shape)
        for j, column in enumerate(self.columns):
            z[j], log_slope[j] = column.map.forward(y[j])
        return z, log_slope

    def spread(self, y: Array, rng: "np.random.Generator") -> Array:
        """Return a copy of y (D, n) in which the rounded outputs are spread over their steps."""
        pairs = zip(self.columns, y, strict=True)
        return np.array([column.spread(values, rng) for column, values in pairs])
