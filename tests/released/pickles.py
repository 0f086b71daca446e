"""Small objects of every public class, and the questions that they must go on answering.

Run this at a release, after files.py, to add that release's pickles and answers to this folder.
"""

import json
import pickle
from pathlib import Path
from unittest import mock

import numpy as np
from released import files

import lightnson as ln

HERE = Path(__file__).parent
# The pickles that hold the model of a released file, and so can score its rows.
FILES = {"nson": "nson-1", "crf": "crf-1"}
FILES |= {path.stem: path.stem for path in HERE.glob("*-[2-9].npz")}


def factor_graph():
    """A graph with loops, and every form of factor."""
    rng = np.random.default_rng(0)
    graph = ln.FactorGraph.grid(rng.normal(size=(2, 3, 4)), ln.Potts(0.4))
    graph.add_factor((0, 4), ln.TruncatedLinear(0.3, 0.7))
    graph.add_factor((1, 5), ln.Spring((2, 2), offset=(0, 1), stiffness=0.2, cyclic=1))
    graph.add_factors([(0, 5), (2, 3)], ln.TruncatedQuadratic(0.2, 1.0), weights=[1.0, 0.5])
    graph.add_factor((0, 1, 2), rng.normal(size=(4, 4, 4)))
    return graph


def objects():
    """Return what is to be pickled, by name."""
    rng = np.random.default_rng(0)
    nson = ln.load(HERE / "nson-1.npz")
    x, y, _ = files.rows("nson-1")
    asked = nson.posterior(x, tol=0.05, random_state=3).condition(y[["plain"]])
    asked = asked.marginal(["share", "price"])
    asked.mean()  # fills its caches, which are pickled too
    train = rng.normal(size=(60, 3))
    plain = ln.NSON(n_members=2, hidden=(3,), max_epochs=3, backend="numpy", random_state=0)
    plain.fit(train[:, :1], train[:, 1:])
    bandwidths = np.tril(np.eye(2) + 0.3 * rng.normal(size=(3, 2, 2)))
    mixture = ln.KernelMixture([1, 2, 3], rng.normal(size=(3, 2)), bandwidths, kernel="laplace")
    chain = ln.FactorGraph.grid(rng.normal(size=(1, 4, 3)), rng.normal(size=(3, 3)))
    named = ln.FactorGraph([2] * 3, variable_names=[*"abc"], state_names=[["no", "yes"]] * 3)
    named.add_factors([(0, 1), (1, 2), (2, 0)] * 3, rng.normal(size=(9, 2, 2)))
    ranged = y[["price", "count", "share"]].to_dict("list") | {"plain": ln.Between(-1, 2)}
    wide = ln.FactorGraph.grid(rng.normal(size=(10, 10, 2)), ln.Potts(0.3))
    with mock.patch(
        "lightnson._factor_graphs.mini_buckets._MOST_PARTICLES", 32
    ):  # for a small pickle
        by_particles = factor_graph().marginals(method="mini_buckets")
    head = ln.Head(train[:, 1:], n_kernels=2)
    net = ln.nn.MLP(1, (3,), head.n_parameters, random_state=0)
    try:
        ln.NSON().predict(x)
    except ValueError as error:
        not_fitted = error
    return {
        **{name: ln.load(HERE / f"{file}.npz") for name, file in FILES.items()},
        "nson-unfitted": ln.NSON(graph=ln.Graph([(0, 1)]), n_kernels=3),
        "crf-unfitted": ln.CRF(l1=0.1, forbidden=[("a", "b")]),
        "loglinear-unfitted": ln.LogLinear(objective="max_margin"),
        "between": ln.Between([1.0, 2.0], None),
        "grid": ln.Grid((2,), channels=2, columns=range(4)),
        "feature-graph": files.rows("loglinear-2")[0][0],
        "graph": nson.graph,
        "mixture": mixture,
        "mixture-gradient": mixture.log_prob_grad([0.1, 0.2]),
        "posterior": nson.posterior(x),
        "posterior-asked": asked,
        "posterior-numpy": plain.posterior(train[:3, :1]),
        "posterior-ranged": nson.posterior(x).condition(ranged),
        "forecast": ln.load(HERE / "forecaster-3.npz").forecast(files.rows("forecaster-3")[0]),
        "posterior-of-a-head": head.posterior(net(train[:3, :1])[0]),
        "head-network-and-optimizer": (head, net, ln.nn.AdamW(net.weights)),
        "factor-graph": factor_graph(),
        "factor-graph-named": named,
        "labeling-named": named.map({"a": "yes"}),
        "marginals-named": named.marginals({"a": "yes"}),
        "marginals-mini-buckets": by_particles,
        "marginals-conditioning": wide.marginals(method="exact", memory=3e5),
        "labeling": factor_graph().map(),
        "marginals-junction-tree": factor_graph().marginals({0: 1}),
        "marginals-loopy": factor_graph().marginals(method="loopy"),
        "marginals-tree": chain.marginals({2: 0}),
        "not-fitted": not_fitted,
        "functions": [ln.load, ln.learn_graph, ln.read_uai, ln.read_uai_evidence, ln.write_uai],
        "functions-for-series-and-networks": [ln.windows, ln.read_bif],
    }


