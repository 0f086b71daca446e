"""Small models that between them use all of the file format, and the rows that they score.

Run this at a release with a new version of the format, to add its files and answers to this folder.
"""

import json
from pathlib import Path

import numpy as np
import pandas as pd

import lightnson as ln
from lightnson._files.upgrade import FORMAT_VERSION

HERE = Path(__file__).parent
SMALL = {"hidden": (3,), "n_kernels": 2, "max_epochs": 10, "random_state": 0}
ATTRIBUTES = "input_kinds_", "output_kinds_", "classes_", "objective_", "weights_"


def feature_graph(scores):
    """Two parts on a 2 × 3 grid, with these scores (2, 6, F) and a spring between them."""
    graph = ln.FeatureGraph([6, 6])
    graph.add_factors([[0], [1]], scores, weights="look")
    graph.add_spring((0, 1), (2, 3), weights="spring", cyclic=1)
    return graph


def stored(name):
    return json.loads((HERE / f"{name}.json").read_text(encoding="utf-8"))


def rows(name):
    """Return the x, y and keywords that go with a released file."""
    data = stored(name)
    return *arguments(name, data["X"], data["y"]), data["keywords"]


def arguments(name, x, y):
    """Turn plain data into what the model of this name takes."""
    if name.startswith(("nson", "classifier", "imputer", "forecaster")):
        return pd.DataFrame(x), pd.DataFrame(y)
    return (list(map(feature_graph, x)) if name.startswith("loglinear") else x), y


def log_prob(model, x, y, **keywords):
    """Return the log densities of any estimator. The shells have them from what they hold."""
    if isinstance(model, ln.Forecaster):
        return model.forecast(x).log_prob(y)
    if isinstance(model, ln.NSONImputer):
        return model.nson_.log_prob(None, model.transform(x))
    return getattr(model, "nson_", model).log_prob(x, y, **keywords)


def mixed_table(rng):
    """Every kind of output, with a calibration."""
    x = pd.DataFrame({"size": rng.lognormal(0, 3, 500), "kind": rng.choice(["p", "é"], 500)})
    y = pd.DataFrame({"price": rng.lognormal(0, 1.5, 500), "share": rng.beta(2, 2, 500)})
    y["count"] = rng.poisson(1 + 3 * y["share"])
    y["rain"] = (rng.random(500) < 0.5) * rng.exponential(size=500)
    y["sky"] = np.where(y["rain"] > 0, "grey", rng.choice(["grey", "blue", "red"], 500))
    y["wind"] = rng.normal(350, 30, 500) % 360
    kinds = {"count": "discrete", "rain": "point_mass", "wind": "angle"}
    bounds = {"share": (0, 1), "wind": (0, 360)}
    model = ln.NSON(output_kinds=kinds, bounds=bounds, n_members=3, **SMALL)
    model.fit(x[:450], y[:450]).conformalize(x[450:], y[450:])
    return model, x[:6].to_dict("records"), y[:6].to_dict("records")


def records(rng):
    """The kernel start, inferred kinds, dates and a censored time."""
    x = pd.DataFrame({"age": rng.uniform(20, 80, 120).round(), "ward": rng.choice([*"ab"], 120)})
    y = pd.DataFrame({"bill": (rng.random(120) < 0.6) * rng.lognormal(size=120).round(2)})
    y["months"] = rng.exponential(900 / x["age"])
    days = pd.to_datetime(19_000 + rng.integers(365, size=120), unit="D")
    known = y.assign(months=y["months"].clip(upper=30), day=days)
    ends = known.assign(months=y["months"].where(y["months"] < 30, np.inf))
    model = ln.NSON(start="kernel", n_members=2, **SMALL).fit(x, ln.Between(known, ends))
    y = y.assign(months=y["months"].clip(upper=20), day=days.as_unit("s").astype(int))
    return model, x[:6].to_dict("records"), y[:6].to_dict("records")


