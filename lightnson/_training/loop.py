"""Train one member: a steady learning rate until validation stalls, then a decay to zero."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from .._encoder import Strip
from .._member import Member
from .._optimizer import AdamW
from ..backends import threads
from ..backends.families import Array
from ..backends.protocol import Backend
from .completions import Completions
from .data import Block, Rows
from .validation import Validation

_STEADY_SHARE = 0.5  # of `max_epochs`, at the most
_BLOCK_CELLS = 1 << 23  # features that are expanded at once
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


class _Batches:
    """A member's training rows, shuffled anew in each epoch."""

    def __init__(self, member: Member, data: Rows, runs: Array, rng: "np.random.Generator") -> None:
        self._member, self._data, self._rng = member, data, rng
        width = member.features.size + 4 * len(data.outputs.maps)
        n_blocks = min(math.ceil(len(runs) * data.run * width / _BLOCK_CELLS), len(runs))
        self._blocks = np.array_split(rng.permutation(runs), n_blocks)
        self._completions = [Completions() for _ in self._blocks]
        self._loaded: tuple[int, Block, Array] | None = None
        self.per_epoch = n_blocks * math.ceil(
            len(self._blocks[0]) * data.run / member.recipe.batch_size
        )
        self.log_jacobian = 0.0  # the mean over the latest block

    def epoch(self, backend: Backend) -> Iterator[tuple[Array, Array, Array]]:
        """Yield features (n, F), outputs (D, n), and row weights that sum to about 1."""
        member, outputs, rng = self._member, self._data.outputs, self._rng
        dtype = member.layout.dtype
        for index in rng.permutation(len(self._blocks)):
            if self._loaded is None or self._loaded[0] != index:
                block = self._data.load(self._blocks[index])
                self._loaded = index, block, member.features.expand(block.x, dtype)
            _, block, features = self._loaded
            n = len(features)
            if not n:
                continue
            z, log_slope = outputs.forward(outputs.spread(block.y, rng))
            self.log_jacobian = float(log_slope.sum(axis=0) @ block.weights) / n
            z = z.astype(dtype)
            self._completions[index].fill(backend, member, block.x, z, rng)
            # Batches of nearly equal size, so that the last is not a noisy handful.
            most = member.recipe.batch_size
            size = min(most, 32 * math.ceil(n / math.ceil(n / most) / 32))
            order, weights = rng.permutation(n), (block.weights / min(size, n)).astype(dtype)
            for start in range(0, n, size):
                rows = order[start : start + size]
                yield features.take(rows, axis=0), z.take(rows, axis=1), weights[rows]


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
        self.backend, self.validation, self.history = backend, validation, History()
        recipe = member.recipe
        self.optimizer = AdamW(backend, member.weights, _settings(member), 1.0, horizon=100)
        self.member = member.with_weights(self.optimizer.weights)
        self.averaged = member.with_weights(self.optimizer.named(self.optimizer.average))
        self.batches = _Batches(self.member, data, runs, rng)
        size = min(recipe.batch_size, len(runs) * data.run)
        self.dropout = self.noise = None
        if recipe.dropout and recipe.hidden:
            self.dropout = Strip.dropout(recipe.dropout, size * max(recipe.hidden), data.dtype, rng)
        if recipe.input_noise:
            self.noise = Strip.normal(
                recipe.input_noise, size * member.features.size, data.dtype, rng
            )
        self.rate = recipe.learning_rate
        self.best = self.optimizer.average.copy()
        self.best_score = validation.score(backend, member) if validation else -math.inf
        # Some training rows, on which to tell divergence from an outlier in a batch.
        self.probe = Validation(data, data.load(runs[: 256 // data.run]), rng)
        self.hopeless = self.probe.score(backend, member) - 10 - 2 * len(data.outputs.maps)

    def epoch(self, first: float, last: float) -> bool:
        """Train with the rate falling between these shares of its peak. Return if that gained."""
        backend, optimizer, values, skipped = self.backend, self.optimizer, [], 0
        for step, batch in enumerate(self.batches.epoch(backend)):
            threads.checkpoint()
            if self.noise:
                batch[0][:] += self.noise.cut(batch[0])
            values.append(self.member.gradient(backend, batch, optimizer.gradients, self.dropout))
            share = first + (last - first) * min(step / self.batches.per_epoch, 1)
            warmth = min((optimizer.count + 1) / _WARM_UP_STEPS, 1)
            skipped += not optimizer.step(self.rate * share * warmth)
        self.history.train.append(float(np.mean(values)) + self.batches.log_jacobian)
        score = self.validation.score(backend, self.averaged) if self.validation else math.inf
        if self.validation:
            self.history.validation.append(score)
        # A batch is scored before its step, so a young model is probed whatever its batches say.
        doubtful = optimizer.count <= _WARM_UP_STEPS or not self.history.train[-1] > self.hopeless
        if 2 * skipped >= len(values) or (
            doubtful and self.probe.score(backend, self.member) < self.hopeless
        ):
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
    return member.with_weights(trainer.optimizer.named(trainer.best)), history
