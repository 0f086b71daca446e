"""A later fit that goes on from the fitted members."""

import copy
import json
import pickle
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from builders import coverage, quick, regression

import lightnson as ln
from lightnson._estimators.auto import folds, warm
from lightnson._estimators.training import fingerprints
from lightnson._estimators.training.jobs import run_jobs

X, Y = regression(2400)
FRAME = pd.DataFrame(X, columns=["a", "b"]).assign(shop=np.resize(["north", "south"], 2400), k=1)


@pytest.fixture(scope="module")
def on_a_frame():
    return quick(warm_start=True, max_epochs=3).fit(FRAME[:300], Y[:300])


@pytest.fixture
def model(on_a_frame):
    return copy.deepcopy(on_a_frame)


@pytest.fixture
def jobs(monkeypatch):
    """The jobs of every fit in the test."""
    found = []

    def run(new, *rest):
        found.extend(new[:-1])  # the last is the guard's, on copies of the first one's rows
        return run_jobs(new, *rest)

    for module in folds, warm:
        monkeypatch.setattr(module, "run_jobs", run)
    return found


def test_it_goes_on_from_the_members_and_learns_the_new_rows(backend):
    model = quick(warm_start=True, n_members=2, backend=backend).fit(X[:60], Y[:60])
    before = model.score(X[2000:], Y[2000:])
    graphs = {repr(graph) for graph in model.graphs_}
    n_epochs = sum(len(history["train"]) for history in model.history_)
    model.set_params(max_epochs=10).fit(X[:1000], Y[:1000])
    truth = -np.log(2 * np.pi * np.e * 0.3**2)
    assert before < truth - 0.25
    assert model.score(X[2000:], Y[2000:]) > truth - 0.15
    assert {repr(graph) for graph in model.graphs_} == graphs
    assert sum(len(history["train"]) for history in model.history_) == n_epochs + 20


def test_without_the_flag_a_fit_forgets():
    again = quick().fit(X[300:600], Y[300:600]).fit(X[:300], Y[:300])
    assert again.score(X, Y) == quick(warm_start=True).fit(X[:300], Y[:300]).score(X, Y)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize("split", ["random", "last"])
def test_no_member_is_validated_on_a_row_that_it_has_trained_on(jobs, tmp_path, grouped, split):
    groups = np.arange(2400) // 7 if grouped else None
    model = quick(warm_start=True, max_epochs=2, validation_split=split)
    trained = set()
    for n in 300, 330, 330, 500:
        rows = np.arange(n) if split == "last" else np.random.default_rng(n).permutation(n)
        x = X[rows].astype(np.float32)
        model.fit(x, Y[rows], groups=groups[rows] if grouped else None)
        model.save(tmp_path / "model.npz")
        model = ln.load(tmp_path / "model.npz")
        job = jobs[-1]
        held = np.setdiff1d(np.arange(n), job.runs)
        assert len(held) >= 0.05 * n
        assert not trained & {*rows[held]}
        assert not grouped or not {*groups[list(trained)]} & {*groups[rows[held]]}
        trained |= {*rows[job.runs]}


def test_many_warm_starts_on_the_same_rows_do_not_overfit():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1400, 10))
    y = x[:, 0] + rng.normal(size=1400)
    model = quick(warm_start=True, hidden=(64, 64), max_epochs=100)
    for _ in range(8):
        model.fit(x[:400], y[:400])
    assert coverage(model, x[400:], y[400:]) > 0.85


@pytest.mark.parametrize("n_new", [2, 10, 50])
def test_a_few_rows_alone_do_not_undo_the_model(n_new):
    y = np.exp(0.8 * X[:, 0] + 0.7 * np.random.default_rng(1).normal(size=2400))
    model = quick(warm_start=True).fit(X[:1200], y[:1200]).set_params(max_epochs="auto")
    test = X[1300:], y[1300:]
    before = model.score(*test), model.predict(test[0]).mean()
    with pytest.warns(UserWarning, match=f"only {n_new} rows.*give the old rows too"):
        model.fit(X[1200 : 1200 + n_new], y[1200 : 1200 + n_new])
    assert (model.score(*test), model.predict(test[0]).mean()) == pytest.approx(before, rel=0.02)


def test_conformalizing_on_training_rows_is_warned_of(model):
    with pytest.warns(UserWarning, match="about 90% of these rows are also training rows"):
        model.conformalize(FRAME[:300], Y[:300])


