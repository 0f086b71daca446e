import numpy as np
import oracles
import pytest
from builders import seeds
from hypothesis import assume, given, settings
from scipy import special, stats

import lightnson as ln
from lightnson.backends.families import FAMILIES


def draw(seed, d, form="general", given=()):
    """Random parameters. Every form but "general" is block-triangular for the given dimensions."""
    rng = np.random.default_rng(seed)
    n = rng.integers(1, 4)
    first = np.isin(np.arange(d), given)
    allowed = {
        "general": np.ones((d, d)),
        "full": ~np.outer(first, ~first),
        "block": np.equal.outer(first, first),
        "diagonal": np.eye(d),
    }[form]
    diagonal = rng.uniform(0.8, 1.6, (n, 1, d)) * rng.choice([-1, 1], (n, 1, d)) * np.eye(d)
    bandwidths = (diagonal + rng.uniform(-0.25, 0.25, (n, d, d))) * allowed
    return [rng.dirichlet(np.full(n, 3)), rng.normal(size=(n, d)), bandwidths], rng.normal(size=d)


def test_families_match_scipy(kernel):
    family, truth = FAMILIES[kernel], oracles.KERNELS[kernel]
    u, p = np.linspace(-30, 30, 240), special.expit(np.linspace(-20, 20, 200))
    np.testing.assert_allclose(family.log_density(u), truth.logpdf(u), rtol=1e-12)
    np.testing.assert_allclose(family.cdf(u), truth.cdf(u), atol=1e-14)
    np.testing.assert_allclose(family.quantile(p), truth.ppf(p), rtol=1e-7)
    assert family.variance == pytest.approx(truth.var())
    assert stats.kstest(family.draw(np.random.default_rng(0), (50_000,)), truth.cdf).pvalue > 1e-3


@given(seed=seeds)
def test_density_matches_the_definition(seed, backend, kernel):
    parameters, _ = draw(seed, 3)
    y = 3 * np.random.default_rng(seed).normal(size=(5, 9, 3))
    found = ln.KernelMixture(*parameters, kernel=kernel, backend=backend).log_prob(y)
    np.testing.assert_allclose(found, oracles.mixture_log_prob(kernel, *parameters, y), rtol=1e-12)


@given(seed=seeds)
def test_gaussians_match_scipy_and_condition_for_any_bandwidth(seed, backend):
    (weights, centers, bandwidths), y = draw(seed, 4)
    mixture = ln.KernelMixture(weights, centers, bandwidths, backend=backend)
    parts = [(c, b @ b.T) for c, b in zip(centers, bandwidths, strict=True)]
    joint = weights @ [stats.multivariate_normal(*part).pdf(y) for part in parts]
    assert mixture.log_prob(y) == pytest.approx(np.log(joint), rel=1e-12)

    indices = [3, 1]
    found = mixture.condition(indices, y[indices])
    evidence = [
        stats.multivariate_normal(m[indices], c[np.ix_(indices, indices)]) for m, c in parts
    ]
    expected = weights * [part.pdf(y[indices]) for part in evidence]
    np.testing.assert_allclose(found.weights, expected / expected.sum(), rtol=1e-10)
    for part, centre, b in zip(parts, found.centers, found.bandwidths, strict=True):
        mean, covariance = oracles.gaussian_condition(*part, indices, y[indices])
        np.testing.assert_allclose(centre, mean, atol=1e-12)
        np.testing.assert_allclose(b @ b.T, covariance, atol=1e-12)


def test_conditioning_keeps_a_variance_that_the_covariance_would_lose(backend):
    turn = np.array([[0.6, 0.8], [-0.8, 0.6]])
    mixture = ln.KernelMixture([1], [[0, 0]], [[[1, 0], [1, 1e-10]] @ turn], backend=backend)
    assert abs(mixture.condition([0], [0.5]).bandwidths.item()) == pytest.approx(1e-10, rel=1e-5)


