"""Minimise the objective: by L-BFGS for an exact linear likelihood, and else by Adam."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from lightnson._base import checks
from lightnson._networks.mlp import MLP
from lightnson._networks.noise import N_STARTS, Masks, dropout_pool
from lightnson._networks.optimizer import AdamW
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .batch import SWEEPS, GraphBatch, make_batches
from .energies import Network
from .examples import Example
from .objective import CrfSettings, Objective
from .structure import has_loop

_LBFGS_BATCH = 2048  # variables that a thread takes at a time; every iteration sees all batches
_MOST_ITERATIONS = 1000
_EVALUATIONS_PER_ITERATION = 20  # SciPy's longest line search, so that iterations run out first
_LBFGS_MEMORY = 20  # the past steps from which it estimates the curvature
# L-BFGS may stop at any time, so each iteration reports this share of the progress that is left.
_PROGRESS_SHARE = 0.02

_ADAM_BATCH = 256  # variables in a step
_ADAM_STEPS = 6000
_ADAM_RATE = 0.01  # of the first step; it falls linearly to 0
_PAIRWISE_STEPS = 500  # the same two, where only the few pairwise weights are fitted
_PAIRWISE_RATE = 0.05
_LEAST_EPOCHS = 2
_MOST_EPOCHS = 500
_MAX_GRADIENT_NORM = 10.0
_AVERAGED_STEPS = 100  # the result is a running average of the weights over about so many steps
_DROPOUT = 0.25  # the share of the hidden units that each step leaves out

_CONSTANT_VARIANCE = 1e-24  # times its squared mean: a feature with less varies only by rounding
# On larger graphs with loops, the likelihood leaves the variables' own energies so weak that
# the most probable labeling is all one class.
_MOST_JOINT_VARIABLES = 64

# What `Fit.approximation` may say.
_BETHE = f"Bethe, by {SWEEPS} sweeps of loopy belief propagation"
_TRWS = "TRW-S for the loss-augmented labels, wherever no graph cut applied"
_PIECEWISE = "piecewise: the variables alone, and then the edges"


class Fit(NamedTuple):
    """The outcome of training."""

    network: Network
    objective: float  # its final value
    history: list[float]  # its value by iteration or epoch
    approximation: str | None  # what stood in for the exact objective, if anything did


def _lbfgs(objective: Objective, advance: Callable[[float], object]) -> tuple[Any, list[float]]:
    """Return the best coordinates, and the objective's value after each iteration."""
    shapes = {name: w.shape for name, w in objective.free.items()}
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])
    history = []
    most = objective.settings.max_iter or _MOST_ITERATIONS

    def named(flat: Array) -> dict[str, Array]:
        parts = zip(shapes, np.split(flat, ends[:-1]), strict=True)
        return {name: part.reshape(shapes[name]) for name, part in parts}

    def evaluate(flat: Array) -> tuple[float, Array]:
        value, gradients = objective.evaluate(named(flat), range(len(objective.batches)))
        return value, np.concatenate([gradient.ravel() for gradient in gradients.values()])

    def record(intermediate_result: Any) -> None:  # SciPy looks for an argument of this name
        history.append(float(intermediate_result.fun))
        left = (1 - _PROGRESS_SHARE) ** len(history)
        advance(max(1 / most, _PROGRESS_SHARE * left))

    options = {
        "maxiter": most,
        "maxfun": _EVALUATIONS_PER_ITERATION * most,
        "maxcor": _LBFGS_MEMORY,
        "ftol": objective.settings.tol,
    }
    result = optimize.minimize(
        evaluate, np.zeros(ends[-1]), jac=True, method="L-BFGS-B", callback=record, options=options
    )
    if result.status == 1:
        checks.warn(f"L-BFGS has not converged after {most} iterations; raise max_iter or l2")
    return named(result.x), history