def classifier(rng):
    """Labels of text."""
    x = pd.DataFrame({"size": rng.normal(size=60)})
    y = pd.DataFrame({"kind": np.where(rng.normal(x["size"]) > 0, "big", "é")})
    model = ln.NSONClassifier(n_members=1, hidden=(3,), random_state=0).fit(x, y["kind"])
    return model, x[:6].to_dict("records"), y[:6].to_dict("records")


def imputer(rng):
    """Two labels, so that what fills a gap does not rest on particles' digits."""
    x = pd.DataFrame({"wet": rng.choice(["no", "yes"], 200)})
    x["sky"] = x["wet"].map({"no": "blue", "yes": "grey"})
    model = ln.NSONImputer(n_members=1, random_state=0).fit(x)
    return model, [{"wet": "no", "sky": None}, {"wet": None, "sky": "grey"}], []


def forecaster(rng):
    """A panel of counts with a season and a covariate."""
    x = pd.DataFrame({"shop": np.repeat([*"ab"], 62), "week": np.tile(range(62), 2)})
    x["sale"] = rng.random(124) < 0.3
    x["sales"] = pd.Series(rng.poisson(9 + x["week"] % 4 + 5 * x["sale"])).where(x["week"] < 60)
    model = ln.Forecaster(2, history=8, n_members=1, random_state=0)
    model.fit(x, target="sales", time="week", id="shop", covariates=["sale"])
    x = x[x["week"] > 49].astype(object)
    return (
        model,
        x.where(x.notna(), None).to_dict("list"),
        {"sales[t+1]": [9, 12], "sales[t+2]": [10, 15]},
    )


def series(rng):
    """A drifting series, on both grids."""
    x, y = ln.windows(pd.Series(rng.normal(size=600).cumsum(), name="v"), history=4, horizon=4)
    grids = {"input_grid": ln.Grid((4,)), "output_grid": ln.Grid((4,))}
    model = ln.NSON(validation_split="last", n_members=1, **grids, **SMALL).fit(x, y)
    return model, x[-6:].to_dict("records"), y[-6:].to_dict("records")


def tagger(rng):
    """Features by name, latent states and a forbidden pair."""
    x = [[{"word": w, "length": len(w)} for w in rng.choice(["en", "Lima", "é"], 4).tolist()]]
    x += [[{"word": "en"}, {"word": "San"}, {"word": "José"}, {"word": "é", "length": 0.5}]]
    y = [["O", "B", "O", "O"], ["O", "B", "I", None]]
    model = ln.CRF(l1=0.01, l2=0.1, n_latent=2, forbidden=[("O", "I")], random_state=0)
    return model.fit(x, y), x, y


def label_table(rng):
    """Several labels a row, with a learned tree."""
    x = rng.normal(size=(40, 2)).round(2)
    y = x[:, [0, 0, 1]] + rng.normal(size=(40, 3)) > 0
    return ln.CRF(graph="tree").fit(x, y), x[:6].tolist(), y[:6].tolist()


def parts(rng):
    """Shared weights and a spring."""
    x, y = rng.normal(size=(5, 2, 6, 2)).round(2).tolist(), rng.integers(6, size=(5, 2)).tolist()
    return ln.LogLinear().fit(*arguments("loglinear", x, y)), x, y


MODELS = {
    "nson": mixed_table,
    "nson-records": records,
    "nson-series": series,
    "classifier": classifier,
    "imputer": imputer,
    "forecaster": forecaster,
    "crf": tagger,
    "crf-table": label_table,
    "loglinear": parts,
}

if __name__ == "__main__":
    for name, make in MODELS.items():
        model, x, y = make(np.random.default_rng(0))
        expected = {
            "X": x,
            "y": y,
            "keywords": {},
            "log_prob": log_prob(model, *arguments(name, x, y)),
            "repr": repr(model),
            "attributes": {key: getattr(model, key) for key in ATTRIBUTES if hasattr(model, key)},
        }
        path = HERE / f"{name}-{FORMAT_VERSION}.json"
        with path.open("x", encoding="utf-8") as file:  # a released file is never rewritten
            print(json.dumps(expected, default=np.ndarray.tolist), file=file)
        model.save(path.with_suffix(".npz"))
