"""Train one member: a steady learning rate until validation stalls, then a decay to zero."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from .._encoder import Strip
from .._member import Member
from .._optimizer import AdamW
from ..backends import threads
from ..backends.families import Array
from ..backends.protocol import Backend
from .batches import Batches
from .data import Rows
from .validation import Scorer, Validation

_STEADY_SHARE = 0.5  # of `max_epochs`, at the most
_WARM_UP_STEPS = 20
_PATH_RATE = 0.1  # the linear path starts near its optimum, and all its inputs pull at once


@dataclass
class History:
    """Mean log densities by epoch, in the user's units."""

    train: list[float] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)
    steady_epochs: int = 0  # those before the decay that led to the weights that were kept
    decay_epochs: int = 0
    overfitted: bool = False  # whether it stalled, and the decay did not help either
    diverged: bool = False


def _settings(member: Member) -> dict[str, tuple[float, float]]:
    """Return each weight's factor on the rate, and its decay."""
    recipe = member.recipe
    settings = {
        name: (1.0, recipe.weight_decay * name.endswith("weight")) for name in member.weights
    }
    return settings | {"path": (_PATH_RATE, 0.0), "head.bias": (recipe.bias_rate, 0.0)}


class _Trainer:
    """The state of one member's training, and the best weights so far."""

    def __init__(
        self,
        backend: Backend,
        member: Member,
        data: Rows,
        runs: Array,
        validation: Validation | None,
        rng: "np.random.Generator",
    ) -> None:
        self.backend, self.history, recipe = backend, History(), member.recipe
        self.optimizer = AdamW(backend, member.weights, _settings(member), 1.0, horizon=100)
        self.member = member.on(backend, self.optimizer.weights)
        self.averaged = member.on(backend, self.optimizer.named(self.optimizer.average))
        self.batches = Batches(self.member, data, runs, rng)
        size = min(recipe.batch_size, len(runs) * data.run)
        self.dropout = self.noise = None
        if recipe.dropout and recipe.hidden:
            most = size * max(recipe.hidden)
            self.dropout = Strip.dropout(recipe.dropout, most, data.dtype, rng).on(backend)
        if recipe.input_noise:
            most = size * member.features.size
            self.noise = Strip.normal(recipe.input_noise, most, data.dtype, rng).on(backend)
        self.rate = recipe.learning_rate
        self.best = self.optimizer.average.copy()
        self.validation = validation and Scorer(backend, validation, member)
        self.best_score = self.validation(self.member) if self.validation else -math.inf
        # Some training rows, on which to tell divergence from an outlier in a batch.
        some = Validation(data, data.load_first(runs, 256), rng)
        self.probe = Scorer(backend, some, member)
        self.hopeless = self.probe(self.member) - 10 - 2 * len(data.outputs.maps)

    def _steps(self, first: float, last: float) -> list[Array]:
        """Take an epoch's steps. Return each one's log density and squared gradient, in turn."""
        backend, optimizer, results = self.backend, self.optimizer, []
        for step, batch in enumerate(self.batches.epoch(backend)):
            threads.checkpoint()
            if self.noise:
                features = batch.features
                features += self.noise.cut(features)
            results.append(self.member.gradient(backend, batch, optimizer.gradients, self.dropout))
            share = first + (last - first) * min(step / self.batches.per_epoch, 1)
            warmth = min((optimizer.count + 1) / _WARM_UP_STEPS, 1)
            results.append(optimizer.step(self.rate * share * warmth))
        return results

    def epoch(self, first: float, last: float) -> bool:
        """Train with the rate falling between these shares of its peak. Return if that gained."""
        optimizer, steps, score = self.optimizer, self._steps(first, last), math.inf
        terms = self.validation.terms(self.averaged) if self.validation else []
        results = self.backend.to_host(steps + terms)  # the epoch's one wait for a device
        values, squares = np.array(results[: len(steps)], np.float64).reshape(-1, 2).T
        self.history.train.append(float(np.mean(values)) + self.batches.log_jacobian)
        if self.validation:
            score = self.validation.reduce(results[len(steps) :])
            self.history.validation.append(score)
        # A batch is scored before its step, so a young model is probed whatever its batches say.
        doubtful = optimizer.count <= _WARM_UP_STEPS or not self.history.train[-1] > self.hopeless
        stuck = 2 * np.isfinite(squares).sum() <= len(squares)
        if stuck or (doubtful and self.probe(self.member) < self.hopeless):
            self.history.diverged = True
            self.rate /= 10
            optimizer.restart(self.best)
            return False
        if gained := score >= self.best_score:
            self.best_score, self.best[:] = score, optimizer.average
        return gained


def train(
    backend: Backend,
    member: Member,
    data: Rows,
    runs: Array,
    validation: Validation | None,
    rng: "np.random.Generator",
    progress: Callable[[int], object],
) -> tuple[Member, History]:
    """Train on these runs, and return the averaged weights that did best on the validation rows.

    Without validation rows this takes exactly `max_epochs`. `progress` is told of epochs
    that are done or no longer needed.
    """
    recipe = member.recipe
    if validation and not validation.seen(member).any():
        validation = None
    with np.errstate(all="ignore"):  # overflow is noticed by its result
        trainer = _Trainer(backend, member, data, runs, validation, rng)
        history, epoch = trainer.history, 0
        while epoch < int(_STEADY_SHARE * recipe.max_epochs):
            epoch += 1
            if trainer.epoch(1, 1) or not validation:
                history.steady_epochs = epoch
            progress(1)
            if epoch - history.steady_epochs >= recipe.patience:
                break

        length = recipe.max_epochs - epoch
        if stalled := epoch - history.steady_epochs >= recipe.patience:
            trainer.optimizer.restart(trainer.best)
            length = min(length, max(history.steady_epochs, recipe.patience // 2, 1))
        for done in range(length):
            if trainer.epoch(1 - done / length, 1 - (done + 1) / length):
                history.decay_epochs = done + 1
            progress(1)
    history.overfitted = stalled and 2 * history.decay_epochs < length
    progress(recipe.max_epochs - epoch - length)
    (best,) = backend.to_host([trainer.best])
    return member.with_weights(trainer.optimizer.named(best)), history
