"""The protocol's operations, on random graphs, for every backend, kernel and bandwidth form."""

import itertools
import platform
import re
from functools import partial

import numba
import numpy as np
import oracles
import pytest
from builders import N_INPUTS, as_estimator, random_member, random_spline, seeds, sinh_spline
from hypothesis import given, settings
from scipy import stats

from lightnson._graphs.graph import GraphNode
from lightnson._outputs.maps import OutputMap
from lightnson.backends import get_backend
from lightnson.backends.cpu import conditional
from lightnson.backends.curves import Curves
from lightnson.backends.protocol import Noise
from lightnson.nn._layers import Masks, dropout_pool
from lightnson.nn._optimizer import FlatAdamW


def inputs(seed, n):
    return np.random.default_rng(seed + 1).uniform(-2, 2, (n, N_INPUTS))


def differentiate(ops, member, batch, dropout=None):
    """Return the batch's log density and gradients, on the host."""
    out = {name: ops.to_device(np.full_like(w, np.nan)) for name, w in member.weights.items()}
    value = member.on(ops).gradient(ops, tuple(map(ops.to_device, batch)), out, dropout)
    value, *gradients = ops.to_host([value, *out.values()])
    return value, dict(zip(out, gradients, strict=True))


def local_parameters(posterior, factor, row):
    mixture = posterior.local_mixture(factor.outputs[0])
    return mixture.weights[row], mixture.centers[row], mixture.bandwidths[row]


@given(seed=seeds)
def test_density_is_each_nodes_joint_over_its_parents_marginal(seed, backend, kernel, form):
    member = random_member(seed, kernel, form)
    posterior = as_estimator([member], backend=backend).posterior(inputs(seed, 3))
    y, expected = 2 * np.random.default_rng(seed).normal(size=(35, 3, 4)), 0
    for factor in member.structure:
        w, mu, b = local_parameters(posterior, factor, 2)
        values, p = y[:, 2, [*factor.parents, *factor.outputs]], len(factor.parents)
        assert not np.triu(b, 1).any()
        assert form == "full" or not b[:, p:, :p].any()
        assert form != "diagonal" or not np.tril(b, -1).any()
        expected += oracles.mixture_log_prob(kernel, w, mu, b, values)
        expected -= oracles.mixture_log_prob(kernel, w, mu[:, :p], b[:, :p, :p], values[:, :p])
    np.testing.assert_allclose(posterior.log_prob(y)[:, 2], expected, rtol=1e-10)
    np.testing.assert_allclose(posterior.log_prob(y[0])[2], expected[0], rtol=1e-10)


@settings(max_examples=4)
@given(seed=seeds)
def test_density_integrates_to_one(seed, backend, kernel, form):
    member, ops = random_member(seed, kernel, form, n_outputs=2), get_backend(backend)
    layout, theta = member.layout, member.theta(ops, inputs(seed, 1))
    first, second = (output for factor in member.structure for output in factor.outputs)
    _, centres, widths = ops.condition(layout, theta, np.zeros((2, 1, 1)), first)
    outer, outer_mass = oracles.line_rule(centres, widths, order=4)
    y = np.zeros((2, 1, len(outer)))
    y[first] = outer
    _, centres, widths = ops.condition(layout, theta, y, second)
    rules = [
        oracles.line_rule(centres[:, 0, i], widths[:, 0, i], order=4) for i in range(len(outer))
    ]
    y = np.zeros((2, 1, sum(len(nodes) for nodes, _ in rules)))
    y[first] = np.repeat(outer, [len(nodes) for nodes, _ in rules])
    y[second] = np.concatenate([nodes for nodes, _ in rules])
    mass = np.concatenate([a * inner for a, (_, inner) in zip(outer_mass, rules, strict=True)])
    assert np.exp(ops.log_prob(layout, theta, y).sum(axis=0)[0]) @ mass == pytest.approx(
        1, abs=1e-5
    )


@settings(max_examples=6)
@given(seed=seeds)
def test_gradients_down_to_the_first_layer_match_differences(seed, backend, kernel, form):
    member, ops, rng = (
        random_member(seed, kernel, form),
        get_backend(backend),
        np.random.default_rng(seed),
    )
    batch = inputs(seed, 5), rng.normal(size=(4, 5)), rng.uniform(0, 0.4, 5)
    masks, cpu = dropout_pool(0.3, 25, "float64", rng), get_backend("cpu")
    _, found = differentiate(ops, member, batch, Masks(ops.to_device(masks)))
    unused = {name: g.copy() for name, g in found.items()}
    for name, array in member.weights.items():
        chosen = [np.unravel_index(i, array.shape) for i in rng.permutation(array.size)[:30]]
        numeric = oracles.central_differences(
            lambda: member.gradient(cpu, batch, unused, Masks(masks)), array, chosen
        )
        oracles.assert_gradient([found[name][i] for i in chosen], numeric)


