"""A node's parameters as the paper writes them: weights, centres and bandwidth matrices."""

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.layout import LOG_LIMIT

from .components import Component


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
