"""The queries, against quadrature of the density and against closed forms."""

from functools import partial

import numpy as np
import oracles
import pytest
from builders import as_estimator, blank_member, random_member, sinh_spline
from scipy import stats

from lightnson._graphs.graph import GraphNode, fixed_structure
from lightnson._inference.evidence import Evidence
from lightnson._outputs.maps import OutputMap

X = np.array([[0.3, -0.5]])
LEVELS = np.array([0.05, 0.25, 0.5, 0.75, 0.95])
PLAIN, SKEWED = (
    OutputMap(0.0, 1.0),
    OutputMap(1.0, 2.0, (), sinh_spline(-1.0, 1.0, -1.0, 4.0, 0.8, 0.7)),
)


def multimodal(seed, kernel, form, d):
    """A chain whose nodes have three modes, with bandwidths from 0.01 to 1."""
    member = random_member(seed, kernel, form, structure=fixed_structure("chain", d), n_kernels=3)
    member.weights["head.weight"] *= 0.2
    bias, rng = member.weights["head.bias"], np.random.default_rng(seed)
    for rows in member.layout.rows:
        bias[rows.log_scale], bias[rows.logit] = 0, np.log([0.15, 0.45, 0.4])
        bias[rows.centre] = [rng.permutation([-1.2, 0, 1.2]) for _ in rows.centre]
        bias[rows.log_bandwidth[-1]] = np.log([0.01, 1, 0.5])
    return member


def rule(members, output_map, j, probes):
    """A quadrature rule for output j, with edges at the probes and round each kernel."""
    edges = [output_map.inverse(np.sinh(np.linspace(-6, 6, 200))), np.linspace(-3, 3, 100), probes]
    for member in members:
        local = as_estimator([member]).posterior(X).local_mixture(j)
        steps = local.bandwidths[0, :, -1, -1, None] * [-16, -8, -4, -2, -1, 0, 1, 2, 4, 8, 16]
        edges.append(output_map.inverse(local.centers[0, :, -1, None] + steps).ravel())
    return oracles.gauss_legendre(np.concatenate(edges), 3)


def chain_marginals(members, weights, maps, given=None, probes=None):
    """Each output's marginal on a grid, by summing the chain's tabulated factors.

    Each factor is a ratio of the `log_prob` of leading outputs, which involves no integral.
    """
    d, given = len(maps), given or {}
    rules = [
        (np.array([given[j]]), np.ones(1))
        if j in given
        else rule(members, maps[j], j, [] if probes is None else probes[..., j].ravel())
        for j in range(d)
    ]
    masses = [0.0] * d
    for member, weight in zip(members, weights, strict=True):
        density = as_estimator([member], maps=maps).posterior(X).log_prob
        factors = []
        for j in range(d):
            above = rules[j - 1][0] if j else np.zeros(1)
            y = np.full((len(above), len(rules[j][0]), d), np.nan)
            y[..., :j] = above[:, None, None]
            before = density(y[:, 0])
            y[..., j] = rules[j][0]
            factors.append(
                np.exp(density(y.reshape(-1, d)).reshape(y.shape[:2]) - before[:, None])
                * rules[j][1]
            )
        down, up = [np.ones(1)], [np.ones(factors[-1].shape[1])]
        for forward, backward in zip(factors, factors[::-1], strict=True):
            down.append(down[-1] @ forward)
            up.append(backward @ up[-1])
        masses = [masses[j] + weight * down[j + 1] * up[d - 1 - j] for j in range(d)]
    return [(nodes, mass) for (nodes, _), mass in zip(rules, masses, strict=True)]


def assert_summaries(posterior, marginals_with, tolerance):
    """Compare with the marginals that a function gives, on a grid with edges at the probes."""
    mean, std = posterior.mean()[0], posterior.std()[0]
    probes = posterior.quantile(LEVELS)[:, 0] + np.reshape([-1, 1], (2, 1, 1)) * tolerance * std
    marginals = marginals_with(probes)
    for j, (nodes, mass) in enumerate(marginals):
        mass = mass / mass.sum()
        spread = np.sqrt(mass @ (nodes - mass @ nodes) ** 2)
        np.testing.assert_allclose(
            [mean[j], std[j]], [mass @ nodes, spread], atol=tolerance * spread
        )
        assert ((nodes < probes[0, :, j, None]) @ mass <= LEVELS).all()
        assert ((nodes <= probes[1, :, j, None]) @ mass >= LEVELS).all()
    return marginals


