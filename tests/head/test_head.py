"""`Head`, with every kind of output, against quadrature, SciPy and finite differences."""

import functools
import itertools
import pickle

import numpy as np
import oracles
import pandas as pd
import pytest
from builders import seeds
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import lightnson as ln
from lightnson._base.checks import on_host


def between(*edges, masses=()):
    """A rule with many pieces between each pair of edges, and a weight of 1 on each mass."""
    cuts = np.concatenate([np.linspace(a, b, 41) for a, b in itertools.pairwise(edges)])
    points, weights = oracles.gauss_legendre(cuts, order=4)
    return np.append(points, masses), np.append(weights, np.ones(len(masses)))


def counted(*values):
    return np.array(values, float), np.ones(len(values))


# For each kind: what is declared, how its values come from a normal one, and a rule over them.
KINDS = {
    "real": ("real", None, lambda u: 5 + 2 * u, oracles.sinh_rule(5, 2, 401, 7)),
    "bounded": ("real", (0, 4), lambda u: 4 * stats.norm.cdf(u), between(0, 4)),
    "count": ("discrete", (0, 6), lambda u: np.clip(np.round(2 + u), 0, 6), counted(*range(7))),
    "rating": (
        "discrete",
        None,
        lambda u: np.take([0, 1, 5], np.digitize(u, [-0.5, 0.5])),
        counted(0, 1, 5),
    ),
    "masses": (
        "point_mass",
        (0, 4),
        lambda u: np.where(abs(u) < 0.2, 2, np.where(u < -1, 0, 4 * stats.norm.cdf(u))),
        between(0, 2, 4, masses=(0, 2)),
    ),
    "category": (
        "category",
        None,
        lambda u: np.take([7, 3, 5], np.digitize(u, [-0.5, 0.5])),
        counted(3, 5, 7),
    ),
    "angle": ("angle", (0, 360), lambda u: 80 * u % 360, between(0, 360)),
}
GRAPHS = st.sampled_from(["tree", "joint", "complete"])


def mixes(size):
    return st.tuples(*[st.sampled_from(list(KINDS))] * size)


def table(kinds, n=200):
    rng = np.random.default_rng(0)
    u = 0.6 * rng.normal(size=n) + 0.8 * rng.normal(size=(len(kinds), n))
    return np.column_stack([KINDS[kind][2](own) for kind, own in zip(kinds, u, strict=True)]) * 1.0


def head_of(kinds, **options):
    declared = {j: KINDS[kind][0] for j, kind in enumerate(kinds)}
    bounds = {j: KINDS[kind][1] for j, kind in enumerate(kinds) if KINDS[kind][1]}
    options = {"n_kernels": 3, "dtype": "float64"} | options
    return ln.Head(table(kinds), output_kinds=declared, bounds=bounds, **options)


@settings(max_examples=6)
@given(seed=seeds, kinds=mixes(2), graph=GRAPHS)
def test_any_theta_is_a_distribution(seed, kinds, graph, backend, kernel):
    head = head_of(kinds, graph=graph, kernel=kernel, backend=backend)
    theta = np.random.default_rng(seed).normal(0, 0.4, (1, head.n_parameters))
    grid = oracles.Grid(head.posterior(theta).log_prob, [KINDS[kind][3] for kind in kinds])
    assert grid.total == pytest.approx(1, abs=1e-2 if kernel == "laplace" else 1e-3)  # for its kink


@settings(max_examples=6)
@given(seed=seeds, kinds=mixes(3), graph=GRAPHS)
def test_the_gradient_matches_differences(seed, kinds, graph, backend, kernel, form):
    head = head_of(kinds, graph=graph, kernel=kernel, bandwidth_form=form, backend=backend)
    rng = np.random.default_rng(seed)
    y = rng.permutation(table(kinds))[:4]
    theta = rng.normal(0, 0.4, (4, head.n_parameters))
    value, gradient = head.value_and_grad(theta, y)
    np.testing.assert_allclose(value, head.posterior(theta).log_prob(y), rtol=1e-9)
    chosen = [np.unravel_index(i, theta.shape) for i in rng.permutation(theta.size)[:12]]
    numeric = oracles.central_differences(lambda: head.log_prob(theta, y).sum(), theta, chosen)
    oracles.assert_gradient([gradient[i] for i in chosen], numeric)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("size", [30, 1e8, 1e300])
def test_a_vast_theta_gives_no_nan(kind, size, kernel):
    kinds = kind, "real", kind
    head = head_of(kinds, graph="complete", kernel=kernel, dtype="float32")
    theta = np.random.default_rng(0).normal(0, size, (200, head.n_parameters))
    value, gradient = head.value_and_grad(theta, table(kinds))
    assert np.isfinite(value).all()
    assert not np.isnan(gradient).any()


