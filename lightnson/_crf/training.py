"""Minimise l2 / 2 · ‖w‖² + Σ loss: by L-BFGS for an exact linear likelihood, and else by Adam."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize

from .. import _checks, _encoder
from .._optimizer import AdamW
from ..backends.families import Array
from ..backends.protocol import Backend
from .batch import SWEEPS, Batch, make_batches
from .energies import Network
from .examples import Example
from .structure import has_loop
from .whitening import fit_whitener

_FULL_BATCH, _MINIBATCH = 2048, 256  # variables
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


class Settings(NamedTuple):
    """The estimator's arguments that concern training, checked."""

    l2: float
    hidden: tuple[int, ...]
    soft: bool  # the likelihood, and not the margin
    piecewise: bool | None
    shared: bool
    intercept: bool
    max_iter: int | None
    tol: float


class Fit(NamedTuple):
    """The outcome of training."""

    network: Network
    objective: float
    history: list[float]
    approximation: str | None


class _Problem:
    """The objective, as a function of weights in whitened coordinates."""

    def __init__(
        self,
        backend: Backend,
        batches: Sequence[Batch],
        codes: Sequence[Array],
        settings: Settings,
        start: Network,
        only_pairs: bool,
    ) -> None:
        self.backend, self.batches, self.settings, self.start = backend, batches, settings, start
        self.labels = [batch.join(codes) for batch in batches]
        self.size = sum(map(len, self.labels))
        k, labels = batches[0].n_classes, np.concatenate(self.labels)
        pairs = np.concatenate([y[b.edges] for b, y in zip(batches, self.labels, strict=True)])
        pairs = pairs[(pairs >= 0).all(axis=1)] @ [k, 1]
        inputs = {"pairwise": ([batch.edge_features for batch in batches], pairs)}
        # Where the search begins, for the weights that it may change.
        self.free = {k: w for k, w in start.weights.items() if k == "pairwise" or not only_pairs}
        if not settings.hidden and not only_pairs:
            inputs["unary"] = [batch.features for batch in batches], labels[labels >= 0]
        self._whiteners = {}
        for name, (rows, outputs) in inputs.items():
            shape, curvature = start.weights[name].shape, self.size / 4 / k
            counts = np.bincount(outputs, minlength=shape[2])
            self._whiteners[name] = fit_whitener(rows, shape, counts, settings.l2, curvature)

    def network(self, whitened: Mapping[str, Array]) -> Network:
        changed = {name: w.weights(whitened[name]) for name, w in self._whiteners.items()}
        return self.start._replace(weights={**self.start.weights, **whitened, **changed})

    def evaluate(
        self,
        whitened: Mapping[str, Array],
        chosen: Sequence[int],
        dropout: _encoder.Strip | None = None,
    ) -> tuple[float, dict[str, Array]]:
        """Return these batches' loss with their share of the penalty, and its gradient."""
        network, soft = self.network(whitened), self.settings.soft
        l2 = self.settings.l2 * sum(len(self.labels[i]) for i in chosen) / self.size

        def of_batch(i: int) -> tuple[float, dict[str, Array]]:
            return network.gradient(self.backend, self.batches[i], self.labels[i], soft, dropout)

        value = l2 / 2 * sum(np.square(w).sum() for w in network.weights.values())
        total = {name: l2 * w for name, w in network.weights.items() if name in self.free}
        step = 16 * self.backend.n_threads  # so that not all the gradients exist at once
        for first in range(0, len(chosen), step):
            for loss, gradients in self.backend.map(of_batch, chosen[first : first + step]):
                value += loss
                for name in total:
                    total[name] += gradients[name]
        return float(value), total | {n: w.pull_back(total[n]) for n, w in self._whiteners.items()}


def _lbfgs(problem: _Problem, advance: Callable[[float], object]) -> tuple[Any, list[float]]:
    shapes = {name: w.shape for name, w in problem.free.items()}
    ends, history = np.cumsum([math.prod(shape) for shape in shapes.values()]), []
    most = problem.settings.max_iter or _MOST_ITERATIONS

    def named(flat: Array) -> dict[str, Array]:
        return {n: a.reshape(shapes[n]) for n, a in zip(shapes, np.split(flat, ends), strict=False)}

    def objective(flat: Array) -> tuple[float, Array]:
        value, gradients = problem.evaluate(named(flat), range(len(problem.batches)))
        return value, np.concatenate([gradient.ravel() for gradient in gradients.values()])

    def note(intermediate_result: Any) -> None:
        history.append(float(intermediate_result.fun))
        # How many iterations it will take is not known.
        advance(max(1 / most, 0.02 * 0.98 ** len(history)))

    options = {"maxiter": most, "maxfun": 20 * most, "maxcor": 20, "ftol": problem.settings.tol}
    result = optimize.minimize(
        objective, np.zeros(ends[-1]), jac=True, method="L-BFGS-B", callback=note, options=options
    )
    if result.status == 1:
        _checks.warn(f"L-BFGS has not converged after {most} iterations; raise max_iter or l2")
    return named(result.x), history


def _adam(
    problem: _Problem, rng: "np.random.Generator", advance: Callable[[float], object]
) -> tuple[Any, list[float]]:
    settings, weights, count = problem.settings, problem.free, len(problem.batches)
    steps, rate = _SCHEDULES["unary" in weights]
    epochs = settings.max_iter or int(np.clip(steps / count, *_EPOCHS))
    optimizer = AdamW(problem.backend, weights, dict.fromkeys(weights, (1.0, 0.0)), 10.0, 100)
    size, dropout, history = max(map(len, problem.labels)), None, []
    if "layer0.weight" in weights:
        dropout = _encoder.Strip.dropout(_DROPOUT, size * max(settings.hidden), np.float64, rng)
    for _ in range(epochs):
        history.append(0.0)
        for i in rng.permutation(count).tolist():
            value, gradients = problem.evaluate(optimizer.weights, [i], dropout)
            history[-1] += value
            for name, gradient in gradients.items():
                np.multiply(gradient, -count / problem.size, out=optimizer.gradients[name])
            optimizer.step(rate * (1 - optimizer.count / (epochs * count)))
        advance(1 / epochs)
    return optimizer.named(optimizer.average.copy()), history


def _start(batches: Sequence[Batch], settings: Settings, rng: "np.random.Generator") -> Network:
    first, scaling = batches[0], np.empty((2, 0))
    n_features, k = first.features.shape[1], first.n_classes
    weights = _encoder.initial_weights(n_features, settings.hidden, rng)
    width = (n_features, *settings.hidden)[-1] + settings.intercept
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
    settings: Settings,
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
    problem = _Problem(backend, batches, codes, settings, start, bool(frozen))
    whitened, history = _lbfgs(problem, advance) if smooth else _adam(problem, rng, advance)
    objective, _ = problem.evaluate(whitened, range(len(batches)))
    approximation = _APPROXIMATIONS[settings.soft] if loopy else None
    return Fit(problem.network(whitened), objective, history, approximation)


def train(
    backend: Backend,
    examples: Sequence[Example],
    codes: Sequence[Array],
    n_classes: int,
    settings: Settings,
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
