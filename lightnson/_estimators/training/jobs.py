"""One member's whole fit as a unit of work, for a thread or for the user's executor."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lightnson._estimators.member import Member
from lightnson._estimators.recipe import Recipe
from lightnson._graphs.graph import Structure
from lightnson._head.head import Head
from lightnson._head.settings import with_views
from lightnson._head.start import cover_tails
from lightnson._outputs.outputs import Outputs
from lightnson.backends import get_backend, threads
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend
from lightnson.nn._features import Features

from .rows import Rows, Sample
from .trainer import History, Trainer, run_schedule
from .validation import Fold, Validation, fit_width, with_width


class Blueprint(NamedTuple):
    """What a new member is built from."""

    structure: Structure
    sample: Sample  # some of its training rows


class Job(NamedTuple):
    """All that one member's fit depends on."""

    recipe: Recipe
    start: Blueprint | Member
    rows: Rows
    runs: Array  # the rows to train on
    validation: Validation | None
    seed: int
    widen: bool  # whether its validation rows are to widen the trained member, if they ask for it
    rate_share: float = 1.0  # of the recipe's learning rate

    @property
    def structure(self) -> Structure:
        """The member's graph."""
        return self.start.structure


class Outcome(NamedTuple):
    """A trained member."""

    member: Member
    history: History


def start_member(
    recipe: Recipe,
    structure: Structure,
    features: Features,
    sample: Sample,
    outputs: Outputs,
    dtype: str,
    rng: "np.random.Generator",
    n_threads: int = 1,
    covering: bool = False,
) -> Member:
    """Return an untrained member, which is its start. Its output layer is zero.

    `covering` is for one that is never trained, and must be as wide as the data's tails.
    """
    nodes = [with_views(node, outputs.domains) for node in structure]
    sample = sample.first(features.size + max(len(node.parents + node.outputs) for node in nodes))
    design = sample.design(features, outputs.domains if recipe.start == "kernel" else None)
    head, start = Head._fitted(recipe, structure, outputs, design, sample.z, dtype, rng, n_threads)
    if covering:
        cover_tails(start)
    encoder = recipe.encoder(features)
    weights = encoder.initial_weights(rng)
    weights["head.weight"] = np.zeros((head.n_parameters, encoder.width))
    weights["head.bias"] = head._bias
    member = Member(recipe, features, head, weights)
    if member.readout:
        weights |= {name: np.zeros(shape) for name, shape in member.readout.shapes.items()}
    path = np.zeros((len(member.path_dims), features.size))
    path[:, : start.path.shape[1]] = start.path[member.path_dims]
    return member.with_weights(weights | {"path": path})


def _initialise(job: Job, rng: "np.random.Generator", n_threads: int) -> Member:
    """Return the member that the job begins from: a fitted one, or else an untrained one."""
    if isinstance(job.start, Member):
        return job.start
    structure, sample = job.start
    features = sample.features(job.rows, job.recipe.channels > 0, job.recipe.least_relevance)
    outputs = job.rows.outputs
    return start_member(
        job.recipe, structure, features, sample, outputs, job.rows.dtype, rng, n_threads
    )


def _run(job: Job, backend: Backend, progress: Callable[[int], object]) -> Outcome:
    rng = np.random.default_rng(job.seed)
    member = _initialise(job, rng, backend.n_threads)
    with np.errstate(all="ignore"):  # overflow is noticed by its result
        trainer = Trainer(backend, member, job.rows, job.runs, job.validation, rng, job.rate_share)
        run_schedule(trainer, job.recipe, progress)
        member = trainer.best_member()
        if job.widen and job.validation:
            log_factor = fit_width(backend, [Fold([member], job.validation)], np.ones(1), False)
            member = with_width(member, log_factor)
    return Outcome(member, trainer.history)


def _run_elsewhere(job: Job, backend: str, n_threads: int) -> Outcome:
    with threads.serial_blas():
        return _run(job, get_backend(backend, n_threads), lambda epochs: None)


@dataclass(frozen=True)
class _Shipment:
    """Jobs that travel as one object, so that the rows which they share are sent once."""

    jobs: Sequence[Job]


def _run_shipped(shipment: _Shipment, i: int, backend: str) -> Outcome:
    return _run_elsewhere(shipment.jobs[i], backend, 1)


def _submit(jobs: Sequence[Job], backend: str, executor: Executor) -> list[Any]:
    """Return a future for each job. Dask gets the data ahead of them, to keep it off its graph."""
    client: Any = getattr(executor, "_client", executor)  # of Dask's `Client.get_executor()`
    # A cluster that adapts to its tasks may have no worker yet to take the data.
    if not hasattr(client, "scatter") or not client.nthreads():
        return [executor.submit(_run_elsewhere, job, backend, 1) for job in jobs]
    shipment = client.scatter(_Shipment(jobs), broadcast=True, hash=False)
    return [executor.submit(_run_shipped, shipment, i, backend) for i in range(len(jobs))]


def run_jobs(
    jobs: Sequence[Job],
    backend: Backend,
    executor: Executor | None,
    advance: Callable[[float], object],
) -> list[Outcome]:
    """Run the jobs, telling `advance` of each further share of them that is done."""
    if executor is None:

        def run(job: Job) -> Outcome:
            return _run(
                job, backend, lambda epochs: advance(epochs / job.recipe.max_epochs / len(jobs))
            )

        return backend.side_by_side(run, jobs)
    futures = _submit(jobs, backend.name, executor)
    try:
        outcomes = []
        for future in futures:
            outcomes.append(future.result())
            advance(1 / len(jobs))
        return outcomes
    finally:
        for future in futures:
            future.cancel()
