import pickle
import re
import sys
import tracemalloc
from enum import Enum
from unittest import mock

import discrete_oracles as truth
import numpy as np
import oracles
import pandas as pd
import pytest
from builders import seeds
from hypothesis import given, settings
from scipy import sparse
from scipy.special import logsumexp
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV

import lightnson as ln
from lightnson._crf import crf_preparing, crf_training, preconditioning
from lightnson._crf.crf_energies import States, make_batches
from lightnson._crf.crf_examples import read_examples
from lightnson._crf.crf_model import CrfModel
from lightnson._crf.objective import add_gradient
from lightnson._crf.optimizers import FitReport
from lightnson._factor_graphs import dispatch
from lightnson.backends import get_backend

CPU = get_backend("cpu")
GRAPHS = {
    "chain": ("chain", (4,), [(0, 1), (1, 2), (2, 3)]),
    "star": ([(2, 0), (2, 1), (3, 2)], (4,), [(2, 0), (2, 1), (3, 2)]),
    "grid": ("grid", (2, 2), [(0, 1), (2, 3), (0, 2), (1, 3)]),
}


class Case:
    """A CRF with random weights, and three examples of four variables."""

    def __init__(self, seed, name, soft=True, sizes=None, n_latent=1):
        rng, (graph, shape, self.edges) = np.random.default_rng(seed), GRAPHS[name]
        self.k, shared, self.soft = int(rng.integers(2, 4)), bool(rng.integers(2)), soft
        hidden, g = [(), (), (3,), (3, 3)][rng.integers(4)], rng.choice([0, 2])
        self.x, self.extra = (
            rng.normal(size=(3, *shape, 2)),
            rng.normal(size=(3, len(self.edges), g)),
        )
        self.y = rng.integers(-rng.integers(2), self.k, (3, *shape))
        self.crf = ln.CRF(graph=graph, hidden=hidden, share_weights=shared)
        x = list(map(sparse.csr_matrix, self.x)) if name == "star" else self.x
        scheme = crf_preparing.first_scheme(self.crf, None)._replace(
            shape=None if shared else shape
        )
        examples, scheme = read_examples(x, None, self.extra, scheme)
        self.n_latent, states = n_latent, States(self.k, n_latent, np.empty((0, 2), int), shared)
        (self.batch,) = make_batches(examples, range(3), 100, states)
        self.network = crf_training._start([self.batch], crf_preparing.read_settings(self.crf), rng)
        self.importance = rng.uniform(0.5, 2, 3)
        for array in self.network.weights.values():
            array[:] = rng.normal(size=array.shape) * rng.choice(
                sizes or [1, 1, 1, 300 * (not hidden)]
            )
        report = FitReport(True, None, 0, [])
        self.crf._adopt(CrfModel(report, self.network, scheme, np.arange(self.k), states))

    def gradient(self):
        y = self.y.reshape(-1, 1)
        allowed = ((y < 0) | (y == np.arange(self.k))).repeat(self.n_latent)
        known = self.batch.truth(allowed, self.importance, None if self.soft else ~allowed)
        value, parts = self.network.gradient(CPU, self.batch, known)
        gradients = {name: np.zeros_like(w) for name, w in self.network.weights.items()}
        for name, part in parts.items():
            add_gradient(part, gradients[name])
        return value, gradients

    def total_loss(self):
        return self.importance @ [self.loss(i) for i in range(3)]

    def assert_gradient(self):
        rng, (_, gradients) = np.random.default_rng(0), self.gradient()
        for key, array in self.network.weights.items():
            chosen = [np.unravel_index(i, array.shape) for i in rng.permutation(array.size)[:8]]
            numeric = oracles.central_differences(lambda: self.gradient()[0], array, chosen)
            np.testing.assert_allclose([gradients[key][i] for i in chosen], numeric, atol=1e-4)

    def energies(self, i, evidence=False):
        """Every labeling's energy, from the weights by the definition."""
        size = self.k * self.n_latent
        w, h = self.network.weights, self.x[i].reshape(4, 2)
        for layer in range(len(self.crf.hidden)):
            h = h if layer else (h - self.network.scaling[0]) / self.network.scaling[1]
            z = h @ w[f"layer{layer}.weight"].T + w[f"layer{layer}.bias"]
            h = z / (1 + np.exp(-z)) + (h if layer else 0)
        factors = [([v], np.append(h[v], 1) @ w["unary"][v % len(w["unary"])]) for v in range(4)]
        for e, edge in enumerate(self.edges):
            table = np.append(1, self.extra[i, e]) @ w["pairwise"][e % len(w["pairwise"])]
            factors.append((edge, table.reshape(size, size)))
        known = {v: label for v, label in enumerate(self.y[i].ravel()) if label >= 0}
        by_state = truth.joint_energies([size] * 4, factors).reshape([self.k, self.n_latent] * 4)
        axes = 1, 3, 5, 7
        by_class = -logsumexp(-by_state, axes) if self.soft else by_state.min(axes)
        return truth.joint_energies(
            [self.k] * 4, [(range(4), by_class)], known if evidence else None
        )

    def loss(self, i):
        free, agreeing = self.energies(i), self.energies(i, evidence=True)
        if self.soft:
            return truth.log_z(free) - truth.log_z(agreeing)
        pairs = zip(np.indices(free.shape), self.y[i].ravel(), strict=True)
        return agreeing.min() - (free - sum((s != y) * (y >= 0) for s, y in pairs)).min()


