"""Held-out rows, for early stopping, for weighing members, and for their width.

A lone member fits its training rows more closely than new ones, and so comes out too narrow.
A mixture of members that disagree is wider than each of them, and often too wide.
"""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from lightnson._estimators.member import Member
from lightnson._inference.components import Component, ranged
from lightnson._inference.particles import ParticleEngine
from lightnson._inference.points import PointSet
from lightnson._tables.scaling import quantile
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .rows import RowBlock, Rows
from .split import MOST_HELD_ROWS

_OUTLIER_GAP = 30.0  # nats an output below the median, beyond which a term is compressed
ROWS_AT_ONCE = 512
_MOST_KEPT_CELLS = 1 << 22  # of features; more are expanded anew each time
_MOST_RECORDED_CELLS = 1 << 26  # of activations and parameters, which a recording holds on to
_PARTICLES = 256

Chunk: TypeAlias = tuple[Array, Array, Array | None]  # inputs, outputs and their limits

# The logarithms of the factors that are tried, outwards from 1.
_NARROWER = -0.05 * np.arange(1, 7)
_WIDER = np.append(0.05 * np.arange(1, 6), 0.3 * 1.25 ** np.arange(12))
# The prior on that logarithm. With few rows it leans to the wide side, where errors do less harm.
_NARROWING_DEVIATION = 0.1  # of a Gaussian
_MEAN_WIDENING = 0.15  # of an exponential
_MOST_DROP = 4.0  # nats below the best factor, at which the search in one direction ends
_MOST_CELLS = 20_000  # rows × outputs; these fix the factor to about a percent
_LEAST_ROWS = 500


class Validation:
    """Rows in the model's units, with one fixed spreading of rounded values."""

    def __init__(self, rows: Rows, block: RowBlock, rng: "np.random.Generator") -> None:
        self.block = block
        self.x = block.x
        self.z, log_slope, self.limits = block.in_model_units(rows.outputs, rows.dtype, rng)
        self.weights = block.weights / block.weights.sum()
        self.log_jacobian = float(log_slope @ self.weights)

    @property
    def n_effective(self) -> float:
        """How many rows of equal weight would tell as much (Kish)."""
        return float(1 / (self.weights @ self.weights))

    def first(self, most: int) -> "Validation":
        """Return up to so many of the rows."""
        kept = slice(most)
        rows = copy.copy(self)
        rows.x = self.x[kept]
        rows.z = self.z[:, kept]
        rows.limits = None if self.limits is None else self.limits[..., kept]
        rows.weights = self.weights[kept] / self.weights[kept].sum()
        return rows

    def chunks(self) -> Iterator[Chunk]:
        """Yield x (n, C), z (D, n, 1) and any limits, for a few rows at a time."""
        for start in range(0, len(self.x), ROWS_AT_ONCE):
            threads.checkpoint()
            rows = slice(start, start + ROWS_AT_ONCE)
            limits = None if self.limits is None else np.ascontiguousarray(self.limits[..., rows])
            yield self.x[rows], np.ascontiguousarray(self.z[:, rows, None]), limits

    def seen(self, member: Member) -> Array:
        """Return (nodes, n): where a node was observed together with its parents.

        Its last output may be a range.
        """
        missing = np.isnan(self.z)
        if not missing.any():
            return np.ones((len(member.layout.nodes), len(self.x)), bool)
        unknown = missing & ~ranged(self.limits, missing.shape)
        seen = [
            ~missing[[*parents, *outputs[:-1]]].any(axis=0) & ~unknown[outputs[-1]]
            for parents, outputs in member.structure
        ]
        return np.array(seen)

    def log_density(self, backend: Backend, member: Member) -> Array:
        """Return each row's log density, with missing outputs integrated out."""
        engine = ParticleEngine(backend, PointSet(len(self.z), 0), _PARTICLES)
        parts = []
        for x, z, limits in self.chunks():
            component = Component(member.layout, member.theta(backend, x), 1.0, limits)
            parts.append(engine.log_density([component], z, lambda size: None)[:, 0])
        return np.concatenate(parts)


class Fold(NamedTuple):
    """Some members, and rows that none of them trained on."""

    members: Sequence[Member]
    rows: Validation


def hold_out(rows: Rows, runs: Array, rng: "np.random.Generator") -> Validation | None:
    """Return these runs as validation rows, or None if they have no usable row."""
    if not len(runs):
        return None
    block = rows.load(runs)
    return Validation(rows, block, rng) if len(block.weights) else None


