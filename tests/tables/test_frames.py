"""The same table, as different libraries and dtypes hold it, gives the same answers."""

import datetime
from decimal import Decimal

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from builders import quick

import lightnson as ln

N = 120
RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {
        "size": RNG.normal(size=N),
        "shop": RNG.choice(["north", "south", None], N),
        "when": pd.Timestamp("2024-01-01") + pd.to_timedelta(RNG.integers(9000, size=N), "h"),
        "age": RNG.normal(size=N),
    }
)
Y = pd.DataFrame(RNG.normal(size=(N, 2)) + X[["size", "age"]].to_numpy(), columns=["a", "b"])
LEVEL = RNG.integers(4, size=N)
SHUFFLE = RNG.permutation(N)


def tiny(**settings):
    return quick(hidden=(4,), max_epochs=2, **settings)


def answers(column, **settings):
    """The kind of a single input, and the predictions of a fit on it."""
    frame = pl.DataFrame({"x": column}) if isinstance(column, pl.Series) else None
    frame = pa.table({"x": column}) if isinstance(column, pa.Array) else frame
    frame = pd.DataFrame({"x": column}) if frame is None else frame
    model = tiny(**settings).fit(frame, LEVEL + Y["a"].to_numpy() / 10)
    return model.input_kinds_["x"], model.predict(frame).tolist()


def with_gap(values):
    return [None, None, *values[2:]]


@pytest.fixture(scope="module")
def model():
    return tiny().fit(X, Y)


class OtherLibrary:
    """A frame of which only Arrow's interface is known."""

    def __init__(self, frame):
        self.table = pa.table(frame)

    def __arrow_c_stream__(self, requested_schema=None):
        return self.table.__arrow_c_stream__(requested_schema)


FORMS = {
    "table": pa.table,
    "batch": pa.record_batch,
    "stream": lambda frame: pa.table(frame).to_reader(),
    "other library": OtherLibrary,
    "dask": lambda frame: dd.from_pandas(frame, 2),
    "dict of lists": lambda frame: frame.to_dict("list"),
    "list of dicts": lambda frame: frame.to_dict("records"),
    "list of rows": lambda frame: [row for _, row in frame.iterrows()],
    "structured": lambda frame: frame.to_records(index=False),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_is_read_by_name_and_dtype(form, model):
    expected = model.log_prob(X, Y)
    x = X.iloc[:, ::-1]
    y = Y.iloc[:, ::-1]
    fitted = tiny().fit(form(X), form(Y))
    assert list(fitted.input_kinds_.values()) == ["numeric", "categorical", "date", "numeric"]
    np.testing.assert_array_equal(fitted.log_prob(form(x), form(y)), expected)
    np.testing.assert_array_equal(model.posterior(form(x)).log_prob(form(y)), expected)
    means = [model.posterior(X).condition(known).mean() for known in (form(Y[["a"]]), Y[["a"]])]
    np.testing.assert_array_equal(*means)
    held = [tiny().fit(X, -Y, validation_data=pair) for pair in ((form(x), form(y)), (X, Y))]
    assert held[0].history_ == held[1].history_


def test_arrow_columns_serve_as_y_and_as_weights():
    weights = 1.0 + LEVEL
    expected = tiny().fit(X, Y["a"], weights).predict(X)
    found = tiny().fit(X, pa.array(Y["a"]), pa.array(weights).dictionary_encode()).predict(X)
    np.testing.assert_array_equal(found, expected)


def test_a_lazy_frame_and_repeated_names_are_named(model):
    with pytest.raises(TypeError, match="X is a lazy frame"):
        model.predict(pl.from_pandas(X).lazy())
    with pytest.raises(ValueError, match=r"several columns named alike.*'a'"):
        tiny().fit(X, pa.table([Y["a"], Y["b"]], names=["a", "a"]))
    padded = pd.concat([X, Y, Y], axis=1)
    np.testing.assert_array_equal(model.predict(padded), model.predict(X))


DAYS = with_gap([datetime.timedelta(days=int(days)) for days in RNG.integers(400, size=N)])
SECONDS = np.array([np.nan if days is None else days.days * 86_400.0 for days in DAYS])


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(DAYS, dtype="duration[s][pyarrow]"),
        pd.Series(DAYS, dtype=object),
        pd.Series([np.timedelta64(days, "h") for days in DAYS], dtype=object),
        pa.array(DAYS),
    ],
)
def test_durations_are_seconds(column):
    assert answers(column) == answers(SECONDS)
    model = tiny(resolution=None).fit(X, column)
    assert model.score(X, column) == tiny(resolution=None).fit(X, SECONDS).score(X, SECONDS)
    posterior = model.posterior(X[:1])
    assert posterior.marginal_cdf({0: DAYS[5]}) == posterior.marginal_cdf(SECONDS[5])


