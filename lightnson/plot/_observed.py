"""Read the observed outputs that a plot compares with a posterior."""

from typing import Any

import numpy as np

from lightnson._outputs.discrete import DiscreteOutput
from lightnson._posterior import arguments
from lightnson._posterior.densities import likelier_mass, own_chance
from lightnson._posterior.posterior import Posterior
from lightnson.backends.arrays import Array

_BESIDE_MASS = 1e-4  # in the output's deviations


def read_observed(posterior: Posterior, y: Any) -> Array:
    """Return y as (n, D); or as (m, D) for a posterior of one row."""
    values, ranges = posterior._read_scored(y)
    arguments.refuse_ranges(ranges)
    values = np.atleast_2d(values)
    return arguments.by_row(values, len(values) if len(posterior) == 1 else len(posterior), "y")


def unrounded(posterior: Posterior, y: Array, rng: "np.random.Generator") -> Array:
    """Spread y (n, D) over its rounding steps, as training does, but within its bounds."""
    pairs = zip(posterior._kinds.outputs, y.T, strict=True)
    spread = [
        np.where(o.possible(own), np.clip(o.spread(own, rng), *o.support), own) for o, own in pairs
    ]
    return np.column_stack(spread)


def levels(posterior: Posterior, y: Array, rng: "np.random.Generator") -> Array:
    """Return where y (n, D) lies in its marginals. That is uniform if the model is right.

    A value with a probability of its own gets a random level within it.
    """
    kinds = posterior._kinds
    ordered = y.copy()
    ordered[:, kinds.categories] = np.nan
    at_most = posterior.marginal_cdf(ordered)
    before = np.nextafter(ordered, -np.inf)
    for i, output in enumerate(kinds.outputs):
        if output.kind == "point_mass":  # far enough not to be taken for the mass
            before[:, i] -= _BESIDE_MASS * output.map.scale
        if isinstance(output, DiscreteOutput):
            before[:, i] -= output.least_gap / 2
    has_masses = [o.domain.has_cells or np.isfinite(o.support).any() for o in kinds.outputs]
    below = posterior.marginal_cdf(before) if any(has_masses) else at_most
    found = below + (at_most - below) * rng.random(y.shape)
    if kinds.angles:  # an arc's levels count from opposite the mean
        means = posterior.mean()
        means[:, kinds.categories] = np.nan
        for i, angle in kinds.angles.items():
            means[:, i] = angle.nearest(means[:, i] + angle.period / 2)
        seams = posterior.marginal_cdf(means)
        found[:, list(kinds.angles)] = ((found - seams) % 1)[:, list(kinds.angles)]
    # The likeliest classes come first, as the middle of an interval does.
    for i in kinds.categories:
        chances = posterior.probabilities(posterior.output_names[i])
        own = own_chance(chances, y[:, i])
        found[:, i] = (1 + likelier_mass(chances, y[:, i]) + own * rng.random(len(y))) / 2
    return found
