"""Dates in text are read as the moments that they name, or refused. They are never labels."""

import numpy as np
import pandas as pd
import pytest
from builders import quick

RNG = np.random.default_rng(0)
HOURS = pd.Series(pd.Timestamp("2023-01-01") + pd.to_timedelta(RNG.integers(9000, size=30), "h"))
TIMES = pd.concat([HOURS] * 3, ignore_index=True)  # they repeat, as labels would
Y = RNG.normal(size=len(TIMES))


def fit(column):
    return quick(hidden=(4,), max_epochs=1).fit(pd.DataFrame({"day": column}), Y)


def assert_read_as(texts, times):
    model = fit(texts)
    assert model.input_kinds_ == {"day": "date"}
    expected = fit(times).predict(pd.DataFrame({"day": times}))
    np.testing.assert_array_equal(model.predict(pd.DataFrame({"day": texts})), expected)


def written(form):
    return [form.format(t) for t in TIMES]


@pytest.mark.parametrize(
    ("form", "unit"),
    [
        ("{0.year}-{0.month}-{0.day}", "D"),
        ("{:%Y%m%d}", "D"),
        ("{:%d%b%Y}", "D"),
        ("{:%Y-%b-%d}", "D"),
        ("{:%A, %B %d, %Y}", "D"),
        ("{0.day}th of {0:%B %Y}", "D"),
        ("{0.year}年{0.month}月{0.day}日", "D"),
        ("{:%Y/%m/%d %H:%M}", "h"),
        ("{:%d %b %Y %H:%M}", "h"),
        ("{:%b %d %Y  %I:%M%p}", "h"),
        ("{:%B %d, %Y at %I:%M\u202f%p}", "h"),
        ("{:%a %b %d %H:%M:%S %Y}", "h"),
        ("{:%Y%m%d%H%M%S}", "h"),
        ("{:%Y_%m_%d}", "D"),
        ("{:%Y:%m:%d %H:%M:%S}", "h"),
        ("{:%I:%M %p, %b %d %Y}", "h"),
        ("{:%H:%M %Y-%m-%d}", "h"),
        ("{:%Y-%m}", "M"),
        ("{:%m/%Y}", "M"),
        ("{:%B %Y}", "M"),
        ("{0.year}Q{0.quarter}", "Q"),
    ],
)
def test_forms_with_one_meaning_are_read(form, unit):
    assert_read_as(written(form), TIMES.dt.to_period(unit).dt.start_time)


def test_years_among_quarters_are_read_as_their_first_days():
    quarters = TIMES.dt.to_period("Q")
    texts = [str(quarter).removesuffix("Q1") for quarter in quarters]
    assert {len(text) for text in texts} == {4, 6}
    assert_read_as(texts, quarters.dt.start_time)


@pytest.mark.parametrize(
    ("form", "zone"),
    [
        ("{:%Y-%m-%d %H:%M:%S} UTC", "UTC"),
        ("{:%a, %d %b %Y %H:%M:%S} GMT", "UTC"),
        ("{:%Y/%m/%d %H:%M:%S.%f} +0530", "+05:30"),
        ("{:%d %b %Y %H:%M} UTC-3", "-03:00"),
    ],
)
def test_zones_in_text_are_read(form, zone):
    assert_read_as(written(form), TIMES.dt.tz_localize(zone))


@pytest.mark.parametrize(
    "form",
    [
        "{:%d-%b-%y}",
        "{:%d%b%y}",
        "{:%b-%y}",
        "{:%d %b}",
        "{:%m/%y}",
        "{:%d/%m}",
        "{:%d_%m_%Y}",
        "{:%H:%M %d/%m/%Y}",
        "{:%b %d, %y %H:%M}",
        "{:%a %d/%m/%Y}",
        "{:%d. %m. %Y}",
        "{:%m/%d %H:%M}",
        "{:%Y-%m-%d %H:%M} EST",
        "{0.day}. Oktober {0.year}",
        "{0.day} de enero de {0.year}",
    ],
)
def test_forms_that_need_a_guess_are_refused(form):
    with pytest.raises(ValueError, match=r"'day' of X holds dates as text.*parse it first"):
        fit(written(form))


def test_a_few_dates_beside_a_marker_are_refused():
    with pytest.raises(ValueError, match="'day' of X holds dates, but 'open' is not one"):
        fit(["2024-01-31", "2024-02-29", "open"] * 30)


def test_times_with_and_without_a_zone_in_one_column_are_named():
    with pytest.warns(UserWarning, match="'day' of X has times with a zone and times without"):
        fit(["2024-01-31 09:00", "2024-01-31 09:00Z", "2024-02-01 09:00"] * 30)


@pytest.mark.parametrize(
    "labels",
    [
        ["Jan", "Feb", "May"],
        ["2009-10", "2010-11", "2011-12"],
        ["Gen 1", "Gen 2", "Set 3"],
        ["18-24", "25-34", "35-44"],
        ["09/10", "10/11", "11/12"],
        ["50/50", "60/40", "10/90"],
        ["09:00 - 17:00", "9 am - 5 pm", "10:00 shift"],
        ["10_20_30", "11_21_31", "12_22_32"],
        ["Q1", "Q2", "Q3"],
        ["5 Market Street", "12 Mayfair", "1 Junction"],
    ],
)
def test_labels_that_resemble_dates_stay_labels(labels):
    assert fit(labels * 30).input_kinds_ == {"day": "categorical"}


@pytest.mark.parametrize("spell", [pd.Series, lambda durations: list(durations.to_pytimedelta())])
def test_durations_and_plain_numbers_are_not_mixed_silently(spell):
    days = np.arange(len(Y))
    durations = spell(pd.to_timedelta(days, "D"))
    with pytest.warns(UserWarning, match="'day' of X held durations in fit, but holds plain"):
        fit(durations).predict({"day": days})
    with pytest.warns(UserWarning, match="'day' of X held plain numbers in fit, but holds dur"):
        fit(86_400 * days).predict({"day": durations})
    fit([None, *durations[1:]]).predict({"day": [None]})
