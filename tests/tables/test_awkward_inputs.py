"""Data as people have it: scales, outliers, gaps, layouts and frames."""

import contextlib
import io
import pickle
import tracemalloc
import uuid
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
from builders import quick, regression
from scipy import stats

from lightnson._estimators.training import trainer
from lightnson.backends.cpu import conditional, head, network

X, Y = regression(600)
X_TEST, Y_TEST = regression(1000, seed=1)
SEED_SPREAD = 0.1  # nats; `test_seeds_agree` holds it to that


@pytest.fixture(scope="module")
def plain():
    return quick().fit(X, Y)


@pytest.fixture(scope="module")
def baseline(plain):
    return plain.score(X_TEST, Y_TEST)


def test_seeds_agree(baseline):
    scores = [quick(random_state=seed).fit(X, Y).score(X_TEST, Y_TEST) for seed in (1, 2, 3)]
    assert np.ptp([baseline, *scores]) < SEED_SPREAD


@pytest.mark.parametrize(("scale", "shift"), [(1e6, 0), (1e-6, 0), (1, 1e9)])
def test_units_do_not_matter(scale, shift, baseline):
    model = quick().fit(X * scale + shift, Y * scale + shift)
    score = model.score(X_TEST * scale + shift, Y_TEST * scale + shift)
    assert score + 2 * np.log(scale) == pytest.approx(baseline, abs=SEED_SPREAD)


@pytest.mark.parametrize("power", [-40, 20])
def test_a_power_of_two_gives_exactly_the_same_model(power):
    eighths = np.round(8 * Y[:, 1]) / 8  # tenths are spelt as decimals at only one of the scales
    y, scale = np.column_stack([np.exp(2 * Y[:, 0]), eighths]), 2.0**power
    before, after = (quick(bounds={0: (0, None)}).fit(X * s, y * s) for s in (1, scale))
    np.testing.assert_array_equal(after.predict(X[:5] * scale), before.predict(X[:5]) * scale)
    moved = after.log_prob(X * scale, y * scale) + np.log(scale)  # the second has probabilities
    np.testing.assert_allclose(moved, before.log_prob(X, y), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    "constant", [np.full(600, 0.1), np.resize([0.3, 0.1 + 0.2], 600), np.full(600, np.nan)]
)
def test_a_constant_input_is_harmless(constant, baseline):
    model = quick().fit(np.column_stack([X, constant]), Y)
    assert model.input_kinds_[2] == "constant"
    assert model.score(np.column_stack([X_TEST, np.resize(constant, 1000)]), Y_TEST) == baseline


def test_a_few_huge_inputs_change_little(baseline):
    x = X.copy()
    x[:3, 0] = 1e8
    assert quick().fit(x, Y).score(X_TEST, Y_TEST) > baseline - SEED_SPREAD


@pytest.mark.parametrize("kernel", ["auto", "gaussian"])
@pytest.mark.parametrize("size", [30, 1e8])
def test_a_few_wild_outputs_change_little(size, kernel, baseline):
    y = Y.copy()
    y[:3, 0] = size
    with (
        pytest.warns(UserWarning, match="column 0 of y has wild")
        if size > 30
        else contextlib.nullcontext()
    ):
        model = quick(kernel=kernel).fit(X, y)
    assert model.score(X_TEST, Y_TEST) > baseline - 1.5 * SEED_SPREAD


def test_a_missing_input_is_information():
    gone = np.random.default_rng(0).random(600) < 0.3
    model = quick().fit(np.where(gone[:, None], [np.nan, 0], X), Y[:, 0] + 5 * gone)
    assert model.predict([[np.nan, 0], [0, 0]]) == pytest.approx([5, 0], abs=0.3)


def test_an_input_that_goes_missing_after_the_fit_widens_the_answer(plain):
    with pytest.warns(UserWarning, match="missing values in the columns 1"):
        posterior = plain.posterior([[0, np.nan], [0, 0]])
    np.testing.assert_allclose(posterior.std()[:, 1], np.sqrt([1.18, 0.18]), rtol=0.15)
    assert posterior.sample(2000, random_state=0)[:, 0, 1].std() == pytest.approx(1.09, rel=0.15)
    np.testing.assert_array_equal(posterior.mean()[1], plain.predict([[0, 0]])[0])


