"""Conformal sets: the scores of rows, their ranks, and the sets that those give.

The score of a value y is s = Φ⁻¹(F(y)), so that it is standard normal where the model is right.
F itself is 0 or 1 for all that lies beyond the particles, and a badly fitted model's rows would
then tie. So y is linear in s between a few knots, and goes on along a line outside them.

Limits come from ranks. Among n + 1 exchangeable rows, the new one is as likely as any other to be
among the m that some rule picks, if the rule ignores their order. So it is left with probability
1 - m / (n + 1).

The guarantee needs one function of (x, y) for the rows that calibrate and for those that are
asked about. So the tolerance and the seed are fixed here, whatever the posterior's are. Files hold
these scores, and a change to their definition is a change of the format.
"""

import heapq
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from lightnson._base import checks
from lightnson._base.cloud import Cloud
from lightnson._inference.points import PointSet
from lightnson.backends.arrays import Array

from . import densities
from .calibration import Calibration
from .densities import own_chance, probabilities
from .quantiles import quantiles
from .queries import Query

_OUTERMOST = 3.0  # of 4,096 particles, five lie beyond it
_STEP = 0.25
_SCORES = np.arange(-_OUTERMOST, _OUTERMOST + _STEP, _STEP)
LEVELS = np.array([NormalDist().cdf(score) for score in _SCORES])
_LEAST_SLOPE = 1e-9  # in `unit`s, for a distribution whose particles all round to one value

# Backends and machines round differently, so scores that are this close count as equal.
_ABSOLUTE_SLACK = 1e-4
_RELATIVE_SLACK = 1e-5
# Where many rows share a score, as on a point mass, any difference would shut them all out. In the
# narrow kernels there, "cpu" and "numpy" were measured to differ by up to 0.002.
_SLACK_OF_TIES = 0.01

_TOL = 0.0225  # it takes 4,096 particles
_SEED = 0
_NEARLY = 1 - 1e-12  # so that the ends of an arc round the whole circle differ
_KNOTS_AT_ONCE = 1 << 22


