"""A CRF on text: features by name, L1, example weights, forbidden pairs and sets of labels."""

import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression

import lightnson as ln

WORDS = {"O": ["the", "of", "said", "may"], "B": ["Ann", "May", "New"], "I": ["Lee", "York", "May"]}
NEXT = {"O": [0.7, 0.3, 0], "B": [0.4, 0, 0.6], "I": [0.8, 0.1, 0.1]}


def sentences(n=150, seed=0):
    rng, x, y = np.random.default_rng(seed), [], []
    for i in range(n):
        tags = ["O"]
        for _ in range(i % 9):
            tags.append(str(rng.choice(list(WORDS), p=NEXT[tags[-1]])))
        words = [str(rng.choice(WORDS[tag])) for tag in tags[1:]]
        x.append([{"word": w.lower(), "title": w.istitle(), "length": len(w) / 4} for w in words])
        y.append(tags[1:])
    return x, y


X, Y = sentences()


def as_matrix(example, names):
    rows = [{f"word:{t['word']}": 1, "title": t["title"], "length": t["length"]} for t in example]
    return np.array([[row.get(name, 0) for name in names] for row in rows], float).reshape(
        -1, len(names)
    )


def test_named_features_are_a_matrix_with_a_saved_vocabulary(tmp_path):
    crf = ln.CRF(all_pairs=True, tol=1e-13).fit(X, Y)
    matrices = [as_matrix(example, crf.feature_names_in_) for example in X]
    expected = ln.CRF(tol=1e-13).fit(matrices, Y).log_prob(matrices, Y)
    crf.save(tmp_path / "crf")
    with_new = [[token | {"never seen": "x"} for token in example] for example in X]
    for copy in crf, ln.load(tmp_path / "crf"), pickle.loads(pickle.dumps(crf)):
        np.testing.assert_allclose(copy.log_prob(with_new, Y), expected, atol=1e-5)


def test_every_form_of_a_feature_is_read_as_crfsuite_reads_it():
    token = {"a": "b", "c": 2, "d": np.True_, "e": ["f", "g"], "h": {"i": 0.5, "j": "k"}, b"l": -1}
    crf = ln.CRF(all_pairs=True).fit([[token, ["m", "m", "a:b"], {"off": False}]], ["xyx"])
    names = ["a:b", "c", "d", "e:f", "e:g", "h:i", "h:j:k", "l", "m", "off"]
    assert crf.feature_names_in_.tolist() == names
    for features, values in [
        (token, [1, 2, 1, 1, 1, 0.5, 1, -1, 0, 0]),
        (("m", "m", "a:b"), [1, 0, 0, 0, 0, 0, 0, 0, 2, 0]),
        ([], [0] * 10),
    ]:
        energies = [crf.factor_graph([features]).energy([state]) for state in (0, 1)]
        np.testing.assert_allclose(energies, values @ crf.unary_energies_ + crf.intercept_energies_)


def test_a_feature_has_weights_only_for_the_classes_that_it_occurs_with():
    crf = ln.CRF().fit(X, Y)
    energies = dict(zip(crf.feature_names_in_, crf.unary_energies_, strict=True))
    assert crf.classes_.tolist() == ["B", "I", "O"]
    assert (energies["word:york"] != 0).tolist() == [False, True, False]
    assert energies["word:york"][1] < 0
    assert energies["word:may"].all()


def test_l1_gives_scikit_learns_optimum_with_its_zeros():
    x = np.random.default_rng(0).normal(size=(300, 1, 8))
    y = (x[..., :3] + x[..., 3:6] * 0.3 + np.random.default_rng(1).gumbel(size=(300, 1, 3))).argmax(
        2
    )
    crf = ln.CRF(l1=6, l2=2, fit_intercept=False, tol=1e-13).fit(x, y)
    peer = LogisticRegression(C=1 / 8, l1_ratio=0.75, solver="saga", fit_intercept=False, tol=1e-9)
    if "penalty" in peer.get_params() and peer.penalty == "l2":  # before scikit-learn 1.8
        peer.set_params(penalty="elasticnet")
    expected = -peer.set_params(max_iter=10_000).fit(x[:, 0], y[:, 0]).coef_.T
    np.testing.assert_allclose(crf.unary_energies_, expected, atol=1e-4)
    assert (crf.unary_energies_ == 0).sum() == (expected == 0).sum() > 5


