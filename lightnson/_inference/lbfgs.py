"""Many L-BFGS searches side by side. Each is a "lane": one column of the arrays (D, lanes)."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lightnson.backends import threads
from lightnson.backends.arrays import Array

_MEMORY = 10  # steps that L-BFGS remembers
_FIRST_STEP = 0.1  # at most, in typical lengths
_BACKTRACKING = 4  # a step shrinks by this factor after a failure, and grows back after a success
_LEAST_GAIN = 1e-9  # nats; a lane whose next step promises less has converged


class Box(NamedTuple):
    """Where the lanes may go, and their typical lengths, which are 0 where they must not move."""

    low: Array
    high: Array
    units: Array


class Update(NamedTuple):
    """One step that L-BFGS remembers, in each lane."""

    step: Array
    gradient_change: Array
    inverse_curvature: Array  # 1 / (step · change), or 0 where that is not positive


def _dot(a: Array, b: Array) -> Array:
    """Return each lane's product. A lone vector may be long, so it goes to the BLAS."""
    return a @ b if a.ndim == 1 else (a * b).sum(axis=0)


def two_loop(gradient: Array, history: Sequence[Update], scale: Array) -> Array:
    """Apply L-BFGS's inverse Hessian, which begins as `scale`, to one vector or in each lane."""
    direction = gradient.copy()
    factors = []
    for step, change, inverse in reversed(history):
        factors.append(inverse * _dot(step, direction))
        direction -= factors[-1] * change
    direction *= scale
    for (step, change, inverse), factor in zip(history, reversed(factors), strict=True):
        direction += step * (factor - inverse * _dot(change, direction))
    return direction


def _ranks(values: Array, rows: Array) -> Array:
    """Return each lane's place among those of its row, the highest first and NaN last."""
    order = np.lexsort((-values, rows))
    ranks = np.empty(len(rows), int)
    ranks[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    return ranks


def maximise(
    evaluate: Callable[[Array, Array], tuple[Array, Array]],
    starts: Array,
    rows: Array,
    box: Box,
    survivors: Sequence[int],
) -> Array:
    """Return the highest point (D, n) that each row's lanes reach.

    Args:
        evaluate: Takes points and their lanes to values and gradients.
        starts: (D, lanes).
        rows: Each lane's row, from 0 on.
        box: The lanes' room.
        survivors: For each step, how many of a row's best lanes take it.
    """

    def within(points: Array, lanes: Array) -> tuple[Array, Array]:
        value, gradient = evaluate(points, lanes)
        at_limit = np.where(gradient < 0, points <= box.low, points >= box.high)
        return value, np.where(at_limit, 0, gradient) * box.units

    # The lanes that still search. The arrays below hold only those, but for the best.
    lanes: Array = np.arange(len(rows))
    z = np.where(box.units > 0, np.clip(starts, box.low, box.high), starts)
    value, gradient = within(z, lanes)
    best = z.copy()
    best_value = value.copy()
    scale = _FIRST_STEP / np.maximum(np.linalg.norm(gradient, axis=0), 1)
    length: Array = np.ones(len(rows))
    history: deque[Update] = deque(maxlen=_MEMORY)
    for count in survivors:
        threads.checkpoint()
        step = length * two_loop(gradient, history, scale)
        promising = (step * gradient).sum(axis=0) > _LEAST_GAIN
        kept = np.flatnonzero(promising & (_ranks(best_value, rows)[lanes] < count))
        if not len(kept):
            break
        if len(kept) < len(lanes):
            state = lanes, z, value, gradient, scale, length, step
            lanes, z, value, gradient, scale, length, step = (a.take(kept, -1) for a in state)
            box = Box(*(a.take(kept, -1) for a in box))
            history = deque((Update(*(a.take(kept, -1) for a in old)) for old in history), _MEMORY)
        moving = box.units > 0
        trial = np.where(moving, np.clip(z + step * box.units, box.low, box.high), z)
        new_value, new_gradient = within(trial, lanes)

        step = (trial - z) / np.where(moving, box.units, 1)
        change = gradient - new_gradient
        curvature = (step * change).sum(axis=0)
        better = new_value >= value
        usable = curvature > 1e-30
        history.append(Update(step, change, usable / np.where(usable, curvature, 1)))
        # Where the curvature gives no scale for the inverse Hessian, a success doubles the old one.
        measured_scale = curvature / np.where(usable, (change * change).sum(axis=0), 1)
        scale = np.where(usable, measured_scale, scale * (1 + better))

        length = np.where(better, np.minimum(_BACKTRACKING * length, 1), length / _BACKTRACKING)
        best[:, lanes] = z = np.where(better, trial, z)
        best_value[lanes] = value = np.where(better, new_value, value)
        gradient = np.where(better, new_gradient, gradient)
    winners = np.flatnonzero(_ranks(best_value, rows) == 0)
    return best[:, winners[np.argsort(rows[winners])]]
