"""Copies, groups, time and weights: whatever is held out must be new to the model."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from builders import coverage, quick, regression, seeds
from hypothesis import given, settings
from scipy import stats

import lightnson as ln
from lightnson._estimators.training import rows as rows_module
from lightnson._estimators.training.examples import read_examples, weighted
from lightnson._estimators.training.preparing import prepare
from lightnson._estimators.training.split import split_rows


def noisy(n, seed):
    """Ten inputs, of which one matters. A network can learn such rows by heart."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 10))
    return x, x[:, 0] + rng.normal(size=n)


X, Y = noisy(300, 0)
FRESH = noisy(1000, 1)
BOOTSTRAP = np.random.default_rng(2).integers(300, size=300)
VALUES = np.arange(21)
BINOMIAL = stats.binom(20, 0.3)


def eager(**settings):
    """A member that overfits unless validation rows stop it."""
    return quick(**{"hidden": (64, 64), "max_epochs": 150} | settings)


def rows_of(x, y, weights=None, groups=None):
    examples = weighted(read_examples(x, y), weights, None, groups)
    return prepare(examples, ln.NSON().get_params(), "float64")


@pytest.mark.parametrize(
    "rows", [np.tile(np.arange(300), 2), np.arange(300).repeat(3), np.arange(300).repeat(6)]
)
def test_each_row_several_times_is_covered_as_each_row_once(rows):
    # Thirty validation rows leave one fit's coverage to chance, by about 0.035.
    fits = (eager(random_state=seed).fit(X[rows], Y[rows]) for seed in range(4))
    assert np.mean([coverage(model, *FRESH) for model in fits]) == pytest.approx(0.9, abs=0.05)


def test_counted_points_of_a_continuum_are_no_point_masses():
    model = eager(max_epochs=20).fit(X, Y, counts=np.random.default_rng(0).integers(1, 20, 300))
    assert model.output_kinds_ == {0: "real"}
    assert coverage(model, *FRESH) > 0.83


def test_a_bootstrap_resample_is_covered():
    assert coverage(eager().fit(X[BOOTSTRAP], Y[BOOTSTRAP]), *FRESH) > 0.83


def test_copies_behind_an_identifier_and_with_gaps_are_held_out_together():
    frame = pd.DataFrame(X).add_prefix("x").assign(shop=np.resize(["a", "b", None], 300))
    frame.loc[::5, "x1"] = np.nan
    twice = pd.concat([frame, frame], ignore_index=True).assign(id=[f"r{i}" for i in range(600)])
    split = split_rows(rows_of(twice, np.tile(Y, 2)), 0.2, False, np.random.default_rng(0))
    assert sorted([*split.held, *split.train]) == list(range(600))
    assert not set(split.held % 300) & set(split.train % 300)


def cities(n_cities, n_rows):
    city = np.random.default_rng(0).integers(n_cities, size=n_rows)
    return pd.DataFrame({"city": [f"c{i}" for i in city]}), np.array([f"r{i % 8}" for i in city])


@pytest.mark.parametrize(("n_cities", "n_rows"), [(50, 600), (50, 5000)])
def test_a_city_predicts_its_region(n_cities, n_rows):
    x, y = cities(n_cities, n_rows)
    assert np.mean(quick().fit(x, y).predict(x[:300]) == y[:300]) == 1


def test_cities_with_few_rows_are_learned_too():
    x, y = cities(150, 600)
    assert np.mean(quick().fit(x, y).predict(x[:300]) == y[:300]) > 0.9


@pytest.mark.parametrize(
    ("n_items", "n_rows", "noise", "error"),
    [
        (30, 3000, lambda rng, n: 0, 0.0),
        (40, 600, lambda rng, n: -1.0 * (rng.random(n) < 0.15), 0.36),
        (40, 600, lambda rng, n: np.round(0.4 * rng.normal(size=n)), 0.46),
    ],
    ids=["fixed", "discounts", "readings"],
)
def test_an_item_predicts_its_price(n_items, n_rows, noise, error):
    rng = np.random.default_rng(0)
    item = np.arange(n_rows + 300) % n_items
    y = rng.integers(5, 100, n_items)[item] + noise(rng, len(item))
    x = pd.DataFrame({"item": pd.Categorical(item)})
    predicted = ln.NSON(n_members=1, random_state=0).fit(x[300:], y[300:]).predict(x[:300])
    assert np.sqrt(np.mean((predicted - y[:300]) ** 2)) < error + 0.3


