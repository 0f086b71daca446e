"""Weighted points, and their summaries."""

from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array

from .evidence import resample


class Cloud(NamedTuple):
    """M weighted points that stand for a row's distribution over D outputs.

    It may hold many rows along a first axis, and lie on a device. The summaries then have that
    axis too, and stay there. Of such a cloud with weights, only the moments can be asked.
    """

    values: Array  # (D, M), or (rows, D, M)
    weights: Array | None  # (M,) with a sum of 1, or None where they are equal
    effective_size: float  # the number of equal points that would be as precise
    ordered: bool = False  # whether each output was sorted alone, so that only marginals are left

    def average(self, values: Array) -> Array:
        """Return the weighted mean of values (..., M), which have one entry for each point."""
        return values.mean(axis=-1) if self.weights is None else values @ self.weights

    def thinned(self, size: int, along: int = 0) -> Array:
        """Return `size` points of equal weight, (D, size), evenly spread along one output."""
        order = np.argsort(self.values[along], kind="stable")
        weights = np.ones(len(order)) if self.weights is None else self.weights
        return self.values[:, order[resample(weights[order], size, 0.5)]]

    def sorted(self) -> "Cloud":
        """Return a cloud of equal weights with each output sorted alone."""
        if self.ordered:
            return self
        return self._replace(values=np.sort(self.values, axis=-1), ordered=True)

    def mean(self) -> Array:
        """Return each output's weighted mean, (D,)."""
        # Measured from the first point, an output that was given comes back exactly.
        return self.values[..., 0] + self.average(self.values - self.values[..., :1])

    def centred(self) -> Array:
        """Return the points less their mean."""
        return self.values - self.mean()[..., None]

    def covariance(self) -> Array:
        """Return the covariance Σ_m w_m (y_m - mean)(y_m - mean)ᵀ, (D, D)."""
        centred = self.centred()
        centred *= np.sqrt(1 / centred.shape[-1] if self.weights is None else self.weights)
        return centred @ np.swapaxes(centred, -1, -2)

    def quantile(self, levels: Array) -> Array:
        """Return each output's quantiles (levels, D), by linear interpolation between points.

        Each row may have levels of its own.
        """
        if self.weights is None:
            ordered = self.sorted().values
            levels = np.asarray(levels, like=ordered)
            return np.swapaxes(_interpolate(ordered, levels[..., None, :]), -1, -2)
        orders = np.argsort(self.values, axis=1)
        quantiles = [
            np.interp(levels, cdf[order], values[order])
            for cdf, values, order in zip(self.levels(), self.values, orders, strict=True)
        ]
        return np.array(quantiles).T

    def levels(self) -> Array:
        """Return the marginal CDF at each point (D, M), counting half of the point's own weight."""
        order = np.argsort(self.values, axis=-1)
        if self.weights is None:
            ascending = _even_levels(order)
        else:
            weights = self.weights[order]
            ascending = np.cumsum(weights, axis=-1) - weights / 2
        levels = np.empty(order.shape, np.float64, like=order)
        np.put_along_axis(levels, order, np.broadcast_to(ascending, order.shape), axis=-1)
        return levels

    def crps(self, y: Array) -> Array:
        """Return each output's E|Y - y| - E|Y - Y'| / 2 over all pairs of points, for y (D,).

        That is twice the mean pinball loss of the points, each as the quantile of its own level.
        """
        if self.weights is None:
            points = self.sorted().values
            levels = _even_levels(points)
        else:
            points = self.values
            levels = self.levels()
        errors = points - np.asarray(y[..., None], like=points)
        return 2 * self.average(errors * ((errors > 0) - levels))

    def box(self, level: float) -> Array:
        """Return the corners (2, D) of a box that holds the mass `level`.

        Every side cuts off the same marginal tail. A point is inside if its depth, the smallest
        tail beyond it in any output that varies, is larger than that.
        """
        levels = self.levels()
        fixed = self.values.min(axis=-1, keepdims=True) == self.values.max(axis=-1, keepdims=True)
        depth = np.where(fixed, 0.5, np.minimum(levels, 1 - levels)).min(axis=-2, keepdims=True)
        tail = self._replace(values=depth).quantile(np.array([1 - level]))[..., 0]
        return self.quantile(np.concatenate([tail, 1 - tail], axis=-1))


def _even_levels(points: Array) -> Array:
    """Return the levels (M,) of sorted points (..., M) of equal weight."""
    size = points.shape[-1]
    return (np.arange(size, like=points) + 0.5) / size


def _interpolate(ordered: Array, levels: Array) -> Array:
    """Return the quantiles (..., levels) of sorted points (..., M) of equal weight."""
    size = ordered.shape[-1]
    place = np.clip(levels * size - 0.5, 0, size - 1)
    place = np.broadcast_to(place, (*ordered.shape[:-1], levels.shape[-1]))
    low = place.astype(int)
    below = np.take_along_axis(ordered, low, axis=-1)
    above = np.take_along_axis(ordered, np.minimum(low + 1, size - 1), axis=-1)
    return below + (above - below) * (place - low)