def test_durations_that_are_levels_of_an_old_model_are_still_found():
    durations = [datetime.timedelta(hours=13 * int(level)) for level in LEVEL]
    texts = [[str(duration)] for duration in durations]
    model = tiny(categorical=[0]).fit(texts, Y)
    found = model.predict([[duration] for duration in durations])
    np.testing.assert_array_equal(found, model.predict(texts))


CODES = with_gap([123_456_789_012_345_678 + int(level) for level in LEVEL])


@pytest.mark.parametrize("categorical", [["x"], "auto"])
@pytest.mark.parametrize(
    "column",
    [
        pd.Series(CODES, dtype="Int64"),
        pd.Series(CODES, dtype="Int64").astype("category"),
        pd.Series(CODES, dtype="uint64[pyarrow]"),
        pd.Series([code and Decimal(code) for code in CODES]),
        pl.Series(CODES),
        pl.Series(CODES, dtype=pl.Int128),
        pa.array(CODES),
    ],
)
def test_long_codes_stay_distinct(column, categorical):
    letters = with_gap(["abcd"[level] for level in LEVEL])
    assert answers(column, categorical=categorical) == answers(letters)


def test_long_codes_stay_distinct_beside_floats_in_a_list():
    rows = [[code, 0.5] for code in CODES[2:]]
    assert len(set(tiny(categorical=[0]).fit(rows, Y["a"][2:]).predict(rows))) == 4


def test_long_codes_that_were_floats_in_fit_are_named_and_still_found():
    codes = 123_456_789_012_345_678 + 1000 * LEVEL[:, None]
    with pytest.warns(UserWarning, match="column 0 of X holds long codes as floats"):
        model = tiny(categorical=[0]).fit(codes.astype(float), Y)
    np.testing.assert_array_equal(model.predict(codes), model.predict(codes.astype(float)))


def test_long_integers_with_gaps_may_be_quantities():
    nanoseconds = with_gap(X["when"].dt.as_unit("ns").astype("int64").tolist())
    assert answers(pl.Series(nanoseconds, dtype=pl.Int128)) == answers(np.array(nanoseconds, float))


@pytest.mark.parametrize("levels", [[10, 20, 30, 40], ["2.1", "2.10", "2.2", "2.20"]])
def test_arrow_dictionaries_are_categories(levels):
    encoded = pa.array(with_gap([levels[level] for level in LEVEL])).dictionary_encode()
    expected = answers(with_gap(["abcd"[level] for level in LEVEL]))
    assert answers(encoded) == expected
    assert answers(pd.arrays.ArrowExtensionArray(encoded)) == expected


def test_polars_widest_integers_are_numbers():
    wide = pl.Series("x", LEVEL, dtype=pl.Int128)
    assert answers(wide) == answers(LEVEL)
    assert tiny().fit(X, wide, wide).score(X, wide, wide) == tiny().fit(X, LEVEL, LEVEL).score(
        X, LEVEL, LEVEL
    )


def test_one_row_may_be_a_dict_or_a_series(model):
    expected = model.log_prob(X[3:4], Y[3:4])
    row = X.iloc[3][::-1]
    for x, y in (row, Y.iloc[3][::-1]), (row.to_dict(), Y.iloc[3].to_dict()):
        np.testing.assert_array_equal(model.log_prob(x, y), expected)
    sweep = model.predict(row.to_dict() | {"age": [0.0, 1.0]})
    np.testing.assert_array_equal(sweep, model.predict(X.loc[[3, 3]].assign(age=[0.0, 1.0])))
    with pytest.raises(ValueError, match="lacks the columns 'age'"):
        model.predict(row.drop("age"))
    with pytest.raises(ValueError, match=r"values of X differ in length: \[1, 2\]"):
        model.predict(row.to_dict() | {"age": [0.0, 1.0], "size": [0.0]})


