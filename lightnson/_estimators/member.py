"""One member of the ensemble: a network from compact inputs to the parameters of a head."""

import copy
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lightnson._graphs.graph import Structure, structure_of
from lightnson._head.head import Head
from lightnson._inference.components import random_noise
from lightnson._outputs.outputs import Outputs
from lightnson.backends.arrays import Array
from lightnson.backends.domains import CLASSES
from lightnson.backends.layout import GROUPS, Layout, Theta
from lightnson.backends.protocol import Backend, Batch, Connection, OutputLayer
from lightnson.nn._features import Expansion, Features
from lightnson.nn._layers import Masks

from .process.process import first_anchors
from .recipe import Recipe

SHARED, OWN = _NAMES = Connection("readout.shared", "readout.own")


def _rows_by_output(layout: Layout) -> Iterator[tuple[int, Array]]:
    """Yield rows of θ with their output. A node's first output also has its parents' rows."""
    for node, rows in zip(layout.nodes, layout.rows, strict=True):
        firsts = rows.shift[len(node.parents) + 1 :]
        last = rows.log_bandwidth[-1, -1] + rows.slope[-1].size
        every = np.arange(rows.logit[0], last + 1)
        yield from zip(node.outputs, np.split(every, firsts - every[0]), strict=True)


def _connection(arrays: Mapping[str, Array]) -> Connection:
    return Connection(*(arrays[name] for name in _NAMES))


class Readout:
    """Adds to the predicted rows of θ. It describes its weights as an `Encoder` does.

    A parameter's slot says what it is to its output: the shift, the first kernel's centre, the
    second parent's shift. A slot's weights are those that all places share, plus the place's own.

    Args:
        recipe: Says which groups of parameters read the maps.
        layout: The member's graph.
        cells: (channels, height, width) the output in each cell.
    """

    def __init__(self, recipe: Recipe, layout: Layout, cells: Array) -> None:
        n_places = math.prod(cells.shape[1:])
        positions = {output: divmod(i, n_places) for i, output in enumerate(cells.ravel().tolist())}
        read = np.zeros(layout.n_parameters, bool)
        read[layout.predicted_rows] = True
        read &= layout.mask(*(group for group in GROUPS if recipe.gains.get(group)))
        slots: dict[tuple[int, int, int], int] = {}
        found = {}
        for output, rows in _rows_by_output(layout):
            if output in positions:
                channel, place = positions[output]
                seen: Counter[int] = Counter()
                for row in rows[read[rows]].tolist():
                    group = int(layout.group[row])
                    found[row] = place, slots.setdefault((channel, group, seen[group]), len(slots))
                    seen[group] += 1
        self._shape = n_places, len(slots)
        # The rows that read no map take a last place, which stays zero.
        pairs = np.array([found.get(row, (n_places, 0)) for row in layout.predicted_rows.tolist()])
        self.tables = {"readout.rows": pairs @ [len(slots), 1]}
        self.shapes: dict[str, tuple[int, ...]] = {
            SHARED: (len(slots), recipe.channels),
            OWN: (*self._shape, recipe.channels),
        }

    def _by_slot(self, backend: Backend, maps: Array) -> tuple[Array, Array]:
        """Return zeros for every slot and one more, and a view of the slots (P, slots, n)."""
        n = maps.shape[2]
        rows = backend.full((math.prod(self._shape) + 1, n), 0, maps.dtype)
        return rows, rows[:-1].reshape(*self._shape, n)

    def forward(self, backend: Backend, weights: Mapping[str, Array], maps: Array) -> Array:
        """Return what the maps (channels, places, n) add to the predicted rows (S, n)."""
        rows, slots = self._by_slot(backend, maps)
        backend.connect(maps, _connection(weights), slots)
        return backend.take_rows(rows, weights["readout.rows"])

    def backward(
        self,
        backend: Backend,
        weights: Mapping[str, Array],
        maps: Array,
        upstream: Array,
        gradients: Mapping[str, Array],
    ) -> Array:
        """Write the weights' gradients and return the maps', given the predicted rows'."""
        rows, slots = self._by_slot(backend, maps)
        backend.put_rows(upstream, weights["readout.rows"], rows)
        by_maps = backend.empty(maps.shape, maps.dtype)
        backend.connect_backward(maps, _connection(weights), slots, gradients[OWN], by_maps)
        ones = backend.full((1, len(slots)), 1, maps.dtype)
        by_own = gradients[OWN].reshape(len(slots), -1)
        backend.product(ones, by_own, gradients[SHARED].reshape(1, -1))
        return by_maps


