"""A fitted log-linear model: its answers to questions about checked graphs, and what is saved."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lightnson._base.limits import ENERGY
from lightnson._factor_graphs.kernels.flat import Flat
from lightnson._factor_graphs.states import allowed_states, clamped
from lightnson._files.archive import checked_arrays
from lightnson._files.records import parse, require, scores
from lightnson._learning import answers, optimizers
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .batch import FeatureBatch, make_batches
from .graph import FeatureGraph
from .weights import Role

_Ask: TypeAlias = Callable[[FeatureBatch, Flat], tuple[Sequence[Any], bool]]


class LinearModel(NamedTuple):
    """All that `fit` has learned."""

    roles: dict[str, Role]
    found: optimizers.Found
    soft: bool  # False for the margin
    approximation: str | None

    def _answer(
        self,
        backend: Backend,
        graphs: Sequence[FeatureGraph],
        evidence: Sequence[Array] | None,
        empty: Any,
        ask: _Ask,
        why: str,
        size: int = optimizers.LBFGS_BATCH,
    ) -> list[Any]:
        """Return an answer for each graph, given its evidence. One with no variables is `empty`."""

        def run(batch: FeatureBatch) -> tuple[Sequence[Any], bool]:
            flat = batch.with_weights(self.found.weights)
            largest = abs(flat.values).max(initial=0, where=flat.values != batch.flat.values)
            if not (abs(flat.unary).max() <= ENERGY and largest <= ENERGY):
                raise ValueError(f"the energies overflow among X{batch.indices[:8]}")
            if evidence:
                flat = clamped(flat, batch.join(evidence))
            return ask(batch, flat)

        batches = make_batches(graphs, range(len(graphs)), size)
        batches = answers.wide_ones_alone(batches, lambda i: FeatureBatch([i], graphs))
        return answers.ask_all(backend, batches, [empty] * len(graphs), run, why)

    def best_labels(
        self, backend: Backend, graphs: Sequence[FeatureGraph], evidence: Sequence[Array] | None
    ) -> list[Array]:
        """Return each graph's states of least energy."""

        def ask(batch: FeatureBatch, flat: Flat) -> tuple[list[Array], bool]:
            labels, exact = answers.best_labels(batch, flat)
            return batch.split(labels), exact

        empty = np.empty(0, np.int64)
        return self._answer(backend, graphs, evidence, empty, ask, answers.NOT_PROVED)

    def ranked(
        self,
        backend: Backend,
        graphs: Sequence[FeatureGraph],
        evidence: Sequence[Array] | None,
        n: int,
        latent: Array,
    ) -> list[list[tuple[Array, float]]]:
        """Return each graph's n most probable labelings, with the `latent` variables summed out."""

        def ask(batch: FeatureBatch, flat: Flat) -> tuple[list[Any], bool]:
            summed = np.isin(np.arange(batch.n_variables), latent)
            sizes = np.diff(flat.first_state)
            states = np.arange(len(flat.unary)) - np.repeat(flat.first_state[:-1], sizes)
            pairs, exact = answers.ranked(batch, flat, states * np.repeat(~summed, sizes), n)
            return [[(np.where(summed, -1, labels), p) for labels, p in pairs]], exact

        empty = [(np.empty(0, np.int64), 0.0)]
        return self._answer(backend, graphs, evidence, empty, ask, answers.NOT_PROVED, size=1)

    def marginals(
        self, backend: Backend, graphs: Sequence[FeatureGraph], evidence: Sequence[Array] | None
    ) -> list[list[Array]]:
        """Return p(state | evidence) for each variable of each graph."""

        def ask(batch: FeatureBatch, flat: Flat) -> tuple[list[Any], bool]:
            probabilities, exact = answers.marginals(batch, flat)
            return batch.split_states(probabilities), exact

        return self._answer(backend, graphs, evidence, [], ask, answers.TOO_WIDE)

    def log_prob(
        self, backend: Backend, graphs: Sequence[FeatureGraph], labels: Sequence[Array]
    ) -> Array:
        """Return each graph's log probability of its known states."""

        def ask(batch: FeatureBatch, flat: Flat) -> tuple[Array, bool]:
            allowed = allowed_states(batch.join(labels), flat.first_state)
            return answers.log_prob(batch, flat, allowed)

        return np.array(self._answer(backend, graphs, None, 0.0, ask, answers.TOO_WIDE))

    def pack(self) -> tuple[dict[str, Any], dict[str, Array]]:
        """Return the model's header and arrays."""
        weights, objective, history = self.found
        header = {"roles": self.roles, "soft": self.soft, "approximation": self.approximation}
        arrays = {f"weights{i}": weights[name] for i, name in enumerate(self.roles)}
        return header | {"objective": objective, "history": history}, arrays

    @classmethod
    def unpack(cls, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> "LinearModel":
        """Undo `pack`, and check all that the kernels rely on."""
        roles = parse(dict[str, Role], header, "roles")
        shapes = {f"weights{i}": role.shape for i, role in enumerate(roles.values())}
        checked = checked_arrays(arrays, shapes, np.float64)
        weights = {name: checked[key] for name, key in zip(roles, shapes, strict=True)}
        for name, role in roles.items():
            require(np.abs(weights[name]).max(initial=0) <= ENERGY, "its weights are too large")
            require(not role.is_spring or (weights[name][1] >= 0).all(), "a stiffness is negative")
        found = optimizers.Found(weights, float(header["objective"]), scores(header["history"]))
        approximation = header["approximation"] and str(header["approximation"])
        return cls(roles, found, parse(bool, header, "soft"), approximation)
