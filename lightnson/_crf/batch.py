"""Several of a CRF's examples as one graph."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse

from lightnson._base.limits import refuse_large
from lightnson._factor_graphs.kernels.flat import TABLE, Flat
from lightnson._learning.loss import Joined, cut_into_batches
from lightnson.backends.arrays import Array

from .design import Design
from .examples import Example
from .structure import has_loop

_MOST_CELLS = 1 << 22  # of a batch's features and tables, unless one example has more
_WORKING_COPIES = 4  # about how many arrays of the energies' size a loss and its gradient need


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

    def allowed(self, classes: Sequence[Array]) -> Array:
        """Return the allowed states, like `Flat.unary`, given every example's classes (V, K)."""
        return self.join(classes).repeat(self.states.n_latent)

    def split(self, values: Array) -> list[Array]:
        """Split values (N, ...) by example, and give each part the shape of its labels."""
        parts = zip(np.split(values, self.first[1:-1]), self.shapes, strict=True)
        return [part.reshape(*shape, *values.shape[1:]) for part, shape in parts]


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
