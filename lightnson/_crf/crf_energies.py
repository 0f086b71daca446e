"""A batch of a CRF's examples as one graph: its energies from weights, and the gradient back."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from lightnson._base.limits import refuse_large
from lightnson._factor_graphs.kernels.flat import TABLE, Flat
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend
from lightnson.nn._layers import DenseLayers, Layer, Masks

from .crf_examples import Example
from .objective import Gradients, Joined, SomeRows, Truth, cut_into_batches
from .sparse_rows import SparseRows

_MOST_CELLS = 1 << 22  # of a batch's features and tables, unless one example has more
_MARKS_PER_INDEX = 16  # cost about as much as sorting it
_WORKING_COPIES = 4  # about how many arrays of the energies' size a loss and its gradient need


def _distinct(indices: Array, size: int) -> tuple[Array, Array]:
    """Return what `np.unique` does with its inverse, with no sort where there are many indices."""
    if size > len(indices) * _MARKS_PER_INDEX:
        return np.unique(indices, return_inverse=True)
    is_used = np.zeros(size, bool)
    is_used[indices] = True
    return np.flatnonzero(is_used), (is_used.cumsum() - 1)[indices]


class Design:
    """Features for N variables or edges, of which number i has the weights of group i % groups.

    Weights are (groups, width, outputs). If they are wider than the features, their last row is an
    intercept. Sparse features keep only the columns that they use, so work follows the non-zeros.

    Args:
        rows: The features, dense or CSR.
        n_groups: The number of groups.
        whole: If True, there are N / groups rows, and every group reads each of them.
    """

    def __init__(self, rows: Array, n_groups: int, whole: bool = False) -> None:
        self.width = rows.shape[1]
        self.size = rows.shape[0] * (n_groups if whole else 1)
        self.n_groups = n_groups
        self._whole = whole
        self._columns: Array | None = None
        if sparse.issparse(rows):
            self._columns, places = _distinct(rows.indices, self.width)
            arrays = rows.data, places.astype(rows.indptr.dtype), rows.indptr
            rows = sparse.csr_array(arrays, (rows.shape[0], len(self._columns)))
        self._rows = rows
        self._compiled: SparseRows | None = None

    def _by_group(self, rows: Array, whole: bool = False) -> Sequence[Array]:
        if whole or self.n_groups == 1:
            return [rows] * self.n_groups
        return [rows[group :: self.n_groups] for group in range(self.n_groups)]

    def dense(self) -> Array:
        """Return the rows with all their columns."""
        if self._columns is None:
            return self._rows
        result = np.zeros((self._rows.shape[0], self.width))
        result[:, self._columns] = self._rows.toarray()
        return result

    def compile(self) -> None:
        """Keep sparse features only in the form for `times` and for a plain `backward`."""
        if self._columns is not None and self.n_groups == 1:
            self._compiled = SparseRows(self._rows, self._columns)
            self._rows = sparse.coo_array(self._rows.shape)

    def like(self, rows: Array) -> "Design":
        """Return the design of other features for the same rows."""
        return Design(rows, self.n_groups, self._whole)

    def times(self, weights: Array) -> Array:
        """Return features @ weights, plus any intercept, (N, outputs)."""
        if self._compiled:
            out = self._compiled.times(weights[0])
            out += weights[0, self.width :].sum(axis=0)
            return out
        out = np.empty((self.size, weights.shape[2]))
        parts = self._by_group(self._rows, self._whole)
        for part, matrix, target in zip(parts, weights, self._by_group(out), strict=True):
            used = matrix[: self.width] if self._columns is None else matrix.take(self._columns, 0)
            np.add(part @ used, matrix[self.width :].sum(axis=0), out=target)
        return out

    def backward(
        self, upstream: Array, width: int, change: Callable[[Array], Array] | None = None
    ) -> Array | SomeRows:
        """Return the gradient of weights of this width, given that of `times`.

        With `change`, what that makes of the features stands in for them.
        """
        rows = change(self._rows) if change else self._rows
        used = rows.shape[1]
        out = np.empty((self.n_groups, used + width - self.width, upstream.shape[1]))
        parts = self._by_group(rows, self._whole)
        for part, gradient, target in zip(parts, self._by_group(upstream), out, strict=True):
            target[:used] = (
                self._compiled.backward(gradient) if self._compiled else part.T @ gradient
            )
            target[used:] = np.ones(len(gradient)) @ gradient
        if self._columns is None:
            return out
        return SomeRows(np.append(self._columns, np.arange(self.width, width)), out)

    def to_rows(self, upstream: Array, weights: Array) -> Array:
        """Return the gradient of dense features, given that of `times`."""
        by_variable = Design(upstream, self.n_groups).times(weights[:, : self.width].mT)
        return by_variable.reshape(len(self._rows), -1, self.width).sum(axis=1)

    def gram(self, width: int) -> Array:
        """Return each group's XᵀX, (groups, width, width), with ones for any intercept."""
        rows = self.dense()
        rows = np.hstack([rows, np.ones((len(rows), width - self.width))])
        parts = [rows] if self._whole else self._by_group(rows)
        return np.array([part.T @ part for part in parts])


