"""L-BFGS, orthant-wise where there is an L1 term (Andrew and Gao 2007), which SciPy's lacks."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from lightnson.backends.arrays import Array

_MOST_MEMORY = 20  # the past steps from which it estimates the curvature
_LEAST_MEMORY = 6
_MEMORY_CELLS = 1 << 21  # in all those steps, if that leaves the least number
_ENOUGH_GAIN = 1e-4  # of what the slope promises (Armijo)
_MOST_TRIALS = 40


def memory_for(n_coordinates: float) -> int:
    """Return the number of past steps that are kept. Each takes two vectors."""
    return int(np.clip(_MEMORY_CELLS / max(n_coordinates, 1), _LEAST_MEMORY, _MOST_MEMORY))


def _steepest(point: Array, gradient: Array, l1: Array) -> Array:
    """Return the least subgradient of the whole objective."""
    at_zero = gradient - np.clip(gradient, -l1, l1)
    return np.where(point == 0, at_zero, gradient + l1 * np.sign(point))


def _direction(slope: Array, past: deque[tuple[Array, Array, float]]) -> Array:
    """Return the quasi-Newton step, by the two loops over the past steps and changes."""
    direction = -slope
    if not past:
        return direction / np.linalg.norm(direction)
    amounts = []
    for step, change, curvature in reversed(past):
        amounts.append(step @ direction / curvature)
        direction -= amounts[-1] * change
    _, change, curvature = past[-1]
    direction *= curvature / (change @ change)
    for (step, change, curvature), amount in zip(past, reversed(amounts), strict=True):
        direction += (amount - change @ direction / curvature) * step
    return direction


def descend(
    evaluate: Callable[[Array], tuple[float, Array]], point: Array, l1: Array
) -> Iterator[tuple[Array, float]]:
    """Yield ever better points and their values of evaluate + l1 @ |point|, while it can."""
    sparse = l1.any()
    smooth, gradient = evaluate(point)
    value = smooth + l1 @ np.abs(point)
    past: deque[tuple[Array, Array, float]] = deque(maxlen=memory_for(len(point)))
    while True:
        slope = _steepest(point, gradient, l1) if sparse else gradient
        if not slope.any():
            return
        direction = _direction(slope, past)
        if sparse:  # a weight leaves 0 only downhill, and never changes its sign within a step
            direction[(point == 0) & (direction * slope >= 0) & (l1 > 0)] = 0
        length = 1.0
        for _ in range(_MOST_TRIALS):
            trial = point + length * direction
            if sparse:
                trial[(trial * point < 0) & (l1 > 0)] = 0
            smooth, new_gradient = evaluate(trial)
            new_value = smooth + l1 @ np.abs(trial)
            promised = slope @ (trial - point)
            if new_value < value + _ENOUGH_GAIN * min(promised, 0):
                break
            # The least of the parabola through both values; NaN gives the smallest factor.
            factor = -promised / max(2 * (new_value - value - promised), 1e-300)
            length *= min(factor, 0.5) if factor > 0.1 else 0.1
            if abs(promised) <= np.spacing(abs(value)):
                break
        if not new_value < value:
            if not past:
                return
            past.clear()
            continue
        step, change = trial - point, new_gradient - gradient
        if step @ change > 0:
            past.append((step, change, step @ change))
        point, value, gradient = trial, float(new_value), new_gradient
        yield point, value
