"""Fit an ensemble in two rounds.

First, several recipes train on the same rows, and the held-out rows weigh them. Then the rest
of the work goes to further members of the recipes that earned weight, each with a graph grown
from another root.
"""

import math
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from lightnson._base.progress import progress
from lightnson._estimators.ensemble import Ensemble
from lightnson._estimators.recipe import Recipe
from lightnson._estimators.settings import Settings
from lightnson._estimators.training.fingerprints import fingerprints, remembered
from lightnson._estimators.training.jobs import Blueprint, Job, Outcome, run_jobs
from lightnson._estimators.training.rows import Rows, Sample, draw_sample
from lightnson._estimators.training.validation import hold_out, with_width
from lightnson._graphs.graph import Structure, separated
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from . import costs, judging, recipes
from .measuring import Measured, measure
from .tails import with_heavy_tails, with_tapers

_MOST_MEMBERS = 6
_LEAST_MEMBERS = 2  # members are dropped in pairs, so that two cores stay busy
# The work that a further member should get, as a multiple of what its recipe's first one took.
# A recipe that had begun to overfit needs more members; one that had not, a longer fit.
_GROWTH_IF_OVERFITTED = 1.5
_GROWTH = 4.0
_MOST_SHORTFALL = 1.3  # if the members need more than this times the work, fewer are trained
_MOST_SURPLUS = 1.5  # no member gets more than this times what it needs
_DIVERGED_SHARE = 0.1  # of the weight that the member would else have

# Shares of the whole fit's work. A fit is blind where it has no validation rows.
_CANDIDATE_SHARE = 0.075  # for each recipe of the first round
_WIDE_CANDIDATE_SHARE = 0.11  # of which there are fewer
_PLACED_CANDIDATE_SHARE = 0.25  # of which there are two
_TABLE_CANDIDATE_SHARE = 0.15  # of which there are three
_SMALL_CANDIDATE_SHARE = 0.06  # of which there are more
_BLIND_ROUND_SHARE = 0.5
_MEMBER_SHARE = 0.25  # for each member, where the user has set their number
_BLIND_MEMBER_SHARE = 0.125
_MOST_BLIND_EPOCHS = 40  # nothing would stop such a member from overfitting
_LEAST_USEFUL_WEIGHT = 0.02  # a lighter member would slow every query, and change no answer


class Further(NamedTuple):
    """A member of the second round."""

    recipe: int  # its recipe's place in the first round
    work: float  # in the units of `costs.epoch_cost`
    growth: float  # the multiple of its recipe's first fit that it was meant to get


def apportion(weights: Array, count: int) -> list[int]:
    """Return `count` indices in proportion to the weights (Sainte-Laguë), the strongest first."""
    times_chosen = np.zeros(len(weights))
    chosen = []
    for _ in range(count):
        chosen.append(int(np.argmax(weights / (2 * times_chosen + 1))))
        times_chosen[chosen[-1]] += 1
    return chosen


def plan(weights: Array, spent: Array, overfitted: Array, work: float) -> list[Further]:
    """Share out the work that is left. The longest fit comes first, so that threads end together.

    Args:
        weights: What each of the first round's members earned on the validation rows.
        spent: The work that each of them took.
        overfitted: Whether each had begun to overfit.
        work: What the second round may take.
    """
    growth = np.where(overfitted, _GROWTH_IF_OVERFITTED, _GROWTH)
    needed = growth * spent
    chosen = apportion(weights, _MOST_MEMBERS)
    while len(chosen) > _LEAST_MEMBERS and needed[chosen].sum() > _MOST_SHORTFALL * work:
        chosen = chosen[:-2]
    chosen.sort(key=lambda recipe: -needed[recipe])
    share = min(work / needed[chosen].sum(), _MOST_SURPLUS)
    return [Further(i, min(needed[i] * share, work / _LEAST_MEMBERS), growth[i]) for i in chosen]


def share_weights(weights: Array, further: list[Further], longer: bool, diverged: Array) -> Array:
    """Return the weights of both rounds' members. Each recipe's is shared among its members.

    Args:
        weights: What each of the first round's members earned.
        further: The second round.
        longer: Whether its members did train for longer. If so, they count for more.
        diverged: For the members of both rounds, whether their training diverged.
    """
    recipes = np.array([*range(len(weights)), *(member.recipe for member in further)])
    shares = np.ones(len(recipes))
    if longer:
        shares[len(weights) :] = [member.growth for member in further]
    shares[diverged] *= _DIVERGED_SHARE
    return weights[recipes] * shares / np.bincount(recipes, shares)[recipes]


