"""A model's outputs together: an object for each column, whose class is its kind."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np

from lightnson._base.checks import Label
from lightnson._base.cloud import Cloud
from lightnson._tables.between import refuse_unordered_ranges, typical
from lightnson._tables.date_types import DateType
from lightnson._tables.grid import Cells
from lightnson._tables.labels import Coder
from lightnson._tables.table import Table
from lightnson.backends.arrays import Array
from lightnson.backends.curves import Curve, Curves
from lightnson.backends.domains import Domain
from lightnson.backends.protocol import Backend

from .angle import AngleOutput
from .base import Output, UnorderedOutput
from .category import CategoryOutput
from .discrete import DiscreteOutput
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
    def output_names(self) -> list[str]:
        """The names, made up where the user gave none."""
        return self.names or [f"y{j}" for j in range(len(self))]

    @property
    def any_spread(self) -> bool:
        """Whether `spread` changes any value."""
        return any(column.spread_width for column in self.columns)

    @property
    def domains(self) -> list[Domain]:
        """Each output's values in the model's units."""
        return [column.domain for column in self.columns]

    def date_type(self, j: int) -> DateType | None:
        """Return an output's type, if it is a date or a time of day."""
        return DateType.named(self.dtypes[j]) if self.dtypes else None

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

    @cached_property
    def _lone_curves(self) -> list[Curves]:
        return [Curves([curve]) for curve in self.curves.each]

    def inverse(self, backend: Backend, j: int, z: Array) -> Array:
        """Return output j's y for z (n, M) on the host."""
        if j in self.irregular:
            return self.columns[j].inverse(z)
        return backend.unmap(self._lone_curves[j], z[None])[:, 0]

    def coder(self, strict: bool = True) -> Coder:
        """Return what turns tables of these outputs into numbers."""
        dates = [DateType.named(dtype) for dtype in self.dtypes]
        return Coder([column.labels for column in self.columns], strict, dates)

    def refuse_unordered_ranges(self, y: Table) -> None:
        """Raise if a table of these outputs has ranges of a category or an angle."""
        refuse_unordered_ranges({y.column_label(j): self.columns[j].kind for j in y.ranges})

    def forward(self, y: Array) -> tuple[Array, Array]:
        """Return z and log dz/dy for y (D, ...)."""
        z = np.empty(y.shape)
        log_slope = np.empty(y.shape)
        for j, column in enumerate(self.columns):
            z[j], log_slope[j] = column.forward(y[j])
        return z, log_slope

    def scored(self, y: Array, dtype: str) -> tuple[Array, Array]:
        """Return z in the model's float type, and log dz/dy, for any values y (D, ...)."""
        z, log_slope = np.empty((2, *y.shape))
        with np.errstate(over="ignore"):
            for j, column in enumerate(self.columns):
                z[j], log_slope[j] = column.scored(y[j])
        return np.clip(z, -FARTHEST_Z, FARTHEST_Z).astype(dtype), log_slope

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


