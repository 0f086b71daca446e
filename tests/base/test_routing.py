import pickle

import numpy as np
import pytest
import sklearn
from builders import quick, regression
from sklearn.base import clone
from sklearn.exceptions import UnsetMetadataPassedError
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline

import lightnson as ln

X, Y = regression(90)
WEIGHTS = np.random.default_rng(0).exponential(size=90)
GROUPS = np.arange(90) % 6


@pytest.fixture(autouse=True)
def _routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


def tiny():
    return quick(hidden=(4,), max_epochs=2)


def test_a_pipeline_scores_without_any_request():
    assert make_pipeline(tiny()).fit(X, Y).score(X, Y) == tiny().fit(X, Y).score(X, Y)


def test_a_search_passes_weights_to_the_model_and_groups_to_both_splits():
    model = tiny().set_fit_request(sample_weight="price").set_score_request(sample_weight=True)
    search = GridSearchCV(make_pipeline(model), {"nson__n_kernels": ["auto"]}, cv=GroupKFold(2))
    search.fit(X, Y, price=WEIGHTS, sample_weight=1 / WEIGHTS, groups=GROUPS)
    expected = []
    for train, test in GroupKFold(2).split(X, groups=GROUPS):
        fitted = tiny().fit(X[train], Y[train], WEIGHTS[train], groups=GROUPS[train])
        expected.append(fitted.score(X[test], Y[test], 1 / WEIGHTS[test]))
    assert search.best_score_ == pytest.approx(np.mean(expected), abs=1e-12)


def test_what_can_be_routed_follows_the_signature():
    class Tagged(ln.NSON):
        def fit(self, X, y, *, tag=None):
            self.tag = tag
            return self

    assert make_pipeline(Tagged().set_fit_request(tag=True)).fit(X, Y, tag=7)[0].tag == 7


def test_requests_survive_a_clone_and_a_pickle_that_does_not_name_scikit_learn():
    model = tiny().set_fit_request(sample_weight=True)
    assert b"sklearn" not in pickle.dumps(model)
    for twin in clone(model), pickle.loads(pickle.dumps(model)):
        assert twin.get_metadata_routing().fit.requests["sample_weight"] is True
        twin.set_fit_request(sample_weight=False)
    assert model.get_metadata_routing().fit.requests["sample_weight"] is True


def test_mistakes_are_named():
    with pytest.raises(UnsetMetadataPassedError, match=r"NSON\.set_fit_request"):
        make_pipeline(tiny()).fit(X, Y, sample_weight=WEIGHTS)
    with pytest.raises(TypeError, match="fit has no argument 'weights'"):
        tiny().set_fit_request(weights=True)
    with pytest.raises(ValueError, match="alias"):
        tiny().set_fit_request(sample_weight="two words")
    with (
        sklearn.config_context(enable_metadata_routing=False),
        pytest.raises(RuntimeError, match="enable_metadata_routing=True"),
    ):
        tiny().set_fit_request(sample_weight=True)


@pytest.mark.xdist_group("discrete")
def test_a_crf_is_passed_its_edges_and_weights():
    x = list(X.reshape(18, 5, 2))
    y = list(Y[:, 0].reshape(18, 5) > 0)
    edges = [[(0, 1 + i % 4)] for i in range(18)]
    crf = ln.CRF().set_fit_request(edges=True)
    crf.set_score_request(edges=True, sample_weight=True).set_predict_request(edges=True)
    params = {"edges": edges, "sample_weight": WEIGHTS[:18]}
    split = [(np.arange(9), np.arange(9, 18))]
    (found,) = cross_val_score(make_pipeline(crf), x, y, cv=split, params=params)
    direct = ln.CRF().fit(x[:9], y[:9], edges[:9])
    assert found == direct.score(x[9:], y[9:], edges=edges[9:], sample_weight=WEIGHTS[9:18])
    piped = make_pipeline(crf).fit(x[:9], y[:9], edges=edges[:9])
    np.testing.assert_array_equal(piped.predict(x, edges=edges), direct.predict(x, edges=edges))
