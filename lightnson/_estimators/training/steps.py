"""The training step, described once for every backend, and the blocks of rows that feed it.

Missing outputs are drawn as a block is loaded. By Fisher's identity, the gradient of the likelihood
of what was observed is the mean of the ordinary gradient over the posterior of what was not. Each
incomplete row keeps one Markov chain on that posterior, which moves on before every epoch. A range
is a missing value with limits. Where there are any, an output on which no other depends needs no
chain, since the backend takes its probability.
"""

import math
from collections.abc import Iterator

import numpy as np

from lightnson._estimators.member import Member
from lightnson._inference import moves
from lightnson._inference.components import Component, fill, leaves, random_noise
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend, Batch, Draw, Feed, Step, StepInputs
from lightnson.nn._layers import N_STARTS, Masks, dropout_pool
from lightnson.nn._optimizer import FlatAdamW

from .rows import RowBlock, Rows, shuffle

_FIRST_ROUNDS = 12
_ROUNDS = 2
_ROWS_AT_ONCE = 2048

_BLOCK_CELLS = 1 << 23  # features that are expanded at once
_CELLS_PER_OUTPUT = 4  # for its copies in float64
_LANES = 32  # the CPU's kernels take so many rows at a time


def empty_rows(backend: Backend, member: Member, n: int, n_values: int) -> Batch:
    """Return room on the device for n training rows, with so many outputs and limits in each."""
    shapes = (n, member.features.size), (n_values, n), (n,)
    return Batch(*(backend.empty(shape, member.layout.dtype) for shape in shapes))


