"""Fits with `input_grid` and `output_grid`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from builders import quick, rewrite
from sklearn.base import clone

import lightnson as ln

GRID = ln.Grid((5, 6))


def images(n, seed=0):
    """Each output is the product of two neighbouring cells, which no linear model can follow."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 5, 6))
    padded = np.pad(x, [(0, 0), (0, 0), (1, 0)])
    y = x * padded[..., :-1] + 0.2 * rng.normal(size=x.shape)
    return x.reshape(n, -1), y.reshape(n, -1)


@pytest.fixture(scope="module")
def model():
    settings = {"graph": "independent", "n_kernels": 1, "batch_size": 32, "max_epochs": 25}
    return quick(input_grid=GRID, output_grid=GRID, **settings).fit(*images(400))


def test_what_all_places_share_is_learned_from_few_rows(model):
    x, y = images(200, seed=1)
    plain = clone(model).set_params(input_grid=None, output_grid=None).fit(*images(400))
    assert np.std(plain.predict(x) - y) > 0.8
    assert np.std(model.predict(x) - y) < 0.35  # the noise alone is 0.2


def test_a_grid_model_is_saved_whole_and_runs_on_every_backend(model, backend, tmp_path):
    x, y = images(40, seed=1)
    model.save(tmp_path / "model.npz")
    loaded = ln.load(tmp_path / "model.npz", backend=backend)
    assert loaded.output_grid == GRID
    np.testing.assert_allclose(loaded.log_prob(x, y), model.log_prob(x, y), atol=2e-3)
    assert np.array_equal(pickle.loads(pickle.dumps(model)).log_prob(x, y), model.log_prob(x, y))


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("features.cells", lambda cells: cells + 1),
        ("features.cells", lambda cells: cells * 0),
        ("features.cells", lambda cells: cells[:0]),
        ("features.output_cells", lambda cells: cells - 1),
        ("features.output_cells", lambda cells: cells.reshape(1, 6, 5)),
        ("features.plain", lambda columns: columns[::-1]),
        ("readout.own", lambda weights: weights[1:]),
    ],
)
def test_a_damaged_grid_is_refused(model, tmp_path, name, change):
    path = tmp_path / "model.npz"
    model.save(path)
    key = f"member0.{name}"
    rewrite(path, lambda _, arrays: arrays.update({key: change(arrays[key])}))
    with pytest.raises(ValueError, match=r"cannot load .*(grid|order|readout)"):
        ln.load(path)


def test_an_input_beyond_the_range_widens_the_answer(model):
    x = np.zeros((2, 30))
    x[1, 8] = 60
    with pytest.warns(UserWarning, match="far outside"):
        p = model.posterior(x)
    assert p.extrapolated.tolist() == [False, True]
    assert (p.std()[1] > 5 * p.std()[0]).all()


def test_a_cell_that_never_varied_may_take_the_values_of_the_others():
    x, y = images(200)
    x[:, 0] = 0
    model = quick(input_grid=GRID, max_epochs=1).fit(x, y[:, 0])
    assert not model.posterior(images(50, seed=1)[0]).extrapolated.any()


def test_gaps_channels_and_other_columns_beside_a_series():
    rng = np.random.default_rng(0)
    steps = rng.normal(size=(1500, 16, 2))
    names = [f"{channel}{t}" for t in range(16) for channel in "ab"]
    X = pd.DataFrame(steps.reshape(1500, -1), columns=names)
    X["b3"] = X["b3"].where(rng.random(1500) > 0.2)
    X["shop"] = rng.choice(["north", "south"], 1500)
    truth = np.abs(steps[..., 0]).mean(axis=1) * 4 + (X["shop"] == "north") + X["b3"].isna()
    y = truth + 0.1 * rng.normal(size=1500)
    grid = ln.Grid((16,), channels=2, columns=names)
    shuffled = X[rng.permutation(X.columns)]
    model = quick(input_grid=grid, max_epochs=40, batch_size=32).fit(shuffled[:1300], y[:1300])
    assert np.std(model.predict(X[1300:]) - truth[1300:]) < 0.2
    with pytest.warns(UserWarning, match="missing values in the columns 'a5'"):
        unsure = model.posterior(X[1300:].assign(a5=np.nan))
    assert unsure.std().mean() > model.posterior(X[1300:]).std().mean()


@pytest.mark.parametrize("shape", [(1,), (1, 1), (3, 1)])
def test_the_defaults_fit_the_smallest_grids(shape):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2 * shape[0]))
    y = x[:, ::2] + 0.1 * rng.normal(size=(300, shape[0]))
    grids = {"input_grid": ln.Grid(shape, channels=2), "output_grid": ln.Grid(shape)}
    model = ln.NSON(max_epochs=2, random_state=0, **grids).fit(x[:250], y[:250])
    assert np.std(model.predict(x[250:]) - y[250:]) < 0.15


def test_a_fit_does_not_depend_on_the_threads():
    x, y = images(300)
    settings = {"input_grid": GRID, "output_grid": GRID, "max_epochs": 1, "batch_size": 300}
    one, two = (quick(n_threads=n, **settings).fit(x, y).log_prob(x, y) for n in (1, 2))
    assert np.array_equal(one, two)


def test_a_warm_start_keeps_its_grids(model):
    warm = pickle.loads(pickle.dumps(model)).set_params(warm_start=True, max_epochs=3)
    x, y = images(100, seed=1)
    assert warm.fit(*images(800, seed=2)).score(x, y) > model.score(x, y) - 1
    with pytest.raises(ValueError, match="cannot change 'output_grid'"):
        warm.set_params(output_grid=None).fit(x, y)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"input_grid": (5, 6)}, "input_grid must be a Grid"),
        ({"input_grid": ln.Grid((5, 5))}, "25 cells, but there are 30 inputs"),
        ({"input_grid": ln.Grid((5, 6), channels=3)}, "90 cells, but there are 30 inputs"),
        ({"input_grid": ln.Grid(2, columns=[0, 30])}, "unknown input 30"),
        ({"input_grid": ln.Grid(2, columns=[3, "x3"])}, "'x3' more than once"),
        ({"input_grid": GRID, "categorical": [4]}, "column 4 of X lies on input_grid"),
        ({"output_grid": GRID}, "both need the same shape"),
        ({"input_grid": GRID, "output_grid": ln.Grid((6, 5))}, "both need the same shape"),
        ({"input_grid": GRID, "output_grid": ln.Grid((5, 6), channels=2)}, "30 outputs"),
    ],
)
def test_a_grid_that_does_not_fit_is_refused_before_any_work(settings, message, monkeypatch):
    monkeypatch.delattr("lightnson._estimators.training.preparing.sample_rows")
    with pytest.raises(ValueError, match=message):
        ln.NSON(**settings).fit(*images(20))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"shape": (8, 8, 3)}, "one or two axes"),
        ({"shape": (8, 0)}, "at least 1, got 0"),
        ({"shape": 2.5}, "must be an integer"),
        ({"shape": 2, "channels": 0}, "channels must be an integer"),
        ({"shape": 2, "columns": "ab"}, "must be a list"),
        ({"shape": 2, "columns": [1, 2, 3]}, "2 cells, but lists 3 columns"),
    ],
)
def test_a_malformed_grid_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ln.Grid(**arguments)
