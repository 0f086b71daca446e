"""Turn the examples of a fit into `Rows`: merge copies, and measure the columns on a sample."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lightnson._base import checks
from lightnson._columns.drifts import refuse_drifting_ranges
from lightnson._columns.inputs import Inputs
from lightnson._columns.labels import Coder
from lightnson._columns.measuring_outputs import fit_outputs, wild_limits
from lightnson._columns.outputs import Outputs
from lightnson.backends.arrays import Array

from . import copies
from .declared import read_declared, refuse_impossible, refuse_out_of_bounds
from .examples import Examples, read_categorical, read_examples, read_grids
from .rows import Rows, sample_size
from .series import find_windows


def _sample_rows(examples: Examples) -> tuple[Array, int]:
    """Return a random sample of the usable rows' indices, and how many rows are usable."""
    y = examples.y
    wanted = sample_size(len(examples.x.columns) + len(y.columns))
    n_usable = sum(int(examples.usable(rows).sum()) for rows in y.blocks())
    rng = np.random.default_rng(0)
    picked = []
    for rows in y.blocks():
        usable = rows.start + np.flatnonzero(examples.usable(rows))
        picked.append(usable[rng.random(len(usable)) * n_usable < wanted])
    return np.concatenate(picked), n_usable


def _observations(examples: Examples) -> Examples:
    """Return the table with one usable row for each independent observation."""
    sample, n_usable = _sample_rows(examples)
    if n_usable < 2:
        return examples
    if len(sample) == n_usable and copies.is_tally(examples, sample):
        return copies.untallied(examples, sample)
    examples = copies.without_copies(examples, sample)
    return copies.with_partial_copies_grouped(examples, sample)


def with_sample(examples: Examples) -> tuple[Examples, Array]:
    """Return the independent observations and a sample of them, if there are enough to fit."""
    examples = _observations(examples)
    y = examples.y
    sample, n_usable = _sample_rows(examples)
    empty = [y.labels[j] for j in np.flatnonzero(np.isnan(y.numbers(sample)).all(axis=0)).tolist()]
    if empty:
        raise ValueError(
            f"y has no values in the columns {checks.listed(empty)}, so they cannot be fitted"
        )
    if n_usable < 2:
        raise ValueError("fit needs at least 2 rows with outputs and weight, but got 1 sample")
    return examples, sample


def prepare(examples: Examples, params: Mapping[str, Any], dtype: str) -> Rows:
    """Check the settings that concern columns, and measure the columns."""
    declared = read_declared(params, examples.y)
    categorical = read_categorical(params["categorical"], examples.x)
    cells, output_cells = read_grids(params, examples)
    y = Coder([entry.labels for entry in declared], True, True)(examples.y)
    examples = examples._replace(y=y)
    refuse_out_of_bounds(y, [entry.interval for entry in declared])
    fixed = [
        j
        for j, entry in enumerate(declared)
        if np.isfinite(entry.interval).any() or entry.kind not in ("auto", "real") or j in y.ranges
    ]
    overlap, drifts = find_windows(examples, categorical, fixed)

    examples, sample = with_sample(examples)
    inputs = Inputs.fit(examples.x, sample, categorical, cells, drifts)
    outputs = replace(fit_outputs(examples.y.take(sample), declared), grid=output_cells)
    return replace(without_wild_rows(examples, sample, inputs, outputs, dtype), overlap=overlap)


def without_wild_rows(
    examples: Examples, sample: Array, inputs: Inputs, outputs: Outputs, dtype: str
) -> Rows:
    """Return the rows without those whose outputs are wild, as judged on a sample of them."""
    y = examples.y
    values = y.numbers(sample)
    limits = wild_limits(outputs, values)
    for j, (low, high) in enumerate(limits):
        wild = sample[(values[:, j] < low) | (values[:, j] > high)]
        if len(wild):
            checks.warn(
                f"{y.column_label(j)} has wild values, such as {y.columns[j][wild[0]]:g} in row "
                f"{wild[0]}. Training leaves out the rows beyond ({low:g}, {high:g})"
            )
    refuse_impossible(y, outputs)
    rows = Rows(inputs, outputs, examples, limits, dtype, y.n_rows, censored=tuple(y.ranges))
    return rows.like(examples)


def read_validation(pair: Any, rows: Rows) -> Rows:
    """Read `validation_data` as the training rows were read."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError("validation_data must be a pair (X, y)")
    try:
        x, y, weights, _ = read_examples(
            pair[0], pair[1], x_names=rows.inputs.names, y_names=rows.outputs.names
        )
        x = x.select(rows.inputs.names, len(rows.inputs.columns))
        y = rows.outputs.coder(as_in_fit=True)(y.select(rows.outputs.names, len(rows.outputs)))
        refuse_impossible(y, rows.outputs)
        refuse_drifting_ranges(rows.inputs.drifts, y.ranges)
        held = rows.like(Examples(x, y, weights))
    except ValueError as error:
        raise ValueError(f"in validation_data, {error}") from None
    if not held.n_rows:
        raise ValueError(
            "validation_data has no rows with outputs anywhere near the training rows'"
        )
    return held