def test_a_weight_counts_as_copies():
    weights = np.arange(len(X)) % 3
    weighted = ln.CRF(tol=1e-13).fit(X, Y, sample_weight=weights)
    rows = np.repeat(np.arange(len(X)), weights)
    copied = ln.CRF(tol=1e-13).fit([X[i] for i in rows], [Y[i] for i in rows])
    assert weighted.objective_ == pytest.approx(copied.objective_)
    np.testing.assert_allclose(weighted.log_prob(X, Y), copied.log_prob(X, Y), atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"n_latent": 2}, {"objective": "max_margin"}])
def test_a_forbidden_pair_is_never_predicted(options, tmp_path):
    crf = ln.CRF(forbidden=[("O", "I")], random_state=0, **options).fit(X, Y)
    crf.save(tmp_path / "crf")
    crf = ln.load(tmp_path / "crf")
    tempting = [[{"word": "of"}, {"word": "york", "title": 1}]]
    assert crf.log_prob(tempting, [["O", "I"]]) == -np.inf
    assert crf.predict(tempting, [{1: "I"}])[0][0] != "O"
    best = crf.predict_best(tempting, 20)[0]
    assert len(best) == 8
    assert np.exp([p for _, p in best]).sum() == pytest.approx(1)
    with pytest.raises(ValueError, match=r"X\[1\] with evidence\[1\] has no labeling"):
        crf.predict(tempting * 2, [None, ["O", "I"]])


def test_a_set_allows_each_of_its_labels():
    crf = ln.CRF().fit(
        X, [[{"B", "I"} if tag == "I" and i % 2 else tag for tag in y] for i, y in enumerate(Y)]
    )
    assert crf.score(X, Y) > 0.9
    x = X[2:3]
    each = [crf.log_prob(x, [[tag, None]])[0] for tag in "BI"]
    assert crf.log_prob(x, [[{"B", "I"}, None]]) == pytest.approx(np.logaddexp(*each))
    (found,) = crf.predict_marginals(x, [{0: {"B", "I"}}])
    np.testing.assert_allclose(found[0], [*np.exp(each - np.logaddexp(*each)), 0])


def test_memory_follows_the_non_zeros():
    rng = np.random.default_rng(0)
    y = rng.integers(45, size=(60, 20))
    cells = [(np.ones(20), (np.arange(20), 5_000 * row)) for row in y]
    x = [sparse.csr_array(part, (20, 250_000)) for part in cells]
    tracemalloc.start()
    crf = ln.CRF().fit(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert crf.score(x, y) == 1
    assert peak < 4 * crf.unary_energies_.nbytes


A = [{"w": "a"}, {"w": "b"}, {"w": "c"}]


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        ([A, [{"w": "a"}, {"size": np.nan}]], ["OBI", "OO"], r"X\[1\]\[1\] has the value nan"),
        ([A, [{"w": None}]], ["OBI", "O"], r"X\[1\]\[0\] has the value None for 'w'"),
        ([A, [{3: 1.0}]], ["OBI", "O"], r"X\[1\]\[0\] has 3 in place of a feature's name"),
        ([A, [["a", 0.5]]], ["OBI", "O"], r"X\[1\]\[0\] has 0.5 in place"),
        ([["the", "cat"]], ["OO"], r"X\[0\]\[0\] is 'the', but .* a dict or a list"),
        (A, list("OBI"), "pass a list of one"),
        ([A, A], ["OBI", "OB"], r"y\[1\] must have the shape \(3,\)"),
        ([A, A], ["OBI", "BOI"], r"y\[1\] has 'O' at 1 and 'I' at 2, but that pair is forbidden"),
        ([A, A], ["OBI", ["O", {"O", "I"}, "I"]], r"y\[1\] has no labeling that avoids"),
        ([A, A], ["OBI", ["O", set(), "I"]], "example 1 has an empty set"),
    ],
)
def test_bad_text_is_named(x, y, message):
    with pytest.raises(ValueError, match=message):
        ln.CRF(forbidden=[("O", "I")]).fit(x, y)


def test_forbidden_is_checked():
    with pytest.raises(ValueError, match="must list pairs"):
        ln.CRF(forbidden=("O", "I")).fit(X, Y)
    with pytest.warns(UserWarning, match="forbidden names 'I-PER', which y does not have"):
        ln.CRF(forbidden=[("O", "I-PER")]).fit(X, Y)


def test_a_false_feature_occurs_with_its_class_as_in_crfsuite():
    x = [[{"w": "a", "t": False}, {"w": "b", "t": True}]] * 5 + [[{"w": "b", "t": False}]]
    crf = ln.CRF(l2=0.2, fit_intercept=False).fit(x, [["A", "B"]] * 5 + [["B"]])
    assert crf.unary_energies_[crf.feature_names_in_ == "t"].all()


