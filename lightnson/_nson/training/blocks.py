"""A member's training rows, brought into one buffer on the device a block at a time."""

import math
from collections.abc import Iterator

import numpy as np

from lightnson._nson.model.member import Member
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .completions import Completions
from .resampling import shuffle
from .rows import RowBlock, Rows
from .steps import empty_rows

_BLOCK_CELLS = 1 << 23  # features that are expanded at once
_CELLS_PER_OUTPUT = 4  # for its copies in float64
_LANES = 32  # the CPU's kernels take so many rows at a time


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
        n_values = len(rows.outputs) * (3 if rows.censored else 1)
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
        unused = len(self.buffer.weights) - n_rows
        self._backend.write(np.pad(z, [(0, 0), (0, unused)]), self.buffer.y)