@pytest.mark.parametrize("d", [2, 3])
@pytest.mark.parametrize(
    ("form", "method", "tolerance"), [("block", "exact", 1e-3), ("full", "particles", 0.02)]
)
def test_summaries_match_quadrature(d, form, method, tolerance, kernel):
    members = [multimodal(1, kernel, form, d), multimodal(2, "gaussian", form, d)]
    maps = [PLAIN, SKEWED, PLAIN][:d]
    tol = None if method == "exact" else 0.012  # by default, errors are bounded only on average
    posterior = as_estimator(members, [0.7, 0.3], maps).posterior(X, tol=tol)
    assert posterior.method == method
    truth = partial(chain_marginals, members, [0.7, 0.3], maps, None)
    marginals = assert_summaries(posterior, truth, tolerance)
    edges = [PLAIN.inverse(np.float64(-3)), SKEWED.inverse(np.sinh(6 / 199)), 3.0][:d]
    cdf = [mass[nodes < edge].sum() for (nodes, mass), edge in zip(marginals, edges, strict=True)]
    np.testing.assert_allclose(posterior.marginal_cdf(edges)[0], cdf, atol=tolerance / 2)


@pytest.mark.parametrize("given", [{2: 0.8}, {1: 2.0}, {0: -0.5}, {0: 0.2, 2: -1.0}], ids=str)
@pytest.mark.parametrize("form", ["block", "full"])
def test_conditioning_matches_quadrature(given, form):
    members = [multimodal(1, "student_t", form, 3), multimodal(2, "gaussian", form, 3)]
    maps = [PLAIN, SKEWED, PLAIN]
    prior = as_estimator(members, [0.7, 0.3], maps).posterior(X)
    posterior, truth = prior.condition(given), partial(chain_marginals, members, [0.7, 0.3], maps)
    marginals = assert_summaries(posterior, partial(truth, given), 0.05)

    evidence = marginals[0][1].sum()
    assert prior.log_prob([given.get(j, np.nan) for j in range(3)]).item() == pytest.approx(
        np.log(evidence), abs=0.03
    )
    point = np.array([given.get(j, 0.5) for j in range(3)])
    assert posterior.log_prob(point).item() == pytest.approx(
        prior.log_prob(point).item() - np.log(evidence), abs=0.03
    )
    samples = posterior.sample(4000, random_state=0)[:, 0]
    for j, (nodes, mass) in enumerate(marginals):
        cdf = np.interp(samples[:, j], nodes, (np.cumsum(mass) - mass / 2) / evidence)
        assert (
            (samples[:, j] == given[j]).all()
            if j in given
            else stats.kstest(cdf, "uniform").statistic < 0.04
        )


@pytest.mark.parametrize("noise", [0.045, 0.001])
def test_evidence_on_a_tightly_coupled_child(noise, kernel):
    """The child follows ± its parent, so the evidence leaves two narrow modes."""
    member = blank_member(fixed_structure("chain", 2), kernel=kernel, n_kernels=2, slope_gain=0.0)
    bias, (parent, child) = member.weights["head.bias"], member.layout.rows
    bias[parent.centre], bias[parent.log_bandwidth] = [-0.7, 0.7], np.log([0.4, 0.8])
    bias[child.slope[1]], bias[child.log_bandwidth[1]] = [1, -1], np.log(noise)
    prior = as_estimator([member]).posterior(X)
    nodes = np.linspace(-4, 4, 400_001)
    mass = np.exp(prior.log_prob(np.column_stack([nodes, 0 * nodes + 0.9])))
    assert_summaries(prior.condition({1: 0.9}).marginal([0]), lambda _: [(nodes, mass)], 0.05)


def gaussian_model(covariance, mean, structure=None):
    """The Gaussian, as a complete graph or as one node."""
    white, d = np.linalg.inv(np.linalg.cholesky(covariance)), len(mean)
    structure = structure or fixed_structure("complete", d)
    frames = [white[: max(f.outputs) + 1, : max(f.outputs) + 1] for f in structure]
    member = blank_member(structure, frames, kernel="gaussian", n_kernels=1, tie_scales=False)
    return as_estimator([member], maps=[OutputMap(centre, 1.0) for centre in mean])