class Steps:
    """Takes a member's steps through a block of rows, with no word from the host in between.

    Args:
        backend: Where the steps run.
        member: The member on the device, with the optimizer's weights.
        optimizer: Its optimizer.
        block: The buffer that holds the rows. The caller fills it.
        batch_size: The rows in a step.
        rng: Draws the masks.
    """

    def __init__(
        self,
        backend: Backend,
        member: Member,
        optimizer: FlatAdamW,
        block: Batch,
        batch_size: int,
        rng: "np.random.Generator",
    ) -> None:
        self._backend = backend
        self._optimizer = optimizer
        self._batch_size = batch_size
        self._rng = rng
        recipe = member.recipe
        dtype = member.layout.dtype

        masks = np.empty(0, dtype)
        n_masks = batch_size * member.encoder.n_masked if recipe.dropout else 0
        if n_masks:
            masks = dropout_pool(recipe.dropout, n_masks, dtype, rng)
        most_steps = self.count(len(block.weights))
        self._feed = feed = Feed(
            block=block,
            order=backend.empty((len(block.weights),), np.int64),
            masks=backend.to_device(masks),
            draws=backend.empty((most_steps, len(Draw._fields)), np.int64),
            steps=backend.empty((most_steps, len(Step._fields)), np.float64),
            log=backend.full((most_steps, 2), 0, dtype),
            cursor=backend.empty((1,), np.int64),
        )
        inputs = StepInputs(
            batch=empty_rows(backend, member, batch_size, len(block.y)),
            masks=backend.empty((n_masks,), dtype),
            step=backend.empty((len(Step._fields),), np.float64),
        )

        def step(backend: Backend) -> list[Array]:
            backend.begin_step(feed, inputs)
            dropout = Masks(inputs.masks) if n_masks else None
            value = member.gradient(backend, inputs.batch, optimizer.gradients, dropout)
            squares = optimizer.apply(backend, inputs.step)
            backend.end_step(feed, value, squares)
            return []

        self._repeat = backend.record(step, [*optimizer.buffers, feed.log, feed.cursor])

    def count(self, n_rows: int) -> int:
        """Return the number of steps through so many rows."""
        return -(-n_rows // self._batch_size)

    def take(self, order: Array, rates: Array) -> Array:
        """Go through these rows of the block, with a rate for each step.

        Returns (steps, 2) on the device: each batch's mean log density before its step, and its
        gradient's squared length.
        """
        feed = self._feed
        n_rows = len(order)
        first_rows = np.arange(0, n_rows, self._batch_size)
        sizes = np.minimum(n_rows - first_rows, self._batch_size)
        starts = self._rng.integers(N_STARTS, size=len(rates))  # of the masks
        self._backend.write(order, feed.order)
        self._backend.write(np.column_stack([first_rows, sizes, starts]), feed.draws)
        self._backend.write(self._optimizer.plan(rates), feed.steps)
        feed.cursor[...] = 0
        self._repeat(len(rates))
        return feed.log[: len(rates)].copy()


class Completions:
    """The chains of one block of rows."""

    def __init__(self) -> None:
        self._state: Array | None = None

    @property
    def needed(self) -> bool:
        """Whether the block may lack any output."""
        return self._state is None or self._state.size > 0

    def fill(
        self,
        backend: Backend,
        member: Member,
        x: Array,
        z: Array,
        limits: Array | None,
        rng: "np.random.Generator",
    ) -> None:
        """Replace the NaNs of z (D, n), in place, by the chains' next values."""
        if not self.needed and limits is None:
            return
        missing = np.isnan(z)
        integrated = missing & leaves(member.layout)[:, None] & (limits is not None)
        missing &= (missing & ~integrated).any(axis=0)
        incomplete = np.flatnonzero(missing.any(axis=0))
        if self._state is not None:
            z[missing] = self._state
        for start in range(0, len(incomplete), _ROWS_AT_ONCE):
            rows = incomplete[start : start + _ROWS_AT_ONCE]
            own_limits = None if limits is None else limits.take(rows, axis=2)
            component = Component(member.layout, member.theta(backend, x[rows]), 1.0, own_limits)
            part = z.take(rows, axis=1)[..., None]
            hidden = missing[:, rows]
            chains = moves.Chains(backend, component, ~hidden, np.ones_like(hidden))
            if self._state is None:
                fill(backend, component, part, random_noise(member.layout, part.shape, rng))
            for _ in range(_FIRST_ROUNDS if self._state is None else _ROUNDS):
                threads.checkpoint()
                moves.redraw(backend, component, part, hidden, rng)
                chains.sweep(part, chains.terms(part), rng)
            z[:, rows] = part[..., 0]
        self._state = z[missing]
        z[integrated] = np.nan


class Blocks:
    """Splits some runs of rows into blocks, and visits them in a new order in each epoch.

    Attributes:
        buffer: Holds the current block in its first rows. A batch's weights sum to about 1.
        batch_size: The rows in a step.
        steps_per_epoch: At the most, since some rows of a streamed table may be unusable.
        log_jacobian: The mean of log dz/dy over the latest block.
    """

    def __init__(
        self, backend: Backend, member: Member, rows: Rows, runs: Array, rng: "np.random.Generator"
    ) -> None:
        self._backend = backend
        self._member = member
        self._rows = rows
        self._rng = rng
        self._mean_weight = rows.mean_weight(runs)
        cells = (
            len(runs) * rows.run * (member.features.size + _CELLS_PER_OUTPUT * len(rows.outputs))
        )
        n_blocks = min(math.ceil(cells / _BLOCK_CELLS), len(runs))
        self._runs = np.array_split(rng.permutation(runs), n_blocks)
        self._completions = [Completions() for _ in self._runs]
        # The blocks of a table in memory stay on the device between epochs, if there is room.
        in_memory = isinstance(rows.source, RowBlock)
        self._keeps = in_memory and n_blocks > 1 and cells <= backend.resident_cells
        self._kept: dict[int, tuple[RowBlock, Array]] = {}
        self._current: tuple[int, RowBlock] | None = None

        capacity = len(self._runs[0]) * rows.run
        n_values = len(rows.outputs) * (3 if rows.censored else 1) + member.n_anchors
        self.buffer = empty_rows(backend, member, capacity, n_values)
        # The batches are nearly equal, so that the last is not a noisy handful.
        most = member.recipe.batch_size
        even_size = capacity / math.ceil(capacity / most)
        self.batch_size = min(most, capacity, _LANES * math.ceil(even_size / _LANES))
        self.steps_per_epoch = n_blocks * math.ceil(capacity / self.batch_size)
        self.log_jacobian = 0.0

    def epoch(self) -> Iterator[Array]:
        """Put each block into the buffer in turn, and yield the order in which to take its rows."""
        for index in self._rng.permutation(len(self._runs)).tolist():
            if self._current and self._current[0] == index:
                block = self._current[1]
                stale = self._rows.outputs.any_spread or self._completions[index].needed
            else:
                block = self._load(index)
                stale = True
            if len(block.weights):
                if stale:
                    self._load_outputs(index, block)
                yield shuffle(block.weights, self._rng)

    def _load(self, index: int) -> RowBlock:
        """Put a block's features and weights into the buffer."""
        if index in self._kept:
            block, features = self._kept[index]
        else:
            block = self._rows.load(self._runs[index])
            expanded = self._member.features.expand(block.x, self._rows.dtype)
            features = self._backend.to_device(expanded)
            if self._keeps:
                self._kept[index] = block, features
        self.buffer.features[: len(features)] = features
        # Rows are drawn by their weights, so only the block's own is left to apply.
        weight = block.weights.sum() / max(len(block.weights), 1) / self._mean_weight
        self.buffer.weights[...] = float(weight) / self.batch_size
        self._current = index, block
        return block

    def _load_outputs(self, index: int, block: RowBlock) -> None:
        """Put its outputs there in the model's units, spread and completed afresh."""
        n_rows = len(block.weights)
        z, log_slope, limits = block.in_model_units(self._rows.outputs, self._rows.dtype, self._rng)
        self.log_jacobian = float(np.average(log_slope, weights=block.weights))
        self._completions[index].fill(self._backend, self._member, block.x, z, limits, self._rng)
        if limits is not None:
            z = np.vstack([z, limits.reshape(-1, n_rows)])
        z = np.vstack([z, self._member.anchors_in(block.x)])
        unused = len(self.buffer.weights) - n_rows
        self._backend.write(np.pad(z, [(0, 0), (0, unused)]), self.buffer.y)
