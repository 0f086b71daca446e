"""A fitted log-linear model: its training, its answers, and how it is saved."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from lightnson._base.limits import ENERGY
from lightnson._discrete.states import allowed_states, clamped
from lightnson._files.archive import checked_arrays
from lightnson._files.records import parse, require, scores
from lightnson._learning import answers, optimizers
from lightnson._learning.loss import Truth
from lightnson._learning.objective import Goal, Objective
from lightnson.backends.arrays import Array
from lightnson.backends.discrete.flat import Flat
from lightnson.backends.protocol import Backend

from . import curvature
from .batch import FeatureBatch, make_batches
from .costs import Costs
from .graph import FeatureGraph
from .weights import Role, find_roles

_Ask: TypeAlias = Callable[[FeatureBatch, Flat], tuple[Sequence[Any], bool]]


class LinearModel(NamedTuple):
    """All that `fit` has learned."""

    roles: dict[str, Role]
    found: optimizers.Found
    soft: bool  # False for the margin
    approximation: str | None

    def answer(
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


def _batches(
    graphs: Sequence[FeatureGraph], order: Array, soft: bool, rng: "np.random.Generator"
) -> tuple[list[FeatureBatch], bool]:
    """Return the batches, and whether they are for L-BFGS. That needs an exact likelihood."""
    if soft:
        exact = optimizers.all_exact(make_batches(graphs, order, optimizers.LBFGS_BATCH))
        if exact is not None:
            return exact, True
    return list(make_batches(graphs, rng.permutation(order), optimizers.ADAM_BATCH)), False


def _typical_cost(truths: Sequence[Truth]) -> float:
    """Return the size of a wrong state's cost, which is that of the energies after the margin."""
    costs = [np.abs(truth.costs[truth.costs != 0]) for truth in truths if truth.costs is not None]
    count = sum(map(len, costs))
    return float(sum(part.sum() for part in costs) / count) if count else 1.0


def train(
    backend: Backend,
    graphs: Sequence[FeatureGraph],
    labels: Sequence[Array],
    weights: Array,
    goal: Goal,
    costs: Costs,
    rng: "np.random.Generator",
    advance: Callable[[float], object],
) -> LinearModel:
    """Fit the weights, telling `advance` of each further share of the work."""
    order = np.flatnonzero(weights)
    roles = find_roles([graphs[i] for i in order.tolist()], None)
    batches, use_lbfgs = _batches(graphs, order, goal.soft, rng)
    truths = []
    for batch in batches:
        allowed = allowed_states(batch.join(labels), batch.flat.first_state)
        rows = (costs.against(labels[i], graphs[i]._n_states) for i in batch.indices)
        truths.append(batch.truth(allowed, weights, None if goal.soft else np.concatenate([*rows])))
    objective = Objective(
        backend,
        lambda point, i, _: batches[i].gradient(point, truths[i]),
        [truth.importance.sum() for truth in truths],
        curvature.choose(batches, labels, roles, goal, _typical_cost(truths)),
        goal,
    )
    latent = any(truth.labels is None for truth in truths)
    point = objective.jittered(rng) if latent else objective.start
    if use_lbfgs:
        found = optimizers.lbfgs(objective, point, advance)
    else:
        found = optimizers.adam(objective, point, advance, rng, optimizers.Pace(most_epochs=3000))
    return LinearModel(roles, found, goal.soft, optimizers.approximation(batches, goal.soft))
