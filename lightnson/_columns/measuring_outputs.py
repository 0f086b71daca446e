"""Decide each output's kind, measure it, and warn of what has no density."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lightnson._base.checks import listed, warn
from lightnson.backends.arrays import Array

from .kinds.angle import AngleOutput
from .kinds.category import measure_category
from .kinds.discrete import DiscreteOutput
from .kinds.point_mass import Z_RANGE, PointMassOutput
from .kinds.real import RealOutput
from .labels import Labels
from .measuring_cells import Tally, find_lattice, measure_discrete, rating
from .output_map import OutputMap
from .outputs import AnyOutput, Outputs
from .relations import exactly_related
from .rounding import find_step
from .scaling import bulk_reach, location_and_scale
from .table import Table

FLOOR = 1e-3  # in deviations: an output with no spread of its own is spread this wide
_FLOORED = "its density is set by a floor on the bandwidth"

# A kernel can collapse onto a value that this share of the rows have, if they are so many.
_TIED_SHARE = 0.02
_LEAST_TIED_ROWS = 5
_POINT_MASS_SHARE = 0.2  # the share of rows on one value that earns a warning
# Counts pile up too, but hardly this many times as high as on any other value.
_POINT_MASS_RATIO = 10
# So few values in so many rows are plainly not real numbers.
_FEW_ROUNDED = 5
_LEAST_PLAIN_ROWS = 200

# A value is modelled as a mass if it has this share of the rows. In an output that is declared to
# have masses, it must also stand out from so many neighbours on each side by this ratio.
_LEAST_MASS_SHARE = 0.003
_MASS_NEIGHBOURS = 5
_MASS_RATIO = 5
_MOST_MASSES = 128

# A gross error lies this many times farther out than all but this share of the values.
_OUTLIER_GAP = 30
_OUTLIER_SHARE = 0.005


class Declared(NamedTuple):
    """What the user's arguments, and a column's type, say about an output."""

    kind: str  # one of KINDS, "auto" or "infer"
    bounds: tuple[float, float] | None
    step: float | None  # None where it is to be looked for
    labels: Labels | None = None

    @property
    def interval(self) -> tuple[float, float]:
        """The bounds, with infinity where there are none."""
        return self.bounds or (-math.inf, math.inf)


def _tally(values: Array) -> Tally:
    return Tally(*np.unique(values[~np.isnan(values)], return_counts=True))


def _is_tied(tally: Tally) -> bool:
    return bool(
        tally.counts.max(initial=0) >= max(_LEAST_TIED_ROWS, _TIED_SHARE * tally.counts.sum())
    )


def _real(values: Array, exact: Tally, declared: Declared) -> RealOutput:
    """Measure a real output. Where a kernel could collapse, its values get a width to spread over.

    `values` include a typical one for each range.
    """
    low, high = declared.interval
    centre, scale = location_and_scale(values)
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


def _masses(tally: Tally, declared: Declared) -> Array:
    """Return which values are masses."""
    values, counts = tally
    found = counts >= max(_LEAST_TIED_ROWS, _LEAST_MASS_SHARE * counts.sum())
    if declared.kind == "point_mass":
        padded = np.pad(counts, _MASS_NEIGHBOURS, constant_values=1)
        near = np.lib.stride_tricks.sliding_window_view(padded, 2 * _MASS_NEIGHBOURS + 1)
        found &= counts >= _MASS_RATIO * np.quantile(near, 0.25, axis=1)
        found |= np.isin(values, declared.interval)
        found[counts.argmax()] |= not found.any() and counts.max() > 1
    found[np.argsort(-counts * found, kind="stable")[_MOST_MASSES:]] = False
    return found


def _point_mass(
    values: Array, exact: Tally, found: Array, declared: Declared
) -> PointMassOutput | None:
    """Measure an output with masses at the values `found`, if any. An outermost one is a bound."""
    if not found.any():
        return None
    masses = exact.values[found]
    low, high = declared.interval
    if values.min() < values.max():
        low = float(masses[0]) if masses[0] == values.min() and not declared.bounds else low
        high = float(masses[-1]) if masses[-1] == values.max() and not declared.bounds else high
    rest = Tally(exact.values[~found], exact.counts[~found])
    others = values[~np.isin(values, masses)]
    real = _real(others if len(others) > 1 else values, rest, declared._replace(bounds=(low, high)))
    on_bound = np.isin([low, high], masses)
    gaps = np.where(np.isin(masses, [low, high]), 1, Z_RANGE * exact.counts[found] / len(values))
    fields: dict[str, Any] = vars(real) | {
        "kind": "point_mass",
        "overhangs": tuple((real.overhangs * ~on_bound).tolist()),
    }
    lattice = find_lattice(rest, real.step) if real.step and len(rest.values) else None
    return PointMassOutput(**fields, masses=masses.tolist(), gaps=gaps.tolist(), lattice=lattice)


def _discrete(values: Array, exact: Tally, declared: Declared) -> DiscreteOutput | None:
    """Measure a discrete output. An end that it finds is opened if a range lies beyond it."""
    found = measure_discrete(exact, declared.bounds, declared.step, declared.kind == "discrete")
    if found is None or declared.bounds:
        return found
    low, high = found.support
    beyond = found.spelt(values) < low, found.spelt(values) > high
    if not np.any(beyond):
        return found
    bounds = -math.inf if beyond[0].any() else low, math.inf if beyond[1].any() else high
    return measure_discrete(exact, bounds, found.step or None, declared=True)


def _angle(exact: Tally, declared: Declared) -> AngleOutput:
    low, high = declared.interval
    step = find_step(exact.rows) if declared.step is None else declared.step
    floor = FLOOR * (high - low) / (2 * math.pi) * _is_tied(exact)
    return AngleOutput(low, high, step, step or floor, find_lattice(exact, step))


def _measure(label: str, values: Array, exact: Tally, declared: Declared) -> AnyOutput:
    """Measure an output that is no category."""
    kind = declared.kind
    if kind == "angle":
        return _angle(exact, declared)
    if declared.labels:
        return rating(exact, declared.labels)
    found: AnyOutput | None = None
    if kind in ("discrete", "infer") and len(exact.values):
        found = _discrete(values, exact, declared)
    if found is None and kind in ("point_mass", "infer") and len(exact.values):
        found = _point_mass(values, exact, _masses(exact, declared), declared)
    if found is None and kind == "discrete":
        _refuse_as_discrete(label, exact, declared.step)
    if found is None and kind == "point_mass":
        raise ValueError(
            f"{label} is of the kind 'point_mass', but no value repeats or lies on a bound"
        )
    if found:
        return found
    real = _real(values, exact, declared)
    if kind != "real":
        _warn_of_peak(label, real, exact)
    # A kernel would hardly settle on a narrow peak at its wall.
    piled = np.isin(exact.values, declared.interval) & (exact.counts > 1) & (len(exact.values) > 1)
    peaked = None if real.step else _point_mass(values, exact, piled, declared._replace(step=0.0))
    return replace(peaked, peak_width=FLOOR * real.map.scale) if peaked else real


def _refuse_as_discrete(label: str, exact: Tally, step: float | None) -> None:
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


def _warn_of_peak(label: str, output: RealOutput, exact: Tally) -> None:
    """Warn where another kind would plainly suit a real output."""
    values, counts = exact
    if len(values) < 2:
        return
    share = counts.max() / counts.sum()
    stands_out = len(values) > 3 and counts.max() > _POINT_MASS_RATIO * np.sort(counts)[-2]
    on_bound = counts[np.isin(values, output.support)].sum() / counts.sum()
    if _is_tied(exact) and share >= _POINT_MASS_SHARE and (stands_out or not output.step):
        warn(
            f"{label} has a point mass: {share:.0%} of its values are {values[counts.argmax()]:g}. "
            "It is modelled as a narrow peak, which adds much to the log density; the kind "
            "'point_mass' in output_kinds gives it a probability"
        )
    elif output.step and on_bound > _TIED_SHARE:
        warn(
            f"{label} is rounded to {output.step:g}, and {on_bound:.0%} of its values lie on a "
            "bound. Samples are not rounded, which shifts their mean by up to "
            f"{on_bound * output.step / 8:.2g}; the kind 'discrete' in output_kinds suits it better"
        )
    elif output.step and len(values) <= _FEW_ROUNDED and counts.sum() >= _LEAST_PLAIN_ROWS:
        warn(
            f"{label} has only {len(values)} different values, but is modelled as a real number; "
            "the kind 'discrete' in output_kinds gives each a probability"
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


def fit_outputs(y: Table, declared: Sequence[Declared]) -> Outputs:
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
        tally = _tally(exact[:, j])
        if not len(tally.values) and entry.kind == "discrete":  # all of its values are ranges
            tally = _tally(np.where(np.isinf(y.ranges[j]), np.nan, y.ranges[j]))
        columns.append(_measure(y.column_label(j), known, tally, entry))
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