def with_value(array, value, dtype=float):
    array = array.astype(dtype)
    array[4, 1] = value
    return array


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((with_value(X, np.inf), Y), "column 1 of X is infinite in row 4"),
        ((X, with_value(Y, -np.inf)), "column 1 of y is infinite in row 4"),
        (
            (X, with_value(Y, "tall", object)),
            "column 1 of y holds numbers that were read as text.*'tall'",
        ),
        ((X, Y * [1, np.nan]), "no values in the columns 1"),
        ((X, Y[:-1]), "X has 600 rows, but y has 599"),
        ((X[:0], Y[:0]), "no rows"),
        ((X[:1], Y[:1]), "at least 2 rows"),
        ((X[..., None], Y), r"X must have rows and columns.*\(600, 2, 1\)"),
        ((X, Y[..., None]), "y must have rows and columns"),
        ((X[:, 0], Y), "Reshape your data"),
        (([[1, 2], [3]], [1, 2]), "rows of X differ in length"),
        ((X, Y, -np.ones(600)), "sample_weight must be finite and not negative"),
        ((X, Y, np.ones(5)), "one number for each of the 600 rows"),
    ],
)
def test_bad_data_is_named_before_training(arguments, message, monkeypatch):
    monkeypatch.setattr(trainer.Trainer, "__init__", None)
    with pytest.raises(ValueError, match=message):
        quick().fit(*arguments)


@pytest.mark.parametrize(("n", "d"), [(2, 2), (3, 1), (20, 2), (129, 2), (10, 30)])
def test_tiny_and_odd_sizes_work(n, d):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(n, 3)), rng.normal(size=(n, d))
    model = quick(n_members="auto", batch_size=128, max_epochs=6).fit(x, y)
    with warnings.catch_warnings(action="ignore"):  # -x may be far from so few rows
        assert np.isfinite(model.log_prob(-x, -y)).all()
    assert np.isfinite(model.predict(x[:2])).all()


def test_memory_layouts_give_the_same_model_without_compiling(tmp_path):
    x = np.column_stack([(4 * X[:, 0]).round(), X[:, 1] > 0])
    y = (4 * Y).round()

    def mapped(array):
        np.save(path := tmp_path / f"{id(array)}.npy", array)
        return np.load(path, mmap_mode="r")

    def frozen(array):
        return np.broadcast_to(array, array.shape)

    kernels = head.head, conditional.visit, network.activate, network.update
    expected = quick(max_epochs=3).fit(x, y).predict(x[:3])
    compiled = [len(kernel.signatures) for kernel in kernels]
    strided = lambda a: np.repeat(a, 2, axis=1)[:, ::2]  # noqa: E731
    casts = [lambda a, t=t: a.astype(t) for t in (np.int16, np.float16, ">f8", object)]
    for convert in np.asfortranarray, strided, frozen, mapped, np.ndarray.tolist, *casts:
        given = convert(x), convert(y)
        np.testing.assert_array_equal(
            quick(max_epochs=3).fit(*given).predict(given[0][:3]), expected
        )
        np.testing.assert_array_equal(np.hstack(given).astype(float), np.hstack([x, y]))
    assert quick(max_epochs=3).fit(x > 0, y).score(x > 0, y) == quick(max_epochs=3).fit(
        1.0 * (x > 0), y
    ).score(x > 0, y)
    assert [len(kernel.signatures) for kernel in kernels] == compiled


