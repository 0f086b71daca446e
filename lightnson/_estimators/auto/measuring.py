"""What is decided from the rows before any member trains."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from lightnson._base.checks import warn
from lightnson._estimators.settings import Settings
from lightnson._estimators.training.rows import Rows, Sample, draw_sample, sample_size
from lightnson._estimators.training.split import Split, default_fraction, split_rows
from lightnson._graphs.chow_liu import Dependence
from lightnson._head.linear import ridge_solver, whitening
from lightnson._head.start import residual_dependence
from lightnson._outputs.maps import Skew
from lightnson._outputs.measuring import with_walls
from lightnson._tables.scaling import blurred, location_and_scale, quantile
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.families import FAMILIES
from lightnson.nn._features import plan_features

from .sizes import Shape

_LEAST_GAIN = 0.04  # nats a row; the network can learn a mild skew by itself
WIDTHS = 0.01, 0.03, 0.1, 0.3, 1.0  # in deviations
# A narrower one would put a pile of zeros so far from the rest that no kernel could serve both.
WIDTHS_BESIDE_PILES = 0.3, 1.0
_END_SHARE = 0.005  # a transform's centre has this share of the values beyond it
_STANDARD_ERRORS = 2  # by which a gain must exceed the least one
_INTERCEPT = 1e3  # a constant feature so large that the ridge penalty does not shrink its slope
_MEDIAN_PER_DEVIATION = 0.6  # about the median of |residual|, where its deviation is 1
_BANDWIDTH = 0.8  # of the Student-t that scores residuals whose deviation is 1

_SKEW_ROWS = 4_000
_LEAST_SKEW_ROWS = 20  # beside an output's masses


def _candidates(w: Array, widths: Sequence[float]) -> Iterator[Skew]:
    """Yield transforms that act as a logarithm of the distance from either end of the data."""
    ordered = np.sort(w)
    low, high = ordered[[0, -1]].tolist()
    n_beyond = int(_END_SHARE * (len(w) - 1))
    # Halfway between two values, so that neither can be read off the model.
    near_low, near_high = (float(side[n_beyond:][:2].mean()) for side in (ordered, ordered[::-1]))
    for centre in near_low, near_high:
        # Past the near end the slope stays at its steepest, so no second tail opens there.
        ends = (centre, blurred(high)) if centre == near_low else (blurred(low), centre)
        for width in widths:
            skew = Skew(centre, width, *ends)
            shift, scale = location_and_scale(skew.forward(w)[0])
            yield skew._replace(shift=shift, scale=scale or 1.0)


def _log_likelihood(standardised: Array) -> Array:
    return FAMILIES["student_t"].log_density(standardised / _BANDWIDTH)


def _transformed(skews: Sequence[Skew | None], columns: Sequence[Array]) -> tuple[Array, Array]:
    """Return each column under its skew, and the log of the derivative, both (n, columns)."""
    pairs = [
        skew.forward(column) if skew else (column, 0 * column)
        for skew, column in zip(skews, columns, strict=True)
    ]
    z, log_slopes = np.transpose(pairs, (1, 2, 0))
    return z, log_slopes


def _best_skew(
    column: Array, widths: Sequence[float], residuals_of: Callable[[Array], Array]
) -> Skew | None:
    """Return the transform under which one output is likeliest, if it clearly beats none."""
    options = list(_candidates(column, widths))
    z, log_slopes = _transformed([None, *options], [column] * (1 + len(options)))
    residuals = residuals_of(z)
    scales = np.maximum(quantile(np.abs(residuals.T), 0.5) / _MEDIAN_PER_DEVIATION, 1e-6)
    scores = _log_likelihood(residuals / scales) - np.log(scales) + log_slopes
    gains = scores[:, 1:] - scores[:, :1]
    best = int(np.argmax(gains.mean(axis=0)))
    standard_error = gains[:, best].std() / np.sqrt(len(column))
    sure_gain = gains[:, best].mean() - _STANDARD_ERRORS * standard_error
    return options[best] if sure_gain > _LEAST_GAIN else None


def _joint_score(
    skews: Sequence[Skew | None], w: Array, residuals_of: Callable[[Array], Array]
) -> float:
    """Return the mean log likelihood of all outputs together, up to a constant."""
    z, log_slopes = _transformed(skews, w.T)
    residuals = residuals_of(z)
    matrix = whitening(residuals)
    terms = _log_likelihood(residuals @ matrix.T) + np.log(np.diag(matrix)) + log_slopes
    return float(terms.sum() / len(w))


def choose_skews(
    design: Array, w: Array, eligible: Sequence[bool], widths: Sequence[float], n_threads: int = 1
) -> list[Skew | None]:
    """Return a skew or None for each standardised output in w (n, D), given features (n, F)."""
    n_rows, n_outputs = w.shape
    design = np.column_stack([design - design.mean(axis=0), np.full(n_rows, _INTERCEPT)])
    solver = ridge_solver(design)

    def residuals_of(z: Array) -> Array:
        residuals = z - design @ (solver @ z)
        return residuals - quantile(residuals.T, 0.5)

    def choose(j: int) -> Skew | None:
        return _best_skew(w[:, j], widths, residuals_of) if eligible[j] else None

    skews = threads.run(choose, range(n_outputs), n_threads)
    # A transform bends the straight lines between outputs, which may cost more than it gains.
    plain: list[Skew | None] = [None] * n_outputs
    if any(skews) and _joint_score(skews, w, residuals_of) > _joint_score(plain, w, residuals_of):
        return skews
    return plain


def with_spans(rows: Rows, runs: Array) -> Rows:
    """Return the rows with their inputs' ranges measured on these runs, and no others."""
    order = np.random.default_rng(0).permutation(runs)
    block = replace(rows, clipped=False).load_first(order, sample_size(rows.n_columns))
    return replace(rows, inputs=rows.inputs.with_spans(block.x, block.weights))


