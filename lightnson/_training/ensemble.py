"""Fit an ensemble in two rounds.

First, several recipes train on the same rows, and the held-out rows weigh them. Then the rest
of the work goes to further members of the recipes that earned weight, each with a graph grown
from another root.
"""

import math
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace

import numpy as np

from .._checks import warn
from .._features import plan_features
from .._graph import Structure
from .._model import Model
from .._progress import progress
from .._recipe import Recipe
from .._structure import Dependence
from ..backends.families import Array
from ..backends.protocol import Backend
from . import costs, recipes
from .data import Rows
from .jobs import Job, Outcome, run_jobs
from .linear import impute
from .settings import Settings
from .skews import choose_skews
from .stacking import allot, stacking_weights
from .start import Sample, fit_each_output
from .validation import Validation

_FIRST_SHARE = 0.45  # of the work, at the most
_MOST_FURTHER = 6  # members in the second round
_MOST_BLIND_EPOCHS = 40  # where no validation rows could stop a member from overfitting
_LEAST_WEIGHT = 0.02
_LEAST_ROWS_TO_HOLD_OUT = 10
_MOST_HELD_ROWS, _MOST_SAMPLE_ROWS = 5_000, 20_000


class _Fit:
    """The state that the two rounds share."""

    def __init__(
        self, settings: Settings, data: Rows, held: Rows | None, rng: "np.random.Generator"
    ) -> None:
        self.settings, self.rng = settings, rng
        self.order = rng.permutation(data.n_runs)
        self.n_held = self._count_held(data) if held is None else 0
        self.data = data
        if settings.transform:
            sample = self.sample(self.order[self.n_held :], 4_000)
            design = plan_features(sample.x, data.inputs.n_levels, 0).expand(sample.x, np.float64)
            # A point mass would always favour the transform that is steepest there.
            eligible = [not floored for floored in data.outputs.floored]
            skews = zip(data.outputs.maps, choose_skews(design, sample.z, eligible), strict=True)
            outputs = replace(data.outputs, maps=[replace(m, skew=skew) for m, skew in skews])
            self.data = replace(data, outputs=outputs)
        self.runs = self.order[self.n_held :]
        self.start = self.sample(self.runs)
        self.validation = self.held_out(self.order[: self.n_held])
        if held is not None:
            runs = rng.permutation(held.n_runs)[: _MOST_HELD_ROWS // held.run]
            self.validation = Validation(self.data, held.load(runs), rng)

        features = plan_features(self.start.x, data.inputs.n_levels, 0)
        binnable = len(set(plan_features(self.start.x, data.inputs.n_levels, 2).ramped))
        self.shape = costs.Shape(
            data.n_rows, features.size, binnable, len(data.outputs.maps), any(data.outputs.floored)
        )
        if settings.structure is None:
            # The graph is learned on what a linear function of x leaves unexplained.
            fits = fit_each_output(self.start.first(features.size), features)
            self.dependence = Dependence(np.column_stack([fit.residuals[:10_000] for fit in fits]))

    def _count_held(self, data: Rows) -> int:
        fraction = self.settings.validation_fraction
        if fraction is None and data.n_rows >= _LEAST_ROWS_TO_HOLD_OUT:
            # The second round holds out half as many, so the first can spare more of a small table.
            small = data.n_rows < 2_000 and self.settings.n_members is None
            fraction = min(0.2 if small else 0.1, _MOST_HELD_ROWS / data.n_rows)
        return min(math.ceil((fraction or 0) * data.n_runs), data.n_runs - 1)

    def sample(self, runs: Array, most: int = _MOST_SAMPLE_ROWS) -> Sample:
        """Return the first of these runs, for linear fits."""
        data = self.data
        width = sum(max(levels, 1) for levels in data.inputs.n_levels) + len(data.outputs.maps)
        most = min(most, max(2_000, (1 << 23) // width))
        block = data.load_first(runs, most)
        block = block.take(self.rng.permutation(len(block.weights)))
        z = data.outputs.forward(data.outputs.spread(block.y, self.rng))[0].T
        if np.isnan(z).any():
            design = plan_features(block.x, data.inputs.n_levels, 0).expand(block.x, np.float64)
            z = impute(design, z, self.rng)
        return Sample(block.x, z, block.weights / block.weights.mean())

    def held_out(self, runs: Array) -> Validation | None:
        """Return these runs as validation rows."""
        block = self.data.load(runs) if len(runs) else None
        return Validation(self.data, block, self.rng) if block and len(block.weights) else None

    def _structure(self, recipe: Recipe, first: bool) -> Structure:
        if self.settings.structure is not None:
            return self.settings.structure
        root = None if first else int(self.rng.integers(self.shape.outputs))
        return self.dependence.structure(recipe.max_parents, root, prune=False)

    def job(self, recipe: Recipe, first: bool = False) -> Job:
        """Return a job on the first round's rows."""
        seed = int(self.rng.integers(2**63))
        structure = self._structure(recipe, first)
        costs.refuse_oversized(recipe, structure, self.shape, self.settings.n_members or 1)
        return Job(recipe, structure, self.data, self.runs, self.start, self.validation, seed)

    def first_round(self) -> tuple[list[Job], float]:
        """Return its jobs, and the work that the whole fit may take."""
        fixed, count = self.settings.fixed, self.settings.n_members
        options, work = recipes.candidates(self.shape, fixed), costs.budget(self.shape)
        if count is None:
            count = len(options)
            each = (_FIRST_SHARE if self.validation else 0.5) * work / count
        else:
            each = work / 4 if self.validation else work / 8
        chosen = [
            costs.scheduled(options[i % len(options)], self.shape, each, fixed)
            for i in range(count)
        ]
        if self.validation is None and "max_epochs" not in fixed:
            chosen = [replace(r, max_epochs=min(r.max_epochs, _MOST_BLIND_EPOCHS)) for r in chosen]
        return [self.job(recipe, first=i == 0) for i, recipe in enumerate(chosen)], work

    def further(self, recipe: Recipe, work: float, turn: int) -> Job:
        """Return a second-round job. It holds out other rows, so every row is learned from."""
        job = self.job(costs.scheduled(recipe, self.shape, work, self.settings.fixed))
        if not self.n_held:
            return job
        size = self.n_held if self.settings.validation_fraction else math.ceil(self.n_held / 2)
        held, runs = np.split(np.roll(self.order, -self.n_held - turn * size), [size])
        return job._replace(runs=runs, sample=self.sample(runs), validation=self.held_out(held))


def _second_round(
    fit: _Fit,
    first: list[Outcome],
    weights: Array,
    work: float,
    run: Callable[[list[Job]], list[Outcome]],
) -> tuple[list[Outcome], Array]:
    """Return all the members, and their weights."""
    spent = np.array([costs.epoch_cost(m.recipe, fit.shape) * len(h.train) for m, h in first])
    work = max(work - spent.sum(), 0)
    # A recipe that had begun to overfit wants more members; one that had not, a longer fit.
    growth = np.array([1.5 if history.overfitted else 4.0 for _, history in first])
    wishes, seats = growth * spent, allot(weights, _MOST_FURTHER)
    while len(seats) > 2 and wishes[seats].sum() > 1.3 * work:
        seats = seats[:-2]
    seats.sort(key=lambda i: -wishes[i])  # the longest first, so that the threads end together
    granted = wishes[seats] * min(work / wishes[seats].sum(), 1.5)
    plans = zip(seats, np.minimum(granted, work / 2), strict=True)
    second = run(
        [fit.further(first[i].member.recipe, w, turn) for turn, (i, w) in enumerate(plans)]
    )
    # A recipe's weight is shared among its members. A later one counts more if it had more work.
    longer = work > 0 and "max_epochs" not in fit.settings.fixed
    owners = np.array([*range(len(first)), *seats])
    merit = np.concatenate([np.ones(len(first)), growth[seats] ** longer])
    merit[[history.diverged for _, history in first + second]] /= 10
    return first + second, weights[owners] * merit / np.bincount(owners, merit)[owners]


def fit_ensemble(
    backend: Backend,
    settings: Settings,
    data: Rows,
    held: Rows | None,
    rng: "np.random.Generator",
    verbose: bool | None,
    executor: Executor | None,
) -> Model:
    """Fit the members. `held` are the user's validation rows, if there are any."""
    with progress(verbose, 100, "fit") as advance:
        fit = _Fit(settings, data, held, rng)
        if "batch_size" not in settings.fixed:
            factor = costs.batch_factor(data.n_rows, backend.batch_factor)
            fit.shape = fit.shape._replace(batch_factor=factor)
        jobs, work = fit.first_round()
        automatic = settings.n_members is None and fit.validation is not None
        share = 50 if automatic else 100

        def run(jobs: list[Job]) -> list[Outcome]:
            return run_jobs(jobs, backend, executor, lambda done: advance(share * done))

        outcomes, weights = run(jobs), np.full(len(jobs), 1 / len(jobs))
        if (validation := fit.validation) and len(jobs) > 1:
            densities = [validation.log_density(backend, outcome.member) for outcome in outcomes]
            weights = stacking_weights(np.array(densities), validation.weights, rng)
        if automatic:
            outcomes, weights = _second_round(fit, outcomes, weights, work, run)

    if any(outcome.history.diverged for outcome in outcomes):
        warn(
            "training diverged, and went back to its last good weights with a tenth of the rate; "
            "a lower learning_rate avoids this"
        )
    kept = np.flatnonzero(weights >= (_LEAST_WEIGHT if automatic else 0))
    kept = kept[np.argsort(-weights[kept], kind="stable")]
    weights = np.maximum(weights[kept], 1e-4)
    return Model(
        data.inputs,
        fit.data.outputs,
        [outcomes[i].member for i in kept],
        (weights / weights.sum()).tolist(),
        settings.node_names,
        [
            {"train": outcomes[i].history.train, "validation": outcomes[i].history.validation}
            for i in kept
        ],
    )