def shop(n, seed):
    """A frame in which every kind of column moves the output, and its noiseless output."""
    rng = np.random.default_rng(seed)
    dates = pd.Timestamp("2021-01-04") + pd.to_timedelta(rng.integers(700, size=n), "D")
    frame = pd.DataFrame(
        {
            "id": [f"row-{seed}-{i}" for i in range(n)],
            "colour": rng.choice(["red", "green", None], n),
            "size": pd.Categorical(rng.choice([10, 30, 20], n)),
            "sale": pd.array(rng.choice([True, False, None], n), "boolean"),
            "stock": pd.array(rng.choice([0, 1, 2, None], n), "Int64"),
            "day": dates.tz_localize("UTC"),
            "born": [f"{year}-06-01" for year in rng.integers(1950, 2000, n)],
            "postcode": rng.integers(12, size=n),
        }
    )
    parts = [
        frame["colour"] == "red",
        frame["size"] == 20,
        frame["sale"].isna(),
        frame["stock"].fillna(0) / 2,
        dates.day_of_week >= 5,
        frame["born"].str[:4].astype(int) / 50 - 39,
        frame["postcode"] % 2,
    ]
    return frame, np.sum([np.asarray(part, float) for part in parts], axis=0)


@pytest.fixture(scope="module")
def shop_model():
    frame, y = shop(2000, 0)
    y = pd.Series(y + 0.1 * np.random.default_rng(0).normal(size=2000), name="takings")
    return quick(categorical=["postcode"]).fit(frame, y)


def test_every_kind_of_column_is_read(shop_model):
    frame, truth = shop(300, 1)
    assert np.abs(shop_model.predict(frame) - truth).mean() < 0.06
    kinds = "identifier categorical categorical numeric numeric date date categorical"
    assert shop_model.input_kinds_ == dict(zip(frame, kinds.split(), strict=True))
    assert list(shop_model.feature_names_in_) == list(frame)
    assert shop_model.output_names_ == ["takings"]


def test_polars_gives_the_same_answers(shop_model):
    frame, _ = shop(50, 1)
    columns = {name: [None if pd.isna(v) else v for v in frame[name].tolist()] for name in frame}
    other = pl.DataFrame(columns).with_columns(pl.col("colour").cast(pl.Categorical))
    np.testing.assert_array_equal(shop_model.predict(other), shop_model.predict(frame))
    x, y = pl.DataFrame(X, ["a", "b"]), pl.DataFrame(Y, ["c", "d"])
    assert quick().fit(x, y).score(x, y.select("d", "c")) == quick().fit(X, Y).score(X, Y)


def test_columns_are_matched_by_name(shop_model):
    frame, _ = shop(20, 1)
    shuffled = frame[frame.columns[::-1]].assign(extra=np.inf)
    np.testing.assert_array_equal(shop_model.predict(shuffled), shop_model.predict(frame))
    with pytest.raises(ValueError, match="lacks the columns 'stock'"):
        shop_model.predict(frame.drop(columns="stock"))
    with pytest.raises(ValueError, match="'stock' of X was numeric in fit, but now holds 'few'"):
        shop_model.predict(frame.assign(stock="few"))


def test_a_new_category_lies_among_the_known_ones(shop_model):
    frame, _ = shop(20, 1)
    green, red = (shop_model.predict(frame.assign(colour=c)).mean() for c in ("green", "red"))
    with pytest.warns(UserWarning, match="never saw: 'blue'"):
        new = shop_model.predict(frame.assign(colour="blue")).mean()
    assert green - 0.1 < new < red


def test_memory_does_not_grow_with_rows_times_categories():
    rng = np.random.default_rng(0)
    codes = rng.integers(500, size=160_000)
    y, peaks = rng.normal(size=500)[codes] + 0.1 * rng.normal(size=len(codes)), []
    for n in 60_000, 160_000:
        tracemalloc.start()
        model = quick(categorical=[0], max_epochs=1, hidden=(8,)).fit(codes[:n, None], y[:n])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 100_000 * 500 / 2  # half a byte for each further cell
    assert np.abs(model.predict(codes[:200, None]) - y[:200]).mean() < 0.2


