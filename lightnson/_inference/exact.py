"""The exact engine: each output's marginal as a mixture of its own kernels.

Where a parent changes only its child's weights, those weights averaged over the parent's
marginal are the child's marginal weights. That average is a one-dimensional integral.

The CRPS is ∫ (F(t) - [t ≥ y])² dt. A grid through every kernel would cost the square of their
number. But the integrand is monotone on each side of y, so a piece's error is at most its width
times the integrand's change over it. Halving the pieces where that bound is largest finds narrow
kernels wherever they lie.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from lightnson._outputs.base import Output
from lightnson._outputs.outputs import Outputs
from lightnson.backends.arrays import Array
from lightnson.backends.domains import PLAIN, REAL_LINE, Domain
from lightnson.backends.families import FAMILIES, GAUSSIAN, Family
from lightnson.backends.layout import FARTHEST, Layout, Node
from lightnson.backends.protocol import Backend

from .components import BATCH, Component, joint_kernels

_TAILS = np.array([1e-9, 1e-7, 1e-5, 1e-3, 0.02, 0.2])
_LEVELS = np.concatenate([_TAILS, [0.5], 1 - _TAILS[::-1]])  # each kernel's cuts in the grid
_MOST_SPLITS = 64
_GRID_CELLS = 1 << 21  # kernels × rows × points that are evaluated at once
_GAUSS_POINTS = 3  # in each piece of the grid
# The weights have converged once they change by less than `tol` over this, or by rounding alone.
_TOLERANCE_MARGIN = 50
_ROUNDING_CHANGE = 2e-6
_DEFAULT_TOL = 1e-3
_MOST_STEPS = 100  # towards a quantile; halving alone exhausts a float's digits in half as many
_LAST_STEP = 1e-4  # as a share of the tail's mass; Newton's method leaves about its square
_SPILLED = 1e-4  # the mass beyond an output's ends that a closed form for its moments may ignore
# Midpoints in asinh(u), which reach 900 bandwidths into heavy tails.
_ASINH_GRID = (np.arange(-150, 150) + 0.5) / 20
# A mean of many kernels takes one in a few of them, as far out as they have this share of the mass.
_KERNELS_PER_STRIDE = 9
_MOST_STRIDE = 5
_LEAST_MASS = 1e-8

_TAIL = 1e-7  # the mass that is left out at each end; the integrand is its square there
_ROUNDS = 24  # so that a piece can shrink to 1e-7 of the whole range
_HALVED_IN_A_ROUND = 8  # pieces of each row


def log_odds(shares: Array) -> Array:
    """Return log(p / (1 - p))."""
    return np.log(shares) - np.log1p(-shares)


class Kernels(NamedTuple):
    """A one-dimensional mixture for each of n rows. The arrays are (n, N)."""

    family: Family
    weights: Array
    centres: Array
    bandwidths: Array
    domain: Domain = REAL_LINE  # at whose walls they are truncated

    def take(self, rows: Array) -> "Kernels":
        """Return some of the rows."""
        weights, centres, bandwidths = (part[rows] for part in self[1:4])
        return self._replace(weights=weights, centres=centres, bandwidths=bandwidths)

    @property
    def _walls(self) -> list[Array]:
        """u (n, N, 1) at the lower wall, and at the upper."""
        ends = (np.full((len(self.centres), 1), z) for z in (self.domain.low, self.domain.high))
        return [np.clip(self.standardised(end), -FARTHEST, FARTHEST) for end in ends]

    def _log_mass_up_to(self, u: Array) -> Array:
        low, high = self._walls
        u = np.clip(u, low, high)
        return self.family.log_mass(low, u, u - low) - self.family.log_mass(low, high, high - low)

    def cdf(self, z: Array) -> Array:
        """Return each kernel's mass (n, N, M) below z (n, M)."""
        u = self.standardised(z)
        return self.family.cdf(u) if self.domain.kind == PLAIN else np.exp(self._log_mass_up_to(u))

    def log_density(self, z: Array) -> Array:
        """Return the log of each kernel's density (n, N, M) in u, for z between the walls."""
        log_density = self.family.log_density(self.standardised(z))
        if self.domain.kind == PLAIN:
            return log_density
        low, high = self._walls
        return log_density - self.family.log_mass(low, high, high - low)

    def at(self, u: Array) -> Array:
        """Return the points (n, N, len(u)) of each kernel that have the levels of u under κ."""
        if self.domain.kind != PLAIN:
            u = self.family.confine(u, *self._walls)
        return self.centres[..., None] + self.bandwidths[..., None] * u

    def standardised(self, z: Array) -> Array:
        """Return u (n, N, M) for z (n, M)."""
        return (z[:, None] - self.centres[..., None]) / self.bandwidths[..., None]