@pytest.mark.parametrize(
    "form", [sparse.dok_array, sparse.bsr_matrix, lambda x: x.astype(str).astype(object)]
)
def test_matrices_that_look_like_text_are_numbers(form):
    x = np.random.default_rng(0).normal(size=(10, 4, 2))
    y = x.argmax(axis=2)
    assert ln.CRF().fit(list(map(form, x)), y).objective_ == pytest.approx(
        ln.CRF().fit(x, y).objective_
    )


def test_forbidden_takes_sets_and_no_iterator():
    crf = ln.CRF(forbidden=[({"O", "I"}, "B"), ("O", "I")]).fit([A], ["BIO"])
    assert np.isinf(crf.pairwise_energies_).tolist() == [[0, 0, 0], [1, 0, 0], [1, 1, 0]]
    with pytest.raises(ValueError, match="must list pairs"):
        ln.CRF(forbidden=zip("O", "I", strict=True)).fit(X, Y)


def test_an_example_that_the_forbidden_pairs_rule_out_is_named():
    """Two classes that must alternate can label a path, but no triangle."""
    x = [np.eye(3)] * 2
    path, triangle = [(0, 1), (1, 2)], [(0, 1), (1, 2), (2, 0)]
    crf = ln.CRF(forbidden=[("a", "a"), ("b", "b")]).fit(x, ["aba"] * 2, edges=[path] * 2)
    assert crf.predict(x[:1], edges=[path])[0].tolist() == ["a", "b", "a"]
    with pytest.raises(ValueError, match=r"X\[1\] has no labeling that avoids"):
        crf.predict(x, edges=[path, triangle])
    crf = ln.CRF(forbidden=[("a", "a")]).fit(x, ["aba"] * 2, edges=[path] * 2)
    with pytest.raises(ValueError, match=r"X\[1\] with evidence\[1\] has no labeling"):
        crf.predict(x, [None, {0: "a", 2: "a"}], edges=[path, triangle])


def test_a_call_with_no_known_feature_is_warned_of():
    crf = ln.CRF().fit(X, Y)
    with pytest.warns(UserWarning, match="none of X's features, such as 'w:the'.*like 'word:"):
        crf.predict([[{"w": "the"}], []])
    crf.predict([[{"w": "the"}], [{"word": "the"}]])


@pytest.mark.parametrize("as_vector", [np.array, list, tuple])
def test_a_vector_is_a_feature_for_each_entry(as_vector):
    rng = np.random.default_rng(0)
    vectors = rng.normal(size=(30, 5, 3))
    y = (vectors[..., 1] > 0).astype(int)
    x = [[{"v": as_vector(vector)} for vector in example] for example in vectors]
    crf = ln.CRF(all_pairs=True).fit(x, y)
    assert crf.feature_names_in_.tolist() == ["v:0", "v:1", "v:2"]
    dense = ln.CRF().fit(list(vectors), y)
    np.testing.assert_allclose(crf.log_prob(x, y), dense.log_prob(list(vectors), y), atol=1e-3)
    with pytest.raises(ValueError, match=r"X\[0\]\[1\] has a vector for 'v'"):
        crf.predict([[{"v": [0.0]}, {"v": [1.0, np.nan]}]])


def test_a_feature_that_is_given_twice_counts_twice():
    y = [["A", "B"], ["B", "B"]]
    twice = [[["a", "a"], ["b"]], [["a"], ["b", "w:x", "w:x"]]]
    spelt = [[{"a": 2}, {"b": True}], [{"a": 1.0}, {"b": 1, "w": "x", "w:x": 1}]]
    found, expected = (ln.CRF(l2=0.1).fit(x, y) for x in (twice, spelt))
    assert found.objective_ == pytest.approx(expected.objective_)
    np.testing.assert_allclose(found.log_prob(twice, y), found.log_prob(spelt, y))


def test_a_set_in_a_forbidden_pair_lasts_through_a_file_and_a_refit(tmp_path):
    x, y = [[["a"], ["b"], ["c"]]], [["B", "I", "O"]]
    ln.CRF(forbidden=[({"O", "I"}, "I")]).fit(x, y).save(tmp_path / "crf")
    (found,) = (
        ln.load(tmp_path / "crf").fit(x, y).predict_marginals([x[0][:2]], evidence=[{1: "I"}])
    )
    np.testing.assert_allclose(found[0], [1, 0, 0], atol=1e-12)
