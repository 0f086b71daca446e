"""How the nodes of outputs on a grid read the encoder's maps, each at its own place.

A parameter's slot says what it is to its output: the shift, the first kernel's centre, the second
parent's shift. A slot's weights are those that all places share, plus the place's own.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.layout import GROUPS, Layout
from lightnson.backends.protocol import Backend, Connection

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
