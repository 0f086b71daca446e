"""An output whose values are labels with no order."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from lightnson._base.checks import listed
from lightnson._base.cloud import Cloud
from lightnson._tables.labels import MOST_CLASSES, Labels
from lightnson.backends.arrays import Array
from lightnson.backends.domains import CLASSES, Domain

from .base import UnorderedOutput
from .maps import OutputMap

MOST_INDICATORS = 11  # with more classes than these can tell apart, children see scores too
_N_SCORES = 4
_MOST_CONTRASTS = 32  # classes of another category, by which these classes are told apart
_PRIOR_ROWS = 3  # a class's mean is drawn towards the others' as if by so many rows


@dataclass(frozen=True)
class CategoryOutput(UnorderedOutput):
    """Both y and z are the class's code."""

    labels: Labels = field()  # this hides the default of `Output`, so labels are required
    codes: list[list[float]]  # (views, classes): what children see
    kind: str = "category"

    map = OutputMap(0.0, 1.0)

    @property
    def support(self) -> tuple[float, float]:
        return 0.0, len(self.labels.names) - 1.0

    @cached_property
    def domain(self) -> Domain:
        return Domain(CLASSES, codes=np.array(self.codes))

    @property
    def is_sound(self) -> bool:
        n_classes = len(self.labels.names)
        fits = {len(view) for view in self.codes} == {n_classes} and n_classes <= MOST_CLASSES
        return fits and len(self.codes) <= MOST_INDICATORS and self.labels.is_sound

    @property
    def classes(self) -> Array:
        return np.arange(float(len(self.labels.names)))

    @property
    def objection(self) -> str:
        return f"which is no index of its classes, {listed(self.labels.values)}"

    def forward(self, y: Array) -> tuple[Array, Array]:
        return self.nearest(y), np.where(self.possible(y), 0, -np.inf)

    def possible(self, y: Array) -> Array:
        return ~(np.abs(self.nearest(y) - y) > 0)

    def inverse(self, z: Array) -> Array:
        return self.nearest(z.astype(np.float64))

    def nearest(self, y: Array) -> Array:
        return np.clip(np.round(y), *self.support)

    def settled(self, y: Array) -> Array:
        return np.nan * y  # it has no quantiles

    @property
    def has_numbers(self) -> bool:
        return self.labels.type == "boolean"  # False and True can be averaged

    def _shares(self, cloud: Cloud, values: Array) -> Array:
        """Return each class's share (..., classes) of codes (..., M)."""
        n_classes = len(self.classes)
        rows = values.reshape(-1, values.shape[-1]).astype(int)
        weights = np.broadcast_to(1.0 if cloud.weights is None else cloud.weights, rows.shape)
        pairs = zip(rows, weights, strict=True)
        counts = np.array([np.bincount(row, own, n_classes) for row, own in pairs])
        return (counts / counts.sum(axis=1, keepdims=True)).reshape(*values.shape[:-1], n_classes)

    def mean(self, cloud: Cloud, values: Array) -> Array:
        return self._shares(cloud, values).argmax(axis=-1)

    def unrolled(self, cloud: Cloud, values: Array) -> Array:
        return values

    def offset(self, y: Array, origin: Array) -> Array:
        return y - origin if self.has_numbers else np.sign(np.abs(y - origin))

    def crps(self, cloud: Cloud, i: int, y: Array) -> Array:
        truth = y[..., None] == self.classes
        other = ~truth.any(axis=-1)  # a label that fit never saw
        brier = np.square(self._shares(cloud, cloud.values[..., i, :]) - truth).sum(axis=-1) + other
        return np.where(np.isnan(y), np.nan, brier / 2)


def _profiles(y: Array, categories: Collection[int]) -> Array:
    """Return features (n, F) of unit size: the ranks of numbers, and the indicators of classes."""
    features = [np.zeros(len(y))]
    for j, column in enumerate(y.T):
        known = ~np.isnan(column)
        if j in categories:
            commonest = np.argsort(-np.bincount(column[known].astype(int)))[:_MOST_CONTRASTS]
            features += [np.where(known, column == code, np.nan) for code in commonest]
        elif known.any():
            features.append(np.where(known, np.searchsorted(np.sort(column), column), np.nan))
    table = np.column_stack(features)
    table = np.nan_to_num(table - np.nanmean(table, axis=0))
    return table / np.maximum(table.std(axis=0), 1e-9)


def class_scores(y: Array, j: int, n_classes: int, categories: Collection[int]) -> Array:
    """Return numbers (scores, classes) by which column j's classes differ most in y's others.

    They are the principal components of the classes' means, as in correspondence analysis.
    """
    known = ~np.isnan(y[:, j])
    classes = y[known, j].astype(int)
    others = [i - (i > j) for i in categories if i != j]
    profiles = _profiles(np.delete(y, j, axis=1), others)[known]
    counts = np.bincount(classes, minlength=n_classes)[:, None]
    sums = np.column_stack([np.bincount(classes, column, n_classes) for column in profiles.T])
    means = sums / (counts + _PRIOR_ROWS)
    _, sizes, directions = np.linalg.svd(means * np.sqrt(counts), full_matrices=False)
    scores = directions[:_N_SCORES] @ means.T
    return scores / np.maximum(sizes[:_N_SCORES, None], 1e-9) * np.sqrt(len(classes))


def measure_category(
    labels: Labels, y: Array, j: int, categories: Collection[int]
) -> CategoryOutput:
    """Measure column j of y (n, D). Children see indicators, without the commonest class's."""
    n_classes = len(labels.names)
    counts = np.bincount(y[~np.isnan(y[:, j]), j].astype(int), minlength=n_classes)
    ranks = np.argsort(-counts, kind="stable").argsort()
    codes = np.eye(n_classes)[min(1, n_classes - 1) :, ranks]
    if len(codes) > MOST_INDICATORS:
        # The rarer classes count in the commonest ones' views, by digits, so that no two are alike.
        places = np.arange(MOST_INDICATORS - _N_SCORES)[:, None]
        base = 2 if n_classes <= 2 ** len(places) else 3
        digits = (ranks - len(places)) // base**places % base
        views = np.where(ranks < len(places), ranks == places, -digits / 2)
        codes = np.vstack([class_scores(y, j, n_classes, categories), views])
    return CategoryOutput(labels, codes.tolist())
