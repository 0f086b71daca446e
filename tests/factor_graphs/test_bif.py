"""Bayesian networks from BIF files, by name."""

import gzip
import pickle

import numpy as np
import pandas as pd
import pytest
from discrete_builders import NETWORK

import lightnson as ln
from lightnson._factor_graphs import text_files

RAIN = np.array([0.7, 0.3])
HOSE = np.array([[0.5, 0.3, 0.2], [0.9, 0.1, 0]])
WET = np.array([[0.1, 0.8, 1], [0.8, 0.8, 0.8]])  # by rain and hose


def read(text, folder, name="garden.bif"):
    (folder / name).write_bytes(
        gzip.compress(text.encode()) if name.endswith("gz") else text.encode()
    )
    return ln.read_bif(folder / name)


@pytest.mark.parametrize("name", ["garden.bif", "garden.bif.gz"])
@pytest.mark.parametrize(
    "form",
    [
        str,
        lambda text: text.replace("\n", "\r").replace("0.7 , ", "0.7,/* dry */"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(" ,", "").replace("|", "").replace("rain", '"rain"'),
        lambda text: (
            "/* a\ncomment */" + text.replace(" ,", ",").replace(" ;", ";").replace("( ", "(")
        ),
    ],
)
def test_answers_by_name_match_enumeration(form, name, tmp_path):
    graph = pickle.loads(pickle.dumps(read(form(NETWORK), tmp_path, name)))
    assert graph.variable_names == ["rain", "hose", "grass"]
    assert graph.state_names[1] == ["off", "<half", "full"]
    joint = RAIN[:, None] * HOSE * WET
    found = graph.marginals({"grass": "wet"})
    assert found.log_z_bounds == pytest.approx([np.log(joint.sum())] * 2)
    assert found.by_name()["rain"]["yes"] == pytest.approx(joint[1].sum() / joint.sum())
    assert graph.map({"grass": 1}).by_name() == {"rain": "yes", "hose": "off", "grass": "wet"}
    scope, energies = graph.factor(2)
    assert scope == (1, 0, 2)
    np.testing.assert_allclose(np.exp(-energies[..., 1]), WET.T)
    np.testing.assert_allclose(np.exp(-graph.factor(0)[1]), RAIN)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[ 3 ]", "[ 4 ]", "line 3: 'hose' must list 4 different states"),
        ("( off , no )", "( of , no )", "line 7: .* no states of 'hose', 'rain'"),
        ("( off , no )", "( full , no )", "line 7: .* this row twice"),
        ("default 0.2 , 0.8 ;", "", "given 'off', 'yes' are missing"),
        ("0.7 , 0.3", "0.7 , 0.7", "'rain' add up to 1.4"),
        ("1.0 ;", "1.0", "line 7: expected ';'"),
        ("0.7 , 0.3", "0.7", "line 10: expected a number"),
        ("( rain ) { table 0.7 , 0.3", "( rain | grass ) { default 0.7 , 0.3", "cycle"),
        ("probability ( rain ) { table 0.7 , 0.3 ; }", "", "no probability for 'rain'"),
        ("default 0.2 , 0.8", "table 1 1 1 1 1 1 0 0 0 0 0 0", "are given twice"),
        ("hose | rain", "hose | snow", "'snow' has not been declared"),
    ],
)
def test_a_bad_file_is_named(old, new, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(NETWORK.replace(old, new), tmp_path)


def test_small_files_that_would_be_huge_are_refused(tmp_path, monkeypatch):
    names = [f"v{i}" for i in range(30)]
    text = "".join(f"variable {name} {{ type discrete [2] {{a, b}}; }}" for name in names)
    with pytest.raises(ValueError, match="tables have more than"):
        read(text + f"probability ({' '.join(names)}) {{ default 0.5, 0.5; }}", tmp_path)
    monkeypatch.setattr(text_files, "TEXT", 10_000)
    with pytest.raises(ValueError, match="unpacking"):
        read(" " * 100_000 + NETWORK, tmp_path, "bomb.gz")


def test_an_integer_is_a_place_and_a_string_is_a_name():
    graph = ln.FactorGraph([3], state_names=[["1", "2", "3"]])
    assert [graph.map({0: state}).labels.item() for state in (1, "1")] == [1, 0]


def test_a_row_of_a_frame_is_evidence_by_name(tmp_path):
    row = pd.Series({"grass": "dry", "hose": None, "rain": 1})
    found = read(NETWORK, tmp_path).map(row).by_name()
    assert found == {"rain": "yes", "hose": "off", "grass": "dry"}


def test_wrong_names_are_named(tmp_path):
    graph = read(NETWORK, tmp_path)
    with pytest.raises(ValueError, match=r"unknown variable 'Rain'.*'rain'"):
        graph.map({"Rain": "yes"})
    with pytest.raises(ValueError, match=r"unknown state 'true'.*'no', 'yes'"):
        graph.map({"rain": "true"})
    with pytest.raises(ValueError, match="2 different strings"):
        ln.FactorGraph([2, 2], variable_names=["a", "a"])


def test_alarm_matches_a_contraction_of_its_tables(shared_data):
    graph = ln.read_bif(shared_data / "bif" / "alarm.bif.gz")
    rate, asked = map(graph.variable_names.index, ["HR", "ANAPHYLAXIS"])
    operands = []
    for scope, energies in map(graph.factor, range(graph.n_factors)):
        operands += [np.exp(-energies), list(scope)]
    joint = np.einsum(*operands, [rate, asked], optimize=("greedy", 10**7))
    high = joint[graph.state_names[rate].index("HIGH")]
    found = graph.marginals({"HR": "HIGH"})
    np.testing.assert_allclose(found.variables[asked], high / high.sum())
    assert found.by_name()["HYPOVOLEMIA"]["TRUE"] == pytest.approx(0.2)


@pytest.mark.parametrize(
    "states",
    [
        ("very low", "very high"),
        ("[1.2_3.4]", "_3.4_5.6]"),
        ("(-0.5, 3]", "(3, 5]"),
        ("[1.2,3.4]", "<=50K"),
        ("a;b", "x|y"),
        ("http://a.b", "1) or 2)"),
        ("1,5 kg", "{3}"),
        ("text/*", "image/*"),
        ("N//A", '"x | y"'),
    ],
    ids="; ".join,
)
def test_names_are_read_as_writers_put_them(states, tmp_path):
    low, high = states
    text = f"""network unknown {{
}}
variable dose (mg) {{ type discrete [ 2 ] {{ {low}, {high} }}; }}
variable sex {{ type discrete[2] {{f, m// "m"
}}; }}
variable next day {{ type discrete [ 2 ] {{ {high}, {low} }}; }}
probability ( dose (mg) ) {{ table 0.3, 0.7 ; }}
probability (sex) {{ table 0.5 0.5;/* even */ }}
probability ( next day | dose (mg), sex ) {{
    default 0.5, 0.5; property source = file:///data/*.csv;
    ( {high}, f ) 0.2, 0.8; ( {low}, f ) 0.9, 0.1; ( {low}, m ) 0.7, 0.3; // by day
    ({high}, m/* men */) 0.4 0.6;
}}"""
    high = high.strip('"')
    found = read(text, tmp_path).marginals({"dose (mg)": high}).by_name()
    assert found["next day"] == pytest.approx({high: 0.3, low: 0.7})
    assert list(found["sex"]) == ["f", "m"]
