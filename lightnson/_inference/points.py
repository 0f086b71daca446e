"""The fixed quasi-random points behind the particles, and further ones in the far tails.

A variance lies partly where no ordinary point does. A far point is an ordinary one with one
output's draw moved far out. Both kinds together are weighted as one sample from their mixture
(Veach's balance heuristic), so ordinary draws keep a weight of 1.
"""

import math
import threading
from collections import OrderedDict
from functools import cached_property

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.families import FAMILIES, Family
from lightnson.backends.layout import Layout
from lightnson.backends.protocol import Noise

_CACHE_BYTES = 1 << 27
_MOST_MULTIPLIERS = 400  # that are tried
_COORDINATE_WEIGHT = 0.3  # a lower one cares more for pairs of coordinates, and less for triples

# The mass beyond a far draw is log-uniform between these.
_NEAREST = 3e-3
_FARTHEST = 1e-8


class PointSet:
    """Scrambled Sobol points, two coordinates for each output, made when first needed."""

    def __init__(self, n_outputs: int, seed: int) -> None:
        self.n_outputs = n_outputs
        self.seed = seed
        self._cache: OrderedDict[object, tuple[Array, ...]] = OrderedDict()
        self._lock = threading.RLock()

    def _cached_bytes(self) -> int:
        return sum(array.nbytes for entry in self._cache.values() for array in entry)

    def _keep(self, key: object, arrays: tuple[Array, ...]) -> None:
        """Cache these arrays, and drop the oldest others that no longer fit."""
        self._cache[key] = arrays
        while len(self._cache) > 1 and self._cached_bytes() > _CACHE_BYTES:
            self._cache.popitem(last=False)

    def _made(self, size: int) -> Array:
        from scipy.stats import qmc

        return qmc.Sobol(2 * self.n_outputs, rng=self.seed).random(size).T

    @cached_property
    def lattice(self) -> "PointSet":
        """Points of the same seed that suit small sizes."""
        return _Lattice(self.n_outputs, self.seed)

    def _uniform(self, size: int) -> Array:
        """Return points in the unit cube (2 D, size). Sobol's need a power of two."""
        with self._lock:
            if size not in self._cache:
                points = self._made(size)
                # Each goes to the middle of its stratum: one that fell far out in a heavy
                # tail would else dominate a variance.
                self._keep(size, ((np.floor(points * size) + 0.5) / size,))
            return self._cache[size][0]

    def gaussian(self, size: int) -> Array:
        """Return standard normal points (D, size)."""
        key = "gaussian", size
        with self._lock:
            if key not in self._cache:
                uniform = self._uniform(size)[: self.n_outputs]
                self._keep(key, (FAMILIES["gaussian"].quantile(uniform),))
            return self._cache[key][0]

    def noise(self, layout: Layout, size: int, start: int = 0, stop: int | None = None) -> Noise:
        """Return the noise (D, 1, M) of a stretch of `size` points, for this graph."""
        key = layout, size, start, stop
        with self._lock:
            if key not in self._cache:
                # The first outputs get Sobol's first coordinates, which are the most even.
                place = np.argsort([output for node in layout.nodes for output in node.outputs])
                uniform = self._uniform(size)[:, None, start:stop]
                picks = uniform[2 * place]  # they choose each output's kernel
                draws = layout.family.quantile(uniform[2 * place + 1])
                parts = (np.ascontiguousarray(part, layout.dtype) for part in (picks, draws))
                self._keep(key, tuple(parts))
            return Noise(*self._cache[key])


class _Lattice(PointSet):
    """A shifted rank-1 lattice. It spares the first answer the second that SciPy's Sobol takes.

    Each coordinate's multiplier is the one that is most even beside those before it, by Korobov's
    criterion. The points' own order counts as a first coordinate, since it chooses the component.
    """

    def _made(self, size: int) -> Array:
        steps = np.arange(size)
        multipliers = np.flatnonzero(np.gcd(steps[: size // 2 + 1], size) == 1)
        multipliers = multipliers[:: math.ceil(len(multipliers) / _MOST_MULTIPLIERS)]
        candidates = multipliers[:, None] * steps % size / size
        unevenness = 1 + _COORDINATE_WEIGHT * (6 * candidates * (candidates - 1) + 1)
        chosen = [0]
        product = unevenness[0]
        for _ in range(2 * self.n_outputs):
            # Rounding must not decide between mirror images, or machines would differ.
            chosen.append(int((unevenness @ product / product.sum()).round(12).argmin()))
            product = product * unevenness[chosen[-1]]
            product /= product.max()
        shifts = np.random.default_rng(self.seed).random((2 * self.n_outputs, 1))
        return (candidates[chosen[1:]] + shifts) % 1


def with_far_points(noise: Noise, family: Family, seed: int) -> tuple[Noise, Array]:
    """Return noise (D, 1, M) with as many far points after it, and weights (2 M,) that sum to M."""
    n_outputs, _, count = noise.draws.shape
    if not count:
        return noise, np.empty(0)
    turns = np.random.default_rng(seed).permutation(count)
    log_range = math.log(_NEAREST / _FARTHEST)
    masses = _NEAREST * np.exp(-log_range * (turns + 0.5) / count)
    sides = 1 - 2 * (turns // n_outputs % 2)
    far = noise.draws.copy()
    far[turns % n_outputs, 0, np.arange(count)] = sides * family.quantile(masses)

    picks = np.concatenate([noise.picks, noise.picks], axis=2)
    draws = np.concatenate([noise.draws, far], axis=2)
    beyond = family.cdf(-np.abs(draws[:, 0], dtype=np.float64))
    # How much likelier each draw is as a far one than as an ordinary one.
    ratios = (beyond < _NEAREST) / (2 * log_range * np.maximum(beyond, _FARTHEST))
    weights = 1 / (1 + ratios.mean(axis=0))
    return Noise(picks, draws), weights * count / weights.sum()
