"""Numbers that are not just any real number, under the default settings."""

import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from builders import quick
from scipy import stats

import lightnson as ln


def draws_of(model, x=None, n=4000):
    return model.posterior(x).sample(n, random_state=0)


@pytest.mark.parametrize("share", [0.07, 0.2, 0.5])
@pytest.mark.parametrize(("log_cost", "decimals"), [(7, 12), (7, 0), (2.5, 0)])
def test_a_cost_that_is_mostly_zero_has_its_mean(share, log_cost, decimals):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 2))
    y = np.round(rng.lognormal(log_cost, 1.2, 2000) * (rng.random(2000) < share), decimals)
    model = quick().fit(x, y)
    assert model.output_kinds_ == {0: "point_mass" if log_cost == 7 else "discrete"}
    assert model.predict(x[:200]).mean() == pytest.approx(y.mean(), rel=0.15)
    assert np.mean(draws_of(model, x[:200], 100) > 0) == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize("n", [15, 1000])
def test_counts_are_whole_and_never_negative(n):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, 1))
    model = quick().fit(x, rng.poisson(np.exp(x[:, 0] / 2)))
    draws = draws_of(model, x[:15])
    assert draws.min() == model.posterior(x[:15]).interval(0.9)[0].min() == 0
    np.testing.assert_array_equal(draws, draws.round())


@pytest.mark.parametrize("wandering", [0, 0.1])
def test_windows_of_counts_are_whole_and_never_negative(wandering):
    rng = np.random.default_rng(0)
    counts = rng.poisson(0.3 + np.abs(10 * wandering * rng.normal(size=500).cumsum()))
    X, y = ln.windows(counts, 8, 3)
    model = quick(validation_split="last").fit(X, y)
    assert ("drifting" in model.input_kinds_.values()) == bool(wandering)
    draws = draws_of(model, X[::10], 200)
    assert draws.min() == 0
    np.testing.assert_array_equal(draws, draws.round())


@pytest.mark.parametrize(
    "law",
    [stats.beta(0.7, 0.7), stats.halfnorm(), stats.uniform(0, 100), stats.weibull_max(1)],
    ids=["shares", "sizes", "percentages", "losses"],
)
def test_draws_keep_within_the_ends_that_the_data_press_on(law):
    y = law.rvs(2000, random_state=0)
    model = quick(max_epochs=60).fit(None, y)
    draws = draws_of(model).ravel()
    low, high = law.support()
    assert low < draws.min() < draws.max() < high
    assert stats.kstest(draws, law.cdf).statistic < 0.05


@pytest.mark.parametrize(("whole", "decimals"), [(1, 2), (100, 0)])
def test_rounded_shares_end_at_the_whole(whole, decimals):
    y = np.round(whole * np.random.default_rng(0).beta(5, 1.5, 300), decimals)
    assert draws_of(quick().fit(None, y), n=20_000).max() == whole


def test_counts_that_are_only_known_to_be_small_are_not_negative():
    y = np.random.default_rng(0).poisson(4, 800)
    known = ln.Between(np.where(y < 3, -np.inf, y), np.maximum(y, 2))
    assert draws_of(quick().fit(None, known)).min() >= 0


def test_an_end_far_from_the_data_changes_only_what_falls_beyond_it():
    rng = np.random.default_rng(0)
    x = rng.random((500, 1))
    y = 5 + 3 * x[:, 0] + 0.5 * rng.normal(size=500)
    inferred, real = (quick(output_kinds=kinds).fit(x, y) for kinds in ("auto", "real"))
    np.testing.assert_array_equal(inferred.log_prob(x, y), real.log_prob(x, y))
    with pytest.warns(UserWarning, match="far outside"):
        clipped, free = (model.posterior([[-2]]) for model in (inferred, real))
    assert clipped.interval(0.9)[0] == 0 > free.interval(0.9)[0]
    assert clipped.marginal_cdf([0]) == pytest.approx(free.marginal_cdf([0]))
    expected = np.maximum(free.sample(200_000, random_state=0), 0)
    assert clipped.mean().item() == pytest.approx(expected.mean(), abs=0.02)
    assert clipped.std().item() == pytest.approx(expected.std(), abs=0.03)


@pytest.mark.filterwarnings("ignore:.*so their answers are guesses")
def test_values_that_stop_short_of_one_have_no_end_there():
    x = np.random.default_rng(0).random((500, 1))
    model = quick().fit(x, 0.2 + 0.6 * x[:, 0] + 0.01 * np.cos(np.arange(500)))
    assert model.predict([[1.5]]).item() == pytest.approx(1.1, abs=0.08)