@pytest.mark.parametrize("name", GRAPHS)
@settings(max_examples=30)
@given(seed=seeds)
def test_every_answer_matches_enumeration(seed, name):
    case = Case(seed, name, n_latent=1 + (seed % 3 == 0))
    crf, x, y, extra = case.crf, case.x, case.y, {"edge_features": case.extra}
    expected = [-case.loss(i) for i in range(3)]
    np.testing.assert_allclose(crf.log_prob(x, y, **extra), expected, atol=1e-8)
    for evidence in None, y:
        best, marginals = (
            ask(x, evidence, **extra) for ask in (crf.predict, crf.predict_marginals)
        )
        for i in range(3):
            energies = case.energies(i, evidence is not None)
            assert energies[tuple(best[i].ravel())] == pytest.approx(energies.min())
            ranked = crf.predict_best(x, 5, evidence, **extra)[i]
            top = np.sort(energies[np.isfinite(energies)])[:5]
            np.testing.assert_allclose([energies[tuple(y.flat)] for y, _ in ranked], top)
            expected = -top - truth.log_z(energies)
            np.testing.assert_allclose([p for _, p in ranked], expected, atol=1e-8)
            expected = np.reshape(
                [truth.marginal(energies, [v]) for v in range(4)], (*y[i].shape, -1)
            )
            np.testing.assert_allclose(marginals[i], expected, atol=1e-8, strict=True)
    graph = crf.factor_graph(x[0], edge_features=case.extra[0])
    assert graph.marginals().log_z == pytest.approx(truth.log_z(case.energies(0)))
    if case.n_latent == 1:
        assert graph.energy(np.ones(y[0].shape, int)) == pytest.approx(case.energies(0)[1, 1, 1, 1])


@pytest.mark.parametrize("soft", [True, False])
@pytest.mark.parametrize("name", GRAPHS)
@settings(max_examples=25)
@given(seed=seeds)
def test_the_loss_matches_enumeration_and_its_gradient_differences(seed, name, soft):
    case = Case(seed, name, soft, n_latent=1 + (seed % 3 == 0))
    assert case.gradient()[0] == pytest.approx(case.total_loss(), abs=1e-8)
    if soft or all(array.any() for array in case.network.weights.values()):  # ties have no slope
        case.assert_gradient()


@given(seed=seeds)
def test_on_a_weak_loop_the_loss_is_close_and_the_gradient_is_its_own(seed):
    for soft in True, False:
        with mock.patch.object(dispatch, "_SOLVER_BYTES", 1):  # so that it is not solved exactly
            case = Case(seed, "grid", soft, sizes=[0.7])
        case.network.weights["pairwise"][:] *= 0.15
        assert case.gradient()[0] == pytest.approx(case.total_loss(), abs=0.01)
        case.assert_gradient()


def sequences(n=60, seed=0):
    """Labels that tend to stay, seen through noise. Some sequences are of length 0 and 1."""
    rng = np.random.default_rng(seed)
    y = [np.cumsum(rng.random(i % 15) < 0.15) + rng.integers(3) for i in range(n)]
    y = [labels % 3 for labels in y]
    return [np.eye(3)[labels] + 0.7 * rng.normal(size=(len(labels), 3)) for labels in y], y


