"""Proper scores of each row's distribution, and the report of `NSON.evaluate`."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lightnson._base.cloud import Cloud
from lightnson._inference.exact import Marginal, exact_crps
from lightnson._outputs.outputs import Kinds
from lightnson.backends.arrays import Array

from . import densities
from .queries import Query
from .summaries import from_clouds, points_for_box, points_for_tail, summarise

# Each point is paired with so many others. The pairing's error falls as 1 / √(partners · points),
# and is then about 0.005 standard deviations in the smallest default cloud.
_PARTNERS = 4

_N_BY_OUTPUT = 4  # the mean, the CRPS, and the interval's lower and upper end
_N_JOINT = 2  # the energy score, and whether the box holds the row


def crps(query: Query, columns: Sequence[int], y: Array) -> Array:
    """Return E|Y - y| - E|Y - Y'| / 2 for each cell of y (n, columns)."""
    kinds = query.kinds(columns)
    return summarise(
        query,
        np.empty(y.shape),
        columns,
        lambda marginal, rows, i: exact_crps(marginal, y[rows, i]),
        lambda rows, cloud: kinds.crps(cloud, y[rows]),
        aim="marginals",
    )


def energy_score(query: Query, columns: Sequence[int], y: Array, scale: Array) -> Array:
    """Return E‖Y - y‖ - E‖Y - Y'‖ / 2 for each row of y (n, columns), in units of `scale`."""
    if len(columns) == 1:
        return crps(query, columns, y)[:, 0] / scale

    def of_cloud(rows: Array, cloud: Cloud) -> Array:
        return cloud_energy_score(query.kinds(columns), cloud, y[rows], scale, query.points.seed)

    rows = np.flatnonzero(~np.isnan(y).all(axis=1))
    return from_clouds(query, np.full(len(y), np.nan), columns, of_cloud, rows)


def _mean_length(vectors: Array) -> Array:
    """Return the mean Euclidean length of vectors (..., D, M)."""
    return np.sqrt(np.square(vectors).sum(axis=-2)).mean(axis=-1)


def cloud_energy_score(kinds: Kinds, cloud: Cloud, y: Array, scale: Array, seed: int) -> Array:
    """Return a cloud's energy score over the outputs that y (..., D) has.

    Neighbours in a Sobol sequence avoid each other, so pairs of them would lie too far apart.
    The points are shuffled first, in an order that `seed` fixes.
    """
    points = cloud.values
    size = points.shape[-1]
    factors = np.where(np.isnan(y), 0.0, 1 / scale)
    if cloud.weights is not None:  # a pair's weight would be a product, and far more uneven
        spans = (points.max(axis=-1) - points.min(axis=-1)) * np.asarray(factors, like=points)
        widest = np.argsort(spans, axis=-1)[..., -1:, None]
        points = cloud.thinned(size, np.take_along_axis(points, widest, axis=-2)[..., 0, :])
    order = np.asarray(np.random.default_rng(seed).permutation(size), like=points)
    points = points[..., order]
    errors = kinds.differences(points, np.asarray(np.nan_to_num(y)[..., None], like=points))
    factors = np.asarray(factors[..., None], like=points)
    errors *= factors
    # In units of the largest error, no square overflows or vanishes.
    unit = np.maximum(np.abs(errors).max(axis=(-2, -1)), np.finfo(np.float64).tiny)
    errors /= unit[..., None, None]

    ring = np.concatenate([points, points[..., :_PARTNERS]], axis=-1)
    pairs = (kinds.differences(points, ring[..., s : s + size]) for s in range(1, _PARTNERS + 1))
    apart = sum(_mean_length(pair * factors / unit[..., None, None]) for pair in pairs)
    # Of all pairs, one in `size` is a point with itself.
    spread = apart / _PARTNERS * (1 - 1 / size)
    return unit * (_mean_length(errors) - spread / 2)


