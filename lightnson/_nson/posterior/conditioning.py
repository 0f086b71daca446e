"""Add evidence to a query, unless it is impossible."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lightnson._columns.between import outside, overlap
from lightnson.backends.arrays import Array

from .arguments import first_fault, warn_of_unforeseen
from .kinds import Kinds
from .query import Query


def _refuse_values(query: Query, values: Array, before: Array, ranges: Array) -> None:
    """Raise if values (D, n) cannot be, or contradict those known before, or the ranges."""
    outputs = query.model.outputs.columns
    names = query.model.output_names
    impossible = Kinds(outputs).refused(values.T)
    if impossible.any():
        j, cell = first_fault(impossible, values.T, names)
        raise ValueError(f"known has {cell}, {outputs[j].objection}")
    merged: Array = np.where(np.isnan(values), before, values)
    problems: dict[str, Array] = {
        "but it is already known to have another value": np.abs(values - before) > 0,
        "outside the range in which it is known to lie": outside(ranges, merged),
    }
    for problem, found in problems.items():
        if found.any():
            raise ValueError(f"known has {first_fault(found.T, merged.T, names)[1]}, {problem}")


def with_evidence(
    query: Query, columns: Sequence[int], values: Array, ranges: Array | None
) -> Query:
    """Return the query given values (n, columns) and any ranges (2, columns, 1 or n)."""
    shape = query.given_mask.shape
    before = np.full(shape, np.nan if query.known is None else query.known)
    new = np.full(shape, np.nan)
    new[list(columns)] = values.T
    within = np.full((2, *shape), np.nan)
    within[:, list(columns)] = np.nan if ranges is None else ranges
    outputs = query.model.outputs
    if ranges is not None:
        new = np.fmax(new, outputs.stranded(within))
        within = outputs.without_stranded(within)
    within = overlap(within, query.ranges)
    _refuse_values(query, new, before, within)
    warn_of_unforeseen(new.T, outputs.columns, query.model.output_names, "known")
    known = np.where(np.isnan(new), before, new)
    within[:, ~np.isnan(known)] = np.nan
    if np.isnan(within).all():
        return replace(query, known=known, ranges=None)
    for j, row in np.argwhere(outputs.are_empty(within))[:1]:
        low, high = within[:, j, row]
        raise ValueError(
            f"known leaves {query.model.output_names[j]!r} the range ({low:g}, {high:g}) in row "
            f"{row}, which holds no value that it can take"
        )
    return replace(query, known=known, ranges=within)
