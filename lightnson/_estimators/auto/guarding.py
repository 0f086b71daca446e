"""Fit the process to the rows, and build the two members that answer for unfamiliar ones."""

import math
from dataclasses import replace

import numpy as np

from lightnson._estimators.guard import LEARNED, THIN, UNLEARNED, Guard
from lightnson._estimators.member import Member
from lightnson._estimators.process.covariance import Views
from lightnson._estimators.process.process import FULL_EFFORT, LIGHT_EFFORT, fit_process, gaps_in
from lightnson._estimators.recipe import Recipe
from lightnson._estimators.training.jobs import Blueprint, Job, start_member
from lightnson._estimators.training.rows import (
    RowBlock,
    Rows,
    Sample,
    draw_sample,
    sample_of,
    sample_size,
)
from lightnson._estimators.training.validation import hold_out
from lightnson._tables.categories import NEW
from lightnson._tables.drifts import relevelled
from lightnson._tables.scaling import MANY_ROWS
from lightnson.backends.arrays import Array
from lightnson.nn._features import plan_features

_MOST_ROWS = 20_000  # for the member that learns gaps
_PLAIN = Recipe(start="kernel", hidden=(1,), n_kernels=1, kernel="logistic")

# From so many rows the process knows a number's gaps, and from so many a network does.
_ROWS_OF_GAPS = 25, 100
_HIDDEN_ROWS = 4_000  # a smaller table is repeated, with other cells hidden each time
_MOST_COPIES = 10
_WORK_FOR_GAPS = 0.4  # as a share of an ordinary member's
_LEAST_STEPS = 300


def with_process(
    rows: Rows,
    runs: Array,
    in_time: bool,
    anchored: bool,
    rng: "np.random.Generator",
    n_threads: int,
) -> tuple[Rows, Sample]:
    """Return the rows with a process that has learned from these runs, and those that it took.

    Rows that are `anchored` bring its anchors for the members to start from.
    """
    effort = FULL_EFFORT if anchored else LIGHT_EFFORT
    most = min(effort.rows, sample_size(rows.n_columns))
    # A light row takes part only now and then, and a heavy one is still one observation.
    weights = rows.run_weights[runs] / rows.run_weights[runs].mean()
    runs = runs[np.argsort(rng.standard_exponential(len(runs)) / np.maximum(weights, 1e-300))]
    runs = runs[: max(round(np.minimum(2 * weights, 1).sum()), 2)]
    block = rows.load_first(runs, most)
    groups = rows.groups_of(block, in_time)
    n_levels = rows.inputs.n_levels
    views = Views.of(block.x, n_levels, with_ranks=not rows.inputs.grid)
    z = sample_of(rows, block, rng).z
    domains = rows.outputs.domains
    process, anchors = fit_process(block.x, z, groups, views, n_levels, domains, effort, rng)
    taken = Sample(np.hstack([block.x, anchors]), z, np.ones(len(z)))
    rows = replace(rows, process=process, anchored=anchored)
    numbers = block.numbers
    if anchored and isinstance(rows.source, RowBlock):  # so that no epoch has to ask again
        others = rows.unanchored().load(np.setdiff1d(rows.source.numbers, numbers))
        numbers = np.append(numbers, others.numbers)
        anchors = np.vstack([anchors, process.anchors_of(others.x, n_threads)])
    order = np.argsort(numbers)
    return replace(rows, known_anchors=(numbers[order], anchors[order])), taken


def _hidden(rows: Rows, block: RowBlock, copies: int, rng: "np.random.Generator") -> Rows:
    """Return copies of some rows. Each hides its own share of the inputs, up to all."""
    inputs = rows.inputs
    block = block.take(np.tile(np.arange(len(block.x)), copies))
    n_used = max(len(inputs.first_places), 1)
    shares = np.exp(rng.uniform(math.log(0.5 / n_used), 0, (len(block.x), 1)))
    hidden = (rng.random((len(shares), len(inputs.columns))) < shares)[:, inputs.owners]
    unknown = np.where(inputs.n_levels, NEW, np.nan)[: len(inputs.owners)]
    x = block.x[:, : len(inputs.n_levels)].copy()
    np.copyto(x[:, : len(unknown)], unknown, where=hidden, casting="same_kind")
    for drift in inputs.drifts:
        places = np.flatnonzero(np.isin(inputs.owners, drift.inputs))
        x[:, places], rise = relevelled([inputs.numbers[i] for i in places], x[:, places])
        block.y[drift.outputs] -= rise
    block = block._replace(x=x, numbers=np.arange(len(x)))
    return replace(rows, source=block, n_rows=len(x), run=1, groups=None)


