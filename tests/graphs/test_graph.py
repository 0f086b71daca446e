import numpy as np
import oracles
import pandas as pd
import pytest
from builders import quick, seeds
from hypothesis import given

import lightnson as ln
from lightnson._graphs.chow_liu import Dependence


def skeleton(graph):
    return {frozenset(edge) for edge in graph.edges}


@given(seed=seeds)
def test_a_random_tree_is_recovered(seed):
    rng = np.random.default_rng(seed)
    y, truth = rng.normal(size=(2000, 7)), set()
    for child in range(1, 7):
        parent = int(rng.integers(child))
        y[:, child] = rng.choice([-0.8, 0.8]) * y[:, parent] + 0.6 * y[:, child]
        truth.add(frozenset((parent, child)))
    assert skeleton(ln.learn_graph(np.sinh(y))) == truth


@given(seed=seeds)
def test_the_tree_is_the_maximum_spanning_one(seed):
    rng = np.random.default_rng(seed)
    y = rng.normal(size=(300, 5)) @ rng.normal(size=(5, 5))
    assert skeleton(ln.learn_graph(y)) == oracles.best_spanning_tree(Dependence(y).information)


@pytest.mark.parametrize("shape", [np.square, lambda a: np.cos(3 * a)])
def test_dependence_without_correlation_is_seen(shape):
    a, noise, other = np.random.default_rng(0).normal(size=(3, 3000))
    bent = shape(a) + 0.2 * noise
    # By correlation alone, the third column would be the bridge between the first two.
    y = np.column_stack([a, bent, 0.3 * (a + bent / bent.std()) + other])
    assert frozenset((0, 1)) in skeleton(ln.learn_graph(y))


def test_further_parents_are_added_only_where_they_explain_something():
    a, b, c, d = np.random.default_rng(0).normal(size=(4, 3000))
    frame = pd.DataFrame({"a": a, "b": a + b, "c": 2 * a + b + 0.5 * c})
    frame["d"] = frame["c"] + 2 * d
    found = skeleton(ln.learn_graph(frame, max_parents=3))
    assert found == {frozenset(pair) for pair in ("ab", "ac", "bc", "cd")}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"edges": [(0, 1), (1, 2), (2, 0)]}, "cycle: 0 -> 1 -> 2 -> 0"),
        ({"edges": [(1, 1)]}, "cycle: 1 -> 1"),
        ({"nodes": {"a": [0, 1]}, "edges": [(0, 2), (2, 1)]}, "cycle: 'a' -> 'y2' -> 'a'"),
        ({"nodes": {"y0": [1, 2]}}, "'y0' has the name of an output"),
        ({"edges": [(0, 7)]}, "unknown output 7"),
        ({"edges": [("knee", 0)]}, "unknown output 'knee'"),
        ({"nodes": {"a": [0, 1], "b": [1]}}, "output 1 is in node 'a' and again in 'b'"),
        ({"nodes": {"a": [1], "b": ["y1"]}}, "output 1 is in node 'a' and again in 'b'"),
        ({"edges": [(0, 1, 2)]}, "must be a .parent, child. pair"),
        ({"nodes": {"a": []}}, "'a' has no outputs"),
    ],
)
def test_a_bad_graph_is_named(arguments, message):
    y = np.random.default_rng(0).normal(size=(50, 3))
    with pytest.raises(ValueError, match=message):
        quick(graph=ln.Graph(**arguments)).fit(None, y)


def test_a_given_graph_is_kept_and_other_outputs_are_independent():
    rng = np.random.default_rng(0)
    y = rng.normal(size=(600, 1)) + 0.3 * rng.normal(size=(600, 5))
    graph = ln.Graph(nodes={"neck": [3, 1], "head": [0, 2]}, edges=[("neck", "head")])
    model = quick(graph=graph).fit(None, y)
    assert model.graphs_ == [graph]
    correlation = np.corrcoef(model.posterior().sample(5000, random_state=0)[:, 0].T)
    assert correlation[:4, :4].min() > 0.8
    assert np.abs(correlation[4, :4]).max() < 0.05
    assert model.posterior().local_mixture("head").centers.shape[-1] == 4
