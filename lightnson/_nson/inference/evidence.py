"""Weighted particles for one row of one graph, given some of its outputs.

Three methods are tried, the cheapest first, until one has enough effective particles:

1. Draw the hidden outputs from their parents, and weigh by the given ones' density.
2. Add as many draws from a Gaussian that has seen the evidence, and weigh all of them against
   both proposals. This copes with tight coupling, and the first half keeps the other modes.
3. Sequential Monte Carlo, which takes the evidence in node by node, followed by moves.

`annealing.py` takes over where the evidence lies beyond the reach of all three.
"""

from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from . import moves
from .components import Component, ancestry, fill, random_noise, range_terms
from .loosening import confined, loosen, settle
from .points import PointSet

_WIDENING = 1.1  # of the Gaussian proposal, since one that is too narrow gives wild weights
_PLENTY = 512  # effective particles; resampling these would add more noise than moves remove
_ROUNDS_OF_MOVES = 3
# The first two methods are good enough if one particle in so many is effective.
_ENOUGH_FROM_PARENTS = 3
_ENOUGH_WITH_GAUSSIAN = 8
# The effective particles that a covariance needs: so many, and so many more for each dimension.
_LEAST_FOR_MOMENTS = 20
_MORE_PER_DIMENSION = 10


class Particles(NamedTuple):
    """Draws from p(z | given)."""

    z: Array  # (D, 1, M)
    weights: Array  # (M,), with a sum of 1
    log_evidence: float  # log p(given)
    effective_size: float  # 1 / Σ w², or what stands for it after resampling


def weigh(z: Array, log_weights: Array) -> Particles:
    """Normalise importance weights. Their mean before that estimates the evidence."""
    peak = log_weights.max()
    weights = np.exp(log_weights - peak)
    mass = weights.sum()
    weights /= mass
    log_evidence = float(peak + np.log(mass / len(weights)))
    return Particles(z, weights, log_evidence, 1 / (weights @ weights))


def resample(weights: Array, size: int, offset: float) -> Array:
    """Return `size` indices, in proportion to the weights, by systematic resampling."""
    cumulative = np.cumsum(weights)
    return np.searchsorted(cumulative, (np.arange(size) + offset) * (cumulative[-1] / size))


