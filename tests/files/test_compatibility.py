"""What has been released stays: the files in released/ are added to, and never rewritten."""

import inspect
import io
import json
import pickle
import runpy
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from released import files, pickles

import lightnson as ln
from lightnson._files.upgrade import FORMAT_VERSION

RELEASED = Path(__file__).parents[1] / "released"
VERSIONS = sorted(int(path.stem.removeprefix("nson-")) for path in RELEASED.glob("nson-?.npz"))
PICKLES = sorted(RELEASED.glob("*/*.pickle"))


def test_only_the_newest_version_may_lack_a_file():
    assert VERSIONS in (list(range(1, FORMAT_VERSION)), list(range(1, FORMAT_VERSION + 1)))


@pytest.mark.parametrize("path", sorted(RELEASED.glob("*.npz")), ids=lambda path: path.stem)
def test_a_file_of_every_version_gives_its_log_densities(path, tmp_path):
    expected = files.stored(path.stem)
    model = ln.load(path)
    model.save(tmp_path / "again.npz")
    x, y, keywords = files.rows(path.stem)
    for copy in model, ln.load(tmp_path / "again.npz"):
        found = files.log_prob(copy, x, y, **keywords)
        np.testing.assert_allclose(found, expected["log_prob"], rtol=1e-5, atol=1e-4)
        assert repr(copy) == expected["repr"]
        for name, value in expected["attributes"].items():
            assert json.loads(json.dumps(getattr(copy, name), default=np.ndarray.tolist)) == value


@pytest.mark.parametrize("name", ["nson-1", "nson-2", "nson-series-2"])
def test_an_older_model_answers_gaps_and_far_values_as_0_2_0_did(name, tmp_path):
    expected = files.stored("unfamiliar-rows")[name]
    x, y = (pd.DataFrame(expected[key]) for key in "Xy")
    ln.load(RELEASED / f"{name}.npz").save(tmp_path / "again.npz")
    model = ln.load(tmp_path / "again.npz")
    with warnings.catch_warnings(action="ignore"):
        np.testing.assert_allclose(model.log_prob(x, y), expected["log_prob"], rtol=1e-3)
        assert model.posterior(x).extrapolated.tolist() == expected["extrapolated"]


@pytest.mark.parametrize("path", PICKLES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_released_pickle_gives_its_answers(path):
    expected = json.loads(path.with_name("answers.json").read_text(encoding="utf-8"))[path.stem]
    thing = pickle.loads(path.read_bytes())
    for copy in thing, pickle.loads(pickle.dumps(thing)):
        found = pickles.answers(path.stem, copy)
        assert found.keys() == expected.keys()
        for question, answer in expected.items():
            if isinstance(copy, ln.Posterior) and question == "repr":  # whose wording is free
                names = ", ".join(map(repr, copy.output_names))
                assert answer in (repr(copy), f"<Posterior of {len(copy)} rows over {names}>")
            elif isinstance(answer, str):
                assert found[question] == answer
            else:
                np.testing.assert_allclose(found[question], answer, rtol=1e-4, atol=1e-4)


def test_new_pickles_name_no_private_module():
    class Careful(pickle.Unpickler):
        def find_class(self, module, name):
            assert not module.startswith("lightnson.") or module == "lightnson.nn", (
                f"{module}.{name}"
            )
            return super().find_class(module, name)

    for name, thing in pickles.objects().items():
        if name != "not-fitted":
            assert type(Careful(io.BytesIO(pickle.dumps(thing))).load()) is type(thing)


def test_pickled_marginals_of_every_method_keep_those_of_all_factors():
    graph = pickles.factor_graph()
    graph.add_factor((), 0.5)
    chain = ln.FactorGraph.grid(np.arange(12.0).reshape(1, 4, 3) % 5, ln.Potts(0.4))
    image = ln.FactorGraph.grid(np.random.default_rng(0).normal(size=(10, 10, 2)), ln.Potts(0.3))
    cases = {
        "tree": (chain, {}),
        "junction_tree": (graph, {}),
        "loopy": (graph, {"method": "loopy"}),
        "mini_buckets": (graph, {"method": "mini_buckets"}),
        "conditioning": (image, {"method": "exact", "memory": 3e5}),
    }
    for method, (asked, options) in cases.items():
        found = asked.marginals({0: 1}, **options)
        copy = pickle.loads(pickle.dumps(found))
        assert (copy.method, copy.log_z_bounds) == (method, found.log_z_bounds)
        for i in range(asked.n_factors):
            np.testing.assert_array_equal(copy.factor(i), found.factor(i))


def test_a_pickle_from_a_later_version_is_refused():
    state = ln.load(RELEASED / "nson-1.npz").__getstate__()
    state["_model"][0]["version"] = FORMAT_VERSION + 1
    with pytest.raises(ValueError, match="upgrade lightnson"):
        ln.NSON().__setstate__(state)


def interface():
    reference = runpy.run_path(Path(__file__).parents[2] / "docs/make_api.py")
    signature, results = reference["signature"], reference["RESULTS"]
    things = {name: getattr(ln, name) for name in ln.__all__}
    things |= {f"nn.{name}": getattr(ln.nn, name) for name in ln.nn.__all__}
    for own, thing in things.items():
        if not callable(thing):
            continue
        made_by_users = thing not in results
        yield own + (signature(thing) if made_by_users else "")
        if inspect.isclass(thing):
            fields = {name for base in thing.__mro__ for name in inspect.get_annotations(base)}
            inherited = dir(tuple) if issubclass(thing, tuple) else ()
            for name in sorted({*dir(thing), *fields} - {*inherited}):
                if not name.startswith("_"):
                    member = getattr(thing, name, None)
                    yield f"{own}.{name}{signature(member) if callable(member) else ''}"
    yield from (f"plot.{name}{signature(getattr(ln.plot, name))}" for name in ln.plot.__all__)
    x, y = pd.DataFrame({"a": [0.0, 1.0, 2.0]}), [0.1, 0.7, 0.3]
    graph = ln.FeatureGraph([2])
    graph.add_factor([0], np.eye(2), "w")
    nson, crf = ln.NSON(n_members=1, max_epochs=1).fit(x, y), ln.CRF().fit([x], [[0, 1, 0]])
    for fitted in nson, crf, ln.LogLinear().fit([graph], [[0]]):
        yield from (f"{type(fitted).__name__}.{n}" for n in sorted(vars(fitted)) if n.endswith("_"))


def test_the_public_interface_is_the_listed_one():
    """Adding a line is a promise for good. Changing or removing one breaks users' programs."""
    listed = (Path(__file__).parents[1] / "interface.txt").read_text(encoding="utf-8")
    assert list(interface()) == listed.splitlines()
    for package, others in (ln, {"backends"}), (ln.nn, set()), (ln.plot, set()):
        assert {name for name in dir(package) if name[0] != "_"} <= {*package.__all__, *others}