def _with_skews(rows: Rows, runs: Array, rng: "np.random.Generator", n_threads: int) -> Rows:
    """Return the rows with a transform for each output that gains from one."""
    sample = draw_sample(rows, runs, rng, _SKEW_ROWS)
    # A point mass would always favour the transform that is steepest there.
    columns = rows.outputs.columns
    real = np.array([column.kind == "real" for column in columns])
    eligible = real & [not column.floored for column in columns]
    for drift in rows.inputs.drifts:  # only an affine map moves with a level
        eligible[drift.outputs] = False
    design = sample.design(plan_features(sample.x, rows.inputs.n_levels)).x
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


def shape_of(rows: Rows, sample: Sample) -> Shape:
    """Return the size and the kind of a problem."""
    features = plan_features(sample.x, rows.inputs.n_levels)
    return Shape(
        rows=rows.n_rows,
        inputs=features.size,
        graded=features.n_graded,
        outputs=len(rows.outputs),
        peaked=any(column.floored for column in rows.outputs.columns),
        skewed=any(column.map.skew for column in rows.outputs.columns),
        grid=sample.features(rows, on_grid=True) if rows.inputs.grid else None,
        domains=rows.outputs.domains,
    )


def measure(
    settings: Settings,
    rows: Rows,
    held: Rows | None,
    rng: "np.random.Generator",
    n_threads: int,
) -> tuple[Rows, Split, Array]:
    """Return the rows with their final maps, their split, and the runs that any member may learn.

    `held` are the user's validation rows.
    """
    fraction = settings.validation_fraction if held is None else 0.0
    if fraction is None:
        fraction = default_fraction(rows, several=settings.n_members is None)
    split = split_rows(rows, fraction, settings.in_time, rng)
    if rows.overlap and fraction and not settings.clustered(rows.groups):
        warn(
            "the rows are overlapping windows of a series, so those held out at random share their "
            "outputs with training rows, and the intervals may come out too narrow; set "
            "validation_split='last'"
        )
    learned = split.train if settings.in_time else np.arange(rows.n_runs)
    rows = with_spans(rows, learned)
    if settings.transform:
        rows = _with_skews(rows, learned, rng, n_threads)
    drifting = [j for drift in rows.inputs.drifts for j in drift.outputs]
    outputs = with_walls(rows.outputs, draw_sample(rows, learned, rng).z, drifting)
    return replace(rows, outputs=outputs), split, learned


def dependence_of(
    rows: Rows, sample: Sample, start: str, rng: "np.random.Generator", n_threads: int
) -> Dependence:
    """Return how the outputs depend on each other in what a start leaves unexplained."""
    features = plan_features(sample.x, rows.inputs.n_levels)
    first = sample.first(features.size)
    domains = rows.outputs.domains
    design = first.design(features, domains if start == "kernel" else None)
    return residual_dependence(design, first.z, domains, rows.censored, rng, n_threads)
