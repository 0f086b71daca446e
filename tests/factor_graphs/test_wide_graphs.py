"""The methods for graphs that are too wide, on small ones that are given too little memory."""

import itertools
import math
import pickle
import warnings

import discrete_oracles as truth
import numpy as np
import pytest
from builders import seeds
from discrete_builders import random_problem
from hypothesis import given, settings

import lightnson as ln
from lightnson._factor_graphs import dispatch, elimination, mini_buckets, propagation
from lightnson.backends import threads


@pytest.fixture(autouse=True, scope="module")
def _fewer_particles():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mini_buckets, "_MOST_PARTICLES", 1024)
        yield


def dense_problem(seed, n=9):
    """Many factors with zeros over few variables, and the energy of every labeling."""
    rng = np.random.default_rng(seed)
    n_states = rng.integers(2, 4, n)
    graph, energies = ln.FactorGraph(n_states), np.zeros(n_states)
    for _ in range(20):
        scope = np.sort(rng.permutation(n)[: rng.integers(1, 4)])
        table = rng.choice([0.3, 2]) * rng.normal(size=n_states[scope])
        table[rng.random(table.shape) < rng.choice([0, 0.25])] = np.inf
        graph.add_factor(scope, table)
        energies = energies + np.expand_dims(table, tuple({*range(n)} - {*scope}))
    return graph, energies


@pytest.mark.parametrize("method", ["auto", "mini_buckets", "loopy"])
@settings(max_examples=30)
@given(seed=seeds)
def test_the_bounds_hold_with_zeros_and_tiny_memory(seed, method):
    graph, energies = dense_problem(seed)
    memory = [1, 300, 4000][seed % 3]
    if energies.min() == np.inf:
        with pytest.raises(ValueError, match="feasible"):
            graph.marginals(method=method, memory=memory)
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        found = graph.marginals(method=method, memory=memory)
    assert len(caught) == (method == "auto" and not found.converged)
    low, high = found.log_z_bounds
    assert -np.inf < low - 1e-9 <= truth.log_z(energies) <= high + 1e-9 < np.inf
    assert low <= found.log_z <= high
    if found.method == "mini_buckets":
        assert found.log_z == pytest.approx(truth.log_z(energies), abs=0.05)
        for v, p in enumerate(found.variables):
            np.testing.assert_allclose(p, truth.marginal(energies, [v]), atol=0.03)
        expected = truth.marginal(energies, graph.factor(3)[0])
        np.testing.assert_allclose(pickle.loads(pickle.dumps(found)).factor(3), expected, atol=0.03)


@settings(max_examples=60)
@given(seed=seeds)
def test_the_bounds_hold_for_every_form_and_huge_energies(seed):
    graph, _, evidence, energies = random_problem(seed, loops=True)
    if energies.min() < np.inf:
        low, high = graph.marginals(evidence, method="mini_buckets", memory=1).log_z_bounds
        assert low - 1e-6 <= truth.log_z(energies) <= high + 1e-6


@settings(max_examples=40)
@given(seed=seeds)
def test_the_search_finds_and_proves_the_best_labeling_with_no_memory(seed):
    graph, energies = dense_problem(seed)
    if energies.min() == np.inf:
        with pytest.raises(ValueError, match="is feasible"):
            graph.map(method="mini_buckets", memory=1)
        return
    found = graph.map(method="mini_buckets", memory=1)
    assert found.exact
    assert (found.energy, energies[tuple(found.labels)]) == pytest.approx([energies.min()] * 2)
    for method in "mini_buckets", "gibbs":
        samples = graph.sample(20, random_state=0, method=method, memory=1)
        assert np.isfinite(energies[tuple(samples.T)]).all()


@pytest.mark.parametrize("seed", range(3))
def test_conditioning_is_exact(seed, monkeypatch):
    monkeypatch.setattr(dispatch, "_CELLS_PER_BYTE", 100)
    monkeypatch.setattr(elimination, "_AT_ONCE", 1)
    rng = np.random.default_rng(seed)
    graph = ln.FactorGraph([2] * 12)
    tables = rng.normal(size=(66, 2, 2))
    tables[::9, 0, 1] = np.inf
    graph.add_factors(list(itertools.combinations(range(12), 2)), tables)
    whole, found = graph.marginals(), graph.marginals(memory=20_000)
    assert (found.method, found.exact, whole.method) == ("conditioning", True, "junction_tree")
    assert found.log_z_bounds == pytest.approx(whole.log_z_bounds)
    np.testing.assert_allclose(found.variables, whole.variables, atol=1e-12)
    np.testing.assert_allclose(found.factor(65), whole.factor(65), atol=1e-12)
    assert graph.map(memory=20_000).energy == pytest.approx(graph.map().energy)
    samples = graph.sample(4000, random_state=0, memory=20_000)
    np.testing.assert_allclose(samples.mean(axis=0), whole.variables[:, 1], atol=0.035)


def test_a_spin_glass_at_a_thousandth_of_its_memory():
    rng = np.random.default_rng(0)
    graph = ln.FactorGraph.grid(0.3 * rng.normal(size=(16, 16, 2)))
    edges = [(v, v + step) for v in range(256) for step in (1, 16) if v + step < 256]
    graph.add_factors(edges, rng.normal(size=(len(edges), 1, 1)) * [[1, -1], [-1, 1]])
    exact, found = graph.marginals(), graph.marginals(memory=2e5)
    assert (found.method, found.converged) == ("mini_buckets", True)
    assert found.log_z_bounds[0] < exact.log_z < found.log_z_bounds[1]
    assert found.log_z == pytest.approx(exact.log_z, abs=0.3)
    assert np.abs(found.variables - exact.variables).mean() < 0.03
    assert graph.map(memory=2e5).energy == pytest.approx(graph.map().energy)


