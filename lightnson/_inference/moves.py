"""Markov moves over hidden outputs, whose cells and walls are dequantised for them.

A point u in a cell stands for that cell's value, and has the cell's probability over its width as
its density. Beyond the walls, the limits and the width of an open cell, its density is 0.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lightnson.backends.arrays import Array
from lightnson.backends.domains import PLAIN
from lightnson.backends.layout import LOG_LIMIT
from lightnson.backends.protocol import Backend

from .components import Component, fill, random_noise, range_terms, to_host

# The ranges of the log of the random factor on a step's length.
_SWEEP_LOG_FACTORS = -2.5, 1.5
_LEAP_LOG_FACTORS = -2, 0
_LEAP_LENGTH = 1.7  # over √d, it is ter Braak's 2.38 / √(2 d), the best length for a Gaussian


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
        own = u[j, hidden[j]]
        u[j, hidden[j]] = own + component.layout.domains[j].width(own) * (uniform[j] - 0.5)
    return u


def settle_one(
    component: Component, u: Array, j: int, rows: Array | slice = slice(None)
) -> tuple[Array, Array]:
    """Return the values of output j's points in some rows, and what to add to their log density."""
    domain = component.layout.domains[j]
    value = domain.snap(u)
    width = domain.width(value)
    inside = np.abs(u - value) <= width / 2
    if component.limits is not None:
        low, high = component.limits[j][:, rows, None]
        inside &= (low <= value) & (value <= high)
    return value, np.where(inside, -np.log(np.where(width > 0, width, 1)), -np.inf)


def settle(component: Component, u: Array, hidden: Array) -> tuple[Array, Array | float]:
    """Undo `loosen`. Return a new z, and what to add to its log density (n, M) for that of u."""
    z = u.astype(component.layout.dtype, order="C")
    special = confined(component, hidden)
    total: Array = np.zeros(u.shape[1:]) if special else 0.0
    for j in special:
        z[j, hidden[j]], term = settle_one(component, u[j, hidden[j]], j, hidden[j])
        total[hidden[j]] += term
    return z, total


def redraw(
    backend: Backend, component: Component, z: Array, hidden: Array, rng: "np.random.Generator"
) -> None:
    """Propose all hidden outputs (D, n) afresh from their parents. This move changes mode."""
    noise = random_noise(component.layout, z.shape, rng)
    before = np.where(hidden[..., None], 0, fill(backend, component, z, noise)).sum(axis=0)
    before += range_terms(backend, component, z, noise)
    proposal = np.where(hidden[..., None], np.nan, z)
    after = fill(backend, component, proposal, noise).sum(axis=0)
    np.copyto(z, proposal, where=after - before > -rng.standard_exponential(after.shape))


def _noise_shape(z: Array) -> tuple[int, int]:
    """Rows with many particles share their random numbers, so none depends on its batch."""
    return (1, z.shape[2]) if z.shape[2] > 1 else (z.shape[1], 1)