def test_clamped_bandwidths_have_no_gradient_and_a_finite_density(backend):
    member, ops = random_member(0, "student_t", "full", n_kernels=2), get_backend(backend)
    clamped = member.layout.mask("log_bandwidth", "log_scale")
    member.weights["head.bias"][clamped] = -200
    theta = member.theta(ops, inputs(0, 3))
    value, gradient = ops.log_prob_grad(member.layout, theta, np.ones((4, 3)), np.ones(3))
    assert np.isfinite(value).all()
    assert not gradient.bias[clamped].any()


def test_samples_follow_the_density(backend, kernel, form):
    structure = [GraphNode((), (2,)), GraphNode((2,), (0, 3)), GraphNode((0, 2), (1,))]
    member, ops = (
        random_member(1, kernel, form, structure=structure, n_kernels=3),
        get_backend("numpy"),
    )
    x = inputs(1, 2)
    samples = as_estimator([member], backend=backend).posterior(x).sample(10_000, random_state=0)
    y = np.ascontiguousarray(samples.T)
    # Under the right density, the chain of conditional CDFs gives independent uniform numbers.
    levels = []
    for output in range(4):
        log_weights, centres, widths = ops.condition(member.layout, member.theta(ops, x), y, output)
        cdf = oracles.KERNELS[kernel].cdf((y[output] - centres) / widths)
        levels += list((np.exp(log_weights) * cdf).sum(axis=0))
    assert min(stats.kstest(row, "uniform").pvalue for row in levels) > 1e-4
    assert np.abs(np.corrcoef(levels) - np.eye(8)).max() < 0.04


@pytest.mark.parametrize("n_points", [1, 37])
@given(seed=seeds)
def test_conditionals_multiply_to_the_density(seed, n_points, backend, kernel, form):
    member, ops = random_member(seed, kernel, form), get_backend(backend)
    layout, theta = member.layout, member.theta(ops, inputs(seed, 3))
    y = np.random.default_rng(seed).normal(size=(4, 3, n_points))
    terms = np.empty_like(y)
    ops.sample(layout, theta, y.copy(), Noise(y, y), range(len(layout.nodes)), terms)
    probes = np.random.default_rng(seed).normal(size=(4, 3, 2))
    masses = ops.cdf(layout, theta, y, probes)
    for output in range(4):
        log_weights, centres, widths = ops.condition(layout, theta, y, output)
        below = oracles.KERNELS[kernel].cdf((probes[output, :, 1:] - centres) / widths)
        np.testing.assert_allclose(
            masses[output, :, 1], (np.exp(log_weights) * below).sum(axis=0), atol=1e-10
        )
        kernels = oracles.KERNELS[kernel].logpdf((y[output] - centres) / widths) - np.log(widths)
        np.testing.assert_allclose(
            terms[output], np.logaddexp.reduce(log_weights + kernels), atol=1e-10
        )
    np.testing.assert_allclose(terms.sum(axis=0), ops.log_prob(layout, theta, y).sum(axis=0))


@pytest.mark.parametrize("n_points", [1, 37])
@given(seed=seeds)
def test_backends_fill_the_same_values_from_the_same_noise(seed, n_points, compiled, kernel, form):
    member, rng = random_member(seed, kernel, form), np.random.default_rng(seed)
    y = np.where(rng.random((4, 3, n_points)) < 0.6, np.nan, 0.5)
    noise = Noise(rng.random((4, 1, n_points)), rng.normal(size=(4, 1, n_points)))
    results = []
    for ops in map(get_backend, [compiled, "numpy"]):
        results.append((y.copy(), np.full_like(y, np.nan)))
        theta, nodes = member.theta(ops, inputs(seed, 3)), range(len(member.structure))
        ops.sample(member.layout, theta, results[-1][0], noise, nodes, results[-1][1])
    np.testing.assert_allclose(*results, atol=1e-10, equal_nan=False)
    assert (results[0][0][~np.isnan(y)] == 0.5).all()


@pytest.mark.parametrize("distance", [1, 40, 1e6])
@settings(max_examples=6)
@given(seed=seeds)
def test_float32_matches_float64_into_the_far_tails(seed, distance, backend, kernel, form):
    x, y = inputs(seed, 4), np.random.default_rng(seed).normal(size=(4, 4))
    y[np.arange(4), np.arange(4)] = distance
    single, double = (
        as_estimator([random_member(seed, kernel, form, dtype=dtype)], backend=backend).log_prob(
            x, y
        )
        for dtype in ("float32", "float64")
    )
    np.testing.assert_allclose(single, double, rtol=1e-4, equal_nan=False)


