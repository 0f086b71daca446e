"""Coordinates in which the objective curves about equally in all directions.

The optimum is the same in any coordinates, but the optimizers reach it sooner in these. An output
is a class, or for the pairwise weights a pair of classes. The Hessian for the weights of output k
is taken to be

    H_k = s_k · G + l2 · I

G is the Gram matrix XᵀX of the features, times a typical variance of an output's indicator. s_k is
the square root of the output's count, scaled to a mean of 1. It grows more slowly than the count,
because a model is also more certain of its common classes.

One basis B serves all the outputs. It is chosen so that Bᵀ(G + l2 · I)B = I and l2 · BᵀB = diag(p),
where p is the penalty's share of the curvature in each direction. Then

    BᵀH_k B = diag(s_k · (1 - p) + p)

and it only remains to rescale each coordinate.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from lightnson.backends.arrays import Array

from .energies import grouped

UNEXPLAINED_VARIANCE = 0.25  # about the share of the labels' variance that a fitted model leaves
_MOST_GRAM_CELLS = 1 << 20  # a larger G is too slow to decompose, so only its diagonal is used
_LEAST_EIGENVALUE = 1e-12  # keeps the basis finite where features are collinear and l2 is 0


def _centred(array: Array) -> Array:
    """Subtract the mean over the outputs.

    Adding one vector to the weights of all outputs changes no probability. So the optimum has a
    mean of 0, and the search need not move that way.
    """
    return array - array.mean(axis=-1, keepdims=True)


class Whitener(NamedTuple):
    """The linear map weights = basis @ (scale * coordinates), centred over the outputs.

    Weights, coordinates and their gradients all have the shape (groups, width, outputs).
    """

    basis: Array | None  # (groups, width, width), or None if it is diagonal and part of `scale`
    scale: Array  # (groups, width, outputs)

    def weights(self, coordinates: Array) -> Array:
        """Return the weights that these coordinates stand for."""
        scaled = _centred(self.scale * coordinates)
        return scaled if self.basis is None else self.basis @ scaled

    def pull_back(self, gradient: Array) -> Array:
        """Turn a gradient with respect to the weights into one with respect to the coordinates."""
        gradient = _centred(gradient)
        if self.basis is not None:
            gradient = self.basis.mT @ gradient
        return self.scale * gradient


def _with_intercept(rows: Array, width: int) -> Array:
    """Append a column of ones if the weights are wider than these dense or sparse rows."""
    parts = [rows, np.ones((rows.shape[0], width - rows.shape[1]))]
    return sparse.hstack(parts, "csr") if sparse.issparse(rows) else np.hstack(parts)


def _gram(blocks: Sequence[Array], n_groups: int, width: int, full: bool) -> Array:
    """Return each group's XᵀX, (groups, width, width), or its diagonal, (groups, width, 1)."""
    gram = np.zeros((n_groups, width, width if full else 1))
    for block in blocks:
        for rows, total in zip(grouped(block, n_groups), gram, strict=True):
            rows = _with_intercept(rows, width)
            total += rows.T @ rows if full else (rows * rows).sum(axis=0)[:, None]
    return gram


def _inverse_root(diagonal: Array) -> Array:
    """Return 1 / √diagonal, with 1 for a feature that is always 0 and has no penalty."""
    return 1 / np.sqrt(np.where(diagonal > 0, diagonal, 1))


def _diagonalise(gram: Array, l2: float) -> tuple[Array, Array]:
    """Return the basis B (groups, width, width) and the penalty's shares p (groups, width, 1)."""
    hessian = gram + l2 * np.eye(gram.shape[1])
    # The diagonal is first scaled to 1, or features in small units would be lost in rounding.
    units = _inverse_root(hessian.diagonal(axis1=1, axis2=2)[..., None])
    eigenvalues, basis = np.linalg.eigh(hessian * units * units.mT)
    basis *= units / np.sqrt(np.maximum(eigenvalues, _LEAST_EIGENVALUE))[:, None]
    # Now BᵀHB = I. Every rotation of B keeps that, so take the one that makes the penalty diagonal.
    penalty_shares, rotation = np.linalg.eigh(l2 * basis.mT @ basis)
    return basis @ rotation, penalty_shares[..., None]


def _rescaling(penalty_shares: Array, counts: Array, curvature: float) -> Array:
    """Return √(curvature / (s_k · (1 - p) + p)) for each direction and each output k."""
    roots = np.sqrt(counts + 1)  # the 1 gives some curvature to an output that never occurs
    relative_counts = roots / roots.mean()
    penalty_shares = np.clip(penalty_shares, 0, 1)
    return np.sqrt(curvature / (relative_counts * (1 - penalty_shares) + penalty_shares))


def fit_whitener(
    blocks: Sequence[Array], shape: tuple[int, ...], counts: Array, l2: float, curvature: float
) -> Whitener:
    """Return coordinates for one array of weights, in which the Hessian is about curvature · I.

    Args:
        blocks: The features that the weights multiply, as a matrix for each batch.
        shape: The weights' shape, (groups, width, outputs).
        counts: How often each output is the label, (outputs,).
        l2: The strength of the penalty.
        curvature: The second derivative that every coordinate should have.
    """
    n_groups, width, n_outputs = shape
    full = n_groups * width**2 <= _MOST_GRAM_CELLS
    gram = _gram(blocks, n_groups, width, full) * UNEXPLAINED_VARIANCE / n_outputs
    if full:
        basis, penalty_shares = _diagonalise(gram, l2)
        return Whitener(basis, _rescaling(penalty_shares, counts, curvature))
    diagonal_basis = _inverse_root(gram + l2)
    penalty_shares = l2 * diagonal_basis**2
    return Whitener(None, diagonal_basis * _rescaling(penalty_shares, counts, curvature))
