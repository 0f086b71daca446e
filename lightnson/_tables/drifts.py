"""Series that drift, whose windows the members see relative to their own level.

The level is the mean of a window's known inputs. It is taken from the series' inputs and outputs
in training, and added to each answer. So a level that training never saw is nothing new.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from lightnson.backends.arrays import Array

from .numbers import Number, compress, decompress
from .table import Table, holds_numbers


def level_of(history: Array) -> Array:
    """Return the mean of each row's known values, or NaN where there are none."""
    with np.errstate(invalid="ignore"):
        return np.nansum(history, axis=-1) / np.count_nonzero(~np.isnan(history), axis=-1)


@dataclass(frozen=True)
class Drift:
    """The columns that hold one series, and how its level varied in training."""

    inputs: list[int]
    outputs: list[int]
    centre: float
    scale: float

    def fits(self, n_inputs: int, n_outputs: int) -> bool:
        """Return whether it suits tables of these widths, as a damaged file's may not."""
        inside = {*self.inputs} <= {*range(n_inputs)} and {*self.outputs} <= {*range(n_outputs)}
        return inside and len(self.inputs) > 0 and self.scale > 0


def without_levels(table: Table, drifts: Sequence[Drift]) -> tuple[Table, list[Array]]:
    """Return inputs relative to their levels, and each series' standardised level."""
    columns = list(table.columns)
    levels = []
    for drift in drifts:
        for j in drift.inputs:
            if not holds_numbers(columns[j]):
                raise ValueError(f"{table.column_label(j)} was numeric in fit, but is not now")
        history = np.array([columns[j] for j in drift.inputs], np.float64).T
        level = level_of(history)
        for j, values in zip(drift.inputs, history.T, strict=True):
            columns[j] = values - level
        levels.append((level - drift.centre) / drift.scale)
    return replace(table, columns=columns), levels


def output_shifts(drifts: Sequence[Drift], n_outputs: int) -> Array:
    """Return how far each output moves with each standardised level, (D, drifts)."""
    shifts = np.zeros((n_outputs, len(drifts)))
    for i, drift in enumerate(drifts):
        shifts[drift.outputs, i] = drift.scale
    return shifts


def at_central_levels(drifts: Sequence[Drift], x: Array, y: Array) -> tuple[Array, Array]:
    """Return compact inputs (n, C) and outputs (D, n) as training sees them: at a level of 0.

    The levels are the last compact columns. Where one is not known, nor are its outputs then.
    """
    if not drifts:
        return x, y
    x = x.copy()
    y = y.copy()
    for drift, level in zip(drifts, x.T[-len(drifts) :], strict=True):
        y[drift.outputs] -= drift.scale * level.astype(np.float64)
        level[:] = 0
    return x, y


def relevelled(
    numbers: Sequence[Number | None], x: Array, fill: Callable[[Array], Array] = np.asarray
) -> tuple[Array, Array]:
    """Return a series' compact windows (..., steps) relative to their levels, and those levels.

    `fill` may first change the windows, in the series' own units.
    """
    centres, scales = np.reshape([(n.centre, n.scale or 1.0) for n in numbers if n], (-1, 2)).T
    windows = fill(decompress(x) * scales + centres)
    rise = np.nan_to_num(level_of(windows))
    return compress((windows - rise[..., None] - centres) / scales), rise


def refuse_drifting_ranges(drifts: Sequence[Drift], ranged: Collection[int]) -> None:
    """Raise if rows to train on have ranges in outputs that were fitted as drifting."""
    if any(j in ranged for drift in drifts for j in drift.outputs):
        raise ValueError("y has ranges in a series that drifts, but the first rows to fit had none")
