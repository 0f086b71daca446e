"""One member's training. The rate is steady until validation stalls, and then decays to zero."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from lightnson._estimators.member import OWN, SHARED, Member
from lightnson._estimators.recipe import Recipe
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend
from lightnson.nn._optimizer import FlatAdamW

from .rows import Rows
from .steps import Blocks, Steps
from .validation import Scorer, Validation

_WARM_UP_STEPS = 20
_PATH_RATE = 0.1  # the linear path starts near its optimum, and all its inputs pull at once
_OWN_PLACE_RATE = 0.3  # what one place of a grid learns alone rests on fewer values
_MAX_GRADIENT_NORM = 1.0
_AVERAGED_STEPS = 100
_PROBE_ROWS = 256
# Training has diverged when its log density lies this far below that at its start.
_DIVERGED_NATS = 10
_DIVERGED_NATS_PER_OUTPUT = 2
# Among hundreds of epochs, some will suit a few validation rows by luck. So a gain on the training
# rows that the validation rows do not share counts against an epoch, as if it were so many rows.
_SCEPTICAL_ROWS = 10
_TRUSTED_ROWS = 40  # from so many validation rows on, luck is small and it does not count

_STEADY_SHARE = 0.5  # of `max_epochs`, at the most


@dataclass
class History:
    """Mean log densities by epoch, in the user's units, and how training ended."""

    train: list[float] = field(default_factory=list)
    validation: list[float] = field(default_factory=list)
    diverged: bool = False

    def after(self, earlier: Mapping[str, list[float]]) -> dict[str, list[float]]:
        """Return the densities by name, appended to those of earlier fits."""
        curves = {"train": self.train, "validation": self.validation}
        return {name: earlier.get(name, []) + curve for name, curve in curves.items()}


def _rates_and_decays(member: Member) -> dict[str, tuple[float, float]]:
    """Return for each array of weights its factor on the learning rate, and its weight decay."""
    recipe = member.recipe
    decayed = member.encoder.decayed | {"head.weight", SHARED, OWN}
    factors = {"path": _PATH_RATE, "head.bias": recipe.bias_rate, OWN: _OWN_PLACE_RATE}
    return {
        name: (factors.get(name, 1.0), recipe.weight_decay if name in decayed else 0.0)
        for name in member.weights
    }


