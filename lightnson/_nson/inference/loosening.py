"""Let methods that move points on the real line serve outputs of every kind, on the host.

A point u in a cell stands for that cell's value, and has the cell's probability over its width as
its density. Beyond the walls, the limits and the width of an open cell, its density is 0.
"""

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.domains import PLAIN

from .components import Component


def confined(component: Component, hidden: Array) -> list[int]:
    """Return the outputs that are `hidden` (D, n) in some row, and cannot take just any value."""
    special = np.array([domain.kind != PLAIN for domain in component.layout.domains])
    return np.flatnonzero((hidden & (special[:, None] | component.ranged)).any(axis=1)).tolist()


def loosen(component: Component, z: Array, hidden: Array, uniform: Array) -> Array:
    """Return points u for z (D, n, M), with the hidden outputs spread over their cells.

    `uniform` has numbers in [0, 1) for each output.
    """
    special = confined(component, hidden)
    u = z.astype(np.float64) if special else z
    for j in special:
        u[j] += hidden[j, :, None] * component.layout.domains[j].width(u[j]) * (uniform[j] - 0.5)
    return u


def settle_one(component: Component, u: Array, j: int) -> tuple[Array, Array]:
    """Return the values of output j's points (n, M), and what to add to their log density."""
    domain = component.layout.domains[j]
    value = domain.snap(u)
    width = domain.width(value)
    inside = np.abs(u - value) <= width / 2
    if component.limits is not None:
        low, high = component.limits[j, ..., None]
        inside &= (low <= value) & (value <= high)
    return value, np.where(inside, -np.log(np.where(width > 0, width, 1)), -np.inf)


def settle(component: Component, u: Array, hidden: Array) -> tuple[Array, Array | float]:
    """Undo `loosen`. Return a new z, and what to add to its log density (n, M) for that of u."""
    z = u.astype(component.layout.dtype, order="C")
    total: Array | float = 0.0
    for j in confined(component, hidden):
        value, term = settle_one(component, u[j], j)
        z[j, hidden[j]] = value[hidden[j]]
        total += np.where(hidden[j, :, None], term, 0)
    return z, total
