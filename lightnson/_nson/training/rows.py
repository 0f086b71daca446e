"""The training rows, read in blocks from memory or from a table that stays where it is."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from lightnson._base import checks
from lightnson._columns.drifts import at_central_levels
from lightnson._columns.inputs import Inputs
from lightnson._columns.outputs import Outputs
from lightnson.backends.arrays import Array

from . import copies
from .examples import Examples, mean_one

# The columns are measured on a sample of at most so many cells and rows.
_SAMPLE_CELLS = 1 << 23
_SAMPLE_ROWS = 100_000
_LEAST_SAMPLE_ROWS = 2_000  # however wide the table is
_RESIDENT_CELLS = 1 << 25  # a larger table is never copied whole
# Long runs are read faster from a disk, and many runs are shuffled better.
_WANTED_RUNS = 20_000
_LONGEST_RUN = 256
_LEAST_REPORTED_LEAK = 0.05  # many real tables have a few rows twice


class RowBlock(NamedTuple):
    """Some rows, ready for a member."""

    x: Array  # (n, C) compact inputs
    y: Array  # (D, n) float64, in the user's units
    weights: Array  # (n,) with a mean of 1 over the whole table
    ranges: Array | None = None  # (2, D, n) or NaN; where there is one, y is only typical of it

    def take(self, rows: Array | slice) -> "RowBlock":
        """Return some of the rows."""
        ranges = None if self.ranges is None else self.ranges[..., rows]
        return RowBlock(self.x[rows], self.y[:, rows], self.weights[rows], ranges)

    def in_model_units(
        self, outputs: Outputs, dtype: str, rng: "np.random.Generator"
    ) -> tuple[Array, Array, Array | None]:
        """Return z (D, n) with rounded values spread, the rows' log dz/dy, and any limits."""
        y = outputs.spread(self.y, rng)
        limits = None
        if self.ranges is not None:
            y[~np.isnan(self.ranges[0])] = np.nan
            limits = outputs.limits(self.ranges, dtype)
        z, log_slope = outputs.forward(y)
        return z.astype(dtype), log_slope.sum(axis=0), limits


@dataclass(frozen=True)
class Rows:
    """The usable rows, as runs of neighbours that are read together.

    A table that fits in memory is encoded once, and each row is a run. A larger one stays
    where it is, as in a memory map.
    """

    inputs: Inputs
    outputs: Outputs
    source: Examples | RowBlock
    wild_limits: Array  # (D, 2): a row with an output beyond them is left out
    dtype: str
    n_rows: int
    run: int = 1  # the number of rows in a run
    groups: Array | None = None  # a code for each run, where the user has given groups
    overlap: int = 0  # the following rows with which a row shares outputs, as windows do
    censored: tuple[int, ...] = ()  # the outputs that have ranges

    @property
    def n_runs(self) -> int:
        """The number of runs."""
        return -(-self.n_rows // self.run)

    @property
    def n_columns(self) -> int:
        """The number of compact inputs and outputs."""
        return len(self.inputs.n_levels) + len(self.outputs)

    @property
    def run_weights(self) -> Array:
        """The weight of each run's rows together."""
        return np.add.reduceat(self.source.weights, np.arange(0, self.n_rows, self.run))

    def mean_weight(self, runs: Array) -> float:
        """Return the mean weight of those rows in these runs that have any."""
        starts = np.arange(0, self.n_rows, self.run)
        n_weighted = np.add.reduceat(self.source.weights > 0, starts, dtype=int)[runs].sum()
        return float(self.run_weights[runs].sum() / max(n_weighted, 1))

    def load(self, runs: Array) -> RowBlock:
        """Return the rows of these runs, with wild inputs clipped."""
        if isinstance(self.source, RowBlock):
            block = self.source.take(runs)
        else:
            rows = (np.sort(runs)[:, None] * self.run + np.arange(self.run)).ravel()
            block = self._read(self.source, rows[rows < self.n_rows])[0]
        # Clipping at the training range would flatten a trend in the latest, held-out rows.
        return block._replace(x=self.inputs.clip(block.x, far=True))

    def _read(self, examples: Examples, rows: Array) -> tuple[RowBlock, Array]:
        """Return those of these rows that can be learned from, and which they are."""
        rows = rows[examples.usable(rows)]
        low, high = np.transpose([column.support for column in self.outputs.columns])
        y = np.clip(examples.y.numbers(rows), low, high)
        outlying = ((y < self.wild_limits[:, 0]) | (y > self.wild_limits[:, 1])).any(axis=1)
        rows = rows[~outlying]
        x = self.inputs.encode(examples.x, self.dtype, rows)
        x, y = at_central_levels(self.inputs.drifts, x, np.ascontiguousarray(y[~outlying].T))
        block = RowBlock(x, y, examples.weights[rows], examples.y.ends(rows))
        known = ~np.isnan(y).all(axis=0)
        return (block, rows) if known.all() else (block.take(known), rows[known])

    def load_first(self, runs: Array, count: int) -> RowBlock:
        """Return about this many rows, reading on where the first runs have no usable one."""
        size = max(count // self.run, 1)
        block = self.load(runs[:size])
        while not len(block.weights) and size < len(runs):
            size *= 2
            block = self.load(runs[:size])
        return block

    def like(self, examples: Examples) -> "Rows":
        """Return other rows that are read in the same way."""
        n_rows = examples.y.n_rows
        examples = examples._replace(weights=mean_one(examples.weights))
        groups = examples.groups
        cells = n_rows * (len(examples.x.columns) + len(examples.y.columns))
        if cells > _RESIDENT_CELLS:
            # A run must lie within one group.
            run = min(n_rows // _WANTED_RUNS + 1, _LONGEST_RUN) if groups is None else 1
            return replace(self, source=examples, n_rows=n_rows, run=run, groups=groups)
        block, kept = self._read(examples, np.arange(n_rows))
        groups = None if groups is None else groups[kept]
        return replace(self, source=block, n_rows=len(kept), run=1, groups=groups)


def sample_size(n_columns: int) -> int:
    """Return the most rows on which so many columns are measured."""
    return min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // n_columns, _LEAST_SAMPLE_ROWS))


def without_training_rows(held: RowBlock, rows: Rows, rng: "np.random.Generator") -> RowBlock:
    """Return the user's validation rows that are no copies of training rows, if there are any."""
    train = rows.load_first(rng.permutation(rows.n_runs), _RESIDENT_CELLS // rows.n_columns)
    pairs = zip([*train.x.T, *train.y], [*held.x.T, *held.y], strict=True)
    columns = [np.append(known, copies.unrounded(values, known)) for known, values in pairs]
    n_inputs = train.x.shape[1]
    leaked = copies.originals(columns[:n_inputs], columns[n_inputs:])[len(train.x) :] < len(train.x)
    if leaked.all():
        checks.warn(
            "every row of validation_data is also a training row, so nothing stops the model from "
            "overfitting, and its intervals may be too narrow; give other rows, or none"
        )
        return held
    if leaked.mean() > _LEAST_REPORTED_LEAK:
        checks.warn(
            f"{leaked.mean():.0%} of the rows of validation_data are also training rows. They are "
            "left out of it, since they would hide overfitting"
        )
    return held.take(~leaked)
