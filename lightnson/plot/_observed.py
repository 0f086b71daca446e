"""Read the observed outputs that a plot compares with a posterior."""

from typing import Any

import numpy as np

from lightnson._nson.posterior import arguments
from lightnson._nson.posterior.posterior import Posterior
from lightnson.backends.arrays import Array


def read_observed(posterior: Posterior, y: Any) -> Array:
    """Return y as (n, D); or as (m, D) for a posterior of one row."""
    values = np.atleast_2d(posterior._read_scored(y))
    return arguments.by_row(values, len(values) if len(posterior) == 1 else len(posterior), "y")


def unrounded(posterior: Posterior, y: Array, rng: "np.random.Generator") -> Array:
    """Spread y (n, D) over its rounding steps and point masses, as training does."""
    outputs = posterior._query.model.outputs
    columns = posterior._columns
    all_outputs = np.full((len(outputs), len(y)), np.nan)
    all_outputs[columns] = y.T
    return outputs.spread(all_outputs, rng)[columns].T
