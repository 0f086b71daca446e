"""Weighted points, and their summaries."""

from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array


class Cloud(NamedTuple):
    """M weighted points that stand for a row's distribution over D outputs.

    It may hold many rows along a first axis, and lie on a device. The summaries then have that
    axis too, and stay there.
    """

    values: Array  # (D, M), or (rows, D, M)
    weights: Array | None  # (M,) or (rows, M), with a sum of 1; or None where they are equal
    effective_size: Array | float  # the number of equal points that would be as precise
    ordered: bool = False  # whether each output was sorted alone, so that only marginals are left

    def weights_for(self, values: Array) -> Array:
        """Return the weights, with the axes of values (..., M) that begin with any rows'."""
        assert self.weights is not None
        *rows, size = self.weights.shape
        return self.weights.reshape(*rows, *[1] * (len(values.shape) - len(rows) - 1), size)

    def average(self, values: Array) -> Array:
        """Return the weighted mean of values (..., M), which have one entry for each point."""
        if self.weights is None:
            return values.mean(axis=-1)
        if len(values.shape) > len(self.weights.shape) > 1:
            return (values @ self.weights[..., None])[..., 0]
        if len(self.weights.shape) > 1:
            return (values * self.weights).sum(axis=-1)
        return values @ self.weights

    def thinned(self, size: int, along: Array | None = None) -> Array:
        """Return `size` points of equal weight, evenly spread `along` some values (..., M).

        By default those are the first output's.
        """
        order = np.argsort(
            self.values[..., 0, :] if along is None else along, axis=-1, kind="stable"
        )
        if self.weights is None:
            weights = np.asarray(np.ones(order.shape), like=order)
        else:
            weights = np.take_along_axis(self.weights, order, axis=-1)
        chosen = np.take_along_axis(order, resample(weights, size, 0.5), axis=-1)
        return np.take_along_axis(self.values, chosen[..., None, :], axis=-1)

    def sorted(self) -> "Cloud":
        """Return a cloud of equal weights with each output sorted alone."""
        if self.ordered:
            return self
        return self._replace(values=np.sort(self.values, axis=-1), ordered=True)

    def mean(self) -> Array:
        """Return each output's weighted mean, (D,). One that was given comes back exactly."""
        mean = self.average(self.values)
        first = self.values[..., 0]
        constant = (first == self.values[..., -1]) & (np.abs(mean - first) <= 1e-12 * np.abs(first))
        return np.where(constant, first, mean)

    def centred(self) -> Array:
        """Return the points less their mean."""
        return self.values - self.mean()[..., None]

    def covariance(self) -> Array:
        """Return the covariance Σ_m w_m (y_m - mean)(y_m - mean)ᵀ, (D, D)."""
        centred = self.centred()
        even = 1 / centred.shape[-1]
        centred *= np.sqrt(even if self.weights is None else self.weights_for(centred))
        return centred @ np.swapaxes(centred, -1, -2)

    def quantile(self, levels: Array) -> Array:
        """Return each output's quantiles (levels, D), by linear interpolation between points.

        Each row may have levels of its own.
        """
        levels = np.asarray(levels, like=self.values)[..., None, :]
        if self.weights is None:
            ordered = self.sorted().values
            places = levels * ordered.shape[-1] - 0.5
            return np.swapaxes(_interpolate(ordered, None, places), -1, -2)
        order, ascending = self._in_order()
        counts = [(ascending <= levels[..., i, None]).sum(axis=-1) for i in range(levels.shape[-1])]
        low = np.concatenate([count[..., None] for count in counts], axis=-1) - 1
        low = np.clip(low, 0, order.shape[-1] - 2)
        below, above = (np.take_along_axis(ascending, low + i, axis=-1) for i in (0, 1))
        places = low + np.clip((levels - below) / np.maximum(above - below, 1e-300), 0, 1)
        return np.swapaxes(_interpolate(self.values, order, places), -1, -2)

    def _in_order(self) -> tuple[Array, Array]:
        """Return the order of each output's points, and their `levels` in that order."""
        order = np.argsort(self.values, axis=-1)
        if self.weights is None:
            return order, _even_levels(order)
        weights = np.take_along_axis(self.weights_for(order), order, axis=-1)
        ascending = np.cumsum(weights, axis=-1)
        weights /= 2
        ascending -= weights
        return order, ascending

    def levels(self) -> Array:
        """Return the marginal CDF at each point (D, M), counting half of the point's own weight."""
        order, ascending = self._in_order()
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


def _interpolate(values: Array, order: Array | None, places: Array) -> Array:
    """Return the values (..., M) at fractional places of their `order`, or else as they stand."""
    last = values.shape[-1] - 1
    places = np.broadcast_to(np.clip(places, 0, last), (*values.shape[:-1], places.shape[-1]))
    low = places.astype(int)
    neighbours = [low, np.minimum(low + 1, last)]
    if order is not None:
        neighbours = [np.take_along_axis(order, index, axis=-1) for index in neighbours]
    below, above = (np.take_along_axis(values, index, axis=-1) for index in neighbours)
    return below + (above - below) * (places - low)


def resample(weights: Array, size: int, offset: float) -> Array:
    """Return indices (..., size) in proportion to weights (..., M), by systematic resampling."""
    count = weights.shape[-1]
    cumulative = np.cumsum(weights, axis=-1).reshape(-1, count)
    # How many of the new points come from each old one, or from one before it. In whole numbers
    # all the rows can be searched at once, and none changes another's rounding.
    reached = np.floor(cumulative * (size / cumulative[:, -1:]) + (1 - offset))
    reached = np.fmax(np.fmin(reached, size), 0).astype(np.int64)
    reached[(cumulative >= cumulative[:, -1:]) | np.isnan(cumulative)] = size
    rows = np.arange(len(reached), like=reached)[:, None]
    wanted = np.arange(len(reached) * size, like=reached)
    found = np.searchsorted((reached + size * rows).ravel(), wanted, side="right")
    return (found.reshape(-1, size) - count * rows).reshape(*weights.shape[:-1], size)
