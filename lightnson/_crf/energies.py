"""From weights and features to a batch's energies, and the gradient back."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lightnson._networks.mlp import MLP, Layer
from lightnson._networks.noise import RandomPool
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .batch import GraphBatch


class Energies(NamedTuple):
    """A batch's energies."""

    unary: Array  # (N, K)
    tables: Array  # (T, K, K), for `GraphBatch.table`
    hidden: Array  # (N, H) what the unary weights multiply
    tape: list[Layer]


def grouped(rows: Array, n_groups: int) -> Sequence[Array]:
    """Return the rows of each group. The groups take turns."""
    return [rows] if n_groups == 1 else [rows[group::n_groups] for group in range(n_groups)]


def _linear(rows: Array, weights: Array) -> Array:
    """Multiply each row by its group's matrix. A further row of that is an intercept."""
    out = np.empty((rows.shape[0], weights.shape[2]))
    width = rows.shape[1]
    for part, matrix, target in zip(
        grouped(rows, len(weights)), weights, grouped(out, len(weights)), strict=True
    ):
        np.add(part @ matrix[:width], matrix[width:].sum(axis=0), out=target)
    return out


def _linear_backward(rows: Array, upstream: Array, out: Array) -> None:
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
        self, backend: Backend, batch: GraphBatch, dropout: RandomPool | None = None
    ) -> Energies:
        """Return the energies."""
        weights = self.weights
        hidden = batch.features
        k = batch.n_classes
        tape: list[Layer] = []
        if self.encoder.layer_widths:
            dense = hidden if isinstance(hidden, np.ndarray) else hidden.toarray()
            x = (dense - self.scaling[0]) / self.scaling[1]
            hidden, tape = self.encoder.forward(backend, weights, x.T, dropout)
            hidden = hidden.T
        tables = weights["pairwise"]
        if tables.shape[1] > 1:
            tables = _linear(batch.edge_features, tables)
        return Energies(_linear(hidden, weights["unary"]), tables.reshape(-1, k, k), hidden, tape)

    def gradient(
        self,
        backend: Backend,
        batch: GraphBatch,
        labels: Array,
        soft: bool,
        dropout: RandomPool | None = None,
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
            upstream = _linear(states, self.weights["unary"][:, : hidden.shape[1]].swapaxes(1, 2))
            self.encoder.backward(
                backend, self.weights, tape, np.ascontiguousarray(upstream.T), out
            )
        return float(terms.sum()), out