class Knots(NamedTuple):
    """Many distributions of one number each."""

    quantiles: Array  # (..., len(LEVELS))
    unit: Array | float  # the numbers' order of magnitude; it broadcasts against (...)

    @property
    def median(self) -> Array:
        """The value (...) of the score 0."""
        return self.quantiles[..., len(LEVELS) // 2]

    @property
    def _outer_slope(self) -> Array:
        """dy/ds outside the knots. It is the mean slope, since the last piece's is noisy."""
        spread = self.quantiles[..., -1] - self.quantiles[..., 0]
        return np.maximum(spread / (2 * _OUTERMOST), _LEAST_SLOPE * self.unit)

    def _piece(self, index: Array) -> tuple[Array, Array]:
        """Return where each distribution's piece of this index (...) starts, and its rise."""
        ends = np.take_along_axis(self.quantiles, index[..., None] + np.arange(2), axis=-1)
        return ends[..., 0], ends[..., 1] - ends[..., 0]

    def score(self, y: Array) -> Array:
        """Return the score (...) nearest to 0 whose `value` is y (...). NaN gives NaN."""
        inside = np.clip(y, self.quantiles[..., 0], self.quantiles[..., -1])
        index = (self.quantiles[..., 1:-1] < inside[..., None]).sum(axis=-1)
        start, rise = self._piece(index)
        least = _SCORES[index] + _STEP * (inside - start) / np.where(rise > 0, rise, 1)
        # A value with a probability of its own is that of several knots.
        n_reached = (self.quantiles <= inside[..., None]).sum(axis=-1)
        greatest = np.maximum(least, _SCORES[n_reached - 1])
        score = np.where(
            y < inside, least, np.where(y > inside, greatest, np.clip(0, least, greatest))
        )
        with np.errstate(over="ignore"):
            return score + (y - inside) / self._outer_slope

    def value(self, score: Array) -> Array:
        """Return the values (...) that have these scores, which broadcast against them."""
        score = np.broadcast_to(score, self.quantiles.shape[:-1])
        inside = np.clip(score, -_OUTERMOST, _OUTERMOST)
        index = np.searchsorted(_SCORES[1:-1], inside)
        start, rise = self._piece(index)
        share = (inside - _SCORES[index]) / _STEP
        with np.errstate(over="ignore"):
            return start + rise * share + (score - inside) * self._outer_slope


def _raised(scores: Array) -> Array:
    """Return the largest scores that count as equal to these."""
    return scores * (1 + _RELATIVE_SLACK * np.sign(scores)) + _ABSOLUTE_SLACK


def _reach(scores: Array) -> Array:
    """Return the largest score that each row (n,) lets in, which is more if rows share it."""
    _, which, counts = np.unique(scores, return_inverse=True, return_counts=True)
    return _raised(scores) + _SLACK_OF_TIES * (counts[which] > 1)


def _loosened(face: float, scores: Array) -> float:
    """Return a face moved out by its slack, and to the reach of the scores (n,) within it."""
    return _reach(scores[scores <= face]).max(initial=_raised(face))


def rows_needed(level: float) -> int:
    """Return the least n with n / (n + 1) ≥ level."""
    n = math.ceil(level / (1 - level))
    return n - 1 if (n - 1) / n >= level else n  # 0.9 / (1 - 0.9) rounds to just over 9


def _n_cuts(n: int, level: float) -> int:
    """Return the largest m with 1 - m / (n + 1) ≥ level."""
    return int((np.arange(1, n + 1) / (n + 1) >= level).sum())


def box(scores: Array, level: float) -> Array:
    """Return the corners (2, D) of a box that holds a new row's scores with this probability.

    These are Tukey's statistically equivalent blocks. Each cut moves faces inwards until they
    meet a row, and takes that row away. The first 2 D - 1 cuts shrink a cube about zero, so that
    few rows suffice for any number of outputs. Each later cut moves the one face that has taken
    the fewest rows, so that the box follows a model's bias and its tails come out equal. That
    choice looks only at rows that are gone, which keeps the coverage exact.

    Args:
        scores: (n, D) without NaN, where n is at least `rows_needed(level)`.
        level: The least probability.
    """
    n, d = scores.shape
    outwards = np.hstack([-scores, scores])  # (n, faces): how far out each row lies
    n_faces = 2 * d
    n_cuts = _n_cuts(n, level)
    n_cube_cuts = min(n_cuts, n_faces - 1)

    first = np.argsort(-outwards.max(axis=1), kind="stable")[:n_cube_cuts]
    faces = np.full(n_faces, outwards[first[-1]].max())
    gone = set(first.tolist())
    counts = np.bincount(outwards[first].argmax(axis=1), minlength=n_faces)

    turns = sorted((count, face) for face, count in enumerate(counts.tolist()))
    from_outside = [iter(order) for order in np.argsort(-outwards.T, kind="stable")]
    for _ in range(n_cuts - n_cube_cuts):
        count, face = turns[0]
        heapq.heapreplace(turns, (count + 1, face))
        row = next(row for row in from_outside[face] if row not in gone)
        gone.add(row)
        faces[face] = outwards[row, face]
    loose = [_loosened(face, column) for face, column in zip(faces, outwards.T, strict=True)]
    return np.reshape(loose, (2, d)) * [[-1], [1]]


def levels(calibrated: Array, scores: Array) -> Array:
    """Return the least level whose region holds each score, given the `calibrated` scores (n,).

    A score above c of those is in the regions of all levels over c / (n + 1), and not in that of
    this level itself. So its level is the next float.
    """
    n_below = np.searchsorted(np.sort(_reach(calibrated)), scores)
    return np.where(n_below > 0, np.nextafter(n_below / (len(calibrated) + 1), 1), 0.0)


def _fixed(query: Query) -> Query:
    return replace(
        query, known=None, ranges=None, tol=_TOL, points=PointSet(query.points.n_outputs, _SEED)
    )


def _each_block(query: Query, columns: Sequence[int]) -> Iterator[tuple[slice, Knots]]:
    """Yield blocks of rows, with the knots (rows, columns) of their marginals."""
    query = _fixed(query)
    units = np.array([query.model.outputs.columns[j].map.scale for j in columns])
    kinds = query.kinds(columns)
    step = max(_KNOTS_AT_ONCE // (len(LEVELS) * len(columns)), 1)
    for start in range(0, len(query.x), step):
        rows = slice(start, start + step)
        block = query.take(rows)
        found = np.empty((len(block.x), len(LEVELS), len(columns)))
        quantiles(block, found, columns, LEVELS)
        found[..., kinds.categories] = 0
        for i, angle in kinds.angles.items():  # they rise from opposite the mean
            rises = np.diff(found[..., i], axis=1, prepend=found[:, :1, i]) % angle.period
            found[..., i] = found[:, :1, i] + np.cumsum(rises, axis=1)
        yield rows, Knots(np.swapaxes(found, 1, 2), units)


def output_scores(query: Query, y: Array) -> Array:
    """Return the signed score of each cell of y (n, D) in its marginal. NaN gives NaN.

    A category has its `class_scores`.
    """
    kinds = query.kinds(range(y.shape[1]))
    scores = np.empty(y.shape)
    for rows, knots in _each_block(query, range(y.shape[1])):
        values = y[rows].copy()
        for i, angle in kinds.angles.items():
            values[:, i] = knots.median[:, i] + angle.offset(values[:, i], knots.median[:, i])
        scores[rows] = knots.score(values)
    for j in kinds.categories:
        scores[:, j] = class_scores(query, j, y[:, j])
    return scores


def class_scores(query: Query, output: int, codes: Array) -> Array:
    """Return a score (n,) that rises as a row's class gets less likely: 1 less its probability."""
    chances = probabilities(_fixed(query), output)
    return np.where(np.isnan(codes), np.nan, 1 - own_chance(chances, codes))


def output_values(query: Query, columns: Sequence[int], scores: Array, out: Array) -> Array:
    """Fill out (n, k, columns) with each row's values for the scores (k, columns)."""
    kinds = query.kinds(columns)
    for rows, knots in _each_block(query, columns):
        values = np.stack([knots.value(score) for score in scores], axis=1)
        for i, angle in kinds.angles.items():
            median = knots.median[:, None, i]
            half = angle.period / 2 * _NEARLY
            values[..., i] = np.clip(values[..., i], median - half, median + half)
        out[rows] = kinds.settled(values)
    return out


def _surprise_score(log_density: float, cloud: Cloud) -> float:
    """Return the score of -log p(y) among the -log p(Y) of the model's own draws Y."""
    (surprises,) = cloud._replace(values=-cloud.values).quantile(LEVELS).T
    score = Knots(surprises, 1.0).score(np.asarray(-log_density))
    # Far enough out, the density's own arithmetic overflows.
    return np.inf if np.isnan(score) else float(score)


def density_scores(query: Query, columns: Sequence[int], y: Array) -> Array:
    """Return a score (n,) that rises with the credible level of complete rows y (n, D)."""
    return densities.among_draws(_fixed(query), columns, y.T, _surprise_score)


def calibrate(query: Query, y: Array) -> Calibration:
    """Return the scores of a query's rows, whose outputs are y (n, D)."""
    model = query.model
    columns = range(y.shape[1])
    for row, j in np.argwhere(query.kinds(columns).refused(y))[:1]:
        raise ValueError(
            f"y has {model.output_names[j]!r} = {y[row, j]:g}, "
            f"{model.outputs.columns[j].objection}, so no set could cover it. "
            "Correct the value, or fit again with room for it"
        )
    complete = ~np.isnan(y).any(axis=1)
    density = np.full(len(y), np.nan)
    density[complete] = density_scores(query.take(complete), columns, y[complete])
    return Calibration(output_scores(query, y), density)


def _calibration(query: Query) -> Calibration:
    """Return the scores that stand for this query's rows."""
    if query.model.calibration is None:
        raise ValueError(
            "conformal=True needs model.conformalize(X, y), on rows that fit never saw. Call it "
            "after each fit, and before model.posterior. Only an NSON has it"
        )
    if query.informed.any():
        raise ValueError(
            "conformal=True has no guarantee after condition, since the rows of conformalize were "
            "scored without evidence. Fit a model that has the known outputs among its inputs"
        )
    return query.model.calibration


def _complete_scores(query: Query, columns: Sequence[int], level: float) -> Array:
    """Return the scores (rows, columns) of the calibration rows that have all these outputs."""
    every = _calibration(query).outputs[:, list(columns)]
    scores = every[~np.isnan(every).any(axis=1)]
    needed = rows_needed(level)
    if len(scores) < needed:
        names = checks.listed([query.model.output_names[j] for j in columns])
        raise ValueError(
            f"too few rows for conformal=True at level {level}: conformalize needs at least "
            f"{needed} rows with values for {names}, and had {len(scores)}"
        )
    return scores


def interval(query: Query, out: Array, columns: Sequence[int], level: float, joint: bool) -> Array:
    """Fill out (n, 2, columns) with the ends of marginal intervals, or the corners of a box."""
    _calibration(query)
    # In order, so that a box does not depend on that of its outputs. Categories have no ends.
    ordered = sorted(j for j in columns if query.model.outputs.columns[j].kind != "category")
    if not ordered:
        out[:] = np.nan
        return out
    groups = [ordered] if joint else [[j] for j in ordered]
    boxes = [box(_complete_scores(query, group, level), level) for group in groups]
    corners = np.hstack(boxes).take(np.searchsorted(ordered, columns), axis=1, mode="clip")
    output_values(query, columns, corners, out)
    return np.clip(out, *query.kinds(columns).bounds, out=out)


def credible_level(query: Query, columns: Sequence[int], y: Array) -> Array:
    """Return the least level (n,) whose conformal region holds each row of y (n, columns)."""
    every = _calibration(query).density
    kinds = query.kinds(columns)
    complete = not np.isnan(y).any()
    if complete and len(columns) == 1 and kinds.categories:
        scores = _complete_scores(query, columns, 0.5)[:, 0]
        return levels(scores, class_scores(query, columns[0], y[:, 0]))
    if len(columns) < len(query.model.outputs) or not complete:
        raise ValueError(
            "credible_level with conformal=True needs all of the model's outputs, with no NaN and "
            "no marginal, since conformalize scored their joint density. For some of them, use "
            "marginal(...).interval(joint=True, conformal=True), or the marginal of one category"
        )
    scores = every[~np.isnan(every)]
    if not len(scores):
        raise ValueError(
            "too few rows for credible_level with conformal=True: conformalize had none with all "
            f"the outputs, and a region of level 0.9 needs at least {rows_needed(0.9)}"
        )
    found = levels(scores, density_scores(query, columns, y))
    return np.where(kinds.refused(y).any(axis=1), 1.0, found)
