"""Every method and pairwise form against enumeration, with ties and infinities."""

import itertools
import math
import pickle

import discrete_oracles as truth
import numpy as np
import pytest
from builders import seeds
from discrete_builders import random_form, random_problem, random_table
from hypothesis import given, settings
from scipy import stats

import lightnson as ln

many = settings(max_examples=150)


EXACT = pytest.mark.parametrize(("method", "loops"), [("tree", False), ("junction_tree", True)])


def assert_marginals(found, factors, energies, tolerance=1e-9):
    assert found.log_z == pytest.approx(truth.log_z(energies), abs=tolerance)
    for v, probabilities in enumerate(found.variables):
        np.testing.assert_allclose(probabilities, truth.marginal(energies, [v]), atol=tolerance)
    for i, (scope, _) in enumerate(factors):
        expected = truth.marginal(energies, scope)
        np.testing.assert_allclose(found.factor(i), expected, atol=tolerance, strict=True)
        possible = np.einsum(1 * np.isfinite(energies), range(energies.ndim), list(scope))
        assert not np.any(found.factor(i)[possible == 0])


@EXACT
@many
@given(seed=seeds)
def test_exact_methods_match_enumeration(seed, method, loops):
    graph, factors, evidence, energies = random_problem(seed, loops)
    if energies.min() == np.inf:
        for ask in graph.map, graph.marginals, lambda e, method: graph.sample(1, e, method=method):
            with pytest.raises(ValueError, match="feasible"):
                ask(evidence, method=method)
        return
    marginals, best = graph.marginals(evidence, method=method), graph.map(evidence, method=method)
    assert (marginals.exact, marginals.converged, best.exact) == (True, True, True)
    assert_marginals(marginals, factors, energies)
    found = best.energy, best.lower_bound, graph.energy(best.labels), energies[tuple(best.labels)]
    assert found == pytest.approx([energies.min()] * 4)


@pytest.mark.parametrize(("method", "loops"), [("tree", False), ("junction_tree", True)])
@settings(max_examples=40)
@given(seed=seeds)
def test_exact_samples_follow_the_joint(seed, method, loops):
    graph, _, evidence, energies = random_problem(seed, loops)
    if energies.min() < np.inf:
        cells = np.ravel_multi_index(
            graph.sample(4000, evidence, random_state=0, method=method).T, energies.shape
        )
        counts = np.bincount(cells, minlength=energies.size)
        p = truth.marginal(energies, range(energies.ndim)).ravel().clip(0, 1)
        assert not counts[p == 0].any()
        tails = stats.binom.cdf(counts, 4000, p), stats.binom.sf(counts - 1, 4000, p)
        assert np.min(tails) > 1e-7


@many
@given(seed=seeds)
def test_messages_without_a_table_match_the_table(seed):
    rng = np.random.default_rng(seed)
    k = rng.choice([1, 2, 7, 12, 35, 48])
    (form, table), unary = random_form(rng, k), 3 * random_table(rng, (2, k))
    unary[:, 0], scope = rng.normal(size=2), rng.permutation(2)
    graph, factors = ln.FactorGraph([k, k]), [([0], unary[0]), ([1], unary[1]), (scope, table)]
    graph.add_factors([[0], [1]], unary)
    graph.add_factor(scope, form)
    energies = truth.joint_energies([k, k], factors)
    assert_marginals(graph.marginals(), factors, energies)
    assert graph.map().energy == pytest.approx(energies.min())
    assert graph.map(method="trws").lower_bound == pytest.approx(energies.min())


@many
@given(seed=seeds)
def test_the_graph_cut_matches_enumeration(seed):
    rng = np.random.default_rng(seed)
    factors = [([v], random_table(rng, 2)) for v in range(7)]
    for _ in range(rng.integers(16)):
        table = random_table(rng, (2, 2))
        table[[0, 1], [0, 1]] = rng.integers(-2, 3, 2)
        table[0, 1] += 2 * max(table.trace() - table[0, 1] - table[1, 0], 0)
        factors.append((rng.permutation(7)[:2], table))
    graph, least = ln.FactorGraph([2] * 7), truth.joint_energies([2] * 7, factors).min()
    for factor in factors:
        graph.add_factor(*factor)
    if least == np.inf:
        with pytest.raises(ValueError, match="feasible"):
            graph.map(method="graph_cut")
    else:
        assert graph.map(method="graph_cut").energy == pytest.approx(least)


