"""What held-out rows say of trained members: their weights, and how wide they should be.

Weights go by density and by CRPS. The density is mostly decided by how outputs follow their
parents, so a member can score well on it and still use x badly. Each output's CRPS sees that.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lightnson._base.checks import warn
from lightnson._estimators.ensemble import Ensemble
from lightnson._estimators.training.jobs import Outcome
from lightnson._estimators.training.rows import Rows
from lightnson._estimators.training.validation import Fold, fit_width
from lightnson._inference.components import ranged
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

_RESAMPLES = 32
_EM_ROUNDS = 60
_IMPOSSIBLE = -1e30  # a finite log density, so that a row which no member explains gives no NaN
_FARTHEST_DRAW = 1e3  # in the model's units; a member that has failed may draw anything
_LEAST_FACTOR = 0.1  # by which a weight is multiplied in one round

_LEAST_WEIGHT = 1e-4  # of a member that is kept
_DRAWS = 16
_MOST_DRAWN_CELLS = 8_000  # rows × outputs
_LEAST_DRAWN_ROWS = 200
_MOST_PAIRED_MEMBERS = 16  # the CRPS costs the square of their number, so more go by density


class Distances(NamedTuple):
    """The terms of a mixture's CRPS in each of n rows, w·to_truth - w·apart·w / 2.

    They are averaged over the outputs, each in units of its best member's CRPS.
    """

    to_truth: Array  # (members, n) E|Y - y|
    apart: Array  # (members, members, n) E|Y - Y'|

    @classmethod
    def of(cls, draws: Array, z: Array) -> "Distances":
        """Measure draws (members, D, n, M) against the true outputs z (D, n), which may be NaN."""
        known = ~np.isnan(z)
        draws = np.clip(np.nan_to_num(draws, nan=np.inf), -_FARTHEST_DRAW, _FARTHEST_DRAW)
        partners = np.roll(draws, 1, axis=-1)
        to_truth = np.abs(draws - np.nan_to_num(z)[..., None]).mean(axis=-1) * known
        apart = np.array([np.abs(own - partners).mean(axis=-1) for own in draws]) * known
        apart = (apart + apart.swapaxes(0, 1)) / 2
        crps = (to_truth - np.einsum("mm...->m...", apart) / 2).sum(axis=-1)
        scales = 1 / np.maximum(crps.min(axis=0), 1e-12)
        return cls(scales @ to_truth, scales @ apart)


def _crps_gradient(weights: Array, to_truth: Array, apart: Array) -> Array:
    """Return that of log CRPS for each set of weights (R, members), along their simplex."""
    spread = np.einsum("rmk,rk->rm", apart, weights)
    crps = (weights * (to_truth - spread / 2)).sum(axis=1, keepdims=True)
    gradient = (to_truth - spread) / np.maximum(crps, 1e-12)
    return gradient - (weights * gradient).sum(axis=1, keepdims=True)


def stacking_weights(
    log_densities: Array,
    row_weights: Array,
    rng: "np.random.Generator",
    distances: Distances | None = None,
) -> Array:
    """Return mixture weights for members with these log densities (members, n).

    The weights w maximise Σ_i r_i log Σ_m w_m p_m(y_i) - log CRPS(w), for row weights r. Both
    terms are in nats: twice the width costs log 2 in each. `distances` are those of the first rows.

    They are fitted on each of several Bayesian bootstraps of the rows, and averaged: with few rows
    a single fit would stake everything on one member's luck.
    """
    log_densities = np.nan_to_num(log_densities, nan=_IMPOSSIBLE, neginf=_IMPOSSIBLE)
    densities = np.exp(log_densities - log_densities.max(axis=0))
    resampled = row_weights * rng.standard_exponential((_RESAMPLES, len(row_weights)))
    resampled /= resampled.sum(axis=1, keepdims=True)
    terms = [np.inner(resampled[:, : part.shape[-1]], part) for part in distances or ()]
    weights = np.full((_RESAMPLES, len(densities)), 1 / len(densities))
    for _ in range(_EM_ROUNDS):
        # By EM, a member's new weight is its mean responsibility for the rows, w_m p_m / Σ w p.
        mixture = np.maximum(weights @ densities, 1e-300)
        factors = (resampled / mixture) @ densities.T
        if terms:
            factors -= _crps_gradient(weights, *terms)
        weights *= np.maximum(factors, _LEAST_FACTOR)
        weights /= weights.sum(axis=1, keepdims=True)
    return weights.mean(axis=0)


def weigh(backend: Backend, folds: Sequence[Fold], rng: "np.random.Generator") -> Array:
    """Return the weight of each recipe, of which every fold has one member, in the same order."""
    count = len(folds[0].members)
    if count == 1:
        return np.ones(1)
    pairs = [(member, rows) for members, rows in folds for member in members]
    each = backend.map(lambda pair: pair[1].log_density(backend, pair[0]), pairs)
    densities = np.array([np.concatenate(each[i::count]) for i in range(count)])
    row_weights = np.concatenate([rows.weights for _, rows in folds])

    # A distance means nothing without an order, and exact values do not stand for ranges.
    judged = np.array([domain.ordered for domain in pairs[0][0].layout.domains])
    for _, rows in folds:
        judged &= ~ranged(rows.limits, rows.z.shape).any(axis=1)
    distances = None
    if judged.any() and count <= _MOST_PAIRED_MEMBERS:
        most = max(_MOST_DRAWN_CELLS // len(judged), _LEAST_DRAWN_ROWS) // len(folds)
        draws = [
            np.array([member.draw(backend, rows.x[:most], _DRAWS, rng) for member in members])
            for members, rows in folds
        ]
        z = np.hstack([rows.z[judged, :most] for _, rows in folds])
        distances = Distances.of(np.concatenate(draws, axis=2)[:, judged], z)
        is_drawn = np.concatenate([np.arange(len(rows.x)) < most for _, rows in folds])
        order = np.argsort(~is_drawn, kind="stable")
        densities, row_weights = densities[:, order], row_weights[order]
    return np.maximum(stacking_weights(densities, row_weights, rng, distances), _LEAST_WEIGHT)


def common_width(backend: Backend, folds: Sequence[Fold], weights: Array, rows: Rows) -> float:
    """Return the `log_factor` by which all the members' bandwidths should change.

    A held-out window whose neighbours were trained on is easier than a new one, so such rows may
    widen the members but not narrow them.
    """
    return fit_width(backend, folds, weights / weights.sum(), not rows.overlap)


def warn_of_divergence(outcomes: Sequence[Outcome]) -> None:
    """Warn once if any member's training diverged."""
    if any(outcome.history.diverged for outcome in outcomes):
        warn(
            "training diverged, and went back to its last good weights with a tenth of the rate; "
            "a lower learning_rate avoids this"
        )


def with_heavy_tails(model: Ensemble) -> Ensemble:
    """Return the model with a Student-t twin of its heaviest member, if it has no such member.

    The twin is too light to move a mean or an interval. But far out its log density falls by the
    logarithm of the distance, where the others' fall by the distance or its square.
    """
    if any(member.recipe.kernel == "student_t" for member in model.members):
        return model
    first = model.members[0]
    twin = first.rebuilt(replace(first.recipe, kernel="student_t"), model.outputs)
    return replace(
        model,
        members=[*model.members, twin],
        weights=[*(weight * (1 - _LEAST_WEIGHT) for weight in model.weights), _LEAST_WEIGHT],
        histories=[*model.histories, model.histories[0]],
        seen=[*model.seen, model.seen[0]],
    )
