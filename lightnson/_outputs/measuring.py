"""Decide each output's kind, measure it, and warn of what has no density."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from lightnson._base.checks import listed, warn
from lightnson._tables.labels import date_types
from lightnson._tables.scaling import bulk_reach, location_and_scale
from lightnson._tables.table import Table, are_whole
from lightnson.backends.arrays import Array
from lightnson.backends.domains import PLAIN
from lightnson.backends.families import FAMILIES

from .angle import measure_angle
from .base import FLOOR, Declared
from .category import measure_category
from .dates import with_calendar
from .discrete import DiscreteOutput, measure_discrete, needs_cells, rating, refuse_as_discrete
from .lattice import Tally, find_rounding
from .outputs import AnyOutput, Outputs
from .point_mass import (
    find_masses,
    measure_peaked,
    measure_point_mass,
)
from .real import RealOutput, found_ends, measure_real, with_ends

_MOST_RELATED_ROWS = 5_000
_LEAST_SPARE_ROWS = 5  # with no more rows than columns, any columns are related
_LARGEST_VALUE = 1e3  # the rounding error of a larger one's square would hide a zero variance
_ZERO_VARIANCE = 1e-12
_ZERO_LINK = 1e-6  # a smaller entry of a projection is rounding error

_FLOORED = "its density is set by a floor on the bandwidth"


# A gross error lies this many times farther out than all but this share of the values.
_OUTLIER_GAP = 30
_OUTLIER_SHARE = 0.005
# An inferred end gets a wall if kernels of this width on the rows would spill this share over it.
# One wall slows the queries of all the outputs, so the share grows with their number, squared.
_SPILL_BANDWIDTH = 0.2
_MOST_SPILLED = 1e-4, 0.03  # for one output, and for any number


def exactly_related(z: Array) -> list[list[int]]:
    """Return the sets of columns of z (n, D) in which one is a linear function of the others."""
    z = z[~np.isnan(z).any(axis=1)][:_MOST_RELATED_ROWS]
    z = z[np.abs(z).max(axis=1, initial=0) < _LARGEST_VALUE]
    if len(z) < z.shape[1] + _LEAST_SPARE_ROWS:
        return []
    z = z - z.mean(axis=0)
    variances, directions = np.linalg.eigh(z.T @ z / len(z))
    null_space = directions[:, variances < _ZERO_VARIANCE]
    # The projection onto the null space links two columns only if a relation has both.
    related = np.abs(null_space @ null_space.T) > _ZERO_LINK
    groups = {tuple(np.flatnonzero(row).tolist()) for row in related}
    return sorted(list(group) for group in groups if len(group) > 1)


def _inferred(
    values: Array, reach: Array, exact: Tally, declared: Declared, drifts: bool
) -> RealOutput | DiscreteOutput:
    """Decide an output's kind. Cells and masses cannot move, so a series that `drifts` has none."""
    ends = (
        found_ends(values, reach) if not declared.bounds and reach[0] < reach[1] else (None, None)
    )
    found: RealOutput | None = None
    if len(exact.values) > 1 and not drifts:
        # Counts that are known only to be small are still not negative.
        discrete = measure_discrete(np.array([values.min(), reach[1]]), exact, declared, ends[1])
        if discrete and needs_cells(discrete, exact):
            return discrete
        masses = find_masses(exact, declared, rounded=discrete is not None)
        found = measure_point_mass(values, reach, exact, masses, declared)
    if found is None:
        found = replace(
            measure_real(values, exact, declared), lattice=find_rounding(exact, declared.step)
        )
    if drifts:  # it may go anywhere, unless it has rested on zero, or is a count that has been zero
        rested = reach[0] == 0 and (are_whole(values) or exact.common[0])
        ends = 0.0 if rested else None, None
    return found if declared.bounds else with_ends(found, ends)


def _declared(label: str, values: Array, exact: Tally, declared: Declared) -> AnyOutput:
    """Measure an output of the kind that the user has named, unless that is a category."""
    kind = declared.kind
    extremes = np.array([values.min(), values.max()])
    if kind == "angle":
        return measure_angle(exact, declared)
    if kind == "real":
        return measure_peaked(values, extremes, exact, declared)
    if declared.labels:
        return rating(exact, declared.labels)
    found: AnyOutput | None = None
    if kind == "discrete":
        found = measure_discrete(extremes, exact, declared) if len(exact.values) else None
        return found or refuse_as_discrete(label, exact, declared.step)
    if len(exact.values):
        found = measure_point_mass(
            values, extremes, exact, find_masses(exact, declared, True), declared
        )
    if found is None:
        raise ValueError(
            f"{label} is of the kind 'point_mass', but no value repeats or lies on a bound"
        )
    return found