class Trainer:
    """Trains a member on some runs of rows, and keeps the best averaged weights so far.

    Without validation rows, the best weights are the latest.
    """

    def __init__(
        self,
        backend: Backend,
        member: Member,
        rows: Rows,
        runs: Array,
        validation: Validation | None,
        rng: "np.random.Generator",
        rate_share: float = 1.0,
    ) -> None:
        recipe = member.recipe
        self.history = History()
        self._backend = backend
        self._start = member
        self._rate = rate_share * recipe.learning_rate
        self._optimizer = FlatAdamW(
            backend, member.weights, _rates_and_decays(member), _MAX_GRADIENT_NORM, _AVERAGED_STEPS
        )
        self._member = member.on(backend, self._optimizer.weights)
        self._blocks = Blocks(backend, self._member, rows, runs, rng)
        self._steps = Steps(
            backend,
            self._member,
            self._optimizer,
            self._blocks.buffer,
            self._blocks.batch_size,
            rng,
        )

        self._best = self._optimizer.average.copy()
        self._best_score = -math.inf
        self._validation = None
        self._scepticism = 0.0
        if validation and validation.seen(member).any():
            averaged = member.on(backend, self._optimizer.named(self._optimizer.average))
            self._validation = Scorer(backend, validation, averaged, often=True)
            self._best_score = self._validation()
            doubt = 1 / validation.n_effective - 1 / _TRUSTED_ROWS
            self._scepticism = _SCEPTICAL_ROWS * max(doubt, 0)
        # Some training rows, on which to tell divergence from an outlier in a batch.
        probed = Validation(rows, rows.load_first(runs, _PROBE_ROWS), rng)
        self._probe = Scorer(backend, probed, self._member, often=False)
        margin = _DIVERGED_NATS + _DIVERGED_NATS_PER_OUTPUT * len(rows.outputs)
        self._best_train = self._probe()
        self._diverged_below = self._best_train - margin
        self._first_lead = self._best_train - self._best_score  # of training over validation rows

    @property
    def validates(self) -> bool:
        """Whether there are validation rows that can judge this member."""
        return self._validation is not None

    def epoch(self, first: float, last: float) -> bool:
        """Train with the rate falling between these shares of its peak. Return if that gained."""
        logs = self._take_steps(first, last)
        terms = self._validation.terms() if self._validation else []
        results = self._backend.to_host(logs + terms)  # the epoch's one wait for a device
        values, squares = np.concatenate(results[: len(logs)], dtype=np.float64).T
        self.history.train.append(float(np.mean(values)) + self._blocks.log_jacobian)
        score = math.inf
        if self._validation:
            score = self._validation.reduce(results[len(logs) :])
            self.history.validation.append(score)
        if self._has_diverged(squares):
            self.history.diverged = True
            self._rate /= 10
            self.rewind()
            return False
        if self._scepticism:
            self._best_train = max(self._best_train, self.history.train[-1])
            score -= self._scepticism * max(self._best_train - score - self._first_lead, 0)
        gained = score >= self._best_score
        if gained:
            self._best_score = score
            self._best[:] = self._optimizer.average
        return gained

    def rewind(self) -> None:
        """Go back to the best weights, with a fresh optimizer."""
        self._optimizer.restart(self._best)

    def best_member(self) -> Member:
        """Return the member with the best weights, on the host."""
        (best,) = self._backend.to_host([self._best])
        return self._start.with_weights(self._optimizer.named(best))

    def _take_steps(self, first: float, last: float) -> list[Array]:
        """Take an epoch's steps, and return each block's log from `Steps.take`."""
        logs = []
        done = 0
        for order in self._blocks.epoch():
            steps = np.arange(self._steps.count(len(order)))
            shares = first + (last - first) * (done + steps) / self._blocks.steps_per_epoch
            warm_up = np.minimum((self._optimizer.count + 1 + steps) / _WARM_UP_STEPS, 1)
            logs.append(self._steps.take(order, self._rate * shares * warm_up))
            done += len(steps)
        return logs

    def _has_diverged(self, squared_gradients: Array) -> bool:
        """Judge the epoch that has just ended."""
        if 2 * np.isfinite(squared_gradients).sum() <= len(squared_gradients):
            return True
        # A batch is scored before its step, so a young model is probed whatever its batches say.
        young = self._optimizer.count <= _WARM_UP_STEPS
        if young or not self.history.train[-1] > self._diverged_below:
            return self._probe() < self._diverged_below
        return False


def run_schedule(trainer: Trainer, recipe: Recipe, progress: Callable[[int], object]) -> None:
    """Step a trainer to its end. Without validation rows, that takes exactly `max_epochs`.

    `progress` is told of epochs that are done or no longer needed.
    """
    n_steady = best_epoch = 0
    stalled = False
    while n_steady < int(_STEADY_SHARE * recipe.max_epochs) and not stalled:
        n_steady += 1
        if trainer.epoch(1, 1) or not trainer.validates:
            best_epoch = n_steady
        stalled = n_steady - best_epoch >= recipe.patience
        progress(1)

    n_decaying = recipe.max_epochs - n_steady
    if stalled:
        trainer.rewind()
        n_decaying = min(n_decaying, max(best_epoch, recipe.patience // 2, 1))
    for done in range(n_decaying):
        trainer.epoch(1 - done / n_decaying, 1 - (done + 1) / n_decaying)
        progress(1)
    progress(recipe.max_epochs - n_steady - n_decaying)
