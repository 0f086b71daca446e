"""Outputs with no plain density, bounds and transforms, and training that goes wrong."""

import os
import signal
import threading
import time

import numpy as np
import oracles
import pytest
from builders import as_estimator, quick, random_member, random_spline, regression, sinh_spline
from scipy import integrate

import lightnson as ln
from lightnson._outputs.lattice import find_step
from lightnson._outputs.maps import Bound, OutputMap
from lightnson.backends.cpu import program

X, Y = regression(600)
RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("third", "message"),
    [
        (np.full(600, 0.1), "constant in the columns 2"),
        (Y[:, 0], "columns 0, 2 of y are exactly related"),
        (Y.sum(axis=1), "columns 0, 1, 2 of y are exactly related"),
    ],
)
def test_degenerate_outputs_have_a_floor_and_a_warning(third, message):
    y = np.column_stack([Y, third])
    with pytest.warns(UserWarning, match=message):
        model = quick(max_epochs=100).fit(X, y)
    assert 3 < model.score(X, y) < 10
    samples = model.posterior(X[:1]).sample(500, random_state=0)[:, 0]
    design = np.column_stack([samples[:, :2], np.ones(500)])
    assert (
        0
        < np.median(np.abs(samples[:, 2] - design @ np.linalg.lstsq(design, samples[:, 2])[0]))
        < 0.01
    )


PRICES = np.exp(RNG.normal(13, 0.5, 3000))
PRICES = np.where(RNG.random(3000) < 0.8, PRICES.round(-3), PRICES.round())


@pytest.mark.parametrize(
    ("values", "step"),
    [
        (RNG.poisson(3, 500), 1),
        (RNG.poisson(0.2, 500), 1),
        (RNG.choice([1, 2, 3, 4, 5], 500, p=[0.3, 0.05, 0.33, 0.05, 0.27]), 1),
        (RNG.integers(2, size=500), 1),
        (RNG.integers(2, 11, 500) / 2, 0.5),
        (RNG.normal(450, 17, 9000).round(2), 0.01),
        (RNG.normal(450, 17, 9000).round(2).astype(np.float32), 0.01),
        (RNG.normal(size=500).round(1) + 1e9, 0.1),
        (RNG.integers(256, size=2000) / 255, 1 / 255),
        (PRICES, 1000),
        (RNG.normal(size=500), 0),
        (RNG.normal(size=500) * (RNG.random(500) < 0.15), 0),
    ],
)
def test_the_rounding_step_is_found(values, step):
    assert find_step(values.astype(float)) == pytest.approx(step, rel=1e-4)


def test_no_kernel_collapses_on_counts():
    counts = np.random.default_rng(0).poisson(2, 1000)
    settings = {"n_kernels": 8, "max_epochs": 200, "validation_fraction": 0}
    settings |= {"output_kinds": "real"}
    model = quick(**settings).fit(None, counts)
    assert model.resolution_ == {0: 1}
    density = np.exp(model.log_prob(None, np.arange(5)))
    np.testing.assert_allclose(density, np.bincount(counts)[:5] / 1000, atol=0.04)
    assert len(np.unique(model.posterior().sample(100))) == 100
    assert quick(resolution={0: 2}, max_epochs=1).fit(None, counts).resolution_ == {0: 2}


@pytest.mark.parametrize("kinds", ["auto", "real"])
def test_mostly_zeros_keep_both_parts(kinds):
    rng = np.random.default_rng(0)
    y = np.where(rng.random(2000) < 0.85, 0, rng.gamma(3, size=2000))
    model = quick(max_epochs=300, output_kinds=kinds).fit(None, y)
    assert np.isfinite(model.log_prob(None, y)).all()
    assert model.posterior().marginal_cdf([0.05]).item() == pytest.approx(0.85, abs=0.03)
    assert model.posterior().mean().item() == pytest.approx(y.mean(), rel=0.15)


