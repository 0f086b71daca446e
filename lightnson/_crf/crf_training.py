"""Fit a CRF's weights: all together, or the variables' first and then the edges'."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from lightnson._base.limits import refuse_large
from lightnson._factor_graphs.kernels.flat import restricted
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend
from lightnson.nn._layers import DenseLayers, Masks

from . import optimizers, preconditioning
from .crf_energies import Design, GraphBatch, Network, States, has_loop, make_batches
from .crf_examples import Example, Scheme
from .objective import Goal, Gradients, Objective, Truth, Weights, add_gradient
from .optimizers import FitReport, memory_for
from .preconditioning import UNEXPLAINED_VARIANCE, Gram, Preconditioner

_PRIOR_ROWS = 10  # that every feature is taken to be in, beside its own

_PAIRWISE_PACE = optimizers.Pace(500, 0.05)  # where only the few pairwise weights are fitted
_CONSTANT_VARIANCE = 1e-24  # times its squared mean: a feature with less varies only by rounding
# On larger graphs with loops, the likelihood leaves the variables' own energies so weak that
# the most probable labeling is all one class.
_MOST_JOINT_VARIABLES = 64
_PIECEWISE = "piecewise: the variables alone, and then the edges"
# About how many copies of all the weights training holds, and further ones of those it searches.
_COPIES = 4
_SEARCH_COPIES = 8


def _squared(rows: Array) -> Array:
    return rows * rows


def _present(rows: Array) -> Array:
    return rows != 0


def _stored(rows: Array) -> Array:
    """Return `_present`, but with the zeros that a sparse matrix holds, as CRFsuite counts them."""
    if isinstance(rows, np.ndarray):
        return _present(rows)
    return type(rows)((np.ones(rows.nnz), rows.indices, rows.indptr), rows.shape)


def _sums(
    designs: Sequence[Design],
    shape: tuple[int, ...],
    change: Callable[[Array], Array],
    marks: Sequence[Array] | None = None,
) -> Array:
    """Add up the changed features over all rows, or over those in each column of `marks`."""
    marks = marks or [np.ones((design.size, 1)) for design in designs]
    total = np.zeros((*shape[:2], marks[0].shape[1]))
    for design, own in zip(designs, marks, strict=True):
        add_gradient(design.backward(own.astype(float), shape[1], change), total)
    return total


def _choose(
    designs: Sequence[Design],
    shape: tuple[int, ...],
    counts: Array,
    curvature: float,
    goal: Goal,
    kept: Array | None = None,
) -> Preconditioner:
    """Return coordinates for weights of this shape, or for those that are `kept`."""
    n_groups, width, n_outputs = shape
    variance = UNEXPLAINED_VARIANCE / n_outputs
    if kept is None and not goal.l1 and n_groups * width**2 <= preconditioning.MOST_GRAM_CELLS:
        matrix = sum((design.gram(width) for design in designs), np.zeros((n_groups, 1, 1)))
        return preconditioning.whitened(Gram(variance * matrix, counts, curvature), goal.l2)
    diagonal = _sums(designs, shape, _squared)
    n_rows = sum(design.size for design in designs) / n_groups
    frequencies = (_sums(designs, shape, _present) + _PRIOR_ROWS) / (n_rows + _PRIOR_ROWS)
    gram = Gram(variance * diagonal, counts, curvature, frequencies)
    if kept is None and not goal.l1 and diagonal.all():
        return preconditioning.scaled(gram, goal.l2)
    return preconditioning.selected(
        gram, goal.l2, np.broadcast_to(diagonal > 0, shape) if kept is None else kept
    )


def _known(batch: GraphBatch, truth: Truth) -> Array:
    """Return the allowed states (N, S) of the variables of which anything is known."""
    allowed = truth.allowed.reshape(batch.n_variables, -1)
    return allowed & ~allowed.all(axis=1, keepdims=True)


def _curvature(batches: Sequence[GraphBatch]) -> float:
    """Return a standardised feature's curvature, at which its weight needs about no rescaling."""
    n_variables = sum(batch.n_variables for batch in batches)
    return n_variables * UNEXPLAINED_VARIANCE / batches[0].states.size


