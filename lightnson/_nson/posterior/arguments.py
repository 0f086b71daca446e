"""Read and check what users pass to a posterior."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightnson._base import checks
from lightnson._columns import frames
from lightnson._columns.reading import as_array, by_name, column_labels, read_outputs
from lightnson.backends.arrays import Array


def values(
    y: Any, argument: str, names: Sequence[str], named: bool, n_rows: int, optional: bool
) -> Array:
    """Return outputs as float64 (..., D), whose leading axes broadcast with the rows.

    A frame is matched by name if the model's outputs are `named`. A dict may lack outputs.
    """
    n_outputs = len(names)
    is_dict = isinstance(y, Mapping)
    y = by_name(y, argument, names)
    if frames.is_series(y) and y.name in names:
        y = y.to_frame()
    if is_dict:
        result = _from_mapping(y, argument, names)
    elif column_labels(y) is not None:
        table = read_outputs(y, argument, names if named else None)
        matched = named or (table.names is not None and {*table.names} <= {*names})
        result = table.select(names if matched else None, n_outputs, optional).numbers()
    else:
        array = as_array(y, argument)
        if n_outputs == 1 and array.ndim <= 1:
            array = array.reshape(-1, 1)
        elif n_outputs == 1 and array.shape[-1] == n_rows != 1:
            array = array[..., None]
        if array.shape[-1:] != (n_outputs,):
            raise ValueError(
                f"{argument} must have the {n_outputs} outputs on its last axis, "
                f"but its shape is {array.shape}"
            )
        if array.dtype.kind != "f" or np.isinf(array).any():  # to convert it, or to find the fault
            array = (
                read_outputs(array.reshape(-1, n_outputs), argument).numbers().reshape(array.shape)
            )
        result = array
    if result.ndim > 1 and n_rows != 1 and result.shape[-2] not in (1, n_rows):
        raise ValueError(f"{argument} has {result.shape[-2]} rows, but X has {n_rows}")
    return result


def warn_of_order(y: Any, argument: str, index: Any) -> None:
    """Warn if y, or a value of a dict, has the `index` of X in another order."""
    for part in y.values() if isinstance(y, Mapping) else [y]:
        frames.warn_of_other_order(argument, frames.row_index(part), "X", index)


def by_row(y: Array, n_rows: int, argument: str) -> Array:
    """Return one point for each row, (n, D)."""
    if y.ndim > 2 or (y.ndim == 2 and len(y) not in (1, n_rows)):
        raise ValueError(
            f"{argument} must be ({n_rows}, {y.shape[-1]}), but its shape is {y.shape}"
        )
    return np.broadcast_to(y, (n_rows, y.shape[-1])).astype(np.float64)


def _from_mapping(given: Mapping[Any, Any], argument: str, names: Sequence[str]) -> Array:
    """Return {output: value or values} as (1 or n, D), with NaN for the other outputs."""
    columns: list[Array] = [np.full(1, np.nan)] * len(names)
    for label, value in given.items():
        table = read_outputs(np.atleast_1d(as_array(value, argument)), f"{argument}[{label!r}]")
        if len(table.columns) != 1:
            raise ValueError(f"{argument}[{label!r}] must be one number, or one for each row")
        j = checks.position(argument, label, names)
        if not np.isnan(columns[j]).all():
            raise ValueError(f"{argument} gives output {names[j]!r} twice")
        columns[j] = table.numbers()[:, 0]
    lengths = {len(column) for column in columns} - {1}
    if len(lengths) > 1:
        raise ValueError(f"the values of {argument} differ in length: {sorted(lengths)}")
    return np.column_stack(np.broadcast_arrays(*columns))


def refuse_impossible(known: Array, before: Array, bounds: Array, names: Sequence[str]) -> None:
    """Raise if evidence (n, D) lies outside its bounds, or contradicts what was known before."""
    problems = {
        "outside its bounds": (known < bounds[:, 0]) | (known > bounds[:, 1]),
        "but it is already known to have another value": np.abs(known - before) > 0,
    }
    for problem, found in problems.items():
        if found.any():
            row, j = np.argwhere(found)[0]
            raise ValueError(f"known has {names[j]!r} = {known[row, j]:g} in row {row}, {problem}")


def scales(scale: Any, names: Sequence[str], named: bool) -> Array:
    """Return a positive divisor for each output, (D,). None stands for ones."""
    if scale is None:
        return np.ones(len(names))
    result = values(scale, "scale", names, named, 1, optional=False).astype(np.float64).ravel()
    if len(result) != len(names) or not (result > 0).all():
        raise ValueError(
            f"scale must be one positive number for each of {checks.listed(names)}; "
            f"got {checks.listed(result.tolist())}"
        )
    return result


def levels(q: Any) -> Array:
    """Return quantile levels."""
    array = np.asarray(checks.on_host(q))
    if array.dtype.kind not in "iuf" or not ((array > 0) & (array < 1)).all():
        raise ValueError(f"quantile levels must be numbers strictly between 0 and 1, got {q!r}")
    return array.astype(np.float64)
