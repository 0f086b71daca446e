"""Which of a CRF's weights are searched, and in which coordinates."""

from collections.abc import Callable, Sequence

import numpy as np

from lightnson._learning import coordinates
from lightnson._learning.coordinates import UNEXPLAINED_VARIANCE, Coordinates, Gram
from lightnson._learning.loss import Truth
from lightnson._learning.objective import Goal, add_gradient
from lightnson.backends.arrays import Array

from .batch import GraphBatch
from .design import Design

_PRIOR_ROWS = 10  # that every feature is taken to be in, beside its own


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
) -> Coordinates:
    """Return coordinates for weights of this shape, or for those that are `kept`."""
    n_groups, width, n_outputs = shape
    variance = UNEXPLAINED_VARIANCE / n_outputs
    if kept is None and not goal.l1 and n_groups * width**2 <= coordinates.MOST_GRAM_CELLS:
        matrix = sum((design.gram(width) for design in designs), np.zeros((n_groups, 1, 1)))
        return coordinates.whitened(Gram(variance * matrix, counts, curvature), goal.l2)
    diagonal = _sums(designs, shape, _squared)
    n_rows = sum(design.size for design in designs) / n_groups
    frequencies = (_sums(designs, shape, _present) + _PRIOR_ROWS) / (n_rows + _PRIOR_ROWS)
    gram = Gram(variance * diagonal, counts, curvature, frequencies)
    if kept is None and not goal.l1 and diagonal.all():
        return coordinates.scaled(gram, goal.l2)
    return coordinates.selected(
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


def for_unary(
    batches: Sequence[GraphBatch],
    truths: Sequence[Truth],
    shape: tuple[int, ...],
    goal: Goal,
    all_pairs: bool,
) -> Coordinates:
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


def pair_counts(batches: Sequence[GraphBatch], truths: Sequence[Truth]) -> Array:
    """Return how often each group's edges are known to have each pair of states, (groups, S, S)."""
    n_groups = batches[0].edge_features.n_groups
    size = batches[0].states.size
    counts = np.zeros((n_groups, size, size))
    for batch, truth in zip(batches, truths, strict=True):
        ends = _known(batch, truth)[batch.edges].reshape(-1, n_groups, 2, size).astype(np.float32)
        counts += ends[:, :, 0].transpose(1, 2, 0) @ ends[:, :, 1].transpose(1, 0, 2)
    return counts


def for_pairwise(
    batches: Sequence[GraphBatch], counts: Array, shape: tuple[int, ...], goal: Goal
) -> Coordinates:
    """Return the coordinates of the pairwise weights, given their `pair_counts`."""
    designs = [batch.edge_features for batch in batches]
    return _choose(designs, shape, counts.sum(axis=0).ravel(), _curvature(batches), goal)