def _linked(node: Node) -> bool:
    """Return whether the centre of any of the node's dimensions follows another dimension."""
    return node.first_link != tuple(range(len(node.first_link)))


def _has_kernel_marginals(node: Node, layout: Layout) -> bool:
    domains = [layout.domains[output] for output in node.outputs]
    if len(node.parents) > 1 or any(d.has_cells or not d.ordered for d in domains):
        return False
    if node.parents and min(node.first_link[1:]) == 0:  # a centre follows the parent
        return False
    # A linked output is a sum of several draws, and only the Gaussian keeps its shape in a sum.
    gaussian = layout.family.code == GAUSSIAN and all(d.kind == PLAIN for d in domains)
    return len(node.outputs) == 1 or not _linked(node) or gaussian


def applies(layout: Layout) -> bool:
    """Return whether every output's marginal is a mixture of its own kernels."""
    return all(_has_kernel_marginals(node, layout) for node in layout.nodes)


def _average_weights(
    backend: Backend, component: Component, node: Node, parent: Kernels, edges: Array, splits: int
) -> Array:
    """Integrate the node's weights by Gauss-Legendre, in `splits` pieces between two edges."""
    unit, unit_weights = np.polynomial.legendre.leggauss(_GAUSS_POINTS)
    unit = ((np.arange(splits)[:, None] + (unit + 1) / 2) / splits).ravel()
    widths = np.diff(edges)[..., None]
    points = (edges[:, :-1, None] + widths * unit).reshape(len(edges), -1)
    densities = np.exp(parent.log_density(points))
    mass = ((parent.weights / parent.bandwidths)[:, None] @ densities)[:, 0]
    mass *= (widths * np.tile(unit_weights, splits)).reshape(points.shape)
    # Only the parent's row is ever written or read, so the others take no memory.
    z = np.empty((max(node.parents) + 1, *points.shape), component.layout.dtype)
    z[node.parents[0]] = points
    given = backend.condition(component.layout, component.theta, z, node.outputs[0])
    weights = np.einsum("knm,nm->nk", np.exp(given.log_weights), mass)
    return weights / weights.sum(axis=1, keepdims=True)


