"""Tables as users have them. The truth is the law that each was drawn from."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from builders import quick
from scipy import stats
from sklearn.model_selection import cross_val_score

import lightnson as ln


def penguins(n=1200, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 1))
    code = rng.choice(3, n, p=[0.6, 0.3, 0.1])
    return x, pd.DataFrame(
        {
            "species": np.array(["Adelie", "Gentoo", "Chinstrap"])[code],
            "mass": 3 + code + 0.2 * x[:, 0] + 0.2 * rng.normal(size=n),
            "male": rng.random(n) < stats.logistic.cdf(2 * x[:, 0]),
            "cylinders": pd.Categorical(np.array([4, 6, 8])[(code + (rng.random(n) < 0.1)) % 3]),
            "eggs": rng.poisson(0.5 + code),
            "rain": np.where(rng.random(n) < 0.69, 0, rng.exponential(size=n)).astype("float32"),
            "heading": (90 * code + rng.normal(0, 10, n)) % 360,
        }
    )


KINDS = {"eggs": "discrete", "rain": "point_mass", "heading": "angle"}


@pytest.fixture(scope="module")
def model():
    estimator = quick(output_kinds=KINDS, bounds={"heading": (0, 360)}, max_epochs=60)
    return estimator.set_params(random_state=1).fit(*penguins())


def test_kinds_and_classes_are_reported(model):
    categories = dict.fromkeys(["species", "male", "cylinders"], "category")
    assert model.output_kinds_ == {"mass": "real"} | categories | KINDS
    assert model.output_classes_["species"].tolist() == ["Adelie", "Chinstrap", "Gentoo"]
    assert model.output_classes_["cylinders"].tolist() == [4, 6, 8]


def test_samples_come_back_as_a_table_like_the_real_one(model):
    x, y = penguins(4000, 1)
    posterior = model.posterior(x)
    drawn = posterior.to_frame(posterior.sample(1, random_state=0))
    assert drawn.dtypes.equals(y.dtypes)
    assert (drawn["rain"] == 0).mean() == pytest.approx(0.69, abs=0.04)
    assert drawn[["rain", "eggs", "heading"]].min().min() >= 0
    assert drawn["heading"].max() <= 360
    found, truth = (t.groupby("species")[["mass", "eggs"]].mean() for t in (drawn, penguins()[1]))
    np.testing.assert_allclose(found, truth, atol=0.3)
    assert model.score(x, drawn) == pytest.approx(model.score(x, y), abs=0.25)


def test_summaries_suit_each_kind(model):
    posterior = model.posterior([[0.5]])
    species, _, male, cylinders, *_ = posterior.mean()[0]
    assert (species, cylinders) == (0, 4)
    assert male == pytest.approx(stats.logistic.cdf(1), abs=0.08)
    np.testing.assert_allclose(posterior.probabilities("species"), [[0.6, 0.1, 0.3]], atol=0.06)
    adelie = posterior.condition({"species": "Adelie"})
    lower, upper = (end[0] for end in adelie.interval(0.9))
    assert np.isnan(lower[[0, 2, 3]]).all()
    assert (lower[4], lower[5], upper[4]) == (0, 0, 2)
    assert (lower[6], upper[6]) == pytest.approx((360 - 16.4, 16.4), abs=5)
    assert abs((adelie.mean()[0, 6] + 180) % 360 - 180) < 3
    assert adelie.std()[0, 6] == pytest.approx(10, abs=3)
    assert posterior.condition({"mass": 5.1}).probabilities("species")[0, 1] > 0.9
    assert posterior.condition({"cylinders": 8}).probabilities("cylinders").tolist() == [[0, 0, 1]]
    assert posterior.marginal("species").mode().item() == 0
    assert posterior.decide("absolute")[0, 0] == 0
    assert posterior.marginal("species").decide(lambda y, c: (y != c)[:, 0] * 1.0).item() == 0


def test_scores_suit_each_kind(model):
    x, y = penguins(200, 2)
    posterior = model.posterior(x, tol=0.03)
    codes = np.searchsorted(model.output_classes_["species"], y["species"])
    brier = np.square(posterior.probabilities("species") - np.eye(3)[codes]).sum(axis=1)
    np.testing.assert_allclose(posterior.crps(y)[:, 0], brier / 2, atol=0.02)
    known = posterior.condition(y[["species"]])
    assert known.crps(y)[:, 6].mean() == pytest.approx(10 / np.sqrt(np.pi), rel=0.2)
    assert known.marginal(["heading", "species"]).energy_score(y).mean() < 7
    report = model.evaluate(x, y)
    assert np.isnan(report["coverage"]["species"])
    assert report["coverage"]["heading"] == pytest.approx(0.9, abs=0.07)
    assert report["coverage"]["rain"] > 0.9
    assert report["joint_coverage"] > 0.85


def test_conformal_sets_cover_every_kind(model):
    calibrated = pickle.loads(pickle.dumps(model)).conformalize(*penguins(300, 3))
    x, y = penguins(500, 4)
    posterior = calibrated.posterior(x)
    lower, upper = posterior.interval(0.8, conformal=True)
    on_arc = (y["heading"] - lower[:, 6]) % 360 <= (upper[:, 6] - lower[:, 6]) % 360
    assert on_arc.mean() == pytest.approx(0.8, abs=0.07)
    assert np.array_equal(upper[:, 4], np.round(upper[:, 4]))
    assert 0.78 < ((lower[:, 5] <= y["rain"]) & (y["rain"] <= upper[:, 5])).mean() < 0.95
    levels = posterior.marginal("species").credible_level(y, conformal=True)
    assert (levels <= 0.8).mean() == pytest.approx(0.8, abs=0.07)


@pytest.mark.parametrize("library", [pd.DataFrame.copy, pl.from_pandas, pa.Table.from_pandas])
def test_impute_fills_only_the_gaps_and_keeps_the_type(model, library):
    x, y = penguins(20, 5)
    y = y.astype({"male": "boolean", "eggs": "Int64", "cylinders": "Int64", "species": "category"})
    hidden = np.random.default_rng(0).random(y.shape) < 0.15
    gappy = library(y.mask(hidden).assign(note="extra"))
    for draw in False, True:
        filled = model.impute(x, gappy, draw=draw, random_state=0)
        assert type(filled) is type(gappy)
        if isinstance(gappy, pd.DataFrame):
            assert filled.dtypes.equals(gappy.dtypes)
        elif isinstance(gappy, pl.DataFrame):
            assert filled.schema == gappy.schema
        table = (filled if isinstance(filled, pd.DataFrame) else filled.to_pandas())[y.columns]
        assert not table.isna().any().any()
        assert (table.to_numpy() == y.to_numpy())[~hidden].all()
        assert (table["species"].to_numpy() == y["species"].to_numpy()).all()


def test_a_model_of_every_kind_survives_a_file_and_a_warm_start(model, tmp_path):
    x, y = penguins(50, 6)
    model.save(tmp_path / "model")
    loaded = ln.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.log_prob(x, y), model.log_prob(x, y))
    ranged = loaded.posterior(x[:1]).condition({"eggs": ln.Between(3, None)})
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(ranged)).mean(), ranged.mean())
    loaded.set_params(warm_start=True, max_epochs=2).fit(*penguins(1500, 7))
    assert loaded.score(x, y) == pytest.approx(model.score(x, y), abs=0.3)
    with pytest.raises(ValueError, match="cannot change 'output_kinds'"):
        loaded.set_params(output_kinds=KINDS | {"eggs": "real"}).fit(x, y)


@pytest.mark.parametrize("graph", ["joint", "chain", ln.Graph(nodes={"n": ["species", "mass"]})])
def test_given_graphs_and_missing_values_work_on_every_backend(graph, backend):
    x, y = penguins(300)
    y = y[["species", "mass", "eggs"]].mask(np.random.default_rng(0).random((300, 3)) < 0.15)
    fitted = quick(graph=graph, output_kinds="infer", backend=backend, max_epochs=8).fit(x, y)
    chances = fitted.posterior(x[:1], tol=0.1).condition({"mass": 4}).probabilities("species")
    assert chances[0, 2] > 0.6


def test_plots_draw_masses_as_masses(model):
    x, y = penguins(400, 8)
    species, _, _, _, _, rain, _ = ln.plot.marginals(model.posterior(x[:1]), y[:1])
    assert next(tick.get_text() for tick in species.get_xticklabels()) == "Adelie"
    assert species.lines[0].get_ydata().sum() == pytest.approx(1)
    assert rain.lines[0].get_xydata().ravel() == pytest.approx([0, 0.69], abs=0.08)
    assert ln.plot.pairs(model.posterior(x[:1])).shape == (7, 7)
    for curve in ln.plot.calibration(model.posterior(x, tol=0.05), y).lines[1:]:
        assert np.abs(curve.get_ydata() - curve.get_xdata()).max() < 0.12
    ln.plot.graph(model).figure.clear()


def test_rare_counts_have_their_probability_of_zero():
    y = np.random.default_rng(0).poisson(0.1, 2000)
    posterior = quick(output_kinds={0: "discrete"}).fit(None, y).posterior()
    assert posterior.marginal_cdf([0]).item() == pytest.approx(np.exp(-0.1), abs=0.02)
    assert np.isfinite(posterior.log_prob([y.max() + 2]))


@pytest.mark.parametrize("kinds", [{0: "real"}, "infer"])
def test_zero_is_inside_and_the_score_does_not_depend_on_where_its_bound_is(kinds):
    y, y_test = np.random.default_rng(0).poisson(1.0, (2, 2000))
    fits = [quick(bounds={0: (low, None)}, output_kinds=kinds).fit(None, y) for low in (0, -0.5)]
    assert fits[0].posterior().interval(0.9)[0].item() == 0
    assert fits[0].score(None, y_test) == pytest.approx(fits[1].score(None, y_test), abs=1e-6)


@pytest.mark.parametrize(
    "values", [[0, 1000], [0, 1, 3, 5], [0, 1], [1, 2, 3, 4, 5], [0.1, 0.2, 0.3]]
)
def test_only_a_ratings_values_are_drawn(values):
    y = np.random.default_rng(0).choice(values, 500)
    fitted = quick(output_kinds="infer").fit(None, y)
    assert fitted.output_classes_[0].tolist() == values
    assert np.unique(fitted.posterior().sample(5000)).tolist() == values
    np.testing.assert_allclose(fitted.posterior().probabilities(0), 1 / len(values), atol=0.08)


def test_an_ordered_dtype_can_be_a_rating():
    levels = ["low", "middle", "high"]
    codes = np.random.default_rng(0).choice(3, 500, p=[0.2, 0.5, 0.3])
    y = pd.DataFrame({"grade": pd.Categorical.from_codes(codes, levels, ordered=True)})
    posterior = quick(output_kinds={"grade": "discrete"}).fit(None, y).posterior()
    assert posterior.marginal_cdf({"grade": "middle"}).item() == pytest.approx(
        np.mean(codes <= 1), abs=0.05
    )
    median = posterior.to_frame(posterior.quantile(0.5))
    assert (median["grade"].item(), median["grade"].dtype) == ("middle", y["grade"].dtype)


def test_favoured_values_are_learned():
    rng = np.random.default_rng(0)
    y = np.round(rng.normal(170, 30, 4000))
    y = np.where(rng.random(4000) < 0.5, np.round(y, -1), y)
    draws = quick(output_kinds="infer").fit(None, y).posterior().sample(4000, random_state=0)
    assert (draws % 10 == 0).mean() == pytest.approx(0.55, abs=0.04)


def test_a_cap_and_a_value_inside_are_found_as_masses():
    rng = np.random.default_rng(0)
    y = np.where(rng.random(3000) < 0.2, 0.0, np.minimum(rng.normal(size=3000), 1.0))
    posterior = quick(output_kinds="infer").fit(None, y).posterior()
    expected = [0.2, 0.8 * stats.norm.sf(1), 0.8 * stats.norm.pdf(-1), 0]
    with pytest.warns(UserWarning, match="1.1 in row 3, which fit did not foresee"):
        np.testing.assert_allclose(np.exp(posterior.log_prob([0, 1, -1, 1.1])), expected, atol=0.03)


def test_numeric_labels_in_an_array_are_scored_and_imputed():
    y = np.random.default_rng(0).choice([1, 2, 3], 600, p=[0.7, 0.2, 0.1])
    fitted = quick(output_kinds={0: "category"}).fit(None, y)
    chances = fitted.posterior().probabilities(0)[0]
    np.testing.assert_allclose(np.exp(fitted.log_prob(None, [1, 2])), chances[:2], rtol=1e-4)
    np.testing.assert_allclose(np.exp(fitted.posterior().log_prob([1, 2, 3])), chances, rtol=1e-4)
    assert fitted.impute(None, np.array([3, np.nan])).tolist() == [3, 1]


def test_many_classes_tell_their_children_and_hear_their_parents():
    rng = np.random.default_rng(0)
    codes = rng.integers(40, size=4000)
    y = {"town": [f"t{code * 7 % 40}" for code in codes], "east": codes + rng.normal(0, 0.5, 4000)}
    for edge in ("town", "east"), ("east", "town"):
        posterior = quick(graph=ln.Graph([edge])).fit(None, y).posterior()
        assert posterior.condition({"town": "t30"}).mean()[0, 1] == pytest.approx(10, abs=1)


def test_shares_keep_their_sum_within_bounds():
    y = np.random.default_rng(0).dirichlet([1, 2, 1], 1000)
    with pytest.warns(UserWarning, match="exactly related"):
        fitted = quick(bounds=dict.fromkeys(range(3), (0, 1))).fit(None, y)
    draws = fitted.posterior().sample(2000, random_state=0)
    assert np.mean(np.abs(draws.sum(axis=-1) - 1) > 0.05) < 0.02


def test_a_truncated_normal_has_no_spike_at_its_wall():
    rng = np.random.default_rng(0)
    y = rng.uniform(-1, 1, 16_000)
    x = y[:, None] + rng.normal(0, 0.3, (16_000, 1))
    posterior = quick(bounds={0: (-1, 1)}).fit(x, y).posterior([[0.7]])
    points = np.array([0, 0.7, 0.99, 1 - 1e-9])
    truth = stats.truncnorm(-1.7 / 0.3, 1, 0.7, 0.3)
    np.testing.assert_allclose(np.exp(posterior.log_prob(points)), truth.pdf(points), atol=0.3)
    assert posterior.method == "exact"
    np.testing.assert_allclose(
        posterior.quantile([0.05, 0.95]).ravel(), truth.ppf([0.05, 0.95]), atol=0.05
    )
    assert posterior.mode().item() == pytest.approx(0.7, abs=0.15)


def test_wind_persists_across_the_north():
    rng = np.random.default_rng(0)
    for before in rng.uniform(0, 360, 2000), rng.normal(0, 40, 2000) % 360:
        after = (before + rng.normal(0, 15, 2000)) % 360
        fitted = quick(output_kinds={0: "angle"}, bounds={0: (0, 360)}, max_epochs=60)
        posterior = fitted.fit(before[:, None], after).posterior([[3], [357]])
        assert np.abs((posterior.mean().ravel() - [3, 357] + 180) % 360 - 180).max() < 6
        np.testing.assert_allclose(posterior.std(), 15, atol=4)


@pytest.mark.parametrize("graph", ["auto", "chain"])
def test_censored_times_give_the_true_survival_as_a_leaf_and_as_a_parent(graph):
    rng = np.random.default_rng(0)
    time = 5 * rng.weibull(1.5, 3000)
    seen_until = rng.uniform(0, 8, 3000)
    event = time < seen_until
    known = ln.Between(np.minimum(time, seen_until), np.where(event, time, np.inf))
    y = {"time": known, "marker": np.log(time) + rng.normal(0, 0.5, 3000)}
    fitted = quick(bounds={"time": (0, None)}, graph=graph).fit(None, y)
    posterior = fitted.posterior().marginal("time")
    law = stats.weibull_min(1.5, scale=5)
    assert 1 - posterior.marginal_cdf([5]).item() == pytest.approx(law.sf(5), abs=0.04)
    assert np.exp(posterior.log_prob(ln.Between(2, 4))) == pytest.approx(
        law.cdf(4) - law.cdf(2), abs=0.04
    )
    survivors = posterior.condition({"time": ln.Between(2, np.inf)})
    with pytest.warns(UserWarning, match="beyond the longest follow-up"):
        assert survivors.sample(500).min() >= 2
    assert survivors.quantile(0.5).item() == pytest.approx(law.isf(law.sf(2) / 2), abs=0.4)
    assert np.exp(survivors.log_prob(ln.Between(0, 4))) == pytest.approx(
        1 - law.sf(4) / law.sf(2), abs=0.04
    )
    assert survivors.log_prob([1]) == -np.inf


def test_values_below_a_limit_of_detection_are_learned(backend):
    y = np.random.default_rng(0).normal(size=1500)
    known = ln.Between(np.where(y < 0, -np.inf, y), np.maximum(y, 0))
    fitted = quick(n_kernels=1, kernel="gaussian", backend=backend, max_epochs=15).fit(None, known)
    assert fitted.posterior().std().item() == pytest.approx(1, abs=0.1)
    truth = np.where(y < 0, np.log(0.5), stats.norm.logpdf(y)).mean()
    assert fitted.score(None, known) == pytest.approx(truth, abs=0.02)


def test_new_labels_and_values_off_the_step_score_zero_with_a_warning(model):
    x, y = penguins(3)
    with pytest.warns(UserWarning, match="labels that fit never saw: 'Emperor'"):
        scores = model.log_prob(x, y.assign(species=["Emperor", " adelie", None]))
    assert np.isfinite(scores).tolist() == [False, True, True]
    with pytest.warns(UserWarning, match="'eggs' = 0.5 in row 1, which is off its step of 1"):
        assert model.log_prob(x, y.assign(eggs=[1, 0.5, 2]))[1] == -np.inf


@pytest.mark.parametrize(
    ("known", "message"),
    [
        ({"species": "Emperor"}, "labels that fit never saw"),
        ({"cylinders": 2}, "labels that fit never saw"),
        ({"eggs": 0.5}, "off its step"),
        ({"eggs": ln.Between(0.2, 0.8)}, "holds no value that it can take"),
        ({"mass": ln.Between(5, 3)}, "ends reversed"),
        ({"mass": ln.Between(np.nan, 3)}, "one end NaN"),
        ({"heading": ln.Between(10, 20)}, "no order and so no ranges"),
        ({"mass": (25, None)}, "For a range, use Between"),
    ],
)
def test_impossible_evidence_is_refused(model, known, message):
    with pytest.raises(ValueError, match=message):
        model.posterior(np.zeros((3, 1))).condition(known)


@pytest.mark.parametrize(
    ("y", "settings", "message"),
    [
        ([f"id{i}" for i in range(3000)], {}, "3000 different labels in 3000 rows"),
        (["1,5", "2,5", "3,1"], {}, "numbers that were read as text"),
        (["2020-01-01", "2020-01-02"], {}, "holds dates"),
        (["a", "b"], {"output_kinds": {0: "real"}}, "holds text"),
        (["a", "b"], {"output_kinds": {0: "discrete"}}, "labels with no order"),
        (["a", "b"], {"bounds": {0: (0, 1)}}, "takes no bounds"),
        (
            [1, 2, 2, 2.5],
            {"output_kinds": {0: "discrete"}, "resolution": {0: 1}},
            r"2\.5, which is off",
        ),
        (np.sqrt(np.arange(50)), {"output_kinds": {0: "discrete"}}, "no common step"),
        (np.sqrt(np.arange(50)), {"output_kinds": {0: "point_mass"}}, "no value repeats"),
        ([1, 2], {"output_kinds": {0: "angle"}}, "two ends of its circle"),
        ([1, 2], {"output_kinds": {0: "count"}}, "the kind of output 'y0'"),
        (ln.Between([1, 5], [2, 3]), {}, r"\(5, 3\) in row 1 .* reversed"),
        (ln.Between([1, -5], [2, -3]), {"bounds": {0: (0, None)}}, "holds no value"),
    ],
)
def test_outputs_that_cannot_be_fitted_are_refused(y, settings, message):
    with pytest.raises(ValueError, match=message):
        quick(**settings).fit(None, y)


def test_an_array_of_a_frames_numeric_labels_scores_like_the_frame():
    y = pd.DataFrame({"size": pd.Categorical(np.random.default_rng(0).choice([4, 8], 100))})
    fitted = quick(max_epochs=2).fit(None, y)
    assert fitted.score(None, y.to_numpy(float)) == fitted.score(None, y)


def test_a_real_output_lands_on_its_bound_as_often_as_the_data():
    y = np.maximum(np.random.default_rng(0).normal(-0.5, 1, 2000), 0)
    fitted = quick(bounds={0: (0, None)}, output_kinds="real").fit(None, y)
    assert fitted.output_kinds_ == {0: "real"}
    assert fitted.posterior().marginal_cdf([0]).item() == pytest.approx(0.69, abs=0.04)
    assert fitted.posterior().interval(0.9)[0].item() == 0


def test_float32_keeps_its_masses_and_its_pi():
    z = np.random.default_rng(0).normal(size=(2, 1000))
    y = np.column_stack([np.maximum(z[0], 0.1), np.clip(2 * z[1], -np.pi, np.pi)]).astype("float32")
    fitted = quick(output_kinds={0: "infer", 1: "angle"}, bounds={1: (-np.pi, np.pi)}).fit(None, y)
    assert np.isfinite(fitted.score(None, y))
    posterior = fitted.posterior().marginal(0)
    found = posterior.marginal_cdf([0.1]), np.exp(posterior.log_prob(ln.Between(None, 0.1)))
    assert [part.item() for part in found] == pytest.approx([0.54, 0.54], abs=0.05)


@pytest.mark.parametrize(
    ("y", "bounds", "possible"),
    [
        (np.repeat([0, 1], [37, 13]), None, 2),
        (np.repeat([0, 1, 2, 3, 5], [120, 90, 60, 21, 19]), {0: (0, None)}, 4),
        (ln.Between([1, 3, 6, 12] * 20 + [24], [1, 3, 6, 12] * 20 + [np.inf]), None, 30),
        (ln.Between(np.arange(90) // 3 * 3, np.arange(90) // 3 * 3 + 2), None, 31),
    ],
)
def test_a_count_keeps_room_for_values_that_were_not_seen(y, bounds, possible):
    fitted = quick(output_kinds={0: "discrete"}, bounds=bounds, max_epochs=2).fit(None, y)
    assert np.isfinite(fitted.score(None, [possible]))


def test_a_range_inside_a_rating_leaves_its_ends_closed():
    y = np.random.default_rng(0).integers(1, 6, 300)
    fitted = quick(output_kinds="infer").fit(None, ln.Between(np.append(y, 2), np.append(y, 3)))
    assert np.unique(fitted.posterior().sample(5000)).tolist() == [1, 2, 3, 4, 5]


def test_a_dtypes_unused_levels_are_rare_classes_and_bound_ranges():
    y = pd.Series(pd.Categorical(list("wxz") * 100, list("wxyz"), ordered=True), name="grade")
    posterior = quick(output_kinds={0: "discrete"}).fit(None, y).posterior()
    assert 0 < posterior.probabilities(0)[0, 2] < 0.1
    within = posterior.log_prob({"grade": ln.Between("x", None)})
    assert np.exp(within) == pytest.approx(2 / 3, abs=0.06)


def test_ranges_from_two_columns_can_be_cross_validated():
    low = np.random.default_rng(0).normal(size=300)
    table = pd.DataFrame({"low": low - 0.05, "high": low + 0.05, "x": np.arange(300.0) % 7})
    scores = cross_val_score(quick(), table[["x"]], ln.Between(table["low"], table["high"]), cv=2)
    np.testing.assert_allclose(scores, np.log(0.1) - stats.norm.entropy(), atol=0.25)


def test_impute_takes_rows_records_and_single_values():
    a = np.random.default_rng(0).normal(size=300)
    fitted = quick().fit(None, {"a": a, "b": 100 + a + 0.01 * np.cos(np.arange(300))})
    near_one = pytest.approx(1, abs=0.2)
    assert fitted.impute(None, pd.Series({"b": 101, "a": np.nan})).to_dict() == {
        "a": near_one,
        "b": 101,
    }
    records = np.array([(np.nan, 101)], [("a", float), ("b", float)])
    assert fitted.impute(None, records).tolist() == [(near_one, 101)]
    assert fitted.impute(None, [{"a": None, "b": 101}]) == [{"a": near_one, "b": 101}]
    assert fitted.impute(None, [[np.nan, 101]]) == [[near_one, 101]]
    for unknown in None, ln.Between(0, 5):
        assert fitted.impute(None, {"a": unknown, "b": [101, 101]})["a"] == [near_one] * 2


@pytest.mark.parametrize(
    "y",
    [
        pd.cut(pd.Series([np.nan, *range(99)], name="bin"), 3),
        pd.Series([None, *[1, 1, "x"] * 33], name="mixed"),
        pl.Series("wait", [None, *range(1001, 99_200, 1001)]).cast(pl.Duration("ns")),
        np.array(["NaT", *range(99)], "timedelta64[D]"),
    ],
    ids=["intervals", "objects", "nanoseconds", "days"],
)
def test_impute_keeps_unusual_dtypes_and_their_cells(y):
    filled = quick(max_epochs=2).fit(None, y).impute(None, y)
    assert filled.dtype == y.dtype
    assert (filled[1:] == y[1:]).all()
    assert type(filled[0]) is type(y[1])


def test_impute_keeps_a_value_that_the_model_cannot_take(model):
    x, y = penguins(1)
    odd = y.assign(species="Emperor", eggs=-1, mass=np.nan, cylinders=8, heading=180)
    with pytest.warns(UserWarning, match="cannot take|never saw"):
        filled = model.impute(x, odd)
    assert filled.drop(columns="mass").equals(odd.drop(columns="mass"))
    assert filled["mass"].item() == pytest.approx(5, abs=0.3)


@pytest.mark.parametrize("values", [[0, 250, 500, 950, 1000], [0, 1000, 2000, 3000, 4000]])
def test_a_limit_beside_a_value_does_not_reach_it(values):
    y = np.random.default_rng(1).choice(values, 1000, p=[0.5, 0.2, 0.1, 0.1, 0.1])
    p = quick(output_kinds="infer").fit(None, y).posterior()
    second = values[1]
    limits = -1, 0, second - 1, second * (1 - 1e-7)
    found = [p.marginal_cdf([limit]).item() for limit in limits]
    np.testing.assert_allclose(found, [0, 0.5, 0.5, 0.7], atol=0.06)
    ranges = (1, second), (0, second - 1), (second + 1, np.inf), (-np.inf, np.inf)
    found = [np.exp(p.log_prob(ln.Between([low], [high]))).item() for low, high in ranges]
    np.testing.assert_allclose(found, [0.2, 0.5, 0.3, 1], atol=0.06)
    _, curve = ln.plot.calibration(p, y[:, None]).lines[-1].get_data()
    np.testing.assert_allclose(curve, np.linspace(0, 1, len(curve)), atol=0.08)


def test_a_table_without_inputs_says_how_to_ask():
    _, table = penguins(200)
    model = quick(output_kinds=KINDS, bounds={"heading": (0, 360)}, n_kernels=40, max_epochs=1)
    model.fit(None, table)
    with pytest.raises(ValueError, match=r"X must be None.*condition"):
        model.predict(table)
