"""Fit an ensemble by cross-fitting.

Each fold holds out other rows, and trains one member of each recipe on the rest. So every row
trains most members, and the recipes are weighed by all the folds' held-out rows together.
"""

from concurrent.futures import Executor
from functools import cache

import numpy as np

from lightnson._base.progress import progress
from lightnson._estimators.ensemble import Ensemble
from lightnson._estimators.recipe import Recipe
from lightnson._estimators.settings import Settings
from lightnson._estimators.training.fingerprints import fingerprints, remembered
from lightnson._estimators.training.jobs import Blueprint, Job, Outcome, run_jobs
from lightnson._estimators.training.rows import Rows, draw_sample
from lightnson._estimators.training.split import Split
from lightnson._estimators.training.validation import Fold, given_rows, hold_out, with_width
from lightnson._graphs.graph import Structure, separated
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from . import guarding, judging, recipes, sizes
from .marginals import with_marginals
from .measuring import dependence_of, measure, shape_of

_DIVERGED_SHARE = 0.1  # of the weight that the member would else have
_MEMBER_SHARE = 0.25  # of a fit's work for each member, where the user has set their number
_MOST_BLIND_EPOCHS = 40  # with no validation rows, nothing would stop a member from overfitting
_LEAST_USEFUL_WEIGHT = 0.02  # a lighter member would slow every query, and change no answer


def _plan(settings: Settings, shape: sizes.Shape, blind: bool) -> tuple[list[Recipe], int]:
    """Return each member's recipe, fold after fold, and how many a whole fold has."""
    candidates, plan = recipes.candidates(shape, settings.fixed)
    count = settings.n_members or len(candidates) * plan.n_folds
    share = plan.work * (_MEMBER_SHARE if settings.n_members else 1 / count)
    most_epochs = _MOST_BLIND_EPOCHS if blind else None
    candidates = [sizes.scheduled(r, shape, share, settings.fixed, most_epochs) for r in candidates]
    planned = [candidates[i % len(candidates)] for i in range(count)]
    return planned, min(len(candidates), count)


def _jobs(
    settings: Settings,
    planned: list[Recipe],
    per_fold: int,
    rows: Rows,
    split: Split,
    held: Rows | None,
    shape: sizes.Shape,
    rng: "np.random.Generator",
    n_threads: int,
) -> list[Job]:
    """Return the members' jobs. All but the first grow their graphs from a random root."""
    graph_sample = draw_sample(rows, split.train, rng)
    dependence = cache(lambda start: dependence_of(rows, graph_sample, start, rng, n_threads))

    def structure_for(recipe: Recipe, root: int | None) -> Structure:
        if settings.structure is not None:
            return separated(settings.structure, [not d.ordered for d in shape.domains])
        if recipe.graph == "coarse_to_fine":
            return dependence(recipe.start).coarse_to_fine(recipe.max_parents, root)
        return dependence(recipe.start).structure(recipe.max_parents, root, prune=False)

    jobs: list[Job] = []
    for turn, first in enumerate(range(0, len(planned), per_fold)):
        fold = split.fold(turn)
        sample = draw_sample(rows, fold.train, rng) if turn else graph_sample
        validation = hold_out(rows, fold.held, rng) if held is None else given_rows(rows, held, rng)
        for recipe in planned[first : first + per_fold]:
            structure = structure_for(recipe, int(rng.integers(shape.outputs)) if jobs else None)
            sizes.refuse_oversized(recipe, structure, shape, len(planned))
            seed = int(rng.integers(2**63))
            start = Blueprint(structure, sample)
            widen = settings.clustered(rows.groups)
            jobs.append(Job(recipe, start, rows, fold.train, validation, seed, widen))
    return jobs


def _judge(
    backend: Backend,
    jobs: list[Job],
    outcomes: list[Outcome],
    per_fold: int,
    rng: "np.random.Generator",
) -> tuple[Array, float]:
    """Return the members' weights, and the `log_factor` on their widths."""
    members = [outcome.member for outcome in outcomes]
    firsts = range(0, len(jobs) - per_fold + 1, per_fold)
    folds = [Fold(members[i : i + per_fold], rows) for i in firsts if (rows := jobs[i].validation)]
    by_recipe = judging.weigh(backend, folds, rng) if folds else np.ones(per_fold)
    log_factor = 0.0
    if folds and not jobs[0].widen:
        log_factor = judging.common_width(backend, folds, by_recipe, jobs[0].rows)
    own = np.arange(len(jobs)) % per_fold
    shares = np.array([_DIVERGED_SHARE if each.history.diverged else 1 for each in outcomes])
    weights = by_recipe[own] * shares / np.bincount(own, shares)[own]
    return weights / weights.sum(), log_factor


def fit_ensemble(
    backend: Backend,
    settings: Settings,
    rows: Rows,
    held: Rows | None,
    rng: "np.random.Generator",
    verbose: bool | None,
    executor: Executor | None,
) -> Ensemble:
    """Fit the members. `held` are the user's validation rows, if there are any."""
    n_threads = backend.n_threads
    with progress(verbose, 100, "fit") as advance:
        rows, split, learned = measure(settings, rows, held, rng, n_threads)
        shape = shape_of(rows, draw_sample(rows, split.train, rng))._replace(framed=settings.framed)
        planned, per_fold = _plan(settings, shape, blind=held is None and not split.n_groups)
        if rows.inputs.columns:
            anchored = any(recipe.start == "kernel" for recipe in planned)
            rows, judged = guarding.with_process(
                rows, learned, settings.in_time, anchored, rng, n_threads
            )
        jobs = _jobs(settings, planned, per_fold, rows, split, held, shape, rng, n_threads)
        for_gaps = [guarding.job_for_gaps(jobs[0], split.held, held, rng)] if rows.process else []
        outcomes = run_jobs(jobs + for_gaps, backend, executor, lambda done: advance(100 * done))
        judging.warn_of_divergence(outcomes)
        guard = None
        if for_gaps:
            guard = guarding.build_guard(rows, judged, learned, outcomes.pop().member, rng)
        weights, log_factor = _judge(backend, jobs, outcomes, per_fold, rng)

    automatic = settings.n_members is None
    least = _LEAST_USEFUL_WEIGHT if automatic else 0
    kept = [i for i in np.argsort(-weights, kind="stable") if weights[i] >= least]
    prints = fingerprints(rows)
    nodes = [node.outputs for node in jobs[0].structure]
    model = Ensemble(
        inputs=rows.inputs,
        outputs=rows.outputs,
        members=[with_width(outcomes[i].member, log_factor) for i in kept],
        weights=(weights[kept] / weights[kept].sum()).tolist(),
        node_names={name: own for name, own in settings.node_names.items() if own in nodes},
        histories=[outcomes[i].history.after({}) for i in kept],
        seen=[remembered(prints, jobs[i].runs) for i in kept],
        guard=guard,
        n_observed=rows.n_observed.tolist(),
        n_rows=rows.n_rows,
    )
    if automatic and jobs[0].validation and "kernel" not in settings.fixed:
        model = judging.with_heavy_tails(model)
    if not settings.transform:
        return model
    heaviest = jobs[kept[0]]
    return with_marginals(backend, model, rows, learned, settings.in_time, heaviest.validation)
