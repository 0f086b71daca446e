"""The GPU backend's own promises. The suites of the other backends run on it too."""

import importlib.util
import json
import os
import pickle
import re
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from builders import quick, random_member, regression
from scipy import stats

import lightnson as ln
from lightnson.__main__ import main
from lightnson._graphs.graph import GraphNode
from lightnson.backends import get_backend
from lightnson.backends.cuda import GpuBackend, runtime

ROOT = Path(__file__).parents[2]
HAS_CUPY = importlib.util.find_spec("cupy") is not None


def python(code, **environment):
    environment = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"} | environment
    result = subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


COMPILE = """
import json
from cupy_backends.cuda.libs import nvrtc
from lightnson.backends.cuda import runtime
found = []
for dtype in "float32", "float64":
    for target in "sm_75", "sm_80", "sm_90":
        program = nvrtc.createProgram(runtime.source(dtype), "kernels.cu", [], [])
        try:
            nvrtc.compileProgram(program, [*runtime.OPTIONS, f"-arch={target}"])
        finally:
            assert not nvrtc.getProgramLog(program), nvrtc.getProgramLog(program)
        found.append([dtype, nvrtc.getPTX(program).decode(), len(nvrtc.getCUBIN(program))])
print(json.dumps(found))
"""


def test_every_kernel_compiles_with_nvrtc(require):
    require(HAS_CUPY, "CuPy and NVRTC")
    written = set(re.findall(r"\nKERNEL (\w+)", runtime.source("float32")))
    assert {"log_prob", "stage_kernels", "begin_step", "update"} <= written
    for dtype, ptx, machine_code in json.loads(python(COMPILE)):
        assert set(re.findall(r"\.entry (\w+)", ptx)) == written
        assert machine_code > 10_000
        assert not re.search(r"\.shared|atom\.", ptx)
        # The user's units are in double precision, whatever the model's are.
        others = "".join(part for part in ptx.split(".entry ") if not part.startswith("unmap("))
        assert bool(re.search(r"(mul|fma|add)[.\w]*\.f64", others)) == (dtype == "float64")


COMPARE = """
import inspect, re, cupy, cupy_on_host as ours

def parameters(function):
    try:
        return list(inspect.signature(function).parameters)
    except ValueError:  # compiled functions state theirs in the first line of their docstring
        return re.findall(r"(\\w+)(?:=[^,]*)?[,)]", function.__doc__.strip().splitlines()[0])

def compare(mine, theirs):
    for name, value in vars(mine).items():
        foreign = not getattr(value, "__module__", ours.__name__).startswith(ours.__name__)
        if foreign or inspect.ismodule(value) or name in ("install", "CudaError"):
            continue
        if inspect.isclass(value) or name in ("cuda", "runtime"):
            compare(value, getattr(theirs, name))
        elif isinstance(value, property) or (name.startswith("__") and callable(value)):
            getattr(theirs, name)
        elif inspect.isfunction(value) and not name.startswith("_"):
            real = parameters(getattr(theirs, name))
            for i, p in enumerate(inspect.signature(value).parameters.values()):
                assert p.name in (real if p.kind == p.KEYWORD_ONLY else real[i : i + 1]), (name, p)
            print(name)

compare(ours, cupy)
assert all(hasattr(cupy, name) for name in ours.FUNCTIONS)
assert {"code", "options"} <= set(parameters(cupy.RawModule))
"""


def test_all_that_the_stand_in_offers_exists_in_cupy(require):
    require(HAS_CUPY, "CuPy")
    offered = set(python(COMPARE).split())
    sources = ROOT.glob("lightnson/**/*.py")
    text = "".join(path.read_text(encoding="utf-8") for path in sources)
    used = set(re.findall(r"\b(?:xp|cupy)\.(?:\w+\.)*(\w+)\(", text))
    assert {"dot", "getDeviceCount", "RawModule"} <= used <= offered | {"RawModule", "Stream"}


def test_the_stand_in_refuses_what_cupy_refuses_or_would_misread(stand_in):
    host = np.ones((4, 4), np.float32)
    device, bias = stand_in.asarray(host), stand_in.asarray(host[0])

    def activate(z, height=4):
        runtime.launch(stand_in, "activate", host.dtype, 16, z, bias, None, None, device, height, 4)

    activate(device.copy())
    for mistake, error in [
        (lambda: np.asarray(device), TypeError),
        (lambda: host + device, TypeError),
        (lambda: stand_in.dot(device, host), TypeError),
        (lambda: device.__setitem__(..., host), TypeError),
        (lambda: activate(host), TypeError),
        (lambda: activate(device.astype(np.float64)), TypeError),
        (lambda: activate(device, 4.0), TypeError),
        (lambda: activate(device, np.int32(4)), TypeError),
        (lambda: activate(device.T), ValueError),
    ]:
        with pytest.raises(error):
            mistake()


