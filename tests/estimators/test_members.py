"""What lets a member use x well: embeddings, logarithmic views and coarse-to-fine graphs."""

import numpy as np
import pytest
from builders import quick

import lightnson as ln
from lightnson._graphs.chow_liu import Dependence
from lightnson.nn._features import plan_features


def test_a_member_follows_fine_steps_in_an_input():
    rng = np.random.default_rng(0)
    levels = rng.normal(size=25)
    x = rng.random((3000, 1))
    y = levels[(25 * x[:, 0]).astype(int)] + 0.1 * rng.normal(size=3000)
    middles = (np.arange(25)[:, None] + 0.5) / 25
    errors = quick(max_epochs=60).fit(x, y).predict(middles) - levels
    assert np.sqrt(np.mean(errors**2)) < levels.std() / 4  # without embeddings, over a half


@pytest.fixture(scope="module")
def over_six_orders():
    rng = np.random.default_rng(0)
    log_x = rng.uniform(-3, 3, (1500, 1))
    return quick(max_epochs=5).fit(10**log_x, log_x[:, 0] + 0.1 * rng.normal(size=1500))


def test_an_input_over_orders_of_magnitude_is_read_by_its_logarithm(over_six_orders, backend):
    log_x = np.array([-2.0, -1.0, 0.0, 1.0, 2.5])
    model = over_six_orders.set_params(backend=backend)
    np.testing.assert_allclose(model.predict(10 ** log_x[:, None]), log_x, atol=0.1)


def test_views_and_embeddings_are_saved(over_six_orders, tmp_path):
    model = over_six_orders.set_params(backend="cpu")
    model.save(tmp_path / "model.npz")
    x = [[0.01], [3.0], [700.0]]
    np.testing.assert_array_equal(ln.load(tmp_path / "model.npz").predict(x), model.predict(x))


def test_ordinary_inputs_get_no_logarithmic_view():
    rng = np.random.default_rng(0)
    draws = rng.normal, rng.uniform, rng.logistic, rng.poisson, rng.lognormal
    x = np.column_stack([draw(size=2000) for draw in draws])
    x[:, -1] = x[:, -1] ** 2 / 10
    assert plan_features(x, [0] * 5).logged.tolist() == [4]


def test_coarse_to_fine_halves_a_smooth_curve():
    """Between two known points, a Markov process is least known in the middle."""
    places = np.arange(9)
    covariance = 0.85 ** np.abs(places[:, None] - places)
    y = np.random.default_rng(0).multivariate_normal(np.zeros(9), covariance, 20_000)
    structure = Dependence(y).coarse_to_fine(max_parents=2, root=0)
    order = [node.outputs[0] for node in structure]
    assert order[:3] == [0, 8, 4]
    assert {*order[3:5]} == {2, 6}
    for parents, (output,) in structure[5:]:
        assert {*parents} == {output - 1, output + 1}
