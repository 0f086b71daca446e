"""`Forecaster`, on simulated panels whose true forecasts are known."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import polars as pl
import pytest
from builders import rewrite
from scipy import stats

import lightnson as ln
from lightnson._estimators.forecasting.choosing import _seasons, find_origins
from lightnson._tables.panel import Columns, read_panel

NAMES = {"target": "y", "time": "t", "id": "id"}
STEPS = np.arange(1, 5)
pytestmark = pytest.mark.filterwarnings("ignore:.*so their answers are guesses")


def quick(horizon=4, **settings):
    return ln.Forecaster(horizon, **{"n_members": 1, "random_state": 0} | settings)


def long(values, times=None):
    """A table of series (n, T), or of a list of them."""
    parts = [
        pd.DataFrame({"id": f"s{i}", "t": range(len(own)) if times is None else times, "y": own})
        for i, own in enumerate(values)
    ]
    return pd.concat(parts, ignore_index=True)


def walks(n, length, seed):
    """Random walks that rise by half their steps' deviation, which differs by orders of size."""
    rng = np.random.default_rng(seed)
    sizes = 10 ** rng.uniform(-3, 5, (n, 1))
    return sizes * (rng.normal(0, 100, (n, 1)) + rng.normal(0.5, 1, (n, length)).cumsum(1)), sizes


@pytest.fixture(scope="module")
def model():
    return quick(history=60).fit(long(walks(30, 200, 0)[0]), **NAMES)


def test_walks_of_any_size_and_level_get_their_true_forecasts(model):
    values, sizes = walks(200, 100, 1)
    values[::2] += 1e7 * sizes[::2]
    forecast = model.forecast(long(values))
    errors = (forecast.mean() - values[:, -1:]) / sizes - 0.5 * STEPS
    assert (np.sqrt(np.mean(errors**2, axis=0) / STEPS) < 0.35).all()
    lower, upper = forecast.interval(0.8)
    widths = np.median((upper - lower) / sizes, axis=0)
    np.testing.assert_allclose(widths, 2 * stats.norm.ppf(0.9) * np.sqrt(STEPS), rtol=0.15)


def test_a_forecast_moves_and_stretches_with_its_series(backend):
    values, _ = walks(8, 80, 0)
    fitted = quick(history=16).fit(long(values), **NAMES)
    framing = fitted._model.framing  # every window's level and spread are to read as the same
    blind = replace(framing, size_limits=framing.size_limits[:2] * 2)
    fitted._model = fitted._model._replace(framing=blind)
    before = fitted.forecast(long(values[:2, :-4]))
    after = fitted.set_params(backend=backend).forecast(long(1e9 * values[:2, :-4] - 5e12))
    np.testing.assert_allclose((after.mean() + 5e12) / 1e9, before.mean(), rtol=1e-4)
    log_prob = after.log_prob(1e9 * values[:2, -4:] - 5e12) + 4 * np.log(1e9)
    np.testing.assert_allclose(log_prob, before.log_prob(values[:2, -4:]), atol=1e-3)


def test_the_total_covers_where_added_intervals_are_too_wide():
    rng = np.random.default_rng(0)
    values = rng.normal(50, 1, (600, 108))
    forecast = quick(8).fit(long(values[:40, :100]), **NAMES).forecast(long(values[:, :100]))
    totals = values[:, 100:].sum(axis=1)
    lower, upper = np.quantile(forecast.sample(500, random_state=0).sum(axis=-1), [0.1, 0.9], 0)
    assert np.mean((lower < totals) & (totals < upper)) == pytest.approx(0.8, abs=0.06)
    lower, upper = (ends.sum(axis=1) for ends in forecast.interval(0.8))
    assert np.mean((lower < totals) & (totals < upper)) > 0.98


def test_the_total_and_the_band_of_a_walk_cover(model):
    values, _ = walks(600, 104, 2)
    forecast, truth = model.forecast(long(values[:, :100])), values[:, 100:]
    ranks = np.mean(forecast.sample(500, random_state=0).sum(axis=-1) < truth.sum(axis=1), axis=0)
    assert np.mean(np.abs(ranks - 0.5) < 0.4) == pytest.approx(0.8, abs=0.06)
    lower, upper = forecast.interval(0.8, joint=True)
    assert ((lower < truth) & (truth < upper)).all(axis=1).mean() == pytest.approx(0.8, abs=0.07)


