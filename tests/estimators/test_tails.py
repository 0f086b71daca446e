"""Means, deviations and tails of skewed outputs, and the width of an ensemble."""

import numpy as np
import pytest
from builders import as_estimator, blank_member, coverage, quick, seeds
from hypothesis import given
from scipy import optimize, special, stats

import lightnson as ln
from lightnson._estimators.auto.judging import Distances, stacking_weights
from lightnson._estimators.auto.tails import fit_taper
from lightnson._estimators.training.examples import read_examples
from lightnson._estimators.training.preparing import prepare
from lightnson._estimators.training.validation import Fold, fit_width, hold_out
from lightnson._graphs.graph import GraphNode
from lightnson._outputs.maps import OutputMap, Skew, Taper
from lightnson.backends import get_backend

CHAIN = [GraphNode((), (0,)), GraphNode((0,), (1,))]


@given(seed=seeds)
def test_a_taper_has_its_inverse_and_its_derivative(seed):
    rng = np.random.default_rng(seed)
    taper = Taper(rng.normal(), rng.choice([-4, 4]), rng.exponential(3) - 0.3)
    z = rng.uniform(-8, 8, 200)
    u, log_slope = taper.forward(z)
    np.testing.assert_allclose(taper.inverse(u), z, atol=1e-12)
    numeric = (taper.forward(z + 1e-6)[0] - taper.forward(z - 1e-6)[0]) / 2e-6
    np.testing.assert_allclose(np.exp(log_slope), numeric, rtol=1e-5)
    untouched = (z - taper.start) * (taper.end - taper.start) < 0
    np.testing.assert_allclose(u[untouched], z[untouched], atol=1e-14)


@pytest.mark.parametrize("side", [1, -1])
def test_a_taper_gives_heavy_draws_the_mean_and_the_tail_of_the_data(side):
    output = OutputMap(0.0, 1.0, (), Skew(0.0, 0.1, *sorted([0.0, side * 1e3])))
    levels = (np.arange(200_000) + 0.5) / 200_000
    z = side * stats.norm(3).ppf(levels[20::40])
    draws = side * stats.t(4, 3).ppf(levels)
    y = output.inverse(z)
    assert output.inverse(draws).mean() / y.mean() > 2
    tapered = output.inverse(fit_taper(output, draws, z).inverse(draws))
    assert tapered.mean() == pytest.approx(y.mean(), rel=0.05)
    assert np.mean(side * tapered > np.quantile(side * y, 0.998)) == pytest.approx(0.002, rel=0.5)
    assert fit_taper(output, z, z) is None


@pytest.mark.parametrize("seed", range(3))
def test_the_mean_of_a_log_normal_output_is_near_that_of_its_rows(seed, tmp_path):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(1000, 3))
    y = np.exp(0.5 * x[:, 0] + 2 * rng.normal(size=1000))
    model = quick(n_members=2).fit(x, y)
    assert model.predict(x).mean() == pytest.approx(y.mean(), rel=0.15)
    model.save(tmp_path / "model.npz")
    np.testing.assert_array_equal(
        ln.load(tmp_path / "model.npz").predict(x[:5]), model.predict(x[:5])
    )