def _with_floors(columns: list[AnyOutput], y: Table, values: Array) -> list[AnyOutput]:
    """Warn of real outputs that are constant or exactly related, and give the latter a floor."""
    real = {j: column for j, column in enumerate(columns) if type(column) is RealOutput}
    known = (values[~np.isnan(values[:, j]), j] for j in real)
    pairs = zip(real, known, strict=True)
    if constant := [y.labels[j] for j, column in pairs if not location_and_scale(column)[1]]:
        warn(f"y is constant in the columns {listed(constant)}, so {_FLOORED}")
    places = list(real)
    centres = [column.map.centre for column in real.values()]
    scales = [column.map.scale for column in real.values()]
    for group in exactly_related((values[:, places] - centres) / scales) if real else ():
        related = [places[i] for i in group]
        warn(
            f"the columns {listed([y.labels[j] for j in related])} of y are exactly related, so "
            f"{_FLOORED}; leave out those that follow from the others"
        )
        for j in related:
            real[j] = replace(
                real[j], spread_width=real[j].spread_width or FLOOR * real[j].map.scale
            )
    return [real.get(j, column) for j, column in enumerate(columns)]


def fit_outputs(
    y: Table, declared: Sequence[Declared], groups: Array | None, drifting: Collection[int]
) -> Outputs:
    """Measure a sample of coded outputs, and warn of what has no density."""
    low, high = np.transpose([entry.interval for entry in declared])
    values = np.clip(y.numbers(), low, high)
    exact = np.clip(y.exact_numbers(), low, high)
    categories = [j for j, entry in enumerate(declared) if entry.kind == "category"]
    dates = date_types(y, [entry.labels for entry in declared])
    columns: list[AnyOutput] = []
    for j, entry in enumerate(declared):
        if entry.labels and j in categories:
            columns.append(measure_category(entry.labels, values, j, categories))
            continue
        known = values[~np.isnan(values[:, j]), j]
        tally = Tally.of(exact[:, j], groups)
        extent = np.append(known, y.ranges.get(j, []))
        reach = np.array([np.nanmin(extent), np.nanmax(extent)])
        allowed = tuple(end if math.isfinite(end) else None for end in entry.interval)
        if own := dates[j]:
            entry = with_calendar(entry, own, tally, reach)
        if entry.kind == "auto":
            found = _inferred(known, reach, tally, entry, j in drifting)
            columns.append(replace(found, allowed=allowed))
            continue
        if not len(tally.values) and entry.kind == "discrete":  # all of its values are ranges
            tally = Tally.of(np.where(np.isinf(y.ranges[j]), np.nan, y.ranges[j]))
        columns.append(_declared(y.column_label(j), known, tally, entry))
    dtypes = [y.dtypes[j].name if j in y.dtypes else "" for j in range(len(columns))]
    dtypes = [own.name if own else dtype for own, dtype in zip(dates, dtypes, strict=True)]
    return Outputs(_with_floors(columns, y, values), y.names, y.flat, None, y.library, dtypes)


def with_walls(outputs: Outputs, z: Array, drifting: Collection[int]) -> Outputs:
    """Return the outputs with a wall at each inferred end that their values z (n, D) press on."""
    columns = list(outputs.columns)
    n_slowed = len(columns) if all(d.kind == PLAIN for d in outputs.domains) else 1
    tolerated = min(_MOST_SPILLED[0] * n_slowed**2, _MOST_SPILLED[1])
    for j, column in enumerate(columns):
        if not isinstance(column, RealOutput) or None not in column.overhangs or j in drifting:
            continue
        overhangs = list(column.overhangs)
        for side, end in enumerate([column.low, column.high]):
            if end is not None and overhangs[side] is None:
                distances = np.abs(z[:, j] - column.forward(np.array(end))[0])
                spilled = FAMILIES["gaussian"].cdf(-distances / _SPILL_BANDWIDTH).mean()
                overhangs[side] = column.spread_width / 2 if spilled > tolerated else None
        columns[j] = replace(column, overhangs=tuple(overhangs))
    return replace(outputs, columns=columns)


def wild_limits(outputs: Outputs, y: Array) -> Array:
    """Return for each output the range (D, 2) outside which a value is taken for a gross error."""
    limits = []
    for output, column in zip(outputs.columns, y.T, strict=True):
        if output.classes is not None or output.kind == "angle":
            limits.append((-math.inf, math.inf))
            continue
        centre = output.map.centre
        scale = output.map.scale
        z = (column[~np.isnan(column)] - centre) / scale
        reach = _OUTLIER_GAP * bulk_reach(z, _OUTLIER_GAP, _OUTLIER_SHARE) * scale
        limits.append((centre - reach, centre + reach))
    return np.array(limits)
