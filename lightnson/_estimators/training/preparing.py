"""Turn the examples of a fit into `Rows`: afresh, or with the columns of a warm start."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lightnson._base.checks import listed, warn
from lightnson._estimators.ensemble import Ensemble
from lightnson._estimators.settings import Settings
from lightnson._graphs.graph import separated
from lightnson._outputs.base import Output
from lightnson._outputs.measuring import fit_outputs, wild_limits
from lightnson._outputs.outputs import AnyOutput, Outputs
from lightnson._outputs.real import RealOutput
from lightnson._outputs.specification import (
    check_values,
    read_bounds,
    read_kinds,
    read_resolution,
    read_specified,
)
from lightnson._tables.between import open_ends
from lightnson._tables.categories import NEW, distinct_keys
from lightnson._tables.drifts import refuse_drifting_ranges
from lightnson._tables.inputs import Input, Inputs
from lightnson._tables.table import Table
from lightnson.backends.arrays import Array

from .examples import Examples, read_categorical, read_examples, read_grids
from .fingerprints import n_remembered, warn_of_repeated_validation
from .rows import Rows, originals, sample_size
from .series import find_drifts, overlap_of

_MOST_DEVIATIONS = {"float32": 1e30, "float64": 1e100}  # of an output; its tail must fit as well

_AFRESH = "set warm_start=False to fit afresh"
_BUILT_IN = "n_kernels", "kernel", "hidden", "bandwidth_form", "learn_weights", "learn_bandwidths"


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
            f"y has no values in the columns {listed(empty)}, so they cannot be fitted"
        )
    if n_usable < 2:
        raise ValueError("fit needs at least 2 rows with outputs and weight, but got 1 sample")
    return sample


def prepare(examples: Examples, params: Mapping[str, Any], dtype: str) -> Rows:
    """Check the settings that concern columns, and measure the columns."""
    y, declared = read_specified(
        examples.y, params["output_kinds"], params["bounds"], params["resolution"]
    )
    categorical = read_categorical(params["categorical"], examples.x)
    cells, output_cells = read_grids(params, examples)
    examples = examples._replace(y=y)
    sample = sample_rows(examples)
    fixed = [
        j
        for j, entry in enumerate(declared)
        if np.isfinite(entry.interval).any() or entry.kind not in ("auto", "real") or j in y.ranges
    ]
    drifts = find_drifts(examples, sample, categorical, fixed)
    inputs = Inputs.fit(examples.x, sample, categorical, cells, drifts)
    if examples.groups is None:
        groups = originals(inputs.encode(examples.x, dtype, sample), inputs.n_levels)
    else:
        groups = examples.groups[sample]
    outputs = fit_outputs(y.take(sample), declared, groups, inputs.drifting)
    return read_rows(examples, sample, inputs, replace(outputs, grid=output_cells), dtype)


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
            warn(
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


def _as_in_fit(table: Table, names: list[str] | None, count: int, argument: str) -> Table:
    """Return a table's columns in the model's order, if they are the same ones."""
    if len(table.columns) != count or (names and table.names and {*names} != {*table.names}):
        had = listed(names) if names else f"{count} columns"
        has = listed(table.names) if table.names else f"{len(table.columns)} columns"
        raise ValueError(
            f"warm_start needs the columns that the model was fitted on. {argument} had {had}, "
            f"but now has {has}; {_AFRESH}"
        )
    return table.select(names, count)


def with_fitted_columns(examples: Examples, model: Ensemble) -> Examples:
    """Return the examples with the model's columns, in its order."""
    x = _as_in_fit(examples.x, model.inputs.names, len(model.inputs.columns), "X")
    y = _as_in_fit(examples.y, model.outputs.names, len(model.outputs), "y")
    return examples._replace(x=x, y=model.outputs.coder()(y))


def has_outgrown_kinds(examples: Examples, model: Ensemble) -> bool:
    """Return whether these rows, which may be all that the model knows, belie an inferred kind."""
    y = examples.y
    if y.n_rows < max(map(n_remembered, model.seen)):
        return False
    for j, output in enumerate(model.outputs.columns):
        found = output.unforeseen(y.columns[j].astype(np.float64))
        if found.any():
            warn(
                f"{y.column_label(j)} is {y.columns[j][found][0]:g} in row {found.argmax()}, which "
                "the first fit did not foresee. So warm_start fits these rows afresh"
            )
            return True
    return False


