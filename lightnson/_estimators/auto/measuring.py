"""What is decided from the rows before any member trains."""

from dataclasses import replace

import numpy as np

from lightnson._base.checks import warn
from lightnson._estimators.settings import Settings
from lightnson._estimators.training.rows import Rows, Sample, draw_sample, sample_size
from lightnson._estimators.training.split import Split, default_fraction, split_rows
from lightnson._graphs.chow_liu import Dependence
from lightnson._head.start import residual_dependence
from lightnson._outputs.measuring import with_walls
from lightnson.backends.arrays import Array
from lightnson.nn._features import plan_features

from .sizes import Shape
from .skews import with_skews


def with_spans(rows: Rows, runs: Array) -> Rows:
    """Return the rows with their inputs' ranges measured on these runs, and no others."""
    order = np.random.default_rng(0).permutation(runs)
    block = replace(rows, clipped=False).load_first(order, sample_size(rows.n_columns))
    return replace(rows, inputs=rows.inputs.with_spans(block.x, block.weights))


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
        rows = with_skews(rows, learned, rng, n_threads)
    outputs = with_walls(rows.outputs, draw_sample(rows, learned, rng).z, rows.inputs.drifting)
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