def test_a_target_of_zeros_and_ones_gets_probabilities():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(8000, 1))
    model = quick().fit(x, (rng.random(8000) < stats.logistic.cdf(2 * x[:, 0])).astype(int))
    grid = np.linspace(-3, 3, 13)
    np.testing.assert_allclose(
        model.predict(grid[:, None]), stats.logistic.cdf(2 * grid), atol=0.07
    )


@pytest.mark.parametrize("zeros", [0, 0.4])
@pytest.mark.parametrize("log_price", [0, 4, 11])
def test_prices_in_cents_are_drawn_in_cents(log_price, zeros):
    rng = np.random.default_rng(0)
    y = np.round(rng.lognormal(log_price, 0.5, 600), 2) * (rng.random(600) >= zeros)
    draws = draws_of(quick(max_epochs=5).fit(None, y))
    np.testing.assert_array_equal(draws, draws.round(2))
    assert len(np.unique(np.round(100 * draws) % 10)) == 10


def test_float32_has_the_kind_of_float64():
    rng = np.random.default_rng(0)
    y = rng.choice(np.round(rng.uniform(10, 100, 300), 2), 3000)
    kinds = [quick(max_epochs=1).fit(None, y.astype(dtype)).output_kinds_ for dtype in ("f8", "f4")]
    assert kinds == [{0: "discrete"}] * 2


def test_real_makes_all_numbers_real_and_leaves_labels():
    rng = np.random.default_rng(0)
    y = {
        "count": rng.poisson(1, 300),
        "sky": rng.choice(["a", "b"], 300),
        "on": rng.random(300) < 0.5,
    }
    model = quick(output_kinds="real", max_epochs=2).fit(None, y)
    assert [*model.output_kinds_.values()] == ["real", "category", "category"]
    assert len(np.unique(draws_of(model)[..., 0])) > 3900
    same = [quick(output_kinds=kinds, max_epochs=2).fit(None, y) for kinds in ("auto", "infer", {})]
    assert len({model.score(None, y) for model in same}) == 1


def heaped_incomes(rng, n):
    """Most families round to thousands or hundreds, and a third report every dollar."""
    exact = rng.lognormal(10, 0.5, n)
    unit = rng.choice([1000, 100, 1], n, p=[0.5, 0.2, 0.3])
    return np.round(exact / unit) * unit


def numbers_in(entry):
    if isinstance(entry, dict | list):
        parts = entry.values() if isinstance(entry, dict) else entry
        return [number for part in parts for number in numbers_in(part)]
    return [entry] if type(entry) in (int, float) else []


@pytest.mark.parametrize("visits", [1, 6])
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_value_that_few_have_is_no_likelier_than_its_neighbours(visits, dtype, tmp_path):
    y = heaped_incomes(np.random.default_rng(0), 751)
    values, counts = np.unique(y, return_counts=True)
    own = values[(counts == 1) & (values % 100 > 2)]
    unit = 1 if dtype == "float64" else 0.01  # float32 has spellings of its own for cents
    families = np.arange(751).repeat(visits)
    model = quick().fit(None, (unit * y[families]).astype(dtype), groups=families)
    draws = np.round(draws_of(model, n=50_000).ravel() / unit)
    assert np.mean(draws % 1000 == 0) > 0.3
    assert np.isin(draws, own).mean() == pytest.approx(np.isin(draws, own + 1).mean(), rel=0.3)

    model.save(tmp_path / "model")
    with np.load(tmp_path / "model") as file:
        (record,) = json.loads(file["header"].tobytes())["outputs"]["columns"]
    lattice, output_map = record["lattice"], record["map"]
    stored = np.array(numbers_in(record))
    edges = np.round((lattice["origin"] + lattice["step"] * np.array(record["knots"])) / unit, 1)
    assert not (np.isin(own - 0.5, edges) & np.isin(own + 0.5, edges)).any()
    assert np.isin(own - 0.5, edges).sum() <= 10
    for reading in stored, output_map["centre"] + output_map["scale"] * stored:
        assert np.abs(reading[:, None] / unit - own).min() > 1e-3


def test_no_row_can_be_read_off_the_map_of_a_real_output(tmp_path):
    y = np.random.default_rng(0).lognormal(0, 1.5, 1001)
    quick().fit(None, y).save(tmp_path / "model")
    with np.load(tmp_path / "model") as file:
        (record,) = json.loads(file["header"].tobytes())["outputs"]["columns"]
    centre, scale, (_, knots, _) = (record["map"][key] for key in ("centre", "scale", "spline"))
    assert np.abs((centre + scale * np.append(0, knots)[:, None]) / y - 1).min() > 1e-6