def given_rows(rows: Rows, held: Rows, rng: "np.random.Generator") -> Validation:
    """Return the user's own validation rows, read as the training rows are."""
    held = replace(held, inputs=rows.inputs, process=rows.process, anchored=rows.anchored)
    runs = rng.permutation(held.n_runs)[: MOST_HELD_ROWS // held.run]
    return Validation(rows, held.load(runs), rng)


def _node_terms(
    member: Member, chunks: Iterable[tuple[Array, ...]], backend: Backend
) -> list[Array]:
    """Return the nodes' log densities for each chunk of features, anchors, outputs and limits."""
    parts = []
    for features, anchors, z, limits in chunks:
        threads.checkpoint()
        theta = member.forward(backend, features, anchors)
        parts.append(backend.log_prob(member.layout, theta, z, limits=limits))
    return parts


class Scorer:
    """Scores a member on the device again and again, as its weights change.

    If it is asked `often`, its work is recorded.
    """

    def __init__(self, backend: Backend, rows: Validation, member: Member, often: bool) -> None:
        self._backend = backend
        self._rows = rows
        self._member = member
        self._seen = rows.seen(member)
        self._kept = self._recorded = None
        if len(rows.x) * member.features.size <= _MOST_KEPT_CELLS:
            self._kept = kept = list(self._upload())
            width = 2 * sum(member.encoder.layer_widths) + member.layout.n_parameters
            if often and len(rows.x) * width <= _MOST_RECORDED_CELLS:
                self._recorded = backend.record(partial(_node_terms, member, kept), [])

    def _upload(self) -> Iterator[tuple[Array, ...]]:
        place = self._backend.to_device
        for x, z, limits in self._rows.chunks():
            features = self._member.features.expand(x, z.dtype)
            parts = features, self._member.anchors_in(x), z, limits
            yield tuple(None if part is None else place(part) for part in parts)

    def terms(self) -> list[Array]:
        """Return the nodes' log densities in pieces, on the device."""
        if self._recorded:
            return self._recorded(1)
        return _node_terms(self._member, self._kept or self._upload(), self._backend)

    def _sum_nodes(self, parts: Sequence[Array]) -> Array:
        """Return each row's log density of the `seen` nodes, which needs no integral.

        Terms far below the rest count by their logarithm, or one outlier would decide alone.
        """
        rows = self._rows
        seen = self._seen
        terms = np.fmax(np.concatenate(parts, axis=1, dtype=np.float64)[..., 0], -1e30)
        gap = _OUTLIER_GAP * len(rows.z) / len(terms)
        floor = (quantile(terms[seen], 0.5) if seen.any() else 0) - gap
        outlying = terms < floor
        terms[outlying] = floor - np.log1p(floor - terms[outlying])
        return (terms * seen).sum(axis=0)

    def reduce(self, parts: Sequence[Array]) -> float:
        """Return the mean score in the user's units, from `terms` that have come to the host."""
        return float(self._sum_nodes(parts) @ self._rows.weights) + self._rows.log_jacobian

    def by_row(self) -> Array:
        """Return each row's score now, in the model's units."""
        return self._sum_nodes(self._backend.to_host(self.terms()))

    def __call__(self) -> float:
        """Return the score now."""
        return self.reduce(self._backend.to_host(self.terms()))


def with_width(member: Member, log_factor: float) -> Member:
    """Return the member with its outputs' bandwidths multiplied by exp(log_factor)."""
    bias = member.weights["head.bias"] + log_factor * member.layout.mask("log_bandwidth")
    return member.with_weights(member.weights | {"head.bias": bias})


def _posterior_mean(log_likelihood: Callable[[float], float], may_narrow: bool) -> float:
    """Return the logarithm of the factor that the prior and this likelihood expect."""
    log_posterior = {0.0: log_likelihood(0.0)}
    log_priors = [(_WIDER, -_WIDER / _MEAN_WIDENING)]
    if may_narrow:
        log_priors.append((_NARROWER, -0.5 * (_NARROWER / _NARROWING_DEVIATION) ** 2))
    for side in log_priors:
        for log_factor, log_prior in zip(*side, strict=True):
            log_posterior[log_factor] = log_prior + log_likelihood(log_factor)
            if not log_posterior[log_factor] > max(log_posterior.values()) - _MOST_DROP:
                break
    grid, values = np.array(sorted(log_posterior.items())).T
    masses = np.exp(values - values.max()) * np.gradient(grid)
    return float(masses @ grid / masses.sum())


def fit_width(backend: Backend, folds: Sequence[Fold], weights: Array, may_narrow: bool) -> float:
    """Return the `log_factor` for the mixtures of each fold's members, by its rows."""
    if not folds[0].members[0].recipe.learn_bandwidths:
        return 0.0
    most = max(_MOST_CELLS // len(folds[0].rows.z), _LEAST_ROWS) // len(folds)

    def log_likelihood(members: Sequence[Member], rows: Validation, log_factor: float) -> float:
        placed = Member.together_on(backend, [with_width(m, log_factor) for m in members])
        each = np.array(backend.map(lambda m: Scorer(backend, rows, m, False).by_row(), placed))
        mixed = np.logaddexp.reduce(each + np.log(weights)[:, None], axis=0)
        # Where outputs are missing, the members score different nodes and cannot be mixed.
        complete = np.all([rows.seen(member).all(axis=0) for member in members], axis=0)
        return rows.n_effective * float(np.where(complete, mixed, weights @ each) @ rows.weights)

    cut = [(members, rows.first(most)) for members, rows in folds]
    return _posterior_mean(lambda log: sum(log_likelihood(*fold, log) for fold in cut), may_narrow)
