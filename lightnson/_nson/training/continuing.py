"""Read the rows and the settings of a warm start, which must suit the fitted model."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lightnson._base.checks import listed, warn
from lightnson._columns.categories import NEW, distinct_keys
from lightnson._columns.drifts import refuse_drifting_ranges
from lightnson._columns.inputs import Input
from lightnson._columns.kinds.base import Output, open_ends
from lightnson._columns.table import Table
from lightnson._graphs.graph import separated
from lightnson._nson.model.ensemble import Ensemble
from lightnson._nson.settings import Settings
from lightnson.backends.arrays import Array

from .declared import read_bounds, read_kinds, read_resolution
from .examples import Examples, read_categorical, read_grids
from .fingerprints import n_remembered
from .preparing import read_rows, sample_rows
from .rows import Rows

_AFRESH = "set warm_start=False to fit afresh"
_BUILT_IN = "n_kernels", "kernel", "hidden", "bandwidth_form", "learn_weights", "learn_bandwidths"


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
    steps = zip(read_resolution(params["resolution"], names), outputs, strict=True)
    categorical = read_categorical(params["categorical"], examples.x)
    declared = [model.inputs.columns[j] for j in categorical]
    cells, output_cells = read_grids(params, examples)
    changed = {
        name: any(getattr(m.recipe, name) != fixed[name] for m in members)
        for name in fixed.keys() & {"graph", *_BUILT_IN}
    }
    if settings.structure is not None:
        structure = separated(settings.structure, [not c.domain.ordered for c in outputs])
        changed["graph"] = any(member.structure != structure for member in members)
    labelled = [column.labels is not None for column in outputs]
    kinds = zip(read_kinds(params["output_kinds"], names, labelled), outputs, strict=True)
    bounds = zip(read_bounds(params["bounds"], names), outputs, strict=True)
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
    outputs = model.outputs.with_maps(taper=[None] * len(model.outputs))  # as in training
    refuse_drifting_ranges(model.inputs.drifts, examples.y.ranges)
    sample = sample_rows(examples)
    inputs = model.inputs
    x = inputs.encode(examples.x, model.dtype, sample)
    for j, column in enumerate(inputs.columns):
        compact = x[:, np.flatnonzero(np.equal(inputs.owners, j))]
        label = examples.x.column_label(j)
        drifts = any(j in drift.inputs for drift in inputs.drifts)
        _warn_of_unlearnable(column, examples.x.columns[j][sample], compact, label, drifts)
    return read_rows(examples, sample, inputs, outputs, model.dtype)