def _for_unary(
    batches: Sequence[GraphBatch],
    truths: Sequence[Truth],
    shape: tuple[int, ...],
    goal: Goal,
    all_pairs: bool,
) -> Preconditioner:
    """Return the coordinates of a linear model's unary weights.

    Without `all_pairs`, a feature has weights only for the classes with which it occurs; or for
    all, if it occurs with no known label.
    """
    designs = [batch.features for batch in batches]
    known = list(map(_known, batches, truths))
    counts = sum(part.sum(axis=0) for part in known)
    kept = None
    if not all_pairs:
        counts = np.ones(shape[2])  # a rare class is not rare among the rows of its own features
        kept = _sums(designs, shape, _stored, known) > 0
        used = _sums(designs, shape, _present) > 0
        kept |= used & ~kept.any(axis=2, keepdims=True)
    return _choose(designs, shape, counts, _curvature(batches), goal, kept)


def _pair_counts(batches: Sequence[GraphBatch], truths: Sequence[Truth]) -> Array:
    """Return how often each group's edges are known to have each pair of states, (groups, S, S)."""
    n_groups = batches[0].edge_features.n_groups
    size = batches[0].states.size
    counts = np.zeros((n_groups, size, size))
    for batch, truth in zip(batches, truths, strict=True):
        ends = _known(batch, truth)[batch.edges].reshape(-1, n_groups, 2, size).astype(np.float32)
        counts += ends[:, :, 0].transpose(1, 2, 0) @ ends[:, :, 1].transpose(1, 0, 2)
    return counts


def _for_pairwise(
    batches: Sequence[GraphBatch], counts: Array, shape: tuple[int, ...], goal: Goal
) -> Preconditioner:
    """Return the coordinates of the pairwise weights, given their `_pair_counts`."""
    designs = [batch.edge_features for batch in batches]
    return _choose(designs, shape, counts.sum(axis=0).ravel(), _curvature(batches), goal)


class CrfSettings(NamedTuple):
    """The estimator's arguments that concern training, checked."""

    goal: Goal
    hidden: tuple[int, ...]
    piecewise: bool | None  # None lets the graphs decide
    intercept: bool
    all_pairs: bool


class Labelled(NamedTuple):
    """The training examples."""

    examples: Sequence[Example]
    allowed: Sequence[Array]  # for each, the classes (V, K) that agree with its labels
    weights: Array
    states: States


def refuse_oversized(scheme: Scheme, states: States, settings: CrfSettings) -> None:
    """Raise if the optimizer's copies of the weights would not fit in memory."""
    widths = np.array([scheme.n_features, *settings.hidden], float)
    edges_per_variable = 2.0  # as on a grid
    groups = 1 if states.shared else np.prod(scheme.shape or ())
    unary = groups * widths[-1] * states.size
    others = groups * edges_per_variable * (1 + (scheme.n_edge_features or 0)) * states.size**2
    others += widths[:-1] @ widths[1:]
    searched = others + (unary if settings.all_pairs or settings.hidden else 0)
    past = 0 if settings.hidden or not settings.goal.soft else 2 * memory_for(searched)
    what = f"training with {states.n_classes} classes and {scheme.n_features} features"
    refuse_large(what, _COPIES * (unary + others) + (_SEARCH_COPIES + past) * searched)


def _scaling(batches: Sequence[GraphBatch]) -> Array:
    """Return the features' means and standard deviations, (2, F).

    A constant feature has its own size as its scale, or 1 if that is more.
    """
    n = 0
    sums = 0
    for batch in batches:
        rows = batch.features.dense()
        n += len(rows)
        sums += rows.sum(axis=0)
    mean = sums / n
    variance = sum(np.square(batch.features.dense() - mean).sum(axis=0) for batch in batches) / n
    varies = variance > _CONSTANT_VARIANCE * mean**2
    return np.array([mean, np.where(varies, np.sqrt(variance), np.maximum(abs(mean), 1))])


def _start(
    batches: Sequence[GraphBatch], settings: CrfSettings, rng: "np.random.Generator"
) -> Network:
    """Return a network with a random encoder, whose energies are all 0."""
    features = batches[0].features
    edge_features = batches[0].edge_features
    size = batches[0].states.size
    encoder = DenseLayers(features.width, tuple(settings.hidden))
    weights = encoder.initial_weights(rng)
    weights["unary"] = np.zeros((features.n_groups, encoder.width + settings.intercept, size))
    weights["pairwise"] = np.zeros((edge_features.n_groups, edge_features.width, size * size))
    return Network(weights, _scaling(batches) if settings.hidden else np.empty((2, 0)))


