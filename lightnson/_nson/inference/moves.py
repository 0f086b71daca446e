"""Metropolis moves on hidden outputs. Each leaves p(hidden | given, x) as it is."""

from collections.abc import Sequence

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.layout import LOG_LIMIT
from lightnson.backends.protocol import Backend

from .components import Component, fill, random_noise, range_terms
from .loosening import confined, loosen, settle, settle_one

# The ranges of the log of the random factor on a step's length.
_SWEEP_LOG_FACTORS = -2.5, 1.5
_LEAP_LOG_FACTORS = -2, 0
_LEAP_LENGTH = 1.7  # over √d, it is ter Braak's 2.38 / √(2 d), the best length for a Gaussian


def _accepted(log_ratio: Array, rng: "np.random.Generator") -> Array:
    """Return True with probability min(1, exp(log_ratio)), which is Metropolis's rule."""
    return log_ratio > -rng.standard_exponential(log_ratio.shape)


def redraw(
    backend: Backend, component: Component, z: Array, hidden: Array, rng: "np.random.Generator"
) -> None:
    """Propose all hidden outputs afresh from their parents. This is the move that changes mode."""
    noise = random_noise(component.layout, z.shape, rng)
    before = np.where(hidden, 0, fill(backend, component, z, noise)).sum(axis=0)
    before += range_terms(backend, component, z, noise)
    proposal = np.where(hidden, np.nan, z)
    after = fill(backend, component, proposal, noise).sum(axis=0)
    np.copyto(z, proposal, where=_accepted(after - before, rng))


def _confined_step(
    component: Component, z: Array, j: int, step: Array, rng: "np.random.Generator"
) -> tuple[Array, Array | float]:
    """Return proposals for output j's values (n, M), and Hastings's log correction for them."""
    domain = component.layout.domains[j]
    if domain.n_classes:
        return rng.integers(domain.n_classes, size=z.shape), 0.0
    proposal, after = settle_one(component, domain.loosen(z, rng) + step, j)
    width = domain.width(z)
    return proposal, after + np.log(np.where(width > 0, width, 1))


def sweep(
    backend: Backend,
    component: Component,
    z: Array,
    hidden: Array,
    nodes: Sequence[int],
    rng: "np.random.Generator",
    stretch: float = 1.0,
) -> None:
    """Let each hidden output of z (D, n, M) take one random step, under these nodes' density.

    Steps are about as long as the linear part of the model allows that output to vary when all
    the others are held, times a random factor, since the kernels differ in width. `stretch`
    lengthens them all.
    """
    layout = component.layout
    theta = component.theta
    precision = np.zeros((*z.shape[:2], 1))
    involved: list[list[int]] = [[] for _ in z]  # for each output, the terms that depend on it
    for i, index in enumerate(nodes):
        node = layout.nodes[index]
        n_parents = len(node.parents)
        log_scale = layout.values(theta, layout.rows[index].log_scale[n_parents:])
        log_scale = np.clip(log_scale, -LOG_LIMIT, LOG_LIMIT)
        outputs = [*node.parents, *node.outputs]
        precision[outputs, :, 0] += node.frame[n_parents:].T ** 2 @ np.exp(-2 * log_scale)
        for output in dict.fromkeys(outputs):
            involved[output].append(i)

    terms = backend.log_prob(layout, theta, z, nodes)
    moving = hidden.any(axis=(1, 2))
    special = confined(component, moving)
    for j in np.flatnonzero(moving).tolist():
        length = np.exp(rng.uniform(*_SWEEP_LOG_FACTORS, z.shape[1:])) / np.sqrt(precision[j])
        before = z[j].copy()
        step = stretch * length * rng.standard_normal(z.shape[1:])
        correction: Array | float = 0.0
        if j in special:
            proposal, correction = _confined_step(component, before, j, step, rng)
            np.copyto(z[j], proposal, where=hidden[j], casting="same_kind")
        else:
            z[j] += hidden[j] * step
        changed = backend.log_prob(layout, theta, z, [nodes[i] for i in involved[j]])
        accepted = _accepted((changed - terms[involved[j]]).sum(axis=0) + correction, rng)
        np.copyto(z[j], before, where=~accepted)
        terms[involved[j]] = np.where(accepted, changed, terms[involved[j]])


def leap(
    backend: Backend,
    component: Component,
    z: Array,
    hidden: Array,
    nodes: Sequence[int],
    rng: "np.random.Generator",
) -> None:
    """Move each particle of one row by the difference of two others (ter Braak's move).

    This follows ridges, along which `sweep` crawls. Only the `hidden` outputs (D,) move.
    """
    size = z.shape[2]
    length = np.exp(rng.uniform(*_LEAP_LOG_FACTORS, size)) * _LEAP_LENGTH / np.sqrt(hidden.sum())
    difference = z[..., rng.permutation(size)] - z[..., rng.permutation(size)]
    special = confined(component, hidden)
    u = loosen(component, z, special, rng)
    proposal, correction = settle(
        component, u + hidden[:, None, None] * length * difference, special
    )
    correction -= np.nan_to_num(settle(component, u, special)[1], neginf=0) if special else 0
    after = backend.log_prob(component.layout, component.theta, proposal, nodes)
    before = backend.log_prob(component.layout, component.theta, z, nodes)
    np.copyto(z, proposal, where=_accepted((after - before).sum(axis=0) + correction, rng))
