"""Memory, streams and graphs, with CUDA's rules. Work is done as soon as it is queued."""

import collections
import threading
import weakref

import numpy as np

counts = collections.Counter()  # of calls from Python, transfers, waits and downloaded bytes
_local = threading.local()
_counting = threading.Lock()


class CudaError(RuntimeError):
    """Something that CUDA refuses, or that would go wrong unnoticed on a card."""


def count(what, amount=1):
    with _counting:
        counts[what] += amount


def refuse_in_capture(what):
    if get_current_stream().captured is not None:
        raise CudaError(f"{what} during a capture")


class Memory:
    """One allocation. It is freed when the last array that views it has gone."""

    def __init__(self):
        refuse_in_capture("an allocation")
        self.written = None  # the stream that last wrote to it, and that stream's clock then


STREAMS = weakref.WeakValueDictionary()  # by their pointers


class Stream:
    def __init__(self, *, non_blocking=False):
        self.ptr = id(self)
        self.captured = None  # the work so far, during a capture
        self._queued = self._finished = 0
        STREAMS[self.ptr] = self

    def __enter__(self):
        _local.streams = [*getattr(_local, "streams", []), self]
        return self

    def __exit__(self, *error):
        _local.streams.pop()

    def synchronize(self):
        if self.captured is not None:
            raise CudaError("a wait during a capture")
        count("waits")
        self._finished = self._queued

    def begin_capture(self):
        if self is _default:
            raise CudaError("the default stream cannot be captured")
        self.captured = []

    def end_capture(self):
        graph = Graph(self.captured)
        self.captured = None
        return graph

    def _queue(self, action, reads, writes):
        """Do `action`, which must hold raw values and no `Memory`; or note it in the capture."""
        if self.captured is not None:
            self.captured.append((action, *([*map(weakref.ref, m)] for m in (reads, writes))))
            return None
        for memory in *reads, *writes:
            stream, clock = memory.written or (self, 0)
            if stream is not self and clock > stream._finished:
                raise CudaError("memory is used that another stream may still be writing")
        self._queued += 1
        for memory in writes:
            memory.written = self, self._queued
        with np.errstate(all="ignore"):
            return action()


def queue(action, reads=(), writes=(), stream=None):
    """Queue one operation from Python."""
    count("calls")
    return (stream or get_current_stream())._queue(action, reads, writes)


class Graph:
    def __init__(self, nodes):
        self._nodes = nodes

    def launch(self, stream=None):
        count("calls")
        for action, *references in self._nodes:
            reads, writes = ([reference() for reference in group] for group in references)
            if None in reads + writes:
                raise CudaError("a graph points to memory that has been freed")
            (stream or get_current_stream())._queue(action, reads, writes)


_default = Stream()


def get_current_stream():
    return (getattr(_local, "streams", None) or [_default])[-1]
