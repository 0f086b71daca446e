"""Let methods that move points on the real line serve outputs of every kind.

A point u in a cell stands for that cell's value, and has the cell's probability over its width as
its density. Beyond the walls, the limits and the width of an open cell, its density is 0.
"""

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.domains import PLAIN

from .components import Component


def confined(component: Component, outputs: Array) -> list[int]:
    """Return those of the marked outputs (D,) that cannot take just any value."""
    special = [domain.kind != PLAIN for domain in component.layout.domains]
    return np.flatnonzero(outputs & (special | component.ranged.any(axis=1))).tolist()


def loosen(component: Component, z: Array, outputs: list[int], rng: "np.random.Generator") -> Array:
    """Return points u for z (D, n, M), with these outputs spread over their cells."""
    u = z.astype(np.float64)
    for j in outputs:
        u[j] = component.layout.domains[j].loosen(u[j], rng)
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


def settle(component: Component, u: Array, outputs: list[int]) -> tuple[Array, Array]:
    """Undo `loosen`. Return z, and what to add to its log density (n, M) to get that of u."""
    z = u.astype(component.layout.dtype, order="C")
    total = np.zeros(u.shape[1:])
    for j in outputs:
        z[j], term = settle_one(component, u[j], j)
        total += term
    return z, total
