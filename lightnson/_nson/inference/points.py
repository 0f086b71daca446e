"""The fixed quasi-random points behind every summary."""

import threading
from collections import OrderedDict

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.families import FAMILIES
from lightnson.backends.layout import Layout
from lightnson.backends.protocol import Noise

_CACHE_BYTES = 1 << 27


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

    def _uniform(self, size: int) -> Array:
        """Return points in the unit cube (2 D, size), where `size` is a power of two."""
        from scipy.stats import qmc

        with self._lock:
            if size not in self._cache:
                points = qmc.Sobol(2 * self.n_outputs, rng=self.seed).random(size).T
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