def _truth(batch: GraphBatch, data: Labelled, soft: bool) -> Truth:
    """Return what is known of a batch. For the margin, each wrong label costs 1."""
    allowed = batch.allowed(data.allowed)
    if len(data.states.forbidden):
        tables = np.zeros((batch.table.max(initial=0) + 1, data.states.size**2))
        flat = restricted(batch.with_energies(np.zeros(len(allowed)), tables), allowed)
        for i in batch.impossible(flat):
            raise ValueError(f"y[{i}] has no labeling that avoids the forbidden pairs")
    return batch.truth(allowed, data.weights, None if soft else ~allowed)


def _solve(
    backend: Backend,
    data: Labelled,
    settings: CrfSettings,
    rng: "np.random.Generator",
    advance: Callable[[float], object],
    frozen: Network | None = None,
) -> tuple[Network, FitReport]:
    """Fit all the weights; or only the pairwise ones, beside a `frozen` network's others."""
    goal = settings.goal
    make = partial(make_batches, data.examples, states=data.states, hidden=settings.hidden)
    smooth = goal.soft and not settings.hidden
    batches, use_lbfgs = optimizers.choose_batches(make, np.flatnonzero(data.weights), smooth, rng)
    truths = [_truth(batch, data, goal.soft) for batch in batches]
    start = _start(batches, settings, rng)
    counts = _pair_counts(batches, truths)
    searched = {} if frozen else {name: Preconditioner(w) for name, w in start.weights.items()}
    shape = start.weights["pairwise"].shape
    searched["pairwise"] = _for_pairwise(batches, counts, shape, goal)
    # After an MLP, the unary weights multiply features that change as it learns.
    if not settings.hidden and not frozen:
        shape = start.weights["unary"].shape
        searched["unary"] = _for_unary(batches, truths, shape, goal, settings.all_pairs)
    start = frozen or start
    for batch in batches if not settings.hidden else ():
        batch.features.compile()

    def network(weights: Weights) -> Network:
        return start._replace(weights={**start.weights, **weights})

    def loss(weights: Weights, i: int, dropout: Masks | None) -> tuple[float, Gradients]:
        return network(weights).gradient(backend, batches[i], truths[i], dropout)

    objective = Objective(backend, loss, [t.importance.sum() for t in truths], searched, goal)
    has_edges = any(len(batch.edges) for batch in batches)
    latent = data.states.n_latent > 1 or (has_edges and not counts.any(axis=(1, 2)).all())
    pace = _PAIRWISE_PACE if frozen else optimizers.Pace()
    if settings.hidden and not frozen:
        most_variables = max(batch.n_variables for batch in batches)
        pace = pace._replace(n_masked=most_variables * start.encoder.n_masked)
    weights, report = optimizers.minimise(
        objective, batches, latent, None if use_lbfgs else pace, rng, advance
    )
    kept = [w for name, w in start.weights.items() if name not in searched]
    penalty = sum(goal.l1 * np.abs(w).sum() + goal.l2 / 2 * np.vdot(w, w) for w in kept)
    history = [float(value + penalty) for value in report.history]
    value = float(report.objective + penalty)
    return network(weights), report._replace(objective=value, history=history)


def train(
    backend: Backend,
    data: Labelled,
    settings: CrfSettings,
    rng: "np.random.Generator",
    advance: Callable[[float], object],
) -> tuple[Network, FitReport]:
    """Fit the weights, telling `advance` of each further share of the work."""
    piecewise = settings.piecewise
    if piecewise is None:
        large = (example for example in data.examples if example.size > _MOST_JOINT_VARIABLES)
        piecewise = settings.goal.soft and any(has_loop(example.edges) for example in large)
    if not piecewise:
        return _solve(backend, data, settings, rng, advance)

    def advance_half(share: float) -> None:
        advance(share / 2)

    edgeless = [
        e._replace(edges=e.edges[:0], edge_features=e.edge_features[:0]) for e in data.examples
    ]
    unary, _ = _solve(backend, data._replace(examples=edgeless), settings, rng, advance_half)
    network, report = _solve(backend, data, settings, rng, advance_half, frozen=unary)
    approximation = f"{_PIECEWISE}; {report.approximation}" if report.approximation else _PIECEWISE
    return network, report._replace(approximation=approximation)
