"""The joint maximum of the density: many starts, each refined by L-BFGS.

The searches run side by side. Each is a "lane": one column of the arrays (D, lanes).
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from lightnson._columns.outputs import Outputs
from lightnson.backends.arrays import Array
from lightnson.backends.layout import Layout, Theta
from lightnson.backends.protocol import Backend

from .cloud import Cloud
from .components import Component, at_row, frame_gradient, log_density, mix
from .particles import ParticleEngine

# Points (D, lanes), and each lane's row, to log densities (lanes,) and their gradients.
Objective: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]

_BEAM = 32  # paths that the beam search keeps
# A row's search starts from the densest few of some points of its cloud, and of all its beams.
_CLOUD_POINTS = 512
_MORE_CLOUD_POINTS = 2_048  # where there are no beams, which know nothing of walls and cells
_CLOUD_STARTS = 8
_BEAM_STARTS = 24
_MEMORY = 10  # steps that L-BFGS remembers
_FIRST_STEP = 0.1  # at most, in typical lengths
_BACKTRACKING = 4  # a step shrinks by this factor after a failure, and grows back after a success
_LEAST_GAIN = 1e-9  # nats; a lane whose next step promises less has converged
_SLOPE_STEP = 1e-4  # in z, for the derivative of the maps' log slopes
_DIFFERENCE_STEP = 5e-4  # in z, for a gradient by differences in float32


class _Update(NamedTuple):
    """One step that L-BFGS remembers, in each lane."""

    step: Array
    gradient_change: Array
    inverse_curvature: Array  # 1 / (step · change), or 0 where that is not positive


def log_slope(outputs: Outputs, z: Array) -> Array:
    """Return log dz/dy, (D, ...), which turns a density of z into one of y."""
    pairs = zip(outputs.columns, z, strict=True)
    return np.array([column.forward(column.inverse(part))[1] for column, part in pairs])


def user_density(
    backend: Backend, components: Sequence[Component], outputs: Outputs, z: Array
) -> Array:
    """Return the log density of y at one row's points (D, M)."""
    points = np.ascontiguousarray(z[:, None], components[0].layout.dtype)
    return log_density(backend, components, points)[0] + log_slope(outputs, z).sum(axis=0)


def _beam(backend: Backend, component: Component, given: Array) -> Array:
    """Return the densest points (D, paths) that a beam search finds among the kernels' centres."""
    layout, theta, *_ = component
    z = np.nan_to_num(given)[:, None, None]
    scores = np.zeros(1)
    for output in (output for node in layout.nodes for output in node.outputs):
        conditional = backend.condition(layout, theta, z, output)
        log_weights, centres, widths = (part[:, 0] for part in conditional)
        values = centres if np.isnan(given[output]) else z[output]
        u = (values[:, None].astype(float) - centres) / widths
        terms = log_weights + layout.family.log_density(u) - np.log(widths)
        scores = (scores + np.logaddexp.reduce(terms, axis=1)).ravel()
        best = np.argsort(-scores, kind="stable")[:_BEAM]
        z = z.take(best % z.shape[2], axis=2)
        scores = scores[best]
        z[output, 0] = values.ravel()[best]
    return z[:, 0]


