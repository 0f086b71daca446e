import numpy as np
import pytest
from builders import quick, regression
from scipy import stats

import lightnson as ln
from lightnson._estimators.training import trainer


def true_score(x, y):
    residuals = y[:, 0] - np.sin(x[:, 0]), y[:, 1] - y[:, 0] - x[:, 1]
    return stats.norm(0, 0.3).logpdf(residuals).sum(axis=0).mean()


def test_the_default_model_comes_near_the_true_density():
    (x, y), test = regression(1000), regression(2000, seed=1)
    model = ln.NSON(random_state=0).fit(x, y)
    assert true_score(*test) - 0.06 < model.score(*test) < true_score(*test) + 0.02
    first = np.sin(test[0][:200, 0])
    error = model.predict(test[0][:200]) - np.column_stack([first, first + test[0][:200, 1]])
    assert np.sqrt(np.mean(error**2)) < 0.07
    assert len(model.members_) == len(model.graphs_) == len(model.history_) > 1
    assert sum(member["weight"] for member in model.members_) == pytest.approx(1)


@pytest.mark.parametrize("graph", ["auto", "tree", "chain", "complete", "independent", "joint"])
def test_every_graph_and_form_learns(graph, form):
    (x, y), test = regression(800), regression(seed=1)
    model = quick(graph=graph, bandwidth_form=form, random_state=1).fit(x, y)
    # Independent outputs cannot see the shared noise, which is worth log(2) / 2.
    best = true_score(*test) - (0.35 if graph == "independent" else 0)
    assert best - (0.2 if form == "full" else 0.5) < model.score(*test) < best + 0.05
    assert len(model.graphs_[0].edges) == (graph not in ("independent", "joint"))


def test_both_backends_train_the_same_model(kernel):
    x, y = regression(200)
    settings = {"kernel": kernel, "dtype": "float64", "max_epochs": 4}
    cpu, reference = (quick(backend=name, **settings).fit(x, y) for name in ("cpu", "numpy"))
    np.testing.assert_allclose(cpu.log_prob(x, y), reference.log_prob(x, y), atol=1e-6)


@pytest.mark.parametrize("learn_weights", [True, False])
@pytest.mark.parametrize("learn_bandwidths", [True, False])
def test_groups_that_are_not_learned_stay_fixed(learn_weights, learn_bandwidths):
    x, y = regression()
    model = quick(
        graph="chain", n_kernels=3, learn_weights=learn_weights, learn_bandwidths=learn_bandwidths
    )
    inside = np.clip(x, -2, 2)  # a held-out row may lie beyond the range, where answers widen
    mixture = model.fit(x, y).posterior(inside).local_mixture(1)
    assert np.allclose(mixture.weights, 1 / 3) != learn_weights
    assert np.allclose(mixture.bandwidths, mixture.bandwidths[0, 0]) != learn_bandwidths
    assert mixture.centers[..., 1].std(axis=0).min() > 0.1


def test_what_the_user_sets_holds_for_every_member():
    settings = {
        "n_kernels": 3,
        "kernel": "laplace",
        "hidden": (9,),
        "batch_size": 50,
        "learning_rate": 0.004,
    }
    model = quick(n_members=5, max_epochs=7, validation_fraction=0, **settings).fit(*regression())
    assert len(model.members_) == 5
    assert all(member.items() >= settings.items() for member in model.members_)
    assert [(len(h["train"]), len(h["validation"])) for h in model.history_] == [(7, 0)] * 5


def test_early_stopping_keeps_the_best_epoch():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(200, 10)), rng.normal(size=200)
    model = quick(max_epochs=2000, patience=20, learning_rate=0.03).fit(
        x[:100], y[:100], validation_data=(x[100:], y[100:])
    )
    history = model.history_[0]["validation"]
    assert len(history) < 200
    assert model.score(x[100:], y[100:]) > max(history) - 1e-4 > history[-1] - 1e-4


def test_row_weights_tilt_the_density():
    y = np.random.default_rng(0).normal(size=3000)
    posterior = quick().fit(None, y, sample_weight=np.exp(0.7 * y)).posterior()
    assert posterior.mean().item() == pytest.approx(0.7, abs=0.1)


def test_rows_of_zero_weight_change_nothing():
    x, y = regression()
    spoiled = np.vstack([x, x]), np.vstack([y, y + 50]), np.repeat([3.0, 0.0], len(y))
    assert quick().fit(*spoiled).score(x, y) == quick().fit(x, y).score(x, y)


def test_shapes_follow_the_shape_of_y():
    x, y = regression()
    flat, column = quick().fit(x, y[:, 0]), quick().fit(x, y[:, :1])
    assert flat.predict(x[:3]).shape == flat.log_prob(x[:3], y[:3, 0]).shape == (3,)
    assert column.predict(x[:3]).shape == flat.posterior(x[:3]).mean().shape == (3, 1)
    assert flat.posterior(x[:3]).sample(7).shape == (7, 3, 1)
    assert flat.posterior(x[:1]).log_prob(np.linspace(0, 1, 9)).shape == (9,)
    assert quick().fit(None, y).log_prob(None, y[:9]).shape == (9,)


def test_no_hidden_layer_is_enough_for_a_linear_truth():
    x, y = regression()
    mean = quick(hidden=()).fit(x, y[:, 1] - y[:, 0]).predict([[0, -1], [0, 0], [0, 1]])
    np.testing.assert_allclose(mean, [-1, 0, 1], atol=0.1)


def test_progress_is_shown_when_asked_for(capsys):
    quick(max_epochs=2).fit(*regression())
    assert not capsys.readouterr().err
    quick(max_epochs=2, verbose=True).fit(*regression())
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize(
    "setting",
    [
        {"graph": "star"},
        {"n_kernels": 0},
        {"n_kernels": 2.5},
        {"kernel": "box"},
        {"bandwidth_form": "auto"},
        {"learn_weights": "no"},
        {"hidden": 64},
        {"hidden": (64, 0)},
        {"n_members": True},
        {"output_transform": "log"},
        {"bounds": (0, 1)},
        {"bounds": {0: (1, 0)}},
        {"bounds": {5: (0, 1)}},
        {"resolution": 0.5},
        {"resolution": {0: -1}},
        {"categorical": ["colour"]},
        {"batch_size": -1},
        {"learning_rate": float("nan")},
        {"max_epochs": 0},
        {"validation_fraction": 1},
        {"backend": "tpu"},
        {"dtype": "float16"},
        {"n_threads": 0},
        {"random_state": "seed"},
        {"verbose": "yes"},
    ],
    ids=str,
)
def test_a_bad_setting_is_named_before_training(setting, monkeypatch):
    monkeypatch.setattr(trainer.Trainer, "__init__", None)
    with pytest.raises(ValueError, match=next(iter(setting))):
        quick(**setting).fit(*regression())


def test_the_environment_chooses_the_default_backend(monkeypatch):
    monkeypatch.setenv("LIGHTNSON_BACKEND", "abacus")
    with pytest.raises(ValueError, match="LIGHTNSON_BACKEND"):
        quick().fit(*regression())


def test_far_more_inputs_than_rows_start_from_those_that_matter():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 2000))
    y = x[:, :2] + 0.3 * rng.normal(size=(400, 2))
    model = quick(max_epochs=3).fit(x[:150], y[:150])
    assert np.abs(model.predict(x[150:]) - x[150:, :2]).mean() < 0.15
