"""A sample of the training rows that is small enough for linear fits."""

from typing import NamedTuple

import numpy as np

from lightnson._networks.features import NO_CELLS, Features, plan_features
from lightnson.backends.arrays import Array

from .linear import impute
from .resampling import shuffle
from .rows import Rows

_MOST_ROWS = 20_000
_MOST_CELLS = 1 << 23
_LEAST_ROWS = 2_000  # however wide they are

_REGRESSION_WORK = 2e9  # multiplications for all the outputs: a fraction of a second
_LEAST_REGRESSION_ROWS = 1_500
_ROWS_PER_FEATURE = 8  # whatever they cost, up to the next limit
_MOST_ROWS_FOR_FEATURES = 8_000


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

    def features(self, rows: Rows, bins: int, on_grid: bool) -> Features:
        """Plan a member's features, with or without the grids."""
        inputs = rows.inputs
        cells = output_cells = NO_CELLS
        if on_grid and inputs.grid:
            cells = np.searchsorted(inputs.owners, inputs.grid.by_channel)
        if on_grid and rows.outputs.grid:
            output_cells = rows.outputs.grid.by_channel
        return plan_features(self.x, inputs.n_levels, bins, cells, output_cells)

    def design(self, n_levels: list[int]) -> Array:
        """Return the inputs as a linear model's features, (n, F)."""
        return plan_features(self.x, n_levels, 0).expand(self.x, np.float64)


def draw_sample(
    rows: Rows, runs: Array, rng: "np.random.Generator", most: int = _MOST_ROWS
) -> Sample:
    """Return some of these runs, with rounded outputs spread and missing ones imputed.

    A range gives its typical value.
    """
    n_levels = rows.inputs.n_levels
    width = sum(max(levels, 1) for levels in n_levels) + len(rows.outputs)
    count = min(most, max(_LEAST_ROWS, _MOST_CELLS // width))
    block = rows.load_first(rng.permutation(runs), count)
    order = shuffle(block.weights, rng)
    block = block.take(order)
    z, _ = rows.outputs.forward(rows.outputs.spread(block.y, rng))
    sample = Sample(block.x, z.T, np.full(len(order), len(np.unique(order)) / len(order)))
    if np.isnan(z).any():
        domains = rows.outputs.domains
        loose = np.array(
            [domain.loosen(part, rng) for domain, part in zip(domains, z, strict=True)]
        )
        filled = impute(sample.design(n_levels), loose.T, rng).T
        snapped = [domain.snap(part) for domain, part in zip(domains, filled, strict=True)]
        return sample._replace(z=np.where(np.isnan(z), snapped, z).T)
    return sample