def test_theta_zero_is_a_rough_fit_with_its_kernels_apart():
    law = stats.multivariate_normal([100, -3], [[400, 8], [8, 0.25]])
    y = law.rvs(2000, random_state=0)
    head = ln.Head(y)
    theta = np.zeros((2000, head.n_parameters))
    assert head.log_prob(theta, y).mean() == pytest.approx(-law.entropy(), abs=0.3)
    p = head.posterior(theta[:1])
    np.testing.assert_allclose((p.mean()[0] - law.mean) / [20, 0.5], 0, atol=0.3)
    root = head.graph.edges[0][0]
    assert np.diff(np.sort(p.local_mixture(root).centers.ravel())).min() > 0.1


def test_theta_zero_reaches_the_tail_beside_a_pile():
    rng = np.random.default_rng(0)
    y = rng.geometric(0.1, 3000) * (rng.random(3000) < 0.07)
    head = ln.Head(y)
    frequencies = np.bincount(y)[y] / 3000
    found = head.log_prob(np.zeros((3000, head.n_parameters)), y).mean()
    assert found > np.log(frequencies).mean() - 1


def test_an_output_with_gaps_comes_last_and_an_impossible_row_has_no_gradient():
    y = table(["real", "bounded"])
    y[::2, 0] = np.nan
    head = ln.Head(y, bounds={1: (0, 4)})
    y[1, 1] = 50
    value, gradient = head.value_and_grad(np.zeros((3, head.n_parameters)), y[:3])
    assert np.isfinite(value).tolist() == gradient.any(axis=1).tolist() == [True, False, True]


def test_one_gaussian_kernel_has_scipys_density():
    y = np.random.default_rng(0).normal(50, 7, 500)
    head = ln.Head(y, n_kernels=1, output_kinds="real", dtype="float64")
    theta = np.random.default_rng(1).normal(0, 0.5, (500, head.n_parameters))
    p = head.posterior(theta)
    assert head.n_parameters == 2
    truth = stats.norm(p.mean()[:, 0], p.std()[:, 0]).logpdf(y)
    np.testing.assert_allclose(head.log_prob(theta, y), truth, atol=1e-3)


def test_fixed_weights_and_bandwidths_are_left_out_of_theta():
    y = table(["real"])
    sizes = [
        ln.Head(y, n_kernels=5, learn_weights=weights, learn_bandwidths=bandwidths).n_parameters
        for weights, bandwidths in itertools.product([True, False], repeat=2)
    ]
    assert sizes == [17, 11, 12, 6]


