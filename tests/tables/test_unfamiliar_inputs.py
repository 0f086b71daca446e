"""New and rare levels, rare gaps, and values beyond the range must not get narrow answers."""

import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
from builders import coverage, quick

import lightnson as ln

EFFECTS = np.array([-6.5, -4, -2, -0.5, 0.5, 2, 4, 6.5])  # their deviation is 3.96
SHOPS = np.array([f"shop {letter}" for letter in "abcdefgh"], object)


def fit_shops(extra_names=(), extra_effects=()):
    rng = np.random.default_rng(0)
    shops = rng.integers(8, size=640)
    effects = np.append(EFFECTS[shops], extra_effects)
    frame = pd.DataFrame({"shop": [*SHOPS[shops], *extra_names]})
    return quick().fit(frame, effects + rng.normal(size=len(frame)))


@pytest.fixture(scope="module")
def shops():
    return fit_shops()


@pytest.fixture(scope="module")
def line():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, (500, 1))
    return x, 2 * x[:, 0] + rng.normal(size=500)


@pytest.mark.parametrize("name", ["shop z", None])
def test_a_new_level_has_the_spread_between_levels(shops, name, backend):
    with pytest.warns(UserWarning, match=f"column 'shop' of X has levels .* never saw: {name!r}"):
        p = (
            pickle.loads(pickle.dumps(shops))
            .set_params(backend=backend)
            .posterior(pd.DataFrame({"shop": [name, "shop a"]}), tol=0.03)
        )
    np.testing.assert_allclose(p.std()[:, 0], [np.hypot(EFFECTS.std(), 1), 1], rtol=0.2)
    assert p.extrapolated.tolist() == [True, False]


def test_a_level_is_matched_in_any_case_and_spacing(shops):
    spelt = shops.posterior(pd.DataFrame({"shop": ["SHOP A", " Shop  h "]}))
    exact = shops.posterior(pd.DataFrame({"shop": SHOPS[[0, 7]]}))
    np.testing.assert_array_equal(spelt.mean(), exact.mean())
    assert not spelt.extrapolated.any()


def test_both_spellings_of_an_accent_are_one_level():
    model = fit_shops(["caf\u00e9", "cafe\u0301"] * 20, [3] * 40)
    composed, apart = model.predict(pd.DataFrame({"shop": ["caf\u00e9", "cafe\u0301"]}))
    assert composed == apart == pytest.approx(3, abs=0.5)


@pytest.mark.parametrize("names", [["once"], [None] * 3, ["u", "v", "w"]])
def test_a_level_that_was_seen_once_and_a_rare_none_are_as_wide_as_a_new_one(names):
    p = fit_shops(names, np.zeros(len(names))).posterior(pd.DataFrame({"shop": names[:1]}))
    assert p.std().item() == pytest.approx(np.hypot(EFFECTS.std(), 1), rel=0.2)
    assert not p.extrapolated.any()


def test_levels_of_two_or_three_rows_are_covered():
    rng = np.random.default_rng(1)
    effects = 4 * rng.normal(size=30)
    rare = np.arange(30).repeat(np.resize([2, 3], 30))
    model = fit_shops([f"r{i}" for i in rare], effects[rare])
    fresh = np.arange(30).repeat(20)
    frame = pd.DataFrame({"shop": [f"r{i}" for i in fresh]})
    assert coverage(model, frame, effects[fresh] + rng.normal(size=600)) > 0.83


def test_new_levels_are_ordinary_where_rare_ones_abound():
    effects = 4 * np.random.default_rng(1).normal(size=200)
    model = fit_shops([f"r{i}" for i in range(200)], effects)
    p = model.posterior(pd.DataFrame({"shop": ["new"]}))
    assert p.std().item() == pytest.approx(np.hypot(4, 1), rel=0.3)
    assert p.extrapolated.all()


@pytest.mark.parametrize("n_rare", [30, 60])
def test_new_levels_are_covered_where_some_were_seen_once(n_rare):
    effects = 4 * np.random.default_rng(1).normal(size=n_rare + 400)
    model = fit_shops([f"r{i}" for i in range(n_rare)], effects[:n_rare])
    with pytest.warns(UserWarning, match="levels that fit never saw"):
        assert coverage(model, pd.DataFrame({"shop": ["new"] * 400}), effects[n_rare:]) > 0.8