def _has_bounds(output: Output, low: float, high: float) -> bool:
    """Return whether these bounds could have given this output. Some kinds find their own."""
    if output.allowed:
        return (low, high) == open_ends(*output.allowed)
    if output.shown_kind in ("real", "angle"):
        return (low, high) == output.support
    ends = np.array([low, high])
    stated = np.isfinite(ends)
    near = np.abs(ends[stated] - np.array(output.support)[stated]) <= output.step
    return output.classes is not None or bool(near.all())


def _changed_settings(
    model: Ensemble, params: Mapping[str, Any], settings: Settings, examples: Examples
) -> list[str]:
    """Return the names of the arguments that ask for another model than the fitted one."""
    members = model.members
    outputs = model.outputs.columns
    names = model.output_names
    fixed = settings.fixed
    dates, timed = model.outputs.coder().dates, examples.y.timed
    steps = zip(read_resolution(params["resolution"], names, dates, timed), outputs, strict=True)
    categorical = read_categorical(params["categorical"], examples.x)
    declared = [model.inputs.columns[j] for j in categorical]
    cells, output_cells = read_grids(params, examples)
    changed = {
        name: any(getattr(m.recipe, name) != fixed[name] for m in members)
        for name in fixed.keys() & {"graph", "start", *_BUILT_IN}
    }
    if settings.structure is not None:
        structure = separated(settings.structure, [not c.domain.ordered for c in outputs])
        changed["graph"] = any(member.structure != structure for member in members)
    labelled = [column.labels is not None for column in outputs]
    kinds = zip(read_kinds(params["output_kinds"], names, labelled), outputs, strict=True)
    intervals = read_bounds(params["bounds"], names, dates, timed)
    bounds = zip(intervals, outputs, strict=True)
    changed |= {
        "n_members": settings.n_members not in (None, len(members)),
        "dtype": settings.dtype != model.dtype,
        "output_kinds": any(kind not in ("auto", column.shown_kind) for kind, column in kinds),
        "bounds": not all(_has_bounds(column, *pair) for pair, column in bounds),
        "resolution": any(step not in (None, column.step) for step, column in steps),
        "categorical": any(column.numbers for column in declared),
        "input_grid": cells != model.inputs.grid,
        "output_grid": output_cells != model.outputs.grid,
        "output_transform": not settings.transform and any(c.map.skew for c in outputs),
    }
    return sorted(name for name, differs in changed.items() if differs)


def _warn_of_unlearnable(
    column: Input, values: Array, compact: Array, label: str, drifts: bool
) -> None:
    """Warn of what a column now holds that the members have no feature for."""
    if column.levels and (compact == NEW).any():
        new = distinct_keys(values[compact[:, 0] == NEW])[0]
        problem = f"has new levels, {listed(new)}, which a warm start does not tell apart"
    elif column.complete and np.isnan(compact).any():
        problem = "had no missing values at first, so a warm start cannot learn what they mean"
    elif column.kind == "constant" and not drifts and len(distinct_keys(values)[0]) > 1:
        problem = "was constant at first, so a warm start leaves it unused"
    else:
        return
    warn(f"{label} {problem}; {_AFRESH}")


def prepare_again(
    examples: Examples, model: Ensemble, params: Mapping[str, Any], settings: Settings
) -> Rows:
    """Return rows that are read as the model reads them. They have its columns, in its order."""
    if changed := _changed_settings(model, params, settings, examples):
        raise ValueError(
            f"warm_start continues the fitted model, so it cannot change {listed(changed)}; "
            f"restore that, or {_AFRESH}"
        )
    refuse_drifting_ranges(model.inputs.drifts, examples.y.ranges)
    sample = sample_rows(examples)
    inputs = model.inputs
    x = inputs.encode(examples.x, model.dtype, sample)
    for j, column in enumerate(inputs.columns):
        compact = x[:, np.flatnonzero(np.equal(inputs.owners, j))]
        label = examples.x.column_label(j)
        drifts = j in inputs.histories
        _warn_of_unlearnable(column, examples.x.columns[j][sample], compact, label, drifts)
    return read_rows(examples, sample, inputs, model.outputs, model.dtype)