def test_knowing_tomorrow_moves_the_days_after(model):
    values, sizes = walks(40, 100, 3)
    tomorrow = values[:, -1] + 2 * sizes[:, 0]
    known = model.forecast(long(values)).condition({"y[t+1]": tomorrow})
    rises = (known.mean() - tomorrow[:, None]) / sizes
    np.testing.assert_allclose(np.median(rises, axis=0), 0.5 * (STEPS - 1), atol=0.3)
    assert known[:2].to_long_frame()["q0.05"][[0, 4]].tolist() == tomorrow[:2].tolist()


def test_one_step_has_a_density_in_the_users_units():
    values, sizes = walks(1, 400, 0)
    forecast = quick(1).fit(values[0]).forecast(values[0])
    grid = values[0, -1] + sizes[0] * np.linspace(-40, 40, 4001)
    density = np.exp(forecast.log_prob(grid[:, None]))
    assert np.trapezoid(density, grid) == pytest.approx(1, abs=1e-3)
    assert forecast.mean().item() == pytest.approx(
        grid @ density / density.sum(), abs=0.01 * sizes.item()
    )


def test_counts_of_every_size_are_whole_and_have_their_chances():
    rng = np.random.default_rng(0)
    rates = np.repeat([0.05, 0.5, 3, 40, 2e6], 12)
    table = long(rng.poisson(rates[:, None], (60, 200)))
    forecast = quick().fit(table, **NAMES).forecast(table)
    draws = forecast.sample(1000, random_state=0)
    assert (draws == draws.round()).all()
    assert draws.min() == 0
    assert forecast.to_frame(draws[0]).dtypes.eq("int64").all()
    by_rate = draws.reshape(1000, 5, -1)
    np.testing.assert_allclose(by_rate.mean(axis=(0, 2)), rates[::12], rtol=0.15, atol=0.02)
    np.testing.assert_allclose((by_rate == 0).mean(axis=(0, 2)), np.exp(-rates[::12]), atol=0.08)
    paths = np.indices((7,) * 4).reshape(4, -1).T
    assert np.exp(forecast[0].log_prob(paths)).sum() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("kind", ["counts", "amounts"])
def test_one_series_that_is_mostly_zero_gets_its_mean_and_may_leave_zero(kind):
    rng = np.random.default_rng(0)
    series = rng.poisson(0.05, (40, 800))
    if kind == "amounts":
        series = (rng.random(series.shape) < 0.3) * rng.gamma(1, 5, series.shape)
    fitted = quick().fit(long(series[:1]), **NAMES)
    draws = fitted.forecast(long(series)).sample(500, random_state=0)
    assert draws.mean() == pytest.approx(series[0].mean(), rel=0.25)
    assert (draws > 0).mean() == pytest.approx((series[0] > 0).mean(), rel=0.25)
    busy = long(rng.poisson(1000, (10, 800)))
    np.testing.assert_allclose(fitted.forecast(busy).mean(), 1000, rtol=0.05)


def test_an_amount_that_rests_on_zero_stays_there():
    rng = np.random.default_rng(0)
    sun = np.maximum(np.sin(np.arange(1500) * np.pi / 6), 0) * rng.uniform(0.5, 1, 1500)
    sun[sun < 1e-9] = 0
    fitted = quick(12).fit(sun)
    draws = fitted.forecast(sun).sample(1000, random_state=0)[:, 0]
    assert draws.min() == 0
    assert (draws[:, 7:] == 0).mean() > 0.95
    assert draws[:, 3].mean() == pytest.approx(0.75, abs=0.08)


