"""Turn the examples of a fit into `Rows`: measure the columns on a sample, and encode them."""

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

from .declared import check_values, read_declared, refuse_out_of_bounds
from .examples import Examples, read_categorical, read_examples, read_grids
from .fingerprints import warn_of_repeated_validation
from .rows import Rows, sample_size
from .series import find_drifts, overlap_of

_MOST_DEVIATIONS = {"float32": 1e30, "float64": 1e100}  # of an output; its tail must fit as well


def sample_rows(examples: Examples) -> Array:
    """Return a random sample of the usable rows' indices, if there are enough to fit."""
    y = examples.y
    wanted = sample_size(len(examples.x.columns) + len(y.columns))
    n_usable = sum(int(examples.usable(rows).sum()) for rows in y.blocks())
    rng = np.random.default_rng(0)
    picked = []
    for rows in y.blocks():
        usable = rows.start + np.flatnonzero(examples.usable(rows))
        picked.append(usable[rng.random(len(usable)) * n_usable < wanted])
    sample = np.concatenate(picked)
    empty = [y.labels[j] for j in np.flatnonzero(np.isnan(y.numbers(sample)).all(axis=0)).tolist()]
    if empty:
        raise ValueError(
            f"y has no values in the columns {checks.listed(empty)}, so they cannot be fitted"
        )
    if n_usable < 2:
        raise ValueError("fit needs at least 2 rows with outputs and weight, but got 1 sample")
    return sample


def prepare(examples: Examples, params: Mapping[str, Any], dtype: str) -> Rows:
    """Check the settings that concern columns, and measure the columns."""
    declared = read_declared(params, examples.y)
    categorical = read_categorical(params["categorical"], examples.x)
    cells, output_cells = read_grids(params, examples)
    y = Coder([entry.labels for entry in declared])(examples.y)
    examples = examples._replace(y=y)
    refuse_out_of_bounds(y, [entry.interval for entry in declared])
    sample = sample_rows(examples)
    fixed = [
        j
        for j, entry in enumerate(declared)
        if np.isfinite(entry.interval).any() or entry.kind not in ("auto", "real") or j in y.ranges
    ]
    drifts = find_drifts(examples, sample, categorical, fixed)
    inputs = Inputs.fit(examples.x, sample, categorical, cells, drifts)
    groups = None if examples.groups is None else examples.groups[sample]
    drifting = {j for drift in drifts for j in drift.outputs}
    outputs = replace(fit_outputs(y.take(sample), declared, groups, drifting), grid=output_cells)
    return read_rows(examples, sample, inputs, outputs, dtype)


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


def _warn_of_wild_rows(examples: Examples, limits: Array, argument: str) -> None:
    """Say which rows of the whole table are left out for their wild outputs."""
    y = examples.y
    for j, (low, high) in enumerate(limits):
        column = y.columns[j]
        wild = np.flatnonzero(((column < low) | (column > high)) & (examples.weights > 0))
        if len(wild):
            checks.warn(
                f"{y.column_label(j)} has wild values, such as {column[wild[0]]:g} in row "
                f"{wild[0]}. The rows of {argument} beyond ({low:g}, {high:g}) are left out: "
                f"{len(wild):,} of {y.n_rows:,}"
            )


def read_rows(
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
    check_values(y, outputs, examples.weights > 0)
    _warn_of_wild_rows(examples, limits, "the training data")
    rows = Rows(inputs, outputs, examples, limits, dtype, y.n_rows, censored=tuple(y.ranges))
    return replace(rows.like(examples), overlap=overlap_of(examples, sample))


def read_validation(pair: Any, rows: Rows) -> Rows:
    """Read `validation_data` as the training rows were read."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError("validation_data must be a pair (X, y)")
    try:
        x, y, weights, _ = read_examples(
            pair[0], pair[1], x_names=rows.inputs.names, y_names=rows.outputs.names
        )
        x = x.select(rows.inputs.names, len(rows.inputs.columns))
        y = rows.outputs.coder()(y.select(rows.outputs.names, len(rows.outputs)))
        check_values(y, rows.outputs, weights > 0)
        refuse_drifting_ranges(rows.inputs.drifts, y.ranges)
        examples = Examples(x, y, weights)
        held = rows.like(examples)
    except ValueError as error:
        raise ValueError(f"in validation_data, {error}") from None
    if not held.n_rows:
        raise ValueError(
            "validation_data has no rows with outputs anywhere near the training rows'"
        )
    _warn_of_wild_rows(examples, rows.wild_limits, "validation_data")
    warn_of_repeated_validation(held, rows)
    return held
