"""NaN in y, in training; and calibration on a simulator."""

import numpy as np
import oracles
import pytest
from builders import as_estimator, quick, random_member, regression
from scipy import stats

import lightnson as ln
from lightnson._estimators.training.steps import Completions
from lightnson._graphs.graph import fixed_structure
from lightnson.backends import get_backend


@pytest.mark.parametrize("hidden", [0, 1, 2])
@pytest.mark.parametrize("graph", ["complete", "joint"])
def test_the_gradient_with_a_missing_output_matches_quadrature(graph, hidden):
    member = random_member(4, "student_t", "full", structure=fixed_structure(graph, 3), n_kernels=2)
    x, y, backend = np.array([[0.4, -0.3]]), np.array([0.8, -0.6, 1.1]), get_backend()
    nodes, mass = oracles.sinh_rule(0, 1, 600, reach=7)
    grid = np.where(np.arange(3) == hidden, nodes[:, None], y)

    def observed():
        return np.log(np.exp(as_estimator([member]).posterior(x).log_prob(grid)) @ mass)

    n, y[hidden] = 40_000, np.nan
    rows, chains, rng = np.repeat(x, n, axis=0), Completions(), np.random.default_rng(0)
    for _epoch in range(20):
        chains.fill(backend, member, rows, z := np.repeat(y[:, None], n, axis=1), None, rng)
    estimates = []
    for part in np.split(np.arange(n), 50):
        estimates.append({name: np.empty_like(w) for name, w in member.weights.items()})
        batch = rows[part], z.take(part, axis=1), np.full(len(part), 1 / len(part))
        member.gradient(backend, batch, estimates[-1])
    for name in "head.bias", "layer0.weight":
        numeric = oracles.central_differences(observed, member.weights[name])
        found = [estimate[name] for estimate in estimates]
        error = stats.sem(found)  # the completions are random draws
        assert error.max() < 0.02 * np.abs(numeric).max()
        assert (np.abs(np.mean(found, axis=0) - numeric) <= 4 * error + 1e-6).all()


def test_gaps_at_random_and_empty_rows_cost_little():
    (x, y), test = regression(1500), regression(1000, seed=1)
    gappy = np.where(np.random.default_rng(0).random(y.shape) < 0.3, np.nan, y)
    gappy[:50] = np.nan
    model = quick(n_members=2).fit(x, gappy)
    assert model.score(*test) > quick(n_members=2).fit(x, y).score(*test) - 0.05
    assert not model.log_prob(x[:50], gappy[:50]).any()


def test_a_parent_that_is_missing_where_its_child_is_large_is_not_biased():
    rng = np.random.default_rng(0)
    parent = rng.normal(size=3000)
    y = np.column_stack([parent, parent + 0.3 * rng.normal(size=3000)])
    y[(y[:, 1] > 0) & (rng.random(3000) < 0.8), 0] = np.nan
    assert np.nanmean(y[:, 0]) < -0.4  # what dropping these rows would give
    posterior = quick(graph="chain", max_epochs=60).fit(None, y).posterior()
    np.testing.assert_allclose(posterior.mean(), 0, atol=0.1)
    np.testing.assert_allclose(posterior.covariance()[0], [[1, 1], [1, 1.09]], atol=0.12)


def test_credible_regions_hold_the_truth_of_a_bounded_simulator():
    rng = np.random.default_rng(0)
    theta = rng.random((6000, 2))
    x = theta + [0.15, 0.3] * rng.normal(size=theta.shape)
    settings = {
        "bounds": {0: (0, 1), 1: (0, 1)},
        "n_members": 2,
        "max_epochs": 40,
        "random_state": 0,
    }
    posterior = ln.NSON(**settings).fit(x[2000:], theta[2000:]).posterior(x[:2000], tol=0.05)
    x, theta = x[:2000], theta[:2000]
    lower, upper = posterior.interval(0.9, joint=True)
    assert np.mean(posterior.credible_level(theta) < 0.9) == pytest.approx(0.9, abs=0.02)
    assert ((lower < theta) & (theta < upper)).all(axis=1).mean() == pytest.approx(0.9, abs=0.02)
    truth = stats.truncnorm(-x / [0.15, 0.3], (1 - x) / [0.15, 0.3], x, [0.15, 0.3])
    assert posterior.log_prob(theta).mean() > truth.logpdf(theta).sum(axis=1).mean() - 0.05
