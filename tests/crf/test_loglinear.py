"""`LogLinear` on random small graphs, against enumeration and finite differences."""

import pickle

import discrete_oracles as truth
import numpy as np
import oracles
import pytest
from builders import seeds
from hypothesis import given, settings
from scipy import optimize
from scipy.special import logsumexp
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.svm import LinearSVC

import lightnson as ln
from lightnson._crf.loglinear_costs import Costs
from lightnson._crf.loglinear_graph import find_roles
from lightnson._crf.loglinear_model import FeatureBatch, LinearModel
from lightnson._crf.optimizers import FitReport
from lightnson._factor_graphs import dispatch
from lightnson._factor_graphs.kernels.flat import allowed_states

GRID = (2, 3)
SIZES = [6, 6, 2, 3, 2]


class Case:
    """Three graphs with a spring and a third-order factor, random weights, and latent variables."""

    def __init__(self, seed, loops, size=1.0):
        rng = np.random.default_rng(seed)
        self.cyclic = np.flatnonzero(rng.random(2) < 0.5).tolist()
        self.weights = {name: size * rng.normal(size=(1, 2, 1)) for name in ("one", "two", "three")}
        self.weights["spring"] = np.array([rng.normal(size=2), size * rng.random(2)])
        scopes = [("one", [0]), ("one", [1]), ("one", [3]), ("two", [2, 1]), ("three", [4, 2, 3])]
        scopes += [("two", [0, 4])] * loops
        self.graphs, self.factors = [], []
        for _ in range(3):
            graph = ln.FeatureGraph(SIZES)
            graph.add_spring((1, 0), GRID, "spring", cyclic=self.cyclic)
            own = [(n, s, rng.normal(size=(*np.take(SIZES, s), 2))) for n, s in scopes]
            for name, scope, features in own:
                graph.add_factor(scope, features, name)
            both = rng.normal(size=(2, 2))
            graph.add_factors([[2], [4]], both, "one")
            self.factors.append([*own, ("one", [2], both), ("one", [4], both)])
            self.graphs.append(graph)
        self.y = rng.integers(SIZES, size=(3, 5))
        self.y[rng.random(self.y.shape) < rng.choice([0, 0.4])] = -1
        self.importance = rng.uniform(0.5, 2, 3)
        self.model = ln.LogLinear()
        roles = find_roles(self.graphs, None)
        self.model._adopt(LinearModel(FitReport(True, None, 0, []), roles, self.weights))

    def energies(self, i, evidence=False):
        tables = [(s, phi @ self.weights[name].ravel()) for name, s, phi in self.factors[i]]
        tables.append(([1, 0], truth.spring_table(GRID, *self.weights["spring"], self.cyclic)))
        known = {v: state for v, state in enumerate(self.y[i]) if evidence and state >= 0}
        return truth.joint_energies(SIZES, tables, known)

    def loss(self, i, soft):
        free, agreeing = self.energies(i), self.energies(i, evidence=True)
        if soft:
            return truth.log_z(free) - truth.log_z(agreeing)
        pairs = zip(np.indices(SIZES), self.y[i], strict=True)
        return agreeing.min() - (free - sum(distance(y, s) * (y >= 0) for s, y in pairs)).min()

    def gradient(self, soft):
        batch = FeatureBatch(range(3), self.graphs)
        allowed = allowed_states(self.y.ravel(), batch.flat.first_state)
        costs = np.concatenate([Costs(distance).against(y, np.array(SIZES)) for y in self.y])
        return batch.gradient(
            self.weights, batch.truth(allowed, self.importance, None if soft else costs)
        )

    def assert_gradient(self, soft):
        _, gradients = self.gradient(soft)
        for name, array in self.weights.items():
            places = list(np.ndindex(array.shape))
            numeric = oracles.central_differences(lambda: self.gradient(soft)[0], array, places)
            np.testing.assert_allclose(gradients[name].ravel(), numeric, atol=1e-4)


def distance(true, decided):
    return np.abs(true - decided) + (decided > true)


@pytest.mark.parametrize("soft", [True, False])
@pytest.mark.parametrize("loops", [False, True])
@given(seed=seeds)
def test_the_loss_matches_enumeration_and_its_gradient_differences(seed, loops, soft):
    case = Case(seed, loops, size=[1, 1, 400][seed % 3])
    expected = case.importance @ [case.loss(i, soft) for i in range(3)]
    assert case.gradient(soft)[0] == pytest.approx(expected, abs=1e-7)
    case.assert_gradient(soft)


def test_the_bethe_loss_of_a_weak_loop_is_close_and_has_its_own_gradient(monkeypatch):
    monkeypatch.setattr(dispatch, "_SOLVER_BYTES", 1)
    case = Case(0, loops=True, size=0.2)
    assert not FeatureBatch([0], case.graphs).solver.exact
    expected = case.importance @ [case.loss(i, True) for i in range(3)]
    assert case.gradient(True)[0] == pytest.approx(expected, abs=0.01)
    case.assert_gradient(True)


