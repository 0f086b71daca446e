"""Answers as frames, and what a model or a posterior prints."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from builders import quick
from scipy import stats

import lightnson as ln

N = 800
RNG = np.random.default_rng(0)
X = pd.DataFrame({"size": RNG.normal(size=N), "shop": RNG.choice(["north", "south"], N)})
Y = pd.DataFrame(
    {
        "price": 2 * X["size"] + RNG.normal(size=N),
        "sky": np.where(RNG.random(N) < 0.7, "grey", "blue"),
        "day": pd.Timestamp("2024-03-01") + pd.to_timedelta(RNG.integers(200, size=N), "D"),
    }
)
ASKED = pd.DataFrame({"size": [-1.0, 0.0, 1.0], "shop": "north"}, [70, 5, 31])


@pytest.fixture(scope="module")
def model():
    return quick(graph="independent").fit(X, Y)


def test_a_frame_of_answers_lines_up_with_a_sliced_frame(model):
    p = model.posterior(ASKED)
    assert ASKED.assign(pred=p.to_frame(p.mean())["price"])["pred"].tolist() == [*p.mean()[:, 0]]
    with pytest.raises(ValueError, match="summary"):
        p[:2].to_frame(model.predict(ASKED[:2], quantiles=[0.1, 0.5, 0.9]))
    assert p[1:].summary().index.tolist() == [5, 31]


def test_the_summary_has_the_true_distribution_under_its_labels(model):
    found = model.posterior(ASKED).summary([0.1, 0.9])
    numbers = "mean", "std", "q0.1", "q0.9"
    assert found.columns.tolist() == [
        *(f"price_{name}" for name in numbers),
        *("sky", "sky_p_blue", "sky_p_grey"),
        *(f"day_{name}" for name in numbers),
    ]
    assert found.index.equals(ASKED.index)
    truth = stats.norm(2 * ASKED["size"])
    expected = np.transpose([truth.mean(), truth.std(), truth.ppf(0.1), truth.ppf(0.9)])
    np.testing.assert_allclose(found.iloc[:, :4], expected, atol=0.25)
    assert found["sky"].tolist() == ["grey"] * 3
    np.testing.assert_allclose(found["sky_p_grey"], 0.7, atol=0.08)
    week = pd.Timedelta(weeks=1)
    assert (found["day_mean"] - Y["day"].mean()).abs().max() < 2 * week
    assert (found["day_q0.9"] - Y["day"].quantile(0.9)).abs().max() < 2 * week
    assert (found["day_std"] - Y["day"].std()).abs().max() < week


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_answers_come_in_the_library_that_was_given(convert):
    x = convert(X)
    for y in convert(Y), Y["price"].to_numpy():
        p = quick(hidden=(4,), max_epochs=1).fit(x, y).posterior(x[:3])
        assert type(p.summary()) is type(p.to_frame(p.mean())) is type(x)
        np.testing.assert_array_equal(pa.table(p.summary())[0], p.mean()[:, 0])


def test_one_rows_cdf_takes_a_grid(model):
    p = model.posterior(ASKED)[2].marginal("price")
    grid = np.linspace(-1, 5, 13)
    found = p.marginal_cdf(grid[:, None])
    np.testing.assert_allclose(found[:, 0], stats.norm(2).cdf(grid), atol=0.06)
    np.testing.assert_array_equal(p.marginal_cdf(grid), found)
    np.testing.assert_array_equal(p.marginal_cdf({"price": grid[4]}), found[4:5])


def test_printing_says_what_was_inferred_and_how_to_overrule_it(model, tmp_path):
    text = str(model)
    assert "on 800 rows" in text
    for part in "price: real", "sky: category of 'blue', 'grey'", "categorical: shop":
        assert part in text
    assert "output_kinds=" in text
    model.save(tmp_path / "model")
    assert str(ln.load(tmp_path / "model")) == text
    assert str(ln.NSON()) == "NSON()"
    p = model.posterior(ASKED).condition({"sky": "blue"}).marginal(["price", "sky"])
    assert repr(p) == "<Posterior of 3 rows over price (real), sky (category, given)>"


def test_outputs_may_have_digits_as_names_and_intervals_as_labels():
    y = pd.DataFrame({"1": X["size"], "2": pd.cut(X["size"], [-9, 1, 9]).astype("interval")})
    p = quick().fit(None, y).posterior()
    frame = p.to_frame(p.decide("absolute"))
    assert frame["2"].tolist() == ["(-9, 1]"]
    assert abs(frame["1"][0]) < 0.3
