"""Fit the weights and springs of a log-linear model."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from . import optimizers, preconditioning
from .loglinear_costs import Costs
from .loglinear_graph import Factors, FeatureGraph, Role, find_roles
from .loglinear_model import FeatureBatch, LinearModel, make_batches
from .objective import Goal, Objective, Truth
from .preconditioning import UNEXPLAINED_VARIANCE, Gram, Preconditioner

_MOST_WHITENED = 256  # features; each batch costs their square
_LEAST_VARIANCE = 0.25  # of a spring's displacement at the start, in squared steps of its grid
_LOG_LIMIT = 40.0  # on a stiffness's change, so that a long trial step stays finite


class SpringPreconditioner(Preconditioner):
    """The offsets, and the logarithms of the stiffnesses. Only the stiffnesses are penalised.

    They begin as those of a Gaussian with this mean and variance, times `energy`.
    """

    steps = 0.0
    penalised = np.array([[0.0], [1.0]])

    def __init__(self, mean: Array, variance: Array, unit: float, energy: float) -> None:
        super().__init__(np.zeros((2, len(mean))))
        self._mean = mean
        self._stiffness = 0.5 * energy / variance
        self._scale = unit * np.array([np.sqrt(variance), np.ones(len(mean))])

    def weights(self, coordinates: Array) -> Array:
        shift, growth = self._scale * coordinates
        factor = np.exp(np.clip(growth, -_LOG_LIMIT, _LOG_LIMIT))
        return np.array([self._mean + shift, self._stiffness * factor])

    def pull_back(self, coordinates: Array, gradient: Array) -> Array:
        slopes = self.weights(coordinates)
        slopes[0] = 1
        return self._scale * slopes * gradient


def _for_spring(
    uses: Sequence[tuple[Factors, Array]], role: Role, curvature: float, energy: float
) -> SpringPreconditioner:
    """Start from the displacements that are known, given each use with its batch's labels."""
    gaps, sizes = [], []
    for block, labels in uses:
        ends = labels[block.scopes]
        places = np.array(np.unravel_index(ends[(ends >= 0).all(axis=1)], block.features.shape))
        gaps.append((places[..., 1] - places[..., 0]).T)
        sizes.append(np.broadcast_to(block.features.shape, gaps[-1].shape))
    gap, size = np.concatenate(gaps).astype(float), np.concatenate(sizes)
    count = sum(len(block.scopes) for block, _ in uses)
    unit = np.sqrt(curvature / count)
    if not len(gap):
        reach = np.array(uses[0][0].features.shape) / 4
        return SpringPreconditioner(np.zeros(role.size), reach**2, unit, energy)
    mean = gap.mean(axis=0)
    for axis in role.cyclic:
        turn = np.angle(np.exp(2j * np.pi * gap[:, axis] / size[:, axis]).mean()) / (2 * np.pi)
        mean[axis] = turn * size[:, axis].mean()
        gap[:, axis] -= size[:, axis] * np.rint((gap[:, axis] - mean[axis]) / size[:, axis])
    return SpringPreconditioner(
        mean, np.square(gap - mean).mean(axis=0) + _LEAST_VARIANCE, unit, energy
    )


def _deviations(blocks: Iterable[Factors]) -> Iterator[Array]:
    """Yield rows whose products add up to the covariances of the features within each factor."""
    for block in blocks:
        features = block.features
        centred = features - features.mean(axis=1, keepdims=True, dtype=np.float64)
        centred *= np.sqrt(len(block.scopes) / len(features) / features.shape[1])
        yield centred.reshape(-1, features.shape[2])


def _for_features(
    blocks: Sequence[Factors], size: int, curvature: float, goal: Goal
) -> Preconditioner:
    one = np.ones(1)
    if size <= _MOST_WHITENED and not goal.l1:
        matrix = UNEXPLAINED_VARIANCE * sum(rows.T @ rows for rows in _deviations(blocks))
        return preconditioning.whitened(Gram(np.array([matrix]), one, curvature), goal.l2)
    diagonal = sum(np.square(rows).sum(axis=0) for rows in _deviations(blocks))
    diagonal = UNEXPLAINED_VARIANCE * np.reshape(diagonal, (1, size, 1))
    return preconditioning.selected(Gram(diagonal, one, curvature), goal.l2, diagonal > 0)


def _preconditioners(
    batches: Sequence[FeatureBatch],
    labels: Sequence[Array],
    roles: Mapping[str, Role],
    goal: Goal,
    energy: float,
) -> dict[str, Preconditioner]:
    """Return each name's coordinates, given all the labels and the energies' likely size."""
    uses: dict[str, list[tuple[Factors, Array]]] = {name: [] for name in roles}
    for batch in batches:
        own = batch.join(labels)
        for block in batch.blocks:
            uses[block.name].append((block, own))
    # A standardised feature's curvature, at which its weight needs about no rescaling.
    curvature = UNEXPLAINED_VARIANCE * sum(batch.n_variables for batch in batches)
    in_units = goal._replace(l2=goal.l2 * energy)
    return {
        name: _for_spring(uses[name], role, curvature, energy)
        if role.is_spring
        else _for_features(
            [block for block, _ in uses[name]], role.size, curvature * energy**2, in_units
        )
        for name, role in roles.items()
    }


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
        allowed = batch.allowed(labels)
        rows = (costs.against(labels[i], graphs[i]._n_states) for i in batch.indices)
        truths.append(batch.truth(allowed, weights, None if goal.soft else np.concatenate([*rows])))
    objective = Objective(
        backend,
        lambda point, i, _: batches[i].gradient(point, truths[i]),
        [truth.importance.sum() for truth in truths],
        _preconditioners(batches, labels, roles, goal, _typical_cost(truths)),
        goal,
    )
    latent = any(truth.labels is None for truth in truths)
    pace = None if use_lbfgs else optimizers.Pace(most_epochs=3000)
    found, report = optimizers.minimise(objective, batches, latent, pace, rng, advance)
    return LinearModel(report, roles, found)
