"""The joint maximum of the density: many starts, each refined by L-BFGS."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from lightnson._columns.outputs import Outputs
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .cloud import Cloud
from .components import Component, at_row, frame_gradient, log_density, mix
from .particles import ParticleEngine

# Points (D, lanes), and each lane's row, to log densities (lanes,) and their gradients.
Objective: TypeAlias = Callable[[Array, Array], tuple[Array, Array]]

_BEAM = 32
_CLOUD_POINTS = 512
_CLOUD_STARTS = 8
_BEAM_STARTS = 24
_MEMORY = 10


def log_slope(outputs: Outputs, z: Array) -> Array:
    """Return log dz/dy, (D, ...), which turns a density of z into one of y."""
    return np.array(
        [c.map.forward(c.map.inverse(part))[1] for c, part in zip(outputs.columns, z, strict=True)]
    )


def _beam(backend: Backend, component: Component, given: Array) -> Array:
    """Return (D, <= BEAM): the densest paths through kernel centres, however light the kernels."""
    layout, theta, _ = component
    z = np.nan_to_num(given)[:, None, None]
    scores = np.zeros(1)
    for output in (output for node in layout.nodes for output in node.outputs):
        log_weights, centres, widths = (
            a[:, 0] for a in backend.condition(layout, theta, z, output)
        )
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
    sources += [(_beam(backend, component, given), each) for component in components]
    chosen = []
    for points, count in sources:
        density = log_density(backend, components, np.ascontiguousarray(points[:, None]))[0]
        density += log_slope(outputs, points).sum(axis=0)
        chosen.append(points[:, np.argsort(-density, kind="stable")[:count]])
    return np.hstack(chosen).astype(np.float64)


def _scores(backend: Backend, component: Component, z: Array, rows: Array) -> tuple[Array, Array]:
    layout, theta, _ = component.take(rows)
    ones = np.ones(len(rows), layout.dtype)
    nodes, gradient = backend.log_prob_grad(
        layout, theta, np.ascontiguousarray(z, ones.dtype), ones
    )
    return nodes.sum(axis=0, dtype=float), frame_gradient(layout, gradient.offset)


def joint_objective(backend: Backend, components: Sequence[Component]) -> Objective:
    """Return the log density of all the outputs."""

    def objective(z: Array, rows: Array) -> tuple[Array, Array]:
        values, gradients = zip(*(_scores(backend, c, z, rows) for c in components), strict=True)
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
            found, shares, values[lane], _ = engine.weighted(alone, given, move=False)
            for component, share, (points, weights, *_) in zip(alone, shares, found, strict=True):
                first = np.zeros(len(weights), int)
                gradients[:, lane] += (
                    share * _scores(engine.backend, component, points[:, 0], first)[1] @ weights
                )
        return values, gradients

    return objective


def _direction(
    gradient: Array, history: Sequence[tuple[Array, Array, Array]], scale: Array
) -> Array:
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


def climb(
    objective: Objective, outputs: Outputs, z: Array, rows: Array, units: Array, most: int
) -> tuple[Array, Array]:
    """Maximise the density of y from each start z (D, lanes). Return the points and their values.

    `units` (D, lanes) are typical lengths, and 0 for an output that must not move.
    """
    maps = [column.map for column in outputs.columns]
    curved = not all(output.affine for output in maps)
    # A bound is at infinity in z, and stands for the point just inside it.
    ends = [[m.forward(np.array(b))[0] if np.isfinite(b) else b for b in m.support] for m in maps]
    low, high = np.array(ends).T[..., None]

    def evaluate(points: Array, lanes: Array) -> tuple[Array, Array]:
        value, gradient = objective(points, rows[lanes])
        if curved:
            value += (log_slope(outputs, points) * (units[:, lanes] > 0)).sum(axis=0)
            above = log_slope(outputs, points + 1e-4)
            below = log_slope(outputs, points - 1e-4)
            gradient += (above - below) / 2e-4
        pressed = ((points <= low) & (gradient < 0)) | ((points >= high) & (gradient > 0))
        return value, np.where(pressed, 0, gradient) * units[:, lanes]

    z = np.where(units > 0, np.clip(z, low, high), z)
    value, gradient = evaluate(z, np.arange(len(rows)))
    scale = 0.1 / np.maximum(np.linalg.norm(gradient, axis=0), 1)
    length = np.ones(len(rows))
    active = np.ones(len(rows), bool)
    history: deque[tuple[Array, Array, Array]] = deque(maxlen=_MEMORY)
    for _ in range(most):
        step = length * _direction(gradient, history, scale)
        active &= (step * gradient).sum(axis=0) > 1e-9
        if not len(lanes := np.flatnonzero(active)):
            break
        trial = np.where(units > 0, np.clip(z + step * units, low, high), z)
        new_value = value.copy()
        new_gradient = gradient.copy()
        new_value[lanes], new_gradient[:, lanes] = evaluate(trial[:, lanes], lanes)
        step = (trial - z) / np.where(units > 0, units, 1)
        change = gradient - new_gradient
        curvature = (step * change).sum(axis=0)
        size = (change * change).sum(axis=0)
        better = active & (new_value >= value)
        convex = active & (curvature > 1e-30)
        history.append((step, change, convex / np.where(convex, curvature, 1)))
        scale = np.where(convex, curvature / np.where(convex, size, 1), scale * (1 + better))
        length = np.where(better, np.minimum(4 * length, 1), length / 4)
        z = np.where(better, trial, z)
        gradient = np.where(better, new_gradient, gradient)
        value = np.where(better, new_value, value)
    return z, value