def steep(n, seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 2))
    return x, 5 * x[:, 0] + rng.normal(size=n)


@pytest.mark.parametrize("as_dates", [False, True])
@pytest.mark.parametrize("n_gaps", [1, 3, 15])
def test_a_rare_gap_is_as_wide_as_a_new_one(n_gaps, as_dates):
    def with_gaps(x, count):
        first = np.where(np.arange(len(x)) < count, np.nan, x[:, 0])
        if as_dates:
            first = pd.Timestamp("2020-01-01") + pd.to_timedelta(1000 * first, "D").round("D")
        return pd.DataFrame({"first": first, "second": x[:, 1]})

    x, y = steep(700, 0)
    model = quick().fit(with_gaps(x, n_gaps), y)
    x, y = steep(400, 1)
    assert coverage(model, with_gaps(x, 400), y) > 0.84
    assert model.posterior(with_gaps(x[:20], 20)).std().mean() == pytest.approx(5.1, rel=0.2)


@pytest.mark.parametrize("n_gaps", [40, 90])
def test_a_gap_in_some_dozens_of_rows_is_covered(n_gaps):
    def covered(seed):  # so few rows tell the gap's spread only to a tenth
        (x, y), (x_new, y_new) = steep(700, seed), steep(400, 9)
        x[:n_gaps, 0] = x_new[:, 0] = np.nan
        return coverage(quick().fit(x, y), x_new, y_new)

    assert np.mean([covered(seed) for seed in range(4)]) == pytest.approx(0.9, abs=0.05)


def test_a_gap_counts_as_information_where_its_rows_show_it():
    x, y = steep(700, 0)
    x[:40, 0] = np.nan
    model = quick(max_epochs=60).fit(x, y + 20 * np.isnan(x[:, 0]))
    assert model.predict([[np.nan, 0.0]]).item() == pytest.approx(20, abs=2.5)


@pytest.mark.parametrize("form", ["full", "block"])
def test_intervals_widen_beyond_the_range(line, backend, form):
    model = quick(bandwidth_form=form).fit(*line).set_params(backend=backend)
    x = np.array([5.0, 10, 20, 30, 100, -20])
    with pytest.warns(UserWarning, match="far outside what fit saw in the columns 0"):
        p = model.posterior(x[:, None])
    lower, upper = (ends[:, 0] for ends in p.interval())
    assert p.extrapolated.tolist() == [False, False, True, True, True, True]
    assert (upper - lower)[:2] == pytest.approx(3.29, rel=0.25)
    assert (np.diff((upper - lower)[1:5]) > 10).all()
    # They hold a trend that goes on.
    assert ((lower < 2 * x) & (2 * x < upper)).all()
    np.testing.assert_array_equal(p.mean()[:2], model.posterior(x[:2, None]).mean())


@pytest.mark.filterwarnings("ignore:X has values far outside")
@pytest.mark.parametrize("settings", [{"learn_bandwidths": False}, {"graph": "joint"}, {}])
def test_a_widened_answer_is_a_density_and_reaches_every_output(line, settings, tmp_path):
    x, y = line
    both = np.column_stack([y, np.random.default_rng(1).normal(size=500) - y])
    quick(**settings).fit(x, both).save(tmp_path / "model.npz")
    p = pickle.loads(pickle.dumps(ln.load(tmp_path / "model.npz").posterior([[25.0]])))
    lower, upper = p.interval()
    assert ((lower < [50, -50]) & (upper > [50, -50])).all()
    edges = np.linspace(-300, 300, 1201)
    grid = np.stack(np.meshgrid(edges, edges), axis=-1).reshape(-1, 2)
    assert np.exp(p.log_prob(grid)).sum() * 0.25 == pytest.approx(1, abs=0.01)
    assert p[0].extrapolated.all()


def test_a_trend_in_dates_widens_too(line):
    def dated(x):
        return pd.DataFrame({"day": pd.Timestamp("2010-01-01") + pd.to_timedelta(365 * x, "D")})

    x, y = line
    model = quick().fit(dated(x[:, 0]), y)
    with pytest.warns(UserWarning, match="far outside what fit saw in the columns 'day'"):
        lower, upper = model.posterior(dated(np.array([20.0, 30, 100]))).interval()
    assert ((lower[:, 0] < [40, 60, 200]) & (upper[:, 0] > [40, 60, 200])).all()


