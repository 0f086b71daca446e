"""Conformal sets, against the exact laws of ranks and closed forms."""

import pickle
from fractions import Fraction
from math import ceil

import numpy as np
import pandas as pd
import pytest
from builders import as_estimator, blank_member, quick, random_member, regression, rewrite
from scipy import stats

import lightnson as ln
from lightnson._graphs.graph import fixed_structure
from lightnson._outputs.maps import Bound, OutputMap
from lightnson._posterior import conformal


def normal(d=2, **options):
    """Standard normal outputs, whatever the inputs."""
    member = blank_member(fixed_structure("independent", d), kernel="gaussian", n_kernels=1)
    return as_estimator([member], **options)


def rows(n):
    return np.zeros((n, 2))


def draws(n, d=2, seed=0):
    return np.random.default_rng(seed).normal(size=(n, d))


def sets(p, y, level=0.9):
    """All three kinds of conformal answer."""
    marginal = p.interval(level, conformal=True)
    box = p.interval(level, joint=True, conformal=True)
    return np.column_stack([*marginal, *box, p.credible_level(y, conformal=True)])


def covered(p, y, level=0.9):
    """For each row: whether each interval, the box and the region hold it."""
    found = sets(p, y, level)
    lower, upper, low_corner, high_corner = np.split(found[:, :-1], 4, axis=1)
    in_box = ((low_corner <= y) & (y <= high_corner)).all(axis=1)
    return np.column_stack([(lower <= y) & (y <= upper), in_box, found[:, -1] <= level])


@pytest.fixture(scope="module")
def fitted():
    return quick(n_kernels=2).fit(*regression())


@pytest.fixture
def model(fitted):
    """A calibrated copy."""
    return pickle.loads(pickle.dumps(fitted)).conformalize(*regression(60, seed=1))


@pytest.mark.parametrize("d", [1, 2, 7])
@pytest.mark.parametrize(("n", "level"), [(9, "0.9"), (19, "0.9"), (60, "0.7"), (99, "0.07")])
def test_of_any_rows_just_the_promised_number_lie_in_the_sets_of_the_others(n, level, d):
    """Each is as likely as any other to be the new one, so this is the exact coverage."""
    every = 1000 * (draws(n + 1, d) + draws(n + 1, 1, seed=1) + np.arange(d))
    n_in_box = n_in_region = 0
    for i, own in enumerate(every):
        others = np.delete(every, i, axis=0)
        lower, upper = conformal.box(others, float(level))
        n_in_box += ((lower <= own) & (own <= upper)).all()
        n_in_region += conformal.levels(others[:, 0], own[0]) <= float(level)
    assert n_in_box == n_in_region == ceil((n + 1) * Fraction(level))


def test_the_mass_of_a_box_has_its_beta_law():
    law = stats.norm([3, 0, -1], [1, 5, 0.2])
    boxes = [conformal.box(law.rvs((49, 3), random_state=seed), 0.8) for seed in range(2000)]
    masses = np.diff(law.cdf(boxes), axis=1).prod(axis=(1, 2))
    assert stats.kstest(masses, stats.beta(40, 10).cdf).pvalue > 0.01


def test_boxes_are_nested():
    every = draws(200, 3).round(3) + np.array([2, 0, -1])  # some of them tie
    boxes = np.array([conformal.box(every, level) for level in np.arange(1, 200) / 200])
    assert (np.diff(boxes, axis=0) * [[-1], [1]] >= 0).all()


@pytest.mark.parametrize("error", [-2e-3, 2e-3])
def test_rounding_does_not_shut_out_rows_that_tie(error):
    every = np.clip(draws(99, 1), -0.5, 0.5)
    lower, upper = conformal.box(every, 0.9)
    assert ((lower <= every + error) & (every + error <= upper)).all()
    assert (conformal.levels(every[:, 0], every[:, 0] + error) <= 0.9).all()


