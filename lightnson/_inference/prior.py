"""Points for rows with no evidence. What they are wanted for decides how they are drawn."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend, Noise

from .components import Component
from .points import PointSet, with_far_points


def _control_weights(innovations: Array) -> Array:
    """Return weights (n, M) under which the innovations (D, n, M) have about their true mean, 0.

    An average with them is the regression estimate with those control variates. Innovations are
    uncorrelated, so each has its own slope, and no system is solved. Where the points miss a rare
    class, an innovation is constant and would take all the weight. A ridge, which hardly touches
    the others, holds what all of them take below a half.
    """
    by_row = np.swapaxes(innovations, 0, 1)
    means = by_row.mean(axis=2)
    with np.errstate(over="ignore"):  # such an innovation gets no slope
        ridge = 2 * len(innovations) * means * means + 1e-30
        slopes = means / ((by_row * by_row).mean(axis=2) + ridge)
    weights = 1 - (slopes[:, None] @ by_row)[:, 0].astype(np.float64)
    weights /= weights.sum(axis=1)[:, None]
    return weights


class Prior(NamedTuple):
    """Draws any rows of some components from the same noise, which lies on the device."""

    backend: Backend
    noises: Sequence[Noise]  # for each component, (D, 1, its points)
    far_weights: Array | None = None

    @classmethod
    def of(
        cls,
        backend: Backend,
        points: PointSet,
        components: Sequence[Component],
        size: int,
        far: bool = False,
    ) -> "Prior":
        """Share points out among the components by weight. `far` adds as many in the tails."""
        sums = itertools.accumulate((c.weight for c in components), initial=0.0)
        stretches = itertools.pairwise(round(total * size) for total in sums)
        pairs = zip(components, stretches, strict=True)
        noises = [points.noise(c.layout, size, *stretch) for c, stretch in pairs]
        weights = None
        if far:
            extended = [
                with_far_points(noise, component.layout.family, points.seed)
                for noise, component in zip(noises, components, strict=True)
            ]
            noises = [noise for noise, _ in extended]
            weights = backend.to_device(np.concatenate([w for _, w in extended]) / size)
        return cls(backend, [Noise(*own) for own in backend.upload(noises)], weights)

    @property
    def size(self) -> int:
        """The points in a row."""
        return sum(noise.picks.shape[2] for noise in self.noises)

    def _joined(self, parts: Sequence[Array]) -> Array:
        """Join the components' arrays along their last axes."""
        whole = self.backend.empty((*parts[0].shape[:-1], self.size), parts[0].dtype)
        start = 0
        for part in parts:  # CuPy's `concatenate` would upload their places
            whole[..., start : start + part.shape[-1]] = part
            start += part.shape[-1]
        return whole

    def _drawn(
        self, components: Sequence[Component], with_innovations: bool = False
    ) -> list[tuple[Component, Array, Array]]:
        """Return each component that has points, with those (D, n, M) and any innovations."""
        found = []
        for component, noise in zip(components, self.noises, strict=True):
            layout, theta, *_ = component
            if count := noise.picks.shape[2]:
                shape = len(layout.domains), theta.offset.shape[1], count
                z = self.backend.full(shape, np.nan, layout.dtype)
                own = self.backend.empty(shape, layout.dtype) if with_innovations else None
                self.backend.sample(
                    layout, theta, z, noise, range(len(layout.nodes)), None, None, own
                )
                found.append((component, z, own))
        return found

    def joint(self, components: Sequence[Component]) -> tuple[Array, Array | None]:
        """Return points (D, n, M), and the weights (M,) that far ones need."""
        return self._joined([z for _, z, _ in self._drawn(components)]), self.far_weights

    def marginal(self, components: Sequence[Component]) -> tuple[Array, None]:
        """Return points with each output sorted alone."""
        z, _ = self.joint(components)
        z.sort(axis=2)
        return z, None

    def controlled(self, components: Sequence[Component]) -> tuple[Array, Array]:
        """Return points, and weights (n, M) that serve only for means, and make them precise."""
        _, parts, innovations = zip(*self._drawn(components, True), strict=True)
        return self._joined(parts), _control_weights(self._joined(innovations))

    def probed(
        self, components: Sequence[Component], ranks: Array, count: int
    ) -> tuple[Array, Array]:
        """Return each output's draws (D, n, ranks) of some ranks.

        Also return every point's conditional CDFs (D, n, count, M) at the first of them.
        """
        drawn = self._drawn(components)
        z = self._joined([own for _, own, _ in drawn])
        z.sort(axis=2)
        chosen = z.take(ranks, axis=2)
        probes = chosen[..., :count].copy()
        cdfs = [self.backend.cdf(c.layout, c.theta, own, probes) for c, own, _ in drawn]
        return chosen, self._joined(cdfs)
