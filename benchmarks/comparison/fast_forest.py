"""Evaluate a LightGBM model on many rows at once, with the same answers as its own `predict`.

Treeffuser calls its trees at every step of every draw, which takes minutes on one task. LightGBM
walks a tree for each row. Here each split is tested on a block of rows, without branches: a row
that goes right rules out the leaves on the left, and its leaf is the first one that remains.
"""

from typing import Any

import numba
import numpy as np
from numba.cpython.unsafe.numbers import trailing_zeros
from numpy.typing import NDArray

from benchmarks.tasks import Floats

BLOCK_ROWS = 256  # few enough that their columns stay in the cache
ALL_LEAVES = np.uint64(2**64 - 1)  # a bit for each leaf, so a tree may have 64
CHECKED_ROWS = 20  # of each call, against LightGBM


@numba.njit
def _sum_of_trees(
    x: Floats,
    columns: NDArray[np.int64],
    thresholds: Floats,
    survivors: NDArray[np.uint64],
    leaves: Floats,
) -> Floats:
    total = np.zeros(len(x))
    for start in range(0, len(x), BLOCK_ROWS):
        block = np.ascontiguousarray(x[start : start + BLOCK_ROWS].T)
        block_total = total[start : start + BLOCK_ROWS]
        possible = np.empty(len(block_total), np.uint64)
        for tree in range(len(leaves)):
            possible[:] = ALL_LEAVES
            for split in range(columns.shape[1]):
                values = block[columns[tree, split]]
                threshold = thresholds[tree, split]
                if_right = survivors[tree, split]
                for row in range(len(possible)):
                    possible[row] &= if_right if values[row] > threshold else ALL_LEAVES
            for row in range(len(possible)):
                block_total[row] += leaves[tree, trailing_zeros(possible[row])]
    return total


class FastForest:
    """Stands in for a fitted `LGBMRegressor` whose inputs are numbers, with none missing."""

    def __init__(self, model: Any) -> None:
        self._model = model
        trees = model.booster_.dump_model()["tree_info"]
        self._leaves = np.zeros((len(trees), model.num_leaves))
        # A split stands at the last leaf on its left. Unused places rule nothing out.
        splits_shape = len(trees), model.num_leaves - 1
        self._columns = np.zeros(splits_shape, np.int64)
        self._thresholds = np.zeros(splits_shape)
        self._survivors = np.full(splits_shape, ALL_LEAVES)
        for index, tree in enumerate(trees):
            self._read(index, tree["tree_structure"], 0)

    def _read(self, tree: int, node: dict[str, Any], first: int) -> int:
        """Store a subtree whose leaves are numbered from `first`, and return the next number."""
        if "leaf_value" in node:
            self._leaves[tree, first] = node["leaf_value"]
            return first + 1
        first_on_right = self._read(tree, node["left_child"], first)
        place = tree, first_on_right - 1
        self._columns[place] = node["split_feature"]
        self._thresholds[place] = node["threshold"]
        self._survivors[place] = ~np.uint64(2**first_on_right - 2**first)
        return self._read(tree, node["right_child"], first_on_right)

    def predict(self, x: Floats, **options: Any) -> Floats:
        """Return the model's prediction for each row of x (n, F)."""
        total = _sum_of_trees(x, self._columns, self._thresholds, self._survivors, self._leaves)
        expected = self._model.predict(x[:CHECKED_ROWS], **options)
        np.testing.assert_allclose(total[:CHECKED_ROWS], expected, atol=1e-9)
        return total
