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


@pytest.fixture(params=["cpu", "numpy"], scope="session")
def backend(request):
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
