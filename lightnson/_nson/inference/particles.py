"""The particle engine: one row's posterior as a cloud of points."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend, Noise

from .annealing import anneal, is_surprising
from .cloud import Cloud
from .components import Component, at_row, depends_on_hidden, fill, log_density, mix, random_noise
from .evidence import Particles, infer
from .far_points import with_far_points
from .points import PointSet

_LEAST_PER_COMPONENT = 512  # particles, since each component's evidence sets its new weight
_ANNEALED_ONE_IN = 4  # of the particles, since each is then evaluated some hundred times
_LEAST_ANNEALED = 2048  # particles, so that hundreds of lines of descent survive the resampling
# With more hidden outputs there are fewer particles, as each output costs a move in every step.
_FEW_HIDDEN = 16


def _shares(components: Sequence[Component], found: Sequence[Particles]) -> tuple[Array, float]:
    """Return the components' weights after the evidence, and log p(given)."""
    log_shares = np.array([particles.log_evidence for particles in found])
    shares = np.exp(log_shares - log_shares.max()) * [c.weight for c in components]
    return shares / shares.sum(), float(log_shares.max() + np.log(shares.sum()))


class ParticleEngine(NamedTuple):
    """Makes clouds in the model's units. `size` is a power of two."""

    backend: Backend
    points: PointSet
    size: int

    def cloud(self, components: Sequence[Component], given: Array) -> Cloud:
        """Return one row's cloud, given (D,) with NaN for the outputs that are not."""
        if np.isnan(given).all() and not components[0].ranged.any():
            noises, _ = self.prior_noise(components)
            (z,) = self.backend.to_host([self.prior(components, noises)])
            return Cloud(z[:, 0], None, self.size)
        found, shares, _, size = self.weighted(components, given, move=True)
        weights = [share * p.weights for share, p in zip(shares, found, strict=True)]
        return Cloud(np.hstack([p.z[:, 0] for p in found]), np.concatenate(weights), size)

    def prior_noise(
        self, components: Sequence[Component], far: bool = False
    ) -> tuple[list[Noise], Array | None]:
        """Share the points out among the components by their weights, on the device.

        With `far`, they reach into the far tails, and come with weights.
        """
        ends = np.round(np.cumsum([0, *(c.weight for c in components)]) * self.size).astype(int)
        noises = [
            self.points.noise(component.layout, self.size, start, stop)
            for component, (start, stop) in zip(components, itertools.pairwise(ends), strict=True)
        ]
        weights = None
        if far:
            extended = [
                with_far_points(noise, component.layout.family, self.points.seed)
                for noise, component in zip(noises, components, strict=True)
            ]
            noises = [noise for noise, _ in extended]
            weights = self.backend.to_device(np.concatenate([w for _, w in extended]) / self.size)
        return [Noise(*placed) for placed in self.backend.upload(noises)], weights

    def prior(self, components: Sequence[Component], noises: Sequence[Noise]) -> Array:
        """Return the points (D, n, M) for rows with no evidence, on the device."""
        first = components[0]
        shape = self.points.n_outputs, first.theta.offset.shape[1]
        size = sum(noise.picks.shape[2] for noise in noises)
        z = self.backend.empty((*shape, size), first.layout.dtype)
        start = 0
        for (layout, theta, *_), noise in zip(components, noises, strict=True):
            count = noise.picks.shape[2]
            part = self.backend.full((*shape, count), np.nan, layout.dtype)
            self.backend.sample(layout, theta, part, noise, range(len(layout.nodes)))
            z[..., start : start + count] = part  # CuPy's `concatenate` would upload their places
            start += count
        return z

    def weighted(
        self, components: Sequence[Component], given: Array, move: bool
    ) -> tuple[list[Particles], Array, float, float]:
        """Return the components' particles and new weights, log p(given), and effective size."""
        # Twice the points are shared out, such that each component's number is a power of two.
        halvings = (len(components) - 1).bit_length()
        each = max((2 * self.size) >> halvings, _LEAST_PER_COMPONENT)
        found = [infer(self.backend, c, given, self.points, each, move) for c in components]
        shares, log_evidence = _shares(components, found)
        # If the likeliest component finds the evidence ordinary, it outweighs any mode missed.
        best = int(shares.argmax())
        if is_surprising(self.backend, components[best], given, self.points, found[best]):
            halvings = max(int(np.isnan(given).sum()) // _FEW_HIDDEN, 1).bit_length() - 1
            each = max(each // _ANNEALED_ONE_IN, _LEAST_ANNEALED >> halvings)
            found = [
                anneal(self.backend, c, given, self.points, each, particles, move)
                for c, particles in zip(components, found, strict=True)
            ]
            shares, log_evidence = _shares(components, found)
        effective_size = 1 / (shares**2 @ [1 / particles.effective_size for particles in found])
        return found, shares, log_evidence, effective_size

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
        informed = known | components[0].ranged[..., None]
        parts = []
        needs_particles = np.zeros(z.shape[1:], bool)
        for component in components:
            # Where no given output depends on a missing one, any filling gives the exact answer.
            noise = random_noise(component.layout, z[:, :1].shape, np.random.default_rng(0))
            parts.append(fill(self.backend, component, z.copy(), noise).sum(axis=0, dtype=float))
            needs_particles |= depends_on_hidden(component.layout, known, informed)
        result = mix(parts, components)

        def estimate(place: Array) -> None:
            row, point = place
            alone = at_row(components, row)
            _, _, log_evidence, effective_size = self.weighted(alone, z[:, row, point], move=False)
            result[row, point] = log_evidence
            report(effective_size)

        self.backend.map(estimate, np.argwhere(needs_particles))
        return result
