"""The search for a mode: where it starts, and the density of y and its gradient that it climbs.

Each point is a "lane": one column of the arrays (D, lanes).
"""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np

from lightnson._base.cloud import Cloud
from lightnson._outputs.outputs import Outputs
from lightnson.backends.arrays import Array
from lightnson.backends.layout import Layout, Theta
from lightnson.backends.protocol import Backend, Noise

from .components import Component, fill, frame_gradient, log_density, mix
from .lbfgs import Box, maximise
from .particles import ParticleEngine
from .weights import gather

# Points (D, lanes), and each lane's row, to log densities (lanes,) and their gradients.
Objective: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]

_SLOPE_STEP = 1e-4  # in z, for the derivative of the maps' log slopes
_DIFFERENCE_STEP = 5e-4  # in z, for a gradient by differences in float32

_ROUNDS = 4
_CANDIDATES = 64  # values of one output that are tried
_PATTERNS = 8

_PATHS = 32


def bent(outputs: Outputs) -> list[int]:
    """Return the outputs whose slope dz/dy is not the same everywhere."""
    return [j for j, c in enumerate(outputs.columns) if c.kind != "real" or not c.map.affine]


def log_slope(outputs: Outputs, z: Array, chosen: Iterable[int]) -> Array:
    """Return log dz/dy, (chosen, ...), which turns a density of z (D, ...) into one of y."""
    slopes = [outputs.columns[j].forward(outputs.columns[j].inverse(z[j]))[1] for j in chosen]
    return np.reshape(slopes, (len(slopes), *z.shape[1:]))


def user_density(
    backend: Backend, components: Sequence[Component], outputs: Outputs, z: Array
) -> Array:
    """Return the log density of y at points (D, n, M), up to a constant."""
    points = np.ascontiguousarray(z, components[0].layout.dtype)
    return log_density(backend, components, points) + log_slope(outputs, z, bent(outputs)).sum(0)


def _by_differences(
    backend: Backend, layout: Layout, theta: Theta, z: Array
) -> tuple[Array, Array]:
    """Serve outputs with domains, whose gradient is not that of the offsets: walls do not move."""
    free = [
        j
        for j, domain in enumerate(layout.domains)
        if not domain.pieces.steps.all() and not domain.n_classes
    ]
    moves = _DIFFERENCE_STEP * np.eye(len(z))[:, free]
    points = z[..., None] + np.hstack([np.zeros((len(z), 1)), moves, -moves])[:, None]
    terms = backend.log_prob(layout, theta, np.ascontiguousarray(points, layout.dtype))
    above, below = np.split(terms[..., 1:], 2, axis=2)
    gradient = np.zeros_like(z)
    gradient[free] = (above - below).sum(axis=0).T / (2 * _DIFFERENCE_STEP)
    return terms[..., 0].sum(axis=0, dtype=float), gradient


def _value_and_gradient(
    backend: Backend, component: Component, z: Array, rows: Array
) -> tuple[Array, Array]:
    """Return one component's log density at z (D, lanes), and its gradient with respect to z."""
    layout, theta, *_ = component.take(rows)
    if not layout.plain:
        return _by_differences(backend, layout, theta, z)
    ones = np.ones(len(rows), layout.dtype)
    nodes, gradient = backend.log_prob_grad(
        layout, theta, np.ascontiguousarray(z, ones.dtype), ones
    )
    return nodes.sum(axis=0, dtype=float), frame_gradient(layout, gradient.offset)


def joint_objective(backend: Backend, components: Sequence[Component]) -> Objective:
    """Return the log density of all the outputs."""

    def objective(z: Array, rows: Array) -> tuple[Array, Array]:
        each = [_value_and_gradient(backend, component, z, rows) for component in components]
        values, gradients = zip(*each, strict=True)
        total = mix(values, components)
        shares = [
            c.weight * np.exp(value - total) for c, value in zip(components, values, strict=True)
        ]
        return total, np.einsum("el,edl->dl", shares, gradients)

    return objective