@pytest.mark.parametrize("graph", ["complete", "joint"])
@pytest.mark.parametrize("n_given", [0, 15])
def test_thirty_gaussian_outputs_match_the_closed_form(graph, n_given):
    rng = np.random.default_rng(0)
    root, mean = rng.normal(size=(30, 34)), rng.normal(size=30)
    full = stats.multivariate_normal(mean, root @ root.T)
    given = sorted(rng.permutation(30)[:n_given].tolist())
    rest, y = [j for j in range(30) if j not in given], full.rvs(random_state=1)
    truth = stats.multivariate_normal(*oracles.gaussian_condition(mean, full.cov, given, y[given]))
    model = gaussian_model(full.cov, mean, fixed_structure(graph, 30))
    posterior = model.posterior(X).condition({j: y[j] for j in given}).marginal(rest)

    std = np.sqrt(np.diag(truth.cov))
    close = {"rtol": 0, "atol": 0.05}
    np.testing.assert_allclose((posterior.mean()[0] - truth.mean) / std, 0, **close)
    np.testing.assert_allclose((posterior.mode()[0] - truth.mean) / std, 0, atol=1e-3)
    np.testing.assert_allclose(
        (posterior.covariance()[0] - truth.cov) / np.outer(std, std), 0, **close
    )
    quartiles = (posterior.quantile([0.25, 0.75])[:, 0] - truth.mean) / std
    np.testing.assert_allclose(quartiles.T, [stats.norm.ppf([0.25, 0.75])] * len(rest), **close)
    np.testing.assert_allclose(
        posterior.marginal_cdf(y[rest])[0], stats.norm.cdf(y[rest], truth.mean, std), atol=0.025
    )
    assert posterior.log_prob(y[rest]).item() == pytest.approx(truth.logpdf(y[rest]), abs=0.05)
    distance = 2 * (truth.logpdf(truth.mean) - truth.logpdf(y[rest]))
    assert posterior.credible_level(y[rest]).item() == pytest.approx(
        stats.chi2(len(rest)).cdf(distance), abs=0.025
    )
    lower, upper = posterior.interval(0.9, joint=True)
    draws = truth.rvs(40_000, random_state=2)
    assert ((draws > lower) & (draws < upper)).all(axis=1).mean() == pytest.approx(0.9, abs=0.02)


def test_evidence_along_a_long_chain_is_taken_in_step_by_step():
    """Heavy tails defeat both plain proposals here, which leaves sequential Monte Carlo."""
    d = 25
    member = blank_member(
        fixed_structure("chain", d), kernel="student_t", n_kernels=2, slope_gain=0.0
    )
    for rows in member.layout.rows:
        member.weights["head.bias"][rows.slope[-1]] = 0.9
        member.weights["head.bias"][rows.log_bandwidth[-1]] = np.log([0.15, 1.0])
    model = as_estimator([member])
    y = model.posterior(X).sample(1, random_state=0)[0, 0]
    given = {j: y[j] for j in range(0, d, 2)}
    marginals = chain_marginals([member], [1.0], [PLAIN] * d, given)
    posterior = model.posterior(X).condition(given)
    means = [mass @ nodes / mass.sum() for nodes, mass in marginals]
    assert (np.abs(posterior.mean()[0] - means) <= 0.05 * posterior.std()[0] + 1e-12).all()
    found = model.log_prob(X, [[given.get(j, np.nan) for j in range(d)]]).item()
    assert found == pytest.approx(np.log(marginals[0][1].sum()), abs=0.1)


@pytest.fixture(scope="module")
def two_outputs():
    """An ensemble of opposite graphs, and its density on a grid."""
    backwards = [GraphNode((), (1,)), GraphNode((1,), (0,))]
    members = [
        random_member(5, "logistic", "full", structure=fixed_structure("chain", 2), n_kernels=3),
        random_member(6, "gaussian", "full", structure=backwards, n_kernels=3),
    ]
    posterior = as_estimator(members, maps=[PLAIN, SKEWED]).posterior(X)
    rules = [oracles.sinh_rule(0, 2, 700, 4), oracles.sinh_rule(1, 2, 700, 6)]
    return posterior, oracles.Grid(posterior.log_prob, rules)


