"""A node's parameters as the paper writes them: weights, centres and bandwidth matrices."""

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.layout import LOG_LIMIT

from .components import Component


def joint_kernels(component: Component, index: int) -> tuple[Array, Array, Array]:
    """Return w (n, N), μ (n, N, m) and B (n, N, m, m) over a node's parents and outputs."""
    layout, theta, _ = component
    node = layout.nodes[index]
    rows = layout.rows[index]

    def get(where: Array) -> Array:
        return layout.values(theta, where).T.astype(np.float64)

    def width(where: Array) -> Array:
        return np.exp(np.clip(get(where), -LOG_LIMIT, LOG_LIMIT))

    logits = get(rows.logit)
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    unframe = np.tril(np.linalg.inv(node.frame))
    scale = width(rows.log_scale)[:, None]
    shift = get(rows.shift) + theta.offset[rows.dims].T
    centres = (shift[:, None] + scale * get(rows.centre)) @ unframe.T
    # d = spread @ u, by forward substitution along the links.
    spread = width(rows.log_bandwidth)[..., None] * np.eye(len(unframe))
    for j, first in enumerate(node.first_link):
        spread[..., j, :] += np.einsum("nki,nkil->nkl", get(rows.slope[j]), spread[..., first:j, :])
    bandwidths = unframe @ (scale[..., None] * spread)
    return weights / weights.sum(axis=1, keepdims=True), centres, bandwidths
