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

import math
from typing import NamedTuple

import numpy as np

from lightnson.backends.arrays import Array

UNEXPLAINED_VARIANCE = 0.25  # about the share of the labels' variance that a fitted model leaves
MOST_GRAM_CELLS = 1 << 20  # a larger G is too slow to decompose, so only its diagonal is used
_LEAST_EIGENVALUE = 1e-12  # keeps the basis finite where features are collinear and l2 is 0
# Common features overlap, so their diagonal overstates the curvature in many directions. Rare ones
# therefore get shorter steps than it suggests.
_RARITY_POWER = 0.2
_JITTER = 0.5  # about the deviation of the energies at a random start


class Preconditioner:
    """A map from coordinates to one array of weights. This plain one is the identity.

    Attributes:
        start: The coordinates from which the search begins.
        steps: How far each moves its own weight, for the L1 term; 0 leaves it out of that.
        penalised: 1 for the weights that the L2 term has, and else 0.
        jitter: The deviation of a random start.
    """

    steps: Array | float = 1.0
    penalised: Array | float = 1.0
    jitter = 0.0

    def __init__(self, start: Array) -> None:
        self.start = start

    def weights(self, coordinates: Array) -> Array:
        """Return the weights that these coordinates stand for."""
        return coordinates

    def pull_back(self, coordinates: Array, gradient: Array) -> Array:
        """Turn a gradient with respect to the weights into one with respect to the coordinates."""
        return gradient


class Whitened(Preconditioner):
    """weights = basis @ (scale * coordinates), with a basis (groups, width, width) or None.

    Adding one vector to the weights of all outputs changes no probability. So where there are
    several, the optimum has a mean of 0 over them, and the search does not move that way.
    """

    def __init__(self, basis: Array | None, scale: Array) -> None:
        super().__init__(np.zeros(scale.shape))
        self._basis = basis
        self._scale = scale
        self.jitter = _JITTER / math.sqrt(max(scale.shape[1], 1))

    @staticmethod
    def _centred(array: Array) -> Array:
        return array - array.mean(axis=-1, keepdims=True) if array.shape[-1] > 1 else array

    def weights(self, coordinates: Array) -> Array:
        scaled = self._centred(self._scale * coordinates)
        return scaled if self._basis is None else self._basis @ scaled

    def pull_back(self, coordinates: Array, gradient: Array) -> Array:
        gradient = self._centred(gradient)
        return self._scale * (gradient if self._basis is None else self._basis.mT @ gradient)


class Selected(Preconditioner):
    """A coordinate for each of the `kept` weights, which it moves by its step. The others are 0."""

    def __init__(self, kept: Array, steps: Array) -> None:
        super().__init__(np.zeros(len(steps)))
        self._shape = kept.shape
        self._places = np.flatnonzero(kept)
        self.steps = steps
        self.jitter = _JITTER / math.sqrt(max(kept.shape[1], 1))

    def weights(self, coordinates: Array) -> Array:
        weights = np.zeros(self._shape)
        weights.reshape(-1)[self._places] = self.steps * coordinates
        return weights

    def pull_back(self, coordinates: Array, gradient: Array) -> Array:
        return self.steps * gradient.reshape(-1)[self._places]


class Gram(NamedTuple):
    """What the curvature of one array of weights (groups, width, outputs) is estimated from."""

    matrix: Array  # G (groups, width, width), or its diagonal (groups, width, 1)
    counts: Array  # (outputs,) how often each output is the label
    curvature: float  # the second derivative that every coordinate should have
    frequencies: Array | float = 1.0  # beside a diagonal, the share of rows that have each feature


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


def whitened(gram: Gram, l2: float) -> Whitened:
    """Return coordinates for all the weights, in which the Hessian is about curvature · I."""
    basis, penalty_shares = _diagonalise(gram.matrix, l2)
    return Whitened(basis, _rescaling(penalty_shares, gram.counts, gram.curvature))


def _diagonal_scale(gram: Gram, l2: float) -> Array:
    basis = _inverse_root(gram.matrix + l2)
    basis *= gram.frequencies**_RARITY_POWER
    return basis * _rescaling(
        l2 / np.maximum(gram.matrix + l2, 1e-300), gram.counts, gram.curvature
    )


def scaled(gram: Gram, l2: float) -> Whitened:
    """Return coordinates for all the weights, from the Hessian's diagonal alone."""
    return Whitened(None, _diagonal_scale(gram, l2))


def selected(gram: Gram, l2: float, kept: Array) -> Selected:
    """Return coordinates for the `kept` weights, from the diagonal. Only these suit an L1 term."""
    return Selected(kept, _diagonal_scale(gram, l2)[kept])
