"""Copies, groups, time and weights: whatever is held out must be new to the model."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from builders import coverage, quick, regression
from scipy import stats

import lightnson as ln
from lightnson._nson.training import rows as rows_module
from lightnson._nson.training.copies import is_tally, originals
from lightnson._nson.training.examples import read_examples
from lightnson._nson.training.preparing import prepare
from lightnson._nson.training.split import split_rows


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
    return prepare(read_examples(x, y, weights, groups), ln.NSON().get_params(), "float64")


@pytest.mark.parametrize("rows", [np.tile(np.arange(300), 2), np.arange(300).repeat(3)])
def test_each_row_several_times_gives_the_model_of_each_row_once(rows):
    once = eager().fit(X, Y)
    np.testing.assert_array_equal(eager().fit(X[rows], Y[rows]).log_prob(X, Y), once.log_prob(X, Y))
    # Thirty validation rows leave one fit's coverage to chance, by about 0.035.
    fits = (eager(random_state=seed).fit(X[rows], Y[rows]) for seed in range(4))
    assert np.mean([coverage(model, *FRESH) for model in fits]) == pytest.approx(0.9, abs=0.05)


def test_a_bootstrap_resample_is_covered():
    assert coverage(eager().fit(X[BOOTSTRAP], Y[BOOTSTRAP]), *FRESH) > 0.83


def test_copies_are_found_behind_an_identifier_and_with_gaps():
    frame = pd.DataFrame(X).add_prefix("x").assign(shop=np.resize(["a", "b", None], 300))
    frame.loc[::5, "x1"] = np.nan
    twice = pd.concat([frame, frame], ignore_index=True).assign(id=[f"r{i}" for i in range(600)])
    assert rows_of(twice, np.tile(Y, 2)).n_rows == 300


def test_copies_are_found_in_a_table_that_is_streamed(monkeypatch):
    monkeypatch.setattr(rows_module, "_RESIDENT_CELLS", 100)
    monkeypatch.setattr(rows_module, "_SAMPLE_ROWS", 200)
    rows = rows_of(np.tile(X, (2, 1)), np.tile(Y, 2))
    np.testing.assert_array_equal(np.sort(rows.load(np.arange(rows.n_runs)).y[0]), np.sort(Y))


@pytest.mark.parametrize(
    "columns",
    [
        lambda rng: ([], [rng.poisson(3, 500)]),
        lambda rng: ([], list(rng.poisson(1, (2, 500)))),
        lambda rng: ([rng.integers(3, size=500)], [rng.poisson(1, 500)]),
        lambda rng: ([np.arange(500) % 4], [np.arange(500) % 4 * 1.5]),
        lambda rng: ([], list(rng.normal(size=(3, 500)) * (rng.random(500) < 0.3))),
    ],
)
def test_rows_that_agree_by_chance_are_no_copies(columns):
    x, y = columns(np.random.default_rng(0))
    assert np.mean(originals(x, y) != np.arange(500)) < 0.01


def test_copies_of_training_rows_are_left_out_of_validation_data():
    x, y = noisy(60, 3)
    with pytest.warns(UserWarning, match="83% of the rows of validation_data are also training"):
        model = eager().fit(X, Y, validation_data=(np.vstack([X, x]), np.append(Y, y)))
    assert coverage(model, *FRESH) > 0.83
    with pytest.warns(UserWarning, match="every row of validation_data"):
        quick(max_epochs=1).fit(X, Y, validation_data=(X[:50], Y[:50]))


@pytest.mark.parametrize("types", [("f4", "f4"), ("f4", "f8"), ("f8", "f4")])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_copies_in_validation_data_may_have_another_precision(types, dtype):
    held = (X[:100] + 100).astype(types[0]), Y[:100].astype(types[1])
    with pytest.warns(UserWarning, match=r"(every row|9\d% of the rows) of validation_data"):
        quick(max_epochs=1, dtype=dtype).fit(X + 100, Y, validation_data=held)


@pytest.mark.parametrize("added", [np.arange, lambda n: np.resize([*"abcde"], n)])
def test_copies_that_differ_in_an_added_column_are_held_out_together(added):
    def frame(x):
        return pd.DataFrame(x).add_prefix("x").assign(added=added(len(x)))

    model = eager(max_epochs=60).fit(frame(X.repeat(3, axis=0)), Y.repeat(3))
    assert coverage(model, frame(FRESH[0][:900]), FRESH[1][:900]) > 0.83


def test_rounded_outputs_beside_shared_inputs_are_no_copies():
    days = np.arange(300).repeat(8)
    y = np.round(np.random.default_rng(0).normal(size=2400), 2)
    assert rows_of(np.column_stack([X[days], np.arange(2400)]), y).groups is None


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
    for split in first, *(first.rotated(turn, 4) for turn in range(12)):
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
    assert sorted(split.rotated(3, 30).held) == list(range(270, 300))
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


@pytest.mark.parametrize("scale", [1, 1000])
def test_a_table_of_frequencies_is_as_its_repeated_rows(scale):
    weights = scale * BINOMIAL.pmf(VALUES)
    model = quick().fit(None, VALUES, weights.round() if scale > 1 else weights)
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


@pytest.mark.parametrize(
    "values", [np.round(np.arange(40) / 3, 2), np.append(np.arange(10), np.arange(4, 34) ** 2)]
)
def test_a_histogram_may_be_rounded_or_have_a_sparse_tail(values):
    counts = 1 + 1000 // np.arange(1, 41) ** 2
    assert is_tally(read_examples(None, values, counts), np.arange(40))


def test_a_table_of_frequencies_may_have_inputs():
    chance, values = (part.ravel() for part in np.meshgrid([0.2, 0.5, 0.7], VALUES))
    counts = np.round(500 * stats.binom.pmf(values, 20, chance))
    p = quick().fit(chance[:, None], values, counts).posterior([[0.2], [0.5], [0.7]])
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
