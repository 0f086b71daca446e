"""From weights and features to a batch's energies, and the gradient back."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lightnson._networks.mlp import MLP, Layer
from lightnson._networks.noise import Masks
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .batch import GraphBatch


class Energies(NamedTuple):
    """A batch's energies, and what the backward pass needs from the forward pass."""

    unary: Array  # (N, K)
    tables: Array  # (T, K, K), for `GraphBatch.table`
    hidden: Array  # (N, H) what the unary weights multiply
    tape: list[Layer]  # the encoder's record of its layers; empty for a linear CRF


def grouped(rows: Array, n_groups: int) -> Sequence[Array]:
    """Return the rows of each group. Row i belongs to group i % n_groups."""
    return [rows] if n_groups == 1 else [rows[group::n_groups] for group in range(n_groups)]


def _linear(rows: Array, weights: Array) -> Array:
    """Multiply each row by its group's matrix in `weights`, (groups, width, outputs).

    If the matrix has one more row than there are features, that row is added as an intercept.
    """
    out = np.empty((rows.shape[0], weights.shape[2]))
    width = rows.shape[1]
    for part, matrix, target in zip(
        grouped(rows, len(weights)), weights, grouped(out, len(weights)), strict=True
    ):
        np.add(part @ matrix[:width], matrix[width:].sum(axis=0), out=target)
    return out


def _linear_backward(rows: Array, upstream: Array, out: Array) -> None:
    """Write the gradient of `_linear`'s weights to `out`, given that of its result."""
    for part, gradient, target in zip(
        grouped(rows, len(out)), grouped(upstream, len(out)), out, strict=True
    ):
        target[: rows.shape[1]] = part.T @ gradient
        target[rows.shape[1] :] = gradient.sum(axis=0)


class Network(NamedTuple):
    """The weights, by name.

    "unary" is (groups, H and perhaps an intercept, K), and "pairwise" is (groups, 1 + G, K · K).
    The others are the encoder's, which reads (features - scaling[0]) / scaling[1].
    """

    weights: Mapping[str, Array]
    scaling: Array  # (2, F), or empty without an encoder

    @property
    def encoder(self) -> MLP:
        """The network before the unary weights. A linear CRF's has no layers."""
        return MLP.from_weights(self.scaling.shape[1], self.weights)

    def energies(
        self, backend: Backend, batch: GraphBatch, dropout: Masks | None = None
    ) -> Energies:
        """Return the energies that these weights give to a batch's variables and edges."""
        hidden = batch.features
        tape: list[Layer] = []
        if self.encoder.layer_widths:
            dense = hidden if isinstance(hidden, np.ndarray) else hidden.toarray()
            mean, scale = self.scaling
            standardised = (dense - mean) / scale
            hidden, tape = self.encoder.forward(backend, self.weights, standardised.T, dropout)
            hidden = hidden.T
        unary = _linear(hidden, self.weights["unary"])
        tables = self.weights["pairwise"]  # without edge features, the weights are the tables
        if tables.shape[1] > 1:
            tables = _linear(batch.edge_features, tables)
        return Energies(unary, tables.reshape(-1, batch.n_classes, batch.n_classes), hidden, tape)

    def gradient(
        self,
        backend: Backend,
        batch: GraphBatch,
        labels: Array,
        soft: bool,
        dropout: Masks | None = None,
    ) -> tuple[float, dict[str, Array]]:
        """Return the batch's summed loss, and its gradient."""
        unary, tables, hidden, tape = self.energies(backend, batch, dropout)
        terms, states, pairs = batch.loss(labels, unary, tables, soft)
        out = {name: np.empty_like(array) for name, array in self.weights.items()}
        _linear_backward(hidden, states, out["unary"])
        if out["pairwise"].shape[1] > 1:
            pairs = pairs.reshape(-1, batch.n_classes**2)
            _linear_backward(batch.edge_features, pairs, out["pairwise"])
        else:
            out["pairwise"].flat = pairs
        if tape:
            without_intercept = self.weights["unary"][:, : hidden.shape[1]]
            upstream = _linear(states, without_intercept.swapaxes(1, 2))
            upstream = np.ascontiguousarray(upstream.T)
            self.encoder.backward(backend, self.weights, tape, upstream, out)
        return float(terms.sum()), out