@pytest.mark.parametrize("validation_fraction", [0, 0.1])
@pytest.mark.parametrize("rate", [30, 1e6])
def test_a_far_too_high_rate_never_gives_a_nan_model(rate, validation_fraction):
    y = np.sin(X) + 1e-6 * Y
    model = quick(
        n_kernels=20, kernel="gaussian", learning_rate=rate, validation_fraction=validation_fraction
    )
    with pytest.warns(UserWarning, match="diverged.*learning_rate"):
        model.fit(X, y)
    assert model.score(X, y) > -1
    assert np.abs(model.predict(X[:50]) - y[:50]).mean() < 0.3


@pytest.mark.parametrize("seed", range(20))
def test_every_seed_finds_three_separate_modes(seed):
    rng = np.random.default_rng(seed)
    y = rng.choice([-5, 0, 7], 600, p=[0.2, 0.5, 0.3]) + 0.2 * rng.normal(size=600)
    model = ln.NSON(n_members=1, max_epochs=60, random_state=seed).fit(X, y)
    samples = model.posterior(X[:100]).sample(100, random_state=0)
    shares = [np.mean(np.abs(samples - centre) < 0.6) for centre in (-5, 0, 7)]
    np.testing.assert_allclose(shares, [0.2, 0.5, 0.3], atol=0.08)


@pytest.mark.skipif(os.name == "nt", reason="there os.kill ends the process")
@pytest.mark.parametrize("n_threads", [1, 2])
@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_stops_within_a_few_stretches_of_steps_and_leaves_the_old_model(
    n_threads, monkeypatch
):
    model = quick(n_members=4, n_threads=n_threads).fit(X, Y)
    before, steps, step, lock = model.score(X, Y), [], program.Program._repeat, threading.Lock()

    def counted(*arguments):
        with lock:
            steps.append(None)
            if len(steps) == 20:
                os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.005)
        return step(*arguments)

    monkeypatch.setattr(program.Program, "_repeat", counted)
    with pytest.raises(KeyboardInterrupt):
        model.set_params(max_epochs=200, validation_fraction=0).fit(X, 2 * Y)
    assert len(steps) < 60
    assert model.score(X, Y) == before


SKEW = sinh_spline(-0.5, 0.3, -1.0, 6.0, 1.0, 0.9)
LOWER, UPPER = Bound(0.0, 2.0, 1e-3), Bound(5.0, -2.5, 1e-3)
MAPS = {
    "plain": OutputMap(2.0, 1.5),
    "skewed": OutputMap(2.0, 1.5, (), SKEW),
    "moved": OutputMap(2.0, 1.5, (), random_spline(np.random.default_rng(0))),
    "lower": OutputMap(2.0, 1.5, (LOWER,)),
    "upper": OutputMap(2.0, 1.5, (UPPER,)),
    "both": OutputMap(2.0, 1.5, (LOWER, UPPER)),
    "skewed lower": OutputMap(2.0, 1.5, (LOWER,), SKEW),
    "skewed both": OutputMap(2.0, 1.5, (LOWER, UPPER), SKEW),
}


@pytest.mark.parametrize("name", MAPS)
def test_densities_integrate_to_one_and_moments_converge(name, kernel):
    member = random_member(3, kernel, "full", n_outputs=1, n_kernels=3)
    posterior = as_estimator([member], maps=[MAPS[name]]).posterior(X[:1])
    low, high = MAPS[name].support

    def moments(reach):
        steps = np.geomspace(1e-12, reach, 1500)
        edges = np.clip([-steps, steps, 5 - steps, 5 + steps], low, high)
        middle = np.clip(np.linspace(-5, 25, 9001), low, high)
        y, mass = oracles.gauss_legendre(np.append(edges, middle), 4)
        return [np.exp(posterior.log_prob(y)) * mass @ y**power for power in range(3)]

    total, mean, square = moments(1e9)
    assert total == pytest.approx(1, abs=1e-5)
    np.testing.assert_allclose(moments(1e6), [total, mean, square], rtol=1e-4)
    deviation = np.sqrt(square - mean**2)
    assert posterior.mean().item() == pytest.approx(mean, abs=1e-3 * deviation)
    assert posterior.std().item() == pytest.approx(deviation, rel=1e-3)
    for bound, inwards in (low, 1), (high, -1):
        if np.isfinite(bound):
            near = posterior.log_prob(bound + inwards * np.array([0, 1e-6, 1e-8, -1e-9]))
            assert np.isfinite(near[:3]).all()
            assert near[2] < max(near[1] + 0.2, 0)  # the density levels off, or falls
            assert near[3] == -np.inf


