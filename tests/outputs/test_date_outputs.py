"""Dates and times of day as outputs: read as seconds, and written back in their own type."""

import datetime as dt
import pickle
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from builders import quick

import lightnson as ln

pytestmark = pytest.mark.filterwarnings("error")

DAY = 86_400
PARIS = "Europe/Paris"
rng = np.random.default_rng(0)
# So far apart that hardly any two are the same. The first is a gap.
DAYS = [None, *(dt.date(2000, 1, 1) + dt.timedelta(int(d)) for d in rng.integers(9000, size=99))]
MIDNIGHTS = [day and dt.datetime.combine(day, dt.time()) for day in DAYS]
LOCAL = [day and day.replace(tzinfo=ZoneInfo(PARIS)) for day in MIDNIGHTS]
OFFSET = [day and day.replace(tzinfo=dt.timezone(dt.timedelta(hours=-5))) for day in MIDNIGHTS]
TIMES = [None, *(dt.time(*divmod(int(m), 60)) for m in rng.integers(1440, size=99))]

COLUMNS = {
    "pandas s": pd.Series(MIDNIGHTS, dtype="datetime64[s]"),
    "pandas ns": pd.Series(MIDNIGHTS, dtype="datetime64[ns]"),
    "pandas zone": pd.Series(LOCAL, dtype=f"datetime64[ms, {PARIS}]"),
    "pandas offset": pd.Series(OFFSET),
    "pandas dates": pd.Series(DAYS),
    "pandas times": pd.Series(TIMES),
    "pandas arrow zone": pd.Series(LOCAL, dtype=pd.ArrowDtype(pa.timestamp("ms", PARIS))),
    "pandas arrow date": pd.Series(DAYS, dtype="date32[pyarrow]"),
    "pandas arrow time": pd.Series(TIMES, dtype="time64[us][pyarrow]"),
    "polars date": pl.Series(DAYS),
    "polars ms": pl.Series(MIDNIGHTS, dtype=pl.Datetime("ms")),
    "polars zone": pl.Series(LOCAL).dt.cast_time_unit("ns"),
    "polars time": pl.Series(TIMES),
    "arrow date32": pa.array(DAYS),
    "arrow date64": pa.array(DAYS, pa.date64()),
    "arrow s": pa.array(MIDNIGHTS, pa.timestamp("s")),
    "arrow zone": pa.array(LOCAL, pa.timestamp("ns", PARIS)),
    "arrow offset": pa.array(OFFSET),
    "arrow time32": pa.array(TIMES, pa.time32("s")),
    "arrow time64": pa.array(TIMES, pa.time64("ns")),
}
FRAMES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table}


def fit(y, **settings):
    return quick(**{"max_epochs": 2} | settings).fit(None, y)


def cells(column):
    return column.to_pylist() if hasattr(column, "to_pylist") else column.to_list()


def dtype(column):
    return column.type if hasattr(column, "type") else column.dtype


def seconds(text):
    return pd.Timestamp(text).timestamp()


def is_whole(cell):
    """Whether a time of day is a whole minute, and a date a whole day."""
    if isinstance(cell, dt.time):
        return cell.second == cell.microsecond == 0
    return not isinstance(cell, dt.datetime) or cell.time() == dt.time()


@pytest.fixture(scope="module")
def stays():
    rng = np.random.default_rng(1)
    start = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(365, size=600), "D")
    end = start + pd.to_timedelta(rng.integers(20, 40, size=600), "D")
    return pd.DataFrame({"start": start.tz_localize(PARIS), "end": end, "x": rng.normal(size=600)})


@pytest.fixture(scope="module")
def model(stays):
    return fit(stays, max_epochs=30)


