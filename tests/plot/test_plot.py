import itertools
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import lightnson as ln

plt.switch_backend("agg")
NAMES = ["a", "cost in $_$", "_c"]  # matplotlib would read a formula, and hide an underscore


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def fitted():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1500, 1))
    y = pd.DataFrame(np.cumsum(rng.normal(size=(1500, 3)), axis=1) * [1, 10, 100] + x, None, NAMES)
    edges = ln.Graph([("a", NAMES[1])])
    settings = {"n_kernels": 1, "kernel": "gaussian", "output_transform": None, "hidden": (4,)}
    model = ln.NSON(graph=edges, n_members=2, max_epochs=6, random_state=0, **settings)
    return model.fit(x, y), x, y


def arrows(ax):
    """Return where each arrow really begins and ends, as the nearest nodes' names."""
    ax.figure.canvas.draw()
    places = {text.get_text(): np.array(text.get_position()) for text in ax.texts}

    def nearest(point):
        return min(places, key=lambda name: np.linalg.norm(places[name] - point))

    return {tuple(map(nearest, a.get_path().vertices[[0, -2]])) for a in ax.patches}, places


@pytest.mark.parametrize("more", [[], [("r", "c"), ("a", "d")]])
def test_a_graph_has_its_arrows_and_none_runs_through_a_node(more):
    edges = [("r", "a"), ("r", "b"), ("a", "c"), ("b", "c"), ("c", "d"), *more]
    found, places = arrows(ln.plot.graph(ln.Graph(edges)))
    assert found == set(edges)
    for (parent, child), other in itertools.product(edges, places):
        path = np.linspace(places[parent], places[child])
        assert other in (parent, child) or np.linalg.norm(path - places[other], axis=1).min() > 0.4


def test_an_output_is_drawn_as_its_node_and_where_it_is_told():
    graph = ln.Graph([(0, "b"), (1, "b"), ("b", 4)], nodes={"a": [0, 1], "b": [2, 3]})
    positions, ax = {"a": (0, 0), "b": (3, 1), 4: (1, 2)}, plt.subplots()[1]
    assert ln.plot.graph(graph, positions=positions, ax=ax) is ax
    found, places = arrows(ax)
    assert (found, len(ax.patches)) == ({("a", "b"), ("b", "4")}, 2)
    assert {name: tuple(at) for name, at in places.items()} == {
        str(name): at for name, at in positions.items()
    }


def test_an_arrow_is_dashed_from_part_of_a_node_and_bends_round_one_in_its_way():
    graph = ln.Graph([("a", 2), (2, 3), (0, 3)], nodes={"a": [0, 1]})
    ax = ln.plot.graph(graph, positions={"a": (0, 0), 2: (1, 0), 3: (2, 0)})
    ax.figure.canvas.draw()
    assert [arrow.get_linestyle() for arrow in ax.patches] == ["-", "-", "--"]
    assert [abs(a.get_path().vertices[1, 1]) > 0.1 for a in ax.patches] == [False, False, True]


def test_a_model_shows_its_lone_outputs_and_a_large_graph_only_dots(fitted):
    _, places = arrows(ln.plot.graph(fitted[0], positions=[(0, 0), (1, 0), (2, 5)]))
    assert (len(places), list(places[" _c"])) == (3, [2, 5])
    places = np.random.default_rng(0).random((50, 2))
    ax = ln.plot.graph(ln.Graph(itertools.pairwise(range(50))), positions=places)
    assert (len(ax.texts), len(ax.patches)) == (0, 49)
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), places)


def test_a_marginal_is_the_density_in_the_users_units(fitted):
    model, x, y = fitted
    row = model.posterior(x[:1]).marginal([1, 0])
    axes = ln.plot.marginals(row, y.iloc[0])
    axes[0].figure.canvas.draw()
    for ax, j, mean, std in zip(axes, [1, 0], row.mean()[0], row.std()[0], strict=True):
        heights, edges, _ = ax.patches[0].get_data()
        mass = np.diff(stats.norm.cdf(edges, mean, std))
        np.testing.assert_allclose(heights * np.diff(edges), mass, atol=0.006)
        assert ax.lines[0].get_xdata()[0] == y.iloc[0, j]
        assert ax.get_xlabel().replace("\\", "") == NAMES[j]
    with pytest.raises(ValueError, match="the axes for 'a' already show 'cost"):
        ln.plot.marginals(row.marginal([1, 0]), axes=axes)