def test_delays_get_the_chances_that_their_rows_have():
    """Most are short, and the long ones have an exponential tail."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 2))
    late = rng.random(6000) < special.expit(x[:, 0] - 1)
    departure = 3 * rng.normal(size=6000) + late * rng.exponential(50, 6000)
    y = np.column_stack([departure, departure + 12 * rng.normal(size=6000)])
    draws = quick(n_members=2).fit(x, y).posterior(x).sample(100, random_state=0)
    np.testing.assert_allclose(draws.mean(axis=(0, 1)), y.mean(axis=0), rtol=0.06)
    np.testing.assert_allclose(draws.std(axis=(0, 1)), y.std(axis=0), rtol=0.1)
    for minutes, factor in (200, 1.5), (400, 4):
        truth = late.mean() * np.exp(-minutes / 50)
        assert truth / factor < np.mean(draws[..., 0] > minutes) < truth * factor


def test_one_wild_row_costs_a_default_model_little():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(600, 2))
    y = np.exp(0.5 * x[:, 0] + 0.7 * rng.normal(size=600))
    model = quick(n_members="auto", max_epochs=5).fit(x, y)
    with pytest.warns(UserWarning, match="did not foresee"):
        assert model.log_prob(x[:3], [-20, 500, 1e4]).min() > -60


def test_deviations_and_covariances_of_log_normals(backend):
    """z is Gaussian with variances 1 and 2 and a covariance of 1, and y is all but exp(z)."""
    frames = [np.eye(1), np.array([[1.0, 0.0], [-1.0, 1.0]])]
    member = blank_member(CHAIN, frames, n_kernels=1, kernel="gaussian")
    exponential = OutputMap(0.0, 1.0, (), Skew(0.0, 2e-9, 0.0, 1e9, shift=np.log(1e9)))
    model = as_estimator([member], maps=[exponential] * 2, backend=backend)
    posterior = model.posterior(np.zeros((1, 2)), tol=0.03)
    variances = np.array([1.0, 2.0])
    means = np.exp(variances / 2)
    truth = np.outer(means, means) * np.expm1([[1.0, 1.0], [1.0, 2.0]])
    assert posterior.method == "particles"
    np.testing.assert_allclose(posterior.std()[0], np.sqrt(np.diag(truth)), rtol=0.07)
    np.testing.assert_allclose(posterior.covariance()[0], truth, rtol=0.15)


@pytest.mark.parametrize(
    ("deviation", "may_narrow", "factor"), [(0.8, True, 0.8), (0.8, False, 1), (3, False, 3)]
)
def test_the_width_is_that_of_the_held_out_rows(deviation, may_narrow, factor):
    rng = np.random.default_rng(0)
    examples = read_examples(rng.normal(size=(4000, 2)), rng.normal(size=4000))
    rows = prepare(examples, ln.NSON(resolution=None).get_params(), "float64")
    validation = hold_out(rows, np.arange(4000), rng)
    validation.z *= deviation / validation.z.std()
    member = blank_member(CHAIN[:1], n_kernels=1, kernel="gaussian")
    found = fit_width(get_backend("cpu"), [Fold([member], validation)], np.ones(1), may_narrow)
    assert np.exp(found) == pytest.approx(factor, rel=0.06)


def test_an_ensemble_is_calibrated():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(7000, 6))
    y = np.sin(2 * x).sum(axis=1) + x[:, 0] * x[:, 1] + 0.2 * rng.normal(size=7000)
    model = quick(n_members=4, max_epochs=15).fit(x[:4000], y[:4000])
    assert coverage(model, x[4000:], y[4000:]) == pytest.approx(0.9, abs=0.025)


def test_weights_maximise_the_log_density_less_the_log_crps():
    rng = np.random.default_rng(0)
    centres = np.array([-1.0, 0.0, 2.0])
    y = rng.normal(size=4000)
    log_densities = stats.norm.logpdf(y, -centres[:, None] / 4)  # they disagree with the draws
    draws = centres[:, None, None, None] + rng.normal(size=(3, 1, 4000, 32))

    def mean_distance(gap, deviation):
        return stats.foldnorm(np.abs(gap) / deviation, scale=deviation).mean()

    to_truth = mean_distance(centres[:, None] - y, 1).mean(axis=1)
    apart = mean_distance(centres[:, None] - centres, np.sqrt(2))

    def loss(logits):
        w = special.softmax(logits)
        density = special.logsumexp(log_densities, b=w[:, None], axis=0).mean()
        return np.log(w @ to_truth - w @ apart @ w / 2) - density

    best = optimize.minimize(loss, np.zeros(3))
    found = stacking_weights(log_densities, np.ones(4000), rng, Distances.of(draws, y[None]))
    assert loss(np.log(found)) < best.fun + 0.004
    assert loss(np.log(stacking_weights(log_densities, np.ones(4000), rng))) > best.fun + 0.02