@pytest.mark.parametrize("form", ["{:.2f} €", "{:,.0f}", "{:.1f}%", "{:.2f}-"])
@pytest.mark.parametrize("comma", [False, True])
def test_numbers_that_were_read_as_text_are_named(form, comma):
    text = [form.format(value) for value in 5000 + 900 * X[:, 0]]
    text = [value.translate(str.maketrans(".,", ",.")) for value in text] if comma else text
    with pytest.raises(ValueError, match="'rent' of X holds numbers that were read as text"):
        quick().fit(pd.DataFrame({"rent": text}), Y)


def test_other_doubtful_text_is_named():
    with pytest.raises(ValueError, match=r"read as text, because of values such as '\?'"):
        quick().fit(pd.DataFrame({"a": [*map(str, X[:300, 0]), *["?"] * 300]}), Y)
    with pytest.raises(ValueError, match="'day' of X holds dates as text"):
        quick().fit(pd.DataFrame({"day": ["01/02/2024", "03/04/2024"] * 300}), Y)
    with pytest.warns(UserWarning, match="'zip' of X holds digits as text"):
        quick(max_epochs=1).fit(pd.DataFrame({"zip": ["02134", "98178"] * 300}), Y)


def test_empty_rows_do_no_harm():
    text = (
        pd.DataFrame(np.hstack([X, Y]), columns=list("abcd"))
        .assign(e=["u", "v"] * 300)
        .to_csv(index=False)
    )
    frames = [pd.read_csv(io.StringIO(text + tail)) for tail in ("", ",,,,\n" * 40)]
    clean, padded = (
        quick().fit(f[list("abe")], f[list("cd")]).score(f[list("abe")], f[list("cd")])
        for f in frames
    )
    assert padded == clean


@pytest.mark.parametrize(
    ("name", "outputs", "kinds", "step"),
    [
        ("house", ["price", "lat"], {"date": "date"}, 1000),
        ("households", ["house", "food"], {"kids": "numeric"}, None),
    ],
)
def test_published_tables_go_straight_in(shared_data, name, outputs, kinds, step):
    frame = pd.read_csv(shared_data / "raw" / f"{name}.csv")
    x, y = frame.drop(columns=outputs), frame[outputs]
    model = quick(max_epochs=4, output_kinds="real").fit(x[500:], y[500:])
    assert step is None or model.resolution_[outputs[0]] == step
    model = quick(max_epochs=4).fit(x[500:], y[500:])
    assert model.input_kinds_.items() >= kinds.items()
    assert (
        model.score(x[:500], y[:500])
        > quick(max_epochs=4).fit(None, y[500:]).score(None, y[:500]) + 0.1
    )


def awkward_table(rng):
    """A table with ordinary troubles, and whether it is too small to be called ordinary."""
    n = int(rng.choice([1, 2, 3, 8, 40, 150]))

    def column():
        values = rng.standard_t(rng.choice([1, 3, 50]), n)
        values = [
            values,
            values.round(),
            np.exp(np.tanh(values / 9) * 20),
            0 * values,
            values * (values > 1),
        ]
        values = values[rng.integers(5)] * 10.0 ** rng.integers(-12, 13) + rng.choice([0, 0, 1e9])
        values[rng.random(n) < rng.choice([0, 0.03])] = rng.choice([-1e8, 1e15])
        values[rng.random(n) < rng.choice([0, 0, 0.3])] = np.nan
        return values

    x, y = (np.column_stack([column() for _ in range(rng.integers(1, 4))]) for _ in "xy")
    seen = ~np.isnan(y)
    return x, y, seen.any(axis=1).sum() < 2 or not seen.any(axis=0).all()


@pytest.mark.parametrize("seed", range(200))
def test_generated_tables_give_finite_results_or_a_clear_error(seed):
    rng = np.random.default_rng(seed)
    x, y, hopeless = awkward_table(rng)
    kernel = str(rng.choice(["auto", "gaussian", "laplace"]))
    model = quick(n_members=int(rng.integers(1, 4)), max_epochs=6, kernel=kernel)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        if hopeless:
            with pytest.raises(ValueError, match=r"at least 2 rows|no values"):
                model.fit(x, y)
            return
        posterior = model.fit(x, y).posterior(x[:8], tol=0.1)
        for result in (
            posterior.log_prob(y[:8]),
            posterior.mean(),
            posterior.std(),
            posterior.sample(9),
        ):
            assert np.isfinite(result).all()