def answers(name, thing):
    """Return what an object says, by the name of the question."""
    if name in FILES:
        x, y, keywords = files.rows(FILES[name])
        found = {"repr": repr(thing), "log_prob": files.log_prob(thing, x, y, **keywords)}
        if name in ("nson-2", "nson-3"):
            numbers = thing.posterior(x).marginal(["price", "share"])
            found["conformal"] = np.array(numbers.interval(0.8, conformal=True))
        return found
    match thing:
        case ln.FeatureGraph():
            return {"log_prob": ln.load(HERE / "loglinear-2.npz").log_prob([thing], [[1, 4]])}
        case ln.Forecast():
            return {
                "log_prob": thing.log_prob([9, 12]),
                "weeks": thing.to_long_frame()["week"].tolist(),
            }
        case ln.Posterior():
            point = np.full(len(thing.output_names), 0.5)
            # These are the points from which the releases took a mean.
            mean = thing.mean() if thing.method == "exact" else thing.expect(lambda y: y)
            return {"repr": repr(thing), "log_prob": thing.log_prob(point), "mean": mean}
        case ln.KernelMixture():
            given = thing.condition([0], [0.3])
            return {"log_prob": thing.log_prob([0.1, 0.2]), "weights": given.weights}
        case ln.MixtureGradient():
            return thing._asdict()
        case ln.FactorGraph():
            found = thing.marginals()
            return {"repr": repr(thing), "log_z": found.log_z, "variables": found.variables}
        case ln.Labeling() if name == "labeling-named":
            return thing.by_name()
        case ln.Marginals() if name == "marginals-named":
            return thing.by_name()["c"]
        case ln.Labeling():
            return {"repr": repr(thing), "labels": thing.labels}
        case ln.Marginals():
            factors = {f"factor {i}": thing.factor(i) for i in (0, 4, 6)}
            return {"method": thing.method, "variables": thing.variables, **factors}
        case (ln.Head() as head, net, _):
            return {"log_prob": head.log_prob(net([[0.5]])[0], [[0.1, 0.2]])}
        case list():
            return {"repr": " ".join(function.__name__ for function in thing)}
    return {"repr": repr(thing)}


if __name__ == "__main__":
    folder = HERE / ln.__version__
    folder.mkdir()  # a release's pickles are never rewritten
    expected = {}
    for name, thing in objects().items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(thing))
        expected[name] = answers(name, thing)
    text = json.dumps(expected, default=np.ndarray.tolist)
    (folder / "answers.json").write_text(text + "\n", encoding="utf-8")
