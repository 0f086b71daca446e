"""Independent statements of the truth. Nothing here imports the library."""

import itertools

import numpy as np
from scipy import special, stats

KERNELS = {
    "gaussian": stats.norm(),
    "student_t": stats.t(4),
    "laplace": stats.laplace(),
    "logistic": stats.logistic(),
}


def mixture_log_prob(kernel, weights, centers, bandwidths, y):
    """log Σ w |det B|⁻¹ κ(B⁻¹(y - μ)) for y (..., d). The weights are taken as they are."""
    terms = []
    for w, mu, b in zip(weights, centers, bandwidths, strict=True):
        u = (y - mu) @ np.linalg.inv(b).T
        with np.errstate(divide="ignore"):
            log_weight = np.log(w / abs(np.linalg.det(b)))
        terms.append(log_weight + KERNELS[kernel].logpdf(u).sum(axis=-1))
    return special.logsumexp(terms, axis=0)


def central_differences(f, array, indices=None, step=1e-6):
    """The derivatives of f() with respect to entries of an array that it reads."""
    result = []
    for index in np.ndindex(array.shape) if indices is None else indices:
        kept, values = array[index], []
        for sign in (1, -1):
            array[index] = kept + sign * step
            values.append(f())
        array[index] = kept
        result.append((values[0] - values[1]) / (2 * step))
    return np.array(result).reshape(array.shape if indices is None else -1)


def assert_gradient(analytic, numeric, largest=None):
    largest = np.abs(numeric).max(initial=0) if largest is None else largest
    np.testing.assert_allclose(analytic, numeric, rtol=0, atol=1e-6 * largest + 1e-8)


def gauss_legendre(edges, order=8):
    """Nodes and weights of a composite rule between these edges."""
    unit, weights = np.polynomial.legendre.leggauss(order)
    edges = np.unique(edges)
    widths = np.diff(edges)[:, None] / 2
    return (edges[:-1, None] + widths * (unit + 1)).ravel(), (widths * weights).ravel()


def line_rule(centres, widths, order=6):
    """A rule for the real line, with edges at these kernels' centres and far into their tails."""
    steps = 2.0 ** np.arange(-1, 10)
    offsets = np.concatenate([-steps, [0], steps])
    return gauss_legendre(np.ravel(centres)[:, None] + np.ravel(widths)[:, None] * offsets, order)


def sinh_rule(centre, scale, n, reach=9.0):
    """The midpoint rule in asinh((y - centre) / scale)."""
    angle = (np.arange(n) + 0.5) / n * 2 * reach - reach
    return centre + scale * np.sinh(angle), scale * np.cosh(angle) * 2 * reach / n


class Grid:
    """A density tabulated on a product of one-dimensional rules."""

    def __init__(self, log_density, rules):
        self.axes = [nodes for nodes, _ in rules]
        self.points = np.stack(np.meshgrid(*self.axes, indexing="ij"), axis=-1)
        self.log_density = log_density(self.points.reshape(-1, len(rules))).reshape(
            self.points.shape[:-1]
        )
        mass = np.exp(self.log_density)
        for axis, (_, weights) in enumerate(rules):
            mass = mass * weights.reshape(-1, *[1] * (len(rules) - 1 - axis))
        self.total = mass.sum()
        self.mass = mass / self.total

    def marginal(self, axis):
        return self.mass.sum(axis=tuple(a for a in range(self.mass.ndim) if a != axis))

    def mean(self):
        return np.array([self.marginal(a) @ nodes for a, nodes in enumerate(self.axes)])

    def covariance(self):
        centred = (self.points - self.mean()).reshape(-1, len(self.axes))
        return (centred.T * self.mass.ravel()) @ centred

    def std(self):
        return np.sqrt(np.diag(self.covariance()))

    def quantile(self, levels):
        marginals = [self.marginal(axis) for axis in range(len(self.axes))]
        pairs = zip(marginals, self.axes, strict=True)
        return np.array([np.interp(levels, np.cumsum(m) - m / 2, nodes) for m, nodes in pairs]).T


def gaussian_condition(mean, covariance, given, values):
    """The mean and covariance of the other dimensions."""
    rest = [i for i in range(len(mean)) if i not in given]
    slopes = np.linalg.solve(covariance[np.ix_(given, given)], covariance[np.ix_(given, rest)]).T
    remainder = covariance[np.ix_(rest, rest)] - slopes @ covariance[np.ix_(given, rest)]
    return mean[rest] + slopes @ (values - mean[given]), remainder


def best_spanning_tree(weights):
    """The maximum spanning tree, by trying every set of edges."""
    d = len(weights)

    def spans(edges):
        reach = np.eye(d)
        for i, j in edges:
            reach[i, j] = reach[j, i] = 1
        return np.linalg.matrix_power(reach, d).all()

    trees = filter(spans, itertools.combinations(itertools.combinations(range(d), 2), d - 1))
    return {frozenset(edge) for edge in max(trees, key=lambda t: sum(weights[e] for e in t))}