def test_wild_training_inputs_do_not_hide_the_end_of_the_range(line):
    x, y = line
    model = quick().fit(np.vstack([x, [[1e6], [-999]]]), np.append(y, [10, 10]))
    with pytest.warns(UserWarning, match="far outside"):
        lower, upper = model.posterior([[5.0], [30.0]]).interval()
    assert (upper - lower)[0, 0] == pytest.approx(3.29, rel=0.25)
    assert lower[1, 0] < 60 < upper[1, 0]


def test_fresh_rows_of_ordinary_columns_are_not_extrapolated():
    def table(seed):
        rng = np.random.default_rng(seed)
        draws = rng.normal, rng.uniform, rng.exponential, rng.lognormal, rng.poisson
        return np.column_stack([*(draw(size=1000) for draw in draws), rng.random(1000) < 0.01])

    model = quick(max_epochs=1).fit(table(0), np.random.default_rng(0).normal(size=1000))
    assert model.posterior(table(1)).extrapolated.mean() < 0.02


def messy_table(rng):
    """Return the arguments of `fit` for a random kind of table, and fresh rows of that kind."""
    n_inputs = rng.integers(2, 9)
    slopes = 3 * rng.normal(size=n_inputs) * (rng.random(n_inputs) < 0.5)
    effects = rng.choice([0, 3]) * rng.normal(size=60)
    shares = 1 / np.arange(1, 61) ** rng.uniform(1, 2)
    visits = rng.choice([1, 4])

    def draw(n, visits, gap_share):
        person = np.arange(n).repeat(visits)
        x = rng.normal(size=(n, n_inputs))[person] + 0.05 * rng.normal(size=(len(person), n_inputs))
        level = rng.choice(60, n, p=shares / shares.sum())[person]
        noise = rng.normal(size=n)[person] + 0.2 * rng.normal(size=len(person))
        y = x @ slopes + effects[level] + noise
        x[rng.random(x.shape) < gap_share] = np.nan
        return pd.DataFrame(x).add_prefix("x").assign(level=[f"l{i}" for i in level]), y, person

    x, y, person = draw(rng.integers(150, 500), visits, rng.choice([0, 0.005, 0.03]))
    n = len(y)
    rows = [np.arange(n), np.arange(n).repeat(2), rng.integers(n, size=n)][rng.integers(3)]
    weights = rng.lognormal(0, rng.choice([0, 1]), len(rows))
    groups = person[rows] if visits > 1 else None
    arguments = {"X": x.iloc[rows], "y": y[rows], "sample_weight": weights, "groups": groups}
    return arguments, draw(500, 1, rng.choice([0, 0.2]))[:2]


@pytest.mark.parametrize("seed", range(12))
def test_messy_tables_are_covered(seed):
    arguments, fresh = messy_table(np.random.default_rng(seed))
    model = quick(hidden=(64, 64), max_epochs=60, random_state=seed).fit(**arguments)
    # New levels and gaps are warned of. That would excuse a miss, but no excuse is needed.
    with warnings.catch_warnings(action="ignore"):
        assert coverage(model, *fresh) > 0.78


@pytest.mark.parametrize("held_out", [True, False])
@pytest.mark.filterwarnings("ignore:.*so their answers are guesses")
def test_a_level_that_is_held_out_or_has_no_weight_is_not_known(held_out):
    rng = np.random.default_rng(0)
    shops = rng.integers(8, size=640)
    frame = pd.DataFrame({"shop": [*SHOPS[shops], *["other"] * 20]})
    y = np.append(EFFECTS[shops], np.full(20, 5.0)) + rng.normal(size=660)
    model = quick(validation_split="last" if held_out else "random")
    model.fit(frame, y, None if held_out else 0.99 ** np.arange(660))
    assert coverage(model, frame[-20:], y[-20:]) > 0.8
    assert model.posterior(frame[-1:]).std().item() == pytest.approx(4.1, rel=0.25)


