"""Decide which outputs get an asinh transform, by the likelihood of a linear model."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from lightnson._columns.output_map import Skew
from lightnson._columns.scaling import blurred, location_and_scale, quantile
from lightnson._nson.training.linear import ridge_solver, whitening
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.families import FAMILIES

_LEAST_GAIN = 0.04  # nats a row; the network can learn a mild skew by itself
WIDTHS = 0.01, 0.03, 0.1, 0.3, 1.0  # in deviations
# A narrower one would put a pile of zeros so far from the rest that no kernel could serve both.
WIDTHS_BESIDE_PILES = 0.3, 1.0
_END_SHARE = 0.005  # a transform's centre has this share of the values beyond it
_STANDARD_ERRORS = 2  # by which a gain must exceed the least one
_INTERCEPT = 1e3  # a constant feature so large that the ridge penalty does not shrink its slope
_MEDIAN_PER_DEVIATION = 0.6  # about the median of |residual|, where its deviation is 1
_BANDWIDTH = 0.8  # of the Student-t that scores residuals whose deviation is 1


def _candidates(w: Array, widths: Sequence[float]) -> Iterator[Skew]:
    """Yield transforms that act as a logarithm of the distance from either end of the data."""
    low, near_low, near_high, high = np.quantile(w, [0, _END_SHARE, 1 - _END_SHARE, 1]).tolist()
    for centre in near_low, near_high:
        # Past the near end the slope stays at its steepest, so no second tail opens there.
        ends = (centre, blurred(high)) if centre == near_low else (blurred(low), centre)
        for width in widths:
            skew = Skew(centre, width, *ends)
            shift, scale = location_and_scale(skew.forward(w)[0])
            yield skew._replace(shift=shift, scale=scale or 1.0)


def _log_likelihood(standardised: Array) -> Array:
    return FAMILIES["student_t"].log_density(standardised / _BANDWIDTH)


def _transformed(skews: Sequence[Skew | None], columns: Sequence[Array]) -> tuple[Array, Array]:
    """Return each column under its skew, and the log of the derivative, both (n, columns)."""
    pairs = [
        skew.forward(column) if skew else (column, 0 * column)
        for skew, column in zip(skews, columns, strict=True)
    ]
    z, log_slopes = np.transpose(pairs, (1, 2, 0))
    return z, log_slopes


def _best_skew(
    column: Array, widths: Sequence[float], residuals_of: Callable[[Array], Array]
) -> Skew | None:
    """Return the transform under which one output is likeliest, if it clearly beats none."""
    options = list(_candidates(column, widths))
    z, log_slopes = _transformed([None, *options], [column] * (1 + len(options)))
    residuals = residuals_of(z)
    scales = np.maximum(quantile(np.abs(residuals.T), 0.5) / _MEDIAN_PER_DEVIATION, 1e-6)
    scores = _log_likelihood(residuals / scales) - np.log(scales) + log_slopes
    gains = scores[:, 1:] - scores[:, :1]
    best = int(np.argmax(gains.mean(axis=0)))
    standard_error = gains[:, best].std() / np.sqrt(len(column))
    sure_gain = gains[:, best].mean() - _STANDARD_ERRORS * standard_error
    return options[best] if sure_gain > _LEAST_GAIN else None


def _joint_score(
    skews: Sequence[Skew | None], w: Array, residuals_of: Callable[[Array], Array]
) -> float:
    """Return the mean log likelihood of all outputs together, up to a constant."""
    z, log_slopes = _transformed(skews, w.T)
    residuals = residuals_of(z)
    matrix = whitening(residuals)
    terms = _log_likelihood(residuals @ matrix.T) + np.log(np.diag(matrix)) + log_slopes
    return float(terms.sum() / len(w))


def choose_skews(
    design: Array, w: Array, eligible: Sequence[bool], widths: Sequence[float], n_threads: int = 1
) -> list[Skew | None]:
    """Return a skew or None for each standardised output in w (n, D), given features (n, F)."""
    n_rows, n_outputs = w.shape
    design = np.column_stack([design - design.mean(axis=0), np.full(n_rows, _INTERCEPT)])
    solver = ridge_solver(design)

    def residuals_of(z: Array) -> Array:
        residuals = z - design @ (solver @ z)
        return residuals - quantile(residuals.T, 0.5)

    def choose(j: int) -> Skew | None:
        return _best_skew(w[:, j], widths, residuals_of) if eligible[j] else None

    skews = threads.run(choose, range(n_outputs), n_threads)
    # A transform bends the straight lines between outputs, which may cost more than it gains.
    plain: list[Skew | None] = [None] * n_outputs
    if any(skews) and _joint_score(skews, w, residuals_of) > _joint_score(plain, w, residuals_of):
        return skews
    return plain
