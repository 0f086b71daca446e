import datetime
import pickle
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import sklearn
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_wine
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

import lightnson as ln

N = 400
RNG = np.random.default_rng(0)
CAUSE = RNG.normal(size=N)
WHOLE = pd.DataFrame(
    {
        "size": CAUSE.astype("float32"),
        "price": 3 * CAUSE + 0.3 * RNG.normal(size=N),
        "rooms": pd.array(np.round(5 + CAUSE).astype(int), "Int64"),
        "kind": pd.Categorical(np.where(CAUSE > 0, "house", "flat")),
    },
    RNG.permutation(N) + 1000,
)
GAPS = RNG.integers(10, size=(N, 1)) == np.arange(4)
TABLE = WHOLE.mask(GAPS)
NUMBERS = TABLE[["size", "price"]]


def quick(**settings):
    return ln.NSONImputer(**{"n_members": 1, "max_epochs": 40, "random_state": 0} | settings)


@pytest.fixture(scope="module")
def imputer():
    return quick().fit(TABLE)


def test_gaps_get_their_values_and_all_else_is_kept(imputer):
    before = TABLE.copy()
    filled = imputer.transform(TABLE)
    pd.testing.assert_frame_equal(TABLE, before)
    pd.testing.assert_frame_equal(filled.mask(GAPS), TABLE)
    assert not filled.isna().any(axis=None)
    assert (filled["price"] - 3 * CAUSE)[GAPS[:, 1]].abs().mean() < 0.25
    for j in 2, 3:
        assert (filled.iloc[:, j] == WHOLE.iloc[:, j])[GAPS[:, j]].mean() > 0.8


def test_a_row_is_filled_alike_in_any_table(imputer):
    filled = imputer.transform(TABLE)
    rows = np.flatnonzero(GAPS.any(axis=1))[:3]
    pd.testing.assert_frame_equal(imputer.transform(TABLE.iloc[rows]), filled.iloc[rows])
    pd.testing.assert_frame_equal(imputer.transform(WHOLE), WHOLE)
    for other in pl.from_pandas(TABLE), pa.Table.from_pandas(TABLE, preserve_index=False):
        found = imputer.transform(other)
        assert found.schema == other.schema
        np.testing.assert_array_equal(found["price"].to_numpy(), filled["price"])


def test_it_stands_in_a_pipeline():
    steps = make_column_transformer((quick(), ["size", "price"]))
    pipeline = make_pipeline(steps, LinearRegression()).set_output(transform="pandas")
    assert pipeline.fit(TABLE, CAUSE).score(TABLE, CAUSE) > 0.98
    assert pipeline[-1].feature_names_in_.tolist() == ["nsonimputer__size", "nsonimputer__price"]


def test_it_follows_set_output():
    array = NUMBERS.to_numpy()
    model = quick(max_epochs=2).fit(array)
    filled = model.transform(array)
    assert isinstance(filled, np.ndarray)
    expected = pd.DataFrame(filled, columns=["x0", "x1"])
    with sklearn.config_context(transform_output="pandas"):
        pd.testing.assert_frame_equal(model.transform(array), expected)
    assert model.set_output(transform="polars").transform(array).equals(pl.from_pandas(expected))
    with pytest.raises(ValueError, match="transform must be"):
        model.set_output(transform="excel")


def test_a_column_that_cannot_be_modelled_passes_through(tmp_path):
    table = NUMBERS.assign(name=[f"row {i}" for i in range(N)], empty=np.nan)
    with pytest.warns(UserWarning, match="neither used nor filled") as caught:
        model = quick(max_epochs=2).fit(table)
    assert len(caught) == 2
    filled = model.transform(table)
    assert filled.isna().sum().tolist() == [0, 0, 0, N]
    assert filled["name"].equals(table["name"])
    model.save(tmp_path / "model")
    for again in ln.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        pd.testing.assert_frame_equal(again.transform(table), filled)


