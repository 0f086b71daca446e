"""A fitted Gaussian process: its mean for each output, and its variance as a row's distance."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, TypeAlias

import numpy as np

from lightnson._inference.components import BATCH
from lightnson._tables.scaling import bulk_reach
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.domains import CIRCLE, CLASSES, Domain
from lightnson.backends.similarity import distances, similarity

from .covariance import Covariance, Observations, Scaled, Views, learn_covariance
from .points import choose_points, regress

_BATCH_WORK = 1e8  # rows² × views, which makes the batches of a wide table smaller
_MOST_POINT_CELLS = 1 << 20  # points × views, which a file must hold
MOST_LANDMARKS = 384
# Probes are rows that have no part in the covariance or the landmarks, and so are like new ones.
_PROBE_SHARES = 0.12, 0.3  # of a large table, and of a tiny one
_LEAST_PROBES = 30
_LEAST_PROBED = 15  # rows; fewer can spare none
_MOST_PROBES = 1_000
_STANDARD_ERRORS = 1.5  # by which their errors must exceed the others', to be believed
# Of the ordinary rows, the first share have at most the usual variance, and the second thrice it.
_USUAL_LEVELS = 0.95, 0.995
# A few values that lie this many times farther out than the rest must not bend the mean.
_WILD_GAP = 3
_WILD_SHARE = 0.01
_GAINS = np.geomspace(0.1, 30, 30)  # that are tried, from classes' indicators to their logits


Similarity: TypeAlias = Callable[[Array, Array, Array], Array]  # a backend's, or the plain one


class Effort(NamedTuple):
    """How much a process may take."""

    rows: int
    batches: list[int]  # the rows in each step on its covariance
    point_work: float  # rows × points²
    points_per_row: int


# Members start from the first. The second only has to tell which rows are unfamiliar.
FULL_EFFORT = Effort(20_000, [256] * 35 + [512] * 20, 2e10, 2)
LIGHT_EFFORT = Effort(4_000, [200] * 25, 5e8, 1)


def first_anchors(domains: Sequence[Domain]) -> Array:
    """Return where each output's anchors begin, and where the last one's end.

    A class has its logit, an angle its direction and a spare, and any other output its mean.
    """
    return np.cumsum([0, *(d.n_classes or 1 + (d.kind == CIRCLE) for d in domains)])


def _targets(z: Array, domain: Domain) -> Array:
    """Return what is regressed for an output: indicators, a cosine and a sine, or itself."""
    if domain.kind == CLASSES:
        return z[:, None] == np.arange(domain.n_classes)
    if domain.kind == CIRCLE:
        return np.column_stack([np.cos(z), np.sin(z)])
    reach = bulk_reach(z, _WILD_GAP, _WILD_SHARE)
    return np.clip(z, -reach, reach)[:, None]


def _gain(means: Array, indicators: Array) -> float:
    """Return the factor under which centred means (n, classes) are the likeliest added logits."""
    base = np.log(indicators.sum(axis=0) + 0.5)

    def likelihood(gain: float) -> float:
        logits = base + gain * means
        return np.vdot(logits, indicators) - np.logaddexp.reduce(logits, axis=1).sum()

    return float(max(_GAINS, key=likelihood))


def gaps_in(x: Array, n_levels: Sequence[int]) -> Array:
    """Return which cells of compact inputs are missing, or of a level that is not told apart."""
    return np.isnan(x) | ((x < 0) & np.greater(n_levels, 0))


@dataclass(frozen=True)
class Process:
    """It holds no training row: its mean rests on `points`, and its variance on `landmarks`."""

    views: Views
    covariance: Covariance
    points: Array  # (M, V)
    weights: Array  # (M, T)
    centres: Array  # (T,)
    angles: Array  # the anchors at which a cosine and a sine become a direction
    landmarks: Array  # (L, V)
    landmark_noise: Array  # (L,) as if the rows nearest to each had been observed on it
    usual: Array  # (1,) the `variance` that few new rows exceed

    @cached_property
    def _of_points(self) -> tuple[Array, Array]:
        """The points as `similarity` takes them, and the slopes (V, T) of the linear term."""
        scaled = self.covariance.scaled(self.points.astype(float))
        return scaled.places.mT.copy(), scaled.linear.T @ self.weights

    @cached_property
    def _of_landmarks(self) -> tuple[Array, Scaled]:
        scaled = self.covariance.scaled(self.landmarks.astype(float))
        return scaled.places.mT.copy(), scaled

    @cached_property
    def _constant(self) -> Array:
        """What the constant term adds to the means."""
        return self.weights.sum(axis=0)

    @cached_property
    def _whitening(self) -> Array:
        _, scaled = self._of_landmarks
        matrix = self.covariance.between(scaled, scaled)
        matrix[np.diag_indices(len(matrix))] += self.landmark_noise
        return np.linalg.inv(np.linalg.cholesky(matrix)).T

    def effects(self, low: Array, high: Array) -> Array:
        """Return the variance of the change as each compact column alone goes from low to high."""
        ends = self.covariance.unmixed(self.views.apply(np.array([low, high])))
        smooth, rough, linear = (np.abs(second - first) for first, second in ends)
        by_column = partial(np.bincount, self.views.columns, minlength=len(low))
        lengths = np.sqrt([by_column(smooth**2), by_column(rough**2)])
        # A column's value and its rank move together, so their linear terms add up.
        return self.covariance.change(lengths[0], lengths[1], by_column(linear))

    def relevances(self, x: Array) -> Array:
        """Return how much each compact column matters in rows like x, as a share of the most."""
        scaled = self.covariance.unmixed(self.views.apply(x))
        steps = [np.bincount(self.views.columns, part.var(axis=0), x.shape[1]) for part in scaled]
        effects = np.sqrt(self.covariance.change(*np.sqrt(steps)))
        return effects / effects.max(initial=1e-30)

    def as_anchors(self, means: Array) -> Array:
        """Turn centred means of the targets (n, T) into anchors."""
        anchors = means + self.centres
        for j in self.angles.tolist():
            anchors[:, j] = np.arctan2(anchors[:, j + 1], anchors[:, j])
        return anchors

    def anchors(self, scaled: Scaled, similar: Similarity = similarity) -> Array:
        """Return where a member begins for some rows, (n, T)."""
        places, slopes = self._of_points
        means = similar(scaled.places, places, self.covariance.variances) @ self.weights
        return self.as_anchors(means + scaled.linear @ slopes + self._constant)

    def variance(self, scaled: Scaled, similar: Similarity = similarity) -> Array:
        """Return the variance (n,) of a new observation in some rows. It grows away from data."""
        places, landmarks = self._of_landmarks
        between = similar(scaled.places, places, self.covariance.variances)
        between += scaled.linear @ landmarks.linear.T
        between += 1
        explained = between @ self._whitening
        left = self.covariance.prior(scaled) - np.vecdot(explained, explained)
        return np.maximum(left, 0) + self.covariance.variances[2]

    def with_nearest_views(self, views: Array, unknown: Array) -> Array:
        """Return views whose `unknown` entries (n, V) are those of the nearest landmark."""
        for row in np.flatnonzero(unknown.any(axis=1)):
            apart = (self.landmarks - views[row]) * self.covariance.scales[0] * ~unknown[row]
            nearest = self.landmarks[np.vecdot(apart, apart).argmin()]
            np.copyto(views[row], nearest, where=unknown[row])
        return views

    def anchors_of(self, x: Array, n_threads: int = 1) -> Array:
        """Return `anchors` for any number of compact inputs."""

        def of_part(part: Array) -> Array:
            return self.anchors(self.covariance.scaled(self.views.apply(part)))

        return np.vstack(threads.run(of_part, np.array_split(x, len(x) // BATCH + 1), n_threads))


def _probes(groups: Array, rng: "np.random.Generator") -> Array:
    """Return which rows are probes, in whole groups."""
    share = min(np.clip(_LEAST_PROBES / len(groups), *_PROBE_SHARES), _MOST_PROBES / len(groups))
    n_groups = groups.max() + 1
    n_probed = round(share * n_groups) if len(groups) >= _LEAST_PROBED else 0
    return rng.permutation(n_groups)[groups] < n_probed


def _optimism(residuals: Array, is_probe: Array) -> float:
    """Return the factor by which the probes' errors surely exceed those of the other rows.

    A row is left out of its own mean, but not of the covariance, which can overfit many inputs.
    """
    errors = np.sqrt(np.abs(residuals).mean(axis=1))  # the root keeps outliers from deciding
    if not is_probe.any():
        return 1.0
    probed, others = errors[is_probe].mean(), errors[~is_probe].mean() + 1e-12
    is_sure = probed - others > _STANDARD_ERRORS * errors.std() / math.sqrt(is_probe.sum())
    return float(probed / others) ** 2 if is_sure else 1.0


def _with_landmarks(
    process: Process, rows: Observations, is_probe: Array, most: int, rng: "np.random.Generator"
) -> Process:
    """Place the landmarks, and measure the usual variance with the probes."""
    covariance = process.covariance
    others = rows.take(~is_probe)
    views = others.views
    candidates, _ = choose_points(covariance, others, min(len(views), 2 * most), rng)
    landmarks = candidates[:most]
    places = [covariance.scaled(part.astype(float)).smooth for part in (views, landmarks)]
    counts = np.bincount(distances(*places).argmin(axis=1), minlength=len(landmarks))
    floor = 1e-9 * covariance.prior(covariance.scaled(views)).max()
    noise = covariance.variances[2] / np.maximum(counts, 1) + floor
    process = replace(process, landmarks=landmarks, landmark_noise=noise)

    some = rng.permutation(len(is_probe))[:_MOST_PROBES]
    parts = [process.variance(covariance.scaled(rows.views[some]))]
    if is_probe.any():
        parts.append(process.variance(covariance.scaled(rows.views[is_probe])))
    else:  # nothing tells how well it knows a new row
        parts.append(parts[0] + covariance.prior(covariance.scaled(rows.views[some])))
    often, nearly_always = np.max([np.quantile(part, _USUAL_LEVELS) for part in parts], axis=0)
    return replace(process, usual=np.array([max(often, nearly_always / 3)]))


def fit_process(
    x: Array,
    z: Array,
    groups: Array,
    views: Views,
    n_levels: Sequence[int],
    domains: Sequence[Domain],
    effort: Effort,
    rng: "np.random.Generator",
) -> tuple[Process, Array]:
    """Return the process for compact inputs and complete outputs z (n, D), and their anchors.

    A row's anchors come from the other groups' rows, so they are as good as a new row's will be.
    """
    import scipy.linalg  # noqa: F401 (it brings a BLAS of its own, which is limited below)

    raw = np.hstack([_targets(*pair) for pair in zip(z.T, domains, strict=True)], dtype=float)
    centres = raw.mean(axis=0)
    scales = raw.std(axis=0) + 1e-12
    groups = np.unique(groups, return_inverse=True)[1]
    targets = (raw - centres) / scales
    rows = Observations(views.apply(x), gaps_in(x, n_levels), targets, groups, np.ones(len(x)))
    n_views = max(len(views.columns), 1)
    batches = [min(size, int(math.sqrt(_BATCH_WORK / n_views))) for size in effort.batches]
    affordable = _MOST_POINT_CELLS // n_views + 1
    within_work = int(math.sqrt(effort.point_work / len(x)))
    count = min(within_work, effort.points_per_row * len(x), affordable)
    with threads.serial_blas():
        is_probe = _probes(groups, rng)
        covariance, shared = learn_covariance(rows, ~is_probe, views.owners, batches, rng)
        noise = covariance.noise(rows.gaps) * rows.factors + shared * np.bincount(groups)[groups]
        covariance.variances[2] += shared  # a new row is of a new group
        fit = regress(covariance, rows, noise, count, rng)
        residuals = rows.targets - fit.left_out
        residuals[~is_probe] *= _optimism(residuals, is_probe)
        means = rows.targets - residuals

        firsts = first_anchors(domains)
        for domain, first, last in zip(domains, firsts, firsts[1:], strict=False):
            if domain.kind == CLASSES:
                own = slice(first, last)
                scales[own] *= _gain(means[:, own] * scales[own], raw[:, own])
                centres[own] = 0
        angles = firsts[:-1][[domain.kind == CIRCLE for domain in domains]]
        unset = np.empty(0)
        weights = fit.weights * scales
        process = Process(views, covariance, fit.points, weights, centres, angles, *[unset] * 3)
        process = _with_landmarks(process, rows, is_probe, min(MOST_LANDMARKS, affordable), rng)
    return process, process.as_anchors(means * scales)