@pytest.mark.parametrize("name", COLUMNS)
def test_a_frame_gets_its_own_type_back(name):
    y = FRAMES[name.split()[0]]({"when": COLUMNS[name]})
    model = fit(y)
    p = model.posterior()
    draws = p.sample(300, random_state=0)
    drawn = p.to_frame(draws)
    assert type(drawn) is type(y)
    assert all(map(is_whole, cells(drawn["when"])))
    assert len(set(cells(drawn["when"]))) > 150
    np.testing.assert_array_equal(p.log_prob(drawn).ravel(), p.log_prob(draws).ravel())
    for result in draws, p.mean(), p.quantile([0.1, 0.9]), [[np.nan]]:
        assert dtype(p.to_frame(result)["when"]) == dtype(y["when"])

    filled = model.impute(None, y)["when"]
    assert dtype(filled) == dtype(y["when"])
    gap, *known = cells(filled)
    assert known == cells(y["when"])[1:]
    assert is_whole(gap)
    assert sorted(known)[25] < gap < sorted(known)[75]
    assert cells(model.impute(None, y[:1])["when"]) == [gap]


@pytest.mark.parametrize("y", [DAYS, MIDNIGHTS, LOCAL, TIMES])
def test_a_list_of_objects_is_filled_with_their_like(y):
    model = fit(y)
    gap, *known = model.impute(None, y, draw=True, random_state=0)
    assert known == y[1:]
    assert type(gap) is type(y[1])
    assert getattr(gap, "tzinfo", None) == getattr(y[1], "tzinfo", None)
    assert is_whole(gap)
    assert type(model.impute(None, [None])[0]) is type(y[1])
    p = model.posterior()
    assert p.to_frame(p.condition({0: y[1]}).mean()).iloc[0, 0] == y[1]


@pytest.mark.parametrize("unit", ["M", "D", "m", "ns"])
def test_an_array_keeps_its_unit(unit):
    y = np.array(DAYS, f"datetime64[{unit}]")
    model = fit(y)
    filled = model.impute(None, y)
    assert filled.dtype == y.dtype
    assert (filled[1:] == y[1:]).all()
    assert np.datetime64("2008") < filled[0] < np.datetime64("2017")
    p = model.posterior()
    assert p.to_frame(p.mean())["y0"].dtype.kind == "M"
    assert model.impute(None, np.array([np.nan]))[0] == pytest.approx(seconds("2012"), rel=0.1)


def test_numbers_are_seconds_on_the_column_s_own_clock(model):
    p = model.posterior()
    assert model.resolution_["start"] == model.resolution_["end"] == DAY
    midnight = pd.Timestamp("2024-07-01", tz=PARIS)
    spellings = midnight, midnight.tz_convert("Asia/Tokyo"), dt.date(2024, 7, 1)
    for start in *spellings, np.datetime64("2024-07-01"), pd.Series([midnight]):
        assert p.condition({"start": start}).mean()[0, 0] == seconds("2024-07-01")
    end = p.condition({"start": midnight}).mean()[0, 1]
    assert end == pytest.approx(seconds("2024-07-31"), abs=4 * DAY)


def test_dates_are_scored_as_their_seconds(model, stays):
    y = stays[:20]
    numbers = y.assign(
        start=y["start"].dt.tz_localize(None).map(seconds), end=y["end"].map(seconds)
    )
    assert model.score(None, y) == model.score(None, numbers)
    p = model.posterior()[[0] * 20]
    for question in p.log_prob, p.marginal_cdf, p.crps:
        np.testing.assert_array_equal(question(y), question(numbers.to_numpy()))
    alone = p.marginal("start")
    np.testing.assert_array_equal(alone.crps(y["start"].rename(None)), alone.crps(numbers["start"]))
    half = model.posterior().marginal_cdf({"start": dt.date(2024, 7, 1)})[0, 0]
    assert half == pytest.approx(0.5, abs=0.07)


