"""The CPU's recorded programs, and the team of threads that runs them."""

import _thread
import gc
import threading
import weakref

import numba
import numpy as np
import pytest
from builders import quick, regression

from lightnson.backends import get_backend, threads
from lightnson.backends.cpu import program
from lightnson.backends.cpu.backend import CpuBackend
from lightnson.backends.protocol import Backend


@pytest.mark.parametrize("n_threads", [1, 5])
def test_a_recorded_fit_equals_one_that_python_drives(n_threads, monkeypatch):
    x, y = regression(400)
    model = quick(n_members=1, max_epochs=3, batch_size=64, n_threads=n_threads)
    recorded = model.fit(x, y).log_prob(x, y)
    monkeypatch.setattr(CpuBackend, "record", Backend.record)
    np.testing.assert_array_equal(model.fit(x, y).log_prob(x, y), recorded)


def summing(n_threads):
    """Return a program that adds a product to a total, with that total and that product."""
    a, b = np.random.default_rng(0).integers(-3, 4, (2, 256, 256)).astype(np.float32)
    total = np.zeros_like(a)

    def work(backend):
        backend.add(backend.product(a, b), total)
        return [total]

    return get_backend("cpu", n_threads).record(work, [total]), total, a @ b


@pytest.mark.parametrize("n_threads", [1, 2, 7])
def test_every_part_is_done_once_in_every_turn(n_threads):
    repeat, total, product = summing(n_threads)
    assert not total.any()
    repeat(300)
    np.testing.assert_array_equal(total, 300 * product)


@pytest.mark.parametrize("n_threads", [1, 3])
@pytest.mark.usefixtures("ctrl_c")
def test_ctrl_c_ends_a_program_that_would_run_for_days(n_threads):
    repeat, total, _ = summing(n_threads)
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        repeat(10**10)
    assert total.any()


def test_an_error_in_a_kernel_comes_back_with_its_message():
    @numba.njit(nogil=True)
    def failing(part, values):
        if part[0] == 2:
            raise ValueError("the third part")
        values[part[0]] += 1

    with pytest.raises(ValueError, match="the third part"):
        program.Program([program.Stage(failing, 4, (np.zeros(4),))], [], 2)(5)


def test_a_thread_that_has_become_spare_joins_a_list_that_is_under_way():
    begun, workers = threading.Event(), set()

    def item(i):
        begun.set()
        workers.add(threading.get_ident())
        threading.Event().wait(0.002 * (len(workers) < 2))

    jobs = [lambda: threads.run(item, range(2000), 2), lambda: begun.wait(30)]
    threads.run(lambda job: job(), jobs, 2)
    assert len(workers) == 2


def test_a_thread_that_has_run_out_of_work_helps_the_others():
    teams = []

    def work(is_long):
        while is_long and 2 not in teams and len(teams) < 10_000:
            threads.together(lambda index, count: teams.append(count), 8, 2)
            threading.Event().wait(0.001)

    threads.run(work, [True, False], 2)
    assert max(teams) == 2


def test_finished_work_is_freed_without_a_collection(request):
    gc.disable()
    request.addfinalizer(gc.enable)
    freed = threading.Event()  # a helper may need a moment to let go
    weakref.finalize(threads.run(np.zeros, [1, 2, 3], 2)[0], freed.set)
    assert freed.wait(10)