def far_from_the_fit(n, seed):
    """The first output lies some 40 deviations off, and the second has Cauchy's tails."""
    x, y = regression(n, seed)
    return x, y + np.column_stack([np.full(n, 12), stats.cauchy.rvs(size=n, random_state=seed)])


@pytest.mark.parametrize("source", [regression, far_from_the_fit])
def test_coverage_over_200_calibrations(source, model):
    n_calibration = 39
    n_test = 20
    counts = []
    for seed in range(1, 201):
        x, y = source(n_calibration + n_test, seed)
        model.conformalize(x[n_test:], y[n_test:])
        counts.append(covered(model.posterior(x[:n_test]), y[:n_test]).sum(axis=0))
    print(source.__name__, np.mean(counts, axis=0) / n_test)  # noqa: T201 (for docs/judging.md)
    law = stats.betabinom(n_test, 36, 4)
    assert law.mean() == pytest.approx(0.9 * n_test)
    np.testing.assert_allclose(np.mean(counts, axis=0), law.mean(), atol=3 * law.std() / 200**0.5)


@pytest.mark.parametrize(("shift", "scale"), [(0, 1), (50, 1), (-5, 30), (0, 0.01)])
def test_without_inputs_to_follow_intervals_end_at_order_statistics(shift, scale, backend):
    y = shift + scale * draws(99)
    p = normal(backend=backend).conformalize(rows(99), y).posterior(rows(1))
    ordered = np.sort(y, axis=0)
    lower, upper = p.interval(0.9, conformal=True)
    np.testing.assert_allclose([lower[0], upper[0]], ordered[[4, 94]], rtol=2e-5, atol=2e-4)
    assert (lower <= ordered[4]).all()
    assert (upper >= ordered[94]).all()


def test_a_right_models_sets_are_its_own():
    p = normal().conformalize(rows(2000), draws(2000)).posterior(rows(3))
    y = np.array([[0.0, 0.0], [1.0, 0.5], [-2.0, 1.0]])
    found = sets(p, y)
    error = 3 * (0.25 / 2000) ** 0.5
    tail = (1 - 0.9**0.5) / 2
    tails = np.repeat([0.05, 0.95, tail, 1 - tail], 2)
    np.testing.assert_allclose(stats.norm.cdf(found[0, :-1]), tails, atol=error / 2)
    np.testing.assert_allclose(found[:, -1], stats.chi2(2).cdf((y**2).sum(axis=1)), atol=error)


def test_sets_follow_the_noise_of_each_row():
    rng = np.random.default_rng(0)
    x = rng.choice([0.0, 1.0], size=(2000, 1))
    noise = 0.1 + x
    y = noise * rng.normal(size=(2000, 1))
    model = quick().fit(x[:1000], y[:1000]).conformalize(x[1000:], y[1000:])
    p = model.posterior([[0.0], [1.0]])
    ends = stats.norm.ppf(0.95) * np.array([[0.1], [1.1]])
    np.testing.assert_allclose(p.interval(conformal=True), [-ends, ends], rtol=0.15)
    np.testing.assert_allclose(p.credible_level(ends, conformal=True), 0.9, atol=0.05)


def test_answers_do_not_depend_on_how_they_are_asked(backend, monkeypatch):
    members = [random_member(seed, "student_t", "full", 3) for seed in (1, 2)]
    x = draws(40)
    y = draws(40, 3, seed=1)
    model = as_estimator(members).conformalize(x[5:], y[5:])
    expected = sets(model.posterior(x[:5]), y[:5])
    rough = model.posterior(x[:5], tol=0.5, random_state=7)
    np.testing.assert_array_equal(sets(rough, y[:5]), expected)
    np.testing.assert_allclose(sets(rough[3], y[3]), expected[3:4], rtol=1e-12)
    monkeypatch.setattr(conformal, "_KNOTS_AT_ONCE", 200)
    model.backend = backend
    np.testing.assert_allclose(sets(model.posterior(x[:5]), y[:5]), expected, rtol=1e-9)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("bounds", [None, {0: (0, 1)}], ids=["free", "bounded"])