@pytest.mark.parametrize("loops", [False, True])
@settings(max_examples=15)
@given(seed=seeds)
def test_every_answer_matches_enumeration(seed, loops):
    case = Case(seed, loops)
    model, graphs = case.model.set_params(loss=distance), case.graphs
    expected = [-case.loss(i, True) for i in range(3)]
    np.testing.assert_allclose(model.log_prob(graphs, case.y), expected, atol=1e-9)
    for evidence in None, case.y:
        energies = case.energies(1, evidence is not None)
        marginals = [truth.marginal(energies, [v]) for v in range(5)]
        found = model.predict_marginals(graphs, evidence)[1]
        np.testing.assert_allclose(np.concatenate(found), np.concatenate(marginals), atol=1e-9)
        risks = [p @ distance(*np.indices((len(p), len(p)))) for p in marginals]
        assert model.predict(graphs, evidence)[1].tolist() == [risk.argmin() for risk in risks]
        for latent in (), (0, 3):
            summed = logsumexp(-energies, latent, keepdims=True) - truth.log_z(energies)
            best = model.predict_best(graphs, 6, evidence, latent=latent)[1]
            top = np.sort(summed[np.isfinite(summed)])[::-1][:6]
            np.testing.assert_allclose([p for _, p in best], top, atol=1e-9)
            np.testing.assert_allclose([summed[tuple(y)] for y, _ in best], top, atol=1e-9)
    graph = model.factor_graph(graphs[2])
    assert graph.n_factors == graphs[2].n_factors
    assert graph.energy([5, 1, 0, 2, 1]) == pytest.approx(case.energies(2)[5, 1, 0, 2, 1])


