"""A recorded list of kernel calls, which is repeated without Python and without the GIL.

It is to the CPU what a graph is to CUDA. Each call is a stage, whose parts any thread may take.
A stage begins when the one before it is done, so the bits do not depend on who did what.

Numba passes a kernel's arguments as a flat list of machine words. A stage keeps that list, so
one loop can call any kernel by its address, and nothing is compiled twice.
"""

import ctypes
import platform
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from lightnson.backends import threads
from lightnson.backends.arrays import Array

from .jit import kernel
from .lanes import call, intrinsic

_WORDS = 256  # every kernel is passed so many, and reads only its own
_ADDRESS, _N_PARTS, _FIRST_PART, _FIRST_WORD = range(4)  # the columns of a stage
_LINE = 8  # words; each counter has a cache line to itself
_DONE = 0  # the counter of finished parts
_FAILED = 1  # and the word after it: 1 + the stage that raised an error
_SPINS = 1 << 9  # after which a waiting thread lets another have its core
_STRETCH_SECONDS = 0.2  # between two chances for Ctrl-C

_I64 = ir.IntType(64)
_ON_X86 = platform.machine().lower() in ("x86_64", "amd64")


def _yield_address() -> int:
    """Return the address of the system's function by which a thread gives up its core."""
    if sys.platform == "win32":
        function = ctypes.windll.kernel32.SwitchToThread
    else:
        function = ctypes.CDLL(None).sched_yield
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _words(value: Any) -> Iterator[int]:
    """Yield an argument as Numba passes it. An array has no owner, so nothing counts references."""
    if isinstance(value, np.ndarray):
        yield from (0, 0, value.size, value.itemsize, value.ctypes.data)
        yield from (*value.shape, *value.strides)
    elif isinstance(value, tuple):
        for part in value:
            yield from _words(part)
    elif value is None or type(value) is int:
        yield value or 0
    else:
        raise TypeError(f"a recorded kernel takes arrays, ints and tuples, but got {value!r}")


def _pointer(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    """Emit the address of array[index], for an intrinsic whose arguments begin with those."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.gep(array.data, [values[1]])


@intrinsic
def _read(_: Any, counters: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, *given: Any) -> Any:
        return builder.load_atomic(_pointer(context, builder, *given), "acquire", 8)

    return types.int64(counters, types.int64), emit


@intrinsic
def _raise_from(_: Any, counters: Any, index: Any, old: Any) -> Any:
    """Add 1 to a counter if it is `old`, and return whether it was."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        place = _pointer(context, builder, signature, values)
        new = builder.add(values[2], _I64(1))
        return builder.extract_value(builder.cmpxchg(place, values[2], new, "seq_cst"), 1)

    return types.boolean(counters, types.int64, types.int64), emit


@intrinsic
def _count(_: Any, counters: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, *given: Any) -> Any:
        return builder.atomic_rmw("add", _pointer(context, builder, *given), _I64(1), "seq_cst")

    return types.int64(counters, types.int64), emit


@intrinsic
def _pause(_: Any) -> Any:
    """Tell the processor that this thread only waits, so that its twin on the core runs faster."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        if _ON_X86:
            call(builder, "llvm.x86.sse2.pause", ir.VoidType())
        return context.get_dummy_value()

    return types.void(), emit


def _call_at(builder: Any, address: Any, arguments: list[Any]) -> Any:
    function = ir.FunctionType(ir.IntType(32), [argument.type for argument in arguments])
    return builder.call(builder.inttoptr(address, function.as_pointer()), arguments)


@intrinsic
def _yield(_: Any, address: Any) -> Any:
    return types.int32(address), lambda _, builder, __, values: _call_at(builder, values[0], [])


@intrinsic
def _do_part(_: Any, stage: Any, index: Any) -> Any:
    """Call a stage's kernel for one part, and return Numba's status: positive for an error."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = context.make_array(stage)(context, builder, values[0]).data
        words = [builder.load(builder.gep(first, [_I64(i)])) for i in range(_FIRST_WORD + _WORDS)]
        result, error = (cgutils.alloca_once(builder, _I64) for _ in range(2))
        arguments = [result, error, values[1], words[_N_PARTS], *words[_FIRST_WORD:]]
        return _call_at(builder, words[_ADDRESS], arguments)

    return types.int32(stage, types.int64), emit


@kernel
def _work(
    stages: Array, times: int, counters: Array, worker: int, n_workers: int, yield_address: int
) -> None:
    """Take every part that no other thread has taken. A thread tries the same ones first."""
    due = 0
    for turn in range(times):
        for number in range(len(stages)):
            stage = stages[number]
            n_parts = stage[_N_PARTS]
            for i in range(n_parts):
                index = (worker * n_parts // n_workers + i) % n_parts
                taken = _LINE * (1 + stage[_FIRST_PART] + index)  # counts the part's turns
                if _read(counters, taken) == turn and _raise_from(counters, taken, turn):
                    if not counters[_FAILED] and _do_part(stage, index) > 0:
                        counters[_FAILED] = 1 + number
                    _count(counters, _DONE)
            due += n_parts
            spins = 0
            while _read(counters, _DONE) < due:
                spins += 1
                _pause()
                if spins % _SPINS == 0:
                    _yield(yield_address)


class Stage(NamedTuple):
    """One call of a kernel, in so many parts."""

    kernel: Any
    n_parts: int
    arguments: tuple[Any, ...]  # all but the part

    def run_part(self, index: int) -> None:
        """Do one part, from Python."""
        self.kernel((index, self.n_parts), *self.arguments)

    def address(self) -> int:
        """Return where the kernel's machine code lies. It is compiled if need be."""
        signature = tuple(map(numba.typeof, ((0, 1), *self.arguments)))
        self.kernel.compile(signature)
        compiled = self.kernel.overloads[signature]
        return compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)


class Program:
    """Repeats some stages, on up to `n_threads` threads. It keeps their arrays alive."""

    def __init__(self, stages: list[Stage], results: list[Array], n_threads: int) -> None:
        self.stages = stages
        self._results = results
        self._n_threads = n_threads
        self._table = np.zeros((len(stages), _FIRST_WORD + _WORDS), np.int64)
        self._n_parts = 0
        for row, stage in zip(self._table, stages, strict=True):
            words = [stage.address(), stage.n_parts, self._n_parts, *_words(stage.arguments)]
            row[: len(words)] = words
            self._n_parts += stage.n_parts
        self._most_workers = max(stage.n_parts for stage in stages)
        self._yield_address = _yield_address()
        self._stretch = 1

    def __call__(self, times: int) -> list[Array]:
        """Do all the stages so many times, in stretches of a fraction of a second."""
        while times:
            threads.checkpoint()
            count = min(times, self._stretch)
            start = time.perf_counter()
            self._repeat(count)
            seconds = max(time.perf_counter() - start, 1e-6)
            self._stretch = max(int(count * _STRETCH_SECONDS / seconds), 1)
            times -= count
        return self._results

    def _repeat(self, times: int) -> None:
        counters = np.zeros(_LINE * (1 + self._n_parts), np.int64)

        def work(worker: int, n_workers: int) -> None:
            _work(self._table, times, counters, worker, n_workers, self._yield_address)

        threads.together(work, self._most_workers, self._n_threads)
        if counters[_FAILED]:
            failed = self.stages[counters[_FAILED] - 1]
            for index in range(failed.n_parts):
                failed.run_part(index)  # which raises the same error, with its message
            raise MemoryError(f"{failed.kernel.__name__} could not get its scratch memory")
