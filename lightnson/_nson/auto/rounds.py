"""Fit an ensemble in two rounds.

First, several recipes train on the same rows, and the held-out rows weigh them. Then the rest
of the work goes to further members of the recipes that earned weight, each with a graph grown
from another root.
"""

import math
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from lightnson._base.checks import warn
from lightnson._base.progress import progress
from lightnson._nson.model.ensemble import Ensemble
from lightnson._nson.model.recipe import Recipe
from lightnson._nson.settings import Settings
from lightnson._nson.training.jobs import Job, Outcome, run_jobs
from lightnson._nson.training.rows import Rows
from lightnson._nson.training.sample import draw_sample
from lightnson._nson.training.validation import hold_out
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from . import costs, recipes, second_round
from .measuring import Measured, measure
from .stacking import stacking_weights

# Shares of the whole fit's work. A fit is blind where it has no validation rows.
_FIRST_ROUND_SHARE = 0.45
_BLIND_ROUND_SHARE = 0.5
_MEMBER_SHARE = 0.25  # for each member, where the user has set their number
_BLIND_MEMBER_SHARE = 0.125
_MOST_BLIND_EPOCHS = 40  # nothing would stop such a member from overfitting
_LEAST_USEFUL_WEIGHT = 0.02  # a lighter member would slow every query, and change no answer
_LEAST_WEIGHT = 1e-4  # of a member that the user asked for


class _Planner:
    """Turns recipes into jobs."""

    def __init__(self, settings: Settings, measured: Measured, rng: "np.random.Generator") -> None:
        self._settings = settings
        self._measured = measured
        self._rng = rng

    def first_round(self) -> list[Job]:
        """Return a job for each candidate recipe, or as many as the user wants members."""
        shape = self._measured.shape
        fixed = self._settings.fixed
        blind = self._measured.validation is None
        candidates = recipes.candidates(shape, fixed)
        count = self._settings.n_members
        if count is None:
            count = len(candidates)
            share = _BLIND_ROUND_SHARE if blind else _FIRST_ROUND_SHARE
            work = share * costs.budget(shape) / count
        else:
            work = (_BLIND_MEMBER_SHARE if blind else _MEMBER_SHARE) * costs.budget(shape)
        jobs = []
        for i in range(count):
            recipe = costs.scheduled(candidates[i % len(candidates)], shape, work, fixed)
            if blind and "max_epochs" not in fixed:
                recipe = replace(recipe, max_epochs=min(recipe.max_epochs, _MOST_BLIND_EPOCHS))
            jobs.append(self._job(recipe, random_root=i > 0))
        return jobs

    def further(self, recipe: Recipe, work: float, turn: int) -> Job:
        """Return a second-round job. It holds out other rows, so every row is learned from."""
        recipe = costs.scheduled(recipe, self._measured.shape, work, self._settings.fixed)
        job = self._job(recipe, random_root=True)
        n_held = self._measured.split.n_groups
        if not n_held:  # the validation rows are the user's own
            return job
        if self._settings.validation_fraction is None:
            n_held = math.ceil(n_held / 2)
        split = self._measured.split.rotated(turn, n_held)
        sample = draw_sample(job.rows, split.train, self._rng)
        validation = hold_out(job.rows, split.held, self._rng)
        return job._replace(runs=split.train, sample=sample, validation=validation)

    def _job(self, recipe: Recipe, random_root: bool) -> Job:
        """Return a job on the first round's rows."""
        measured = self._measured
        seed = int(self._rng.integers(2**63))
        structure = self._settings.structure or []
        if measured.dependence is not None:
            root = int(self._rng.integers(measured.shape.outputs)) if random_root else None
            structure = measured.dependence.structure(recipe.max_parents, root, prune=False)
        costs.refuse_oversized(recipe, structure, measured.shape, self._settings.n_members or 1)
        alone = self._settings.n_members == 1
        return Job(
            recipe=recipe,
            structure=structure,
            rows=measured.rows,
            runs=measured.split.train,
            sample=measured.sample,
            validation=measured.validation,
            seed=seed,
            widen=alone or self._settings.in_time or measured.rows.groups is not None,
        )


def _weigh(
    backend: Backend, measured: Measured, outcomes: list[Outcome], rng: "np.random.Generator"
) -> Array:
    """Return the weights that the validation rows give the members, or else equal ones."""
    validation = measured.validation
    if validation is None or len(outcomes) == 1:
        return np.full(len(outcomes), 1 / len(outcomes))
    densities = [validation.log_density(backend, outcome.member) for outcome in outcomes]
    return stacking_weights(np.array(densities), validation.weights, rng)


def _assemble(
    rows: Rows, settings: Settings, outcomes: list[Outcome], weights: Array, least: float
) -> Ensemble:
    """Return the members that have at least this weight, the heaviest first."""
    kept = [i for i in np.argsort(-weights, kind="stable") if weights[i] >= least]
    weights = np.maximum(weights[kept], _LEAST_WEIGHT)
    histories = [outcomes[i].history for i in kept]
    return Ensemble(
        inputs=rows.inputs,
        outputs=rows.outputs,
        members=[outcomes[i].member for i in kept],
        weights=(weights / weights.sum()).tolist(),
        node_names=settings.node_names,
        histories=[{"train": h.train, "validation": h.validation} for h in histories],
    )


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
    with progress(verbose, 100, "fit") as advance:
        measured = measure(settings, rows, held, rng)
        planner = _Planner(settings, measured, rng)
        two_rounds = settings.n_members is None and measured.validation is not None
        percent = 50 if two_rounds else 100

        def run(jobs: list[Job]) -> list[Outcome]:
            return run_jobs(jobs, backend, executor, lambda done: advance(percent * done))

        outcomes = run(planner.first_round())
        weights = _weigh(backend, measured, outcomes, rng)
        if two_rounds:
            tried = [outcome.member.recipe for outcome in outcomes]
            epochs = np.array([len(outcome.history.train) for outcome in outcomes])
            spent = epochs * [costs.epoch_cost(recipe, measured.shape) for recipe in tried]
            left = max(costs.budget(measured.shape) - spent.sum(), 0)
            overfitted = np.array([outcome.history.overfitted for outcome in outcomes])
            further = second_round.plan(weights, spent, overfitted, left)
            outcomes += run(
                [planner.further(tried[f.recipe], f.work, turn) for turn, f in enumerate(further)]
            )
            longer = left > 0 and "max_epochs" not in settings.fixed
            diverged = np.array([outcome.history.diverged for outcome in outcomes])
            weights = second_round.share_weights(weights, further, longer, diverged)

    if any(outcome.history.diverged for outcome in outcomes):
        warn(
            "training diverged, and went back to its last good weights with a tenth of the rate; "
            "a lower learning_rate avoids this"
        )
    least = _LEAST_USEFUL_WEIGHT if two_rounds else 0
    return _assemble(measured.rows, settings, outcomes, weights, least)