@settings(max_examples=3)
@given(seed=seeds)
def test_joint_and_conditional_integrate_to_one(seed, backend, kernel, form):
    (weights, centers, b), y = draw(seed, 2, form, [0])
    mixture = ln.KernelMixture(weights, centers, b, kernel=kernel, backend=backend)
    conditional = mixture.condition([0], y[:1])
    nodes, mass = oracles.line_rule(conditional.centers, conditional.bandwidths)
    assert np.exp(conditional.log_prob(nodes[:, None])) @ mass == pytest.approx(1, abs=1e-5)

    firsts, outer = oracles.line_rule(centers[:, 0], b[:, 0, 0], order=4)
    heavy = oracles.mixture_log_prob(
        "student_t", weights, centers[:, :1], b[:, :1, :1], firsts[:, None]
    )
    points, masses, counts = [], [], outer * np.exp(heavy) > 1e-9
    for first, share in zip(firsts[counts], outer[counts], strict=True):
        ridge = centers[:, 1] + b[:, 1, 0] / b[:, 0, 0] * (first - centers[:, 0])
        nodes, mass = oracles.line_rule(ridge, b[:, 1, 1], order=5)
        points.append(np.column_stack([0 * nodes + first, nodes]))
        masses.append(share * mass)
    total = np.exp(mixture.log_prob(np.vstack(points))) @ np.concatenate(masses)
    assert total == pytest.approx(1, abs=1e-5)


@given(seed=seeds)
def test_conditional_times_marginal_is_joint(seed, backend, kernel, form):
    indices, rest = [2, 0], [1, 3]
    (weights, centers, b), y = draw(seed, 4, form, indices)
    mixture = ln.KernelMixture(weights, centers, b, kernel=kernel, backend=backend)
    marginal = oracles.mixture_log_prob(
        kernel, weights, centers[:, indices], b[:, indices][..., indices], y[indices]
    )
    conditional = mixture.condition(indices, y[indices]).log_prob(y[rest])
    joint = oracles.mixture_log_prob(kernel, weights, centers, b, y)
    assert conditional + marginal == pytest.approx(joint, rel=1e-11)


def away_from_kinks(centers, bandwidths, y):
    return np.abs(np.linalg.solve(bandwidths, (y - centers)[..., None])).min() > 1e-4


@given(seed=seeds)
def test_gradient_matches_differences(seed, backend, kernel):
    parameters, y = draw(seed, 2)
    assume(away_from_kinks(*parameters[1:], y))
    found = ln.KernelMixture(*parameters, kernel=kernel, backend=backend).log_prob_grad(y)
    for analytic, array in zip(found, parameters, strict=True):
        numeric = oracles.central_differences(
            lambda: oracles.mixture_log_prob(kernel, *parameters, y), array
        )
        oracles.assert_gradient(analytic, numeric)


@settings(max_examples=4)
@given(seed=seeds)
def test_gradient_through_conditioning_matches_differences(seed, backend, kernel, form):
    general = kernel == "gaussian" and form == "full"
    (weights, centers, b), y = draw(seed, 3, "general" if general else form, [1])
    assume(away_from_kinks(centers, b, y))

    def conditional():
        width = np.linalg.norm(b[:, 1:2], axis=-1, keepdims=True) if general else b[:, 1:2, 1:2]
        marginal = oracles.mixture_log_prob(kernel, weights, centers[:, 1:2], width, y[1:2])
        return oracles.mixture_log_prob(kernel, weights, centers, b, y) - marginal

    mixture = ln.KernelMixture(weights, centers, b, kernel=kernel, backend=backend)
    for analytic, array in zip(
        mixture.log_prob_grad(y, given=[1]), (weights, centers, b), strict=True
    ):
        oracles.assert_gradient(analytic, oracles.central_differences(conditional, array))


def test_a_zero_weight_has_its_kernel_density_as_gradient(backend):
    mixture = ln.KernelMixture([1, 0], [[0], [1]], [[[1]], [[1]]], backend=backend)
    expected = [1, stats.norm.pdf(0.3, 1) / stats.norm.pdf(0.3)]
    np.testing.assert_allclose(mixture.log_prob_grad([0.3]).weights, expected)


def test_far_from_the_kernels_float32_keeps_their_shares(backend):
    centers, b = np.float32([[0, 0], [1, 1]]), np.float32([np.eye(2)] * 2)
    gradient = ln.KernelMixture([0.5, 0.5], centers, b, backend=backend).log_prob_grad([1e4, 0])
    np.testing.assert_allclose(gradient.weights, [0, 2], rtol=1e-6)


