"""CRPS, the energy score and `evaluate`, against closed forms and quadrature."""

from dataclasses import replace

import numpy as np
import oracles
import pandas as pd
import pytest
from builders import as_estimator, blank_member, quick, random_member, sinh_spline
from scipy import integrate, special, stats

from lightnson._graphs.graph import GraphNode, fixed_structure
from lightnson._inference.prior import Prior
from lightnson._outputs.maps import Bound, OutputMap

# What the engines aim for by default, in standard deviations: 1e-3, and √(2 / 16,384).
EXACT, PARTICLES = 1e-3, 0.011
RHO = 0.8
REST = np.sqrt(1 - RHO**2)
ALONE = [GraphNode((), (0,))]


def rows(n):
    return np.zeros((n, 2))


def independent(d, **options):
    """Standard normal outputs, which the exact engine answers."""
    member = blank_member(fixed_structure("independent", d), kernel="gaussian", n_kernels=1)
    return as_estimator([member], **options)


def correlated(**options):
    """Two standard normal outputs with correlation RHO, which need particles."""
    frames = [np.eye(1), np.array([[1, 0], [-RHO / REST, 1 / REST]])]
    member = blank_member(fixed_structure("chain", 2), frames, kernel="gaussian", n_kernels=1)
    return as_estimator([member], **options)


def with_names(model, names):
    model._adopt(replace(model._model, outputs=replace(model._model.outputs, names=names)))
    return model


def mean_distance(mean, std):
    """E|Z| for a normal Z."""
    return stats.foldnorm(np.abs(mean) / std, scale=std).mean()


def normal_crps(y, mean=0.0, std=1.0):
    u = (y - mean) / std
    return std * (u * (2 * stats.norm.cdf(u) - 1) + 2 * stats.norm.pdf(u) - 1 / np.sqrt(np.pi))


def mean_norm(mean, covariance):
    """E‖Z‖ for a normal Z in the plane: a quarter of E|u·Z| integrated round the circle."""
    angles = np.linspace(0, 2 * np.pi, 200, endpoint=False)
    u = np.column_stack([np.cos(angles), np.sin(angles)])
    return np.pi / 2 * mean_distance(u @ mean, np.sqrt(((u @ covariance) * u).sum(axis=1))).mean()


def plane_energy_score(y, covariance):
    return mean_norm(y, covariance) - mean_norm(np.zeros(2), 2 * covariance) / 2


Y = np.array([[0.0, 0.0], [0.7, -1.5], [-2.5, -2.0], [40.0, -1e6]])
COVARIANCE = np.array([[1, RHO], [RHO, 1]])


def test_crps_of_a_normal_on_both_engines(backend):
    exact = independent(2, backend=backend).posterior(rows(4))
    particles = correlated(backend=backend).posterior(rows(4))
    assert (exact.method, particles.method) == ("exact", "particles")
    np.testing.assert_allclose(exact.crps(Y), normal_crps(Y), rtol=0, atol=EXACT / 100)
    np.testing.assert_allclose(particles.crps(Y), normal_crps(Y), rtol=0, atol=PARTICLES / 10)


def test_exact_crps_finds_narrow_kernels_that_lie_far_apart():
    weights = np.array([0.3, 0.02, 0.38, 0.3])
    centres = np.array([-30.0, -7.0, 0.0, 11.0])
    widths = np.array([0.01, 0.01, 2.0, 0.05])
    member = blank_member(ALONE, kernel="gaussian", n_kernels=4)
    bias, (node,) = member.weights["head.bias"], member.layout.rows
    bias[node.logit] = np.log(weights)
    bias[node.centre[0]] = centres
    bias[node.log_bandwidth[0]] = np.log(widths)
    y = np.array([-50, -30.005, -12, 0.3, 11, 20])
    p = as_estimator([member]).posterior(rows(len(y)))
    to_y = mean_distance(y[:, None] - centres, widths) @ weights
    between = mean_distance(centres[:, None] - centres, np.hypot(widths[:, None], widths))
    truth = to_y - weights @ between @ weights / 2
    np.testing.assert_allclose(p.crps(y)[:, 0], truth, rtol=EXACT / 10)


def test_exact_crps_under_a_bound_and_a_skew(kernel):
    bent = OutputMap(
        1.0, 2.0, (Bound(-1.0, 1.5, 1e-6),), sinh_spline(-1.0, 1.0, -1.0, 4.0, 0.8, 0.7)
    )
    model = as_estimator([blank_member(ALONE, kernel=kernel, n_kernels=1)], maps=[bent])
    y = np.array([-3.0, -1.0, -0.9, 2.0, 30.0])

    def pinball(level, value):
        error = bent.inverse(family.ppf(level)) - value
        return 2 * error * ((error > 0) - level)

    family = oracles.KERNELS[kernel]
    truth = integrate.tanhsinh(pinball, 0, 1, args=(y,), minlevel=9, maxlevel=9).integral
    np.testing.assert_allclose(model.posterior(rows(5)).crps(y)[:, 0], truth, rtol=EXACT / 10)