def test_a_category_is_recognised_whatever_type_its_batch_has():
    columns = {
        "code": ["007", "010", "A12"] * 200,
        "day": pd.to_datetime(["2024-01-01", "2024-01-02"] * 300).as_unit("ns"),
        "dose": np.float32([0.1] * 300 + [0.3] * 300),
    }
    frame = pd.DataFrame(columns)
    y = np.resize([1, 2, 3], 600) + np.resize([0, 4], 600) + 9 * frame["dose"] + Y[:, 0] / 9
    model, rows = quick(categorical=list(columns), max_epochs=3).fit(frame, y), frame[:2]
    retyped = rows.assign(code=[7, 10], day=rows["day"].dt.as_unit("s"), dose=0.1)
    np.testing.assert_array_equal(model.predict(retyped), model.predict(rows))


def test_less_common_columns_are_read():
    days = pd.date_range("2020-01-01", periods=600)
    columns = {
        "categorical": pd.qcut(X[:, 0], 4),
        "date": days.to_period("M"),
        "date 2": days.strftime("%Y/%m/%d"),
        "date 3": days.strftime("%d %b %Y"),
        "categorical 2": ["1.0.0", "2.1.3"] * 300,
        "identifier": [uuid.UUID(int=i) for i in range(600)],
        "identifier 2": [f"{i + 100}-10-1000" for i in range(600)],
    }
    model = quick(max_epochs=1).fit(pd.DataFrame(columns), Y)
    assert model.input_kinds_ == {name: name.split()[0] for name in columns}
    with pytest.warns(UserWarning, match="'mass' of X is not used"):
        quick(max_epochs=1).fit(pd.DataFrame({"mass": [f"{v} kg" for v in X[:, 0]]}), Y)
    with pytest.raises(ValueError, match="'unknown' is not one"):
        quick().fit(pd.DataFrame({"day": [*days[:400].strftime("%F"), *["unknown"] * 200]}), Y)


def test_numbered_columns_are_matched_by_their_numbers(plain, baseline):
    x, y = pd.DataFrame(X_TEST), pd.DataFrame(Y_TEST, columns=plain.output_names_)
    assert plain.score(x[[1, 0]], y[["y1", "y0"]]) == baseline


def test_a_far_cluster_of_inputs_keeps_its_detail():
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(0, 10, 960), 10 ** rng.uniform(3, 4, 40)])
    model = quick(max_epochs=100).fit(x[:, None], np.log1p(x) + 0.1 * rng.normal(size=1000))
    assert np.diff(model.predict([[1.5e3], [7e3]])).item() > 0.7


@pytest.mark.parametrize("codes", [12345678.25 + np.arange(3), [b"\xc8", b"\xc9", b"\xca"]])
def test_codes_with_one_short_name_stay_apart(codes):
    rng = np.random.default_rng(0)
    levels = rng.integers(3, size=300)
    model = quick(categorical=["code"])
    model.fit({"code": [codes[i] for i in levels]}, 5 * levels + rng.normal(size=300))
    alone = [model.predict({"code": code}).item() for code in codes]
    np.testing.assert_allclose(alone, [0, 5, 10], atol=0.5)


@pytest.mark.parametrize("largest", [40, 300])
def test_inputs_that_blow_up_in_many_rows_leave_the_others_right(largest):
    rng = np.random.default_rng(0)
    y = rng.uniform(size=1000)
    x = y[:, None] + 0.05 * rng.normal(size=(1000, 1))
    x[::4, 0] = 10 ** rng.uniform(3, largest, 250)
    model = pickle.loads(pickle.dumps(quick(max_epochs=100).fit(x, y)))
    truth = stats.norm(0.5, 0.05).interval(0.9)
    np.testing.assert_allclose(np.ravel(model.posterior([[0.5]]).interval(0.9)), truth, atol=0.04)
