"""Estimate log Z and the marginals by sequential Monte Carlo, with mini-buckets as the guide.

Particles take the variables from the last eliminated to the first, and are weighed by how much the
bound fell. Each run's estimate of Z is unbiased, so independent runs also give its error.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp, softmax

from lightnson.backends import threads
from lightnson.backends.arrays import Array

from .kernels.flat import Flat, scope
from .minibuckets import MiniBuckets

N_RUNS = 32
_RISK = 1e-9  # that the lower bound is wrong
_STAKE = 0.8
_MISSED = 0.02  # the probability from which a labeling must be among the particles
_KEPT_CELLS = 1 << 24  # of the labelings that are kept


class Run(NamedTuple):
    """One population."""

    log_z: float
    probabilities: Array  # like `Flat.unary`
    labels: Array  # (V, n) of equal weight


def _resampled(weights: Array, n: int, rng: "np.random.Generator") -> Array:
    cumulative = np.cumsum(weights)
    return np.searchsorted(
        cumulative, (np.arange(n) + rng.random()) * (cumulative[-1] / n), "right"
    )


def _run(guide: MiniBuckets, n: int, n_kept: int, seed: int) -> Run | None:
    """Return None if every particle has met a dead end."""
    rng = np.random.default_rng(seed)
    labels = guide.blank_labels(n)
    log_z = -guide.minimum
    log_weights = np.zeros(n)
    for v, start, stop in guide.steps():
        threads.checkpoint()
        rises = guide.rises(start, stop, labels)
        least = rises.min(axis=0)
        potentials = np.exp(np.where(least < math.inf, least, 0) - rises)
        for x in range(1, len(potentials)):
            potentials[x] += potentials[x - 1]
        if stop - start > 1:  # with a single bucket, the bound was exact
            with np.errstate(divide="ignore"):
                log_weights += np.log(potentials[-1]) - least
            peak = log_weights.max()
            if peak == -math.inf:
                return None
            weights = np.exp(log_weights - peak)
            if weights.sum() ** 2 < n / 2 * (weights @ weights) or not weights.all():
                log_z += peak + math.log(weights.mean())
                chosen = _resampled(weights, n, rng)
                labels, potentials = labels.take(chosen, axis=1), potentials.take(chosen, axis=1)
                log_weights = np.zeros(n)
        labels[v] = (potentials[:-1] <= rng.random(n) * potentials[-1]).sum(axis=0)
    total = logsumexp(log_weights)
    weights = softmax(log_weights)
    sizes = guide.plan.sizes.tolist()
    counts = [np.bincount(row, weights, size) for row, size in zip(labels, sizes, strict=True)]
    kept = labels[:, _resampled(weights, n_kept, rng)]
    return Run(log_z + total - math.log(n), np.concatenate(counts), kept)


def _lower_bound(log_zs: Array) -> float:
    """Return a value that log Z exceeds, but for `_RISK`, given independent unbiased estimates.

    Betting on each estimate against the true Z is a fair game. So by Markov's inequality, a value
    against which the bets would multiply the stake by 1 / risk is too low.
    """
    low, high = log_zs.max() - 1000, log_zs.max()
    for _ in range(40):
        middle = (low + high) / 2
        gain = np.logaddexp(math.log1p(-_STAKE), math.log(_STAKE) + log_zs - middle).sum()
        low, high = (middle, high) if gain > -math.log(_RISK) else (low, middle)
    return float(low)


class Labelings(NamedTuple):
    """Weighted particles, in which the factors' marginals are counted."""

    flat: Flat
    labels: Array  # (V, n)
    weights: Array  # (n,)

    def plain(self) -> tuple[Any, ...]:
        """Return its name, the labels and the weights."""
        return "particles", self.labels, self.weights

    @classmethod
    def restored(cls, flat: Flat, labels: Array, weights: Array) -> "Labelings":
        """Undo `plain`."""
        return cls(flat, labels, weights)

    def factor(self, f: int) -> Array:
        """Return the weight in each cell of a factor."""
        variables = scope(self.flat, f)
        counts = np.zeros(np.diff(self.flat.first_state)[variables])
        np.add.at(counts, tuple(self.labels[variables]), self.weights)
        return counts


class Estimate(NamedTuple):
    """What all the runs say together."""

    log_z: float
    bounds: tuple[float, float]
    relative_error: float  # of Z
    probabilities: Array  # like `Flat.unary`
    variance: float  # of those, on average
    labels: Array  # (V, n) of many particles
    weights: Array  # (n,) with a sum of 1

    def checked(self, labels: Array, energy: float, first_state: Array) -> "Estimate":
        """Return it with a known labeling as a lower bound, and added if the runs have missed it.

        They then have no error that can be trusted.
        """
        lower = max(self.bounds[0], min(-energy, self.bounds[1]))
        result = self._replace(bounds=(lower, self.bounds[1]))
        seen = self.weights @ (self.labels == labels[:, None]).all(axis=0)
        if -energy - self.log_z <= math.log(2 * seen + _MISSED):
            return result
        others, share = softmax([self.log_z, -energy])
        probabilities = others * self.probabilities
        probabilities[first_state[:-1] + labels] += share
        return result._replace(
            log_z=min(float(np.logaddexp(self.log_z, -energy)), self.bounds[1]),
            relative_error=math.inf,
            probabilities=probabilities,
            labels=np.column_stack([self.labels, labels.astype(self.labels.dtype)]),
            weights=np.append(others * self.weights, share),
        )


def estimate(guide: MiniBuckets, n: int, rng: "np.random.Generator") -> Estimate | None:
    """Take N_RUNS runs of n particles. Return None if none has found a feasible labeling."""
    n_kept = min(n, max(_KEPT_CELLS // (N_RUNS * len(guide.fixed)), 1))
    seeds = rng.integers(2**63, size=N_RUNS).tolist()
    outcomes = threads.run(lambda s: _run(guide, n, n_kept, s), seeds, threads.available_cores())
    runs = [run for run in outcomes if run]
    if not runs:
        return None
    log_zs = np.array([run.log_z for run in runs] + [-math.inf] * (N_RUNS - len(runs)))
    shares = softmax(log_zs)
    relative_error = math.sqrt(N_RUNS) * float(shares.std(ddof=1))
    shares = shares[: len(runs)]
    each = np.array([run.probabilities for run in runs])
    variance = float(each.var(axis=0, ddof=1).mean() * (shares @ shares)) if len(runs) > 1 else 1.0
    upper = -guide.minimum
    log_z = min(float(logsumexp(log_zs)) - math.log(N_RUNS), upper)
    return Estimate(
        log_z=log_z,
        bounds=(min(_lower_bound(log_zs), log_z), upper),
        relative_error=relative_error,
        probabilities=shares @ each,
        variance=variance,
        labels=np.hstack([run.labels for run in runs]),
        weights=np.repeat(shares / n_kept, n_kept),
    )