@pytest.mark.parametrize("d", [2, 3, 10])
def test_energy_score_of_independent_normals(d, backend):
    y = np.random.default_rng(0).normal(size=(3, d)) * [[0], [1], [3]]
    at_centre = stats.chi(d).mean()
    to_y = at_centre * special.hyp1f1(-0.5, d / 2, -(y**2).sum(axis=1) / 2)
    found = independent(d, backend=backend).posterior(rows(3)).energy_score(y)
    np.testing.assert_allclose(found, to_y - at_centre / np.sqrt(2), rtol=0, atol=PARTICLES / 2)


@pytest.mark.parametrize("scale", [None, [0.5, 4.0], {"y1": 4.0, "y0": 0.5}], ids=str)
def test_energy_score_of_correlated_normals(scale):
    divisor = np.array([0.5, 4.0] if scale else [1.0, 1.0])
    covariance = COVARIANCE / np.outer(divisor, divisor)
    truth = [plane_energy_score(y / divisor, covariance) for y in Y[:3]]
    found = correlated().posterior(rows(3)).energy_score(Y[:3], scale=scale)
    np.testing.assert_allclose(found, truth, rtol=0, atol=PARTICLES / 2 / divisor.min())


@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_scores_follow_extreme_units(unit):
    plain = correlated().posterior(rows(4))
    p = correlated(maps=[OutputMap(0.0, unit)] * 2).posterior(rows(4))
    np.testing.assert_allclose(p.energy_score(Y * unit) / unit, plain.energy_score(Y))
    np.testing.assert_allclose(p.crps(Y * unit) / unit, plain.crps(Y))


@pytest.mark.parametrize("given", [0, 1], ids=["parent", "child"])
def test_scores_after_conditioning(given, backend):
    y = Y[:3]
    p = correlated(backend=backend).posterior(rows(3)).condition({given: y[:, given]})
    truth = normal_crps(y[:, 1 - given], RHO * y[:, given], REST)
    np.testing.assert_array_equal(p.crps(y)[:, given], 0)
    np.testing.assert_allclose(p.crps(y)[:, 1 - given], truth, rtol=0, atol=PARTICLES * REST)
    np.testing.assert_allclose(p.energy_score(y), truth, rtol=0, atol=PARTICLES * REST)


def test_evidence_reweighs_the_members_in_both_scores():
    """Two members of unit normals, about (0, 0) and (2, 2)."""
    members = [independent(2)._model.members[0] for _ in range(2)]
    for node in members[1].layout.rows:
        members[1].weights["head.bias"][node.centre[0]] = 2
    p = as_estimator(members).posterior(rows(1)).condition({0: 1.5})
    centres = np.array([0.0, 2.0])
    weights = special.softmax(stats.norm.logpdf(1.5, centres))
    between = mean_distance(centres[:, None] - centres, np.sqrt(2))
    truth = weights @ mean_distance(centres - 0.4, 1) - weights @ between @ weights / 2
    assert p.crps([1.5, 0.4])[0, 1] == pytest.approx(truth, abs=PARTICLES)
    assert p.energy_score([1.5, 0.4])[0] == pytest.approx(truth, abs=PARTICLES)


@pytest.mark.parametrize("build", [correlated, lambda: independent(2)], ids=["particles", "exact"])
def test_gaps_marginals_frames_and_dicts(build):
    p = with_names(build(), ["a", "b"]).posterior(rows(3))
    y = np.array([[0.5, np.nan], [np.nan, np.nan], [-1.0, 2.0]])
    crps = p.crps(y)
    energy = p.energy_score(y)
    np.testing.assert_allclose(crps, normal_crps(y), atol=PARTICLES / 10, equal_nan=True)
    assert energy[0] == pytest.approx(normal_crps(0.5), abs=PARTICLES / 2)
    assert np.isnan(energy).tolist() == [False, True, False]
    by_name = {"b": y[:, 1], "a": y[:, 0]}
    for same in by_name, pd.DataFrame(by_name | {"other": 1.0}):
        np.testing.assert_array_equal(p.crps(same), crps)
        np.testing.assert_array_equal(p.energy_score(same), energy)
    assert np.isnan(p.crps({"a": 0.0})[:, 1]).all()
    np.testing.assert_allclose(p.marginal(["b", "a"]).crps(y[:, ::-1]), crps[:, ::-1])
    np.testing.assert_allclose(p.marginal("b").energy_score(y[:, 1], scale=2), crps[:, 1] / 2)
    np.testing.assert_allclose(
        p.energy_score(y, scale=pd.Series({"b": 2.0, "a": 1.0})), p.energy_score(y, scale=[1, 2])
    )
    np.testing.assert_allclose(p[2].energy_score(y[2]), energy[2:], rtol=1e-12)
    assert (p[:0].crps(y[:0]).shape, p[:0].energy_score(y[:0]).shape) == ((0, 2), (0,))


