"""Threads, forks, executors, streaming and the compile cache."""

import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from builders import quick, regression
from threadpoolctl import threadpool_info, threadpool_limits

import lightnson as ln
from lightnson._estimators.training import rows as data
from lightnson._estimators.training import steps, trainer
from lightnson.backends.threads import serial_blas

ROOT = Path(__file__).parents[2]
X, Y = regression()


def answers(n_outputs=2, executor=None, **settings):
    y = np.cumsum(np.random.default_rng(1).normal(size=(len(X), n_outputs)), axis=1)
    model = quick(**{"max_epochs": 4, "n_members": 3} | settings).fit(X, y, executor=executor)
    posterior = model.posterior(X[:40], tol=0.1)
    results = posterior.log_prob(y[:40]), posterior.mean(), posterior.sample(50, random_state=0)
    return np.concatenate([result.ravel() for result in results])


@pytest.mark.parametrize(
    "settings", [{"n_members": "auto"}, {"n_outputs": 60, "n_members": 1}], ids=str
)
def test_any_number_of_threads_gives_the_same_bits(settings):
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    one, two, three = (answers(n_threads=n, **settings) for n in (1, 2, 3))
    np.testing.assert_array_equal(two, one)
    np.testing.assert_array_equal(three, one)
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def blas_threads():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_calls_from_several_threads_agree_and_restore_the_blas():
    expected, before = answers(), threadpool_info()
    with ThreadPoolExecutor(4) as pool:
        for result in [pool.submit(answers) for _ in range(4)]:
            np.testing.assert_array_equal(result.result(), expected)
    assert threadpool_info() == before


def test_any_thread_can_hold_the_blas_after_another_has():
    def held():
        with serial_blas():
            return max(blas_threads(), default=1)

    with ThreadPoolExecutor(1) as pool:
        assert [held(), pool.submit(held).result(), held()] == [1, 1, 1]


def test_one_thread_means_one_core(monkeypatch):
    seen, epoch = set(), trainer.Trainer.epoch

    def watched(*arguments):
        seen.add((threading.get_ident(), max(blas_threads(), default=1)))
        return epoch(*arguments)

    answers()
    monkeypatch.setattr(trainer.Trainer, "epoch", watched)
    with threadpool_limits(2, "blas"):
        answers(n_threads=1)
        assert blas_threads() <= {2}
    assert seen == {(threading.get_ident(), 1)}


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_fit():
    expected = answers(n_threads=2)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_array_equal(
            pool.apply_async(answers, kwds={"n_threads": 2}).get(120), expected
        )


def test_an_executor_trains_the_same_members():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        np.testing.assert_array_equal(
            answers(executor=pool, n_members="auto"), answers(n_members="auto")
        )


@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::DeprecationWarning")
def test_dask_is_sent_the_data_outside_its_graph():
    import dask
    from dask.distributed import Client

    # The rows alone take more than this threshold.
    settings = {"distributed.admin.large-graph-warning-threshold": "5kB"}
    local = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with dask.config.set(settings), Client(processes=False, n_workers=2, **local) as client:
        for executor in client.get_executor(), client:
            np.testing.assert_array_equal(answers(executor=executor), answers())


def test_a_streamed_table_may_have_long_stretches_without_outputs(monkeypatch):
    monkeypatch.setattr(data, "_RESIDENT_CELLS", 0)
    like = data.Rows.like
    monkeypatch.setattr(data.Rows, "like", lambda *given: replace(like(*given), run=256))
    x, y = regression(256 * 30)
    y[: 256 * 26] = np.nan
    for seed in range(4):
        assert quick(max_epochs=2, random_state=seed).fit(x, y).score(x, y) > -1.5


def test_a_memory_map_is_streamed(tmp_path, monkeypatch):
    x, y = regression(400_000)
    y[::7, 0] = np.nan
    np.save(tmp_path / "rows.npy", np.hstack([np.tile(x, 20), y]))
    rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
    for module, name in (
        (data, "_RESIDENT_CELLS"),
        (data, "_SAMPLE_CELLS"),
        (steps, "_BLOCK_CELLS"),
    ):
        monkeypatch.setattr(module, name, 1 << 19)
    model = quick(max_epochs=1, hidden=(8,))
    model.fit(rows[:500, :-2], rows[:500, -2:])
    tracemalloc.start()
    model.fit(rows[:, :-2], rows[:, -2:])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 2
    assert model.score(np.tile(X, 20), Y) > quick().fit(X, Y).score(X, Y) - 0.1


ONE_KERNEL = """
import numpy as np
from lightnson.backends.cpu.network import activate_backward as kernel
kernel((0, 1), np.ones((1, 3)), np.ones((1, 3)), total := np.zeros(1))
print(total[0], len(kernel.stats.cache_hits))
"""


