"""What `NSON.evaluate` reports. All of it comes from one cloud of particles for each row."""

import math
from typing import Any, NamedTuple

import numpy as np

from lightnson._nson.inference.cloud import Cloud
from lightnson._nson.inference.exact import Marginal
from lightnson._nson.inference.exact_crps import exact_crps
from lightnson.backends.arrays import Array

from . import densities
from .kinds import Kinds
from .query import Query
from .scoring import cloud_energy_score
from .summaries import from_clouds, points_for_box, points_for_tail, summarise

_N_BY_OUTPUT = 4  # the mean, the CRPS, and the interval's lower and upper end
_N_JOINT = 2  # the energy score, and whether the box holds the row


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
    kinds = Kinds.of(query, range(y.shape[1]))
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
