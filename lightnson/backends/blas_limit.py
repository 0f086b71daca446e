"""Hold every BLAS in the process to one thread, for calls that may overlap.

OpenBLAS has one limit for the whole process, which only the last call to leave may restore. MKL
and the OpenMP builds have one for each thread, which that thread must set and restore itself.
"""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

Limits: TypeAlias = dict[str, int]  # by the library's path


def _seen_by_a_new_thread(library: Any) -> int:
    seen = []
    thread = threading.Thread(target=lambda: seen.append(library.get_num_threads()))
    thread.start()
    thread.join()
    return seen[0]


class _Libraries:
    """The BLAS libraries that are loaded, and the limits that they are to get back."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.n_holders = 0
        self.shared_limits: Limits = {}
        self._is_shared: dict[str, bool] = {}
        self._controller: Any = None
        self._n_modules = 0

    def _find(self) -> list[Any]:
        # A search takes milliseconds, and only an import brings another BLAS, as SciPy's does.
        if self._n_modules != len(sys.modules):
            from threadpoolctl import ThreadpoolController

            n_modules = len(sys.modules)
            self._controller = ThreadpoolController().select(user_api="blas")
            self._n_modules = n_modules
        return self._controller.lib_controllers

    def _hand_back(self) -> None:
        """Let other threads set limits again.

        threadpoolctl reserves that to the last thread that did, until it leaves a `with` block.
        """
        with self._controller.limit(limits=None):
            pass

    def limit(self) -> Limits:
        """Limit each library, and return the earlier limits that were this thread's own."""
        own_limits: Limits = {}
        for library in self._find():
            path = library.filepath
            if path in self.shared_limits or (before := library.get_num_threads()) in (1, None):
                continue
            library.set_num_threads(1)
            self._hand_back()
            if library.get_num_threads() != 1:  # another thread is inside `threadpool_limits`
                continue
            if path not in self._is_shared:
                self._is_shared[path] = self._probe(library, before)
            (self.shared_limits if self._is_shared[path] else own_limits)[path] = before
        return own_limits

    def _probe(self, library: Any, before: int) -> bool:
        """Return whether a library's limit, which is 1 now, holds for every thread.

        That depends on its build and on threadpoolctl's version, so it is tried out.
        """
        when_limited = _seen_by_a_new_thread(library)
        library.set_num_threads(before)
        when_free = _seen_by_a_new_thread(library)
        library.set_num_threads(1)
        self._hand_back()
        return when_limited != when_free

    def restore(self, limits: Limits) -> None:
        """Give the libraries these limits back."""
        if not limits:
            return
        for library in self._controller.lib_controllers:
            if library.filepath in limits:
                library.set_num_threads(limits[library.filepath])
        limits.clear()
        self._hand_back()


_libraries = _Libraries()


def _after_fork() -> None:
    global _libraries
    _libraries.restore(_libraries.shared_limits)
    _libraries = _Libraries()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def is_held() -> bool:
    """Return whether any thread is inside `serial_blas`."""
    return _libraries.n_holders > 0


@contextmanager
def serial_blas() -> Iterator[None]:
    """Hold the BLAS to one thread, for this thread's calls at least."""
    libraries = _libraries
    with libraries.lock:
        own_limits = libraries.limit()
        libraries.n_holders += 1
    try:
        yield
    finally:
        with libraries.lock:
            libraries.n_holders -= 1
            libraries.restore(own_limits)
            if not libraries.n_holders:
                libraries.restore(libraries.shared_limits)
