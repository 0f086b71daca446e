"""Go on training a fitted ensemble, on rows of which some may be old."""

from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from lightnson._base.checks import warn
from lightnson._base.progress import progress
from lightnson._estimators.ensemble import Ensemble
from lightnson._estimators.member import Member
from lightnson._estimators.settings import Settings
from lightnson._estimators.training.fingerprints import (
    fingerprints,
    n_remembered,
    remembered,
    share_of_new_rows,
    unseen,
)
from lightnson._estimators.training.jobs import Job, run_jobs
from lightnson._estimators.training.rows import Rows, draw_sample
from lightnson._estimators.training.split import apart_from, default_fraction, margin_of, split_rows
from lightnson._estimators.training.validation import Fold, given_rows, hold_out, with_width
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from . import guarding, judging, recipes, sizes
from .marginals import with_marginals
from .measuring import shape_of, with_spans

# The work, as a share of a fresh fit's: the least, and what is added if all the rows are new.
_LEAST_SHARE = 0.12
_SHARE_FOR_NEW_ROWS = 0.4
_MOST_MEMBER_SHARE = 0.25
_LEAST_RATE = 0.2  # as a share of the recipe's rate, which applies in full if all rows are new
_MOST_BLIND_EPOCHS = 4  # nothing would stop such a member from overfitting
_MOST_HELD_OF_NEW = 0.3  # the share of the new rows that all members hold out, at the most
# A model that does not know how many rows it has learned from is taken to have so many.
_FEW_ROWS = 1_000
_LEAST_WEIGHING_ROWS = 200  # fewer would give worse weights than the members have


def _held_runs(
    settings: Settings, rows: Rows, fresh: list[Array], rng: "np.random.Generator"
) -> tuple[Array, list[Array]]:
    """Return the runs that all members hold out, and each one's. `fresh` marks what each may."""
    fraction = settings.validation_fraction
    if fraction is None:
        fraction = default_fraction(rows, several=False)
    new = np.logical_and.reduce(fresh)
    common_fraction = min(fraction, _MOST_HELD_OF_NEW * new.mean())
    common = split_rows(rows, common_fraction, settings.in_time, rng, new).held
    own = []
    for allowed in fresh:
        held = common
        # It fills up first with rows that it held out before, and that others have learned from.
        for choices in allowed & ~new, new & ~np.isin(np.arange(rows.n_runs), common):
            rest = max(fraction - len(held) / rows.n_runs, 0)
            held = np.append(held, split_rows(rows, rest, settings.in_time, rng, choices).held)
        own.append(held)
    return common, own


def _novelty(model: Ensemble, rows: Rows, prints: Array | None) -> tuple[float, bool]:
    """Return the new rows' share of all that the model will know, and whether these are too few.

    Trained in full on a few rows without the old ones, the members would fit those alone.
    """
    n_known = max(map(n_remembered, model.seen)) or _FEW_ROWS
    n_new = rows.n_rows * share_of_new_rows(prints, model.seen)
    too_few = rows.n_rows < min(_FEW_ROWS, (n_known + n_new) / 2)
    if too_few:
        warn(
            f"warm_start has only {rows.n_rows} rows, few beside those that the model has learned "
            "from, so it changes the model only slightly; give the old rows too"
        )
    return n_new / (n_known + n_new), too_few


def _continued(
    member: Member, shape: sizes.Shape, work: float, blind: bool, settings: Settings
) -> Member:
    """Return the member with the recipe for its further training."""
    chosen = {name: settings.fixed[name] for name in settings.fixed.keys() & sizes.SCHEDULE}
    most_epochs = _MOST_BLIND_EPOCHS if blind else None
    recipe = sizes.scheduled(replace(member.recipe, **chosen), shape, work, chosen, most_epochs)
    return Member(recipe, member.features, member.head, member.weights)


