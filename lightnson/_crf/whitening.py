"""Coordinates in which the objective curves about equally in all directions.

For the weights of one class, or pair of classes, the curvature is taken to be the features' Gram
matrix, plus l2. The matrix counts by the root of the class's frequency, since common classes are
also more certain. The optimum stays the same, but comes sooner.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from lightnson.backends.arrays import Array

from .energies import grouped

_MOST_GRAM_CELLS = 1 << 20  # beyond this, only the diagonal is used
_UNCERTAINTY = 0.25  # about how much of the labels' variance a fitted model leaves


def _centred(array: Array) -> Array:
    """Take out what all outputs share. It changes no probability, so the optimum has none."""
    return array - array.mean(axis=-1, keepdims=True)


class Whitener(NamedTuple):
    """weights = basis @ (scale * coordinates), for arrays (groups, width, outputs)."""

    basis: Array | None  # (groups, width, width)
    scale: Array

    def weights(self, coordinates: Array) -> Array:
        """Return the weights."""
        scaled = _centred(self.scale * coordinates)
        return scaled if self.basis is None else self.basis @ scaled

    def pull_back(self, gradient: Array) -> Array:
        """Turn the weights' gradient into the coordinates'."""
        gradient = _centred(gradient)
        return self.scale * (gradient if self.basis is None else self.basis.mT @ gradient)


def _gram(blocks: Sequence[Array], n_groups: int, width: int, full: bool) -> Array:
    gram = np.zeros((n_groups, width, width if full else 1))
    for block in blocks:
        for rows, total in zip(grouped(block, n_groups), gram, strict=True):
            parts = [rows, np.ones((rows.shape[0], width - rows.shape[1]))]  # any intercept
            rows = sparse.hstack(parts, "csr") if sparse.issparse(rows) else np.hstack(parts)
            total += rows.T @ rows if full else (rows * rows).sum(axis=0)[:, None]
    return gram


def fit_whitener(
    blocks: Sequence[Array], shape: tuple[int, ...], counts: Array, l2: float, curvature: float
) -> Whitener:
    """Whiten to about this curvature, given the features and how often each output is the label."""
    n_groups, width, n_outputs = shape
    full = n_groups * width**2 <= _MOST_GRAM_CELLS
    gram = _gram(blocks, n_groups, width, full) * _UNCERTAINTY / n_outputs
    shares = np.sqrt(counts + 1) / np.sqrt(counts + 1).mean()
    squares = (gram.diagonal(axis1=1, axis2=2)[..., None] if full else gram) + l2
    # Each feature is first measured in its own units, or small ones would be rounding errors.
    unit = 1 / np.sqrt(np.where(squares > 0, squares, 1))
    basis = None
    penalty = l2 * unit**2
    if full:
        variances, basis = np.linalg.eigh((gram + l2 * np.eye(width)) * unit * unit.mT)
        basis *= unit / np.sqrt(np.maximum(variances, 1e-12))[:, None]
        penalty, turn = np.linalg.eigh(l2 * basis.mT @ basis)
        basis = basis @ turn
        penalty = penalty[..., None]
        unit = np.ones(1)
    penalty = np.clip(penalty, 0, 1)
    return Whitener(basis, unit * np.sqrt(curvature / (shares * (1 - penalty) + penalty)))
