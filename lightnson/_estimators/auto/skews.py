"""Choose how each output's map bends before training: as a power, and as little as will do.

A logarithm often makes a linear model likeliest. But it leaves an upper tail that is lighter than
any kernel's, and training hardly minds too much mass out there. Under a weaker power the data
have the heavier tail, which training must learn. So the weakest power near the best is taken.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lightnson._estimators.training.rows import Rows, Sample, draw_sample
from lightnson._head.linear import ridge_solver, whitening
from lightnson._tables.numbers import decompress
from lightnson._tables.scaling import blurred, location_and_scale, quantile
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.curves import Spline
from lightnson.backends.families import FAMILIES
from lightnson.nn._features import plan_features

_POWERS = 0.0, 0.25, 0.5, 0.75
_OFFSETS = 0.01, 0.03, 0.1, 0.3, 1.0  # in deviations
# A smaller one would put a pile of zeros so far from the rest that no kernel could serve both.
_OFFSETS_BESIDE_PILES = 0.3, 1.0
_LEAST_OFFSET = 1e-9  # as a share of the value from which it counts, or the knots would coincide
_END_SHARE = 0.005  # of the values, beyond which a power goes on straight
_N_KNOTS = 48
_NEGLIGIBLE = 0.03  # nats a row under a linear model; a network makes up for so much
_LEAST_GAIN = 0.06  # over a straight line, which extrapolates best
_STANDARD_ERRORS = 2  # by which a loss must exceed that
_INTERCEPT = 1e3  # a constant feature so large that the ridge penalty does not shrink its slope
_MEDIAN_PER_DEVIATION = 0.6  # about the median of |residual|, where its deviation is 1
_BANDWIDTH = 0.8  # of the Student-t that scores residuals whose deviation is 1
_MOST_ROWS = 4_000
_ROWS_PER_BENT_INPUT = 40
_FARTHEST = 100  # deviations of an input
_LEAST_ROWS = 20  # beside an output's masses


class _Power(NamedTuple):
    """A curve whose slope falls as a power of the distance from `near`, until `far`."""

    near: float
    far: float
    offset: float  # within this distance it is about straight
    power: float  # 0 is a logarithm, and 1 would be a line

    def knots(self) -> tuple[Array, Array, Array]:
        """Return increasing values of w, those of the curve, and its log slope."""
        t = np.sort(np.linspace(0, np.arcsinh((self.far - self.near) / self.offset), _N_KNOTS))
        middles = np.cosh((t[:-1] + t[1:]) / 2)
        bent = np.cumsum([0, *np.diff(t) * middles**self.power]) * self.offset
        return self.near + self.offset * np.sinh(t), bent, (self.power - 1) * np.log(np.cosh(t))

    def spline(self, w: Array) -> Spline:
        """Return the curve, standardised for these values."""
        knots, bent, log_slopes = self.knots()
        spline = Spline(bent.tolist(), knots.tolist(), np.exp(-log_slopes).tolist())
        centre, scale = location_and_scale(spline.forward(w)[0])
        scale = scale or 1.0
        z = (bent - centre) / scale
        return Spline(z.tolist(), spline.w, (scale * np.exp(-log_slopes)).tolist())


def _candidates(w: Array, offsets: Sequence[float]) -> list[Spline]:
    """Return powers of the distance from either end of the data."""
    ordered = np.sort(w)
    n_beyond = int(_END_SHARE * (len(w) - 1))
    # Halfway between two values, so that neither can be read off the model.
    ends = [(side[n_beyond:][:2].mean(), blurred(side[-1])) for side in (ordered, ordered[::-1])]
    return [
        _Power(near, far, offset, power).spline(w)
        for near, far in ends
        if abs(far - near) > offsets[0] > _LEAST_OFFSET * abs(near)
        for offset in offsets
        for power in _POWERS
    ]


def _log_likelihood(standardised: Array) -> Array:
    return FAMILIES["student_t"].log_density(standardised / _BANDWIDTH)


def _bent(splines: Sequence[Spline | None], columns: Sequence[Array]) -> tuple[Array, Array]:
    """Return each column under its spline, and the log of the derivative, both (n, columns)."""
    pairs = [s.forward(w) if s else (w, 0 * w) for s, w in zip(splines, columns, strict=True)]
    z, log_slopes = np.transpose(pairs, (1, 2, 0))
    return z, log_slopes


def _weakest(
    w: Array, offsets: Sequence[float], residuals_of: Callable[[Array], Array]
) -> Spline | None:
    """Return the least bent curve under which one output is about as likely as at best."""
    options = [None, *_candidates(w, offsets)]
    z, log_slopes = _bent(options, [w] * len(options))
    residuals = residuals_of(z)
    scales = np.maximum(quantile(np.abs(residuals.T), 0.5) / _MEDIAN_PER_DEVIATION, 1e-6)
    scores = _log_likelihood(residuals / scales) - np.log(scales) + log_slopes
    losses = scores[:, [scores.mean(axis=0).argmax()]] - scores
    sure_losses = losses.mean(axis=0) - _STANDARD_ERRORS * losses.std(axis=0) / np.sqrt(len(w))
    stretches = np.median(log_slopes, axis=0) - log_slopes.min(axis=0)  # of the long tail
    chosen = np.where(sure_losses > _NEGLIGIBLE, np.inf, stretches).argmin()
    # Squeezing one of several clusters also shrinks the median residual, but not their deviation.
    gains = log_slopes.mean(axis=0) - np.log(residuals.std(axis=0) + 1e-6)
    return options[chosen] if gains[chosen] > gains[0] + _LEAST_GAIN else None


def _joint_score(
    splines: Sequence[Spline | None], w: Array, residuals_of: Callable[[Array], Array]
) -> float:
    """Return the mean log likelihood of all outputs together, up to a constant."""
    z, log_slopes = _bent(splines, w.T)
    residuals = residuals_of(z)
    matrix = whitening(residuals)
    terms = _log_likelihood(residuals @ matrix.T) + np.log(np.diag(matrix)) + log_slopes
    return float(terms.sum() / len(w))


def _choose(
    design: Array, w: Array, eligible: Array, offsets: Sequence[float], n_threads: int = 1
) -> list[Spline | None]:
    """Return a spline or None for each standardised output in w (n, D), given features (n, F)."""
    design = np.column_stack([design - design.mean(axis=0), np.full(len(w), _INTERCEPT)])
    solver = ridge_solver(design)

    def residuals_of(z: Array) -> Array:
        residuals = z - design @ (solver @ z)
        return residuals - quantile(residuals.T, 0.5)

    def choose(j: int) -> Spline | None:
        return _weakest(w[:, j], offsets, residuals_of) if eligible[j] else None

    found = threads.run(choose, range(len(eligible)), n_threads)
    # A power bends the straight lines between outputs, which may cost more than it gains.
    plain: list[Spline | None] = [None] * len(found)
    if not any(found):
        return plain
    gain = _joint_score(found, w, residuals_of) - _joint_score(plain, w, residuals_of)
    return found if gain > _NEGLIGIBLE * np.sqrt(len(found)) else plain


def _design(sample: Sample, n_levels: list[int]) -> Array:
    """Return features that can bend, so that a curve in x does not pass for a skew of the noise."""
    plain = sample.design(plan_features(sample.x, n_levels)).x
    numbers = np.nan_to_num(sample.x[:, np.equal(n_levels, 0)]).astype(np.float64)
    if not 0 < _ROWS_PER_BENT_INPUT * numbers.shape[1] <= len(numbers):
        return plain
    return np.hstack([plain, np.clip(decompress(numbers), -_FARTHEST, _FARTHEST), numbers**2])


def with_skews(rows: Rows, runs: Array, rng: "np.random.Generator", n_threads: int) -> Rows:
    """Return the rows with a bent map for each output that gains from one."""
    sample = draw_sample(rows, runs, rng, _MOST_ROWS)
    columns = list(rows.outputs.columns)
    real = np.array([column.kind == "real" for column in columns])
    # A peak would always favour the curve that is steepest there.
    eligible = real & [not column.floored for column in columns]
    eligible[rows.inputs.drifting] = False  # only an affine map moves with a level
    design = _design(sample, rows.inputs.n_levels)
    found = _choose(design, sample.z[:, real], eligible[real], _OFFSETS, n_threads)
    splines = dict(zip(np.flatnonzero(real).tolist(), found, strict=True))
    for j in np.flatnonzero(~real).tolist():
        w = columns[j].unskewed(columns[j].inverse(sample.z[:, j]), rng)
        if w is not None and (known := ~np.isnan(w)).sum() >= _LEAST_ROWS:
            offsets = _OFFSETS if known.all() else _OFFSETS_BESIDE_PILES
            (splines[j],) = _choose(design[known], w[known, None], np.ones(1), offsets)
    bent = [c.skewed(s) if (s := splines.get(j)) else c for j, c in enumerate(columns)]
    return replace(rows, outputs=replace(rows.outputs, columns=bent))