def test_no_family_of_mroz_is_singled_out(shared_data):
    table = pd.read_csv(shared_data / "tables" / "mroz.csv")[["age", "educ", "hours", "faminc"]]
    counts = table["faminc"].value_counts()
    own = counts.index[(counts == 1) & (counts.index % 50 > 0)]
    draws = draws_of(quick().fit(None, table), n=50_000)[:, 0, 3]
    assert np.isin(draws, own).mean() == pytest.approx(np.isin(draws, own + 1).mean(), rel=0.3)


def survey(n=800, seed=0):
    rng = np.random.default_rng(seed)
    stars = rng.integers(1, 6, n)
    return pd.DataFrame(
        {
            "stars": stars,
            "spent": rng.exponential(size=n) * (rng.random(n) < 0.5),
            "share": rng.beta(0.7, 0.7, n),
            "height": rng.normal(170, 5, n),
            "dose": rng.choice([0, 10, 50], n),
            "score": stars + rng.normal(0, 0.3, n) - 3,
        }
    )


@pytest.fixture(scope="module")
def model():
    return quick(max_epochs=60).fit(None, survey())


UNFORESEEN = [
    ("stars", 7),
    ("stars", 2.5),
    ("spent", -1),
    ("share", 1.2),
    ("height", -3),
    ("dose", 20),
]


@pytest.mark.parametrize(("name", "value"), UNFORESEEN)
def test_an_unforeseen_value_has_a_finite_score_and_is_evidence(model, name, value, tmp_path):
    row = survey(1, seed=1)
    odd = row.assign(**{name: value})
    model.save(tmp_path / "model")
    p = pickle.loads(pickle.dumps(ln.load(tmp_path / "model").posterior(tol=0.1)))
    for ask in (
        lambda: model.score(None, odd),
        lambda: p.log_prob(odd).item(),
        lambda: model.evaluate(None, odd)["log_prob"],
    ):
        with pytest.warns(UserWarning, match=f"'{name}' = {value:g} in row 0.* did not foresee"):
            assert -np.inf < ask() < model.score(None, row) - 3
    with pytest.warns(UserWarning, match="did not foresee"):
        given = p.condition({name: value})
    j = model.output_names_.index(name)
    for answer in given.mean(), given.quantile(0.1), given.mode(), given.sample(1)[0]:
        assert np.isfinite(answer).all()
        assert answer[0, j] == value
    with pytest.warns(UserWarning, match="did not foresee"):
        filled = model.impute(None, odd.assign(score=np.nan))
    assert filled.drop(columns="score").equals(odd.drop(columns="score"))
    assert filled["score"].notna().all()


def test_unforeseen_evidence_counts_as_the_nearest_foreseen(model):
    p = model.posterior()
    for known in 7, ln.Between(6, None):
        with pytest.warns(UserWarning, match="did not foresee"):
            assert p.condition({"stars": known}).mean()[0, -1] == pytest.approx(2, abs=0.15)
    with pytest.warns(UserWarning, match="did not foresee"):
        scores = p.marginal("stars").log_prob(ln.Between([5, 6, 60], np.inf))
    assert scores[0] == pytest.approx(np.log(0.2), abs=0.2)
    assert -np.inf < scores[2] < scores[1] < scores[0] - 3


def test_only_what_is_declared_refuses():
    y = np.random.default_rng(0).poisson(2, 300)
    bounded = quick(bounds={0: (0, 20)}, max_epochs=2).fit(None, y)
    with pytest.warns(UserWarning, match="did not foresee"):
        assert np.isfinite(bounded.log_prob(None, [0.5]))
    for fitted, value in (bounded, 21), (quick(output_kinds={0: "discrete"}).fit(None, y), 0.5):
        with pytest.warns(UserWarning, match="its probability is 0"):
            assert fitted.log_prob(None, [value]) == -np.inf
        with pytest.raises(ValueError, match="off its step of 1 or beyond its ends"):
            fitted.posterior().condition({0: value})


def test_rows_that_judge_a_fit_may_have_unforeseen_values():
    held = survey(100, seed=1)
    held.loc[0, ["stars", "spent"]] = 6, -1
    with pytest.warns(UserWarning, match="did not foresee"):
        fitted = quick(max_epochs=3).fit(None, survey(), validation_data=(None, held))
    assert np.isfinite(fitted.history_[0]["validation"]).all()
    with pytest.warns(UserWarning, match="did not foresee"):
        fitted.conformalize(None, held[:20])


