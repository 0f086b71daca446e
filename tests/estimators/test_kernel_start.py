"""The Gaussian process: its mathematics, the members that start from it, and what it keeps."""

import pickle
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from builders import coverage, quick
from scipy import spatial, stats

import lightnson as ln
from lightnson._estimators.process import points as points_module
from lightnson._estimators.process.covariance import Covariance, Observations, likelihood
from lightnson._estimators.training import rows as rows_module


def problem(n, group_size=3):
    rng = np.random.default_rng(0)
    covariance = Covariance(
        scales=rng.uniform(0.2, 0.8, (3, 4)),
        mixing=np.eye(4) + 0.2 * rng.normal(size=(2, 4, 4)),
        variances=np.array([1.2, 0.3, 0.1]),
        gap_noise=np.array([0.4, 0.2]),
    )
    views, targets = rng.normal(size=(n, 4)), rng.normal(size=(n, 2))
    gaps, factors = rng.random((n, 2)) < 0.2, rng.uniform(0.9, 2, n)
    return covariance, Observations(views, gaps, targets, np.arange(n) // group_size, factors)


def by_the_book(covariance, a, b):
    def distances(term):
        places = [
            v / np.hypot(1, v / 4) * covariance.scales[term] @ covariance.mixing[term]
            for v in (a, b)
        ]
        return spatial.distance.cdist(*places)

    smooth = np.sqrt(3) * distances(0)
    terms = [(1 + smooth) * np.exp(-smooth), np.exp(-distances(1))]
    return (
        1 + np.tensordot(covariance.variances[:2], terms, 1) + a * covariance.scales[2] ** 2 @ b.T
    )


def log_evidence(covariance, shared, rows):
    matrix = by_the_book(covariance, rows.views, rows.views)
    matrix += shared * (rows.groups[:, None] == rows.groups)
    matrix += np.diag((covariance.variances[2] + rows.gaps @ covariance.gap_noise) * rows.factors)
    scales = np.mean(rows.targets * np.linalg.solve(matrix, rows.targets), axis=0)
    pairs = zip(rows.targets.T, scales, strict=True)
    return sum(stats.multivariate_normal(cov=scale * matrix).logpdf(t) for t, scale in pairs)


@pytest.mark.parametrize("name", [*Covariance._fields, "shared"])
def test_the_gradient_of_the_evidence_matches_finite_differences(name):
    covariance, rows = problem(24)
    found = likelihood(covariance, 0.2, rows)
    if name == "shared":
        gradient, at = found.by_shared_noise, lambda step: (covariance, 0.2 * np.exp(step))
    else:
        gradient, value = getattr(found.by_covariance, name), getattr(covariance, name)

        def at(step):
            moved = value + step if name == "mixing" else value * np.exp(step)
            return covariance._replace(**{name: moved}), 0.2

    step = 1e-5 * np.random.default_rng(1).normal(size=np.shape(gradient))
    change = (log_evidence(*at(step), rows) - log_evidence(*at(-step), rows)) / 2
    assert np.sum(gradient * step) == pytest.approx(change, rel=1e-4)


@pytest.mark.parametrize("group_size", [1, 3, 30])
def test_a_rows_mean_is_that_of_a_fit_without_its_group(group_size, monkeypatch):
    monkeypatch.setattr(points_module, "_SHARE_LEFT", 0)
    covariance, rows = problem(60, group_size)
    rows = rows._replace(targets=np.sin(rows.views[:, :2]))
    noise = 0.1 * rows.factors
    fit = points_module.regress(covariance, rows, noise, 20, np.random.default_rng(0))
    points = fit.points.astype(float)
    cross = by_the_book(covariance, rows.views, points)

    def weights(used):
        scaled = cross.T * used / noise
        precision = by_the_book(covariance, points, points) + scaled @ cross
        return np.linalg.solve(precision, scaled @ rows.targets)

    np.testing.assert_allclose(fit.weights, weights(True), atol=1e-4)
    expected = [cross[i] @ weights(rows.groups != group) for i, group in enumerate(rows.groups)]
    np.testing.assert_allclose(fit.left_out, expected, atol=1e-5)


def wave(n, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (n, 3))
    return x, np.sin(3 * x[:, 0]) * np.cos(x[:, 1]), rng


def untrained(**settings):
    """A member whose network has had no time to learn, so that its start shows."""
    return quick(**{"start": "kernel", "max_epochs": 2} | settings)


def test_it_starts_near_the_truth_on_every_backend(backend):
    x, signal, rng = wave(700, 0)
    y = np.column_stack([signal, 2 * signal + x[:, 2]]) + 0.1 * rng.normal(size=(700, 2))
    model = untrained(backend=backend).fit(x[:400], y[:400])
    assert model.members_[0]["start"] == "kernel"
    assert model.score(x[400:], y[400:]) > -2 * stats.norm(0, 0.1).entropy() - 0.9
    assert untrained(start="linear").fit(x[:400], y[:400]).score(x[400:], y[400:]) < -0.5


@pytest.mark.parametrize("kind", ["discrete", "point_mass", "category", "angle"])
def test_it_moves_every_kind_of_output(kind):
    x, signal, rng = wave(900, 1)
    latent = signal + 0.1 * rng.normal(size=900)
    y = {
        "discrete": np.round(5 * latent),
        "point_mass": np.maximum(latent, 0),
        "category": np.digitize(latent, [-0.3, 0.3]),
        "angle": 180 * latent % 360,
    }[kind]
    y = np.column_stack([y, latent + 0.3 * rng.normal(size=900)])
    settings = {"output_kinds": {0: kind}, "bounds": {0: (0, 360)} if kind == "angle" else None}
    kernel, linear = (
        untrained(start=start, **settings).fit(x[:600], y[:600]).posterior(x[600:]).marginal([0])
        for start in ("kernel", "linear")
    )
    assert kernel.log_prob(y[600:, :1]).mean() > linear.log_prob(y[600:, :1]).mean() + 0.4


def test_it_takes_gaps_weights_and_groups():
    x, signal, rng = wave(1000, 2)
    y = np.column_stack([signal, -signal]) + 0.1 * rng.normal(size=(1000, 2))
    gappy_x = np.where(rng.random(x.shape) < 0.1, np.nan, x)[:700]
    gappy_y = np.where(rng.random(y.shape) < 0.1, np.nan, y)[:700]
    gappy_y[:100] += 3  # these rows have next to no weight
    weights = np.where(np.arange(700) < 100, 1e-6, 1)
    model = untrained().fit(gappy_x, gappy_y, weights, groups=np.arange(700) // 4)
    assert np.std(model.predict(x[700:])[:, 0] - signal[700:]) < 0.5 * signal.std()
    assert coverage(model, x[700:], y[700:, 0]) > 0.85


def test_it_serves_a_table_that_is_never_copied(monkeypatch):
    monkeypatch.setattr(rows_module, "_RESIDENT_CELLS", 100)
    monkeypatch.setattr(rows_module, "_SAMPLE_ROWS", 300)
    x, signal, rng = wave(1500, 3)
    y = signal + 0.1 * rng.normal(size=1500)
    model = untrained().fit(x[:1000], y[:1000])
    assert np.std(model.predict(x[1000:]) - signal[1000:]) < 0.12
    assert coverage(model, x[1000:], y[1000:]) == pytest.approx(0.9, abs=0.06)


def test_many_inputs_do_not_fool_it():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(700, 200))
    y = x[:, 0] + rng.normal(size=700)
    model = ln.NSON(random_state=0).fit(x[:200], y[:200])
    assert coverage(model, x[200:], y[200:]) > 0.82


def test_a_warm_start_validation_data_and_an_executor_keep_working():
    x, signal, rng = wave(1200, 4)
    y = signal + 0.1 * rng.normal(size=1200)
    model = untrained(warm_start=True).fit(x[:80], y[:80])
    before = model.score(x[900:], y[900:])
    with ThreadPoolExecutor(1) as executor:
        model.fit(x[:800], y[:800], validation_data=(x[800:900], y[800:900]), executor=executor)
    assert before < 0.5 < model.score(x[900:], y[900:])


@pytest.mark.parametrize("seed", range(3))
def test_two_rows_give_no_absurd_answer(seed):
    x, signal, _ = wave(100, seed)
    with warnings.catch_warnings(action="ignore"):
        p = quick().fit(x[:2], signal[:2]).posterior(x)
    assert np.median(p.std()) < 100


def test_a_wrong_start_is_named():
    with pytest.raises(ValueError, match=r"start.*'linear'.*'kernel'.*'tree'"):
        quick(start="tree").fit(*wave(20, 0)[:2])


def test_a_row_is_answered_alike_alone_and_after_saving(tmp_path):
    x, signal, _ = wave(300, 5)
    model = untrained().fit(x, signal + x[:, 2] % 0.1)
    model.save(tmp_path / "model.npz")
    together = model.predict(x[:50])
    for copy in ln.load(tmp_path / "model.npz"), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal([copy.predict(x[[i]])[0] for i in (0, 49)], together[[0, 49]])


@pytest.mark.parametrize("copies", [1, 6])
def test_no_array_of_a_saved_model_holds_a_training_row(tmp_path, copies):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(150, 4)) * [1, 10, 1e3, 0.1] + [0, 50, 0, 7]
    y = np.sin(x[:, 0]) + x[:, 1] / 10 + 0.1 * rng.normal(size=150)
    x, y = x.repeat(copies, axis=0), y.repeat(copies)
    model = ln.NSON(max_epochs=3, random_state=0).fit(pd.DataFrame(x).add_prefix("x"), y)
    model.save(tmp_path / "model.npz")
    # A robust centre and scale give the units in which the model reads a column.
    numbers = [column.numbers[0] for column in model._model.inputs.columns]
    standard = (x - [n.centre for n in numbers]) / [n.scale for n in numbers]
    ranks = stats.zscore(stats.rankdata(x, axis=0))

    def holds_a_row(array):
        if min(array.ndim, array.shape[-1] // 4 if array.ndim else 0) == 0 or not array.size:
            return False
        stretches = np.lib.stride_tricks.sliding_window_view(array, 4, axis=-1).reshape(-1, 4)
        tree = spatial.KDTree(stretches)
        return any(tree.query(rows, p=np.inf)[0].min() < 1e-3 for rows in (x, standard, ranks))

    assert holds_a_row(np.vstack([rng.normal(size=(5, 4)), standard[7]]).astype(np.float32))
    with np.load(tmp_path / "model.npz") as file:
        assert len(file["process.landmarks"]) > 10
        assert not [name for name in file if holds_a_row(file[name]) or holds_a_row(file[name].T)]
        header = file["header"].tobytes().decode()
    assert not [value for value in [*x.ravel(), *y] if f"{value:.7f}"[:-1] in header]
