"""Random mixes of kinds on random graphs, against enumeration with quadrature."""

import itertools

import numpy as np
import oracles
import pytest
from builders import N_INPUTS, as_estimator, blank_member, random_member, seeds
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special

import lightnson as ln
from lightnson._graphs.graph import GraphNode
from lightnson._inference import moves
from lightnson._inference.components import Component, fill, random_noise
from lightnson._outputs.angle import AngleOutput
from lightnson._outputs.category import CategoryOutput
from lightnson._outputs.discrete import DiscreteOutput
from lightnson._outputs.lattice import Lattice
from lightnson._outputs.maps import OutputMap
from lightnson._outputs.point_mass import PointMassOutput
from lightnson._outputs.real import RealOutput
from lightnson._tables.labels import Labels
from lightnson.backends import get_backend


def pieces(*edges, masses=(), n=12):
    """A rule with n pieces between each pair of edges, and a weight of 1 on each mass."""
    cuts = np.concatenate([np.linspace(a, b, n + 1) for a, b in itertools.pairwise(edges)])
    points, weights = oracles.gauss_legendre(cuts, order=4)
    return np.append(points, masses), np.append(weights, np.ones(len(masses)))


def counted(*values):
    return np.array(values, float), np.ones(len(values))


COUNTING = Lattice(0.0, 1.0, 0, [])
# Each kind, with a rule that covers its values, and a range that ends between the rule's points.
KINDS = {
    "real": (RealOutput(OutputMap(1.0, 2.0)), oracles.sinh_rule(1, 2, 120, 6), (1, np.inf)),
    "bounded": (RealOutput(OutputMap(1.0, 2.0), low=0.0, high=4.0), pieces(0, 1, 4), (1, np.inf)),
    "count": (
        DiscreteOutput(
            OutputMap(2.0, 2.0),
            COUNTING,
            [],
            0,
            6,
            [-0.5, 0.5, 2.5, 5.5, 6.5],
            [-0.875, -0.375, 0.125, 2.375, 2.875],
            [],
        ),
        counted(*range(7)),
        (1.5, 4),
    ),
    "rating": (
        DiscreteOutput(
            OutputMap(1.0, 1.0),
            COUNTING,
            [0, 1, 5],
            0,
            2,
            [-0.5, 0.5, 1.5, 2.5],
            [-1.5, -0.5, 0.5, 1.5],
            [],
        ),
        counted(0, 1, 5),
        (-np.inf, 3),
    ),
    "point_mass": (
        PointMassOutput(OutputMap(1.0, 1.5), low=0.0, high=4.0, masses=[0.0, 2.0], gaps=[1.0, 0.5]),
        pieces(0, 2, 4, masses=(0, 2)),
        (0, 2),
    ),
    "category": (
        CategoryOutput(Labels([*"abc"], "text", False, [*"abc"]), [[0, 1, 0], [0, 0, 1]]),
        counted(0, 1, 2),
        None,
    ),
    "angle": (AngleOutput(0.0, 360.0, 0.0, 0.0, None), pieces(0, 360, n=24), None),
}
X = np.array([[0.3, -0.6]])


def mixes(size):
    return st.lists(st.sampled_from(list(KINDS)), min_size=size, max_size=size)


def mixed_member(seed, kinds, kernel, form="full", dtype="float64"):
    domains = [KINDS[kind][0].domain for kind in kinds]
    return random_member(seed, kernel, form, len(kinds), dtype, domains=domains)


def mixed_posterior(seed, kinds, kernel, backend, n_members=1):
    members = [mixed_member(seed + i, kinds, kernel) for i in range(n_members)]
    columns = [KINDS[kind][0] for kind in kinds]
    return as_estimator(members, backend=backend, columns=columns).posterior(X, tol=0.01)


def tabulated(posterior, kinds):
    return oracles.Grid(posterior.log_prob, [KINDS[kind][1] for kind in kinds])


@given(seed=seeds, kinds=mixes(2))
def test_sums_and_integrals_come_to_one(seed, kinds, backend, kernel):
    total = tabulated(mixed_posterior(seed, kinds, kernel, backend), kinds).total
    assert total == pytest.approx(1, abs=1e-2 if kernel == "laplace" else 1e-3)  # it has a kink


@pytest.mark.parametrize("kind", ["bounded", "count"])
def test_terms_are_scipys_masses_and_truncated_densities(kind, backend, kernel):
    column = KINDS[kind][0]
    member = blank_member(
        [GraphNode((), (0,))], domains=[column.domain], kernel=kernel, n_kernels=1
    )
    posterior = as_estimator([member], backend=backend, columns=[column]).posterior(X)
    law = oracles.KERNELS[kernel]
    if kind == "bounded":
        y = np.array([0, 0.7, 4])
        expected = law.pdf((y - 1) / 2) / 2 / (law.cdf(1.5) - law.cdf(-0.5))
    else:
        y = np.arange(7)
        edges = np.cumsum([0.5, 0.25, 0.25, 0.75, 0.75, 0.75]) - 0.875
        expected = np.diff([0, *law.cdf(edges), 1])
    np.testing.assert_allclose(np.exp(posterior.log_prob(y)), expected, rtol=1e-9)


