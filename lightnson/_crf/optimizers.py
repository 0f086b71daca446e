"""Minimise an objective: by L-BFGS where it is smooth and exact, and else by Adam.

L-BFGS is orthant-wise where there is an L1 term (Andrew and Gao 2007), which SciPy's lacks.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightnson._base import checks
from lightnson._factor_graphs.dispatch import SOLVER_SWEEPS
from lightnson._files.records import parse, scores
from lightnson._inference.lbfgs import Update, two_loop
from lightnson.backends.arrays import Array
from lightnson.nn._layers import N_STARTS, Masks, dropout_pool
from lightnson.nn._optimizer import FlatAdamW

from .objective import B, Joined, Objective

_MOST_MEMORY = 20  # the past steps from which L-BFGS estimates the curvature
_LEAST_MEMORY = 6
_MEMORY_CELLS = 1 << 21  # in all those steps, if that leaves the least number
_ENOUGH_GAIN = 1e-4  # of what the slope promises (Armijo)
_MOST_TRIALS = 40

LBFGS_BATCH = 4096  # variables that a thread takes at a time; every iteration sees all batches
_MOST_ITERATIONS = 1000
# A long fit also stops when some iterations together gain less than so many `tol` for each label.
_LONG_FIT = 100
_STALL_ITERATIONS = 10
_STALL_GAIN = 10_000
# L-BFGS may stop at any time, so each iteration reports this share of the progress that is left.
_PROGRESS_SHARE = 0.02

_ADAM_BATCH = 256  # variables in a step
_LEAST_EPOCHS = 2
_DROPOUT = 0.25  # the share of the hidden units that each step leaves out
_MAX_GRADIENT_NORM = 10.0
_AVERAGED_STEPS = 100  # the result is a running average of the weights over about so many steps


def memory_for(n_coordinates: float) -> int:
    """Return the number of past steps that are kept. Each takes two vectors."""
    return int(np.clip(_MEMORY_CELLS / max(n_coordinates, 1), _LEAST_MEMORY, _MOST_MEMORY))


def _steepest(point: Array, gradient: Array, l1: Array) -> Array:
    """Return the least subgradient of the whole objective."""
    at_zero = gradient - np.clip(gradient, -l1, l1)
    return np.where(point == 0, at_zero, gradient + l1 * np.sign(point))


def _direction(slope: Array, past: deque[Update]) -> Array:
    """Return the quasi-Newton step. The first has a length of 1."""
    if not past:
        return -slope / np.linalg.norm(slope)
    _, change, inverse = past[-1]
    return two_loop(-slope, past, 1 / (inverse * (change @ change)))


def _descend(
    evaluate: Callable[[Array], tuple[float, Array]], point: Array, l1: Array
) -> Iterator[tuple[Array, float]]:
    """Yield ever better points and their values of evaluate + l1 @ |point|, while it can."""
    sparse = l1.any()
    smooth, gradient = evaluate(point)
    value = smooth + l1 @ np.abs(point)
    past: deque[Update] = deque(maxlen=memory_for(len(point)))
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
            past.append(Update(step, change, 1 / (step @ change)))
        point, value, gradient = trial, float(new_value), new_gradient
        yield point, value


class Pace(NamedTuple):
    """Adam's number of steps, and the rate of the first. That falls linearly to 0."""

    steps: int = 6000
    rate: float = 0.01
    most_epochs: int = 500
    n_masked: int | None = None  # the most activations in a batch, if there is to be dropout


class FitReport(NamedTuple):
    """How a fit went. The fields are keys in a model's file."""

    soft: bool  # False for the margin, which takes the best latent states in place of their sum
    approximation: str | None  # what stood in for the exact objective, if anything did
    objective: float  # its final value
    history: list[float]  # its value by iteration or epoch

    @classmethod
    def read(cls, header: Mapping[str, Any]) -> "FitReport":
        """Return what a file's header says."""
        return cls(
            history=scores(header["history"]),
            approximation=header["approximation"] and str(header["approximation"]),
            soft=parse(bool, header, "soft"),
            objective=float(header["objective"]),
        )


def choose_batches(
    make: Callable[[Array, int], Iterable[B]],
    order: Array,
    smooth: bool,
    rng: "np.random.Generator",
) -> tuple[list[B], bool]:
    """Return the batches, and whether they are for L-BFGS, which needs a smooth and exact loss.

    `make` groups the examples in some order into batches of about so many variables.
    """
    if smooth:
        batches = []
        for batch in make(order, LBFGS_BATCH):
            if not batch.solver.exact:
                break
            batches.append(batch)
        else:
            return batches, True
    return list(make(rng.permutation(order), _ADAM_BATCH)), False


