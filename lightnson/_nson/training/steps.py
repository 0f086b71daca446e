"""The training step, described once for every backend, over buffers that are allocated once."""

import numpy as np

from lightnson._networks.noise import N_STARTS, Masks, dropout_pool, noise_pool
from lightnson._networks.optimizer import AdamW
from lightnson._nson.model.member import Member
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend, Batch, Draw, Feed, Step, StepInputs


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
        rng: Draws the masks and the noise.
    """

    def __init__(
        self,
        backend: Backend,
        member: Member,
        optimizer: AdamW,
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

        masks = noise = np.empty(0, dtype)
        n_masks = batch_size * member.encoder.n_masked if recipe.dropout else 0
        if n_masks:
            masks = dropout_pool(recipe.dropout, n_masks, dtype, rng)
        if recipe.input_noise:
            noise = noise_pool(recipe.input_noise, batch_size * member.features.size, dtype, rng)
        most_steps = self.count(len(block.weights))
        self._feed = feed = Feed(
            block=block,
            order=backend.empty((len(block.weights),), np.int64),
            masks=backend.to_device(masks),
            noise=backend.to_device(noise),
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
        starts = self._rng.integers(N_STARTS, size=(len(rates), 2))  # of the masks, and the noise
        self._backend.write(order, feed.order)
        self._backend.write(np.column_stack([first_rows, sizes, starts]), feed.draws)
        self._backend.write(self._optimizer.plan(rates), feed.steps)
        feed.cursor[...] = 0
        self._repeat(len(rates))
        return feed.log[: len(rates)].copy()
