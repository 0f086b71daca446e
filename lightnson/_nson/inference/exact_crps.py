"""The CRPS of an exact marginal, ∫ (F(t) - [t ≥ y])² dt, by adaptive quadrature.

A grid through every kernel would cost the square of their number. But the integrand is monotone
on each side of y, so a piece's error is at most its width times the integrand's change over it.
Halving the pieces where that bound is largest finds narrow kernels wherever they lie.
"""

import numpy as np

from lightnson.backends.arrays import Array

from .exact import Marginal

_TAIL = 1e-7  # the mass that is left out at each end; the integrand is its square there
_ROUNDS = 24  # so that a piece can shrink to 1e-7 of the whole range
_HALVED_IN_A_ROUND = 8  # pieces of each row


def _halve_worst(marginal: Marginal, y: Array, edges: Array, cdf: Array) -> tuple[Array, Array]:
    """Return the edges (n, M) and the CDF there, with the pieces of the largest bounds halved."""
    step = edges[:, :-1] >= y
    change = np.abs((cdf[:, 1:] - step) ** 2 - (cdf[:, :-1] - step) ** 2)
    worst = np.argsort(np.diff(edges) * change)[:, -_HALVED_IN_A_ROUND:]
    middles = np.take_along_axis(edges[:, :-1] + np.diff(edges) / 2, worst, axis=1)
    edges = np.hstack([edges, middles])
    cdf = np.hstack([cdf, marginal.cdf(middles)])
    order = np.argsort(edges)
    return np.take_along_axis(edges, order, axis=1), np.take_along_axis(cdf, order, axis=1)


def exact_crps(marginal: Marginal, y: Array) -> Array:
    """Return the CRPS of each row's value y (n,), or NaN where that is NaN."""
    low, high = marginal.reach(_TAIL)
    # Beyond the mass the integrand is 1, so a value there adds just its distance.
    nearest = np.clip(np.nan_to_num(y), low, high)
    beyond = np.abs(y - nearest)
    nearest = nearest[:, None]
    even = np.linspace(low, high, _HALVED_IN_A_ROUND, axis=1)
    edges = np.sort(np.hstack([even, nearest]))
    cdf = marginal.cdf(edges)
    for _ in range(_ROUNDS):
        edges, cdf = _halve_worst(marginal, nearest, edges, cdf)

    step = edges[:, :-1] >= nearest
    widths = np.diff(edges)
    middle_cdf = marginal.cdf(edges[:, :-1] + widths / 2)
    at_ends = (cdf[:, :-1] - step) ** 2 + (cdf[:, 1:] - step) ** 2
    simpson = (at_ends + 4 * (middle_cdf - step) ** 2) / 6
    return (widths * simpson).sum(axis=1) + beyond
