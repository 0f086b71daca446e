"""What a mean, a quantile or a distance is, for each kind of output."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightnson._base.cloud import Cloud
from lightnson._outputs.angle import AngleOutput
from lightnson._outputs.base import Output
from lightnson._tables.labels import Coder
from lightnson._tables.table import Table
from lightnson.backends.arrays import Array

from .queries import Query

_PARTNERS = 4  # the others with which each point is paired, for the CRPS of an angle


def is_boolean(output: Output) -> bool:
    """Return whether this is a category of False and True, whose codes can be averaged."""
    return output.labels is not None and output.labels.type == "boolean"


def _shares(cloud: Cloud, values: Array, n_classes: int) -> Array:
    """Return each class's share (..., classes) of codes (..., M)."""
    rows = values.reshape(-1, values.shape[-1]).astype(int)
    weights = np.broadcast_to(1.0 if cloud.weights is None else cloud.weights, rows.shape)
    pairs = zip(rows, weights, strict=True)
    counts = np.array([np.bincount(row, own, n_classes) for row, own in pairs])
    return (counts / counts.sum(axis=1, keepdims=True)).reshape(*values.shape[:-1], n_classes)


def _circular_mean(cloud: Cloud, angle: AngleOutput, values: Array) -> Array:
    radians = (values - values[..., :1]) / angle.map.scale  # so a given angle comes back exactly
    turn = np.arctan2(cloud.average(np.sin(radians)), cloud.average(np.cos(radians)))
    return angle.nearest(values[..., 0] + turn * angle.map.scale)


class Kinds(NamedTuple):
    """Summarises clouds over these outputs. Clouds of real outputs may be on a device."""

    outputs: Sequence[Output]

    @classmethod
    def of(cls, query: Query, columns: Sequence[int]) -> "Kinds":
        """Return those of some of a model's outputs."""
        return cls([query.model.outputs.columns[j] for j in columns])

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
        return [i for i in self.categories if not is_boolean(self.outputs[i])]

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
        for i, angle in self.angles.items():
            mean = _circular_mean(cloud, angle, values[..., i, :])[..., None]
            values[..., i, :] = mean + angle.offset(values[..., i, :], mean)
        return cloud._replace(values=values, ordered=False)

    def settled(self, points: Array) -> Array:
        """Return quantiles (..., D) as values that the outputs can take. A category has none."""
        for i, output in enumerate(self.outputs):
            if output.kind != "real":
                points[..., i] = (
                    np.nan if output.kind == "category" else output.nearest(points[..., i])
                )
        return points

    def mean(self, cloud: Cloud) -> Array:
        """Return the means, with an angle's circular one and a category's likeliest index."""
        means = cloud.mean()
        for i, angle in self.angles.items():
            means[..., i] = _circular_mean(cloud, angle, cloud.values[..., i, :])
        for i in self.unnumbered:
            n_classes = self.outputs[i].domain.n_classes
            means[..., i] = _shares(cloud, cloud.values[..., i, :], n_classes).argmax(axis=-1)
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
        for i, angle in self.angles.items():
            result[..., i, :] = angle.offset(result[..., i, :], np.zeros(()))
        for i in self.unnumbered:
            result[..., i, :] = np.sign(np.abs(result[..., i, :]))
        return result

    def crps(self, cloud: Cloud, y: Array) -> Array:
        """Return E d(Y, y) - E d(Y, Y') / 2, for the sizes d of those differences."""
        scores = cloud.crps(y)
        for i in self.categories:
            n_classes = self.outputs[i].domain.n_classes
            shares = _shares(cloud, cloud.values[..., i, :], n_classes)
            truth = y[..., i, None] == np.arange(n_classes)
            other = ~truth.any(axis=-1)  # a label that fit never saw
            brier = np.square(shares - truth).sum(axis=-1) + other
            scores[..., i] = np.where(np.isnan(y[..., i]), np.nan, brier / 2)
        for i, angle in self.angles.items():
            values = cloud.values[..., i, :]
            to_truth = cloud.average(np.abs(angle.offset(values, y[..., i, None])))
            if cloud.weights is not None:
                values = cloud.thinned(values.shape[-1], along=values)[..., i, :]
            ring = values[..., np.random.default_rng(0).permutation(values.shape[-1])]
            shifts = range(1, _PARTNERS + 1)
            apart = [
                np.abs(angle.offset(ring, np.roll(ring, s, axis=-1))).mean(axis=-1) for s in shifts
            ]
            scores[..., i] = to_truth - np.mean(apart, axis=0) / 2
        return scores

    def widths(self, lower: Array, upper: Array) -> Array:
        """Return the lengths of intervals (..., D), and of arcs."""
        widths = upper - lower
        for i, angle in self.angles.items():
            widths[..., i] += angle.period * (widths[..., i] < 0)
        return widths

    def outside(self, lower: Array, upper: Array, y: Array) -> Array:
        """Return which values (..., D) lie outside their intervals. NaN never does."""
        result = (y < lower) | (y > upper)
        for i, angle in self.angles.items():
            along = (y[..., i] - lower[..., i]) % angle.period
            result[..., i] = along > self.widths(lower, upper)[..., i]
        return result
