"""Decide whether an input's rare gaps say anything about the outputs."""

from dataclasses import replace

import numpy as np

from lightnson._columns.inputs import Inputs
from lightnson._columns.unfamiliar import rare_gaps
from lightnson._networks.features import plan_features
from lightnson._nson.training.linear import ridge_solver
from lightnson._nson.training.sample import Sample
from lightnson.backends.arrays import Array
from lightnson.backends.families import FAMILIES

_PRIOR_ODDS = 0.02  # that gaps are informative; so low that one odd row cannot decide it
_UNLEARNED_ROWS = 3  # however plainly so few rows differ, a network takes them for outliers
_MOST_LOG_ODDS = 30  # beyond these odds the answer is settled


def chance_of_no_information(residuals: Array, in_gap: Array, worth: float) -> float:
    """Return the probability that the rows `in_gap` are like the others in residuals (n, D).

    The alternative is that one output's normal scores are shifted there, by a standard Gaussian
    amount. `worth` is what a row counts for.
    """
    count = worth * in_gap.sum()
    if not count:
        return 1.0
    ranks = residuals.argsort(axis=0).argsort(axis=0)[in_gap]
    shifts = FAMILIES["gaussian"].quantile((ranks + 0.5) / len(residuals)).mean(axis=0)
    log_factors = (count * shifts) ** 2 / (2 * (1 + count)) - np.log(1 + count) / 2
    bayes_factor = np.exp(np.minimum(log_factors, _MOST_LOG_ODDS)).mean()
    return float(1 / (1 + _PRIOR_ODDS * bayes_factor))


def with_judged_gaps(inputs: Inputs, sample: Sample) -> Inputs:
    """Return the inputs with less doubt of the gaps whose rows plainly differ from the others."""
    gaps = list(rare_gaps(inputs, sample.x))
    if not gaps:
        return inputs
    features = plan_features(sample.x, inputs.n_levels, 0)
    design = features.expand(sample.x, np.float64)
    design -= design.mean(axis=0)
    slopes = ridge_solver(design) @ sample.z
    residuals = sample.z - design @ slopes
    columns = list(inputs.columns)
    for j, place, in_gap in gaps:
        own = np.array(inputs.owners)[features.columns] == j
        without_input = residuals + design[:, own] @ slopes[own]
        doubts = list(columns[j].doubts)
        chance = chance_of_no_information(without_input, in_gap, sample.weights.mean())
        doubts[place] *= max(chance, min(_UNLEARNED_ROWS / in_gap.sum(), 1))
        columns[j] = replace(columns[j], doubts=doubts)
    return replace(inputs, columns=columns)