def test_a_part_of_the_fingerprints_still_tells_new_rows_for_certain():
    prints = np.random.default_rng(0).permutation(np.arange(110_000, dtype=np.uint32))
    kept = fingerprints.remembered(prints, np.arange(100_000))
    unseen = fingerprints.unseen(SimpleNamespace(groups=None), prints, kept)
    assert len(kept) < 20_000
    assert not unseen[:100_000].any()
    assert unseen.sum() > 1000
    assert fingerprints.share_of_new_rows(prints, [kept]) == pytest.approx(1 / 11, rel=0.1)


def test_new_rows_extend_the_range():
    rng = np.random.default_rng(0)
    x = np.sort(rng.uniform(0, 3, (1500, 1)), axis=0)
    y = np.abs(x[:, 0] - 1) + 0.1 * rng.normal(size=1500)
    model = quick(warm_start=True).fit(x[:500], y[:500])
    with pytest.warns(UserWarning, match="far outside"):
        assert model.posterior([[2.8]]).extrapolated.all()
    posterior = model.fit(x, y).posterior([[2.8]])
    assert posterior.mean().item() == pytest.approx(1.8, abs=0.1)
    assert 0.08 < posterior.std().item() < 0.2  # the noise has 0.1


def test_columns_are_matched_by_name(model):
    reordered = copy.deepcopy(model).fit(FRAME[:400].iloc[:, ::-1], Y[:400])
    assert reordered.score(FRAME, Y) == model.fit(FRAME[:400], Y[:400]).score(FRAME, Y)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (FRAME.assign(c=0.0), Y, "X had .*'k'.*, but now has .*'c'"),
        (FRAME.rename(columns={"a": "z"}), Y, "now has 'z'"),
        (None, Y, "but now has 0 columns"),
        (FRAME, Y[:, 0], "y had 2 columns, but now has 1"),
    ],
)
def test_other_columns_are_refused_and_the_model_stays(model, x, y, message):
    before = pickle.dumps(model)
    with pytest.raises(ValueError, match=f"{message}.*warm_start=False"):
        model.fit(x, y)
    assert pickle.dumps(model) == before


@pytest.mark.parametrize(
    "setting",
    [
        {"n_kernels": 2},
        {"hidden": (7,)},
        {"kernel": "laplace"},
        {"graph": "independent"},
        {"n_members": 3},
        {"dtype": "float64"},
        {"bounds": {0: (-99, None)}},
        {"resolution": {0: 0.1}},
        {"categorical": ["a"]},
        {"learn_weights": False},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_a_setting_that_asks_for_another_model_is_named(model, setting):
    with pytest.raises(ValueError, match=f"cannot change '{next(iter(setting))}'"):
        model.set_params(**setting).fit(FRAME[:400], Y[:400])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shop": np.resize(["north", "east"], 2400)}, "'shop'.* new levels, 'east'"),
        ({"k": np.arange(2400)}, "'k'.* was constant"),
    ],
)
def test_what_the_members_cannot_learn_is_warned_of(model, change, message):
    with pytest.warns(UserWarning, match=message):
        model.fit(FRAME.assign(**change), Y)


def test_gaps_that_appear_only_later_stay_wide(model):
    gappy = FRAME.assign(b=np.where(np.arange(2400) % 10, X[:, 1], np.nan))
    with pytest.warns(UserWarning, match="'b'.* had no missing values at first"):
        model.fit(gappy, Y)
    with pytest.warns(UserWarning, match="missing values"):
        deviations = model.posterior(gappy[:200:10]).std()
    assert deviations[:, 1].mean() == pytest.approx(np.sqrt(1 + 2 * 0.3**2), rel=0.15)


def test_it_forgets_a_conformal_calibration(model):
    model.conformalize(FRAME[2300:], Y[2300:]).fit(FRAME[:400], Y[:400])
    with pytest.raises(ValueError, match="conformalize"):
        model.posterior(FRAME[:1]).interval(conformal=True)


def test_a_released_model_goes_on_with_a_warning():
    released = Path(__file__).parents[1] / "released"
    rows = json.loads((released / "nson-1.json").read_text(encoding="utf-8"))
    x, y = (pd.DataFrame(rows[key]) for key in "Xy")
    model = ln.load(released / "nson-1.npz").set_params(warm_start=True)
    before = model.score(x, y)
    with warnings.catch_warnings(record=True, action="always") as caught:
        assert model.fit(x, y).score(x, y) > before
    assert any("does not know which rows" in str(warning.message) for warning in caught)