@given(seed=seeds)
def test_the_graph_cut_of_a_grid_matches_the_junction_tree(seed):
    rng = np.random.default_rng(seed)
    weights = rng.exponential(size=(30, 7)), rng.exponential(size=(29, 8))
    graph = ln.FactorGraph.grid(rng.normal(size=(30, 8, 2)), ln.Potts(0.8), weights)
    found = graph.map()
    assert (found.method, found.exact) == ("graph_cut", True)
    np.testing.assert_array_equal(found.labels, graph.map(method="junction_tree").labels)


@settings(max_examples=300)
@given(seed=seeds)
def test_the_bound_holds_and_a_proof_is_true(seed):
    graph, _, evidence, energies = random_problem(seed, loops=seed % 3)
    if energies.min() == np.inf:
        with pytest.raises(ValueError, match="feasible"):
            graph.map(evidence, method="trws")
        return
    found = graph.map(evidence, method="trws")
    assert found.energy == pytest.approx(energies[tuple(found.labels)])
    assert found.lower_bound <= energies.min() + 1e-9
    assert not found.exact or found.energy == pytest.approx(energies.min())
    assert seed % 3 or found.lower_bound == pytest.approx(energies.min(), abs=1e-4)


@many
@given(seed=seeds)
def test_loopy_propagation_finds_the_truth_on_a_forest_and_forbids_nothing_wrongly(seed):
    graph, factors, evidence, energies = random_problem(seed, loops=seed % 2)
    if energies.min() < np.inf:
        found = graph.marginals(evidence, method="loopy", tol=0, max_sweeps=60)
        assert not found.exact
        assert [p.sum() for p in found.variables] == pytest.approx([1] * energies.ndim)
        assert np.isfinite(found.log_z)
        if not seed % 2:
            assert_marginals(found, factors, energies)


def test_approximations_on_a_weakly_coupled_grid_are_close_and_say_what_they_are():
    unary = np.random.default_rng(0).normal(size=(5, 5, 3))
    graph = ln.FactorGraph.grid(unary, ln.Potts(0.5))
    exact, loopy = graph.marginals(), graph.marginals(memory=100)
    assert (exact.method, loopy.method) == ("junction_tree", "loopy")
    assert (loopy.exact, loopy.converged) == (False, True)
    assert not graph.marginals(method="loopy", max_sweeps=2).converged
    np.testing.assert_allclose(loopy.variables, exact.variables, atol=0.005)
    assert loopy.log_z == pytest.approx(exact.log_z, abs=0.05)
    assert graph.map(memory=100).energy == pytest.approx(graph.map().energy)
    with pytest.warns(UserWarning, match="approximate"):
        samples = graph.sample(2000, random_state=0, memory=100)
    np.testing.assert_allclose(np.eye(3)[samples].mean(axis=0), exact.variables, atol=0.05)
    with pytest.warns(UserWarning, match="approximate"):
        np.testing.assert_array_equal(graph.decide(memory=100), loopy.variables.argmax(axis=-1))


def test_hard_constraints_round_loops_are_neither_called_infeasible_nor_converged():
    unary = np.random.default_rng(0).random((60, 60, 3))
    found = ln.FactorGraph.grid(unary, ln.Potts(np.inf)).marginals(method="loopy")
    np.testing.assert_allclose(found.variables.sum(axis=-1), 1)
    assert not found.converged
    assert found.log_z < truth.log_z(unary.sum(axis=(0, 1))) + 1


@settings(max_examples=60)
@given(seed=seeds)
def test_huge_penalties_and_offsets_give_no_false_proof(seed):
    rng = np.random.default_rng(seed)
    unary, table = rng.random((3, 3, 3)), 2 * rng.normal(size=(3, 3))
    table[~np.eye(3, dtype=bool) & (rng.random((3, 3)) < 0.5)] = 1e18
    graph = ln.FactorGraph.grid(unary + rng.choice([0, 1e9]), table)
    found, least = graph.map(method="trws"), graph.map(method="exact").energy
    assert found.lower_bound <= least + 1e-3
    assert not found.exact or found.energy <= least + 1e-3


def test_a_huge_table_keeps_the_small_terms_and_heavy_damping_is_not_convergence():
    graph = ln.FactorGraph([2, 2])
    graph.add_factor([0], [0, math.log(3)])
    graph.add_factor([0, 1], -1e17 * np.eye(2))
    found = pickle.loads(pickle.dumps(graph.marginals()))
    np.testing.assert_allclose(found.factor(1), np.diag([0.75, 0.25]))
    grid = ln.FactorGraph.grid(np.random.default_rng(0).random((3, 3, 2)), ln.Potts(1))
    assert not grid.marginals(method="loopy", damping=1 - 1e-7).converged


