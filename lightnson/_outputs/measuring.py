"""Decide each output's kind, measure it, and warn of what has no density."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from lightnson._base.checks import listed, warn
from lightnson._tables.labels import Labels
from lightnson._tables.scaling import MANY_ROWS, blended_median, bulk_reach, location_and_scale
from lightnson._tables.table import Table, are_whole
from lightnson.backends.arrays import Array

from .angle import AngleOutput
from .category import measure_category
from .cells import Tally, decimal_lattice, find_lattice, measure_discrete, needs_cells, rating
from .discrete import DiscreteOutput
from .lattice import Lattice, find_step
from .maps import OutputMap
from .outputs import AnyOutput, Outputs
from .point_mass import Z_RANGE, PointMassOutput
from .real import RealOutput

_MOST_RELATED_ROWS = 5_000
_LEAST_SPARE_ROWS = 5  # with no more rows than columns, any columns are related
_LARGEST_VALUE = 1e3  # the rounding error of a larger one's square would hide a zero variance
_ZERO_VARIANCE = 1e-12
_ZERO_LINK = 1e-6  # a smaller entry of a projection is rounding error

FLOOR = 1e-3  # in deviations: an output with no spread of its own is spread this wide
_FLOORED = "its density is set by a floor on the bandwidth"

_TIED_SHARE = 0.02  # a kernel can collapse onto a common value that this share of the rows have
# Shares and percentages end here, if the values come as near as their highest ones are spread.
_CEILINGS = 1.0, 100.0
_HIGHEST_SHARE = 0.05

# A common value is modelled as a mass if it has this share of the rows. Among rounded values, it
# must also stand out from so many neighbours on each side by this ratio.
_LEAST_MASS_SHARE = 0.003
_MASS_NEIGHBOURS = 5
_MASS_RATIO = 5
_MOST_MASSES = 128

# A gross error lies this many times farther out than all but this share of the values.
_OUTLIER_GAP = 30
_OUTLIER_SHARE = 0.005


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


class Declared(NamedTuple):
    """What the user's arguments, and a column's type, say about an output."""

    kind: str  # one of KINDS, or "auto"
    bounds: tuple[float, float] | None
    step: float | None  # None where it is to be looked for
    labels: Labels | None = None

    @property
    def interval(self) -> tuple[float, float]:
        """The bounds, with infinity where there are none."""
        return self.bounds or (-math.inf, math.inf)


def _is_tied(tally: Tally) -> bool:
    return bool((tally.common & (tally.counts >= _TIED_SHARE * tally.counts.sum())).any())


def _real(values: Array, exact: Tally, declared: Declared) -> RealOutput:
    """Measure a real output. Where a kernel could collapse, its values get a width to spread over.

    `values` include a typical one for each range.
    """
    low, high = declared.interval
    centre = blended_median(values)
    _, scale = location_and_scale(values)
    step = declared.step
    if step is None:
        step = find_step(exact.rows) if scale and len(exact.values) else 0.0
    constant = not scale
    if constant:
        scale = step or min(abs(centre) or 1.0, high - low)
    room = np.array([exact.values.min(initial=high) - low, high - exact.values.max(initial=low)])
    spread_width = step or FLOOR * scale * (constant or _is_tied(exact))
    overhangs = np.fmax(spread_width / 2 - room, 0).tolist()
    ends = [end if math.isfinite(end) else None for end in (low, high)]
    return RealOutput(
        OutputMap(centre, scale), step, float(spread_width), ends[0], ends[1], tuple(overhangs)
    )


def _found_ends(values: Array, reach: Array) -> tuple[float | None, float | None]:
    """Return the ends that the values suggest. `reach` is how far they and their ranges go."""
    if reach[0] < 0:
        return None, (0.0 if reach[1] <= 0 else None)
    highest = np.sort(values)[-max(MANY_ROWS, int(_HIGHEST_SHARE * len(values))) :]
    return 0.0, next((end for end in _CEILINGS if 0 <= end - reach[1] <= np.ptp(highest)), None)


def _with_ends(output: RealOutput, ends: tuple[float | None, float | None]) -> RealOutput:
    """Return the output with these ends where it has none. They get no wall yet."""
    own = output.low, output.high
    low, high = (end if known is None else known for known, end in zip(own, ends, strict=True))
    sides = zip(own, output.overhangs, strict=True)
    overhangs = tuple(None if known is None else length for known, length in sides)
    return replace(output, low=low, high=high, overhangs=overhangs)


def _rounding(exact: Tally, step: float | None) -> Lattice | None:
    """Return the lattice on which the values were recorded. A lone one shows no decimals."""
    if step == 0 or not len(exact.values) or (len(exact.values) == 1 and exact.values[0] % 1):
        return None
    return find_lattice(exact, step) or decimal_lattice(exact)


def _masses(tally: Tally, declared: Declared, rounded: bool) -> Array:
    """Return which values are masses."""
    values, counts, common = tally
    found = common & (counts >= _LEAST_MASS_SHARE * counts.sum())
    if rounded:
        padded = np.pad(counts, _MASS_NEIGHBOURS, constant_values=1)
        near = np.lib.stride_tricks.sliding_window_view(padded, 2 * _MASS_NEIGHBOURS + 1)
        doubted = declared.kind == "auto"  # then chance must not explain it either
        usual = np.median(near, axis=1) + 1 if doubted else np.quantile(near, 0.25, axis=1)
        found &= counts >= _MASS_RATIO * usual
    if declared.kind == "point_mass":
        found |= np.isin(values, declared.interval)
        found[counts.argmax()] |= not found.any() and counts.max() > 1
    found[np.argsort(-counts * found, kind="stable")[_MOST_MASSES:]] = False
    return found


def _point_mass(
    values: Array, reach: Array, exact: Tally, found: Array, declared: Declared
) -> PointMassOutput | None:
    """Measure an output with masses at the values `found`, if any. An outermost one is a bound."""
    if not found.any():
        return None
    masses = exact.values[found]
    low, high = declared.interval
    if reach[0] < reach[1] and not declared.bounds:
        low = float(masses[0]) if masses[0] == reach[0] else low
        high = float(masses[-1]) if masses[-1] == reach[1] else high
    rest = exact.take(~found)
    others = values[~np.isin(values, masses)]
    real = _real(others if len(others) > 1 else values, rest, declared._replace(bounds=(low, high)))
    sides = zip((low, high), real.overhangs, strict=True)
    gaps = np.where(np.isin(masses, [low, high]), 1, Z_RANGE * exact.counts[found] / len(values))
    fields: dict[str, Any] = vars(real) | {
        "kind": "point_mass",
        "overhangs": tuple(0.0 if end in masses else length for end, length in sides),
        "lattice": _rounding(rest, declared.step),
    }
    return PointMassOutput(**fields, masses=masses.tolist(), gaps=gaps.tolist())


def _discrete(extremes: Array, exact: Tally, declared: Declared) -> DiscreteOutput | None:
    """Measure a discrete output. An end that it finds is opened if `extremes` lie beyond it."""
    found = measure_discrete(exact, declared.bounds, declared.step, declared.kind == "discrete")
    if found is None or declared.bounds:
        return found
    low, high = found.support
    least, most = found.spelt(extremes)
    if low <= least and most <= high:
        return found
    bounds = -math.inf if least < low else low, math.inf if most > high else high
    return measure_discrete(exact, bounds, found.step or None, declared=True)


def _angle(exact: Tally, declared: Declared) -> AngleOutput:
    low, high = declared.interval
    step = find_step(exact.rows) if declared.step is None else declared.step
    floor = FLOOR * (high - low) / (2 * math.pi) * _is_tied(exact)
    return AngleOutput(low, high, step, step or floor, find_lattice(exact, step))


def _plain(values: Array, reach: Array, exact: Tally, declared: Declared) -> RealOutput:
    """Measure an output that is to be real. A kernel would hardly settle on a peak at its wall."""
    real = _real(values, exact, declared)
    piled = np.isin(exact.values, declared.interval) & (exact.counts > 1) & (len(exact.values) > 1)
    peaked = _point_mass(values, reach, exact, piled, declared._replace(step=0.0))
    return replace(peaked, peak_width=FLOOR * real.map.scale) if peaked and not real.step else real


def _inferred(
    values: Array, reach: Array, exact: Tally, declared: Declared, drifts: bool
) -> AnyOutput:
    """Decide an output's kind. Cells and masses cannot move, so a series that `drifts` has none."""
    allowed = tuple(end if math.isfinite(end) else None for end in declared.interval)
    found: RealOutput | None = None
    if len(exact.values) > 1 and not drifts:
        # Counts that are known only to be small are still not negative.
        discrete = _discrete(np.array([values.min(), reach[1]]), exact, declared)
        if discrete and needs_cells(discrete, exact):
            return replace(discrete, allowed=allowed)
        masses = _masses(exact, declared, rounded=discrete is not None)
        found = _point_mass(values, reach, exact, masses, declared)
    if found is None:
        found = replace(_real(values, exact, declared), lattice=_rounding(exact, declared.step))
    ends = _found_ends(values, reach)
    if drifts:  # it may go anywhere, unless it counts something or has rested on zero
        ends = ends[0] if are_whole(values) or reach[0] == 0 else None, None
    if not declared.bounds and reach[0] < reach[1]:
        found = _with_ends(found, ends)
    return replace(found, allowed=allowed)


