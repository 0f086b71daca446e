"""Awkward questions: far values, batches, patterns of evidence, and bad arguments."""

import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from builders import as_estimator, quick, random_member, regression

from lightnson._graphs.graph import fixed_structure

X, Y = regression(600)
NAMES = ["a", "b"]

QUERIES = {
    "mean": lambda p, y: p.mean(),
    "std": lambda p, y: p.std(),
    "mode": lambda p, y: p.mode(),
    "covariance": lambda p, y: p.covariance(),
    "quantile": lambda p, y: p.quantile(0.3),
    "interval": lambda p, y: p.interval(0.8)[1],
    "box": lambda p, y: p.interval(0.8, joint=True)[0],
    "log_prob": lambda p, y: p.log_prob(y),
    "marginal log_prob": lambda p, y: p.marginal("b").log_prob(y[:, 1:]),
    "marginal_cdf": lambda p, y: p.marginal_cdf(y),
    "credible_level": lambda p, y: p.credible_level(y),
    "expect": lambda p, y: p.expect(lambda s: s[..., 0] > 0),
    "effective_sample_size": lambda p, y: p.effective_sample_size,
}


@pytest.fixture(scope="module", params=["full", "block"])
def model(request):
    estimator = quick(graph="chain", bandwidth_form=request.param, n_members=2, n_kernels=3)
    return estimator.fit(X, pd.DataFrame(Y, columns=NAMES))


@pytest.mark.parametrize("conditioned", [False, True])
@pytest.mark.parametrize("name", QUERIES)
def test_a_row_has_one_answer_in_any_batch(model, name, conditioned):
    known = np.where(np.random.default_rng(0).random((40, 2)) < 0.4 * conditioned, Y[:40], np.nan)

    def ask(rows):
        posterior = model.posterior(X[rows], tol=0.05)
        return QUERIES[name](
            posterior.condition(known[rows]) if conditioned else posterior, Y[rows]
        )

    whole = ask(np.arange(40))
    assert len(whole) == 40
    assert not np.isnan(whole).any()
    np.testing.assert_array_equal(ask(np.arange(40)), whole)
    for rows in [37], [39, 2, 5]:
        np.testing.assert_allclose(
            ask(rows), whole[rows], rtol=1e-4, atol=1e-3 if name == "mode" else 1e-5
        )
    assert ask([]).shape == ((0,) if name == "expect" else (0, *whole.shape[1:]))


def test_samples_are_independent_across_rows_and_repeat_with_a_seed(model):
    posterior = model.posterior(np.zeros((70, 2)))
    samples = posterior.sample(3000, random_state=1)
    assert np.abs(np.corrcoef(samples[..., 1].T) - np.eye(70)).max() < 0.09
    np.testing.assert_array_equal(posterior.sample(3000, random_state=1), samples)
    assert (posterior.sample(2) != posterior.sample(2)).all()
    assert posterior[:0].sample(4).shape == (4, 0, 2)
    assert posterior.sample(0).shape == (0, 70, 2)


def test_evidence_in_every_form_gives_the_same_posterior(model):
    prior = model.posterior(X[:3])
    expected = prior.condition(Y[:3] * [np.nan, 1])
    for known in {"b": Y[:3, 1]}, {1: Y[:3, 1]}, pd.DataFrame({"b": Y[:3, 1]}):
        np.testing.assert_array_equal(prior.condition(known).mean(), expected.mean())
    for result in expected.mean(), expected.mode(), expected.quantile(0.1), expected.sample(2)[1]:
        np.testing.assert_array_equal(result[:, 1], Y[:3, 1])
    assert not expected.std()[:, 1].any()
    np.testing.assert_array_equal(expected.condition({"a": 0.5}).mean(), Y[:3] * [0, 1] + [0.5, 0])
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(expected))[1].mean(), expected.mean()[1:2]
    )
    assert prior[0].condition({"b": [0, 0.1, 0.2, 0.3]}).mean().shape == (4, 2)


def test_evidence_on_a_child_informs_its_parent(model):
    x, y = regression(200, seed=1)
    posterior = model.posterior(x).condition({"b": y[:, 1]})
    truth = (np.sin(x[:, 0]) + y[:, 1] - x[:, 1]) / 2
    assert (
        np.abs(posterior.mean()[:, 0] - truth).mean()
        < 0.6 * np.abs(model.predict(x)[:, 0] - truth).mean()
    )


def test_weak_weights_give_a_warning():
    member = random_member(
        0, "gaussian", "full", structure=fixed_structure("chain", 2), n_kernels=3
    )
    posterior = as_estimator([member]).posterior(X[:1]).condition({1: 1e4})
    with pytest.warns(UserWarning, match="importance weights are weak in 1 rows"):
        assert np.isfinite(posterior.mean()).all()
    with pytest.warns(UserWarning, match="weak"):
        assert posterior.effective_sample_size < 30


