import os
import pickle
import sys
import zipfile
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from builders import quick, regression, rewrite

import lightnson as ln


@pytest.fixture(scope="module")
def fitted():
    x, y = regression(300)
    dates = pd.date_range("2020-01-01", periods=300)
    x = pd.DataFrame({"a": x[:, 0], "b": np.where(x[:, 1] > 1, np.nan, x[:, 1]), "day": dates})
    x["kind"] = ["p", "q", None] * 100
    y = pd.DataFrame({"price": np.exp(2 * y[:, 0]), "count": y[:, 1].round(), "z": y.sum(axis=1)})
    graph = ln.Graph(nodes={"pair": ["price", "count"]}, edges=[("pair", "z")])
    model = quick(graph=graph, bounds={"price": (0, None)}, n_members=3, max_epochs=5)
    return model.fit(x, y), x, y


@pytest.fixture
def path(fitted, tmp_path):
    fitted[0].save(tmp_path / "model.bin")
    return tmp_path / "model.bin"


def test_a_model_comes_back_whole(fitted, path):
    model, x, y = fitted
    for copy in ln.load(path), pickle.loads(pickle.dumps(model)):
        np.testing.assert_array_equal(copy.log_prob(x, y), model.log_prob(x, y))
        np.testing.assert_array_equal(copy.predict(x[:3]), model.predict(x[:3]))
        assert copy.get_params() == model.get_params()
        for name in "graphs_", "members_", "history_", "resolution_", "input_kinds_":
            assert getattr(copy, name) == getattr(model, name)
    assert [file.name for file in path.parent.iterdir()] == ["model.bin"]


def test_a_model_loads_on_another_backend(fitted, path):
    model, x, y = fitted
    np.testing.assert_allclose(
        ln.load(path, backend="numpy").log_prob(x, y), model.log_prob(x, y), atol=1e-4
    )


def test_a_failed_save_leaves_the_old_file(fitted, path, monkeypatch):
    def fail(file, **arrays):
        file.write(b"half a model")
        raise OSError("disk full")

    before = path.read_bytes()
    monkeypatch.setattr(np, "savez", fail)
    with pytest.raises(OSError, match="disk full"):
        fitted[0].save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda h, a: h.update(version=99), "version 99"),
        (lambda h, a: h.pop("format"), "not a lightnson model"),
        (lambda h, a: h.pop("members"), "damaged"),
        (lambda h, a: h["members"][0]["nodes"].reverse(), "before one of its parents"),
        (lambda h, a: h["members"][0]["recipe"].update(n_kernels=10**9), "do not fit its graph"),
        (lambda h, a: a.update(extra=np.array([{}], object)), "instead of numbers"),
        (lambda h, a: a["member0.path"].fill(np.nan), "'path' is not finite"),
        (lambda h, a: a.update({"member0.path": np.zeros(3)}), r"'path' is \(3,\)"),
    ],
)
def test_an_altered_file_is_refused(path, change, message):
    rewrite(path, change)
    with pytest.raises(ValueError, match=f"model.bin.*{message}"):
        ln.load(path)


def test_a_cut_file_and_a_huge_declared_array_are_refused(path):
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ValueError, match="not a whole"):
        ln.load(path)
    with zipfile.ZipFile(path, "w") as archive, archive.open("header.npy", "w") as file:
        header = {"descr": "<f8", "fortran_order": False, "shape": (10**13,)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(ValueError, match="declares the shape"):
        ln.load(path)


def test_a_pickle_is_never_run(path, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    rewrite(path, lambda header, arrays: arrays.update({"member0.path": np.array([Trap()])}))
    for content in path.read_bytes(), pickle.dumps(Trap()):
        path.write_bytes(content)
        with pytest.raises(ValueError, match=r"cannot load.*model\.bin"):
            ln.load(path)
    assert not (tmp_path / "sprung").exists()


def test_a_compressed_copy_loads_but_not_one_that_inflates(fitted, path):
    model, x, y = fitted
    with np.load(path) as file:
        arrays = dict(file)
    np.savez_compressed(copy := path.with_suffix(".npz"), **arrays)
    np.testing.assert_array_equal(ln.load(copy).log_prob(x, y), model.log_prob(x, y))
    np.savez_compressed(copy, **arrays, padding=np.zeros(10**7))
    with pytest.raises(ValueError, match="unpacked, it would take 80"):
        ln.load(copy)


def test_unusual_but_valid_settings_come_back(tmp_path):
    (x, y), most = regression(100), sys.float_info.max
    model = quick(kernel=np.str_("laplace"), validation_fraction=Fraction(1, 5), max_epochs=1)
    model.set_params(bounds={0: (-most, most)}).fit(x, y).save(tmp_path / "model")
    for copy in ln.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)):
        assert -10 < copy.score(x, y) == model.score(x, y)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="it needs named pipes")
def test_a_pipe_is_not_replaced_by_a_file(fitted, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    (link := tmp_path / "link").symlink_to(pipe)
    for write in fitted[0].save, lambda path: ln.write_uai(ln.FactorGraph([2]), path):
        for path in pipe, link, tmp_path:
            with pytest.raises(OSError, match="a folder, a pipe or a device"):
                write(path)
    assert pipe.is_fifo()


@pytest.mark.parametrize(
    ("ending", "factor"), [("layer0.weight", 1e30), ("shift.bias", 1e37), (".weight", 1e9)]
)
def test_huge_finite_weights_are_refused(path, ending, factor):
    def inflate(header, arrays):
        arrays.update({name: a * factor for name, a in arrays.items() if name.endswith(ending)})

    rewrite(path, inflate)
    with pytest.raises(ValueError, match=r"model\.bin.*weights are too large"):
        ln.load(path)


def test_huge_finite_weights_of_a_crf_are_refused(tmp_path):
    ln.load(Path(__file__).parents[1] / "released/crf-1.npz").save(path := tmp_path / "crf")
    rewrite(path, lambda header, arrays: arrays.update(unary=arrays["unary"] * 1e300))
    with pytest.raises(ValueError, match="weights are too large"):
        ln.load(path)
