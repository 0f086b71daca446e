"""Sparse features times weights, and the gradient back. Plain twin: SciPy's products."""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from lightnson._factor_graphs.kernels.flat import STEP
from lightnson.backends.arrays import Array
from lightnson.backends.cpu.access import item, load_narrow, narrow_zeros, store
from lightnson.backends.cpu.jit import kernel


@kernel
def _product(starts: Array, columns: Array, values: Array, dense: Array, out: Array) -> None:
    """Write a CSR matrix times a flattened dense one. With no `values`, they are all 1.

    Lanes run on into the next row of `dense`, and those sums are never stored.
    """
    width = out.shape[1]
    for row in range(out.shape[0]):
        for lane in range(0, width, STEP):
            sums = narrow_zeros(out)
            for i in range(item(starts, row), item(starts, row + 1)):
                term = load_narrow(dense, item(columns, i) * width + lane)
                sums += item(values, i) * term if len(values) else term
            store(out, (row, lane), sums)


class _Compressed(NamedTuple):
    """A CSR matrix without its zeros, and without its values if they are all 1, as in text."""

    starts: Array
    columns: Array
    values: Array

    @classmethod
    def of(cls, matrix: Array) -> "_Compressed":
        values = np.empty(0) if (matrix.data == 1).all() else matrix.data.astype(np.float64)
        return cls(matrix.indptr.astype(np.int64), matrix.indices.astype(np.int32), values)

    def times(self, dense: Array) -> Array:
        out = np.empty((len(self.starts) - 1, dense.shape[1]))
        _product(*self, np.require(dense, np.float64, ["C", "W"]).reshape(-1), out)
        return out


class SparseRows:
    """A sparse matrix (N, F), whose products take time by its entries and not by its width."""

    def __init__(self, matrix: Array, used: Array) -> None:
        """Take a CSR matrix that has only the `used` columns of all."""
        matrix = matrix.copy()
        matrix.eliminate_zeros()
        self._used = used
        rows = _Compressed.of(matrix)
        self._rows = rows._replace(columns=used[rows.columns].astype(np.int32))

    @cached_property
    def _by_column(self) -> _Compressed:
        starts, columns, values = self._rows
        arrays = values if len(values) else np.ones(len(columns)), self._used.searchsorted(columns)
        matrix = sparse.csr_array((*arrays, starts), (len(starts) - 1, len(self._used)))
        return _Compressed.of(matrix.T.tocsr())

    def times(self, weights: Array) -> Array:
        """Return the product (N, outputs) with weights that have a row for each of all columns."""
        return self._rows.times(weights)

    def backward(self, upstream: Array) -> Array:
        """Return the gradient of the used rows of the weights, given that of `times`."""
        return self._by_column.times(upstream)