def choices(n=80, seed=0):
    """Two states whose energies differ by features @ weights: a logistic regression."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 6)) * [1, 1, 1, 1, 10, 0.1]
    y = (x[:, 0] - 2 * x[:, 1] + rng.logistic(size=n) > 0).astype(int)
    graphs = [ln.FeatureGraph([2]) for _ in x]
    for graph, row in zip(graphs, x, strict=True):
        graph.add_factor([0], [row, 0 * row], "w")
    return graphs, y[:, None], x


def test_one_variable_with_example_weights_is_logistic_regression():
    graphs, y, x = choices()
    weights = np.arange(len(y)) % 3
    model = ln.LogLinear(tol=1e-13).fit(graphs, y, weights)
    peer = LogisticRegression(fit_intercept=False, tol=1e-10).fit(x, y.ravel(), weights)
    np.testing.assert_allclose(model.weights_["w"], peer.coef_[0], atol=1e-5)


def test_l1_finds_the_optimum_with_exact_zeros():
    graphs, y, x = choices()

    def objective(halves):
        w = halves[:6] - halves[6:]
        return np.logaddexp(0, (1 - 2 * y.ravel()) * (x @ w)).sum() + 4 * halves.sum() + w @ w / 2

    best = optimize.minimize(objective, np.zeros(12), bounds=[(0, None)] * 12, tol=1e-14)
    expected = best.x[:6] - best.x[6:]
    model = ln.LogLinear(l1=4, tol=1e-13).fit(graphs, y)
    np.testing.assert_allclose(model.weights_["w"], expected, atol=1e-4)
    assert model.objective_ == pytest.approx(best.fun)
    assert (model.weights_["w"] == 0).sum() == (abs(expected) < 1e-9).sum() > 0


def test_a_cost_moves_the_margins_decisions():
    graphs, y, _ = choices(300)
    for graph in graphs:
        graph.add_factor([0], [[1], [0]], "bias")
    model = ln.LogLinear(objective="max_margin", max_iter=300, random_state=0)
    shares = [
        np.mean(model.set_params(loss=loss).fit(graphs, y).predict(graphs))
        for loss in ([[0, 4], [1, 0]], "hamming", [[[0, 1], [4, 0]]])
    ]
    assert shares[0] + 0.03 < shares[1] < shares[2] - 0.03


@pytest.mark.parametrize(("cost", "l2"), [(0.01, 1), (1, 1), (100, 0.01)])
def test_the_margin_reaches_a_support_vector_machines_optimum_at_any_cost(cost, l2):
    graphs, y, x = choices()
    signs = 2 * y.ravel() - 1
    peer = LinearSVC(loss="hinge", C=1 / (l2 * cost), fit_intercept=False, max_iter=10**7, tol=1e-8)
    w = cost * peer.fit(x, signs).coef_[0]
    best = np.maximum(cost - signs * (x @ w), 0).sum() + l2 / 2 * w @ w
    loss = cost * (1 - np.eye(2))
    model = ln.LogLinear(objective="max_margin", loss=loss, l2=l2, random_state=0).fit(graphs, y)
    assert model.objective_ == pytest.approx(best, rel=0.01)


def figures(n, seed):
    """Three parts on a grid that wraps round along its second axis, seen through much noise."""
    rng = np.random.default_rng(seed)
    shape, graphs, labels = (14, 10), [], []
    for _ in range(n):
        first = np.array([rng.integers(4, 9), rng.integers(10)])
        steps = np.rint([[3, -2], [-2, 5]] + 0.6 * rng.normal(size=(2, 2))).astype(int)
        places = np.vstack([first, first + steps])
        labels.append(np.ravel_multi_index(places.T, shape, mode=("clip", "wrap")))
        seen = rng.normal(size=(3, 140, 1))
        seen[np.arange(3), labels[-1]] += 2.5
        graphs.append(graph := ln.FeatureGraph([140] * 3))
        graph.add_factors([[0], [1], [2]], seen, "look")
        graph.add_spring((0, 1), shape, "arm", cyclic=1)
        graph.add_spring((0, 2), shape, "leg", cyclic=1)
    return graphs, np.array(labels)


@pytest.mark.parametrize("options", [{}, {"objective": "max_margin", "max_iter": 60}])
def test_springs_find_their_offsets_and_beat_the_detectors(options, tmp_path):
    graphs, y = figures(120, 0)
    model = ln.LogLinear(random_state=0, **options).fit(graphs, y)
    np.testing.assert_allclose(model.weights_["arm"]["offset"], [3, -2], atol=0.4)
    np.testing.assert_allclose(model.weights_["leg"]["offset"] % 10, [8, 5], atol=0.4)
    graphs, y = figures(100, 1)
    alone = np.mean([graph._blocks[0].features[..., 0].argmax(axis=1) for graph in graphs] == y)
    assert model.score(graphs, y) > alone + 0.15
    model.save(tmp_path / "model")
    for copy in ln.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        again = pickle.loads(pickle.dumps(graphs))
        np.testing.assert_array_equal(copy.log_prob(again, y), model.log_prob(graphs, y))


def test_a_hub_that_is_never_labelled_explains_its_copies():
    rng = np.random.default_rng(0)
    copies = rng.integers(2, size=(400, 1)) ^ (rng.random((400, 5)) < 0.1)
    graph = ln.FeatureGraph([2] * 6)
    graph.add_factors([(0, v) for v in range(1, 6)], np.eye(2)[..., None], "same")
    y = np.column_stack([np.full(400, -1), copies])
    model = ln.LogLinear(random_state=0).fit([graph] * 400, y)
    ones = copies.sum(axis=1)
    true = np.log((0.9**ones * 0.1 ** (5 - ones) + 0.1**ones * 0.9 ** (5 - ones)) / 2)
    assert model.log_prob([graph] * 400, y).mean() == pytest.approx(true.mean(), abs=0.02)


def test_threads_and_scikit_learn():
    graphs, y, _ = choices(3000)
    one, three = (ln.LogLinear(n_threads=n).fit(graphs, y).weights_["w"] for n in (1, 3))
    np.testing.assert_array_equal(one, three)
    assert cross_val_score(ln.LogLinear(), graphs[:400], y[:400], cv=2).min() > 0.7


def pair(n_features=1, name="w"):
    graph = ln.FeatureGraph([2, 3])
    graph.add_factor((0, 1), np.arange(6 * n_features).reshape(2, 3, -1), name)
    return graph


def fitted(**options):
    return ln.LogLinear(max_iter=50, **options).fit([pair()], [[0, 1]])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: pair().add_factor([0], np.ones((3, 1)), "w"), r"shape \(1, 2, F\)"),
        (lambda: pair().add_factor([0], [[np.nan], [0]], "w"), r"nan at \(0, 0\)"),
        (lambda: pair().add_factor([0], [[1], [0, 1]], "w"), "equal rows"),
        (lambda: pair().add_factor([0], [[1], [0]], np.ones(1)), "must be a name"),
        (lambda: pair().add_spring((0, 1), (2,), "w"), "two variables of 2 states"),
        (lambda: ln.LogLinear().fit(pair(), [0, 1]), "list of one"),
        (lambda: ln.LogLinear().fit([pair(), pair(2)], [[0, 1]] * 2), r"X\[1\].*for 2 features"),
        (lambda: ln.LogLinear().fit([pair()] * 2, [[0, 1], [2, 0]]), r"y\[1\] has state 2"),
        (lambda: ln.LogLinear().fit([pair()] * 2, [[0, 1], [0]]), r"y\[1\] must have the shape"),
        (lambda: ln.LogLinear().fit([pair()], [[-1, None]]), "no known label"),
        (lambda: fitted().predict_best([pair()], 1, latent=[False, True]), "by number"),
        (lambda: ln.LogLinear().fit([pair()], [{0: None}]), "no known label"),
        (lambda: fitted().predict([pair(name="v")]), "fit saw only 'w'"),
        (lambda: fitted(loss=np.ones((2, 2))), r"variable 1 of X\[0\] has 3"),
        (lambda: fitted(loss=["hamming"]), "1 costs"),
        (lambda: fitted(loss=lambda a, b: int(a != b)).predict([pair()]), "np.vectorize"),
        (lambda: fitted(loss=distance).save("never written"), "holds no code"),
    ],
)
def test_bad_input_is_named(mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake()
