"""One member of the ensemble: a network from compact inputs to the parameters of a graph."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightnson._graphs.graph import GraphNode, Structure
from lightnson._networks.features import Expansion, Features
from lightnson._networks.noise import Masks
from lightnson.backends.arrays import Array
from lightnson.backends.domains import Domain
from lightnson.backends.layout import Layout, Theta
from lightnson.backends.protocol import Backend, Batch, Head

from .readout import Readout
from .recipe import Recipe, make_layout


class Member:
    """Maps x to θ(x).

    Its weights are the encoder's layers, the output layer ("head.weight", "head.bias"), and a
    linear "path" from the features straight to the offsets of `path_dims`. With outputs on a
    grid, there are also those of the `Readout`.
    """

    def __init__(
        self, recipe: Recipe, features: Features, layout: Layout, weights: Mapping[str, Array]
    ) -> None:
        self.recipe = recipe
        self.features = features
        self.layout = layout
        self.encoder = recipe.encoder(features)
        self.readout = None
        self._tables = self.encoder.tables
        if features.output_cells.size:
            self.readout = Readout(recipe, layout, features.output_cells)
            self._tables = self._tables | self.readout.tables
        self.weights = {name: np.ascontiguousarray(w, layout.dtype) for name, w in weights.items()}
        own = [j >= len(node.parents) for node in layout.nodes for j in range(len(node.frame))]
        self.path_dims = np.flatnonzero(np.logical_or(own, recipe.residual_parents))
        self._fixed = np.flatnonzero(layout.mask(*recipe.fixed_groups) & ~layout.class_logits)
        self._expansion = features.expansion(layout.dtype)
        self._on_device = False

    @property
    def structure(self) -> Structure:
        """The graph."""
        return [
            GraphNode(tuple(dict.fromkeys(node.parents)), node.outputs)
            for node in self.layout.nodes
        ]

    def with_weights(self, weights: Mapping[str, Array]) -> "Member":
        """Return the same member with other weights."""
        return Member(self.recipe, self.features, self.layout, weights)

    def rebuilt(self, recipe: Recipe, domains: Sequence[Domain]) -> "Member":
        """Return the member with the same weights, for other kernels or for cells that moved."""
        frames = [node.frame for node in self.layout.nodes]
        layout = make_layout(recipe, self.structure, frames, self.layout.dtype.name, domains)
        return Member(recipe, self.features, layout, self.weights)

    @staticmethod
    def together_on(backend: Backend, members: Sequence["Member"]) -> list["Member"]:
        """Return copies of some members on a backend's device, after one transfer."""
        groups = [
            [m.path_dims, m._fixed, *m._expansion, *m._tables.values(), *m.weights.values()]
            for m in members
        ]
        copies = [copy.copy(member) for member in members]
        for placed, arrays in zip(copies, backend.upload(groups), strict=True):
            placed.path_dims, placed._fixed, *others = arrays
            rest = iter(others)
            placed._expansion = Expansion(*(next(rest) for _ in Expansion._fields))
            placed._tables = {name: next(rest) for name in placed._tables}
            placed.weights = dict(zip(placed.weights, rest, strict=True))
            placed._on_device = True
        return copies

    def on(self, backend: Backend, weights: Mapping[str, Array] | None = None) -> "Member":
        """Return the member on a device, with its own weights or with some that are there."""
        placed = copy.copy(self) if self._on_device else Member.together_on(backend, [self])[0]
        placed.weights = dict(weights or placed.weights)
        return placed

    def theta(self, backend: Backend, x: Array) -> Theta:
        """Return the parameters for compact inputs (n, C), both on the host."""
        return Theta(*backend.to_host(self.on(backend).parameters(backend, backend.to_device(x))))

    # The methods below need the member and their arrays to be on the device.

    def _head(self, backend: Backend, features: Array, dropout: Masks | None) -> tuple[Head, Any]:
        weights = self.weights | self._tables
        hidden, tape = self.encoder.forward(backend, weights, features.T, dropout)
        local = self.readout.forward(backend, weights, tape.maps) if self.readout else None
        offset = path = backend.product(weights["path"], features.T)
        if len(path) < self.layout.n_dims:
            offset = backend.full((self.layout.n_dims, len(features)), 0, features.dtype)
            backend.put_rows(path, self.path_dims, offset)
        return Head(hidden, weights["head.weight"], weights["head.bias"], offset, local), tape

    def parameters(self, backend: Backend, x: Array) -> Theta:
        """Return the parameters for compact inputs (n, C)."""
        x = x.astype(self.layout.dtype, copy=False)
        return self.forward(backend, self._expansion.apply(x, x.dtype))

    def forward(self, backend: Backend, features: Array) -> Theta:
        """Return the parameters for features (n, F)."""
        head, _ = self._head(backend, features, None)
        predicted = backend.product(head.weights, head.hidden, head.local, add=bool(self.readout))
        return Theta(head.bias, predicted, head.offset)

    def gradient(
        self,
        backend: Backend,
        batch: Batch,
        gradients: Mapping[str, Array],
        dropout: Masks | None = None,
    ) -> Array:
        """Return Σ weight · log p(y | x), and write its gradient with respect to every weight."""
        features, y, row_weights = batch
        head, tape = self._head(backend, features, dropout)
        n_outputs = len(self.layout.domains)
        if len(y) > n_outputs:
            head = head._replace(limits=y[n_outputs:].reshape(n_outputs, 2, -1))
            y = y[:n_outputs]
        hidden, offset = (backend.empty(a.shape, a.dtype) for a in (head.hidden, head.offset))
        local = None if head.local is None else backend.empty(head.local.shape, head.local.dtype)
        out = Head(hidden, gradients["head.weight"], gradients["head.bias"], offset, local)
        value = backend.head(self.layout, head, y, row_weights, out)
        if len(self._fixed):
            zeros = backend.full((len(self._fixed), 1), 0, features.dtype)
            backend.put_rows(zeros, self._fixed, out.bias.reshape(-1, 1))
        path = offset
        if len(self.path_dims) < len(offset):
            path = backend.take_rows(offset, self.path_dims)
        backend.product(path, features, gradients["path"])
        weights = self.weights | self._tables
        if self.readout:
            by_maps = self.readout.backward(backend, weights, tape.maps, local, gradients)
            tape = tape._replace(maps_gradient=by_maps)
        self.encoder.backward(backend, weights, tape, hidden, gradients)
        return value