class Evidence:
    """One row of one graph, and what is given of it."""

    def __init__(
        self, backend: Backend, component: Component, given: Array, points: PointSet, size: int
    ) -> None:
        self.backend = backend
        self.component = component
        self.points = points
        self.size = size
        self.given = given
        self.known = ~np.isnan(given)
        self.informed = self.known | component.ranged[:, 0]
        self.noise = points.noise(component.layout, size)

    def repeated(self, values: Array) -> Array:
        """Return a copy of values (D,) for each particle, (D, 1, M)."""
        return np.repeat(values[:, None, None], self.size, axis=2)

    def from_parents(self) -> Particles:
        """Draw the hidden outputs from their parents, and weigh by the evidence (method 1)."""
        z = self.repeated(self.given)
        log_weights = fill(self.backend, self.component, z, self.noise).sum(axis=0, dtype=float)[0]
        return weigh(z, log_weights)

    def _gaussian(self, first: Particles, hidden: Array) -> tuple[Array, Array]:
        """Return a mean and a covariance for the hidden outputs, given the evidence."""
        if first.effective_size >= _LEAST_FOR_MOMENTS + _MORE_PER_DIMENSION * hidden.sum():
            points = first.z[hidden, 0].astype(float)
            mean = points @ first.weights
            points -= mean[:, None]
            return mean, (points * first.weights) @ points.T
        # Too few particles count, so regress the hidden outputs on the given ones in the prior.
        prior = self.repeated(np.full_like(self.given, np.nan))
        layout, theta, _, limits = self.component
        self.backend.sample(
            layout, theta, prior, self.noise, range(len(layout.nodes)), None, limits
        )
        mean = prior[:, 0].mean(axis=1, dtype=float)
        known = prior[self.known, 0] - mean[self.known, None]
        points = prior[hidden, 0] - mean[hidden, None]
        gram = known @ known.T
        gram += np.diag(np.diag(gram) * 1e-12 + 1e-30)
        slopes = np.linalg.solve(gram, known @ points.T).T
        points -= slopes @ known
        known_offset = (self.given - mean)[self.known]
        return mean[hidden] + slopes @ known_offset, points @ points.T / self.size

    def with_gaussian(self, first: Particles, hidden: Array) -> Particles:
        """Add Gaussian draws, and weigh all against the two proposals' mean (method 2)."""
        mean, covariance = self._gaussian(first, hidden)
        covariance += np.diag(np.diag(covariance) * 1e-10 + 1e-14)
        special = confined(self.component, hidden)
        widths = np.zeros(len(hidden))
        for j in special:
            widths[j] = self.component.layout.domains[j].width(first.z[j, 0]) @ first.weights
        covariance += np.diag(widths[hidden] ** 2 / 12)  # that of a point within its cell
        cholesky = _WIDENING * np.linalg.cholesky(covariance)
        second = self.repeated(self.given).astype(np.float64)
        second[hidden, 0] = mean[:, None] + cholesky @ self.points.gaussian(len(mean), self.size)
        rng = np.random.default_rng(self.points.seed)
        u = np.concatenate([loosen(self.component, first.z, special, rng), second], axis=2)
        z, (in_cells,) = settle(self.component, u, special)
        points = np.where(
            np.isin(np.flatnonzero(hidden), special)[:, None], u[hidden, 0], z[hidden, 0]
        )
        noise = self.points.noise(self.component.layout, 2 * self.size)
        terms = fill(self.backend, self.component, z, noise)[:, 0]
        in_ranges = np.ravel(range_terms(self.backend, self.component, z, noise))
        from_parents = terms[hidden].sum(axis=0, dtype=float) + in_cells - in_ranges
        white = np.linalg.inv(cholesky) @ (points - mean[:, None])
        log_norm = np.log(np.diag(cholesky) * np.sqrt(2 * np.pi)).sum()
        gaussian = -0.5 * np.einsum("im,im->m", white, white) - log_norm
        proposal = np.logaddexp(from_parents, gaussian) - np.log(2)
        likelihood = terms[self.known].sum(axis=0, dtype=float) + in_ranges
        return weigh(z, likelihood + (from_parents - proposal))

    def sequential(self, rng: "np.random.Generator") -> Particles:
        """Take the evidence in node by node, and resample as the weights grow uneven (method 3)."""
        layout, theta, _, limits = self.component
        z = self.repeated(self.given)
        log_weights = np.zeros(self.size)
        terms = np.zeros_like(z)
        noise = random_noise(layout, z.shape, rng)
        stops = sorted({layout.node_of[j] + 1 for j in np.flatnonzero(self.informed).tolist()})
        log_evidence = variance = 0.0
        for start, stop in zip([0, *stops], stops, strict=False):
            self.backend.sample(layout, theta, z, noise, range(start, stop), terms, limits)
            log_weights += terms[list(layout.nodes[stop - 1].outputs), 0].sum(axis=0)
            step = weigh(z, log_weights)
            if step.effective_size < self.size / 2 or stop == stops[-1]:
                log_evidence += step.log_evidence
                variance += 1 / step.effective_size - 1 / self.size
                z = z.take(resample(step.weights, self.size, rng.random()), axis=2)
                log_weights[:] = 0
        fill(self.backend, self.component, z, noise)
        # The effective size is that of plain weights with the same variance of the evidence.
        equal = np.full(self.size, 1 / self.size)
        return Particles(z, equal, log_evidence, 1 / (variance + 1 / self.size))

    def movable(self, needed: Array) -> tuple[list[int], Array]:
        """Return the nodes of the `needed` outputs (D,), and a mask of their hidden outputs."""
        layout = self.component.layout
        nodes = [i for i, node in enumerate(layout.nodes) if needed[node.outputs[0]]]
        hidden = np.zeros_like(needed)
        hidden[[j for i in nodes for j in layout.nodes[i].outputs if not self.known[j]]] = True
        return nodes, hidden

    def moved(self, particles: Particles, needed: Array, rng: "np.random.Generator") -> Particles:
        """Resample, and spread the copies out again."""
        layout = self.component.layout
        nodes, hidden = self.movable(needed)
        z = particles.z.take(resample(particles.weights, self.size, rng.random()), axis=2)
        for _ in range(_ROUNDS_OF_MOVES):
            moves.sweep(self.backend, self.component, z, hidden[:, None, None], nodes, rng)
            moves.leap(self.backend, self.component, z, hidden, nodes, rng)
        z[~needed] = np.nan
        fill(self.backend, self.component, z, random_noise(layout, z.shape, rng))
        return particles._replace(z=z, weights=np.full(self.size, 1 / self.size))


def infer(
    backend: Backend,
    component: Component,
    given: Array,
    points: PointSet,
    size: int,
    move: bool = True,
) -> Particles:
    """Return about `size` particles for one row, given (D,) with NaN for the hidden outputs.

    Moves do not change the evidence, so `move` can be False where only that is wanted.
    """
    problem = Evidence(backend, component, given, points, size)
    best = problem.from_parents()
    if best.effective_size >= size / _ENOUGH_FROM_PARENTS:
        return best
    needed = ancestry(component.layout, problem.informed)
    second = problem.with_gaussian(best, needed & ~problem.known)
    if np.isfinite(second.log_evidence):
        best = second
    if best.effective_size >= min(size / _ENOUGH_WITH_GAUSSIAN, _PLENTY):
        return best
    rng = np.random.default_rng(points.seed)
    if problem.informed.sum() > 1:
        best = max(best, problem.sequential(rng), key=lambda found: found.effective_size)
    return problem.moved(best, needed, rng) if move else best