def _approximation(batches: Sequence[Joined], soft: bool) -> str | None:
    """Return what stands in for these batches' exact loss, if anything does."""
    if all(batch.solver.exact for batch in batches):
        return None
    if soft:
        return f"Bethe, by {SOLVER_SWEEPS} sweeps of loopy belief propagation"
    return "TRW-S for the loss-augmented labels, wherever no graph cut applied"


def _has_settled(history: list[float], tol: float, n_labels: float) -> bool:
    least = min(n_labels, 1)  # for an objective that comes near 0
    if len(history) > 1 and history[-2] - history[-1] <= tol * max(abs(history[-2]), least):
        return True
    if len(history) < _LONG_FIT:
        return False
    return history[-1 - _STALL_ITERATIONS] - history[-1] <= _STALL_GAIN * tol * n_labels


def _lbfgs(
    objective: Objective, point: Array, advance: Callable[[float], object]
) -> tuple[Array, list[float]]:
    """Search until the objective settles. Return the last point, and the history."""
    history: list[float] = []
    most = objective.goal.max_iter or _MOST_ITERATIONS
    for point, value in _descend(objective.evaluate, point, objective.l1):  # noqa: B007, B020
        history.append(value)
        advance(max(1 / most, _PROGRESS_SHARE * (1 - _PROGRESS_SHARE) ** len(history)))
        if _has_settled(history, objective.goal.tol, objective.sizes.sum()):
            break
        if len(history) == most:
            checks.warn(f"L-BFGS has not converged after {most} iterations; raise max_iter or l2")
            break
    return point, history


def _adam(
    objective: Objective,
    point: Array,
    advance: Callable[[float], object],
    rng: "np.random.Generator",
    pace: Pace,
) -> tuple[Array, list[float]]:
    """Step through the batches in random order, and return the running average."""
    pool = None if pace.n_masked is None else dropout_pool(_DROPOUT, pace.n_masked, np.float64, rng)
    n_batches = len(objective.sizes)
    epochs = int(np.clip(pace.steps / n_batches, _LEAST_EPOCHS, pace.most_epochs))
    epochs = objective.goal.max_iter or epochs
    # It learns at the full rate, and needs no decay, since the objective has the penalty.
    optimizer = FlatAdamW(
        objective.backend, {"all": point}, {"all": (1.0, 0.0)}, _MAX_GRADIENT_NORM, _AVERAGED_STEPS
    )
    point = optimizer.weights["all"]
    # AdamW maximises, so it is given minus the gradient per variable of an average batch.
    gradient_scale = -1 / objective.sizes.mean()
    history = []
    for _ in range(epochs):
        total = 0.0
        for i in rng.permutation(n_batches).tolist():
            dropout = None if pool is None else Masks(pool[rng.integers(N_STARTS) :])
            value, gradient = objective.evaluate(point, [i], dropout)
            if objective.goal.l1:
                slopes = objective.share([i]) * objective.l1 * np.sign(point)
                value += float(slopes @ point)
                gradient += slopes
            total += value
            np.multiply(gradient, gradient_scale, out=optimizer.gradients["all"])
            optimizer.step(pace.rate * (1 - optimizer.count / (epochs * n_batches)))
        history.append(total)
        advance(1 / epochs)
    return optimizer.named(optimizer.average.copy())["all"], history


def minimise(
    objective: Objective,
    batches: Sequence[Joined],
    latent: bool,
    pace: Pace | None,
    rng: "np.random.Generator",
    advance: Callable[[float], object],
) -> tuple[dict[str, Array], FitReport]:
    """Return the best weights that are found.

    Args:
        objective: What is minimised.
        batches: Those that its loss is made of.
        latent: Whether some states are never seen, so that the start must be random.
        pace: Adam's, or None for L-BFGS.
        rng: For the start, and for Adam.
        advance: It is told of each further share of the work.
    """
    point = objective.jittered(rng) if latent else objective.start
    if pace is None:
        point, history = _lbfgs(objective, point, advance)
    else:
        point, history = _adam(objective, point, advance, rng, pace)
    value = float(objective.evaluate(point)[0] + objective.l1 @ np.abs(point))
    soft = objective.goal.soft
    return objective.weights(point), FitReport(soft, _approximation(batches, soft), value, history)
