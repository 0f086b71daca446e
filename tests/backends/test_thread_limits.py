"""How many threads lightnson takes, and how many it leaves to the BLAS."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from lightnson.backends import get_backend

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("value", "expected"), [("1", 1), (" 3,2", 3), ("64", 8), ("", 8), ("0", 8), ("all", 8)]
)
def test_the_default_obeys_omp_num_threads(value, expected, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8), raising=False)
    monkeypatch.setenv("OMP_NUM_THREADS", value)
    assert get_backend("numpy").n_threads == expected
    assert get_backend("numpy", 5).n_threads == 5


def python(code):
    """Run code in a process that has loaded no BLAS but NumPy's, and has limited none."""
    clean = {name: value for name, value in os.environ.items() if "NUM_THREADS" not in name}
    command = [sys.executable, "-c", code]
    done = subprocess.run(command, cwd=ROOT, env=clean, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


LOADED_LATER = """
import lightnson
from lightnson.backends.threads import serial_blas
from threadpoolctl import threadpool_info

def limits():
    return [pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"]

before = set(limits())
with serial_blas():
    pass
with {outer}:
    import scipy.optimize
    with serial_blas():
        assert set(limits()) <= {{1}}, limits()
assert set(limits()) == before, limits()
"""


@pytest.mark.parametrize("outer", ["serial_blas()", "memoryview(b'')"], ids=["during", "after"])
def test_a_blas_that_is_loaded_later_is_limited_too(outer):
    python(LOADED_LATER.format(outer=outer))


OVERLAPPING = """
import threading, types
from concurrent.futures import ThreadPoolExecutor
import threadpoolctl
from lightnson.backends import threads

state = {state}

class Blas:
    user_api = "blas"
    prefix = filepath = internal_api = "stand-in"
    num_threads = property(lambda self: self.get_num_threads())
    def get_num_threads(self): return getattr(state, "limit", 4)
    def set_num_threads(self, limit): state.limit = limit
    def info(self, **options):
        return dict(user_api="blas", prefix=self.prefix, num_threads=self.num_threads)

blas = Blas()
threadpoolctl.ThreadpoolController._load_libraries = lambda self: self.lib_controllers.append(blas)

first, second = ThreadPoolExecutor(1), ThreadPoolExecutor(1)
calls = {{first: threads.serial_blas(), second: threads.serial_blas()}}

def limits():
    return [thread.submit(blas.get_num_threads).result() for thread in calls]

def in_the_pool(item, both=threading.Barrier(2)):
    both.wait(30)
    return blas.num_threads

for thread, call in calls.items():
    thread.submit(call.__enter__).result()
assert limits() == [1, 1], limits()
assert second.submit(threads.run, in_the_pool, [0, 1], 2).result() == [1, 1]
first.submit(calls[first].__exit__, None, None, None).result()
assert limits() == {between}, limits()
second.submit(calls[second].__exit__, None, None, None).result()
assert limits() == [4, 4], limits()
"""


@pytest.mark.parametrize(
    ("state", "between"),
    [("threading.local()", [4, 1]), ("types.SimpleNamespace()", [1, 1])],
    ids=["a limit for each thread, as MKL's", "one limit, as OpenBLAS's"],
)
def test_overlapping_calls_are_each_limited_and_then_restored(state, between):
    python(OVERLAPPING.format(state=state, between=between))


def test_the_manual_names_the_blas_that_cannot_be_limited():
    assert "VECLIB_MAXIMUM_THREADS" in (ROOT / "docs/scaling.md").read_text(encoding="utf-8")