def test_joint_queries_match_quadrature(two_outputs):
    posterior, grid = two_outputs
    assert grid.total == pytest.approx(1, abs=1e-4)
    scale = np.outer(grid.std(), grid.std())
    np.testing.assert_allclose(
        posterior.covariance()[0] / scale, grid.covariance() / scale, atol=0.02
    )
    for point in [0.0, 0.0], [2.0, 4.0], [-3.0, 1.0]:
        denser = grid.mass[grid.log_density > posterior.log_prob(point)].sum()
        assert posterior.credible_level(point).item() == pytest.approx(denser, abs=0.01)
    lower, upper = posterior.interval(0.8, joint=True)
    inside = ((grid.points > lower) & (grid.points < upper)).all(axis=-1)
    assert grid.mass[inside].sum() == pytest.approx(0.8, abs=0.01)

    def event(y):
        return y[..., 0] > y[..., 1]

    assert posterior.expect(event).item() == pytest.approx(
        grid.mass[event(grid.points)].sum(), abs=0.01
    )


@pytest.mark.parametrize("axis", [0, 1])
def test_every_query_works_on_a_marginal(two_outputs, axis):
    posterior, grid = two_outputs
    marginal, nodes, mass = posterior.marginal([f"y{axis}"]), grid.axes[axis], grid.marginal(axis)
    density = mass / np.gradient(nodes)
    places = np.searchsorted(np.cumsum(mass), [0.1, 0.4, 0.9])
    np.testing.assert_allclose(marginal.log_prob(nodes[places]), np.log(density[places]), atol=0.01)
    assert np.interp(marginal.mode().item(), nodes, density) > 0.995 * density.max()
    denser = mass[density > density[places[0]]].sum()
    assert marginal.credible_level(nodes[places[0]]).item() == pytest.approx(denser, abs=0.06)
    assert marginal.sample(3).shape == (3, 1, 1)


def test_decisions_have_the_least_expected_loss(two_outputs):
    posterior, grid = two_outputs

    def pinball(y, candidate):
        return np.maximum(0.9 * (y - candidate), 0.1 * (candidate - y)).sum(axis=-1)

    def distance(y, candidate):
        return np.linalg.norm(y - candidate, axis=-1)

    for loss, truth in (
        ("squared", grid.mean()),
        ("absolute", grid.quantile(0.5)),
        (pinball, grid.quantile(0.9)),
    ):
        np.testing.assert_allclose(
            posterior.decide(loss)[0] / grid.std(), truth / grid.std(), atol=0.03
        )
    best = posterior.decide(distance)[0]
    risks = [
        (grid.mass * distance(grid.points, best + step)).sum()
        for step in 0.2 * np.array([[0, 0], [1, 0], [-1, 0], [0, 1], [0, -1]])
    ]
    assert np.argmin(risks) == 0


@pytest.mark.parametrize("d", [2, 3])
@pytest.mark.parametrize("seed", [1, 2])
def test_the_mode_is_at_least_as_dense_as_the_grid(seed, d, kernel, form):
    members = [multimodal(seed, kernel, form, d), multimodal(7, "gaussian", form, d)]
    posterior = as_estimator(members, maps=[PLAIN, SKEWED, PLAIN][:d]).posterior(X)
    mode = posterior.mode()
    axis = np.linspace(-5, 5, 301 if d == 2 else 41)
    coarse = np.stack(np.meshgrid(*[axis] * d), axis=-1).reshape(-1, d)
    points = np.vstack(
        [coarse, mode + coarse / 200, posterior.sample(50_000, random_state=0)[:, 0]]
    )
    assert posterior.log_prob(mode).item() > posterior.log_prob(points).max() - 1e-3


def test_the_mode_is_the_tall_peak_however_light():
    member = blank_member(fixed_structure("joint", 3), kernel="gaussian", n_kernels=2)
    bias, (rows,) = member.weights["head.bias"], member.layout.rows
    bias[rows.logit], bias[rows.centre], bias[rows.log_bandwidth] = (
        np.log([1, 1e-6]),
        [0, 3],
        np.log([1, 1e-3]),
    )
    np.testing.assert_allclose(as_estimator([member]).posterior(X).mode(), 3, atol=1e-4)


