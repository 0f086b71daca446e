"""How "auto" weighs its members, plans its second round, and splits the rows."""

from types import SimpleNamespace

import numpy as np
import pytest
from builders import seeds
from hypothesis import given, settings
from scipy import optimize, special, stats

from lightnson._estimators.auto.judging import stacking_weights
from lightnson._estimators.auto.rounds import Further, apportion, plan, share_weights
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


def test_apportioning_by_hand():
    # Over 1, 3, 5 the quotients are .53, .177, .106 | .24, .08 | .23, .077.
    # D'Hondt's divisors would give the second place to the first recipe.
    assert apportion(np.array([0.53, 0.24, 0.23]), 7) == [0, 1, 2, 0, 0, 1, 2]
    assert apportion(np.array([0.0, 1.0]), 3) == [1, 1, 1]


@given(seed=seeds)
def test_apportioning_rounds_each_weight_over_a_common_divisor(seed):
    """This is Webster's definition of the method, which involves no sequence of choices."""
    rng = np.random.default_rng(seed)
    weights = rng.dirichlet(np.ones(5))
    counts = np.round(weights * rng.uniform(3, 20)).astype(int)
    assert np.bincount(apportion(weights, counts.sum()), minlength=5).tolist() == counts.tolist()


@pytest.mark.parametrize(
    ("work", "recipes", "works"),
    [
        # The order of choice is 0 1 0 0 1 0. Recipe 0 needs 1.5 × 10, and recipe 1 needs 4 × 5.
        (100, [1, 1, 0, 0, 0, 0], [20, 20, 15, 15, 15, 15]),
        (1000, [1, 1, 0, 0, 0, 0], [30, 30, 22.5, 22.5, 22.5, 22.5]),  # 1.5 times the need at most
        (80, [1, 1, 0, 0, 0, 0], [16, 16, 12, 12, 12, 12]),  # a small shortfall is shared
        (65, [1, 0, 0, 0], [20, 15, 15, 15]),  # a larger one drops a pair
        (7, [1, 0], [3.5, 3]),  # two always stay, and neither gets more than half
    ],
)
def test_plans_by_hand(work, recipes, works):
    found = plan(np.array([0.7, 0.3]), np.array([10.0, 5.0]), np.array([True, False]), work)
    assert [member.recipe for member in found] == recipes
    assert [member.work for member in found] == pytest.approx(works)
    assert [member.growth for member in found] == [[1.5, 4.0][i] for i in recipes]


@settings(max_examples=100)
@given(seed=seeds)
def test_a_plan_keeps_to_its_work_and_has_the_best_recipe(seed):
    rng = np.random.default_rng(seed)
    weights = rng.dirichlet(np.ones(4)) * [1, 1, 1, 0]
    work = 10 ** rng.uniform(0, 3)
    found = plan(weights, rng.uniform(1, 20, 4), rng.random(4) < 0.5, work)
    works = [member.work for member in found]
    recipes = {member.recipe for member in found}
    assert len(found) in (2, 4, 6)
    assert 0 < sum(works) <= work * (1 + 1e-12)
    assert works == sorted(works, reverse=True)
    assert weights.argmax() in recipes
    assert 3 not in recipes


@pytest.mark.parametrize(
    ("longer", "diverged", "expected"),
    [
        (False, [], [0.6 / 3, 0.3 / 2, 0.1, 0.6 / 3, 0.6 / 3, 0.3 / 2]),
        (True, [], [0.6 / 9, 0.12, 0.1, 0.6 * 4 / 9, 0.6 * 4 / 9, 0.18]),
        (True, [2, 3], [0.6 / 5.4, 0.12, 0.1, 0.6 * 0.4 / 5.4, 0.6 * 4 / 5.4, 0.18]),
    ],
)
def test_sharing_weights_by_hand(longer, diverged, expected):
    further = [Further(0, 1.0, 4.0), Further(0, 1.0, 4.0), Further(1, 1.0, 1.5)]
    found = share_weights(np.array([0.6, 0.3, 0.1]), further, longer, np.isin(range(6), diverged))
    np.testing.assert_allclose(found, expected)


@given(seed=seeds)
def test_each_recipe_keeps_the_weight_that_it_earned(seed):
    rng = np.random.default_rng(seed)
    weights = rng.dirichlet(np.ones(4))
    recipes = rng.integers(4, size=6).tolist()
    further = [Further(recipe, 1.0, rng.uniform(1, 4)) for recipe in recipes]
    found = share_weights(weights, further, rng.random() < 0.5, rng.random(10) < 0.3)
    assert found.min() > 0
    np.testing.assert_allclose(np.bincount([0, 1, 2, 3, *recipes], found), weights)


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


def test_rotated_splits_hold_out_each_row_once():
    first = split(100, 0.2)
    splits = [first, *(first.rotated(turn, 10) for turn in range(8))]
    for each in splits:
        assert sorted([*each.held, *each.train]) == list(range(100))
    assert sorted(np.concatenate([each.held for each in splits])) == list(range(100))
    assert sorted(first.held) != list(range(20))  # a table may be sorted, so the rows are shuffled
    assert {*first.rotated(8, 10).held} <= {*first.held}  # then it begins again


def test_the_default_share_of_held_rows():
    assert default_fraction(plain_rows(9), later_members=True) == 0
    assert default_fraction(plain_rows(500), later_members=True) == 0.2
    assert default_fraction(plain_rows(500), later_members=False) == 0.1
    assert default_fraction(plain_rows(10**6), later_members=True) * 10**6 == pytest.approx(5000)