def marginal_objective(
    engine: ParticleEngine, components: Sequence[Component], absent: Array
) -> Objective:
    """Return the log density with the `absent` (D, n) outputs integrated out.

    By Fisher's identity its gradient is the joint gradient's mean over those outputs.
    """

    def objective(z: Array, rows: Array) -> tuple[Array, Array]:
        values = np.empty(len(rows))
        gradients = np.zeros_like(z)
        own = [component.take(rows) for component in components]
        given = np.where(absent[:, rows], np.nan, z).astype(own[0].layout.dtype)
        for weighted in engine.weighted(own, given, move=False):
            values[weighted.rows] = weighted.log_evidence
            parts = zip(weighted.components, weighted.shares, weighted.found, strict=True)
            for component, shares, particles in parts:
                for i, lane in enumerate(weighted.rows):
                    count = particles.counts[i]
                    only_row = np.full(count, i)
                    points = particles.z[:, i, :count]
                    _, joint = _value_and_gradient(engine.backend, component, points, only_row)
                    gradients[:, lane] += shares[i] * joint @ particles.weights[i, :count]
        return values, gradients

    return objective


def _room(outputs: Outputs, z: Array) -> Array:
    """Return how far each start (D, lanes) may move: between walls and cells, and not in a cell.

    A bound in a map is at infinity in z, so the point just inside it stands for it.
    """
    room = np.empty((2, *z.shape))
    for j, column in enumerate(outputs.columns):
        domain = column.domain
        support = column.support if domain.ordered else (-np.inf, np.inf)
        low, high = (column.forward(np.array(y))[0] if np.isfinite(y) else y for y in support)
        starts, _, steps = domain.pieces
        piece = np.searchsorted(starts[1:-1], z[j], side="right")
        room[0, j] = np.maximum(low, starts[piece] + 2 * _DIFFERENCE_STEP)
        room[1, j] = np.minimum(high, starts[piece + 1] - 2 * _DIFFERENCE_STEP)
        room[:, j] = np.where((steps[piece] > 0) | (domain.n_classes > 0), z[j], room[:, j])
    return room


def climb(
    objective: Objective,
    outputs: Outputs,
    z: Array,
    rows: Array,
    units: Array,
    limits: Array | None,
    survivors: Sequence[int],
) -> Array:
    """Maximise the density of y from the starts z (D, lanes). Return each row's best, (D, n).

    `units` (D, lanes) are typical lengths, and 0 for an output that must not move.
    `limits` (D, 2, n) are those of the rows. `survivors` are as for `maximise`.
    """
    curved = bent(outputs)
    low, high = _room(outputs, z)
    if limits is not None:
        low = np.maximum(low, limits[:, 0, rows])
        high = np.minimum(high, limits[:, 1, rows])
    counted = units[curved] > 0
    shifts = np.array([0, _SLOPE_STEP, -_SLOPE_STEP])[:, None]

    def evaluate(points: Array, lanes: Array) -> tuple[Array, Array]:
        value, gradient = objective(points, rows[lanes])
        slopes = log_slope(outputs, points[:, None] + shifts, curved)
        value += (slopes[:, 0] * counted[:, lanes]).sum(axis=0)
        gradient[curved] += (slopes[:, 1] - slopes[:, 2]) / (2 * _SLOPE_STEP)
        return value, gradient

    return maximise(evaluate, z, rows, Box(low, high, np.where(low < high, units, 0)), survivors)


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


def beams(backend: Backend, component: Component, given: Array) -> Array:
    """Return dense points (D, n, paths), the densest first, given (D, n)."""
    layout, theta, *_ = component
    known = ~np.isnan(given)
    z = np.repeat(np.nan_to_num(given)[..., None], _PATHS, axis=2)
    scores = np.full((given.shape[1], 1, _PATHS), -np.inf, layout.dtype)
    scores[..., 0] = 0
    for index, node in enumerate(layout.nodes):
        for output in node.outputs:
            centres = backend.condition(layout, theta, z, output).centres.swapaxes(0, 1)
            n, n_kernels, _ = centres.shape
            values = np.where(known[output, :, None, None], given[output, :, None, None], centres)
            # Only the node's own dimensions are ever written or read.
            points = np.empty((len(z), n, n_kernels * _PATHS), layout.dtype)
            for j in node.parents + node.outputs:
                points[j].reshape(values.shape)[...] = values if j == output else z[j, :, None]
            unused = Noise(points, points)  # since nothing is drawn
            terms = fill(backend, component, points, unused, range(index, index + 1))[output]
            candidates = scores + terms.reshape(values.shape)
            candidates[known[output], 1:] = -np.inf  # they are all the same
            best = np.argsort(-candidates.reshape(n, -1), axis=1)[:, :_PATHS]
            z = gather(z, best % _PATHS)
            z[output] = np.take_along_axis(values.reshape(n, -1), best, axis=1)
            scores = np.take_along_axis(candidates.reshape(n, -1), best, axis=1)[:, None]
    return z