class Kinds(NamedTuple):
    """Summarises clouds over these outputs. Clouds of real outputs may be on a device."""

    outputs: Sequence[Output]

    @property
    def unordered(self) -> dict[int, UnorderedOutput]:
        """The angles and the categories, by their places."""
        return {i: o for i, o in enumerate(self.outputs) if isinstance(o, UnorderedOutput)}

    @property
    def angles(self) -> dict[int, AngleOutput]:
        """The angles, by their places."""
        return {i: o for i, o in enumerate(self.outputs) if isinstance(o, AngleOutput)}

    @property
    def categories(self) -> list[int]:
        """The places of the categories."""
        return [i for i, output in enumerate(self.outputs) if output.kind == "category"]

    @property
    def unnumbered(self) -> list[int]:
        """The places of those categories that are no booleans."""
        return [i for i, output in self.unordered.items() if not output.has_numbers]

    @property
    def bounds(self) -> Array:
        """The outputs' lowest values and their highest, (2, D)."""
        return np.array([output.support for output in self.outputs]).T

    @property
    def numeric_labels(self) -> dict[int, Array]:
        """The labels of those categories that users' arrays hold as labels, by their places."""
        labelled = ((i, output.labels) for i, output in enumerate(self.outputs) if output.labels)
        return {i: labels.numbers for i, labels in labelled if labels.numbers is not None}

    def to_labels(self, y: Array) -> Array:
        """Return values (..., D) as users see them, with numeric labels in place of their codes."""
        y = y.copy() if self.numeric_labels else y
        for i, numbers in self.numeric_labels.items():
            known = y[..., i] >= 0
            y[..., i] = np.where(known, numbers[np.where(known, y[..., i], 0).astype(int)], np.nan)
        return y

    def to_codes(self, y: Array) -> Array:
        """Undo `to_labels`. NaN stays, and any other value that is no label is an error."""
        y = y.copy() if self.numeric_labels else y
        for i in self.numeric_labels:
            column = Table("y", [y[..., i].ravel()], y[..., i].size)
            y[..., i] = Coder([self.outputs[i].labels])(column).columns[0].reshape(y.shape[:-1])
        return y

    def refused(self, y: Array) -> Array:
        """Return which values (n, D) go against what the user has declared."""
        return np.transpose([output.refuses(y[:, i]) for i, output in enumerate(self.outputs)])

    def unrolled(self, cloud: Cloud) -> Cloud:
        """Return the cloud with each circle cut open opposite its mean."""
        if not self.angles:
            return cloud
        values = cloud.values.copy()
        for i, output in self.unordered.items():
            values[..., i, :] = output.unrolled(cloud, values[..., i, :])
        return cloud._replace(values=values, ordered=False)

    def settled(self, points: Array) -> Array:
        """Return quantiles (..., D) as values that the outputs can take. A category has none."""
        for i, output in enumerate(self.outputs):
            if output.kind != "real":
                points[..., i] = output.settled(points[..., i])
        return points

    def mean(self, cloud: Cloud) -> Array:
        """Return the means, with an angle's circular one and a category's likeliest index."""
        means = cloud.mean()
        for i in *self.angles, *self.unnumbered:
            means[..., i] = self.unordered[i].mean(cloud, cloud.values[..., i, :])
        return means

    def numbers(self, cloud: Cloud) -> Cloud:
        """Return the cloud `unrolled`, with NaN for the outputs that have no deviation."""
        cloud = self.unrolled(cloud)
        for i in self.unnumbered:
            cloud.values[..., i, :] = np.nan
        return cloud

    def quantile(self, cloud: Cloud, levels: Array) -> Array:
        """Return the quantiles (..., levels, D). Those of an angle count from opposite its mean."""
        return self.settled(self.unrolled(cloud).quantile(levels))

    def box(self, cloud: Cloud, level: float) -> Array:
        """Return the corners of a box that holds this mass, whatever the categories are."""
        cloud = self.unrolled(cloud)
        if self.categories:
            cloud = cloud._replace(values=cloud.values.copy())
            cloud.values[..., self.categories, :] = 0
        return self.settled(cloud.box(level))

    def differences(self, points: Array, y: Array) -> Array:
        """Return points - y, with the outputs on the last axis but one.

        An angle's is along the shorter arc, and that of two different classes is 1.
        """
        result = points - y
        for i, output in self.unordered.items():
            result[..., i, :] = output.offset(result[..., i, :], np.zeros(()))
        return result

    def crps(self, cloud: Cloud, y: Array) -> Array:
        """Return E d(Y, y) - E d(Y, Y') / 2, for the sizes d of those differences."""
        scores = cloud.crps(y)
        for i, output in self.unordered.items():
            scores[..., i] = output.crps(cloud, i, y[..., i])
        return scores

    def widths(self, lower: Array, upper: Array) -> Array:
        """Return the lengths of intervals (..., D), and of arcs."""
        return np.stack(
            [o.width(lower[..., i], upper[..., i]) for i, o in enumerate(self.outputs)], axis=-1
        )

    def outside(self, lower: Array, upper: Array, y: Array) -> Array:
        """Return which values (..., D) lie outside their intervals. NaN never does."""
        result = (y < lower) | (y > upper)
        for i, output in self.unordered.items():
            result[..., i] = output.outside(lower[..., i], upper[..., i], y[..., i])
        return result