def test_flat_and_very_short_series_get_wide_answers_round_their_values():
    rng = np.random.default_rng(0)
    fitted = quick().fit(long(100 + rng.normal(0, 10, (30, 100))), **NAMES)
    lower, upper = fitted.forecast(long([[70.5] * 50, [70.5], [69.0, 72.0]])).interval(0.9)
    assert ((lower > 0) & (lower < 70) & (upper > 71) & (upper - lower > 15) & (upper < 140)).all()
    lower, upper = quick().fit([7.5] * 60).forecast([7.5] * 60).interval(0.9)
    assert ((lower <= 7.5) & (upper >= 7.5) & (upper - lower < 3)).all()


def test_a_season_and_known_offers_are_used_in_a_ragged_shuffled_table():
    rng = np.random.default_rng(0)
    days = pd.date_range("2023-01-01", periods=304)
    parts = []
    for shop in range(12):
        own = pd.DataFrame({"id": shop, "t": days, "offer": rng.random(304) < 0.2})
        own["mean"] = 100 + 30 * shop + 20 * (days.day_of_week > 4) + 25 * own["offer"]
        own["y"] = np.where(days < days[300], rng.normal(own["mean"], 2), np.nan)
        own.loc[rng.integers(100, 290, 3), "y"] = np.nan
        parts.append(own[10 * shop :].drop(index=200))
    table = pd.concat(parts).sample(frac=1, random_state=0)
    with pytest.warns(UserWarning, match="skip 12 steps"):
        fitted = quick(n_members=2).fit(table, **NAMES, covariates=["offer"])
    with pytest.warns(UserWarning, match="skip 12 steps"):
        forecast = fitted.forecast(table)
    assert forecast.to_frame(forecast.mean()).index.tolist() == table["id"].unique().tolist()
    found = forecast.to_long_frame([0.1]).merge(table, on=["id", "t"], suffixes=("", " true"))
    assert len(found) == 48
    assert found["y"].isna().all()
    assert np.sqrt(np.mean((found["mean"] - found["mean true"]) ** 2)) < 4
    with (
        pytest.warns(UserWarning, match="skip"),
        pytest.raises(ValueError, match=r"series \d+ has 3"),
    ):
        fitted.forecast(table[table["t"] < days[-1]])


def test_a_static_covariate_needs_no_future_rows_and_may_be_missing():
    rng = np.random.default_rng(0)
    signs = np.resize([1, -1], 200)
    table = long(100 + 3 * signs[:, None] * np.arange(12) + rng.normal(size=(200, 12)))
    table["kind"] = np.where(signs > 0, "up", "down").repeat(12)
    table["size"] = np.append(np.nan, rng.random(199)).repeat(12)
    fitted = quick(2).fit(table, **NAMES, covariates=["kind", "size"])
    new = long([[100.5], [100.5]]).assign(kind=["up", "down"], size=0.5)
    np.testing.assert_allclose(fitted.forecast(new).mean()[:, 1], [106.5, 94.5], atol=3)


def test_a_past_spike_and_a_late_start_change_little():
    values = np.random.default_rng(0).poisson(100, 400).astype(float)
    fitted = quick().fit(np.append(np.full(1000, np.nan), values))
    values[-6] = 1000
    quantiles = fitted.forecast(values).quantile([0.05, 0.5, 0.95]).mean(axis=(1, 2))
    np.testing.assert_allclose(quantiles, stats.poisson(100).ppf([0.05, 0.5, 0.95]), atol=7)


def test_a_table_whose_times_may_have_been_forgotten_gets_a_warning():
    with pytest.warns(UserWarning, match="time is not given"):
        quick().fit(long(walks(2, 40, 0)[0]), target="y", id="id")


def test_a_few_short_series_beat_their_last_season():
    rng = np.random.default_rng(0)
    months = np.arange(66)
    truth = 50 + 0.3 * months + 8 * np.sin(np.pi * (months + rng.integers(12, size=(5, 1))) / 6)
    values = rng.normal(truth, 2)
    table = long(values[:, :60], pd.date_range("2019-01", periods=60, freq="MS"))
    means = quick(6, n_members="auto").fit(table, **NAMES).forecast(table).mean()
    assert (
        np.abs(means - truth[:, 60:]).mean() < 0.6 * np.abs(values[:, 48:54] - truth[:, 60:]).mean()
    )