def _candidate_share(shape: costs.Shape) -> float:
    if shape.whole_table:
        return _TABLE_CANDIDATE_SHARE
    if shape.wide:
        return _PLACED_CANDIDATE_SHARE if shape.placed else _WIDE_CANDIDATE_SHARE
    return _SMALL_CANDIDATE_SHARE if shape.small else _CANDIDATE_SHARE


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
            share = _BLIND_ROUND_SHARE / count if blind else _candidate_share(shape)
            work = share * costs.budget(shape)
        else:
            work = (_BLIND_MEMBER_SHARE if blind else _MEMBER_SHARE) * costs.budget(shape)
        most_epochs = _MOST_BLIND_EPOCHS if blind else None
        jobs = []
        for i in range(count):
            recipe = costs.scheduled(
                candidates[i % len(candidates)], shape, work, fixed, most_epochs
            )
            jobs.append(self._job(recipe, self._measured.sample, random_root=i > 0))
        return jobs

    def further(self, recipe: Recipe, work: float, turn: int) -> Job:
        """Return a second-round job. It holds out other rows, so every row is learned from."""
        recipe = costs.scheduled(recipe, self._measured.shape, work, self._settings.fixed)
        measured = self._measured
        n_held = measured.split.n_groups
        if not n_held:  # the validation rows are the user's own
            return self._job(recipe, measured.sample, random_root=True)
        if self._settings.validation_fraction is None:
            n_held = math.ceil(n_held / 2)
        split = measured.split.rotated(turn, n_held)
        sample = draw_sample(measured.rows, split.train, self._rng)
        validation = hold_out(measured.rows, split.held, self._rng)
        job = self._job(recipe, sample, random_root=True)
        return job._replace(runs=split.train, validation=validation)

    def _structure(self, recipe: Recipe, random_root: bool) -> Structure:
        """Return the user's graph, or else grow one."""
        dependence = self._measured.dependence
        if dependence is None:
            alone = [not domain.ordered for domain in self._measured.shape.domains]
            return separated(self._settings.structure or [], alone)
        root = int(self._rng.integers(self._measured.shape.outputs)) if random_root else None
        if recipe.graph == "coarse_to_fine":
            return dependence.coarse_to_fine(recipe.max_parents, root)
        return dependence.structure(recipe.max_parents, root, prune=False)

    def _job(self, recipe: Recipe, sample: Sample, random_root: bool) -> Job:
        """Return a job on the first round's rows."""
        measured = self._measured
        seed = int(self._rng.integers(2**63))
        structure = self._structure(recipe, random_root)
        costs.refuse_oversized(recipe, structure, measured.shape, self._settings.n_members or 1)
        return Job(
            recipe=recipe,
            start=Blueprint(structure, sample),
            rows=measured.rows,
            runs=measured.split.train,
            validation=measured.validation,
            seed=seed,
            widen=self._settings.clustered(measured.rows.groups),
        )


def _second_round(
    outcomes: list[Outcome], weights: Array, shape: costs.Shape
) -> tuple[list[Further], float]:
    """Return the further members, and the work that the first ones have left for them."""
    epochs = np.array([len(outcome.history.train) for outcome in outcomes])
    spent = epochs * [costs.epoch_cost(outcome.member.recipe, shape) for outcome in outcomes]
    left = max(costs.budget(shape) - spent.sum(), 0)
    overfitted = np.array([outcome.history.overfitted for outcome in outcomes])
    return plan(weights, spent, overfitted, left), left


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
        measured = measure(settings, rows, held, rng, backend.n_threads)
        rows = measured.rows
        validation = measured.validation
        planner = _Planner(settings, measured, rng)
        two_rounds = settings.n_members is None and validation is not None
        percent = 50 if two_rounds else 100

        def run(jobs: list[Job]) -> list[Outcome]:
            return run_jobs(jobs, backend, executor, lambda done: advance(percent * done))

        jobs = planner.first_round()
        outcomes = run(jobs)
        members = [outcome.member for outcome in outcomes]
        weights = np.full(len(members), 1 / len(members))
        log_factor = 0.0
        if validation:
            weights = judging.weigh(backend, members, validation, rng)
            if not settings.clustered(rows.groups):
                log_factor = judging.common_width(backend, members, weights, validation, rows)
        if two_rounds:
            further, left = _second_round(outcomes, weights, measured.shape)
            later = [
                planner.further(jobs[f.recipe].recipe, f.work, i) for i, f in enumerate(further)
            ]
            jobs += later
            outcomes += run(later)
            longer = left > 0 and "max_epochs" not in settings.fixed
            diverged = np.array([outcome.history.diverged for outcome in outcomes])
            weights = share_weights(weights, further, longer, diverged)
    judging.warn_of_divergence(outcomes)

    least = _LEAST_USEFUL_WEIGHT if two_rounds else 0
    kept = [i for i in np.argsort(-weights, kind="stable") if weights[i] >= least]
    prints = fingerprints(rows)
    nodes = [node.outputs for node in members[0].structure]
    model = Ensemble(
        inputs=rows.inputs,
        outputs=rows.outputs,
        members=[with_width(outcomes[i].member, log_factor) for i in kept],
        weights=(weights[kept] / weights[kept].sum()).tolist(),
        node_names={
            name: outputs for name, outputs in settings.node_names.items() if outputs in nodes
        },
        histories=[outcomes[i].history.after({}) for i in kept],
        seen=[remembered(prints, jobs[i].runs) for i in kept],
    )
    if two_rounds and "kernel" not in settings.fixed:
        model = with_heavy_tails(model)
    return with_tapers(backend, model, rows, rng)