def test_a_column_of_gaps_is_filled_with_dates(model, stays):
    y = stays[:10]
    for gap in None, np.nan:
        filled = model.impute(None, y.assign(start=gap))["start"]
        assert str(filled.dt.tz) == PARIS
        assert (filled - y["start"]).abs().max() < pd.Timedelta(days=20)
    in_tokyo = y.assign(start=y["start"].dt.tz_convert("Asia/Tokyo").where(y.index > 0))
    moved = model.impute(None, in_tokyo)["start"]
    assert moved.dtype == in_tokyo["start"].dtype
    assert moved[0] == filled[0]


def test_ranges_of_dates(model):
    p = model.posterior()
    first, last = pd.Timestamp("2024-03-25", tz=PARIS), pd.Timestamp("2024-04-03", tz=PARIS)
    drawn = p.to_frame(p.condition({"start": ln.Between(first, last)}).sample(500, random_state=0))
    assert set(drawn["start"]) == set(pd.date_range(first, last))
    before = np.exp(p.log_prob({"start": ln.Between(None, last)})).item()
    assert before == pytest.approx(p.marginal_cdf({"start": last})[0, 0], abs=0.01)


def test_a_gap_at_one_end_censors_a_date(stays):
    today = pd.Timestamp("2024-10-01")
    ended = stays["end"].where(stays["end"] <= today)
    y = ln.Between(ended.fillna(today), ended)
    filled = fit(y).impute(None, y, draw=True, random_state=0)
    assert filled[ended.notna()].equals(ended.dropna())
    assert filled[ended.isna()].min() >= today
    assert filled[ended.isna()].max() > today


def test_a_deadline_that_many_rows_have_is_an_end(stays):
    deadline = pd.Timestamp("2024-10-01")
    y = stays["end"].clip(upper=deadline)
    p = fit(y, max_epochs=30).posterior()
    drawn = p.to_frame(p.sample(1000, random_state=0))["end"]
    assert drawn.max() == deadline
    assert (drawn == deadline).mean() == pytest.approx((y == deadline).mean(), abs=0.07)


@pytest.mark.parametrize("n_days", [30, 3000])
@pytest.mark.parametrize("sign", [1, -1])
def test_1970_is_no_end(n_days, sign):
    days = sign * np.random.default_rng(0).integers(n_days, size=300)
    model = fit(days.astype("datetime64[D]"))
    beyond = np.array([-sign], "datetime64[D]")
    assert model.score(None, beyond) > model.score(None, np.array([0], "datetime64[D]")) - 1


def test_weeks_minutes_and_a_few_dates_stay_as_they_are():
    rng = np.random.default_rng(0)
    monday = pd.Timestamp("2024-01-01")
    terms = pd.to_datetime(["2023-09-04", "2024-01-08", "2024-04-15"])
    y = pd.DataFrame({"week": monday + pd.to_timedelta(7 * rng.integers(3000, size=200), "D")})
    y["minute"] = monday + pd.to_timedelta(rng.integers(10**6, size=200), "min")
    y["term"] = rng.choice(terms, 200)
    p = fit(y).posterior()
    drawn = p.to_frame(p.sample(500, random_state=0))
    assert set(drawn["week"].dt.day_name()) == {"Monday"}
    assert drawn["minute"].equals(drawn["minute"].dt.floor("min"))
    assert drawn["minute"].dt.minute.nunique() == 60
    assert set(drawn["term"]) == set(terms)


@pytest.mark.parametrize("step", [1, 30])
def test_a_time_of_day_stays_within_the_day(step):
    minutes = np.random.default_rng(0).normal(0, 200, 300) % 1440 // step * step
    y = [dt.time(*divmod(int(minute), 60)) for minute in minutes]
    draws = fit(y).posterior().sample(5000, random_state=0)
    assert 0 <= draws.min() <= 600
    assert DAY - 1800 <= draws.max() <= DAY - 60 * step
    assert not (draws % (60 * step)).any()


