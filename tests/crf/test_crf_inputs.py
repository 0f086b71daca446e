"""A CRF's features and labels, as different libraries hold them."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import lightnson as ln

RNG = np.random.default_rng(0)
X = RNG.integers(-3, 4, size=(8, 5, 3))
Y = X.argmax(axis=2)
FRAMES = [pd.DataFrame(x, columns=[*"abc"]) for x in X]


@pytest.fixture(scope="module")
def crf():
    return ln.CRF().fit(FRAMES, Y)


@pytest.mark.parametrize(
    "form", [pa.table, pa.record_batch, lambda frame: pl.from_pandas(frame).cast(pl.Int128)]
)
def test_features_of_any_library_are_matched_by_name(form, crf):
    fitted = ln.CRF().fit([form(frame) for frame in FRAMES], Y)
    reordered = [form(frame[[*"cab"]]) for frame in FRAMES]
    np.testing.assert_allclose(fitted.log_prob(reordered, Y), crf.log_prob(X, Y))


def test_dates_among_the_features_are_named():
    frames = [pl.from_pandas(frame.assign(day=pd.Timestamp("2024-01-31"))) for frame in FRAMES]
    with pytest.raises(ValueError, match=r"column 'day' of X\[0\] holds dates"):
        ln.CRF().fit(frames, Y)


def test_gaps_in_arrow_labels_are_unknown(crf):
    labels = [[None, *y[1:].tolist()] for y in Y]
    encoded = [pa.chunked_array([pa.array(y).dictionary_encode()]) for y in labels]
    for y in encoded, pa.array(labels):
        np.testing.assert_array_equal(crf.log_prob(X, y), crf.log_prob(X, labels))


def test_labels_in_another_order_are_named(crf):
    backwards = [pd.Series(y)[::-1] for y in Y]
    with pytest.warns(UserWarning, match=r"y\[\d\] has the index of X\[\d\] in another order"):
        crf.score(FRAMES, backwards)
    with pytest.warns(UserWarning, match="y has the index of X in another order"):
        ln.CRF().fit(pd.Series(list(X)), pd.Series(list(Y))[::-1])


def test_minus_one_among_numbers_is_counted_in_a_warning():
    message = f"so {(Y == 0).sum()} of the 40 labels in y are left out.*rename.*silences"
    with pytest.warns(UserWarning, match=message):
        crf = ln.CRF().fit(X, Y - 1)
    assert crf.classes_.tolist() == [0, 1]
    with pytest.warns(UserWarning, match=message):
        score = crf.score(X, Y - 1.0)
    assert score == crf.score(X, np.where(Y == 0, None, Y - 1))
    assert score == crf.score(X, np.ma.masked_equal(Y - 1, -1))


def test_a_score_weighs_the_examples(crf):
    weights = np.arange(8)
    labels = RNG.integers(3, size=Y.shape)
    expected = np.average((np.array(crf.predict(X)) == labels).mean(axis=1), weights=weights)
    assert crf.score(X, labels, sample_weight=weights) == pytest.approx(expected)


@pytest.mark.parametrize("form", [pd.DataFrame, pl.from_pandas, pa.table])
def test_edge_features_are_matched_by_name(form, tmp_path):
    same = (Y[:, 1:] == Y[:, :-1]).astype(float)
    edges = [pd.DataFrame({"same": row, "place": np.arange(4.0)}) for row in same]
    swapped = [form(frame[["place", "same"]]) for frame in edges]
    expected = ln.CRF().fit(X, Y, edge_features=edges).log_prob(X, Y, edge_features=edges)
    ln.CRF().fit(X, Y, edge_features=edges[:1] + swapped[1:]).save(tmp_path / "crf.npz")
    crf = ln.load(tmp_path / "crf.npz")
    np.testing.assert_allclose(crf.log_prob(X, Y, edge_features=swapped), expected, rtol=1e-6)
    with pytest.raises(ValueError, match=r"edge_features\[0\] lacks the columns 'same'"):
        crf.predict(X, edge_features=[frame.rename(columns={"same": "a"}) for frame in edges])
