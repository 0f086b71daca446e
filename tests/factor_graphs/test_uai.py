import math

import numpy as np
import pytest
from builders import seeds
from discrete_builders import MODEL, random_problem
from hypothesis import given, settings

import lightnson as ln


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("uai") / "model.uai"


def written(path, text):
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize(
    "text",
    [
        MODEL,
        MODEL.replace("\n", "\r\n"),
        MODEL.replace(" ", "\t").replace("\n", "\n \n"),
        "\ufeff" + MODEL.strip(),
        MODEL.replace("0.125", "1.25E-01").replace("0.5", "+.5e0"),
        MODEL.replace("MARKOV", "BAYES"),
        MODEL.replace("1 0\n", "1 0   # asia\n").replace("0.75\n", "0.75#last\n// next\n"),
    ],
)
def test_every_spelling_gives_the_same_model(text, path):
    joint = ln.read_uai(written(path, text)).marginals().factor(1)
    np.testing.assert_allclose(32 * joint, [[0, 4, 4], [3, 3, 18]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "ends before its type"),
        (MODEL.replace("MARKOV", "MRF"), "line 1: .*MARKOV or BAYES"),
        (MODEL[:-6], "line 11: .*ends before the table of factor 1: 5 of 6"),
        (MODEL + "\n1", "line 15: '1' follows"),
        (MODEL.replace("2 0 1", "2 0 2"), "line 6: the scope of factor 1"),
        (MODEL.replace("2 0 1", "2 1 1"), "line 6: the scope of factor 1"),
        (MODEL.replace("2 3", "2 3.0"), "line 3: expected a whole number"),
        (MODEL.replace("2 3", "2 0"), "line 3: .*at least 1"),
        (MODEL.replace("\n6\n", "\n4\n"), "line 11: .*declares 4 entries, but its scope has 6"),
        (MODEL.replace("0.25", "-0.25"), "line 9: .*at least 0"),
        (MODEL.replace("0 0.5", "nan 0.5"), "line 12: .*'nan'"),
        ("MARKOV 2 9999999 9999999 1 2 0 1 99999980000001 1 1", "2 of 99999980000001 values"),
        ("MARKOV 1 99999999999 0", "800 GB"),
        ("MARKOV 99999999999 2", "ends before the numbers of states"),
    ],
)
def test_a_damaged_model_is_refused_with_the_place(text, message, path):
    with pytest.raises(ValueError, match=f"model.uai.*{message}"):
        ln.read_uai(written(path, text))


@pytest.mark.parametrize(
    ("text", "evidence"),
    [
        ("2 0 1 5 0", {0: 1, 5: 0}),
        ("\ufeff1\r\n2 0 1\t5 0\r\n", {0: 1, 5: 0}),
        ("2\n0\n1\n3\n0", {0: 1, 3: 0}),
        ("1 1 0", {1: 0}),
        ("1 1 1 0", {1: 0}),
        ("1\n0", {}),
        ("0", {}),
    ],
)
def test_evidence_with_or_without_a_count_of_samples(text, evidence, path):
    assert ln.read_uai_evidence(written(path, text)) == evidence


@pytest.mark.parametrize("text", ["2 0 1 5", "2 0 1", "2\n1 0 1\n1 0 0", "2 0 1 0 0", "1 0 x"])
def test_damaged_evidence_is_refused(text, path):
    with pytest.raises(ValueError, match=r"model.uai', line \d"):
        ln.read_uai_evidence(written(path, text))


@settings(max_examples=40)
@given(seed=seeds)
def test_a_written_model_keeps_every_energy(seed, path):
    graph, _, evidence, energies = random_problem(seed, loops=True)
    ln.write_uai(graph, path)
    copy = ln.read_uai(path)
    assert copy.n_factors == graph.n_factors
    for labels in np.ndindex(energies.shape):
        if all(labels[v] == state for v, state in evidence.items()):
            assert copy.energy(labels) == pytest.approx(energies[labels], abs=1e-9)


def test_a_failed_write_leaves_the_old_file(path):
    graph = ln.FactorGraph([2])
    graph.add_factor([0], [0, 1e30])
    with pytest.raises(ValueError, match="cannot hold"):
        ln.write_uai(graph, written(path, MODEL))
    assert path.read_text() == MODEL


@pytest.mark.parametrize("name", ["Promedus_24", "CSP_12", "Grids_12"])
def test_the_competitions_answers(name, shared_data):
    path = shared_data / "uai" / f"{name}.uai"
    found = ln.read_uai(path).marginals(ln.read_uai_evidence(f"{path}.evid"))
    log10_z, marginals = (
        np.array(path.with_suffix(f".uai.{kind}").read_text().split()[1:], float)
        for kind in ("PR", "MAR")
    )
    assert found.log_z / math.log(10) == pytest.approx(log10_z[0], abs=1e-3)
    ours = np.concatenate([[len(p), *p] for p in found.variables])
    np.testing.assert_allclose(ours, marginals[1:], atol=1e-4)


