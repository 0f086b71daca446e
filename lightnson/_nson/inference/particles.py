"""The particle engine: one row's posterior as a cloud of points."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .cloud import Cloud
from .components import Component, ancestry, at_row, fill, log_density, mix, random_noise
from .evidence import Particles, infer
from .points import PointSet

_LEAST_PER_COMPONENT = 512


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
        parts = []
        hard = np.zeros(z.shape[1:], bool)
        for component in components:
            # Where no given output depends on a missing one, any filling gives the exact answer.
            noise = random_noise(component.layout, z[:, :1].shape, np.random.default_rng(0))
            parts.append(fill(self.backend, component, z.copy(), noise).sum(axis=0, dtype=float))
            hard |= (ancestry(component.layout, known) != known).any(axis=0)
        result = mix(parts, components)

        def estimate(place: Array) -> None:
            row, point = place
            alone = at_row(components, row)
            *_, result[row, point], size = self.weighted(alone, z[:, row, point], move=False)
            report(size)

        self.backend.map(estimate, np.argwhere(hard))
        return result
