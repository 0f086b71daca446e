import pickle

import numpy as np
import pytest
from builders import quick, regression
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import lightnson as ln

EXCEPTIONS = {
    "check_sample_weight_equivalence_on_dense_data": (
        "A weight of 2 and a repeated row have the same likelihood, but they are shuffled, "
        "batched and held out differently, so the fits agree only statistically."
    ),
}


@pytest.mark.filterwarnings("ignore")
def test_check_estimator():
    results = check_estimator(
        quick(hidden=(8,), max_epochs=2), expected_failed_checks=EXCEPTIONS, on_fail=None
    )
    assert len(results) > 40
    assert not [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"]
    assert {r["check_name"] for r in results if r["status"] == "xfail"} == set(EXCEPTIONS)


def test_clone_and_set_params_keep_every_setting():
    model = quick(graph=ln.Graph([(0, 1)]), bounds={0: (0, None)}, categorical=[1])
    assert clone(model).get_params() == model.get_params()
    assert model.set_params(n_kernels=3).get_params()["n_kernels"] == 3
    with pytest.raises(ValueError, match="no parameter 'kernels'"):
        model.set_params(kernels=3)


def test_repr_shows_only_what_was_changed():
    assert repr(ln.NSON()) == "NSON()"
    assert repr(ln.NSON(n_kernels=3, dtype="float32")) == "NSON(n_kernels=3)"


def test_a_search_over_a_pipeline_picks_the_better_model():
    pipeline = make_pipeline(StandardScaler(), quick())
    search = GridSearchCV(pipeline, {"nson__graph": ["independent", "chain"]}, cv=2)
    assert search.fit(*regression()).best_params_ == {"nson__graph": "chain"}


def test_a_refit_equals_a_fresh_fit():
    x, y = regression()
    refitted = quick().fit(x[:, :1], y[:, 0]).fit(x, y)
    np.testing.assert_array_equal(refitted.log_prob(x, y), quick().fit(x, y).log_prob(x, y))


def test_an_unfitted_model_raises_their_error():
    with pytest.raises(NotFittedError, match="call fit") as caught:
        ln.NSON().posterior([[0.0]])
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), NotFittedError)