@pytest.mark.parametrize("diagonal", [False, True])
@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array, sparse.coo_matrix])
def test_without_edges_it_is_logistic_regression(kind, diagonal, monkeypatch):
    monkeypatch.setattr(preconditioning, "MOST_GRAM_CELLS", 0 if diagonal else 100)
    x, y = sequences()
    crf = ln.CRF(graph=[], l2=4, fit_intercept=False, tol=1e-13).fit(list(map(kind, x)), y)
    halved = np.vstack(x) / 2  # which makes their penalty of 1 ours of 4
    peer = LogisticRegression(fit_intercept=False, tol=1e-10).fit(halved, np.concatenate(y))
    expected = peer.predict_proba(halved)
    np.testing.assert_allclose(np.vstack(crf.predict_marginals(x)), expected, atol=1e-5)
    assert crf.objective_ == pytest.approx((peer.coef_**2).sum() / 2 - crf.log_prob(x, y).sum())


@pytest.mark.parametrize(
    "options", [{}, {"hidden": (16,), "max_iter": 60}, {"objective": "max_margin", "max_iter": 60}]
)
def test_edges_help_and_half_the_labels_are_nearly_enough(options):
    (x, y), test, rng = sequences(150), sequences(300, seed=1), np.random.default_rng(0)
    half = [np.where(rng.random(len(labels)) < 0.5, None, labels) for labels in y]
    alone, chain, partial = (
        ln.CRF(graph=graph, random_state=0, **options).fit(x, labels)
        for graph, labels in (([], y), ("chain", y), ("chain", half))
    )
    assert chain.score(*test) > alone.score(*test) + 0.08
    assert partial.score(*test) > chain.score(*test) - 0.04
    assert (chain.approximation_, partial.classes_.tolist()) == (None, [0, 1, 2])


def test_a_hidden_layer_learns_what_a_line_cannot_in_any_units():
    x = np.random.default_rng(0).normal(size=(200, 5, 2))
    y, x = x[..., 0] * x[..., 1] > 0, 1e9 + 1e6 * x
    deep = ln.CRF(hidden=(32,), l2=0.1, max_iter=100, random_state=0).fit(x[:150], y[:150])
    assert deep.score(x[150:], y[150:]) > 0.9 > 0.65 > ln.CRF().fit(x, y).score(x, y)


@pytest.mark.parametrize(
    ("objective", "words"), [("likelihood", "piecewise.*Bethe"), ("max_margin", "TRW-S")]
)
def test_a_grid_learns_to_respect_contrast_and_names_its_approximation(objective, words):
    rng = np.random.default_rng(0)
    y = np.kron(rng.integers(2, size=(30, 3, 3)), np.ones((3, 3), int))
    x = y[..., None] + 0.8 * rng.normal(size=(*y.shape, 1))
    contrast = [tuple(1.0 * (np.diff(labels, axis=a) != 0) for a in (1, 0)) for labels in y]
    crf = ln.CRF(graph="grid", objective=objective, max_iter=80, random_state=0)
    plain, aware = (clone(crf).fit(x[:20], y[:20], None, e) for e in (None, contrast[:20]))
    alone = ((x[20:, ..., 0] > 0.5) == y[20:]).mean()
    assert aware.score(x[20:], y[20:], edge_features=contrast[20:]) > 0.95
    assert 0.95 > plain.score(x[20:], y[20:]) > alone + 0.02
    assert re.search(words, plain.approximation_)
    with pytest.warns(UserWarning, match="1 of 1 answers are approximate"):
        plain.predict_marginals([np.zeros((40, 40, 1))])


def test_the_learned_tree_is_the_one_that_made_the_labels():
    rng, edges = np.random.default_rng(0), [(0, 3), (3, 1), (3, 4), (0, 2)]
    y = np.tile(rng.integers(2, size=(400, 1)), 5)
    for parent, child in edges:
        y[:, child] = y[:, parent] ^ (rng.random(400) < (0.85 if child == 1 else 0.15))
    seen, x = np.where(rng.random(y.shape) < 0.2, None, y), np.zeros((400, 5, 0))
    crf = ln.CRF(graph="tree", share_weights=False).fit(x, seen)
    assert set(map(tuple, crf.edges_.tolist())) == set(edges)
    assert crf.predict(x[:1], [{0: 1}])[0].tolist() == [1, 0, 1, 1, 1]


