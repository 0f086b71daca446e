"""Read and check what users pass to a posterior, and add their evidence to a query."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lightnson._base import checks
from lightnson._outputs.base import Output
from lightnson._outputs.outputs import Kinds
from lightnson._tables import frames
from lightnson._tables.between import Between, ends_of, has_ranges, outside, overlap
from lightnson._tables.categories import NEW
from lightnson._tables.labels import Coder, Labels
from lightnson._tables.reading import as_array, by_name, column_labels, read, read_outputs
from lightnson._tables.table import Table
from lightnson.backends.arrays import Array

from .queries import Query


def _coded_end(end: Any, labels: Labels, argument: str) -> Array:
    """Return one side of a `Between` with codes in place of labels."""
    return Coder([labels])(read(np.atleast_1d(as_array(end, argument)), argument)).columns[0]


class Reader(NamedTuple):
    """Reads values of a posterior's outputs."""

    names: Sequence[str]
    named: bool  # whether the names are the user's own, by which a frame is then matched
    coder: Coder
    n_rows: int

    def _coded(self, table: Table) -> tuple[Array, Array | None]:
        table = self.coder(table)
        return table.exact_numbers(), table.ends()

    def _from_mapping(self, given: Mapping[Any, Any], argument: str) -> tuple[Array, Array | None]:
        """Read {output: value or values} as (1 or n, D), with NaN for the other outputs."""
        parts = {}
        for label, value in given.items():
            where = f"{argument}[{label!r}]"
            j = checks.position(argument, label, self.names)
            labels = self.coder.labels[j]
            if isinstance(value, Between) and labels and labels.type == "text":
                value = Between(*(_coded_end(end, labels, where) for end in ends_of(value)))
            value = frames.wrap(value, where)
            if not has_ranges(value) and not frames.is_series(value):
                value = np.atleast_1d(as_array(value, argument))
            table = read_outputs(value, where)
            if len(table.columns) != 1:
                raise ValueError(f"{where} must be one value, or one for each row")
            if j in parts:
                raise ValueError(f"{argument} gives output {self.names[j]!r} twice")
            coder = self.coder.select([j])
            parts[j] = coder(replace(table, argument=argument, names=[self.names[j]]))
        lengths = {table.n_rows for table in parts.values()} - {1}
        if len(lengths) > 1:
            raise ValueError(f"the values of {argument} differ in length: {sorted(lengths)}")
        result = np.full((max(lengths, default=1), len(self.names)), np.nan)
        ranges = np.full((2, *result.T.shape), np.nan)
        for j, table in parts.items():
            result[:, j] = table.exact_numbers()[:, 0]
            ranges[:, j] = table.ranges.get(0, np.nan)
        return result, None if np.isnan(ranges).all() else ranges

    def _from_table(self, y: Any, argument: str, optional: bool) -> tuple[Array, Array | None]:
        table = read_outputs(y, argument, self.names if self.named else None)
        if table.flat and table.n_rows == len(self.names) > 1:  # the ends are one row
            table = read_outputs(Between(*(np.atleast_2d(end) for end in ends_of(y))), argument)
        matched = self.named or (table.names is not None and {*table.names} <= {*self.names})
        return self._coded(table.select(self.names if matched else None, len(self.names), optional))

    def _from_array(self, y: Any, argument: str) -> Array:
        n_outputs = len(self.names)
        array = as_array(y, argument)
        if n_outputs == 1 and array.ndim <= 1:
            array = array.reshape(-1, 1)
        elif n_outputs == 1 and array.shape[-1] == self.n_rows != 1:
            array = array[..., None]
        if array.shape[-1:] != (n_outputs,):
            raise ValueError(
                f"{argument} must have the {n_outputs} outputs on its last axis, "
                f"but its shape is {array.shape}"
            )
        if array.dtype.kind == "f" and not np.isinf(array).any() and not any(self.coder.labels):
            return array
        # Read as a table, its labels become codes, and a bad cell is named in the error.
        table = read_outputs(array.reshape(-1, n_outputs), argument)
        return self._coded(table)[0].reshape(array.shape)

    def read(self, y: Any, argument: str, optional: bool) -> tuple[Array, Array | None]:
        """Return exact values (..., D) that broadcast with the rows, and any ranges (2, D, 1 or n).

        A dict may lack outputs, and so may a frame if they are `optional`.
        """
        is_dict = isinstance(y, Mapping)
        y = y if isinstance(y, Between) else by_name(y, argument, self.names)
        if frames.is_series(y) and len(self.names) == 1 and any(self.coder.dates):
            y = y.alias(self.names[0])  # as an array, it would lose its zone
        if frames.is_series(y) and y.name in self.names:
            y = y.to_frame()
        ranges = None
        if is_dict:
            result, ranges = self._from_mapping(y, argument)
        elif isinstance(y, Between) or column_labels(y) is not None:
            result, ranges = self._from_table(y, argument, optional)
        else:
            result = self._from_array(y, argument)
        if result.ndim > 1 and self.n_rows != 1 and result.shape[-2] not in (1, self.n_rows):
            hint = ". For a range, use Between(low, high)" * (is_dict and len(result) == 2)
            raise ValueError(
                f"{argument} has {result.shape[-2]} rows, but X has {self.n_rows}{hint}"
            )
        return result, ranges


