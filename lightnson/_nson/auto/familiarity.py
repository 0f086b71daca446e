"""Find which inputs the members will know, from the rows that they train on."""

from dataclasses import replace

import numpy as np

from lightnson._base.checks import listed, warn
from lightnson._columns.measuring_inputs import measure_inputs, without_spans
from lightnson._columns.unfamiliar import rare_gaps
from lightnson._nson.training.rows import Rows, sample_size
from lightnson._nson.training.sample import draw_sample
from lightnson.backends.arrays import Array

from .gaps import with_judged_gaps

_LEAST_REPORTED_ROWS = 10  # a random split may hold out all the rows of a rarer level
_LEAST_REPORTED_DOUBT = 0.5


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
