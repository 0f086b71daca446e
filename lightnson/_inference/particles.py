"""The particle engine: the posteriors of some rows as clouds of points."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lightnson._base.cloud import Cloud
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .annealing import anneal, is_surprising
from .components import (
    BATCH,
    Component,
    at_row,
    depends_on_hidden,
    fill,
    log_density,
    mix,
    random_noise,
)
from .evidence import Evidence
from .points import PointSet
from .prior import Prior
from .weights import Particles

_LEAST_PER_COMPONENT = 512  # particles, since each component's evidence sets its new weight
_LEAST_IMPROVED_SHARE = 0.005  # before the evidence, or by its first estimate
_LEAST_MOVED_SHARE = 0.03  # a lighter component's noise hardly shows in an answer
_ANNEALED_ONE_IN = 4  # of the particles, since each is then evaluated some hundred times
_LEAST_ANNEALED = 2048  # particles, so that hundreds of lines of descent survive the resampling
_LIGHT_SHARE = 0.1  # a component that stays below it is annealed with a quarter of those
_LEAST_LIGHT = 128
# With more hidden outputs there are fewer particles, as each output costs a move in every step.
_FEW_HIDDEN = 16


class Weighted(NamedTuple):
    """Each component's particles for some rows, and what the evidence makes of the components."""

    rows: Array  # their places among the rows that were asked
    components: Sequence[Component]
    found: Sequence[Particles]
    shares: Array  # (components, n) their weights after the evidence
    log_evidence: Array  # (n,) log p(given)

    @classmethod
    def of(
        cls, rows: Array, components: Sequence[Component], found: Sequence[Particles]
    ) -> "Weighted":
        """Weigh the components by their evidence."""
        log_shares = np.array([particles.log_evidence for particles in found])
        peak = log_shares.max(axis=0)
        shares = np.exp(log_shares - peak) * [[c.weight] for c in components]
        total = np.cumsum(shares, axis=0)[-1]  # in an order that is the same for a lone row
        return cls(rows, components, found, shares / total, peak + np.log(total))

    def take(self, places: Array) -> "Weighted":
        """Return some of the rows."""
        components = [component.take(places) for component in self.components]
        return Weighted.of(self.rows[places], components, [p.take(places) for p in self.found])

    @property
    def effective_size(self) -> Array:
        """For each row, the number of equal points that would be as precise."""
        return 1 / sum(
            s**2 / p.effective_size for s, p in zip(self.shares, self.found, strict=True)
        )

    def clouds(self, most_cells: int) -> Iterator[tuple[Array, Array, Array]]:
        """Yield a few rows' places, all their particles (D, n, M), and the weights (n, M).

        Rows come together only if they have the same counts, so none depends on its neighbours.
        """
        like = self.found[0].z
        shares = np.asarray(self.shares[..., None], like=like)
        counts = np.array([particles.counts for particles in self.found])
        patterns, kinds = np.unique(counts.T, axis=0, return_inverse=True)
        for kind, pattern in enumerate(patterns.tolist()):
            alike = np.flatnonzero(kinds == kind)
            step = math.ceil(most_cells / (len(like) * sum(pattern)))
            for first in range(0, len(alike), step):
                places = alike[first : first + step]
                rows = np.asarray(places, like=like)
                z = np.empty((len(like), len(places), sum(pattern)), like.dtype, like=like)
                weights = np.empty(z.shape[1:], np.float64, like=like)
                start = 0
                for i, (particles, count) in enumerate(zip(self.found, pattern, strict=True)):
                    own = slice(start, start + count)
                    z[..., own] = particles.z[:, rows, :count]
                    weights[:, own] = shares[i][rows] * particles.weights[rows, :count]
                    start += count
                yield places, z, weights


