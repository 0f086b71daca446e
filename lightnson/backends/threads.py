"""The one owner of threads: a fork-aware pool, and a limit on the BLAS's own threads.

Numba's threading layers abort under fork or concurrent calls, and stall beside other pools.
So kernels are serial and release the GIL, and all parallel work goes through `together`.
"""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from contextlib import contextmanager, nullcontext
from typing import Generic, TypeVar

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
    """Return the cores that this process may use, within ``OMP_NUM_THREADS``; or `within`'s."""
    if limit := getattr(_process.local, "limit", None):
        return limit
    has_affinity = hasattr(os, "sched_getaffinity")
    cores = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    # It may list a number for each level of nesting. OpenMP, too, ignores other values.
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return min(int(outermost), cores) if outermost.isdecimal() and int(outermost) else cores


@contextmanager
def within(n_threads: int) -> Iterator[None]:
    """Hold work that would take `available_cores` to so many. Helpers are held by their team."""
    local = _process.local
    before = getattr(local, "limit", None)
    local.limit = n_threads
    try:
        yield
    finally:
        local.limit = before


class _Team:
    """The threads of an outermost call. Those that have run out of work help the others."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._spare = size - 1
        self._leaders = 0  # the threads that are still in the outermost work
        self._lock = threading.Lock()

    def hire(self, wanted: int) -> int:
        """Take up to so many spare threads, but no more than a fair share, and count them."""
        with self._lock:
            share = -(-self._size // max(self._leaders, 1))
            hired = min(wanted, self._spare, share - 1)
            self._spare -= hired
            self._leaders = self._leaders or hired + 1
            return hired

    def dismiss(self, leader: bool) -> None:
        """Make a thread spare."""
        with self._lock:
            self._spare += 1
            self._leaders -= leader


def together(work: Callable[[int, int], object], most: int, n_threads: int) -> None:
    """Call work(i, n) once on each of n threads, of which the caller's is the first.

    n is at most `most`, and all the calls from inside `work` share `n_threads` with it. After an
    exception, Ctrl-C included, `checkpoint` ends the other threads' work.
    """
    local = _process.local
    outermost = not hasattr(local, "team")
    team = _Team(n_threads) if outermost else local.team
    n_helpers = team.hire(max(min(most, n_threads) - 1, 0))
    if not n_helpers:
        work(0, 1)
        return
    stops = (*getattr(local, "stops", ()), threading.Event())

    def take_part(index: int) -> None:
        outer = dict(vars(local))
        local.team = team
        local.stops = stops
        try:
            work(index, n_helpers + 1)
        except CancelledError:
            if not stops[-1].is_set():  # an outer call has failed, and holds the cause
                raise
        except BaseException:
            stops[-1].set()
            raise
        finally:
            vars(local).clear()
            vars(local).update(outer)
            if index or outermost:
                team.dismiss(outermost)

    def help_out(index: int) -> None:
        with serial_blas() if is_held() else nullcontext():  # for a limit that is per thread
            take_part(index)

    helpers = [_process.pool.submit(help_out, i + 1) for i in range(n_helpers)]
    try:
        take_part(0)
        for helper in helpers:
            helper.result()
    except BaseException:
        stops[-1].set()
        wait(helpers)
        raise


class _Queue(Generic[T, R]):
    """The items of one `run`. As closures, its methods would form a cycle that held the results."""

    def __init__(self, work: Callable[[T], R], items: Sequence[T], n_threads: int) -> None:
        self.results: dict[int, R] = {}
        self._work = work
        self._items = items
        self._n_threads = n_threads
        self._pending = iter(range(len(items)))

    def drain(self, index: int, count: int) -> None:
        """Work on items until none is left."""
        for i in self._pending:
            checkpoint()
            self.results[i] = self._work(self._items[i])
            together(self._reinforce, len(self._items) - 1 - i, self._n_threads)

    def _reinforce(self, index: int, count: int) -> None:
        """Go on with the threads that have become spare, if there are any."""
        if count > 1:
            self.drain(index, count)


def run(work: Callable[[T], R], items: Sequence[T], n_threads: int) -> list[R]:
    """Map `work` over `items` on up to `n_threads` threads, as `together` shares them out."""
    if n_threads == 1 or len(items) <= 1:
        return [work(item) for item in items]
    queue = _Queue(work, items, n_threads)
    together(queue.drain, len(items), n_threads)
    return [queue.results[i] for i in range(len(items))]


def checkpoint() -> None:
    """End long work early if another thread of its call has failed."""
    if any(stop.is_set() for stop in getattr(_process.local, "stops", ())):
        raise CancelledError