@pytest.mark.filterwarnings("ignore:the importance weights are weak")
@pytest.mark.filterwarnings("ignore:X has values far outside")
@pytest.mark.parametrize("distance", [40, 1e6])
def test_far_values_stay_finite_on_500_outputs(distance, kernel):
    chain = fixed_structure("chain", 500)
    single, double = (
        as_estimator([random_member(0, kernel, "block", dtype=dtype, structure=chain, n_kernels=3)])
        for dtype in ("float32", "float64")
    )
    x, y = np.array([[0, 0], [distance, -1e300]]), np.zeros((2, 500))
    y[:, 0] = y[:, 250] = distance
    np.testing.assert_allclose(
        single.log_prob(x, y), double.log_prob(x, y), rtol=1e-4, equal_nan=False
    )
    y[:, 250] = 0
    from_root = (m.posterior(x).condition({0: distance}).log_prob(y) for m in (single, double))
    np.testing.assert_allclose(*from_root, rtol=1e-4, equal_nan=False)
    posterior = single.posterior(x, tol=0.1).condition({3: distance})
    for result in (
        posterior.mean(),
        posterior.sample(5),
        posterior.log_prob(y),
        single.log_prob(x, y + 1e300),
    ):
        assert np.isfinite(result).all()


def test_memory_stays_near_the_size_of_the_result():
    model = as_estimator(
        [random_member(0, "gaussian", "full", n_outputs=6, dtype="float32", n_kernels=2)]
    )
    posterior = model.set_params(n_threads=2).posterior(np.zeros((1500, 2)), tol=0.03)
    posterior[:1].mean()
    tracemalloc.start()
    posterior.quantile([0.1, 0.9])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1500 * posterior.effective_sample_size[0] * 6 * 4 / 20


def test_expect_takes_a_function_with_a_value_for_each_row(model):
    posterior = model.posterior(X[:5])
    medians = posterior.quantile(0.5)
    np.testing.assert_allclose(
        posterior.expect(lambda y: y < medians), np.full((5, 2), 0.5), atol=0.01
    )


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda p: p.log_prob(np.zeros((3, 3))), "2 outputs on its last axis"),
        (lambda p: p.log_prob(np.zeros((4, 2))), "y has 4 rows, but X has 3"),
        (lambda p: p.log_prob([[0, np.inf]]), "infinite"),
        (lambda p: p.log_prob(pd.DataFrame({"a": [0, 0, 0]})), "lacks the columns 'b'"),
        (lambda p: p.marginal_cdf(np.zeros((2, 3, 2))), r"must be \(3, 2\)"),
        (lambda p: p.quantile([0.5, 95]), "strictly between 0 and 1"),
        (lambda p: p.interval(90), "level must be"),
        (lambda p: p.sample(-1), "n must be"),
        (lambda p: p.marginal(["c"]), "unknown output 'c'"),
        (lambda p: p.marginal([0, "a"]), "each once"),
        (lambda p: p.condition({"c": 1}), "unknown output 'c'"),
        (lambda p: p.condition(pd.DataFrame({"c": [1, 2, 3]})), "unknown columns 'c'"),
        (lambda p: p.condition({"a": [1, 2]}), "known has 2 rows"),
        (lambda p: p.condition({"a": "high"}), "holds text"),
        (lambda p: p.condition({"a": 1}).condition({"a": 2}), "already known"),
        (lambda p: p.decide("hinge"), "loss"),
        (lambda p: p.decide(lambda y, c: y - c), "must reduce the last axis"),
        (lambda p: p.expect(lambda y: y[:, 0]), "must keep the first two axes"),
        (lambda p: p.local_mixture(0, member=2), "member must be below 2"),
    ],
)
def test_a_bad_question_is_named(model, ask, message):
    with pytest.raises(ValueError, match=message):
        ask(model.posterior(X[:3]))


def test_a_series_is_read_by_its_labels(model):
    frame, posterior = pd.DataFrame(Y[:2], columns=NAMES), model.posterior(X[:2])
    assert posterior[0].log_prob(frame.iloc[0][::-1]) == posterior[0].log_prob(Y[0])
    given = posterior.condition(frame["b"])
    np.testing.assert_array_equal(given.mean(), posterior.condition({"b": Y[:2, 1]}).mean())
    np.testing.assert_array_equal(given.log_prob(frame[["a"]]), given.log_prob(frame))
    with pytest.raises(ValueError, match="first two axes"):
        posterior.expect(lambda y: y[:, 0])
