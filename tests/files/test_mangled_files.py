"""A damaged file gives a clear error or a working model: never a crash or a huge allocation."""

import gzip
import re
import shutil
import tracemalloc
import warnings
from pathlib import Path

import numpy as np
import pytest
from builders import rewrite, seeds
from discrete_builders import MODEL, NETWORK
from hypothesis import given, settings
from released import files

import lightnson as ln

RELEASED = Path(__file__).parents[1] / "released"
VALUES = [None, True, -1, 0, 1, 2, 7, 0.5, 10**9, 10**400, np.nan, np.inf, "", "x", [], [0], {}]
WORDS = [
    "",
    "0",
    "1",
    "3",
    "-1",
    "0.5",
    "1e400",
    "1e-400",
    "nan",
    "x",
    "9" * 9,
    "9" * 5000,
    "\0",
    "٣",
]


def pick(rng, options):
    return options[rng.integers(len(options))]


def places(value):
    """Every (container, key) in some JSON, but few of a long list's."""
    keys = (
        value
        if isinstance(value, dict)
        else range(len(value))[:3]
        if isinstance(value, list)
        else ()
    )
    for key in keys:
        yield value, key
        yield from places(value[key])


def alter_header(rng, header, arrays):
    container, key = pick(rng, list(places(header)))
    if rng.random() < 0.2:
        del container[key]
    else:
        container[key] = pick(rng, VALUES)


def alter_array(rng, header, arrays):
    array = arrays.pop(name := pick(rng, list(arrays)))
    spoiled = array.astype(pick(rng, [array.dtype, float]))
    value = pick(rng, [-1, 0, 10**6] + [np.nan, np.inf] * (spoiled.dtype.kind == "f"))
    spoiled.flat[:1] = np.array(value).astype(spoiled.dtype)
    options = [array[1:], array.T, array[None], array.ravel(), array.astype("i1"), -array, spoiled]
    arrays.update(pick(rng, [{}, {name + "x": array}, *({name: a} for a in options)]))


def alter_bytes(rng, path):
    data = bytearray(path.read_bytes())
    at = rng.integers(len(data)) if rng.random() < 0.5 else len(data) - 1 - rng.integers(200)
    data[at : pick(rng, [at, at + 1, at + 4, None])] = rng.bytes(pick(rng, [0, 1, 4]))
    path.write_bytes(data)


def read_carefully(read, path):
    """Return what was read, or None after a refusal that names the file."""
    tracemalloc.start()
    try:
        return read(path)
    except ValueError as error:
        message = str(error)
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 20e6
    assert path.name in message
    return None


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    for released in RELEASED.glob("*.npz"):
        ln.load(released)  # imports, which would count as allocations
    return tmp_path_factory.mktemp("mangled") / "mangled.bin"


def names_an_argument(error):
    """Whether an error is about what the user passed. Any other means that damage got through."""
    return bool(re.search(r"\b(X|y|table|edges?|edge_features|n_threads|verbose)\b", str(error)))


def test_an_error_from_deep_inside_is_not_taken_for_a_refusal():
    with pytest.raises(ValueError, match="array") as inside:  # the word has a "y" in it
        np.zeros(3).reshape(2, 2)
    assert not names_an_argument(inside.value)
    with pytest.raises(ValueError, match="features") as refusal:
        ln.load(RELEASED / "nson-1.npz").predict(np.zeros((2, 99)))
    assert names_an_argument(refusal.value)


@pytest.mark.parametrize("name", sorted(path.stem for path in RELEASED.glob("*.npz")))
@settings(max_examples=35)
@given(seed=seeds)
def test_a_mangled_model(seed, name, path):
    rng = np.random.default_rng(seed)
    shutil.copy(RELEASED / f"{name}.npz", path)
    if alter := pick(rng, [alter_header, alter_header, alter_array, None]):
        rewrite(path, lambda header, arrays: alter(rng, header, arrays))
    else:
        alter_bytes(rng, path)
    if model := read_carefully(ln.load, path):
        x, y, keywords = files.rows(name)
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                found = files.log_prob(model, x, y, **keywords)
        except ValueError as error:  # it may now be a model of other data, or have a bad setting
            if not names_an_argument(error):
                raise
        else:
            assert not np.isnan(found).any()
            if not alter:  # checksums guard every byte that matters
                expected = files.stored(name)["log_prob"]
                np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-4)


@settings(max_examples=300)
@given(seed=seeds)
def test_a_mangled_uai_file(seed, path):
    rng = np.random.default_rng(seed)
    for text, read in (MODEL, ln.read_uai), ("1 2 0 1 1 2", ln.read_uai_evidence):
        words = text.split()
        for _ in range(rng.integers(1, 3)):
            at = rng.integers(len(words) + 1)
            words[at : pick(rng, [at, at + 1, at + 1, None])] = [pick(rng, WORDS)]
        path.write_bytes(" ".join(words).encode(pick(rng, ["utf-8"] * 9 + ["utf-16"])))
        found = read_carefully(read, path)
        if isinstance(found, ln.FactorGraph):
            assert found.energy(np.zeros(len(found.n_states), int)) > -np.inf
        elif found is not None:
            assert all(type(n) is int and n >= 0 for pair in found.items() for n in pair)


@settings(max_examples=400)
@given(seed=seeds)
def test_a_mangled_bif_file(seed, path):
    rng = np.random.default_rng(seed)
    words = NETWORK.split(" ")
    for _ in range(rng.integers(1, 3)):
        at = rng.integers(len(words) + 1)
        new = pick(rng, [*WORDS, *words, "/*", '"', "default"])
        words[at : pick(rng, [at, at + 1, at + 1, None])] = [new]
    data = " ".join(words).encode(pick(rng, ["utf-8"] * 9 + ["utf-16"]))
    if seed % 3 == 0:
        path = path.with_name("network.bif.gz")
        data = gzip.compress(data)[: pick(rng, [None, None, 40])]
    path.write_bytes(data)
    if (found := read_carefully(ln.read_bif, path)) is not None:
        assert found.marginals().log_z == pytest.approx(0, abs=0.2)


@pytest.fixture(scope="module")
def every_kind(path):
    rng = np.random.default_rng(0)
    y = {
        "class": rng.choice(["a", "b", "c"], 200),
        "count": rng.poisson(2, 200),
        "rating": rng.choice([0, 1, 5], 200),
        "rain": np.maximum(rng.normal(size=200), 0),
        "wind": rng.integers(36, size=200) * 10,
    }
    kinds = dict.fromkeys(y, "infer") | {"wind": "angle"}
    model = ln.NSON(
        output_kinds=kinds, bounds={"wind": (0, 360)}, n_members=1, max_epochs=1, random_state=0
    )
    model.fit(None, y).save(path.with_name("kinds.npz"))
    return path.with_name("kinds.npz")


@settings(max_examples=300)
@given(seed=seeds)
def test_a_mangled_output_of_any_kind(seed, every_kind, path):
    rng = np.random.default_rng(seed)
    shutil.copy(every_kind, path)
    rewrite(path, lambda header, arrays: alter_header(rng, header["outputs"], arrays))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if model := read_carefully(ln.load, path):
            assert np.isfinite(model.posterior().sample(5, random_state=0)).all()