def test_a_frame_comes_back_with_the_columns_of_fit(imputer):
    shuffled = TABLE.iloc[:20, ::-1].assign(note="new")
    pd.testing.assert_frame_equal(imputer.transform(shuffled), imputer.transform(TABLE.iloc[:20]))


def test_constants_decimals_and_ordered_levels_stay_what_they_are():
    levels = ["low", "mid", "high", "extreme"]
    table = pd.DataFrame(
        {
            "x": CAUSE[:60],
            "five": [np.nan, 5.0, 5.0] * 20,
            "price": [None, Decimal("1.25"), Decimal("2.50")] * 20,
            "grade": pd.Categorical(["high", "low", "mid", None] * 15, levels, ordered=True),
        }
    )
    model = quick(max_epochs=2).fit(table)
    filled = model.transform(table)
    assert set(filled["five"]) == {5.0}
    assert set(map(type, filled["price"])) == {Decimal}
    in_arrow = model.transform(pa.Table.from_pandas(table)).to_pandas()
    pd.testing.assert_series_equal(in_arrow["grade"], filled["grade"])


def in_pandas(kind):
    return lambda cells: pd.DataFrame({"v": pd.array(cells, pd.ArrowDtype(kind))})


TIMES = [datetime.time(9, 30), datetime.time(17, 15)]
SPANS = [datetime.timedelta(seconds=90), datetime.timedelta(hours=2)]
WORDS = ["low", "high"]


@pytest.mark.parametrize(
    ("values", "make"),
    [
        (TIMES, lambda cells: pl.DataFrame({"v": cells})),
        (TIMES, lambda cells: pa.table({"v": pa.array(cells, pa.time32("s"))})),
        (TIMES, in_pandas(pa.time64("us"))),
        (SPANS, lambda cells: pa.table({"v": pa.array(cells, pa.duration("s"))})),
        (SPANS, lambda cells: pl.DataFrame({"v": cells}, {"v": pl.Duration("ms")})),
        (SPANS, in_pandas(pa.duration("s"))),
        (WORDS, lambda cells: pl.DataFrame({"v": cells}, {"v": pl.Enum(WORDS)})),
        (WORDS, lambda cells: pa.table({"v": pa.array(cells, pa.string_view())})),
        (WORDS, lambda cells: pa.table({"v": pa.array(cells).dictionary_encode()})),
        (WORDS, in_pandas(pa.string_view())),
    ],
)
def test_times_durations_and_labels_are_filled_in_their_own_type(values, make):
    x = np.arange(120)[:, None] % 2
    cells = [values[i] for i in x[:, 0]]
    model = ln.NSON(n_members=1, hidden=(4,), max_epochs=5, start="kernel", random_state=0)
    table = make([*cells[:-2], None, None])
    filled = model.fit(x, table).impute(x, table)
    assert type(filled) is type(table)
    assert pa.table(filled)["v"].to_pylist() == cells
    assert pa.table(filled).schema.types == pa.table(table).schema.types


@pytest.mark.parametrize("kinds", ["auto", "infer"])
def test_a_constant_is_filled_with_itself(kinds):
    table = np.column_stack([np.random.default_rng(0).normal(size=40), np.full(40, 2.5)])
    imputer = ln.NSONImputer(output_kinds=kinds, n_members=1, max_epochs=2).fit(table)
    assert imputer.transform([[0.1, np.nan]])[0, 1] == 2.5


@pytest.mark.filterwarnings("ignore:the importance weights are weak in [12] rows")
def test_new_rows_are_filled_with_no_warning_of_finer_values_and_hardly_any_weak_weights():
    wines = load_wine(as_frame=True).data
    gappy = wines.mask(np.random.default_rng(0).random(wines.shape) < 0.3)
    imputer = ln.NSONImputer(n_members=1, random_state=0).fit(gappy[::2])
    filled = imputer.transform(gappy[1::2].assign(hue=gappy["hue"] + 0.003))
    assert ((filled - wines[1::2]).abs() / wines.std()).mean(axis=None) < 0.25
