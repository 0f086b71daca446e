"""Turn the examples of a fit into `Rows`: merge copies, and measure the columns on a sample."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lightnson._base import checks
from lightnson._columns.drifts import refuse_drifting_ranges
from lightnson._columns.inputs import Inputs
from lightnson._columns.kinds.real import RealOutput
from lightnson._columns.labels import Coder
from lightnson._columns.measuring_outputs import fit_outputs, wild_limits
from lightnson._columns.outputs import AnyOutput, Outputs
from lightnson.backends.arrays import Array

from . import copies
from .declared import read_declared, refuse_impossible, refuse_out_of_bounds
from .examples import Examples, read_categorical, read_examples, read_grids
from .rows import Rows, sample_size
from .series import find_windows

# Weights are too uneven if they leave the rows worth fewer than this, and than this share of them.
_FEW_EFFECTIVE_ROWS = 50
_SMALL_EFFECTIVE_SHARE = 0.1
_MOST_DEVIATIONS = {"float32": 1e30, "float64": 1e100}  # of an output; its tail must fit as well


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


def _warn_of_uneven_weights(weights: Array) -> None:
    """Warn if a few rows have nearly all the weight, by Kish's effective sample size."""
    shares = weights[weights > 0] / weights.max()
    effective = shares.sum() ** 2 / np.square(shares).sum()
    if effective < min(_FEW_EFFECTIVE_ROWS, _SMALL_EFFECTIVE_SHARE * len(shares)):
        checks.warn(
            f"sample_weight is so uneven that these {len(shares):,} rows are worth about "
            f"{effective:.0f} of equal weight. The answers may be narrow and wrong; cap the "
            "largest weights, or add rows like the heaviest ones"
        )


def with_sample(examples: Examples) -> tuple[Examples, Array]:
    """Return the independent observations and a sample of them, if there are enough to fit."""
    is_weighted = examples.weights.min() < examples.weights.max()
    examples = _observations(examples)
    if is_weighted:
        _warn_of_uneven_weights(examples.weights)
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


def _refuse_vast_range(label: str, output: AnyOutput, kept: Array, dtype: str) -> None:
    """Raise if the values that are not wild span more than the model's floats could."""
    if not isinstance(output, RealOutput) or not len(kept):
        return
    farthest = kept[np.abs(kept - output.map.centre).argmax()]
    if abs(farthest - output.map.centre) / _MOST_DEVIATIONS[dtype] > output.map.scale:
        raise ValueError(
            f"{label} spans too many orders of magnitude for {dtype}: it reaches {farthest:g}, "
            f"where most values lie near {output.map.centre:g}. Fit its logarithm, or its asinh"
        )


def without_wild_rows(
    examples: Examples, sample: Array, inputs: Inputs, outputs: Outputs, dtype: str
) -> Rows:
    """Return the rows without those whose outputs are wild, as judged on a sample of them."""
    y = examples.y
    values = y.numbers(sample)
    limits = wild_limits(outputs, values)
    for j, (low, high) in enumerate(limits):
        column = values[:, j]
        kept = column[(column >= low) & (column <= high)]
        _refuse_vast_range(y.column_label(j), outputs.columns[j], kept, dtype)
        wild = sample[(column < low) | (column > high)]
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