def test_the_exact_engine_resolves_a_narrow_gate(backend):
    member = blank_member(
        fixed_structure("chain", 2), kernel="gaussian", bandwidth_form="block", n_kernels=2
    )
    bias, rows = member.weights["head.bias"], member.layout.rows[1]
    bias[rows.centre], bias[rows.log_bandwidth[0]] = [[0.37, 0], [100, 0]], np.log([0.002, 1])
    parent = np.linspace(0.3, 0.44, 20_001)
    narrow, wide = stats.norm.pdf(parent, 0.37, 0.002), stats.norm.pdf(parent)
    share = np.trapezoid(wide * narrow / (narrow + wide), parent)
    mean = as_estimator([member], backend=backend).posterior(X).mean()[0, 1]
    assert mean == pytest.approx(100 * share, rel=1e-3)


def test_a_smaller_tol_gives_a_smaller_error(two_outputs):
    _, grid = two_outputs
    model = as_estimator(two_outputs[0]._query.model.members, maps=[PLAIN, SKEWED])
    errors = []
    for tol in 0.1, 0.01:
        means = np.vstack(
            [model.posterior(X, tol=tol, random_state=seed).mean() for seed in range(5)]
        )
        errors.append(np.abs((means - grid.mean()) / grid.std()).max())
        assert errors[-1] < tol
    assert errors[1] < errors[0] / 5


def scattered_evidence(n=12, d=7):
    """An ensemble, and rows with patterns of evidence that need each of the methods."""
    members = [random_member(seed, "student_t", "full", n_outputs=d) for seed in (1, 2)]
    for rows in members[0].layout.rows[1:]:
        members[0].weights["head.bias"][rows.log_bandwidth[-1]] -= 1.5
    x = np.random.default_rng(0).normal(size=(n, 2))
    y = as_estimator(members[:1]).posterior(x).sample(1, random_state=0)[0]
    y[0] += 40 * (np.arange(d) == members[0].structure[-1].outputs[0])
    hidden = np.random.default_rng(1).random(y.shape) < np.linspace(0.2, 0.8, n)[:, None]
    return members, x, np.where(hidden, np.nan, y)


@pytest.mark.filterwarnings("ignore:the importance weights are weak")
def test_a_row_under_evidence_has_the_same_answer_in_any_batch(monkeypatch):
    used = set()
    for name in "with_gaussian", "sequential", "moved":
        method = getattr(Evidence, name)
        monkeypatch.setattr(Evidence, name, lambda *a, f=method: used.add(f.__name__) or f(*a))
    members, x, known = scattered_evidence()
    posterior = as_estimator(members).posterior(x, tol=0.06).condition(known)
    for ask in lambda p: p.mean(), lambda p: p.quantile(0.2):
        np.testing.assert_allclose(ask(posterior), np.vstack([ask(p) for p in posterior]), 1e-9)
    assert len(used) == 3


@pytest.mark.filterwarnings("ignore:the importance weights are weak")
def test_evidence_gives_the_same_answers_on_the_device(gpu):
    members, x, known = scattered_evidence()
    found = []
    for backend in "cpu", gpu:
        model = as_estimator(members, maps=[PLAIN, SKEWED] * 3 + [PLAIN], backend=backend)
        p = model.posterior(x, tol=0.06).condition(known)
        y = np.nan_to_num(known)
        answers = p.mean(), p.std(), *p.interval(0.8, joint=True), p.crps(y), p.marginal_cdf(y)
        found.append(np.column_stack([*answers, p.covariance()[:, 0], p.energy_score(y)]))
    np.testing.assert_allclose(found[1], found[0], rtol=1e-6, atol=1e-6)


def test_particles_under_evidence_stay_on_the_device(stand_in):
    members, x, known = scattered_evidence()
    posterior = as_estimator(members, backend="gpu").posterior(x[1:]).condition(known[1:])
    stand_in.counts.clear()
    posterior.mean()
    one_cloud = 8 * known.shape[1] * posterior._query.engine.size
    assert stand_in.counts["downloaded bytes"] < one_cloud
