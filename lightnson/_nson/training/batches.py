"""A member's training rows, as shuffled batches on the device."""

import math
from collections.abc import Iterator

import numpy as np

from lightnson._nson.model.member import Member
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend, Batch

from .completions import Completions
from .rows import RowBlock, Rows

_BLOCK_CELLS = 1 << 23  # features that are expanded at once


class Batches:
    """A member's training rows, shuffled anew in each epoch."""

    def __init__(self, member: Member, data: Rows, runs: Array, rng: "np.random.Generator") -> None:
        self._member = member
        self._data = data
        self._rng = rng
        width = member.features.size + 4 * len(data.outputs)
        n_blocks = min(math.ceil(len(runs) * data.run * width / _BLOCK_CELLS), len(runs))
        self._blocks = np.array_split(rng.permutation(runs), n_blocks)
        self._completions = [Completions() for _ in self._blocks]
        self._loaded: dict[int, tuple[RowBlock, Batch]] = {}
        self._cells = len(runs) * width if isinstance(data.source, RowBlock) else math.inf
        block_rows = len(self._blocks[0]) * data.run
        self.per_epoch = n_blocks * math.ceil(block_rows / member.recipe.batch_size)
        self.log_jacobian = 0.0  # the mean over the latest block

    def _outputs(self, backend: Backend, index: int, block: RowBlock) -> Array:
        """Return the block's outputs in the model's units, spread and completed afresh."""
        outputs = self._data.outputs
        z, log_slope = outputs.forward(outputs.spread(block.y, self._rng))
        self.log_jacobian = float(log_slope.sum(axis=0) @ block.weights) / len(block.weights)
        z = z.astype(self._data.dtype)
        self._completions[index].fill(backend, self._member, block.x, z, self._rng)
        return backend.to_device(z)

    def _batch_size(self, n: int) -> int:
        """Make the batches nearly equal, so that the last is not a noisy handful."""
        most = self._member.recipe.batch_size
        return min(most, n, 32 * math.ceil(n / math.ceil(n / most) / 32))

    def _block(self, backend: Backend, index: int) -> Batch | None:
        """Return a block on the device. A small table stays there, as far as it does not change."""
        if index in self._loaded:
            block, placed = self._loaded[index]
            if self._data.outputs.any_spread or self._completions[index].needed:
                return placed._replace(y=self._outputs(backend, index, block))
            return placed
        block = self._data.load(self._blocks[index])
        dtype = self._data.dtype
        if not (n := len(block.weights)):
            return None
        features = backend.to_device(self._member.features.expand(block.x, dtype))
        weights = backend.to_device((block.weights / self._batch_size(n)).astype(dtype))
        placed = Batch(features, self._outputs(backend, index, block), weights)
        kept = self._loaded if self._cells <= backend.resident_cells else {}
        self._loaded = kept | {index: (block, placed)}
        return placed

    def epoch(self, backend: Backend) -> Iterator[Batch]:
        """Yield batches on the device, whose row weights sum to about 1."""
        for index in self._rng.permutation(len(self._blocks)):
            if block := self._block(backend, index):
                n = len(block.weights)
                order = backend.permutation(n, self._rng)
                size = self._batch_size(n)
                for start in range(0, n, size):
                    yield backend.gather(block, order[start : start + size])
