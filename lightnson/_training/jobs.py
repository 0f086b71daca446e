"""One member's whole fit as a unit of work, for a thread or for the user's executor."""

from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from .._features import plan_features
from .._graph import Structure
from .._member import Member
from .._recipe import Recipe
from ..backends import get_backend, threads
from ..backends.families import Array
from ..backends.protocol import Backend
from .data import Rows
from .loop import History, train
from .start import Sample, start_member
from .validation import Validation


class Job(NamedTuple):
    """All that one member's fit depends on."""

    recipe: Recipe
    structure: Structure
    data: Rows
    runs: Array  # the rows to train on
    sample: Sample  # some of them, for the start
    validation: Validation | None
    seed: int


class Outcome(NamedTuple):
    """A trained member."""

    member: Member
    history: History


def _run(job: Job, backend: Backend, progress: Callable[[int], object]) -> Outcome:
    rng = np.random.default_rng(job.seed)
    features = plan_features(job.sample.x, job.data.inputs.n_levels, job.recipe.bins)
    member = start_member(job.recipe, job.structure, features, job.sample, job.data.dtype, rng)
    return Outcome(*train(backend, member, job.data, job.runs, job.validation, rng, progress))


def _run_elsewhere(job: Job, backend: str, n_threads: int) -> Outcome:
    with threads.serial_blas():
        return _run(job, get_backend(backend, n_threads), lambda epochs: None)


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

        return backend.map(run, jobs)
    futures = [executor.submit(_run_elsewhere, job, backend.name, 1) for job in jobs]
    try:
        outcomes = []
        for future in futures:
            outcomes.append(future.result())
            advance(1 / len(jobs))
        return outcomes
    finally:
        for future in futures:
            future.cancel()
