"""What a fitted `CRF` and `LogLinear` answer, batch by batch, once they have given the energies."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Generic, NamedTuple

import numpy as np

from lightnson._base import checks
from lightnson._factor_graphs.arguments import Options
from lightnson._factor_graphs.compiled import Linked
from lightnson._factor_graphs.dispatch import Dispatcher
from lightnson._factor_graphs.kernels.flat import Flat, restricted
from lightnson._factor_graphs.ranking import rank
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .objective import B, Joined, at_labels
from .optimizers import FitReport

NOT_PROVED = "their labels could not be proved to be the most probable"
_TOO_WIDE = "their graphs are too wide for exact inference"


class Asked(NamedTuple):
    """Some checked examples, and what is known of each, as `Joined.allowed` takes it."""

    backend: Backend
    examples: Sequence[Any]
    known: Sequence[Array] | None = None


def _dispatcher(flat: Flat) -> Dispatcher:
    """Return a wide graph with the memory that `FactorGraph` would give it, but less time."""
    return Dispatcher(Linked(flat), None, Options("auto", thorough=False))


def _log_z(batch: Joined, flat: Flat) -> tuple[Array, bool]:
    """Return each example's log Z, and whether it is exact."""
    if batch.solver.exact:
        return -batch.by_example(batch.solver.summed(flat).terms), True
    found = _dispatcher(flat).marginals()
    return np.array([found.log_z]), found.exact


def _log_prob(batch: Joined, flat: Flat, allowed: Array) -> tuple[Array, bool]:
    """Return each example's log probability of the `allowed` states, and whether it is exact."""
    log_z, exact = _log_z(batch, flat)
    truth = batch.truth(allowed, np.ones(max(batch.indices) + 1), None)
    if truth.labels is not None:
        energies = batch.by_example(at_labels(flat, truth.labels, truth.importance).terms)
        return np.minimum(-energies - log_z, 0), exact
    flat = restricted(flat, allowed)
    if not batch.solver.exact and batch.impossible(flat):
        return np.array([-np.inf]), True
    given, exact_given = _log_z(batch, flat)
    return np.fmax(np.minimum(given - log_z, 0), -np.inf), exact and exact_given


@dataclass(frozen=True, eq=False)
class FittedModel(Generic[B]):
    """All that `fit` has learned. A subclass makes the batches, and gives them their energies."""

    _BATCH: ClassVar[int]  # variables that a thread takes at a time
    report: FitReport

    def pack(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return the model's header and arrays."""
        raise NotImplementedError

    def _batches(self, examples: Sequence[Any], indices: Iterable[int], size: int) -> Iterator[B]:
        """Group those of these examples that are not empty into about `size` variables."""
        raise NotImplementedError

    def _flat(self, backend: Backend, batch: B) -> Flat:
        """Return a batch's graph with its energies, or raise if they overflow."""
        raise NotImplementedError

    def _given(self, asked: Asked, batch: B) -> Flat:
        """Return that graph with only the states that agree with what is known."""
        flat = self._flat(asked.backend, batch)
        return restricted(flat, batch.allowed(asked.known)) if asked.known else flat

    def _wide_ones_alone(self, examples: Sequence[Any], size: int) -> Iterator[B]:
        """Yield the batches. One that is not solved exactly gives way to one for each example."""
        for batch in self._batches(examples, range(len(examples)), size):
            if batch.solver.exact or len(batch.indices) == 1:
                yield batch
            else:
                for i in batch.indices:
                    yield from self._batches(examples, [i], size)

    def _answer(
        self,
        asked: Asked,
        ask: Callable[[B, Flat], tuple[Sequence[Any], bool]],
        empty: Any,
        why: str,
        alone: bool = False,
    ) -> list[Any]:
        """Return an answer for each example, and warn once if some are approximate.

        Args:
            asked: The examples.
            ask: Returns a batch's answers, and whether they are exact.
            empty: The answer for an example with no variables.
            why: The reason that the warning gives.
            alone: Whether `ask` needs batches of one example.
        """
        answers = [empty] * len(asked.examples)
        inexact: list[int] = []

        def run(batch: B) -> None:
            with np.errstate(all="ignore"):  # overflow is noticed by its result
                found, exact = ask(batch, self._given(asked, batch))
            if not exact:
                inexact.extend(batch.indices)
            for i, answer in zip(batch.indices, found, strict=True):
                answers[i] = answer

        batches = self._wide_ones_alone(asked.examples, 1 if alone else self._BATCH)
        with threads.serial_blas(), threads.within(asked.backend.n_threads):
            asked.backend.map(run, batches)
        if inexact:
            checks.warn(f"{len(inexact)} of {len(answers)} answers are approximate: {why}")
        return answers

    def best_states(self, asked: Asked) -> list[Array]:
        """Return each example's states of least energy."""

        def ask(batch: B, flat: Flat) -> tuple[list[Array], bool]:
            if batch.solver.exact:
                return batch.split(batch.solver.best_labels(flat)), True
            found = _dispatcher(flat).map()
            return batch.split(found.labels), found.exact

        return self._answer(asked, ask, np.empty(0, np.int64), NOT_PROVED)

    def _ranked(
        self, asked: Asked, n: int, labels: Callable[[B], Array]
    ) -> list[list[tuple[Array, float]]]:
        """Return each example's n most probable labelings, with their log probabilities.

        `labels` returns each state's label, as `rank` takes them.
        """

        def ask(batch: B, flat: Flat) -> tuple[list[Any], bool]:
            found, proved = rank(flat, batch.solver, labels(batch), n)
            (log_z,), exact = _log_z(batch, flat)
            pairs = [(batch.split(y)[0], min(float(score - log_z), 0.0)) for y, score in found]
            return [pairs], proved and exact

        return self._answer(asked, ask, [(np.empty(0, np.int64), 0.0)], NOT_PROVED, alone=True)

    def marginals(self, asked: Asked, empty: Any) -> list[Any]:
        """Return the marginals of each example's variables, or `empty` if it has none."""

        def ask(batch: B, flat: Flat) -> tuple[list[Any], bool]:
            if batch.solver.exact:
                return batch.split_states(batch.solver.summed(flat).probabilities()), True
            found = _dispatcher(flat).marginals()
            return batch.split_states(found.probabilities), found.exact

        return self._answer(asked, ask, empty, _TOO_WIDE)

    def log_prob(self, asked: Asked, known: Sequence[Array]) -> Array:
        """Return each example's log probability of what is `known` of it."""

        def ask(batch: B, flat: Flat) -> tuple[Array, bool]:
            return _log_prob(batch, flat, batch.allowed(known))

        return np.array(self._answer(asked, ask, 0.0, _TOO_WIDE), np.float64)
