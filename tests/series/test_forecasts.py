"""Fits on windows: what is held out, and series whose level drifts."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from builders import quick
from scipy import signal, stats

import lightnson as ln
from lightnson._estimators.auto import folds, warm
from lightnson._estimators.training import jobs
from lightnson._estimators.training.examples import read_examples
from lightnson._estimators.training.series import find_drifts, overlap_of


def walk(n=1200, seed=0, channels=1):
    """A random walk that gains 0.5 a step, with steps of deviation 1."""
    return 1e4 + np.cumsum(np.random.default_rng(seed).normal(0.5, 1, (n, channels)), axis=0)


@pytest.fixture(scope="module")
def model():
    return quick(validation_split="last").fit(*ln.windows(walk(), 8, 3))


def test_a_forecast_far_beyond_the_training_levels_is_the_true_one(model, backend):
    X, y = ln.windows(walk(300, seed=1) + 5_000, 8, 3)
    p = pickle.loads(pickle.dumps(model)).set_params(backend=backend).posterior(X[:40], tol=0.05)
    steps = np.arange(1, 4)
    assert np.abs((p.mean() - X[:40, -1:] - 0.5 * steps) / np.sqrt(steps)).mean() < 0.2
    np.testing.assert_allclose(p.std().mean(axis=0), np.sqrt(steps), rtol=0.2)
    assert not p.extrapolated.any()
    truth = stats.norm(0.5).logpdf(np.diff(np.c_[X[:, -1], y])).sum(axis=1)
    assert model.score(X, y) > truth.mean() - 0.2
    assert set(model.input_kinds_.values()) == {"drifting"}


def test_evidence_moves_with_the_level(model):
    X, y = ln.windows(walk(20, seed=2) - 3_000, 8, 3)
    given = model.posterior(X[:1]).condition({2: y[0, 2]})
    bridge = X[0, -1] + (y[0, 2] - X[0, -1]) * np.arange(1, 3) / 3
    np.testing.assert_allclose(given.mean()[0, :2], bridge, atol=0.3)


def test_missing_history_widens_a_forecast(model):
    X, y = ln.windows(walk(200, seed=3), 8, 3)
    X[:, -3:] = np.nan
    X[0] = np.nan
    with pytest.warns(UserWarning, match="missing values|1 rows of X have no value at all"):
        p = model.posterior(X, tol=0.1)
    lower, upper = p.interval(0.9)
    assert np.mean((lower < y) & (y < upper)) > 0.85
    np.testing.assert_allclose(np.median(p.std(), axis=0), np.sqrt([4, 5, 6]), rtol=0.25)
    assert p.extrapolated.tolist() == [True] + [False] * (len(X) - 1)
    assert (upper - lower)[0].min() > np.ptp(walk())


def test_training_rows_are_known_again_at_their_level(model):
    with pytest.warns(UserWarning, match="also training rows"):
        pickle.loads(pickle.dumps(model)).conformalize(*ln.windows(walk()[:60], 8, 3))


def found(X, y, bounded=()):
    examples, rows = read_examples(X, y), np.arange(len(X))
    return overlap_of(examples, rows), find_drifts(examples, rows, [], bounded)


@pytest.mark.parametrize("frame", [np.asarray, pd.DataFrame, pl.DataFrame])
def test_windows_get_the_same_model_in_any_order(frame):
    X, y = ln.windows(frame(walk()), 8, 1)
    order = np.random.default_rng(0).permutation(len(X))
    X, y = (part.iloc[order] if frame is pd.DataFrame else part[order] for part in (X, y))
    recent, _ = ln.windows(frame(walk(200, seed=1) + 2000), 8, 0)
    lower, upper = quick().fit(X, y).posterior(recent).interval(0.9)
    assert np.mean(upper - lower) == pytest.approx(3.3, rel=0.1)


@pytest.mark.parametrize("through_windows", [False, True])
def test_a_decay_in_order_is_learned_at_every_level(through_windows):
    noise = 0.05 * np.random.default_rng(0).normal(size=300)
    s = signal.lfilter([1], [1, -0.99], np.append(100, noise))
    X, y = ln.windows(s, 1, 1) if through_windows else (s[:-1, None], s[1:, None])
    lower, upper = quick().fit(X, y).posterior([[90], [50], [10]]).interval(0.9)
    np.testing.assert_allclose(lower[:, 0], np.array([89.1, 49.5, 9.9]) - 0.08, atol=0.04)
    np.testing.assert_allclose(upper[:, 0], np.array([89.1, 49.5, 9.9]) + 0.08, atol=0.04)


def test_arrays_stay_windows_when_stacked_or_pickled_and_are_else_plain():
    parts = [ln.windows(walk(60, seed) + 100 * seed, 8, 2) for seed in range(20)]
    X, y = (pickle.loads(pickle.dumps(np.vstack(side))) for side in zip(*parts, strict=True))
    assert [len(found(*pair)[1]) for pair in [(X, y), (np.log(X), np.log(y)), (X, y[:, 0])]] == [
        1
    ] * 3
    assert found(np.array(X), np.array(y)) == (0, [])
    assert type(X.mean()) is np.float64


def test_windows_are_known_with_columns_added_or_with_y_as_an_array():
    X, y = ln.windows(walk(), 5, 1)
    other = np.random.default_rng(0).normal(size=len(X))
    for joined, first in (np.column_stack([other, X]), 1), (np.c_[other, other, X, other], 2):
        assert found(joined, y)[1][0].inputs == list(range(first, first + 5))
    X, y = ln.windows(pd.DataFrame(walk()), 5, 1)
    assert found(X, y.to_numpy().ravel())[1][0].outputs == [0]


def test_whole_numbers_that_drift_may_go_below_zero():
    X, y = ln.windows(320 - np.random.default_rng(0).poisson(0.45, 800).cumsum(), 5, 1)
    assert y[-1] < -30
    assert quick().fit(X[:600], y[:600]).predict(X[-1:]).item() == pytest.approx(y[-1, 0], abs=2)


def test_each_drifting_series_is_found_with_its_columns():
    noise = np.random.default_rng(0).normal(size=(1200, 1))
    series = np.c_[walk(), noise, 1e5 - 3 * walk(seed=1)]
    series[np.random.default_rng(1).random(series.shape) < 0.05] = np.nan
    X, y = ln.windows(series, 3, 2, covariates=np.arange(1200) % 7)
    overlap, drifts = found(X, y)
    assert overlap == 1
    assert [(d.inputs, d.outputs) for d in drifts] == [([0, 3, 6], [0, 3]), ([2, 5, 8], [2, 5])]
    with pytest.warns(UserWarning, match="column 3 of y belongs to a series whose level drifts"):
        assert [d.outputs for d in found(X, y, bounded=[3])[1]] == [[2, 5]]


def test_windows_that_begin_every_few_steps_share_one_level():
    X, y = ln.windows(walk(), 9, 6)
    overlap, (drift,) = found(X[::3], y[::3])
    assert (overlap, drift.inputs, drift.outputs) == (5, [*range(9)], [*range(6)])
    assert found(X[::6], y[::6])[0] == 0


def test_other_tables_have_no_drift():
    rng = np.random.default_rng(0)
    returning = signal.lfilter([1], [1, -0.9], rng.normal(size=2000))
    assert found(*ln.windows(returning, 5, 4)) == (3, [])
    time = np.arange(500.0)
    assert found(time[:, None], time + rng.normal(size=500)) == (0, [])
    coin = rng.integers(2, size=500)
    assert found(np.c_[coin, 1 - coin], np.c_[1 - coin, coin]) == (0, [])


@pytest.mark.parametrize("warm_start", [False, True])
def test_no_held_out_value_is_an_output_in_training(monkeypatch, warm_start):
    series = np.random.default_rng(0).normal(size=400)
    model = ln.NSON(validation_split="last", max_epochs=2, warm_start=warm_start, random_state=0)
    if warm_start:
        model.fit(*ln.windows(series[:250], 4, 6))
    seen = []

    def spy(planned, *arguments):
        seen.extend(planned)
        return jobs.run_jobs(planned, *arguments)

    monkeypatch.setattr(warm if warm_start else folds, "run_jobs", spy)
    model.fit(*ln.windows(series, 4, 6))
    assert len(seen) > 2
    for job in seen:
        trained = job.rows.load(job.runs).y
        z = np.array(
            [
                c.map.inverse(v)
                for c, v in zip(job.rows.outputs.columns, job.validation.z, strict=True)
            ]
        )
        held_steps = np.abs(z.reshape(-1, 1) - series).argmin(axis=1)
        trained_steps = np.flatnonzero(np.isin(series, trained))
        assert np.median(held_steps) > 300
        assert trained_steps.max() < np.sort(held_steps)[0] <= trained_steps.max() + 1


def test_overlapping_rows_held_out_at_random_get_a_warning():
    with pytest.warns(UserWarning, match="overlapping windows .* validation_split='last'"):
        quick(max_epochs=1).fit(*ln.windows(walk(100), 4, 3))


def test_too_short_a_series_to_hold_any_out_is_refused():
    with pytest.raises(ValueError, match="all share outputs with the held-out ones"):
        quick(validation_split="last").fit(*ln.windows(walk(50), 4, 30))


def test_series_at_a_similar_level_keep_their_own():
    assert [d.outputs for d in found(*ln.windows(walk(channels=2), 12, 2))[1]] == [
        [0, 2],
        [1, 3],
    ]


def test_a_drift_is_found_despite_float32_a_spike_or_dropped_rows():
    X, y = ln.windows(walk(), 12, 3)
    kept = np.random.default_rng(0).random(len(X)) < 0.7
    spiked = ln.windows(np.where(np.arange(1200) == 300, -999, walk()[:, 0]), 12, 3)
    for pair in (X.astype("float32"), y), spiked, (X[kept], y[kept]):
        overlap, (drift,) = found(*pair)
        assert (overlap, drift.outputs) == (2, [0, 1, 2])


def test_shuffled_windows_of_a_walk_with_drift_get_its_true_width():
    rng = np.random.default_rng(0)
    X, y = ln.windows(rng.normal(0.3, 1, 2000).cumsum(), 5, 1)
    rows = rng.permutation(1600)
    lower, upper = quick().fit(X[rows], y[rows]).posterior(X[1600:]).interval(0.9)
    assert np.median(upper - lower) == pytest.approx(3.29, rel=0.12)


@pytest.mark.filterwarnings("ignore:.*so their answers are guesses")
@pytest.mark.parametrize("seed", range(3))
def test_a_growing_price_with_lags_made_by_hand_is_covered(seed):
    price = 100 * np.exp(np.random.default_rng(seed).normal(0.003, 0.01, 1000).cumsum())
    rows = np.lib.stride_tricks.sliding_window_view(price, 4)
    model = ln.NSON(random_state=seed).fit(rows[:800, :3], rows[:800, 3])
    lower, upper = model.posterior(rows[800:, :3]).interval(0.9)
    assert np.mean((lower <= rows[800:, 3:]) & (rows[800:, 3:] <= upper)) >= 0.85