def test_the_kernels_are_clean_under_address_sanitizer(stand_in, require):
    found = subprocess.check_output([stand_in.COMPILER, "-print-file-name=libasan.so"], text=True)
    require(Path(found.strip()).is_absolute(), "AddressSanitizer")
    code = (
        "import cupy_on_host; cupy_on_host.install()\n"
        "from lightnson._selfcheck import errors, get_backend\n"
        "print(max(errors(get_backend('gpu'), 'float32').values()))"
    )
    flags = "-O0 -fsanitize=address,undefined -fno-sanitize-recover=all"
    error = python(code, CXXFLAGS=flags, LD_PRELOAD=found.strip(), ASAN_OPTIONS="detect_leaks=0")
    assert float(error) < 1e-3


def test_few_threads_loop_over_a_node_of_many_kernels(gpu, monkeypatch):
    monkeypatch.setattr(runtime, "MOST_THREADS", 1)
    structure = [GraphNode((), (0,)), GraphNode((0,), tuple(range(1, 12)))]
    member = random_member(0, "logistic", "full", structure=structure, n_kernels=300)
    rng = np.random.default_rng(0)
    theta, y = member.theta(get_backend(gpu), rng.normal(size=(70, 2))), rng.normal(size=(12, 70))
    found, truth = (
        get_backend(name).log_prob_grad(member.layout, theta, y, np.ones(70))
        for name in (gpu, "numpy")
    )
    for a, b in zip([found[0], *found[1]], [truth[0], *truth[1]], strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-8, atol=1e-8)


@pytest.mark.parametrize(
    "settings",
    [
        {"n_members": 6},
        {"hidden": (), "learn_bandwidths": False, "graph": "joint"},
        {"resolution": {0: 0.1}, "validation_fraction": 0},
    ],
)
def test_it_trains_the_cpus_model(gpu, settings):
    x, y = regression(200)
    y[::7, 0] = np.nan
    settings = settings | {"max_epochs": 4, "dtype": "float64"}
    ours, cpus = (quick(backend=name, **settings).fit(x, y) for name in (gpu, "cpu"))
    x, y = regression(50, seed=1)
    np.testing.assert_allclose(ours.log_prob(x, y), cpus.log_prob(x, y), atol=1e-6)
    np.testing.assert_allclose(ours.history_[0]["train"], cpus.history_[0]["train"], atol=1e-6)


@pytest.mark.parametrize("form", ["full", "block"])
def test_every_query_gives_the_cpus_answer(gpu, form):
    (x, y), graph = regression(), "tree" if form == "block" else "auto"
    model = quick(n_members=2, graph=graph, bandwidth_form=form, dtype="float64").fit(x, y)
    x, y = x[:3], y[:3]

    def answers(name):
        p = model.set_params(backend=name).posterior(x, tol=0.05)
        given = p.condition({1: y[:, 1]})
        return [
            *(model.predict(x), model.score(x, y), p.log_prob(y), p.sample(5, random_state=0)),
            *(p.std(), p.covariance(), p.quantile(0.2), p.interval(0.9, joint=True), p.mode()),
            *(p.marginal_cdf(y), p.credible_level(y), p.expect(np.square), p.decide("absolute")),
            *(p.marginal([1]).log_prob(y[:, 1:]), p.marginal([0]).log_prob(y[:, :1])),
            *(given.mean(), given.sample(5, random_state=0), p.local_mixture(0).centers),
            p[:0].mean(),
        ]

    for ours, cpus in zip(answers(gpu), answers("cpu"), strict=True):
        np.testing.assert_allclose(ours, cpus, atol=1e-4, equal_nan=False)