def continue_ensemble(
    model: Ensemble,
    backend: Backend,
    settings: Settings,
    rows: Rows,
    held: Rows | None,
    rng: "np.random.Generator",
    verbose: bool | None,
    executor: Executor | None,
) -> Ensemble:
    """Return the model after more training. `held` are the user's validation rows, if any."""
    prints = fingerprints(rows)
    if held is None and prints is not None and not all(len(seen) for seen in model.seen):
        warn(
            "this model does not know which rows it has trained on, so warm_start takes all of "
            "these for new. If some are not, its intervals may become too narrow; give "
            "validation_data that it has never seen, or fit it afresh"
        )
    novelty, too_few = _novelty(model, rows, prints)
    fresh = [unseen(rows, prints, seen) for seen in model.seen]
    every = np.arange(rows.n_runs)
    if held is None:
        common, own = _held_runs(settings, rows, fresh, rng)
    else:
        common = every[:0]
        own = [common] * len(fresh)
    learned = np.setdiff1d(every, common)
    if not too_few:
        rows = with_spans(rows, learned)
    anchored = any(member.n_anchors for member in model.members)
    renews_guard = bool(rows.inputs.columns) and not too_few
    if renews_guard:
        in_time = settings.in_time
        known = learned if in_time else every
        rows, judged = guarding.with_process(rows, known, in_time, anchored, rng, backend.n_threads)
    elif model.guard:
        rows = replace(rows, process=model.guard.process, anchored=anchored)
    shared = hold_out(rows, common, rng) if held is None else given_rows(rows, held, rng)

    shape = shape_of(rows, draw_sample(rows, learned, rng))
    weights = np.array(model.weights)
    shares = (_LEAST_SHARE + _SHARE_FOR_NEW_ROWS * novelty) * weights
    jobs = []
    for member, runs, share in zip(model.members, own, shares, strict=True):
        validation = hold_out(rows, runs, rng) if held is None else shared
        work = min(share, _MOST_MEMBER_SHARE)
        start = _continued(member, shape, work, too_few or validation is None, settings)
        jobs.append(
            Job(
                recipe=start.recipe,
                start=start,
                rows=rows,
                runs=apart_from(every, runs, margin_of(rows, settings.in_time)),
                validation=validation,
                seed=int(rng.integers(2**63)),
                widen=settings.clustered(rows.groups) and not too_few,
                rate_share=novelty if too_few else max(novelty, _LEAST_RATE),
            )
        )
    if renews_guard:
        general = recipes.candidates(shape, settings.fixed)[0][0]
        first = jobs[0]._replace(recipe=sizes.scheduled(general, shape, _LEAST_SHARE, {}))
        jobs.append(guarding.job_for_gaps(first, own[0], held, rng))
    with progress(verbose, 100, "fit") as advance:
        outcomes = run_jobs(jobs, backend, executor, lambda done: advance(100 * done))
    judging.warn_of_divergence(outcomes)

    members = [outcome.member for outcome in outcomes]
    guard = (
        guarding.build_guard(rows, judged, learned, members.pop(), rng)
        if renews_guard
        else model.guard
    )
    if shared and len(shared.x) >= _LEAST_WEIGHING_ROWS:
        weights = (weights + judging.weigh(backend, [Fold(members, shared)], rng)) / 2
    if shared and not (too_few or settings.clustered(rows.groups)):
        log_factor = judging.common_width(backend, [Fold(members, shared)], weights, rows)
        members = [with_width(member, log_factor) for member in members]
    order = np.argsort(-weights, kind="stable")
    continued = Ensemble(
        inputs=rows.inputs,
        outputs=rows.outputs,
        members=[members[i] for i in order],
        weights=(weights[order] / weights.sum()).tolist(),
        node_names=model.node_names,
        histories=[outcomes[i].history.after(model.histories[i]) for i in order],
        seen=[remembered(prints, jobs[i].runs, model.seen[i]) for i in order],
        guard=guard,
        stand_ins=None if guard else model.stand_ins,
        n_observed=np.maximum(rows.n_observed, model.n_observed or 0).tolist(),
        n_rows=rows.n_rows,
    )
    if too_few or not settings.transform:
        return continued
    runs = learned if settings.in_time else every
    return with_marginals(
        backend, continued, rows, runs, settings.in_time, jobs[order[0]].validation
    )
