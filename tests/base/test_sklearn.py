import pickle

import numpy as np
import pytest
import sklearn
from builders import quick, regression
from scipy import stats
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
@pytest.mark.parametrize(
    "estimator",
    [
        quick(hidden=(8,), max_epochs=2),
        ln.NSONClassifier(n_members=1, start="kernel", hidden=(8,), max_epochs=2, random_state=0),
        ln.NSONImputer(n_members=1, n_kernels=2, max_epochs=2, random_state=0),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_check_estimator(estimator):
    results = check_estimator(estimator, expected_failed_checks=EXCEPTIONS, on_fail=None)
    assert len(results) > 40
    assert not [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"]
    failed = {r["check_name"] for r in results if r["status"] == "xfail"}
    assert failed == (set() if isinstance(estimator, ln.NSONImputer) else set(EXCEPTIONS))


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


def test_a_pipeline_passes_on_quantiles_and_deviations():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 1))
    y = 2 * x[:, 0] + 0.5 * rng.normal(size=1000)
    pipeline = make_pipeline(StandardScaler(), quick(kernel="gaussian")).fit(x, y)
    asked = np.array([[-1.0], [0.5]])
    truth = stats.norm(2 * asked, 0.5).ppf([0.1, 0.5, 0.9])
    np.testing.assert_allclose(pipeline.predict(asked, quantiles=[0.1, 0.5, 0.9]), truth, atol=0.12)
    np.testing.assert_allclose(pipeline.predict(asked, quantiles=0.9), truth[:, 2], atol=0.12)
    mean, deviation = pipeline.predict(asked, return_std=True)
    np.testing.assert_array_equal(mean, pipeline.predict(asked))
    np.testing.assert_allclose(deviation, [0.5, 0.5], atol=0.07)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline[-1].set_predict_request(quantiles=True)
        routed = pipeline.predict(asked, quantiles=0.9)
    np.testing.assert_array_equal(routed, pipeline.predict(asked, quantiles=0.9))
    with pytest.raises(ValueError, match="not for both"):
        pipeline.predict(asked, quantiles=0.9, return_std=True)


def test_quantiles_of_several_outputs_have_the_levels_last():
    x, y = regression()
    model = quick().fit(x, y)
    found = model.predict(x[:5], quantiles=[0.1, 0.5, 0.9])
    np.testing.assert_array_equal(found[..., 2], model.posterior(x[:5]).quantile(0.9))


def test_a_table_alone_gets_a_message_that_names_the_right_call():
    with pytest.raises(ValueError, match=r"fit\(None, table\)"):
        ln.NSON().fit(regression()[1])