def test_a_frustrated_loop_is_not_called_optimal():
    graph = ln.FactorGraph([2] * 3)
    graph.add_factors([(0, 1), (1, 2), (2, 0)], ln.Potts(-1))
    found = graph.map(method="trws")
    assert (found.energy, found.lower_bound, found.exact) == (-2, -3, False)
    assert graph.map().exact


def test_the_decision_has_the_least_expected_loss():
    rng = np.random.default_rng(0)
    factors = [(scope, rng.normal(size=(3, 3))) for scope in [(0, 1), (1, 2), (2, 0)]]
    graph, costs = ln.FactorGraph([3] * 3), rng.exponential(size=(3, 4))
    graph.add_factors(*zip(*factors, strict=True))
    p = truth.marginal(truth.joint_energies([3] * 3, factors), range(3))

    def risk(labels, costs):
        return sum(p[y] * costs[y, labels].sum() for y in np.ndindex(3, 3, 3))

    for loss, matrix in ("hamming", 1 - np.eye(3)), (costs, costs):
        options = itertools.product(range(matrix.shape[1]), repeat=3)
        assert tuple(graph.decide(loss)) == min(options, key=lambda labels: risk(labels, matrix))


def test_a_grid_is_its_pixels_and_then_its_edges():
    rng = np.random.default_rng(0)
    unary, table = rng.normal(size=(2, 3, 2)), rng.normal(size=(2, 2))
    across, down = rng.random((2, 2)), rng.random((1, 3))
    factors = [([3 * r + c], unary[r, c]) for r, c in np.ndindex(2, 3)]
    factors += [([3 * r + c, 3 * r + c + 1], across[r, c] * table) for r, c in np.ndindex(2, 2)]
    factors += [([c, c + 3], down[0, c] * table) for c in range(3)]
    energies = truth.joint_energies([2] * 6, factors, {5: 1})
    graph = ln.FactorGraph.grid(unary, table, (across, down))
    unary[:] = 0  # the graph has its own copy
    for evidence in {5: 1}, {(1, 2): 1}, [[-1, -1, -1], [-1, -1, 1]]:
        found = graph.marginals(evidence)
        assert found.variables[0, 1] == pytest.approx(truth.marginal(energies, [1]))
        assert found.factor(11) == pytest.approx(truth.marginal(energies, [1, 4]))
        assert graph.energy(graph.map(evidence).labels) == pytest.approx(energies.min())
    assert graph.map().labels.shape == graph.decide().shape == graph.sample(4).shape[1:] == (2, 3)


def test_the_best_labeling_is_not_the_marginals_peaks():
    graph = ln.FactorGraph([2, 2])
    graph.add_factor((0, 1), [[np.inf, -math.log(3)], [-math.log(2), -math.log(2)]])
    assert graph.map().labels.tolist() == [0, 1]
    assert graph.decide().tolist() == [1, 1]
    with pytest.raises(ValueError, match="evidence is impossible"):
        graph.marginals({0: 0, 1: 0})


def test_a_long_chain_of_large_energies():
    n, graph = 100_000, ln.FactorGraph([2] * 100_000)
    graph.add_factors(np.column_stack([range(n - 1), range(1, n)]), [[1e4, 3e4], [3e4, 1e4]])
    graph.add_factor([n - 1], [0, math.log(3)])
    found = graph.marginals()
    np.testing.assert_allclose(found.variables, np.tile([0.75, 0.25], (n, 1)))
    assert found.log_z == pytest.approx(math.log(4 / 3) - 1e4 * (n - 1), abs=1e-4)
    assert not graph.map().labels.any()
    assert (np.ptp(graph.sample(3, random_state=0), axis=1) == 0).all()


@pytest.mark.parametrize("n_states", [[], [1], [3], [2, 3]])
@pytest.mark.parametrize("method", ["auto", "junction_tree", "approximate"])
def test_a_graph_without_factors_is_uniform(n_states, method):
    graph, approximate = ln.FactorGraph(n_states), method == "approximate"
    found = graph.marginals(method="loopy" if approximate else method)
    assert found.log_z == pytest.approx(math.log(math.prod(n_states)))
    assert [p.tolist() for p in found.variables] == [[1 / k] * k for k in n_states]
    assert graph.map(method="trws" if approximate else method).energy == 0
    for n in 0, 2:
        samples = graph.sample(n, method="gibbs" if approximate else method)
        assert samples.shape == (n, len(n_states))
    assert graph.decide().shape == (len(n_states),)