def test_bins_follow_a_logarithmic_axis_and_spare_axes_stay_empty(fitted):
    model, x, _ = fitted
    first, spare = plt.subplots(1, 2, subplot_kw={"xscale": "log"})[1]
    ln.plot.marginals(model.posterior(x[:1]).marginal("a"), {"a": 1.0}, axes=[first, spare])
    ratios = np.diff(np.log(first.patches[0].get_data().edges))
    np.testing.assert_allclose(ratios, ratios[0])
    assert not spare.has_data()


@pytest.mark.parametrize("sharex", [False, "col"])
def test_pairs_show_dependence_and_evidence_on_the_same_axes(fitted, sharex):
    model, x, y = fitted
    row = model.posterior(x[:1])
    axes = ln.plot.pairs(row, y[:1], axes=plt.subplots(3, 3, sharex=sharex)[1], label="before")
    again = ln.plot.pairs(row.condition({"a": 2.0}), y[:1], axes=axes, label="after")
    assert (again == axes).all()
    axes[0, 0].figure.canvas.draw()
    before, after = (np.array(dots.get_offsets()) for dots in axes[1, 0].collections)
    assert np.corrcoef(before.T)[0, 1] == pytest.approx(0.5**0.5, abs=0.07)
    assert before[:, 1].std() > 5 * before[:, 0].std()
    assert (after[:, 0] == 2).all()
    assert axes[0, 0].lines[1].get_xdata()[0] == 2
    assert axes[2, 0].lines[0].get_xydata().tolist() == [y.iloc[0, [0, 2]].tolist()]
    assert (axes[2, 0].get_xlabel(), axes[2, 0].get_ylabel()) == ("a", " _c")
    assert axes[2, 1].get_xlim() == axes[1, 1].get_xlim()
    with pytest.raises(ValueError, match="must not share y"):
        ln.plot.pairs(row, axes=plt.subplots(3, 3, sharey="row")[1])
    assert len({tuple(dots.get_facecolor()[0]) for dots in axes[1, 0].collections}) == 2
    labels = [text.get_text() for text in axes[0, -1].get_legend().get_texts()]
    assert sorted(labels) == ["after", "before", "observed"]


def test_calibration_is_the_coverage_of_the_intervals(fitted):
    model, x, _ = fitted
    posterior = model.posterior(x[:300]).marginal([2, 1, 0])
    # The first output is twice as spread as the model believes, and the second half as much.
    u = stats.norm.ppf((np.arange(300) + 0.5) / 300)[:, None] * [2, 0.5, 1]
    y = posterior.mean() + u * posterior.std()
    ax = ln.plot.calibration(posterior, y)
    ax.figure.canvas.draw()
    assert [text.get_text()[-1] for text in ax.get_legend().get_texts()] == ["c", "$", "a"]
    assert [t.get_text() for t in ax.texts if t.get_position()[1] > 0.5] == ["too wide"]
    band = ax.collections[0].get_paths()[0].vertices
    assert np.diff(band).max() == pytest.approx(stats.kstwo(300).ppf(0.95), rel=0.02)
    for line, factor in zip(ax.lines[1:], [2, 0.5, 1], strict=True):
        levels, covered = line.get_xydata()[1:-1].T
        truth = 2 * stats.norm.cdf(stats.norm.ppf((1 + levels) / 2) / factor) - 1
        np.testing.assert_allclose(covered, truth, atol=0.02)


