"""Find which inputs the members will know, and whether rare gaps tell of the outputs."""

from dataclasses import replace

import numpy as np

from lightnson._base.checks import listed, warn
from lightnson._estimators.training.rows import Rows, Sample, draw_sample, sample_size
from lightnson._head.linear import ridge_solver
from lightnson._tables.inputs import Inputs
from lightnson._tables.support import measure_inputs, rare_gaps, without_spans
from lightnson.backends.arrays import Array
from lightnson.backends.families import FAMILIES
from lightnson.nn._features import plan_features

_PRIOR_ODDS = 0.02  # that gaps are informative; so low that one odd row cannot decide it
_UNLEARNED_ROWS = 3  # however plainly so few rows differ, a network takes them for outliers
_MOST_LOG_ODDS = 30  # beyond these odds the answer is settled

_LEAST_REPORTED_ROWS = 10  # a random split may hold out all the rows of a rarer level
_LEAST_REPORTED_DOUBT = 0.5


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


def _warn_of_unlearned_levels(rows: Rows, rng: "np.random.Generator") -> None:
    """Warn of levels that have rows enough to seem known, but hardly any that train."""
    inputs = rows.inputs
    x = rows.load_first(rng.permutation(rows.n_runs), sample_size(rows.n_columns)).x
    for place in np.flatnonzero(inputs.n_levels):
        j = inputs.owners[place]
        column = inputs.columns[j]
        counts = np.bincount(x[x[:, place] >= 0, place].astype(int))
        unlearned = [
            column.levels[code]
            for code in np.flatnonzero(counts >= _LEAST_REPORTED_ROWS)
            if column.levels[code] is not None and column.doubts[code] > _LEAST_REPORTED_DOUBT
        ]
        if unlearned:
            warn(
                f"column {inputs.names[j] if inputs.names else j!r} of X has levels whose rows are "
                f"held out or have almost no weight: {listed(unlearned)}. They are not learned, "
                "so their answers are averaged over the other levels"
            )


def with_familiarity(rows: Rows, runs: Array) -> Rows:
    """Return the rows with their inputs' spans, doubts and stand-ins measured on these runs.

    Any earlier ones are forgotten. Centres, scales and levels stay as they are.
    """
    rng = np.random.default_rng(0)
    unclipped = replace(rows, inputs=without_spans(rows.inputs))
    block = unclipped.load_first(rng.permutation(runs), sample_size(rows.n_columns))
    rows = replace(rows, inputs=measure_inputs(rows.inputs, block.x, block.weights))
    if any(rows.inputs.n_levels) and rows.groups is None:  # a group's own level is held out with it
        _warn_of_unlearned_levels(rows, rng)
    if not any(rare_gaps(rows.inputs, block.x)):
        return rows
    return replace(rows, inputs=with_judged_gaps(rows.inputs, draw_sample(rows, runs, rng)))
