"""Streams on which members train side by side."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from lightnson.backends import threads

T = TypeVar("T")
R = TypeVar("R")


@cache
def _idle_streams(cupy: Any, device: int) -> list[Any]:
    """CuPy keeps freed memory for the stream that used it, so streams are used again."""
    return []


@contextmanager
def own_stream(cupy: Any) -> Iterator[Any]:
    """Make current a stream that nobody else uses, and that does not wait for others."""
    idle = _idle_streams(cupy, cupy.cuda.runtime.getDevice())
    try:
        stream = idle.pop()
    except IndexError:
        stream = cupy.cuda.Stream(non_blocking=True)
    try:
        with stream:
            yield stream
    finally:
        idle.append(stream)


def side_by_side(cupy: Any, work: Callable[[T], R], items: Sequence[T], most: int) -> list[R]:
    """Give each item a thread and a stream, on the caller's device, up to `most` at a time."""
    device = cupy.cuda.runtime.getDevice()

    def run(item: T) -> R:
        cupy.cuda.runtime.setDevice(device)
        with own_stream(cupy) as stream:
            try:
                return work(item)
            finally:
                stream.synchronize()

    return threads.run(run, items, most)