def test_calibration_leaves_out_what_is_missing_or_given(fitted):
    model, x, _ = fitted
    posterior = model.posterior(x[:300], tol=0.05)
    y = posterior.sample(1, random_state=0)[0]
    y[::3, 2], y[0] = np.nan, np.nan
    ax = ln.plot.calibration(posterior.condition({"a": y[:, 0]}), y, joint=True)
    assert len(ax.lines) == 4  # the diagonal, two outputs, and both at once
    assert max(np.abs(np.subtract(*line.get_xydata().T)).max() for line in ax.lines) < 0.12


def test_the_joint_curve_sees_dependence_that_the_marginals_miss(fitted):
    model, x, _ = fitted
    posterior = model.posterior(np.repeat(x[:1], 300, axis=0), tol=0.05).marginal([0, 1])
    y = posterior.sample(1, random_state=0)[0]
    y[:, 1] = 2 * posterior.mean()[:, 1] - y[:, 1]
    *each, joint = (
        line.get_ydata()[40] for line in ln.plot.calibration(posterior, y, joint=True).lines[1:]
    )
    np.testing.assert_allclose(each, 0.8, atol=0.07)
    assert joint < 0.6


def test_counts_without_inputs_are_calibrated_and_many_outputs_are_pooled():
    y = np.random.default_rng(0).poisson(2.0, (1400, 9))
    model = ln.NSON(graph="independent", n_members=1, max_epochs=20, random_state=0)
    posterior = model.fit(None, y[:1000]).posterior()
    ax = ln.plot.calibration(posterior, y[1000:], label="all")
    assert max(np.abs(np.diff(line.get_xydata())).max() for line in ax.lines) < 0.11
    assert ln.plot.calibration(posterior.marginal(3), y[1000:, 3], ax=ax) is ax
    assert [t.get_text() for t in ax.get_legend().get_texts()] == ["all: mean of the outputs", "y3"]
    assert (len(ax.lines), len(ax.collections)) == (12, 1)


def test_histories_are_drawn_as_they_were_recorded(fitted):
    model = fitted[0]
    ax = ln.plot.history(model)
    best = [max(scores["validation"]) for scores in model.history_]
    assert [dot.get_offsets()[0, 1] for dot in ax.collections] == best
    drawn = [list(line.get_ydata()) for line in ax.lines]
    assert drawn == [scores[key] for scores in model.history_ for key in ("train", "validation")]
    for other in ln.CRF(), ln.LogLinear():
        other._model, other.history_ = object(), [3.0, 2.0]  # a real fit would have to compile
        assert ln.plot.history(other).lines[0].get_xydata().tolist() == [[1, 3], [2, 2]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, p: ln.plot.graph([(0, 1)]), "Graph or NSON, not list"),
        (lambda m, p: ln.plot.graph(ln.Graph()), "nothing to draw"),
        (lambda m, p: ln.plot.graph(ln.NSON()), "not fitted"),
        (lambda m, p: ln.plot.graph(m, positions={"a": (0, 0)}), "lacks the nodes"),
        (lambda m, p: ln.plot.graph(ln.Graph([(0, 1)]), positions=[1, 2]), r"must be \(x, y\)"),
        (lambda m, p: ln.plot.marginals(p), r"one row, not 2; choose it: posterior\[0\]"),
        (lambda m, p: ln.plot.marginals(m), "Posterior, not NSON"),
        (lambda m, p: ln.plot.marginals(p[0], [1, 2]), "3 outputs"),
        (lambda m, p: ln.plot.marginals(p[0], color="bleu"), "color"),
        (lambda m, p: ln.plot.pairs(p[0], axes=[1, 2]), "9 matplotlib Axes"),
        (lambda m, p: ln.plot.calibration(p, np.full((2, 3), np.nan)), "no values"),
        (lambda m, p: ln.plot.history(m, ax=[]), "Axes, not list"),
        (lambda m, p: ln.plot.history(ln.CRF()), "not fitted"),
    ],
)
def test_bad_arguments_are_named_and_leave_no_figure(fitted, call, message):
    model, x, _ = fitted
    with pytest.raises(ValueError, match=message):
        call(model, model.posterior(x[:2]))
    assert not plt.get_fignums()


def test_a_missing_matplotlib_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        ln.plot.graph(ln.Graph([(0, 1)]))