def _anchor_tables(layout: Layout) -> dict[str, Array]:
    """Return the matrices that take anchors (T, n) to the offsets, and to any classes' logits."""
    firsts = first_anchors(layout.domains)
    offsets = np.zeros((layout.n_dims, firsts[-1]), layout.dtype)
    logits = np.zeros((len(layout.predicted_rows), firsts[-1]), layout.dtype)
    for node, rows in zip(layout.nodes, layout.rows, strict=True):
        for i, output in enumerate(node.parents + node.outputs):
            domain = layout.domains[output]
            is_own = i >= len(node.parents)
            if is_own and domain.kind == CLASSES:
                classes = np.arange(len(rows.logit)) * domain.n_classes // len(rows.logit)
                logits[layout.tables.source[rows.logit], firsts[output] + classes] = 1
            elif is_own or domain.ordered:
                offsets[rows.dims, firsts[output]] = node.frame[:, i]
    return {"anchors.offsets": offsets} | ({"anchors.logits": logits} if logits.any() else {})


class Member:
    """Maps x to θ(x).

    Its weights are the encoder's layers, the output layer ("head.weight", "head.bias"), and a
    linear "path" from the features straight to the offsets of `path_dims`. With outputs on a
    grid, there are also those of the `Readout`.

    With the kernel start, x ends with the process's anchors, which move each node. The network
    must not read them: beside x, a mean that left its row out would give that row's y away.
    """

    def __init__(
        self, recipe: Recipe, features: Features, head: Head, weights: Mapping[str, Array]
    ) -> None:
        self.recipe = recipe
        self.features = features
        self.head = head
        self.layout = layout = head._layout
        self.encoder = recipe.encoder(features)
        self.readout = None
        self._tables = self.encoder.tables
        if features.output_cells.size:
            self.readout = Readout(recipe, layout, features.output_cells)
            self._tables = self._tables | self.readout.tables
        self.n_anchors = 0
        if recipe.start == "kernel":
            self._tables = self._tables | _anchor_tables(layout)
            self.n_anchors = self._tables["anchors.offsets"].shape[1]
        self.weights = {name: np.ascontiguousarray(w, layout.dtype) for name, w in weights.items()}
        own = [j >= len(node.parents) for node in layout.nodes for j in range(len(node.frame))]
        every = recipe.residual_parents or recipe.start == "kernel"
        self.path_dims = np.flatnonzero(np.logical_or(own, every))
        self._fixed = np.flatnonzero(layout.mask(*recipe.fixed_groups) & ~layout.class_logits)
        self._expansion = features.expansion(layout.dtype)
        self.expansion_key = tuple(part.tobytes() for part in self._expansion)  # alike if equal
        self._on_device = False

    @property
    def structure(self) -> Structure:
        """The graph."""
        return structure_of(self.layout)

    def with_weights(self, weights: Mapping[str, Array]) -> "Member":
        """Return the same member with other weights."""
        return Member(self.recipe, self.features, self.head, weights)

    def rebuilt(self, recipe: Recipe, outputs: Outputs) -> "Member":
        """Return the member with the same weights, for other kernels or for cells that moved."""
        return Member(recipe, self.features, self.head._rebuilt(recipe, outputs), self.weights)

    @staticmethod
    def together_on(backend: Backend, members: Sequence["Member"]) -> list["Member"]:
        """Return some members on a backend's device, after one transfer."""
        if backend.xp is np:
            return list(members)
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
        placed = copy.copy(self if self._on_device else Member.together_on(backend, [self])[0])
        placed.weights = dict(weights or placed.weights)
        return placed

    def theta(self, backend: Backend, x: Array) -> Theta:
        """Return the parameters for compact inputs (n, C), both on the host."""
        return Theta(*backend.to_host(self.on(backend).parameters(backend, backend.to_device(x))))

    def draw(self, backend: Backend, x: Array, count: int, rng: "np.random.Generator") -> Array:
        """Return so many draws for each row of compact inputs, (D, n, count)."""
        layout = self.layout
        z = np.full((len(layout.node_of), len(x), count), np.nan, layout.dtype)
        noise = random_noise(layout, z.shape, rng)
        backend.sample(layout, self.theta(backend, x), z, noise, range(len(layout.nodes)))
        return z

    def anchors_in(self, x: Array) -> Array:
        """Return those that it reads of some rows, (anchors, n)."""
        return x[:, x.shape[1] - self.n_anchors :].T.copy()

    # The methods below need the member and their arrays to be on the device.

    def _last_layer(
        self, backend: Backend, features: Array, anchors: Array, dropout: Masks | None
    ) -> tuple[OutputLayer, Any]:
        weights = self.weights | self._tables
        hidden, tape = self.encoder.forward(backend, weights, features.T, dropout)
        local = self.readout.forward(backend, weights, tape.maps) if self.readout else None
        offset = path = backend.product(weights["path"], features.T)
        if len(path) < self.layout.n_dims:
            offset = backend.full((self.layout.n_dims, len(features)), 0, features.dtype)
            backend.put_rows(path, self.path_dims, offset)
        if self.n_anchors:
            backend.product(weights["anchors.offsets"], anchors, offset, add=True)
        if "anchors.logits" in weights:
            local = backend.product(
                weights["anchors.logits"], anchors, local, add=local is not None
            )
        return OutputLayer(
            hidden, weights["head.weight"], weights["head.bias"], offset, local
        ), tape

    def parameters(self, backend: Backend, x: Array) -> Theta:
        """Return the parameters for compact inputs (n, C)."""
        x = x.astype(self.layout.dtype, copy=False)
        return self.forward(backend, self.expand(x), self.anchors_in(x))

    def expand(self, x: Array) -> Array:
        """Return the features (n, F) of compact inputs."""
        return self._expansion.apply(x, self.layout.dtype)

    def forward(self, backend: Backend, features: Array, anchors: Array) -> Theta:
        """Return the parameters for features (n, F) and anchors."""
        layer, _ = self._last_layer(backend, features, anchors, None)
        predicted = backend.product(
            layer.weights, layer.hidden, layer.local, add=layer.local is not None
        )
        return Theta(layer.bias, predicted, layer.offset)

    def gradient(
        self,
        backend: Backend,
        batch: Batch,
        gradients: Mapping[str, Array],
        dropout: Masks | None = None,
    ) -> Array:
        """Return Σ weight · log p(y | x), and write its gradient with respect to every weight."""
        features, y, row_weights = batch
        y, anchors = y[: len(y) - self.n_anchors], y[len(y) - self.n_anchors :]
        layer, tape = self._last_layer(backend, features, anchors, dropout)
        hidden, offset = (backend.empty(a.shape, a.dtype) for a in (layer.hidden, layer.offset))
        local = None if layer.local is None else backend.empty(layer.local.shape, layer.local.dtype)
        out = OutputLayer(hidden, gradients["head.weight"], gradients["head.bias"], offset, local)
        value = self.head._fused_gradient(backend, layer, y, row_weights, out)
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