@pytest.mark.parametrize(
    "scale", [2.0, [1, 0], [1, -1], [1, np.nan], [1, np.inf], [1, 2, 3], np.ones((3, 2)), {0: 1}]
)
def test_a_bad_scale_is_refused(scale):
    with pytest.raises(ValueError, match="scale"):
        correlated().posterior(rows(3)).energy_score(Y[:3], scale=scale)


@pytest.mark.parametrize("rho", [0, RHO], ids=["exact", "particles"])
def test_evaluate_matches_closed_forms(rho, backend):
    model = correlated(backend=backend) if rho else independent(2, backend=backend)
    covariance = np.array([[1, rho], [rho, 1]])
    # At level 0.8 an interval ends at 1.28, and the box at 1.62, or 1.49 with the correlation.
    y = np.array([[0, 0.5], [1.4, -1], [-2, 0.1], [1.4, np.nan], [-1, np.nan], [np.nan, np.nan]])
    report = with_names(model, ["a", "b"]).evaluate(rows(6), y, level=0.8)
    log_prob = [*stats.multivariate_normal(cov=covariance).logpdf(y[:3])]
    log_prob += [*stats.norm.logpdf(y[3:5, 0])]
    energy = [*(plane_energy_score(row, covariance) for row in y[:3]), *normal_crps(y[3:5, 0])]

    def by_name(values):
        return pytest.approx(dict(zip("ab", values, strict=True)), abs=PARTICLES if rho else EXACT)

    assert report == {
        "log_prob": pytest.approx(np.mean(log_prob)),
        "energy_score": pytest.approx(np.mean(energy), abs=PARTICLES / 2),
        "joint_coverage": 3 / 5,
        "rmse": by_name(np.sqrt(np.nanmean(y**2, axis=0))),
        "crps": by_name(np.nanmean(normal_crps(y), axis=0)),
        "coverage": {"a": 2 / 5, "b": 1.0},
        "width": by_name([2 * stats.norm.ppf(0.9)] * 2),
    }


def test_evaluate_agrees_with_the_posterior_and_draws_each_row_once(monkeypatch):
    model = as_estimator([random_member(seed, "student_t", "full", 3) for seed in (1, 2)])
    x = np.random.default_rng(0).normal(size=(20, 2))
    p = model.posterior(x)
    y = p.sample(1, random_state=0)[0]
    lower, upper = p.interval(0.6, joint=True)
    in_box = ((lower <= y) & (y <= upper)).all(axis=1)
    expected = [model.score(x, y), p.energy_score(y).mean(), in_box.mean(), *p.crps(y).mean(axis=0)]
    drawn = []
    joint = Prior.joint

    def counting(*arguments):
        z, weights = joint(*arguments)
        drawn.append(z.shape[1])
        return z, weights

    monkeypatch.setattr(Prior, "joint", counting)
    report = model.evaluate(x, y, level=0.6)
    assert sum(drawn) == len(x)
    found = [report[name] for name in ("log_prob", "energy_score", "joint_coverage")]
    np.testing.assert_allclose([*found, *report["crps"].values()], expected)


def test_evaluate_of_one_output_without_inputs():
    y = np.random.default_rng(0).normal(size=400)
    report = quick().fit(None, y[:300]).evaluate(None, y[300:])
    assert report["energy_score"] == report["crps"][0]
    assert report["joint_coverage"] == report["coverage"][0]
    assert report["crps"][0] == pytest.approx(normal_crps(y[300:]).mean(), rel=0.05)


def test_evaluate_with_an_absent_output_or_bad_arguments():
    model = correlated()
    report = model.evaluate(rows(1), [[1.0, np.nan]])
    assert all(np.isnan(report[name][1]) for name in ("rmse", "crps", "coverage", "width"))
    with pytest.raises(ValueError, match="level must be"):
        model.evaluate(rows(4), Y, level=90)
    with pytest.raises(ValueError, match="no rows with values"):
        model.evaluate(rows(4), Y * np.nan)
    with pytest.raises(ValueError, match="X has 3 rows"):
        model.evaluate(rows(3), Y)
    with pytest.raises(ValueError, match="not fitted"):
        quick().evaluate(rows(4), Y)
