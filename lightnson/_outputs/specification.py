"""Read what the arguments say about each output, and hold the outputs' values to it."""

import datetime
import math
from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np

from lightnson._base import checks
from lightnson._tables.between import refuse_unordered_ranges
from lightnson._tables.date_types import DATE_OBJECTS, DateType
from lightnson._tables.labels import Coder, date_types, find_labels, has_labels, holds_quantities
from lightnson._tables.reading import read
from lightnson._tables.table import Dtype, Table
from lightnson.backends.arrays import Array

from .base import Declared
from .outputs import KINDS, Outputs

_AS_GOOD_AS_INFINITE = 1e300  # a bound beyond this, such as the largest float, is an open end


def _by_output(argument: str, value: Any, names: list[str]) -> dict[int, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{argument} must be a dict with outputs as its keys, got {value!r}")
    return {checks.position(argument, label, names): entry for label, entry in value.items()}


def _read_end(end: Any, open_end: float) -> float:
    value = open_end if end is None else float(end)
    return value * math.inf if abs(value) > _AS_GOOD_AS_INFINITE else value


def _without_duration(value: Any, name: str, is_timed: bool) -> Any:
    """Return an output's bound or step, with seconds in place of a duration."""
    if not isinstance(value, datetime.timedelta | np.timedelta64):
        return value
    if not is_timed:
        raise ValueError(f"output {name!r} holds no durations, so {value!r} cannot apply to it")
    return read({name: [value]}, "a duration").numbers().item()


def _without_times(pair: Any, name: str, dates: DateType | None, is_timed: bool) -> Any:
    """Return an output's bounds with seconds in place of any date, time or duration."""
    if not isinstance(pair, tuple | list | np.ndarray):
        return pair
    coder = Coder([None], dates=[dates])
    return [
        coder(read({name: end}, "bounds")).numbers().item()
        if isinstance(end, DATE_OBJECTS)
        else _without_duration(end, name, is_timed)
        for end in pair
    ]


def read_bounds(
    bounds: Any, names: list[str], dates: Sequence[DateType | None], timed: Container[int]
) -> list[tuple[float, float]]:
    """Return (low, high) for each output, with infinity for an open end.

    The outputs that are `timed` hold durations.
    """
    result = [(-math.inf, math.inf)] * len(names)
    for j, pair in _by_output("bounds", {} if bounds is None else bounds, names).items():
        ends = _without_times(pair, names[j], dates[j] if dates else None, j in timed)
        try:
            low, high = ends
            low = _read_end(low, -math.inf)
            high = _read_end(high, math.inf)
        except (TypeError, ValueError):
            low = high = math.nan
        if not low < high:
            raise ValueError(
                f"bounds of output {names[j]!r} must be (low, high) with low < high, "
                f"or None for an open end; got {pair!r}"
            )
        result[j] = (low, high)
    return result


def read_resolution(
    resolution: Any, names: list[str], dates: Sequence[DateType | None], timed: Container[int]
) -> list[float | None]:
    """Return each output's rounding step: 0 for none, and None where it is to be looked for."""
    if resolution is None or isinstance(resolution, str):
        checks.choice("resolution, unless it is a dict,", resolution, ("auto", None))
        return [None if resolution else 0.0] * len(names)
    steps: list[float | None] = [None] * len(names)
    for j, given in _by_output("resolution", resolution, names).items():
        step = _without_duration(given, names[j], j in timed or bool(dates and dates[j]))
        name = f"resolution of output {names[j]!r}"
        steps[j] = 0.0 if step is None or step == 0 else checks.number(name, step, 0)
    return steps


def read_kinds(kinds: Any, names: list[str], labelled: Sequence[bool]) -> list[str]:
    """Return each output's kind, or "auto". A plain "real" spares the `labelled` outputs."""
    if isinstance(kinds, Mapping):
        given = _by_output("output_kinds", kinds, names)
    else:
        checks.choice("output_kinds, unless it is a dict,", kinds, ("auto", "infer", "real"))
        given = {j: kinds for j, has_labels in enumerate(labelled) if not has_labels}
    result = [
        checks.choice(
            f"the kind of output {name!r}", given.get(j, "auto"), (*KINDS, "auto", "infer")
        )
        for j, name in enumerate(names)
    ]
    return ["auto" if kind == "infer" else kind for kind in result]


def _with_labels(y: Table, j: int, declared: Declared) -> Declared:
    """Return what is declared of a column together with what its type says."""
    kind, bounds, step, _ = declared
    label = y.column_label(j)
    numeric = holds_quantities(y.columns[j])
    if kind == "discrete" and not numeric:
        if not y.dtypes.get(j, Dtype()).ordered:
            raise ValueError(
                f"{label} is of the kind 'discrete', but holds labels with no order; give it an "
                "ordered categorical dtype, or the kind 'category'"
            )
    elif kind != "category" and (kind in KINDS or (numeric and (bounds or step))):
        return declared
    labels = find_labels(y, j, declared=kind in KINDS)
    if labels is None:
        return declared
    if bounds or step:
        raise ValueError(f"{label} holds labels, so it takes no bounds and no resolution")
    return Declared("discrete" if kind == "discrete" else "category", None, None, labels)


def read_specified(
    y: Table, output_kinds: Any, bounds: Any, resolution: Any
) -> tuple[Table, list[Declared]]:
    """Check these arguments against the outputs. Return those with codes, and what is declared."""
    names = y.names_or("y")
    labelled = [has_labels(y, j) for j in range(len(names))]
    kinds = read_kinds(output_kinds, names, labelled)
    dates = [y.date_type(j) for j in range(len(names))]
    intervals = read_bounds(bounds, names, dates, y.timed)
    bounded = _by_output("bounds", bounds or {}, names)
    steps = read_resolution(resolution, names, dates, y.timed)
    result = []
    for j, (kind, interval, step) in enumerate(zip(kinds, intervals, steps, strict=True)):
        if kind == "angle" and not np.isfinite(interval).all():
            raise ValueError(
                f"output {names[j]!r} is an angle, so it needs the two ends of its circle, as in "
                f"bounds={{{y.labels[j]!r}: (0, 360)}}"
            )
        result.append(_with_labels(y, j, Declared(kind, interval if j in bounded else None, step)))
    refuse_unordered_ranges({y.column_label(j): result[j].kind for j in y.ranges})
    labels = [entry.labels for entry in result]
    y = Coder(labels, dates=date_types(y, labels))(y)
    _refuse_out_of_bounds(y, intervals)
    return y, result


def _refuse_out_of_bounds(y: Table, bounds: Sequence[tuple[float, float]]) -> None:
    """Raise if an exact value lies outside its bounds."""
    for j, (low, high) in enumerate(bounds):
        if math.isinf(low) and math.isinf(high):
            continue
        for rows in y.blocks():
            values = y.columns[j][rows]  # compared in their own precision
            outside = (values < low) | (values > high)
            if j in y.ranges:
                outside &= np.isnan(y.ranges[j][0, rows])
            if outside.any():
                raise ValueError(
                    f"{y.column_label(j)} is {float(values[outside][0])!r} in row "
                    f"{rows.start + outside.argmax()}, outside its bounds ({low:g}, {high:g})"
                )


def check_values(y: Table, outputs: Outputs, used: Array) -> None:
    """Raise if these outputs refuse a value or a range, and warn of an unforeseen one.

    Only the rows that are `used` must be on their steps.
    """
    columns = outputs.columns
    outputs.refuse_unordered_ranges(y)
    _refuse_out_of_bounds(y, [column.declared_bounds for column in columns])
    unforeseen: dict[int, str] = {}
    for rows in y.blocks():
        for j, (column, values) in enumerate(zip(columns, y.exact_numbers(rows).T, strict=True)):
            values = np.clip(values, *column.declared_bounds)
            for row in np.flatnonzero(~column.possible(values) & used[rows])[:1]:
                cell = f"{y.column_label(j)} is {float(values[row])!r} in row {rows.start + row}"
                if not column.allowed:
                    raise ValueError(f"{cell}, {column.objection}")
                unforeseen.setdefault(j, cell)
        ranges = outputs.without_stranded(y.ends(rows)) if y.ranges else None
        for j, row in () if ranges is None else np.argwhere(outputs.are_empty(ranges))[:1]:
            low, high = y.ranges[j][:, rows.start + row]
            raise ValueError(
                f"the range ({low:g}, {high:g}) in row {rows.start + row} of "
                f"{y.column_label(j)} holds no value that this output can take"
            )
    for j, cell in unforeseen.items():
        checks.warn(f"{cell}, {columns[j].surprise}. Such values count as the nearest foreseen one")