def test_tiles_and_threads_give_the_reference_gradient():
    chain = [GraphNode((j - 1,) if j else (), (j,)) for j in range(120)]
    member = random_member(0, "student_t", "full", structure=chain, n_kernels=20)
    rng = np.random.default_rng(0)
    batch = inputs(0, 100), rng.normal(size=(120, 100)), rng.random(100)
    results = []
    for ops in get_backend("numpy"), get_backend("cpu", 1), get_backend("cpu", 3):
        gradients = {name: np.empty_like(w) for name, w in member.weights.items()}
        value = member.gradient(ops, batch, gradients)
        results.append(np.concatenate([[value], *(g.ravel() for g in gradients.values())]))
    np.testing.assert_allclose(results[1], results[0], rtol=1e-9, atol=1e-9)
    np.testing.assert_array_equal(results[2], results[1])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-12)])
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 0, 3), (0, 4, 2), (13, 400, 33), (6, 7, 64)])
def test_products_match_numpy_in_every_orientation(shape, dtype, tolerance, backend):
    (m, k, n), rng, ops = shape, np.random.default_rng(0), get_backend(backend)
    a, b, start = (rng.normal(size=size).astype(dtype) for size in [(m, k), (k, n), (m, n)])
    place = ops.to_device

    def both(left, right, total, ops):
        ops.product(left, right, total, add=True)
        return [ops.product(left, right)]

    for factors in itertools.product([a, np.asfortranarray(a)], [b, np.asfortranarray(b)]):
        left, right = (place(f) if f.flags.c_contiguous else place(f.T).T for f in factors)
        for recorded in False, True:
            total = place(start.copy())
            work = partial(both, left, right, total)
            (plain,) = ops.record(work, [total])(1) if recorded else work(ops)
            plain, added = ops.to_host([plain, total])
            np.testing.assert_allclose(plain, a @ b, atol=tolerance)
            np.testing.assert_allclose(added, start + a @ b, atol=tolerance)


@pytest.mark.parametrize("n_points", [3, 77])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float64", 1e-10)])
def test_unmap_undoes_each_outputs_map(n_points, dtype, tolerance, backend):
    rng = np.random.default_rng(0)
    maps = [
        OutputMap(1e6, 2.0),
        OutputMap(-3.0, 0.5, spline=sinh_spline(-0.5, 0.1, -0.5, 6.0, 1.5, 1.2)),
        OutputMap(0.0, 4.0, spline=random_spline(rng)),
        OutputMap(0.0, 1.0, spline=random_spline(rng)),
    ]
    z = 4 * rng.normal(size=(4, 2, n_points)).astype(dtype)
    ops = get_backend(backend)
    (y,) = ops.to_host([ops.unmap(Curves([each.curve for each in maps]), ops.to_device(z))])
    found = [each.forward(y[:, j])[0] for j, each in enumerate(maps)]
    np.testing.assert_allclose(found, z, rtol=tolerance, atol=tolerance)


def test_update_is_adamw_with_clipping_and_averaging(backend):
    rng = np.random.default_rng(0)
    start = {"a": rng.normal(size=45), "b": rng.normal(size=(2, 3))}
    ops = get_backend(backend)
    optimizer = FlatAdamW(ops, start, {"a": (1.0, 0.1), "b": (0.5, 0.0)}, 5.0, 2)
    rates, decays = np.repeat([[0.01, 0.005], [0.1, 0.0]], [45, 6], axis=1)
    values = average = np.concatenate([start["a"], start["b"].ravel()])
    first = second = 0
    for t in range(1, 15):
        gradient = rng.normal(size=51) * rng.choice([0.1, 3])
        for name, part in optimizer.named(ops.to_device(gradient)).items():
            optimizer.gradients[name][:] = part
        assert ops.to_host([optimizer.step(0.01)])[0] == pytest.approx(gradient @ gradient)
        gradient *= min(1, 5 / np.linalg.norm(gradient))
        first, second = 0.9 * first + 0.1 * gradient, 0.99 * second + 0.01 * gradient**2
        direction = first / (1 - 0.9**t) / (np.sqrt(second / (1 - 0.99**t)) + 1e-8)
        values = values * (1 - rates * decays) + rates * direction
        average = average + max(0.5, 9 / (9 + t)) * (values - average)
    optimizer.gradients["a"][7] = np.nan
    found = ops.to_host([optimizer.step(0.01), optimizer.weights["a"], optimizer.average])
    assert np.isnan(found[0])
    np.testing.assert_allclose(found[1], values[:45], rtol=1e-12)
    np.testing.assert_allclose(found[2], average, rtol=1e-12)


def test_the_density_kernel_is_made_of_vector_instructions():
    member = random_member(0, "gaussian", "full", dtype="float32")
    as_estimator([member], backend="cpu").log_prob(inputs(0, 2), np.zeros((2, 4)))
    signature = next(s for s in conditional.visit.signatures if s[3].dtype == numba.float32)
    fresh = numba.njit(signature, error_model="numpy")(conditional.visit.py_func)
    assembly = fresh.inspect_asm(signature)
    x86 = platform.machine().lower() in ("x86_64", "amd64")
    patterns = (
        (r"(mul|fn?m\w+)ps\b", r"(mul|fn?m\w+)ss\b") if x86 else (r"fm\w+.*\.4s", r"fmul\s+s\d")
    )
    vector, scalar = (len(re.findall(pattern, assembly)) for pattern in patterns)
    assert vector > 200
    assert vector > 10 * scalar
    assert not re.search(r"\b_?expf?\b", assembly)
    # The atomic one is LLVM's own choice for Numba's reference counts.
    assert not re.search(r"llvm\.x86\.(?!atomic)", fresh.inspect_llvm(signature))
