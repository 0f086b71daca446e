"""A fitted CRF: its answers to questions about checked examples."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from lightnson._base import checks
from lightnson._base.limits import ENERGY
from lightnson._discrete.graph import FactorGraph
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .batch import GraphBatch, make_batches
from .energies import Energies
from .examples import Example, Scheme
from .labels import UNKNOWN, UNSEEN
from .training import Fit

_BATCH = 2048  # variables that a thread takes at a time


def _graph(batch: GraphBatch, energies: Energies) -> FactorGraph:
    """Return a batch's factor graph: a factor for each variable, and then one for each edge."""
    unary = energies.unary
    tables = energies.tables
    shape = batch.examples[0].shape
    if len(shape) == 2 and len(batch.examples) == 1:
        graph = FactorGraph.grid(unary.reshape(*shape, -1))
    else:
        graph = FactorGraph(np.full(len(unary), batch.n_classes))
        graph.add_factors(np.arange(len(unary))[:, None], unary)
    graph.add_factors(batch.edges, tables[0] if len(tables) == 1 else tables[batch.table])
    return graph


class CrfModel(NamedTuple):
    """All that `fit` has learned."""

    scheme: Scheme
    classes: Array
    shared: bool
    fit: Fit

    def _batches(self, examples: Sequence[Example]) -> Iterator[GraphBatch]:
        """Yield forests in batches, and examples with loops alone."""
        k = len(self.classes)
        hidden = self.fit.network.encoder.layer_widths
        for batch in make_batches(examples, range(len(examples)), _BATCH, k, self.shared, hidden):
            if not batch.loopy or len(batch.indices) == 1:
                yield batch
            else:
                for i in batch.indices:
                    yield from make_batches(examples, [i], 1, k, self.shared)

    def _answer(
        self,
        backend: Backend,
        examples: Sequence[Example],
        empty: Array,
        ask: Callable[[GraphBatch, Energies], tuple[Sequence[Any], bool]],
        approximation: str,
    ) -> list[Any]:
        """Return an answer for each example, and warn once if some are approximate.

        `ask` returns a batch's answers, and whether they are exact. An example with no variables
        has the answer `empty`. `approximation` is the reason that the warning gives.
        """
        answers = [empty] * len(examples)
        inexact: list[int] = []

        def run(batch: GraphBatch) -> None:
            with np.errstate(all="ignore"):
                energies = self.fit.network.energies(backend, batch)
            parts = energies.unary, energies.tables
            if not all(abs(part).max(initial=0) <= ENERGY for part in parts):
                raise ValueError(
                    f"the energies overflow among X{batch.indices[:8]}: its features are too "
                    "large for the model's weights"
                )
            found, exact = ask(batch, energies)
            if not exact:
                inexact.extend(batch.indices)
            for i, answer in zip(batch.indices, found, strict=True):
                answers[i] = answer

        with threads.serial_blas():
            backend.map(run, self._batches(examples))
        if inexact:
            checks.warn(
                f"{len(inexact)} of {len(examples)} answers are approximate: {approximation}"
            )
        return answers

    def predict(
        self, backend: Backend, examples: Sequence[Example], evidence: Sequence[Array] | None
    ) -> list[Array]:
        """Return each example's most probable labels, as codes."""

        def ask(batch: GraphBatch, energies: Energies) -> tuple[list[Array], bool]:
            found = _graph(batch, energies).map(batch.join(evidence) if evidence else None)
            return batch.split(found.labels.ravel()), found.exact

        why = "their labels could not be proved to be the most probable"
        return self._answer(backend, examples, np.empty(0, np.int64), ask, why)

    def marginals(
        self, backend: Backend, examples: Sequence[Example], evidence: Sequence[Array] | None
    ) -> list[Array]:
        """Return p(y_v = class | x, evidence) for each variable v of each example."""

        def ask(batch: GraphBatch, energies: Energies) -> tuple[list[Array], bool]:
            found = _graph(batch, energies).marginals(batch.join(evidence) if evidence else None)
            return batch.split(found.variables.reshape(energies.unary.shape)), found.exact

        why = "their graphs are too wide, so they come from loopy belief propagation"
        return self._answer(backend, examples, np.empty((0, len(self.classes))), ask, why)

    def log_prob(
        self, backend: Backend, examples: Sequence[Example], codes: Sequence[Array]
    ) -> Array:
        """Return each example's log probability, with its unknown labels summed out."""
        # A label that fit never saw is summed out for now, and makes the result -inf at the end.
        seen = [np.maximum(labels, UNKNOWN) for labels in codes]

        def ask(batch: GraphBatch, energies: Energies) -> tuple[Array, bool]:
            labels = batch.join(seen)
            if not batch.loopy:
                terms = batch.loss(labels, energies.unary, energies.tables, soft=True).terms
                return -np.add.reduceat(terms, batch.first[:-1]), True
            graph = _graph(batch, energies)
            given = graph.marginals(labels)
            free = graph.marginals()
            return [given.log_z - free.log_z], given.exact and free.exact

        why = "their graphs are too wide, so log Z is the Bethe approximation"
        result = np.array(self._answer(backend, examples, 0.0, ask, why), np.float64)
        return np.where([(labels == UNSEEN).any() for labels in codes], -math.inf, result)

    def factor_graph(self, backend: Backend, example: Example) -> FactorGraph:
        """Return an example's graph."""
        for batch in self._batches([example]):
            return _graph(batch, self.fit.network.energies(backend, batch))
        return FactorGraph([])