@pytest.mark.parametrize(("side", "need"), [(30, "about"), (300, "more than")])
def test_exact_inference_on_a_wide_graph_is_refused_with_the_memory(side, need):
    graph = ln.FactorGraph.grid(np.zeros((side, side, 2)), ln.Potts(1))
    with pytest.raises(ValueError, match=rf"would need {need} [\d.]+ [GTPE]B of memory"):
        graph.marginals(method="exact")


def test_evidence_makes_a_wide_graph_narrow():
    graph, labels = ln.FactorGraph.grid(np.zeros((40, 40, 3)), ln.Potts(1)), np.zeros((40, 40), int)
    labels[::4] = -1
    assert graph.marginals(labels).exact


def test_a_result_stays_true_when_the_graph_grows():
    graph = ln.FactorGraph([2, 2])
    before = graph.add_factor((0, 1), np.zeros((2, 2))), graph.marginals()
    graph.add_factor([0], [0, np.inf])
    assert before[1].factor(before[0]).tolist() == [[0.25, 0.25]] * 2
    assert graph.marginals().factor(0).tolist() == [[0.5, 0.5], [0, 0]]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g: g.add_factor((0, 3), np.zeros((2, 2))), "out of range"),
        (lambda g: g.add_factor((-1, 0), np.zeros((3, 2))), "out of range"),
        (lambda g: g.add_factor((1, 1), np.zeros((2, 2))), "variable 1 twice"),
        (lambda g: g.add_factor((0, 2), np.zeros((3, 2))), r"shape \(2, 3\)"),
        (lambda g: g.add_factor((0,), [0, np.nan]), r"nan at \(1,\)"),
        (lambda g: g.add_factor((0,), [-np.inf, 0]), "-inf at"),
        (lambda g: g.add_factor((0,), ["a", "b"]), "real numbers"),
        (lambda g: g.add_factor((0.5,), [0, 0]), "integers"),
        (lambda g: g.add_factor((0, 2), ln.Potts(1)), r"have \(2, 3\)"),
        (lambda g: g.add_factor((0, 1), ln.Spring((2, 2))), "4 states each"),
        (lambda g: g.add_factors([(0, 1), (0, 2)], np.zeros((2, 2))), "one shape"),
        (lambda g: g.add_factors([(0, 1)], ln.Potts(1), weights=[-1]), "not negative"),
        (lambda g: g.energy([0, 2, 0]), "state 2 for variable 1"),
        (lambda g: g.energy([0, 0]), "shape"),
        (lambda g: g.map({3: 0}), "variable 3"),
        (lambda g: g.map({0: 2}), "state 2 for variable 0"),
        (lambda g: g.map(method="loopy"), "method must be one of"),
        (lambda g: g.map(method="graph_cut"), "binary"),
        (lambda g: g.marginals(damping=1), "damping"),
        (lambda g: g.decide(np.eye(2)), "a row for each state"),
        (lambda g: g.sample(10**12), "24 TB"),
        (lambda g: ln.FactorGraph([2, 0]), "at least 1"),
        (lambda g: ln.FactorGraph([10**12]), "8 TB"),
        (lambda g: ln.FactorGraph.grid(np.zeros((2, 2))), r"\(H, W, K\)"),
        (lambda g: ln.FactorGraph.grid(np.zeros((2, 3, 2)), np.eye(2), (1, 1)), "horizontal"),
        (lambda g: ln.FactorGraph.grid(np.zeros((2, 2, 2)), np.eye(2)).map(method="tree"), "loop"),
        (lambda g: ln.TruncatedLinear(-1, 1), "weight"),
        (lambda g: ln.Potts(np.nan), "weight"),
        (lambda g: ln.Potts(-1e308), "weight"),
        (lambda g: ln.Spring((2, 2), (1, 2, 3)), "offset"),
        (lambda g: ln.Spring((2, 2), cyclic=[False, True]), "cyclic"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(mistake, message):
    graph = ln.FactorGraph([2, 2, 3])
    with pytest.raises(ValueError, match=message):
        mistake(graph)
    assert graph.n_factors == 0
