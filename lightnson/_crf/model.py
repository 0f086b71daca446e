"""A fitted CRF: its answers to questions about checked examples."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lightnson._base.limits import ENERGY
from lightnson._factor_graphs.graph import FactorGraph
from lightnson._factor_graphs.kernels.flat import Flat
from lightnson._factor_graphs.states import restricted
from lightnson._learning import answers
from lightnson._learning.ranking import rank
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .batch import GraphBatch, States, make_batches
from .examples import Example, Scheme
from .training import Fit

_BATCH = 2048  # variables that a thread takes at a time

_Ask: TypeAlias = Callable[[GraphBatch, Flat], tuple[Sequence[Any], bool]]


class Asked(NamedTuple):
    """Some examples, and what is known of them."""

    backend: Backend
    examples: Sequence[Example]
    allowed: Sequence[Array] | None = None  # for each, the classes (V, K) that agree with that


class CrfModel(NamedTuple):
    """All that `fit` has learned."""

    scheme: Scheme
    classes: Array
    states: States
    fit: Fit

    def _flat(self, backend: Backend, batch: GraphBatch) -> Flat:
        with np.errstate(all="ignore"):
            unary, tables, *_ = self.fit.network.energies(backend, batch)
        if not all(abs(part).max(initial=0) <= ENERGY for part in (unary, tables)):
            raise ValueError(
                f"the energies overflow among X{batch.indices[:8]}: its features are too "
                "large for the model's weights"
            )
        return batch.with_energies(unary, tables)

    def _answer(
        self, asked: Asked, empty: Any, ask: _Ask, why: str, size: int = _BATCH
    ) -> list[Any]:
        """Return an answer for each example, given its evidence; `empty` without variables."""
        backend, examples, allowed = asked
        hidden = self.fit.network.encoder.layer_widths
        batches = make_batches(examples, range(len(examples)), size, self.states, hidden)
        has_rules = len(self.states.forbidden) > 0
        may_be_impossible = has_rules and (allowed or not self.states.always_feasible)

        def run(batch: GraphBatch) -> tuple[Sequence[Any], bool]:
            flat = self._flat(backend, batch)
            if allowed:
                flat = restricted(flat, batch.allowed(allowed))
            if may_be_impossible:
                for i in np.compress(answers.impossible(batch, flat), batch.indices):
                    given = f" with evidence[{i}]" if allowed else ""
                    raise ValueError(
                        f"X[{i}]{given} has no labeling that avoids the forbidden pairs"
                    )
            return ask(batch, flat)

        batches = answers.wide_ones_alone(batches, lambda i: GraphBatch([i], examples, self.states))
        return answers.ask_all(backend, batches, [empty] * len(examples), run, why)

    def _classes(self, batch: GraphBatch) -> Array:
        """Return each state's class, placed like `Flat.unary`."""
        return np.tile(np.arange(self.states.size) // self.states.n_latent, batch.n_variables)

    def predict(self, asked: Asked) -> list[Array]:
        """Return each example's most probable labels, as codes."""

        def of_states(batch: GraphBatch, flat: Flat) -> tuple[list[Array], bool]:
            labels, exact = answers.best_labels(batch, flat)
            return batch.split(labels // self.states.n_latent), exact

        def of_classes(batch: GraphBatch, flat: Flat) -> tuple[list[Array], bool]:
            ((labels, _),), exact = rank(flat, batch.solver, self._classes(batch), 1)
            return batch.split(labels), exact

        empty = np.empty(0, np.int64)
        if self.states.n_latent > 1 and self.fit.soft:
            return self._answer(asked, empty, of_classes, answers.NOT_PROVED, size=1)
        return self._answer(asked, empty, of_states, answers.NOT_PROVED)

    def best(self, asked: Asked, n: int) -> list[list[tuple[Array, float]]]:
        """Return each example's n most probable labelings as codes, with log probabilities."""

        def ask(batch: GraphBatch, flat: Flat) -> tuple[list[Any], bool]:
            pairs, exact = answers.ranked(batch, flat, self._classes(batch), n)
            return [[(batch.split(labels)[0], p) for labels, p in pairs]], exact

        return self._answer(asked, [(np.empty(0, np.int64), 0.0)], ask, answers.NOT_PROVED, size=1)

    def marginals(self, asked: Asked) -> list[Array]:
        """Return p(y_v = class | x, evidence) for each variable v of each example."""

        def ask(batch: GraphBatch, flat: Flat) -> tuple[list[Array], bool]:
            probabilities, exact = answers.marginals(batch, flat)
            by_class = probabilities.reshape(batch.n_variables, len(self.classes), -1).sum(axis=2)
            return batch.split(by_class), exact

        return self._answer(asked, np.empty((0, len(self.classes))), ask, answers.TOO_WIDE)

    def log_prob(self, asked: Asked) -> Array:
        """Return each example's log probability of what is known of it."""
        assert asked.allowed is not None
        # A label that fit never saw is summed out for now, and makes the result -inf at the end.
        unseen = [~classes.any(axis=1, keepdims=True) for classes in asked.allowed]
        allowed = [classes | extra for classes, extra in zip(asked.allowed, unseen, strict=True)]

        def ask(batch: GraphBatch, flat: Flat) -> tuple[Array, bool]:
            return answers.log_prob(batch, flat, batch.allowed(allowed))

        result = self._answer(asked._replace(allowed=None), 0.0, ask, answers.TOO_WIDE)
        return np.where([extra.any() for extra in unseen], -np.inf, np.array(result, np.float64))

    def readable_weights(self) -> tuple[Array | None, Array, Array, Array]:
        """Return the energies of the features, the intercept, the edges and the edge features."""
        network = self.fit.network
        size = self.states.size
        unary = network.weights["unary"]
        width = network.encoder.width if network.encoder.layer_widths else self.scheme.n_features
        pairwise = network.weights["pairwise"]
        pairwise = pairwise.reshape(*pairwise.shape[:2], size, size)
        tables = pairwise[:, 0] + self.states.barriers()
        parts = [unary[:, :width], unary[:, width:].sum(axis=1), tables, pairwise[:, 1:]]
        parts = [part[0] if self.states.shared else part for part in parts]
        for part in parts:  # some are views of the model's own
            part.flags.writeable = False
        return None if network.encoder.layer_widths else parts[0], parts[1], parts[2], parts[3]

    def factor_graph(self, backend: Backend, example: Example) -> FactorGraph:
        """Return an example's graph: a factor for each variable, and then one for each edge."""
        if not example.size:
            return FactorGraph([])
        (batch,) = make_batches([example], [0], 1, self.states)
        flat = self._flat(backend, batch)
        size = self.states.size
        if len(example.shape) == 2:
            graph = FactorGraph.grid(flat.unary.reshape(*example.shape, size))
        else:
            graph = FactorGraph(np.full(example.size, size))
            graph.add_factors(np.arange(example.size)[:, None], flat.unary.reshape(-1, size))
        tables = flat.values.reshape(-1, size, size)
        graph.add_factors(batch.edges, tables[0] if len(tables) == 1 else tables[batch.table])
        return graph
