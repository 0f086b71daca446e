"""Metropolis moves on hidden outputs. Each leaves p(hidden | given, x) as it is."""

from collections.abc import Sequence

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.layout import LOG_LIMIT
from lightnson.backends.protocol import Backend

from .components import Component, fill, random_noise


def _accepted(log_ratio: Array, rng: "np.random.Generator") -> Array:
    return log_ratio > -rng.standard_exponential(log_ratio.shape)


def redraw(
    backend: Backend, component: Component, z: Array, hidden: Array, rng: "np.random.Generator"
) -> None:
    """Propose all hidden outputs afresh from their parents. This is the move that changes mode."""
    noise = random_noise(component.layout, z.shape, rng)
    before = np.where(hidden, 0, fill(backend, component, z, noise)).sum(axis=0)
    proposal = np.where(hidden, np.nan, z)
    after = fill(backend, component, proposal, noise).sum(axis=0)
    np.copyto(z, proposal, where=_accepted(after - before, rng))


def sweep(
    backend: Backend,
    component: Component,
    z: Array,
    hidden: Array,
    nodes: Sequence[int],
    rng: "np.random.Generator",
) -> None:
    """Let each hidden output of z (D, n, M) take one random step, under these nodes' density.

    Steps are about as long as the linear part of the model allows that output to vary when all
    the others are held, times a random factor, since the kernels differ in width.
    """
    layout = component.layout
    theta = component.theta
    precision = np.zeros((*z.shape[:2], 1))
    involved: list[list[int]] = [[] for _ in z]
    for i, index in enumerate(nodes):
        node = layout.nodes[index]
        p = len(layout.nodes[index].parents)
        log_scale = layout.values(theta, layout.rows[index].log_scale[p:])
        log_scale = np.clip(log_scale, -LOG_LIMIT, LOG_LIMIT)
        outputs = [*node.parents, *node.outputs]
        precision[outputs, :, 0] += node.frame[p:].T ** 2 @ np.exp(-2 * log_scale)
        for output in outputs:
            involved[output].append(i)

    terms = backend.log_prob(layout, theta, z, nodes)
    for j in np.flatnonzero(hidden.any(axis=(1, 2))):
        length = np.exp(rng.uniform(-2.5, 1.5, z.shape[1:])) / np.sqrt(precision[j])
        before = z[j].copy()
        z[j] += hidden[j] * length * rng.standard_normal(z.shape[1:])
        changed = backend.log_prob(layout, theta, z, [nodes[i] for i in involved[j]])
        accepted = _accepted((changed - terms[involved[j]]).sum(axis=0), rng)
        np.copyto(z[j], before, where=~accepted)
        terms[involved[j]] = np.where(accepted, changed, terms[involved[j]])


def leap(
    backend: Backend,
    component: Component,
    z: Array,
    n_hidden: int,
    nodes: Sequence[int],
    rng: "np.random.Generator",
) -> None:
    """Move each particle of one row by the difference of two others (ter Braak's move).

    This follows ridges, along which `sweep` crawls. Given outputs differ by zero, and stay.
    """
    size = z.shape[2]
    length = np.exp(rng.uniform(-2, 0, size)) * 1.7 / np.sqrt(n_hidden)
    difference = z[..., rng.permutation(size)] - z[..., rng.permutation(size)]
    proposal = np.ascontiguousarray(z + length * difference, z.dtype)
    after, before = (
        backend.log_prob(component.layout, component.theta, points, nodes)
        for points in (proposal, z)
    )
    np.copyto(z, proposal, where=_accepted((after - before).sum(axis=0), rng))
