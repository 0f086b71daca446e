"""The training rows: checked once, measured on a sample, and read in blocks."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .. import _checks
from .._columns.inputs import Inputs
from .._columns.outputs import Outputs, fit_outputs, wild_limits
from .._columns.table import Table, read, read_inputs, read_outputs
from ..backends.families import Array

_SAMPLE_CELLS, _SAMPLE_ROWS = 1 << 23, 100_000  # the columns are measured on at most this much
_RESIDENT_CELLS = 1 << 25  # a larger table is never copied whole


class Block(NamedTuple):
    """Some rows, ready for a member."""

    x: Array  # (n, C) compact inputs
    y: Array  # (D, n) float64, in the user's units
    weights: Array  # (n,) with a mean of 1 over the whole table

    def take(self, rows: Array | slice) -> "Block":
        """Return some of the rows."""
        return Block(self.x[rows], self.y[:, rows], self.weights[rows])


class Examples(NamedTuple):
    """Inputs, outputs and row weights as the user gave them."""

    x: Table
    y: Table
    weights: Array

    def usable(self, rows: Array | slice) -> Array:
        """Return which of these rows have a weight and at least one output."""
        return (self.weights[rows] > 0) & ~np.isnan(self.y.numbers(rows)).all(axis=1)


def read_weights(sample_weight: Any, n_rows: int) -> Array:
    """Return row weights, scaled so that the positive ones have a mean of 1."""
    if sample_weight is None:
        return np.broadcast_to(1.0, n_rows)
    table = read(sample_weight, "sample_weight")
    if not table.flat or table.n_rows != n_rows or table.columns[0].dtype.kind not in "biuf":
        raise ValueError(f"sample_weight must hold one number for each of the {n_rows} rows")
    weights = table.numbers()[:, 0]
    if (bad := ~(np.isfinite(weights) & (weights >= 0))).any():
        raise ValueError(
            f"sample_weight must be finite and not negative, but is {weights[bad][0]} "
            f"in row {bad.argmax()}"
        )
    if not weights.any():
        raise ValueError("sample_weight is zero in every row; at least one must be positive")
    weights /= weights.max()
    return weights / weights[weights > 0].mean()


def read_examples(
    x: Any, y: Any, sample_weight: Any = None, like: "Rows | None" = None
) -> Examples:
    """Read and check the arguments of `fit`. Of frames, only the columns of `like` are read."""
    if y is None:
        raise ValueError("NSON requires y to be passed, but the target y is None")
    outputs = read_outputs(y, "y", like.outputs.names if like else None)
    inputs = read_inputs(x, outputs.n_rows, like.inputs.names if like else None)
    if inputs.n_rows != outputs.n_rows:
        raise ValueError(f"X has {inputs.n_rows} rows, but y has {outputs.n_rows}")
    if not outputs.n_rows:
        raise ValueError("X and y have no rows")
    if x is not None and not inputs.columns:
        raise ValueError(
            f"X has 0 feature(s) (shape=({inputs.n_rows}, 0)) while a minimum of 1 is required. "
            "Pass X=None to fit a density with no inputs"
        )
    return Examples(inputs, outputs, read_weights(sample_weight, outputs.n_rows))


def _by_output(argument: str, value: Any, names: list[str]) -> dict[int, Any]:
    if not isinstance(value, Mapping):
        raise ValueError(f"{argument} must be a dict with outputs as its keys, got {value!r}")
    return {_checks.position(argument, label, names): entry for label, entry in value.items()}


def _read_bounds(bounds: Any, names: list[str]) -> list[tuple[float, float]]:
    result = [(-math.inf, math.inf)] * len(names)
    for j, pair in _by_output("bounds", {} if bounds is None else bounds, names).items():
        try:
            ends = zip(pair, result[j], strict=True)
            low, high = (default if end is None else float(end) for end, default in ends)
            low, high = (end * math.inf if abs(end) > 1e300 else end for end in (low, high))
        except (TypeError, ValueError):
            low = high = math.nan
        if not low < high:
            raise ValueError(
                f"bounds of output {names[j]!r} must be (low, high) with low < high, "
                f"or None for an open end; got {pair!r}"
            )
        result[j] = (low, high)
    return result


def _read_resolution(resolution: Any, names: list[str]) -> list[float | None]:
    if resolution is None or isinstance(resolution, str):
        _checks.choice("resolution, unless it is a dict,", resolution, ("auto", None))
        return [None if resolution else 0.0] * len(names)
    steps: list[float | None] = [None] * len(names)
    for j, step in _by_output("resolution", resolution, names).items():
        name = f"resolution of output {names[j]!r}"
        steps[j] = 0.0 if step is None or step == 0 else _checks.number(name, step, 0)
    return steps


def _read_categorical(categorical: Any, x: Table) -> list[int]:
    if isinstance(categorical, str) or not isinstance(categorical, Iterable):
        _checks.choice("categorical, unless it is a list of columns,", categorical, ("auto", None))
        return []
    names = x.names_or("x")
    return [_checks.position("categorical", label, names, "input") for label in categorical]


def refuse_out_of_bounds(y: Table, bounds: Iterable[tuple[float, float]]) -> None:
    """Raise if an output lies outside its bounds."""
    for j, (low, high) in enumerate(bounds):
        for rows in y.blocks() if math.isfinite(low) or math.isfinite(high) else ():
            values = y.columns[j][rows]  # compared in their own precision
            if (outside := (values < low) | (values > high)).any():
                raise ValueError(
                    f"{y.column_label(j)} is {float(values[outside][0])!r} in row "
                    f"{rows.start + outside.argmax()}, outside its bounds ({low:g}, {high:g})"
                )


@dataclass(frozen=True)
class Rows:
    """The usable rows, as runs of neighbours that are read together.

    A table that fits in memory is encoded once, and each row is a run. A larger one stays
    where it is, as in a memory map.
    """

    inputs: Inputs
    outputs: Outputs
    source: Examples | Block
    limits: Array  # (D, 2): a row with an output beyond them is left out
    dtype: str
    n_rows: int
    run: int = 1

    @property
    def n_runs(self) -> int:
        """The number of runs."""
        return -(-self.n_rows // self.run)

    def load(self, runs: Array) -> Block:
        """Return the rows of these runs."""
        if isinstance(self.source, Block):
            return self.source.take(runs)
        rows = (np.sort(runs)[:, None] * self.run + np.arange(self.run)).ravel()
        rows = rows[rows < self.n_rows]
        rows = rows[self.source.usable(rows)]
        y = np.clip(
            self.source.y.numbers(rows), *np.transpose([m.bounds for m in self.outputs.maps])
        )
        tame = ~((y < self.limits[:, 0]) | (y > self.limits[:, 1])).any(axis=1)
        x = self.inputs.encode(self.source.x, self.dtype, rows[tame])
        return Block(x, np.ascontiguousarray(y[tame].T), self.source.weights[rows[tame]])

    def load_first(self, runs: Array, count: int) -> Block:
        """Return about this many rows, reading on where the first runs have no usable one."""
        size = max(count // self.run, 1)
        while not len((block := self.load(runs[:size])).weights) and size < len(runs):
            size *= 2
        return block

    def like(self, examples: Examples) -> "Rows":
        """Return other rows that are read in the same way."""
        n_rows = examples.y.n_rows
        rows = replace(self, source=examples, n_rows=n_rows, run=1)
        cells = n_rows * (len(examples.x.columns) + len(examples.y.columns))
        if cells > _RESIDENT_CELLS:
            return replace(rows, run=min(n_rows // 20_000 + 1, 256))
        block = rows.load(np.arange(n_rows))
        return replace(rows, source=block, n_rows=len(block.weights))


def prepare(examples: Examples, bounds: Any, resolution: Any, categorical: Any, dtype: str) -> Rows:
    """Check the settings that concern columns, and measure the columns."""
    x, y, _ = examples
    names = y.names_or("y")
    intervals, steps = _read_bounds(bounds, names), _read_resolution(resolution, names)
    declared = _read_categorical(categorical, x)
    refuse_out_of_bounds(y, intervals)

    most = min(_SAMPLE_ROWS, max(_SAMPLE_CELLS // (len(x.columns) + len(y.columns)), 2000))
    rng, picked = np.random.default_rng(0), []
    n_usable = sum(int(examples.usable(rows).sum()) for rows in y.blocks())
    for rows in y.blocks():
        usable = rows.start + np.flatnonzero(examples.usable(rows))
        picked.append(usable[rng.random(len(usable)) * n_usable < most])
    sample = np.concatenate(picked)
    values = np.clip(y.numbers(sample), *np.transpose(intervals))
    if empty := [y.labels[j] for j in np.flatnonzero(np.isnan(values).all(axis=0)).tolist()]:
        raise ValueError(f"y has no values in the columns {_checks.listed(empty)}; leave them out")
    if n_usable < 2:
        raise ValueError("fit needs at least 2 rows with outputs and weight, but got 1 sample")

    inputs = Inputs.fit(x, sample, declared)
    outputs = fit_outputs(values, y.names, y.flat, intervals, steps)
    limits = wild_limits(outputs, values)
    for j, (low, high) in enumerate(limits):
        if len(wild := sample[(values[:, j] < low) | (values[:, j] > high)]):
            _checks.warn(
                f"{y.column_label(j)} has wild values, such as {y.columns[j][wild[0]]:g} in row "
                f"{wild[0]}. Training leaves out the rows beyond ({low:g}, {high:g})"
            )
    return Rows(inputs, outputs, examples, limits, dtype, y.n_rows).like(examples)


def read_validation(pair: Any, rows: Rows) -> Rows:
    """Read `validation_data` as the training rows were read."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise ValueError("validation_data must be a pair (X, y)")
    try:
        x, y, weights = read_examples(pair[0], pair[1], like=rows)
        x = x.select(rows.inputs.names, len(rows.inputs.columns))
        y = y.select(rows.outputs.names, len(rows.outputs.maps))
        refuse_out_of_bounds(y, [output.bounds for output in rows.outputs.maps])
        held = rows.like(Examples(x, y, weights))
    except ValueError as error:
        raise ValueError(f"in validation_data, {error}") from None
    if not held.n_rows:
        raise ValueError(
            "validation_data has no rows with outputs anywhere near the training rows'"
        )
    return held