NEW_YORK = pd.date_range("2024-01-20", periods=64, tz="America/New_York")
CALENDARS = {
    "months": pd.date_range("2019-01-01", periods=64, freq="MS"),
    "month ends": pd.date_range("2019-01-31", periods=64, freq="ME"),
    "last working days": pd.date_range("2019-01-01", periods=64, freq="BME"),
    "first working days": pd.date_range("2019-01-01", periods=64, freq="BMS"),
    "quarters": pd.period_range("2000Q1", periods=64, freq="Q"),
    "years": pd.Index(range(1950, 2014)),
    "weeks": pd.date_range("2024-01-07", periods=64, freq="W"),
    "working days": pd.bdate_range("2024-01-03", periods=64),
    "local midnights": NEW_YORK,
    "local midnights in UTC": NEW_YORK.tz_convert("UTC"),
    "hours as clocks go back": pd.date_range("2024-10-24 13:00", periods=64, freq="h", tz="CET"),
    "dates": pd.Index(pd.date_range("2024-01-01", periods=64).date),
}


@pytest.mark.parametrize("name", CALENDARS)
def test_calendars_have_no_gaps_and_go_on(name):
    times, values = CALENDARS[name], walks(2, 60, 0)[0]
    table = long(values, times[:60])
    found = quick(history=4).fit(table, **NAMES).forecast(table).to_long_frame()
    assert found["t"].tolist() == [*times[60:]] * 2
    assert found["t"].dtype == table["t"].dtype
    series = pd.Series(values[0], times[:60])
    assert quick(history=4).fit(series).forecast(series).to_long_frame()["time"][3] == times[-1]


def test_polars_text_dates_and_two_ids_give_the_same_forecast():
    table = long(walks(4, 50, 0)[0], pd.date_range("2024-01-01", periods=50))
    expected = quick().fit(table, **NAMES).forecast(table).to_long_frame()
    other = pl.DataFrame(
        {
            "a": np.arange(200) // 100,
            "b": list(("x" * 50 + "y" * 50) * 2),
            "y": table["y"].to_numpy(),
        }
    ).with_columns(t=pl.Series(table["t"].astype(str).tolist()))
    found = quick().fit(other, time="t", id=["a", "b"]).forecast(other).to_long_frame()
    assert found.columns == ["a", "b", "t", "mean", "q0.05", "q0.5", "q0.95"]
    assert found.row(-1)[:3] == (1, "y", expected["t"].iloc[-1])
    np.testing.assert_array_equal(found["mean"], expected["mean"])


def test_a_backtest_uses_no_value_after_its_origins(model):
    values, _ = walks(10, 120, 4)
    spoilt = values.copy()
    spoilt[:, -4:] = -1e6 * values[:, -4:]
    fair, unfair = (model.backtest(long(own), n_windows=1) for own in (values, spoilt))
    assert fair["width"] == unfair["width"]
    assert unfair["coverage"]["y[t+1]"] == 0 < fair["coverage"]["y[t+1]"]


def test_no_held_out_value_is_in_a_training_window():
    panel = read_panel(long([np.arange(n) for n in (9, 40, 200)]), Columns.of("y", "t", "id", None))
    train, held, before = find_origins(panel, 6, np.random.default_rng(0))
    places = np.arange(len(panel.values), dtype=float)
    seen = before.around(places + 0 * before.values, train, np.arange(-400, 7))
    assert not np.isin(panel.around(places, held, np.arange(1, 7)), seen).any()


def test_a_history_may_be_longer_than_the_stretch_in_which_seasons_are_sought():
    wave = np.sin(2 * np.pi * np.arange(9000) / 24)
    panel = read_panel(long([wave]), Columns.of("y", "t", "id", None))
    assert _seasons(panel, 4000, np.random.default_rng(0)) == [24]


