"""Several labels for each row of a table, and latent states."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import sparse

import lightnson as ln

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 4))
Y = (X[:, :3] + RNG.normal(size=(300, 1)) + 0.3 * RNG.normal(size=(300, 3)) > 0).astype(int)
REPEATED = np.repeat(X[:, None], 3, axis=1)


@pytest.mark.parametrize("graph", ["tree", "complete", "chain", [(0, 2)]])
@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array, pd.DataFrame, np.ndarray.tolist])
def test_a_table_is_its_rows_repeated_with_weights_of_their_own(form, graph, tmp_path):
    long = ln.CRF(graph=graph, share_weights=False, tol=1e-13).fit(REPEATED, Y)
    ln.CRF(graph=graph, tol=1e-13).fit(form(X), form(Y)).save(tmp_path / "crf")
    crf = ln.load(tmp_path / "crf")
    assert crf.approximation_ is None
    np.testing.assert_allclose(
        crf.log_prob(form(X), form(Y)), long.log_prob(REPEATED, Y), atol=1e-4
    )
    np.testing.assert_array_equal(
        crf.predict(form(X)), np.array(long.predict(REPEATED)), strict=True
    )
    assert crf.predict_marginals(form(X)).shape == (300, 3, 2)
    assert crf.unary_energies_.shape == (3, 4, 2)
    assert crf.factor_graph(X[0]).map().labels.tolist() == crf.predict(X[:1])[0].tolist()


@pytest.mark.parametrize("options", [{}, {"hidden": (8,), "max_iter": 100, "random_state": 0}])
def test_edges_between_labels_raise_the_likelihood(options):
    alone, joined = (
        ln.CRF(graph=graph, **options).fit(X[:200], Y[:200]).log_prob(X[200:], Y[200:]).mean()
        for graph in ([], "complete")
    )
    assert joined > alone + 0.1


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_labels_in_frames_are_matched_by_name(frame):
    x, y = frame(dict(zip("abcd", X.T, strict=True))), frame(dict(zip("pqr", Y.T > 0, strict=True)))
    crf = ln.CRF(graph="tree").fit(x, y)
    assert crf.score(x[[*"dcba"]], y[[*"rpq"]]) == crf.score(X, Y > 0) > 0.7
    np.testing.assert_array_equal(crf.predict(x, y[["q"]])[:, 1], Y[:, 1] > 0)
    assert crf.predict(x[:1], [{"r": not Y[0, 2]}])[0, 2] != Y[0, 2]
    with pytest.raises(ValueError, match="y lacks the columns 'r'"):
        crf.score(x, y[["p", "q"]])


def test_shared_weights_on_equal_features_are_named():
    with pytest.warns(UserWarning, match="share_weights=False"):
        ln.CRF(graph="tree").fit(REPEATED, Y)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, Y[:, 0], "so y must be one too"),
        (np.where(np.arange(300)[:, None] == 7, np.nan, X), Y, r"X\[7\] must be finite"),
        ([[1, 2], [3]], Y[:2], r"X\[1\] has 1 features"),
        (X[:2], [[0, 1], [1]], r"y\[1\] must have the shape \(2,\)"),
    ],
)
def test_a_bad_table_is_named(x, y, message):
    with pytest.raises(ValueError, match=message):
        ln.CRF(graph="tree").fit(x, y)


@pytest.mark.parametrize("shared", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_a_hub_that_is_never_labelled_explains_its_copies(seed, shared):
    rng = np.random.default_rng(0)
    copies = rng.integers(2, size=(400, 1)) ^ (rng.random((400, 5)) < 0.1)
    x, y = np.zeros((400, 6, 0)), np.column_stack([np.full(400, None), copies])
    star = [(0, v) for v in range(1, 6)]
    crf = ln.CRF(graph=star, share_weights=shared, random_state=seed).fit(x, y)
    ones = copies.sum(axis=1)
    true = np.log((0.9**ones * 0.1 ** (5 - ones) + 0.1**ones * 0.9 ** (5 - ones)) / 2)
    assert crf.log_prob(x, y).mean() == pytest.approx(true.mean(), abs=0.03)


@pytest.mark.parametrize("options", [{}, {"objective": "max_margin", "max_iter": 300}])
def test_sub_states_learn_what_one_state_cannot(options):
    x = np.random.default_rng(0).normal(size=(300, 4, 2))
    y = x[..., 0] * x[..., 1] > 0
    plain, latent = (
        ln.CRF(n_latent=n, l2=0.1, random_state=0, **options).fit(x[:200], y[:200]) for n in (1, 3)
    )
    assert latent.score(x[200:], y[200:]) > 0.9 > 0.65 > plain.score(x[200:], y[200:])


def test_a_tree_is_learned_from_weighted_rows_as_from_copies():
    y = np.random.default_rng(0).integers(2, size=(60, 3))
    y[:40, 2], y[40:, 1] = y[:40, 1], y[40:, 0]
    y[:, 2] = np.where(np.arange(60) % 2, y[:, 0], y[:, 2])
    weights = np.repeat([1, 10], [40, 20])
    weighted, plain = (
        ln.CRF(graph="tree").fit(X[:60], y, sample_weight=w) for w in (weights, None)
    )
    copied = ln.CRF(graph="tree").fit(X[:60].repeat(weights, 0), y.repeat(weights, 0))
    assert weighted.edges_.tolist() == copied.edges_.tolist() != plain.edges_.tolist()


def test_a_row_of_a_frame_is_matched_by_name():
    crf = ln.CRF(graph="tree").fit(X, pd.DataFrame(Y, columns=[*"pqr"]))
    assert crf.predict(X[:1], [pd.Series({"r": 1, "q": 0, "p": 0})]).tolist() == [[0, 0, 1]]
