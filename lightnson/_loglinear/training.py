"""Fit the weights and springs of a log-linear model."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from lightnson._factor_graphs.states import allowed_states
from lightnson._learning import optimizers
from lightnson._learning.loss import Truth
from lightnson._learning.objective import Goal, Objective
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from . import curvature
from .batch import make_batches
from .costs import Costs
from .graph import FeatureGraph
from .model import LinearModel
from .weights import find_roles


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
    make = partial(make_batches, graphs)
    batches, use_lbfgs = optimizers.choose_batches(make, order, goal.soft, rng)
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
