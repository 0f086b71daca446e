"""How kernels are compiled and cached."""

import contextlib
import gc
import hashlib
import inspect
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

from .cache import KernelCache

if numba.config.DISABLE_JIT:
    raise RuntimeError(
        "NUMBA_DISABLE_JIT is set, but the CPU's kernels run only when they are compiled. Unset "
        'it, or use backend="numpy"; factor graphs and CRFs have no such backend'
    )

F = TypeVar("F", bound=Callable[..., Any])

# No fast-math beyond fused multiply-add: NaN marks missing values, infinity forbids, and
# `exp` depends on the order of its operations.
_OPTIONS = {"fastmath": {"contract"}, "error_model": "numpy", "no_cfunc_wrapper": True}


@cache
def _digest(folder: Path) -> str:
    """Hash all that a folder's kernels depend on and Numba's own cache key leaves out."""
    here = Path(__file__).parent
    sources = sorted({path for part in (folder, here, here.parent) for path in part.glob("*.py")})
    digest = hashlib.sha256(str(numba.config.BOUNDSCHECK).encode())
    for source in sources:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:12]


# Numba would compile a helper anew for the literal True, for False, for 0, and for a variable.
ZERO = cast(int, np.int64(0))
YES = cast(bool, np.True_)
NO = cast(bool, np.False_)


class _HelperLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Code that only other compiled code calls.

    Numba would optimise it and make machine code of it, and do so again in every caller up to the
    kernel. Here that is left to the kernel alone, which halves the time to compile.
    """

    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()  # what callers link
        for module, linkage in (
            (self._shared_module, "linkonce_odr"),
            (self._final_module, "available_externally"),  # which yields no machine code
        ):
            for function in module.functions:
                if not function.is_declaration and function.linkage.name != "internal":
                    function.linkage = linkage


class _HelperCompiler(Compiler):  # type: ignore[misc]
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _HelperLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


HELPER_OPTIONS = {"no_cpython_wrapper": True, "pipeline_class": _HelperCompiler, **_OPTIONS}


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause the garbage collector, which would take a quarter of the compiler's time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def cache_folder() -> str:
    """Return where this folder's kernels are kept, or raise if no place can be written."""
    try:
        return KernelCache(cache_folder).cache_path
    except RuntimeError:
        raise OSError("no folder for the cache can be written; set NUMBA_CACHE_DIR") from None


def kernel(function: F) -> F:
    """Compile an entry point on first use. It releases the GIL, and is cached if it can be."""
    digest = _digest(Path(inspect.getfile(function)).parent)
    function.__qualname__ += f"_{digest}"  # Numba names the cache files after this
    dispatcher = numba.njit(nogil=True, **_OPTIONS)(function)
    dispatcher.compile = _without_collecting()(dispatcher.compile)
    with contextlib.suppress(RuntimeError):  # no directory can be written
        dispatcher._cache = KernelCache(function)  # as cache=True sets Numba's own
    return cast(F, dispatcher)


def inline(function: F) -> F:
    """Compile a helper of kernels. It counts no references, so it must not allocate."""
    return cast(F, numba.njit(forceinline=True, _nrt=False, **HELPER_OPTIONS)(function))


def subroutine(function: F) -> F:
    """Compile a helper that is too large to repeat in each caller. It must not allocate."""
    return cast(F, numba.njit(_nrt=False, **HELPER_OPTIONS)(function))


def allocating(function: F) -> F:
    """Compile a helper of kernels that returns new memory."""
    return cast(F, numba.njit(**HELPER_OPTIONS)(function))