def test_hours_that_the_clock_skips_or_repeats(model):
    p = model.posterior().marginal("start")
    written = p.to_frame([seconds("2024-03-31 02:30"), seconds("2024-10-27 02:30")])["start"]
    assert list(map(str, written)) == ["2024-03-31 03:30:00+02:00", "2024-10-27 02:30:00+02:00"]


@pytest.mark.parametrize(
    ("y", "low", "high"),
    [
        (LOCAL, pd.Timestamp("2000-01-01", tz=PARIS), dt.date(2025, 1, 1)),
        (DAYS, np.datetime64("2000-01-01", "ns"), dt.datetime(2025, 1, 1)),
        ([dt.time(9 + m // 60, m % 60) for m in range(0, 480, 7)], dt.time(9), dt.time(17)),
    ],
)
def test_bounds_hold_and_are_saved(y, low, high, tmp_path):
    model = fit(y, bounds={0: (low, high)}, warm_start=True)
    p = model.posterior()
    draws = p.sample(2000, random_state=0)
    ends = (9 * 3600, 17 * 3600) if isinstance(low, dt.time) else map(seconds, ["2000", "2025"])
    np.testing.assert_array_equal(np.clip(draws, *ends), draws)
    model.save(tmp_path / "model")
    for copy in ln.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert copy.bounds == model.bounds
        assert copy.posterior().to_frame(draws).equals(p.to_frame(draws))
        assert copy.score(None, y) == model.score(None, y)
        assert copy.fit(None, y).score(None, y) == pytest.approx(model.score(None, y), abs=0.3)
    assert pickle.loads(pickle.dumps(p)).to_frame(draws).equals(p.to_frame(draws))


def test_dates_may_still_be_declared_labels():
    texts = ["2024-01-01", "2024-03-01"] * 20
    with pytest.raises(ValueError, match=r"dates as text.*pandas\.to_datetime.*'category'"):
        fit(texts)
    for y in texts, pd.Series(pd.to_datetime(texts)):
        model = fit(y, output_kinds={0: "category"})
        assert model.score(None, y) == pytest.approx(np.log(0.5), abs=0.05)


@pytest.mark.parametrize(
    ("known", "message"),
    [
        ({"end": "2024-05-01"}, "'end' of known holds text.*is a date.*to_datetime"),
        ({"end": dt.time(9)}, "holds times, but that output is a date"),
        ({"end": pd.Timestamp("2024-05-01", tz=PARIS)}, "has a time zone, but had none in fit"),
        ({"x": dt.date(2024, 5, 1)}, "holds dates, but that output is a number"),
        ({"x": ln.Between(dt.date(2024, 5, 1), None)}, "holds dates, but that output is a number"),
        ({"start": ln.Between(DAYS[1], LOCAL[2])}, "must be alike"),
        ({"end": ln.Between(DAYS[1], "2030-01-01")}, "must be alike"),
    ],
)
def test_a_value_of_another_type_is_refused(model, known, message):
    with pytest.raises(ValueError, match=message):
        model.posterior().condition(known)


@pytest.mark.parametrize(
    "spell", [dt.timedelta, pd.Timedelta(days=1).__mul__, np.timedelta64(1, "D").__mul__]
)
def test_bounds_and_steps_may_be_durations(spell):
    days = np.random.default_rng(0).integers(2, 30, size=200)
    y = pd.DataFrame({"stay": pd.to_timedelta(days, "D")})
    declared = {"bounds": {"stay": (spell(1), spell(30))}, "resolution": {"stay": spell(1)}}
    model = quick(**declared).fit(None, y).set_params(warm_start=True)
    in_seconds = quick(bounds={"stay": (DAY, 30 * DAY)}, resolution={"stay": DAY}).fit(None, y)
    assert model.score(None, y) == in_seconds.score(None, y)
    assert model.fit(None, y).resolution_ == {"stay": DAY}
    for argument, value in declared.items():
        with pytest.raises(ValueError, match="'stay' holds no durations"):
            quick(**{argument: value}).fit(None, {"stay": days})