def test_device_arrays_are_accepted_and_the_model_loads_without_cupy(gpu, tmp_path, monkeypatch):
    (x, y), place = regression(), get_backend(gpu).to_device
    model = quick(backend=gpu).fit(place(x), place(y), place(np.ones(len(x))))
    expected = model.log_prob(place(x), place(y))
    assert expected.mean() > -0.7  # the true density has -0.43
    p = pickle.loads(pickle.dumps(model.posterior(place(x[:2]))))
    assert (p.condition(place(y[:2])).quantile(place(np.array([0.5])))[0] == y[:2]).all()
    unit = ln.KernelMixture(*map(place, map(np.ones, [1, (1, 1), (1, 1, 1)])), backend=gpu)
    assert unit.log_prob(place(np.zeros(1))) == pytest.approx(stats.norm.logpdf(1))
    model.save(path := tmp_path / "model.npz")
    np.testing.assert_array_equal(ln.load(path, backend=gpu).log_prob(x, y), expected)
    monkeypatch.setitem(sys.modules, "cupy", None)
    np.testing.assert_allclose(ln.load(path).log_prob(x, y), expected, atol=1e-4)


def test_the_command_checks_the_backend_and_can_fail(gpu, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["lightnson", "--backend", gpu])
    main()
    report = capsys.readouterr().out
    assert report.count(" ok\n") == 22
    assert "fit on 'cpu'" in report
    assert "fit on 'gpu'" in report
    monkeypatch.setattr(GpuBackend, "sample", lambda *arguments, **_: None)
    monkeypatch.setattr("lightnson._selfcheck.fits", lambda names: [("gpu", 0.0, 0.0)])
    with pytest.raises(SystemExit, match="failed"):
        main()
    assert re.search("sampling .* WRONG", capsys.readouterr().out)


DEVICES = "import types\ncuda = types.SimpleNamespace(runtime=types.SimpleNamespace(getDeviceCount="


@pytest.mark.parametrize(
    ("package", "error", "message"),
    [
        ("raise ModuleNotFoundError(name='cupy')", ImportError, r"not installed.*\[cuda13\]"),
        ("raise OSError('no libcudart')", ImportError, r"no libcudart.*\[cuda13\]"),
        (DEVICES + "lambda: 0))", RuntimeError, "no device.*nvidia-smi"),
        (DEVICES + "lambda: 1 / 0))", RuntimeError, "by zero.*nvidia-smi"),
        (DEVICES + "lambda: 1))", RuntimeError, r"cannot compute.*\[cuda13\].*V100.*\[cuda12\]"),
    ],
)
def test_without_a_working_cupy_the_error_gives_the_remedy(
    package, error, message, tmp_path, monkeypatch
):
    (tmp_path / "cupy.py").write_text(package)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, "cupy", None)  # so that the old state comes back afterwards
    del sys.modules["cupy"]
    with pytest.raises(error, match=message):
        quick(backend="gpu").fit(*regression(50))
    assert np.isfinite(quick(max_epochs=1).fit(*regression(50)).score(*regression(50)))


def test_a_forked_worker_is_told_to_spawn(stand_in, monkeypatch):
    get_backend("gpu")
    monkeypatch.setattr(runtime, "os", types.SimpleNamespace(getpid=lambda: -1))
    with pytest.raises(RuntimeError, match=r"forked.*spawn"):
        get_backend("gpu")


def test_the_real_cupy_without_a_device_gives_the_remedy(require):
    require(HAS_CUPY, "CuPy")
    report = python("from lightnson.__main__ import main; main()", CUDA_VISIBLE_DEVICES="")
    assert "backend 'gpu': not usable: backend='gpu' found no usable NVIDIA GPU" in report


def test_summaries_fit_the_free_memory_and_keep_their_answers(stand_in, monkeypatch):
    x, y = regression()
    model = quick(max_epochs=1).fit(x, y).set_params(backend="gpu")
    expected = model.posterior(x[:9]).std()
    monkeypatch.setattr(stand_in.cuda.runtime, "memGetInfo", lambda: (20_000_000, 2**35))
    sizes, empty = [], stand_in.empty
    monkeypatch.setattr(stand_in, "empty", lambda s, t: sizes.append(np.prod(s)) or empty(s, t))
    np.testing.assert_array_equal(model.posterior(x[:9]).std(), expected)
    assert 50_000 < max(sizes) < 9 * 2 * 16_384 * 2


def test_a_launch_refuses_an_array_in_fortran_order(stand_in):
    source = stand_in.asarray(np.asfortranarray(np.ones((2, 3))))
    with pytest.raises(ValueError, match="Fortran order"):
        get_backend("gpu").add(source, stand_in.full((2, 3), 0, float))