def test_all_of_validation_data_is_used():
    rng = np.random.default_rng(0)
    items = np.clip(np.round(2 * rng.normal(size=(1300, 1)) + rng.normal(0, 0.7, (1300, 8))), -2, 2)
    x, y = items[:, 1:], items[:, 0]
    held = x[1000:], y[1000:]
    model = quick(max_epochs=3).fit(x[:1000], y[:1000], validation_data=held)
    assert max(model.history_[0]["validation"]) == pytest.approx(model.score(*held), abs=0.03)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_validation_data_of_nothing_but_training_rows_is_warned_of(dtype):
    with pytest.warns(UserWarning, match="every row of validation_data"):
        quick(max_epochs=1, dtype=dtype).fit(X, Y, validation_data=(X[:50], Y[:50]))


def test_no_row_is_left_out_unsaid(monkeypatch):
    x, y = FRESH
    far = np.where(np.arange(100) < 70, 1000, y[:100])
    with pytest.warns(UserWarning, match="rows of validation_data beyond .* left out: 70 of 100"):
        quick(max_epochs=1).fit(X, Y, validation_data=(x[:100], far))
    monkeypatch.setattr(rows_module, "_SAMPLE_ROWS", 50)
    with pytest.warns(UserWarning, match="1e.09 in row 777. .* left out: 1 of 1,000"):
        quick(max_epochs=1).fit(x, np.where(np.arange(1000) == 777, 1e9, y))