class Chains:
    """Moves points z (D, n, M) in place, under the density of some of the nodes.

    Args:
        backend: Where the densities are computed.
        component: The graph. It may be replaced by one with other bandwidths.
        known: (D, n) the outputs that must not move.
        needed: (D, n) the outputs whose nodes count. The others are integrated out.
    """

    def __init__(self, backend: Backend, component: Component, known: Array, needed: Array) -> None:
        self._backend = backend
        self.component = component
        ((layout, theta, *_),) = to_host(backend, [component])
        counted = needed[[node.outputs[0] for node in layout.nodes]]
        self._nodes = np.flatnonzero(counted.any(axis=1)).tolist()
        self._counted = self._place(counted[self._nodes, :, None])
        self._hidden = ~known & counted[[layout.node_of[j] for j in range(len(known))]]
        self._involved: list[list[int]] = [[] for _ in known]  # the terms that depend on each
        self._precision = np.zeros(known.shape)
        for i, index in enumerate(self._nodes):
            node = layout.nodes[index]
            n_parents = len(node.parents)
            log_scale = layout.values(theta, layout.rows[index].log_scale[n_parents:])
            inverse_variance = np.exp(-2 * np.clip(log_scale, -LOG_LIMIT, LOG_LIMIT))
            outputs = [*node.parents, *node.outputs]
            squares = node.frame[n_parents:, :, None] ** 2
            precision = (squares * inverse_variance[:, None]).sum(axis=0)
            self._precision[outputs] += counted[index] * precision
            for output in dict.fromkeys(outputs):
                self._involved[output].append(i)

    def _place(self, array: Array) -> Array:
        return np.asarray(array, like=self.component.theta.offset)

    def terms(self, z: Array) -> Array:
        """Return the log densities (nodes, n, M) of the nodes that count, and 0 for the others."""
        layout, theta, *_ = self.component
        return np.where(self._counted, self._backend.log_prob(layout, theta, z, self._nodes), 0)

    def _confined_step(
        self, component: Component, z: Array, j: int, step: Array, uniform: Array
    ) -> tuple[Array, Array | float]:
        """Return proposals for output j's values (n, M), and Hastings's log correction for them."""
        domain = component.layout.domains[j]
        if domain.n_classes:
            return np.floor(uniform * domain.n_classes), 0.0
        width = domain.width(z)
        proposal, after = settle_one(component, z + width * (uniform - 0.5) + step, j)
        return proposal, after + np.log(np.where(width > 0, width, 1))

    def sweep(self, z: Array, terms: Array, rng: "np.random.Generator", stretch: float = 1) -> None:
        """Let each hidden output take one random step. `terms` are kept up to date.

        Steps are about as long as the linear part of the model allows that output to vary when
        all the others are held, times a random factor, since the kernels differ in width.
        `stretch` lengthens them all.
        """
        shape = _noise_shape(z)
        size = math.prod(shape)
        count = size + len(z)  # output j takes the numbers from the j-th on
        steps = (
            stretch * np.exp(rng.uniform(*_SWEEP_LOG_FACTORS, count)) * rng.standard_normal(count)
        )
        drawn = [steps, -rng.standard_exponential(count), rng.random(count)]
        numbers = self._place(np.array(drawn))
        special = confined(self.component, self._hidden)
        for j in np.flatnonzero(self._hidden.any(axis=1)).tolist():
            rows = np.flatnonzero(self._hidden[j])
            placed = self._place(rows)
            step, least_gain, uniform = (numbers[i, j : j + size].reshape(shape) for i in range(3))
            if shape[0] > 1:
                step = step[placed]
                least_gain = least_gain[placed]
                uniform = uniform[placed]
            component = self.component if len(rows) == z.shape[1] else self.component.take(rows)
            points = z.take(placed, axis=1)
            before = points[j].copy()
            step = step * self._place(self._precision[j, rows, None] ** -0.5)
            if j in special:
                points[j], correction = self._confined_step(component, before, j, step, uniform)
                least_gain = least_gain - correction
            else:
                points[j] += step
            nodes = [self._nodes[i] for i in self._involved[j]]
            cells = self._place(np.array(self._involved[j]))[:, None], placed
            new = self._backend.log_prob(component.layout, component.theta, points, nodes)
            new = np.where(self._counted[cells], new, 0)
            old = terms[cells]
            accepted = (new - old).sum(axis=0) > least_gain
            z[j][placed] = np.where(accepted, points[j], before)
            terms[cells] = np.where(accepted, new, old)

    def leap(self, z: Array, terms: Array, rng: "np.random.Generator") -> None:
        """Move each particle by the difference of two others of its row (ter Braak's move).

        This follows ridges, along which `sweep` crawls.
        """
        size = z.shape[2]
        hidden = self._hidden
        lengths = self._place(np.exp(rng.uniform(*_LEAP_LOG_FACTORS, size)).astype(z.dtype))
        factors = hidden * _LEAP_LENGTH / np.sqrt(np.maximum(hidden.sum(axis=0), 1))
        step = z.take(self._place(rng.permutation(size)), axis=2)
        step -= z.take(self._place(rng.permutation(size)), axis=2)
        step *= self._place(factors[..., None].astype(z.dtype))
        step *= lengths
        u = loosen(self.component, z, hidden, sliding_window_view(rng.random(size + len(z)), size))
        proposal, correction = settle(self.component, u + step, hidden)
        if u is not z:
            correction -= np.nan_to_num(settle(self.component, u, hidden)[1], neginf=0)
        new = self.terms(proposal)
        gain = (new - terms).sum(axis=0) + correction
        accepted = gain > self._place(-rng.standard_exponential(size))
        z[...] = np.where(accepted, proposal, z)
        terms[...] = np.where(accepted, new, terms)