def test_a_fitted_transform_is_a_density_in_the_users_units():
    y = 1000 * np.exp(1.5 * Y[:, 0] + Y[:, 1] - X[:, 1])
    model = quick(output_kinds="real").fit(X, y)
    assert model.output_transforms_ == {0: "power"}
    assert quick(output_transform=None).fit(X, y).output_transforms_ == {0: None}
    assert quick().fit(X, Y).output_transforms_ == {0: None, 1: None}
    grid, _ = oracles.sinh_rule(1000, 100, 20_001, reach=14)
    density = np.exp(model.posterior(X[:1]).log_prob(grid))
    assert integrate.trapezoid(density, grid) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("shape", ["uniform", "piled", "on the bound"])
def test_bounded_posteriors_are_finite_everywhere(shape):
    y = np.random.default_rng(0).random(3000)
    y = {"uniform": y, "piled": y**5, "on the bound": np.clip(1.2 * y - 0.1, 0, 1)}[shape]
    model = quick(bounds={0: (0, 1)}, max_epochs=60).fit(None, y)
    posterior = model.posterior()
    assert np.isfinite(posterior.log_prob([0.0, 1.0])).all()
    assert posterior.mean().item() == pytest.approx(y.mean(), abs=0.02)
    assert posterior.std().item() == pytest.approx(y.std(), abs=0.02)
    assert 0 <= posterior.mode().item() <= (0.01 if shape == "piled" else 1)
    samples = posterior.sample(1_000_000, random_state=0)
    assert 0 <= samples.min() <= samples.max() <= 1
    assert shape != "uniform" or model.score(None, y) > -0.02


def test_a_value_outside_its_bounds_is_an_error_in_fit():
    with pytest.raises(
        ValueError, match=r"column 0 of y is -1.0 in row 2, outside its bounds \(0, inf\)"
    ):
        quick(bounds={0: (0, None)}).fit(None, [1, 2, -1, 3])


def test_rounding_errors_beside_a_bound_count_as_on_it():
    y = np.minimum(np.random.default_rng(0).beta(1, 4, 500), 0.6).astype(np.float32)
    model = quick(kernel="gaussian", bounds={0: (0, 0.6)}, output_transform=None)
    model.fit(None, y)  # float32's 0.6 is higher
    assert np.ptp(model.log_prob(None, [0, 1e-300, 1e-16])) == 0


def test_counts_on_a_bound_have_their_mean():
    counts = np.random.default_rng(0).poisson(0.5, 2000)
    model = quick(bounds={0: (0, None)}).fit(None, counts)
    assert model.predict(None).item() == pytest.approx(counts.mean(), abs=0.05)


@pytest.mark.parametrize(("dtype", "largest"), [("float32", 60), ("float64", 300)])
def test_outputs_that_blow_up_in_many_rows_are_refused_by_name(dtype, largest):
    rng = np.random.default_rng(0)
    size = rng.normal(size=400)
    size[::4] = 10 ** rng.uniform(3, largest, 100)
    with pytest.raises(ValueError, match=f"'size' .*too many orders of magnitude for {dtype}"):
        quick(dtype=dtype).fit(None, {"size": size})
