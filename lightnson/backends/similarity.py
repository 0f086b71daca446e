"""How alike two rows are to a Gaussian process: a Matérn 3/2 term and an exponential one."""

import numpy as np

from .arrays import Array


def distances(a: Array, b: Array, out: Array | None = None) -> Array:
    """Return the Euclidean distance between each row of a and each of b."""
    squares = np.matmul(-2 * a, b.T, out=out)
    squares += np.vecdot(a, a)[:, None]
    squares += np.vecdot(b, b)
    return np.sqrt(np.maximum(squares, 0, out=squares), out=squares)


def similarity(rows: Array, points: Array, variances: Array) -> Array:
    """Return v₀ (1 + r₀) exp(-r₀) + v₁ exp(-r₁), (n, M), for rows (2, n, V) and points (2, V, M).

    Each term has its own variance v, and its own coordinates for the distance r.
    """
    # Two arrays serve all the steps, since allocating takes as long as the arithmetic.
    term = distances(rows[0], points[0].T)
    total = np.log(variances[0]) - term
    np.exp(total, out=total)
    term += 1
    total *= term
    np.subtract(np.log(variances[1]), distances(rows[1], points[1].T, term), out=term)
    total += np.exp(term, out=term)
    return total