def starts(
    backend: Backend, components: Sequence[Component], outputs: Outputs, given: Array, cloud: Cloud
) -> Array:
    """Return the points (D, S) from which one row's search begins."""
    each = max(2, _BEAM_STARTS // len(components))
    sources = [(cloud.thinned(_CLOUD_POINTS), _CLOUD_STARTS)]
    if components[0].layout.plain and components[0].limits is None:
        sources += [(_beam(backend, component, given), each) for component in components]
    else:
        sources = [(cloud.thinned(_MORE_CLOUD_POINTS), _BEAM_STARTS)]
    chosen = []
    for points, count in sources:
        density = user_density(backend, components, outputs, points)
        chosen.append(points[:, np.argsort(-density, kind="stable")[:count]])
    return np.hstack(chosen).astype(np.float64)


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
        for lane, row in enumerate(rows):
            alone = at_row(components, row)
            given = np.where(absent[:, row], np.nan, z[:, lane]).astype(alone[0].layout.dtype)
            found, shares, log_evidence, _ = engine.weighted(alone, given, move=False)
            values[lane] = log_evidence
            for component, share, particles in zip(alone, shares, found, strict=True):
                only_row = np.zeros(len(particles.weights), int)
                points = particles.z[:, 0]
                _, joint = _value_and_gradient(engine.backend, component, points, only_row)
                gradients[:, lane] += share * joint @ particles.weights
        return values, gradients

    return objective


def _direction(gradient: Array, history: Sequence[_Update], scale: Array) -> Array:
    """Apply L-BFGS's inverse Hessian in each lane: the two-loop recursion."""
    direction = gradient.copy()
    factors = []
    for step, change, inverse in reversed(history):
        factors.append(inverse * (step * direction).sum(axis=0))
        direction -= factors[-1] * change
    direction *= scale
    for (step, change, inverse), factor in zip(history, reversed(factors), strict=True):
        direction += step * (factor - inverse * (change * direction).sum(axis=0))
    return direction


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
    max_steps: int,
) -> tuple[Array, Array]:
    """Maximise the density of y from each start z (D, lanes). Return the points and their values.

    `units` (D, lanes) are typical lengths, and 0 for an output that must not move.
    `limits` (D, 2, n) are those of the rows.
    """
    curved = not (outputs.all_real and all(column.map.affine for column in outputs.columns))
    low, high = _room(outputs, z)
    if limits is not None:
        low = np.maximum(low, limits[:, 0, rows])
        high = np.minimum(high, limits[:, 1, rows])
    counted = units > 0
    units = np.where(low < high, units, 0)

    def evaluate(points: Array, lanes: Array) -> tuple[Array, Array]:
        value, gradient = objective(points, rows[lanes])
        if curved:
            value += (log_slope(outputs, points) * counted[:, lanes]).sum(axis=0)
            above = log_slope(outputs, points + _SLOPE_STEP)
            below = log_slope(outputs, points - _SLOPE_STEP)
            gradient += (above - below) / (2 * _SLOPE_STEP)
        at_limit = np.where(gradient < 0, points <= low[:, lanes], points >= high[:, lanes])
        return value, np.where(at_limit, 0, gradient) * units[:, lanes]

    z = np.where(units > 0, np.clip(z, low, high), z)
    value, gradient = evaluate(z, np.arange(len(rows)))
    scale = _FIRST_STEP / np.maximum(np.linalg.norm(gradient, axis=0), 1)
    length = np.ones(len(rows))
    active = np.ones(len(rows), bool)
    history: deque[_Update] = deque(maxlen=_MEMORY)
    for _ in range(max_steps):
        step = length * _direction(gradient, history, scale)
        active &= (step * gradient).sum(axis=0) > _LEAST_GAIN
        lanes = np.flatnonzero(active)
        if not len(lanes):
            break
        trial = np.where(units > 0, np.clip(z + step * units, low, high), z)
        new_value = value.copy()
        new_gradient = gradient.copy()
        new_value[lanes], new_gradient[:, lanes] = evaluate(trial[:, lanes], lanes)

        step = (trial - z) / np.where(units > 0, units, 1)
        change = gradient - new_gradient
        curvature = (step * change).sum(axis=0)
        change_squared = (change * change).sum(axis=0)
        better = active & (new_value >= value)
        usable = active & (curvature > 1e-30)
        history.append(_Update(step, change, usable / np.where(usable, curvature, 1)))
        # Where the curvature gives no scale for the inverse Hessian, a success doubles the old one.
        measured_scale = curvature / np.where(usable, change_squared, 1)
        scale = np.where(usable, measured_scale, scale * (1 + better))

        length = np.where(better, np.minimum(_BACKTRACKING * length, 1), length / _BACKTRACKING)
        z = np.where(better, trial, z)
        gradient = np.where(better, new_gradient, gradient)
        value = np.where(better, new_value, value)
    return z, value