class ParticleEngine(NamedTuple):
    """Makes clouds in the model's units. For Sobol's points, `size` is a power of two."""

    backend: Backend
    points: PointSet
    size: int

    def clouds(self, components: Sequence[Component], given: Array) -> Iterator[tuple[int, Cloud]]:
        """Yield each row with its cloud, for components on the host and given (D, n)."""
        informed = (~np.isnan(given) | components[0].ranged).any(axis=0)
        if not informed.all():
            prior = self.prior(components)
        for row in np.flatnonzero(~informed).tolist():
            (z,) = self.backend.to_host([prior.joint(at_row(components, row))[0]])
            yield row, Cloud(z[:, 0], None, self.size)
        rows = np.flatnonzero(informed)
        for weighted in self.weighted(
            [c.take(rows) for c in components], given[:, rows], move=True
        ):
            sizes = weighted.effective_size
            for (i,), z, weights in weighted.clouds(most_cells=1):
                yield rows[weighted.rows[i]], Cloud(z[:, 0], weights[0], sizes[i])

    def prior(self, components: Sequence[Component], far: bool = False) -> Prior:
        """Return what draws these components' rows without evidence."""
        return Prior.of(self.backend, self.points, components, self.size, far)

    def _share(self, n_components: int) -> int:
        """Return each component's particles under evidence.

        A light component gets as many as a heavy one, since the evidence may make it heavy.
        """
        least = min(self.size, _LEAST_PER_COMPONENT)
        return max((2 * self.size) >> (n_components - 1).bit_length(), least)

    def weighted(
        self, components: Sequence[Component], given: Array, move: bool, enough: float = 0
    ) -> Iterator[Weighted]:
        """Yield the particles of each row once, a few rows at a time, given (D, n).

        Moves do not change the evidence, so `move` can be False where only that is wanted.
        With `enough`, rows that have fewer effective particles are left out. Without `move`, so
        are then those that need annealing.
        """
        count = self._share(len(components))
        n_outputs, n = given.shape
        n_batches = math.ceil(n * n_outputs * count * len(components) / self.backend.evidence_cells)
        for rows in np.array_split(np.arange(n), min(n_batches, n)) if n else ():
            threads.checkpoint()
            own = components if len(rows) == n else [c.take(rows) for c in components]
            problems = [
                Evidence(self.backend, component, given[:, rows], self.points, count)
                for component in own
            ]
            first = Weighted.of(rows, own, [problem.from_parents() for problem in problems])
            matters = np.maximum(first.shares, [[c.weight] for c in own]) >= _LEAST_IMPROVED_SHARE
            weighted = Weighted.of(
                rows, own, [*map(Evidence.improved, problems, first.found, matters)]
            )
            # If the likeliest component finds the evidence ordinary, it outweighs any mode missed.
            best = weighted.shares.argmax(axis=0)
            surprising = np.zeros(len(rows), bool)
            for i, (problem, found) in enumerate(zip(problems, weighted.found, strict=True)):
                if move:
                    problem.move_weak(found, weighted.shares[i] >= _LEAST_MOVED_SHARE)
                if len(places := np.flatnonzero(best == i)):
                    surprising[places] = is_surprising(problem.take(places), found.take(places))
            is_good = ~surprising & ~(weighted.effective_size < enough)
            if is_good.any():
                yield weighted.take(np.flatnonzero(is_good))
            for place in np.argwhere(surprising & (move or not enough)):
                annealed = self._annealed(weighted.take(place), given[:, rows[place]], move)
                if not annealed.effective_size < enough:
                    yield annealed

    def _annealed(self, row: Weighted, given: Array, move: bool) -> Weighted:
        """Anneal one row. A light component is done again in full if it turns out to be heavy."""
        halvings = max(int(np.isnan(given).sum()) // _FEW_HIDDEN, 1).bit_length() - 1
        least = min(_LEAST_ANNEALED, 2 * self.size) >> halvings
        most = max(self._share(len(row.found)) // _ANNEALED_ONE_IN, least, _LEAST_LIGHT)
        found = list(row.found)
        counts = np.zeros(len(found), int)

        def redo(i: int) -> None:
            problem = Evidence(self.backend, row.components[i], given, self.points, int(counts[i]))
            found[i] = anneal(problem, row.found[i], move)

        result = row
        while True:
            wanted = np.where(
                result.shares[:, 0] < _LIGHT_SHARE, max(most // 4, _LEAST_LIGHT), most
            )
            short = np.flatnonzero(wanted > counts)
            if not len(short):
                return result
            counts[short] = wanted[short]
            self.backend.map(redo, short.tolist())
            result = Weighted.of(row.rows, row.components, found)

    def log_density(
        self,
        components: Sequence[Component],
        z: Array,
        report: Callable[[Array], object],
        by_output: bool = False,
    ) -> Array:
        """Return log p(z) for z (D, n, M), with NaNs integrated out.

        `report` is told the effective sizes of the estimates. With `by_output`, results for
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

        rows, points = np.nonzero(needs_particles)

        def estimate(start: int) -> None:
            own_rows = rows[start : start + BATCH]
            own_points = points[start : start + BATCH]
            own = [component.take(own_rows) for component in components]
            for weighted in self.weighted(own, z[:, own_rows, own_points], move=False):
                result[own_rows[weighted.rows], own_points[weighted.rows]] = weighted.log_evidence
                report(weighted.effective_size)

        self.backend.map(estimate, range(0, len(rows), BATCH))
        return result
