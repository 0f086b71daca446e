"""The default summaries, which take few points, against many independent draws."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from builders import quick, regression
from scipy import special

import lightnson as ln

LEVELS = [0.05, 0.5, 0.95]


def outputs(kind, rng, n=1500):
    x = rng.normal(size=(n, 2))
    first, noise = x[:, 0] + rng.normal(size=n), rng.normal(size=n)
    second = {
        "skewed": np.exp(0.3 * first + 0.4 * noise),
        "all but fixed by the first": 2 * first + 0.01 * noise,
        "with a rare mode": first + noise + 15 * (rng.random(n) < 0.05),
        "a boolean": first + noise > 1,
        "long-tailed": np.exp(0.3 * first + noise) - 1,
        "a count": rng.poisson(100 * np.exp(0.2 * first)),
    }[kind]
    return x, np.column_stack([first, second, first + rng.normal(size=n)])


@pytest.mark.parametrize("kind", ["skewed", "all but fixed by the first", "a count"])
def test_means_and_quantiles_are_within_their_stated_errors(kind):
    x, y = outputs(kind, np.random.default_rng(0))
    p = quick(n_members=3, max_epochs=8, graph="complete").fit(x, y).posterior(x[:12])
    draws = p.sample(200_000, random_state=0)
    errors = np.vstack(
        [[p.mean() - draws.mean(0)], p.quantile(LEVELS) - np.quantile(draws, LEVELS, 0)]
    )
    mean, *quantiles = np.sqrt(np.square(errors / draws.std(0)).mean(axis=(1, 2)))
    assert mean < 0.01
    assert max(quantiles) < 0.03


@pytest.mark.parametrize("kind", ["a boolean", "long-tailed"])
def test_the_mean_of_an_awkward_output_is_as_precise(kind):
    x, y = outputs(kind, np.random.default_rng(0))
    p = quick(n_members=3, max_epochs=8, graph="complete").fit(x, y).posterior(x[:12])
    draws = p.sample(200_000, random_state=0)[..., 1]
    assert np.sqrt(np.square((p.mean()[:, 1] - draws.mean(0)) / draws.std(0)).mean()) < 0.01


def test_a_quantile_beside_a_rare_mode_has_its_level():
    x, y = outputs("with a rare mode", np.random.default_rng(0))
    p = quick(n_kernels=8, graph="complete").fit(x, y).posterior(x[:20])
    shares = (p.sample(50_000, random_state=0) <= p.quantile(0.95)).mean(axis=0)
    np.testing.assert_allclose(shares, 0.95, atol=0.005)


def test_close_levels_never_cross_and_come_in_the_order_asked():
    x, y = outputs("all but fixed by the first", np.random.default_rng(1))
    p = quick(max_epochs=5).fit(x, y).posterior(x[:50])
    found = p.quantile(np.linspace(0.91, 0.9, 8))
    assert (np.diff(found, axis=0) <= 0).all()
    assert (found[0] > found[-1]).all()


def test_a_row_alone_has_the_answer_that_it_has_in_a_batch_on_any_thread():
    x, y = regression()
    model = quick(n_members=3, max_epochs=3, start="kernel").fit(x, y)
    with ThreadPoolExecutor(4) as pool:
        alone = list(pool.map(model.predict, x[:60, None]))
    np.testing.assert_allclose(np.vstack(alone), model.predict(x[:60]), rtol=1e-6, atol=1e-6)
    ends = np.hstack([model.posterior(row).interval() for row in x[:5, None]])
    np.testing.assert_allclose(ends, np.array(model.posterior(x).interval())[:, :5], atol=1e-5)


def test_the_probabilities_of_a_thousand_classes_are_those_of_log_prob():
    rng = np.random.default_rng(0)
    y = np.arange(3000) % 1000
    head = ln.Head(y, output_kinds={0: "category"}, n_kernels=1)
    theta = rng.normal(size=(1, head.n_parameters))
    expected = np.exp(head.log_prob(theta.repeat(1000, axis=0), np.arange(1000)))
    np.testing.assert_allclose(head.posterior(theta).probabilities(0)[0], expected, rtol=1e-4)


def test_the_credible_level_of_a_count_and_a_cost_is_that_among_draws():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 1))
    count = rng.poisson(2 * special.expit(x[:, 0]))
    y = np.column_stack([count, rng.gamma(count + 1.0) * (count > 0)])
    p = quick(max_epochs=5).fit(x, y).posterior(x[:8])
    asked = np.vstack([y[:7], [6, 14.0]])
    truth = (p.log_prob(p.sample(40_000, random_state=0)) > p.log_prob(asked) + 1e-4).mean(axis=0)
    found = p.credible_level(asked)
    np.testing.assert_allclose(found, truth, atol=0.02)
    assert 0.99 < found[-1] == pytest.approx(truth[-1], abs=1e-3)
