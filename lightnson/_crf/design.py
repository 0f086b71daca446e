"""The features that a CRF's weights multiply, in one batch."""

from collections.abc import Callable, Sequence

import numpy as np
from scipy import sparse

from lightnson._learning.objective import SomeRows
from lightnson.backends.arrays import Array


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
            self._columns, places = np.unique(rows.indices, return_inverse=True)
            arrays = rows.data, places.astype(rows.indptr.dtype), rows.indptr
            rows = sparse.csr_array(arrays, (rows.shape[0], len(self._columns)))
        self._rows = rows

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

    def drop_zeros(self) -> None:
        """Forget the zeros that sparse features hold."""
        if self._columns is not None:
            self._rows.eliminate_zeros()

    def like(self, rows: Array) -> "Design":
        """Return the design of other features for the same rows."""
        return Design(rows, self.n_groups, self._whole)

    def times(self, weights: Array) -> Array:
        """Return features @ weights, plus any intercept, (N, outputs)."""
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
            target[:used] = part.T @ gradient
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