def two_branches(n, seed):
    """y lies on one of two curves, and the second output follows the first."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (n, 1))
    branch = 1.5 + 0.5 * np.sin(2 * x[:, 0])
    first = rng.choice([-1, 1], n) * branch + 0.2 * rng.normal(size=n)
    centre = np.abs(first) + first * x[:, 0] / 2
    second = centre + 0.2 * rng.normal(size=n)
    mixed = (stats.norm.pdf(first, branch, 0.2) + stats.norm.pdf(first, -branch, 0.2)) / 2
    return x, np.column_stack([first, second]), np.log(mixed * stats.norm.pdf(second, centre, 0.2))


def trained(n_steps, backend):
    X, y, _ = two_branches(4000, 0)
    head = ln.Head(y, backend=backend)
    net = ln.nn.MLP(X.shape[1], (64, 64), head.n_parameters, backend=backend, random_state=0)
    optimizer = ln.nn.AdamW(net.weights, learning_rate=3e-3, backend=backend)
    for rows in np.random.default_rng(0).integers(len(X), size=(n_steps, 128)):
        theta, backward = net(X[rows])
        _, gradient = head.value_and_grad(theta, y[rows])
        optimizer.step(backward(-gradient / len(rows)))
    return head, net


def test_the_three_pieces_learn_two_branches():
    head, net = trained(2000, "cpu")
    X, y, truth = two_branches(2000, 1)
    theta, _ = net(X)
    assert head.log_prob(theta, y).mean() > truth.mean() - 0.3
    lower, upper = head.posterior(theta, tol=0.05).interval(0.9)
    np.testing.assert_allclose(((lower < y) & (y < upper)).mean(axis=0), 0.9, atol=0.04)


def test_every_backend_takes_the_same_first_steps(compiled):
    X, y, _ = two_branches(50, 1)
    pairs = trained(5, compiled), trained(5, "numpy")
    found, expected = (on_host(head.log_prob(net(X)[0], y)) for head, net in pairs)
    np.testing.assert_allclose(found, expected, atol=0.01)


def test_device_arrays_stay_on_the_device(stand_in):
    X, y, _ = two_branches(200, 1)
    head = ln.Head(y, backend="gpu")
    net = ln.nn.MLP(1, (8,), head.n_parameters, backend="gpu")
    optimizer = ln.nn.AdamW(net.weights)
    X, y = stand_in.asarray(X), stand_in.asarray(y)
    before = stand_in.counts["downloaded bytes"]
    theta, backward = net(X)
    value, gradient = head.value_and_grad(theta, y)
    optimizer.step(backward(-gradient))
    assert stand_in.counts["downloaded bytes"] - before < 100  # the checks' verdicts
    assert type(value) is type(gradient) is type(X)
    assert head.posterior(theta[:3]).mean().shape == (3, 2)
    for call in (
        lambda: ln.Head(y).log_prob(theta, y),
        lambda: ln.nn.MLP(1, (), 2)(X),
        lambda: ln.nn.AdamW(net.weights, backend="cpu"),
    ):
        with pytest.raises(ValueError, match="is on a GPU, but the backend is 'cpu'"):
            call()


@functools.cache
def named():
    y = pd.DataFrame(table(["real", "count", "category"]), columns=["size", "eggs", "kind"])
    y["kind"] = y["kind"].map({3: "a", 5: "b", 7: "c"})
    graph = ln.Graph([("kind", "eggs"), ("eggs", "last")], nodes={"last": ["size"]})
    head = ln.Head(y, graph=graph, n_kernels=3, dtype="float64")
    return head, np.random.default_rng(0).normal(0, 0.3, (5, head.n_parameters)), y[:5]


def test_a_posterior_answers_every_query_and_pickles():
    head, theta, y = named()
    head = pickle.loads(pickle.dumps(head))
    assert head.graph.nodes == {"last": ["size"]}
    p = pickle.loads(pickle.dumps(head.posterior(theta)))
    np.testing.assert_allclose(p.log_prob(y), named()[0].log_prob(theta, y))
    draws = p.sample(20_000, random_state=0)
    np.testing.assert_allclose(p.mean()[:, :2], draws.mean(axis=0)[:, :2], atol=0.1)
    np.testing.assert_allclose(
        p.probabilities("kind")[:, 0], (draws[..., 2] == 0).mean(0), atol=0.02
    )
    given = p[0].condition({"size": ln.Between(6, None)})
    kept = draws[draws[:, 0, 0] > 6, 0]
    assert given.mean()[0, 1] == pytest.approx(kept[:, 1].mean(), abs=0.1)
    assert (p.log_prob(p.mode()) >= p.log_prob(y)).all()
    assert set(p.to_frame(draws[0])["kind"]) <= {"a", "b", "c"}
    assert not p.extrapolated.any()
    assert p.local_mixture("last").centers.shape == (5, 3, 2)


def test_gaps_and_ranges_are_integrated_out():
    head, theta, y = named()
    p = head.posterior(theta)
    gappy = y.assign(size=np.nan)
    censored = ln.Between(y, y.assign(size=np.inf))
    for rows in gappy, censored:
        value, gradient = head.value_and_grad(theta, rows)
        np.testing.assert_allclose(value, p.log_prob(rows))
        chosen = list(np.ndindex(1, head.n_parameters))
        total = functools.partial(lambda rows: head.log_prob(theta, rows).sum(), rows)
        oracles.assert_gradient(gradient[0], oracles.central_differences(total, theta, chosen))
    no_kind = y.assign(kind=None)
    each = [head.log_prob(theta, y.assign(kind=kind)) for kind in "abc"]
    np.testing.assert_allclose(head.log_prob(theta, no_kind), np.logaddexp.reduce(each), atol=0.01)
    with pytest.raises(ValueError, match="no exact value of 'kind' in row 0"):
        head.value_and_grad(theta, no_kind)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t, y: (t[:, 1:], y), r"theta must have the shape \(n, \d+\), but has \(5, "),
        (lambda t, y: (t[0], y), "theta must have the shape"),
        (lambda t, y: (t[:4], y), "theta has 4 rows, but y has 5"),
        (lambda t, y: (t, np.zeros((5, 2))), r"y must have the shape \(5, 3\)"),
        (lambda t, y: (t, y[["size"]]), "y lacks the columns 'eggs', 'kind'"),
        (lambda t, y: (np.where(t == t[2, 1], np.nan, t), y), r"theta\[2, 1\] is nan"),
        (lambda t, y: (t - np.inf, y), "theta must be finite"),
        (lambda t, y: ((t, print), y), "theta must be an array of numbers"),
        (lambda t, y: (t, y.assign(size=np.inf)), "infinite in row 0"),
    ],
)
def test_bad_arrays_are_named(change, message):
    head, theta, y = named()
    for method in head.log_prob, head.value_and_grad:
        with pytest.raises(ValueError, match=message):
            method(*change(theta, y))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_kernels": 0}, "n_kernels"),
        ({"kernel": "box"}, "kernel"),
        ({"graph": "star"}, "graph"),
        ({"dtype": "int8"}, "dtype"),
        ({"bounds": {0: (9, 10)}}, "outside its bounds"),
        ({"backend": "tpu"}, "backend"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        ln.Head(table(["real"]), **options)