def test_lines_that_start_with_c_are_comments(tmp_path):
    path = tmp_path / "model.uai"
    path.write_bytes(b"c coin\r\nMARKOV\r\n1\r\n2\r\n  c\r\n1\r\n1 0\r\nc table\r\n2\r\n1 3\r\nc")
    assert ln.read_uai(path).energy([1]) == pytest.approx(-np.log(3))
    path.write_text("c seen on day 3\n1 0 1\n")
    assert ln.read_uai_evidence(path) == {0: 1}
    path.write_text("c first\nMARKOV\nc third\nmany\n")
    with pytest.raises(ValueError, match="line 4"):
        ln.read_uai(path)


# P(A) = 0.3, 0.7 and P(B) = 0.2, 0.3, 0.5; then P(C | A, B).
CHANCES = np.array([[0.1, 0.2, 0.3], [0.4, 0.55, 0.6]])
TABLE = np.stack([CHANCES, 1 - CHANCES], axis=-1)
C_FIRST = np.array([0.3, 0.7]) @ CHANCES @ [0.2, 0.3, 0.5]


def network(scope, table, comment=""):
    entries = " ".join(map(str, table.ravel()))
    scopes = "".join(f"{line}{comment}\n" for line in ("1 0", "1 1", f"3 {scope}"))
    return f"BAYES\n3\n2 3 2\n3\n{scopes}2 0.3 0.7\n3 0.2 0.3 0.5\n12\n{entries}\n"


def test_a_network_is_read_in_the_order_in_which_its_rows_add_up(path):
    for text in network("0 1 2", TABLE), network("1 0 2", TABLE.transpose(2, 0, 1)):
        assert ln.read_uai(written(path, text)).marginals().variables[2][0] == pytest.approx(
            C_FIRST
        )
    pgmpys = "BAYES 2 2 2 2 1 0 2 0 1 2 0.3 0.7 4 0.9 0.2 0.1 0.8"
    found = ln.read_uai(written(path, pgmpys)).marginals().variables[1]
    np.testing.assert_allclose(found, [0.41, 0.59])


def test_rows_that_have_absorbed_evidence_are_read_in_the_standard_order(path):
    found = ln.read_uai(written(path, network("0 1 2", TABLE * [1, 0]))).marginals()
    assert found.log_z == pytest.approx(np.log(C_FIRST))


def test_an_ambiguous_order_is_named(path):
    written(path, "BAYES 2 3 3 2 1 0 2 0 1 3 1 0 0\n9 0 1 0 0 0 1 1 0 0")
    with pytest.raises(ValueError, match=r"line 2: .*ambiguous.*order='pgmpy'"):
        ln.read_uai(path)
    found = [ln.read_uai(path, order=order).map().labels[1] for order in ("standard", "pgmpy")]
    assert found == [1, 2]
    sensor = written(path, "BAYES 2 2 2 2 1 0 2 0 1 2 .3 .7 4 .95 .05 .02 .98")
    assert ln.read_uai(sensor).marginals().variables[1][0] == pytest.approx(0.299)


def test_pyagrums_orders_are_known_by_its_comments(path):
    written(path, network("0 1 2", TABLE.transpose(1, 0, 2), "   # name"))
    with pytest.warns(UserWarning, match="pyAgrum's order"):
        found = ln.read_uai(path)
    for graph in found, ln.read_uai(path, order="pyagrum"):
        assert graph.marginals().variables[2][0] == pytest.approx(C_FIRST)
    entries = " ".join(map(str, TABLE.transpose(1, 0, 2).ravel()))
    field = f"MARKOV\n3 # nbr Nodes\n2 3 2\n1 # nbr Factors\n3 1 2 0\n12 # {{2, 0, 1}}\n{entries}"
    scope, energies = ln.read_uai(written(path, field)).factor(0)
    np.testing.assert_allclose(np.exp(-energies), TABLE.transpose(scope))


def test_of_several_samples_of_evidence_one_must_be_chosen(path):
    written(path, "2\n1 0 1\n0\n")
    with pytest.raises(ValueError, match=r"line 1: it holds 2 samples"):
        ln.read_uai_evidence(path)
    assert [ln.read_uai_evidence(path, sample=i) for i in (0, 1)] == [{0: 1}, {}]
    assert ln.read_uai_evidence(written(path, "2\n1 0\n3 0")) == {1: 0, 3: 0}
    assert ln.read_uai_evidence(written(path, "2\n1 0\n1 0")) == {1: 0}


def test_a_written_file_has_no_exponent_and_falling_scopes(path):
    graph = ln.FactorGraph([2, 2])
    graph.add_factor([0, 1], -np.log([[1e-6, 0.5], [2, 1e17]]))
    ln.write_uai(graph, path)
    assert "e" not in path.read_text()
    words = np.array(path.read_text().split()[5:], float)
    np.testing.assert_allclose(words, [2, 1, 0, 4, 1e-6, 2, 0.5, 1e17])
