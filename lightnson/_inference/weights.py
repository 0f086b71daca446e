"""Weighted particles for some rows, on the host or on a device."""

from typing import NamedTuple

import numpy as np

from lightnson._base.cloud import resample
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend


class Particles(NamedTuple):
    """Draws from p(z | given) for n rows. The last three fields are on the host."""

    z: Array  # (D, n, M)
    weights: Array  # (n, M), with a sum of 1 in each row
    log_evidence: Array  # (n,) log p(given)
    effective_size: Array  # (n,) 1 / Σ w², or what stands for it after resampling
    counts: Array  # (n,) how many of the M places each row uses; the others have no weight

    def take(self, rows: Array) -> "Particles":
        """Return some of the rows in their order, with only the places that they use."""
        if len(rows) == len(self.weights) and self.counts.max() == self.z.shape[2]:
            return self
        placed = np.asarray(rows, like=self.z)
        size = int(self.counts[rows].max(initial=1))
        on_host = self.log_evidence[rows], self.effective_size[rows], self.counts[rows]
        z = self.z.take(placed, axis=1)
        z = z if size == z.shape[2] else z[..., :size].copy()
        return Particles(z, self.weights[placed, :size], *on_host)

    def widened(self, size: int) -> "Particles":
        """Return them with so many places in each row."""
        z = np.empty((*self.z.shape[:2], size), self.z.dtype, like=self.z)
        weights = np.empty(z.shape[1:], np.float64, like=z)
        z[..., : self.z.shape[2]] = self.z
        weights[:, : self.z.shape[2]] = self.weights
        weights[:, self.z.shape[2] :] = 0
        return self._replace(z=z, weights=weights)

    def put(self, rows: Array, other: "Particles") -> None:
        """Replace some of the rows."""
        placed = np.asarray(rows, like=self.z)
        size = other.z.shape[2]
        self.z[:, placed, :size] = other.z
        self.weights[placed, :size] = other.weights
        self.weights[placed, size:] = 0
        self.log_evidence[rows] = other.log_evidence
        self.effective_size[rows] = other.effective_size
        self.counts[rows] = other.counts

    def resampled(self, size: int, offset: float) -> Array:
        """Return `size` points of equal weight for each row, (D, n, size)."""
        return gather(self.z, resample(self.weights, size, offset))


def weigh(backend: Backend, z: Array, log_weights: Array) -> Particles:
    """Normalise importance weights (n, M). Their mean before that estimates the evidence."""
    peak = log_weights.max(axis=1, keepdims=True).astype(np.float64)
    weights = np.exp(log_weights - peak)
    mass = weights.sum(axis=1)
    weights /= mass[:, None]
    log_evidence = peak[:, 0] + np.log(mass / weights.shape[1])
    log_evidence, size = backend.to_host([log_evidence, 1 / np.square(weights).sum(axis=1)])
    return Particles(z, weights, log_evidence, size, np.full(len(size), z.shape[2]))


def equally_weighted(z: Array, log_evidence: Array, effective_size: Array) -> Particles:
    """Return particles for points that have been resampled."""
    weights = np.empty(z.shape[1:], np.float64, like=z)
    weights[...] = 1 / z.shape[2]
    return Particles(z, weights, log_evidence, effective_size, np.full(z.shape[1], z.shape[2]))


def gather(z: Array, chosen: Array) -> Array:
    """Return the points (D, n, size) of z (D, n, M) that are chosen (n, size) in each row."""
    places = chosen + z.shape[2] * np.arange(len(chosen), like=chosen)[:, None]
    return z.reshape(len(z), -1).take(places, axis=1)