@settings(max_examples=6)
@given(seed=seeds, kinds=mixes(4))
def test_gradients_match_differences(seed, kinds, backend, kernel, form):
    member, ops = mixed_member(seed, kinds, kernel, form), get_backend(backend)
    rng = np.random.default_rng(seed)
    columns = [KINDS[kind][0] for kind in kinds]
    z = np.array(
        [
            c.forward(rng.choice(KINDS[k][1][0][5 * (k == "real") :][:100], 5))[0]
            for c, k in zip(columns, kinds, strict=True)
        ]
    )
    limits = np.tile([[-np.inf], [np.inf]], (4, 1, 5))
    last = member.structure[-1].outputs[-1]
    if KINDS[kinds[last]][2]:
        z[last, :2] = np.nan
        limits[last, :, :2] = columns[last].ends(*np.array(KINDS[kinds[last]][2], float)[:, None])
    batch = rng.normal(size=(5, N_INPUTS)), np.vstack([z, limits.reshape(8, 5)]), rng.random(5)
    found = {name: ops.to_device(np.full_like(w, np.nan)) for name, w in member.weights.items()}
    member.on(ops).gradient(ops, tuple(map(ops.to_device, batch)), found)
    unused = {name: w.copy() for name, w in member.weights.items()}
    for name in "head.bias", "head.weight", "path":
        array = member.weights[name]
        chosen = [np.unravel_index(i, array.shape) for i in rng.permutation(array.size)[:40]]
        numeric = oracles.central_differences(
            lambda: member.gradient(get_backend("cpu"), batch, unused), array, chosen
        )
        (analytic,) = ops.to_host([found[name]])
        oracles.assert_gradient([analytic[i] for i in chosen], numeric)


@settings(max_examples=8)
@given(seed=seeds, kinds=mixes(2))
def test_samples_are_possible_values_and_follow_the_probabilities(seed, kinds, backend, kernel):
    posterior = mixed_posterior(seed, kinds, kernel, backend)
    grid = tabulated(posterior, kinds)
    draws = posterior.sample(10_000, random_state=0)[:, 0]
    assert np.isfinite(posterior.log_prob(draws)).all()
    for j, kind in enumerate(kinds):
        if kind in ("count", "rating", "category"):
            assert np.isin(draws[:, j], grid.axes[j]).all()
    limits = [180 if kind == "angle" else 2 if kind == "point_mass" else 1 for kind in kinds]
    for event in lambda y: y[..., 0] <= limits[0], lambda y: (y <= limits).all(axis=-1):
        assert event(draws).mean() == pytest.approx(grid.mass[event(grid.points)].sum(), abs=0.02)


@settings(max_examples=20)
@given(seed=seeds, kinds=mixes(3), as_range=st.booleans())
def test_conditionals_match_enumeration_with_quadrature(seed, kinds, as_range, kernel):
    posterior = mixed_posterior(seed, kinds, kernel, "cpu", n_members=2)
    grid = tabulated(posterior, kinds)
    values, weights = KINDS[kinds[2]][1]
    if as_range and KINDS[kinds[2]][2]:
        low, high = KINDS[kinds[2]][2]
        evidence, kept, unit = ln.Between(low, high), (low <= values) & (values <= high), 1
    else:
        place = np.random.default_rng(seed).choice(len(values), p=grid.marginal(2))
        evidence, kept, unit = values[place], values == values[place], weights[place]
    mass = grid.mass * kept
    assert np.exp(posterior.log_prob({2: evidence})) == pytest.approx(mass.sum() / unit, rel=0.03)
    informed = posterior.condition({2: evidence})
    limits = [180 if kind == "angle" else 2 if kind == "point_mass" else 1 for kind in kinds]

    def below(y):
        return y[..., :2] <= limits[:2]

    expected = np.tensordot(mass / mass.sum(), below(grid.points), 3)
    np.testing.assert_allclose(informed.expect(below)[0], expected, atol=0.02)
    if kinds[0] in ("category", "rating", "count"):
        chances = mass.sum(axis=(1, 2)) / mass.sum()
        np.testing.assert_allclose(informed.probabilities(0)[0], chances, atol=0.01)


