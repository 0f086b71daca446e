"""A fitted model's answers for a batch of examples, and for all the batches of a question."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from lightnson._base import checks
from lightnson._factor_graphs.compiled import Linked
from lightnson._factor_graphs.kernels.flat import Flat
from lightnson._factor_graphs.options import Options
from lightnson._factor_graphs.question import Question
from lightnson._factor_graphs.states import restricted
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .loss import B, Joined
from .ranking import rank
from .solver import at_labels

NOT_PROVED = "their labels could not be proved to be the most probable"
TOO_WIDE = "their graphs are too wide for exact inference"


def wide_ones_alone(batches: Iterable[B], alone: Callable[[int], B]) -> Iterator[B]:
    """Yield the batches. One that is not solved exactly gives way to a batch for each example."""
    for batch in batches:
        if batch.solver.exact or len(batch.indices) == 1:
            yield batch
        else:
            yield from map(alone, batch.indices)


def _question(flat: Flat) -> Question:
    """Return a wide graph with the memory that `FactorGraph` would give it, but less time."""
    return Question(Linked(flat), None, Options("auto", thorough=False))


def best_labels(batch: Joined, flat: Flat) -> tuple[Array, bool]:
    """Return the states (V,) of least energy, and whether that is proved."""
    if batch.solver.exact:
        return batch.solver.best_labels(flat), True
    found = _question(flat).map()
    return found.labels, found.exact


def marginals(batch: Joined, flat: Flat) -> tuple[Array, bool]:
    """Return the variables' marginals, and whether they are exact."""
    if batch.solver.exact:
        return batch.solver.marginals(flat)[1], True
    found = _question(flat).marginals()
    return found.probabilities, found.exact


def _log_z(batch: Joined, flat: Flat) -> tuple[Array, bool]:
    """Return each example's log Z, and whether it is exact."""
    if batch.solver.exact:
        return -batch.by_example(batch.solver.terms(flat)), True
    found = _question(flat).marginals()
    return np.array([found.log_z]), found.exact


def impossible(batch: Joined, flat: Flat) -> Array:
    """Return which examples are found to have no labeling of finite energy."""
    return ~(batch.by_example(batch.solver.terms(flat)) < np.inf)


def log_prob(batch: Joined, flat: Flat, allowed: Array) -> tuple[Array, bool]:
    """Return each example's log probability of the `allowed` states, and whether it is exact."""
    log_z, exact = _log_z(batch, flat)
    truth = batch.truth(allowed, np.ones(max(batch.indices) + 1), None)
    if truth.labels is not None:
        energies = batch.by_example(at_labels(flat, truth.labels, truth.importance).terms)
        return np.minimum(-energies - log_z, 0), exact
    flat = restricted(flat, allowed)
    if not batch.solver.exact and impossible(batch, flat).all():
        return np.array([-np.inf]), True
    given, exact_given = _log_z(batch, flat)
    return np.fmax(np.minimum(given - log_z, 0), -np.inf), exact and exact_given


def ranked(
    batch: Joined, flat: Flat, labels: Array, n: int
) -> tuple[list[tuple[Array, float]], bool]:
    """Return what `rank` finds for a batch of one example, with log probabilities as the scores."""
    found, proved = rank(flat, batch.solver, labels, n)
    (log_z,), exact = _log_z(batch, flat)
    return [(y, min(float(score - log_z), 0.0)) for y, score in found], proved and exact


def ask_all(
    backend: Backend,
    batches: Iterable[B],
    answers: list[Any],
    ask: Callable[[B], tuple[Sequence[Any], bool]],
    approximation: str,
) -> list[Any]:
    """Fill in the answer for each example of the batches, and warn once if some are approximate.

    `ask` returns a batch's answers, and whether they are exact. `approximation` is the reason that
    the warning gives.
    """
    inexact: list[int] = []

    def run(batch: B) -> None:
        with np.errstate(all="ignore"):  # overflow is noticed by its result
            found, exact = ask(batch)
        if not exact:
            inexact.extend(batch.indices)
        for i, answer in zip(batch.indices, found, strict=True):
            answers[i] = answer

    with threads.serial_blas():
        backend.map(run, batches)
    if inexact:
        checks.warn(f"{len(inexact)} of {len(answers)} answers are approximate: {approximation}")
    return answers