def generated(kind, rng):
    """Return 600 rows to train on, and 400 fresh ones."""
    x = rng.normal(size=(1000, 4))
    if kind == "lookup":
        item = rng.integers(40, size=1000)
        y = rng.integers(100, size=40)[item] + rng.poisson(1, 1000)
        return pd.DataFrame({"item": pd.Categorical(item)}), y
    y = {
        "repeats": x[:, 0] + rng.normal(size=1000),
        "counts": rng.poisson(np.exp(x[:, 0] / 2)),
        "zeros": rng.exponential(size=1000) * (rng.random(1000) < stats.norm.cdf(x[:, 0])),
    }[kind]
    rows = np.append(np.arange(600) // (3 if kind == "repeats" else 1), np.arange(600, 1000))
    return pd.DataFrame(x[rows]).add_prefix("x"), y[rows]


@pytest.mark.parametrize("kind", ["lookup", "repeats", "counts", "zeros"])
@settings(max_examples=3)
@given(seed=seeds)
def test_the_order_of_the_rows_and_a_column_of_noise_change_little(kind, seed):
    rng = np.random.default_rng(seed)
    x, y = generated(kind, rng)
    order = np.argsort(y[:600])

    def judged(x, rows):
        model = eager(max_epochs=60).fit(x.iloc[rows], y[rows])
        errors = model.posterior(x[600:], tol=0.05).mean()[:, 0] - y[600:]
        return np.sqrt(np.mean(errors**2)), coverage(model, x[600:], y[600:])

    error, covered = judged(x, order)
    for changed in (x, rng.permutation(order)), (x.assign(noise=rng.random(1000)), order):
        assert judged(*changed) == (
            pytest.approx(error, rel=0.12),
            pytest.approx(covered, abs=0.08),
        )


@pytest.mark.parametrize("added", [np.arange, lambda n: np.resize([*"abcde"], n)])
def test_copies_that_differ_in_an_added_column_are_held_out_together(added):
    def frame(x):
        return pd.DataFrame(x).add_prefix("x").assign(added=added(len(x)))

    model = eager(max_epochs=60).fit(frame(X.repeat(3, axis=0)), Y.repeat(3))
    assert coverage(model, frame(FRESH[0][:900]), FRESH[1][:900]) > 0.83


def test_groups_keep_near_copies_together():
    rng = np.random.default_rng(0)
    patients = np.arange(300).repeat(4)
    x = X[patients] + 0.02 * rng.normal(size=(1200, 10))
    y = Y[patients] + 0.1 * rng.normal(size=1200)
    assert coverage(eager(max_epochs=60).fit(x, y), *FRESH) < 0.6
    assert coverage(eager(max_epochs=60).fit(x, y, groups=patients), *FRESH) > 0.83


@pytest.mark.parametrize("streamed", [False, True])
def test_no_group_lies_on_both_sides_in_any_turn(streamed, monkeypatch):
    if streamed:
        monkeypatch.setattr(rows_module, "_RESIDENT_CELLS", 100)
    groups = np.random.default_rng(0).integers(40, size=300)
    rows = rows_of(X, Y, groups=groups)
    first = split_rows(rows, 0.2, False, np.random.default_rng(0))
    assert 60 <= len(first.held) < 75
    for split in map(first.fold, range(12)):
        assert len(split.held)
        assert sorted([*split.held, *split.train]) == list(range(300))
        assert not set(groups[split.held]) & set(groups[split.train])


@pytest.mark.parametrize(
    "spell",
    [
        list,
        lambda g: [f"p{i}" for i in g],
        lambda g: pd.Series(g).astype("category"),
        lambda g: [(i % 3, i // 3) for i in g],
        lambda g: pd.MultiIndex.from_arrays([g % 3, g // 3]),
        lambda g: pl.Series(g + 10**17),
        lambda g: pd.DataFrame({"id": g}),
        lambda g: np.datetime64("2020-01-01") + g,
    ],
)
def test_groups_may_be_any_labels(spell):
    groups = np.arange(300) // 7
    found = rows_of(X, Y, groups=spell(groups)).groups
    np.testing.assert_array_equal(found[:, None] == found, groups[:, None] == groups)


@pytest.mark.parametrize(
    ("groups", "message"),
    [
        (np.arange(299), "one label for each of the 300 rows, but has 299"),
        (np.zeros((300, 2)), "2 columns"),
        ([1.0, np.nan] * 150, "groups is missing in row 1"),
        (["a", "b", None] * 100, "groups is missing in row 2"),
        (np.ones(300), "one value in all rows"),
    ],
)
def test_bad_groups_are_named(groups, message):
    with pytest.raises(ValueError, match=message):
        quick().fit(X, Y, groups=groups)


def test_the_last_rows_are_held_out_in_every_turn():
    split = split_rows(rows_of(X, Y), 0.2, True, np.random.default_rng(0))
    assert sorted(split.held) == list(range(240, 300))
    assert sorted(split.fold(3).held) == list(range(240, 300))
    by_group = split_rows(rows_of(X, Y, groups=np.arange(300) // 50), 0.2, True, None)
    assert sorted(by_group.held) == list(range(200, 300))
    with pytest.raises(ValueError, match=r"validation_split.*'last'"):
        quick(validation_split="time").fit(X, Y)


def test_a_split_in_time_sees_through_slowly_changing_rows():
    rng = np.random.default_rng(0)
    window = np.ones(12) / np.sqrt(12)
    series = [np.convolve(rng.normal(size=4011), window, "valid") for _ in range(11)]
    x, y = np.column_stack(series[:10]), series[10]
    model = eager(max_epochs=60, validation_split="last").fit(x[:1500], y[:1500])
    assert coverage(model, x[1500:], y[1500:]) > 0.83


@pytest.mark.parametrize("total", [1000, 1e12])
def test_a_table_of_frequencies_is_as_its_repeated_rows(total):
    model = quick(max_epochs=5).fit(None, VALUES, counts=np.round(total * BINOMIAL.pmf(VALUES)))
    assert model.resolution_ == {0: 1}
    p = model.posterior()
    assert p.mean().item() == pytest.approx(6, abs=0.15)
    assert p.std().item() == pytest.approx(BINOMIAL.std(), rel=0.1)
    assert p.marginal_cdf([8.5]).item() == pytest.approx(BINOMIAL.cdf(8), abs=0.025)


@pytest.mark.parametrize("unit", [1e-9, 1e-4])
def test_survey_weights_are_no_frequencies(unit):
    rng = np.random.default_rng(0)
    y = np.round(rng.normal(size=80) / unit) * unit
    model = quick().fit(None, y, rng.integers(50, 500, 80))
    assert model.score(None, rng.normal(size=2000)) == pytest.approx(-1.42, abs=0.1)


def test_counts_give_the_model_of_the_repeated_rows():
    counts = np.random.default_rng(0).integers(4, size=300)
    weights, groups, rows = 1 + X[:, 0] ** 2, np.arange(300) // 3, np.arange(300).repeat(counts)
    counted = quick(max_epochs=2).fit(X, Y, weights, counts=counts, groups=groups)
    repeated = quick(max_epochs=2).fit(X[rows], Y[rows], weights[rows], groups=groups[rows])
    np.testing.assert_allclose(counted.log_prob(X, Y), repeated.log_prob(X, Y), atol=1e-4)


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ([1, 0.5, 2], "counts must be whole numbers, but is 0.5 in row 1"),
        ([1, -1, 2], "counts must be finite and not negative"),
        ([1, 2], "counts must hold one number for each of the 3 rows"),
        ([0, 0, 0], "counts is zero in every row"),
    ],
)
def test_bad_counts_are_named(counts, message):
    with pytest.raises(ValueError, match=message):
        quick().fit(None, [1, 2, 3], counts=counts)


def test_whole_weights_of_a_few_rows_are_ratios_and_get_a_hint():
    rng = np.random.default_rng(0)
    ages, weights = rng.permutation(np.arange(30, 50))[:14], rng.integers(500, 3000, 14)
    with pytest.warns(UserWarning, match="only 14 rows.* pass them as counts="):
        whole = quick().fit(None, ages, weights)
    shares = quick().fit(None, ages, weights / weights.sum())
    np.testing.assert_allclose(whole.log_prob(None, ages), shares.log_prob(None, ages), atol=1e-3)
    assert whole.score(None, np.arange(30, 50)) > -3.5


def test_a_table_of_frequencies_may_have_inputs():
    chance, values = (part.ravel() for part in np.meshgrid([0.2, 0.5, 0.7], VALUES))
    counts = np.round(500 * stats.binom.pmf(values, 20, chance))
    rows = np.append(np.arange(len(counts)), counts.argmax())  # one cell is split over two rows
    counts = counts[rows] / np.bincount(rows)[rows] // 1
    model = quick().fit(chance[rows, None], values[rows], counts=counts)
    p = model.posterior([[0.2], [0.5], [0.7]])
    np.testing.assert_allclose(p.mean()[:, 0], [4, 10, 14], atol=0.25)
    np.testing.assert_allclose(p.std()[:, 0], np.sqrt([3.2, 5, 4.2]), rtol=0.15)


@pytest.mark.parametrize("n_inputs", [0, 2])
def test_a_few_heavy_rows_get_their_share(n_inputs):
    rng = np.random.default_rng(0)
    heavy = np.arange(6000) < 60
    x = rng.normal(size=(6000, n_inputs)) if n_inputs else None
    model = quick(max_epochs=10).fit(x, rng.normal(size=6000) + 10 * heavy, 1 + 98 * heavy)
    p = model.posterior(None if x is None else x[-200:])
    assert p.marginal_cdf(np.full(len(p), 5.0)).mean() == pytest.approx(0.5, abs=0.05)


def test_a_tiny_table_is_not_learned_by_heart():
    models = [ln.NSON(n_members=1, random_state=seed).fit(*noisy(60, seed)) for seed in range(4)]
    assert np.mean([coverage(model, *FRESH) for model in models]) > 0.75


def test_weights_that_leave_few_rows_are_warned_of():
    weights = np.where(np.arange(400) < 7, 1e6, 1)
    with pytest.warns(UserWarning, match="these 400 rows are worth about 7 of equal weight"):
        quick(max_epochs=1).fit(*regression(400), weights)
