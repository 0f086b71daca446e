"""The training rows: in blocks from memory or from a disk, and as a sample for linear fits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from lightnson._base.cloud import resample
from lightnson._estimators.process.process import Process, first_anchors
from lightnson._head.linear import feature_groups
from lightnson._head.start import Regressors, completed
from lightnson._outputs.outputs import Outputs
from lightnson._tables.drifts import at_central_levels
from lightnson._tables.inputs import Inputs
from lightnson._tables.reading import mean_one
from lightnson._tables.scaling import MANY_ROWS
from lightnson.backends.arrays import Array
from lightnson.backends.domains import Domain
from lightnson.nn._features import NO_CELLS, Features, plan_features

from .examples import Examples

# The columns are measured on a sample of at most so many cells and rows.
_SAMPLE_CELLS = 1 << 23
_SAMPLE_ROWS = 100_000
_LEAST_SAMPLE_ROWS = 2_000  # however wide the table is
_RESIDENT_CELLS = 1 << 25  # a larger table is never copied whole
# Long runs are read faster from a disk, and many runs are shuffled better.
_WANTED_RUNS = 20_000
_LONGEST_RUN = 256
# With fewer distinct rows, or fewer inputs that tell them apart, equal rows are taken for a lookup.
_LEAST_POINTS = 100
_LEAST_CONTINUOUS_INPUTS = 3
_PERIODS = 20  # rows in time order count as so many independent stretches
_MIXER = np.uint64(0x9E3779B97F4A7C15)  # odd, with its bits well spread: 2⁶⁴ over the golden ratio

_MOST_ROWS = 20_000
_MOST_CELLS = 1 << 23
_LEAST_ROWS = 2_000  # however wide they are

_REGRESSION_WORK = 2e9  # multiplications for all the outputs: a fraction of a second
_LEAST_REGRESSION_ROWS = 1_500
_ROWS_PER_FEATURE = 8  # whatever they cost, up to the next limit
_MOST_ROWS_FOR_FEATURES = 8_000


class RowBlock(NamedTuple):
    """Some rows, ready for a member."""

    x: Array  # (n, C) compact inputs
    y: Array  # (D, n) float64, in the user's units
    weights: Array  # (n,) with a mean of 1 over the whole table
    numbers: Array  # (n,) which of the table's rows they are
    ranges: Array | None = None  # (2, D, n) or NaN; where there is one, y is only typical of it

    def take(self, rows: Array | slice) -> "RowBlock":
        """Return some of the rows."""
        ranges = None if self.ranges is None else self.ranges[..., rows]
        return RowBlock(
            self.x[rows], self.y[:, rows], self.weights[rows], self.numbers[rows], ranges
        )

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
    clipped: bool = True  # whether `load` brings wild inputs within their spans
    process: Process | None = None
    anchored: bool = False  # whether `load` appends its anchors to the inputs
    # Sorted numbers of rows, and their anchors. Those that the process took left them out.
    known_anchors: tuple[Array, Array] | None = None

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

    @cached_property
    def together(self) -> Array:
        """A code for each run, which those share that must be held out together."""
        if self.groups is not None:
            return self.groups
        if isinstance(self.source, RowBlock):
            return _twins(self.source.x, self.inputs.n_levels)
        return np.arange(self.n_runs)

    @property
    def n_observed(self) -> Array:
        """About how many exact values each output has, counted as rows of equal weight."""
        order = np.random.default_rng(0).permutation(self.n_runs)
        block = self.unanchored().load_first(order, sample_size(self.n_columns))
        exact = ~np.isnan(block.y) & (block.ranges is None or np.isnan(block.ranges[0]))
        shares = exact @ block.weights * block.weights.mean() / (block.weights @ block.weights)
        return np.maximum(self.n_rows * shares, 1)

    def groups_of(self, block: RowBlock, in_time: bool) -> Array:
        """Return a code for each of these rows, which those share that are not independent."""
        if (in_time or self.overlap) and self.groups is None:
            return block.numbers * _PERIODS // self.n_rows
        return self.together[block.numbers // self.run]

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
            block = self._read(self.source, rows[rows < self.n_rows])
        # Clipping at the training range would flatten a trend in the latest, held-out rows.
        x = self.inputs.clip(block.x, far=True) if self.clipped else block.x
        if self.anchored:
            x = np.hstack([x, self._anchors(x, block.numbers)], dtype=x.dtype)
        return block._replace(x=x)

    def _anchors(self, x: Array, numbers: Array) -> Array:
        assert self.process
        if self.known_anchors is None:
            return self.process.anchors_of(x)
        known, anchors = self.known_anchors
        places = np.searchsorted(known, numbers) % len(known)
        anchors = anchors[places]
        new = known[places] != numbers
        anchors[new] = self.process.anchors_of(x[new])
        return anchors

    def unanchored(self) -> "Rows":
        """Return the rows with their compact inputs alone."""
        return replace(self, anchored=False)

    def _read(self, examples: Examples, rows: Array) -> RowBlock:
        """Return those of these rows that can be learned from."""
        rows = rows[examples.usable(rows)]
        y = self.outputs.within_reach(examples.y.numbers(rows).T).T
        outlying = ((y < self.wild_limits[:, 0]) | (y > self.wild_limits[:, 1])).any(axis=1)
        rows = rows[~outlying]
        x = self.inputs.encode(examples.x, self.dtype, rows)
        x, y = at_central_levels(self.inputs.drifts, x, np.ascontiguousarray(y[~outlying].T))
        ranges = self.outputs.without_stranded(examples.y.ends(rows)) if examples.y.ranges else None
        block = RowBlock(x, y, examples.weights[rows], rows, ranges)
        known = ~np.isnan(y).all(axis=0)
        return block if known.all() else block.take(known)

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
        block = self._read(examples, np.arange(n_rows))
        groups = None if groups is None else groups[block.numbers]
        block = block._replace(numbers=np.arange(len(block.x)))
        return replace(self, source=block, n_rows=len(block.x), run=1, groups=groups)


def sample_size(n_columns: int) -> int:
    """Return the most rows on which so many columns are measured."""
    return min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // n_columns, _LEAST_SAMPLE_ROWS))


def hashes(columns: Iterable[Array], n_rows: int) -> Array:
    """Return a number for each row, which is the same where all these columns of floats are."""
    result = np.zeros(n_rows, np.uint64)
    for column in columns:
        # Zero has two spellings, and NaN many.
        bits = np.where(np.isnan(column), np.inf, column + 0.0).astype(np.float64)
        result = (result ^ bits.view(np.uint64)) * _MIXER
        result ^= result >> np.uint64(32)
        result *= _MIXER
    return result


def _n_alike(values: Array) -> Array:
    """Return for each value how often it occurs."""
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    return counts[which]


def originals(x: Array, n_levels: list[int]) -> Array:
    """Return for each row of compact inputs the first that is the same point of a continuum.

    Among many points in several continuous inputs, a new row will be a new point, however often
    the old ones were repeated. A point that has a level of its own is an entry of a lookup.
    """
    _, first, which = np.unique(hashes(x.T, len(x)), return_index=True, return_inverse=True)
    if not _LEAST_POINTS <= len(first) < len(x):
        return np.arange(len(x))
    points = x[first].T
    is_own = np.array([_n_alike(values) == 1 for values in points])
    is_level = np.greater(n_levels, 0)
    has_own_level = (is_own & (points >= 0))[is_level].any(axis=0)
    is_point = (is_own[~is_level].sum(axis=0) >= _LEAST_CONTINUOUS_INPUTS) & ~has_own_level
    return np.where(is_point[which], first[which], np.arange(len(x)))


def _twins(x: Array, n_levels: list[int]) -> Array:
    """Return codes for compact inputs (n, C), which a few rows share if their inputs are the same.

    A network could learn such rows by heart, and one of them would then be no test of the others.
    Rare numbers tell a row, whatever else was added to it; a row with none is told by all its
    values that recur. Many equal rows are a lookup, which the model has to learn. So are the rows
    of a rare level, since the model knows when a level is new.
    """
    n_rows = len(x)
    by_rare, by_recurring = np.zeros((2, n_rows), np.uint64)
    has_rare, has_rare_level = np.zeros((2, n_rows), bool)
    for values, levels in zip(x.T, n_levels, strict=True):
        counts = _n_alike(values)
        rare = (counts > 1) & (counts < MANY_ROWS)
        if levels:
            has_rare_level |= rare & (values >= 0)
        else:
            has_rare |= rare
            by_rare = hashes([np.where(rare, values, np.nan)], n_rows) + _MIXER * by_rare
        recurring = np.where(counts > 1, values, np.nan)
        by_recurring = hashes([recurring], n_rows) + _MIXER * by_recurring
    keys = np.where(has_rare, by_rare, by_recurring)
    _, first, which = np.unique(keys, return_index=True, return_inverse=True)
    together = (_n_alike(which) < MANY_ROWS) & ~has_rare_level
    twins = np.where(together, first[which], np.arange(n_rows))
    return twins[originals(x, n_levels)]


def shuffle(weights: Array, rng: "np.random.Generator") -> Array:
    """Return as many indices as weights, in random order, and each as often as its weight says.

    Equal weights give a permutation. Weights on the gradient would not do: clipping and Adam
    would damp the few batches that hold a heavy row, and so take weight from it.
    """
    order = rng.permutation(len(weights))
    if weights.min() == weights.max():
        return order
    return rng.permutation(order[resample(weights[order], len(weights), rng.random())])


class Sample(NamedTuple):
    """Rows in random order, each as often as its weight says, in the model's units."""

    x: Array  # (n, C) compact inputs
    z: Array  # (n, D) outputs, with none missing
    weights: Array  # (n,) what each is worth as evidence: less than 1 where rows were repeated

    def first(self, n_features: int) -> "Sample":
        """Return as many rows as it is worth regressing each output on."""
        affordable = int(_REGRESSION_WORK / (self.z.shape[1] * (n_features + 10) ** 2))
        needed = min(_ROWS_PER_FEATURE * n_features, _MOST_ROWS_FOR_FEATURES)
        count = max(affordable, needed, _LEAST_REGRESSION_ROWS)
        return Sample(*(part[:count] for part in self))

    def features(self, rows: Rows, on_grid: bool, least: float = 0) -> Features:
        """Plan a member's features, with the grids or else of the inputs so relevant."""
        inputs = rows.inputs
        cells = output_cells = NO_CELLS
        if on_grid and inputs.grid:
            cells = np.searchsorted(inputs.owners, inputs.grid.by_channel)
        if on_grid and rows.outputs.grid:
            output_cells = rows.outputs.grid.by_channel
        x, n_levels = self.x[:, : len(inputs.n_levels)], np.array(inputs.n_levels, int)
        if least and rows.process and not cells.size:  # a constant gives no feature
            used = rows.process.relevances(x[:_LEAST_ROWS]) >= least
            x, n_levels = np.where(used, x, 0), used * n_levels
        return plan_features(x, n_levels.tolist(), cells, output_cells)

    def design(self, features: Features, anchored: Sequence[Domain] | None = None) -> Regressors:
        """Return these features for a linear model, or else the anchors of these outputs."""
        if anchored is None:
            x = features.expand(self.x, np.float64)
            return Regressors(x, feature_groups(features), self.weights)
        firsts = first_anchors(anchored)
        shifts = self.x[:, firsts[:-1] - firsts[-1]]
        return Regressors(np.empty((len(shifts), 0)), np.empty(0, int), self.weights, shifts)


def sample_of(rows: Rows, block: RowBlock, rng: "np.random.Generator") -> Sample:
    """Return a block with its rounded outputs spread and its missing ones imputed.

    A range gives its typical value.
    """
    z, _ = rows.outputs.forward(rows.outputs.spread(block.y, rng))
    sample = Sample(block.x, z.T, np.ones(len(block.x)))
    if np.isnan(z).any():
        x = sample.design(plan_features(sample.x, rows.inputs.n_levels)).x
        return sample._replace(z=completed(z.T, rows.outputs.domains, x, rng))
    return sample


def draw_sample(
    rows: Rows, runs: Array, rng: "np.random.Generator", most: int = _MOST_ROWS
) -> Sample:
    """Return some of these runs, each as often as its weight says."""
    width = sum(max(levels, 1) for levels in rows.inputs.n_levels) + len(rows.outputs)
    count = min(most, max(_LEAST_ROWS, _MOST_CELLS // width))
    block = rows.load_first(rng.permutation(runs), count)
    order = shuffle(block.weights, rng)
    sample = sample_of(rows, block.take(order), rng)
    return sample._replace(weights=sample.weights * len(np.unique(order)) / len(order))
