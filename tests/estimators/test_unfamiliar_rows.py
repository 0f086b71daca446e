"""Holes, new combinations and new subjects get wide answers, and ordinary rows get no mark."""

import numpy as np
import pandas as pd
import pytest
from builders import coverage, quick
from scipy import stats

import lightnson as ln

pytestmark = pytest.mark.filterwarnings("ignore:.*so their answers are guesses")


def default(x, y, **arguments):
    return ln.NSON(random_state=0).fit(x, y, **arguments)


@pytest.mark.parametrize("curve", [lambda x: (x - 5) ** 2, lambda x: 3 * np.sin(x)])
def test_a_hole_in_the_range_is_wide_and_marked(curve):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, (400, 1)) + 9 * (np.arange(400) % 2)[:, None]
    model = default(x, curve(x[:, 0]) + 0.1 * rng.normal(size=400))
    hole = rng.uniform(2, 8, (300, 1))
    assert coverage(model, hole, curve(hole[:, 0]) + 0.1 * rng.normal(size=300)) > 0.8
    with pytest.warns(UserWarning, match="of the 300 rows of X are unlike any that fit saw"):
        assert model.posterior(hole).extrapolated.mean() > 0.95


def test_a_new_combination_is_wide_and_marked():
    rng = np.random.default_rng(0)

    def outcome(a, b):
        return np.sin(2 * a) + b**2 + 0.1 * rng.normal(size=len(a))

    a = rng.normal(size=600)
    b = a + 0.05 * rng.normal(size=600)
    model = default(np.column_stack([a, b]), outcome(a, b))
    new = rng.normal(size=(500, 2))
    assert coverage(model, new, outcome(*new.T)) > 0.8
    apart = np.abs(new[:, 0] - new[:, 1]) > 1
    assert model.posterior(new[apart]).extrapolated.mean() > 0.8


def visits(n_subjects, n_visits, jitter, seed):
    rng = np.random.default_rng(seed)
    subject = np.arange(n_subjects).repeat(n_visits)
    x = rng.normal(size=(n_subjects, 5))
    y = (x[:, 0] + rng.normal(size=n_subjects))[subject] + 0.2 * rng.normal(size=len(subject))
    return x[subject] + jitter * rng.normal(size=(len(subject), 5)), y


@pytest.mark.parametrize(
    ("n_subjects", "n_visits", "jitter"),
    [(100, 8, 0), (100, 8, 0.02), (60, 12, 0), (300, 2, 0)],
)
def test_new_subjects_are_covered_without_groups(n_subjects, n_visits, jitter):
    model = default(*visits(n_subjects, n_visits, jitter, 0))
    assert coverage(model, *visits(800, 1, jitter, 1)) > 0.8


@pytest.mark.parametrize(("n_subjects", "n_visits"), [(100, 8), (300, 2)])
def test_new_subjects_of_declared_groups_are_ordinary(n_subjects, n_visits):
    groups = np.arange(n_subjects).repeat(n_visits)
    model = default(*visits(n_subjects, n_visits, 0.02, 0), groups=groups)
    x, y = visits(800, 1, 0.02, 1)
    assert coverage(model, x, y) == pytest.approx(0.9, abs=0.07)
    assert model.posterior(x).extrapolated.mean() < 0.02


def test_a_straight_trend_is_covered_beyond_the_range():
    rng = np.random.default_rng(0)
    x, later = rng.uniform(0, 1, (400, 1)), rng.uniform(1.2, 2, (300, 1))
    model = default(x, 3 * x[:, 0] + 0.1 * rng.normal(size=400))
    assert coverage(model, later, 3 * later[:, 0] + 0.1 * rng.normal(size=300)) > 0.9


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.parametrize(("column", "value"), [("dose", 1e6), ("site", "B")])
def test_a_constant_that_changes_is_marked(column, value, alone):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"dose": 0.0, "site": "A", "age": rng.normal(size=200)})
    x = x.drop(columns="age") if alone else x
    model = quick().fit(x, rng.normal(size=200))
    asked = pd.concat([x[:1], x[:1].assign(**{column: value})])
    with pytest.warns(UserWarning, match=f"far outside what fit saw in the columns '{column}'"):
        p = model.posterior(asked)
    assert p.extrapolated.tolist() == [False, True]
    assert p.std()[1, 0] > 1.5 * p.std()[0, 0]


def test_fresh_rows_are_seldom_marked():
    def table(seed):
        rng = np.random.default_rng(seed)
        x = np.column_stack([rng.normal(size=800), rng.lognormal(size=800), rng.random(800)])
        return x, np.sin(2 * x[:, 0]) * x[:, 2] + np.log(x[:, 1]) + 0.05 * rng.normal(size=800)

    assert default(*table(0)).posterior(table(1)[0]).extrapolated.mean() < 0.02


@pytest.mark.filterwarnings("ignore:training diverged")
def test_rows_beyond_a_few_of_many_ranges_are_wide_but_not_absurd():
    rng = np.random.default_rng(0)
    x = rng.lognormal(size=(300, 411)) * (rng.random((300, 411)) < rng.random(411) ** 3)
    fare = np.clip(300 + 80 * np.log1p(x[:, :12]).sum(axis=1), 200, 800)
    fare += 20 * rng.normal(size=300)
    x[-3:, 100:130] = 5 * x[:240, 100:130].max(axis=0) + 1
    p = default(x[:240], fare[:240]).posterior(x[-3:])
    lower, upper = (ends[:, 0] for ends in p.interval())
    assert p.extrapolated.all()
    assert ((lower < fare[-3:]) & (fare[-3:] < upper)).all()
    assert ((p.mean() > 100) & (p.mean() < 1000)).all()
    assert (upper - lower < 4 * np.ptp(fare)).all()


def test_nearly_noiseless_rows_get_narrow_intervals():
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, (900, 2))
    y = np.sin(2 * x[:, 0]) + x[:, 1] ** 2 + 1e-4 * rng.normal(size=900)
    model = default(x[:600], y[:600])
    lower, upper = model.posterior(x[600:]).interval()
    assert np.median(upper - lower) < 20 * 3.29e-4
    assert coverage(model, x[600:], y[600:]) > 0.85


@pytest.mark.parametrize(("n", "most_between"), [(30, 0.06), (60, 0.03), (100, 0.03)])
def test_two_clusters_are_told_apart_by_few_rows(n, most_between):
    def judged(seed):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(n + 500, 1))
        y = rng.choice([-3, 3], n + 500) + 0.3 * rng.normal(size=n + 500)
        model = default(x[:n], y[:n])
        low, high = (model.posterior(x[n:]).marginal_cdf(np.full(500, at)) for at in (-1.5, 1.5))
        return np.mean(high - low), model.score(x[n:], y[n:])

    between, score = np.mean([judged(seed) for seed in range(3)], axis=0)
    assert between < most_between
    assert score == pytest.approx(-stats.norm(0, 0.3).entropy() - np.log(2), abs=0.3)


def test_an_exact_sum_is_predicted_closely():
    rng = np.random.default_rng(0)
    x = rng.lognormal(2, 0.9, (1000, 4)) * (rng.random((1000, 4)) < 0.7)
    y = x[:, :2].mean(axis=1)
    errors = default(x[:800], y[:800]).predict(x[800:]) - y[800:]
    assert np.sqrt(np.mean(errors**2)) < 0.01 * y.std()
