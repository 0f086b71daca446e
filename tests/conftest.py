import gc
import os
import signal

import cupy_on_host
import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    max_examples=12,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")

# The GPU backend runs on the stand-in for CuPy, and with `-m gpu` on a real card.
GPU = [pytest.param("gpu", id="cuda_on_host"), pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Give the discrete models to one worker, so that their kernels are compiled only once."""
    folders = "crf", "factor_graphs"
    names = "compatibility", "mangled_files", "limits"
    for item in items:
        if item.path.parent.name in folders or item.path.stem.removeprefix("test_") in names:
            item.add_marker(pytest.mark.xdist_group("discrete"))


def pytest_collection_finish():
    """Collect garbage less often: with Numba's compiler, that takes a tenth of the time."""
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(scope="session")
def require():
    def skip_unless(found, tool):
        if not found:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"this needs {tool}")

    return skip_unless


@pytest.fixture
def ctrl_c():
    """Let Ctrl-C raise, although a shell starts its background jobs with it ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def stand_in(monkeypatch, require):
    require(cupy_on_host.COMPILER, "a C++ compiler")
    cupy_on_host.install(monkeypatch.setitem, monkeypatch.setattr)
    return cupy_on_host


@pytest.fixture(autouse=True)
def _cupy_for_the_gpu_backend(request):
    parameters = getattr(getattr(request.node, "callspec", None), "params", {})
    wanted = "gpu" in (parameters.get(name) for name in ("backend", "gpu", "compiled"))
    if wanted and not request.node.get_closest_marker("gpu"):
        request.getfixturevalue("stand_in")


@pytest.fixture(params=["cpu", "numpy", *GPU], scope="session")
def backend(request):
    return request.param


@pytest.fixture(params=["cpu", *GPU], scope="session")
def compiled(request):
    return request.param


@pytest.fixture(params=GPU, scope="session")
def gpu(request):
    return request.param


@pytest.fixture(params=["gaussian", "student_t", "laplace", "logistic"], scope="session")
def kernel(request):
    return request.param


@pytest.fixture(params=["full", "block", "diagonal"], scope="session")
def form(request):
    return request.param


@pytest.fixture
def shared_data(request):
    folder = request.config.rootpath.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the benchmark data is not beside this checkout")
    return folder