@settings(max_examples=10)
@given(seed=seeds, kinds=mixes(3))
def test_every_move_keeps_the_posterior(seed, kinds):
    member, ops, rng = (
        mixed_member(seed, kinds, "logistic"),
        get_backend("cpu"),
        np.random.default_rng(0),
    )
    layout = member.layout
    root = member.structure[0].outputs[0]
    limits = np.tile([[-np.inf], [np.inf]], (3, 1, 1))
    if KINDS[kinds[root]][2]:
        limits[root] = KINDS[kinds[root]][0].ends(*np.array(KINDS[kinds[root]][2], float)[:, None])
    component = Component(layout, member.theta(ops, X), 1.0, limits)
    z = np.full((3, 1, 20_000), np.nan)
    fill(ops, component, z, random_noise(layout, z.shape, rng))
    moved, hidden = z.copy(), np.ones((3, 1), bool)
    chains = moves.Chains(ops, component, ~hidden, hidden)
    terms = chains.terms(moved)
    for _ in range(8):
        chains.sweep(moved, terms, rng)
        chains.leap(moved, terms, rng)
    assert (moved != z).mean() > 0.1
    for level in 0.2, 0.5, 0.8:
        cut = np.quantile(z, level, axis=2, keepdims=True)
        np.testing.assert_allclose((moved <= cut).mean(axis=2), (z <= cut).mean(axis=2), atol=0.02)


@pytest.mark.parametrize("kind", ["count", "bounded"])
@pytest.mark.parametrize("side", [-1, 1])
def test_cells_and_walls_forty_deviations_out_stay_finite_in_float32(kind, side, backend, kernel):
    column, ops = KINDS[kind][0], get_backend(backend)
    member = blank_member(
        [GraphNode((), (0,))], None, "float32", domains=[column.domain], kernel=kernel, n_kernels=1
    )
    member.weights["head.bias"][member.layout.mask("shift")] = 40 * side
    z = column.forward(np.array([[3.0]]))[0].astype(np.float32)
    theta = member.theta(ops, X)
    value, gradient = ops.log_prob_grad(member.layout, theta, z, np.ones(1, np.float32))
    law, u = oracles.KERNELS[kernel], z.item() - 40 * side
    half_widths = (-0.375, 0.375) if kind == "count" else (-1.5, 0.5)
    tails = law.logsf(np.sort(np.abs(u + np.array(half_widths))))
    mass = special.logsumexp(tails, b=[1, -1])
    assert value.item() == pytest.approx(
        mass if kind == "count" else law.logpdf(u) - mass, rel=1e-4, abs=1e-3
    )
    assert all(np.isfinite(part).all() for part in gradient)
    draws = as_estimator([member], backend=backend, columns=[column]).posterior(X).sample(100)
    assert column.possible(draws).all()


@pytest.mark.parametrize("side", [-1, 1])
def test_a_gaussian_far_beyond_a_wall_is_an_exponential_in_float32(side, compiled):
    ops, rate = get_backend(compiled), 2e4
    column = RealOutput(OutputMap(0.0, 1.0), low=min(0.0, -side), high=max(0.0, -side))
    member = blank_member(
        [GraphNode((), (0,))],
        None,
        "float32",
        domains=[column.domain],
        kernel="gaussian",
        n_kernels=1,
    )
    member.weights["head.bias"][member.layout.mask("shift")] = rate * side
    distances = np.linspace(0, 5, 11) / rate
    z = (-side * distances).astype(np.float32)[None, None]
    found = ops.log_prob(member.layout, member.theta(ops, X), z).ravel()
    np.testing.assert_allclose(found, np.log(rate) - rate * distances, atol=1e-4)


def test_draws_in_a_far_range_have_scipys_quantiles(backend, kernel):
    member = blank_member([GraphNode((), (0,))], kernel=kernel, n_kernels=1)
    posterior = as_estimator([member], backend=backend).posterior(X)
    law, levels = oracles.KERNELS[kernel], np.array([0.1, 0.5, 0.9])
    for low, high in (-1, 0.5), (0.1, np.inf), (20, 22):
        expected = law.isf(law.sf(low) - levels * (law.sf(low) - law.sf(high)))
        found = posterior.condition({0: ln.Between(low, high)}).quantile(levels).ravel()
        np.testing.assert_allclose(found, expected, atol=5e-4)


@given(seed=seeds, other=st.sampled_from(list(KINDS)))
def test_the_density_is_continuous_at_an_angles_seam(seed, other, backend):
    posterior = mixed_posterior(seed, ["angle", other], "student_t", backend)
    before, after = posterior.log_prob([[360 - 1e-7, 1], [1e-7, 1]])
    assert before == pytest.approx(after, abs=1e-6)


@settings(max_examples=10)
@given(seed=seeds, kinds=mixes(2))
def test_no_point_of_a_grid_is_denser_than_the_mode(seed, kinds):
    posterior = mixed_posterior(seed, kinds, "gaussian", "cpu")
    assert (
        posterior.log_prob(posterior.mode()) > tabulated(posterior, kinds).log_density.max() - 0.02
    )
