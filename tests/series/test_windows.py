"""`windows`, against slices taken by hand."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from builders import seeds
from hypothesis import given

import lightnson as ln


@given(seed=seeds)
def test_a_row_has_the_past_in_x_and_the_future_in_y(seed):
    rng = np.random.default_rng(seed)
    history, horizon, channels = rng.integers(1, 5, 3).tolist()
    series = rng.normal(size=(history + horizon + rng.integers(6), channels))
    series[rng.random(series.shape) < 0.2] = np.nan
    known = rng.normal(size=(len(series), 2))
    X, y = ln.windows(series, history, horizon, covariates=known)
    assert len(X) == len(y) == len(series) - history - horizon + 1
    for i, (inputs, outputs) in enumerate(zip(X, y, strict=True)):
        future = slice(i + history, i + history + horizon)
        np.testing.assert_array_equal(inputs, np.append(series[i : i + history], known[future]))
        np.testing.assert_array_equal(outputs, series[future].ravel())
    assert not np.shares_memory(X, series)


def test_the_input_for_a_forecast_is_the_row_that_training_would_have_had():
    series = np.arange(20.0)
    known = 100 + series
    X, _ = ln.windows(series, history=4, horizon=3, covariates=known)
    recent, nothing = ln.windows(series[:-3], history=4, horizon=0, covariates=known)
    np.testing.assert_array_equal(recent[-1], X[-1])
    assert nothing.shape == (14, 0)
    assert ln.windows(series, history=4, horizon=0)[0][-1].tolist() == [16, 17, 18, 19]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_frames_give_frames_with_named_steps(frame):
    days = np.datetime64("2024-01-01", "us") + np.arange(5) * np.timedelta64(1, "D")
    series = frame({"day": days, "a": [1, 2, 3, 4, 5], "b": [10.0, 20, 30, 40, 50]})
    known = frame({"day": days, "kind": ["u", "v", "w", "x", "y"]})
    X, y = ln.windows(series, history=2, horizon=2, covariates=known)
    assert type(X) is type(y) is type(series)
    X, y = (pa.table(part).to_pydict() for part in (X, y))
    assert [*X] == ["a[t-1]", "b[t-1]", "a[t]", "b[t]", "day[t+1]", "kind[t+1]", "kind[t+2]"]
    assert y == {"a[t+1]": [3, 4], "b[t+1]": [30, 40], "a[t+2]": [4, 5], "b[t+2]": [40, 50]}
    assert X["b[t-1]"] == [10, 20]
    assert X["kind[t+2]"] == ["x", "y"]
    assert [day.day for day in X["day[t+1]"]] == [3, 4]


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_categorical_covariate_stays_one(frame):
    known = pd.DataFrame({"shift": pd.Categorical([0, 1, 2, None] * 15)})
    series = frame({"load": np.random.default_rng(0).normal(size=60)})
    X, y = ln.windows(series, history=2, horizon=1, covariates=known)
    model = ln.NSON(n_members=1, max_epochs=1).fit(X, y)
    assert model.input_kinds_["shift[t+1]"] == "categorical"
    assert pa.table(X)["shift[t+1]"][:4].to_pylist() == ["2", None, "0", "1"]
    assert model.output_names_ == ["load[t+1]"]


def test_labels_that_end_like_a_whole_float_stay_apart():
    known = pd.DataFrame({"release": pd.Categorical(["v1", "v1.0"] * 2)})
    X, _ = ln.windows(np.arange(4.0), history=1, horizon=1, covariates=known)
    assert X["release[t+1]"].tolist() == ["v1.0", "v1", "v1.0"]


def test_covariates_with_times_but_no_rows_are_refused_by_name():
    series = pd.Series(np.arange(4.0), pd.date_range("2024", periods=4), name="load")
    with pytest.raises(ValueError, match="covariates must cover"):
        ln.windows(series, history=1, horizon=1, covariates=series[:0].rename("price"))


TIMES = {
    "hours": pd.date_range("2024-03-30", periods=40, freq="h", tz="Europe/Berlin"),
    "days": pd.date_range("2024-03-10", periods=40, freq="D", tz="Europe/Berlin"),
    "months": pd.date_range("2020-01-01", periods=40, freq="MS"),
    "month ends": pd.date_range("2020-01-31", periods=40, freq="ME"),
    "years": pd.date_range("1980-01-01", periods=40, freq="YS"),
    "quarters": pd.period_range("2000Q1", periods=40, freq="Q"),
}


@pytest.mark.parametrize("times", TIMES)
def test_skipped_times_are_gaps(times):
    whole = pd.Series(np.arange(40.0), TIMES[times], name="v")
    known = pd.Series(np.arange(100.0, 140), TIMES[times], name="k")
    whole.iloc[[7, 8, 30]] = np.nan
    expected = ln.windows(whole, history=5, horizon=2, covariates=known)
    assert expected[0].index.equals(whole.index[4:-2])
    with pytest.warns(UserWarning, match="skip 3 steps, which are now gaps"):
        found = ln.windows(whole.dropna(), history=5, horizon=2, covariates=known)
    for ours, truth in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, truth)
        assert [*ours.columns] == [*truth.columns]


def test_times_as_text_in_a_column_show_the_gaps():
    series = pl.DataFrame({"day": ["2024-01-01", "2024-01-02", "2024-01-04"], "v": [1, 2, 4]})
    with pytest.warns(UserWarning, match="skip 1 steps"):
        X, _ = ln.windows(series, history=4, horizon=0)
    np.testing.assert_array_equal(X.to_numpy(), [[1, 2, np.nan, 4]])


def test_dropped_rows_without_times_get_a_warning():
    with pytest.warns(UserWarning, match="as after dropna"):
        ln.windows(pd.Series([1, 2, np.nan, 4, 5.0]).dropna(), history=1, horizon=1)


def dated(*times):
    return pd.Series(np.arange(len(times), dtype=float), pd.to_datetime([*times]))


VALUES = np.arange(10.0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"history": 0}, "history must be an integer of at least 1"),
        ({"horizon": -1}, "horizon must be an integer of at least 0"),
        ({"history": 10}, "series has 10 steps, but one window needs 11"),
        ({"series": []}, "series has 0 steps"),
        ({"series": [1, np.inf, 2, 3]}, "infinite in row 1"),
        ({"series": {"v": VALUES, "shop": ["a"] * 10}}, "has the columns 'shop'"),
        ({"series": dated("2024-01-02", "2024-01-01", "2024-01-03")}, "must rise .* row 1"),
        ({"series": dated("2024-01-01", "2024-01-01", "2024-01-02")}, "must rise .* row 1"),
        ({"series": dated("2024-01-01", "2024-01-03", "2024-01-06")}, "do not lie on even steps"),
        ({"covariates": VALUES[:9] * 2}, "covariates must cover the 10 rows"),
        ({"covariates": VALUES * 2, "horizon": 0}, "must go on beyond the end"),
        ({"covariates": np.c_[2 * VALUES, VALUES]}, "'x1' of covariates is also in series"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        ln.windows(**{"series": VALUES, "history": 2, "horizon": 1} | arguments)


def test_an_index_of_text_or_of_dates_holds_times():
    days = ["2020-01-05", "2020-01-04", "2020-01-02", "2020-01-01"]
    for index in days, pd.to_datetime(days).date:
        with pytest.raises(ValueError, match="must rise from row to row"):
            ln.windows(pd.Series([5.0, 4, 2, 1], index), 2, 1)
    with pytest.warns(UserWarning, match="does not rise evenly"):
        ln.windows(pd.Series([5.0, 4, 2], [2022, 2021, 2020]), 2, 1)


@pytest.mark.parametrize("step", ["D", "h", "BME", "BMS"])
def test_a_column_of_zoned_times_is_regular_across_a_change_of_the_clocks(step):
    times = pd.date_range("2020-03-28", periods=60, freq=step, tz="Europe/Berlin")
    _, y = ln.windows(pd.DataFrame({"t": times, "v": np.arange(60.0)}), 1, 1)
    assert y["v[t+1]"].tolist() == list(range(1, 60))


def test_what_cannot_be_matched_or_would_leak_is_refused():
    hours = pd.date_range("2020-01-01", periods=9, freq="h")
    series = pd.Series(np.arange(9) / 7, hours, name="v")
    refused = {
        "times with a zone": (series.tz_localize("America/New_York"), (series * 2).rename("c")),
        "several columns of times": (series, pd.DataFrame({"a": hours, "b": hours})),
        "also in series": (series.mask(series == 1), series.astype("float32").rename("c")),
        "index of several levels": (pd.concat({"a": series, "b": series}), None),
    }
    for message, (values, covariates) in refused.items():
        with pytest.raises(ValueError, match=message):
            ln.windows(values, 2, 1, covariates=covariates)


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_long_table_gives_each_series_its_own_windows(frame):
    columns = {
        "shop": [*"bababbcb"],
        "day": [4, 2, 1, 1, 2, 3, 1, 5],
        "sales": [14.0, 22, 11, 21, 12, 13, 31, 15],
        "offer": [4.5, 0, 1.5, 0, 2.5, 3.5, 0, 5.5],
    }
    X, y = ln.windows(frame(columns), 1, 1, id="shop", time="day", covariates=["offer"])
    assert [*X.columns, *y.columns] == ["sales[t]", "offer[t+1]", "sales[t+1]"]
    expected = [[11, 2.5, 12], [12, 3.5, 13], [13, 4.5, 14], [14, 5.5, 15], [21, 0, 22]]
    np.testing.assert_array_equal(np.hstack([X.to_numpy(), y.to_numpy()]), expected)
    if frame is pd.DataFrame:
        assert X.index.tolist() == [2, 4, 5, 0, 3]


def test_local_midnights_that_are_stored_in_utc_are_daily():
    days = pd.date_range("2024-01-01", periods=400, tz="America/New_York").tz_convert("UTC")
    _, y = ln.windows(pd.Series(np.arange(400.0), days, name="v"), 1, 1)
    assert y["v[t+1]"].tolist() == list(range(1, 400))