def test_ties_stay_covered_on_another_backend(bounds, backend):
    """A third of the values lie on each end, and the second output has three values in all."""
    y = np.column_stack([np.clip(0.5 + draws(620)[:, 0], 0, 1), np.arange(620) % 3])
    model = quick(n_kernels=4, bounds=bounds, backend="cpu").fit(None, y[20:])
    model.conformalize(None, y[:20])
    model.backend = backend
    p = model.posterior()[np.zeros(20, int)]
    for level in 0.3, 0.9:
        assert (covered(p, y[:20], level).mean(axis=0) >= level).all()


def test_bounds():
    bounded = OutputMap(1.0, 1.0, (Bound(0.0, 0.5, 1e-6),))
    model = normal(1, maps=[bounded])
    y = np.maximum(draws(99, 1), 0)
    p = model.conformalize(rows(99), y).posterior(rows(2))
    lower, upper = p.interval(conformal=True)
    assert (lower == 0).all()
    np.testing.assert_allclose(upper, np.sort(y[:, 0])[94], atol=2e-4)
    assert p.credible_level([[-1], [1e9]], conformal=True) == pytest.approx([1, 0.99])
    with pytest.raises(ValueError, match=r"'y0' = -0.87.*outside its bounds"):
        model.conformalize(rows(99), y - 1)


def test_gross_errors_beyond_the_reach_of_float32(model):
    x, y = regression(19, seed=2)
    y[:3] = [[1e30, 0], [0, -1e100], [-1e25, 1e25]]
    p = model.conformalize(x, y).posterior(x)
    assert np.isfinite(sets(p, y, 0.95)).all()
    assert covered(p, y, 0.95).all()


def test_a_marginal_is_calibrated_on_the_rows_that_have_its_outputs():
    y = draws(60, 3)
    y[:20, 0] = np.nan
    y[15:30, 1] = np.nan
    p = normal(3).conformalize(rows(60), y).posterior(rows(1))
    ends = np.array(p.interval(conformal=True))
    for outputs, first in ([0], 20), ([2], 0), ([0, 2], 20), ([0, 1, 2], 30):
        alone = normal(len(outputs)).conformalize(rows(60 - first), y[first:, outputs])
        expected = np.array(alone.posterior(rows(1)).interval(joint=True, conformal=True))
        found = p.marginal(outputs[::-1]).interval(joint=True, conformal=True)
        np.testing.assert_allclose(found, expected[..., ::-1])
        if len(outputs) == 1:
            np.testing.assert_allclose(ends[..., outputs], expected)
    new = np.array([0.5, -1.0, 1.5])
    level = p.credible_level(new, conformal=True)
    assert level == pytest.approx(((y[30:] ** 2).sum(axis=1) < new @ new).sum() / 31)
    assert p.marginal([2, 1, 0]).credible_level(new[::-1], conformal=True) == level


@pytest.mark.parametrize(("level", "needed"), [(0.8, 4), (0.9, 9), (0.93, 14), (0.99, 99)])
@pytest.mark.parametrize("joint", [False, True])
def test_too_few_rows(level, needed, joint):
    y = draws(needed)
    enough = normal().conformalize(rows(needed), y).posterior(rows(1))
    assert np.isfinite(enough.interval(level, joint=joint, conformal=True)).all()
    y[0, 1] = np.nan
    p = normal().conformalize(rows(needed), y).posterior(rows(1))
    with pytest.raises(ValueError, match=f"at least {needed} rows .*'y1', and had {needed - 1}"):
        p.interval(level, joint=joint, conformal=True)