def test_it_is_saved_and_pickled_with_its_answers(model, tmp_path):
    table = long(walks(3, 70, 5)[0])
    forecast = model.forecast(table)
    model.save(tmp_path / "model")
    for again in ln.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert (again.horizon, again.history_) == (4, 60)
        np.testing.assert_array_equal(again.forecast(table).mean(), forecast.mean())
    assert (
        pickle.loads(pickle.dumps(forecast[1:]))
        .to_long_frame()
        .equals(forecast[1:].to_long_frame())
    )
    rewrite(tmp_path / "model", lambda header, _: header["framing"].update(season=0))
    with pytest.raises(ValueError, match="its frames or its clock are bad"):
        ln.load(tmp_path / "model")


TABLE = long(np.arange(60.0).reshape(2, 30) ** 1.5)


@pytest.mark.parametrize(
    ("table", "names", "message"),
    [
        (pd.concat([TABLE, TABLE[35:36]]), {}, "rows 35 and 60 .* the series 's1' at 5"),
        (TABLE, {"id": None}, "both for the series at 0.*id="),
        (TABLE, {"time": "day"}, "lacks the columns 'day'"),
        (TABLE.assign(z=1.0), {"target": None}, "name the column to forecast"),
        (TABLE.assign(y="a"), {}, "'y' of table must hold numbers"),
        (TABLE.assign(z=TABLE["y"]), {"covariates": "z"}, "give the future away"),
        (TABLE, {"covariates": ["y"]}, "named twice"),
        (TABLE.assign(t=TABLE["t"] / 7), {}, "must hold dates or whole numbers"),
        (TABLE.assign(t=202001 + TABLE["t"] // 12 * 88 + TABLE["t"]), {}, "dates as numbers"),
        (TABLE.assign(t=10 * TABLE["t"] + 3 * (TABLE.index == 37)), {}, "even steps.*'s1' at 73"),
        (
            TABLE.assign(id=TABLE["id"].mask(TABLE.index == 3)),
            {},
            "'id' of table is empty in row 3",
        ),
        (TABLE[TABLE["t"] < 7], {}, "too short, or too full of gaps, to learn 4 steps"),
        (TABLE.assign(y=np.nan), {}, "too short, or too full of gaps, to learn 4 steps"),
        (TABLE[:0], {}, "has no rows"),
    ],
)
def test_bad_tables_are_refused_with_their_cause(table, names, message):
    with pytest.raises(ValueError, match=message):
        quick().fit(table, **NAMES | names)


@pytest.mark.parametrize("row", [1, "s1"])
def test_a_fan_has_the_history_and_the_intervals(model, row):
    plt = pytest.importorskip("matplotlib.pyplot")
    values, _ = walks(2, 70, 6)
    forecast = model.forecast(long(values))
    with pytest.raises(ValueError, match="unknown series 's2'"):
        ln.plot.fan(forecast, "s2")
    ax = ln.plot.fan(forecast, row, levels=[0.8])
    np.testing.assert_array_equal(ax.lines[0].get_data(), [range(46, 70), values[1, -24:]])
    corners = ax.collections[0].get_paths()[0].vertices
    np.testing.assert_allclose(np.unique(corners[:, 1]), np.unique(forecast[1].interval(0.8)))
    assert ax.get_title() == "s1"
    plt.close(ax.figure)


def test_durations_are_refused_as_times():
    table = long(walks(1, 40, 0)[0], pd.to_timedelta(np.arange(40), "h"))
    with pytest.raises(ValueError, match=r"'t'.* holds durations"):
        quick().fit(table, **NAMES)
    with pytest.raises(ValueError, match=r"index.* holds durations"):
        quick().fit(table.set_index("t")["y"])


def test_a_forecast_of_series_that_dates_name_is_pickled(model):
    table = long(walks(2, 70, 6)[0])
    table["id"] = pd.to_datetime(table["id"].map({"s0": "2024-01-01", "s1": "2024-02-01"}))
    frame = pickle.loads(pickle.dumps(model.forecast(table))).to_long_frame()
    assert frame["id"].unique().tolist() == table["id"].unique().tolist()


def test_a_backtest_of_short_series_hides_at_most_a_third_by_default():
    table = long(walks(10, 20, 0)[0])
    model = quick(3).fit(table, **NAMES)
    assert model.backtest(table) == model.backtest(table, n_windows=2)
