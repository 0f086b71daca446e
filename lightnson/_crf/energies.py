"""From weights and features to a batch's energies, and the gradient back."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from lightnson._learning.loss import Truth
from lightnson._learning.objective import Gradients
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend
from lightnson.nn._layers import DenseLayers, Layer, Masks

from .batch import GraphBatch
from .design import Design


class Energies(NamedTuple):
    """A batch's energies, and what the backward pass needs from the forward pass."""

    unary: Array  # (N, S)
    tables: Array  # (T, S · S), for `GraphBatch.table`
    hidden: Design  # what the unary weights multiply
    tape: list[Layer]  # the encoder's record of its layers; empty for a linear CRF


class Network(NamedTuple):
    """The weights, by name, for variables of S states.

    "unary" is (groups, H and perhaps an intercept, S), and "pairwise" is (groups, 1 + G, S · S).
    The others are the encoder's, which reads (features - scaling[0]) / scaling[1].
    """

    weights: Mapping[str, Array]
    scaling: Array  # (2, F), or empty without an encoder

    @property
    def encoder(self) -> DenseLayers:
        """The network before the unary weights. A linear CRF's has no layers."""
        return DenseLayers.from_weights(self.scaling.shape[1], self.weights)

    def energies(
        self, backend: Backend, batch: GraphBatch, dropout: Masks | None = None
    ) -> Energies:
        """Return the energies that these weights give to a batch's variables and edges."""
        hidden = batch.features
        tape: list[Layer] = []
        if self.encoder.layer_widths:
            mean, scale = self.scaling
            standardised = (hidden.dense() - mean) / scale
            last, tape = self.encoder.forward(backend, self.weights, standardised.T, dropout)
            hidden = hidden.like(last.T)
        tables = self.weights["pairwise"]
        # Without edge features, the weights are the tables.
        tables = batch.edge_features.times(tables) if tables.shape[1] > 1 else tables[:, 0]
        return Energies(hidden.times(self.weights["unary"]), tables, hidden, tape)

    def gradient(
        self, backend: Backend, batch: GraphBatch, truth: Truth, dropout: Masks | None = None
    ) -> tuple[float, Gradients]:
        """Return the batch's summed loss, and its gradient."""
        unary, tables, hidden, tape = self.energies(backend, batch, dropout)
        terms, states, pairs = batch.loss(batch.with_energies(unary, tables), truth)
        states = states.reshape(unary.shape)
        pairs = pairs.reshape(tables.shape)
        out = {"unary": hidden.backward(states, self.weights["unary"].shape[1])}
        width = self.weights["pairwise"].shape[1]
        out["pairwise"] = (
            batch.edge_features.backward(pairs, width) if width > 1 else pairs[:, None]
        )
        if tape:
            layers = {name: np.empty_like(self.weights[name]) for name in self.encoder.shapes}
            upstream = np.ascontiguousarray(hidden.to_rows(states, self.weights["unary"]).T)
            self.encoder.backward(backend, self.weights, tape, upstream, layers)
            out |= layers
        return float(terms @ truth.importance), out
