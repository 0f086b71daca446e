"""What is decided from the rows before any member trains."""

from dataclasses import dataclass, replace

import numpy as np

from lightnson._base.checks import warn
from lightnson._columns.kinds.real import RealOutput
from lightnson._columns.output_map import Skew
from lightnson._graphs.learning import Dependence
from lightnson._networks.features import plan_features
from lightnson._nson.settings import Settings
from lightnson._nson.training.latent import latent
from lightnson._nson.training.linear import Regression, feature_groups, robust_ridge
from lightnson._nson.training.rows import Rows
from lightnson._nson.training.sample import Sample, draw_sample
from lightnson._nson.training.split import Split, default_fraction, split_rows
from lightnson._nson.training.validation import Validation, given_rows, hold_out
from lightnson.backends.arrays import Array
from lightnson.backends.families import FAMILIES

from .costs import Shape
from .familiarity import with_familiarity
from .skews import WIDTHS, WIDTHS_BESIDE_PILES, choose_skews

_SKEW_ROWS = 4_000
_LEAST_SKEW_ROWS = 20  # beside an output's masses
_DEPENDENCE_ROWS = 10_000
# An inferred end gets a wall if kernels of this width on the rows would spill this share over it.
# One wall slows the queries of all the outputs, so the share grows with their number, squared.
_SPILL_BANDWIDTH = 0.2
_MOST_SPILLED = 1e-4, 0.03  # for one output, and for any number


@dataclass(frozen=True)
class Measured:
    """All that the members of one fit share."""

    rows: Rows  # with the outputs' final maps
    split: Split
    sample: Sample  # of the rows that train
    validation: Validation | None
    shape: Shape
    dependence: Dependence | None  # None where the user has fixed the graph


def _with_skews(rows: Rows, split: Split, rng: "np.random.Generator", n_threads: int) -> Rows:
    """Return the rows with a transform for each output that gains from one."""
    sample = draw_sample(rows, split.train, rng, _SKEW_ROWS)
    # A point mass would always favour the transform that is steepest there.
    columns = rows.outputs.columns
    real = np.array([column.kind == "real" for column in columns])
    eligible = real & [not column.floored for column in columns]
    for drift in rows.inputs.drifts:  # only an affine map moves with a level
        eligible[drift.outputs] = False
    design = sample.design(rows.inputs.n_levels)
    skews: list[Skew | None] = [None] * len(columns)
    if real.any():
        found = choose_skews(design, sample.z[:, real], eligible[real].tolist(), WIDTHS, n_threads)
        for j, skew in zip(np.flatnonzero(real), found, strict=True):
            skews[j] = skew
    for j in np.flatnonzero(~real):
        w = columns[j].unskewed(columns[j].inverse(sample.z[:, j]), rng)
        if w is not None and (known := ~np.isnan(w)).sum() >= _LEAST_SKEW_ROWS:
            widths = WIDTHS if known.all() else WIDTHS_BESIDE_PILES
            (skews[j],) = choose_skews(design[known], w[known, None], [True], widths)
    return replace(rows, outputs=rows.outputs.with_maps(skew=skews))


def _with_walls(rows: Rows, z: Array) -> Rows:
    """Return the rows with a wall at each inferred end that their outputs z (n, D) press on."""
    drifting = {j for drift in rows.inputs.drifts for j in drift.outputs}
    columns = list(rows.outputs.columns)
    tolerated = min(_MOST_SPILLED[0] * len(columns) ** 2, _MOST_SPILLED[1])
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
    return replace(rows, outputs=replace(rows.outputs, columns=columns))


def shape_of(rows: Rows, sample: Sample) -> Shape:
    """Return the size and the kind of a problem."""
    features = plan_features(sample.x, rows.inputs.n_levels, bins=0)
    return Shape(
        rows=rows.n_rows,
        inputs=features.size,
        graded=features.n_graded,
        outputs=len(rows.outputs),
        peaked=any(column.floored for column in rows.outputs.columns),
        skewed=any(column.map.skew for column in rows.outputs.columns),
        grid=sample.features(rows, bins=0, on_grid=True) if rows.inputs.grid else None,
        domains=rows.outputs.domains,
    )


def measure(
    settings: Settings,
    rows: Rows,
    held: Rows | None,
    rng: "np.random.Generator",
    n_threads: int,
) -> Measured:
    """Split the rows, and measure those that train. `held` are the user's validation rows."""
    fraction = settings.validation_fraction if held is None else 0.0
    if fraction is None:
        fraction = default_fraction(rows, later_members=settings.n_members is None)
    split = split_rows(rows, fraction, settings.in_time, rng)
    if rows.overlap and fraction and not settings.clustered(rows.groups):
        warn(
            "the rows are overlapping windows of a series, so those held out at random share their "
            "outputs with training rows, and the intervals may come out too narrow; set "
            "validation_split='last'"
        )
    rows = with_familiarity(rows, split.train)
    if settings.transform:
        rows = _with_skews(rows, split, rng, n_threads)
    sample = draw_sample(rows, split.train, rng)
    rows = _with_walls(rows, sample.z)
    validation = hold_out(rows, split.held, rng) if held is None else given_rows(rows, held, rng)

    dependence = None
    if settings.structure is None:
        # The graph is learned on what a linear function of x leaves unexplained.
        features = plan_features(sample.x, rows.inputs.n_levels, bins=0)
        first = sample.first(features.size)
        design = features.expand(first.x, np.float64)
        loose = latent(first.z, rows.outputs.domains, design, rng)
        regressions = [Regression.plain(column) for column in loose.T]
        fits = robust_ridge(design, feature_groups(features), first.weights, regressions, n_threads)
        residuals = np.column_stack([fit.residuals[:_DEPENDENCE_ROWS] for fit in fits])
        # With no children, the probability of a range needs no draws.
        dependence = Dependence(residuals, last=rows.censored)
    return Measured(rows, split, sample, validation, shape_of(rows, sample), dependence)