def _declared(label: str, values: Array, exact: Tally, declared: Declared) -> AnyOutput:
    """Measure an output of the kind that the user has named, unless that is a category."""
    kind = declared.kind
    extremes = np.array([values.min(), values.max()])
    if kind == "angle":
        return _angle(exact, declared)
    if kind == "real":
        return _plain(values, extremes, exact, declared)
    if declared.labels:
        return rating(exact, declared.labels)
    found: AnyOutput | None = None
    if kind == "discrete":
        found = _discrete(extremes, exact, declared) if len(exact.values) else None
        return found or _refuse_as_discrete(label, exact, declared.step)
    if len(exact.values):
        found = _point_mass(values, extremes, exact, _masses(exact, declared, True), declared)
    if found is None:
        raise ValueError(
            f"{label} is of the kind 'point_mass', but no value repeats or lies on a bound"
        )
    return found


def _refuse_as_discrete(label: str, exact: Tally, step: float | None) -> NoReturn:
    if not step or not len(exact.values):
        raise ValueError(
            f"{label} is of the kind 'discrete', but its values have no common step and hardly "
            "repeat; round them, or give it the kind 'real'"
        )
    multiples = (exact.values - exact.values[exact.counts.argmax()]) / step
    off = exact.values[np.abs(multiples - np.round(multiples)).argmax()]
    raise ValueError(
        f"{label} is of the kind 'discrete' with a resolution of {step:g}, but has the value "
        f"{float(off)!r}, which is off that step; round it, or correct the resolution"
    )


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
    columns: list[AnyOutput] = []
    for j, entry in enumerate(declared):
        if entry.labels and j in categories:
            columns.append(measure_category(entry.labels, values, j, categories))
            continue
        known = values[~np.isnan(values[:, j]), j]
        tally = Tally.of(exact[:, j], groups)
        if entry.kind == "auto":
            extent = np.append(known, y.ranges.get(j, []))
            reach = np.array([np.nanmin(extent), np.nanmax(extent)])
            columns.append(_inferred(known, reach, tally, entry, j in drifting))
            continue
        if not len(tally.values) and entry.kind == "discrete":  # all of its values are ranges
            tally = Tally.of(np.where(np.isinf(y.ranges[j]), np.nan, y.ranges[j]))
        columns.append(_declared(y.column_label(j), known, tally, entry))
    dtypes = [y.dtypes[j].name if j in y.dtypes else "" for j in range(len(columns))]
    return Outputs(_with_floors(columns, y, values), y.names, y.flat, None, y.library, dtypes)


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