def test_each_example_may_bring_its_own_edges():
    x, y = sequences()
    edges = [[(t, t + 1) for t in range(len(labels) - 1)] for labels in y]
    chain, given = ln.CRF().fit(x, y), ln.CRF().fit(x, y, edges)
    np.testing.assert_allclose(given.log_prob(x, y, edges=edges), chain.log_prob(x, y))
    edges[10] += [(0, 9), (9, 0), (2, 7)]
    assert ln.CRF().fit(x, y, edges).approximation_ is None
    edges[14] = [(a, b) for a in range(14) for b in range(a)]
    assert ln.CRF(max_iter=2).fit(x, y, edges).approximation_.startswith("Bethe")
    with pytest.raises(ValueError, match="fitted with edges"):
        given.predict(x)


def test_strings_unknown_labels_and_evidence():
    (x, y), names = sequences(), np.array(["noun", "verb", "adjective"])
    words = [
        [None if t == 2 else -1 if t == 3 else str(a) for t, a in enumerate(names[b])] for b in y
    ]
    crf = ln.CRF().fit(x, words)
    assert crf.classes_.tolist() == ["adjective", "noun", "verb"]
    assert crf.score(x, words) > 0.75
    assert crf.predict([x[3]], [["verb", None, "noun"]])[0][::2].tolist() == ["verb", "noun"]
    assert crf.log_prob([x[1], x[1], []], [[None], ["adverb"], []]).tolist() == [0, -np.inf, 0]
    assert [a.shape for a in crf.predict_marginals(x[:2]) + crf.predict([])] == [(0, 3), (1, 3)]
    assert len(crf.factor_graph(x[0]).n_states) == 0
    with pytest.raises(ValueError, match="'adverb', which fit never saw"):
        crf.predict([x[1]], [["adverb"]])


def test_frames_are_matched_by_name_and_odd_labels_are_read_or_named(tmp_path):
    x, y = sequences()
    frames, tag = (
        [pd.DataFrame(item, columns=[*"abc"]) for item in x],
        Enum("Tag", "p q r", type=str),
    )
    hidden = [np.ma.masked_array(np.where(b == 2, 9, b), b == 2) for b in y]
    ln.CRF().fit(frames, hidden).save(tmp_path / "crf")
    crf = ln.load(tmp_path / "crf")
    assert crf.classes_.tolist() == [0, 1]
    assert crf.score([frame[[*"cab"]] for frame in frames], hidden) == crf.score(x, hidden) > 0.8
    assert ln.CRF().fit(x, [[list(tag)[a] for a in b] for b in y]).classes_.tolist() == [*"123"]
    for mistake, message in [
        (lambda: crf.predict([frames[3][["a", "b"]]]), "lacks the columns 'c'"),
        (lambda: crf.predict(x[3:4], [{None: 0}]), "names variable None"),
        (lambda: crf.score(x[1:2], [["0"]]), "another type"),
    ]:
        with pytest.raises(ValueError, match=message):
            mistake()
    with pytest.warns(UserWarning, match="-1 means unknown"):
        ln.CRF().fit(x, [np.where(labels, 1, -1) for labels in y])


def test_the_first_example_may_lack_the_edges_that_have_features():
    crf = ln.CRF().fit(X, Y, [[], {(0, 1), (1, 2), (2, 0)}], [[], np.ones((3, 1))])
    assert crf.factor_graph(X[0], edges=[]).n_factors == 2


