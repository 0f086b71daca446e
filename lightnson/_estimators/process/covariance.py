"""What a Gaussian process sees of a row, its covariance function, and how that is learned."""

import math
from typing import NamedTuple

import numpy as np

from lightnson._tables.numbers import compress, decompress
from lightnson._tables.scaling import MANY_ROWS
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.similarity import distances, similarity

N_KNOTS = 32
_STRETCH = 8  # a value stays linear this many times farther out than in compact units
_SOFT_LIMIT = 4.0  # to which distances see a view clipped
_LEVEL_SIZE = 1.4  # so that two levels lie as far apart as the two values of a standardised flag
_ROOT_3 = math.sqrt(3)
_TOUCHING = 1e-6  # a shorter distance is rounding, which the rough term's slope would magnify
_LEAST_NOISE = 1e-8  # as a variance; it keeps the matrices positive definite

_RATE = 0.4
_LAST_RATE = 0.02
_BETAS = 0.6, 0.8
_RELEVANCE_DEVIATION = 2.0  # of the Gaussian prior on a relevance's logarithm
# Distances may run along mixtures of the views. Each view's row of that matrix has a prior of this
# length, and learns more slowly.
_MIXING_LENGTH = 1.5
_MIXING_RATE = 0.3
MOST_MIXED = 128  # views; more are not mixed
_DEGREES = 10  # of the Student-t noise, from which each row gets its own factor
_EVEN_STEPS = 6  # before that begins


