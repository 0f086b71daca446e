"""What has been released stays: the files in released/ are added to, and never rewritten."""

import inspect
import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lightnson as ln
from lightnson._archive import FORMAT_VERSION

RELEASED = Path(__file__).with_name("released")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("kind", ["nson", "crf"])
def test_a_file_of_every_version_gives_its_log_densities(kind, version, tmp_path):
    expected = json.loads((RELEASED / f"{kind}-{version}.json").read_text(encoding="utf-8"))
    model = ln.load(RELEASED / f"{kind}-{version}.npz")
    model.save(tmp_path / "again.npz")
    x, y = (pd.DataFrame(expected[key]) if kind == "nson" else expected[key] for key in "Xy")
    for copy in model, ln.load(tmp_path / "again.npz"):
        found = copy.log_prob(x, y, **expected["keywords"])
        np.testing.assert_allclose(found, expected["log_prob"], rtol=1e-5, atol=1e-4)
        assert repr(copy) == expected["repr"]
        for name, value in expected["attributes"].items():
            assert json.loads(json.dumps(getattr(copy, name), default=np.ndarray.tolist)) == value


def interface():
    reference = runpy.run_path(Path(__file__).parent.parent / "docs/make_api.py")
    signature, results = reference["signature"], reference["RESULTS"]
    for thing in filter(callable, (getattr(ln, name) for name in ln.__all__)):
        made_by_users = thing not in results
        yield thing.__name__ + (signature(thing) if made_by_users else "")
        if inspect.isclass(thing):
            fields = {name for base in thing.__mro__ for name in inspect.get_annotations(base)}
            inherited = dir(tuple) if issubclass(thing, tuple) else ()
            for name in sorted({*dir(thing), *fields} - {*inherited}):
                if not name.startswith("_"):
                    member = getattr(thing, name, None)
                    yield f"{thing.__name__}.{name}{signature(member) if callable(member) else ''}"
    yield from (f"plot.{name}{signature(getattr(ln.plot, name))}" for name in ln.plot.__all__)
    x, y = pd.DataFrame({"a": [0.0, 1.0, 2.0]}), [0.1, 0.7, 0.3]
    for fitted in ln.NSON(n_members=1, max_epochs=1).fit(x, y), ln.CRF().fit([x], [[0, 1, 0]]):
        yield from (f"{type(fitted).__name__}.{n}" for n in sorted(vars(fitted)) if n.endswith("_"))


def test_the_public_interface_is_the_listed_one():
    """Adding a line is a promise for good. Changing or removing one breaks users' programs."""
    listed = Path(__file__).with_name("interface.txt").read_text(encoding="utf-8")
    assert list(interface()) == listed.splitlines()
    for package, others in (ln, {"backends"}), (ln.plot, set()):
        assert {name for name in dir(package) if name[0] != "_"} <= {*package.__all__, *others}
