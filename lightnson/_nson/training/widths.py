"""Make trained members as wide as held-out rows ask, by one factor on their kernels' bandwidths.

A lone member fits its training rows more closely than new ones, and so comes out too narrow.
A mixture of members that disagree is wider than each of them, and often too wide.
"""

from collections.abc import Callable, Sequence

import numpy as np

from lightnson._nson.model.member import Member
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .validation import Scorer, Validation

# The logarithms of the factors that are tried, outwards from 1.
_NARROWER = -0.05 * np.arange(1, 7)
_WIDER = np.append(0.05 * np.arange(1, 6), 0.3 * 1.25 ** np.arange(12))
# The prior on that logarithm. With few rows it leans to the wide side, where errors do less harm.
_NARROWING_DEVIATION = 0.1  # of a Gaussian
_MEAN_WIDENING = 0.15  # of an exponential
_MOST_DROP = 4.0  # nats below the best factor, at which the search in one direction ends
_MOST_CELLS = 20_000  # rows × outputs; these fix the factor to about a percent
_LEAST_ROWS = 500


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


def fit_width(
    backend: Backend,
    members: Sequence[Member],
    weights: Array,
    validation: Validation,
    may_narrow: bool,
) -> float:
    """Return the `log_factor` for a mixture of members, none of which trained on these rows."""
    rows = validation.familiar(max(_MOST_CELLS // len(validation.z), _LEAST_ROWS))
    if rows is None or not members[0].recipe.learn_bandwidths:
        return 0.0
    complete = np.all([rows.seen(member).all(axis=0) for member in members], axis=0)

    def log_likelihood(log_factor: float) -> float:
        placed = Member.together_on(backend, [with_width(m, log_factor) for m in members])
        each = np.array(backend.map(lambda m: Scorer(backend, rows, m, False).by_row(), placed))
        mixed = np.logaddexp.reduce(each + np.log(weights)[:, None], axis=0)
        # Where outputs are missing, the members score different nodes and cannot be mixed.
        return rows.n_effective * float(np.where(complete, mixed, weights @ each) @ rows.weights)

    return _posterior_mean(log_likelihood, may_narrow)