def test_an_mlp_makes_only_a_few_wide_sparse_rows_dense_at_once():
    x, y = [sparse.eye_array(2, 200_000, format="csr")] * 60, [[0, 1]] * 60
    crf = ln.CRF(hidden=(2,), max_iter=1).fit(x[:2], y[:2])
    tracemalloc.start()
    crf.set_params(n_threads=1).predict(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 120 * 200_000 * 8


@pytest.mark.parametrize("options", [{}, {"hidden": (4, 4), "max_iter": 3, "random_state": 0}])
def test_saving_pickling_cloning_and_threads_keep_the_model(options, tmp_path):
    x, y = sequences(700)
    crf = ln.CRF(n_threads=1, **options).fit(x, y)
    crf.save(tmp_path / "crf")
    copies = ln.load(tmp_path / "crf"), pickle.loads(pickle.dumps(crf))
    assert [copy.get_params() for copy in copies] == [crf.get_params()] * 2
    for copy in *copies, clone(crf).set_params(n_threads=3).fit(x, y):
        np.testing.assert_array_equal(copy.log_prob(x, y), crf.log_prob(x, y))
        assert copy.history_ == crf.history_
    with pytest.raises(NotFittedError):
        clone(crf).predict(x)


def test_a_grid_search_picks_the_better_graph():
    search = GridSearchCV(ln.CRF(), {"graph": [[], "chain"]}, cv=2, error_score="raise")
    assert search.fit(*sequences()).best_params_ == {"graph": "chain"}


def test_progress_a_warning_and_an_interruption(capsys, monkeypatch):
    x, y = sequences()
    with pytest.warns(UserWarning, match="not converged after 2"):
        crf = ln.CRF(max_iter=2, verbose=True).fit(x, y)
    assert "100%" in capsys.readouterr().err
    before = crf.log_prob(x, y)
    monkeypatch.setattr(crf_training.Objective, "evaluate", lambda *arguments: sys.exit())
    with pytest.raises(SystemExit):
        crf.fit(x[:20], y[:20])
    np.testing.assert_array_equal(crf.log_prob(x, y), before)


X, Y = [np.ones((2, 3)), np.ones((3, 3))], [[0, 1], [1, 0, 1]]


@pytest.mark.parametrize(
    ("options", "arguments", "message"),
    [
        ({}, (X, Y[:1]), "X has 2 examples, but y has 1"),
        ({}, (X, Y[::-1]), r"y\[0\] must have the shape \(2,\)"),
        ({}, (X[0], Y[0]), r"X\[0\] must be one example's features"),
        ({}, ([X[0], np.ones((3, 4))], Y), r"X\[1\] has 4 features"),
        ({}, ([X[0], np.nan * X[1]], Y), r"X\[1\] must be finite"),
        ({}, ([[[1.0], ["b"]]], Y[:1]), "real numbers"),
        ({"graph": "grid"}, ([np.ones((2, 2, 2, 1))], Y[:1]), "For a volume"),
        ({}, (X, [[0, "a"], [0, 0, 0]]), "all integers or all strings"),
        ({}, (X, [[0, 0.5], [0, 0, 0]]), "all integers or all strings"),
        ({}, (X, [[-1, None], [-1] * 3]), "no known label"),
        ({}, (X, [[1, 2**63 + 1], [1] * 3]), "fit int64"),
        ({}, ([], []), "no known label"),
        ({}, (X, Y, [[(0, 1)], [(0, 3)]]), r"edges\[1\] has \(0, 3\)"),
        ({}, (X, Y, None, [[1], [1]]), r"edge_features\[1\] must have a row for each of the 2"),
        ({}, ([np.ones((30_000, 1))], [range(30_000)]), "30000 classes.*limit"),
        ({"graph": [(1, 1)]}, (X, Y), r"has \(1, 1\)"),
        ({"graph": [(0, 2)]}, (X, Y), r"X\[0\] has \(0, 2\)"),
        ({"graph": "ring"}, (X, Y), "must be one of"),
        ({"graph": "grid"}, (X, Y), r"\(H, W, F\)"),
        ({"graph": "tree"}, (X, Y), "one shape"),
        ({"share_weights": False}, (X, Y), "one shape"),
        ({"l2": -1}, (X, Y), "l2"),
        ({"hidden": 64}, (X, Y), "tuple of widths"),
        ({"objective": "hinge"}, (X, Y), "objective"),
    ],
)
def test_bad_input_is_named(options, arguments, message):
    with pytest.raises(ValueError, match=message):
        ln.CRF(**options).fit(*arguments)


def test_the_optimum_on_handwritten_words_is_crfsuites(shared_data):
    file = dict(np.load(shared_data / "ocr.npz"))
    x, y = (np.array(np.split(file[key], file["offsets"][1:-1]), object) for key in "xy")
    crf = ln.CRF().fit(x[file["fold"] == 1], y[file["fold"] == 1])
    assert crf.objective_ == pytest.approx(2698.78, abs=0.02)
