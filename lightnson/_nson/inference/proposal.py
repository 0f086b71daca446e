"""A Gaussian over each row's hidden outputs that has seen the evidence.

Every row has all D dimensions, so rows with different patterns go in one batch. Those that are
not hidden have unit variance and no correlation. The small matrices are factored on the host.
"""

from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

_WIDENING = 1.1  # since a proposal that is too narrow gives wild weights


class Moments(NamedTuple):
    """Means (n, D) and covariances (n, D, D), on the host."""

    mean: Array
    covariance: Array

    @classmethod
    def of(cls, backend: Backend, z: Array, weights: Array) -> "Moments":
        """Measure points z (D, n, M) with weights (n, M)."""
        points = np.swapaxes(z, 0, 1).astype(np.float64, order="C")
        mean = points @ weights[..., None]
        points -= mean
        points *= np.sqrt(weights)[:, None]
        return cls(*backend.to_host([mean[..., 0], points @ np.swapaxes(points, 1, 2)]))

    def given(self, values: Array) -> "Moments":
        """Return the moments after regressing on values (n, D), which are NaN where unknown."""
        known = ~np.isnan(values)
        variances = np.einsum("nii->ni", self.covariance)
        gram = _within(self.covariance, known, 1e-12 * variances + 1e-30)
        slopes = np.linalg.solve(gram, self.covariance * known[..., None]).mT
        mean = self.mean + (slopes @ np.where(known, values - self.mean, 0)[..., None])[..., 0]
        left = np.eye(values.shape[1]) - slopes
        covariance = left @ self.covariance @ left.mT
        np.einsum("nii->ni", covariance)[...] += 1e-12 * variances  # against rounding
        return Moments(mean, covariance)


def _within(covariance: Array, kept: Array, added: Array) -> Array:
    """Return the covariance of the `kept` (n, D) plus variances, and the identity elsewhere."""
    result = np.where(kept[:, None] & kept[..., None], covariance, 0)
    np.einsum("nii->ni", result)[...] += np.where(kept, added, 1)
    return result


class Proposal:
    """The Gaussian of the `hidden` outputs (n, D), with further variances, beside `like`."""

    def __init__(self, moments: Moments, hidden: Array, variances: Array, like: Array) -> None:
        added = variances + 1e-10 * np.einsum("nii->ni", moments.covariance) + 1e-14
        cholesky = _WIDENING * np.linalg.cholesky(_within(moments.covariance, hidden, added))
        log_widths = np.log(np.einsum("nii->ni", cholesky) * np.sqrt(2 * np.pi))
        # The hidden outputs get the points' first coordinates, which are the most even.
        order = np.argsort(~hidden, axis=1, kind="stable")[:, None]
        arrays = (
            moments.mean[..., None],
            np.take_along_axis(cholesky, order, axis=2),
            np.linalg.inv(cholesky) * hidden[..., None],
            (log_widths * hidden).sum(axis=1, keepdims=True),
            np.take_along_axis(hidden[:, None], order, axis=2).astype(np.float64),
        )
        placed = (np.asarray(array, like=like) for array in arrays)
        self._mean, self._factor, self._whitening, self._log_norm, self._used = placed

    def draw(self, normal: Array) -> tuple[Array, Array]:
        """Return points (D, n, M) for standard normal ones (D, M), and their log density."""
        points = self._factor @ normal
        points += self._mean
        squares = (self._used @ np.square(normal))[:, 0]
        return np.swapaxes(points, 0, 1), -0.5 * squares - self._log_norm

    def log_density(self, u: Array) -> Array:
        """Return that of points (D, n, M), as (n, M)."""
        white = self._whitening @ (np.swapaxes(u, 0, 1) - self._mean)
        white *= white
        return -0.5 * white.sum(axis=1) - self._log_norm
