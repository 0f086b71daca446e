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


def test_an_install_that_cannot_be_written_compiles_without_a_cache(install):
    kernels, start = install
    (blocked := kernels / "__pycache__").touch()  # a file in the way stops even root
    assert start(HOME=str(blocked), XDG_CACHE_HOME=str(blocked)).communicate()[0] == "3.0 0\n"
    assert not list(kernels.parents[2].rglob("*.nbi"))


@pytest.mark.skipif(sys.platform == "win32", reason="it needs a limit on the size of files")
def test_a_full_disk_compiles_without_a_cache(install):
    kernels, start = install
    full = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))"
    assert start(full, PYTHONDONTWRITEBYTECODE="1").communicate()[0] == "3.0 0\n"
    assert not list(kernels.parents[2].rglob("*.nb*"))