class _Judge(NamedTuple):
    """Measures distributions against the true outputs y (n, D), of which every row has some."""

    kinds: Kinds
    y: Array
    level: float
    seed: int

    @property
    def ends(self) -> Array:
        """The levels of the central interval's ends."""
        return np.array([1 - self.level, 1 + self.level]) / 2

    def of_marginal(self, marginal: Marginal, rows: Array, output: int) -> Array:
        """Return one output's measures, (rows, _N_BY_OUTPUT)."""
        mean, _ = marginal.moments()
        crps = exact_crps(marginal, self.y[rows, output])
        return np.column_stack([mean, crps, *marginal.quantile(self.ends)])

    def by_output(self, rows: Array, cloud: Cloud) -> Array:
        """Return every output's measures, (rows, _N_BY_OUTPUT, D)."""
        cloud = cloud.sorted()
        mean = self.kinds.mean(cloud)[:, None]
        crps = self.kinds.crps(cloud, self.y[rows])[:, None]
        return np.concatenate([mean, crps, self.kinds.quantile(cloud, self.ends)], axis=1)

    def joint(self, rows: Array, cloud: Cloud) -> Array:
        """Return the measures of the outputs that are present, together: (rows, _N_JOINT)."""
        y = self.y[rows]
        energy = cloud_energy_score(self.kinds, cloud, y, np.ones(y.shape[1]), self.seed)
        # An absent output is made constant. It then takes none of the box's mass.
        absent = np.asarray(np.isnan(y)[..., None], like=cloud.values)
        box = self.kinds.box(cloud._replace(values=np.where(absent, 0.0, cloud.values)), self.level)
        n_outside = self.kinds.outside(box[:, 0], box[:, 1], np.asarray(y, like=box)).sum(axis=1)
        inside = (n_outside == 0).astype(np.float64)
        return np.concatenate([energy[:, None], inside[:, None]], axis=1)

    def both(self, rows: Array, cloud: Cloud) -> Array:
        """Return `joint`, and after it `by_output` with each row laid flat."""
        joint = self.joint(rows, cloud)
        return np.concatenate([joint, self.by_output(rows, cloud).reshape(len(joint), -1)], axis=1)


def _measure(query: Query, judge: _Judge) -> tuple[Array, Array]:
    """Return each row's measures: by output (n, _N_BY_OUTPUT, D), and joint (n, _N_JOINT)."""
    n, d = judge.y.shape
    rows = np.arange(n)
    columns = range(d)
    least = points_for_box(judge.level, d)
    if d > 1 and not query.exact_rows.any():
        both = np.empty((n, _N_JOINT + _N_BY_OUTPUT * d))
        from_clouds(query, both, columns, judge.both, rows, least)
        return both[:, _N_JOINT:].reshape(n, _N_BY_OUTPUT, d), both[:, :_N_JOINT]

    by_output = np.empty((n, _N_BY_OUTPUT, d))
    for_ends = points_for_tail(judge.ends[0])
    summarise(query, by_output, columns, judge.of_marginal, judge.by_output, for_ends)
    if d > 1:
        joint = from_clouds(query, np.empty((n, _N_JOINT)), columns, judge.joint, rows, least)
        return by_output, joint
    # For one output, the energy score is the CRPS and the box is the interval.
    _, crps, lower, upper = np.moveaxis(by_output, 1, 0)
    return by_output, np.hstack([crps, ~judge.kinds.outside(lower, upper, judge.y)])


def _mean(values: Array) -> float:
    return float(values.mean()) if len(values) else math.nan


def _root_mean_square(values: Array) -> float:
    return float(np.hypot.reduce(np.abs(values))) / len(values) ** 0.5 if len(values) else math.nan


def evaluate(query: Query, y: Array, level: float) -> dict[str, Any]:
    """Return the measures' means over y (n, D), of which every row has some outputs."""
    kinds = query.kinds(range(y.shape[1]))
    by_output, joint = _measure(query, _Judge(kinds, y, level, query.points.seed))
    mean, crps, lower, upper = np.moveaxis(by_output, 1, 0)
    energy, in_box = joint.T
    log_prob = densities.log_prob(query, range(y.shape[1]), y.T[..., None])
    report: dict[str, Any] = {
        "log_prob": _mean(log_prob),
        "energy_score": _mean(energy),
        "joint_coverage": _mean(in_box) if len(kinds.categories) < y.shape[1] else math.nan,
    }
    errors = kinds.differences(mean.T, y.T).T
    errors[:, kinds.unnumbered] = np.nan
    present = ~np.isnan(y)
    labels = query.model.outputs.labels
    for name, cells, average in (
        ("rmse", errors, _root_mean_square),
        ("crps", crps, _mean),
        ("coverage", np.where(np.isnan(lower), np.nan, ~kinds.outside(lower, upper, y)), _mean),
        ("width", kinds.widths(lower, upper), _mean),
    ):
        report[name] = {label: average(cells[present[:, j], j]) for j, label in enumerate(labels)}
    return report