def refuse_ranges(ranges: Array | None) -> None:
    """Raise if there are ranges, for a question that needs exact values."""
    if ranges is not None:
        raise ValueError(
            "y has ranges, which only fit, score, log_prob, condition and impute take. "
            "Judge censored outputs by score, and give NaN for their whole columns here: to leave "
            "out only the censored values would bias coverages and conformal intervals"
        )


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


def first_fault(found: Array, y: Array, names: Sequence[str]) -> tuple[int, str]:
    """Return the output of the first marked cell of y (..., n, D), and words for that cell."""
    place = np.argwhere(found)[0].tolist()
    *_, row, j = place
    return j, f"{names[j]!r} = {y[*place]:g} in row {row}"


def warn_of_unforeseen(
    y: Array, outputs: Sequence[Output], names: Sequence[str], argument: str = "y"
) -> None:
    """Warn if y (..., n, D) has a value that an inferred kind did not foresee."""
    found = np.stack([output.unforeseen(y[..., j]) for j, output in enumerate(outputs)], axis=-1)
    if found.any():
        j, cell = first_fault(found, y, names)
        checks.warn(f"{argument} has {cell}, {outputs[j].surprise}. It counts as a rare exception")


def warn_of_impossible(y: Array, outputs: Sequence[Output], names: Sequence[str]) -> None:
    """Warn if y (..., n, D) has an unforeseen value, or one that has no probability."""
    warn_of_unforeseen(y, outputs, names)
    found = np.zeros(y.shape, bool)
    for j, output in enumerate(outputs):
        if output.kind in ("discrete", "category"):  # a new label has had its warning
            found[..., j] = output.refuses(y[..., j]) & ((y[..., j] != NEW) | (not output.labels))
    if found.any():
        j, cell = first_fault(found, y, names)
        checks.warn(f"y has {cell}, {outputs[j].objection}, so its probability is 0")


def scales(scale: Any, names: Sequence[str], named: bool) -> Array:
    """Return a positive divisor for each output, (D,). None stands for ones."""
    if scale is None:
        return np.ones(len(names))
    reader = Reader(names, named, Coder([None] * len(names)), 1)
    result = reader.read(scale, "scale", optional=False)[0].astype(np.float64).ravel()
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
    query: Query, columns: Sequence[int], values: Array, ranges: Array | None, warns: bool = True
) -> Query:
    """Return the query given values (n, columns) and any ranges (2, columns, 1 or n).

    `warns` tells the user of values that an inferred kind did not foresee.
    """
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
    if warns:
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
