"""The part of the search for a mode that chooses among cells and classes."""

from collections.abc import Sequence

import numpy as np

from lightnson._columns.outputs import Outputs
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .cloud import Cloud
from .components import Component
from .modes import user_density

_ROUNDS = 4
_CANDIDATES = 64  # values of one output that are tried
_PATTERNS = 8


def improved(
    backend: Backend,
    components: Sequence[Component],
    outputs: Outputs,
    cloud: Cloud,
    z: Array,
    free: Array,
) -> Array:
    """Let each `free` output with cells in turn take its best value among the cloud's.

    z (D, starts) and the result are points of one row.
    """
    movable = [j for j, domain in enumerate(outputs.domains) if domain.has_cells and free[j]]
    options = {j: np.unique(cloud.thinned(_CANDIDATES, along=cloud.values[j])[j]) for j in movable}
    lanes = np.arange(z.shape[1])
    for _ in range(_ROUNDS):
        before = z
        for j in movable:
            points = np.repeat(z[..., None], 1 + len(options[j]), axis=2)
            points[j, :, 1:] = options[j]
            density = user_density(backend, components, outputs, points.reshape(len(z), 1, -1))
            z = points[:, lanes, density.reshape(len(lanes), -1).argmax(axis=1)]
        if np.array_equal(z, before):
            break
    return np.unique(z, axis=1) if movable else z


def commonest(outputs: Outputs, cloud: Cloud, asked: Array) -> Array:
    """Return a point (D, patterns) for each of the commonest patterns of the `asked` cells."""
    values = cloud.values.astype(np.float64)
    cells = [j for j in np.flatnonzero(asked) if outputs.domains[j].has_cells]
    if not cells:
        return values[:, :0]
    patterns = [np.where(outputs.domains[j].width(values[j]) > 0, values[j], np.inf) for j in cells]
    _, first, which = np.unique(patterns, axis=1, return_index=True, return_inverse=True)
    masses = np.bincount(which.ravel(), cloud.weights)
    return values[:, first[np.argsort(-masses, kind="stable")[:_PATTERNS]]]