@pytest.fixture
def install(tmp_path):
    """A copy of the package, and a function that starts a process on it."""
    shutil.copytree(
        ROOT / "lightnson", tmp_path / "lightnson", ignore=shutil.ignore_patterns("__pycache__")
    )
    clean = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA")}

    def start(before="", **environment):
        command = [sys.executable, "-c", before + ONE_KERNEL]
        return subprocess.Popen(
            command, cwd=tmp_path, env=clean | environment, stdout=subprocess.PIPE, text=True
        )

    return tmp_path / "lightnson/backends/cpu", start


def test_processes_share_an_empty_cache_that_follows_every_source(install):
    kernels, start = install
    assert [process.communicate()[0][:3] for process in [start() for _ in range(3)]] == ["3.0"] * 3
    assert start().communicate()[0] == "3.0 1\n"
    with (kernels / "lanes.py").open("a") as helper:
        helper.write("# edited\n")
    assert start().communicate()[0] == "3.0 0\n"


@pytest.mark.parametrize("damage", ["cut short", "empty", "another kernel's"])
def test_a_damaged_cache_is_compiled_again(install, damage):
    kernels, start = install
    start().communicate()
    (entry,) = kernels.rglob("*.nbc")
    content = entry.read_bytes()[: 500 * (damage == "cut short")]
    if damage == "another kernel's":
        start(
            ONE_KERNEL.replace("(1, 3)", "(1, 3), 'f4'").replace("(1)", "(1, 'f4')")
        ).communicate()
        (content,) = (path.read_bytes() for path in kernels.rglob("*.nbc") if path != entry)
    entry.write_bytes(content)
    assert [start().communicate()[0] for _ in range(2)] == ["3.0 0\n", "3.0 1\n"]


def test_without_a_compiler_the_message_names_the_backend_that_works():
    code = """
import lightnson as ln, numpy as np
x = np.random.default_rng(0).normal(size=(60, 2))
print(ln.NSON(backend="numpy", n_members=1, max_epochs=1).fit(x, x).predict(x).shape)
ln.NSON().fit(x, x)
"""
    environment = os.environ | {"NUMBA_DISABLE_JIT": "1"}
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.stdout == "(60, 2)\n"
    assert 'backend="numpy"' in result.stderr.splitlines()[-1]


ASK_WITHOUT_COMPILING = """
import sys, lightnson as ln, numpy as np
from numba.core import event
model, x = ln.load(sys.argv[1]), np.zeros((3, 2))
with event.install_recorder("numba:compile") as compiled:
    model.predict(x[:1]), model.predict(x[:1])
    print("scipy.stats" in sys.modules)
    model.posterior(x).interval(), model.log_prob(x, x), model.posterior(x).sample(5)
    model.posterior(x).condition({0: 1.0}).mean()
print(len(compiled.buffer))
"""


def test_a_model_that_was_compiled_for_answers_without_compiling(tmp_path):
    quick(max_epochs=1).fit(*regression()).save(path := tmp_path / "model")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def python(*arguments):
        command = [sys.executable, *arguments, path]
        return subprocess.check_output(command, cwd=ROOT, env=environment, text=True)

    assert str(tmp_path / "cache") in python("-m", "lightnson", "--compile")
    assert python("-c", ASK_WITHOUT_COMPILING) == "False\n0\n"


def test_a_crf_on_a_large_loopy_graph_keeps_to_its_threads(monkeypatch):
    rng = np.random.default_rng(0)
    small, large = rng.normal(size=(3, 3, 1)), rng.normal(size=(170, 170, 1))
    crf = ln.CRF(graph="grid", n_threads=1).fit([small], [(small[..., 0] > 0).astype(int)])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(4), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(ThreadPoolExecutor, "submit", lambda *_: pytest.fail("it took a thread"))
    with pytest.warns(UserWarning, match="approximate"):
        crf.predict_marginals([large])


def test_an_install_that_cannot_be_written_compiles_without_a_cache(install):
    kernels, start = install
    (blocked := kernels / "__pycache__").touch()  # a file in the way stops even root
    assert start(HOME=str(blocked), XDG_CACHE_HOME=str(blocked)).communicate()[0] == "3.0 0\n"
    assert not list(kernels.parents[2].rglob("*.nb*"))


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a limit on the size of files")
def test_a_full_disk_compiles_without_a_cache(install):
    kernels, start = install
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    assert start(full, PYTHONDONTWRITEBYTECODE="1").communicate()[0] == "3.0 0\n"
    assert not list(kernels.parents[2].rglob("*.nb*"))
