"""The particle engine: one row's posterior as a cloud of points, and summaries of a cloud."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ..backends.families import Array
from ..backends.protocol import Backend
from .components import Component, ancestry, fill, log_density, mix, random_noise
from .evidence import Particles, infer, resample
from .points import PointSet

_LEAST_PER_COMPONENT = 512


class Cloud(NamedTuple):
    """Weighted points."""

    values: Array  # (D, M)
    weights: Array | None  # (M,) with a sum of 1, or None where they are equal
    effective_size: float
    ordered: bool = False  # whether each output was sorted alone, so that only marginals are left

    def average(self, values: Array) -> Array:
        """Return the mean over the last axis."""
        return values.mean(axis=-1) if self.weights is None else values @ self.weights

    def thinned(self, size: int, along: int = 0) -> Array:
        """Return `size` points of equal weight, (D, size), evenly spread along one output."""
        order = np.argsort(self.values[along], kind="stable")
        weights = np.ones(len(order)) if self.weights is None else self.weights
        return self.values[:, order[resample(weights[order], size, 0.5)]]

    def mean(self) -> Array:
        """Return (D,). Measured from the first point, so a given output comes back exactly."""
        return self.values[:, 0] + self.average(self.values - self.values[:, :1])

    def centred(self) -> Array:
        """Return the points less their mean."""
        return self.values - self.mean()[:, None]

    def covariance(self) -> Array:
        """Return (D, D)."""
        centred = self.centred()
        centred *= np.sqrt(1 / centred.shape[1] if self.weights is None else self.weights)
        return centred @ centred.T

    def quantile(self, levels: Array) -> Array:
        """Return (levels, D)."""
        size = self.values.shape[1]
        if self.weights is None:
            ordered = self.values if self.ordered else np.sort(self.values, axis=1)
            place = np.clip(levels * size - 0.5, 0, size - 1)
            low = place.astype(int)
            below, above = ordered[:, low], ordered[:, np.minimum(low + 1, size - 1)]
            return (below + (above - below) * (place - low)).T
        columns = zip(self.levels(), self.values, np.argsort(self.values, axis=1), strict=True)
        return np.array([np.interp(levels, cdf[o], values[o]) for cdf, values, o in columns]).T

    def levels(self) -> Array:
        """Return the marginal CDF at each point, (D, M)."""
        size = self.values.shape[1]
        order = np.argsort(self.values, axis=1)
        weights = (np.full(size, 1 / size) if self.weights is None else self.weights)[order]
        levels = np.empty(order.shape)
        np.put_along_axis(levels, order, np.cumsum(weights, axis=1) - weights / 2, axis=1)
        return levels

    def box(self, level: float, free: Array) -> Array:
        """Return (2, D): equal tails, such that the `free` outputs hold `level` at once."""
        levels = self.levels()[free]
        depth = np.minimum(levels, 1 - levels).min(axis=0, initial=0.5)
        tail = self._replace(values=depth[None]).quantile(np.array([1 - level]))[0, 0]
        return self.quantile(np.array([tail, 1 - tail]))


class ParticleEngine(NamedTuple):
    """Makes clouds in the model's units. `size` is a power of two."""

    backend: Backend
    points: PointSet
    size: int

    def cloud(self, components: Sequence[Component], given: Array) -> Cloud:
        """Return one row's cloud, given (D,) with NaN for the outputs that are not."""
        if np.isnan(given).all():
            return Cloud(self.prior(components)[:, 0], None, self.size)
        found, shares, _, size = self.weighted(components, given, move=True)
        weights = [share * p.weights for share, p in zip(shares, found, strict=True)]
        return Cloud(np.hstack([p.z[:, 0] for p in found]), np.concatenate(weights), size)

    def prior(self, components: Sequence[Component]) -> Array:
        """Return points of equal weight (D, n, M) for rows with no evidence."""
        ends = np.round(np.cumsum([0, *(c.weight for c in components)]) * self.size).astype(int)
        parts = []
        for (layout, theta, _), (a, b) in zip(components, itertools.pairwise(ends), strict=True):
            shape = self.points.n_outputs, theta.offset.shape[1], b - a
            parts.append(np.full(shape, np.nan, layout.dtype))
            noise = self.points.noise(layout, self.size, a, b)
            self.backend.sample(layout, theta, parts[-1], noise, range(len(layout.nodes)))
        return np.concatenate(parts, axis=2)

    def weighted(
        self, components: Sequence[Component], given: Array, move: bool
    ) -> tuple[list[Particles], Array, float, float]:
        """Return the components' particles and new weights, log p(given), and effective size."""
        each = max(2 * self.size >> (len(components) - 1).bit_length(), _LEAST_PER_COMPONENT)
        found = [infer(self.backend, c, given, self.points, each, move) for c in components]
        log_shares = np.array([particles.log_evidence for particles in found])
        shares = np.exp(log_shares - log_shares.max()) * [c.weight for c in components]
        log_evidence = float(log_shares.max() + np.log(shares.sum()))
        shares /= shares.sum()
        return found, shares, log_evidence, 1 / (shares**2 @ [1 / p.effective_size for p in found])

    def log_density(
        self,
        components: Sequence[Component],
        z: Array,
        report: Callable[[float], object],
        by_output: bool = False,
    ) -> Array:
        """Return log p(z) for z (D, n, M), with NaNs integrated out.

        `report` is told the effective size of each estimate. With `by_output`, results for
        different patterns are summed from the same terms, so their differences are exact.
        """
        known = ~np.isnan(z)
        if known.all() and not by_output:
            return log_density(self.backend, components, z)
        parts, hard = [], np.zeros(z.shape[1:], bool)
        for component in components:
            # Where no given output depends on a missing one, any filling gives the exact answer.
            noise = random_noise(
                component.layout, (len(z), 1, z.shape[2]), np.random.default_rng(0)
            )
            parts.append(fill(self.backend, component, z.copy(), noise).sum(axis=0, dtype=float))
            hard |= (ancestry(component.layout, known) != known).any(axis=0)
        result = mix(parts, components)

        def estimate(place: Array) -> None:
            row, point = place
            alone = [component.take(slice(row, row + 1)) for component in components]
            *_, result[row, point], size = self.weighted(alone, z[:, row, point], move=False)
            report(size)

        self.backend.map(estimate, np.argwhere(hard))
        return result