class Views(NamedTuple):
    """Each number as its value, its rank and a flag for a gap; each level as an indicator."""

    valued: Array  # these list the compact columns that give each kind of view
    ranked: Array
    flagged: Array
    matched: Array
    codes: Array  # that the matched columns must have
    knots: Array  # (ranked, knots) values, each the mean of several rows
    ranks: Array  # and their standardised ranks

    @classmethod
    def of(cls, x: Array, n_levels: list[int], with_ranks: bool) -> "Views":
        """Plan them for compact inputs like x (n, C)."""
        valued = np.flatnonzero(np.equal(n_levels, 0))
        known = [np.sort(column[~np.isnan(column)]).astype(np.float64) for column in x.T[valued]]
        graded = [len(np.unique(v)) > 2 and len(v) >= 2 * MANY_ROWS and with_ranks for v in known]
        knots, ranks = np.empty((2, sum(graded), N_KNOTS))
        for i, values in enumerate(v for v, wanted in zip(known, graded, strict=True) if wanted):
            size = max(len(values) // N_KNOTS, MANY_ROWS)
            firsts = np.linspace(0, len(values) - size, N_KNOTS).astype(int)
            knots[i] = values[firsts[:, None] + np.arange(size)].mean(axis=1).astype(np.float32)
            middles = sum(np.searchsorted(knots[i], knots[i], side) for side in ("left", "right"))
            ranks[i] = (middles - np.mean(middles)) / (np.std(middles) or 1)
        return cls(
            valued=valued,
            ranked=valued[np.array(graded, bool)],
            flagged=valued[np.isnan(x[:, valued]).any(axis=0)],
            matched=np.arange(len(n_levels)).repeat(np.array(n_levels, int)),
            codes=np.array([code for count in n_levels for code in range(count)], int),
            knots=knots,
            ranks=ranks,
        )

    @property
    def columns(self) -> Array:
        """The compact column that each view reads."""
        return np.concatenate([self.valued, self.ranked, self.flagged, self.matched])

    @property
    def owners(self) -> Array:
        """Which relevance each view has. A column's levels share one."""
        n_own = len(self.columns) - len(self.matched)
        return np.append(np.arange(n_own), n_own + np.unique(self.matched, return_inverse=True)[1])

    def apply(self, x: Array) -> Array:
        """Return the views (n, V) of compact inputs, in float64. Those of a gap are 0."""
        ranks = list(map(np.interp, x.T[self.ranked], self.knots, self.ranks))
        values = _STRETCH * compress(decompress(x[:, self.valued].astype(np.float64)) / _STRETCH)
        levels = _LEVEL_SIZE * (x[:, self.matched] == self.codes)
        parts = (values, *ranks, np.isnan(x[:, self.flagged]), levels)
        views = np.column_stack(parts)
        views[np.isnan(views)] = 0
        return views


class Scaled(NamedTuple):
    """Some rows' views (n, V), as each term of a covariance measures them."""

    smooth: Array
    rough: Array
    linear: Array

    def take(self, rows: Array | slice) -> "Scaled":
        """Return some of the rows."""
        return Scaled(*(part[rows] for part in self))

    @property
    def places(self) -> Array:
        """The coordinates (2, n, V) that `similarity` takes."""
        return np.array([_ROOT_3 * self.smooth, self.rough])


class Covariance(NamedTuple):
    """A constant, a Matérn 3/2 term, an exponential term and a linear one, and the noise."""

    scales: Array  # (3, V) the factor on each view, in the order of `Scaled`
    mixing: Array  # (2, V, V) for the smooth term and the rough one; or (2, 0, 0)
    variances: Array  # (3,) of the smooth term, the rough one, and the noise
    gap_noise: Array  # (C,) the variance that a gap in each compact column adds to the noise

    def unmixed(self, views: Array) -> Scaled:
        """Return views (n, V) times their scales. Only the linear term sees them unclipped."""
        clipped = views / np.sqrt(1 + (views / _SOFT_LIMIT) ** 2)
        return Scaled(clipped * self.scales[0], clipped * self.scales[1], views * self.scales[2])

    def scaled(self, views: Array) -> Scaled:
        """Return views (n, V) in each term's units."""
        smooth, rough, linear = self.unmixed(views)
        if self.mixing.size:
            smooth, rough = smooth @ self.mixing[0], rough @ self.mixing[1]
        return Scaled(smooth, rough, linear)

    def between(self, a: Scaled, b: Scaled) -> Array:
        """Return the covariance of the function's values, for each row of a and each of b."""
        total = similarity(a.places, b.places.mT, self.variances)
        total += a.linear @ b.linear.T
        total += 1
        return total

    def prior(self, a: Scaled) -> Array:
        """Return the variance of the function's value in each row."""
        return 1 + self.variances[:2].sum() + np.vecdot(a.linear, a.linear)

    def change(self, smooth: Array, rough: Array, linear: Array) -> Array:
        """Return the variance of the function's change over these distances, one for each term."""
        kept = (1 + _ROOT_3 * smooth) * np.exp(-_ROOT_3 * smooth), np.exp(-rough)
        return 2 * self.variances[:2] @ (1 - np.array(kept)) + linear**2

    def noise(self, gaps: Array) -> Array:
        """Return the noise's variance in rows with these gaps (n, C)."""
        return self.variances[2] + gaps @ self.gap_noise


class Observations(NamedTuple):
    """The rows that a process learns from."""

    views: Array  # (n, V)
    gaps: Array  # (n, C) which cells are missing, or of an unknown level
    targets: Array  # (n, T) standardised
    groups: Array  # (n,) rows of one group share a part of their noise, and are left out together
    factors: Array  # (n,) on each row's noise

    def take(self, rows: Array | slice) -> "Observations":
        """Return some of the rows."""
        return Observations(*(part[rows] for part in self))


class Likelihood(NamedTuple):
    """The gradient of a log marginal likelihood, by `mixing` and by the others' logarithms."""

    by_covariance: Covariance
    by_shared_noise: float
    errors: Array  # (n,) each row's expected squared noise, over its variance at a factor of 1


def _by_places(by_squares: Array, places: Array) -> Array:
    """Turn a gradient by the squared distances between some rows (n, V) into that by the rows."""
    return 4 * (by_squares.sum(axis=1)[:, None] * places - by_squares @ places)


def likelihood(covariance: Covariance, shared_noise: float, rows: Observations) -> Likelihood:
    """Differentiate the likelihood of some rows, with each target at the scale that suits it best.

    `shared_noise` is the variance of the part that a group's rows have in common.
    """
    from scipy.linalg import lapack

    n_rows, n_targets = rows.targets.shape
    diagonal = np.diag_indices(n_rows)
    scaled = covariance.scaled(rows.views)
    near = distances(_ROOT_3 * scaled.smooth, _ROOT_3 * scaled.smooth)
    decay = np.exp(math.log(covariance.variances[0]) - near)
    smooth = decay * (1 + near)
    far = distances(scaled.rough, scaled.rough)
    far[far < _TOUCHING] = 0
    rough = np.exp(math.log(covariance.variances[1]) - far)
    same = rows.groups[:, None] == rows.groups
    noise = covariance.noise(rows.gaps) * rows.factors
    matrix = smooth + rough + scaled.linear @ scaled.linear.T + 1
    matrix[same] += shared_noise
    matrix[diagonal] += noise + _LEAST_NOISE * matrix.max()

    factor, _ = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
    half, _ = lapack.dpotri(factor, lower=True, overwrite_c=True)
    inverse = half + half.T
    inverse[diagonal] /= 2
    solved = inverse @ rows.targets
    solved /= np.sqrt((solved * rows.targets).mean(axis=0) + 1e-12)
    by_matrix = (solved @ solved.T - n_targets * inverse) / 2

    by_rough = np.divide(by_matrix * rough, -2 * far, out=np.zeros_like(far), where=far > 0)
    by_places = np.array(
        [_by_places(-1.5 * by_matrix * decay, scaled.smooth), _by_places(by_rough, scaled.rough)]
    )
    unmixed = np.array(covariance.unmixed(rows.views)[:2])
    by_mixing = covariance.mixing
    if by_mixing.size:
        by_mixing = unmixed.mT @ by_places
        by_places = by_places @ covariance.mixing.mT
    by_linear = 2 * (scaled.linear * (by_matrix @ scaled.linear)).sum(axis=0)
    by_scales = np.vstack([(unmixed * by_places).sum(axis=1), by_linear])
    by_noise = by_matrix[diagonal] * rows.factors
    by_terms = [np.vdot(by_matrix, smooth), np.vdot(by_matrix, rough)]
    by_variances = np.append(by_terms, by_noise.sum() * covariance.variances[2])
    by_gaps = by_noise @ rows.gaps * covariance.gap_noise
    return Likelihood(
        by_covariance=Covariance(by_scales, by_mixing, by_variances, by_gaps),
        by_shared_noise=float(by_matrix[same].sum() * shared_noise),
        errors=rows.factors * (1 + 2 * noise * by_matrix[diagonal] / n_targets),
    )


def learn_covariance(
    rows: Observations, used: Array, owners: Array, batches: list[int], rng: "np.random.Generator"
) -> tuple[Covariance, float]:
    """Return the likeliest covariance and a group's shared noise, by a step of Adam on each batch.

    Only the rows that are `used` take part. Their `factors` are fitted too, in place.
    """
    n_owners = int(owners.max(initial=0)) + 1
    n_mixed = len(owners) * (len(owners) <= MOST_MIXED)
    mixing_unit = _MIXING_RATE / math.sqrt(n_mixed or 1)
    # All but the last are logarithms.
    relevances = np.zeros((3, n_owners))
    reaches = np.array([-0.7, 0.3, -1.7]) - math.log(n_owners) / 2  # each term's factor on those
    deviations = np.array([0, -1.5, -1.2, -1.5])  # of two terms, the noise, and its shared part
    gaps = np.full(rows.gaps.shape[1], -1.5)
    mixing = np.zeros((2, n_mixed, n_mixed))
    parameters = relevances, reaches, deviations, gaps, mixing
    moments = [np.zeros((2, *part.shape)) for part in parameters]

    def current() -> tuple[Covariance, float]:
        scales = np.exp(relevances + reaches[:, None])[:, owners]
        variances = np.exp(2 * deviations)
        matrices = np.eye(n_mixed) + mixing_unit * mixing
        return Covariance(scales, matrices, variances[:3], np.exp(2 * gaps)), variances[3]

    for step, size in enumerate(batches):
        threads.checkpoint()
        batch = rng.permutation(np.flatnonzero(used))[:size]
        by, by_shared, errors = likelihood(*current(), rows.take(batch))
        if step >= _EVEN_STEPS:
            rows.factors[batch] = (_DEGREES + errors) / (_DEGREES + 1)
        by_relevances = np.array([np.bincount(owners, part, n_owners) for part in by.scales])
        gradients = (
            by_relevances - relevances / _RELEVANCE_DEVIATION**2,
            by.scales.sum(axis=1),
            2 * np.append(by.variances, by_shared),
            2 * by.gap_noise,
            mixing_unit * by.mixing - mixing * (_MIXING_RATE / _MIXING_LENGTH) ** 2,
        )
        rate = _RATE * (1 - step / len(batches)) + _LAST_RATE
        unbias = 1 - np.power(_BETAS, step + 1)
        for part, gradient, (first, second) in zip(parameters, gradients, moments, strict=True):
            first += (1 - _BETAS[0]) * (gradient - first)
            second += (1 - _BETAS[1]) * (gradient**2 - second)
            part += rate * first / unbias[0] / (np.sqrt(second / unbias[1]) + 1e-8)
    return current()