def job_for_gaps(
    first: Job, held_runs: Array, held: Rows | None, rng: "np.random.Generator"
) -> Job:
    """Return a job like the first member's, on rows whose inputs are hidden at random."""
    rows = first.rows.unanchored()
    most = sample_size(rows.n_columns)
    block = rows.load_first(rng.permutation(first.runs), min(most, _MOST_ROWS))
    copies = min(math.ceil(_HIDDEN_ROWS / len(block.x)), _MOST_COPIES)
    hidden = _hidden(rows, block, copies, rng)
    runs = np.arange(hidden.n_runs)
    validation = None
    judges, judged = (rows, held_runs) if held is None else (held, np.arange(held.n_runs))
    if len(judged):
        block = judges.load_first(rng.permutation(judged), _HIDDEN_ROWS // 4)
        held = _hidden(rows, block, copies, rng)
        validation = hold_out(held, np.arange(held.n_runs), rng)

    recipe = first.recipe
    visits = _WORK_FOR_GAPS * recipe.max_epochs * len(first.runs) * rows.run
    epochs = math.ceil(max(visits, _LEAST_STEPS * min(recipe.batch_size, len(runs))) / len(runs))
    patience = math.ceil(recipe.patience / copies)
    recipe = replace(recipe, start="linear", max_epochs=epochs, patience=patience)
    sample = draw_sample(hidden, runs, rng)
    start = Blueprint(first.structure, sample._replace(weights=sample.weights / copies))
    return Job(recipe, start, hidden, runs, validation, int(rng.integers(2**63)), widen=True)


def build_guard(
    rows: Rows, sample: Sample, runs: Array, for_gaps: Member, rng: "np.random.Generator"
) -> Guard:
    """Return the guard of a model whose members have learned from these runs.

    `sample` has the rows that the process took, with their anchors.
    """
    process = rows.process
    assert process
    inputs = rows.inputs
    recipe = replace(_PLAIN, bandwidth_form=for_gaps.recipe.bandwidth_form)
    whole = ~gaps_in(sample.x[:, : len(inputs.n_levels)], inputs.n_levels).any(axis=1)
    if whole.sum() >= _ROWS_OF_GAPS[0]:  # a gap's noise is added to the width later
        sample = Sample(*(part[whole] for part in sample))
    nothing = plan_features(sample.x, [])
    plain = start_member(
        recipe, for_gaps.structure, nothing, sample, rows.outputs, rows.dtype, rng, covering=True
    )

    block = rows.unanchored().load_first(rng.permutation(runs), sample_size(rows.n_columns))
    counts = np.minimum(block.weights, 1)
    n_gaps = counts @ gaps_in(block.x, inputs.n_levels)
    n_gaps[: len(inputs.owners)] *= [not inputs.columns[j].complete for j in inputs.owners]
    gap_states = np.digitize(n_gaps, _ROWS_OF_GAPS).astype(np.int64)
    gap_states[np.greater(inputs.n_levels, 0) & (gap_states == THIN)] = UNLEARNED
    levels = zip(process.views.matched, process.views.codes, strict=True)
    n_rows = np.array([counts @ (block.x[:, place] == code) for place, code in levels])
    is_gap = [level is None for column in inputs.columns for level in column.levels]
    states = np.where((n_rows < MANY_ROWS) & (not rows.anchored), THIN, LEARNED)
    states[n_rows < np.where(is_gap, _ROWS_OF_GAPS[0], 0.5)] = UNLEARNED
    means = sample.design(nothing, rows.outputs.domains).shifts
    deviations = (sample.z - means).std(axis=0) * [c.map.scale for c in rows.outputs.columns]
    variances = [(d.scale / deviations[d.outputs].min()) ** 2 for d in inputs.drifts]
    return Guard(inputs, process, plain, for_gaps, gap_states, states, np.array(variances))