def test_what_has_no_guarantee_is_refused(model, fitted):
    x, y = regression(3)
    p = model.posterior(x)
    for refused, cause in (
        (fitted.posterior(x), "needs model.conformalize"),
        (p.condition({0: 1.0}), "after condition"),
        (p.condition({0: [np.nan, 1, np.nan]}).marginal(1), "after condition"),
    ):
        with pytest.raises(ValueError, match=cause):
            refused.interval(conformal=True)
        with pytest.raises(ValueError, match=cause):
            refused.credible_level({0: 0.0}, conformal=True)
    for partial in p, p.marginal(0):
        with pytest.raises(ValueError, match="needs all of the model's outputs"):
            partial.credible_level({0: 0.0}, conformal=True)
    with pytest.raises(ValueError, match="conformal must be"):
        p.interval(conformal="yes")
    y[:, 0] = np.nan
    with pytest.raises(ValueError, match="none with all the outputs"):
        model.conformalize(x, y).posterior(x).credible_level([0, 0], conformal=True)
    with pytest.raises(ValueError, match="not fitted"):
        quick().conformalize(x, y)


def test_only_a_call_that_succeeds_changes_the_model(model, fitted):
    x, y = regression(20, seed=2)
    before = model.posterior(x)
    expected = sets(before, y)
    np.testing.assert_array_equal(before.interval(), fitted.posterior(x).interval())
    for bad in y[:5], y * np.nan, y * np.inf, y[:, :1]:
        with pytest.raises(ValueError, match=r"\by\b"):
            model.conformalize(x, bad)
    np.testing.assert_array_equal(sets(model.posterior(x), y), expected)
    assert model.conformalize(x, y + 1) is model
    assert not np.allclose(sets(model.posterior(x), y), expected)
    np.testing.assert_array_equal(sets(before, y), expected)
    assert sets(before[:0], y[:0]).shape == (0, 9)
    with pytest.raises(ValueError, match=r"needs model\.conformalize"):
        model.fit(x, y).posterior(x).interval(conformal=True)


def test_frames_are_read_by_name():
    x, y = regression(150)
    table = pd.DataFrame(np.hstack([x, y]), columns=["a", "b", "u", "v"])
    model = quick(max_epochs=2).fit(table[["a", "b"]][:100], table[["u", "v"]][:100])
    new = table[["v", "b", "u", "a"]][100:]
    by_name = sets(model.conformalize(new, new).posterior(new), new)
    by_place = sets(model.conformalize(x[100:], y[100:]).posterior(new), new)
    np.testing.assert_array_equal(by_name, by_place)


def test_files_and_pickles_keep_the_calibration(model, tmp_path):
    x, y = regression(30, seed=2)
    p = model.conformalize(x, np.where(y > 1, np.nan, y)).posterior(x)
    model.save(tmp_path / "model.npz")
    for copy in (
        ln.load(tmp_path / "model.npz").posterior(x),
        pickle.loads(pickle.dumps(model)).posterior(x),
        pickle.loads(pickle.dumps(p)),
    ):
        np.testing.assert_array_equal(sets(copy, y), sets(p, y))


@pytest.mark.parametrize(
    ("header", "arrays", "cause"),
    [
        ({"n_calibration_rows": 0}, {}, "has no place"),
        ({"n_calibration_rows": -1}, {}, "should be"),
        ({"n_calibration_rows": None}, {}, "n_calibration_rows cannot be"),
        ({}, {"calibration.density": None}, "is missing"),
        ({}, {"calibration.extra": np.zeros(60)}, "has no place"),
        ({}, {"calibration.outputs": np.zeros((60, 3))}, r"should be \(60, 2\)"),
        ({}, {"calibration.outputs": np.zeros((60, 2), int)}, "not float64"),
        ({}, {"calibration.density": np.full(60, np.nan)}, "disagree"),
    ],
)
def test_a_mangled_calibration(header, arrays, cause, model, tmp_path):
    def mangle(old_header, old_arrays):
        old_header.update(header)
        old_arrays.update(arrays)
        for name in [name for name, array in arrays.items() if array is None]:
            del old_arrays[name]

    model.save(tmp_path / "model.npz")
    rewrite(tmp_path / "model.npz", mangle)
    with pytest.raises(ValueError, match=f"model.npz.*{cause}"):
        ln.load(tmp_path / "model.npz")