class States(NamedTuple):
    """What a CRF's variables can be. State s belongs to class s // n_latent."""

    n_classes: int
    n_latent: int
    forbidden: Array  # (pairs, 2) classes that an edge must not have, in this order
    shared: bool  # if False, variable v of every example has the weights of group v; so for edges

    @property
    def size(self) -> int:
        """S, the number of states."""
        return self.n_classes * self.n_latent

    @property
    def always_feasible(self) -> bool:
        """Whether some class may be its own neighbour, so that it can fill any graph."""
        return bool(np.isfinite(self.barriers().diagonal()).any())

    def barriers(self) -> Array:
        """Return energies (S, S) that are infinite for the forbidden pairs, and else 0."""
        table = np.zeros((self.n_classes, self.n_classes))
        table[tuple(self.forbidden.T)] = np.inf
        return table.repeat(self.n_latent, axis=0).repeat(self.n_latent, axis=1)


class GraphBatch(Joined):
    """Some of the examples, as one graph of E edges and N variables.

    Attributes:
        shapes: Those of the examples' labels.
        features: The variables'.
        edges: The pairs of variables (E, 2).
        edge_features: A column of ones, followed by the user's edge features.
        table: The index of each edge's table of energies, (E,).
    """

    def __init__(self, indices: Sequence[int], everyone: Sequence[Example], states: States) -> None:
        examples = [everyone[i] for i in indices]
        self.states = states
        self.shapes = [example.shape for example in examples]
        first = np.cumsum([0, *(example.size for example in examples)])
        parts = [example.features for example in examples]
        if any(map(sparse.issparse, parts)):
            rows = sparse.vstack(
                [
                    part if isinstance(part, sparse.csr_array) else sparse.csr_array(part)
                    for part in parts
                ],
                "csr",
                np.float64,
            )
        else:
            rows = np.concatenate(parts, dtype=np.float64)
        n_groups = 1 if states.shared else examples[0].size
        self.features = Design(rows, n_groups, whole=rows.shape[0] < first[-1])
        self.edges = np.concatenate(
            [e.edges + v for e, v in zip(examples, first[:-1], strict=True)]
        )
        edge_features = np.concatenate([e.edge_features for e in examples], dtype=np.float64)
        n_groups = 1 if states.shared else max(len(examples[0].edges), 1)
        self.edge_features = Design(np.insert(edge_features, 0, 1, axis=1), n_groups)
        # Edges with features have a table each. Without any, the edges of a group share one.
        self.table = np.arange(len(self.edges))
        if edge_features.shape[1] == 0:
            self.table %= n_groups
        # The kernels prepare a table once for a run of neighbouring factors that share it.
        edges = np.argsort(self.table, kind="stable")
        flat = Flat(
            first_state=states.size * np.arange(first[-1] + 1),
            unary=np.empty(0),
            first_slot=2 * np.arange(len(edges) + 1),
            variable=self.edges[edges].ravel(),
            kind=np.full(len(edges), TABLE, np.int8),
            start=states.size**2 * self.table[edges],
            weight=np.ones(len(edges)),
            values=np.empty(0),
        )
        super().__init__(indices, first, flat)

    def with_energies(self, unary: Array, tables: Array) -> Flat:
        """Return the graph with these energies, and with the forbidden pairs."""
        if len(self.states.forbidden):
            tables = tables + self.states.barriers().ravel()
        return self.flat._replace(unary=unary.ravel(), values=tables.ravel())

    def allowed(self, known: Sequence[Array]) -> Array:
        """Return the allowed states, like `Flat.unary`, given every example's classes (V, K)."""
        return self.join(known).repeat(self.states.n_latent)

    def split(self, values: Array) -> list[Array]:
        """Split values (N, ...) by example, and give each part the shape of its labels."""
        parts = zip(super().split(values), self.shapes, strict=True)
        return [part.reshape(*shape, *values.shape[1:]) for part, shape in parts]

    def split_states(self, probabilities: Array) -> list[Array]:
        """Add up each class's states, and split the result (N, K) by example."""
        by_state = probabilities.reshape(self.n_variables, self.states.n_classes, -1)
        return self.split(by_state.sum(axis=2))


def has_loop(edges: Array) -> bool:
    """Return whether these edges (E, 2) form a loop."""
    if (np.diff(edges.max(axis=1)) > 0).all():  # each brings a new variable, as in a chain
        return False
    n = edges.max() + 1
    if len(edges) >= n:
        return True
    graph = sparse.csr_array((np.ones(len(edges)), edges.T), (n, n))
    n_components, _ = csgraph.connected_components(graph, directed=False)
    return bool(len(edges) > n - n_components)  # a forest has exactly that many edges


def make_batches(
    examples: Sequence[Example],
    order: Iterable[int],
    size: int,
    states: States,
    hidden: Sequence[int] = (),
) -> Iterator[GraphBatch]:
    """Group the examples that are not empty, in this order, into about `size` variables.

    Those with loops are kept apart from the others.
    """
    loopy = {i: has_loop(examples[i].edges) for i in order if examples[i].size}

    def share(example: Example) -> float:
        """Return how much of a batch an example fills, by its variables or by its memory."""
        n_rows, n_features = example.features.shape
        # An MLP keeps its layers' activations, and a dense copy of the features.
        activations = n_features + sum(hidden) if hidden else 0
        cells = example.size * states.size + n_rows * activations
        if example.edge_features.size:
            cells += len(example.edges) * states.size**2
        what = f"the energies and activations of an example of {example.shape} variables"
        refuse_large(what, _WORKING_COPIES * cells)
        return max(example.size / size, (example.features.size + cells) / _MOST_CELLS)

    for with_loops in False, True:
        indices = [i for i in loopy if loopy[i] == with_loops]
        for part in cut_into_batches(indices, [share(examples[i]) for i in indices]):
            yield GraphBatch(part, examples, states)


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