def _child_weights(
    backend: Backend, component: Component, node: Node, parent: Kernels, gates: Kernels, tol: float
) -> tuple[Array, bool]:
    """Return a node's marginal weights (n, N), and whether every row's grid converged.

    The grid resolves the parent's kernels and the node's parent-side kernels, the `gates`.
    """
    cuts = parent.family.quantile(_LEVELS)
    parent_edges = parent.at(cuts).reshape(len(parent.weights), -1)
    gate_edges = gates.at(cuts).reshape(len(gates.weights), -1)
    lowest = parent_edges.min(axis=1, keepdims=True)
    highest = parent_edges.max(axis=1, keepdims=True)
    edges = np.sort(np.hstack([parent_edges, np.clip(gate_edges, lowest, highest)]))
    allowed_change = max(tol / _TOLERANCE_MARGIN, _ROUNDING_CHANGE)
    weights = np.full(gates.weights.shape, np.inf)
    rows = np.arange(len(edges))
    splits = 1
    while len(rows) and splits <= _MOST_SPLITS:
        before = weights[rows]
        cells_per_row = _GAUSS_POINTS * splits * edges.shape[1] * weights.shape[1]
        step = max(1, _GRID_CELLS // cells_per_row)
        for part in np.split(rows, range(step, len(rows), step)):
            weights[part] = _average_weights(
                backend, component.take(part), node, parent.take(part), edges[part], splits
            )
        rows = rows[np.abs(weights[rows] - before).max(axis=1) > allowed_change]
        splits *= 2
    return weights, not len(rows)


class Marginal(NamedTuple):
    """One output's posterior for n rows: the components' kernels together, and the map to y."""

    parts: list[Kernels]
    output: Output
    inverse: Callable[[Array], Array]  # the output's, for z (n, M), perhaps compiled
    tol: float | None

    def _cdf(self, z: Array) -> Array:
        return sum((k.weights[:, None] @ k.cdf(z))[:, 0] for k in self.parts)

    def cdf(self, y: Array) -> Array:
        """Return the mass at or below y, which is (n,) or (n, M)."""
        low, high = self.output.support
        z, _ = self.output.forward(y)
        inside = np.clip(self._cdf(z.reshape(len(y), -1)), 0, 1).reshape(y.shape)
        below = y <= low if self.output.map.bounds else y < low  # what falls beyond is moved there
        return np.where(below, 0.0, np.where(y >= high, 1.0, inside))

    def _own_quantiles(self, levels: Array) -> Array:
        """Return each kernel's own quantiles, as z (n, N, levels)."""
        return np.hstack([k.at(k.family.quantile(levels)) for k in self.parts])

    def reach(self, tail: float) -> tuple[Array, Array]:
        """Return the values of y (n,) below and above which no kernel has more mass than `tail`."""
        each = self._own_quantiles(np.array([tail, 1 - tail]))
        low, high = each.min(axis=(1, 2)), each.max(axis=(1, 2))
        return self.output.inverse(low), self.output.inverse(high)

    def _density(self, z: Array) -> Array:
        """Return the density of z (n, M)."""
        return sum(
            ((k.weights / k.bandwidths)[:, None] @ np.exp(k.log_density(z)))[:, 0]
            for k in self.parts
        )

    def take(self, rows: Array) -> "Marginal":
        """Return some of the rows."""
        return self._replace(parts=[kernels.take(rows) for kernels in self.parts])

    def quantile(self, levels: Array) -> Array:
        """Return the quantiles of y (levels, n), which lie between the kernels' own.

        Newton's method works on the log odds, which are nearly straight. Where it would leave the
        bracket, or has not halved its step, the bracket is halved instead.
        """
        each = self._own_quantiles(levels)
        low, high = each.min(axis=1), each.max(axis=1)
        z = (np.hstack([k.weights for k in self.parts])[:, None] @ each)[:, 0].clip(low, high)
        wanted = log_odds(levels)
        last_step = np.full(z.shape, np.inf)
        is_open = high > low
        for _ in range(_MOST_STEPS):
            if not len(rows := np.flatnonzero(is_open.any(axis=1))):
                break
            own, at = self if len(rows) == len(z) else self.take(rows), z[rows]
            cdf = own._cdf(at).clip(0, 1)
            below = np.where(cdf < levels, at, low[rows])
            above = np.where(cdf < levels, high[rows], at)
            with np.errstate(all="ignore"):
                error = log_odds(cdf) - wanted
                step = -error * cdf * (1 - cdf) / own._density(at)
            is_sound = (below <= at + step) & (at + step <= above)
            is_sound &= np.abs(step) <= last_step[rows] / 2
            step = np.where(is_sound, step, (below + above) / 2 - at) * is_open[rows]
            low[rows], high[rows], z[rows], last_step[rows] = below, above, at + step, np.abs(step)
            is_open[rows] &= ~(is_sound & (np.abs(error) < _LAST_STEP)) & (at + step != at)
        return self.inverse(z).T

    def mean(self) -> Array:
        """Return the mean, (n,). Without a `tol`, many kernels make up for a coarser grid."""
        n_kernels = sum(kernels.weights.shape[1] for kernels in self.parts)
        stride = min(max(n_kernels // _KERNELS_PER_STRIDE, 1), _MOST_STRIDE)
        return self.moments(stride if self.tol is None else 1)[0]

    def moments(self, stride: int = 1) -> tuple[Array, Array]:
        """Return the mean and the standard deviation, each (n,). With a `stride`, only the mean."""
        result = np.empty((2, len(self.parts[0].weights)))
        plain = np.full(
            result.shape[1], self.output.map.affine and self.output.domain.kind == PLAIN
        )
        if plain.any() and np.isfinite(self.output.support).any():
            ends, _ = self.output.forward(np.array([self.output.support]))
            plain = np.diff(self._cdf(np.clip(ends, -FARTHEST, FARTHEST)))[:, 0] > 1 - _SPILLED
        for in_closed_form in {*plain.tolist()}:
            rows = np.flatnonzero(plain == in_closed_form)
            step = len(rows) if in_closed_form else BATCH * stride
            for part in np.split(rows, range(step, len(rows), step)):
                result[:, part] = self.take(part)._moments(in_closed_form, stride)
        return result[0], result[1]

    def _moments(self, in_closed_form: bool, stride: int) -> tuple[Array, Array]:
        means = []
        variances = []
        for kernels in self.parts:
            if in_closed_form:
                means.append(self.inverse(kernels.centres))
                spread = kernels.bandwidths * self.output.map.scale
                variances.append(kernels.family.variance * spread**2)
                continue
            u, mass = _quadrature(kernels.family, stride)
            z = kernels.at(u)
            y = self.inverse(z.reshape(len(z), -1)).reshape(z.shape)
            means.append(y @ mass)
            is_wanted = stride == 1
            variances.append((y - means[-1][..., None]) ** 2 @ mass if is_wanted else means[-1] * 0)
        weights = np.hstack([k.weights for k in self.parts])
        centres = np.hstack(means)
        offsets = centres - centres[:, :1]
        shift = (weights * offsets).sum(axis=1)
        offsets -= shift[:, None]
        # The variance within the kernels, and that between their means.
        variance = (weights * (np.hstack(variances) + offsets**2)).sum(axis=1)
        return centres[:, 0] + shift, np.sqrt(variance)


@cache
def _quadrature(family: Family, stride: int) -> tuple[Array, Array]:
    """Return points u, and their shares of κ."""
    grid = _ASINH_GRID[stride // 2 :: stride]
    mass = np.exp(family.log_density(np.sinh(grid))) * np.cosh(grid)
    kept = mass > (_LEAST_MASS if stride > 1 else 0)
    return np.sinh(grid[kept]), mass[kept] / mass[kept].sum()


def _by_family(parts: Sequence[Kernels]) -> list[Kernels]:
    """Join the kernels of each family, so that they take fewer calls."""
    joined = []
    for family in FAMILIES.values():
        if own := [kernels for kernels in parts if kernels.family is family]:
            weights, centres, bandwidths = (
                np.hstack(a) for a in zip(*(k[1:4] for k in own), strict=True)
            )
            joined.append(Kernels(family, weights, centres, bandwidths, own[0].domain))
    return joined


def marginals(
    backend: Backend, components: Sequence[Component], outputs: Outputs, tol: float | None
) -> tuple[list[Marginal], bool]:
    """Return every output's marginal, and whether all the integrals converged."""
    parts: list[list[Kernels]] = [[] for _ in outputs.columns]
    converged = True
    for component in components:
        layout = component.layout
        found: dict[int, Kernels] = {}
        for index, node in enumerate(layout.nodes):
            weights, centres, bandwidths = joint_kernels(component, index)
            widths = np.linalg.norm(bandwidths, axis=-1)
            if node.parents:
                gates = Kernels(layout.family, weights, centres[..., 0], widths[..., 0])
                parent = found[node.parents[0]]
                weights, done = _child_weights(
                    backend, component, node, parent, gates, tol or _DEFAULT_TOL
                )
                converged &= done
            for j, output in enumerate(node.outputs, len(node.parents)):
                found[output] = Kernels(
                    layout.family, weights, centres[..., j], widths[..., j], layout.domains[output]
                )
                parts[output].append(found[output]._replace(weights=weights * component.weight))
    return [
        Marginal(_by_family(own), outputs.columns[j], partial(outputs.inverse, backend, j), tol)
        for j, own in enumerate(parts)
    ], converged


def _halve_worst(marginal: Marginal, y: Array, edges: Array, cdf: Array) -> tuple[Array, Array]:
    """Return the edges (n, M) and the CDF there, with the pieces of the largest bounds halved."""
    step = edges[:, :-1] >= y
    change = np.abs((cdf[:, 1:] - step) ** 2 - (cdf[:, :-1] - step) ** 2)
    worst = np.argsort(np.diff(edges) * change)[:, -_HALVED_IN_A_ROUND:]
    middles = np.take_along_axis(edges[:, :-1] + np.diff(edges) / 2, worst, axis=1)
    edges = np.hstack([edges, middles])
    cdf = np.hstack([cdf, marginal.cdf(middles)])
    order = np.argsort(edges)
    return np.take_along_axis(edges, order, axis=1), np.take_along_axis(cdf, order, axis=1)


def exact_crps(marginal: Marginal, y: Array) -> Array:
    """Return the CRPS of each row's value y (n,), or NaN where that is NaN."""
    low, high = marginal.reach(_TAIL)
    # Beyond the mass the integrand is 1, so a value there adds just its distance.
    nearest = np.clip(np.nan_to_num(y), low, high)
    beyond = np.abs(y - nearest)
    nearest = nearest[:, None]
    even = np.linspace(low, high, _HALVED_IN_A_ROUND, axis=1)
    edges = np.sort(np.hstack([even, nearest]))
    cdf = marginal.cdf(edges)
    for _ in range(_ROUNDS):
        edges, cdf = _halve_worst(marginal, nearest, edges, cdf)

    step = edges[:, :-1] >= nearest
    widths = np.diff(edges)
    middle_cdf = marginal.cdf(edges[:, :-1] + widths / 2)
    at_ends = (cdf[:, :-1] - step) ** 2 + (cdf[:, 1:] - step) ** 2
    simpson = (at_ends + 4 * (middle_cdf - step) ** 2) / 6
    return (widths * simpson).sum(axis=1) + beyond
