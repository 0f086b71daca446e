"""The posterior of some rows, as a mixture of graphs with known parameters."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.layout import LOG_LIMIT, Layout, Theta
from lightnson.backends.protocol import Backend, Noise

# The rows in a chunk of a query. The BLAS rounds a row differently in batches of different sizes,
# and a particle near the edge between two kernels would show it. So it gets padded chunks.
BATCH = 32


class Component(NamedTuple):
    """One graph of the mixture, with its parameters θ for some rows."""

    layout: Layout
    theta: Theta
    weight: float
    limits: Array | None = None  # (D, 2, n): evidence that hidden outputs lie in these ranges

    def take(self, rows: Array | slice) -> "Component":
        """Return the component for some of its rows."""
        limits = None if self.limits is None else np.ascontiguousarray(self.limits[..., rows])
        return Component(self.layout, self.theta.take(rows), self.weight, limits)

    @property
    def ranged(self) -> Array:
        """Which outputs have limits, (D, n)."""
        return ranged(self.limits, (len(self.layout.domains), self.theta.offset.shape[1]))


def ranged(limits: Array | None, shape: tuple[int, ...]) -> Array:
    """Return which outputs (D, n) have limits."""
    return np.zeros(shape, bool) if limits is None else np.isfinite(limits).any(axis=1)


def at_row(components: Sequence[Component], row: int) -> list[Component]:
    """Return the components of one row."""
    return [component.take(slice(row, row + 1)) for component in components]


def to_host(backend: Backend, components: Sequence[Component]) -> list[Component]:
    """Return components with their parameters on the host."""
    return [c._replace(theta=Theta(*backend.to_host(c.theta))) for c in components]


def fill(
    backend: Backend, component: Component, z: Array, noise: Noise, nodes: range | None = None
) -> Array:
    """Draw the NaNs of z (D, n, M) in place. Return each given value's conditional log density.

    A drawn value gets the log probability of its limits. Outputs of other nodes get nothing.
    """
    layout, theta, _, limits = component
    terms = np.empty(z.shape, z.dtype, like=z)
    backend.sample(layout, theta, z, noise, nodes or range(len(layout.nodes)), terms, limits)
    return terms


def range_terms(backend: Backend, component: Component, z: Array, noise: Noise) -> Array | float:
    """Return the sum (n, M) of those terms that `fill` would give complete z for its limits."""
    total: Array | float = 0.0
    for output in np.flatnonzero(component.ranged.any(axis=1)).tolist():
        hidden = z.copy()
        hidden[output] = np.nan
        node = component.layout.node_of[output]
        term = fill(backend, component, hidden, noise, range(node, node + 1))[output]
        total += np.where(component.ranged[output, :, None], term, 0)
    return total


def random_noise(layout: Layout, shape: tuple[int, ...], rng: "np.random.Generator") -> Noise:
    """Return independent noise for draws of this shape."""
    picks = rng.random(shape, layout.dtype)
    return Noise(picks, layout.family.draw(rng, shape).astype(layout.dtype))


def mix(log_densities: Sequence[Array], components: Sequence[Component]) -> Array:
    """Return the log density of the mixture, from those of its components."""
    log_weights = np.log([component.weight for component in components])
    weighted = [
        density + weight for density, weight in zip(log_densities, log_weights, strict=True)
    ]
    return np.logaddexp.reduce(weighted, axis=0) - np.logaddexp.reduce(log_weights)


def log_density(backend: Backend, components: Sequence[Component], z: Array) -> Array:
    """Return log p(z) in float64, for complete z (D, n, M)."""
    terms = (backend.log_prob(c.layout, c.theta, z) for c in components)
    return mix([nodes.sum(axis=0, dtype=np.float64) for nodes in terms], components)


def ancestry(layout: Layout, given: Array) -> Array:
    """Return the outputs (D, ...) that are given, or on which a given one's density depends."""
    needed = given.copy()
    for node in reversed(layout.nodes):
        needed_from_here = np.zeros_like(needed[0])
        for output in reversed(node.outputs):
            needed_from_here = needed_from_here | needed[output]
            needed[output] = needed_from_here
        needed[list(node.parents)] |= needed_from_here
    return needed


def depends_on_hidden(layout: Layout, known: Array, informed: Array) -> Array:
    """Return where (...) some output that is `informed` depends on one that is not `known`.

    Both are (D, ...). The informed outputs are the known ones, and those with limits.
    """
    found = np.zeros_like(informed[0])
    for node in layout.nodes:
        hidden = ~known[list(node.parents)].all(axis=0)
        for output in node.outputs:
            found = found | (hidden & informed[output])
            hidden = hidden | ~known[output]
    return found


def leaves(layout: Layout) -> Array:
    """Return the outputs (D,) on which no other depends."""
    needed = [j for node in layout.nodes for j in node.parents + node.outputs[:-1]]
    return ~np.isin(np.arange(len(layout.domains)), needed)


def frame_gradient(layout: Layout, offset_gradient: Array) -> Array:
    """Turn the gradient with respect to the offsets (V, n) into that with respect to z (D, n)."""
    gradient = np.zeros((len(layout.node_of), offset_gradient.shape[1]))
    for node, rows in zip(layout.nodes, layout.rows, strict=True):
        gradient[[*node.parents, *node.outputs]] -= node.frame.T @ offset_gradient[rows.dims]
    return gradient


def joint_kernels(component: Component, index: int) -> tuple[Array, Array, Array]:
    """Return w (n, N), μ (n, N, m) and B (n, N, m, m) over a node's parents and outputs."""
    layout, theta, *_ = component
    node = layout.nodes[index]
    rows = layout.rows[index]

    def values(where: Array) -> Array:
        return layout.values(theta, where).T.astype(np.float64)

    def from_log(where: Array) -> Array:
        return np.exp(np.clip(values(where), -LOG_LIMIT, LOG_LIMIT))

    logits = values(rows.logit)
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    inverse_frame = np.tril(np.linalg.inv(node.frame))
    scale = from_log(rows.log_scale)[:, None]
    shift = values(rows.shift) + theta.offset[rows.dims].T
    centres = (shift[:, None] + scale * values(rows.centre)) @ inverse_frame.T
    # An offset from the centre is spread @ u. Its rows follow by substitution along the links.
    spread = from_log(rows.log_bandwidth)[..., None] * np.eye(len(inverse_frame))
    for j, first in enumerate(node.first_link):
        slopes = values(rows.slope[j])
        spread[..., j, :] += np.einsum("nki,nkil->nkl", slopes, spread[..., first:j, :])
    bandwidths = inverse_frame @ (scale[..., None] * spread)
    return weights / weights.sum(axis=1, keepdims=True), centres, bandwidths
