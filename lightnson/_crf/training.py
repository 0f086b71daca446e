"""Minimise the objective: by L-BFGS for an exact linear likelihood, and else by Adam."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from lightnson._base import checks
from lightnson._networks.mlp import MLP
from lightnson._networks.noise import RandomPool
from lightnson._networks.optimizer import AdamW
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .batch import SWEEPS, GraphBatch, make_batches
from .energies import Network
from .examples import Example
from .objective import CrfSettings, Objective
from .structure import has_loop

_FULL_BATCH = 2048
_MINIBATCH = 256  # variables
_MOST_ITERATIONS = 1000
# Adam's steps and peak rate, for all the weights or for the pairwise ones alone.
_SCHEDULES = {True: (6000, 0.01), False: (500, 0.05)}
_EPOCHS = 2, 500
# On larger graphs with loops, the likelihood leaves the variables' own energies so weak that
# the most probable labeling is all one class.
_MOST_JOINT_VARIABLES = 64
_DROPOUT = 0.25
_APPROXIMATIONS = {
    True: f"Bethe, by {SWEEPS} sweeps of loopy belief propagation",
    False: "TRW-S for the loss-augmented labels, wherever no graph cut applied",
}


class Fit(NamedTuple):
    """The outcome of training."""

    network: Network
    objective: float
    history: list[float]
    approximation: str | None


def _lbfgs(objective: Objective, advance: Callable[[float], object]) -> tuple[Any, list[float]]:
    shapes = {name: w.shape for name, w in objective.free.items()}
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    history = []
    most = objective.settings.max_iter or _MOST_ITERATIONS

    def named(flat: Array) -> dict[str, Array]:
        return {n: a.reshape(shapes[n]) for n, a in zip(shapes, np.split(flat, ends), strict=False)}

    def evaluate(flat: Array) -> tuple[float, Array]:
        value, gradients = objective.evaluate(named(flat), range(len(objective.batches)))
        return value, np.concatenate([gradient.ravel() for gradient in gradients.values()])

    def note(intermediate_result: Any) -> None:
        history.append(float(intermediate_result.fun))
        # How many iterations it will take is not known.
        advance(max(1 / most, 0.02 * 0.98 ** len(history)))

    options = {"maxiter": most, "maxfun": 20 * most, "maxcor": 20, "ftol": objective.settings.tol}
    result = optimize.minimize(
        evaluate, np.zeros(ends[-1]), jac=True, method="L-BFGS-B", callback=note, options=options
    )
    if result.status == 1:
        checks.warn(f"L-BFGS has not converged after {most} iterations; raise max_iter or l2")
    return named(result.x), history


def _adam(
    objective: Objective, rng: "np.random.Generator", advance: Callable[[float], object]
) -> tuple[Any, list[float]]:
    settings = objective.settings
    weights = objective.free
    count = len(objective.batches)
    steps, rate = _SCHEDULES["unary" in weights]
    epochs = settings.max_iter or int(np.clip(steps / count, *_EPOCHS))
    optimizer = AdamW(objective.backend, weights, dict.fromkeys(weights, (1.0, 0.0)), 10.0, 100)
    size = max(map(len, objective.labels))
    dropout = None
    history = []
    if settings.hidden and "unary" in weights:
        dropout = RandomPool.dropout(_DROPOUT, size * max(settings.hidden), np.float64, rng)
    for _ in range(epochs):
        history.append(0.0)
        for i in rng.permutation(count).tolist():
            value, gradients = objective.evaluate(optimizer.weights, [i], dropout)
            history[-1] += value
            for name, gradient in gradients.items():
                np.multiply(gradient, -count / objective.size, out=optimizer.gradients[name])
            optimizer.step(rate * (1 - optimizer.count / (epochs * count)))
        advance(1 / epochs)
    return optimizer.named(optimizer.average.copy()), history


def _start(
    batches: Sequence[GraphBatch], settings: CrfSettings, rng: "np.random.Generator"
) -> Network:
    first = batches[0]
    scaling = np.empty((2, 0))
    n_features = first.features.shape[1]
    k = first.n_classes
    encoder = MLP(n_features, tuple(settings.hidden))
    weights = encoder.initial_weights(rng)
    width = encoder.width + settings.intercept
    weights["unary"] = np.zeros((1 if settings.shared else first.first[1], width, k))
    weights["pairwise"] = np.zeros((first.n_groups, first.edge_features.shape[1], k * k))
    if settings.hidden:
        size = sum(batch.features.shape[0] for batch in batches)
        mean = sum(batch.features.sum(axis=0) for batch in batches) / size
        variance = sum(np.square(batch.features - mean).sum(axis=0) for batch in batches) / size
        varies = variance > 1e-24 * mean**2
        scaling = np.array([mean, np.where(varies, np.sqrt(variance), np.maximum(abs(mean), 1))])
    return Network(weights, scaling)


def _solve(
    backend: Backend,
    rows: tuple[Sequence[Example], Sequence[Array], int],
    settings: CrfSettings,
    rng: "np.random.Generator",
    advance: Callable[[float], object],
    frozen: Network | None = None,
) -> Fit:
    """Fit all the weights; or only the pairwise ones, beside a `frozen` network's others."""
    examples, codes, n_classes = rows
    loopy = any(has_loop(example.edges) for example in examples)
    smooth = settings.soft and not settings.hidden and not loopy
    order = range(len(examples)) if smooth else rng.permutation(len(examples)).tolist()
    size = _FULL_BATCH if smooth else _MINIBATCH
    batches = list(make_batches(examples, order, size, n_classes, settings.shared, settings.hidden))
    start = _start(batches, settings, rng)
    if frozen:
        start = frozen._replace(weights={**frozen.weights, "pairwise": start.weights["pairwise"]})
    objective = Objective(backend, batches, codes, settings, start, bool(frozen))
    whitened, history = _lbfgs(objective, advance) if smooth else _adam(objective, rng, advance)
    value, _ = objective.evaluate(whitened, range(len(batches)))
    approximation = _APPROXIMATIONS[settings.soft] if loopy else None
    return Fit(objective.network(whitened), value, history, approximation)


def train(
    backend: Backend,
    examples: Sequence[Example],
    codes: Sequence[Array],
    n_classes: int,
    settings: CrfSettings,
    rng: "np.random.Generator",
    advance: Callable[[float], object],
) -> Fit:
    """Fit the weights, telling `advance` of each further share of the work."""
    piecewise = settings.piecewise
    if piecewise is None:
        large = (e for e in examples if math.prod(e.shape) > _MOST_JOINT_VARIABLES)
        piecewise = settings.soft and any(has_loop(example.edges) for example in large)
    if not piecewise:
        return _solve(backend, (examples, codes, n_classes), settings, rng, advance)

    def half(share: float) -> None:
        advance(share / 2)

    bare = [e._replace(edges=e.edges[:0], edge_features=e.edge_features[:0]) for e in examples]
    alone = _solve(backend, (bare, codes, n_classes), settings, rng, half).network
    fit = _solve(backend, (examples, codes, n_classes), settings, rng, half, alone)
    parts = "piecewise: the variables alone, and then the edges", fit.approximation
    return fit._replace(approximation="; ".join(filter(None, parts)))