def test_samples_follow_the_density(kernel):
    (weights, centers, b), _ = draw(2, 2, "full", [0])
    samples = ln.KernelMixture(weights, centers, b, kernel=kernel).sample(40_000, random_state=0)
    truth = oracles.KERNELS[kernel]
    first = (samples[:, :1] - centers[:, 0]) / b[:, 0, 0]
    given_first = weights * truth.pdf(first) / np.abs(b[:, 0, 0])
    second = (samples[:, 1:] - centers[:, 1] - b[:, 1, 0] * first) / np.abs(b[:, 1, 1])
    assert len(weights) > 1
    assert stats.kstest(truth.cdf(first * np.sign(b[:, 0, 0])) @ weights, "uniform").pvalue > 1e-3
    levels = (given_first * truth.cdf(second)).sum(axis=1) / given_first.sum(axis=1)
    assert stats.kstest(levels, "uniform").pvalue > 1e-3


@pytest.mark.parametrize("distance", [1, 40, 1e4, 1e6])
@given(seed=seeds)
def test_float32_matches_float64_into_the_far_tails(seed, distance, backend, kernel):
    parameters, y = draw(seed, 3, "block", [0])
    parameters, y = [a.astype(np.float32) for a in parameters], (distance * y).astype(np.float32)
    single, double = (
        ln.KernelMixture(*(a.astype(dtype) for a in parameters), kernel=kernel, backend=backend)
        for dtype in (np.float32, np.float64)
    )
    assert single.log_prob(y).dtype == np.float32
    assert single.log_prob(y) == pytest.approx(double.log_prob(y), rel=1e-5)
    far, expected = (m.condition([0], y[:1]).log_prob([0.1, 0.2]) for m in (single, double))
    assert far == pytest.approx(expected, rel=1e-4)


def test_batches_broadcast(backend):
    rng = np.random.default_rng(0)
    centers, y = rng.normal(size=(5, 3, 2)), rng.normal(size=(7, 5, 2))
    weights, b = np.array([0.2, 0.3, 0.5]), np.tile([[1, 0], [0.5, 1]], (3, 1, 1))
    batch = ln.KernelMixture(weights, centers, b, backend=backend)
    one = ln.KernelMixture(weights, centers[4], b, backend=backend)
    np.testing.assert_allclose(batch.log_prob(y)[:, 4], one.log_prob(y[:, 4]))
    for whole, part in zip(
        batch.log_prob_grad(y, given=[0]), one.log_prob_grad(y[6, 4], given=[0]), strict=True
    ):
        np.testing.assert_allclose(whole[6, 4], part, atol=1e-14)
    assert batch.condition([1], y[..., 1:]).centers.shape == (7, 5, 3, 1)
    assert batch.log_prob(y[:0]).shape == (0, 5)
    means = batch.sample(20_000, random_state=0).mean(axis=0)
    np.testing.assert_allclose(means, weights @ centers, atol=0.05)


GOOD = {"weights": [1.0], "centers": [[0.0, 0.0]], "bandwidths": [[[1.0, 0.5], [0.2, 1.0]]]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weights": [-1.0]}, "must not be negative"),
        ({"weights": [0.5, 0.5]}, "shapes must be"),
        ({"centers": [[0.0, np.nan]]}, "centers must be finite"),
        ({"centers": [["a", "b"]]}, "real numbers"),
        ({"bandwidths": [np.ones((2, 2))]}, "singular"),
        ({"kernel": "box"}, "kernel must be one of"),
        ({"backend": "tpu"}, "backend must be one of"),
    ],
)
def test_bad_parameters_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        ln.KernelMixture(**GOOD | change)


def test_bad_questions_are_named():
    mixture = ln.KernelMixture(**GOOD, kernel="laplace")
    with pytest.raises(ValueError, match="block-triangular"):
        mixture.condition([0], [1.0])
    with pytest.raises(ValueError, match="some, but not all"):
        mixture.condition([0, 1], [1.0, 2.0])
    with pytest.raises(ValueError, match=r"y must be \(\.\.\., 2\)"):
        mixture.log_prob([1.0])