def test_a_series_is_understood_without_names_too():
    x = X[["size", "age"]].to_numpy()
    model = tiny().fit(x, Y["a"])
    assert model.log_prob(pd.DataFrame(x).iloc[3], 0.5) == model.log_prob(x[3:4], [0.5])
    assert model.predict({"x1": x[3, 1], "x0": x[3, 0]}) == model.predict(x[3:4])
    with pytest.raises(ValueError, match=r"X.to_frame\(\) for a single input"):
        tiny().fit(X["age"], Y)


def test_a_posterior_takes_dicts_wherever_it_takes_outputs(model):
    posterior = model.posterior(X[:3])
    rows = [[0.5, 1.0], [0.5, 2.0], [0.5, 3.0]]
    for ask in posterior.log_prob, posterior.marginal_cdf, posterior.credible_level:
        np.testing.assert_array_equal(ask({"b": [1, 2, 3], "a": 0.5}), ask(rows))
        np.testing.assert_array_equal(ask({"a": 0.5}), ask([0.5, np.nan]))
    with pytest.raises(ValueError, match="y names the unknown output 'c'"):
        posterior.log_prob({"c": 1})


def test_categorical_without_inputs_is_explained():
    with pytest.raises(ValueError, match="'a', but X is None, so there are no inputs"):
        tiny(categorical=["a"]).fit(None, Y)


def test_an_index_in_another_order_is_paired_by_position_with_a_warning(model):
    y = Y.iloc[SHUFFLE]
    weights = pd.Series(1.0, y.index)
    by_position = y.reset_index(drop=True)
    calls = {
        "y": [
            lambda y: tiny().fit(X, y).history_,
            lambda y: tiny().fit(X, Y, validation_data=(X, y)).history_,
            lambda y: model.score(X, y),
            lambda y: model.log_prob(X, y).tolist(),
            lambda y: model.posterior(X).marginal("a").log_prob(y["a"]).tolist(),
        ],
        "known": [lambda y: model.posterior(X).condition({"a": y["a"]}).mean().tolist()],
    }
    for argument, functions in calls.items():
        for call in functions:
            with pytest.warns(UserWarning, match=f"{argument} has the index of X in another order"):
                found = call(y)
            assert found == call(by_position)
    for method in tiny().fit, model.score:
        with pytest.warns(UserWarning, match="sample_weight has the index of X in another order"):
            method(X, Y, weights)


def test_indexes_that_agree_or_are_unrelated_give_no_warning(model):
    model.score(X.iloc[SHUFFLE], Y.iloc[SHUFFLE])
    model.score(X[:-1], Y[1:])
    model.score(X.set_index(["shop", "when"], drop=False), Y)
    model.posterior(X)[SHUFFLE].log_prob(Y.iloc[SHUFFLE])


@pytest.mark.parametrize(
    "form",
    [
        lambda frame: frame,
        pl.from_pandas,
        pa.table,
        lambda frame: frame.astype({"when": object}),
        lambda frame: frame.astype({"when": str}),
    ],
)
def test_a_zone_that_comes_or_goes_is_named(form, model, tmp_path):
    zoned = X.assign(when=X["when"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    with pytest.warns(UserWarning, match="'when' of X had no time zone in fit"):
        moved = model.predict(form(zoned.iloc[:, ::-1]))
    np.testing.assert_array_equal(moved, model.predict(X))
    tiny().fit(form(zoned), Y).save(tmp_path / "model")
    loaded = ln.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.predict(zoned), moved)
    with pytest.warns(UserWarning, match="'when' of X had a time zone in fit"):
        loaded.predict(form(X))
    with pytest.warns(UserWarning, match="'when' of X had a time zone in fit"):
        tiny().fit(zoned, -Y, validation_data=(form(X), Y))
