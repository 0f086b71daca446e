"""Means, deviations and tails of skewed outputs, and the width of an ensemble."""

import numpy as np
import pytest
from builders import as_estimator, blank_member, coverage, quick, random_spline, seeds, sinh_spline
from hypothesis import given
from scipy import integrate, optimize, special, stats

import lightnson as ln
from lightnson._estimators.auto.judging import Distances, stacking_weights
from lightnson._estimators.training.examples import read_examples
from lightnson._estimators.training.preparing import prepare
from lightnson._estimators.training.validation import Fold, fit_width, hold_out
from lightnson._graphs.graph import GraphNode
from lightnson._outputs.maps import OutputMap
from lightnson.backends import get_backend

CHAIN = [GraphNode((), (0,)), GraphNode((0,), (1,))]


@given(seed=seeds)
def test_a_spline_has_its_knots_its_inverse_and_its_derivative(seed):
    rng = np.random.default_rng(seed)
    spline = random_spline(rng)
    z, log_slopes = spline.forward(np.array(spline.w))
    np.testing.assert_allclose(z, spline.z, atol=1e-12)
    np.testing.assert_allclose(np.exp(-log_slopes), spline.slopes)
    w = rng.uniform(-8, 16, 200)
    z, log_slopes = spline.forward(w)
    np.testing.assert_allclose(spline.inverse(z), w, atol=1e-10)
    numeric = (spline.forward(w + 1e-7)[0] - spline.forward(w - 1e-7)[0]) / 2e-7
    np.testing.assert_allclose(np.exp(log_slopes), numeric, rtol=1e-4)


@pytest.mark.parametrize("seed", range(3))
def test_the_mean_of_a_log_normal_output_is_near_that_of_its_rows(seed, tmp_path):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(1000, 3))
    y = np.exp(0.5 * x[:, 0] + 2 * rng.normal(size=1000))
    model = quick(n_members=2).fit(x, y)
    assert model.predict(x).mean() == pytest.approx(y.mean(), rel=0.05)
    model.save(tmp_path / "model.npz")
    np.testing.assert_array_equal(
        ln.load(tmp_path / "model.npz").predict(x[:5]), model.predict(x[:5])
    )


@pytest.mark.parametrize("seed", range(5))
def test_a_cost_that_is_nearly_always_zero_has_the_mean_of_its_rows(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(2000, 3))
    y = (rng.random(2000) < 0.05) * rng.lognormal(0, 1.2, 2000)
    means = ln.NSON(output_kinds={0: "point_mass"}, random_state=seed).fit(x, y).predict(x)
    assert means.mean() == pytest.approx(y.mean(), rel=0.03)
    assert means.max() < y.max() / 2


@pytest.mark.parametrize("seed", range(4))
def test_a_portfolios_total_and_one_policys_price_hardly_depend_on_seeds(seed):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 3))
    has_claim = rng.random(6000) < special.expit(0.4 * x[:, 0] - 2.65)
    y = has_claim * rng.gamma(0.7, 2500 * np.exp(0.3 * x[:, 1])).round(2)
    model = quick(n_members=3, output_kinds={0: "point_mass"}, random_state=seed).fit(x, y)
    assert model.predict(x).sum() == pytest.approx(y.sum(), rel=0.03)
    # A mean is the integral of the chance of more.
    grid = np.append(0.005, np.geomspace(0.01, 1e7, 2000))
    more = np.exp(model.log_prob(x[[0] * len(grid)], ln.Between(grid, grid + np.inf)))
    prices = [model.posterior(x[:1], random_state=own).mean().item() for own in range(10)]
    np.testing.assert_allclose(prices, integrate.trapezoid(more, grid), rtol=0.02)


@pytest.mark.parametrize("side", [1, -1])
def test_a_rare_amount_has_a_precise_mean_with_no_inputs_and_with_evidence(side):
    rng = np.random.default_rng(0)
    size = rng.normal(size=3000)
    amount = side * (rng.random(3000) < 0.1) * rng.lognormal(0.3 * size, 1)
    whole = quick().fit(None, np.column_stack([size, amount])).posterior()
    for posterior, error in (whole, 0.02), (whole.condition({0: 0.5}), 0.05):
        truth = posterior.sample(1_000_000, random_state=0)[..., 1].mean()
        assert posterior.mean()[0, 1] == pytest.approx(truth, rel=error)


@pytest.mark.parametrize("seed", range(2))
def test_answers_beyond_the_follow_up_are_wide_and_say_so(seed):
    rng = np.random.default_rng(seed)
    truth = stats.weibull_min(1.2, scale=103_000 / np.log(2) ** (1 / 1.2))
    lives, watched = truth.rvs(30_000, random_state=rng), rng.uniform(0, 5000, 30_000)
    y = ln.Between(np.minimum(lives, watched), np.where(lives < watched, lives, np.inf))
    posterior = quick(bounds={0: (0, None)}, random_state=seed).fit(None, y).posterior()
    with pytest.warns(UserWarning, match="follow-up"):
        lower, upper = posterior.interval(0.9)
    assert truth.cdf(upper) - truth.cdf(lower) >= 0.7
    assert posterior.marginal_cdf([3000.0]).item() == pytest.approx(truth.cdf(3000), rel=0.2)


@pytest.mark.parametrize(("bound", "missing"), [(1000, 0), (None, 0.3)])
def test_a_bound_or_gaps_leave_the_guess_beyond_the_follow_up_wide(bound, missing):
    rng = np.random.default_rng(0)
    lives = np.where(rng.random(2000) < missing, np.nan, rng.exponential(100, 2000))
    time = ln.Between(np.minimum(lives, 25), np.where(lives > 25, np.inf, lives))
    model = quick(bounds={"time": (0, bound)}).fit(None, {"age": rng.random(2000), "time": time})
    posterior = model.posterior()
    with pytest.warns(UserWarning, match="ranges begin beyond the longest follow-up"):
        chance = np.exp(posterior.log_prob({"time": ln.Between(100, np.inf)}))
    assert chance.item() == pytest.approx(np.exp(-1), abs=0.25)
    with pytest.warns(UserWarning, match="draws lie beyond the longest follow-up"):
        posterior.sample(100)


@pytest.mark.parametrize("seed", range(3))
def test_synthetic_cities_lie_in_their_countries(seed):
    rng = np.random.default_rng(seed)
    country_of = rng.permutation(60) % 12
    city = rng.choice(60, 2000, p=rng.dirichlet(np.full(60, 2)))
    y = np.column_stack([city, country_of[city], rng.normal(country_of[city], 4)])
    model = ln.NSON(output_kinds={0: "category", 1: "category"}, random_state=seed).fit(None, y)
    cities, countries, _ = model.posterior().sample(40_000, random_state=0).reshape(-1, 3).T
    assert np.mean(country_of[cities.astype(int)] != countries) < 0.003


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
    exponential = OutputMap(0.0, 1.0, (), sinh_spline(0.0, 2e-9, 0.0, 1e9, np.log(1e9), 1, 400))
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


@pytest.mark.parametrize("shape", [0.5, 1.0])
def test_a_few_zeros_keep_their_share_beside_many_small_values(shape):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(3000, 2))
    y = rng.gamma(shape, np.exp(0.4 * x[:, 0])) * (rng.random(3000) > 0.01)
    model = ln.NSON(n_members=2, random_state=0).fit(x, y)
    draws = model.posterior(x).sample(100, random_state=0)
    assert (draws == 0).mean() == pytest.approx((y == 0).mean(), rel=0.25)
