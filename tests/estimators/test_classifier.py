import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import special
from sklearn.calibration import CalibrationDisplay
from sklearn.metrics import accuracy_score
from sklearn.model_selection import GridSearchCV, cross_validate

import lightnson as ln

RNG = np.random.default_rng(0)
X = RNG.normal(size=(900, 2))
CHANCES = special.softmax(X @ [[2, -2, 0], [0, 0, 2]], axis=1)
CODES = (RNG.random((len(X), 1)) > CHANCES.cumsum(axis=1)).sum(axis=1)
NAMES = np.array(["west", "east", "north"])


def quick(**settings):
    defaults = {"n_members": 1, "hidden": (16,), "max_epochs": 20, "random_state": 0}
    return ln.NSONClassifier(**defaults | settings)


@pytest.mark.parametrize(
    "labels",
    [NAMES[CODES], np.array([10, 2, 7])[CODES], pd.Categorical(NAMES[CODES], [*NAMES, "south"])],
    ids=["text", "numbers", "unsorted and unused levels"],
)
def test_probabilities_are_the_true_ones_in_the_order_of_the_sorted_labels(labels):
    model = quick().fit(X, labels)
    assert model.classes_.tolist() == sorted({*np.asarray(labels).tolist()})
    found = model.predict_proba(X)
    assert np.abs(found - CHANCES[:, [1, 2, 0]]).mean() < 0.04
    np.testing.assert_allclose(found.sum(axis=1), 1)
    np.testing.assert_array_equal(model.predict(X), model.classes_[found.argmax(axis=1)])
    weights = np.arange(len(X))
    expected = accuracy_score(np.asarray(labels), model.predict(X), sample_weight=weights)
    assert model.score(X, labels, weights) == pytest.approx(expected)


def test_the_scorers_work_on_sorted_classes():
    order = np.argsort(CODES == 0)
    scorers = "accuracy", "roc_auc", "neg_log_loss"
    found = cross_validate(quick(), X[order], CODES[order] == 0, cv=3, scoring=scorers)
    best = -special.entr([CHANCES[:, 0], 1 - CHANCES[:, 0]]).sum(axis=0).mean()
    assert found["test_accuracy"].min() > 0.8
    assert found["test_roc_auc"].min() > 0.88
    assert found["test_neg_log_loss"].mean() > best - 0.05


def test_a_search_and_a_calibration_curve():
    y = np.where(CODES == 0, "yes", "no")
    grid = {"hidden": [(4,), (16,)]}
    search = GridSearchCV(quick(), grid, cv=2, scoring="neg_log_loss", error_score="raise")
    model = search.fit(X, y).best_estimator_
    curve = CalibrationDisplay.from_estimator(model, X, y, ax=Figure().subplots())
    np.testing.assert_allclose(curve.prob_true, curve.prob_pred, atol=0.1)


def test_several_labels_depend_on_each_other():
    coin = np.random.default_rng(1).random(len(X)) < 0.5
    y = pd.DataFrame({"side": NAMES[CODES], "coin": coin, "copy": coin.astype(int)})
    model = quick(max_epochs=40).fit(X, y)
    assert [c.tolist() for c in model.classes_] == [sorted(NAMES), [False, True], [0, 1]]
    assert [p.shape for p in model.predict_proba(X[:4])] == [(4, 3), (4, 2), (4, 2)]
    assert model.predict([[3, 0]])[0, 0] == "west"
    p = model.posterior(X[:20])
    assert abs(p.probabilities("copy").mean(axis=0) - 0.5).max() < 0.1
    assert p.condition({"coin": True}).probabilities("copy")[:, 1].min() > 0.9


def test_a_file_and_a_pickle_keep_the_answers(tmp_path):
    frame = pd.DataFrame(X, columns=["a", "b"])
    model = quick().fit(frame, NAMES[CODES])
    model.save(tmp_path / "model")
    for again in ln.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert again.get_params() == model.get_params()
        assert again.feature_names_in_.tolist() == ["a", "b"]
        np.testing.assert_array_equal(again.classes_, model.classes_)
        np.testing.assert_array_equal(again.predict_proba(frame), model.predict_proba(frame))


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (X[:, 0], "is continuous"),
        (np.arange(len(X)), "900 different labels"),
        (pd.Series(pd.cut(X[:, 0], 3)), "must be all text"),
    ],
)
def test_what_is_no_label_is_refused(y, message):
    with pytest.raises(ValueError, match=message):
        quick().fit(X, y)


def test_with_no_inputs_the_commonest_label_is_predicted_under_either_start():
    y = np.repeat(["a", "b"], [80, 20])
    assert ln.NSONClassifier(n_members=1, random_state=0).fit(None, y).score(None, y) == 0.8
    model = ln.NSON(start="kernel", n_members=1, random_state=0).fit(None, y)
    assert model.predict(None).tolist() == ["a"]
