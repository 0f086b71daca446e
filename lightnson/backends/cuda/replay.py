"""Capture some work as a CUDA graph, and replay it with one call from Python.

A graph freezes its kernels' arguments. So the work must use the same memory every time, and
read all that changes from there.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lightnson.backends import threads
from lightnson.backends.arrays import Array

from .blas import WORKSPACE_BYTES, current_blas
from .streams import own_stream

SETTING = "LIGHTNSON_GPU_REPLAY"
_MOST_CAPTURES = 3  # tries, since another thread can spoil one
UNROLLED = 8  # repetitions in the longer graph, which spares most of the launches


def _replay_is_on() -> bool:
    value = os.environ.get(SETTING) or "1"
    if value not in ("0", "1"):
        raise ValueError(f"{SETTING} must be 0 or 1, got {value!r}")
    return value == "1"


class Replay:
    """Repeats work on the current stream.

    Args:
        cupy: The module.
        work: Launches the kernels, and returns its results. It allocates only in its first call.
        state: The arrays that it changes in place.
    """

    def __init__(self, cupy: Any, work: Callable[[], list[Array]], state: Sequence[Array]) -> None:
        self._cupy = cupy
        self._work = work
        self._state = state
        self._captures = _replay_is_on()
        self._blas = current_blas(cupy)
        self._workspace = cupy.empty(WORKSPACE_BYTES, np.uint8)
        self._graphs: dict[int, Any] = {}  # by their number of repetitions
        self._results: list[Array] = []

    def __call__(self, times: int) -> list[Array]:
        """Queue the work so many times, and return the arrays that will hold its last results."""
        if self._captures and times and not self._graphs:
            self._first_time()
            times -= 1
        while times:
            threads.checkpoint()
            if self._captures:
                repetitions = UNROLLED if times >= UNROLLED else 1
                self._graph(repetitions).launch()
                times -= repetitions
            else:
                self._plainly()
                times -= 1
        return self._results

    def _plainly(self) -> None:
        with self._blas.bound(self._cupy.cuda.get_current_stream(), self._workspace):
            self._results = self._work()

    def _graph(self, repetitions: int) -> Any:
        failures: list[Exception] = []
        while repetitions not in self._graphs:
            try:
                self._graphs[repetitions] = self._captured(repetitions)
            except RuntimeError as error:  # as CuPy's errors from CUDA are
                failures.append(error)
            if len(failures) == _MOST_CAPTURES:
                raise RuntimeError(
                    f"a training step could not be captured as a CUDA graph ({failures[-1]}). "
                    "Another thread that waits for the whole device can cause that. Set the "
                    f"environment variable {SETTING}=0 to train without graphs, which is slower"
                ) from failures[-1]
        return self._graphs[repetitions]

    def _captured(self, repetitions: int) -> Any:
        # The caller's stream may be the default one, which cannot be captured.
        with own_stream(self._cupy) as stream, self._blas.bound(stream, self._workspace):
            stream.begin_capture()
            try:
                for _ in range(repetitions):
                    self._work()
            finally:
                graph = stream.end_capture()
        return graph

    def _first_time(self) -> None:
        """Do the work plainly, undo that, replay it, and check that both gave the same."""
        before = [array.copy() for array in self._state]
        self._plainly()
        changed = [*self._state, *self._results]
        expected = [array.get() for array in changed]
        for array in self._results:
            array[...] = np.nan
        for array, old in zip(self._state, before, strict=True):
            array[...] = old
        self._graph(1).launch()
        for array, truth in zip(changed, expected, strict=True):
            if not np.array_equal(array.get(), truth, equal_nan=True):
                raise RuntimeError(
                    "on this GPU, a replayed CUDA graph gives other results than the same kernels "
                    f"launched one by one. Set the environment variable {SETTING}=0 to train "
                    "without graphs, which is slower, and please report your card and its driver"
                )