def test_a_sudoku_is_solved_where_messages_find_nothing_feasible():
    graph = ln.FactorGraph([9] * 81)
    groups = [(v // 9, v % 9, (v // 27, v % 9 // 3)) for v in range(81)]
    pairs = itertools.combinations(range(81), 2)
    clashes = [
        (a, b) for a, b in pairs if any(p == q for p, q in zip(groups[a], groups[b], strict=True))
    ]
    graph.add_factors(clashes, np.where(np.eye(9), np.inf, 0))
    board = graph.map({0: 4, 40: 2, 80: 7}).labels.reshape(9, 9)
    assert (np.arange(9) == np.sort(board, axis=0).T).all()
    assert (np.sort(board, axis=1) == np.arange(9)).all()


@given(seed=seeds)
def test_no_expansion_improves_on_the_answer(seed):
    rng = np.random.default_rng(seed)
    table = truth.truncated_table(4, 0.7, 1.6, 1)
    form = [ln.TruncatedLinear(0.7, 1.6), table, ln.Potts(0.6)][seed % 3]
    graph = ln.FactorGraph.grid(rng.normal(size=(2, 4, 4)), form, diagonal=True)
    found = graph.map(method="expansion", max_sweeps=1)
    assert found.lower_bound - 1e-9 <= graph.map().energy <= found.energy + 1e-9
    for state, mask in itertools.product(range(4), itertools.product([0, 1], repeat=8)):
        assert graph.energy(np.where(mask, state, found.labels.ravel())) >= found.energy - 1e-9
    with pytest.raises(ValueError, match="metric"):
        ln.FactorGraph.grid(np.zeros((2, 2, 4)), table**2).map(method="expansion")


@pytest.mark.parametrize("shape", [(3, 4), (2, 3, 4)])
@pytest.mark.parametrize("diagonal", [False, True])
def test_a_grid_joins_each_pair_of_neighbours_once(shape, diagonal):
    graph = ln.FactorGraph.grid(np.zeros((*shape, 2)), ln.Potts(1), diagonal=diagonal)
    places = np.array(list(np.ndindex(shape)))
    steps = np.abs(places[:, None] - places)
    near = (steps.max(axis=2) if diagonal else steps.sum(axis=2)) == 1
    scopes = [graph.factor(i)[0] for i in range(math.prod(shape), graph.n_factors)]
    assert sorted(scopes) == sorted(map(tuple, np.argwhere(np.triu(near)).tolist()))
    assert graph.map({(1,) * len(shape): 1}).labels.tolist() == np.ones(shape).tolist()


def test_each_direction_has_its_weights():
    weights = [np.full(shape, 10.0**i) for i, shape in enumerate([(2, 1), (1, 2), (1, 1), (1, 1)])]
    graph = ln.FactorGraph.grid(np.zeros((2, 2, 2)), ln.Potts(1), weights, diagonal=True)
    assert (graph.energy([[1, 0], [0, 0]]), graph.energy([[0, 1], [0, 0]])) == (111, 1011)


def test_loopy_propagation_in_parts_is_the_same_on_any_threads(monkeypatch):
    graph = ln.FactorGraph.grid(np.random.default_rng(0).normal(size=(60, 60, 2)), ln.Potts(0.6))
    whole = graph.marginals(method="loopy", tol=0, max_sweeps=200)
    monkeypatch.setattr(propagation, "_LEAST_PARALLEL_FACTORS", 0)
    found = []
    for cores in 1, 4:
        monkeypatch.setattr(threads, "available_cores", lambda cores=cores: cores)
        found.append(graph.marginals(method="loopy"))
    assert found[0].converged
    np.testing.assert_array_equal(found[0].variables, found[1].variables)
    np.testing.assert_allclose(found[0].variables, whole.variables, atol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_particles_that_miss_the_best_mode_do_not_pass_for_converged(seed):
    graph = ln.FactorGraph([2] * 18)
    tables = 10 * np.random.default_rng(seed).normal(size=(153, 2, 2))
    graph.add_factors(list(itertools.combinations(range(18), 2)), tables)
    found = graph.marginals(memory=20_000, method="mini_buckets")
    error = np.abs(found.variables - graph.marginals().variables).max()
    assert error < 0.1 or not found.converged


def test_auto_does_not_settle_on_one_of_two_mirror_images(monkeypatch):
    graph = ln.FactorGraph([2] * 12)
    graph.add_factors(list(itertools.combinations(range(12), 2)), ln.Potts(1))
    graph.add_factor([0], [0, 0.1])
    np.testing.assert_allclose(graph.marginals(memory=1000).variables[5], [0.525, 0.475], atol=0.03)
    monkeypatch.setattr(mini_buckets, "_MOST_VARIABLES", 0)
    unary = np.zeros((64, 64, 2))
    unary[0, 0, 1] = 0.1
    with pytest.warns(UserWarning, match="has not converged"):
        ln.FactorGraph.grid(unary, ln.Potts(1.5)).marginals()


@pytest.mark.parametrize("offset", [1e12, 1e17])
def test_particles_add_up_to_one_at_huge_energies(offset):
    graph = ln.FactorGraph([2] * 3)
    graph.add_factors([(0, 1), (1, 2), (0, 2)], ln.Potts(1))
    graph.add_factor([0], [offset, offset])
    np.testing.assert_allclose(graph.marginals(method="mini_buckets").variables.sum(axis=1), 1)
    assert graph.sample(2, method="mini_buckets").shape == (2, 3)
