"""Decide which outputs get an asinh transform, by the likelihood of a linear model."""

from collections.abc import Iterator, Sequence

import numpy as np

from lightnson._columns.output_map import Skew
from lightnson._columns.scaling import location_and_scale
from lightnson._nson.training.linear import ridge_solver, whitening
from lightnson.backends.arrays import Array
from lightnson.backends.families import FAMILIES

_LEAST_GAIN = 0.04  # nats a row; the network can learn a mild skew by itself
_WIDTHS = 0.01, 0.03, 0.1, 0.3, 1.0  # in deviations


def _candidates(w: Array) -> Iterator[Skew]:
    """Yield transforms that act as a logarithm of the distance from either end of the data."""
    low, first, last, high = np.quantile(w, [0, 0.005, 0.995, 1]).tolist()
    for centre in first, last:
        for width in _WIDTHS:
            # Past the near end the slope stays at its steepest, so no second tail opens there.
            ends = (centre, high) if centre == first else (low, centre)
            bent = Skew(centre, width, *ends)
            shift, scale = location_and_scale(bent.forward(w)[0])
            yield bent._replace(shift=shift, scale=scale or 1.0)


def _log_likelihood(white: Array) -> Array:
    return FAMILIES["student_t"].log_density(white / 0.8)


def choose_skews(design: Array, w: Array, eligible: Sequence[bool]) -> list[Skew | None]:
    """Return a skew or None for each column of w (n, D), given features (n, F)."""
    n, d = w.shape
    design = np.column_stack([design - design.mean(axis=0), np.full(n, 1e3)])
    solver = ridge_solver(design)

    def residuals(z: Array) -> Array:
        left = z - design @ (solver @ z)
        return left - np.median(left, axis=0)

    skews: list[Skew | None] = []
    for column, allowed in zip(w.T, eligible, strict=True):
        options = list(_candidates(column))
        z, log_slopes = np.transpose(
            [(column, 0 * column), *(s.forward(column) for s in options)], (1, 2, 0)
        )
        left = residuals(z)
        scales = np.maximum(np.median(np.abs(left), axis=0) / 0.6, 1e-6)
        scores = _log_likelihood(left / scales) - np.log(scales) + log_slopes
        gains = scores[:, 1:] - scores[:, :1]
        best = int(np.argmax(gains.mean(axis=0)))
        sure = gains[:, best].mean() - 2 * gains[:, best].std() / np.sqrt(n)
        skews.append(options[best] if allowed and sure > _LEAST_GAIN else None)

    def joint(chosen: list[Skew | None]) -> float:
        pairs = [s.forward(c) if s else (c, 0 * c) for s, c in zip(chosen, w.T, strict=True)]
        z, log_slopes = np.transpose(pairs, (1, 2, 0))
        matrix = whitening(left := residuals(z))
        terms = _log_likelihood(left @ matrix.T) + np.log(np.diag(matrix)) + log_slopes
        return float(terms.sum() / n)

    # A transform bends the straight lines between outputs, which may cost more than it gains.
    none: list[Skew | None] = [None] * d
    return skews if any(skews) and joint(skews) > joint(none) else none
