"""The derivative of -log Z by a spring's offsets and stiffnesses, with no table of all its pairs.

The energy is a sum over the axes. So for each axis it is enough to know the joint marginal of the
two variables' coordinates along it.
"""

import numpy as np
from scipy.special import logsumexp

from lightnson._factor_graphs.kernels import beliefs
from lightnson._factor_graphs.kernels.flat import (
    AXIS_LENGTH,
    HEADER_LENGTH,
    N_AXES,
    OFFSET,
    STIFFNESS,
)
from lightnson._factor_graphs.kernels.vectors import UNDERFLOW
from lightnson.backends.arrays import Array


def _soft_product(a: Array, b: Array) -> Array:
    """Return -log Σ exp(-a[i, k] - b[k, j]) over k."""
    least_a = a.min(axis=1, keepdims=True)
    least_b = b.min(axis=0, keepdims=True)
    floor = least_a + least_b
    with np.errstate(all="ignore"):
        sums = np.exp(least_a - a) @ np.exp(least_b - b)
        result = np.where(floor < np.inf, floor - np.log(sums), np.inf)
        rows, columns = np.nonzero(sums < UNDERFLOW)
        if len(rows):
            result[rows, columns] = -logsumexp(-a[rows] - b.T[columns], axis=1)
    return result


def _gaps(size: int, offset: float, cyclic: bool) -> Array:
    """Return b - a - offset for all coordinates a and b."""
    gaps = np.arange(size) - np.arange(size)[:, None] - offset
    return gaps - size * np.rint(gaps / size) if cyclic else gaps


def add_spring_derivative(state: beliefs.State, f: int, importance: Array, out: Array) -> None:
    """Add spring f's derivative to `out`, which is like `Flat.values`, after propagation."""
    flat = state.flat
    header = flat.start[f]
    first = header + HEADER_LENGTH
    records = slice(first, first + AXIS_LENGTH * int(flat.values[header + N_AXES]))
    axes = flat.values[records].reshape(-1, AXIS_LENGTH)
    gaps = [_gaps(int(size), offset, cyclic) for size, offset, _, cyclic in axes]
    costs = [stiffness * gap**2 for stiffness, gap in zip(axes[:, STIFFNESS], gaps, strict=True)]
    shape = [len(gap) for gap in gaps]
    source, target = (energies.reshape(shape) for energies in beliefs.inputs(state, f))
    derivatives = out[records].reshape(axes.shape)
    for axis, size in enumerate(shape):
        spread = source
        for other in {*range(len(shape))} - {axis}:
            lines = spread.swapaxes(other, -1)
            sent = _soft_product(lines.reshape(-1, shape[other]), costs[other])
            spread = sent.reshape(lines.shape).swapaxes(other, -1)
        a, b = (part.swapaxes(axis, 0).reshape(size, -1) for part in (spread, target))
        energies = _soft_product(a, b.T) + costs[axis]
        joint = np.exp(energies.min() - energies)
        joint *= importance[flat.variable[flat.first_slot[f]]] / joint.sum()
        derivatives[axis, OFFSET] -= 2 * axes[axis, STIFFNESS] * np.vdot(joint, gaps[axis])
        derivatives[axis, STIFFNESS] += np.vdot(joint, gaps[axis] ** 2)
