"""How "auto" weighs its members, and splits the rows."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import optimize, special, stats

from lightnson._estimators.auto.judging import stacking_weights
from lightnson._estimators.training.split import default_fraction, split_rows

CENTRES = np.array([-2.0, 0.0, 2.5])


def log_densities_at_draws(weights, n, rng):
    """Return each of three Gaussians' log density (3, n) at draws from their mixture, and those."""
    y = rng.choice(CENTRES, n, p=weights) + rng.normal(size=n)
    return stats.norm.logpdf(y, CENTRES[:, None]), y


def most_likely_weights(log_densities, row_weights):
    def loss(logits):
        mixed = special.logsumexp(log_densities + special.log_softmax(logits)[:, None], axis=0)
        return -np.average(mixed, weights=row_weights)

    return special.softmax(optimize.minimize(loss, np.zeros(len(log_densities))).x)


@pytest.mark.parametrize("truth", [[0.2, 0.5, 0.3], [0.7, 0.0, 0.3]])
def test_stacking_finds_the_weights_that_drew_the_rows(truth):
    rng = np.random.default_rng(0)
    log_densities, y = log_densities_at_draws(truth, 20_000, rng)
    found = stacking_weights(log_densities, np.ones(len(y)), rng)
    np.testing.assert_allclose(found, truth, atol=0.015)


def test_stacking_maximises_the_weighted_likelihood():
    rng = np.random.default_rng(0)
    log_densities, y = log_densities_at_draws([0.3, 0.4, 0.3], 10_000, rng)
    row_weights = np.where(y > 1, 4.0, 1.0) * (rng.random(len(y)) < 0.9)
    best = most_likely_weights(log_densities, row_weights)
    assert np.abs(best - most_likely_weights(log_densities, None)).max() > 0.2
    np.testing.assert_allclose(stacking_weights(log_densities, row_weights, rng), best, atol=0.005)


def test_stacking_sees_only_differences_between_members():
    rng = np.random.default_rng(0)
    log_densities, y = log_densities_at_draws([0.2, 0.5, 0.3], 200, rng)
    plain = stacking_weights(log_densities, np.ones(len(y)), np.random.default_rng(1))
    shifted = log_densities + 3000 * rng.normal(size=len(y))  # far beyond the range of exp
    found = stacking_weights(shifted, np.full(len(y), 7.0), np.random.default_rng(1))
    np.testing.assert_allclose(found, plain, rtol=1e-9)


@pytest.mark.parametrize("failure", [np.nan, -np.inf])
def test_a_member_that_explains_no_row_gets_no_weight(failure):
    log_densities = np.array([[-1.0] * 50, [failure] * 50, [-1.0] * 50])
    found = stacking_weights(log_densities, np.ones(50), np.random.default_rng(0))
    np.testing.assert_allclose(found, [0.5, 0, 0.5], atol=1e-12)


def plain_rows(n):
    each_alone = {"groups": None, "together": np.arange(n), "run_weights": np.ones(n)}
    return SimpleNamespace(n_rows=n, n_runs=n, run=1, **each_alone)


def split(n_runs, fraction):
    return split_rows(plain_rows(n_runs), fraction, False, np.random.default_rng(0))


@pytest.mark.parametrize(
    ("n_runs", "fraction", "n_held"), [(100, 0.2, 20), (101, 0.1, 11), (50, 0, 0), (2, 0.99, 1)]
)
def test_a_split_holds_out_its_share_and_trains_on_the_rest(n_runs, fraction, n_held):
    found = split(n_runs, fraction)
    assert len(found.held) == n_held
    assert sorted([*found.held, *found.train]) == list(range(n_runs))


def test_folds_hold_out_each_row_once():
    first = split(100, 0.2)
    splits = [first.fold(turn) for turn in range(5)]
    for each in splits:
        assert sorted([*each.held, *each.train]) == list(range(100))
    assert sorted(np.concatenate([each.held for each in splits])) == list(range(100))
    assert sorted(first.held) != list(range(20))  # a table may be sorted, so the rows are shuffled
    assert {*first.fold(5).held} == {*first.held}  # then it begins again


def test_the_default_share_of_held_rows():
    assert default_fraction(plain_rows(9), several=True) == 0
    assert default_fraction(plain_rows(500), several=True) == 0.2
    assert default_fraction(plain_rows(500), several=False) == 0.1
    assert default_fraction(plain_rows(10**6), several=True) * 10**6 == pytest.approx(5000)
