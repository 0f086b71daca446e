"""Held-out rows, for early stopping and for weighing members."""

from collections.abc import Iterator

import numpy as np

from .._member import Member
from .._posterior.components import Component
from .._posterior.particles import ParticleEngine
from .._posterior.points import PointSet
from ..backends import threads
from ..backends.families import Array
from ..backends.protocol import Backend
from .data import Block, Rows

_OUTLIER_GAP = 30.0  # nats an output below the median, beyond which a term is compressed
_ROWS_AT_ONCE = 512
_PARTICLES = 256


class Validation:
    """Rows in the model's units, with one fixed spreading of rounded values."""

    def __init__(self, data: Rows, block: Block, rng: "np.random.Generator") -> None:
        z, log_slope = data.outputs.forward(data.outputs.spread(block.y, rng))
        self.x, self.z = block.x, z.astype(data.dtype)
        self.weights = block.weights / block.weights.sum()
        self.log_jacobian = float(log_slope.sum(axis=0) @ self.weights)

    def _chunks(self, backend: Backend, member: Member) -> Iterator[tuple[Component, Array]]:
        for start in range(0, len(self.x), _ROWS_AT_ONCE):
            threads.checkpoint()
            rows = slice(start, start + _ROWS_AT_ONCE)
            component = Component(member.layout, member.theta(backend, self.x[rows]), 1.0)
            yield component, np.ascontiguousarray(self.z[:, rows, None])

    def seen(self, member: Member) -> Array:
        """Return (nodes, n): where a node was observed together with its parents."""
        missing = np.isnan(self.z)
        if not missing.any():
            return np.ones((len(member.layout.nodes), len(self.x)), bool)
        return np.array([~missing[[*a, *b]].any(axis=0) for a, b in member.structure])

    def score(self, backend: Backend, member: Member) -> float:
        """Return the mean log density of the `seen` nodes, which needs no integral.

        Terms far below the rest count by their logarithm, or one outlier would decide alone.
        """
        parts = [backend.log_prob(*c[:2], z)[..., 0] for c, z in self._chunks(backend, member)]
        terms = np.fmax(np.concatenate(parts, axis=1, dtype=np.float64), -1e30)
        seen = self.seen(member)
        floor = np.median(terms[seen] if seen.any() else 0) - _OUTLIER_GAP * len(self.z) / len(
            terms
        )
        terms = np.maximum(terms, floor) - np.log1p(np.maximum(floor - terms, 0))
        return float((terms * seen).sum(axis=0) @ self.weights) + self.log_jacobian

    def log_density(self, backend: Backend, member: Member) -> Array:
        """Return each row's log density, with missing outputs integrated out."""
        engine = ParticleEngine(backend, PointSet(len(self.z), 0), _PARTICLES)
        chunks = self._chunks(backend, member)
        return np.concatenate(
            [engine.log_density([c], z, lambda size: None)[:, 0] for c, z in chunks]
        )
