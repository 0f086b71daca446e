"""The one owner of threads: a fork-aware pool, and a limit on the BLAS's own threads.

Numba's threading layers abort under fork or concurrent calls, and stall beside other pools.
So kernels are serial and release the GIL, and all parallel work goes through `run`.
"""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import nullcontext
from typing import TypeVar

from .blas_limit import is_held
from .blas_limit import serial_blas as serial_blas

T = TypeVar("T")
R = TypeVar("R")

_MOST_THREADS = 256  # the pool starts threads only as they are needed


class _Process:
    """What a forked child must not inherit."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(_MOST_THREADS, thread_name_prefix="lightnson")
        self.local = threading.local()


_process = _Process()


def _after_fork() -> None:
    global _process
    _process = _Process()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def available_cores() -> int:
    """Return the number of cores that this process may use, within ``OMP_NUM_THREADS``."""
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    # It may list a number for each level of nesting. OpenMP, too, ignores other values.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(outermost), cores) if outermost.isdecimal() and int(outermost) else cores


def run(work: Callable[[T], R], items: Sequence[T], n_threads: int) -> list[R]:
    """Map `work` over `items` on up to `n_threads` threads, the caller's among them.

    A call from inside `work` gets that thread's share of the threads. After an exception,
    Ctrl-C included, no further item starts, and `checkpoint` ends the running ones.
    """
    local = _process.local
    n_threads = min(n_threads, getattr(local, "share", n_threads))
    n_workers = min(n_threads, len(items))
    if n_workers <= 1:
        return [work(item) for item in items]

    results: dict[int, R] = {}
    pending = iter(range(len(items)))
    stops = (*getattr(local, "stops", ()), threading.Event())

    def drain() -> None:
        outer = dict(vars(local))
        local.share = n_threads // n_workers
        local.stops = stops
        try:
            for i in pending:
                if stops[-1].is_set():
                    break
                results[i] = work(items[i])
        except CancelledError:
            if not stops[-1].is_set():  # an outer run has failed, and holds the cause
                raise
        except BaseException:
            stops[-1].set()
            raise
        finally:
            vars(local).clear()
            vars(local).update(outer)

    def help_out() -> None:
        with serial_blas() if is_held() else nullcontext():  # for a limit that is per thread
            drain()

    helpers = [_process.pool.submit(help_out) for _ in range(n_workers - 1)]
    try:
        drain()
        for helper in helpers:
            helper.result()
    except BaseException:
        stops[-1].set()
        wait(helpers)
        raise
    return [results[i] for i in range(len(items))]


def checkpoint() -> None:
    """End long work early if another item of its `run` has failed."""
    if any(stop.is_set() for stop in getattr(_process.local, "stops", ())):
        raise CancelledError