def _adam(
    objective: Objective, rng: "np.random.Generator", advance: Callable[[float], object]
) -> tuple[Any, list[float]]:
    """Return the running average of the coordinates, and the objective's value by epoch."""
    settings = objective.settings
    weights = objective.free
    n_batches = len(objective.batches)
    only_pairs = "unary" not in weights
    steps = _PAIRWISE_STEPS if only_pairs else _ADAM_STEPS
    rate = _PAIRWISE_RATE if only_pairs else _ADAM_RATE
    epochs = settings.max_iter or int(np.clip(steps / n_batches, _LEAST_EPOCHS, _MOST_EPOCHS))
    # All weights learn at the full rate. They need no decay, since the objective has the penalty.
    rate_and_decay = dict.fromkeys(weights, (1.0, 0.0))
    optimizer = AdamW(
        objective.backend, weights, rate_and_decay, _MAX_GRADIENT_NORM, _AVERAGED_STEPS
    )
    pool = None
    if settings.hidden and not only_pairs:
        most_activations = max(map(len, objective.labels)) * objective.start.encoder.n_masked
        pool = dropout_pool(_DROPOUT, most_activations, np.float64, rng)
    # AdamW maximises, so it is given minus the gradient per variable of an average batch.
    gradient_scale = -n_batches / objective.n_variables
    history = []
    for _ in range(epochs):
        total = 0.0
        for i in rng.permutation(n_batches).tolist():
            dropout = None if pool is None else Masks(pool[rng.integers(N_STARTS) :])
            value, gradients = objective.evaluate(optimizer.weights, [i], dropout)
            total += value
            for name, gradient in gradients.items():
                np.multiply(gradient, gradient_scale, out=optimizer.gradients[name])
            optimizer.step(rate * (1 - optimizer.count / (epochs * n_batches)))
        history.append(total)
        advance(1 / epochs)
    return optimizer.named(optimizer.average.copy()), history


def _scaling(batches: Sequence[GraphBatch]) -> Array:
    """Return the features' means and standard deviations, (2, F).

    A constant feature has its own size as its scale, or 1 if that is more.
    """
    n = sum(batch.features.shape[0] for batch in batches)
    mean = sum(batch.features.sum(axis=0) for batch in batches) / n
    variance = sum(np.square(batch.features - mean).sum(axis=0) for batch in batches) / n
    varies = variance > _CONSTANT_VARIANCE * mean**2
    return np.array([mean, np.where(varies, np.sqrt(variance), np.maximum(abs(mean), 1))])


def _start(
    batches: Sequence[GraphBatch], settings: CrfSettings, rng: "np.random.Generator"
) -> Network:
    """Return a network with a random encoder, whose energies are all 0."""
    batch = batches[0]
    k = batch.n_classes
    encoder = MLP(batch.features.shape[1], tuple(settings.hidden))
    weights = encoder.initial_weights(rng)
    n_groups = 1 if settings.shared else math.prod(batch.examples[0].shape)
    width = encoder.width + 1 if settings.intercept else encoder.width
    weights["unary"] = np.zeros((n_groups, width, k))
    weights["pairwise"] = np.zeros((batch.n_groups, batch.edge_features.shape[1], k * k))
    return Network(weights, _scaling(batches) if settings.hidden else np.empty((2, 0)))


def _solve(
    backend: Backend,
    examples: Sequence[Example],
    codes: Sequence[Array],
    n_classes: int,
    settings: CrfSettings,
    rng: "np.random.Generator",
    advance: Callable[[float], object],
    frozen: Network | None = None,
) -> Fit:
    """Fit all the weights; or only the pairwise ones, beside a `frozen` network's others."""
    loopy = any(has_loop(example.edges) for example in examples)
    use_lbfgs = settings.soft and not settings.hidden and not loopy
    order = range(len(examples)) if use_lbfgs else rng.permutation(len(examples)).tolist()
    size = _LBFGS_BATCH if use_lbfgs else _ADAM_BATCH
    batches = list(make_batches(examples, order, size, n_classes, settings.shared, settings.hidden))
    start = _start(batches, settings, rng)
    if frozen:
        start = frozen._replace(weights={**frozen.weights, "pairwise": start.weights["pairwise"]})
    objective = Objective(backend, batches, codes, settings, start, only_pairs=frozen is not None)
    whitened, history = _lbfgs(objective, advance) if use_lbfgs else _adam(objective, rng, advance)
    value, _ = objective.evaluate(whitened, range(len(batches)))
    approximation = None
    if loopy:
        approximation = _BETHE if settings.soft else _TRWS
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
        return _solve(backend, examples, codes, n_classes, settings, rng, advance)

    def advance_half(share: float) -> None:
        advance(share / 2)

    edgeless = [e._replace(edges=e.edges[:0], edge_features=e.edge_features[:0]) for e in examples]
    unary = _solve(backend, edgeless, codes, n_classes, settings, rng, advance_half).network
    fit = _solve(backend, examples, codes, n_classes, settings, rng, advance_half, frozen=unary)
    approximation = f"{_PIECEWISE}; {fit.approximation}" if fit.approximation else _PIECEWISE
    return fit._replace(approximation=approximation)
