"""Weighted particles for some rows of one graph, given some outputs of each.

Three methods are tried, the cheapest first, until one has enough effective particles:

1. Draw the hidden outputs from their parents, and weigh by the given ones' density.
2. Add as many draws from a Gaussian that has seen the evidence, and weigh all of them against
   both proposals. This copes with tight coupling, and the first half keeps the other modes.
3. Sequential Monte Carlo, which takes the evidence in node by node, followed by moves.

`annealing.py` takes over where the evidence lies beyond the reach of all three.

The particles lie where θ does. All rows use the same random numbers, so none depends on its batch.
The Gaussian has all D dimensions in every row, so rows with different patterns go in one batch.
Those that are not hidden have unit variance and no correlation. Its small matrices are factored
on the host.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .components import Component, ancestry, fill, range_terms
from .moves import Chains, confined, loosen, settle
from .points import PointSet
from .weights import Particles, equally_weighted, weigh

_WIDENING = 1.1  # since a proposal that is too narrow gives wild weights

_PLENTY = 512  # effective particles; resampling these would add more noise than moves remove
_ROUNDS_OF_MOVES = 6
# The first two methods are good enough if one particle in so many is effective.
_ENOUGH_FROM_PARENTS = 3
_ENOUGH_WITH_GAUSSIAN = 8
# The effective particles that a covariance needs: so many, and so many more for each dimension.
_LEAST_FOR_MOMENTS = 20
_MORE_PER_DIMENSION = 10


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


class Evidence:
    """One graph for n rows, with what is `given` (D, n) of them and NaN for the rest."""

    def __init__(
        self, backend: Backend, component: Component, given: Array, points: PointSet, size: int
    ) -> None:
        self.backend = backend
        self.component = component
        self.points = points
        self.size = size
        self.given = given
        self.known = ~np.isnan(given)
        self.informed = self.known | component.ranged
        self.noise = points.noise(component.layout, size)

    @cached_property
    def needed(self) -> Array:
        """The outputs (D, n) on which the evidence's density depends."""
        return ancestry(self.component.layout, self.informed)

    def take(self, rows: Array) -> "Evidence":
        """Return the problem of some of the rows."""
        component = self.component.take(rows)
        return Evidence(self.backend, component, self.given[:, rows], self.points, self.size)

    def place(self, array: Array) -> Array:
        """Return a host array beside θ."""
        return np.asarray(array, like=self.component.theta.offset)

    def repeated(self, values: Array) -> Array:
        """Return a copy of values (D, n) for each particle, (D, n, M)."""
        z = np.empty((*values.shape, self.size), values.dtype, like=self.component.theta.offset)
        z[...] = self.place(values[..., None])
        return z

    def prior(self) -> Array:
        """Return points (D, n, M) that have seen none of the evidence but its limits."""
        z = self.repeated(np.full_like(self.given, np.nan))
        layout, theta, _, limits = self.component
        self.backend.sample(layout, theta, z, self.noise, range(len(layout.nodes)), None, limits)
        return z

    def from_parents(self) -> Particles:
        """Draw the hidden outputs from their parents, and weigh by the evidence (method 1)."""
        z = self.repeated(self.given)
        return weigh(self.backend, z, fill(self.backend, self.component, z, self.noise).sum(axis=0))

    def _proposal(self, first: Particles, hidden: Array) -> Proposal:
        """Return a Gaussian for the hidden outputs (D, n), given the evidence."""
        d, n = hidden.shape
        moments = Moments(np.empty((n, d)), np.empty((n, d, d)))
        enough = first.effective_size >= _LEAST_FOR_MOMENTS + _MORE_PER_DIMENSION * hidden.sum(0)
        if enough.any():
            found = Moments.of(self.backend, *first.take(np.flatnonzero(enough))[:2])
            moments.mean[enough], moments.covariance[enough] = found
        if not enough.all():  # so regress the hidden outputs on the given ones in the prior
            rest = self.take(np.flatnonzero(~enough))
            even = self.place(np.full((1, self.size), 1 / self.size))
            found = Moments.of(self.backend, rest.prior(), even).given(rest.given.T)
            moments.mean[~enough], moments.covariance[~enough] = found
        widths = np.zeros((n, d))
        for j in confined(self.component, hidden):
            cells = self.component.layout.domains[j].width(first.z[j, hidden[j]])
            widths[hidden[j], j] = np.vecdot(cells, first.weights[hidden[j]])
        return Proposal(moments, hidden.T, widths**2 / 12, first.z)  # as of a point in its cell

    def _against_both(self, u: Array, hidden: Array, gaussian: Array) -> tuple[Array, Array]:
        """Return z for loosened points, and its log weights against both proposals' mean."""
        z, in_cells = settle(self.component, u, hidden)
        terms = fill(self.backend, self.component, z, self.noise)
        in_ranges = range_terms(self.backend, self.component, z, self.noise)
        masks = self.place(np.stack([hidden.T, self.known.T], axis=1).astype(terms.dtype))
        sums = (masks @ np.swapaxes(terms, 0, 1)).astype(np.float64)
        from_parents = sums[:, 0] + in_cells - in_ranges
        proposal = np.logaddexp(from_parents, gaussian) - np.log(2)
        return z, sums[:, 1] + in_ranges + (from_parents - proposal)

    def with_gaussian(self, first: Particles) -> Particles:
        """Add as many Gaussian draws, and weigh all against both proposals (method 2)."""
        hidden = self.needed & ~self.known
        proposal = self._proposal(first, hidden)
        uniform = np.random.default_rng(self.points.seed).random(self.size + len(hidden))
        windows = np.lib.stride_tricks.sliding_window_view(uniform, self.size)
        u = loosen(self.component, first.z, hidden, windows)
        old, old_weights = self._against_both(u, hidden, proposal.log_density(u))
        u, gaussian = proposal.draw(self.place(self.points.gaussian(self.size)))
        u = np.where(self.place(hidden[..., None]), u, self.place(self.given[..., None]))
        new, new_weights = self._against_both(u, hidden, gaussian)
        z = np.concatenate([old, new], axis=2)
        return weigh(self.backend, z, np.concatenate([old_weights, new_weights], axis=1))

    def sequential(self) -> Particles:
        """Take the evidence in node by node, and resample as the weights grow uneven (method 3)."""
        layout, theta, _, limits = self.component
        rng = np.random.default_rng(self.points.seed)
        offsets = rng.random(len(layout.nodes))
        z = self.repeated(self.given)
        terms = self.repeated(np.zeros_like(self.given))
        log_weights = terms[0].astype(np.float64)
        log_evidence, variance = np.zeros((2, z.shape[1]))
        informed = np.array(
            [self.informed[list(node.outputs)].any(axis=0) for node in layout.nodes]
        )
        for i, node in enumerate(layout.nodes):
            self.backend.sample(layout, theta, z, self.noise, range(i, i + 1), terms, limits)
            if not informed[i].any():
                continue
            for output in node.outputs:
                log_weights += terms[output]
            step = weigh(self.backend, z, log_weights)
            uneven = step.effective_size < self.size / 2
            rows = np.flatnonzero(informed[i] & (uneven | ~informed[i + 1 :].any(axis=0)))
            if len(rows):
                log_evidence[rows] += step.log_evidence[rows]
                variance[rows] += 1 / step.effective_size[rows] - 1 / self.size
                placed = self.place(rows)
                z[:, placed] = step.take(rows).resampled(self.size, offsets[i])
                log_weights[placed] = 0
        # The effective size is that of plain weights with the same variance of the evidence.
        return equally_weighted(z, log_evidence, 1 / (variance + 1 / self.size))

    def _weak(self, found: Particles) -> Array:
        return found.effective_size < min(self.size / _ENOUGH_WITH_GAUSSIAN, _PLENTY)

    def infer(self) -> Particles:
        """Return each row's particles from the first method that is good enough, before moves."""
        return self.improved(self.from_parents())

    def improved(self, found: Particles, wanted: Array | bool = True) -> Particles:
        """Go on from the first method, in those `wanted` rows (n,) where it is not good enough."""
        rows = np.flatnonzero((found.effective_size < self.size / _ENOUGH_FROM_PARENTS) & wanted)
        if len(rows):
            second = self.take(rows).with_gaussian(found.take(rows))
            found = found.widened(2 * self.size)
            better = np.flatnonzero(np.isfinite(second.log_evidence))
            found.put(rows[better], second.take(better))
        rows = np.flatnonzero(self._weak(found) & (self.informed.sum(axis=0) > 1) & wanted)
        if len(rows):
            third = self.take(rows).sequential()
            better = np.flatnonzero(third.effective_size > found.effective_size[rows])
            found.put(rows[better], third.take(better))
        return found

    def moved(self, particles: Particles) -> Particles:
        """Resample, and spread the copies out again. That does not change the evidence."""
        rng = np.random.default_rng([self.points.seed, 1])
        z = particles.resampled(self.size, rng.random())
        chains = Chains(self.backend, self.component, self.known, self.needed)
        terms = chains.terms(z)
        for _ in range(_ROUNDS_OF_MOVES):
            threads.checkpoint()
            chains.sweep(z, terms, rng)
            chains.leap(z, terms, rng)
        z = np.where(self.place(self.needed[..., None]), z, np.nan)
        fill(self.backend, self.component, z, self.noise)
        return equally_weighted(z, particles.log_evidence, particles.effective_size)

    def move_weak(self, found: Particles, wanted: Array) -> None:
        """Move, in place, the particles of those `wanted` rows (n,) that have too few."""
        rows = np.flatnonzero(self._weak(found) & wanted)
        if len(rows):
            found.put(rows, self.take(rows).moved(found.take(rows)))