def test_a_warm_start_that_belies_a_kind_learns_the_new_values():
    rng = np.random.default_rng(0)
    first, later = rng.integers(1, 6, 300), rng.integers(6, 11, 300)
    fitted = quick(warm_start=True).fit(None, first)
    with pytest.warns(UserWarning, match="did not foresee. So warm_start fits these rows afresh"):
        fitted.fit(None, np.append(first, later))
    assert fitted.posterior().marginal_cdf([5]).item() == pytest.approx(0.5, abs=0.06)


@pytest.mark.parametrize("labels", [[1, 2, 3], [30, -2, 0], [0.123456789, 2.5, 1e-3]])
def test_labels_that_are_numbers_are_themselves_in_every_array(labels):
    rng = np.random.default_rng(0)
    codes = rng.integers(3, size=600)
    x = codes[:, None] + 0.1 * rng.normal(size=(600, 1))
    y = np.take(labels, codes)
    fitted = quick(output_kinds={0: "category"}).fit(x, y)
    x, y = x[:20], y[:20]
    p = fitted.posterior(x, tol=0.1)
    np.testing.assert_array_equal(fitted.predict(x), y)
    safest = p.decide(lambda drawn, chosen: 1.0 * (drawn != chosen)[:, 0])
    for answer in p.mean(), p.mode(), p.decide("absolute"), safest, np.median(p.sample(9), axis=0):
        np.testing.assert_array_equal(p.to_frame(answer)["y0"], y)
        np.testing.assert_array_equal(answer[:, 0], y)
    np.testing.assert_allclose(p.expect(lambda drawn: drawn[..., 0] == y[0]), y == y[0], atol=0.1)
    assert p.log_prob(y).min() > -0.3
    assert p.crps(y).max() < 0.05
    assert ln.plot.calibration(p, y, joint=True).lines[-1].get_ydata()[-1] == 1
    assert ln.plot.marginals(p[0], y[:1])[0].lines[-1].get_xdata()[0] == sorted(labels).index(y[0])


def test_a_value_that_is_no_label_affects_only_its_row():
    y = np.random.default_rng(0).choice([1, 2, 3], 600, p=[0.7, 0.2, 0.1])
    p = quick(output_kinds={0: "category"}).fit(None, y).posterior()
    with pytest.warns(UserWarning, match="labels that fit never saw: '0'"):
        chances = np.exp(p.log_prob([1, 2, 0, 1]))
    np.testing.assert_allclose(chances, [0.7, 0.2, 0, 0.7], atol=0.05)


@pytest.mark.parametrize(
    "frame", [pd.DataFrame, pl.DataFrame, lambda d: pd.DataFrame(d).astype("category")]
)
def test_labels_come_back_as_they_were_typed(frame):
    x = np.tile([[0.0], [1.0]], (100, 1))
    typed = [" Male", "Fe\u0301male "] * 100
    fitted = pickle.loads(pickle.dumps(quick().fit(x, frame({"sex": typed}))))
    p = fitted.posterior(x[:2])
    assert fitted.predict(x[:2])[:, 0].tolist() == typed[:2]
    assert p.to_frame(p.mode())["sex"].to_list() == typed[:2]
    assert sorted(fitted.output_classes_["sex"]) == typed[:2]
    assert fitted.impute(x[:2], {"sex": ["Male", None]})["sex"] == ["Male", typed[1]]


def test_one_answer_for_each_row_has_the_index_of_x():
    table = survey(300)[["height", "score"]]
    fitted = quick(max_epochs=2).fit(table[["height"]], table["score"])
    test = table[200:][::-2].copy()
    p = pickle.loads(pickle.dumps(fitted.posterior(test)))
    test["mean"] = p.to_frame(p.mean())["score"]
    np.testing.assert_array_equal(test["mean"], fitted.predict(test))
    assert p.to_frame(p.sample(2)).index.tolist() == list(range(100))


def test_draws_keep_a_step_of_which_most_values_have_the_double():
    rng = np.random.default_rng(0)
    grams = 50 * rng.normal(80, 15, 300).round() + 25 * (rng.random(300) < 0.15)
    model = quick().fit(None, grams)
    assert (draws_of(model) % 25 == 0).all()
    assert "in steps of 25" in str(model)