@pytest.mark.parametrize("last_slope", [0, 0.05])
@pytest.mark.filterwarnings("ignore:.*so their answers are guesses")
def test_dates_that_are_held_out_lie_beyond_the_range(last_slope):
    days = np.arange(700)
    frame = pd.DataFrame({"day": pd.date_range("2020", periods=700)})
    trend = 0.05 * np.minimum(days, 630) + last_slope * np.maximum(days - 630, 0)
    y = trend + 0.3 * np.random.default_rng(0).normal(size=700)
    model = quick(validation_split="last").fit(frame, y)
    assert coverage(model, frame[-70:], y[-70:]) > 0.85
    assert model.posterior(frame[-1:]).std().item() > 2


@pytest.mark.filterwarnings("ignore:X has values far outside")
def test_rows_of_no_weight_do_not_count_as_range():
    x = np.linspace(0, 30, 700)[:, None]
    y = 2 * np.abs(x[:, 0] - 15) + np.random.default_rng(0).normal(size=700)
    model = quick().fit(x, y, 0.97 ** np.arange(700)[::-1])
    assert model.posterior(x[:100]).extrapolated.all()
    assert not model.posterior(x[-100:]).extrapolated.any()


def test_gaps_in_rows_of_no_weight_are_not_learned():
    x, y = steep(700, 0)
    x[:150, 0] = np.nan
    model = quick().fit(x, y, np.where(np.isnan(x[:, 0]), 1e-3, 1))
    assert model.posterior([[np.nan, 0.0]]).std().item() == pytest.approx(5.1, rel=0.2)


@pytest.mark.parametrize("signs", [[1, 1, 1, 1, 1, 1], [1, -1, 1, -1, 1, -1]])
def test_inputs_that_are_missing_together_keep_their_dependence(signs):
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(700, 1)) + 0.3 * rng.normal(size=(700, 6))) * signs
    y = x @ signs + 0.5 * rng.normal(size=700)
    with pytest.warns(UserWarning, match="missing values"):
        p = quick().fit(x, y).posterior(np.full((1, 6), np.nan))
    assert p.std().item() == pytest.approx(y.std(), rel=0.1)


@pytest.mark.parametrize("n_marked", [5, 30, 100])
def test_a_marker_is_known_but_does_not_hide_the_end_of_the_range(line, n_marked, tmp_path):
    x, y = line
    noise = np.random.default_rng(1).normal(size=n_marked)
    model = quick().fit(np.vstack([x, np.full((n_marked, 1), 9999)]), np.append(y, 5 + noise))
    model.save(tmp_path / "model.npz")
    with pytest.warns(UserWarning, match="far outside"):
        p = ln.load(tmp_path / "model.npz").posterior([[30.0], [100.0], [9999.0]])
    lower, upper = (ends[:, 0] for ends in p.interval())
    assert p.extrapolated.tolist() == [True, True, n_marked == 5]
    assert ((lower < [20, 20, 5]) & (upper > [40, 100, 5])).all()
    assert (upper[:2] > [60, 200]).all()


@pytest.mark.parametrize(("marker", "n_marked"), [(-999, 800), (99_999, 3000)])
def test_a_marker_in_most_rows_does_not_flatten_the_other_values(line, marker, n_marked):
    x, y = line
    noise = np.random.default_rng(1).normal(size=n_marked)
    model = quick().fit(np.vstack([x, np.full((n_marked, 1), marker)]), np.append(y, 5 + noise))
    with pytest.warns(UserWarning, match="far outside"):
        p = model.posterior([[1], [5], [9], [marker], [30]])
    np.testing.assert_allclose(p.mean()[:4, 0], [2, 10, 18, 5], atol=0.5)
    assert p.extrapolated.tolist() == [False] * 4 + [True]


@pytest.mark.filterwarnings("ignore:.*so their answers are guesses")
def test_a_curved_trend_is_followed_on_both_sides(line):
    x, y = line
    model = quick(max_epochs=100).fit(x, (x[:, 0] - 5) ** 2 + y - 2 * x[:, 0])
    fresh = np.array([-3.0, -1, 11, 13, 15])
    tangents = 25 + 10 * (np.abs(fresh - 5) - 5)
    assert coverage(model, fresh[:, None], tangents) == 1
